//! A persist as a transaction.
//!
//! When this returns `Ok`, the published index holds every row that was in the queue, durably, and so does the ledger
//! unless the disk is full. So whatever watermark Chroma then sets is true, whether its own files were published or
//! absorbed. When it returns an error, Chroma sets none, and the rows stay in the queue.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustc_hash::FxHashMap;

use super::activity::Problem;
use super::coordinator::{Coordinator, Rows};
use super::stage::{Base, Session, Stage};
use super::{Caller, Palace, errno};
use crate::chroma::catalogue::{Collection, Dialect};
use crate::chroma::index::Index;
use crate::chroma::pickle::{self, IdMap};
use crate::chroma::queue::{self, Change};
use crate::chroma::vector::{Stored, Vector};
use crate::chroma::{DrawerId, Flaw};
use crate::heal::seal::Seal;
use crate::heal::{RepairMode, apply};
use crate::index::draft::{Draft, Overtaken};
use crate::os::crash;
use crate::store::audit::Verdict;

/// Chroma's next step is a write to the same database, so giving up sooner would gain its caller nothing.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// What a process wrote in one persist.
pub struct Persist {
    pickle: Vec<u8>,
    /// The parsed pickle, until it is used.
    ids: Option<Result<IdMap, Flaw>>,
    stage: Stage,
    /// Its writes could not be had from the kernel, so what they hold is not known.
    uncollected: bool,
    /// Its vectors that had no other copy have been put where a diagnosis finds them.
    saved: bool,
}

impl Persist {
    pub fn new(pickle: Vec<u8>, ids: Result<IdMap, Flaw>) -> Self {
        Self { pickle, ids: Some(ids), stage: Stage::default(), uncollected: false, saved: false }
    }

    fn ids(&mut self) -> Result<IdMap, Flaw> {
        self.ids.take().unwrap_or_else(|| IdMap::parse(&self.pickle[..]))
    }
}

impl Palace {
    pub(super) fn commit(
        self: &Arc<Self>,
        caller: Caller,
        session: Arc<Session>,
        mut persist: Persist,
    ) -> io::Result<()> {
        let palace = self.clone();
        caller.wait_for(move || {
            let outcome = palace.keep(TIMEOUT, &|_| {}, |coordinator| coordinator.commit(&session, &mut persist));
            let failure = outcome.as_ref().err().map(|error| format!("the index could not be saved: {error:#}"));
            palace.activity.lock().report(Problem::Persist(session.segment), failure);
            let (verdict, reason, answer) = match outcome {
                Ok(None) => return Ok(()),
                Ok(Some(reason)) => (Verdict::Absorbed, reason, Ok(())),
                Err(error) => {
                    (Verdict::Failed, format!("{error:#}; its records stay in the queue"), Err(errno(&error)))
                }
            };
            session.fall_behind();
            *session.stage.lock() = Stage::default();
            palace.log(Some(session.process), format!("persist {}", session.segment), verdict, reason);
            answer
        })
    }
}

impl Coordinator<'_> {
    /// Returns why the persist was absorbed, if it was.
    #[tracing::instrument(level = "debug", skip_all)]
    fn commit(&mut self, session: &Session, persist: &mut Persist) -> anyhow::Result<Option<String>> {
        self.collect(session, persist);
        crash::point("persist-staged");
        let is_python = match &persist.ids {
            Some(Ok(ids)) => ids.seqs.is_some(),
            _ => self.palace.activity.lock().dialect == Some(Dialect::Python),
        };
        if is_python {
            // Clearing the watermark would take the lock that the process holds.
            anyhow::ensure!(!self.palace.activity.lock().renaming, "a segment's rename is not finished");
            let ids = persist.ids()?;
            return self.commit_uncommitted(session, &persist.stage, &persist.pickle, ids);
        }
        for _ in 0..2 {
            match self.commit_queued(session, persist) {
                Err(error) if error.is::<Overtaken>() => {}
                outcome => return outcome,
            }
        }
        self.commit_queued(session, persist)
    }

    /// For a Chroma that persists only rows which are committed to the queue.
    fn commit_queued(&mut self, session: &Session, persist: &mut Persist) -> anyhow::Result<Option<String>> {
        self.finish_renames()?;
        let find = |coordinator: &Self| {
            coordinator
                .cache
                .collections
                .iter()
                .find(|c| c.segment == session.segment && c.dimension.is_some())
                .cloned()
        };
        if find(self).is_none() || self.palace.activity.lock().replaced {
            anyhow::ensure!(self.read_catalogue()?, "the database's schema is no longer one that palacefs knows");
        }
        let collection = find(self).context("the database no longer lists its collection")?;
        let (seal, rows, base) = self.current_base(&collection, session)?;
        self.redo_undone(&collection, true);
        let changes =
            queue::replay(&rows, seal.covered, |id| base.as_ref().is_some_and(|base| base.metadata.slot(id).is_some()));
        let head = rows.last().map_or(seal.covered, |last| last.seq.max(seal.covered));
        drop(rows);

        let held = session.base();
        let vetted = if held.files.is_some_and(|files| files.same_graph(&seal.index)) {
            let mut validate = || {
                let ids = persist.ids()?;
                let revision = persist.stage.validate(base.as_ref(), ids, collection.parameters.space, &changes)?;
                let dimension = revision.metadata.header.geometry.dimension;
                anyhow::ensure!(Some(dimension) == collection.dimension, "it has other dimensions");
                Ok(revision)
            };
            validate().context("torn or wrong")
        } else {
            let (built_on, live) = (held.generation, seal.generation);
            Err(anyhow::anyhow!("stale: it builds on generation {built_on}, and the index is at {live}"))
        };
        let (published, absorbed) = match vetted {
            Ok(revision) => {
                let named = pickle::with_dimensionality(&persist.pickle, collection.geometry().dimension);
                let pickle = named.as_ref().unwrap_or(&persist.pickle);
                (self.publish(collection.segment, seal.index, base.as_ref(), revision, pickle)?, None)
            }
            Err(why) => {
                anyhow::ensure!(!persist.uncollected || seal.lost == 0, "{why:#}");
                if !persist.saved && self.save_sole_copies(&collection, persist, base.as_ref(), &changes)? {
                    persist.saved = true;
                    self.palace.activity.lock().tampered.insert(collection.segment);
                    return Err(Overtaken.into());
                }
                let reason = format!("{why:#}; {} drawers brought up to date", changes.len());
                (self.catch_up(&collection, seal.index, base, changes.into_iter().collect(), head)?, Some(reason))
            }
        };
        let seal = self.advance(&collection, seal, published, head, 0);
        if absorbed.is_none() {
            session.rebase(Base { files: Some(seal.index), generation: seal.generation, ..held });
        }
        crash::point("persist-sealed");
        Ok(absorbed)
    }

    /// A persist is dropped only when each vector in it is held elsewhere, or a row in the queue has replaced it. Any
    /// others, as after SQL has emptied the queue, are kept as a small index of their own. Returns whether there were any.
    fn save_sole_copies(
        &mut self,
        collection: &Collection,
        persist: &mut Persist,
        base: Option<&Index>,
        changes: &FxHashMap<DrawerId, Option<Vector>>,
    ) -> anyhow::Result<bool> {
        let Ok(ids) = persist.ids() else { return Ok(false) };
        let mut sole: Vec<(DrawerId, Stored)> = Vec::new();
        for (id, stored) in persist.stage.vectors(&ids).into_iter().filter(|(id, _)| !changes.contains_key(id)) {
            let indexed = base.and_then(|base| Some(base.stored(base.metadata.slot(&id)?))).transpose()?;
            if !indexed.is_some_and(|indexed| crate::chroma::vector::same(&indexed.values, &stored.values)) {
                sole.push((id, stored));
            }
        }
        if !sole.is_empty() {
            let (history, space) = (self.ledger(collection).read()?, collection.parameters.space);
            sole.retain(|(id, stored)| {
                let mut places = history.versions(id).iter().filter_map(|version| version.content.place());
                !places.any(|place| history.vector(place).is_ok_and(|vector| space.holds(stored, &vector)))
            });
        }
        let Some(header) = persist.stage.header.filter(|_| !sole.is_empty()) else { return Ok(false) };
        let dir = apply::replaced_dir(&self.context.state, collection.segment)?;
        Draft::at(dir, &self.context.segment_dir(collection.segment))?.keep_vectors(header.geometry, &sole)?;
        Ok(true)
    }

    /// Takes everything that the session has written since its last persist.
    #[tracing::instrument(level = "debug", skip_all)]
    fn collect(&self, session: &Session, persist: &mut Persist) {
        let aliases = session.scratch.lock().clone();
        let drained = if aliases.is_empty() { Ok(()) } else { self.worker_db.drain(&aliases) };
        persist.stage = std::mem::take(&mut *session.stage.lock());
        if let Err(error) = drained {
            persist.stage.spoil(format!("its writes could not be collected: {error}"));
            persist.uncollected = true;
        }
    }

    /// A true seal, the rows that the live index lacks, and that index. The rows are in the ledger by now.
    #[tracing::instrument(level = "debug", skip_all)]
    fn current_base(
        &mut self,
        collection: &Collection,
        session: &Session,
    ) -> anyhow::Result<(Seal, Vec<Change>, Option<Index>)> {
        for _ in 0..2 {
            let sealed = self.ensure(collection, Some(session.process), RepairMode::Heal, Rows::Unindexed)?;
            let (seal, rows) = sealed.context("the index is no longer in a format that palacefs knows")?;
            if let Some(base) = self.live_index(collection.segment, collection.dimension, seal.index)? {
                return Ok((seal, rows, base));
            }
        }
        Err(Overtaken.into())
    }
}
