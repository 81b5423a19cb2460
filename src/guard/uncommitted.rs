//! The persists of Chroma 0.6, which come in the middle of a batch, inside the transaction that adds its rows.
//!
//! That transaction also purges the rows, so nobody else ever sees them, and the persist is the only copy of their
//! vectors. It is therefore never absorbed: its vectors go into the next generation, or its write fails, on which 0.6
//! leaves the rows in the queue. The ledger gets them from the index, by a diagnosis once the transaction has ended.

use std::time::Duration;

use anyhow::{Context, ensure};
use rustc_hash::FxHashMap;

use super::coordinator::Coordinator;
use super::stage::{Base, Session, Stage};
use super::worker::WorkerDb;
use crate::chroma::catalogue::{self, Collection, Schema};
use crate::chroma::index::{Fingerprint, Index};
use crate::chroma::pickle::IdMap;
use crate::chroma::{DrawerId, SegmentId, SeqId, queue};
use crate::heal::{self, PalaceContext, RepairMode};
use crate::index::Revision;
use crate::sqlite::{self, Database, Mode, Row, Statement};

/// While the persisting process holds the lock, waiting for it is futile.
const TIMEOUT: Duration = Duration::from_millis(50);

/// The database as it was before the persisting process's transaction.
struct Committed<'a>(WorkerDb<'a>);

impl Database for Committed<'_> {
    fn run(&mut self, _: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, sqlite::Error> {
        self.0.run(Mode::PastWriter, batch)
    }
}

impl Coordinator<'_> {
    /// Returns why the process's own files were not published, if they were not.
    pub fn commit_uncommitted(
        &mut self,
        session: &Session,
        stage: &Stage,
        pickle: &[u8],
        ids: IdMap,
    ) -> anyhow::Result<Option<String>> {
        let segment = session.segment;
        let mut activity = self.palace.activity.lock();
        activity.uncommitted += 1;
        let is_behind = activity.note_unreviewed(segment);
        let others_commits = activity.commits_by_others(session.process);
        drop(activity);
        let live = self.palace.files(segment)?.fingerprint()?;
        let base = self.live_index(segment, None, live)?.context("the index is damaged")?;
        let newest = ids.seqs.iter().flat_map(FxHashMap::values).max().copied().unwrap_or_default();

        if is_behind
            && let Some(base) = &base
            && overwrites(stage, &ids, base)?
        {
            self.record_committed(segment)
                .unwrap_or_else(|error| tracing::debug!("the ledger stays behind: {error:#}"));
        }
        let held = session.base();
        let own = if !held.files.is_some_and(|files| files.same_graph(&live)) {
            Err(anyhow::anyhow!("stale: it builds on generation {}", held.generation))
        } else if held.others_commits != others_commits {
            Err(anyhow::anyhow!("stale: it has not seen what other processes wrote"))
        } else {
            stage
                .assemble(base.as_ref(), ids)
                .and_then(|revision| require_changes(revision, base.as_ref()))
                .context("torn or wrong")
        };
        let why = match own {
            Ok(revision) => {
                let published = self.publish(segment, live, base.as_ref(), revision, pickle)?;
                session.rebase(Base {
                    files: Some(self.remember(segment, published)),
                    generation: held.generation + 1,
                    newest,
                    ..held
                });
                return Ok(None);
            }
            Err(why) => why,
        };
        let drawers = self.merge(session, stage, &IdMap::parse(pickle)?, live, base)?;
        session.rebase(Base { newest, ..held });
        Ok(Some(format!("{why:#}; {drawers} drawers brought up to date")))
    }

    /// Gets into the ledger what earlier transactions left in the index alone, since this one may yet be rolled back.
    fn record_committed(&mut self, segment: SegmentId) -> anyhow::Result<()> {
        let db = &mut Committed(WorkerDb { timeout: TIMEOUT, ..self.worker_db });
        let collection = self.collection_of(db, segment)?;
        let context = &mut PalaceContext { db, state: self.context.state.clone(), ..self.context };
        heal::heal_collection(context, &collection, RepairMode::Record, &Default::default())?;
        let mut activity = self.palace.activity.lock();
        activity.unreviewed.remove(&segment);
        activity.note_unreviewed(segment);
        Ok(())
    }

    fn collection_of(&self, db: &mut dyn Database, segment: SegmentId) -> anyhow::Result<Collection> {
        let is_its = |collection: &Collection| collection.segment == segment && collection.dimension.is_some();
        let mut known = self.cache.collections.clone();
        if !known.iter().any(is_its)
            && let Schema::Known(collections) = catalogue::read(db, Mode::Read)?
        {
            known = collections;
        }
        known.into_iter().find(is_its).context("the database does not list its collection")
    }

    /// Publishes the live index with the queue's committed rows and the persist's uncommitted vectors. Returns their number.
    fn merge(
        &mut self,
        session: &Session,
        stage: &Stage,
        ids: &IdMap,
        live: Fingerprint,
        base: Option<Index>,
    ) -> anyhow::Result<usize> {
        let db = &mut Committed(WorkerDb { timeout: TIMEOUT, ..self.worker_db });
        let collection = self.collection_of(db, session.segment)?;
        let tail = queue::tail(db, &collection, SeqId(0), Default::default())?;
        let slot = |id: &str| base.as_ref().and_then(|base| base.metadata.slot(id));
        let from = tail.marks.vector.usable().filter(|_| base.is_some()).unwrap_or_default();
        let mut edits = queue::replay(&tail.changes, from, |id| slot(id).is_some());

        let mut staged: FxHashMap<DrawerId, _> = stage.vectors(ids).into_iter().collect();
        for (id, seq) in ids.seqs.iter().flatten().filter(|(_, seq)| **seq > tail.marks.top) {
            match staged.remove(id).and_then(|stored| collection.parameters.space.restore(&stored)) {
                Some(vector) if Some(vector.len()) == collection.dimension => {
                    drop(edits.insert(id.clone(), Some(vector)))
                }
                // From an earlier persist in the same transaction.
                _ if *seq <= session.base().newest && slot(id).is_some() => drop(edits.remove(id)),
                _ => anyhow::bail!("the vector of {id:?} was not written whole"),
            }
        }
        let count = edits.len();
        let published = self.catch_up(&collection, live, base, edits.into_iter().collect(), tail.marks.top)?;
        self.remember(session.segment, published);
        Ok(count)
    }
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
