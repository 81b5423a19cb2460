//! When an automatic snapshot is taken.

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;

use super::capture::{self, Request};
use super::manifest::Kind;
use super::{SnapshotStore, alarm, retention};
use crate::chroma::names;
use crate::mempalace::files::{Installation, Places};
use crate::os::disk;
use crate::sqlite::{Direct, Mode};

/// What a snapshot must leave free, beyond the room for itself and its scratch copy.
const RESERVE: u64 = 64 << 20;

pub struct SnapshotPolicy {
    pub every: Duration,
    /// How many of the latest to keep, besides the daily and weekly ones.
    pub keep: usize,
    /// Bytes of disk. `None` for three times the palace, and at least 1 GiB.
    pub budget: Option<u64>,
}

impl SnapshotPolicy {
    /// Takes a snapshot if one is due, or else says how long until it is. `review` runs before any is deleted, so that
    /// an alarm which arose meanwhile has pinned its snapshot.
    pub fn take_if_due(
        &self,
        store: &SnapshotStore,
        palace: &Path,
        review: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<Option<Duration>> {
        let (key, dir) = (store.key(palace), store.uncover(palace));
        let places = &Places::of(palace, &Installation::find());
        let lock = store.lock(|| {})?;
        let now = jiff::Timestamp::now();
        // After the clock was set back, some snapshots lie in the future.
        if let Some(last) = store.list_of(palace)?.into_iter().rfind(|summary| summary.time <= now) {
            if last.signature == capture::signature(store, &dir, places)? {
                return Ok(None);
            }
            let age = now.duration_since(last.time).unsigned_abs();
            let was_empty = !last.drawers.is_empty() && last.drawers.values().all(|drawers| *drawers == 0);
            if let Some(wait) = self.every.checked_sub(age).filter(|_| !was_empty) {
                return Ok(Some(wait));
            }
        }
        if is_empty(palace) {
            return Ok(None);
        }
        let size = disk::usage(&dir).saturating_sub(disk::usage(&dir.join(crate::store::DIR)));
        ensure!(
            disk::free_space(&dir)? >= 2 * size + RESERVE,
            "the disk has too little room, and the palace needs it more"
        );
        capture::create(
            store,
            &lock,
            &Request { palace, places, name: None, kind: Kind::Automatic, progress: &|_, _| {} },
        )?;
        review()?;
        retention::prune(store, &lock, &key, self.keep, self.budget.unwrap_or((3 * size).max(1 << 30)))?;
        Ok(None)
    }
}

/// What cannot be counted, such as a schema or a backend that palacefs does not know, is not empty.
fn is_empty(palace: &Path) -> bool {
    let mut db = Direct::new(palace.join(names::DATABASE), Duration::from_secs(30));
    alarm::count(&mut db, Mode::Inspect, false).is_ok_and(|count| count.drawers.values().all(|drawers| *drawers == 0))
        && names::other_backend(palace).is_none()
}
