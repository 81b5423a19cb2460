//! Which automatic snapshots to delete. Those that people took, and those that an alarm has pinned, are never touched.

use super::alarm::pinned;
use super::manifest::{Kind, Summary};
use super::{SnapshotStore, StoreLock};
use crate::os::removal::Proof;

/// It is an automatic snapshot, and a newer one of the same palace is at least as sound.
struct Superseded;
impl Proof for Superseded {}

const DAY: i64 = 24 * 3600;
const DAILY: usize = 7;
const WEEKLY: usize = 8;

/// Of one palace's automatic snapshots, newest first: keeps the newest `keep`, and the last of each of the latest days
/// and weeks that have one. So a clock that jumps ahead makes none expire.
fn expired<'a>(automatic: &[&'a Summary], keep: usize) -> Vec<&'a Summary> {
    let lasts = |period: i64| {
        let number = move |summary: &Summary| summary.time.as_second().div_euclid(period);
        automatic.chunk_by(move |a, b| number(a) == number(b)).map(|all| &all[0].id)
    };
    let kept: Vec<_> = lasts(DAY).take(DAILY).chain(lasts(7 * DAY).take(WEEKLY)).collect();
    automatic.iter().skip(keep.max(1)).filter(|summary| !kept.contains(&&summary.id)).copied().collect()
}

/// Applies the retention, and then deletes from the oldest on until the snapshot store fits `budget` or only the
/// newest is left.
/// Snapshots of a damaged palace are counted apart and go first, so they never push a sound one out. Nor does one that
/// has no drawers to count, as of a schema that palacefs does not know, or one that a wrong clock has dated in the future.
pub fn prune(store: &SnapshotStore, lock: &StoreLock, palace: &str, keep: usize, budget: u64) -> anyhow::Result<()> {
    let (all, pinned, now) = (store.list()?, pinned(store)?, jiff::Timestamp::now());
    let ours = all.iter().rev().filter(|summary| summary.palace == palace && summary.kind == Kind::Automatic);
    let ours: Vec<_> = ours.filter(|summary| !pinned.contains(&summary.id)).collect();
    let grade = |summary: &Summary| if summary.flaw.is_some() { 0 } else { 1 + u8::from(!summary.drawers.is_empty()) };
    let members = |class| Vec::from_iter(ours.iter().copied().filter(|one| (grade(one), one.time > now) == class));
    let mut classes = Vec::from_iter((0..3).flat_map(|grade| [(grade, true), (grade, false)]).map(members));
    let doomed: Vec<_> = classes.iter().flat_map(|class| expired(class, keep)).cloned().collect();
    classes.iter_mut().for_each(|class| class.retain(|summary| doomed.iter().all(|gone| gone.id != summary.id)));
    // An older release took snapshots unchecked, so one of those may be the last that is sound.
    let has_sound = classes.iter().flatten().any(|summary| grade(summary) == 2 && summary.checked);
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
        let gone: Vec<_> =
            expired(&all.iter().collect::<Vec<_>>(), 3).iter().map(|summary| summary.id.parse().unwrap()).collect();
        let kept: Vec<i64> = (0..365 * 24).filter(|n| gone.binary_search(n).is_err()).collect();
        assert_eq!(kept, [0, 1, 2, 13, 37, 61, 85, 109, 133, 181, 349, 517, 685, 853, 1021]);
    }
}
