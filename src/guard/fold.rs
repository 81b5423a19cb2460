//! Folds a long queue into the index while the palace is idle.
//!
//! MemPalace 3.3.5 has Chroma persist only every 50,000 records, so each start replays up to that many. Folding goes a
//! slice at a time, so that a process which arrives meanwhile waits for one slice and no longer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Palace;
use super::activity::Activity;
use super::coordinator::{Capture, Coordinator, Rows};
use crate::chroma::catalogue::Collection;
use crate::chroma::queue;
use crate::heal::apply;
use crate::heal::plan::Step;
use crate::os::crash;

/// Twice Chroma's default threshold. A shorter queue is replayed in a fraction of a second.
pub const LONG_QUEUE: u64 = 2000;
const SLICE: usize = 5000;
pub const IDLE: Duration = Duration::from_secs(2);
/// A fold makes the index that a process holds stale, so one that is still there is given longer to go on.
const IDLE_WITH_HOLDERS: Duration = Duration::from_secs(60);
const TIMEOUT: Duration = Duration::from_secs(1);

impl Activity {
    /// How much longer nothing has to happen. A copy of the palace must not get its files from both sides of a fold.
    fn until_idle(&self) -> Duration {
        let needed = if self.sessions().next().is_some() { IDLE_WITH_HOLDERS } else { IDLE };
        if self.readers > 0 || self.copiers > 0 {
            return IDLE_WITH_HOLDERS / 6;
        }
        self.last_use.map_or(Duration::ZERO, |used| needed.saturating_sub(used.elapsed()))
    }
}

impl Palace {
    /// Folds one slice, and asks to be called again if there is more.
    pub(super) fn fold(self: &Arc<Self>) -> anyhow::Result<()> {
        if !self.mount.options.heal || !self.is_in_use() || !self.is_as_sealed() {
            return Ok(());
        }
        self.keep(TIMEOUT, &|_| {}, |coordinator| {
            let is_long = |collection: &&Collection| {
                let backlog = coordinator
                    .seal(collection)
                    .filter(|seal| !seal.unhealed && !seal.unrecorded)
                    .map_or(0, |seal| seal.backlog);
                let long = backlog >= LONG_QUEUE || (backlog > 0 && coordinator.cache.folding == Some(collection.id));
                // A writer that is not staged would go on writing to the files that a fold swaps out.
                let is_free = !self.activity.lock().is_being_written(collection.segment);
                long && is_free && coordinator.context.segment_dir(collection.segment).is_dir()
            };
            let Some(collection) = coordinator.cache.collections.iter().find(is_long).cloned() else { return Ok(()) };
            let mut activity = self.activity.lock();
            let wait = activity.until_idle();
            activity.folding = wait.is_zero();
            drop(activity);
            let outcome = if wait.is_zero() { coordinator.fold_slice(&collection) } else { Ok(true) };
            let mut activity = self.activity.lock();
            activity.folding = false;
            activity.fold_due = outcome.as_ref().is_ok_and(|again| *again).then(|| Instant::now() + wait);
            outcome.map(drop)
        })
    }
}

impl Coordinator<'_> {
    /// False if the palace is not as it was sealed, which is for the next admission to see to.
    fn fold_slice(&mut self, collection: &Collection) -> anyhow::Result<bool> {
        let Some(seal) = self.seal(collection) else { return Ok(false) };
        let Capture::Level(seal, mut rows) = self.capture(collection, seal, Rows::Unindexed)? else {
            return Ok(false);
        };
        let Some(base) = self.live_index(collection.segment, collection.dimension, seal.index)? else {
            return Ok(false);
        };
        rows.retain(|row| row.seq > seal.covered);
        let left = rows.len().saturating_sub(SLICE);
        rows.truncate(SLICE);
        let Some(head) = rows.last().map(|last| last.seq) else { return Ok(false) };
        let changes =
            queue::replay(&rows, seal.covered, |id| base.as_ref().is_some_and(|base| base.metadata.slot(id).is_some()));
        let published = self.catch_up(collection, seal.index, base, changes.into_iter().collect(), head)?;
        crash::point("folded");
        // Before the seal, so that a fold which ends here is begun again.
        if published.has_index() {
            apply::edit_database(&mut self.context, collection, &[Step::SetWatermark(head)])?;
        }
        self.advance(collection, seal, published, head, left as u64);
        self.cache.folding = (left > 0).then_some(collection.id);
        Ok(true)
    }
}
