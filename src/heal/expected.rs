//! The drawers that a collection must have a vector for: those in SQLite, as the waiting queue rows will leave them.

use rustc_hash::FxHashMap;

use super::numbering::Numbering;
use crate::chroma::queue::{Contents, Operation};
use crate::chroma::vector::Vector;
use crate::chroma::{DrawerId, SeqId, TextHash};

pub struct ExpectedDrawer {
    pub id: DrawerId,
    /// Its last change. 0 if the database's number cannot be read.
    pub seq: SeqId,
    pub text: Option<TextHash>,
    /// Its vector, if the row that gave it is still in the queue.
    pub queued: Option<Vector>,
}

/// Two hashes contradict each other only if both are known.
pub fn texts_agree(a: Option<TextHash>, b: Option<TextHash>) -> bool {
    a.is_none() || b.is_none() || a == b
}

/// In the order of their last changes. `known` tells which drawers existed before the queue's first row, as far as
/// there is evidence: Chroma ignores an add for those. `has` tells whether a copy that has seen a row shows
/// the drawer with that row's vector.
#[tracing::instrument(level = "debug", skip_all)]
pub fn drawers(
    contents: &Contents,
    numbering: &Numbering,
    known: impl Fn(&str) -> bool,
    has: impl Fn(&str, SeqId, &[f32]) -> bool,
) -> Vec<ExpectedDrawer> {
    let mut drawers: FxHashMap<&str, ExpectedDrawer> =
        FxHashMap::with_capacity_and_hasher(contents.drawers.len(), Default::default());
    for drawer in &contents.drawers {
        drawers.insert(
            &drawer.id,
            ExpectedDrawer {
                id: drawer.id.clone(),
                seq: drawer.seq.unwrap_or_default(),
                text: drawer.text,
                queued: None,
            },
        );
    }
    let mut existed: FxHashMap<&str, bool> = FxHashMap::default();
    for change in &contents.changes {
        let id = &*change.id;
        match drawers.get_mut(id) {
            // The row is part of the drawer's past.
            Some(drawer) if !numbering.restarted && change.seq <= drawer.seq => match &change.operation {
                // After an update, one of the two was ignored. The copies may know the drawer from this very add.
                Operation::Add(vector)
                    if change.seq < drawer.seq
                        && existed.get(id).copied().unwrap_or_else(|| {
                            known(id) && !(drawer.queued.is_some() && has(id, change.seq, vector))
                        }) => {}
                Operation::Add(vector) | Operation::Upsert(vector) => {
                    drawer.queued = Some(vector.clone());
                    existed.insert(id, true);
                }
                Operation::Update(vector) => drawer.queued = Some(vector.clone()),
                Operation::Delete => {
                    drawer.queued = None;
                    existed.insert(id, false);
                }
                Operation::Unreadable => drawer.queued = None,
                Operation::Touch => {}
            },
            // It was applied, and left no trace.
            _ if !numbering.restarted && change.seq <= numbering.applied => {}
            Some(drawer) => {
                match &change.operation {
                    Operation::Add(_) => continue,
                    Operation::Delete => {
                        drawers.remove(id);
                        continue;
                    }
                    Operation::Update(vector) | Operation::Upsert(vector) => drawer.queued = Some(vector.clone()),
                    Operation::Unreadable => drawer.queued = None,
                    Operation::Touch => {}
                }
                (drawer.seq, drawer.text) = (change.seq, change.text.or(drawer.text));
            }
            None => {
                if let Operation::Add(vector) | Operation::Upsert(vector) = &change.operation {
                    let queued = Some(vector.clone());
                    drawers.insert(
                        id,
                        ExpectedDrawer { id: change.id.clone(), seq: change.seq, text: change.text, queued },
                    );
                }
            }
        }
    }
    let mut drawers: Vec<_> = drawers.into_values().collect();
    drawers.sort_unstable_by_key(|drawer| drawer.seq);
    drawers
}
