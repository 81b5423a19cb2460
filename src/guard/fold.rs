//! Folds a long queue into the index while the palace is idle.
//!
//! MemPalace 3.3.5 has Chroma persist only every 50,000 records, so each start replays up to that many. Folding goes a
//! slice at a time, so that a process which arrives meanwhile waits for one slice and no longer.

use std::time::Duration;

use super::activity::Flags;
use super::checker::Checker;
use super::schedule::Task;
use super::seals::{Capture, IDLE, LONG_QUEUE, Rows};
use super::turn::Turn;
use crate::chroma::catalogue::Collection;
use crate::chroma::{CollectionId, queue};
use crate::heal::apply;
use crate::heal::plan::Step;
use crate::heal::seal::Seal;
use crate::os::crash;

const SLICE: usize = 5000;
/// A fold makes the index that a process holds stale, so one that is still there is given longer to go on.
const IDLE_WITH_HOLDERS: Duration = Duration::from_secs(60);
/// A copy of the palace must not get its files from both sides of a fold. While one is made, this is when to look again.
const AFTER_COPY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Folder {
    /// The collection whose fold has begun, and goes on to the end of its queue.
    begun: Option<CollectionId>,
}

impl Folder {
    /// Folds one slice, and asks to be called again if there may be more.
    pub fn run(&mut self, turn: &mut Turn<'_>, checker: &mut Checker) -> anyhow::Result<()> {
        let palace = turn.palace;
        let long = |collection: &Collection| {
            let seal = checker.seals.get(turn, collection).filter(|seal| !seal.unhealed && !seal.unrecorded)?;
            let is_long = seal.backlog >= if self.begun == Some(collection.id) { 1 } else { LONG_QUEUE };
            // A writer that is not staged would go on writing to the files that a fold swaps out.
            let is_free = !palace.activity().foreign.is_open(collection.segment);
            let has_dir = turn.context.segment_dir(collection.segment).is_dir();
            (is_long && is_free && has_dir).then(|| (collection.clone(), seal))
        };
        let Some((collection, seal)) = checker.collections().iter().find_map(long) else { return Ok(()) };
        let mut activity = palace.activity();
        let needed = if activity.loads.sessions().next().is_some() { IDLE_WITH_HOLDERS } else { IDLE };
        let wait = activity.clients.idle_time(palace.root.host.now()).map_or(AFTER_COPY, |t| needed.saturating_sub(t));
        activity.flags.set(Flags::FOLDING, wait.is_zero());
        drop(activity);
        let again = if wait.is_zero() { self.fold_slice(turn, checker, &collection, seal) } else { Ok(true) };
        palace.set(Flags::FOLDING, false);
        palace.schedule.set(Task::Fold, matches!(again, Ok(true)).then_some(wait));
        again.map(drop)
    }

    /// False if the palace is not as it was sealed, which is for the next admission to see to.
    fn fold_slice(
        &mut self,
        turn: &mut Turn<'_>,
        Checker { seals, publisher, .. }: &mut Checker,
        collection: &Collection,
        seal: Seal,
    ) -> anyhow::Result<bool> {
        let Capture::Level(seal, mut rows) = seals.capture(turn, collection, seal, Rows::Unindexed)? else {
            return Ok(false);
        };
        let live = publisher.live(turn, collection.segment, collection.dimension, seal.index)?;
        rows.retain(|row| row.seq > seal.covered);
        let backlog = rows.len().saturating_sub(SLICE) as u64;
        rows.truncate(SLICE);
        let Some((live, covered)) = live.zip(rows.last().map(|last| last.seq)) else { return Ok(false) };
        let changes = queue::replay(&rows, seal.covered, live.index.as_ref());
        let published = publisher.catch_up(turn, collection, live, changes, covered)?;
        crash::point("folded");
        // Before the seal, so that a fold which ends here is begun again.
        if publisher.has_index(collection.segment) {
            apply::edit_database(&mut turn.context, collection, &[Step::SetWatermark(covered)])?;
        }
        seals.advance(turn, collection, Seal { covered, backlog, ..seal }, published);
        self.begun = (backlog > 0).then_some(collection.id);
        Ok(true)
    }
}
