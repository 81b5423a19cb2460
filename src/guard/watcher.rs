//! A palace's background work. Its thread sleeps, with no timer running, while there is none.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Palace;
use super::board::{Board, Problem};
use super::keeper::{Capture, Keeper, Rows};
use crate::chroma::SegmentId;
use crate::chroma::catalogue::Dialect;
use crate::chroma::names::Part;
use crate::heal::Licence;
use crate::state::now;

/// Persists copy the queue in time for Chroma's own purge. Copying it this soon after a commit as well saves the rows
/// from SQL that deletes them.
pub const CAPTURE_DELAY: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(2);
/// Chroma 0.6 waits for the keeper with the database locked, so the keeper must not wait long for that lock.
const SHORT_PATIENCE: Duration = Duration::from_millis(50);
/// When work that has failed is tried again: after a lock, after a first other failure, and after any later one.
const RETRIES: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(60)];

/// A smaller data file is read as fast as the helper can be asked to.
const WORTH_PRELOADING: u64 = 2 << 20;
/// How much is preloaded before anyone else who wants the keeper has a turn.
const PRELOAD_TURN: u64 = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Chore {
    Preload(SegmentId),
    Level,
    Capture,
    Fold,
    Erase,
    Rest,
}

impl Palace {
    /// Makes the watcher look at the board again.
    pub(super) fn watch(self: &Arc<Self>, board: &mut Board) {
        if !board.watched {
            let palace = self.clone();
            board.watched =
                std::thread::Builder::new().name("watcher".into()).spawn(move || palace.do_chores()).is_ok();
        }
        self.bell.notify_all();
    }

    pub(super) fn schedule_capture(self: &Arc<Self>, board: &mut Board, when: Instant) {
        if (board.admitted || board.renaming) && board.capture_due.is_none_or(|due| when < due) {
            board.capture_due = Some(when);
            self.watch(board);
        }
    }

    /// Has the index's data brought into the cache while Chroma is still busy with the pickle.
    pub(super) fn schedule_preload(self: &Arc<Self>, segment: SegmentId, len: u64) {
        if len >= WORTH_PRELOADING {
            let mut board = self.board.lock();
            board.preload_due = Some(segment);
            self.watch(&mut board);
        }
    }

    pub(super) fn schedule_erasure(self: &Arc<Self>) {
        let mut board = self.board.lock();
        board.erasure_due = Some(0);
        self.watch(&mut board);
    }

    fn do_chores(self: Arc<Self>) {
        let mut failed = Vec::new();
        while let Some(chore) = self.next_chore() {
            let work = std::panic::AssertUnwindSafe(|| self.do_chore(chore));
            let outcome = std::panic::catch_unwind(work).unwrap_or_else(|_| Err(anyhow::anyhow!("it panicked")));
            outcome.iter().for_each(|()| failed.retain(|other| *other != chore));
            let what = match chore {
                Chore::Capture => "copy the queue",
                Chore::Fold => "fold the queue into the index",
                Chore::Erase => "erase what has expired",
                // These serve speed alone.
                Chore::Preload(_) | Chore::Level | Chore::Rest => continue,
            };
            let mut board = self.board.lock();
            let Err(error) = outcome else {
                board.report(Problem::Background(what), None);
                continue;
            };
            tracing::debug!("cannot {what} in {:?}: {error:#}", self.path());
            // A palace that is being moved or replaced fails once.
            let retry = if matches!(error.downcast_ref(), Some(crate::sqlite::Error::Locked)) {
                RETRIES[0]
            } else if failed.contains(&chore) {
                board.report(Problem::Background(what), Some(format!("the guard cannot {what}: {error:#}")));
                RETRIES[2]
            } else {
                failed.push(chore);
                RETRIES[1]
            };
            match chore {
                Chore::Fold => board.fold_due = Some(Instant::now() + retry),
                Chore::Erase => board.erasure_due = Some(now() + retry.as_secs().max(2)),
                _ => self.schedule_capture(&mut board, Instant::now() + retry),
            }
        }
    }

    fn do_chore(self: &Arc<Self>, chore: Chore) -> anyhow::Result<()> {
        crate::system::crash::point("chore");
        match chore {
            Chore::Preload(segment) => self.preload(segment),
            Chore::Level => self.keep(PATIENCE, &|_| {}, |keeper| Ok(keeper.level_spares()?)),
            Chore::Capture => self.capture(),
            Chore::Fold => self.fold(),
            Chore::Erase => self.erase(),
            Chore::Rest => {
                self.rest();
                Ok(())
            }
        }
    }

    /// How long background work waits for a lock on the database.
    pub(super) fn background_patience(&self) -> Duration {
        if self.board.lock().dialect == Some(Dialect::Python) { SHORT_PATIENCE } else { PATIENCE }
    }

    fn next_chore(&self) -> Option<Chore> {
        let mut board = self.board.lock();
        while !board.closed {
            let instant = Instant::now();
            let erasure =
                board.erasure_due.and_then(|due| instant.checked_add(Duration::from_secs(due.saturating_sub(now()))));
            if let Some(segment) = board.preload_due.take() {
                return Some(Chore::Preload(segment));
            }
            if std::mem::take(&mut board.level_due) {
                return Some(Chore::Level);
            }
            if board.capture_due.take_if(|due| *due <= instant).is_some() {
                return Some(Chore::Capture);
            }
            if board.fold_due.take_if(|due| *due <= instant).is_some() {
                return Some(Chore::Fold);
            }
            if board.erasure_due.take_if(|_| erasure == Some(instant)).is_some() {
                return Some(Chore::Erase);
            }
            if board.rest_due.take_if(|due| *due <= instant).is_some() {
                return Some(Chore::Rest);
            }
            match [board.capture_due, board.fold_due, erasure, board.rest_due].into_iter().flatten().min() {
                Some(due) => drop(self.bell.wait_until(&mut board, due)),
                None => self.bell.wait(&mut board),
            }
        }
        None
    }

    #[tracing::instrument(level = "debug", skip_all)]
    fn preload(self: &Arc<Self>, segment: SegmentId) -> anyhow::Result<()> {
        let len = self.files(segment)?.len(Part::Data);
        (0..len).step_by(PRELOAD_TURN as usize).try_for_each(|at| {
            self.keep(PATIENCE, &|_| {}, |keeper| Ok(keeper.remote.preload(segment, at..at + PRELOAD_TURN)?))
        })
    }

    /// Copies every collection's new rows into its ledger.
    pub(super) fn capture(self: &Arc<Self>) -> anyhow::Result<()> {
        self.keep(self.background_patience(), &*self.mount.options.events, |keeper| {
            if self.board.lock().copiers > 0 {
                return Ok(());
            }
            keeper.finish_renames()?;
            if self.is_in_use() { keeper.capture_all() } else { Ok(()) }
        })
    }
}

impl Keeper<'_> {
    fn capture_all(&mut self) -> anyhow::Result<()> {
        let before = self.books.collections.clone();
        self.read_catalogue()?;
        if before.iter().any(|old| self.books.collections.iter().all(|live| live.id != old.id)) {
            self.palace.schedule_erasure();
        }
        for collection in self.books.collections.clone() {
            self.redo_undone(&collection, false);
            let (segment, seal) = (collection.segment, self.seal(&collection));
            let mut is_due = self.palace.board.lock().unreviewed.contains_key(&segment);
            if let Some(seal) = seal {
                let (index, can_record) = (seal.index, self.can_record_again(&collection, &seal));
                let is_level = matches!(self.capture(&collection, seal, Rows::Uncaptured)?, Capture::Level(..));
                // If SQL has done harm, a running Chroma passes no gate, and would drop its next writes, so it cannot
                // wait. Changed index files can: they may be in the middle of being copied or removed.
                let running = self.palace.board.lock().sessions().any(|session| session.segment == segment);
                is_due |= (can_record || (!is_level && running)) && self.palace.files(segment)?.fingerprint()? == index;
            }
            if is_due && collection.dimension.is_some() {
                let mut board = self.palace.board.lock();
                let may_heal = self.palace.mount.options.heal && !board.is_being_written(segment);
                let was_unreviewed = board.unreviewed.remove(&segment);
                drop(board);
                let licence = if may_heal { Licence::Heal } else { Licence::Record };
                self.treat(&collection, None, licence).inspect_err(|_| {
                    self.palace.board.lock().unreviewed.extend(was_unreviewed.map(|commits| (segment, commits)))
                })?;
            }
        }
        let collections = &self.books.collections;
        self.palace
            .board
            .lock()
            .unreviewed
            .retain(|segment, _| collections.iter().any(|live| live.segment == *segment));
        Ok(())
    }

    /// Fails unless the ledger has every row that the queue has for this segment, if it is one that palacefs guards.
    pub fn secure_queue(&mut self, segment: SegmentId) -> anyhow::Result<()> {
        self.read_catalogue()?;
        let found = self.books.collections.iter().find(|live| live.segment == segment && live.dimension.is_some());
        let Some(collection) = found.cloned() else { return Ok(()) };
        let seal = self.seal(&collection).filter(|seal| !seal.unrecorded);
        let copied = seal.map(|seal| self.capture(&collection, seal, Rows::Uncaptured)).transpose()?;
        let seal = match copied {
            None | Some(Capture::Missed) => self.treat(&collection, None, Licence::Record)?,
            Some(_) => self.seal(&collection),
        };
        if seal.is_some_and(|seal| seal.unrecorded) {
            return Err(std::io::Error::from_raw_os_error(libc::ENOSPC).into());
        }
        Ok(())
    }
}
