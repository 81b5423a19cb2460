//! Changes to a graph that is already on disk. Only the records that a search passes are read.
//!
//! hnsw_rs cannot load Chroma's files, so without this every absorbed persist would cost a whole rebuild.

use std::collections::BTreeSet;
use std::io;
use std::sync::OnceLock;

use super::{Edit, Progress, Revision};
use crate::chroma::DrawerId;
use crate::chroma::header::{Header, MAX_SLOTS, Slot, Tag};
use crate::chroma::index::{Index, IndexMetadata};
use crate::chroma::links::Links;
use crate::chroma::pickle::IdMap;
use crate::chroma::vector::{Space, Stored};

const MAX_LEVEL: usize = 15;

#[tracing::instrument(level = "debug", skip_all)]
pub fn graft(base: &Index, space: Space, edits: &[Edit], progress: Progress<'_>) -> anyhow::Result<Revision> {
    let mut graft = Graft::new(base, space);
    // All vectors first: the ones being replaced may be rot, which would mislead the searches that link the others.
    let mut unlinked = Vec::new();
    for (id, vector) in edits {
        match vector {
            Some(vector) => unlinked.push(graft.put(id, space.store(vector))?),
            None => graft.remove(id)?,
        }
    }
    graft.link(&unlinked, progress)?;
    graft.finish()
}

#[derive(Clone)]
struct Node {
    ground: Vec<Slot>,
    values: Vec<f32>,
}

pub struct Graft<'a> {
    base: &'a Index,
    pub(super) space: Space,
    pub(super) header: Header,
    ids: IdMap,
    tags: Vec<Tag>,
    norms: Vec<f32>,
    links: Links,
    nodes: Vec<OnceLock<Node>>,
    changed: BTreeSet<Slot>,
}

impl<'a> Graft<'a> {
    pub fn new(base: &'a Index, space: Space) -> Self {
        let IndexMetadata { header, ids, tags, norms, links, .. } = &base.metadata;
        let ids = IdMap { dimensionality: Some(header.geometry.dimension as u64), seqs: None, ..ids.clone() };
        let nodes = vec![OnceLock::new(); tags.len()];
        let (tags, norms, links) = (tags.clone(), norms.clone(), links.clone());
        Self { base, space, header: *header, ids, tags, norms, links, nodes, changed: BTreeSet::new() }
    }

    /// Stores the vector in the drawer's slot, or in a new one. It is not found until it is linked.
    pub fn put(&mut self, id: &DrawerId, stored: Stored) -> anyhow::Result<Slot> {
        if let Some(slot) = self.base.metadata.slot(id) {
            self.node_mut(slot)?.values = stored.values;
            self.norms[slot as usize] = stored.norm;
            return Ok(slot);
        }
        let slot = self.header.count;
        anyhow::ensure!(
            u64::from(slot) < MAX_SLOTS,
            "the index would have more than the {MAX_SLOTS} slots that palacefs handles"
        );
        self.header.set_count(slot + 1);
        self.ids.last_label += 1;
        self.ids.labels.insert(id.clone(), self.ids.last_label);
        self.tags.push(Tag { label: self.ids.last_label, deleted: false });
        self.norms.push(stored.norm);
        self.nodes.push(Node { ground: Vec::new(), values: stored.values }.into());
        self.changed.insert(slot);
        let level = (-(1.0 - fastrand::f64()).ln() * self.header.level_factor) as usize;
        if level > 0 {
            self.links.0.insert(slot, vec![Vec::new(); level.min(MAX_LEVEL)]);
        }
        Ok(slot)
    }

    /// As in hnswlib, the slot stays in the graph for searches to pass through.
    fn remove(&mut self, id: &str) -> io::Result<()> {
        if let Some(slot) = self.base.metadata.slot(id) {
            self.ids.labels.remove(id);
            self.tags[slot as usize].deleted = true;
            self.node_mut(slot)?;
        }
        Ok(())
    }

    pub(super) fn level(&self, slot: Slot) -> usize {
        self.links.level(slot)
    }

    pub(super) fn values(&self, slot: Slot) -> io::Result<&[f32]> {
        Ok(&self.node(slot)?.values)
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
        Ok(cell.get_or_init(|| node))
    }

    fn node_mut(&mut self, slot: Slot) -> io::Result<&mut Node> {
        self.node(slot)?;
        self.changed.insert(slot);
        self.nodes[slot as usize].get_mut().ok_or_else(altered)
    }

    pub(super) fn list(&self, slot: Slot, level: usize) -> io::Result<&[Slot]> {
        match level.checked_sub(1) {
            None => Ok(&self.node(slot)?.ground),
            Some(above) => {
                self.links.0.get(&slot).and_then(|lists| lists.get(above)).map(Vec::as_slice).ok_or_else(altered)
            }
        }
    }

    pub(super) fn list_mut(&mut self, slot: Slot, level: usize) -> io::Result<&mut Vec<Slot>> {
        match level.checked_sub(1) {
            None => Ok(&mut self.node_mut(slot)?.ground),
            Some(above) => self.links.0.get_mut(&slot).and_then(|lists| lists.get_mut(above)).ok_or_else(altered),
        }
    }

    pub fn finish(mut self) -> anyhow::Result<Revision> {
        // Each node makes room for its record.
        let record = |&slot: &Slot| {
            let node = self.nodes[slot as usize].take().ok_or_else(altered)?;
            io::Result::Ok((slot, self.header.geometry.record(self.tags[slot as usize], &node.ground, &node.values)))
        };
        let records = self.changed.iter().map(record).collect::<io::Result<_>>()?;
        Ok(Revision {
            records,
            metadata: IndexMetadata::new(self.header, self.ids, self.tags, self.norms, self.links)?,
        })
    }
}

fn altered() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the index was altered after it had been validated")
}
