//! Making HNSW graphs in Chroma's layout. [`generation`] builds one from nothing or grafts onto one that exists, and
//! [`draft`] publishes it.

mod build;
pub mod draft;
pub mod generation;
mod graft;
mod linking;
mod near;
mod search;
mod sketch;

use std::collections::BTreeMap;

#[cfg(any(test, feature = "fuzz"))]
pub use {build::build, graft::graft};

use crate::chroma::DrawerId;
use crate::chroma::header::Slot;
use crate::chroma::index::IndexMetadata;
use crate::chroma::vector::{Stored, Vector};

/// A drawer's new vector, or `None` for its removal.
pub type Edit = (DrawerId, Option<Vector>);

/// An index as it differs from the one before it.
pub struct Revision {
    pub metadata: IndexMetadata,
    pub records: BTreeMap<Slot, Vec<u8>>,
}

impl Revision {
    /// The vector in a slot that it changes.
    fn stored(&self, slot: Slot) -> Option<Stored> {
        let values = self.metadata.header.geometry.values(self.records.get(&slot)?);
        Some(Stored { values, norm: self.metadata.norms[slot as usize] })
    }
}

/// Gives a vector by its number, as often as it is asked.
type Fetch<'a> = &'a (dyn Fn(usize) -> std::io::Result<Stored> + Sync);

/// Told how much of how much has been done.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

#[cfg(test)]
mod tests;
