//! The next generation of an index: grafted or built anew, and then compared with the vectors that it was given.

use std::io;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustc_hash::FxHashSet;

use super::build::build;
use super::draft::Draft;
use super::graft::graft;
use super::{Progress, Revision};
use crate::chroma::catalogue::Collection;
use crate::chroma::header::{Header, Slot};
use crate::chroma::index::{Index, IndexMetadata};
use crate::chroma::names::Part;
use crate::chroma::vector::{Space, Stored, Vector};
use crate::chroma::{DrawerId, SeqId};
use crate::os::window::Window;

pub struct Edits<'a> {
    /// The drawers that get a vector. `fetch(n)` is that of `puts[n]`.
    pub puts: Vec<DrawerId>,
    pub fetch: &'a (dyn Fn(usize) -> io::Result<Vector> + Sync),
    pub removals: Vec<DrawerId>,
    /// With them the index holds every change up to here.
    pub covered: SeqId,
}

pub enum Generation {
    /// With its pickle. Nothing has been written yet.
    Grafted(Revision, Vec<u8>),
    /// A draft that is ready to be published. It has no index if no drawer is left.
    Built(Draft, Option<Index>),
}

/// Whether so much changes that a new graph, with no deleted slots in it, is worth the little more that it costs.
pub fn worth_rebuilding(base: &Index, edits: usize) -> bool {
    edits > base.metadata.ids.labels.len() / 2
}

/// Fails unless a new index, whose slots `read` gives, has `size` drawers, and among them these with these vectors.
pub fn verify<'a>(
    space: Space,
    new: &IndexMetadata,
    read: &mut dyn FnMut(Slot) -> io::Result<Stored>,
    size: usize,
    vectors: impl Iterator<Item = (&'a DrawerId, io::Result<Vector>)>,
) -> anyhow::Result<()> {
    ensure!(new.ids.labels.len() == size, "the new index has the wrong number of drawers");
    for (id, vector) in vectors {
        let stored = read(new.slot(id).with_context(|| format!("the new index lacks {id:?}"))?)?;
        ensure!(space.holds(&stored, &vector?), "the new index has the wrong vector for {id:?}");
    }
    Ok(())
}

pub fn next(
    collection: &Collection,
    base: Option<&Index>,
    Edits { puts, fetch, removals, covered }: &Edits<'_>,
    draft: impl FnOnce() -> io::Result<Draft>,
    progress: Progress<'_>,
) -> anyhow::Result<Generation> {
    let (space, geometry) = (collection.parameters.space, collection.geometry());
    let is_old = |id: &&DrawerId| base.is_some_and(|base| base.has(id));
    let removals: Vec<_> = removals.iter().filter(is_old).collect();
    let size = base.map_or(0, |base| base.metadata.ids.labels.len()) + puts.len()
        - (puts.iter().filter(is_old).count() + removals.len());
    let finish = |new: &IndexMetadata, read: &mut dyn FnMut(Slot) -> io::Result<Stored>| {
        verify(space, new, read, size, puts.iter().enumerate().map(|(n, id)| (id, fetch(n))))?;
        anyhow::Ok(new.ids.encode_for(collection.dialect, *covered))
    };
    if let Some(base) = base.filter(|base| !worth_rebuilding(base, puts.len() + removals.len())) {
        let gone = removals.iter().map(|&id| Ok((id.clone(), None)));
        let edits = gone.chain(puts.iter().enumerate().map(|(n, id)| Ok((id.clone(), Some(fetch(n)?)))));
        let revision = graft(base, space, &edits.collect::<io::Result<Vec<_>>>()?, progress)?;
        let pickle =
            finish(&revision.metadata, &mut |slot| revision.stored(slot).ok_or(io::ErrorKind::NotFound.into()))?;
        return Ok(Generation::Grafted(revision, pickle));
    }

    let mut draft = draft()?;
    draft.clear()?;
    if size == 0 {
        return Ok(Generation::Built(draft, None));
    }
    // Labels rise in the order in which drawers were added, which a salvage relies on.
    let edited: FxHashSet<_> = puts.iter().chain(removals.iter().copied()).filter(is_old).collect();
    let old = base.iter().flat_map(|base| base.metadata.ids.labels.iter().map(move |(id, label)| (*label, id, base)));
    let mut kept: Vec<_> = old.filter(|(_, id, _)| !edited.contains(id)).collect();
    kept.sort_unstable_by_key(|(label, ..)| *label);
    let ids: Vec<_> = kept.iter().map(|(_, id, _)| *id).chain(puts).cloned().collect();
    let stored = |n: usize| match kept.get(n) {
        Some((_, id, base)) => base.stored(base.metadata.slot(id).ok_or(io::ErrorKind::NotFound)?),
        None => Ok(space.store(&fetch(n - kept.len())?)),
    };
    let (header, data) =
        (Header::empty(geometry, collection.parameters.ef_construction.max(1)), draft.create(Part::Data)?);
    let metadata = build(header, space, &ids, &stored, data.try_clone()?, progress)?;
    let (index, window) = (Index { metadata, data: Arc::new(data) }, &mut Window::default());
    draft.describe(&index.metadata, &finish(&index.metadata, &mut |slot| index.stored_through(window, slot))?)?;
    Ok(Generation::Built(draft, Some(index)))
}
