//! The next generation of an index: written aside, made durable, and swapped with the live directory in one step.
//!
//! Unless the disk is full, live files are never written in place, so whoever opens the palace after a crash, with or
//! without palacefs, finds one whole generation. The generation that was swapped out serves as the next draft, which
//! then needs only the records that it missed: a publication costs what changed, at the price of a second copy on disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use parking_lot::FairMutex;

use super::Revision;
use crate::chroma::DrawerId;
use crate::chroma::header::{Geometry, Header, Slot, Tag};
use crate::chroma::index::{Files, Fingerprint, Index, IndexMetadata, read_record};
use crate::chroma::names::{DATABASE, Part};
use crate::chroma::pickle::{Form, IdMap};
use crate::chroma::vector::Stored;
use crate::os::Errno;
use crate::os::crash;
use crate::os::disk::{self, Access, Stamp, if_found};
use crate::os::file::{FileAt, Meta, Stat};
use crate::os::locks::{self, Lock};
use crate::os::removal::{Scratch, remove};
use crate::store::Overtaken;

/// What must stay free after [`Draft::publish_in_place`], for the transaction that follows a persist.
pub const RESERVE: u64 = 256 << 10;

/// Held for the moment in which a segment's name passes to other files, and never while waiting for SQLite.
pub type WriterLock = FairMutex<()>;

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
        let like = |own: PathBuf, usable: fn(&Meta) -> bool, other: PathBuf| {
            own.lstat().ok().filter(usable).map_or_else(|| other.stat(), Ok).map(|meta| Access::of(&meta))
        };
        let access = like(
            live.join(Part::Data.name()),
            |meta| meta.is_file() && meta.permission_bits() & 0o600 == 0o600,
            palace.join(DATABASE),
        )?;
        let dir_access = like(live.to_owned(), |meta| meta.is_dir(), palace.join("."))?;
        if fs::symlink_metadata(&dir).is_ok_and(|meta| !meta.is_dir()) {
            remove(&dir, &Scratch)?;
        }
        dir_access.ensure_dir(&dir)?;
        dir_access.apply(&disk::options().open(&dir)?, &dir)?;
        hand_over_strays(&dir, live);
        Ok(Self { dir, live: live.to_owned(), access, written: Vec::new(), kept: false })
    }

    /// Makes it a segment with no index.
    pub fn clear(&mut self) -> io::Result<()> {
        Part::ALL.into_iter().try_for_each(|part| remove(&self.dir.join(part.name()), &Scratch))
    }

    pub fn create(&mut self, part: Part) -> io::Result<File> {
        let file = self.access.create(&self.dir.join(part.name()))?;
        self.written.push(file.try_clone()?);
        Ok(file)
    }

    /// A data file with the same records as `base`, by the least work that is sure to give one.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn follow(&mut self, base: &Index, lag: Option<&Lag>) -> io::Result<File> {
        let header = &base.metadata.header;
        let len = header.geometry.offset(header.count);
        let Some(spare) = unshared_data(&self.dir)? else {
            let mut copy = self.create(Part::Data)?;
            (&*base.data).rewind()?;
            io::copy(&mut io::Read::take(&*base.data, len), &mut copy)?;
            return Ok(copy);
        };
        let stamps = (Stamp::of(&base.data.stat()?), Stamp::of(&spare.stat()?));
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
        self.access.apply(&spare, &self.dir.join(Part::Data.name()))?;
        self.written.push(spare.try_clone()?);
        Ok(spare)
    }

    /// Writes all of `base` as `revision` changes it. Returns the data file.
    pub fn revise(
        &mut self,
        base: Option<&Index>,
        lag: Option<&Lag>,
        new: &Revision,
        pickle: &[u8],
    ) -> io::Result<File> {
        let data = match base {
            Some(base) => self.follow(base, lag)?,
            None => self.create(Part::Data)?,
        };
        patch(&data, new.metadata.header.geometry, &new.records)?;
        // The disk takes the records while the rest is being written.
        let (synced, described) = rayon::join(|| data.sync_data(), || self.describe(&new.metadata, pickle));
        synced.and(described).map(|()| data)
    }

    /// Does ahead of time what [`Self::follow`] would have to, and leaves the spare where it is.
    pub fn level(mut self, base: &Index, lag: &Lag) -> io::Result<Lag> {
        let data = self.follow(base, Some(lag))?;
        data.sync_data()?;
        self.kept = true;
        Ok(Lag { live: lag.live, spare: Stamp::of(&data.stat()?), slots: Vec::new() })
    }

    /// Writes everything but the data file.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn describe(&mut self, metadata: &IndexMetadata, pickle: &[u8]) -> io::Result<()> {
        crash::point("draft-data-written");
        self.create(Part::Header)?.write_all(&metadata.header.encode())?;
        self.create(Part::Length)?.write_all(&crate::chroma::vector::to_bytes(&metadata.norms))?;
        self.create(Part::Links)?.write_all(&metadata.links.encode(&metadata.header))?;
        self.create(Part::Pickle)?.write_all(pickle)
    }

    pub fn files(&self) -> io::Result<Files> {
        Files::open(&self.dir)
    }

    /// Swaps the draft in, provided that the live files are still the `expected` ones. Those end up where the draft was.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn publish(mut self, expected: Fingerprint, writer: &WriterLock) -> anyhow::Result<Fingerprint> {
        crash::point("draft-written");
        // They are closed too, or Windows would not rename their directory.
        self.written.drain(..).try_for_each(|file| file.sync_all())?;
        disk::sync(&self.dir)?;
        crash::point("draft-synced");
        let turn = writer.lock();
        if Files::open_readable(&self.live)?.fingerprint()? != expected {
            return Err(Overtaken.into());
        }
        match if_found(fs::symlink_metadata(&self.live))? {
            Some(_) => disk::exchange(&self.dir, &self.live)?,
            None => disk::move_dir(&self.dir, &self.live)?,
        }
        self.kept = true;
        crash::point("swapped");
        hand_over_strays(&self.dir, &self.live);
        let fingerprint = Files::open_readable(&self.live).and_then(|files| files.fingerprint());
        drop(turn);
        disk::sync_parent(&self.live)?;
        disk::sync_parent(&self.dir)?;
        crash::point("swap-synced");
        Ok(fingerprint?)
    }
    /// Makes it a directory from which these vectors can be salvaged, and leaves it where it is.
    pub fn keep_vectors(mut self, geometry: Geometry, vectors: &[(DrawerId, Stored)]) -> anyhow::Result<()> {
        let mut header = Header { entry: Some((0, 0)), ..Header::empty(geometry, 100) };
        header.set_count(vectors.len() as u32);
        let tags: Vec<_> = (1..=vectors.len() as u64).map(|label| Tag { label, deleted: false }).collect();
        let records =
            vectors.iter().zip(&tags).flat_map(|((_, stored), tag)| geometry.record(*tag, &[], &stored.values));
        self.create(Part::Data)?.write_all(&Vec::from_iter(records))?;
        let labels = vectors.iter().map(|(id, _)| id.clone()).zip(1..).collect();
        let ids = IdMap { last_label: vectors.len() as u64, labels, ..IdMap::default() };
        let norms = vectors.iter().map(|(_, stored)| stored.norm).collect();
        let metadata = IndexMetadata::new(header, ids, tags, norms, Default::default())?;
        self.describe(&metadata, &metadata.ids.encode(Form::Dict))?;
        self.written.iter().try_for_each(File::sync_all)?;
        disk::sync(&self.dir)?;
        self.kept = true;
        Ok(())
    }

    /// For a disk with no room for a second generation: writes the changed records into the live data file, as Chroma
    /// itself would, and then moves the draft's other files in. A crash in between leaves an index that needs a heal.
    pub fn publish_in_place(
        mut self,
        Revision { metadata, records }: &Revision,
        pickle: &[u8],
        expected: Fingerprint,
        writer: &WriterLock,
    ) -> anyhow::Result<(Fingerprint, File)> {
        self.describe(metadata, pickle)?;
        self.written.iter().try_for_each(File::sync_all)?;
        let (header, _turn) = (&metadata.header, writer.lock());
        if Files::open(&self.live)?.fingerprint()? != expected {
            return Err(Overtaken.into());
        }
        let full = || Errno::NoSpace.error();
        let data = unshared_data(&self.live)?.ok_or_else(full)?;
        let (len, needed) = (data.metadata()?.len(), header.geometry.offset(header.count));
        if disk::free_space(&self.live)? < needed.saturating_sub(len) + RESERVE {
            return Err(full().into());
        }
        // The new slots come first: no header counts them yet, so a failure there leaves the index as it was.
        let first_new = (len.div_ceil(header.geometry.offset(1)) as Slot).min(header.count);
        if let Err(error) = write_records(&data, header.geometry, records.range(first_new..)) {
            data.set_len(len)?;
            return Err(error.into());
        }
        write_records(&data, header.geometry, records.range(..first_new))?;
        data.sync_data()?;
        crash::point("patched-in-place");
        for part in [Part::Length, Part::Links, Part::Header, Part::Pickle] {
            disk::rename(self.dir.join(part.name()), self.live.join(part.name()))?;
        }
        disk::sync(&self.live)?;
        Ok((Files::open(&self.live)?.fingerprint()?, data))
    }
}

/// A segment's data file, unless a backup links to it or a load, which takes a shared `flock`, is still reading it.
fn unshared_data(dir: &Path) -> io::Result<Option<File>> {
    let Ok(file) = disk::options().write(true).open(dir.join(Part::Data.name())) else { return Ok(None) };
    let (meta, is_free) = (file.stat()?, || Lock::Exclusive.try_take(&file).unwrap_or(false));
    let unshared = meta.is_file() && meta.links() == 1 && is_free() && locks::release(&file).is_ok();
    Ok(unshared.then_some(file))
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
    write_records(data, geometry, records.iter())
}

fn write_records<'a>(
    data: &File,
    geometry: Geometry,
    records: impl Iterator<Item = (&'a Slot, &'a Vec<u8>)>,
) -> io::Result<()> {
    let mut records = records.peekable();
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
            let _ = disk::rename(entry.path(), target);
        }
    }
}
