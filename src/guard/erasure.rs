//! Erases what has outlived the grace period: superseded and deleted versions, the ledgers of dropped collections,
//! and the indexes that heals replaced. While a shrink alarm stands, nothing goes.

use rustc_hash::FxHashSet;

use super::checker::Checker;
use super::recent_rows::Chains;
use super::seals::Seals;
use super::turn::Turn;
use crate::chroma::catalogue::Collection;
use crate::chroma::{CollectionId, names};
use crate::heal::apply;
use crate::heal::inventory::Inventory;
use crate::ledger::clock::{Clock, LONG_GRACE};
use crate::ledger::{Ledger, Retention, Scope, catalogues, files, retirement};
use crate::os::disk;
use crate::os::removal::Requested;
use crate::snapshot::alarm::{self, ReviewMode};
use crate::store::{Overtaken, StateDir};

/// Replaced indexes of one segment that are kept within the grace period.
const REPLACED_KEPT: usize = 3;

#[derive(Default)]
pub struct Eraser {
    /// Replaced indexes that were found to hold the last copy of a vector.
    irreplaceable: FxHashSet<String>,
}

impl Eraser {
    /// Erasing can make the room that a dropped collection's last rows wait for.
    pub fn run(&mut self, turn: &mut Turn<'_>, checker: &mut Checker) -> anyhow::Result<()> {
        let erased = self.erase(turn, checker);
        turn.palace.save_rows_first(Chains::Ended).and(erased)
    }

    fn erase(&mut self, turn: &mut Turn<'_>, checker: &mut Checker) -> anyhow::Result<()> {
        let (palace, root, name) = (turn.palace, &turn.palace.root, turn.context.name);
        if !palace.is_in_use() || palace.activity().clients.is_overwriting() || !checker.read_catalogue(turn)? {
            return Ok(());
        }
        let (live, collections) = (checker.retire_dropped(turn)?, checker.collections().to_vec());
        let store = root.store()?;
        let (time, grace) = (root.host.time(), root.options.grace.as_secs());
        let clock = Clock::consult(&turn.context.home, time, time);
        let cutoff =
            if grace < LONG_GRACE { time.saturating_sub(grace) } else { clock.before(grace).saturating_sub(1) };
        if !alarm::review(&store, name, Some(&turn.context.home), Some(turn.context.db), ReviewMode::Count)?
            .standing
            .is_empty()
        {
            palace.schedule.erase_at(Some(palace.erasure_time(cutoff)));
            return Ok(());
        }
        let retention = Retention { cutoff, acknowledged: alarm::acknowledged(&store, name)? };
        // While a drawer has no vector, what could not be read from a damaged file may still be of use to someone.
        let is_whole = |collection: &&Collection| {
            checker.seals.get(turn, collection).is_some_and(|seal| seal.lost == 0 && !seal.unhealed && !seal.unrecorded)
        };
        let mut whole: Vec<_> = collections.iter().filter(is_whole).map(|collection| collection.id).collect();
        whole.extend([catalogues::ID, files::ID]);
        // Each returns since when the oldest thing that it left has been waiting.
        let mut waiting = vec![
            retirement::erase(&turn.context.home, &live, &whole, retention)?,
            self.erase_replaced(turn, &collections, &whole, retention)?,
        ];
        for collection in &collections {
            waiting.push(compact(turn, &mut checker.seals, collection, retention)?);
        }
        let home = &turn.context.home;
        waiting.extend([
            catalogues::erase(home, retention, &retirement::collections(home)?)?,
            files::erase(home, retention)?,
        ]);
        palace.schedule.erase_at(waiting.into_iter().flatten().min().map(|since| palace.erasure_time(since)));
        Ok(())
    }

    fn erase_replaced(
        &mut self,
        turn: &mut Turn<'_>,
        collections: &[Collection],
        whole: &[CollectionId],
        retention: Retention,
    ) -> anyhow::Result<Option<u64>> {
        let dir = turn.context.state.path(StateDir::Replaced);
        let (all, mut waiting, mut inventory) = (disk::names(&dir)?, Vec::new(), None);
        for (n, name) in all.iter().enumerate() {
            let (segment, Some(since)) = (names::origin(name), apply::replaced_at(name)) else { continue };
            if collections.iter().any(|owner| names::comes_from(name, owner.segment) && !whole.contains(&owner.id)) {
                continue;
            }
            let newer = all[n + 1..].iter().filter(|other| names::origin(other) == segment).count();
            if since <= retention.cutoff.min(retention.acknowledged) {
                turn.context.state.remove(StateDir::Replaced, name, &Requested)?;
                continue;
            }
            waiting.extend((since > retention.cutoff).then_some(since));
            if (since > retention.cutoff && newer < REPLACED_KEPT) || self.irreplaceable.contains(name) {
                continue;
            }
            let inventory = match &inventory {
                Some(inventory) => inventory,
                None => inventory.insert(Inventory::take(&mut turn.context, collections)?),
            };
            match inventory.judge(&dir, name) {
                Ok(proof) => turn.context.state.remove(StateDir::Replaced, name, &proof)?,
                Err(_) => drop(self.irreplaceable.insert(name.clone())),
            }
        }
        Ok(waiting.into_iter().min())
    }
}

fn compact(
    turn: &Turn<'_>,
    seals: &mut Seals,
    collection: &Collection,
    retention: Retention,
) -> anyhow::Result<Option<u64>> {
    let ledger = Ledger::of(&turn.context.home, collection);
    let (stamp, is_known) = (ledger.stamp()?, !turn.palace.activity().segments.is_unknown(collection.segment));
    // Only a ledger that is level with the database knows what is superseded.
    let seal = seals.get(turn, collection).filter(|seal| is_known && seal.ledger == stamp && !seal.unrecorded);
    let Some(mut seal) = seal else { return Ok(None) };
    if seal.superseded_since.is_none_or(|since| since > retention.cutoff) {
        return Ok(seal.superseded_since);
    }
    let history = ledger.read_remains(Scope::All)?;
    if !history.damaged.is_empty() {
        // Rot changes no stamp. The next admission rebuilds the ledger.
        (seal.ledger, seal.superseded_since) = (None, None);
    } else {
        let oldest = history.superseded_since(Retention { cutoff: 0, ..retention });
        if oldest.is_some_and(|since| since <= retention.cutoff) {
            anyhow::ensure!(history.stamp == stamp, Overtaken);
            seal.ledger = Some(ledger.compact(&history, retention, |_| true)?);
        }
        seal.superseded_since = history.superseded_since(retention);
    }
    seals.set(turn, collection, &seal);
    Ok(seal.superseded_since)
}
