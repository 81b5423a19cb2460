//! Takes into the ledger what a corrupt database has that is newer, as far as it can be read.

use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::chroma::catalogue::Collection;
use crate::chroma::fields::{Fields, TEXT};
use crate::chroma::index::Files;
use crate::chroma::names::Part;
use crate::chroma::pickle::IdMap;
use crate::chroma::queue::{self, Change};
use crate::chroma::{DrawerId, SeqId, tables};
use crate::ledger::{Anchor, History, Home, Ledger, Record};
use crate::snapshot::alarm::has_shrunk;
use crate::sqlite::{Database, Error, Mode};

const ROWS_AT_ONCE: i64 = 1000;

#[derive(Default)]
pub struct Salvaged {
    /// Changes that the ledger lacked.
    pub changes: usize,
    /// Whether the database is known to have had changes that the ledger lacks, and that could not all be read.
    pub is_incomplete: bool,
    /// Whether so little could be read that it may have had such changes.
    pub is_unread: bool,
}

/// The rows that `read` gives after a row number, up to a limit, each with its number; and whether those are all.
fn scan<T>(mut after: i64, mut read: impl FnMut(i64, i64) -> Result<Vec<(i64, T)>, Error>) -> (Vec<T>, bool) {
    let (mut found, mut limit, mut misses, mut is_whole) = (Vec::new(), ROWS_AT_ONCE, 0, true);
    loop {
        match read(after, limit) {
            Ok(rows) if rows.last().is_none_or(|(number, _)| *number <= after) => {
                return (found, is_whole && rows.is_empty());
            }
            Ok(rows) => {
                after = rows.last().map_or(after, |(number, _)| *number);
                (limit, misses) = (ROWS_AT_ONCE.min(2 * limit), 0);
                found.extend(rows.into_iter().map(|(_, row)| row));
            }
            Err(_) if limit > 1 => limit /= 2,
            // One number at a time for the length of a few pages, and then in ever longer strides.
            Err(_) if misses < 430 => {
                (after, misses, is_whole) = (after + (1 << (misses - 400).max(0)), misses + 1, false)
            }
            Err(_) => return (found, false),
        }
    }
}

pub fn salvage(home: &Home, db: &mut dyn Database, palace: &Path, collection: &Collection) -> anyhow::Result<Salvaged> {
    let ledger = Ledger::of(home, collection);
    ledger.revive()?;
    let history = ledger.read()?;
    let known = history.all().filter_map(|(_, versions)| versions.last()).map(|last| last.seq).max();
    let known = history.anchor.map(|anchor| anchor.seq).or(known).unwrap_or_default();
    let (mut rows, has_all_rows) =
        scan(known.0.cast_signed() - 1, |after, limit| queue::page(db, collection, after, limit));
    let is_anchored = history.anchor.is_some() && rows.first().map(Anchor::of) == history.anchor;
    if is_anchored && has_all_rows && rows.iter().all(Change::is_whole) && ledger.follow(history.anchor, &rows)? {
        return Ok(Salvaged { changes: rows.len() - 1, ..Salvaged::default() });
    }

    let (listed, mut is_whole) = scan(0, |after, limit| tables::page(db, collection, after, limit));
    let applied = listed.iter().map(|(_, seq)| *seq).max().max(queue::applied(db, collection).ok().flatten());
    let applied = applied.unwrap_or_default();
    rows.retain(Change::is_whole);
    let mut records = Vec::new();
    if is_whole && applied > known {
        records.extend(departures(&history, &listed, applied));
    }
    let is_newer = |(id, seq): &&(DrawerId, SeqId)| match history.versions(id) {
        [] => *seq > known || !history.damaged.is_empty() || !history.has_base,
        versions @ [.., last] => {
            *seq > last.seq || (last.exists() && history.reader().fields(versions).is_ok_and(|known| known.is_none()))
        }
    };
    let newer: Vec<_> = listed.iter().filter(is_newer).map(|(id, _)| id).collect();
    let vectors: FxHashMap<_, _> =
        rows.iter().filter_map(|row| Some(((&row.id, row.seq), row.operation.vector()?))).collect();
    for ids in newer.chunks(ROWS_AT_ONCE as usize) {
        let mut stored = read_fields(db, collection, ids);
        if stored.len() < ids.len() {
            // A new drawer is better kept without its lists than not at all.
            let is_new = |id: &&DrawerId| history.versions(id).is_empty() && stored.iter().all(|(read, _)| read != *id);
            let (new, mut without_lists) = (Vec::from_iter(ids.iter().copied().filter(is_new)), collection.clone());
            (without_lists.has_lists, is_whole) = (false, false);
            stored.extend(read_fields(db, &without_lists, &new));
        }
        for (id, (seq, fields)) in stored {
            let text = fields.string(TEXT).map(queue::text_hash);
            let record = match vectors.get(&(&id, seq)) {
                Some(&vector) => Record::put(&id, seq, text, vector.clone()),
                None => Record::hole(&id, seq, text),
            };
            records.push(record.with_body(Some(fields.encode())));
        }
    }
    let is_waiting = |row: &&Change| row.seq > applied.max(known);
    records.extend(rows.iter().filter(is_waiting).map(Record::from));
    let changes = records.len();
    if changes > 0 || !history.has_base {
        ledger.extend(&history, records.into_iter().chain([Record::anchor(None)]).map(Ok))?;
    }
    let is_behind = applied > known || changes > 0 || !history.damaged.is_empty();
    // An emptied file reads as whole.
    let is_unread = !is_whole || applied < known;
    let is_incomplete = (is_behind && !is_whole) || (is_unread && has_strangers(palace, collection, &ledger.read()?));
    Ok(Salvaged { changes, is_incomplete, is_unread: is_unread && !is_incomplete })
}

/// Whether the drawer that the index took in last is one that the ledger has never had. An earlier one proves nothing,
/// since it may have been deleted before the history starts.
fn has_strangers(palace: &Path, collection: &Collection, history: &History) -> bool {
    let files = Files::open(&palace.join(collection.segment.to_string()));
    let ids = files.ok().and_then(|files| IdMap::parse(files.stream(Part::Pickle)).ok());
    ids.is_some_and(|ids| {
        ids.labels.iter().max_by_key(|(_, label)| **label).is_some_and(|(id, _)| history.versions(id).is_empty())
    })
}

fn departures(history: &History, listed: &[(DrawerId, SeqId)], applied: SeqId) -> Vec<Record> {
    let present: FxHashSet<_> = listed.iter().map(|(id, _)| id).collect();
    let gone: Vec<_> = history.live().filter(|id| !present.contains(id)).collect();
    let before = history.live().count() as u64;
    let vanished = has_shrunk(before, before - gone.len() as u64);
    gone.into_iter().map(|id| Record::delete(id, applied).vanished(vanished)).collect()
}

fn read_fields(db: &mut dyn Database, collection: &Collection, ids: &[&DrawerId]) -> Vec<(DrawerId, (SeqId, Fields))> {
    match tables::read(db, Mode::Inspect, collection, ids) {
        Ok(stored) => stored.into_iter().collect(),
        Err(_) if ids.len() <= 1 => Vec::new(),
        Err(_) => ids.chunks(ids.len().div_ceil(2)).flat_map(|half| read_fields(db, collection, half)).collect(),
    }
}
