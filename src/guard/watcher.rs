//! A palace's background work. Its thread sleeps, with no timer running, while there is none.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Palace;
use super::activity::{Activity, Problem};
use super::coordinator::{Capture, Coordinator, Rows};
use crate::chroma::SegmentId;
use crate::chroma::catalogue::Dialect;
use crate::chroma::names::Part;
use crate::heal::RepairMode;
use crate::os::Errno;
use crate::store::now;

/// Persists copy the queue in time for Chroma's own purge. Copying it this soon after a commit as well saves the rows
/// from SQL that deletes them.
pub const CAPTURE_DELAY: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(2);
/// Chroma 0.6 waits for the coordinator with the database locked, so the coordinator must not wait long for that lock.
const SHORT_TIMEOUT: Duration = Duration::from_millis(50);
/// When work that has failed is tried again: after a lock, after a first other failure, and after any later one.
const RETRIES: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(60)];

/// A smaller data file is read as fast as the SQL worker can be asked to.
const WORTH_PRELOADING: u64 = 2 << 20;
/// How much is preloaded before anyone else who wants the coordinator has a turn.
const PRELOAD_TURN: u64 = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Task {
    Preload(SegmentId),
    Level,
    Capture,
    Fold,
    Erase,
    Rest,
}

impl Palace {
    /// Makes the watcher look at the activity again.
    pub(super) fn watch(self: &Arc<Self>, activity: &mut Activity) {
        if !activity.watched {
            let palace = self.clone();
            activity.watched =
                std::thread::Builder::new().name("watcher".into()).spawn(move || palace.run_tasks()).is_ok();
        }
        self.wakeup.notify_all();
    }

    pub(super) fn schedule_capture(self: &Arc<Self>, activity: &mut Activity, when: Instant) {
        if (activity.admitted || activity.renaming) && activity.capture_due.is_none_or(|due| when < due) {
            activity.capture_due = Some(when);
            self.watch(activity);
        }
    }

    /// Has the index's data brought into the cache while Chroma is still busy with the pickle.
    pub(super) fn schedule_preload(self: &Arc<Self>, segment: SegmentId, len: u64) {
        if len >= WORTH_PRELOADING {
            let mut activity = self.activity.lock();
            activity.preload_due = Some(segment);
            self.watch(&mut activity);
        }
    }

    pub(super) fn schedule_erasure(self: &Arc<Self>) {
        let mut activity = self.activity.lock();
        activity.erasure_due = Some(0);
        self.watch(&mut activity);
    }

    fn run_tasks(self: Arc<Self>) {
        let mut failed = Vec::new();
        while let Some(task) = self.next_task() {
            let work = std::panic::AssertUnwindSafe(|| self.run_task(task));
            let outcome = std::panic::catch_unwind(work).unwrap_or_else(|_| Err(anyhow::anyhow!("it panicked")));
            outcome.iter().for_each(|()| failed.retain(|other| *other != task));
            let what = match task {
                Task::Capture => "copy the queue",
                Task::Fold => "fold the queue into the index",
                Task::Erase => "erase what has expired",
                // These serve speed alone.
                Task::Preload(_) | Task::Level | Task::Rest => continue,
            };
            let mut activity = self.activity.lock();
            let Err(error) = outcome else {
                activity.report(Problem::Background(what), None);
                continue;
            };
            tracing::debug!("cannot {what} in {:?}: {error:#}", self.path());
            // A palace that is being moved or replaced fails once.
            let retry = if matches!(error.downcast_ref(), Some(crate::sqlite::Error::Locked)) {
                RETRIES[0]
            } else if failed.contains(&task) {
                activity.report(Problem::Background(what), Some(format!("the guard cannot {what}: {error:#}")));
                RETRIES[2]
            } else {
                failed.push(task);
                RETRIES[1]
            };
            match task {
                Task::Fold => activity.fold_due = Some(Instant::now() + retry),
                Task::Erase => activity.erasure_due = Some(now() + retry.as_secs().max(2)),
                _ => self.schedule_capture(&mut activity, Instant::now() + retry),
            }
        }
    }

    fn run_task(self: &Arc<Self>, task: Task) -> anyhow::Result<()> {
        crate::os::crash::point("chore");
        match task {
            Task::Preload(segment) => self.preload(segment),
            Task::Level => self.keep(TIMEOUT, &|_| {}, |coordinator| Ok(coordinator.level_spares()?)),
            Task::Capture => self.capture(),
            Task::Fold => self.fold(),
            Task::Erase => self.erase(),
            Task::Rest => {
                self.rest();
                Ok(())
            }
        }
    }

    /// How long background work waits for a lock on the database.
    pub(super) fn background_timeout(&self) -> Duration {
        if self.activity.lock().dialect == Some(Dialect::Python) { SHORT_TIMEOUT } else { TIMEOUT }
    }

    fn next_task(&self) -> Option<Task> {
        let mut activity = self.activity.lock();
        while !activity.closed {
            let instant = Instant::now();
            let erasure = activity
                .erasure_due
                .and_then(|due| instant.checked_add(Duration::from_secs(due.saturating_sub(now()))));
            if let Some(segment) = activity.preload_due.take() {
                return Some(Task::Preload(segment));
            }
            if std::mem::take(&mut activity.level_due) {
                return Some(Task::Level);
            }
            if activity.capture_due.take_if(|due| *due <= instant).is_some() {
                return Some(Task::Capture);
            }
            if activity.fold_due.take_if(|due| *due <= instant).is_some() {
                return Some(Task::Fold);
            }
            if activity.erasure_due.take_if(|_| erasure == Some(instant)).is_some() {
                return Some(Task::Erase);
            }
            if activity.rest_due.take_if(|due| *due <= instant).is_some() {
                return Some(Task::Rest);
            }
            match [activity.capture_due, activity.fold_due, erasure, activity.rest_due].into_iter().flatten().min() {
                Some(due) => drop(self.wakeup.wait_until(&mut activity, due)),
                None => self.wakeup.wait(&mut activity),
            }
        }
        None
    }

    #[tracing::instrument(level = "debug", skip_all)]
    fn preload(self: &Arc<Self>, segment: SegmentId) -> anyhow::Result<()> {
        let len = self.files(segment)?.len(Part::Data);
        (0..len).step_by(PRELOAD_TURN as usize).try_for_each(|at| {
            self.keep(TIMEOUT, &|_| {}, |coordinator| {
                Ok(coordinator.worker_db.preload(segment, at..at + PRELOAD_TURN)?)
            })
        })
    }

    /// Copies every collection's new rows into its ledger.
    pub(super) fn capture(self: &Arc<Self>) -> anyhow::Result<()> {
        self.keep(self.background_timeout(), &*self.mount.options.events, |coordinator| {
            if self.activity.lock().copiers > 0 {
                return Ok(());
            }
            coordinator.finish_renames()?;
            if self.is_in_use() { coordinator.capture_all() } else { Ok(()) }
        })
    }
}

impl Coordinator<'_> {
    fn capture_all(&mut self) -> anyhow::Result<()> {
        let before = self.cache.collections.clone();
        self.read_catalogue()?;
        if before.iter().any(|old| self.cache.collections.iter().all(|live| live.id != old.id)) {
            self.palace.schedule_erasure();
        }
        for collection in self.cache.collections.clone() {
            self.redo_undone(&collection, false);
            let (segment, seal) = (collection.segment, self.seal(&collection));
            let mut is_due = self.palace.activity.lock().unreviewed.contains_key(&segment);
            if let Some(seal) = seal {
                let (index, can_record) = (seal.index, self.can_record_again(&collection, &seal));
                let is_level = matches!(self.capture(&collection, seal, Rows::Uncaptured)?, Capture::Level(..));
                // If SQL has done harm, a running Chroma passes no gate, and would drop its next writes, so it cannot
                // wait. Changed index files can: they may be in the middle of being copied or removed.
                let running = self.palace.activity.lock().sessions().any(|session| session.segment == segment);
                is_due |= (can_record || (!is_level && running)) && self.palace.files(segment)?.fingerprint()? == index;
            }
            if is_due && collection.dimension.is_some() {
                let mut activity = self.palace.activity.lock();
                let may_heal = self.palace.mount.options.heal && !activity.is_being_written(segment);
                let was_unreviewed = activity.unreviewed.remove(&segment);
                drop(activity);
                let repair = if may_heal { RepairMode::Heal } else { RepairMode::Record };
                self.heal_collection(&collection, None, repair).inspect_err(|_| {
                    self.palace.activity.lock().unreviewed.extend(was_unreviewed.map(|commits| (segment, commits)))
                })?;
            }
        }
        let collections = &self.cache.collections;
        self.palace
            .activity
            .lock()
            .unreviewed
            .retain(|segment, _| collections.iter().any(|live| live.segment == *segment));
        Ok(())
    }

    /// Fails unless the ledger has every row that the queue has for this segment, if it is one that palacefs guards.
    pub fn secure_queue(&mut self, segment: SegmentId) -> anyhow::Result<()> {
        self.read_catalogue()?;
        let found = self.cache.collections.iter().find(|live| live.segment == segment && live.dimension.is_some());
        let Some(collection) = found.cloned() else { return Ok(()) };
        let seal = self.seal(&collection).filter(|seal| !seal.unrecorded);
        let copied = seal.map(|seal| self.capture(&collection, seal, Rows::Uncaptured)).transpose()?;
        let seal = match copied {
            None | Some(Capture::Missed) => self.heal_collection(&collection, None, RepairMode::Record)?,
            Some(_) => self.seal(&collection),
        };
        if seal.is_some_and(|seal| seal.unrecorded) {
            return Err(Errno::NoSpace.error().into());
        }
        Ok(())
    }
}
