//! A snapshot's manifest: three lines, of which the first is its summary, the second its files, the third their hash.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::blocks::Hash;
use crate::chroma::DrawerId;
use crate::state::TooNew;
use crate::system::disk;

const FORMAT: u32 = 1;
const MAX_LEN: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    #[default]
    Manual,
    /// Taken by the daemon, and the only kind that it ever deletes.
    Automatic,
    PreRestore,
    /// Its manifest cannot be read.
    Damaged,
}

/// Drawers by the name of their collection. A repair keeps the names, and gives everything new ids.
pub type Census = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub id: String,
    pub name: String,
    /// The palace's path below the vault's root.
    pub palace: String,
    pub time: Timestamp,
    pub kind: Kind,
    pub drawers: Census,
    /// The size of its files, and what storing them added to the vault.
    pub bytes: u64,
    pub added_bytes: u64,
    /// Differs if any file of the palace was written since.
    pub signature: String,
}

/// A path, as text wherever it is text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

impl Name {
    pub fn of(path: &Path) -> Self {
        path.to_str()
            .map_or_else(|| Self::Bytes(path.as_os_str().as_bytes().to_vec()), |text| Self::Text(text.to_owned()))
    }

    pub fn as_path(&self) -> &Path {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Bytes(bytes) => OsStr::from_bytes(bytes).as_ref(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    /// Which block of the file it is. Those that are left out are zeros.
    pub number: u64,
    pub hash: Hash,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    Directory,
    Symlink(Name),
    File { len: u64, blocks: Vec<Block> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Below the palace, which itself is the empty path. A directory comes before what is in it.
    pub path: Name,
    /// It lies in the palace's parent instead, as MemPalace's default knowledge graph does.
    pub beside: bool,
    pub mode: u32,
    pub modified: Timestamp,
    pub content: Content,
}

impl Entry {
    pub fn blocks(&self) -> &[Block] {
        if let Content::File { blocks, .. } = &self.content { blocks } else { &[] }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    #[serde(skip)]
    pub summary: Summary,
    pub entries: Vec<Entry>,
    /// Some ids from each collection, by which to tell later that its drawers are back.
    pub samples: BTreeMap<String, Vec<DrawerId>>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    summary: T,
}

impl Summary {
    pub fn damaged(id: String) -> Self {
        Self { name: id.clone(), id, kind: Kind::Damaged, ..Self::default() }
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut line = Vec::new();
        BufReader::new(disk::options().open(path)?.take(MAX_LEN)).read_until(b'\n', &mut line)?;
        Self::parse(&line)
    }

    fn parse(line: &[u8]) -> anyhow::Result<Self> {
        let Versioned::<serde_json::Value> { format, summary } = serde_json::from_slice(line)?;
        ensure!(format <= FORMAT, TooNew { what: "a snapshot".into(), found: format, known: FORMAT });
        Ok(serde_json::from_value(summary)?)
    }
}

impl Manifest {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut text = String::new();
        disk::options().open(path)?.take(MAX_LEN).read_to_string(&mut text)?;
        let (summary, rest) = text.split_once('\n').context("its manifest is cut short")?;
        let summary = Summary::parse(summary.as_bytes())?;
        let (body, sum) = rest.split_once('\n').context("its manifest is cut short")?;
        ensure!(sum.trim_end() == checksum(&text[..text.len() - sum.len()]), "its manifest does not match its hash");
        let manifest = Self { summary, ..serde_json::from_str(body)? };
        let stays_inside =
            |entry: &Entry| entry.path.as_path().components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(manifest.entries.iter().all(stays_inside), "its manifest names a file outside the palace");
        Ok(manifest)
    }

    pub fn encode(&self) -> serde_json::Result<String> {
        let summary = serde_json::to_string(&Versioned { format: FORMAT, summary: &self.summary })?;
        let lines = format!("{summary}\n{}\n", serde_json::to_string(self)?);
        Ok(format!("{lines}{}\n", checksum(&lines)))
    }
}

fn checksum(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex().to_string()
}
