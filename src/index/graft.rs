//! Changes to a graph that is already on disk. Only the records that a search passes are read.
//!
//! hnsw_rs cannot load Chroma's files, so without this every absorbed persist would cost a whole rebuild.

use std::collections::BTreeMap;
use std::io;
use std::sync::OnceLock;

use fixedbitset::FixedBitSet;
use prefetch_index::prefetch_index;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::near::Near;
use super::sketch::Sketch;
use super::{Edit, Fetch, Progress, Revision};
use crate::chroma::DrawerId;
use crate::chroma::header::{Header, MAX_SLOTS, Slot, Tag};
use crate::chroma::index::{Index, IndexMetadata, check_neighbours};
use crate::chroma::links::Links;
use crate::chroma::pickle::IdMap;
use crate::chroma::vector::Space;

const MAX_LEVEL: usize = 15;

#[tracing::instrument(level = "debug", skip_all)]
pub fn graft(base: &Index, space: Space, edits: &[Edit], progress: Progress<'_>) -> anyhow::Result<Revision> {
    let fetch = |n: usize| Ok(space.store(edits[n].1.as_ref().ok_or(io::ErrorKind::NotFound)?));
    let mut graft = Graft::new(base, space, &fetch);
    for (id, _) in edits.iter().filter(|(_, vector)| vector.is_none()) {
        graft.remove(id);
    }
    // All vectors first: the ones being replaced may be rot, which would mislead the searches that link the others.
    let puts = edits.iter().enumerate().filter(|(_, (_, vector))| vector.is_some());
    let unlinked = graft.put(&Vec::from_iter(puts.map(|(n, (id, _))| (id, n))))?;
    graft.link(&unlinked, progress)?;
    Ok(Revision { records: graft.records(&graft.changed())?, metadata: graft.finish()? })
}

/// What a search needs of a slot, in one line of the cache. Each part is read when it is first needed.
#[derive(Default)]
#[repr(align(64))]
struct Node {
    sketch: OnceLock<Sketch>,
    ground: OnceLock<Vec<Slot>>,
}

#[inline(always)]
fn once<T>(cell: &OnceLock<T>, read: impl FnOnce() -> io::Result<T>) -> io::Result<&T> {
    #[cold]
    fn fill<T>(cell: &OnceLock<T>, read: impl FnOnce() -> io::Result<T>) -> io::Result<&T> {
        read().map(|value| cell.get_or_init(|| value))
    }
    cell.get().map_or_else(|| fill(cell, read), Ok)
}

pub struct Graft<'a> {
    base: &'a Index,
    space: Space,
    fetch: Fetch<'a>,
    /// For each slot that has got a vector, the number by which that is fetched.
    given: FxHashMap<Slot, usize>,
    pub(super) header: Header,
    ids: IdMap,
    tags: Vec<Tag>,
    norms: Vec<f32>,
    links: Links,
    nodes: Vec<Node>,
    /// Only those that a sketch has not been enough for.
    vectors: Vec<OnceLock<Box<[f32]>>>,
    changed: FixedBitSet,
}

impl<'a> Graft<'a> {
    pub fn new(base: &'a Index, space: Space, fetch: Fetch<'a>) -> Self {
        let IndexMetadata { header, ids, tags, norms, links, .. } = &base.metadata;
        Self {
            base,
            space,
            fetch,
            given: FxHashMap::default(),
            header: *header,
            ids: IdMap {
                dimensionality: Some(header.geometry.dimension as u64),
                seqs: None,
                needs_watermark: false,
                ..ids.clone()
            },
            tags: tags.clone(),
            norms: norms.clone(),
            links: links.clone(),
            nodes: tags.iter().map(|_| Node::default()).collect(),
            vectors: vec![OnceLock::new(); tags.len()],
            changed: FixedBitSet::new(),
        }
    }

    /// Gives each drawer the vector with this number, in its own slot or a new one. It is not found until it is linked.
    pub fn put(&mut self, drawers: &[(&DrawerId, usize)]) -> anyhow::Result<Vec<Slot>> {
        let sketched = |&(_, n): &(_, usize)| (self.fetch)(n).map(|stored| (Sketch::of(&stored.values), stored.norm));
        let sketches = drawers.par_iter().map(sketched).collect::<io::Result<Vec<_>>>()?;
        let mut slots = Vec::with_capacity(drawers.len());
        for (&(id, n), (sketch, norm)) in drawers.iter().zip(sketches) {
            let slot = self.base.metadata.slot(id).map_or_else(|| self.new_slot(id), Ok)?;
            self.given.insert(slot, n);
            self.nodes[slot as usize].sketch = sketch.into();
            self.norms[slot as usize] = norm;
            self.changed.grow_and_insert(slot as usize);
            slots.push(slot);
        }
        self.vectors = vec![OnceLock::new(); self.tags.len()];
        Ok(slots)
    }

    fn new_slot(&mut self, id: &DrawerId) -> anyhow::Result<Slot> {
        let slot = self.header.count;
        anyhow::ensure!(
            u64::from(slot) < MAX_SLOTS,
            "the index would have more than the {MAX_SLOTS} slots that palacefs handles"
        );
        self.header.set_count(slot + 1);
        self.ids.last_label += 1;
        self.ids.labels.insert(id.clone(), self.ids.last_label);
        self.tags.push(Tag { label: self.ids.last_label, deleted: false });
        self.norms.push(0.0);
        self.nodes.push(Node { ground: Vec::new().into(), ..Node::default() });
        let level = (-(1.0 - fastrand::f64()).ln() * self.header.level_factor) as usize;
        if level > 0 {
            self.links.0.insert(slot, vec![Vec::new(); level.min(MAX_LEVEL)]);
        }
        Ok(slot)
    }

    /// As in hnswlib, the slot stays in the graph for searches to pass through.
    fn remove(&mut self, id: &str) {
        if let Some(slot) = self.base.metadata.slot(id) {
            self.ids.labels.remove(id);
            self.tags[slot as usize].deleted = true;
            self.changed.grow_and_insert(slot as usize);
        }
    }

    pub(super) fn level(&self, slot: Slot) -> usize {
        self.links.level(slot)
    }

    fn read_vector(&self, slot: Slot) -> io::Result<Vec<f32>> {
        self.given.get(&slot).map_or_else(|| self.base.stored(slot), |&n| (self.fetch)(n)).map(|stored| stored.values)
    }

    #[inline(always)]
    pub(super) fn sketch(&self, slot: Slot) -> io::Result<&Sketch> {
        once(&self.nodes[slot as usize].sketch, || Ok(Sketch::of(&self.read_vector(slot)?)))
    }

    /// `other`, with its distance from `slot`.
    #[inline(always)]
    pub(super) fn near(&self, slot: Slot, other: Slot) -> io::Result<Near> {
        let sketched = self.sketch(slot)?.distance(self.sketch(other)?, self.space);
        Ok(Near::new(sketched.map_or_else(|| self.exact_distance(slot, other), Ok)?, other))
    }

    #[inline(never)]
    fn exact_distance(&self, a: Slot, b: Slot) -> io::Result<f32> {
        let vector = |slot| once(&self.vectors[slot as usize], || self.read_vector(slot).map(Box::from));
        Ok(self.space.distance(vector(a)?, vector(b)?))
    }

    fn read_ground(&self, slot: Slot) -> io::Result<Vec<Slot>> {
        let record = self.base.record(slot)?;
        check_neighbours(&self.base.metadata.header, slot, &record).map_err(|_| altered())?;
        Ok(self.header.geometry.neighbours(&record).into_iter().flatten().collect())
    }

    pub(super) fn list(&self, slot: Slot, level: usize) -> io::Result<&[Slot]> {
        let list = match level.checked_sub(1) {
            None => once(&self.nodes[slot as usize].ground, || self.read_ground(slot))?,
            Some(above) => self.links.0.get(&slot).and_then(|lists| lists.get(above)).ok_or_else(altered)?,
        };
        Ok(list)
    }

    /// For a slot whose neighbours may soon be asked for.
    pub(super) fn prefetch_list(&self, slot: Slot) {
        if let Some(list) = self.nodes[slot as usize].ground.get() {
            [0, list.len().saturating_sub(1)].into_iter().for_each(|at| prefetch_index(list, at));
        }
    }

    pub(super) fn prefetch_node(&self, slot: Slot) {
        prefetch_index(&self.nodes, slot as usize);
    }

    pub(super) fn list_mut(&mut self, slot: Slot, level: usize) -> io::Result<&mut Vec<Slot>> {
        let Some(above) = level.checked_sub(1) else {
            self.list(slot, level)?;
            self.changed.grow_and_insert(slot as usize);
            return self.nodes[slot as usize].ground.get_mut().ok_or_else(altered);
        };
        self.links.0.get_mut(&slot).and_then(|lists| lists.get_mut(above)).ok_or_else(altered)
    }

    /// The slots whose records are no longer the base's, in order.
    pub fn changed(&self) -> Vec<Slot> {
        self.changed.ones().map(|slot| slot as Slot).collect()
    }

    pub fn records(&self, slots: &[Slot]) -> io::Result<BTreeMap<Slot, Vec<u8>>> {
        let record = |&slot: &Slot| {
            let (tag, values) = (self.tags[slot as usize], self.read_vector(slot)?);
            Ok((slot, self.header.geometry.record(tag, self.list(slot, 0)?, &values)))
        };
        slots.par_iter().map(record).collect()
    }

    pub fn finish(self) -> anyhow::Result<IndexMetadata> {
        Ok(IndexMetadata::new(self.header, self.ids, self.tags, self.norms, self.links)?)
    }
}

fn altered() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the index was altered after it had been validated")
}
