//! An index that a process holds in memory, and the writes of its persist, which stay here until they are judged.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::chroma::header::{self, Header, MAX_SLOTS, Slot};
use crate::chroma::index::{Fingerprint, Index, Outline, check_neighbours};
use crate::chroma::links::Links;
use crate::chroma::names::Part;
use crate::chroma::pickle::IdMap;
use crate::chroma::vector::{Space, Stored, Vector, floats, to_bytes};
use crate::chroma::{DrawerId, SegmentId, require};
use crate::graph::Revision;
use crate::system::processes::Pid;

/// The generation that a process's graph builds on.
#[derive(Clone, Copy)]
pub struct Base {
    /// `None` once its memory holds anything that was not published as it is.
    pub files: Option<Fingerprint>,
    pub generation: u64,
}

pub struct Session {
    pub process: Pid,
    pub segment: SegmentId,
    base: Mutex<Base>,
    pub stage: Mutex<Stage>,
}

impl Session {
    pub fn new(process: Pid, segment: SegmentId, base: Base) -> Self {
        Self { process, segment, base: Mutex::new(base), stage: Mutex::default() }
    }

    pub fn base(&self) -> Base {
        *self.base.lock()
    }

    pub fn rebase(&self, base: Base) {
        *self.base.lock() = base;
    }

    pub fn fall_behind(&self) {
        self.base.lock().files = None;
    }
}

/// Writes to one file, in their order.
#[derive(Default)]
struct Writes(Vec<(u64, Vec<u8>)>);

impl Writes {
    /// The file that these writes make of `bytes`.
    fn over(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        for (at, written) in &self.0 {
            let range = *at as usize..*at as usize + written.len();
            bytes.resize(bytes.len().max(range.end), 0);
            bytes[range].copy_from_slice(written);
        }
        bytes
    }
}

#[derive(Default)]
pub struct Stage {
    /// The thread that is persisting. It is the one that will write the pickle.
    pub thread: Option<Pid>,
    files: [Writes; 4],
    header: Option<Header>,
    bytes: u64,
    spoiled: Option<String>,
}

impl Stage {
    pub fn write(&mut self, thread: Pid, part: Part, at: u64, bytes: &[u8]) {
        self.thread = Some(thread);
        if self.spoiled.is_some() {
            return;
        }
        // The header comes first and bounds the rest, which is what stops a runaway, on disk and in memory.
        let allowed = |part| match (part, self.header) {
            (Part::Header, _) => header::LEN as u64,
            (Part::Data, Some(header)) => header.geometry.offset(header.count),
            (Part::Length, Some(header)) => u64::from(header.count) * 4,
            (Part::Links, Some(header)) => header.max_links_len(),
            _ => 0,
        };
        self.bytes += bytes.len() as u64;
        if at + bytes.len() as u64 > allowed(part) || self.bytes > 4 * Part::ALL.map(allowed).iter().sum::<u64>() {
            return self.spoil(format!("it writes more to {} than its header allows", part.name()));
        }
        self.files[part as usize].0.push((at, bytes.to_vec()));
        if part == Part::Header {
            self.header = Header::parse(&self.files[0].over(Vec::new()))
                .ok()
                .filter(|header| u64::from(header.count) <= MAX_SLOTS);
        }
    }

    pub fn spoil(&mut self, reason: String) {
        *self = Self { thread: self.thread, spoiled: Some(reason), ..Self::default() };
    }

    /// The index that these writes and `ids` make of `base`, if it is valid and differs from `base` by exactly
    /// `changes`. Nothing is read but the records that were written.
    pub fn vet(
        self,
        base: Option<&Index>,
        ids: IdMap,
        space: Space,
        changes: &rustc_hash::FxHashMap<DrawerId, Option<Vector>>,
    ) -> anyhow::Result<Revision> {
        require!(self.spoiled.is_none(), "{}", self.spoiled.as_deref().unwrap_or_default());
        let old = base.map(|base| &base.outline);
        let Some(header) = self.header.or(old.map(|old| old.header)) else { anyhow::bail!("it wrote no header") };
        let (geometry, old_count) = (header.geometry, old.map_or(0, |old| old.header.count));
        require!(
            old.is_none_or(|old| old.header.geometry == geometry) && header.count >= old_count,
            "its header is of another index"
        );

        let [_, data, length, links] = self.files;
        let (records, rewritten) = records(data, base, &header)?;
        let mut tags = old.map_or_else(Vec::new, |old| old.tags.clone());
        for (&slot, record) in &records {
            check_neighbours(&header, slot, record)?;
            match tags.get_mut(slot as usize) {
                Some(tag) => *tag = geometry.tag(record),
                None => tags.push(geometry.tag(record)),
            }
        }
        let norms = floats(&length.over(old.map_or_else(Vec::new, |old| to_bytes(&old.norms)))).collect();
        let links =
            Links::parse(&header, &links.over(old.map_or_else(Vec::new, |old| old.links.encode(&old.header)))[..])?;
        let ids = IdMap { dimensionality: ids.dimensionality.or(Some(geometry.dimension as u64)), ..ids };
        let outline = Outline::new(header, ids, tags, norms, links)?;

        let mut expected = old.map_or(0, |old| old.ids.labels.len());
        let mut changed = rustc_hash::FxHashSet::default();
        for (id, vector) in changes {
            expected =
                expected + usize::from(vector.is_some()) - usize::from(old.is_some_and(|old| old.slot(id).is_some()));
            let slot = outline.slot(id);
            require!(slot.is_some() == vector.is_some(), "it lacks the last change to {id:?}");
            let Some((slot, vector)) = slot.zip(vector.as_ref()) else { continue };
            let values = match (records.get(&slot), base) {
                (Some(record), _) => geometry.values(record),
                (None, Some(base)) => base.stored(slot)?.values,
                (None, None) => Vec::new(),
            };
            require!(
                space.holds(&Stored { values, norm: outline.norms[slot as usize] }, vector),
                "it has the wrong vector for {id:?}"
            );
            changed.insert(slot);
        }
        require!(
            outline.ids.labels.len() == expected,
            "it has {} drawers where there are {expected}",
            outline.ids.labels.len()
        );
        for (id, label) in outline.ids.labels.iter().filter(|(id, _)| !changes.contains_key(*id)) {
            require!(
                old.is_some_and(|old| old.ids.labels.get(id) == Some(label)),
                "it gives {id:?} another label for no reason"
            );
        }
        for (slot, (before, after)) in (0..).zip(old.into_iter().flat_map(|old| old.tags.iter().zip(&outline.tags))) {
            let same_norm = || {
                space != Space::Cosine
                    || old
                        .is_some_and(|old| old.norms[slot as usize].to_bits() == outline.norms[slot as usize].to_bits())
            };
            let untouched = before == after && !rewritten.contains(&slot) && same_norm();
            require!(
                untouched || after.deleted || changed.contains(&slot),
                "it changes the vector in slot {slot} for no reason"
            );
        }
        Ok(Revision { outline, records })
    }
}

type Records = BTreeMap<Slot, Vec<u8>>;

/// The whole records that the writes touch, and the old slots among them whose vector they change.
fn records(
    writes: Writes,
    base: Option<&Index>,
    header: &Header,
) -> anyhow::Result<(Records, rustc_hash::FxHashSet<Slot>)> {
    let (geometry, old_count) = (header.geometry, base.map_or(0, |base| base.outline.header.count));
    let len = geometry.record_len();
    // Chroma writes a record from its start to its end, so anything else is a tear.
    let mut records = Records::new();
    for (mut at, bytes) in writes.0 {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let (slot, within) = ((at / len as u64) as Slot, (at % len as u64) as usize);
            let (piece, after) = rest.split_at(rest.len().min(len - within));
            let record = records.entry(slot).or_default();
            require!(slot < header.count && (within == 0 || within == record.len()), "slot {slot} was written in part");
            record.truncate(within);
            record.extend(piece);
            (at, rest) = (at + piece.len() as u64, after);
        }
    }
    let mut rewritten = rustc_hash::FxHashSet::default();
    for (&slot, record) in &records {
        require!(record.len() == len, "slot {slot} was written in part");
        if let Some(base) = base.filter(|_| slot < old_count)
            && geometry.vector_bytes(&base.record(slot)?) != geometry.vector_bytes(record)
        {
            rewritten.insert(slot);
        }
    }
    let (written, new) = (records.range(old_count..).count(), header.count - old_count);
    require!(written == new as usize, "only {written} of its {new} new slots were written");
    Ok((records, rewritten))
}
