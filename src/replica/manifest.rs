//! What a branch held at one moment, and the names of its objects.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::key;
use crate::ledger::export;
use crate::store::TooNew;

pub const BRANCHES: &str = "branches";
/// No part is longer.
pub const PART_LEN: u64 = 8 << 20;
/// A part, and a manifest of as much again.
pub const OBJECT_LEN: u64 = 2 * PART_LEN;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display)]
pub struct BranchId(String);

impl BranchId {
    pub fn generate() -> anyhow::Result<Self> {
        Ok(Self(format!("{:016x}", getrandom::u64()?)))
    }

    /// Of the branch that has an object.
    pub fn of(object: &str) -> Option<Self> {
        let (id, _) = object.strip_prefix(BRANCHES)?.strip_prefix('/')?.split_once('/')?;
        (id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| Self(id.into()))
    }

    pub fn dir(&self) -> String {
        format!("{BRANCHES}/{self}")
    }

    /// A copy of the latest manifest, by which the loss of that is noticed.
    pub fn head(&self) -> String {
        format!("{}/head", self.dir())
    }

    pub fn manifest(&self, number: u64) -> String {
        format!("{}/{number:010}.manifest", self.dir())
    }

    pub fn object(&self, part: &Part) -> String {
        if part.inline {
            self.manifest(part.number)
        } else {
            format!("{}/{:010}.{}", self.dir(), part.number, part.hash)
        }
    }

    /// The number of the manifest that an object is, or was sent for. `None` for a name that palacefs does not give.
    pub fn number_of(&self, object: &str) -> Option<u64> {
        let (number, rest) = object.strip_prefix(&self.dir())?.strip_prefix('/')?.split_once('.')?;
        number.parse().ok().filter(|_| rest == "manifest" || is_hash(rest))
    }

    /// The numbers of the manifests among these objects.
    pub fn manifests<'a>(&self, objects: impl Iterator<Item = &'a String>) -> BTreeSet<u64> {
        objects.filter_map(|name| self.number_of(name).filter(|number| self.manifest(*number) == *name)).collect()
    }
}

fn is_hash(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A stretch of one of the ledger's files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub len: u64,
    pub hash: String,
    /// Of the manifest that it was sent for.
    pub number: u64,
    /// It is in that manifest's own object.
    pub inline: bool,
    /// The parts before it have all that was recorded in its file until this time.
    pub needed_after: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LedgerFile {
    pub name: String,
    pub parts: Vec<Part>,
}

impl LedgerFile {
    pub fn len(&self) -> u64 {
        self.parts.iter().map(|part| part.len).sum()
    }

    /// Each part, with where it starts.
    pub fn placed(&self) -> impl Iterator<Item = (u64, &Part)> {
        self.parts.iter().scan(0, |at, part| Some((std::mem::replace(at, *at + part.len), part)))
    }
}

/// Number 0 is that of a branch that has nothing yet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub number: u64,
    /// When the ledger was like this, in seconds since 1970.
    pub time: u64,
    /// For the user who has to choose a branch.
    pub machine: String,
    pub palace: String,
    /// The ledger's.
    pub horizon: u64,
    pub files: Vec<LedgerFile>,
}

impl Manifest {
    /// `None` if it is not valid.
    pub fn parse(line: &[u8]) -> Result<Option<Self>, TooNew> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u64,
        }
        let format = serde_json::from_slice::<Versioned>(line).map_or(0, |found| found.format);
        key::require_known(&format.into(), "the replica")?;
        Ok(serde_json::from_slice(line).ok().filter(Self::is_valid))
    }

    pub fn len(&self) -> u64 {
        self.files.iter().map(LedgerFile::len).sum()
    }

    /// The objects that it needs, its own among them.
    pub fn objects(&self, branch: &BranchId) -> BTreeSet<String> {
        let parts = self.files.iter().flat_map(|file| &file.parts).map(|part| branch.object(part));
        parts.chain((self.number > 0).then(|| branch.manifest(self.number))).collect()
    }

    /// Whether its names are those of a ledger's files, and its sizes within the limits.
    fn is_valid(&self) -> bool {
        let is_valid = |part: &Part| part.len <= PART_LEN && is_hash(&part.hash) && part.number <= self.number;
        self.files.iter().all(|file| export::collection_of(&file.name).is_some() && file.parts.iter().all(is_valid))
            && BTreeSet::from_iter(self.files.iter().map(|file| &file.name)).len() == self.files.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manifest_can_name_only_the_files_of_a_ledger() {
        let with = |name: &str, len| {
            let part = Part { len, hash: "0".repeat(32), number: 0, inline: false, needed_after: None };
            Manifest { files: vec![LedgerFile { name: name.into(), parts: vec![part] }], ..Manifest::default() }
        };
        let id = "00000000-0000-0000-0000-00000000000c";
        assert!(with(&format!("{id}.log"), 1).is_valid() && with(&format!("{id}.dropped-1.seen"), 1).is_valid());
        assert!(!with(&format!("{id}.log"), PART_LEN + 1).is_valid());
        for name in
            ["../x", "/x", "ledger.json", "replica-0.json", &format!("{id}.log/../x"), &format!("{id}.dropped-1/x")]
        {
            assert!(!with(name, 1).is_valid(), "{name}");
        }
    }
}
