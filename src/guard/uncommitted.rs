//! The persists of Chroma 0.6, which come in the middle of a batch, inside the transaction that adds its rows.
//!
//! That transaction also purges the rows, so nobody else ever sees them, and the persist is the only copy of their
//! vectors. It is therefore never absorbed: its vectors go into the next generation, or its write fails, on which 0.6
//! leaves the rows in the queue. The ledger gets them from the index, by a diagnosis as the transaction is committed.

use std::time::Duration;

use anyhow::{Context, ensure};
use rustc_hash::FxHashMap;

use super::checker::Checker;
use super::host::Worker;
use super::publisher::Live;
use super::stage::{Base, Session, Stage};
use super::turn::Turn;
use super::validation;
use crate::chroma::catalogue::{self, Collection};
use crate::chroma::index::Index;
use crate::chroma::pickle::IdMap;
use crate::chroma::queue::{self, Replayed};
use crate::chroma::vector::{self, Stored};
use crate::chroma::{DrawerId, SegmentId, SeqId};
use crate::heal::{self, RepairMode};
use crate::index::Revision;
use crate::ledger::{Content, Ledger, Scope, Version};
use crate::os::disk;
use crate::sqlite::{self, Database, Mode, Row, Statement};

/// How long to wait for the database's lock while Chroma 0.6 may be holding it and waiting for the guard.
pub const TIMEOUT: Duration = Duration::from_millis(50);
/// Free bytes with which a commit is not expected to fail.
const AMPLE: u64 = 16 << 20;

/// The database as it was before the persisting process's transaction.
struct Committed<'a>(&'a dyn Worker);

impl Database for Committed<'_> {
    fn run(&mut self, _: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, sqlite::Error> {
        self.0.run(TIMEOUT, Mode::PastWriter, batch)
    }
}

/// A process also persists while it replays the queue at its start, with no write lock. Its rows are older than those
/// that another's open transaction has put into the index. Chroma fails such a persist itself, at its watermark.
#[derive(Debug, thiserror::Error)]
#[error("early: another process has saved the index, and has yet to commit")]
pub struct Early;

/// Returns why the process's own files were not published, if they were not.
pub fn commit(
    turn: &Turn<'_>,
    checker: &mut Checker,
    session: &Session,
    stage: &Stage,
    pickle: &[u8],
    ids: IdMap,
) -> anyhow::Result<Option<String>> {
    let (segment, held) = (session.segment, session.base());
    if turn.palace.activity().unreviewed.uncommitted() > 0 {
        ensure!(turn.db.worker.writer(turn.db.timeout)?.is_none_or(|writer| writer == session.process), Early);
    }
    let is_behind = turn.palace.activity().note_unreviewed(segment, true);
    let others_commits = turn.palace.activity().clients.commits_by_others(session.process);
    let live = checker.publisher.live(turn, segment, None, turn.palace.fingerprint(segment)?)?;
    let live = live.context("the index is damaged")?;
    let (base, newest) = (live.index.as_ref(), ids.seqs.iter().flat_map(FxHashMap::values).max().copied());
    let newest = newest.unwrap_or_default();

    let is_unrecorded =
        checker.owner(segment).and_then(|one| checker.seals.get(turn, &one)).is_some_and(|seal| seal.unrecorded);
    if (is_behind || is_unrecorded)
        && base.map(|base| overwrites(stage, &ids, base)).transpose()? == Some(true)
        && let Err(error) = record_committed(turn, checker, segment)
    {
        // If only the ledger's disk is full, the palace must go on working.
        let is_likely_to_commit = disk::is_full(&error) && disk::free_space(turn.context.dir)? > AMPLE;
        ensure!(is_likely_to_commit, "it would replace vectors that have no other copy: {error:#}");
    }
    let own = if !held.builds_on(&live.files) {
        Err(anyhow::anyhow!("stale: it builds on generation {}", held.generation))
    } else if held.others_commits != others_commits {
        Err(anyhow::anyhow!("stale: it has not seen what other processes wrote"))
    } else {
        let revision = validation::assemble(stage, base, ids);
        revision.and_then(|revision| require_changes(revision, base)).context("torn or wrong")
    };
    match own {
        Ok(revision) => {
            let files = Some(checker.publisher.publish(turn, live, revision, pickle)?);
            session.rebase(Base { files, generation: held.generation + 1, newest, ..held });
            Ok(None)
        }
        Err(why) => {
            let drawers = merge(turn, checker, held, stage, &IdMap::parse(pickle)?, live)?;
            session.rebase(Base { newest, ..held });
            Ok(Some(format!("{why:#}; {drawers} drawers brought up to date")))
        }
    }
}

/// Gets into the ledger what earlier transactions left in the index alone, since this one may yet be rolled back.
fn record_committed(turn: &Turn<'_>, checker: &Checker, segment: SegmentId) -> anyhow::Result<()> {
    let db = &mut Committed(turn.db.worker);
    let collection = owner(checker, db, segment)?;
    let context = &mut turn.context.with_database(db);
    heal::heal_collection(context, &collection, RepairMode::Record, &Default::default())?;
    let mut activity = turn.palace.activity();
    activity.unreviewed.take(segment);
    activity.note_unreviewed(segment, false);
    Ok(())
}

fn owner(checker: &Checker, db: &mut dyn Database, segment: SegmentId) -> anyhow::Result<Collection> {
    if let Some(known) = checker.owner(segment) {
        return Ok(known);
    }
    let mut all = catalogue::read(db, Mode::Read)?.known()?.into_iter();
    all.find(|one| one.segment == segment && one.dimension.is_some())
        .context("the database does not list its collection")
}

/// Publishes the live index with the queue's committed rows and the persist's uncommitted vectors. Returns their number.
fn merge(
    turn: &Turn<'_>,
    checker: &mut Checker,
    held: Base,
    stage: &Stage,
    ids: &IdMap,
    live: Live,
) -> anyhow::Result<usize> {
    let (db, base) = (&mut Committed(turn.db.worker), live.index.as_ref());
    let collection = owner(checker, db, live.segment)?;
    let tail = queue::tail(db, &collection, SeqId(0), Default::default())?;
    let from = tail.marks.vector.usable().filter(|_| base.is_some()).unwrap_or_default();
    let mut edits = queue::replay(&tail.changes, from, base);

    let mut staged: FxHashMap<_, _> = stage.vectors(ids).into_iter().collect();
    for (id, seq) in ids.seqs.iter().flatten().filter(|(_, seq)| **seq > tail.marks.top) {
        match staged.remove(id).and_then(|stored| collection.parameters.space.restore(&stored)) {
            Some(vector) if Some(vector.len()) == collection.dimension => edits.insert(id.clone(), Some(vector)),
            // From an earlier persist in the same transaction.
            _ if *seq <= held.newest && base.is_some_and(|base| base.has(id)) => edits.remove(id),
            _ => anyhow::bail!("the vector of {id:?} was not written whole"),
        };
    }
    staged.retain(|id, _| !edits.contains_key(id));
    edits.extend(purged_early(turn, db, &collection, ids, staged, base)?);
    let count = edits.len();
    checker.publisher.catch_up(turn, &collection, live, edits, tail.marks.top).map(|_| count)
}

/// The vectors among `staged` that belong to committed changes, and that the live index lacks. After a rollback 0.6 sets
/// a watermark among numbers that are given again, and so purges rows before it has saved their vectors.
fn purged_early(
    turn: &Turn<'_>,
    db: &mut dyn Database,
    collection: &Collection,
    ids: &IdMap,
    staged: FxHashMap<DrawerId, Stored>,
    base: Option<&Index>,
) -> anyhow::Result<Replayed> {
    let mut differing = FxHashMap::default();
    for (id, stored) in staged {
        let indexed = base.and_then(|base| Some(base.stored(base.metadata.slot(&id)?))).transpose()?;
        if !indexed.is_some_and(|indexed| vector::same(&indexed.values, &stored.values))
            && let Some(&written) = ids.seqs.as_ref().and_then(|seqs| seqs.get(&id))
            && let Some(vector) = collection.parameters.space.restore(&stored)
            && Some(vector.len()) == collection.dimension
        {
            differing.insert(id, (written, vector));
        }
    }
    if differing.is_empty() {
        return Ok(Replayed::default());
    }
    let mut last_changes = queue::last_changes(db, collection, &Vec::from_iter(differing.keys()))?;
    last_changes.retain(|(id, last)| differing.get(id).is_some_and(|(written, _)| written <= last));
    if last_changes.is_empty() {
        return Ok(Replayed::default());
    }
    turn.palace.save_rows();
    let history =
        Ledger::of(&turn.context.home, collection).read_remains(Scope::Only(&|id| differing.contains_key(id)))?;
    let current = |(id, last): (DrawerId, SeqId)| {
        let (written, vector) = differing.remove(&id)?;
        is_wanted(history.versions(&id), written, last).then_some((id, Some(vector)))
    };
    Ok(last_changes.into_iter().filter_map(current).collect())
}

/// Whether a drawer whose `last` change left it with no known vector may have the one that a pickle numbers `written`.
/// That number may have been rolled back, and a change of metadata alone gets none in the pickle.
fn is_wanted(versions: &[Version], written: SeqId, last: SeqId) -> bool {
    let since = versions.iter().rposition(|version| version.seq == written).map_or(&[][..], |at| &versions[at..]);
    let has_its_text = since.last().is_some_and(|newest| {
        newest.seq == last && since.iter().all(|one| one.content == Content::Hole && one.text == newest.text)
    });
    has_its_text || (written == last && since.is_empty())
}

/// Whether a persist removes or replaces a vector that the live index has.
fn overwrites(stage: &Stage, ids: &IdMap, base: &Index) -> std::io::Result<bool> {
    for (id, stored) in stage.vectors(ids) {
        if let Some(slot) = base.metadata.slot(&id)
            && base.stored(slot)?.values != stored.values
        {
            return Ok(true);
        }
    }
    Ok(base.metadata.ids.labels.keys().any(|id| !ids.labels.contains_key(id)))
}

/// The pickle numbers each drawer's last change, which shows the slots that must have been written.
fn require_changes(revision: Revision, base: Option<&Index>) -> anyhow::Result<Revision> {
    let before = base.and_then(|base| base.metadata.ids.seqs.as_ref());
    let was_unchanged = |id, seq| before.is_some_and(|before| before.get(id) == Some(seq));
    for (id, seq) in revision.metadata.ids.seqs.iter().flatten() {
        let is_written = revision.metadata.slot(id).is_some_and(|slot| revision.records.contains_key(&slot));
        ensure!(is_written || was_unchanged(id, seq), "the vector of {id:?} was not written");
    }
    Ok(revision)
}
