//! Making HNSW graphs in Chroma's layout: [`build`] makes one from nothing, [`graft`] changes one that exists.

mod build;
pub mod draft;
mod graft;
mod linking;

use std::collections::BTreeMap;

pub use build::build;
pub use graft::graft;

use crate::chroma::DrawerId;
use crate::chroma::header::Slot;
use crate::chroma::index::IndexMetadata;
use crate::chroma::vector::Vector;

/// A drawer's new vector, or `None` for its removal.
pub type Edit = (DrawerId, Option<Vector>);

/// An index as it differs from the one before it.
pub struct Revision {
    pub metadata: IndexMetadata,
    pub records: BTreeMap<Slot, Vec<u8>>,
}

/// Told how many of how many vectors have been placed.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Whether so much changes that a new graph, with no deleted slots in it, is worth the little more that it costs.
pub fn worth_rebuilding(drawers: usize, edits: usize) -> bool {
    edits > drawers / 2
}

#[cfg(test)]
mod tests;
