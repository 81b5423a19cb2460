//! What is known of a palace's segments without looking at the disk.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::chroma::Dialect;
use crate::chroma::SegmentId;
use crate::chroma::catalogue::Collection;
use crate::chroma::index::Fingerprint;
use crate::chroma::names;
use crate::heal::seal::Seal;

#[derive(Default)]
pub struct Segments {
    /// `None` for one in a format that palacefs does not know, which is passed through.
    seals: FxHashMap<SegmentId, Option<Seal>>,
    /// Written to by another program. File times alone are too coarse to show that on older kernels.
    tampered: FxHashSet<SegmentId>,
    unknown_schema: bool,
    dialect: Option<Dialect>,
}

impl Segments {
    /// Takes note of the catalogue. `None` is one in a schema that palacefs does not know.
    pub fn list(&mut self, collections: Option<&[Collection]>) {
        let live = collections.unwrap_or_default();
        (self.unknown_schema, self.dialect) = (collections.is_none(), live.first().map(|first| first.dialect));
        self.seals.retain(|segment, _| live.iter().any(|live| live.segment == *segment));
    }

    pub fn seal(&mut self, segment: SegmentId, seal: Option<Seal>) {
        self.seals.insert(segment, seal);
    }

    /// Forgets all about a segment that is about to be diagnosed. Returns whether it had been tampered with.
    pub fn unseal(&mut self, segment: SegmentId) -> bool {
        self.seals.remove(&segment);
        self.tampered.remove(&segment)
    }

    pub fn tamper(&mut self, segment: SegmentId) {
        self.tampered.insert(segment);
    }

    /// Has those diagnosed again that lack vectors, and that one of these other directories may now have them for.
    pub fn doubt_losses(&mut self, directories: &BTreeSet<String>) {
        let is_source = |name: &String, segment| names::comes_from(name, segment) && *name != segment.to_string();
        let lacking = self.seals.values().flatten().filter(|seal| seal.lost > 0).map(|seal| seal.segment);
        self.tampered.extend(lacking.filter(|segment| directories.iter().any(|name| is_source(name, *segment))));
    }

    pub fn is_tampered(&self, segment: SegmentId) -> bool {
        self.tampered.contains(&segment)
    }

    /// The seal of these files, if they are the ones that were sealed.
    pub fn sealed(&self, segment: SegmentId, found: &Fingerprint) -> Option<&Seal> {
        self.seals.get(&segment)?.as_ref().filter(|seal| seal.index == *found && !self.is_tampered(segment))
    }

    /// Those that have been diagnosed.
    pub fn known(&self) -> impl Iterator<Item = SegmentId> {
        self.seals.keys().copied()
    }

    pub fn is_unknown(&self, segment: SegmentId) -> bool {
        self.unknown_schema || self.seals.get(&segment) == Some(&None)
    }

    /// Whether the palace is that of Chroma 0.6, which persists inside its transactions.
    pub fn is_python(&self) -> bool {
        self.dialect == Some(Dialect::Python)
    }
}

/// Persists whose queue rows the guard never saw. Until a diagnosis, the index has the only copy of their vectors.
#[derive(Default)]
pub struct Unreviewed {
    /// Each with the number of commits before the first such persist.
    segments: FxHashMap<SegmentId, u64>,
    /// How many came inside a transaction that may still be open.
    uncommitted: u32,
}

impl Unreviewed {
    /// Notes a persist after this many `commits`. Returns whether an earlier one has been committed since.
    pub fn note(&mut self, segment: SegmentId, commits: u64, in_transaction: bool) -> bool {
        self.uncommitted += u32::from(in_transaction);
        *self.segments.entry(segment).or_insert(commits) < commits
    }

    /// Takes a segment off the list. After a failed diagnosis, [`Self::put_back`] gets the result.
    pub fn take(&mut self, segment: SegmentId) -> Option<u64> {
        self.segments.remove(&segment)
    }

    pub fn put_back(&mut self, segment: SegmentId, taken: Option<u64>) {
        self.segments.extend(taken.map(|commits| (segment, commits)));
    }

    pub fn segments(&self) -> Vec<SegmentId> {
        self.segments.keys().copied().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    pub fn uncommitted(&self) -> u32 {
        self.uncommitted
    }

    /// The transactions of this many have ended. Returns whether those were all.
    pub fn commit(&mut self, persists: u32) -> bool {
        self.uncommitted -= persists;
        self.uncommitted == 0
    }
}
