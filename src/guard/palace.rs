//! One palace under the mount: its identity, its locks, and what the command line can ask of it.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, FairMutex, Mutex};

use super::Mount;
use super::board::Board;
use super::database::KeeperDb;
use super::keeper::{Books, Keeper};
use crate::chroma::SegmentId;
use crate::chroma::index::Files;
use crate::chroma::names;
use crate::control::{PalaceStatus, Progress, Writer};
use crate::heal::evidence::Supplied;
use crate::heal::report::PalaceReport;
use crate::heal::{self, Event, Licence, Site, gc, quarantine};
use crate::helper::{Helper, Remote};
use crate::state::audit::Verdict;
use crate::state::draft::WriterLock;
use crate::state::{State, intent};
use crate::system::disk;
use crate::system::processes::{Pid, Process};

/// How long a command waits for SQLite.
const COMMAND_PATIENCE: Duration = Duration::from_secs(10);
/// After this long without work, the helper and the indexes in memory are let go.
const REST_AFTER: Duration = Duration::from_secs(30);

pub struct Palace {
    pub(super) mount: Arc<Mount>,
    _handle: File,
    dir: PathBuf,
    keeper: FairMutex<(Cell<Option<Helper>>, Books)>,
    pub(super) writer: WriterLock,
    pub(super) board: Mutex<Board>,
    /// Wakes the watcher.
    pub(super) bell: Condvar,
}

impl Palace {
    pub(super) fn new(mount: Arc<Mount>, dir: &File) -> io::Result<Arc<Self>> {
        let handle = dir.try_clone()?;
        let dir = disk::path_of(&handle);
        let renaming = State::of(&dir).is_ok_and(|state| intent::any(&state).unwrap_or(false));
        let board = Board { renaming, ..Board::default() };
        let (keeper, writer, bell) = Default::default();
        Ok(Arc::new(Self { mount, _handle: handle, dir, keeper, writer, board: Mutex::new(board), bell }))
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
        by_name || self.mount.options.configured.as_ref() == Some(&path) || self.board.lock().loaded
    }

    /// The palace has a new name, which may be that of an archive.
    pub fn moved(&self) {
        self.board.lock().loaded = false;
        self.mount.stir.note();
    }

    pub(super) fn close(&self) {
        self.board.lock().closed = true;
        self.bell.notify_all();
        self.mount.stir.note();
    }

    pub(super) fn log(&self, by: Option<Pid>, action: impl Into<String>, verdict: Verdict, reason: impl Into<String>) {
        self.mount.log(self.path().to_string_lossy().into_owned(), by, action.into(), verdict, reason.into());
    }

    /// Whether its files are fit for a snapshot: nobody is in the middle of replacing or mending them.
    pub fn is_at_rest(&self) -> bool {
        let board = self.board.lock();
        let is_unjudged = !board.admitted && !board.opening && !board.renaming && board.copiers == 0;
        drop(board);
        is_unjudged || self.is_as_sealed()
    }

    /// Whether it has been admitted, and no index has been touched since by anyone but the guard.
    pub fn is_as_sealed(&self) -> bool {
        let board = self.board.lock();
        let (settled, segments) =
            (board.admitted && !board.replaced && !board.renaming, Vec::from_iter(board.standings.keys().copied()));
        drop(board);
        let intact = |segment| {
            let is_unknown = self.board.lock().is_unknown(segment);
            is_unknown
                || self
                    .files(segment)
                    .and_then(|files| files.fingerprint())
                    .is_ok_and(|found| self.board.lock().sealed(segment, &found).is_some())
        };
        settled && segments.into_iter().all(intact)
    }

    /// Runs `work` as the keeper. The time spent queueing counts against `patience`, so that waits do not add up.
    pub(super) fn keep<T>(
        self: &Arc<Self>,
        patience: Duration,
        events: &(dyn Fn(Event) + Sync),
        work: impl FnOnce(&mut Keeper<'_>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let arrival = Instant::now();
        let mut turn = self.keeper.lock();
        let (helper, books) = &mut *turn;
        let patience = patience.saturating_sub(arrival.elapsed()).max(patience / 10);
        let remote = Remote { helper, dir: &self.dir, patience };
        let mut db = KeeperDb { palace: self, remote };
        let events = |event: Event| {
            if let Event::Progress { done, total } = event {
                self.board.lock().progress = Some((done, total));
            }
            events(event);
        };
        let name = self.path();
        let site = Site {
            dir: &self.dir,
            name: &name,
            db: &mut db,
            state: State::of(&self.dir)?,
            writer: &self.writer,
            events: &events,
        };
        let outcome = work(&mut Keeper { palace: self, site, remote, books });
        let mut board = self.board.lock();
        (board.progress, board.rest_due) = (None, Some(Instant::now() + REST_AFTER));
        self.watch(&mut board);
        outcome
    }

    /// Lets go of what is kept only for speed.
    pub(super) fn rest(&self) {
        let mut turn = self.keeper.lock();
        turn.0.take();
        turn.1.indexes.clear();
        drop(turn);
        self.board.lock().prune();
        crate::system::memory::release();
    }

    /// Runs `work` while the guard itself has nothing open in this palace.
    pub fn undisturbed<T>(&self, work: impl FnOnce() -> T) -> T {
        let _turn = self.keeper.lock();
        work()
    }

    /// `check` and `heal`, in turn with everything else that the guard does.
    pub fn visit(
        self: &Arc<Self>,
        by: Pid,
        licence: Licence,
        supplied: &Supplied,
        events: &(dyn Fn(Event) + Sync),
    ) -> PalaceReport {
        self.await_commit(COMMAND_PATIENCE);
        let visit = self.keep(COMMAND_PATIENCE, events, |keeper| {
            let report = heal::visit(&mut keeper.site, licence, supplied);
            if licence == Licence::Heal {
                keeper.books.seals.clear();
                report.collections.iter().for_each(|collection| keeper.log_treatment(Some(by), collection, licence));
                // Takes up the new seals, and with them the end of any problem.
                if let Err(error) = keeper.admit(Some(by), None) {
                    tracing::debug!("the next admission will be a full one: {error:#}");
                }
            }
            Ok(report)
        });
        visit.unwrap_or_else(|error| PalaceReport::new(&self.path()).conclude(Some(error)))
    }

    pub fn collect(self: &Arc<Self>, dry_run: bool) -> anyhow::Result<Vec<gc::Fate>> {
        self.await_commit(COMMAND_PATIENCE);
        self.keep(COMMAND_PATIENCE, &|_| {}, |keeper| gc::collect(&mut keeper.site, dry_run))
    }

    /// Returns the new name, and whether a new index has taken the old one's place.
    pub fn quarantine(
        self: &Arc<Self>,
        by: Pid,
        segment: SegmentId,
        events: &(dyn Fn(Event) + Sync),
    ) -> anyhow::Result<(String, bool)> {
        self.keep(COMMAND_PATIENCE, events, |keeper| {
            self.board.lock().renaming = true;
            let name = quarantine::set_aside(&mut keeper.site, segment)?;
            self.log(
                Some(by),
                format!("rename {segment} to {name}"),
                Verdict::Allowed,
                "asked for by `palacefs quarantine`",
            );
            keeper.finish_renames()?;
            let rebuild = self.mount.options.heal && self.is_in_use();
            if rebuild {
                keeper.admit(Some(by), None)?;
            }
            Ok((name, rebuild))
        })
    }

    pub fn status(&self) -> PalaceStatus {
        let (path, in_use) = (self.path().to_string_lossy().into_owned(), self.is_in_use());
        let board = self.board.lock();
        let gated = board.opening || board.renaming;
        let problems = board.problems.values().filter(|_| in_use).cloned().collect();
        let mut users: Vec<_> = board.users.keys().copied().collect();
        let (sessions, progress): (Vec<_>, _) = (board.sessions().collect(), board.progress);
        drop(board);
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
