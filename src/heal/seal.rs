//! What a collection looked like when it was last known to be whole.
//!
//! While the index files, the ledger and the end of the queue still match the seal, the guard has seen every
//! change. A seal is only a cache: a missing, old or damaged one costs a full diagnosis and nothing else.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::chroma::index::Fingerprint;
use crate::chroma::{CollectionId, SegmentId, SeqId};
use crate::ledger::Anchor;
use crate::os::disk::{self, Durability, Stamp};
use crate::os::removal::Scratch;
use crate::store::{State, StateDir, read_all, read_json};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seal {
    pub segment: SegmentId,
    #[serde(default)]
    pub dimension: Option<usize>,
    pub index: Fingerprint,
    /// Counts the indexes that have been published.
    pub generation: u64,
    /// The index holds every change up to here.
    pub covered: SeqId,
    /// The metadata segment's watermark.
    pub applied: SeqId,
    pub ledger: Option<Stamp>,
    /// The last queue row in the ledger, if the queue had any.
    pub anchor: Option<Anchor>,
    /// The queue rows above `covered` that are in the ledger.
    pub backlog: u64,
    /// No vector in the ledger was superseded before this time.
    pub superseded_since: Option<u64>,
    /// Drawers whose vector has no copy anywhere.
    pub lost: u64,
    /// Something is wrong, and was only reported.
    pub unhealed: bool,
    /// What is still wrong with the collection.
    #[serde(default)]
    pub fault: Option<String>,
    /// The disk had no room for the ledger, which lacks some rows up to `anchor`.
    #[serde(default)]
    pub unrecorded: bool,
}

impl Seal {
    fn path(state: &State, collection: CollectionId) -> PathBuf {
        state.path(StateDir::Seals).join(format!("{collection}.json"))
    }

    pub fn load(state: &State, collection: CollectionId) -> Option<Self> {
        read_json(&Self::path(state, collection)).ok()?
    }

    pub fn of_segment(state: &State, segment: SegmentId) -> Option<Self> {
        read_all(&state.path(StateDir::Seals)).ok()?.flatten().find(|seal: &Self| seal.segment == segment)
    }

    /// What was wrong with each collection when a guard last looked.
    pub fn faults(state: &State) -> Vec<String> {
        let dir = state.path(StateDir::Seals);
        read_all(&dir).into_iter().flatten().flatten().filter_map(|seal: Self| seal.fault).collect()
    }

    /// Removes the seals of other collections than these.
    pub fn keep_only(state: &State, collections: &[CollectionId]) -> io::Result<()> {
        let of = |name: &str| CollectionId::parse(name.strip_suffix(".json")?);
        let names = disk::names(&state.path(StateDir::Seals))?;
        let mut others = names.iter().filter(|name| of(name).is_some_and(|id| !collections.contains(&id)));
        others.try_for_each(|name| state.remove(StateDir::Seals, name, &Scratch))
    }

    pub fn store(&self, state: &State, collection: CollectionId) -> io::Result<()> {
        state.enter(StateDir::Seals)?;
        state.files().replace(&Self::path(state, collection), &serde_json::to_vec(self)?, Durability::Cached)
    }
}
