//! One palace under the mount: its identity, its locks, and what the command line can ask of it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, FairMutex, Mutex};

use super::Mount;
use super::activity::Activity;
use super::coordinator::{Cache, Coordinator};
use super::database::CoordinatorDb;
use super::worker::{Worker, WorkerDb};
use super::{PalaceStatus, Progress, Writer};
use crate::chroma::SegmentId;
use crate::chroma::index::Files;
use crate::chroma::names;
use crate::heal::evidence::Supplied;
use crate::heal::intent;
use crate::heal::report::PalaceReport;
use crate::heal::{self, Event, PalaceContext, RepairMode, gc, quarantine};
use crate::index::draft::WriterLock;
use crate::os::disk;
use crate::os::processes::{Pid, Process};
use crate::store::State;
use crate::store::audit::Verdict;

/// How long a command waits for SQLite.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
/// After this long without work, the SQL worker and the indexes in memory are let go.
const REST_AFTER: Duration = Duration::from_secs(30);

pub struct Palace {
    pub(super) mount: Arc<Mount>,
    _handle: File,
    dir: PathBuf,
    coordinator: FairMutex<(Box<dyn Worker>, Cache)>,
    pub(super) writer: WriterLock,
    pub(super) activity: Mutex<Activity>,
    /// Wakes the watcher.
    pub(super) wakeup: Condvar,
}

impl Palace {
    pub(super) fn new(mount: Arc<Mount>, dir: &File) -> io::Result<Arc<Self>> {
        let handle = dir.try_clone()?;
        let dir = disk::path_of(&handle);
        let renaming = State::of(&dir).is_ok_and(|state| intent::any(&state).unwrap_or(false));
        let activity = Activity { renaming, ..Activity::default() };
        let coordinator = FairMutex::new(((mount.options.worker)(&dir), Cache::default()));
        let (writer, wakeup) = Default::default();
        Ok(Arc::new(Self { mount, _handle: handle, dir, coordinator, writer, activity: Mutex::new(activity), wakeup }))
    }

    /// The way to its files under the mount.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The way to it through the mount, which has the same names as the directory that it covers.
    pub fn path(&self) -> PathBuf {
        fs::read_link(&self.dir).unwrap_or_default()
    }

    pub(super) fn files(&self, segment: SegmentId) -> io::Result<Files> {
        Files::open_readable(&self.dir.join(segment.to_string()))
    }

    /// Backups and half-finished copies look like any palace. Only one that is in use is healed, and its persists staged.
    pub fn is_in_use(&self) -> bool {
        let path = self.path();
        let by_name = path.ends_with("palace")
            && !names::looks_like_backup(path.strip_prefix(self.mount.root()).unwrap_or(&path));
        by_name || self.mount.options.configured.as_ref() == Some(&path) || self.activity.lock().loaded
    }

    /// The palace has a new name, which may be that of an archive.
    pub fn moved(&self) {
        self.activity.lock().loaded = false;
        self.mount.changes.note();
    }

    pub(super) fn close(&self) {
        self.activity.lock().closed = true;
        self.wakeup.notify_all();
        self.mount.changes.note();
    }

    pub(super) fn log(&self, by: Option<Pid>, action: impl Into<String>, verdict: Verdict, reason: impl Into<String>) {
        self.mount.log(self.path().to_string_lossy().into_owned(), by, action.into(), verdict, reason.into());
    }

    /// Whether its files are fit for a snapshot: nobody is in the middle of replacing or mending them.
    pub fn is_at_rest(&self) -> bool {
        let activity = self.activity.lock();
        let is_unjudged = !activity.admitted && !activity.opening && !activity.renaming && activity.copiers == 0;
        drop(activity);
        is_unjudged || self.is_as_sealed()
    }

    /// Whether it has been admitted, and no index has been touched since by anyone but the guard.
    pub fn is_as_sealed(&self) -> bool {
        let activity = self.activity.lock();
        let (settled, segments) = (
            activity.admitted && !activity.replaced && !activity.renaming,
            Vec::from_iter(activity.seal_states.keys().copied()),
        );
        drop(activity);
        let intact = |segment| {
            let is_unknown = self.activity.lock().is_unknown(segment);
            is_unknown
                || self
                    .files(segment)
                    .and_then(|files| files.fingerprint())
                    .is_ok_and(|found| self.activity.lock().sealed(segment, &found).is_some())
        };
        settled && segments.into_iter().all(intact)
    }

    /// Runs `work` as the coordinator. The time spent queueing counts against `timeout`, so that waits do not add up.
    pub(super) fn keep<T>(
        self: &Arc<Self>,
        timeout: Duration,
        events: &(dyn Fn(Event) + Sync),
        work: impl FnOnce(&mut Coordinator<'_>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let arrival = Instant::now();
        let mut turn = self.coordinator.lock();
        let (worker, cache) = &mut *turn;
        let timeout = timeout.saturating_sub(arrival.elapsed()).max(timeout / 10);
        let worker_db = WorkerDb { worker: &**worker, timeout };
        let mut db = CoordinatorDb { palace: self, worker_db };
        let events = |event: Event| {
            if let Event::Progress { done, total } = event {
                self.activity.lock().progress = Some((done, total));
            }
            events(event);
        };
        let name = self.path();
        let context = PalaceContext {
            dir: &self.dir,
            name: &name,
            db: &mut db,
            state: State::of(&self.dir)?,
            writer: &self.writer,
            events: &events,
        };
        let outcome = work(&mut Coordinator { palace: self, context, worker_db, cache });
        let mut activity = self.activity.lock();
        (activity.progress, activity.rest_due) = (None, Some(Instant::now() + REST_AFTER));
        self.watch(&mut activity);
        outcome
    }

    /// Lets go of what is kept only for speed.
    pub(super) fn rest(&self) {
        let mut turn = self.coordinator.lock();
        turn.0.rest();
        turn.1.indexes.clear();
        drop(turn);
        self.activity.lock().prune();
        crate::os::memory::release();
    }

    /// Runs `work` while the guard itself has nothing open in this palace.
    pub fn undisturbed<T>(&self, work: impl FnOnce() -> T) -> T {
        let _turn = self.coordinator.lock();
        work()
    }

    /// `check` and `heal`, in turn with everything else that the guard does.
    pub fn heal_palace(
        self: &Arc<Self>,
        by: Pid,
        repair: RepairMode,
        supplied: &Supplied,
        events: &(dyn Fn(Event) + Sync),
    ) -> PalaceReport {
        self.await_commit(COMMAND_TIMEOUT);
        let heal_palace = self.keep(COMMAND_TIMEOUT, events, |coordinator| {
            let report = heal::heal_palace(&mut coordinator.context, repair, supplied);
            if repair == RepairMode::Heal {
                coordinator.cache.seals.clear();
                report.collections.iter().for_each(|collection| coordinator.log_heal(Some(by), collection, repair));
                // Takes up the new seals, and with them the end of any problem.
                if let Err(error) = coordinator.admit(Some(by), None) {
                    tracing::debug!("the next admission will be a full one: {error:#}");
                }
            }
            Ok(report)
        });
        heal_palace.unwrap_or_else(|error| PalaceReport::new(&self.path()).conclude(Some(error)))
    }

    pub fn collect(self: &Arc<Self>, dry_run: bool) -> anyhow::Result<Vec<gc::Fate>> {
        self.await_commit(COMMAND_TIMEOUT);
        self.keep(COMMAND_TIMEOUT, &|_| {}, |coordinator| gc::collect(&mut coordinator.context, dry_run))
    }

    /// Returns the new name, and whether a new index has taken the old one's place.
    pub fn quarantine(
        self: &Arc<Self>,
        by: Pid,
        segment: SegmentId,
        events: &(dyn Fn(Event) + Sync),
    ) -> anyhow::Result<(String, bool)> {
        self.keep(COMMAND_TIMEOUT, events, |coordinator| {
            self.activity.lock().renaming = true;
            let name = quarantine::set_aside(&mut coordinator.context, segment)?;
            self.log(
                Some(by),
                format!("rename {segment} to {name}"),
                Verdict::Allowed,
                "asked for by `palacefs quarantine`",
            );
            coordinator.finish_renames()?;
            let rebuild = self.mount.options.heal && self.is_in_use();
            if rebuild {
                coordinator.admit(Some(by), None)?;
            }
            Ok((name, rebuild))
        })
    }

    pub fn status(&self) -> PalaceStatus {
        let (path, in_use) = (self.path().to_string_lossy().into_owned(), self.is_in_use());
        let activity = self.activity.lock();
        let gated = activity.opening || activity.renaming;
        let problems = activity.problems.values().filter(|_| in_use).cloned().collect();
        let mut users: Vec<_> = activity.users.keys().copied().collect();
        let (sessions, progress): (Vec<_>, _) = (activity.sessions().collect(), activity.progress);
        drop(activity);
        users.sort();
        let writer = |session: &Arc<super::stage::Session>| {
            let (base, current) = (session.base(), self.files(session.segment).and_then(|files| files.fingerprint()));
            let stale = !base.files.zip(current.ok()).is_some_and(|(base, current)| base.same_graph(&current));
            Writer {
                process: Process::of(session.process),
                segment: session.segment,
                generation: base.generation,
                stale,
            }
        };
        PalaceStatus {
            path,
            in_use,
            gated,
            problems,
            users: users.into_iter().map(Process::of).collect(),
            writers: sessions.iter().map(writer).collect(),
            rebuilding: progress.map(|(done, total)| Progress { done, total }),
        }
    }
}
