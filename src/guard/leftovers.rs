//! Under a watcher: the directories beside the live indexes. A parked backup that was quarantined gets its name back, and
//! an index that was retired goes once it is spare and nobody has it open.

use std::collections::BTreeSet;
use std::time::Duration;

use super::checker::{CLEAR_DELAY, Checker};
use super::schedule::Task;
use super::turn::Turn;
use crate::chroma::SegmentId;
use crate::chroma::names::{self, Directory, Part};
use crate::heal::gc;
use crate::os::{disk, holders};
use crate::store::audit::Verdict;

const LONGEST_WAIT: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Leftovers {
    /// The parked backups at the last look.
    parked: BTreeSet<String>,
    /// How often a retired index has been found open.
    waits: u32,
}

impl Leftovers {
    pub fn put_back_backups(&mut self, turn: &Turn<'_>) -> anyhow::Result<()> {
        let (palace, dir) = (turn.palace, turn.context.dir);
        let mut found: BTreeSet<_> =
            disk::names_to_look_at(dir)?.into_iter().filter(|name| dir.join(name).is_dir()).collect();
        for name in found.clone() {
            let Some(own) = names::before_quarantine(&name).filter(|own| self.parked.contains(*own)) else { continue };
            if disk::if_found(dir.join(own).symlink_metadata())?.is_none() {
                disk::rename(dir.join(&name), dir.join(own))?;
                found.insert(own.to_owned());
                let reason = "it is a parked backup, not a live index, and has its name back";
                palace.log(None, format!("rename {own} to {name}"), Verdict::Healed, reason);
            }
        }
        found.retain(|name| Directory::named(name.as_ref()) == Directory::Parked);
        self.parked = found;
        Ok(())
    }

    pub fn clear_retired(&mut self, turn: &mut Turn<'_>, checker: &Checker) -> anyhow::Result<()> {
        let (palace, live) = (turn.palace, checker.collections());
        let is_retired = |name: &String| {
            let segment = SegmentId::parse(name).filter(|segment| live.iter().all(|one| one.segment != *segment));
            segment.is_some_and(|segment| live.iter().any(|one| one.segment.is_kin(segment)))
        };
        let is_let_go = |name: &String| {
            let dir = palace.path().join(name);
            holders::require_unused(&dir, &[dir.join(Part::Data.name())]).is_ok()
        };
        let retired = disk::names(turn.context.dir)?.into_iter().filter(is_retired);
        let (free, open): (Vec<_>, Vec<_>) = retired.partition(is_let_go);
        self.waits = if open.is_empty() { 0 } else { self.waits.saturating_add(1) };
        if !open.is_empty() {
            palace.schedule.within(Task::Clear, LONGEST_WAIT.min(CLEAR_DELAY * (1 << (self.waits - 1).min(10))));
        }
        if !free.is_empty() {
            gc::collect(&mut turn.context, false, &|name| free.iter().any(|free| free == name))?;
        }
        Ok(())
    }
}
