//! Erases what has outlived the grace period: superseded and deleted vectors, the ledgers of dropped collections, and
//! the indexes that heals replaced.

use std::sync::Arc;
use std::time::Duration;

use super::Palace;
use super::keeper::Keeper;
use crate::chroma::catalogue::Collection;
use crate::chroma::names;
use crate::ledger;
use crate::state::{Room, now};
use crate::system::disk;

const PATIENCE: Duration = Duration::from_secs(5);
/// Replaced indexes of one segment that are kept within the grace period.
const REPLACED_KEPT: usize = 3;

impl Palace {
    /// When to erase what was superseded at `since`. Waiting a quarter longer lets one rewrite serve many vectors.
    pub(super) fn erasure_time(&self, since: u64) -> u64 {
        let grace = self.mount.options.grace.as_secs();
        since.saturating_add(grace).saturating_add((grace / 4).max(2))
    }

    pub(super) fn erase(self: &Arc<Self>) -> anyhow::Result<()> {
        self.keep(PATIENCE, &|_| {}, |keeper| {
            if !self.is_in_use() || self.board.lock().copiers > 0 || !keeper.read_catalogue()? {
                return Ok(());
            }
            let cutoff = now().saturating_sub(self.mount.options.grace.as_secs());
            let collections = keeper.books.collections.clone();
            let ids: Vec<_> = collections.iter().map(|collection| collection.id).collect();
            let mut waiting =
                vec![ledger::retire(&keeper.site.state, &ids, cutoff)?, keeper.erase_replaced(&collections, cutoff)?];
            keeper.forget_dropped(&collections)?;
            for collection in &collections {
                waiting.push(keeper.compact(collection, cutoff)?);
            }
            self.board.lock().erasure_due = waiting.into_iter().flatten().min().map(|since| self.erasure_time(since));
            Ok(())
        })
    }
}

/// Each returns since when the oldest thing that it left has been waiting.
impl Keeper<'_> {
    fn compact(&mut self, collection: &Collection, cutoff: u64) -> anyhow::Result<Option<u64>> {
        let ledger = self.ledger(collection);
        let stamp = ledger.stamp()?;
        // Only a ledger that is level with the database knows what is superseded.
        let Some(mut seal) = self.seal(collection).filter(|seal| seal.ledger == stamp) else { return Ok(None) };
        if seal.superseded_since.is_none_or(|since| since > cutoff) {
            return Ok(seal.superseded_since);
        }
        let history = ledger.read()?;
        if history.damaged > 0 {
            // Rot changes no stamp. The next admission rebuilds the ledger.
            (seal.ledger, seal.superseded_since) = (None, None);
        } else {
            if history.superseded_since(None).is_some_and(|since| since <= cutoff) {
                ledger.rewrite(&history, Some(cutoff))?;
            }
            (seal.ledger, seal.superseded_since) = (ledger.stamp()?, history.superseded_since(Some(cutoff)));
        }
        self.post(collection, &seal);
        Ok(seal.superseded_since)
    }

    fn erase_replaced(&self, collections: &[Collection], cutoff: u64) -> anyhow::Result<Option<u64>> {
        let room = self.site.state.path(Room::Replaced);
        let (all, mut waiting) = (disk::names(&room)?, Vec::new());
        for (n, name) in all.iter().enumerate() {
            let (segment, since) =
                (names::origin(name), name.split('.').nth(1).and_then(|time| time.parse().ok()).unwrap_or(0));
            let owner = collections.iter().find(|collection| Some(collection.segment) == segment);
            // While a drawer has no vector, what could not be read from these may still be of use to someone.
            if owner.is_some_and(|owner| self.seal(owner).is_none_or(|seal| seal.lost > 0 || seal.unhealed)) {
                continue;
            }
            let newer = all[n + 1..].iter().filter(|other| names::origin(other) == segment).count();
            if since <= cutoff || newer >= REPLACED_KEPT {
                disk::remove(&room.join(name))?;
            } else {
                waiting.push(since);
            }
        }
        Ok(waiting.into_iter().min())
    }

    fn forget_dropped(&mut self, collections: &[Collection]) -> anyhow::Result<()> {
        let is_live =
            |name: &str| collections.iter().any(|c| name == c.segment.to_string() || name == format!("{}.json", c.id));
        for room in [Room::Spare, Room::Seals].map(|room| self.site.state.path(room)) {
            for name in disk::names(&room)?.iter().filter(|name| !is_live(name)) {
                disk::remove(&room.join(name))?;
            }
        }
        self.books.seals.retain(|id, _| collections.iter().any(|live| live.id == *id));
        self.books.lags.retain(|segment, _| collections.iter().any(|live| live.segment == *segment));
        Ok(())
    }
}
