//! The ledger: palacefs's own copy of every vector, one append-only file for each collection.
//!
//! It repeats the queue's rows, and is read by Chroma's rules: an add is ignored if the drawer exists, an update if it
//! does not. Wherever it missed rows, a diagnosis appends the facts that bring it level again. It is evidence and never
//! authority: the database says which drawers exist, and which version of each is wanted.

mod record;

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::PathBuf;

pub use record::Record;
use record::{Found, Kind, Scanner};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::chroma::queue::Change;
use crate::chroma::vector::{Vector, floats};
use crate::chroma::{CollectionId, DrawerId, SeqId, TextHash};
use crate::state::{Room, State};
use crate::system::crash;
use crate::system::disk::{self, Durability, Stamp, if_found};
use crate::system::window::Window;

const DROPPED: &str = ".dropped-";

/// A queue row that the ledger has. While the queue still has it too, none after it was purged unseen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Anchor {
    pub seq: SeqId,
    pub digest: u64,
}

impl Anchor {
    pub fn of(change: &Change) -> Self {
        Self { seq: change.seq, digest: change.digest }
    }
}

/// Where in the file a vector lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Vector(Place),
    /// The drawer exists, and its vector is not known.
    Hole,
    Deleted,
}

/// A drawer as one change left it.
#[derive(Clone, Copy, Debug)]
pub struct Version {
    pub seq: SeqId,
    pub text: Option<TextHash>,
    pub content: Content,
    pub doubtful: bool,
    time: u64,
    /// How many damaged stretches came before it. A later one may have swallowed its successor.
    era: u32,
}

/// A collection's ledger file.
#[derive(Clone)]
pub struct Ledger {
    state: State,
    collection: CollectionId,
    dimension: usize,
}

impl Ledger {
    pub fn new(state: &State, collection: CollectionId, dimension: usize) -> Self {
        Self { state: state.clone(), collection, dimension }
    }

    fn path(&self) -> PathBuf {
        self.state.path(Room::Ledger).join(format!("{}.log", self.collection))
    }

    /// The file, under its own name or the one that it got when its collection was dropped.
    fn locate(&self) -> io::Result<PathBuf> {
        let (room, prefix) = (self.state.path(Room::Ledger), format!("{}{DROPPED}", self.collection));
        let dropped = disk::names(&room)?.into_iter().rfind(|name| name.starts_with(&prefix));
        Ok(dropped.filter(|_| !self.path().exists()).map_or_else(|| self.path(), |name| room.join(name)))
    }

    /// Takes back a ledger that was set aside, since its collection has returned with an earlier database.
    pub fn revive(&self) -> io::Result<()> {
        let found = self.locate()?;
        if found == self.path() { Ok(()) } else { fs::rename(found, self.path()) }
    }

    pub fn stamp(&self) -> io::Result<Option<Stamp>> {
        Stamp::at(&self.path())
    }

    /// Fails if a later palacefs wrote the file.
    #[cfg(feature = "mount")]
    pub fn require_known(&self) -> anyhow::Result<()> {
        let file =
            disk::options().open(self.locate()?).ok().filter(|file| file.metadata().is_ok_and(|meta| meta.is_file()));
        file.map_or(Ok(()), |file| Scanner::new(&file, self.collection, self.dimension).map(drop))
    }

    #[tracing::instrument(level = "debug", skip_all)]
    pub fn read(&self) -> anyhow::Result<History> {
        let mut history = History { dimension: self.dimension, ..History::default() };
        let path = self.locate()?;
        let Some(meta) = if_found(fs::symlink_metadata(&path))? else { return Ok(history) };
        if !meta.is_file() {
            history.damaged = 1;
            return Ok(history);
        }
        let file = disk::options().open(&path)?;
        let mut scanner = Scanner::new(&file, self.collection, self.dimension)?;
        while let Some(found) = scanner.next()? {
            history.absorb(found);
        }
        (history.end, history.file) = (scanner.end(), Some(file));
        Ok(history)
    }

    /// Appends durably at `end`, where the last whole record ends. After a failure the file is as it was.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn append(&self, end: u64, records: impl Iterator<Item = io::Result<Record>>) -> io::Result<()> {
        self.state.enter(Room::Ledger)?;
        let path = self.path();
        let file =
            if end == 0 { self.state.files().create(&path)? } else { disk::options().write(true).open(&path)? };
        let outcome = file.set_len(end).and_then(|()| self.write(&file, end, records)).and_then(|()| {
            crash::point("ledger-written");
            file.sync_data()
        });
        if outcome.is_err() {
            let _ = file.set_len(end);
        }
        outcome?;
        if end == 0 {
            disk::sync_parent(&path)?;
        }
        crash::point("ledger-synced");
        Ok(())
    }

    fn write(&self, mut file: &File, at: u64, records: impl Iterator<Item = io::Result<Record>>) -> io::Result<()> {
        file.seek(SeekFrom::Start(at))?;
        let mut out = BufWriter::with_capacity(1 << 18, file);
        if at == 0 {
            out.write_all(&record::heading(self.collection, self.dimension))?;
        }
        for record in records {
            out.write_all(&record?.encode(self.collection))?;
        }
        out.flush()
    }

    /// Writes the file anew, without damage and without the versions that were superseded at or before `cutoff`.
    pub fn rewrite(&self, history: &History, cutoff: Option<u64>) -> io::Result<()> {
        // In the order of the old file, so that it is read from start to end.
        let mut drawers: Vec<_> = history.drawers.iter().map(|(id, all)| (id, kept(all, cutoff))).collect();
        drawers.sort_unstable_by_key(|(_, versions)| versions.first().map(|version| version.seq));
        let records = drawers.into_iter().flat_map(|(id, versions)| {
            versions.iter().enumerate().map(move |(n, version)| {
                let record = match version.content {
                    Content::Vector(_) if n > 0 && versions[n - 1].content == version.content => {
                        Record::touch(id, version.seq, version.text)
                    }
                    Content::Vector(place) => {
                        Record::put(id, version.seq, version.text, history.vector(place)?).doubted(version.doubtful)
                    }
                    Content::Hole => Record::hole(id, version.seq, version.text),
                    Content::Deleted => Record::delete(id, version.seq),
                };
                Ok(record.dated(version.time))
            })
        });
        let records = records.chain(history.anchor.map(Record::anchor).map(Ok));
        self.state.files().replace_with(&self.path(), Durability::Synced, |file| {
            self.write(file, 0, records)?;
            crash::point("ledger-rewritten");
            Ok(())
        })
    }
}

/// Sets aside the ledgers of collections that are gone, and erases those set aside at or before `cutoff`.
/// Returns the time at which the oldest one left was set aside.
#[cfg(feature = "mount")]
pub fn retire(state: &State, live: &[CollectionId], cutoff: u64) -> io::Result<Option<u64>> {
    let room = state.path(Room::Ledger);
    let mut waiting = Vec::new();
    for name in disk::names(&room)? {
        let Some(collection) = name.get(..36).and_then(CollectionId::parse).filter(|id| !live.contains(id)) else {
            continue;
        };
        let since =
            name[36..].strip_prefix(DROPPED).and_then(|time| time.parse().ok()).unwrap_or_else(crate::state::now);
        if since <= cutoff || name.ends_with(".new") {
            disk::remove(&room.join(name))?;
        } else {
            fs::rename(room.join(name), room.join(format!("{collection}{DROPPED}{since}")))?;
            waiting.push(since);
        }
    }
    Ok(waiting.into_iter().min())
}

/// A drawer's versions, less those superseded at or before `cutoff`.
fn kept(versions: &[Version], cutoff: Option<u64>) -> &[Version] {
    let expired = versions.windows(2).take_while(|pair| Some(pair[1].time) <= cutoff).count();
    match &versions[expired..] {
        [Version { content: Content::Deleted, .. }] => &[],
        rest => rest,
    }
}

/// A ledger as read: every drawer's versions, oldest first. The vectors stay on disk.
#[derive(Default)]
pub struct History {
    file: Option<File>,
    dimension: usize,
    drawers: FxHashMap<DrawerId, Vec<Version>>,
    pub anchor: Option<Anchor>,
    /// Where the last whole record ends.
    pub end: u64,
    /// The stretches that failed their checksum. A record cut short by a crash, at the very end, is not one.
    pub damaged: u32,
}

impl History {
    fn absorb(&mut self, found: Found<'_>) {
        let Found::Record { kind, id, seq, text, time, place } = found else {
            self.damaged += 1;
            return;
        };
        // Rows after an anchor may be half of a batch, so only the next anchor vouches for them.
        self.anchor = (kind == Kind::Anchor).then(|| Anchor { seq, digest: text.map_or(0, |digest| digest.0) });
        let last = self.versions(id).last().copied().filter(|last| last.content != Content::Deleted);
        let last_era = self.versions(id).last().map_or(0, |last| last.era);
        let certain = last_era == self.damaged;
        // What the other kinds do depends on whether the drawer existed, which damage leaves in doubt.
        let era = if matches!(kind, Kind::Put | Kind::Doubtful | Kind::Delete | Kind::Hole) {
            self.damaged
        } else {
            last_era
        };
        let mut version =
            Version { seq, text, content: Content::Vector(place), doubtful: kind == Kind::Doubtful, time, era };
        match (kind, last) {
            (Kind::Anchor, _) | (Kind::Delete | Kind::Touch, None) => return,
            (Kind::Update, None) if certain => return,
            // Chroma's index takes this vector, though its metadata ignores the row.
            (Kind::Add, Some(last @ Version { content: Content::Hole, .. })) if certain => {
                (version.seq, version.text) = (last.seq, last.text)
            }
            (Kind::Add, Some(_)) if certain => return,
            (Kind::Touch, Some(last)) if certain => version = Version { seq, text: text.or(last.text), time, ..last },
            (Kind::Touch | Kind::Hole, _) => version.content = Content::Hole,
            (Kind::Delete, _) => version.content = Content::Deleted,
            (Kind::Update | Kind::Put, Some(last)) if certain => version.text = text.or(last.text),
            (Kind::Add | Kind::Update | Kind::Put | Kind::Doubtful, _) => {}
        }
        match self.drawers.get_mut(id) {
            Some(versions) => versions.push(version),
            None => drop(self.drawers.insert(id.into(), vec![version])),
        }
    }

    pub fn versions(&self, id: &str) -> &[Version] {
        self.drawers.get(id).map_or(&[], Vec::as_slice)
    }

    /// The drawer's last version, unless damage may hide a later one.
    pub fn current(&self, id: &str) -> Option<&Version> {
        self.versions(id).last().filter(|last| last.era == self.damaged)
    }

    /// The drawers that exist as far as the ledger knows.
    pub fn live(&self) -> impl Iterator<Item = &DrawerId> {
        let exists = |versions: &[Version]| versions.last().is_some_and(|last| last.content != Content::Deleted);
        self.drawers.iter().filter(move |(_, versions)| exists(versions)).map(|(id, _)| id)
    }

    pub fn vector(&self, place: Place) -> io::Result<Vector> {
        self.vector_through(&mut Window::default(), place)
    }

    pub fn vector_through(&self, window: &mut Window, place: Place) -> io::Result<Vector> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        Ok(floats(window.read(file, place.0, self.dimension * 4)?).collect())
    }

    /// The earliest time at which a version was superseded, among those that outlast `cutoff`.
    pub fn superseded_since(&self, cutoff: Option<u64>) -> Option<u64> {
        self.drawers.values().filter_map(|versions| kept(versions, cutoff).get(1)).map(|successor| successor.time).min()
    }
}

#[cfg(test)]
mod tests;
