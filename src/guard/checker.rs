//! Keeps a palace's seals true: by a few small queries while the guard has seen every change, by a diagnosis otherwise.

mod admitting;
mod healing;

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::activity::{Flags, Problem};
use super::publisher::Publisher;
use super::rebuilder::Rebuilder;
use super::seals::{Capture, Rows, Seals, can_record_again};
use super::turn::Turn;
use super::verifier::Verifier;
use crate::chroma::catalogue::{self, Collection, Schema};
use crate::chroma::queue::{self, Change};
use crate::chroma::{CollectionId, SegmentId};
use crate::heal::RepairMode;
use crate::heal::recording::{self, DatabaseFiles};
use crate::heal::seal::Seal;
use crate::os::Errno;
use crate::os::processes::Pid;
use crate::sqlite::{Error, Mode};
use crate::store::audit::Verdict;

/// Diagnoses in a row before a seal is given up. Each other writer that is slow can overtake one with its setback.
const ATTEMPTS: usize = 12;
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
        for attempt in 0..ATTEMPTS {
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

    fn is_news(&mut self, about: Option<CollectionId>, complaint: &str) -> bool {
        self.complaints.insert(about, complaint.to_owned()).as_deref() != Some(complaint)
    }
}
