//! The collections' seals, which move on as the queue's rows are copied into the ledger.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::activity::Problem;
use super::schedule::Task;
use super::turn::Turn;
use crate::chroma::catalogue::Collection;
use crate::chroma::index::Fingerprint;
use crate::chroma::names::Part;
use crate::chroma::queue::{self, Change, Operation, Tail};
use crate::chroma::{CollectionId, SeqId};
use crate::heal::redo::Setback;
use crate::heal::seal::Seal;
use crate::index::draft::RESERVE;
use crate::ledger::{Anchor, Ledger, Record};
use crate::os::disk;
use crate::store::Overtaken;

/// A queue this long is folded. It is twice Chroma's default threshold; a shorter one is replayed in a moment.
pub const LONG_QUEUE: u64 = 2000;
/// How long the palace must have been idle for that.
pub const IDLE: Duration = Duration::from_secs(2);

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
    /// The ledger has every row, but something else has changed without the guard seeing it.
    Copied,
    /// Only a diagnosis can tell what the ledger lacks.
    Missed,
}

/// Those in memory are newer than those on disk only if storing one has failed.
#[derive(Default)]
pub struct Seals(FxHashMap<CollectionId, Seal>);

impl Seals {
    pub fn get(&self, turn: &Turn<'_>, collection: &Collection) -> Option<Seal> {
        let seal = self.0.get(&collection.id).cloned().or_else(|| Seal::load(&turn.context.state, collection.id));
        seal.filter(|seal| seal.segment == collection.segment && seal.dimension == collection.dimension)
    }

    /// Makes a seal the current one.
    pub fn set(&mut self, turn: &Turn<'_>, collection: &Collection, seal: &Seal) {
        if self.get(turn, collection).as_ref() != Some(seal)
            && let Err(error) = seal.store(&turn.context.state, collection.id)
        {
            tracing::debug!("the next mount will make a full diagnosis: {error}");
        }
        self.0.insert(collection.id, seal.clone());
        let (palace, name) = (turn.palace, &collection.name);
        let fault = seal.fault.as_ref().map(|fault| format!("{name}: {fault}; see `palacefs check`"));
        let mut activity = palace.activity();
        activity.segments.seal(collection.segment, Some(seal.clone()));
        activity.problems.report(Problem::Collection(collection.id), fault);
        activity.problems.report(Problem::Ledger(collection.id), seal.unrecorded.then(|| no_room(collection)));
        drop(activity);
        seal.superseded_since.inspect(|since| palace.schedule.erase_by(palace.erasure_time(*since)));
        if palace.root.is_watched() {
            if seal.unhealed && palace.root.options.heal {
                palace.schedule.within(Task::Mend, Duration::ZERO);
            }
            return;
        }
        if !seal.unrecorded {
            palace.recent_rows.lock().secured(collection, seal.anchor);
        }
        if seal.backlog >= LONG_QUEUE {
            palace.schedule.set(Task::Fold, Some(IDLE));
        }
    }

    /// Seals a published index. `seal` is the last one, with `covered` and `backlog` as they are now.
    pub fn advance(&mut self, turn: &Turn<'_>, collection: &Collection, seal: Seal, index: Fingerprint) -> Seal {
        let seal = Seal { index, generation: seal.generation + u64::from(index != seal.index), ..seal };
        self.set(turn, collection, &seal);
        seal
    }

    /// Leaves a seal to the disk, where a diagnosis finds the generation to count on from.
    pub fn write_back(&mut self, turn: &Turn<'_>, collection: CollectionId) {
        self.0.remove(&collection).map(|seal| seal.store(&turn.context.state, collection));
    }

    pub fn keep_only(&mut self, collections: &[CollectionId]) {
        self.0.retain(|id, _| collections.contains(id));
    }

    /// Copies the queue's new rows into the ledger, if they follow on from those that it has.
    pub fn capture(
        &mut self,
        turn: &mut Turn<'_>,
        collection: &Collection,
        mut seal: Seal,
        rows: Rows,
    ) -> anyhow::Result<Capture> {
        if Ledger::of(&turn.context.home, collection).stamp()? != seal.ledger {
            return Ok(Capture::Missed);
        }
        let cursor = seal.anchor.map(|anchor| anchor.seq).unwrap_or_default();
        let from = if rows == Rows::Unindexed { cursor.min(seal.covered) } else { cursor };
        let tail = queue::tail(turn.context.db, collection, from, (seal.covered, cursor))?;
        let fresh = &tail.changes[tail.changes.partition_point(|change| change.seq <= cursor)..];
        let is_level = continues(&seal, &tail);
        let anchored = seal.anchor.map_or(is_level, |anchor| tail.changes.iter().any(|row| Anchor::of(row) == anchor));
        if !anchored || !fresh.iter().all(Change::is_whole) {
            return Ok(Capture::Missed);
        }
        // A mount has noted it at the commit.
        if let Some(to) = tail.marks.metadata.usable().filter(|to| *to < seal.applied && turn.palace.root.is_watched())
        {
            Setback { collection: collection.id, from: seal.applied, to, top: tail.marks.top }
                .note(&turn.context.state)?;
        }
        if let Some(last) = fresh.last() {
            (seal.anchor, seal.backlog) = (Some(Anchor::of(last)), seal.backlog + fresh.len() as u64);
            match append(turn, collection, &mut seal, fresh) {
                Err(error) if error.is::<Overtaken>() => return Ok(Capture::Missed),
                outcome => outcome?,
            }
        }
        if is_level {
            seal.applied = tail.marks.metadata.usable().unwrap_or(seal.applied);
        }
        self.set(turn, collection, &seal);
        Ok(if is_level { Capture::Level(seal, tail.changes) } else { Capture::Copied })
    }
}

pub fn no_room(collection: &Collection) -> String {
    format!("{}: the disk is too full for the ledger, so new changes have no second copy", collection.name)
}

/// Whether the ledger was left behind for want of room, and there is now plenty.
pub fn can_record_again(turn: &Turn<'_>, collection: &Collection, seal: &Seal) -> bool {
    let size = || turn.palace.files(collection.segment).map_or(0, |files| files.len(Part::Data));
    let held = || turn.palace.recent_rows.lock().size(collection.id);
    let needed = || size() + held() + 2 * seal.backlog * collection.geometry().offset(1) + 4 * RESERVE;
    seal.unrecorded && free_space(turn).is_ok_and(|free| free > needed())
}

/// On the ledger's disk.
fn free_space(turn: &Turn<'_>) -> std::io::Result<u64> {
    let dir = turn.context.home.dir();
    disk::free_space(dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir))
}

/// On a disk that is nearly full, the room that the index needs for the waiting rows comes before the ledger's.
fn append(turn: &Turn<'_>, collection: &Collection, seal: &mut Seal, rows: &[Change]) -> anyhow::Result<()> {
    let needed = (seal.backlog + rows.len() as u64) * collection.geometry().offset(1) + 2 * RESERVE;
    seal.unrecorded |= free_space(turn)? < needed;
    if seal.unrecorded {
        return Ok(());
    }
    let ledger = Ledger::of(&turn.context.home, collection);
    match ledger.append(seal.ledger, seal.ledger.map_or(0, |stamp| stamp.len), Record::of_rows(rows)) {
        Err(error) if disk::is_full(&error) => (seal.unrecorded, seal.ledger) = (true, ledger.stamp()?),
        stamp => seal.ledger = Some(stamp?),
    }
    if rows.iter().any(|change| !matches!(change.operation, Operation::Add(_))) {
        seal.superseded_since.get_or_insert_with(|| turn.palace.root.host.time());
    }
    Ok(())
}

/// Whether the queue and the watermarks are those of the seal, changed only as Chroma changes them.
fn continues(seal: &Seal, tail: &Tail) -> bool {
    let head = tail.changes.last().map_or(SeqId(0), |last| last.seq).max(seal.applied);
    let sane = tail.marks.metadata.usable().is_some_and(|applied| (seal.applied..=head).contains(&applied))
        && tail.marks.vector.usable().is_some_and(|claimed| claimed <= seal.covered)
        && tail.marks.top >= head;
    tail.counted == seal.backlog && (sane || seal.unhealed)
}
