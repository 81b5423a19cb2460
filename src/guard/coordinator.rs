//! Keeps a palace's seals true: cheaply while nothing has changed behind the guard's back, by a diagnosis otherwise.

use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use super::activity::{Problem, SealState};
use super::row_history::RowHistory;
use super::worker::WorkerDb;
use super::{Palace, fold};
use crate::chroma::catalogue::{self, Collection, Schema};
use crate::chroma::index::{Fingerprint, Index};
use crate::chroma::names::Part;
use crate::chroma::queue::{self, Change, Operation, Tail};
use crate::chroma::{CollectionId, SegmentId, SeqId};
use crate::heal::evidence::Supplied;
use crate::heal::intent;
use crate::heal::report::{CollectionReport, Status};
use crate::heal::seal::Seal;
use crate::heal::{self, PalaceContext, RepairMode, quarantine};
use crate::index::draft::{Lag, RESERVE};
use crate::ledger::{Anchor, Ledger, Record};
use crate::os::disk;
use crate::os::processes::Pid;
use crate::sqlite::Mode;
use crate::store::audit::Verdict;
use crate::store::now;

/// What the coordinator remembers between turns. All of it but `row_history` can be read again from disk.
#[derive(Default)]
pub struct Cache {
    pub collections: Vec<Collection>,
    pub seals: FxHashMap<CollectionId, Seal>,
    pub indexes: FxHashMap<SegmentId, (Fingerprint, Index)>,
    pub lags: FxHashMap<SegmentId, Lag>,
    pub row_history: FxHashMap<CollectionId, RowHistory>,
    /// Collections that were seen to be dropped, and whose ledgers have not been set aside yet.
    pub dropped: Vec<CollectionId>,
    /// Replaced indexes that were found to hold the last copy of a vector.
    pub irreplaceable: FxHashSet<String>,
    /// The collection whose fold has begun, and goes on to the end of its queue.
    pub folding: Option<CollectionId>,
    /// The last complaint about each collection, so that the log has it once.
    reported: FxHashMap<CollectionId, String>,
}

pub struct Coordinator<'a> {
    pub palace: &'a Arc<Palace>,
    pub context: PalaceContext<'a>,
    pub worker_db: WorkerDb<'a>,
    pub cache: &'a mut Cache,
}

/// Which of the queue's rows a caller wants back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rows {
    Uncaptured,
    Unindexed,
}

/// What came of copying the queue.
#[expect(clippy::large_enum_variant, reason = "it is taken apart at once")]
pub enum Capture {
    /// All is as the seal says. With the new seal, and the rows that were asked for.
    Level(Seal, Vec<Change>),
    /// The ledger has every row, but something else has happened behind the guard's back.
    Copied,
    /// Only a diagnosis can tell what the ledger lacks.
    Missed,
}

impl Coordinator<'_> {
    pub fn finish_renames(&mut self) -> anyhow::Result<()> {
        while self.palace.activity.lock().renaming {
            quarantine::finish_renames(&mut self.context)?;
            let _turn = self.palace.writer.lock();
            self.palace.activity.lock().renaming = intent::any(&self.context.state)?;
        }
        Ok(())
    }

    /// Reads the catalogue again. In a schema that palacefs does not know, every segment is passed through.
    pub fn read_catalogue(&mut self) -> anyhow::Result<bool> {
        let (collections, known) = match catalogue::read(self.context.db, Mode::Read)? {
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
        if known && !self.palace.activity.lock().replaced {
            for gone in self.cache.collections.iter().filter(|old| collections.iter().all(|live| live.id != old.id)) {
                self.cache.dropped.extend((!catalogue::has_traces(self.context.db, gone)?).then_some(gone.id));
            }
        }
        let mut activity = self.palace.activity.lock();
        (activity.unknown_schema, activity.dialect) =
            (!known, collections.first().map(|collection| collection.dialect));
        activity.problems.retain(|problem, _| match problem {
            Problem::Collection(id) | Problem::Ledger(id) => collections.iter().any(|live| live.id == *id),
            Problem::Persist(segment) => collections.iter().any(|live| live.segment == *segment),
            Problem::Callers | Problem::Background(_) => true,
        });
        activity.seal_states.retain(|segment, _| collections.iter().any(|live| live.segment == *segment));
        self.cache.row_history.retain(|id, _| collections.iter().any(|live| live.id == *id));
        self.cache.collections = collections;
        Ok(known)
    }

    /// Makes every collection whole, or only reports it under `--no-heal`. `loading` is about to be read by Chroma.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn admit(&mut self, by: Option<Pid>, loading: Option<SegmentId>) -> anyhow::Result<()> {
        self.finish_renames()?;
        self.read_catalogue()?;
        self.palace.activity.lock().admitted = true;
        let repair = if self.palace.mount.options.heal { RepairMode::Heal } else { RepairMode::Record };
        let mut outcome = Ok(());
        for collection in self.cache.collections.clone() {
            // A segment that is still being copied in would look damaged.
            if loading != Some(collection.segment) && self.palace.activity.lock().is_being_written(collection.segment) {
                continue;
            }
            self.redo_undone(&collection, false);
            if let Err(error) = self.ensure(&collection, by, repair, Rows::Uncaptured) {
                let reason = format!("{error:#}");
                if !matches!(error.downcast_ref(), Some(crate::sqlite::Error::Locked)) {
                    let problem = format!("{} could not be checked or healed: {reason}", collection.name);
                    self.palace.activity.lock().report(Problem::Collection(collection.id), Some(problem));
                }
                self.complain(collection.id, by, format!("admit {}", collection.name), Verdict::Failed, reason);
                outcome = outcome.and(Err(error));
            }
        }
        self.palace.activity.lock().replaced = false;
        outcome
    }

    /// A seal that is true now, with the rows asked for. `None` for a collection that is empty or unknown.
    pub fn ensure(
        &mut self,
        collection: &Collection,
        by: Option<Pid>,
        repair: RepairMode,
        rows: Rows,
    ) -> anyhow::Result<Option<(Seal, Vec<Change>)>> {
        if collection.dimension.is_none() {
            let has_drawers = queue::count(self.context.db, Mode::Read, collection)? > 0;
            let problem =
                has_drawers.then(|| format!("{} is not protected: it has drawers but no dimension", collection.name));
            self.palace.activity.lock().report(Problem::Collection(collection.id), problem);
            return Ok(None);
        }
        for attempt in 0..3 {
            let found = self.palace.files(collection.segment)?.fingerprint()?;
            let tampered = self.palace.activity.lock().tampered.contains(&collection.segment);
            let seal = self
                .seal(collection)
                .filter(|seal| seal.index == found && !tampered && !(seal.unhealed && repair == RepairMode::Heal));
            if let Some(seal) = seal.filter(|seal| attempt > 0 || !self.can_record_again(collection, seal))
                && let Capture::Level(seal, rows) = self.capture(collection, seal, rows)?
            {
                return Ok(Some((seal, rows)));
            }
            match self.heal_collection(collection, by, repair)? {
                Some(seal) if rows == Rows::Uncaptured => return Ok(Some((seal, Vec::new()))),
                Some(_) => {}
                None => return Ok(None),
            }
        }
        anyhow::bail!("the collection keeps changing behind the guard's back")
    }

    pub fn seal(&self, collection: &Collection) -> Option<Seal> {
        let seal =
            self.cache.seals.get(&collection.id).cloned().or_else(|| Seal::load(&self.context.state, collection.id));
        seal.filter(|seal| seal.segment == collection.segment && seal.dimension == collection.dimension)
    }

    pub fn ledger(&self, collection: &Collection) -> Ledger {
        Ledger::new(&self.context.state, collection.id, collection.geometry().dimension)
    }

    /// Whether the ledger was left behind for want of room, and there is now plenty.
    pub fn can_record_again(&self, collection: &Collection, seal: &Seal) -> bool {
        let size = || self.palace.files(collection.segment).map_or(0, |files| files.len(Part::Data));
        let needed = || size() + 2 * seal.backlog * collection.geometry().offset(1) + 4 * RESERVE;
        seal.unrecorded && disk::free_space(self.context.dir).is_ok_and(|free| free > needed())
    }

    /// Copies the queue's new rows into the ledger, if they follow on from those that it has.
    pub fn capture(&mut self, collection: &Collection, mut seal: Seal, rows: Rows) -> anyhow::Result<Capture> {
        if self.ledger(collection).stamp()? != seal.ledger {
            return Ok(Capture::Missed);
        }
        let cursor = seal.anchor.map(|anchor| anchor.seq).unwrap_or_default();
        let from = if rows == Rows::Unindexed { cursor.min(seal.covered) } else { cursor };
        let tail = queue::tail(self.context.db, collection, from, (seal.covered, cursor))?;
        let fresh = &tail.changes[tail.changes.partition_point(|change| change.seq <= cursor)..];
        let is_level = continues(&seal, &tail);
        let anchored = seal.anchor.map_or(is_level, |anchor| tail.changes.iter().any(|row| Anchor::of(row) == anchor));
        if !anchored || fresh.iter().any(|row| row.torn || row.operation == Operation::Unreadable) {
            return Ok(Capture::Missed);
        }
        if let Some(last) = fresh.last() {
            (seal.anchor, seal.backlog) = (Some(Anchor::of(last)), seal.backlog + fresh.len() as u64);
            self.append(collection, &mut seal, fresh)?;
        }
        if is_level {
            seal.applied = tail.marks.metadata.usable().unwrap_or(seal.applied);
        }
        self.post(collection, &seal);
        Ok(if is_level { Capture::Level(seal, tail.changes) } else { Capture::Copied })
    }

    /// On a disk that is nearly full, the room that the index needs for the waiting rows comes before the ledger's.
    fn append(&self, collection: &Collection, seal: &mut Seal, rows: &[Change]) -> anyhow::Result<()> {
        let needed = (seal.backlog + rows.len() as u64) * collection.geometry().offset(1) + 2 * RESERVE;
        seal.unrecorded |= disk::free_space(self.context.dir)? < needed;
        if seal.unrecorded {
            return Ok(());
        }
        let (ledger, records) =
            (self.ledger(collection), rows.iter().map(Record::from).chain(seal.anchor.map(Record::anchor)));
        match ledger.append(seal.ledger.map_or(0, |stamp| stamp.len), records.map(Ok)).map_err(anyhow::Error::from) {
            Err(error) if disk::is_full(&error) => seal.unrecorded = true,
            outcome => outcome?,
        }
        seal.ledger = ledger.stamp()?;
        if rows.iter().any(|change| !matches!(change.operation, Operation::Add(_))) {
            seal.superseded_since.get_or_insert_with(now);
        }
        Ok(())
    }

    /// The full diagnosis, and the cure that the repair mode allows.
    pub fn heal_collection(
        &mut self,
        collection: &Collection,
        by: Option<Pid>,
        repair: RepairMode,
    ) -> anyhow::Result<Option<Seal>> {
        self.redo_undone(collection, false);
        if let Some(seal) = self.cache.seals.remove(&collection.id) {
            // The generations go on counting from the one on disk.
            let _ = seal.store(&self.context.state, collection.id);
        }
        self.cache.indexes.remove(&collection.segment);
        let mut activity = self.palace.activity.lock();
        activity.seal_states.remove(&collection.segment);
        let tampered = activity.tampered.remove(&collection.segment);
        drop(activity);
        let mut heal_collection =
            |repair| heal::heal_collection(&mut self.context, collection, repair, &Supplied::default());
        let outcome = heal_collection(repair).or_else(|error| {
            // A palace that works on a full disk without palacefs must work with it.
            let mut observed = disk::is_full(&error).then(|| heal_collection(RepairMode::Observe).ok()).flatten();
            let usable = observed.take_if(|seen| {
                seen.report.status == Status::Healthy
                    || seen.report.recoverable.is_empty() && seen.report.status == Status::Incomplete
            });
            let mut usable = usable.ok_or(error)?;
            usable.seal.iter_mut().for_each(|seal| seal.unhealed = false);
            anyhow::Ok(usable)
        });
        let outcome = outcome.inspect_err(|_| {
            self.palace.activity.lock().tampered.extend(tampered.then_some(collection.segment));
        })?;
        self.log_heal(by, &outcome.report, repair);
        self.palace.schedule_erasure();
        match &outcome.seal {
            Some(seal) => self.post(collection, seal),
            None => {
                let mut activity = self.palace.activity.lock();
                activity.seal_states.insert(collection.segment, SealState::Unknown);
                let problem = format!("{} is not protected: {}", collection.name, outcome.report.reasons.join("; "));
                activity.report(Problem::Collection(collection.id), Some(problem));
            }
        }
        Ok(outcome.seal)
    }

    /// Makes a seal the current one.
    pub fn post(&mut self, collection: &Collection, seal: &Seal) {
        if self.seal(collection).as_ref() != Some(seal)
            && let Err(error) = seal.store(&self.context.state, collection.id)
        {
            tracing::debug!("the next mount will make a full diagnosis: {error}");
        }
        self.cache.seals.insert(collection.id, seal.clone());
        let mut activity = self.palace.activity.lock();
        let standing =
            SealState::Sealed { fingerprint: seal.index, generation: seal.generation, unhealed: seal.unhealed };
        activity.seal_states.insert(collection.segment, standing);
        let (name, fault) = (&collection.name, seal.fault.as_ref());
        activity.report(
            Problem::Collection(collection.id),
            fault.map(|fault| format!("{name}: {fault}; see `palacefs check`")),
        );
        let unrecorded = seal
            .unrecorded
            .then(|| format!("{name}: the disk is too full for the ledger, so new vectors have no second copy"));
        activity.report(Problem::Ledger(collection.id), unrecorded);
        if seal.backlog >= fold::LONG_QUEUE {
            activity.fold_due = Some(Instant::now() + fold::IDLE);
        }
        let due = seal.superseded_since.map(|since| self.palace.erasure_time(since));
        activity.erasure_due = [activity.erasure_due, due].into_iter().flatten().min();
    }

    pub fn log_heal(&mut self, by: Option<Pid>, report: &CollectionReport, repair: RepairMode) {
        let (action, reasons) = (format!("heal {}", report.name), report.reasons.join("; "));
        let futile = report.plan.is_empty() || (report.status == Status::Incomplete && report.recoverable.is_empty());
        if let Some(error) = &report.error {
            self.complain(report.id, by, action, Verdict::Failed, error.clone());
        } else if report.status == Status::Healthy {
            self.cache.reported.remove(&report.id);
        } else if repair == RepairMode::Heal && report.status != Status::Unknown && !futile {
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
        if self.cache.reported.insert(about, reason.clone()).as_ref() != Some(&reason) {
            self.palace.log(by, action, verdict, reason);
        }
    }
}

/// Whether the queue and the watermarks are those of the seal, changed only as Chroma changes them.
fn continues(seal: &Seal, tail: &Tail) -> bool {
    let head = tail.changes.last().map_or(SeqId(0), |last| last.seq).max(seal.applied);
    let sane = tail.marks.metadata.usable().is_some_and(|applied| (seal.applied..=head).contains(&applied))
        && tail.marks.vector.usable().is_some_and(|claimed| claimed <= seal.covered)
        && tail.marks.top >= head;
    tail.counted == seal.backlog && (sane || seal.unhealed)
}
