//! Finds the drawers whose last changes a slow Chroma has undone, by what is in the queue and the tables.
//!
//! A watcher sees no single commit, and so can miss a setback: a third process may raise the watermark again at once, and
//! the newer rows are then never applied a second time. What shows it is a drawer in the state of an earlier row.

use rustc_hash::FxHashMap;

use super::context::PalaceContext;
use crate::chroma::catalogue::Collection;
use crate::chroma::fields::Fields;
use crate::chroma::queue::{self, Change, RowKind};
use crate::chroma::{Dialect, DrawerId, SeqId, tables};
use crate::sqlite::{Error, Mode};

/// For each such drawer, the number of the last row that should have taken effect.
pub fn find(context: &mut PalaceContext<'_>, collection: &Collection) -> Result<Vec<SeqId>, Error> {
    // Chroma 0.6 applies a row in the transaction that adds it.
    if collection.dialect == Dialect::Python {
        return Ok(Vec::new());
    }
    let mut rows = FxHashMap::<DrawerId, Vec<Change>>::default();
    for row in queue::repeated(context.db, collection)? {
        rows.entry(row.id.clone()).or_default().push(row);
    }
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    let applied = queue::applied(context.db, collection)?.unwrap_or_default();
    let stored = tables::read(context.db, Mode::Read, collection, &Vec::from_iter(rows.keys()))?;
    let is_applied = |rows: &Vec<Change>| rows.iter().all(|row| row.seq <= applied);
    let settled = rows.iter().filter(|(_, rows)| is_applied(rows));
    Ok(settled.filter_map(|(id, rows)| undone(rows, stored.get(id))).collect())
}

/// `rows` are one drawer's, and `stored` is what the tables have of it.
fn undone(rows: &[Change], stored: Option<&(SeqId, Fields)>) -> Option<SeqId> {
    // Where the queue does not show whether the drawer existed, an add is passed over. The ledger has the last word on the rest.
    let (mut exists, mut effective) = (None, Vec::new());
    for row in rows {
        let kind = row.operation.kind();
        effective.extend(kind.applies(exists.unwrap_or(true)).then_some(row));
        exists = if kind == RowKind::Update { exists } else { Some(kind != RowKind::Delete) };
    }
    let last = effective.last().map(|last| last.seq).filter(|last| last.0 > 0)?;
    let is_undone = match stored {
        None => exists == Some(true) && rows.iter().any(|row| row.operation.kind() == RowKind::Delete),
        Some((seq, _)) if *seq < last => rows.iter().any(|row| row.seq == *seq),
        Some((seq, present)) => *seq == last && has_earlier_value(rows, &effective, present),
    };
    is_undone.then_some(last)
}

/// Whether some field is not as the `effective` rows leave it, and is as one of `rows` had it.
fn has_earlier_value(rows: &[Change], effective: &[&Change], present: &Fields) -> bool {
    let merged = |rows: &[&Change]| {
        let mut fields = present.clone();
        rows.iter().all(|row| fields.merge(&row.metadata)).then_some(fields)
    };
    let since_deletion = effective.rsplit(|row| row.operation.kind() == RowKind::Delete).next().unwrap_or_default();
    let wrong = merged(since_deletion).map(|expected| expected.differences(present)).unwrap_or_default();
    let has_it = |row: &Change| {
        let mut own = Fields::default();
        let keys = if own.merge(&row.metadata) { own.differences(&Fields::default()) } else { Vec::new() };
        let others = own.differences(present);
        keys.iter().any(|key| wrong.contains(key) && !others.contains(key))
    };
    !wrong.is_empty() && rows.iter().any(has_it)
}
