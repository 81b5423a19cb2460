//! Who is using a palace, and what is pending in it: the parts that are behind the activity lock.

use std::collections::BTreeMap;

use super::clients::Clients;
use super::foreign::ForeignWriters;
use super::loads::Loads;
use super::segments::{Segments, Unreviewed};
use crate::chroma::catalogue::Collection;
use crate::chroma::{CollectionId, SegmentId};

pub struct Activity {
    pub flags: Flags,
    pub clients: Clients,
    pub loads: Loads,
    pub foreign: ForeignWriters,
    pub segments: Segments,
    pub unreviewed: Unreviewed,
    pub problems: Problems,
}

impl Activity {
    pub fn new(loads: Loads) -> Self {
        let (flags, clients, foreign, segments, unreviewed, problems) = Default::default();
        Self { flags, clients, loads, foreign, segments, unreviewed, problems }
    }

    /// [`Unreviewed::note`], for a persist that is being made now.
    pub fn note_unreviewed(&mut self, segment: SegmentId, in_transaction: bool) -> bool {
        self.unreviewed.note(segment, self.clients.commits(), in_transaction)
    }
}

#[derive(Clone, Copy)]
pub enum Flag {
    /// Chroma has loaded an index from it, under its present name.
    Loaded,
    /// It has been through an admission.
    Admitted,
    /// The admission at mount has not ended.
    Opening,
    /// A rename's watermark may still have to be cleared.
    Renaming,
    /// A slice of the queue is being folded into the index.
    Folding,
    /// The database file has been replaced or overwritten since the last admission.
    Replaced,
}

#[derive(Default)]
pub struct Flags([bool; 6]);

impl Flags {
    pub fn set(&mut self, flag: Flag, holds: bool) {
        self.0[flag as usize] = holds;
    }

    pub fn any(&self, flags: &[Flag]) -> bool {
        flags.iter().any(|flag| self.0[*flag as usize])
    }
}

/// What a lapse in a palace's protection is about. Each stands until what it is about works again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Problem {
    Collection(CollectionId),
    Ledger(CollectionId),
    Persist(SegmentId),
    Callers,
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
            Problem::Callers | Problem::Background(_) => true,
        });
    }

    pub fn texts(&self) -> Vec<String> {
        self.0.values().cloned().collect()
    }
}
