//! The drawers that a collection must have a vector for: those in SQLite, as the waiting queue rows will leave them.

use std::sync::Arc;

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::numbering::Numbering;
use crate::chroma::queue::{Change, Contents, Drawer, Operation, RowKind};
use crate::chroma::vector::Vector;
use crate::chroma::{DrawerId, SeqId, TextHash};

#[derive(Default)]
pub struct ExpectedDrawer {
    pub id: DrawerId,
    /// Its last change. 0 if the database's number cannot be read.
    pub seq: SeqId,
    pub text: Option<TextHash>,
    /// Its vector, if the row that gave it is still in the queue.
    pub queued: Option<Vector>,
    /// The digest of its fields in the tables, if that was asked for and no waiting row changes them.
    pub fields: Option<i64>,
    /// Its last change in the tables, unless a waiting row makes it anew.
    pub in_tables: Option<SeqId>,
    /// What the waiting rows change in its fields.
    pub waiting: Vec<Arc<[u8]>>,
}

impl ExpectedDrawer {
    fn stored(Drawer { id, seq, text, fields }: &Drawer) -> Self {
        let (seq, text) = (seq.unwrap_or_default(), *text);
        Self { id: id.clone(), seq, text, fields: *fields, in_tables: Some(seq), ..Self::default() }
    }

    fn take_vector(&mut self, operation: &Operation) {
        if *operation != Operation::Touch {
            self.queued = operation.vector().cloned();
        }
    }
}

/// In the order of their last changes. `predates` is [`super::evidence::Evidence::predates`], for an add of which the
/// queue does not show whether Chroma ignored it.
#[tracing::instrument(level = "debug", skip_all)]
pub fn drawers(
    contents: &Contents,
    numbering: &Numbering,
    predates: impl Fn(&Change, bool) -> bool,
) -> Vec<ExpectedDrawer> {
    // In the table's order, which is nearly the one that is wanted.
    let mut drawers: IndexMap<&str, _, FxBuildHasher> =
        contents.drawers.iter().map(|drawer| (&*drawer.id, ExpectedDrawer::stored(drawer))).collect();
    let mut existed: FxHashMap<&str, bool> = FxHashMap::default();
    for change in &contents.changes {
        let (id, kind) = (&*change.id, change.operation.kind());
        match drawers.get_mut(id) {
            // The row is part of the drawer's past. If Chroma ignored an update there, a later row replaces its vector.
            Some(drawer) if !numbering.restarted && change.seq <= drawer.seq => {
                let exists = || existed.get(id).copied().unwrap_or_else(|| predates(change, drawer.queued.is_some()));
                if kind == RowKind::Add && change.seq < drawer.seq && !kind.applies(exists()) {
                    continue;
                }
                drawer.take_vector(&change.operation);
                existed.extend((kind != RowKind::Update).then_some((id, kind != RowKind::Delete)));
            }
            // It was applied, and left no trace.
            _ if !numbering.restarted && change.seq <= numbering.applied => {}
            drawer if !kind.applies(drawer.is_some()) => {}
            _ if kind == RowKind::Delete => drop(drawers.swap_remove(id)),
            _ => {
                let drawer = drawers.entry(id).or_default();
                (drawer.id, drawer.seq, drawer.text) = (change.id.clone(), change.seq, change.text.or(drawer.text));
                drawer.fields = None;
                drawer.waiting.push(change.metadata.clone());
                drawer.take_vector(&change.operation);
            }
        }
    }
    let mut drawers: Vec<_> = drawers.into_values().collect();
    drawers.sort_by_cached_key(|drawer| drawer.seq);
    drawers
}
