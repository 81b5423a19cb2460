//! The next generation of an index: written aside, made durable, and swapped with the live directory in one step.
//!
//! Live files are never written in place, so whoever opens the palace after a crash, with or without palacefs, finds one
//! whole generation. The generation that was swapped out serves as the next draft, which then needs only the records
//! that it missed: a publication costs what changed, at the price of a second copy on disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use parking_lot::FairMutex;

use crate::chroma::header::{Geometry, Slot};
use crate::chroma::index::{Files, Fingerprint, Index, Outline, read_record};
use crate::chroma::names::{DATABASE, Part};
use crate::system::crash;
use crate::system::disk::{self, Access, Stamp, if_found};

/// Held for the moment in which a segment's name passes to other files, and never while waiting for SQLite.
pub type WriterLock = FairMutex<()>;

#[derive(Debug, thiserror::Error)]
#[error("the segment changed while its next generation was being written")]
pub struct Overtaken;

/// The records in which a spare's data file differs from the live one. It holds while both are as they were.
pub struct Lag {
    pub live: Stamp,
    pub spare: Stamp,
    pub slots: Vec<Slot>,
}

/// Dropped unfinished, it is removed.
pub struct Draft {
    dir: PathBuf,
    live: PathBuf,
    access: Access,
    written: Vec<File>,
    kept: bool,
}

impl Draft {
    /// A draft at `dir` for the segment directory `live`, whose owner and modes it takes.
    pub fn at(dir: PathBuf, live: &Path) -> io::Result<Self> {
        let palace = live.parent().unwrap_or(live);
        let like = |own: PathBuf, usable: fn(&fs::Metadata) -> bool, other: PathBuf| {
            fs::symlink_metadata(own)
                .ok()
                .filter(usable)
                .map_or_else(|| fs::metadata(other), Ok)
                .map(|meta| Access::of(&meta))
        };
        let access = like(
            live.join(Part::Data.name()),
            |meta| meta.is_file() && meta.mode() & 0o600 == 0o600,
            palace.join(DATABASE),
        )?;
        let dir_access = like(live.to_owned(), fs::Metadata::is_dir, palace.join("."))?;
        if fs::symlink_metadata(&dir).is_ok_and(|meta| !meta.is_dir()) {
            fs::remove_file(&dir)?;
        }
        dir_access.ensure_dir(&dir)?;
        dir_access.apply(&File::open(&dir)?)?;
        hand_over_strays(&dir, live);
        Ok(Self { dir, live: live.to_owned(), access, written: Vec::new(), kept: false })
    }

    /// Makes it a segment with no index.
    pub fn clear(&mut self) -> io::Result<()> {
        Part::ALL.into_iter().try_for_each(|part| disk::remove(&self.dir.join(part.name())))
    }

    pub fn create(&mut self, part: Part) -> io::Result<File> {
        let file = self.access.create(&self.dir.join(part.name()))?;
        self.written.push(file.try_clone()?);
        Ok(file)
    }

    /// A data file with the same records as `base`, by the least work that is sure to give one.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn follow(&mut self, base: &Index, lag: Option<&Lag>) -> io::Result<File> {
        let header = &base.outline.header;
        let len = header.geometry.offset(header.count);
        let Some(spare) = self.unshared_data()? else {
            let mut copy = self.create(Part::Data)?;
            (&*base.data).rewind()?;
            io::copy(&mut io::Read::take(&*base.data, len), &mut copy)?;
            return Ok(copy);
        };
        let stamps = (Stamp::of(&base.data.metadata()?), Stamp::of(&spare.metadata()?));
        spare.set_len(len)?;
        match lag.filter(|lag| (lag.live, lag.spare) == stamps) {
            Some(lag) => {
                for &slot in &lag.slots {
                    spare
                        .write_all_at(&read_record(&base.data, header.geometry, slot)?, header.geometry.offset(slot))?;
                }
            }
            None => copy_differences(&base.data, &spare, len)?,
        }
        self.access.apply(&spare)?;
        self.written.push(spare.try_clone()?);
        Ok(spare)
    }

    /// Does ahead of time what [`Self::follow`] would have to, and leaves the spare where it is.
    #[cfg(feature = "mount")]
    pub fn level(mut self, base: &Index, lag: &Lag) -> io::Result<Lag> {
        let data = self.follow(base, Some(lag))?;
        data.sync_data()?;
        self.kept = true;
        Ok(Lag { live: lag.live, spare: Stamp::of(&data.metadata()?), slots: Vec::new() })
    }

    /// The draft's data file, unless a backup links to it or a load, which takes a shared `flock`, is still reading it.
    fn unshared_data(&self) -> io::Result<Option<File>> {
        let Ok(file) = disk::options().write(true).open(self.dir.join(Part::Data.name())) else { return Ok(None) };
        let meta = file.metadata()?;
        let unshared = meta.is_file() && meta.nlink() == 1 && file.try_lock().is_ok() && file.unlock().is_ok();
        Ok(unshared.then_some(file))
    }

    /// Writes everything but the data file.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn describe(&mut self, outline: &Outline, pickle: &[u8]) -> io::Result<()> {
        crash::point("draft-data-written");
        self.create(Part::Header)?.write_all(&outline.header.encode())?;
        self.create(Part::Length)?.write_all(&crate::chroma::vector::to_bytes(&outline.norms))?;
        self.create(Part::Links)?.write_all(&outline.links.encode(&outline.header))?;
        self.create(Part::Pickle)?.write_all(pickle)
    }

    pub fn files(&self) -> io::Result<Files> {
        Files::open(&self.dir)
    }

    /// Swaps the draft in, provided that the live files are still the `expected` ones. Those end up where the draft was.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn publish(mut self, expected: Fingerprint, writer: &WriterLock) -> anyhow::Result<Fingerprint> {
        crash::point("draft-written");
        self.written.iter().try_for_each(File::sync_all)?;
        disk::sync_dir(&self.dir)?;
        let fingerprint = self.files()?.fingerprint()?;
        crash::point("draft-synced");
        let turn = writer.lock();
        if Files::open(&self.live)?.fingerprint()? != expected {
            return Err(Overtaken.into());
        }
        match if_found(fs::symlink_metadata(&self.live))? {
            Some(_) => disk::exchange(&self.dir, &self.live)?,
            None => fs::rename(&self.dir, &self.live)?,
        }
        self.kept = true;
        crash::point("swapped");
        hand_over_strays(&self.dir, &self.live);
        drop(turn);
        disk::sync_parent(&self.live)?;
        disk::sync_parent(&self.dir)?;
        crash::point("swap-synced");
        Ok(fingerprint)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.kept {
            let _ = self.clear().and_then(|()| fs::remove_dir(&self.dir));
        }
    }
}

/// Writes changed records into a data file, neighbours in one call.
#[tracing::instrument(level = "debug", skip_all)]
pub fn patch(data: &File, geometry: Geometry, records: &BTreeMap<Slot, Vec<u8>>) -> io::Result<()> {
    let mut records = records.iter().peekable();
    while let Some((&first, record)) = records.next() {
        let (mut run, mut next) = (record.clone(), first + 1);
        while let Some((_, record)) = records.next_if(|(slot, _)| **slot == next && run.len() < 1 << 20) {
            run.extend(record);
            next += 1;
        }
        data.write_all_at(&run, geometry.offset(first))?;
    }
    Ok(())
}

fn copy_differences(from: &File, to: &File, len: u64) -> io::Result<()> {
    const BLOCK: usize = 1 << 16;
    let (mut wanted, mut found) = (vec![0; BLOCK], vec![0; BLOCK]);
    for at in (0..len).step_by(BLOCK) {
        let size = BLOCK.min((len - at) as usize);
        from.read_exact_at(&mut wanted[..size], at)?;
        to.read_exact_at(&mut found[..size], at)?;
        if wanted[..size] != found[..size] {
            to.write_all_at(&wanted[..size], at)?;
        }
    }
    Ok(())
}

/// Files that someone else keeps in a segment directory stay with the live one.
fn hand_over_strays(from: &Path, to: &Path) {
    for entry in fs::read_dir(from).into_iter().flatten().flatten() {
        let target = to.join(entry.file_name());
        if Part::named(&entry.file_name()).is_none() && target.symlink_metadata().is_err() {
            let _ = fs::rename(entry.path(), target);
        }
    }
}
