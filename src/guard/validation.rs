//! Whether what a process wrote in a persist is fit to be the next generation.
//!
//! hnswlib writes each slot that changed whole: its record, its length and its links. No record is all zeros, since labels
//! start at 1, so the records in the stage tell which parts of the other two files are meant.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::sparse::Sparse;
use super::stage::Stage;
use crate::chroma::header::{Header, Slot};
use crate::chroma::index::{Index, IndexMetadata, check_neighbours};
use crate::chroma::links::Links;
use crate::chroma::pickle::IdMap;
use crate::chroma::queue::Replayed;
use crate::chroma::vector::{Space, Stored};
use crate::chroma::{DrawerId, Flaw, require};
use crate::index::Revision;

type Records = BTreeMap<Slot, Vec<u8>>;

/// The index that these writes and `ids` make of `base`, if it is valid.
pub fn assemble(stage: &Stage, base: Option<&Index>, ids: IdMap) -> anyhow::Result<Revision> {
    require!(stage.spoiled.is_none(), "{}", stage.spoiled.as_deref().unwrap_or_default());
    let old = base.map(|base| &base.metadata);
    let Some(header) = stage.header.or(old.map(|old| old.header)) else { anyhow::bail!("it wrote no header") };
    let (geometry, old_count) = (header.geometry, old.map_or(0, |old| old.header.count));
    require!(
        old.is_none_or(|old| old.header.geometry == geometry) && header.count >= old_count,
        "its header is of another index"
    );

    let [_, data, length, links] = &stage.files;
    let records = records(data, old_count, &header)?;
    let mut tags = old.map_or_else(Vec::new, |old| old.tags.clone());
    for (&slot, record) in &records {
        check_neighbours(&header, slot, record)?;
        match tags.get_mut(slot as usize) {
            Some(tag) => *tag = geometry.tag(record),
            None => tags.push(geometry.tag(record)),
        }
    }
    let norms = norms(length, old, &header, &records)?;
    let links = self::links(links, old, &header, &records)?;
    let ids = IdMap { dimensionality: ids.dimensionality.or(Some(geometry.dimension as u64)), ..ids };
    Ok(Revision { metadata: IndexMetadata::new(header, ids, tags, norms, links)?, records })
}

/// The same, if it also differs from `base` by exactly `changes`. Nothing is read but the records that were written.
#[tracing::instrument(level = "debug", skip_all)]
pub fn validate(
    stage: &Stage,
    base: Option<&Index>,
    ids: IdMap,
    space: Space,
    changes: &Replayed,
) -> anyhow::Result<Revision> {
    let Revision { metadata, records } = assemble(stage, base, ids)?;
    let (old, geometry) = (base.map(|base| &base.metadata), metadata.header.geometry);
    let (rewritten, relabelled) = rayon::join(|| rewritten(base, &records), || relabelled(old, &metadata.ids, changes));
    let rewritten = rewritten?;

    let mut expected = old.map_or(0, |old| old.ids.labels.len());
    let mut changed = FxHashSet::default();
    for (id, vector) in changes {
        expected =
            expected + usize::from(vector.is_some()) - usize::from(old.is_some_and(|old| old.slot(id).is_some()));
        let slot = metadata.slot(id);
        require!(slot.is_some() == vector.is_some(), "it lacks the last change to {id:?}");
        let Some((slot, vector)) = slot.zip(vector.as_ref()) else { continue };
        let values = match (records.get(&slot), base) {
            (Some(record), _) => geometry.values(record),
            (None, Some(base)) => base.stored(slot)?.values,
            (None, None) => Vec::new(),
        };
        require!(
            space.holds(&Stored { values, norm: metadata.norms[slot as usize] }, vector),
            "it has the wrong vector for {id:?}"
        );
        changed.insert(slot);
    }
    require!(
        metadata.ids.labels.len() == expected,
        "it has {} drawers where there are {expected}",
        metadata.ids.labels.len()
    );
    require!(relabelled.is_none(), "it gives {:?} another label for no reason", relabelled.unwrap_or_default());
    for (slot, (before, after)) in (0..).zip(old.into_iter().flat_map(|old| old.tags.iter().zip(&metadata.tags))) {
        let same_norm = || {
            space != Space::Cosine
                || old.is_some_and(|old| old.norms[slot as usize].to_bits() == metadata.norms[slot as usize].to_bits())
        };
        let untouched = before == after && !rewritten.contains(&slot) && same_norm();
        require!(
            untouched || after.deleted || changed.contains(&slot),
            "it changes the vector in slot {slot} for no reason"
        );
    }
    Ok(Revision { metadata, records })
}

/// A drawer that did not change, and does not have the label that it had.
fn relabelled(old: Option<&IndexMetadata>, ids: &IdMap, changes: &Replayed) -> Option<DrawerId> {
    let kept = |id, label| old.is_some_and(|old| old.ids.labels.get(id) == Some(label));
    ids.labels.iter().find(|&(id, label)| !kept(id, label) && !changes.contains_key(id)).map(|(id, _)| id.clone())
}

/// The records that were written.
fn records(data: &Sparse, old_count: u32, header: &Header) -> Result<Records, Flaw> {
    let geometry = header.geometry;
    let records: Records = data.records(geometry.record_len()).map(|(slot, record)| (slot as Slot, record)).collect();
    for (&slot, record) in &records {
        let whole = slot < header.count && geometry.offset(slot + 1) <= data.len && geometry.tag(record).label != 0;
        require!(whole, "slot {slot} was written in part");
    }
    let (written, new) = (records.range(old_count..).count(), header.count - old_count);
    require!(written == new as usize, "only {written} of its {new} new slots were written");
    Ok(records)
}

/// The old slots whose vector these records change.
fn rewritten(base: Option<&Index>, records: &Records) -> std::io::Result<FxHashSet<Slot>> {
    let mut rewritten = FxHashSet::default();
    let Some(base) = base else { return Ok(rewritten) };
    let Header { geometry, count, .. } = base.metadata.header;
    for (&slot, record) in records.range(..count) {
        if geometry.vector_bytes(&base.record(slot)?) != geometry.vector_bytes(record) {
            rewritten.insert(slot);
        }
    }
    Ok(rewritten)
}

fn norms(length: &Sparse, old: Option<&IndexMetadata>, header: &Header, records: &Records) -> Result<Vec<f32>, Flaw> {
    let mut norms = old.map_or_else(Vec::new, |old| old.norms.clone());
    norms.resize(header.count as usize, 0.0);
    for &slot in records.keys() {
        let (at, mut word) = (u64::from(slot) * 4, [0; 4]);
        require!(at + 4 <= length.len, "the length of slot {slot} was not written");
        length.read(at, &mut word);
        norms[slot as usize] = f32::from_le_bytes(word);
    }
    Ok(norms)
}

fn links(written: &Sparse, old: Option<&IndexMetadata>, header: &Header, records: &Records) -> Result<Links, Flaw> {
    let mut bytes = old.map_or_else(Vec::new, |old| old.links.encode(&old.header));
    let (mut changed, mut at) = (records.keys().peekable(), 0);
    for slot in 0..header.count {
        let old_size = bytes[at..].first_chunk().copied();
        let (mut size, is_changed) = (old_size.unwrap_or_default(), changed.next_if_eq(&&slot).is_some());
        if is_changed {
            written.read(at as u64, &mut size);
        }
        let end = at + 4 + u32::from_le_bytes(size) as usize;
        if is_changed {
            require!(end as u64 <= written.len, "the links of slot {slot} were not written");
            require!(old_size.is_none_or(|old| old == size), "it moves slot {slot} to another level");
            bytes.resize(bytes.len().max(end), 0);
            written.read(at as u64, &mut bytes[at..end]);
        }
        at = end;
    }
    Links::parse(header, &bytes[..])
}
