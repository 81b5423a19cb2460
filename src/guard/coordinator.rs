//! The work on a palace that may wait for SQLite. Admissions, persists, heals and background tasks take turns at it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{FairMutex, Mutex};

use super::activity::{Flags, Problem};
use super::checker::Checker;
use super::erasure::Eraser;
use super::fold::Folder;
use super::host::Worker;
use super::leftovers::Leftovers;
use super::mender::Mender;
use super::palace::Palace;
use super::persist::Persist;
use super::recent_rows::Chains;
use super::schedule::Task;
use super::stage::Session;
use super::status::Progress;
use super::turn::{Turn, WorkerDb};
use super::{purger, uncommitted};
use crate::chroma::SegmentId;
use crate::chroma::catalogue::{self, Collection};
use crate::chroma::names::{self, Part};
use crate::heal::evidence::Supplied;
use crate::heal::rebuild::{self, Rebuilt};
use crate::heal::recording::DatabaseFiles;
use crate::heal::report::PalaceReport;
use crate::heal::{Event, Events, PalaceContext, RepairMode, gc, quarantine};
use crate::ledger::Home;
use crate::os::processes::Pid;
use crate::sqlite::{Error, Mode};
use crate::store::State;
use crate::store::audit::Verdict;

// How long each kind of work waits for a lock on the database.
const FOLD: Duration = Duration::from_secs(1);
const BACKGROUND: Duration = Duration::from_secs(2);
/// A newcomer is then let in unchecked.
const NEWCOMER: Duration = Duration::from_secs(3);
const COMMAND: Duration = Duration::from_secs(10);
/// The alternative is to turn a client away: from an index that needs a heal, or from a stale watermark.
const GATE: Duration = Duration::from_secs(20);
/// Chroma's next step is a write to the same database, so giving up sooner would gain its caller nothing.
const PERSIST: Duration = Duration::from_secs(120);

const REST_AFTER: Duration = Duration::from_secs(30);
/// How much is preloaded in one turn.
const PRELOAD_TURN: u64 = 16 << 20;

#[derive(Default)]
struct Parts {
    checker: Checker,
    folder: Folder,
    eraser: Eraser,
    mender: Mender,
    leftovers: Leftovers,
}

pub struct Coordinator {
    palace: Arc<Palace>,
    turns: FairMutex<(Box<dyn Worker>, Parts)>,
    /// Of a rebuild that is under way.
    progress: Mutex<Option<Progress>>,
}

impl Coordinator {
    pub(super) fn new(palace: Arc<Palace>) -> Self {
        let turns = FairMutex::new((palace.root.host.worker(palace.dir()), Parts::default()));
        Self { palace, turns, progress: Mutex::default() }
    }

    /// The time spent queueing counts against `timeout`, so that waits do not add up.
    fn take_turn<T>(
        &self,
        timeout: Duration,
        events: Events<'_>,
        work: impl FnOnce(&mut Turn<'_>, &mut Parts) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let (palace, arrival) = (&*self.palace, Instant::now());
        let (worker, parts) = &mut *self.turns.lock();
        let timeout = timeout.saturating_sub(arrival.elapsed()).max(timeout / 10);
        let db = WorkerDb { palace, worker: &**worker, timeout };
        let events = &|event: Event| {
            if let Event::Progress { done, total } = event {
                *self.progress.lock() = Some(Progress { done, total });
            }
            if let Event::Notice { action, verdict, reason } = &event {
                palace.log(None, action, *verdict, reason);
            }
            events(event);
        };
        let (dir, name, state, writer) = (palace.dir(), &palace.path(), State::of(palace.dir())?, &palace.writer);
        let home = Home::of(name, Some(&state), &palace.root.location())?;
        let context =
            PalaceContext { dir, name, db: &mut { db }, state, home, writer, events, sharing: palace.root.sharing() };
        let outcome = work(&mut Turn { palace, context, db }, parts);
        *self.progress.lock() = None;
        palace.schedule.set(Task::Rest, Some(REST_AFTER));
        outcome
    }

    /// Chroma 0.6 waits for the coordinator with the database locked, so the coordinator must not wait long for that.
    fn unless_python(&self, timeout: Duration, short: Duration) -> Duration {
        if self.palace.activity().segments.is_python() && !self.palace.root.is_watched() { short } else { timeout }
    }

    /// Waits for the transaction of such a persist to end, between turns, since its next persist needs one.
    fn await_commit(&self, timeout: Duration) {
        let since = Instant::now();
        while self.palace.activity().unreviewed.uncommitted() > 0 && since.elapsed() < timeout {
            match self.take_turn(timeout, &|_| {}, |turn, _| Ok(turn.db.require_committed())) {
                Ok(Err(Error::Locked)) => std::thread::sleep(Duration::from_millis(2)),
                Ok(Ok(())) => {}
                _ => break,
            }
        }
    }

    pub(super) fn progress(&self) -> Option<Progress> {
        *self.progress.lock()
    }

    /// Runs `work` while the guard itself has nothing open in this palace.
    pub fn undisturbed<T>(&self, work: impl FnOnce() -> T) -> T {
        let _turn = self.turns.lock();
        work()
    }

    pub(super) fn finish_renames(&self) -> anyhow::Result<()> {
        self.take_turn(GATE, &|_| {}, |turn, _| turn.finish_renames())
    }

    pub(super) fn admit(&self, by: Option<Pid>, loading: Option<SegmentId>) -> anyhow::Result<()> {
        let timeout = if loading.is_some() { GATE } else { NEWCOMER };
        self.await_commit(timeout);
        let events = &*self.palace.root.options.events;
        self.take_turn(self.unless_python(timeout, NEWCOMER), events, |turn, parts| {
            parts.checker.admit(turn, by, loading)
        })
    }

    pub(super) fn commit(&self, session: &Session, persist: Persist) -> anyhow::Result<()> {
        let outcome = self.take_turn(PERSIST, &|_| {}, |turn, parts| persist.commit(turn, &mut parts.checker));
        let report = |failure| self.palace.activity().problems.report(Problem::Persist(session.segment), failure);
        let (verdict, error) = match outcome {
            Ok(absorbed) => {
                report(None);
                absorbed.inspect(|reason| self.palace.discard(session, Verdict::Absorbed, reason));
                return Ok(());
            }
            Err(error) if error.is::<uncommitted::Early>() => (Verdict::Refused, error),
            Err(error) => {
                report(Some(format!("the index could not be saved: {error:#}")));
                (Verdict::Failed, error)
            }
        };
        self.palace.discard(session, verdict, &format!("{error:#}; its records stay in the queue"));
        Err(error)
    }

    /// Gets the queue's rows into the ledger before a persist that is not staged. An error must fail that persist.
    pub(super) fn secure_queue(&self, segment: SegmentId) -> anyhow::Result<()> {
        // The newest rows of Chroma 0.6 are in no queue that others can see.
        let is_python = self.palace.activity().segments.is_python();
        let timeout = if is_python { uncommitted::TIMEOUT } else { PERSIST };
        let secured = self.take_turn(timeout, &|_| {}, |turn, parts| parts.checker.secure_queue(turn, segment));
        self.palace.activity().note_unreviewed(segment, is_python);
        match secured {
            // A corrupt database must stay open to repair.
            Err(error) if !is_python && !matches!(error.downcast_ref(), Some(Error::Corrupt(_))) => Err(error),
            _ => Ok(()),
        }
    }

    #[tracing::instrument(level = "debug", skip(self))]
    pub(super) fn run(&self, task: Task) -> anyhow::Result<()> {
        let (palace, timeout) = (&self.palace, self.unless_python(BACKGROUND, uncommitted::TIMEOUT));
        match task {
            Task::Preload(segment) => {
                (0..palace.files(segment)?.len(Part::Data)).step_by(PRELOAD_TURN as usize).try_for_each(|at| {
                    let preload = |db: WorkerDb<'_>| db.worker.preload(db.timeout, segment, at..at + PRELOAD_TURN);
                    self.take_turn(BACKGROUND, &|_| {}, |turn, _| Ok(preload(turn.db)?))
                })
            }
            Task::Level => {
                self.take_turn(timeout, &|_| {}, |turn, parts| Ok(parts.checker.publisher.level_spares(turn)?))
            }
            Task::Capture | Task::Purge | Task::Clear if palace.root.is_watched() && !self.may_compare() => Ok(()),
            Task::Mend if !palace.is_in_use() || !names::is_palace(palace.dir()) => Ok(()),
            Task::Mend => self.take_turn(timeout, &*palace.root.options.events, |turn, parts| {
                let put_back = palace.root.options.heal.then(|| parts.leftovers.put_back_backups(turn));
                purger::is_short_of_room(turn).then(|| palace.schedule.within(Task::Purge, Duration::ZERO));
                parts.mender.run(turn, &mut parts.checker).and(put_back.unwrap_or(Ok(())))
            }),
            Task::Purge => self.take_turn(timeout, &|_| {}, |turn, parts| purger::run(turn, &mut parts.checker)),
            Task::Clear => {
                self.take_turn(timeout, &|_| {}, |turn, parts| parts.leftovers.clear_retired(turn, &parts.checker))
            }
            Task::Capture => self.take_turn(timeout, &*palace.root.options.events, |turn, parts| {
                if palace.activity().clients.is_overwriting() {
                    return Ok(());
                }
                turn.finish_renames()?;
                let captured = if palace.is_in_use() { parts.checker.capture_all(turn) } else { Ok(()) };
                match captured.as_ref().map_err(|error| error.downcast_ref()) {
                    Err(Some(Error::Corrupt(_))) => parts.checker.admit(turn, None, None),
                    Err(Some(Error::Locked)) | Ok(()) => captured,
                    Err(_) => captured.inspect_err(|_| palace.save_rows()),
                }
            }),
            Task::Files => self.record_files(),
            Task::Explain if !palace.activity().clients.has_unexplained() => Ok(()),
            Task::Explain | Task::Compare if !palace.is(Flags::UNCOMPARED) || !self.may_compare() => Ok(()),
            Task::Explain | Task::Compare => self.take_turn(timeout, &|_| {}, |turn, parts| {
                let delay = parts.checker.comparison_delay(turn);
                if !delay.is_zero() {
                    palace.schedule.within(task, delay);
                    return Ok(());
                }
                parts.checker.compare(turn).inspect_err(|_| palace.schedule.within(Task::Compare, COMMAND))
            }),
            Task::Fold if !palace.root.options.heal || !palace.is_in_use() || !palace.is_as_sealed() => Ok(()),
            Task::Fold => self.take_turn(FOLD, &|_| {}, |turn, parts| parts.folder.run(turn, &mut parts.checker)),
            Task::Erase => self.take_turn(timeout, &|_| {}, |turn, parts| parts.eraser.run(turn, &mut parts.checker)),
            Task::Rest => {
                let mut turns = self.turns.lock();
                turns.0.rest();
                turns.1.checker.publisher.rest();
                drop(turns);
                palace.activity().loads.prune();
                palace.recent_rows.lock().rest();
                crate::os::memory::release();
                Ok(())
            }
        }
    }

    /// This opens and closes the database, which in a watcher would release the locks of a turn that is under way.
    pub(super) fn record_files(&self) -> anyhow::Result<()> {
        let _turn = self.palace.root.is_watched().then(|| self.turns.lock());
        self.palace.record_files()
    }

    /// A database that has been replaced gets its comparison at the next admission.
    fn may_compare(&self) -> bool {
        self.palace.is_in_use() && !self.palace.is(Flags::REPLACED) && names::is_palace(self.palace.dir())
    }

    /// Gets all that the palace holds into the ledger. Unless it is `thorough`, a Chroma is taken to use only its queue.
    pub fn level(&self, thorough: bool) -> anyhow::Result<()> {
        let palace = &self.palace;
        anyhow::ensure!(palace.is_in_use(), "it is not in use, so the guard keeps no history of it");
        let files = DatabaseFiles::of(palace.dir())?;
        palace.root.is_watched().then(|| palace.look());
        let admitted = self.admit(None, None);
        self.record_files().and(admitted)?;
        self.take_turn(COMMAND, &|_| {}, |turn, parts| {
            let is_suspect = palace.activity().clients.has_unexplained();
            if palace.is(Flags::UNCOMPARED) && (thorough || is_suspect) {
                parts.checker.compare(turn)?;
            }
            let is_recorded = |one| parts.checker.seals.get(turn, one).is_none_or(|seal| !seal.unrecorded);
            anyhow::ensure!(parts.checker.collections().iter().all(is_recorded), "the disk is too full for the ledger");
            palace.save_rows_first(Chains::Ended)?;
            let is_tampered =
                |one: &Collection| palace.activity().segments.is_tampered(one.segment) && one.dimension.is_some();
            let collections = parts.checker.collections();
            if thorough && !collections.is_empty() && !collections.iter().any(is_tampered) {
                files.note_compared(&turn.context.home);
            }
            Ok(())
        })
    }

    /// For a watcher: returns once the palace is protected, or else with what keeps it from that.
    pub fn protect(&self) -> anyhow::Result<()> {
        let palace = &self.palace;
        self.take_turn(GATE, &*palace.root.options.events, |turn, parts| {
            let is_unchecked = palace.activity().problems.has(Problem::Unchecked);
            if is_unchecked || !palace.is_known() {
                parts.checker.admit(turn, None, None)?;
            }
            catalogue::read(turn.context.db, Mode::Read)?.known()?;
            let problems = palace.activity().problems.texts();
            anyhow::ensure!(problems.is_empty(), problems.join("; "));
            Ok(())
        })
    }

    /// For a watcher that is ending: mends the palace, and lets Chroma purge again.
    pub(super) fn hand_back(&self) -> anyhow::Result<()> {
        self.palace.look();
        self.take_turn(GATE, &|_| {}, |turn, parts| {
            parts.checker.admit(turn, None, None)?;
            if self.palace.is(Flags::UNCOMPARED) {
                parts.checker.compare(turn).and_then(|()| parts.checker.admit(turn, None, None))?;
            }
            parts.checker.give_back_purge(turn)?;
            parts.leftovers.clear_retired(turn, &parts.checker)
        })
    }

    /// `heal`, for a database that is corrupt.
    pub fn replace_database(&self, events: Events<'_>) -> anyhow::Result<Rebuilt> {
        self.palace.save_rows_first(Chains::All)?;
        let rebuilt = self.take_turn(COMMAND, events, |turn, _| rebuild::replace_database(&mut turn.context));
        self.palace.database_replaced();
        rebuilt
    }

    /// `check` and `heal`.
    pub fn heal_palace(&self, by: Pid, repair: RepairMode, supplied: &Supplied, events: Events<'_>) -> PalaceReport {
        self.await_commit(COMMAND);
        self.take_turn(COMMAND, events, |turn, parts| Ok(parts.checker.heal_palace(turn, by, repair, supplied)))
            .unwrap_or_else(|error| PalaceReport::new(&self.palace.path()).conclude(Some(error)))
    }

    pub fn collect(&self, dry_run: bool) -> anyhow::Result<Vec<gc::Disposal>> {
        self.await_commit(COMMAND);
        self.take_turn(COMMAND, &|_| {}, |turn, _| gc::collect(&mut turn.context, dry_run, &|_| true))
    }

    /// Returns the new name, and whether a new index has taken the old one's place.
    pub fn quarantine(&self, by: Pid, segment: SegmentId, events: Events<'_>) -> anyhow::Result<(String, bool)> {
        self.take_turn(COMMAND, events, |turn, parts| {
            self.palace.set(Flags::RENAMING, true);
            let name = quarantine::set_aside(&mut turn.context, segment)?;
            let action = format!("rename {segment} to {name}");
            self.palace.log(Some(by), action, Verdict::Allowed, "asked for by `palacefs quarantine`");
            turn.finish_renames()?;
            let rebuild = self.palace.root.options.heal && self.palace.is_in_use();
            if rebuild {
                parts.checker.admit(turn, Some(by), None)?;
            }
            Ok((name, rebuild))
        })
    }
}
