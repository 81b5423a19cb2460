//! Under a watcher: whether Chroma's own persist has added just the queue's rows to the index that was sealed.
//!
//! It reads all but the vectors that should not have changed: a second writer can leave its only trace in the neighbours
//! or the label of any old slot. Whatever it cannot confirm gets a diagnosis.

use std::time::Duration;

use anyhow::{Context, ensure};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::schedule::Task;
use super::turn::Turn;
use crate::chroma::catalogue::Collection;
use crate::chroma::header::{Label, Slot, Tag};
use crate::chroma::index::{Files, Fingerprint, Health, IndexMetadata, check_neighbours};
use crate::chroma::queue::{self, Change};
use crate::chroma::vector::{Stored, to_bytes};
use crate::chroma::{CollectionId, SeqId};
use crate::heal::seal::Seal;

/// A queue that has grown by this many persisted rows is shortened without waiting for a pause.
const MANY_ROWS: usize = 10_000;

/// Where each drawer is in a sealed index. Drawers are known by a hash of their ids, which keeps it small.
#[derive(Clone, Default)]
struct Layout {
    files: Fingerprint,
    slots: Slot,
    last_label: Label,
    drawers: FxHashMap<u64, (u32, Slot)>,
    /// The checksums of vectors that may have been changed in place. A stale writer puts the old ones back and changes no label.
    rewritten: FxHashMap<u64, u64>,
}

fn key(id: &str) -> u64 {
    xxh3_64(id.as_bytes())
}

fn checksum(stored: &Stored) -> u64 {
    xxh3_64_with_seed(&to_bytes(&stored.values), stored.norm.to_bits().into())
}

#[derive(Default)]
pub struct Verifier {
    layouts: FxHashMap<CollectionId, Layout>,
    /// The rows that it has verified since it last asked for a purge.
    rows: usize,
}

impl Verifier {
    /// Reads an index that is as `seal` says, unless it is known already.
    pub fn learn(&mut self, turn: &mut Turn<'_>, collection: &Collection, seal: &Seal) -> anyhow::Result<()> {
        if self.layouts.get(&collection.id).is_some_and(|known| known.files == seal.index) || seal.unhealed {
            return Ok(());
        }
        let (files, mut layout) = (turn.palace.files(collection.segment)?, Layout::default());
        if let Health::Sound(index) = files.validate(collection.dimension)? {
            let (ids, slot) = (&index.metadata.ids, |id| index.metadata.slot(id));
            let drawers = ids.labels.iter().filter_map(|(id, label)| Some((key(id), (*label as u32, slot(id)?))));
            (layout.slots, layout.last_label) = (index.metadata.header.count, ids.last_label);
            (layout.files, layout.drawers) = (files.fingerprint()?, drawers.collect());
            // A process that is running may have missed the latest changes. If they were more than these, it shows in these.
            let count = u64::from(layout.slots / 10).clamp(100, 2000) + seal.backlog;
            for id in queue::last_changed(turn.context.db, collection, count)? {
                let stored = index.metadata.slot(&id).map(|slot| index.stored(slot)).transpose()?;
                layout.rewritten.extend(stored.map(|stored| (key(&id), checksum(&stored))));
            }
        }
        if layout.files == seal.index && turn.palace.fingerprint(collection.segment)? == seal.index {
            self.layouts.insert(collection.id, layout);
        }
        Ok(())
    }

    pub fn keep_only(&mut self, collections: &[CollectionId]) {
        self.layouts.retain(|id, _| collections.contains(id));
    }

    /// The seal after the persists that have come since `seal`, if they are right. The ledger must have their rows.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn follow(&mut self, turn: &mut Turn<'_>, collection: &Collection, seal: Seal) -> anyhow::Result<Option<Seal>> {
        let Some(layout) = self.layouts.get_mut(&collection.id).filter(|known| known.files == seal.index) else {
            return Ok(None);
        };
        let (files, cursor) = (turn.palace.files(collection.segment)?, seal.anchor.map_or(SeqId(0), |last| last.seq));
        let tail = queue::tail(turn.context.db, collection, seal.covered, (seal.covered, cursor))?;
        let is_raised = |watermark: &SeqId| seal.covered < *watermark && *watermark <= cursor;
        let Some(covered) = tail.marks.vector.usable().filter(is_raised).filter(|_| tail.counted == seal.backlog)
        else {
            return Ok(None);
        };
        let (persisted, waiting) = tail.changes.split_at(tail.changes.partition_point(|row| row.seq <= covered));
        let rows = &persisted[persisted.partition_point(|row| row.seq <= seal.covered)..];
        match advance(layout.clone(), &files, collection, rows) {
            Ok(next) if turn.palace.fingerprint(collection.segment)? == next.files => *layout = next,
            outcome => {
                tracing::debug!("a persist is not confirmed: {:?}", outcome.err().map(|error| error.to_string()));
                return Ok(None);
            }
        }
        self.rows += persisted.len();
        if self.rows >= MANY_ROWS {
            self.rows = 0;
            turn.palace.schedule.within(Task::Purge, Duration::ZERO);
        }
        let backlog = waiting.iter().filter(|row| row.seq <= cursor).count() as u64;
        Ok(Some(Seal { index: layout.files, generation: seal.generation + 1, covered, backlog, ..seal }))
    }
}

/// The layout of `files`, if they differ from the index of `layout` by exactly `rows`.
fn advance(mut layout: Layout, files: &Files, collection: &Collection, rows: &[Change]) -> anyhow::Result<Layout> {
    let changes = queue::replay_onto(rows, SeqId(0), &|id| layout.drawers.contains_key(&key(id)));
    // The process that wrote a vector which no longer counts can still persist it.
    let mut vectors = FxHashMap::<u64, usize>::default();
    for row in rows.iter().filter(|row| row.operation.vector().is_some()) {
        let drawer = key(&row.id);
        let is_ignored = !changes.contains_key(&row.id) && layout.drawers.contains_key(&drawer);
        ensure!(!is_ignored || layout.rewritten.contains_key(&drawer), "{:?} was added again", row.id);
        *vectors.entry(drawer).or_default() += 1;
    }
    let index = files.outline(collection.dimension)?.context("the index is gone")?;
    let IndexMetadata { header, ids, tags, .. } = &index.metadata;
    ensure!(header.count >= layout.slots && ids.last_label >= layout.last_label, "it has gone back");
    let read = |slot: Slot| {
        let is_linked = check_neighbours(header, slot, &index.record(slot)?)? > 0 || header.count == 1;
        ensure!(is_linked, "slot {slot} has no neighbours");
        anyhow::Ok((tags[slot as usize], index.stored(slot)?))
    };

    let mut added = FxHashMap::default();
    for slot in layout.slots..header.count {
        let (tag, _) = read(slot)?;
        ensure!((layout.last_label + 1..=ids.last_label).contains(&tag.label), "slot {slot} has no new label");
        added.insert(tag.label, (!tag.deleted).then_some(slot));
    }
    for (id, vector) in &changes {
        let (before, label) = (layout.drawers.remove(&key(id)), ids.labels.get(id).copied());
        let (kept, left) =
            if before.map(|(own, _)| Label::from(own)) == label { (before, None) } else { (None, before) };
        layout.rewritten.remove(&key(id));
        ensure!(left.map(|(_, slot)| read(slot)).transpose()?.is_none_or(|(tag, _)| tag.deleted), "{id:?} stays");
        ensure!(label.is_some() == vector.is_some(), "it lacks the last change to {id:?}");
        let Some((label, vector)) = label.zip(vector.as_ref()) else { continue };
        let slot = kept.map(|(_, slot)| slot).or_else(|| added.remove(&label).flatten()).context("it lacks a slot")?;
        let (tag, stored) = read(slot)?;
        ensure!(tag == Tag { label, deleted: false }, "slot {slot} is not that of {id:?}");
        ensure!(collection.parameters.space.holds(&stored, vector), "it has the wrong vector for {id:?}");
        layout.drawers.insert(key(id), (label as u32, slot));
        layout.rewritten.extend((kept.is_some() || vectors[&key(id)] > 1).then(|| (key(id), checksum(&stored))));
    }
    ensure!(added.values().all(Option::is_none), "it has a slot of no drawer");
    let is_placed = |(id, label): (&str, Label)| {
        let is_at = |&(own, slot): &(u32, Slot)| label == Label::from(own) && label == tags[slot as usize].label;
        layout.drawers.get(&key(id)).is_some_and(is_at)
    };
    let is_same = ids.labels.len() == layout.drawers.len() && ids.labels.iter().all(|(id, at)| is_placed((id, *at)));
    ensure!(is_same, "it has other drawers, or has them in other slots");
    for (drawer, known) in &layout.rewritten {
        ensure!(checksum(&read(layout.drawers[drawer].1)?.1) == *known, "it has an earlier vector again");
    }
    Ok(Layout { files: files.fingerprint()?, slots: header.count, last_label: ids.last_label, ..layout })
}
