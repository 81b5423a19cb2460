//! Insertion into a graph that is already on disk, by the algorithm of Malkov and Yashunin.
//!
//! hnsw_rs cannot load Chroma's files, so without this every absorbed persist would cost a whole rebuild. Only the
//! records that a search passes are read.

use std::cell::OnceCell;
use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeSet, BinaryHeap};
use std::io;

use rustc_hash::FxHashSet;

use super::{Edit, Progress, Revision};
use crate::chroma::DrawerId;
use crate::chroma::header::{Header, Slot, Tag};
use crate::chroma::index::{Index, Outline};
use crate::chroma::links::Links;
use crate::chroma::pickle::IdMap;
use crate::chroma::vector::Space;

const MAX_LEVEL: usize = 15;

#[tracing::instrument(level = "debug", skip_all)]
pub fn graft(base: &Index, space: Space, edits: &[Edit], progress: Progress<'_>) -> anyhow::Result<Revision> {
    let mut graft = Graft::new(base, space);
    // All vectors first: the ones being replaced may be rot, which would mislead the searches that link the others.
    let mut unlinked = Vec::new();
    for (id, vector) in edits {
        match vector {
            Some(vector) => unlinked.push(graft.put(id, vector)?),
            None => graft.remove(id)?,
        }
    }
    for (done, &slot) in (1..).zip(&unlinked) {
        graft.link(slot)?;
        progress(done, unlinked.len());
    }
    graft.finish()
}

#[derive(Clone)]
struct Node {
    ground: Vec<Slot>,
    values: Vec<f32>,
}

#[derive(Clone, Copy, PartialEq)]
struct Near(f32, Slot);

impl Eq for Near {}

impl Ord for Near {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0).then(self.1.cmp(&other.1))
    }
}

impl PartialOrd for Near {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

pub struct Graft<'a> {
    base: &'a Index,
    space: Space,
    header: Header,
    ids: IdMap,
    tags: Vec<Tag>,
    norms: Vec<f32>,
    links: Links,
    nodes: Vec<OnceCell<Box<Node>>>,
    changed: BTreeSet<Slot>,
}

impl<'a> Graft<'a> {
    pub fn new(base: &'a Index, space: Space) -> Self {
        let Outline { header, ids, tags, norms, links, .. } = &base.outline;
        let ids = IdMap { dimensionality: Some(header.geometry.dimension as u64), ..ids.clone() };
        let nodes = vec![OnceCell::new(); tags.len()];
        let (tags, norms, links) = (tags.clone(), norms.clone(), links.clone());
        Self { base, space, header: *header, ids, tags, norms, links, nodes, changed: BTreeSet::new() }
    }

    /// Stores the vector in the drawer's slot, or in a new one. It is not found until it is linked.
    fn put(&mut self, id: &DrawerId, vector: &[f32]) -> io::Result<Slot> {
        let stored = self.space.store(vector);
        if let Some(slot) = self.base.outline.slot(id) {
            self.node_mut(slot)?.values = stored.values;
            self.norms[slot as usize] = stored.norm;
            return Ok(slot);
        }
        let slot = self.header.count;
        self.header.set_count(slot + 1);
        self.ids.last_label += 1;
        self.ids.labels.insert(id.clone(), self.ids.last_label);
        self.tags.push(Tag { label: self.ids.last_label, deleted: false });
        self.norms.push(stored.norm);
        self.nodes.push(Box::new(Node { ground: Vec::new(), values: stored.values }).into());
        self.changed.insert(slot);
        let level = (-(1.0 - fastrand::f64()).ln() * self.header.level_factor) as usize;
        if level > 0 {
            self.links.0.insert(slot, vec![Vec::new(); level.min(MAX_LEVEL)]);
        }
        Ok(slot)
    }

    /// As in hnswlib, the slot stays in the graph for searches to pass through.
    fn remove(&mut self, id: &str) -> io::Result<()> {
        if let Some(slot) = self.base.outline.slot(id) {
            self.ids.labels.remove(id);
            self.tags[slot as usize].deleted = true;
            self.node_mut(slot)?;
        }
        Ok(())
    }

    /// Gives a slot neighbours on each of its levels, and makes it theirs.
    pub fn link(&mut self, slot: Slot) -> io::Result<()> {
        let own_level = self.links.level(slot);
        let Some((mut nearest, top)) = self.header.entry.map(|(entry, top)| (entry, top as usize)) else {
            self.header.entry = Some((slot, own_level as u32));
            return Ok(());
        };
        let values = self.node(slot)?.values.clone();
        let breadth = (self.header.ef_construction.min(10_000) as usize).max(self.header.geometry.m);
        for level in (0..=top).rev() {
            let mut found = self.search(&values, nearest, level, if level > own_level { 1 } else { breadth })?;
            found.retain(|near| near.1 != slot);
            let Some(first) = found.first() else { continue };
            nearest = first.1;
            if level <= own_level {
                let chosen = self.diverse(&found, self.header.geometry.m)?;
                for &neighbour in &chosen {
                    self.befriend(neighbour, slot, level)?;
                }
                // A slot that is linked again may be the only way to its old neighbours.
                for old in std::mem::replace(self.list_mut(slot, level)?, chosen) {
                    self.befriend(slot, old, level)?;
                }
            }
        }
        if own_level > top {
            self.header.entry = Some((slot, own_level as u32));
        }
        Ok(())
    }

    /// The `breadth` slots nearest to `values` that a walk from `start` finds, nearest first.
    fn search(&self, values: &[f32], start: Slot, level: usize, breadth: usize) -> io::Result<Vec<Near>> {
        let first = self.near(values, start)?;
        let mut seen = FxHashSet::with_capacity_and_hasher(breadth * 16, Default::default());
        seen.insert(start);
        let (mut frontier, mut best) = (BinaryHeap::from([Reverse(first)]), BinaryHeap::from([first]));
        while let Some(Reverse(next)) = frontier.pop() {
            if best.len() >= breadth && Some(&next) > best.peek() {
                break;
            }
            for &slot in self.list(next.1, level)?.iter().filter(|&&slot| seen.insert(slot)) {
                let near = self.near(values, slot)?;
                if best.len() < breadth || Some(&near) < best.peek() {
                    frontier.push(Reverse(near));
                    best.push(near);
                    if best.len() > breadth {
                        best.pop();
                    }
                }
            }
        }
        Ok(best.into_sorted_vec())
    }

    /// Up to `count` of `sorted`, leaving out each that lies nearer to one already chosen than to the slot in question.
    fn diverse(&self, sorted: &[Near], count: usize) -> io::Result<Vec<Slot>> {
        let mut chosen: Vec<(Slot, &[f32])> = Vec::new();
        for &Near(distance, slot) in sorted {
            let values = &self.node(slot)?.values;
            if sorted.len() <= count || !chosen.iter().any(|(_, other)| self.space.distance(values, other) < distance) {
                chosen.push((slot, values));
            }
            if chosen.len() == count {
                break;
            }
        }
        Ok(chosen.into_iter().map(|(slot, _)| slot).collect())
    }

    fn befriend(&mut self, slot: Slot, newcomer: Slot, level: usize) -> io::Result<()> {
        let mut list = self.list(slot, level)?.to_vec();
        if list.contains(&newcomer) || newcomer == slot {
            return Ok(());
        }
        list.push(newcomer);
        let capacity = self.header.geometry.capacity(level);
        if list.len() > capacity {
            let values = &self.node(slot)?.values;
            let mut sorted = list.iter().map(|&other| self.near(values, other)).collect::<io::Result<Vec<_>>>()?;
            sorted.sort_unstable();
            list = self.diverse(&sorted, capacity)?;
        }
        *self.list_mut(slot, level)? = list;
        Ok(())
    }

    fn near(&self, values: &[f32], slot: Slot) -> io::Result<Near> {
        let distance = self.space.distance(values, &self.node(slot)?.values);
        Ok(Near(if distance.is_nan() { f32::INFINITY } else { distance }, slot))
    }

    fn node(&self, slot: Slot) -> io::Result<&Node> {
        let cell = self.nodes.get(slot as usize).ok_or_else(altered)?;
        if let Some(node) = cell.get() {
            return Ok(node);
        }
        let (geometry, record) = (self.header.geometry, self.base.record(slot)?);
        let node = Node {
            ground: geometry.neighbours(&record).ok_or_else(altered)?.collect(),
            values: geometry.values(&record),
        };
        Ok(cell.get_or_init(|| Box::new(node)))
    }

    fn node_mut(&mut self, slot: Slot) -> io::Result<&mut Node> {
        self.node(slot)?;
        self.changed.insert(slot);
        self.nodes[slot as usize].get_mut().map(Box::as_mut).ok_or_else(altered)
    }

    fn list(&self, slot: Slot, level: usize) -> io::Result<&[Slot]> {
        match level.checked_sub(1) {
            None => Ok(&self.node(slot)?.ground),
            Some(above) => {
                self.links.0.get(&slot).and_then(|lists| lists.get(above)).map(Vec::as_slice).ok_or_else(altered)
            }
        }
    }

    fn list_mut(&mut self, slot: Slot, level: usize) -> io::Result<&mut Vec<Slot>> {
        match level.checked_sub(1) {
            None => Ok(&mut self.node_mut(slot)?.ground),
            Some(above) => self.links.0.get_mut(&slot).and_then(|lists| lists.get_mut(above)).ok_or_else(altered),
        }
    }

    pub fn finish(self) -> anyhow::Result<Revision> {
        let record = |&slot: &Slot| {
            let node = self.node(slot)?;
            io::Result::Ok((slot, self.header.geometry.record(self.tags[slot as usize], &node.ground, &node.values)))
        };
        let records = self.changed.iter().map(record).collect::<io::Result<_>>()?;
        Ok(Revision { records, outline: Outline::new(self.header, self.ids, self.tags, self.norms, self.links)? })
    }
}

fn altered() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the index was altered after it had been validated")
}
