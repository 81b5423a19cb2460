//! The queue rows that are committed and not yet in the ledger, read from the covered database at each commit.
//!
//! The ledger gets rows a moment later, many at a time, by SQL that may have to wait. These copies are for when the rows
//! are gone by then: the ledger gets them before the commit or the call that destroys them is answered.
//!
//! A commit is read while it is being synced. If its writer is killed just then, it is rolled back, and others get its numbers.

use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::chroma::catalogue::{self, Collection};
use crate::chroma::queue::{self, Change, Latest};
use crate::chroma::{CollectionId, Dialect, SeqId};
use crate::heal::redo::Setback;
use crate::ledger::{Anchor, Home, Ledger, catalogues};
use crate::sqlite::{Follower, Mode, Row};

/// More bytes than this go to the ledger at once.
const ROOM: usize = 64 << 20;

/// A collection's rows since the last that the ledger has, with none left out.
struct Chain {
    collection: Collection,
    /// `None` for a collection that had no row yet.
    after: Option<Anchor>,
    rows: Vec<Change>,
    /// How many of them the last look added.
    unconfirmed: usize,
}

impl Chain {
    fn new(collection: Collection, after: Option<Anchor>) -> Self {
        Self { collection, after, rows: Vec::new(), unconfirmed: 0 }
    }

    fn tip(&self) -> Option<Anchor> {
        self.rows.last().map(Anchor::of).or(self.after)
    }

    fn confirmed(&self) -> usize {
        self.rows.len().saturating_sub(self.unconfirmed)
    }

    fn confirmed_tip(&self) -> Option<Anchor> {
        self.rows[..self.confirmed()].last().map(Anchor::of).or(self.after)
    }

    /// Drops the last look's rows if the queue is as if they had never been. `rows` are those that it has now.
    fn take_back(&mut self, latest: &Latest, rows: &[Change]) -> bool {
        let Some(first) = self.rows.get(self.confirmed()).map(|row| row.seq) else { return false };
        let is_unapplied = latest.applied(&self.collection).is_none_or(|applied| applied < first);
        let is_rolled_back = !self.reaches(self.tip(), latest, rows)
            && self.reaches(self.confirmed_tip(), latest, rows)
            && (is_unapplied || rows.iter().any(|row| row.seq == first));
        is_rolled_back.then(|| self.rows.truncate(self.confirmed())).is_some()
    }

    fn reaches(&self, tip: Option<Anchor>, latest: &Latest, rows: &[Change]) -> bool {
        tip.map_or_else(|| latest.lists(self.collection.id), |tip| rows.iter().any(|row| Anchor::of(row) == tip))
    }

    /// Adds the rows after its tip. False if they do not follow on from it.
    fn extend(&mut self, latest: &Latest, mut rows: Vec<Change>) -> bool {
        let (tip, has_tip) = (self.tip(), self.reaches(self.tip(), latest, &rows));
        rows.retain(|row| tip.is_none_or(|tip| row.seq > tip.seq));
        let follows = has_tip && rows.iter().all(Change::is_whole);
        self.unconfirmed = if follows { rows.len() } else { 0 };
        self.rows.extend(rows.into_iter().filter(|_| follows));
        follows
    }

    fn size(&self) -> usize {
        self.rows.iter().map(|row| row.metadata.len() + 4 * row.dimension.unwrap_or(0) + 200).sum()
    }

    fn save(&mut self, home: &dyn Fn() -> anyhow::Result<Home>) -> anyhow::Result<()> {
        if !self.rows.is_empty() {
            let ledger = Ledger::of(&home()?, &self.collection);
            ledger.follow(self.after, &self.rows).or_else(|_| ledger.follow(self.after, &self.rows))?;
            (self.after, self.rows) = (self.tip(), Vec::new());
        }
        Ok(())
    }
}

/// Which rows to save.
#[derive(Clone, Copy)]
pub enum Chains {
    All,
    Of(CollectionId),
    /// Those that no later row can follow, as after a drop.
    Ended,
}

#[derive(Default)]
pub struct RecentRows {
    /// The chains have every row up to here, even if the last commit is rolled back.
    cursor: Option<SeqId>,
    /// The end of the queue at the last look.
    top: Option<SeqId>,
    /// The `collections` table at the last look.
    listing: Vec<Row>,
    /// Each with its metadata watermark at the last look.
    collections: Vec<(Collection, Option<SeqId>)>,
    chains: FxHashMap<CollectionId, Chain>,
    /// Those that have ended while the ledger could not take them.
    unsaved: Vec<Chain>,
    /// Those that [`Self::take_missed`] has given out since they last had a chain.
    missed: FxHashSet<CollectionId>,
    follower: Follower,
}

impl RecentRows {
    /// The ledger has the collection's rows up to `anchor`.
    pub fn secured(&mut self, collection: &Collection, anchor: Option<Anchor>) {
        self.missed.remove(&collection.id);
        self.unsaved.retain(|chain| chain.collection.id != collection.id);
        let Some(anchor) = anchor else { return };
        let chain = self.chains.get_mut(&collection.id);
        match chain.map(|chain| (chain.rows.iter().position(|row| Anchor::of(row) == anchor), chain)) {
            Some((Some(at), chain)) => {
                (chain.collection, chain.after) = (collection.clone(), Some(anchor));
                chain.rows = chain.rows.split_off(at + 1);
            }
            Some((None, chain)) if chain.after == Some(anchor) => {}
            _ => {
                self.cursor = Some(self.cursor.map_or(anchor.seq, |cursor| cursor.min(anchor.seq)));
                self.chains.insert(collection.id, Chain::new(collection.clone(), Some(anchor)));
            }
        }
    }

    /// Reads what a commit has added to `database`, whose writer is standing still, and saves what it has removed.
    /// `note` is given each watermark that it has set back.
    pub fn look(
        &mut self,
        database: &Path,
        home: &dyn Fn() -> anyhow::Result<Home>,
        note: &dyn Fn(Setback) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut follower = std::mem::take(&mut self.follower);
        let db = &mut follower.look(database);
        let tips = self.chains.values().flat_map(|chain| [chain.tip(), chain.confirmed_tip()]);
        let tips: Vec<_> = tips.flatten().map(|tip| tip.seq).collect();
        let latest = queue::latest(db, self.cursor.unwrap_or(SeqId(i64::MAX.cast_unsigned())), &tips)?;
        if latest.collections != self.listing {
            self.list(catalogue::read(db, Mode::Inspect)?.known()?);
            let home = home()?;
            if home.is_linked() {
                catalogues::record(&home, db, Mode::Inspect, database)?;
            }
            self.listing.clone_from(&latest.collections);
        }
        self.follower = follower;
        let mut outcome = Ok(());
        for (collection, applied) in self.collections.iter_mut().filter(|(one, _)| one.dialect == Dialect::Rust) {
            let marks = std::mem::replace(applied, latest.applied(collection)).zip(*applied);
            if let Some((from, to)) = marks.filter(|(from, to)| to < from) {
                outcome = outcome.and(note(Setback { collection: collection.id, from, to, top: latest.top }));
            }
        }
        let mut was_rolled_back = false;
        let mut is_broken = |chain: &mut Chain| {
            let rows: Vec<_> = latest.changes(&chain.collection).collect();
            was_rolled_back |= chain.take_back(&latest, &rows);
            !chain.extend(&latest, rows) || chain.size() > ROOM
        };
        let broken: Vec<_> = self.chains.extract_if(|_, chain| is_broken(chain)).collect();
        let confirmed = self.top.replace(latest.top).filter(|_| !was_rolled_back).or(self.cursor);
        self.cursor = Some(confirmed.map_or(latest.top, |confirmed| confirmed.min(latest.top)));
        for (_, mut chain) in broken {
            outcome = outcome.and(chain.save(home));
            self.unsaved.extend((!chain.rows.is_empty() && chain.size() <= ROOM).then_some(chain));
        }
        outcome
    }

    fn list(&mut self, collections: Vec<Collection>) {
        let applied = |id| self.collections.iter().find(|(known, _)| known.id == id).and_then(|(_, applied)| *applied);
        self.collections = collections.iter().map(|one| (one.clone(), applied(one.id))).collect();
        for collection in collections {
            match self.chains.get_mut(&collection.id) {
                Some(chain) => chain.collection = collection,
                // Chroma 0.6 can purge a collection's first rows before it commits them.
                None if collection.dimension.is_none() && collection.dialect == Dialect::Rust => {
                    self.chains.insert(collection.id, Chain::new(collection, None));
                }
                None => {}
            }
        }
    }

    /// The collections of Chroma 0.6 that have rows which no look has seen.
    pub fn take_missed(&mut self) -> Vec<Collection> {
        let written =
            self.collections.iter().filter(|(one, _)| one.dialect == Dialect::Python && one.dimension.is_some());
        let missed = written.filter(|(one, _)| !self.chains.contains_key(&one.id) && self.missed.insert(one.id));
        missed.map(|(one, _)| one.clone()).collect()
    }

    /// Has the next commit give it out again.
    pub fn miss_again(&mut self, collection: CollectionId) {
        self.missed.remove(&collection);
    }

    /// Lets go of the database's file.
    pub fn rest(&mut self) {
        self.follower = Follower::default();
    }

    pub fn has_ended(&self) -> bool {
        !self.unsaved.is_empty()
    }

    /// About how many bytes the ledger needs for a collection's rows.
    pub fn size(&self, collection: CollectionId) -> u64 {
        let chains = self.unsaved.iter().chain(self.chains.values());
        chains.filter(|chain| chain.collection.id == collection).map(|chain| chain.size() as u64).sum()
    }

    /// Gives the ledger the rows that it lacks.
    pub fn save(&mut self, which: Chains, home: &dyn Fn() -> anyhow::Result<Home>) -> anyhow::Result<()> {
        let growing = self.chains.values_mut().filter(|_| !matches!(which, Chains::Ended));
        let is_wanted = |chain: &&mut Chain| !matches!(which, Chains::Of(id) if id != chain.collection.id);
        let chains = self.unsaved.iter_mut().chain(growing).filter(is_wanted);
        let outcome = chains.map(|chain| chain.save(home)).fold(Ok(()), Result::and);
        self.unsaved.retain(|chain| !chain.rows.is_empty());
        outcome
    }
}
