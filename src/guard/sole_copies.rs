//! What is kept of a persist that is not published.

use super::stage::Stage;
use super::turn::Turn;
use crate::chroma::catalogue::Collection;
use crate::chroma::index::Index;
use crate::chroma::pickle::IdMap;
use crate::chroma::queue::Replayed;
use crate::chroma::vector;
use crate::heal::apply;
use crate::index::draft::Draft;
use crate::ledger::{Ledger, Scope};

/// A persist is dropped only when each vector in it is held elsewhere, or one of `changes` replaces it. Any others, as
/// after SQL has emptied the queue, are kept as a small index of their own. Returns whether there were any.
pub fn save(
    turn: &Turn<'_>,
    collection: &Collection,
    stage: &Stage,
    ids: &IdMap,
    base: Option<&Index>,
    changes: &Replayed,
) -> anyhow::Result<bool> {
    let mut sole = Vec::new();
    for (id, stored) in stage.vectors(ids).into_iter().filter(|(id, _)| !changes.contains_key(id)) {
        let indexed = base.and_then(|base| Some(base.stored(base.metadata.slot(&id)?))).transpose()?;
        if !indexed.is_some_and(|indexed| vector::same(&indexed.values, &stored.values)) {
            sole.push((id, stored));
        }
    }
    if !sole.is_empty() {
        let (history, space) =
            (Ledger::of(&turn.context.home, collection).read_remains(Scope::All)?, collection.parameters.space);
        sole.retain(|(id, stored)| {
            let mut places = history.versions(id).iter().filter_map(|version| version.content.place());
            !places.any(|place| history.vector(place).is_ok_and(|vector| space.holds(stored, &vector)))
        });
    }
    let Some(header) = stage.header.filter(|_| !sole.is_empty()) else { return Ok(false) };
    let dir = apply::replaced_dir(&turn.context.state, collection.segment)?;
    Draft::at(dir, &turn.context.segment_dir(collection.segment))?.keep_vectors(header.geometry, &sole)?;
    Ok(true)
}
