//! The shrink alarm. palacefs cannot judge SQL, but it can count.
//!
//! An alarm is raised when a collection has lost a third of the most drawers that it has been seen with. It stands until
//! it is acknowledged, a snapshot is restored, or the same drawers are back, as they are at the end of a repair.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::SnapshotStore;
use super::manifest::{DrawerCounts, Ids, Summary};
use crate::chroma::catalogue::{self, Schema};
use crate::chroma::{DrawerId, names, queue};
use crate::ledger::{Home, retirement};
use crate::os::disk::Durability;
use crate::os::locks::{self, Lock};
use crate::os::processes::shell_word as quote;
use crate::sqlite::{Database, Mode};
use crate::store::{StateDir, read_all, read_json};

/// Losing fewer than this is tidying up, whatever the share.
pub const LEAST_LOSS: u64 = 10;
const SAMPLE: u64 = 200;
/// A longer id is left out of the sample, which is stored in each snapshot's manifest.
const LONGEST_SAMPLED_ID: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alarm {
    pub palace: String,
    pub collection: String,
    pub before: u64,
    pub now: u64,
    /// The name of the pinned snapshot from before, if there is one.
    pub snapshot: Option<String>,
    /// The command that undoes the loss by that snapshot, and with it all that came later.
    pub undo: Option<String>,
    /// The command that brings the drawers back from the ledger, and keeps what came later.
    #[serde(default)]
    pub recommended: Option<String>,
}

impl std::fmt::Display for Alarm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} in {} shrank from {} to {} drawers; ", self.collection, self.palace, self.before, self.now)?;
        match (&self.recommended, &self.undo) {
            (Some(best), Some(undo)) => write!(f, "`{best}` undoes that (`{undo}` does too, but drops all since)")?,
            (Some(undo), None) | (None, Some(undo)) => write!(f, "`{undo}` undoes that")?,
            (None, None) => f.write_str("there is no snapshot from before")?,
        }
        write!(f, "; if it was meant, run `palacefs acknowledge {}`", quote(&self.palace))
    }
}

/// What is remembered of one palace.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct AlarmState {
    palace: String,
    /// Snapshots from before this time say nothing of how many drawers there should be.
    acknowledged: Timestamp,
    peaks: DrawerCounts,
    /// The collections under alarm, each with the id of its pinned snapshot.
    raised: BTreeMap<String, Option<String>>,
    /// The id that each collection in `peaks` had when it was last seen.
    #[serde(default)]
    ids: Ids,
}

impl AlarmState {
    /// Takes note of a count, in which a collection may have a new name.
    fn follow(&mut self, count: &Count) {
        let peaks = std::mem::take(&mut self.peaks);
        peaks.iter().for_each(|(name, peak)| self.reach(count.present_name(name, &self.ids).to_owned(), *peak));
        let raised = std::mem::take(&mut self.raised).into_iter();
        self.raised = raised.map(|(name, pinned)| (count.present_name(&name, &self.ids).to_owned(), pinned)).collect();
        self.ids.retain(|_, id| count.ids.values().all(|live| live != id));
        self.ids.extend(count.ids.clone());
        count.drawers.iter().for_each(|(name, drawers)| self.reach(name.clone(), *drawers));
    }

    fn reach(&mut self, name: String, drawers: u64) {
        self.peaks.entry(name).and_modify(|peak| *peak = drawers.max(*peak)).or_insert(drawers);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReviewMode {
    /// Count, and store what is new.
    Remember,
    /// Count, and write nothing.
    Count,
    /// Only say which alarms stood last time, without opening the database.
    Recall,
}

/// The alarms that stand, and what has changed since the last look.
#[derive(Default)]
pub struct Review {
    pub standing: Vec<Alarm>,
    pub raised: Vec<Alarm>,
    pub cleared: Vec<String>,
}

pub fn has_shrunk(before: u64, now: u64) -> bool {
    before.saturating_sub(now) >= LEAST_LOSS.max(before.div_ceil(3))
}

/// A palace's collections by name.
#[derive(Default)]
pub struct Count {
    pub drawers: DrawerCounts,
    pub ids: Ids,
    pub samples: BTreeMap<String, Vec<DrawerId>>,
}

impl Count {
    /// What the collection is called that had this name among `then`.
    fn present_name<'a>(&'a self, name: &'a str, then: &Ids) -> &'a str {
        self.ids.iter().find(|(_, id)| then.get(name) == Some(id)).map_or(name, |(name, _)| name)
    }
}

/// The drawers in each collection, and if asked some of their ids.
pub fn count(db: &mut dyn Database, mode: Mode, with_samples: bool) -> anyhow::Result<Count> {
    let mut count = Count::default();
    let collections = catalogue::read(db, mode)?.known()?;
    for collection in collections.iter().filter(|collection| !names::is_temporary(&collection.name)) {
        let drawers = queue::count(db, mode, collection)?;
        *count.drawers.entry(collection.name.clone()).or_default() += drawers;
        count.ids.insert(collection.name.clone(), collection.id);
        if with_samples {
            let mut sample = queue::every_nth(db, mode, collection, drawers.div_ceil(SAMPLE).max(1))?;
            sample.retain(|id| id.len() <= LONGEST_SAMPLED_ID);
            count.samples.insert(collection.name.clone(), sample);
        }
    }
    Ok(count)
}

fn alarm_path(store: &SnapshotStore, key: &str) -> PathBuf {
    store.state.path(StateDir::Alarms).join(format!("{}.json", &blake3::hash(key.as_bytes()).to_hex()[..32]))
}

fn alarm_states(store: &SnapshotStore) -> std::io::Result<Vec<AlarmState>> {
    read_all(&store.state.path(StateDir::Alarms))?.collect()
}

/// The ids of the snapshots that alarms have pinned.
pub fn pinned(store: &SnapshotStore) -> std::io::Result<Vec<String>> {
    Ok(alarm_states(store)?.into_iter().flat_map(|known| known.raised.into_values().flatten()).collect())
}

/// Every palace that has been counted or has a snapshot, whether or not it still exists.
pub fn palaces(store: &SnapshotStore) -> anyhow::Result<Vec<PathBuf>> {
    let mut keys: BTreeSet<_> = alarm_states(store)?.into_iter().map(|known| known.palace).collect();
    keys.extend(store.list()?.into_iter().map(|summary| summary.palace));
    Ok(keys.iter().filter_map(|key| store.palace_of(key)).collect())
}

/// When the palace was last taken for what it should be, in seconds since 1970.
pub fn acknowledged(store: &SnapshotStore, palace: &Path) -> anyhow::Result<u64> {
    let withdraw = read_json(&alarm_path(store, &store.key(palace)))?.as_ref().is_some_and(is_void);
    update_alarms(store, palace, withdraw, |known| Ok(known.acknowledged.as_second().try_into()?))
}

/// An acknowledgement that a wrong clock has dated in the future would accept losses in advance.
fn is_void(known: &AlarmState) -> bool {
    known.acknowledged > Timestamp::now() + SignedDuration::from_mins(1)
}

fn update_alarms<T>(
    store: &SnapshotStore,
    palace: &Path,
    remember: bool,
    update: impl FnOnce(&mut AlarmState) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    // A lock of its own, so that `status` never waits for a snapshot.
    let lock = remember.then(|| locks::for_dir(&store.state.enter(StateDir::Alarms)?)).transpose()?;
    lock.as_ref().map(|lock| Lock::Exclusive.take(lock)).transpose()?;
    let key = store.key(palace);
    let before = read_json(&alarm_path(store, &key))?
        .unwrap_or_else(|| AlarmState { palace: key.clone(), ..AlarmState::default() });
    let mut known = before.clone();
    if is_void(&known) {
        known.acknowledged = Timestamp::UNIX_EPOCH;
    }
    let outcome = update(&mut known)?;
    if remember && known != before {
        store.state.files().replace(&alarm_path(store, &key), &serde_json::to_vec(&known)?, Durability::Synced)?;
    }
    Ok(outcome)
}

/// Counts a palace's drawers, and raises or clears its alarms. `db` is `None` if its database is gone.
pub fn review(
    store: &SnapshotStore,
    palace: &Path,
    home: Option<&Home>,
    mut db: Option<&mut dyn Database>,
    look: ReviewMode,
) -> anyhow::Result<Review> {
    update_alarms(store, palace, look == ReviewMode::Remember, |known| {
        // While the database cannot be read, the alarms stay as they are.
        let counted = match &mut db {
            _ if look == ReviewMode::Recall => None,
            Some(db) => count(*db, Mode::Inspect, false).ok(),
            None => Some(Count::default()),
        };
        // The earlier counts can have gone with the root, or no guard has run. The ledger still knows what is missing.
        let is_first = known.peaks.is_empty() && known.acknowledged == Timestamp::UNIX_EPOCH && db.is_some();
        if let Some((home, counted)) = home.zip(counted.as_ref()).filter(|_| is_first) {
            let lost = retirement::lost_drawers(home, &Vec::from_iter(counted.ids.values().copied()));
            let lost = lost.inspect_err(|error| tracing::debug!("cannot count what the ledger has: {error:#}"));
            lost.into_iter().flatten().for_each(|(name, drawers)| known.reach(name, drawers));
        }
        counted.iter().for_each(|counted| known.follow(counted));
        let present = Count { ids: known.ids.clone(), ..Count::default() };
        let present = counted.as_ref().filter(|counted| !counted.ids.is_empty()).unwrap_or(&present);
        let mut snapshots = store.list_of(palace)?;
        for snapshot in &mut snapshots {
            let renamed =
                |(name, drawers): (&String, &u64)| (present.present_name(name, &snapshot.ids).to_owned(), *drawers);
            snapshot.drawers = snapshot.drawers.iter().map(renamed).collect();
            // One that a wrong clock has dated in the future could never be acknowledged.
            if snapshot.time > known.acknowledged && snapshot.time <= Timestamp::now() {
                snapshot.drawers.iter().for_each(|(name, drawers)| known.reach(name.clone(), *drawers));
            }
        }
        let mut review = Review::default();
        for (name, &peak) in &known.peaks {
            let now = counted.as_ref().map(|counted| counted.drawers.get(name).copied().unwrap_or(0));
            let held = |snapshot: &&Summary| snapshot.drawers.get(name).copied().unwrap_or(0);
            let (shrunk, was_raised) = (now.is_some_and(|now| has_shrunk(peak, now)), known.raised.contains_key(name));
            if shrunk && known.raised.get(name).is_none_or(Option::is_none) {
                // The nearest to the peak, since the last may have been taken while the drawers were going.
                let merit = |one: &&Summary| {
                    (one.flaw.is_none(), one.time > known.acknowledged, std::cmp::Reverse(held(one).abs_diff(peak)))
                };
                let best = snapshots.iter().filter(|one| Some(held(one)) > now).max_by_key(merit);
                known.raised.insert(name.clone(), best.map(|best| best.id.clone()));
            }
            let Some(pinned) = known.raised.get(name) else { continue };
            let pinned = snapshots.iter().find(|snapshot| Some(&snapshot.id) == pinned.as_ref());
            if now.is_some()
                && !shrunk
                && pinned.zip(db.as_mut()).is_none_or(|(pinned, db)| are_back(store, *db, pinned, name))
            {
                known.raised.remove(name);
                review.cleared.push(name.clone());
                continue;
            }
            let palace = palace.to_string_lossy().into_owned();
            let undo = pinned.map(|pinned| {
                let name = if pinned.name.starts_with('-') { &pinned.id } else { &pinned.name };
                format!("palacefs snapshot restore {} {}", quote(name), quote(&palace))
            });
            let (snapshot, now) = (pinned.map(|pinned| pinned.name.clone()), now.unwrap_or(0));
            let alarm =
                Alarm { palace, collection: name.clone(), before: peak, now, snapshot, undo, recommended: None };
            review.raised.extend((!was_raised).then(|| alarm.clone()));
            review.standing.push(alarm);
        }
        Ok(review)
    })
}

/// Whether a collection has the snapshot's drawers, as opposed to as many others.
fn are_back(store: &SnapshotStore, db: &mut dyn Database, snapshot: &Summary, name: &str) -> bool {
    let sample = store.load(snapshot).ok().and_then(|mut manifest| manifest.samples.remove(name)).unwrap_or_default();
    let Ok(Schema::Known(collections)) = catalogue::read(db, Mode::Inspect) else { return false };
    let present = collections
        .iter()
        .filter(|collection| collection.name == name)
        .filter_map(|c| queue::count_among(db, c, &sample).ok());
    present.sum::<u64>() * 3 >= sample.len() as u64 * 2
}

/// Takes the palace as it is now for what it should be.
pub fn acknowledge(
    store: &SnapshotStore,
    palace: &Path,
    home: Option<&Home>,
    mut db: Option<&mut dyn Database>,
) -> anyhow::Result<()> {
    let counted = db.as_mut().map_or_else(|| Ok(Count::default()), |db| count(*db, Mode::Inspect, false));
    if let Some((home, counted)) = home.zip(counted.ok()) {
        let noted = retirement::accept(home, &Vec::from_iter(counted.ids.into_values()));
        noted.unwrap_or_else(|error| tracing::debug!("the alarm may rise again after an uninstall: {error}"));
    }
    update_alarms(store, palace, true, |known| {
        *known = AlarmState { palace: store.key(palace), acknowledged: Timestamp::now(), ..AlarmState::default() };
        Ok(())
    })?;
    review(store, palace, None, db, ReviewMode::Remember).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_third_is_a_large_share_unless_it_is_a_handful() {
        assert!(has_shrunk(67_580, 10_000) && has_shrunk(30, 20));
        assert!(!has_shrunk(30, 21) && !has_shrunk(9, 0) && !has_shrunk(10, 500));
    }
}
