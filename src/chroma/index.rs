//! A segment directory as a whole, judged in three depths: [`Files::sniff`] reads a few bytes, [`Files::outline`] all but
//! the bulk of the vectors, and [`Files::validate`] all.

pub mod outline;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::header::{self, Geometry, Header, Label, MAX_SLOTS, Slot, Tag};
use super::links::Links;
use super::names::Part;
use super::pickle::{self, IdMap};
use super::vector::{Stored, floats};
use super::{Flaw, require};
use crate::os::disk::{self, Stamp, if_found};
use crate::os::file::{FileAt, Stat};
use crate::os::window::Window;

const READ_CHUNK: usize = 1 << 18;

/// Is given each slot's record in turn, until it returns false.
type Visit<'a> = &'a mut dyn FnMut(Slot, &[u8]) -> anyhow::Result<bool>;

/// Tells whether a segment's files changed. All stubs have the same one, since Chroma rewrites them on every load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint([Option<Stamp>; 5]);

impl Fingerprint {
    /// Whether there is no index yet, and nothing that could be the remains of one.
    pub fn is_blank(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the four graph files are the same, whatever happened to the pickle.
    pub fn same_graph(&self, other: &Self) -> bool {
        self.0[..4] == other.0[..4]
    }
}

pub enum Health {
    /// No index yet: no directory, an empty one, or Chroma's stub. Its records are in the queue.
    Unflushed,
    Sound(Box<Index>),
    Flawed(Flaw),
}

/// The files of a segment directory, open. They stay the same files whatever is renamed afterwards.
pub struct Files {
    parts: [Option<Arc<File>>; 5],
    stamps: [Option<Stamp>; 5],
    /// Something there is not the kind of file that its name says.
    misfit: Option<Flaw>,
    /// The first open or read that failed. To a parser that looks like a file that ends early.
    failure: OnceLock<String>,
}

impl Files {
    pub fn open(dir: &Path) -> io::Result<Self> {
        let files = Self::open_readable(dir)?;
        files.failure().map(|failure| io::Error::other(failure.to_owned())).map_or(Ok(files), Err)
    }

    /// Leaves out a file that cannot be opened, and says so in [`Self::failure`].
    pub fn open_readable(dir: &Path) -> io::Result<Self> {
        let (parts, stamps, misfit, failure) = Default::default();
        let mut files = Self { parts, stamps, misfit, failure };
        let symlink =
            |name: &str| Some(Flaw::Unknown(format!("{name} is a symlink, which leads out of the guard's sight")));
        if let Some(meta) = if_found(dir.lstat())?.filter(|meta| !meta.is_dir()) {
            let plain = || Some(Flaw::Damaged("the segment is not a directory".into()));
            files.misfit = if meta.is_symlink() { symlink("the segment") } else { plain() };
            files.stamps[0] = Some(Stamp::of(&meta));
            return Ok(files);
        }
        for part in Part::ALL {
            let path = dir.join(part.name());
            let Some(mut meta) = if_found(path.lstat())? else { continue };
            if meta.is_symlink() {
                files.misfit = symlink(part.name());
            } else if !meta.is_file() {
                files.misfit.get_or_insert(Flaw::Damaged(format!("{} is not a regular file", part.name())));
            } else if let Ok(Some(file)) = files.note(part, if_found(disk::options().open(&path))) {
                meta = file.stat()?;
                files.parts[part as usize] = Some(Arc::new(file));
            }
            files.stamps[part as usize] = Some(Stamp::of(&meta));
        }
        Ok(files)
    }

    /// Why some of the files could not be read, if that has happened.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    fn note<T>(&self, part: Part, outcome: io::Result<T>) -> io::Result<T> {
        outcome.inspect_err(|error| drop(self.failure.set(format!("{} cannot be read: {error}", part.name()))))
    }

    pub fn get(&self, part: Part) -> Option<&Arc<File>> {
        self.parts[part as usize].as_ref()
    }

    pub fn len(&self, part: Part) -> u64 {
        self.stamps[part as usize].map_or(0, |stamp| stamp.len)
    }

    /// Up to `limit` bytes from the start of a file. A missing file is empty.
    pub fn read(&self, part: Part, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.len(part).min(limit) as usize);
        Cursor { files: self, part, at: 0 }.take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn stream(&self, part: Part) -> impl io::BufRead {
        BufReader::with_capacity(READ_CHUNK, Cursor { files: self, part, at: 0 })
    }

    pub fn header(&self) -> io::Result<Result<Header, Flaw>> {
        Ok(Header::parse(&self.read(Part::Header, header::LEN as u64 + 1)?))
    }

    pub fn fingerprint(&self) -> io::Result<Fingerprint> {
        let blank = self.misfit.is_none()
            && self.stamps[Part::Pickle as usize].is_none()
            && self.len(Part::Links) == 0
            && match self.header()? {
                Ok(header) => header.count == 0 && self.len(Part::Data) <= header.capacity * header.geometry.offset(1),
                Err(_) => self.len(Part::Header) == 0,
            };
        Ok(if blank { Fingerprint::default() } else { Fingerprint(self.stamps) })
    }

    /// Whether it is certain to hold no vector. A blank one with no header may be a stub that is being written, or all
    /// that is left of an index.
    pub fn is_empty(&self) -> io::Result<bool> {
        Ok(self.fingerprint()?.is_blank() && (self.len(Part::Header) > 0 || self.len(Part::Data) == 0))
    }

    /// The most bytes that its link file can have. With no header that goes by the data file.
    pub fn most_links(&self) -> u64 {
        let header = self.header().ok().and_then(Result::ok);
        header.map_or(self.len(Part::Data).min(64 << 20), |header| header.max_links_len())
    }

    /// Whether a persist has taken a wrong size for a distance, and may be filling the disk with the link file.
    pub fn is_runaway(&self) -> bool {
        self.len(Part::Links) > self.most_links().max(self.len(Part::Data))
    }

    /// The header, the files' sizes and the pickle's envelope. `Ok(None)` is an unflushed segment.
    pub fn sniff(&self) -> anyhow::Result<Option<Header>> {
        if let Some(flaw) = &self.misfit {
            return Err(flaw.clone().into());
        }
        if self.fingerprint()?.is_blank() {
            return Ok(None);
        }
        let header = self.header()?;
        if let Err(unknown @ Flaw::Unknown(_)) = header {
            return Err(unknown.into());
        }
        for part in Part::ALL {
            require!(self.get(part).is_some(), "{} is missing", part.name());
        }
        let header = header?;
        let count = u64::from(header.count);
        let record = header.geometry.offset(1);
        for (part, least, most) in [
            (Part::Data, count * record, header.capacity * record),
            (Part::Length, count * 4, header.capacity * 4),
            (Part::Links, count * 4, header.max_links_len()),
        ] {
            let len = self.len(part);
            require!(
                (least..=most).contains(&len),
                "{} has {len} bytes; the header allows {least} to {most}",
                part.name()
            );
        }
        let mut tail = Vec::new();
        Cursor { files: self, part: Part::Pickle, at: self.len(Part::Pickle).saturating_sub(2) }
            .take(2)
            .read_to_end(&mut tail)?;
        require!(pickle::starts_whole(&self.read(Part::Pickle, 1)?), "the pickle does not start like one");
        require!(pickle::ends_whole(&tail), "the pickle is cut short");
        if count > MAX_SLOTS {
            return Err(Flaw::Unknown(format!("the index has {count} slots; palacefs handles {MAX_SLOTS}")).into());
        }
        Ok(Some(header))
    }

    /// Reads every byte that Chroma would. `dimension` is the collection's, where it is known.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn validate(&self, dimension: Option<usize>) -> io::Result<Health> {
        let loaded = self.load(dimension, |header, check| self.each_record(header.geometry, header.count, check));
        if let Some(failure) = self.failure() {
            return Err(io::Error::other(failure.to_owned()));
        }
        match loaded {
            Ok(None) => Ok(Health::Unflushed),
            Ok(Some(index)) => Ok(Health::Sound(Box::new(index))),
            Err(error) => match error.downcast::<Flaw>() {
                Ok(flaw) => Ok(Health::Flawed(flaw)),
                Err(error) => Err(error.downcast().unwrap_or_else(io::Error::other)),
            },
        }
    }

    fn load(
        &self,
        dimension: Option<usize>,
        read_records: impl FnOnce(&Header, Visit<'_>) -> anyhow::Result<()> + Send,
    ) -> anyhow::Result<Option<Index>> {
        let (Some(header), Some(data)) = (self.sniff()?, self.get(Part::Data)) else { return Ok(None) };
        let found = header.geometry.dimension;
        require!(
            dimension.is_none_or(|known| known == found),
            "the index has {found} dimensions, unlike its collection"
        );
        let records = || check_records(&header, read_records);
        let (ids, tags) = rayon::join(|| IdMap::parse(self.stream(Part::Pickle)), records);
        let (ids, tags) = (ids?, tags?);
        let links = Links::parse(&header, self.stream(Part::Links))?;
        let norms = floats(&self.read(Part::Length, u64::from(header.count) * 4)?).collect();
        Ok(Some(Index { metadata: IndexMetadata::new(header, ids, tags, norms, links)?, data: data.clone() }))
    }

    /// Calls `visit` on up to `count` whole records, until it returns false.
    pub fn each_record(
        &self,
        geometry: Geometry,
        count: u32,
        mut visit: impl FnMut(Slot, &[u8]) -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        let Some(data) = self.get(Part::Data) else { return Ok(()) };
        let count = u64::from(count).min(self.len(Part::Data) / geometry.offset(1)) as u32;
        let per_chunk = (READ_CHUNK / geometry.record_len()).max(1);
        let mut chunk = Vec::new();
        for first in (0..count).step_by(per_chunk) {
            chunk.resize(per_chunk.min((count - first) as usize) * geometry.record_len(), 0);
            self.note(Part::Data, data.read_exact_at(&mut chunk, geometry.offset(first)))?;
            for (slot, record) in (first..).zip(chunk.chunks(geometry.record_len())) {
                if !visit(slot, record)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

fn check_records(
    header: &Header,
    read_records: impl FnOnce(&Header, Visit<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<Tag>> {
    let (mut tags, mut isolated) = (Vec::new(), 0);
    read_records(header, &mut |slot, record| {
        isolated += u32::from(check_neighbours(header, slot, record)? == 0);
        // A few slots can lose all their neighbours to deletions. More means that the lists were wiped.
        require!(
            isolated <= 8 + header.count / 100,
            "{isolated} or more slots have no neighbours, so no search finds them"
        );
        tags.push(header.geometry.tag(record));
        Ok(true)
    })?;
    require!(tags.len() == header.count as usize, "data_level0.bin ends at slot {}", tags.len());
    Ok(tags)
}

/// Checks a record's neighbours on level 0, and counts them.
pub fn check_neighbours(header: &Header, slot: Slot, record: &[u8]) -> Result<usize, Flaw> {
    let Some(neighbours) = header.geometry.neighbours(record) else {
        return Err(Flaw::Damaged(format!("slot {slot} counts more neighbours than it has room for")));
    };
    let count = neighbours.len();
    let highest = neighbours.max().unwrap_or(0);
    require!(highest < header.count, "slot {slot} has neighbour {highest}, in an index of {} slots", header.count);
    Ok(count)
}

/// Reads from a shared file without moving its offset.
struct Cursor<'a> {
    files: &'a Files,
    part: Part,
    at: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.files.get(self.part).map_or(Ok(0), |file| file.read_at(buffer, self.at));
        let read = self.files.note(self.part, read)?;
        self.at += read as u64;
        Ok(read)
    }
}

/// All of an index but its vectors and its lowest level. Its labels and its ids match one to one.
pub struct IndexMetadata {
    pub header: Header,
    pub ids: IdMap,
    pub tags: Vec<Tag>,
    pub norms: Vec<f32>,
    pub links: Links,
    slots: FxHashMap<Label, Slot>,
}

impl IndexMetadata {
    pub fn new(header: Header, ids: IdMap, tags: Vec<Tag>, norms: Vec<f32>, links: Links) -> Result<Self, Flaw> {
        require!(
            tags.len() == header.count as usize && norms.len() == tags.len(),
            "the files count different numbers of slots"
        );
        let dimension = header.geometry.dimension as u64;
        require!(
            ids.dimensionality.is_none_or(|d| d == dimension),
            "the pickle's dimensionality is not the index's {dimension}"
        );
        require!(ids.last_label < u64::from(u32::MAX), "the pickle has given out more labels than there are");
        let mut slots = FxHashMap::with_capacity_and_hasher(tags.len(), Default::default());
        for (slot, tag) in (0..).zip(&tags) {
            require!(
                tag.label <= ids.last_label,
                "slot {slot} has label {}, which the pickle never gave out",
                tag.label
            );
            require!(slots.insert(tag.label, slot).is_none(), "two slots have label {}", tag.label);
        }
        let mut claimed = vec![false; tags.len()];
        for (id, label) in &ids.labels {
            let slot = slots.get(label).map(|&slot| slot as usize).filter(|&slot| !tags[slot].deleted);
            require!(
                slot.is_some_and(|slot| !std::mem::replace(&mut claimed[slot], true)),
                "the pickle gives {id:?} label {label}, which has no slot of its own"
            );
        }
        let nameless = tags.iter().filter(|tag| !tag.deleted).count() - ids.labels.len();
        require!(nameless == 0, "{nameless} slots have a label that the pickle has no id for");
        Ok(Self { header, ids, tags, norms, links, slots })
    }

    pub fn slot(&self, id: &str) -> Option<Slot> {
        self.slot_with(*self.ids.labels.get(id)?)
    }

    pub fn slot_with(&self, label: Label) -> Option<Slot> {
        self.slots.get(&label).copied()
    }
}

/// An index that passed every check.
pub struct Index {
    pub metadata: IndexMetadata,
    pub data: Arc<File>,
}

impl Index {
    pub fn has(&self, id: &str) -> bool {
        self.metadata.slot(id).is_some()
    }
    pub fn record(&self, slot: Slot) -> io::Result<Vec<u8>> {
        read_record(&self.data, self.metadata.header.geometry, slot)
    }

    pub fn stored(&self, slot: Slot) -> io::Result<Stored> {
        self.stored_through(&mut Window::default(), slot)
    }

    pub fn stored_through(&self, window: &mut Window, slot: Slot) -> io::Result<Stored> {
        let geometry = self.metadata.header.geometry;
        let values = geometry.values(window.read(&self.data, geometry.offset(slot), geometry.record_len())?);
        Ok(Stored { values, norm: self.metadata.norms[slot as usize] })
    }
}

pub fn read_record(data: &File, geometry: Geometry, slot: Slot) -> io::Result<Vec<u8>> {
    let mut record = vec![0; geometry.record_len()];
    data.read_exact_at(&mut record, geometry.offset(slot))?;
    Ok(record)
}
