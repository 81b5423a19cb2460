//! A persist as a transaction.
//!
//! When it succeeds, the published index holds every row that was in the queue, durably, and so does the ledger unless
//! the disk is full. So whatever watermark Chroma then sets is true, whether its own files were published or absorbed.
//! When it fails, Chroma sets none, and the rows stay in the queue.

use std::sync::Arc;

use anyhow::{Context, ensure};

use super::activity::Flags;
use super::checker::Checker;
use super::publisher::Live;
use super::seals::Rows;
use super::stage::{Base, Session, Stage};
use super::turn::Turn;
use super::{uncommitted, validation};
use crate::chroma::catalogue::Collection;
use crate::chroma::index::Index;
use crate::chroma::pickle::{self, IdMap};
use crate::chroma::queue::{self, Change, Replayed};
use crate::chroma::{Flaw, vector};
use crate::heal::seal::Seal;
use crate::heal::{RepairMode, apply};
use crate::index::draft::Draft;
use crate::ledger::{Ledger, Scope};
use crate::os::crash;
use crate::store::Overtaken;

/// What a process wrote in one persist.
pub struct Persist {
    session: Arc<Session>,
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
    pub fn new(session: Arc<Session>, pickle: Vec<u8>, ids: Result<IdMap, Flaw>) -> Self {
        Self { session, pickle, ids: Some(ids), stage: Stage::default(), uncollected: false, saved: false }
    }

    fn ids(&mut self) -> Result<IdMap, Flaw> {
        self.ids.take().unwrap_or_else(|| IdMap::parse(&self.pickle[..]))
    }

    /// Returns why it was absorbed, if it was.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn commit(mut self, turn: &mut Turn<'_>, checker: &mut Checker) -> anyhow::Result<Option<String>> {
        self.collect(turn);
        crash::point("persist-staged");
        let is_python = match &self.ids {
            Some(Ok(ids)) => ids.seqs.is_some(),
            _ => turn.palace.activity().segments.is_python(),
        };
        if is_python {
            // Clearing the watermark would take the lock that the process holds.
            ensure!(!turn.palace.is(Flags::RENAMING), "a segment's rename is not finished");
            let ids = self.ids()?;
            return uncommitted::commit(turn, checker, &self.session, &self.stage, &self.pickle, ids);
        }
        for _ in 0..2 {
            match self.commit_queued(turn, checker) {
                Err(error) if error.is::<Overtaken>() => {}
                outcome => return outcome,
            }
        }
        self.commit_queued(turn, checker)
    }

    /// Takes everything that the session has written since its last persist.
    #[tracing::instrument(level = "debug", skip_all)]
    fn collect(&mut self, turn: &Turn<'_>) {
        let aliases = self.session.scratch.lock().clone();
        let drained = if aliases.is_empty() { Ok(()) } else { turn.db.worker.drain(turn.db.timeout, &aliases) };
        self.stage = std::mem::take(&mut *self.session.stage.lock());
        if let Err(error) = drained {
            self.stage.spoil(format!("its writes could not be collected: {error}"));
            self.uncollected = true;
        }
    }

    /// For a Chroma that persists only rows which are committed to the queue.
    fn commit_queued(&mut self, turn: &mut Turn<'_>, checker: &mut Checker) -> anyhow::Result<Option<String>> {
        let (segment, held) = (self.session.segment, self.session.base());
        turn.finish_renames()?;
        if checker.owner(segment).is_none() || turn.palace.is(Flags::REPLACED) {
            ensure!(checker.read_catalogue(turn)?, "the database's schema is no longer one that palacefs knows");
        }
        let collection = checker.owner(segment).context("the database no longer lists its collection")?;
        let (seal, rows, live) = self.current_base(turn, checker, &collection)?;
        turn.redo(&collection);
        let (base, dimension) = (live.index.as_ref(), collection.geometry().dimension);
        let changes = queue::replay(&rows, seal.covered, base);
        let covered = rows.last().map_or(seal.covered, |last| last.seq.max(seal.covered));
        drop(rows);

        let own = if held.builds_on(&seal.index) {
            let mut validate = || {
                let ids = self.ids()?;
                let revision = validation::validate(&self.stage, base, ids, collection.parameters.space, &changes)?;
                ensure!(revision.metadata.header.geometry.dimension == dimension, "it has other dimensions");
                Ok(revision)
            };
            validate().context("torn or wrong")
        } else {
            let (built_on, live) = (held.generation, seal.generation);
            Err(anyhow::anyhow!("stale: it builds on generation {built_on}, and the index is at {live}"))
        };
        let (published, absorbed) = match own {
            Ok(revision) => {
                let named = pickle::with_dimensionality(&self.pickle, dimension);
                (checker.publisher.publish(turn, live, revision, named.as_ref().unwrap_or(&self.pickle))?, None)
            }
            Err(why) => {
                ensure!(!self.uncollected || seal.lost == 0, "{why:#}");
                if !self.saved && self.save_sole_copies(turn, &collection, base, &changes)? {
                    self.saved = true;
                    turn.palace.activity().segments.tamper(segment);
                    return Err(Overtaken.into());
                }
                let reason = format!("{why:#}; {} drawers brought up to date", changes.len());
                (checker.publisher.catch_up(turn, &collection, live, changes, covered)?, Some(reason))
            }
        };
        let seal = checker.seals.advance(turn, &collection, Seal { covered, backlog: 0, ..seal }, published);
        if absorbed.is_none() {
            self.session.rebase(Base { files: Some(seal.index), generation: seal.generation, ..held });
        }
        crash::point("persist-sealed");
        Ok(absorbed)
    }

    /// A true seal, the rows that the live index lacks, and that index. The rows are in the ledger by now.
    #[tracing::instrument(level = "debug", skip_all)]
    fn current_base(
        &self,
        turn: &mut Turn<'_>,
        checker: &mut Checker,
        collection: &Collection,
    ) -> anyhow::Result<(Seal, Vec<Change>, Live)> {
        for _ in 0..2 {
            let sealed =
                checker.ensure(turn, collection, Some(self.session.process), RepairMode::Heal, Rows::Unindexed);
            let (seal, rows) = sealed?.context("the index is no longer in a format that palacefs knows")?;
            if let Some(live) = checker.publisher.live(turn, collection.segment, collection.dimension, seal.index)? {
                return Ok((seal, rows, live));
            }
        }
        Err(Overtaken.into())
    }

    /// A persist is dropped only when each vector in it is held elsewhere, or a row in the queue has replaced it. Any
    /// others, as after SQL has emptied the queue, are kept as a small index of their own. Returns whether there were any.
    fn save_sole_copies(
        &mut self,
        turn: &Turn<'_>,
        collection: &Collection,
        base: Option<&Index>,
        changes: &Replayed,
    ) -> anyhow::Result<bool> {
        let Ok(ids) = self.ids() else { return Ok(false) };
        let mut sole = Vec::new();
        for (id, stored) in self.stage.vectors(&ids).into_iter().filter(|(id, _)| !changes.contains_key(id)) {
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
        let Some(header) = self.stage.header.filter(|_| !sole.is_empty()) else { return Ok(false) };
        let dir = apply::replaced_dir(&turn.context.state, collection.segment)?;
        Draft::at(dir, &turn.context.segment_dir(collection.segment))?.keep_vectors(header.geometry, &sole)?;
        Ok(true)
    }
}
