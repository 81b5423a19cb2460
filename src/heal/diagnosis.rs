//! What Chroma would make of a collection, compared with what it should. Making one changes nothing in the palace.

use std::cell::LazyCell;
use std::thread;

use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::evidence::{Evidence, Finding, Live, Source, Supplied};
use super::expected::ExpectedDrawer;
use super::numbering::{self, Numbering};
use super::{PalaceContext, RepairMode, Sharing};
use crate::chroma::catalogue::Collection;
use crate::chroma::index::{Files, Fingerprint, Health, Index};
use crate::chroma::queue::{self, Contents, Marks, Operation};
use crate::chroma::salvage::Salvage;
use crate::chroma::watermark::Watermark;
use crate::chroma::{Dialect, DrawerId, Flaw, SeqId, texts_agree, vector};
use crate::ledger::{Anchor, Content, History, Ledger, Reader, Scope};
use crate::os::crash;
use crate::os::window::Window;
use crate::snapshot::alarm::has_shrunk;
use crate::sqlite::Mode;
use crate::store::Overtaken;

/// What a new Chroma process would hold for a drawer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Served {
    FromIndex,
    FromQueue,
    Wrong,
    Missing,
}

pub struct Case {
    pub drawer: ExpectedDrawer,
    /// `None` if its vector has no copy anywhere.
    pub finding: Option<Finding>,
    pub served: Served,
    /// The index files hold the right vector.
    pub indexed: bool,
    /// The ledger's last version of it is this one.
    pub recorded: bool,
    /// It has its fields too, as far as they were compared.
    pub described: bool,
    /// It has no finding, and what the index holds for it may still be its vector. Nothing is gained by removing that.
    pub stays: bool,
}

pub struct Diagnosis {
    pub collection: Collection,
    pub sharing: Sharing,
    pub fingerprint: Fingerprint,
    pub flaw: Option<Flaw>,
    /// The catalogue's dimension is not that of the vectors, which `flaw` then says.
    pub contradicted: bool,
    /// Why the index's or the ledger's vectors could not be read.
    failure: Option<String>,
    pub marks: Marks,
    pub numbering: Numbering,
    pub evidence: Evidence,
    pub cases: Vec<Case>,
    /// Drawers in the index files that no longer exist.
    pub surplus: Vec<DrawerId>,
    /// How many drawers that do not exist a search could return, after the queue's replay.
    pub ghosts: usize,
    /// Drawers in the ledger that no longer exist.
    pub departed: Vec<DrawerId>,
    /// Rows that Chroma would fail on when it replays the queue.
    pub unreadable: usize,
    pub rows: Vec<SeqId>,
    /// Rows whose metadata Chroma would fail on.
    pub torn: Vec<SeqId>,
    /// The drawers that the queue has a deletion for.
    pub deleted: Vec<DrawerId>,
    pub anchor: Option<Anchor>,
}

impl Diagnosis {
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn make(
        context: &mut PalaceContext<'_>,
        collection: &Collection,
        repair: RepairMode,
        supplied: &Supplied,
    ) -> anyhow::Result<Self> {
        crash::point("before-diagnosis");
        let (dir, mode) = (context.segment_dir(collection.segment), repair.reading());
        let files = Files::open_readable(&dir)?;
        let fingerprint = files.fingerprint()?;
        let judged = collection.dimension.filter(|_| collection.unknown.is_none());
        let ledger = judged.map(|_| Ledger::of(&context.home, collection));
        let (contents, health, history) = thread::scope(|scope| {
            let unreadable = |error: std::io::Error| Health::Flawed(Flaw::Damaged(error.to_string()));
            let validate =
                move |files: &Files| judged.map(|known| files.validate(Some(known)).unwrap_or_else(unreadable));
            let read = || ledger.as_ref().map_or_else(|| Ok(History::default()), |file| file.read_remains(Scope::All));
            let health = thread::Builder::new().spawn_scoped(scope, {
                let files = &files;
                move || validate(files)
            })?;
            let history = thread::Builder::new().spawn_scoped(scope, read)?;
            anyhow::Ok((
                queue::contents(context.db, mode, collection, mode != Mode::Inspect)?,
                joined(health),
                joined(history)?,
            ))
        })?;
        let ledger = match ledger.filter(|_| repair.records()) {
            Some(ledger) => ledger.with_latest(history, &contents.changes)?,
            None => history,
        };
        let header = files.header().ok().and_then(Result::ok).filter(|header| header.count > 0);
        let on_disk = [header.map(|header| header.geometry.dimension), ledger.stated_dimension];
        let contradiction = judged.and_then(|stated| contradiction(stated, on_disk, &contents.changes));
        let mut failure = ledger.failure.clone();
        let health = match (health, &contradiction.clone().or(collection.unknown.clone())) {
            (_, Some(reason)) => Health::Flawed(Flaw::Unknown(reason.clone())),
            (Some(health), _) => health,
            (None, None) if contents.drawers.is_empty() => Health::Unflushed,
            (None, None) => Health::Flawed(Flaw::Unknown("it has drawers but no dimension".into())),
        };
        let (live, flaw) = match health {
            Health::Sound(index) => (Live::Sound(index), None),
            Health::Unflushed => (Live::Nothing, None),
            Health::Flawed(unknown @ Flaw::Unknown(_)) => (Live::Nothing, Some(unknown)),
            Health::Flawed(damage) => {
                let salvage = Files::open(&dir).or_else(|_| Files::open_readable(&dir))?;
                let unopened = salvage.failure().map(str::to_owned);
                match Salvage::read(salvage, collection.geometry()) {
                    Ok(salvage) => {
                        failure = failure.or(unopened);
                        (Live::Remains(Box::new(salvage)), Some(damage))
                    }
                    Err(error) => {
                        failure = Some(format!("the index cannot be read: {error:#}"));
                        (Live::Nothing, Some(damage))
                    }
                }
            }
        };
        let rows = || contents.changes.iter();
        let unbroken = ledger.anchor.is_some_and(|anchor| rows().any(|row| Anchor::of(row) == anchor));
        let mut diagnosis = Self {
            collection: collection.clone(),
            sharing: context.sharing,
            fingerprint,
            flaw,
            contradicted: contradiction.is_some(),
            failure,
            marks: contents.marks,
            numbering: numbering::judge(&contents),
            evidence: Evidence { space: collection.parameters.space, ledger, unbroken, live, copies: Vec::new() },
            cases: Vec::new(),
            surplus: Vec::new(),
            ghosts: 0,
            departed: Vec::new(),
            unreadable: 0,
            rows: rows().map(|row| row.seq).collect(),
            torn: rows().filter(|row| row.torn).map(|row| row.seq).collect(),
            deleted: rows().filter(|row| row.operation == Operation::Delete).map(|row| row.id.clone()).collect(),
            anchor: contents.changes.last().map(Anchor::of),
        };
        diagnosis.compare(context, &contents, supplied)?;
        // A link file that runs away goes on changing, and holds no vector.
        let is_runaway = context.sharing == Sharing::Shared && files.is_runaway();
        if Files::open_readable(&dir)?.fingerprint()? != fingerprint && !is_runaway {
            return Err(Overtaken.into());
        }
        Ok(diagnosis)
    }

    #[tracing::instrument(level = "debug", skip_all)]
    fn compare(&mut self, context: &PalaceContext<'_>, contents: &Contents, supplied: &Supplied) -> anyhow::Result<()> {
        let predates = |add: &_, updated| self.evidence.predates(add, updated, self.watermark().unwrap_or_default());
        let expected = super::expected::drawers(contents, &self.numbering, predates);
        let findings = self.evidence.gather(context, &self.collection, &expected, supplied)?;

        // With no index Chroma replays from the start, and so it will once a bad watermark is mended.
        let from = self.watermark().filter(|_| self.index().is_some()).unwrap_or_default();
        let replayed = queue::replay(&contents.changes, from, self.index());
        self.unreadable =
            contents.changes.iter().filter(|row| row.seq > from && row.operation == Operation::Unreadable).count();

        let readers = || (self.evidence.ledger.reader(), Window::default());
        let case = |windows: &mut (Reader<'_>, Window), (drawer, finding): (ExpectedDrawer, Option<Finding>)| {
            let replayed = replayed.get(&drawer.id).map(Option::as_ref);
            // The metadata ignores a second add of a drawer, but an index that lacks the drawer takes its vector.
            let second_add =
                || replayed.flatten().map(|vector| Finding { source: Source::Queue(vector.clone()), doubtful: true });
            self.examine(windows, drawer, finding.or_else(second_add), replayed)
        };
        let cases = expected.into_par_iter().zip(findings).map_init(readers, case).collect::<std::io::Result<_>>()?;
        self.cases = cases;
        self.find_leftovers(&replayed);
        Ok(())
    }

    /// Drawers that no longer exist. There are none where the cases account for all that the index or the ledger holds.
    fn find_leftovers(&mut self, replayed: &queue::Replayed) {
        let ids = LazyCell::new(|| self.cases.iter().map(|case| &*case.drawer.id).collect::<FxHashSet<_>>());
        let beyond = |held: Vec<&DrawerId>, accounts: fn(&Case) -> bool| {
            if held.len() == self.cases.iter().filter(|case| accounts(case)).count() {
                return Vec::new();
            }
            held.into_iter().filter(|id| !ids.contains(&***id)).cloned().collect()
        };
        let indexed = self.index().into_iter().flat_map(|index| index.metadata.ids.labels.keys());
        let queued = replayed.iter().filter(|(_, vector)| vector.is_some()).map(|(id, _)| id);
        let surplus: Vec<_> = beyond(indexed.collect(), |case| case.indexed);
        let departed = beyond(self.evidence.ledger.live().collect(), |case| case.recorded);
        let ghosts = surplus.iter().filter(|id| !replayed.contains_key(*id)).count()
            + beyond(queued.collect(), |case| case.served == Served::FromQueue).len();
        drop(ids);
        (self.surplus, self.departed, self.ghosts) = (surplus, departed, ghosts);
    }

    fn examine(
        &self,
        (on_ledger, on_index): &mut (Reader<'_>, Window),
        drawer: ExpectedDrawer,
        finding: Option<Finding>,
        replayed: Option<Option<&vector::Vector>>,
    ) -> std::io::Result<Case> {
        let evidence = &self.evidence;
        let slot = self.index().and_then(|index| Some((index, index.metadata.slot(&drawer.id)?)));
        let source = finding.as_ref().map(|finding| &finding.source);
        let from_files = matches!(source, Some(Source::Index)) && replayed.is_none();
        let right = match source.filter(|_| !from_files) {
            Some(Source::Ledger(place)) => Some(on_ledger.vector(*place)?),
            source => source.map(|source| evidence.vector(&drawer.id, source)).transpose()?,
        };
        let indexed = match (slot, &right) {
            (Some((index, slot)), Some(right)) => evidence.space.holds(&index.stored_through(on_index, slot)?, right),
            // Chroma multiplies a cosine vector by its stored length, so a lost length spoils it.
            (Some((index, slot)), None)
                if from_files && evidence.space.has_no_length(index.metadata.norms[slot as usize]) =>
            {
                evidence
                    .space
                    .holds(&index.stored_through(on_index, slot)?, &evidence.vector(&drawer.id, &Source::Index)?)
            }
            (slot, _) => slot.is_some() && from_files,
        };
        let served = match replayed {
            Some(Some(queued)) if right.as_ref().is_some_and(|right| vector::same(queued, right)) => Served::FromQueue,
            Some(Some(_)) => Served::Wrong,
            None if indexed => Served::FromIndex,
            None if slot.is_some() => Served::Wrong,
            Some(None) | None => Served::Missing,
        };
        let last = evidence
            .ledger
            .current(&drawer.id)
            .filter(|last| last.seq == drawer.seq && texts_agree(last.text, drawer.text));
        let last = last.filter(|last| !last.doubtful || finding.as_ref().is_some_and(|finding| finding.doubtful));
        let recorded = match (last.map(|last| last.content), source, &right) {
            (Some(Content::Hole), None, _) => true,
            (Some(Content::Vector(place)), Some(Source::Ledger(found)), _) => place == *found,
            (Some(Content::Vector(place)), _, Some(right)) => vector::same(&evidence.ledger.vector(place)?, right),
            _ => false,
        };
        let is_compared = drawer.fields.is_some() || !drawer.waiting.is_empty();
        let described = !is_compared
            || (recorded
                && on_ledger
                    .fields(evidence.ledger.versions(&drawer.id))?
                    .is_some_and(|fields| drawer.fields.is_none_or(|digest| digest == fields.digest())));
        let unexplained = slot.filter(|_| finding.is_none() && replayed.is_none());
        let held = unexplained.map(|(index, slot)| index.stored_through(on_index, slot)).transpose()?;
        let stays = held.is_some_and(|held| held.values.iter().all(|value| value.is_finite()));
        Ok(Case { drawer, finding, served, indexed, recorded, described, stays })
    }

    pub fn index(&self) -> Option<&Index> {
        if let Live::Sound(index) = &self.evidence.live { Some(index) } else { None }
    }

    /// The vector segment's watermark, if Chroma can use it and it does not lie beyond the last change.
    pub fn watermark(&self) -> Option<SeqId> {
        let is_needed = self.collection.dialect == Dialect::Python
            && self.index().is_some_and(|index| index.metadata.ids.needs_watermark);
        let usable = self.marks.vector.usable().filter(|_| !is_needed || self.marks.vector != Watermark::Absent);
        usable.filter(|seq| *seq <= self.numbering.head && !self.numbering.restarted)
    }

    /// Whether it has ever been written to, and is in a format that palacefs knows.
    pub fn is_healable(&self) -> bool {
        self.collection.dimension.is_some() && !matches!(self.flaw, Some(Flaw::Unknown(_)))
    }

    /// The drawers that have a vector somewhere, with where.
    pub fn found(&self) -> impl Iterator<Item = (&Case, &Source)> {
        self.cases.iter().filter_map(|case| Some((case, &case.finding.as_ref()?.source)))
    }

    /// Those of them whose vector the index files lack.
    pub fn unindexed(&self) -> impl Iterator<Item = (&Case, &Source)> {
        self.found().filter(|(case, _)| !case.indexed)
    }

    /// The drawers that belong in a new index.
    pub fn members(&self) -> impl Iterator<Item = &Case> {
        self.cases.iter().filter(|case| case.finding.is_some() || case.stays)
    }

    /// Whether the tables have what a queue row said.
    pub fn is_applied(&self, row: SeqId) -> bool {
        row <= self.numbering.applied && !self.numbering.restarted
    }

    /// Whether so many of the ledger's drawers are missing from the database that it may be an accident.
    pub fn has_mass_departure(&self) -> bool {
        let known = self.evidence.ledger.live().count() as u64;
        !self.departed.is_empty()
            && (known == self.departed.len() as u64 || has_shrunk(known, known - self.departed.len() as u64))
    }

    /// Why nothing may be changed: a file that could not be read may have what no other copy has.
    pub fn obstacle(&self) -> Option<String> {
        let is_open = |case: &&Case| case.finding.as_ref().is_none_or(|finding| finding.doubtful);
        let (failure, open) = (self.failure.as_ref()?, self.cases.iter().filter(is_open).count());
        (open > 0).then(|| format!("{failure}, and {open} vectors have no other sure copy; try again, or move the file out of the palace to heal without it"))
    }

    pub fn lost(&self) -> impl Iterator<Item = &Case> {
        self.cases.iter().filter(|case| case.finding.is_none())
    }

    /// What must leave the index files: drawers that are gone, and bytes that are no vector.
    pub fn removals(&self) -> impl Iterator<Item = &DrawerId> {
        let unfit = self.lost().filter(|case| !case.stays).map(|case| &case.drawer.id);
        self.surplus.iter().chain(unfit.filter(|id| self.index().is_some_and(|index| index.has(id))))
    }
}

/// Why the catalogue's dimension cannot be believed: it has no more of the index, the ledger and the queue on its side
/// than against it.
fn contradiction(stated: usize, on_disk: [Option<usize>; 2], rows: &[queue::Change]) -> Option<String> {
    let mut queued = rows.iter().filter_map(|row| row.dimension);
    let queued = queued.next().filter(|first| queued.all(|other| other == *first));
    let (agreeing, others): (Vec<_>, Vec<_>) =
        on_disk.into_iter().chain([queued]).flatten().partition(|found| *found == stated);
    let found = others.first().filter(|_| others.len() >= agreeing.len())?;
    Some(format!(
        "the database gives the collection {stated} dimensions, and its vectors have {found}; correct collections.dimension, or restore a snapshot"
    ))
}

fn joined<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
