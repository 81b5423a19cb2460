//! Keeps a palace's seals true: by a few small queries while the guard has seen every change, by a diagnosis otherwise.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::activity::{Flags, Problem};
use super::publisher::Publisher;
use super::rebuilder::Rebuilder;
use super::schedule::Task;
use super::seals::{Capture, Rows, Seals, can_record_again};
use super::turn::Turn;
use super::verifier::Verifier;
use crate::chroma::catalogue::{self, Collection, Schema};
use crate::chroma::queue::{self, Change};
use crate::chroma::{CollectionId, SegmentId, purge};
use crate::heal::evidence::Supplied;
use crate::heal::recording::{self, DatabaseFiles};
use crate::heal::report::{CollectionReport, PalaceReport, Status};
use crate::heal::seal::Seal;
use crate::heal::{self, RepairMode, Sharing, redo};
use crate::os::processes::Pid;
use crate::os::{Errno, disk};
use crate::sqlite::{Error, Mode};
use crate::store::audit::Verdict;

/// A retired index is first looked at after this long. The calls that began before its retirement have ended by then.
pub const CLEAR_DELAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Checker {
    pub seals: Seals,
    pub publisher: Publisher,
    rebuilder: Rebuilder,
    verifier: Verifier,
    /// When the last comparison has been over for long enough, by how long it took.
    next_comparison: Option<Instant>,
    collections: Vec<Collection>,
    /// The schema was one that palacefs knows.
    is_known: bool,
    /// Those that were seen to be dropped, and whose ledgers have not been set aside yet.
    dropped: Vec<CollectionId>,
    /// The last complaint about each collection, so that the log has it once.
    complaints: FxHashMap<Option<CollectionId>, String>,
}

impl Checker {
    /// As the catalogue last had them.
    pub fn collections(&self) -> &[Collection] {
        &self.collections
    }

    /// The collection of a segment, if it has been written to.
    pub fn owner(&self, segment: SegmentId) -> Option<Collection> {
        self.collections.iter().find(|live| live.segment == segment && live.dimension.is_some()).cloned()
    }

    /// Reads the catalogue again. False for a schema that palacefs does not know, in which all is passed through.
    pub fn read_catalogue(&mut self, turn: &mut Turn<'_>) -> anyhow::Result<bool> {
        let (collections, known) = match catalogue::read(turn.context.db, Mode::Read)? {
            Schema::Known(collections) => (collections, true),
            Schema::Unknown(reason) => {
                if self.is_news(None, &reason) {
                    turn.palace.log(None, "guard the palace", Verdict::Reported, reason);
                }
                (Vec::new(), false)
            }
        };
        if known && !turn.palace.is(Flags::REPLACED) {
            for gone in self.collections.iter().filter(|old| collections.iter().all(|live| live.id != old.id)) {
                self.dropped.extend((!catalogue::has_traces(turn.context.db, gone)?).then_some(gone.id));
            }
        }
        let mut activity = turn.palace.activity();
        activity.segments.list(known.then_some(&collections));
        activity.problems.keep_only(&collections);
        (self.collections, self.is_known) = (collections, known);
        Ok(known)
    }

    /// Sets aside the ledgers of the collections that are gone, and forgets them. Returns the others.
    pub fn retire_dropped(&mut self, turn: &Turn<'_>) -> std::io::Result<Vec<CollectionId>> {
        let live: Vec<_> = self.collections.iter().map(|collection| collection.id).collect();
        crate::ledger::retirement::set_aside(&turn.context.home, &live, &self.dropped)?;
        self.dropped.clear();
        Seal::keep_only(&turn.context.state, &live)?;
        self.seals.keep_only(&live);
        self.verifier.keep_only(&live);
        self.publisher.keep_only(turn, &self.collections)?;
        Ok(live)
    }

    /// Makes every collection whole, or only reports it under `--no-heal`. `loading` is about to be read by Chroma.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn admit(&mut self, turn: &mut Turn<'_>, by: Option<Pid>, loading: Option<SegmentId>) -> anyhow::Result<()> {
        let palace = turn.palace;
        let was_known = palace.is(Flags::ADMITTED) && !palace.is(Flags::REPLACED);
        let outcome = self.try_to_admit(turn, by, loading);
        let is_locked = outcome.as_ref().is_err_and(|error| matches!(error.downcast_ref(), Some(Error::Locked)));
        // A mount has its gates, and lets no load in until an admission has worked.
        if palace.root.is_watched() && !(was_known && is_locked) {
            let problem = outcome.as_ref().err().map(|error| format!("the watcher has yet to check it: {error:#}"));
            palace.activity().problems.report(Problem::Unchecked, problem);
        }
        outcome
    }

    fn try_to_admit(&mut self, turn: &mut Turn<'_>, by: Option<Pid>, loading: Option<SegmentId>) -> anyhow::Result<()> {
        let (palace, home) = (turn.palace, &turn.context.home);
        let is_first = !palace.is(Flags::ADMITTED);
        let is_unknown = palace.is(Flags::REPLACED)
            || (is_first && DatabaseFiles::compared(home) != Some(DatabaseFiles::of(turn.context.dir)?));
        if is_first || is_unknown {
            palace.schedule.within(Task::Files, Duration::ZERO);
            self.rebuilder.run(turn, is_unknown)?;
        }
        let is_corrupt = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Error::Corrupt(_)));
        let mut outcome = self.admit_collections(turn, by, loading, is_unknown);
        let is_doubtful = outcome.as_ref().map_or_else(is_corrupt, |()| self.collections.is_empty());
        if is_doubtful && self.rebuilder.run(turn, outcome.is_err())? {
            outcome = self.admit_collections(turn, by, loading, true);
        }
        if palace.root.is_watched() && !outcome.as_ref().is_err_and(is_corrupt) {
            (is_first || is_unknown).then(|| palace.schedule.within(Task::Clear, CLEAR_DELAY));
            return outcome.and(self.take_over_purge(turn));
        }
        if (is_first || is_unknown) && outcome.is_ok() && palace.is_in_use() {
            self.give_back_purge(turn).unwrap_or_else(|error| tracing::warn!("the queue stays long: {error:#}"));
        }
        outcome
    }

    fn take_over_purge(&self, turn: &mut Turn<'_>) -> anyhow::Result<()> {
        let is_wanted = self.is_known && turn.palace.is_in_use() && !turn.palace.is(Flags::LEAVING);
        Ok(is_wanted.then(|| purge::take_over(turn.context.db)).transpose().map(drop)?)
    }

    /// Lets Chroma purge again after a watcher, provided that the ledger has the queue's rows.
    pub fn give_back_purge(&self, turn: &mut Turn<'_>) -> anyhow::Result<()> {
        let is_recorded = |one| self.seals.get(turn, one).is_none_or(|seal| !seal.unrecorded);
        let is_safe = self.is_known && self.collections.iter().all(is_recorded);
        Ok(is_safe.then(|| purge::give_back(turn.context.db)).transpose().map(drop)?)
    }

    /// For a watcher: whether each collection is as its seal says, once the persists since have been verified.
    pub fn is_whole(&mut self, turn: &mut Turn<'_>) -> anyhow::Result<bool> {
        let (palace, had_collections) = (turn.palace, !self.collections.is_empty());
        self.read_catalogue(turn)?;
        self.take_over_purge(turn)?;
        let repair = if palace.root.options.heal { RepairMode::Heal } else { RepairMode::Record };
        let mut is_whole = !had_collections || !self.collections.is_empty();
        for collection in self.collections.clone().iter().filter(|one| one.dimension.is_some()) {
            let is_passed_through = palace.activity().segments.is_unknown(collection.segment);
            (!is_passed_through).then(|| redo::unnoted(&mut turn.context, collection)).transpose()?;
            is_whole &=
                is_passed_through || self.true_seal(turn, collection, repair, Rows::Uncaptured, true)?.is_some();
        }
        Ok(is_whole)
    }

    /// With `compare` each gets a diagnosis, whatever its seal says.
    fn admit_collections(
        &mut self,
        turn: &mut Turn<'_>,
        by: Option<Pid>,
        loading: Option<SegmentId>,
        compare: bool,
    ) -> anyhow::Result<()> {
        let palace = turn.palace;
        turn.finish_renames()?;
        self.read_catalogue(turn)?;
        palace.set(Flags::ADMITTED, true);
        if compare {
            self.collections.iter().for_each(|collection| palace.activity().segments.tamper(collection.segment));
        }
        self.record_catalogue(turn);
        let repair = if palace.root.options.heal { RepairMode::Heal } else { RepairMode::Record };
        let mut outcome = Ok(());
        for collection in self.collections.clone() {
            // A segment that is still being copied in would look damaged.
            if loading != Some(collection.segment) && palace.activity().foreign.is_open(collection.segment) {
                continue;
            }
            turn.redo(&collection);
            if let Err(error) = self.ensure(turn, &collection, by, repair, Rows::Uncaptured) {
                let reason = format!("{error:#}");
                if !matches!(error.downcast_ref(), Some(Error::Locked)) {
                    let problem = format!("{} could not be checked or healed: {reason}", collection.name);
                    palace.activity().problems.report(Problem::Collection(collection.id), Some(problem));
                }
                if self.is_news(Some(collection.id), &reason) {
                    palace.log(by, format!("admit {}", collection.name), Verdict::Failed, reason);
                }
                outcome = outcome.and(Err(error));
            }
        }
        palace.set(Flags::REPLACED, false);
        outcome
    }

    /// A failure leaves the work that needs no ledger to go on.
    fn record_catalogue(&mut self, turn: &mut Turn<'_>) {
        let outcome = recording::begin(&mut turn.context);
        if !self.collections.is_empty() {
            DatabaseFiles::of(turn.context.dir).into_iter().for_each(|files| files.note_identity(&turn.context.home));
        }
        let failure = outcome.err().filter(|error| error.downcast_ref::<Error>().is_none());
        let problem = failure.map(|error| format!("the ledger cannot be written: {error:#}"));
        turn.palace.activity().problems.report(Problem::Background("record the catalogue"), problem);
    }

    /// Finds what has changed in the tables with no queue row.
    pub fn compare(&mut self, turn: &mut Turn<'_>) -> anyhow::Result<()> {
        let (palace, began) = (turn.palace, turn.palace.root.host.now());
        palace.activity().clients.forget_unexplained();
        palace.set(Flags::UNCOMPARED, false);
        let mut compare = || {
            self.read_catalogue(turn)?;
            self.record_catalogue(turn);
            let mut written = self.collections.clone().into_iter().filter(|collection| collection.dimension.is_some());
            written.try_for_each(|collection| {
                self.review(turn, &collection, palace.has_sessions() && palace.is_as_sealed())
            })
        };
        let outcome = compare().inspect_err(|_| palace.set(Flags::UNCOMPARED, true));
        let ended = palace.root.host.now();
        self.next_comparison = Some(ended + 4 * (ended - began));
        outcome
    }

    /// How long until comparisons would take no more than a fifth of the time.
    pub fn comparison_delay(&self, turn: &Turn<'_>) -> Duration {
        self.next_comparison.map_or(Duration::ZERO, |next| next.saturating_duration_since(turn.palace.root.host.now()))
    }

    /// A diagnosis that nobody is waiting for. Unless it is `urgent` it mends nothing: the files may be in the middle of
    /// being copied or removed, and the next load sees to them.
    fn review(&mut self, turn: &mut Turn<'_>, collection: &Collection, urgent: bool) -> anyhow::Result<()> {
        let (palace, segment) = (turn.palace, collection.segment);
        let may_heal = urgent && palace.root.options.heal && !palace.activity().foreign.is_open(segment);
        let taken = palace.activity().unreviewed.take(segment);
        let healed = self.heal(turn, collection, None, if may_heal { RepairMode::Heal } else { RepairMode::Record });
        healed.inspect_err(|_| palace.activity().unreviewed.put_back(segment, taken)).map(drop)
    }

    /// A seal that is true now, with the rows asked for. `None` for a collection that is empty or unknown.
    pub fn ensure(
        &mut self,
        turn: &mut Turn<'_>,
        collection: &Collection,
        by: Option<Pid>,
        repair: RepairMode,
        rows: Rows,
    ) -> anyhow::Result<Option<(Seal, Vec<Change>)>> {
        if collection.dimension.is_none() {
            let has_drawers = queue::count(turn.context.db, Mode::Read, collection)? > 0;
            let problem = || format!("{} is not protected: it has drawers but no dimension", collection.name);
            turn.palace.activity().problems.report(Problem::Collection(collection.id), has_drawers.then(problem));
            return Ok(None);
        }
        for attempt in 0..3 {
            if let Some(found) = self.true_seal(turn, collection, repair, rows, attempt == 0)? {
                return Ok(Some(found));
            }
            match self.heal(turn, collection, by, repair)? {
                Some(seal) if rows == Rows::Uncaptured => return Ok(Some((seal, Vec::new()))),
                Some(_) => {}
                None => return Ok(None),
            }
        }
        anyhow::bail!("something that the guard cannot see keeps changing the collection")
    }

    /// The same, if it takes no diagnosis. With `wants_ledger` it takes one if the ledger can be caught up.
    fn true_seal(
        &mut self,
        turn: &mut Turn<'_>,
        collection: &Collection,
        repair: RepairMode,
        rows: Rows,
        wants_ledger: bool,
    ) -> anyhow::Result<Option<(Seal, Vec<Change>)>> {
        let (palace, found) = (turn.palace, turn.palace.fingerprint(collection.segment)?);
        let is_watched = palace.root.is_watched();
        let is_usable = |seal: &Seal| {
            (seal.index == found || is_watched)
                && !palace.activity().segments.is_tampered(collection.segment)
                && !(seal.unhealed && repair == RepairMode::Heal)
                && !(wants_ledger && can_record_again(turn, collection, seal))
        };
        let Some(seal) = self.seals.get(turn, collection).filter(is_usable) else { return Ok(None) };
        let seal = match self.seals.capture(turn, collection, seal, rows)? {
            Capture::Level(seal, rows) if seal.index == found => {
                is_watched.then(|| self.verifier.learn(turn, collection, &seal)).transpose()?;
                return Ok(Some((seal, rows)));
            }
            Capture::Missed => None,
            _ => self.seals.get(turn, collection).filter(|_| is_watched),
        };
        let Some(seal) = seal.map(|seal| self.verifier.follow(turn, collection, seal)).transpose()?.flatten() else {
            return Ok(None);
        };
        self.seals.set(turn, collection, &seal);
        Ok(match self.seals.capture(turn, collection, seal, rows)? {
            Capture::Level(seal, rows) => Some((seal, rows)),
            _ => None,
        })
    }

    /// Copies every collection's new rows into its ledger.
    pub fn capture_all(&mut self, turn: &mut Turn<'_>) -> anyhow::Result<()> {
        let (palace, before) = (turn.palace, self.collections.clone());
        self.read_catalogue(turn)?;
        self.record_catalogue(turn);
        if before.iter().any(|old| self.collections.iter().all(|live| live.id != old.id)) {
            palace.schedule.erase_by(0);
        }
        for collection in self.collections.clone() {
            turn.redo(&collection);
            let segment = collection.segment;
            let mut is_due = palace.activity().unreviewed.segments().contains(&segment);
            let mut is_behind = !palace.activity().segments.is_unknown(segment);
            if let Some(seal) = self.seals.get(turn, &collection) {
                let (index, can_record) = (seal.index, can_record_again(turn, &collection, &seal));
                let copied = self.seals.capture(turn, &collection, seal, Rows::Uncaptured)?;
                // If SQL has done harm, a running Chroma passes no gate, and would drop its next writes, so it cannot
                // wait. Changed index files can: they may be in the middle of being copied or removed.
                is_behind = matches!(copied, Capture::Missed);
                let is_urgent = !matches!(copied, Capture::Level(..))
                    && palace.activity().loads.sessions().any(|session| session.segment == segment);
                is_due |= (can_record || is_urgent) && palace.fingerprint(segment)? == index;
            }
            if is_due && collection.dimension.is_some() {
                self.review(turn, &collection, true)?;
            } else if is_behind && collection.dimension.is_some() {
                self.review(turn, &collection, false)?;
            }
        }
        let unreviewed = &mut palace.activity().unreviewed;
        for gone in unreviewed.segments().iter().filter(|one| self.collections.iter().all(|live| live.segment != **one))
        {
            unreviewed.take(*gone);
        }
        Ok(())
    }

    /// Fails unless the ledger has every row that the queue has for this segment, if it is one that palacefs guards.
    pub fn secure_queue(&mut self, turn: &mut Turn<'_>, segment: SegmentId) -> anyhow::Result<()> {
        self.read_catalogue(turn)?;
        let Some(collection) = self.owner(segment) else { return Ok(()) };
        let seal = self.seals.get(turn, &collection).filter(|seal| !seal.unrecorded);
        let seal = match seal.map(|seal| self.seals.capture(turn, &collection, seal, Rows::Uncaptured)).transpose()? {
            None | Some(Capture::Missed) => self.heal(turn, &collection, None, RepairMode::Record)?,
            Some(_) => self.seals.get(turn, &collection),
        };
        if seal.is_some_and(|seal| seal.unrecorded) { Err(Errno::NoSpace.error().into()) } else { Ok(()) }
    }

    /// `palacefs check` and `palacefs heal`.
    pub fn heal_palace(&mut self, turn: &mut Turn<'_>, by: Pid, repair: RepairMode, given: &Supplied) -> PalaceReport {
        // Taking a backup's write lock could change its files.
        if repair == RepairMode::Inspect && !turn.palace.is_in_use() {
            turn.context.sharing = Sharing::Exclusive;
        }
        let report = heal::heal_palace(&mut turn.context, repair, given);
        if repair == RepairMode::Heal {
            self.seals.keep_only(&[]);
            report.collections.iter().for_each(|collection| self.log_heal(turn, Some(by), collection, repair));
            // Takes up the new seals, and with them the end of any problem.
            if let Err(error) = self.admit(turn, Some(by), None) {
                tracing::debug!("the next admission will be a full one: {error:#}");
            }
        }
        report
    }

    /// The full diagnosis, and the cure that the repair mode allows.
    fn heal(
        &mut self,
        turn: &mut Turn<'_>,
        collection: &Collection,
        by: Option<Pid>,
        repair: RepairMode,
    ) -> anyhow::Result<Option<Seal>> {
        let (palace, segment) = (turn.palace, collection.segment);
        if !recording::follow(&mut turn.context, collection).unwrap_or(false) {
            palace.save_rows(Some(collection.id));
        }
        self.seals.write_back(turn, collection.id);
        self.publisher.forget(segment);
        let tampered = palace.activity().segments.unseal(segment);
        let mut heal = |repair| heal::heal_collection(&mut turn.context, collection, repair, &Supplied::default());
        let outcome = heal(repair).or_else(|error| {
            // A palace that works on a full disk without palacefs must work with it.
            let observed = disk::is_full(&error).then(|| heal(RepairMode::Observe).ok()).flatten();
            let usable = observed.filter(|seen| seen.report.status == Status::Healthy || seen.report.is_beyond_help());
            let mut usable = usable.ok_or(error)?;
            usable.seal.iter_mut().for_each(|seal| seal.unhealed = false);
            anyhow::Ok(usable)
        });
        if outcome.is_err() && tampered {
            palace.activity().segments.tamper(segment);
        }
        let heal::Outcome { report, seal } = outcome?;
        self.log_heal(turn, by, &report, repair);
        palace.schedule.erase_by(0);
        if let Some(seal) = &seal {
            let mut collection = collection.clone();
            collection.segment = seal.segment;
            self.seals.set(turn, &collection, seal);
            if seal.segment != segment {
                palace.schedule.set(Task::Clear, Some(CLEAR_DELAY));
                self.read_catalogue(turn)?;
                self.record_catalogue(turn);
            }
            if palace.root.is_watched() {
                self.verifier.learn(turn, &collection, seal)?;
            }
        } else {
            let problem = format!("{} is not protected: {}", collection.name, report.reasons.join("; "));
            let mut activity = palace.activity();
            activity.segments.seal(segment, None);
            activity.problems.report(Problem::Collection(collection.id), Some(problem));
        }
        Ok(seal)
    }

    fn log_heal(&mut self, turn: &Turn<'_>, by: Option<Pid>, report: &CollectionReport, repair: RepairMode) {
        let (name, reasons) = (&report.name, report.reasons.join("; "));
        let (action, verdict, reason) = if let Some(error) = &report.error {
            (format!("heal {name}"), Verdict::Failed, error.clone())
        } else if report.status == Status::Healthy {
            return drop(self.complaints.remove(&Some(report.id)));
        } else if repair == RepairMode::Heal && !report.plan.is_empty() && !report.is_beyond_help() {
            let (steps, recovered) = (report.plan.join("; "), report.recoverable.values().sum::<usize>());
            let (doubtful, lost) = (report.doubtful.len(), report.lost.len());
            let counts = format!("{recovered} vectors recovered, {doubtful} doubtful, {lost} with no copy");
            (format!("heal {name}"), Verdict::Healed, format!("{reasons}. Steps: {steps}. {counts}"))
        } else {
            (format!("admit {name}"), Verdict::Reported, format!("{reasons}; see `palacefs check`"))
        };
        if verdict == Verdict::Healed || self.is_news(Some(report.id), &reason) {
            turn.palace.log(by, action, verdict, reason);
        }
    }

    fn is_news(&mut self, about: Option<CollectionId>, complaint: &str) -> bool {
        self.complaints.insert(about, complaint.to_owned()).as_deref() != Some(complaint)
    }
}
