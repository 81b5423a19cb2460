//! The versions of MemPalace's other files.
//!
//! A version lists chunks by their hashes, and each chunk is stored once, so a change to a database costs the pages
//! around it. Its number counts the changes to the palace's list of collections, which tells the files of a palace from
//! those that MemPalace has made afresh after a removal, however soon.

mod stored;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

pub use self::stored::Files;
use super::{History, Home, Ledger, Reader, Record, Retention, Scope};
use crate::chroma::{CollectionId, SeqId, catalogue, names};
use crate::mempalace::files::{Address, LOGSTREAM, OtherFile, Place, Places, last_event};
use crate::os::disk::Stamp;
use crate::os::file::{Identity, Stat};
use crate::os::locks;
use crate::sqlite::{Error, Exclusive, Mode, UnlockedDb, copy, raw};
use crate::store;

/// Stands for a collection in the name and the checksums of the file.
pub const ID: CollectionId = CollectionId(uuid::uuid!("00000000-0000-0000-0000-00000000000f"));
const FILE: &str = "file:";
const CHUNK: &str = "chunk:";
const PLACES: &str = "places";
const COLLECTIONS: &str = "collections";
const SEEN: &str = "files.json";
const LARGEST: u64 = 1 << 30;
/// A file counts as removed once the rest has outlived it by this many seconds, which in an `rm -rf` it does not.
const REMOVAL_TIME: u64 = 10;

pub(super) fn ledger(home: &Home) -> Ledger {
    Ledger::new(home, ID, 0)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileVersion {
    pub address: Address,
    pub mode: u32,
    len: u64,
    chunks: Vec<String>,
    identity: Identity,
    /// Of the logstream's events.
    pub last_row: Option<i64>,
}

impl FileVersion {
    /// Whether the file that this is a version of is still at `path`, as opposed to gone or made anew.
    pub fn has_survived(&self, path: &Path) -> bool {
        path.stat().is_ok_and(|meta| Identity::of(&meta) == self.identity)
    }
}

/// What the files looked like when the ledger was last level with them.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Seen {
    ledger: Option<Stamp>,
    collections: Option<Vec<CollectionId>>,
    signatures: BTreeMap<String, String>,
    /// Since when each of the files has been missing whose removal is not recorded yet.
    missing: BTreeMap<String, u64>,
    /// Why some were not recorded.
    #[serde(default)]
    problems: Vec<String>,
}

fn key(address: &Address) -> String {
    format!("{FILE}{}/{}", address.place, address.name.display())
}

fn version_in<T: serde::de::DeserializeOwned>(
    reader: &mut Reader<'_>,
    version: &super::Version,
) -> io::Result<Option<T>> {
    Ok(reader.body(version)?.map(serde_json::from_slice).transpose()?)
}

fn last_version<T: serde::de::DeserializeOwned>(history: &History, id: &str) -> io::Result<Option<T>> {
    Ok(history.versions(id).last().map(|last| version_in(&mut history.reader(), last)).transpose()?.flatten())
}

/// The palace's collections. `None` if its database cannot be read just now.
fn collections(home: &Home) -> Option<Vec<CollectionId>> {
    let path = home.location().reach(home.palace()).join(names::DATABASE);
    if !path.try_exists().ok()? {
        return Some(Vec::new());
    }
    let found = catalogue::read(&mut UnlockedDb { path }, Mode::Inspect).ok()?.known().ok()?;
    Some(found.iter().map(|collection| collection.id).collect())
}

/// Records the files, and fails unless the ledger then has these as they are.
pub fn require_recorded(home: &Home, places: &Places, needed: &[&Address]) -> anyhow::Result<()> {
    let (problems, seen) = record_seeing(home, places)?;
    for address in needed {
        let reason = problems.first().map(|problem| format!(" ({problem})")).unwrap_or_default();
        ensure!(
            seen.signatures.contains_key(&key(address)),
            "no copy of {} can be kept{reason}",
            address.name.display()
        );
    }
    Ok(())
}

/// Records the files that have changed. Returns why some were not.
pub fn record(home: &Home, places: &Places) -> anyhow::Result<Vec<String>> {
    Ok(record_seeing(home, places)?.0)
}

/// The same answer, from the last time.
pub fn unrecorded(home: &Home) -> Vec<String> {
    home.recall::<Seen>(SEEN).unwrap_or_default().problems
}

fn record_seeing(home: &Home, places: &Places) -> anyhow::Result<(Vec<String>, Seen)> {
    let (_turn, ledger) = (home.lock("files")?, ledger(home));
    // The settings that led to a place may have been removed with it.
    let recorded = last_version(&ledger.read_some(Scope::Only(&|id| id == PLACES))?, PLACES)?;
    let places = &places.clone().with_recorded(recorded.as_ref());
    let files = places.reached(|dir| home.location().reach(dir)).files(true)?;
    let mut now = Seen { ledger: ledger.stamp()?, collections: collections(home), ..Seen::default() };
    now.signatures = files.iter().map(|file| (key(&file.address), file.signature())).collect();
    let seen = home.recall::<Seen>(SEEN).filter(|seen| seen.ledger == now.ledger);
    if seen.as_ref() == Some(&now) {
        return Ok((Vec::new(), now));
    }
    // Chunks are read only if the file is not as it was left.
    let history = ledger.read_some(Scope::Only(&|id| seen.is_none() || !id.starts_with(CHUNK)))?;
    let history = if history.damaged.is_empty() {
        history
    } else {
        ledger.extend(&ledger.read()?, std::iter::empty()).and_then(|_| ledger.read())?
    };
    let seen = seen.filter(|seen| seen.ledger == history.stamp).unwrap_or_default();
    let mut appender = Appender::new(ledger, &history)?;
    let (mut reader, mut problems) = (history.reader(), Vec::new());
    if now.collections.is_some() && now.collections != last_version(&history, COLLECTIONS)? {
        appender.number.0 += 1;
        appender.add(COLLECTIONS, &now.collections, &history, &mut reader)?;
    }
    for file in &files {
        let key = key(&file.address);
        if seen.signatures.get(&key) == now.signatures.get(&key) {
            continue;
        }
        match appender.store(file, home) {
            Ok(version) => appender.add(&key, &version, &history, &mut reader)?,
            Err(error) => {
                now.signatures.remove(&key);
                problems.extend(
                    file.path.exists().then(|| format!("{} has no history: {error:#}", file.address.name.display())),
                );
            }
        }
    }
    if places.dirs().all(|(_, dir)| dir.to_str().is_some()) {
        appender.add(PLACES, places, &history, &mut reader)?;
    }
    // The files of a palace or a directory that has been removed are still its latest.
    let is_left = |place: Place| {
        let is_there = |file: &OtherFile| places.dir(file.address.place) == places.dir(place);
        names::is_palace(&home.location().reach(home.palace()))
            && (place == Place::Palace || files.iter().any(is_there))
    };
    for id in history.live().filter(|id| id.starts_with(FILE) && files.iter().all(|file| key(&file.address) != ***id)) {
        let last = history.versions(id).last().map(|last| version_in::<FileVersion>(&mut reader, last)).transpose()?;
        if last.flatten().is_some_and(|last| is_left(last.address.place)) {
            let since = seen.missing.get(&**id).copied().unwrap_or_else(store::now);
            if since + REMOVAL_TIME <= store::now() {
                appender.waiting.push(Record::delete(id, appender.number).dated(since));
            } else {
                now.missing.insert(id.to_string(), since);
            }
        }
    }
    appender.flush()?;
    (now.ledger, now.problems) = (appender.stamp, problems.clone());
    home.remember(SEEN, &now)?;
    Ok((problems, now))
}

struct Appender {
    ledger: Ledger,
    stamp: Option<Stamp>,
    end: u64,
    number: SeqId,
    chunks: FxHashSet<String>,
    waiting: Vec<Record>,
}

impl Appender {
    fn new(ledger: Ledger, history: &History) -> anyhow::Result<Self> {
        let heads = ledger.read_some(Scope::Heads)?;
        let whole =
            heads.all().filter(|(_, versions)| versions.iter().any(|version| version.content.place().is_some()));
        let chunks = whole.filter_map(|(id, _)| Some(id.strip_prefix(CHUNK)?.to_owned())).collect();
        let number = heads.all().flat_map(|(_, versions)| versions).map(|one| one.seq).max().unwrap_or_default();
        Ok(Self { ledger, stamp: history.stamp, end: history.end, number, chunks, waiting: Vec::new() })
    }

    fn add(&mut self, key: &str, value: &impl Serialize, history: &History, reader: &mut Reader<'_>) -> io::Result<()> {
        let body = serde_json::to_vec(value)?;
        let last = history.versions(key).last().map(|last| reader.body(last)).transpose()?.flatten();
        self.waiting.extend((last != Some(&body)).then(|| Record::version(key, self.number, body)));
        Ok(())
    }

    fn flush(&mut self) -> anyhow::Result<()> {
        if !self.waiting.is_empty() {
            let stamp = self.ledger.append(self.stamp, self.end, self.waiting.iter().cloned().map(Ok))?;
            (self.stamp, self.end, self.waiting) = (Some(stamp), stamp.len, Vec::new());
        }
        Ok(())
    }

    /// Adds the chunks that the ledger lacks.
    fn store(&mut self, file: &OtherFile, home: &Home) -> anyhow::Result<FileVersion> {
        ensure!(file.meta.len() <= LARGEST, "it is larger than 1 GiB");
        let (source, last_row) = if names::is_database(&file.path) {
            let scratch = home.dir().join("copy");
            let copied = copy_database(&file.path, &scratch, home);
            raw::remove_copy(&scratch).map_err(Into::into).and(copied)?
        } else {
            (File::open(&file.path)?, None)
        };
        let before = source.stat()?;
        let size = (before.len() / 512).next_power_of_two().max(16 << 10);
        let (mode, len) = (file.meta.permission_bits(), before.len());
        let (address, identity) = (file.address.clone(), Identity::of(&file.meta));
        let mut version = FileVersion { address, mode, len, chunks: Vec::new(), identity, last_row };
        for at in (0..len).step_by(size as usize) {
            let mut chunk = vec![0; size.min(len - at) as usize];
            (&source).read_exact(&mut chunk)?;
            let hash = blake3::hash(&chunk).to_hex()[..32].to_owned();
            if self.chunks.insert(hash.clone()) {
                self.waiting.push(Record::version(&format!("{CHUNK}{hash}"), self.number, chunk));
            }
            version.chunks.push(hash);
            if self.waiting.len() as u64 * size > 16 << 20 {
                self.flush()?;
            }
        }
        ensure!(Stamp::of(&source.stat()?) == Stamp::of(&before), "it keeps changing");
        Ok(version)
    }
}

/// The database as one file, with its last row if it is the logstream. One that is corrupt is taken as it is.
fn copy_database(path: &Path, scratch: &Path, home: &Home) -> anyhow::Result<(File, Option<i64>)> {
    locks::to_open_journal(path).and_then(|_held| raw::copy(path, scratch, home.files()))?;
    match copy::settle(scratch) {
        Ok(()) | Err(Error::Corrupt(_)) => {}
        Err(error) => return Err(error.into()),
    }
    let ask = || last_event(&mut Exclusive { path: scratch.to_owned() }).ok()?;
    let last_row = path.ends_with(LOGSTREAM).then(ask).flatten();
    Ok((File::open(scratch)?, last_row))
}

/// Erases the versions that have expired, and the chunks that only they had. Returns since when the oldest that is yet
/// to expire has been superseded.
pub fn erase(home: &Home, retention: Retention) -> anyhow::Result<Option<u64>> {
    let ledger = ledger(home);
    let heads = ledger.read_some(Scope::Heads)?;
    if heads.all().any(|(_, versions)| retention.expired(versions) > 0) {
        let _turn = home.lock("files")?;
        let (history, mut needed) = (ledger.read()?, FxHashSet::default());
        let mut reader = history.reader();
        for (_, versions) in history.all().filter(|(id, _)| id.starts_with(FILE)) {
            for version in &versions[retention.expired(versions)..] {
                needed
                    .extend(version_in::<FileVersion>(&mut reader, version)?.into_iter().flat_map(|file| file.chunks));
            }
        }
        if history.damaged.is_empty() {
            let is_kept = |id: &str| id.strip_prefix(CHUNK).is_none_or(|hash| needed.contains(hash));
            ledger.compact(&history, retention, is_kept).context("cannot erase old versions of files")?;
        }
    }
    Ok(heads.superseded_since(retention))
}
