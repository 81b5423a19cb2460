//! The queue rows that are committed and not yet in the ledger, read from the covered database at each commit.
//!
//! The ledger gets rows a moment later, many at a time, by SQL that may have to wait. These copies are for when the rows
//! are gone by then: the ledger gets them before the commit or the call that destroys them is answered.

use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::chroma::catalogue::{self, Collection};
use crate::chroma::queue::{self, Change};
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
}

impl Chain {
    fn tip(&self) -> Option<Anchor> {
        self.rows.last().map(Anchor::of).or(self.after)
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
    /// The chains have every row up to here.
    cursor: Option<SeqId>,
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
        let mut rows = match chain.map(|chain| (chain.rows.iter().position(|row| Anchor::of(row) == anchor), chain)) {
            Some((Some(at), chain)) => chain.rows.split_off(at + 1),
            Some((None, chain)) if chain.after == Some(anchor) => return,
            _ => {
                self.cursor = Some(self.cursor.map_or(anchor.seq, |cursor| cursor.min(anchor.seq)));
                Vec::new()
            }
        };
        rows.shrink_to_fit();
        self.chains.insert(collection.id, Chain { collection: collection.clone(), after: Some(anchor), rows });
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
        let tips: Vec<_> = self.chains.values().filter_map(Chain::tip).map(|tip| tip.seq).collect();
        let latest = queue::latest(db, self.cursor.unwrap_or(SeqId(i64::MAX.cast_unsigned())), &tips)?;
        if latest.collections != self.listing {
            self.list(catalogue::read(db, Mode::Inspect)?.known()?);
            let home = home()?;
            if home.is_linked() {
                catalogues::record(&home, db, Mode::Inspect, database)?;
            }
            self.listing.clone_from(&latest.collections);
        }
        (self.cursor, self.follower) = (Some(latest.top), follower);
        let mut outcome = Ok(());
        for (collection, applied) in self.collections.iter_mut().filter(|(one, _)| one.dialect == Dialect::Rust) {
            let marks = std::mem::replace(applied, latest.applied(collection)).zip(*applied);
            if let Some((from, to)) = marks.filter(|(from, to)| to < from) {
                outcome = outcome.and(note(Setback { collection: collection.id, from, to, top: latest.top }));
            }
        }
        let is_broken = |chain: &mut Chain| {
            let (mut rows, tip) = (latest.changes(&chain.collection).peekable(), chain.tip());
            let mut has_tip = tip.is_none() && latest.lists(chain.collection.id);
            while let Some(row) = rows.next_if(|row| tip.is_some_and(|tip| row.seq <= tip.seq)) {
                has_tip |= Some(Anchor::of(&row)) == tip;
            }
            let rows: Vec<_> = rows.collect();
            let follows = has_tip && rows.iter().all(Change::is_whole);
            chain.rows.extend(rows.into_iter().filter(|_| follows));
            !follows || chain.size() > ROOM
        };
        let broken: Vec<_> = self.chains.extract_if(|_, chain| is_broken(chain)).collect();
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
                    self.chains.insert(collection.id, Chain { collection, after: None, rows: Vec::new() });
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
