//! Which automatic snapshots to delete. Those that people took, and those that an alarm has pinned, are never touched.

use super::alarm::pinned;
use super::manifest::{Kind, Summary};
use super::{SnapshotStore, StoreLock};
use crate::os::removal::Proof;

/// It is an automatic snapshot, and a newer one of the same palace is at least as sound.
struct Superseded;
impl Proof for Superseded {}

const DAY: i64 = 24 * 3600;
const DAILY: i64 = 7;
const WEEKLY: i64 = 8;

/// Of one palace's automatic snapshots, newest first: keeps the newest `keep`, and the last of each recent day and week.
fn expired<'a>(automatic: &[&'a Summary], keep: usize, now: i64) -> Vec<&'a Summary> {
    let is_last_of = |n: usize, period: i64, periods: i64| {
        let number = |n: usize| automatic[n].time.as_second().div_euclid(period);
        now.div_euclid(period) - number(n) < periods && number(n - 1) != number(n)
    };
    let is_kept = |n: usize| n < keep.max(1) || is_last_of(n, DAY, DAILY) || is_last_of(n, 7 * DAY, WEEKLY);
    (0..automatic.len()).filter(|n| !is_kept(*n)).map(|n| automatic[n]).collect()
}

/// Applies the retention, and then deletes from the oldest on until the snapshot store fits `budget` or only the
/// newest is left.
/// Snapshots of a damaged palace are counted apart and go first, so they never push a sound one out. Nor does one that
/// has no drawers to count, as of a schema that palacefs does not know.
pub fn prune(store: &SnapshotStore, lock: &StoreLock, palace: &str, keep: usize, budget: u64) -> anyhow::Result<()> {
    let (all, pinned, now) = (store.list()?, pinned(store)?, jiff::Timestamp::now().as_second());
    let ours = all.iter().rev().filter(|summary| summary.palace == palace && summary.kind == Kind::Automatic);
    let ours: Vec<_> = ours.filter(|summary| !pinned.contains(&summary.id)).collect();
    let grade = |summary: &Summary| if summary.flaw.is_some() { 0 } else { 1 + u8::from(!summary.drawers.is_empty()) };
    let mut classes =
        [0, 1, 2].map(|class| Vec::from_iter(ours.iter().copied().filter(|summary| grade(summary) == class)));
    let doomed: Vec<_> = classes.iter().flat_map(|class| expired(class, keep, now)).cloned().collect();
    classes.iter_mut().for_each(|class| class.retain(|summary| doomed.iter().all(|gone| gone.id != summary.id)));
    // An older release took snapshots unchecked, so one of those may be the last that is sound.
    let has_sound = classes[2].iter().any(|summary| summary.checked);
    let is_spare = |summary: &Summary| summary.checked || has_sound;
    store.delete(lock, &Vec::from_iter(doomed.into_iter().filter(is_spare)), &Superseded)?;
    for &oldest in classes.iter().flat_map(|class| class.iter().skip(1).rev()).filter(|summary| is_spare(summary)) {
        if store.usage() <= budget {
            break;
        }
        store.delete(lock, std::slice::from_ref(oldest), &Superseded)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_year_of_hourly_snapshots_thins_to_hours_then_days_then_weeks() {
        let now = 3000 * 7 * DAY + 12 * 3600;
        let hourly = |n: i64| Summary {
            id: n.to_string(),
            time: jiff::Timestamp::from_second(now - n * 3600).unwrap(),
            ..Summary::default()
        };
        let all: Vec<_> = (0..365 * 24).map(hourly).collect();
        let gone: Vec<_> = expired(&all.iter().collect::<Vec<_>>(), 3, now)
            .iter()
            .map(|summary| summary.id.parse().unwrap())
            .collect();
        let kept: Vec<i64> = (0..365 * 24).filter(|n| gone.binary_search(n).is_err()).collect();
        assert_eq!(kept, [0, 1, 2, 13, 37, 61, 85, 109, 133, 181, 349, 517, 685, 853, 1021]);
    }
}
