//! Under a watcher: deletes the queue rows that a verified index and the ledger both have.
//!
//! MemPalace loads its index again after any write to the database that is not its own, so this is done seldom.

use super::checker::Checker;
use super::turn::Turn;
use crate::chroma::purge;
use crate::os::{crash, disk};
use crate::sqlite::Mode;

/// Younger rows stay: a process that was held up may yet apply older ones over them, and Chroma then needs them again.
const YOUNG: u64 = 20;
/// With fewer bytes than this free, young rows go too.
const LITTLE_ROOM: u64 = 64 << 20;

pub fn is_short_of_room(turn: &Turn<'_>) -> bool {
    disk::free_space(turn.context.dir).is_ok_and(|free| free < LITTLE_ROOM)
}

pub fn run(turn: &mut Turn<'_>, checker: &mut Checker) -> anyhow::Result<()> {
    if !checker.is_whole(turn)? || purge::read(turn.context.db, Mode::Read)? != purge::Purger::Watcher {
        return Ok(());
    }
    let age = if is_short_of_room(turn) { 0 } else { YOUNG };
    let delete = |collection| {
        // Even on a full disk the index is not enough, since colliding writers can garble it.
        let seal = checker.seals.get(turn, collection).filter(|seal| !seal.unhealed && !seal.unrecorded)?;
        Some(purge::delete_before(collection, seal.covered.min(seal.applied).min(seal.anchor?.seq), age))
    };
    let batch: Vec<_> = checker.collections().iter().filter_map(delete).collect();
    turn.context.db.run(Mode::Write, &batch)?;
    crash::point("purged");
    Ok(())
}
