//! Keeps a palace's seals true: cheaply while nothing has changed behind the guard's back, by a diagnosis otherwise.

use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::board::Standing;
use super::recent::Recent;
use super::{Palace, fold};
use crate::chroma::catalogue::{self, Collection, Schema};
use crate::chroma::index::{Fingerprint, Index};
use crate::chroma::queue::{self, Change, Operation, Tail};
use crate::chroma::{CollectionId, SegmentId, SeqId};
use crate::heal::evidence::Supplied;
use crate::heal::report::{CollectionReport, Status};
use crate::heal::{self, Licence, Site, quarantine};
use crate::helper::Remote;
use crate::ledger::{Anchor, Ledger, Record};
use crate::sqlite::Mode;
use crate::state::audit::Verdict;
use crate::state::draft::Lag;
use crate::state::seal::Seal;
use crate::state::{intent, now};
use crate::system::processes::Pid;

/// What the keeper remembers between turns. All of it but `recent` can be read again from disk.
#[derive(Default)]
pub struct Books {
    pub collections: Vec<Collection>,
    pub seals: FxHashMap<CollectionId, Seal>,
    pub indexes: FxHashMap<SegmentId, (Fingerprint, Index)>,
    pub lags: FxHashMap<SegmentId, Lag>,
    pub recent: FxHashMap<CollectionId, Recent>,
    /// The collection whose fold has begun, and goes on to the end of its queue.
    pub folding: Option<CollectionId>,
    /// The last complaint about each collection, so that the log has it once.
    reported: FxHashMap<CollectionId, String>,
}

pub struct Keeper<'a> {
    pub palace: &'a Arc<Palace>,
    pub site: Site<'a>,
    pub remote: Remote<'a>,
    pub books: &'a mut Books,
}

/// Which of the queue's rows a caller wants back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rows {
    Uncaptured,
    Unindexed,
}

impl Keeper<'_> {
    pub fn finish_renames(&mut self) -> anyhow::Result<()> {
        while self.palace.board.lock().renaming {
            quarantine::finish_renames(&mut self.site)?;
            let _turn = self.palace.writer.lock();
            self.palace.board.lock().renaming = intent::any(&self.site.state)?;
        }
        Ok(())
    }

    /// Reads the catalogue again. In a schema that palacefs does not know, every segment is passed through.
    pub fn read_catalogue(&mut self) -> anyhow::Result<bool> {
        let (collections, known) = match catalogue::read(self.site.db, Mode::Read)? {
            Schema::Known(collections) => (collections, true),
            Schema::Unknown(reason) => {
                self.complain(
                    CollectionId(uuid::Uuid::nil()),
                    None,
                    "guard the palace".into(),
                    Verdict::Reported,
                    reason,
                );
                (Vec::new(), false)
            }
        };
        let mut board = self.palace.board.lock();
        board.unknown_schema = !known;
        board.standings.retain(|segment, _| collections.iter().any(|live| live.segment == *segment));
        self.books.recent.retain(|id, _| collections.iter().any(|live| live.id == *id));
        self.books.collections = collections;
        Ok(known)
    }

    /// Makes every collection whole, or only reports it under `--no-heal`. `loading` is about to be read by Chroma.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn admit(&mut self, by: Option<Pid>, loading: Option<SegmentId>) -> anyhow::Result<()> {
        self.finish_renames()?;
        self.read_catalogue()?;
        self.palace.board.lock().admitted = true;
        let licence = if self.palace.mount.options.heal { Licence::Heal } else { Licence::Record };
        let mut outcome = Ok(());
        for collection in self.books.collections.clone() {
            // A segment that is still being copied in would look damaged.
            if loading != Some(collection.segment) && self.palace.board.lock().is_being_written(collection.segment) {
                continue;
            }
            self.redo_undone(&collection, false);
            if let Err(error) = self.ensure(&collection, by, licence, Rows::Uncaptured) {
                self.complain(
                    collection.id,
                    by,
                    format!("admit {}", collection.name),
                    Verdict::Failed,
                    format!("{error:#}"),
                );
                outcome = outcome.and(Err(error));
            }
        }
        self.palace.board.lock().replaced = false;
        outcome
    }

    /// A seal that is true now, with the rows asked for. `None` for a collection that is empty or unknown.
    pub fn ensure(
        &mut self,
        collection: &Collection,
        by: Option<Pid>,
        licence: Licence,
        rows: Rows,
    ) -> anyhow::Result<Option<(Seal, Vec<Change>)>> {
        if collection.dimension.is_none() {
            return Ok(None);
        }
        for _ in 0..3 {
            let found = self.palace.files(collection.segment)?.fingerprint()?;
            let tampered = self.palace.board.lock().tampered.contains(&collection.segment);
            let seal = self
                .seal(collection)
                .filter(|seal| seal.index == found && !tampered && !(seal.unhealed && licence == Licence::Heal));
            if let Some(seal) = seal
                && let Some(captured) = self.capture(collection, seal, rows)?
            {
                return Ok(Some(captured));
            }
            match self.treat(collection, by, licence)? {
                Some(seal) if rows == Rows::Uncaptured => return Ok(Some((seal, Vec::new()))),
                Some(_) => {}
                None => return Ok(None),
            }
        }
        anyhow::bail!("the collection keeps changing behind the guard's back")
    }

    pub fn seal(&self, collection: &Collection) -> Option<Seal> {
        let seal =
            self.books.seals.get(&collection.id).cloned().or_else(|| Seal::load(&self.site.state, collection.id));
        seal.filter(|seal| seal.segment == collection.segment)
    }

    pub fn ledger(&self, collection: &Collection) -> Ledger {
        Ledger::new(&self.site.state, collection.id, collection.geometry().dimension)
    }

    /// Copies the queue's new rows into the ledger. `None` if the ledger or the database is not what the seal says.
    pub fn capture(
        &mut self,
        collection: &Collection,
        mut seal: Seal,
        rows: Rows,
    ) -> anyhow::Result<Option<(Seal, Vec<Change>)>> {
        let ledger = self.ledger(collection);
        if ledger.stamp()? != seal.ledger {
            return Ok(None);
        }
        let cursor = seal.anchor.map(|anchor| anchor.seq).unwrap_or_default();
        let from = if rows == Rows::Unindexed { cursor.min(seal.covered) } else { cursor };
        let tail = queue::tail(self.site.db, collection, from, (seal.covered, cursor))?;
        if !continues(&seal, &tail) {
            return Ok(None);
        }
        let fresh = &tail.changes[tail.changes.partition_point(|change| change.seq <= cursor)..];
        if let Some(last) = fresh.last() {
            let records = fresh.iter().map(Record::from).chain([Record::anchor(Anchor::of(last))]);
            ledger.append(seal.ledger.map_or(0, |stamp| stamp.len), records.map(Ok))?;
            (seal.ledger, seal.anchor) = (ledger.stamp()?, Some(Anchor::of(last)));
            seal.backlog += fresh.len() as u64;
            if fresh.iter().any(|change| !matches!(change.operation, Operation::Add(_))) {
                seal.superseded_since.get_or_insert_with(now);
            }
        }
        seal.applied = tail.marks.metadata.usable().unwrap_or(seal.applied);
        self.post(collection, &seal);
        Ok(Some((seal, tail.changes)))
    }

    /// The full diagnosis, and the cure that the licence allows.
    pub fn treat(
        &mut self,
        collection: &Collection,
        by: Option<Pid>,
        licence: Licence,
    ) -> anyhow::Result<Option<Seal>> {
        self.redo_undone(collection, false);
        if let Some(seal) = self.books.seals.remove(&collection.id) {
            // The generations go on counting from the one on disk.
            let _ = seal.store(&self.site.state, collection.id);
        }
        self.books.indexes.remove(&collection.segment);
        let mut board = self.palace.board.lock();
        board.standings.remove(&collection.segment);
        let tampered = board.tampered.remove(&collection.segment);
        drop(board);
        let outcome = heal::treat(&mut self.site, collection, licence, &Supplied::default()).inspect_err(|_| {
            self.palace.board.lock().tampered.extend(tampered.then_some(collection.segment));
        })?;
        self.log_treatment(by, &outcome.report, licence);
        self.palace.schedule_erasure();
        match &outcome.seal {
            Some(seal) => self.post(collection, seal),
            None => drop(self.palace.board.lock().standings.insert(collection.segment, Standing::Unknown)),
        }
        Ok(outcome.seal)
    }

    /// Makes a seal the current one.
    pub fn post(&mut self, collection: &Collection, seal: &Seal) {
        if self.seal(collection).as_ref() != Some(seal)
            && let Err(error) = seal.store(&self.site.state, collection.id)
        {
            tracing::debug!("the next mount will make a full diagnosis: {error}");
        }
        self.books.seals.insert(collection.id, seal.clone());
        let mut board = self.palace.board.lock();
        let standing =
            Standing::Sealed { fingerprint: seal.index, generation: seal.generation, unhealed: seal.unhealed };
        board.standings.insert(collection.segment, standing);
        if seal.backlog >= fold::LONG_QUEUE {
            board.fold_due = Some(Instant::now() + fold::IDLE);
        }
        let due = seal.superseded_since.map(|since| self.palace.erasure_time(since));
        board.erasure_due = [board.erasure_due, due].into_iter().flatten().min();
    }

    pub fn log_treatment(&mut self, by: Option<Pid>, report: &CollectionReport, licence: Licence) {
        let (action, reasons) = (format!("heal {}", report.name), report.reasons.join("; "));
        let futile = report.status == Status::Incomplete && report.recoverable.is_empty();
        if let Some(error) = &report.error {
            self.complain(report.id, by, action, Verdict::Failed, error.clone());
        } else if report.status == Status::Healthy {
            self.books.reported.remove(&report.id);
        } else if licence == Licence::Heal && report.status != Status::Unknown && !futile {
            let (lost, doubtful) = (report.lost.len(), report.doubtful.len());
            let counts = format!(
                "{} vectors recovered, {doubtful} doubtful, {lost} with no copy",
                report.recoverable.values().sum::<usize>()
            );
            self.palace.log(
                by,
                action,
                Verdict::Healed,
                format!("{reasons}. Steps: {}. {counts}", report.plan.join("; ")),
            );
        } else {
            self.complain(
                report.id,
                by,
                format!("admit {}", report.name),
                Verdict::Reported,
                format!("{reasons}; see `palacefs check`"),
            );
        }
    }

    pub fn complain(&mut self, about: CollectionId, by: Option<Pid>, action: String, verdict: Verdict, reason: String) {
        if self.books.reported.insert(about, reason.clone()).as_ref() != Some(&reason) {
            self.palace.log(by, action, verdict, reason);
        }
    }
}

/// Whether the queue and the watermarks are those of the seal, changed only as Chroma changes them.
fn continues(seal: &Seal, tail: &Tail) -> bool {
    let cursor = seal.anchor.map(|anchor| anchor.seq).unwrap_or_default();
    let anchored = seal.anchor.is_none_or(|anchor| tail.changes.iter().any(|change| Anchor::of(change) == anchor));
    let readable = tail.changes.iter().all(|change| change.seq <= cursor || change.operation != Operation::Unreadable);
    let head = tail.changes.last().map_or(SeqId(0), |last| last.seq).max(seal.applied);
    let sane = tail.marks.metadata.usable().is_some_and(|applied| (seal.applied..=head).contains(&applied))
        && tail.marks.vector.usable().is_some_and(|claimed| claimed <= seal.covered)
        && tail.marks.top >= head;
    anchored && readable && tail.counted == seal.backlog && (sane || seal.unhealed)
}
