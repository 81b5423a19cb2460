//! A palace's background work. Its thread sleeps, with no timer running, while there is none.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Palace;
use super::board::Board;
use super::keeper::{Keeper, Rows};
use crate::chroma::SegmentId;
use crate::chroma::names::Part;
use crate::heal::Licence;
use crate::state::now;

/// Persists copy the queue in time for Chroma's own purge. Copying it this soon after a commit as well saves the rows
/// from SQL that deletes them.
pub const CAPTURE_DELAY: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(5);

/// A smaller data file is read as fast as the helper can be asked to.
const WORTH_PRELOADING: u64 = 2 << 20;
/// How much is preloaded before anyone else who wants the keeper has a turn.
const PRELOAD_TURN: u64 = 16 << 20;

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
        while let Some(chore) = self.next_chore() {
            let outcome = match chore {
                Chore::Preload(segment) => self.preload(segment),
                Chore::Level => self.keep(PATIENCE, &|_| {}, |keeper| Ok(keeper.level_spares()?)),
                Chore::Capture => self.capture(),
                Chore::Fold => self.fold(),
                Chore::Erase => self.erase(),
                Chore::Rest => {
                    self.rest();
                    Ok(())
                }
            };
            if let Err(error) = outcome {
                tracing::debug!("background work on {:?} failed: {error:#}", self.path());
                if matches!(error.downcast_ref(), Some(crate::sqlite::Error::Locked)) {
                    self.schedule_capture(&mut self.board.lock(), Instant::now() + RETRY);
                }
            }
        }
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
        self.keep(PATIENCE, &*self.mount.options.events, |keeper| {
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
            let Some(seal) = self.seal(&collection) else { continue };
            let index = seal.index;
            if self.capture(&collection, seal, Rows::Uncaptured)?.is_some() {
                continue;
            }
            // SQL has done harm. A running Chroma passes no gate, and would drop its next writes, so it cannot wait.
            // Changed index files can: they may be in the middle of being copied or removed.
            let running = self.palace.board.lock().sessions().any(|session| session.segment == collection.segment);
            if running && self.palace.files(collection.segment)?.fingerprint()? == index {
                let licence = if self.palace.mount.options.heal { Licence::Heal } else { Licence::Record };
                self.treat(&collection, None, licence)?;
            }
        }
        Ok(())
    }
}
