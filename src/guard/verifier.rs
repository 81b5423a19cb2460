//! Under a watcher: whether Chroma's own persist has added just the queue's rows to the index that was sealed.
//!
//! It reads both ends of every record: a second writer can leave its only trace in the neighbours, the label or the vector
//! of any old slot. Whatever it cannot confirm gets a diagnosis.

use std::time::Duration;

use anyhow::{Context, ensure};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::schedule::Task;
use super::turn::Turn;
use crate::chroma::catalogue::Collection;
use crate::chroma::header::{Label, Slot};
use crate::chroma::index::outline::Outline;
use crate::chroma::index::{Files, Fingerprint, IndexMetadata};
use crate::chroma::queue::{self, Change};
use crate::chroma::{CollectionId, Flaw, SeqId};
use crate::heal::seal::Seal;

/// A queue that has grown by this many persisted rows is shortened without waiting for a pause.
const MANY_ROWS: usize = 10_000;

/// Where each drawer is in a sealed index. Drawers are known by a hash of their ids, which keeps it small.
#[derive(Clone, Default)]
struct Layout {
    files: Fingerprint,
    slots: Slot,
    last_label: Label,
    drawers: FxHashMap<u64, Place>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    label: u32,
    slot: Slot,
    /// Stands for the vector and its length. A stale writer can put another there, and change no label.
    mark: u64,
}

impl Place {
    fn of(outline: &Outline, label: Label) -> Option<Self> {
        let metadata = &outline.index.metadata;
        let slot = metadata.slot_with(label)?;
        let mark = outline.glimpses[slot as usize].ends ^ u64::from(metadata.norms[slot as usize].to_bits());
        Some(Self { label: label as u32, slot, mark })
    }
}

fn key(id: &str) -> u64 {
    xxh3_64(id.as_bytes())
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
        let outline = files.outline(collection.dimension).or_else(|error| error.downcast::<Flaw>().map(|_| None))?;
        if let Some(outline) = outline {
            let IndexMetadata { header, ids, .. } = &outline.index.metadata;
            let drawers = ids.labels.iter().filter_map(|(id, label)| Some((key(id), Place::of(&outline, *label)?)));
            (layout.slots, layout.last_label) = (header.count, ids.last_label);
            (layout.files, layout.drawers) = (files.fingerprint()?, drawers.collect());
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
    let outline = files.outline(collection.dimension)?.context("the index is gone")?;
    let IndexMetadata { header, ids, tags, .. } = &outline.index.metadata;
    ensure!(header.count >= layout.slots && ids.last_label >= layout.last_label, "it has gone back");
    let is_linked = |slot: Slot| outline.glimpses[slot as usize].has_neighbours || header.count == 1;
    for slot in layout.slots..header.count {
        let is_new = (layout.last_label + 1..=ids.last_label).contains(&tags[slot as usize].label);
        ensure!(is_new && is_linked(slot), "slot {slot} has no new label, or no neighbours");
    }
    for (id, vector) in &changes {
        let before = layout.drawers.remove(&key(id));
        let place = ids.labels.get(id).and_then(|label| Place::of(&outline, *label));
        let has_stayed = before.zip(place).is_some_and(|(old, new)| (old.label, old.slot) == (new.label, new.slot));
        ensure!(has_stayed || before.is_none_or(|old| tags[old.slot as usize].deleted), "{id:?} keeps its old slot");
        ensure!(place.is_some() == vector.is_some(), "it lacks the last change to {id:?}");
        let Some((place, vector)) = place.zip(vector.as_ref()) else { continue };
        ensure!(has_stayed || place.slot >= layout.slots, "{id:?} has another's slot");
        ensure!(is_linked(place.slot), "{id:?} has no neighbours");
        let stored = outline.index.stored(place.slot)?;
        ensure!(collection.parameters.space.holds(&stored, vector), "it has the wrong vector for {id:?}");
        layout.drawers.insert(key(id), place);
    }
    let is_placed = |id: &str, label: Label| layout.drawers.get(&key(id)).copied() == Place::of(&outline, label);
    let is_same = ids.labels.len() == layout.drawers.len() && ids.labels.iter().all(|(id, at)| is_placed(id, *at));
    ensure!(is_same, "it has other drawers, or has them in other slots or with other vectors");
    Ok(Layout { files: files.fingerprint()?, slots: header.count, last_label: ids.last_label, ..layout })
}
