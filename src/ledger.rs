//! The ledger: palacefs's own copy of every vector, one append-only file for each collection.
//!
//! It repeats the queue's rows, and is read by Chroma's rules. Wherever it missed rows, a diagnosis appends the
//! records that bring it up to date. The database alone says which drawers exist, and which version of each is wanted.

mod record;
pub mod retirement;

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::PathBuf;

pub use record::Record;
use record::{Found, Kind, Scanner, VANISHED};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::chroma::catalogue::Collection;
use crate::chroma::queue::Change;
use crate::chroma::vector::{Vector, floats};
use crate::chroma::{CollectionId, DrawerId, SeqId, TextHash};
use crate::os::crash;
use crate::os::disk::{self, Durability, Stamp, if_found};
use crate::os::window::Window;
use crate::store::{State, StateDir, TooNew, now};

const DROPPED: &str = ".dropped-";
const DAMAGED: &str = ".damaged-";

/// What may be erased. Both times are in seconds since 1970.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// What was superseded by then has outlived the grace period.
    pub cutoff: u64,
    /// The owner has accepted whatever had gone missing by then.
    pub acknowledged: u64,
}

impl Retention {
    /// Nothing is old enough yet.
    pub const KEEP_ALL: Self = Self { cutoff: 0, acknowledged: u64::MAX };
}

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Vector(Place),
    /// The drawer exists, and its vector is not known.
    Hole,
    Deleted,
}

impl Content {
    pub fn place(self) -> Option<Place> {
        if let Self::Vector(place) = self { Some(place) } else { None }
    }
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

impl Version {
    /// Whether the drawer was found missing, among so many that it may be an accident.
    pub fn has_vanished(&self) -> bool {
        self.content == Content::Deleted && self.text == Some(VANISHED)
    }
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

    pub fn of(state: &State, collection: &Collection) -> Self {
        Self::new(state, collection.id, collection.geometry().dimension)
    }

    fn path(&self) -> PathBuf {
        self.state.path(StateDir::Ledger).join(format!("{}.log", self.collection))
    }

    /// The file, under its own name or the one that it got when its collection was dropped.
    fn locate(&self) -> io::Result<PathBuf> {
        let (dir, prefix) = (self.state.path(StateDir::Ledger), format!("{}{DROPPED}", self.collection));
        let dropped = disk::names(&dir)?.into_iter().rfind(|name| name.starts_with(&prefix));
        let has_own = self.stamp()?.is_some();
        Ok(dropped.filter(|_| !has_own).map_or_else(|| self.path(), |name| dir.join(name)))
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
    pub fn require_known(&self) -> anyhow::Result<()> {
        let file =
            disk::options().open(self.locate()?).ok().filter(|file| file.metadata().is_ok_and(|meta| meta.is_file()));
        file.map_or(Ok(()), |file| Scanner::new(&file, self.collection, self.dimension).map(drop))
    }

    /// A file that fails to be read twice counts as damaged from there on.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn read(&self) -> anyhow::Result<History> {
        let attempt = || {
            let mut history = History { dimension: self.dimension, ..History::default() };
            match self.read_into(&mut history) {
                Err(error) if error.is::<TooNew>() => return Err(error),
                Err(error) => {
                    history.failure = Some(format!("the ledger cannot be read: {error}"));
                    (history.damaged, history.anchor) = (history.damaged + 1, None);
                }
                Ok(()) => {}
            }
            Ok(history)
        };
        attempt().and_then(|history| if history.failure.is_some() { attempt() } else { Ok(history) })
    }

    fn read_into(&self, history: &mut History) -> anyhow::Result<()> {
        let path = self.locate()?;
        let Some(meta) = if_found(fs::symlink_metadata(&path))? else { return Ok(()) };
        if !meta.is_file() {
            history.damaged = 1;
            return Ok(());
        }
        let file = disk::options().open(&path)?;
        history.file = Some(file.try_clone()?);
        let mut scanner = Scanner::new(&file, self.collection, self.dimension)?;
        history.stated_dimension = scanner.stated_dimension;
        if scanner.stated_dimension.is_some_and(|stated| stated != self.dimension) {
            history.damaged = 1;
            return Ok(());
        }
        while let Some(found) = scanner.next()? {
            history.add(found);
        }
        history.end = scanner.end();
        Ok(())
    }

    /// Appends durably at `end`, where the last whole record ends. After a failure the file is as it was.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn append(&self, end: u64, records: impl Iterator<Item = io::Result<Record>>) -> io::Result<()> {
        self.state.enter(StateDir::Ledger)?;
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

    /// Writes a damaged file anew, with what could be read of it and then `records`. The damaged file is kept beside it.
    pub fn rebuild(&self, history: &History, records: impl Iterator<Item = io::Result<Record>>) -> io::Result<()> {
        let (path, dir) = (self.path(), self.state.enter(StateDir::Ledger)?);
        let mut names = (now()..).map(|time| dir.join(format!("{}{DAMAGED}{time}", self.collection)));
        let kept = names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
        match if_found(fs::symlink_metadata(&path))? {
            Some(meta) if meta.is_file() => {
                fs::hard_link(&path, &kept).or_else(|_| fs::copy(&path, &kept).map(drop))?
            }
            Some(_) => fs::rename(&path, &kept)?,
            None => {}
        }
        self.rewrite(history, Retention::KEEP_ALL, records)
    }

    /// Writes the file anew, without the versions that have expired.
    pub fn compact(&self, history: &History, retention: Retention) -> io::Result<()> {
        self.state.enter(StateDir::Ledger)?;
        self.rewrite(history, retention, history.anchor.map(Record::anchor).into_iter().map(Ok))
    }

    fn rewrite(
        &self,
        history: &History,
        retention: Retention,
        further: impl Iterator<Item = io::Result<Record>>,
    ) -> io::Result<()> {
        // In the order of the old file, so that it is read from start to end.
        let mut drawers: Vec<_> = history.drawers.iter().map(|(id, all)| (id, kept(all, retention))).collect();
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
                    Content::Deleted => Record::delete(id, version.seq).vanished(version.has_vanished()),
                };
                Ok(record.dated(version.time))
            })
        });
        let records = records.chain(further);
        self.state.files().replace_with(&self.path(), Durability::Synced, |file| {
            self.write(file, 0, records)?;
            crash::point("ledger-rewritten");
            Ok(())
        })
    }
}

/// Whether a drawer's earlier versions may be all that is left of it, however old they are.
fn is_held(versions: &[Version], retention: Retention) -> bool {
    versions.last().is_some_and(|last| {
        last.doubtful || last.content == Content::Hole || (last.has_vanished() && last.time > retention.acknowledged)
    })
}

/// A drawer's versions, less those that have expired.
fn kept(versions: &[Version], retention: Retention) -> &[Version] {
    if is_held(versions, retention) {
        return versions;
    }
    let expired = versions.windows(2).take_while(|pair| pair[1].time <= retention.cutoff).count();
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
    /// Why the file could not be read to its end.
    pub failure: Option<String>,
    /// The dimension in the file's heading, if that is whole.
    pub stated_dimension: Option<usize>,
}

impl History {
    fn add(&mut self, found: Found<'_>) {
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
            (Kind::Anchor, _) => return,
            // Chroma's index takes this vector, though its metadata ignores the row.
            (Kind::Add, Some(last @ Version { content: Content::Hole, .. })) if certain => {
                (version.seq, version.text) = (last.seq, last.text)
            }
            // After damage the drawer may not be as the ledger has it, so a vector is kept in any case.
            _ if !kind.row_kind().applies(last.is_some()) && (certain || !kind.has_vector()) => return,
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

    /// Every drawer that it has ever known, with its versions.
    pub fn all(&self) -> impl Iterator<Item = (&DrawerId, &[Version])> {
        self.drawers.iter().map(|(id, versions)| (id, versions.as_slice()))
    }

    /// When a drawer last changed.
    pub fn changed(&self) -> u64 {
        self.drawers.values().filter_map(|versions| versions.last()).map(|last| last.time).max().unwrap_or(0)
    }

    /// How many drawers have vanished after `time`.
    pub fn vanished_since(&self, time: u64) -> usize {
        let lasts = self.drawers.values().filter_map(|versions| versions.last());
        lasts.filter(|last| last.has_vanished() && last.time > time).count()
    }

    pub fn vector(&self, place: Place) -> io::Result<Vector> {
        self.vector_through(&mut Window::default(), place)
    }

    pub fn vector_through(&self, window: &mut Window, place: Place) -> io::Result<Vector> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        Ok(floats(window.read(file, place.0, self.dimension * 4)?).collect())
    }

    /// The earliest time at which a version was superseded, among those that have yet to expire and one day will.
    pub fn superseded_since(&self, retention: Retention) -> Option<u64> {
        let expiring = self.drawers.values().filter(|versions| !is_held(versions, retention));
        expiring.filter_map(|versions| kept(versions, retention).get(1)).map(|successor| successor.time).min()
    }
}

#[cfg(test)]
mod tests;
