//! Erases what has outlived the grace period: superseded and deleted vectors, the ledgers of dropped collections, and
//! the indexes that heals replaced. While a shrink alarm stands, nothing goes.

use std::sync::Arc;

use super::Palace;
use super::coordinator::Coordinator;
use crate::chroma::catalogue::Collection;
use crate::chroma::{CollectionId, SegmentId, names};
use crate::heal::apply;
use crate::heal::inventory::Inventory;
use crate::ledger::{Retention, retirement};
use crate::os::disk;
use crate::os::removal::{Requested, Scratch};
use crate::snapshot::SnapshotStore;
use crate::snapshot::alarm::ReviewMode;
use crate::store::{StateDir, now};

/// Replaced indexes of one segment that are kept within the grace period.
const REPLACED_KEPT: usize = 3;

impl Palace {
    /// When to erase what was superseded at `since`. Waiting a quarter longer lets one rewrite serve many vectors.
    pub(super) fn erasure_time(&self, since: u64) -> u64 {
        let grace = self.mount.options.grace.as_secs();
        since.saturating_add(grace).saturating_add((grace / 4).max(2))
    }

    pub(super) fn erase(self: &Arc<Self>) -> anyhow::Result<()> {
        self.keep(self.background_timeout(), &|_| {}, |coordinator| {
            if !self.is_in_use() || self.activity.lock().copiers > 0 || !coordinator.read_catalogue()? {
                return Ok(());
            }
            let collections = coordinator.cache.collections.clone();
            let live: Vec<_> = collections.iter().map(|collection| collection.id).collect();
            retirement::set_aside(&coordinator.context.state, &live, &coordinator.cache.dropped)?;
            coordinator.cache.dropped.clear();
            coordinator.forget_dropped(&collections)?;

            let store = SnapshotStore::under_mount(&self.mount.root(), self.mount.covered.try_clone()?)?;
            let cutoff = now().saturating_sub(self.mount.options.grace.as_secs());
            if !store
                .review(coordinator.context.name, Some(coordinator.context.db), ReviewMode::Count)?
                .standing
                .is_empty()
            {
                self.activity.lock().erasure_due = Some(self.erasure_time(cutoff));
                return Ok(());
            }
            let retention = Retention { cutoff, acknowledged: store.acknowledged(coordinator.context.name)? };
            // While a drawer has no vector, what could not be read from a damaged file may still be of use to someone.
            let is_whole = |collection: &&Collection| {
                coordinator.seal(collection).is_some_and(|seal| seal.lost == 0 && !seal.unhealed && !seal.unrecorded)
            };
            let whole: Vec<_> = collections.iter().filter(is_whole).map(|collection| collection.id).collect();
            let mut waiting = vec![
                retirement::erase(&coordinator.context.state, &live, &whole, retention)?,
                coordinator.erase_replaced(&collections, &whole, retention)?,
            ];
            for collection in &collections {
                waiting.push(coordinator.compact(collection, retention)?);
            }
            self.activity.lock().erasure_due =
                waiting.into_iter().flatten().min().map(|since| self.erasure_time(since));
            Ok(())
        })
    }
}

/// Each returns since when the oldest thing that it left has been waiting.
impl Coordinator<'_> {
    fn compact(&mut self, collection: &Collection, retention: Retention) -> anyhow::Result<Option<u64>> {
        let ledger = self.ledger(collection);
        let stamp = ledger.stamp()?;
        // Only a ledger that is level with the database knows what is superseded.
        let is_known = !self.palace.activity.lock().is_unknown(collection.segment);
        let seal = self.seal(collection).filter(|seal| is_known && seal.ledger == stamp && !seal.unrecorded);
        let Some(mut seal) = seal else { return Ok(None) };
        if seal.superseded_since.is_none_or(|since| since > retention.cutoff) {
            return Ok(seal.superseded_since);
        }
        let history = ledger.read()?;
        if history.damaged > 0 {
            // Rot changes no stamp. The next admission rebuilds the ledger.
            (seal.ledger, seal.superseded_since) = (None, None);
        } else {
            if history
                .superseded_since(Retention { cutoff: 0, ..retention })
                .is_some_and(|since| since <= retention.cutoff)
            {
                ledger.compact(&history, retention)?;
            }
            (seal.ledger, seal.superseded_since) = (ledger.stamp()?, history.superseded_since(retention));
        }
        self.post(collection, &seal);
        Ok(seal.superseded_since)
    }

    fn erase_replaced(
        &mut self,
        collections: &[Collection],
        whole: &[CollectionId],
        retention: Retention,
    ) -> anyhow::Result<Option<u64>> {
        let state_dir = self.context.state.path(StateDir::Replaced);
        let (all, mut waiting, mut inventory) = (disk::names(&state_dir)?, Vec::new(), None);
        for (n, name) in all.iter().enumerate() {
            let (segment, Some(since)) = (names::origin(name), apply::replaced_at(name)) else { continue };
            if collections.iter().any(|owner| Some(owner.segment) == segment && !whole.contains(&owner.id)) {
                continue;
            }
            let newer = all[n + 1..].iter().filter(|other| names::origin(other) == segment).count();
            if since <= retention.cutoff.min(retention.acknowledged) {
                self.context.state.remove(StateDir::Replaced, name, &Requested)?;
                continue;
            }
            waiting.extend((since > retention.cutoff).then_some(since));
            if (since > retention.cutoff && newer < REPLACED_KEPT) || self.cache.irreplaceable.contains(name) {
                continue;
            }
            let inventory = match &inventory {
                Some(inventory) => inventory,
                None => inventory.insert(Inventory::take(&mut self.context, collections)?),
            };
            match inventory.judge(&state_dir, name) {
                Ok(proof) => self.context.state.remove(StateDir::Replaced, name, &proof)?,
                Err(_) => drop(self.cache.irreplaceable.insert(name.clone())),
            }
        }
        Ok(waiting.into_iter().min())
    }

    /// A spare is an earlier generation, whose vectors are in the ledger, and a seal is a cache.
    fn forget_dropped(&mut self, collections: &[Collection]) -> anyhow::Result<()> {
        let state = &self.context.state;
        for name in disk::names(&state.path(StateDir::Spare))? {
            if SegmentId::parse(&name).is_some_and(|segment| collections.iter().all(|live| live.segment != segment)) {
                state.remove(StateDir::Spare, &name, &Scratch)?;
            }
        }
        for name in disk::names(&state.path(StateDir::Seals))? {
            let id = name.strip_suffix(".json").and_then(CollectionId::parse);
            if id.is_some_and(|id| collections.iter().all(|live| live.id != id)) {
                state.remove(StateDir::Seals, &name, &Scratch)?;
            }
        }
        self.cache.seals.retain(|id, _| collections.iter().any(|live| live.id == *id));
        self.cache.lags.retain(|segment, _| collections.iter().any(|live| live.segment == *segment));
        Ok(())
    }
}
