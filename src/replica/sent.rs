//! What a ledger knows of its branch in one replica.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::manifest::{BranchId, Manifest};
use crate::ledger::export::Source;
use crate::os::disk::Stamp;
use crate::os::file::Identity;

/// One of the ledger's files, as it was when it was sent.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SentFile {
    pub stamp: Stamp,
    pub identity: Identity,
    pub ancestor: Identity,
    /// It had damage by then.
    #[serde(default)]
    pub is_damaged: bool,
}

impl SentFile {
    pub fn of(source: &Source, is_damaged: bool) -> Self {
        Self { stamp: source.stamp, identity: source.identity, ancestor: source.ancestor, is_damaged }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Sent {
    /// The id of the replica's label.
    pub replica: String,
    /// For when the replica has been removed.
    #[serde(default)]
    pub url: String,
    pub branch: Option<BranchId>,
    /// The last that the store has taken.
    pub manifest: Manifest,
    pub files: BTreeMap<String, SentFile>,
    /// The same two for a manifest that the store may or may not have taken.
    #[serde(default)]
    pub pending: Option<(Manifest, BTreeMap<String, SentFile>)>,
    /// Of its objects, as the store has listed them.
    pub sizes: BTreeMap<String, u64>,
    /// Objects that were found missing or damaged, and are to be sent again.
    pub lost: BTreeSet<String>,
    /// Set from the start of an attempt until one has ended with all sent, and all that is outdated deleted.
    pub behind_since: Option<u64>,
    /// Why the last attempt has failed.
    pub error: Option<String>,
}

impl Sent {
    /// Whether the replica has a ledger whose files have these stamps, and nothing else.
    pub fn covers(&self, stamps: &BTreeMap<String, Stamp>) -> bool {
        self.behind_since.is_none()
            && self.manifest.number > 0
            && self.files.iter().map(|(name, file)| (name, &file.stamp)).eq(stamps)
    }
}
