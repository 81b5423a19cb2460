//! Takes back deletions and overwrites, by writing the earlier versions as any other client would.

use anyhow::Context;
use rusqlite::Connection;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::Filter;
use super::timeline::{Action, Change, GAP, Timeline};
use crate::chroma::catalogue::{self, Collection};
use crate::chroma::fields::{Fields, TEXT};
use crate::chroma::queue::RowKind;
use crate::chroma::tables::Writer;
use crate::chroma::{DrawerId, SeqId};
use crate::ledger::Reader;
use crate::ledger::moment::Drawer;
use crate::os::crash;
use crate::sqlite::{Direct, Mode, Value};

/// Other writers wait for one such transaction at most.
const DRAWERS_AT_ONCE: usize = 2000;

/// Why a drawer is left as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    #[display("changed again since")]
    ChangedAgain,
    #[display("added and not changed since, and undo never deletes a drawer")]
    WouldDelete,
    #[display("the ledger lacks the earlier text or vector")]
    NotRecorded,
    #[display("the collection now has vectors of another length")]
    OtherDimension,
}

#[derive(Default)]
pub struct Plan {
    /// For each drawer, the earliest change that is taken back. The later ones go with it.
    pub changes: Vec<Change>,
    pub left: Vec<(DrawerId, Obstacle)>,
}

/// With a time, it takes back each drawer's last deletions and overwrites in that window. With ids alone it takes back
/// their last changes, and with neither the latest event.
pub fn plan(timeline: &Timeline<'_>, filter: &Filter) -> anyhow::Result<Plan> {
    let is_undoable = |change: &Change| matches!(change.action, Action::Changed | Action::Deleted);
    let has_window = filter.since.or(filter.until).is_some();
    let mut since = 0;
    if !has_window && filter.ids.is_empty() {
        let mut times = timeline.changes.iter().rev().filter(|one| one.is_last && is_undoable(one)).map(|one| one.time);
        let last = times.next().unwrap_or(0);
        since = times.fold(last, |since, time| if time + GAP >= since { time } else { since });
    }
    let mut drawers = FxHashMap::<_, Vec<&Change>>::default();
    for change in timeline.changes.iter().filter(|change| change.time >= since) {
        drawers.entry((&timeline.collections[change.collection].0.listed.name, &change.id)).or_default().push(change);
    }
    let (mut plan, mut readers) = (Plan::default(), timeline.readers());
    for ((_, id), mut changes) in drawers {
        let Some(last) = changes.iter().copied().find(|change| change.is_last).filter(|last| is_undoable(last)) else {
            let obstacle = match changes.iter().any(|change| change.is_last) {
                true if !has_window && !filter.ids.is_empty() => Some(Obstacle::WouldDelete),
                _ => changes.iter().any(|change| is_undoable(change)).then_some(Obstacle::ChangedAgain),
            };
            plan.left.extend(obstacle.map(|obstacle| (id.clone(), obstacle)));
            continue;
        };
        changes.retain(|change| change.collection == last.collection && has_window);
        changes.sort_by_key(|change| std::cmp::Reverse(change.version));
        // A deletion ends the run, since the drawer was added again after it.
        let run = changes.iter().skip(1).take_while(|change| change.action == Action::Changed);
        plan.changes.push(run.last().copied().unwrap_or(last).clone());
    }
    plan.changes.sort_by_key(|change| (change.collection, timeline.versions(change).0.last().map(|last| last.seq)));
    for change in std::mem::take(&mut plan.changes) {
        match earlier(timeline, &mut readers, &change)?.and_then(|drawer| drawer.vector) {
            Some(_) => plan.changes.push(change),
            None => plan.left.push((change.id, Obstacle::NotRecorded)),
        }
    }
    plan.left.sort();
    Ok(plan)
}

/// What is left of a plan in a `later` timeline with the same filter.
pub fn still_possible(timeline: &Timeline<'_>, plan: Plan, later: &Timeline<'_>) -> Plan {
    let key = |timeline: &Timeline<'_>, change: &Change| {
        let (known, history) = &timeline.collections[change.collection];
        (known.listed.id, change.id.clone(), change.version, history.versions(&change.id).len())
    };
    let current: FxHashSet<_> =
        later.changes.iter().filter(|change| change.is_last).map(|change| (change.collection, &change.id)).collect();
    let now = later.changes.iter().filter(|change| current.contains(&(change.collection, &change.id)));
    let now: FxHashMap<_, _> = now.map(|change| (key(later, change), change)).collect();
    let mut left = Plan { changes: Vec::new(), left: plan.left };
    for change in plan.changes {
        match now.get(&key(timeline, &change)) {
            Some(&same) => left.changes.push(same.clone()),
            None => left.left.push((change.id, Obstacle::ChangedAgain)),
        }
    }
    left
}

/// The drawer as it was before a change.
fn earlier(timeline: &Timeline<'_>, readers: &mut [Reader<'_>], change: &Change) -> std::io::Result<Option<Drawer>> {
    Drawer::read_nearest(&mut readers[change.collection], timeline.versions(change).0)
}

/// Returns what was done. A drawer that has changed since the timeline was read is left alone.
pub fn apply(timeline: &Timeline<'_>, plan: Plan, db: &mut Direct) -> anyhow::Result<Plan> {
    let (mut done, mut readers) = (Plan { changes: Vec::new(), left: plan.left }, timeline.readers());
    for changes in plan.changes.chunk_by(|a, b| a.collection == b.collection) {
        let collection = target(timeline, changes[0].collection, db)?;
        let (source, history) = &timeline.collections[changes[0].collection];
        if collection.dimension != source.listed.dimension {
            done.left.extend(changes.iter().map(|change| (change.id.clone(), Obstacle::OtherDimension)));
            continue;
        }
        let is_own = collection.id == source.listed.id;
        for changes in changes.chunks(DRAWERS_AT_ONCE) {
            let written = db.write(|db| {
                let mut batch = Batch::begin(db, &collection)?;
                let mut write = |change: &Change| {
                    let (versions, id) = (history.versions(&change.id), &*change.id);
                    let seen = versions.last().map(|last| last.seq).max(history.anchor.map(|anchor| anchor.seq));
                    let exists = is_own && versions.last().is_some_and(|last| last.exists());
                    if !batch.is_as_seen(id, seen.filter(|_| is_own), exists)? {
                        return anyhow::Ok(false);
                    }
                    let drawer = earlier(timeline, &mut readers, change)?.context("the ledger has changed")?;
                    let reader = &mut readers[change.collection];
                    let present = reader.fields(versions)?.filter(|_| exists).unwrap_or_default();
                    let vector = reader.vector(drawer.vector.context("the ledger has changed")?)?;
                    Ok(batch.put(id, &drawer.fields, &present, &vector).map(|()| true)?)
                };
                let written = changes.iter().map(&mut write).collect::<anyhow::Result<Vec<_>>>()?;
                Ok(batch.end().map(|()| written)?)
            })?;
            crash::point("undone");
            for (change, is_written) in changes.iter().zip(written) {
                done.changes.extend(is_written.then(|| change.clone()));
                done.left.extend((!is_written).then(|| (change.id.clone(), Obstacle::ChangedAgain)));
            }
        }
    }
    Ok(done)
}

/// The collection that a drawer goes back to: its own, or else the one that has that name now, made if need be.
fn target(timeline: &Timeline<'_>, source: usize, db: &mut Direct) -> anyhow::Result<Collection> {
    let known = &timeline.collections[source].0;
    for _ in 0..3 {
        let all = catalogue::read(db, Mode::Read)?.known()?;
        let found = all
            .iter()
            .find(|one| one.id == known.listed.id)
            .or_else(|| all.iter().find(|one| one.name == known.listed.name));
        match found {
            Some(found) if found.dimension.is_some() => return Ok(found.clone()),
            Some(found) => db.write(|db| {
                let values = [Value::Integer(known.listed.dimension.unwrap_or(0) as i64), found.id.into()];
                Ok(db
                    .execute("UPDATE collections SET dimension = ? WHERE id = ? AND dimension IS NULL", values)
                    .map(drop)?)
            })?,
            None => db.write(|db| Ok(known.image.create_collection(db, known.listed)?))?,
        }
    }
    anyhow::bail!("the collection {} keeps changing", known.listed.name)
}

/// One transaction's writes. They go to the queue, and to the tables too unless earlier rows are still waiting there.
struct Batch<'a> {
    writer: Writer<'a>,
    last_rows: FxHashMap<String, SeqId>,
    is_level: bool,
    first: SeqId,
    next: SeqId,
}

impl<'a> Batch<'a> {
    fn begin(db: &'a Connection, collection: &'a Collection) -> anyhow::Result<Self> {
        let is_listed = db.prepare("SELECT 1 FROM collections WHERE id = ?")?.exists([Value::from(collection.id)])?;
        anyhow::ensure!(is_listed, "the collection {} has just been dropped", collection.name);
        let writer = Writer { db, collection };
        let (last_rows, applied, next) =
            (writer.last_rows()?, writer.watermark(collection.metadata_segment)?, writer.next_number()?);
        let is_level = last_rows.values().all(|seq| *seq <= applied);
        Ok(Self { writer, last_rows, is_level, first: next, next })
    }

    /// Whether a drawer has had no change after `seen`, and is there if it should be.
    fn is_as_seen(&self, id: &str, seen: Option<SeqId>, exists: bool) -> rusqlite::Result<bool> {
        let (stored, queued) = (self.writer.last_change(id)?, self.last_rows.get(id).copied());
        Ok(stored.max(queued) <= seen && (!self.is_level || stored.is_some() == exists))
    }

    fn put(&mut self, id: &str, fields: &Fields, present: &Fields, vector: &[f32]) -> rusqlite::Result<()> {
        // No row removes a text alone.
        if fields.string(TEXT).is_none() && present.string(TEXT).is_some() {
            self.writer.enqueue(self.next, RowKind::Delete, id, None, "{}")?;
            self.next.0 += 1;
        }
        self.writer.enqueue(self.next, RowKind::Upsert, id, Some(vector), &fields.as_change_of(present))?;
        if self.is_level {
            self.writer.replace(id, self.next, fields)?;
        }
        self.next.0 += 1;
        Ok(())
    }

    fn end(self) -> rusqlite::Result<()> {
        if !self.is_level || self.next == self.first {
            return Ok(());
        }
        self.writer.set_watermark(self.writer.collection.metadata_segment, SeqId(self.next.0 - 1))
    }
}
