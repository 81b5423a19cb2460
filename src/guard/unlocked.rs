//! Work on the covered database, for a request during which the kernel holds a lock that SQLite's clients need. It
//! waits neither for them nor for the coordinator.

use super::activity::Problem;
use super::palace::Palace;
use super::seals;
use crate::chroma::catalogue::Collection;
use crate::chroma::names::DATABASE;
use crate::heal::{self, PalaceContext, RepairMode};
use crate::os::disk;
use crate::sqlite::UnlockedDb;
use crate::store::State;

pub fn database(palace: &Palace) -> UnlockedDb {
    UnlockedDb { path: palace.dir().join(DATABASE) }
}

pub fn with_context<T>(
    palace: &Palace,
    work: impl FnOnce(&mut PalaceContext<'_>) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let (dir, db, sharing) = (palace.dir(), &mut database(palace), palace.root.sharing());
    let (state, home) = (State::of(dir)?, palace.home()?);
    work(&mut PalaceContext { dir, name: dir, db, state, home, writer: &palace.writer, events: &|_| {}, sharing })
}

/// Brings the ledger level with a commit of Chroma 0.6 that has purged rows of its own. Its writer is standing still.
pub fn record(palace: &Palace, collection: &Collection) -> anyhow::Result<()> {
    let outcome = with_context(palace, |context| {
        anyhow::ensure!(context.home.is_linked(), "the ledger has yet to be moved");
        // Or a power cut could bring the journal back.
        disk::sync(context.dir)?;
        heal::heal_collection(context, collection, RepairMode::Record, &Default::default())
    });
    match &outcome {
        Err(error) if disk::is_full(error) => {
            palace.activity().problems.report(Problem::Ledger(collection.id), Some(seals::no_room(collection)));
        }
        Err(_) => palace.recent_rows.lock().miss_again(collection.id),
        Ok(_) => {}
    }
    outcome?.seal.inspect(|seal| palace.recent_rows.lock().secured(collection, seal.anchor));
    Ok(())
}
