//! A replica's branches, as a reader finds them.

use anyhow::bail;
use serde::Serialize;

pub use super::manifest::BranchId;
use super::manifest::{BRANCHES, Manifest};
use super::objects::Listing;
use super::remote::{Damage, Remote};
use crate::os::removal::Requested;

/// How many manifests are tried, from the last one back.
const ATTEMPTS: usize = 8;

pub struct Branch {
    pub id: BranchId,
    /// The latest that can be read.
    pub(super) manifest: Manifest,
    /// Among its head and its manifests.
    pub damage: Vec<Damage>,
    /// There is a later manifest, which cannot be read.
    pub is_outdated: bool,
}

/// Part of the JSON of `replica verify`: fields may be added, never changed.
#[derive(Serialize)]
pub struct Summary {
    pub branch: String,
    pub machine: String,
    pub palace: String,
    /// When it was last written. `None` if it has nothing that can be read.
    pub time: Option<jiff::Timestamp>,
    pub bytes: u64,
}

impl Branch {
    pub fn ids(remote: &Remote) -> anyhow::Result<Vec<BranchId>> {
        let mut ids: Vec<_> = remote.objects().list(BRANCHES)?.keys().filter_map(|name| BranchId::of(name)).collect();
        ids.dedup();
        Ok(ids)
    }

    /// The one that was written last comes first.
    pub fn all(remote: &Remote) -> anyhow::Result<Vec<Self>> {
        let all = Self::ids(remote)?.into_iter().map(|id| Self::read(remote, id));
        let mut all = all.collect::<anyhow::Result<Vec<_>>>()?;
        all.sort_by_key(|branch| std::cmp::Reverse(branch.manifest.time));
        Ok(all)
    }

    pub fn read(remote: &Remote, id: BranchId) -> anyhow::Result<Self> {
        let mut listing = remote.objects().list(&id.dir())?;
        for _ in 0..ATTEMPTS {
            let branch = Self::read_listed(remote, id.clone(), &listing)?;
            if branch.damage.is_empty() {
                return Ok(branch);
            }
            // Its writer may have removed what was listed.
            let before = std::mem::replace(&mut listing, remote.objects().list(&id.dir())?);
            if before == listing {
                return Ok(branch);
            }
        }
        bail!("branch {id} keeps changing; try again")
    }

    fn read_listed(remote: &Remote, id: BranchId, listing: &Listing) -> anyhow::Result<Self> {
        let mut damage = Vec::new();
        let mut manifest = remote.manifest(&id.head())?.map_err(|found| damage.push(found)).unwrap_or_default();
        let mut numbers = id.manifests(listing.keys());
        numbers.extend((manifest.number > 0).then_some(manifest.number));
        for number in numbers.range(manifest.number..).rev().take(ATTEMPTS) {
            match remote.manifest(&id.manifest(*number))? {
                Ok(found) => {
                    manifest = found;
                    break;
                }
                Err(found) => damage.push(found),
            }
        }
        Ok(Self { is_outdated: numbers.last().is_some_and(|last| *last > manifest.number), id, manifest, damage })
    }

    /// Whether its first copy has not been finished.
    pub fn is_empty(&self) -> bool {
        self.manifest.number == 0 && self.damage.is_empty()
    }

    pub fn summary(&self) -> Summary {
        let Manifest { number, time, machine, palace, .. } = &self.manifest;
        let time = jiff::Timestamp::from_second(time.cast_signed()).ok().filter(|_| *number > 0);
        let (machine, palace) = (machine.clone(), palace.clone());
        Summary { branch: self.id.to_string(), machine, palace, time, bytes: self.manifest.len() }
    }
}

/// Deletes a branch's objects, the oldest first, so that what a failure leaves never passes for whole.
pub fn erase(remote: &Remote, id: &BranchId, proof: &Requested) -> anyhow::Result<()> {
    let names: Vec<_> = remote.objects().list(&id.dir())?.into_keys().collect();
    remote.objects().delete(&names, proof)?;
    Ok(remote.objects().clear_drafts(&id.dir(), |_| true)?)
}
