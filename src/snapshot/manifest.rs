//! A snapshot's manifest: three lines, of which the first is its summary, the second its files, the third their hash.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::blocks::Hash;
use crate::chroma::{CollectionId, DrawerId};
use crate::mempalace::files::{Address, Place};
use crate::os::disk::{self, stays_inside};
use crate::store::TooNew;

const FORMAT: u32 = 2;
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
pub type DrawerCounts = BTreeMap<String, u64>;
pub type Ids = BTreeMap<String, CollectionId>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub id: String,
    pub name: String,
    /// The palace's path below the snapshot store's root.
    pub palace: String,
    pub time: Timestamp,
    pub kind: Kind,
    pub drawers: DrawerCounts,
    /// The size of its files, and what storing them added to the snapshot store.
    pub bytes: u64,
    pub added_bytes: u64,
    /// Differs if any file of the palace was written since.
    pub signature: String,
    /// The id of each collection in `drawers`, by which it is known after a rename.
    #[serde(default)]
    pub ids: Ids,
    /// Whether its databases were checked when it was taken, and what was wrong with them.
    #[serde(default)]
    pub checked: bool,
    #[serde(default)]
    pub flaw: Option<String>,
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
        path.to_str().map_or_else(
            || Self::Bytes(path.as_os_str().as_encoded_bytes().to_vec()),
            |text| Self::Text(text.to_owned()),
        )
    }

    pub fn as_path(&self) -> &Path {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Bytes(bytes) => crate::os::file::name_from_bytes(bytes).as_ref(),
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
    /// It is one of MemPalace's files outside the palace, and `path` is below its `place` instead.
    pub beside: bool,
    /// Format 1 has none, and only the palace's parent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
    pub mode: u32,
    pub modified: Timestamp,
    pub content: Content,
}

impl Entry {
    /// Where it belongs, if that is outside the palace.
    pub fn outside(&self) -> Option<Address> {
        self.beside
            .then(|| Address { place: self.place.unwrap_or(Place::Beside), name: self.path.as_path().to_owned() })
    }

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
        let text = String::from_utf8(disk::read(path, MAX_LEN)?)?;
        let (summary, rest) = text.split_once('\n').context("its manifest is cut short")?;
        let summary = Summary::parse(summary.as_bytes())?;
        let (body, sum) = rest.split_once('\n').context("its manifest is cut short")?;
        ensure!(sum.trim_end() == checksum(&text[..text.len() - sum.len()]), "its manifest does not match its hash");
        let manifest = Self { summary, ..serde_json::from_str(body)? };
        // Each entry lies in a directory that the snapshot itself makes, so none is written through a symlink.
        let mut dirs = std::collections::BTreeSet::new();
        for entry in &manifest.entries {
            let (path, is_dir) = (entry.path.as_path(), matches!(entry.content, Content::Directory));
            let has_place = match path.parent() {
                None => is_dir && !entry.beside,
                Some(parent) => {
                    dirs.contains(&(entry.beside, parent)) || (entry.beside && entry.place != Some(Place::Palace))
                }
            };
            ensure!(has_place && stays_inside(path), "its manifest names a file outside the palace");
            ensure!(!dirs.contains(&(entry.beside, path)), "its manifest names {} twice", path.display());
            dirs.extend(is_dir.then_some((entry.beside, path)));
            if let Content::File { len, blocks } = &entry.content {
                let count = len.div_ceil(super::blocks::SIZE as u64);
                ensure!(
                    blocks.iter().all(|block| block.number < count),
                    "its manifest has a block past the end of a file"
                );
            }
        }
        drop(dirs);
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
