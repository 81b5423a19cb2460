//! Reads all of a branch, to check it or to make its ledger again in a directory.

use std::fs::File;
use std::io;

use anyhow::{bail, ensure};

use super::branch::Branch;
use super::manifest::{LedgerFile, Part};
use super::remote::{Damage, Remote};
use crate::ledger::{Home, export};
use crate::os::crash;
use crate::os::disk;
use crate::os::file::FileAt;
use crate::os::removal::{Scratch, remove};

/// Is given the bytes that are done, and all that there are.
pub type Progress<'a> = &'a dyn Fn(u64, u64);

/// A part that could not be had.
struct Gap {
    file: String,
    start: u64,
    needed_after: Option<u64>,
}

pub struct Fetched {
    pub branch: Branch,
    gaps: Vec<Gap>,
}

impl Fetched {
    /// Reads each part. With a `home` they are written there, and those that it has already are not read again.
    pub fn read(
        remote: &Remote,
        mut branch: Branch,
        home: Option<&Home>,
        progress: Progress<'_>,
    ) -> anyhow::Result<Self> {
        for _ in 0..10 {
            let (gaps, damage) = read_parts(remote, &branch, home, progress)?;
            // Its writer may have joined the parts that are missing.
            let later = (!gaps.is_empty()).then(|| Branch::read(remote, branch.id.clone())).transpose()?;
            if let Some(later) = later.filter(|later| later.manifest.number > branch.manifest.number) {
                branch = later;
                continue;
            }
            branch.damage.retain(|known| damage.iter().all(|other| other.object != known.object));
            branch.damage.extend(damage);
            return Ok(Self { branch, gaps });
        }
        bail!("branch {} keeps changing; try again", branch.id)
    }

    /// Whether it has the latest state that was sent, whatever damage there is.
    pub fn is_complete(&self) -> bool {
        self.gaps.is_empty() && !self.branch.is_outdated && self.branch.manifest.number > 0
    }

    /// The last time of which nothing is lacking, if there is one.
    pub fn whole_until(&self) -> Option<u64> {
        let manifest = &self.branch.manifest;
        let times = self.gaps.iter().map(|gap| gap.needed_after).chain([Some(manifest.time)]);
        times.min().flatten().filter(|time| manifest.number > 0 && *time >= manifest.horizon)
    }

    /// Ends each file in `home` at its first gap.
    pub fn cut_at_gaps(&self, home: &Home) -> io::Result<()> {
        let cut = |gap: &Gap| disk::options().write(true).open(home.dir().join(&gap.file))?.set_len(gap.start);
        self.gaps.iter().rev().try_for_each(cut)
    }
}

fn read_parts(
    remote: &Remote,
    Branch { id, manifest, .. }: &Branch,
    home: Option<&Home>,
    progress: Progress<'_>,
) -> anyhow::Result<(Vec<Gap>, Vec<Damage>)> {
    if let Some(home) = home {
        home.advance_horizon(manifest.horizon)?;
        let is_stray = |name: &&String| {
            export::collection_of(name).is_some() && manifest.files.iter().all(|file| file.name != **name)
        };
        let names = disk::names(home.dir())?;
        names.iter().filter(is_stray).try_for_each(|name| remove(&home.dir().join(name), &Scratch))?;
        let (needed, free) = (manifest.len().saturating_sub(disk::usage(home.dir())), disk::free_space(home.dir())?);
        ensure!(needed <= free, "it takes {needed} more bytes in {}, where {free} are free", home.dir().display());
    }
    let (mut gaps, mut damage, mut done, hash) = (Vec::new(), Vec::new(), 0, remote.key().hasher());
    for listed in &manifest.files {
        let file = home.map(|home| open(home, listed)).transpose()?;
        for (start, part @ Part { len, needed_after, .. }) in listed.placed() {
            let has_it = |file: &File| {
                let mut bytes = vec![0; *len as usize];
                file.read_exact_at(&mut bytes, start).is_ok() && hash(&bytes) == part.hash
            };
            if !file.as_ref().is_some_and(has_it) {
                let bytes = remote.part(id, part)?.unwrap_or_else(|found| {
                    damage.push(found);
                    gaps.push(Gap { file: listed.name.clone(), start, needed_after: *needed_after });
                    vec![0; *len as usize]
                });
                file.iter().try_for_each(|file| file.write_all_at(&bytes, start))?;
                crash::point("replica-part-fetched");
            }
            done += len;
            progress(done, manifest.len());
        }
    }
    Ok((gaps, damage))
}

fn open(home: &Home, listed: &LedgerFile) -> io::Result<File> {
    let file = disk::options().write(true).create(true).truncate(false).open(home.dir().join(&listed.name))?;
    file.set_len(listed.len()).map(|()| file)
}
