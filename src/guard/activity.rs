//! Who is using a palace, and what is pending in it: the parts that are behind the activity lock.

use std::collections::BTreeMap;

use super::clients::Clients;
use super::foreign::ForeignWriters;
use super::loads::Loads;
use super::segments::{Segments, Unreviewed};
use crate::chroma::catalogue::Collection;
use crate::chroma::{CollectionId, SegmentId};
use crate::sqlite::log_copy::Vetted;

pub struct Activity {
    pub flags: Flags,
    pub clients: Clients,
    pub loads: Loads,
    pub foreign: ForeignWriters,
    pub segments: Segments,
    pub unreviewed: Unreviewed,
    pub problems: Problems,
    /// For a watcher.
    pub log: Vetted,
}

impl Activity {
    pub fn new(loads: Loads) -> Self {
        let (flags, clients, foreign, segments, unreviewed, problems, log) = Default::default();
        Self { flags, clients, loads, foreign, segments, unreviewed, problems, log }
    }

    /// [`Unreviewed::note`], for a persist that is being made now.
    pub fn note_unreviewed(&mut self, segment: SegmentId, in_transaction: bool) -> bool {
        self.unreviewed.note(segment, self.clients.commits(), in_transaction)
    }
}

bitflags::bitflags! {
    #[derive(Default)]
    pub struct Flags: u16 {
        /// Chroma has loaded an index from it, under its present name.
        const LOADED = 1;
        /// It has been through an admission.
        const ADMITTED = 1 << 1;
        /// The admission at mount has not ended.
        const OPENING = 1 << 2;
        /// A rename's watermark may still have to be cleared.
        const RENAMING = 1 << 3;
        /// A slice of the queue is being folded into the index.
        const FOLDING = 1 << 4;
        /// The database file has been replaced or overwritten since the last admission.
        const REPLACED = 1 << 5;
        /// Something has been committed since the tables were last compared with the ledger.
        const UNCOMPARED = 1 << 6;
        /// The watcher is ending, and takes over nothing more.
        const LEAVING = 1 << 7;
        /// The watcher has taken over its purge ahead of an admission.
        const TAKEN_OVER = 1 << 8;
    }
}

/// What a lapse in a palace's protection is about. Each stands until what it is about works again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Problem {
    Collection(CollectionId),
    Ledger(CollectionId),
    Persist(SegmentId),
    Callers,
    OtherFiles,
    /// Under a watcher: an admission has failed, or has been put off for long.
    Unchecked,
    Background(&'static str),
}

#[derive(Default)]
pub struct Problems(BTreeMap<Problem, String>);

impl Problems {
    /// Notes a problem, or with `None` its end.
    pub fn report(&mut self, problem: Problem, text: Option<String>) {
        self.0.remove(&problem);
        self.0.extend(text.map(|text| (problem, text)));
    }

    /// Forgets those of other collections than these.
    pub fn keep_only(&mut self, collections: &[Collection]) {
        self.0.retain(|problem, _| match problem {
            Problem::Collection(id) | Problem::Ledger(id) => collections.iter().any(|live| live.id == *id),
            Problem::Persist(segment) => collections.iter().any(|live| live.segment == *segment),
            Problem::Callers | Problem::OtherFiles | Problem::Unchecked | Problem::Background(_) => true,
        });
    }

    pub fn has(&self, problem: Problem) -> bool {
        self.0.contains_key(&problem)
    }

    pub fn texts(&self) -> Vec<String> {
        self.0.values().cloned().collect()
    }
}
