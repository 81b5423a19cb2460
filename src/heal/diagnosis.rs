//! What Chroma would make of a collection, compared with what it should. Making one changes nothing.

use std::cell::LazyCell;
use std::thread;

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Site;
use super::evidence::{Evidence, Finding, Live, Source, Supplied};
use super::numbering::{self, Numbering};
use super::wanted::{Wanted, wanted};
use crate::chroma::catalogue::Collection;
use crate::chroma::index::{Files, Fingerprint, Health, Index};
use crate::chroma::queue::{self, Contents, Marks, Operation};
use crate::chroma::salvage::Salvage;
use crate::chroma::{DrawerId, Flaw, SeqId, vector};
use crate::ledger::{Anchor, Content, History, Ledger};
use crate::sqlite::Mode;
use crate::state::draft::Overtaken;
use crate::system::window::Window;

/// What a new Chroma process would hold for a drawer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Served {
    FromIndex,
    FromQueue,
    Wrong,
    Missing,
}

pub struct Case {
    pub drawer: Wanted,
    /// `None` if its vector has no copy anywhere.
    pub finding: Option<Finding>,
    pub served: Served,
    /// The index files hold the right vector.
    pub indexed: bool,
    /// The ledger's last version of it is this one.
    pub recorded: bool,
}

pub struct Diagnosis {
    pub collection: Collection,
    pub fingerprint: Fingerprint,
    pub flaw: Option<Flaw>,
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
    pub anchor: Option<Anchor>,
}

impl Diagnosis {
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn make(site: &mut Site<'_>, collection: &Collection, mode: Mode, supplied: &Supplied) -> anyhow::Result<Self> {
        let dir = site.segment_dir(collection.segment);
        let files = Files::open(&dir)?;
        let fingerprint = files.fingerprint()?;
        let judged = collection.dimension.filter(|_| collection.unknown.is_none());
        let ledger = judged.map(|dimension| Ledger::new(&site.state, collection.id, dimension));
        let (contents, health, ledger) = thread::scope(|scope| {
            let validate = || judged.map(|dimension| files.validate(Some(dimension))).transpose();
            let read = || ledger.map_or_else(|| Ok(History::default()), |ledger| ledger.read());
            let health = thread::Builder::new().spawn_scoped(scope, validate)?;
            let ledger = thread::Builder::new().spawn_scoped(scope, read)?;
            anyhow::Ok((queue::contents(site.db, mode, collection)?, joined(health)?, joined(ledger)?))
        })?;
        let health = match (health, &collection.unknown) {
            (Some(health), _) => health,
            (None, Some(reason)) => Health::Flawed(Flaw::Unknown(reason.clone())),
            (None, None) if contents.drawers.is_empty() => Health::Unflushed,
            (None, None) => Health::Flawed(Flaw::Unknown("it has drawers but no dimension".into())),
        };
        let (live, flaw) = match health {
            Health::Sound(index) => (Live::Sound(index), None),
            Health::Unflushed => (Live::Nothing, None),
            Health::Flawed(unknown @ Flaw::Unknown(_)) => (Live::Nothing, Some(unknown)),
            Health::Flawed(damage) => {
                (Live::Remains(Box::new(Salvage::read(files, collection.geometry())?)), Some(damage))
            }
        };
        let unbroken = ledger.anchor.is_some_and(|anchor| contents.changes.iter().any(|row| Anchor::of(row) == anchor));
        let mut diagnosis = Self {
            collection: collection.clone(),
            fingerprint,
            flaw,
            marks: contents.marks,
            numbering: numbering::judge(&contents),
            evidence: Evidence { space: collection.parameters.space, ledger, unbroken, live, copies: Vec::new() },
            cases: Vec::new(),
            surplus: Vec::new(),
            ghosts: 0,
            departed: Vec::new(),
            unreadable: 0,
            rows: contents.changes.iter().map(|row| row.seq).collect(),
            anchor: contents.changes.last().map(Anchor::of),
        };
        diagnosis.compare(site, &contents, supplied)?;
        if Files::open(&dir)?.fingerprint()? != fingerprint {
            return Err(Overtaken.into());
        }
        Ok(diagnosis)
    }

    #[tracing::instrument(level = "debug", skip_all)]
    fn compare(&mut self, site: &Site<'_>, contents: &Contents, supplied: &Supplied) -> anyhow::Result<()> {
        let evidence = &self.evidence;
        let known = |id: &str| {
            evidence.live.has(id) || evidence.ledger.current(id).is_some_and(|last| last.content != Content::Deleted)
        };
        let wanted = wanted(contents, &self.numbering, known);
        let findings = self.evidence.gather(site, &self.collection, &wanted, supplied)?;

        // With no index Chroma replays from the start, and so it will once a bad watermark is mended.
        let from = self.watermark().filter(|_| self.index().is_some()).unwrap_or_default();
        let replayed = queue::replay(&contents.changes, from, |id| {
            self.index().is_some_and(|index| index.outline.slot(id).is_some())
        });
        self.unreadable =
            contents.changes.iter().filter(|row| row.seq > from && row.operation == Operation::Unreadable).count();

        let case = |windows: &mut [Window; 2], (drawer, finding): (Wanted, Option<Finding>)| {
            let replayed = replayed.get(&drawer.id).map(Option::as_ref);
            // The metadata ignores a second add of a drawer, but an index that lacks the drawer takes its vector.
            let second_add =
                || replayed.flatten().map(|vector| Finding { source: Source::Queue(vector.clone()), doubtful: true });
            self.examine(windows, drawer, finding.or_else(second_add), replayed)
        };
        self.cases =
            wanted.into_par_iter().zip(findings).map_init(Default::default, case).collect::<std::io::Result<_>>()?;
        self.find_leftovers(&replayed);
        Ok(())
    }

    /// Drawers that no longer exist. There are none where the cases account for all that the index or the ledger holds.
    fn find_leftovers(&mut self, replayed: &FxHashMap<DrawerId, Option<vector::Vector>>) {
        let ids = LazyCell::new(|| self.cases.iter().map(|case| &*case.drawer.id).collect::<FxHashSet<_>>());
        let beyond = |held: Vec<&DrawerId>, accounts: fn(&Case) -> bool| {
            if held.len() == self.cases.iter().filter(|case| accounts(case)).count() {
                return Vec::new();
            }
            held.into_iter().filter(|id| !ids.contains(&***id)).cloned().collect()
        };
        let indexed = self.index().into_iter().flat_map(|index| index.outline.ids.labels.keys());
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
        [on_ledger, on_index]: &mut [Window; 2],
        drawer: Wanted,
        finding: Option<Finding>,
        replayed: Option<Option<&vector::Vector>>,
    ) -> std::io::Result<Case> {
        let evidence = &self.evidence;
        let slot = self.index().and_then(|index| Some((index, index.outline.slot(&drawer.id)?)));
        let source = finding.as_ref().map(|finding| &finding.source);
        let from_files = matches!(source, Some(Source::Index)) && replayed.is_none();
        let right = match source.filter(|_| !from_files) {
            Some(Source::Ledger(place)) => Some(evidence.ledger.vector_through(on_ledger, *place)?),
            source => source.map(|source| evidence.vector(&drawer.id, source)).transpose()?,
        };
        let indexed = match (slot, &right) {
            (Some((index, slot)), Some(right)) => evidence.space.holds(&index.stored_through(on_index, slot)?, right),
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
            .filter(|last| last.seq == drawer.seq && super::wanted::texts_agree(last.text, drawer.text));
        let last = last.filter(|last| !last.doubtful || finding.as_ref().is_some_and(|finding| finding.doubtful));
        let recorded = match (last.map(|last| last.content), source, &right) {
            (Some(Content::Hole), None, _) => true,
            (Some(Content::Vector(place)), Some(Source::Ledger(found)), _) => place == *found,
            (Some(Content::Vector(place)), _, Some(right)) => vector::same(&evidence.ledger.vector(place)?, right),
            _ => false,
        };
        Ok(Case { drawer, finding, served, indexed, recorded })
    }

    pub fn index(&self) -> Option<&Index> {
        if let Live::Sound(index) = &self.evidence.live { Some(index) } else { None }
    }

    /// The vector segment's watermark, if Chroma can use it and it does not lie beyond the last change.
    pub fn watermark(&self) -> Option<SeqId> {
        self.marks.vector.usable().filter(|seq| *seq <= self.numbering.head && !self.numbering.restarted)
    }

    /// Whether it has ever been written to, and is in a format that palacefs knows.
    pub fn is_treatable(&self) -> bool {
        self.collection.dimension.is_some() && !matches!(self.flaw, Some(Flaw::Unknown(_)))
    }

    /// The drawers that have a vector somewhere, with where.
    pub fn found(&self) -> impl Iterator<Item = (&Case, &Source)> {
        self.cases.iter().filter_map(|case| Some((case, &case.finding.as_ref()?.source)))
    }

    pub fn lost(&self) -> impl Iterator<Item = &Case> {
        self.cases.iter().filter(|case| case.finding.is_none())
    }

    /// What must leave the index files: drawers that are gone, and bytes that are no vector.
    pub fn removals(&self) -> impl Iterator<Item = &DrawerId> {
        self.surplus.iter().chain(self.lost().filter(|case| case.served == Served::Wrong).map(|case| &case.drawer.id))
    }
}

fn joined<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
