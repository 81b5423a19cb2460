//! The ledger: every version of every drawer, of the catalogue and of MemPalace's other files, in append-only files.
//!
//! Each collection has a file, which repeats the queue's rows and is read by Chroma's rules. Wherever it missed rows, a
//! diagnosis appends the records that bring it up to date. While the database is sound, that alone says which drawers
//! exist, and which version of each is wanted.
//!
//! Whoever writes to a file holds its lock, and gives up if the file is no longer the one that it had read.

pub mod catalogues;
pub mod clock;
mod descent;
pub mod download;
pub mod export;
pub mod files;
mod frames;
mod home;
pub mod migration;
pub mod moment;
mod record;
pub mod retirement;
mod versions;

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use clock::Clock;
pub use frames::Place;
use frames::{Found, Scanner};
pub use home::{Home, Location};
pub use record::{Anchor, Origin, Record};
pub use versions::{Content, History, Reader, Retention, Version};

use crate::chroma::CollectionId;
use crate::chroma::catalogue::Collection;
use crate::chroma::queue::Change;
use crate::os::disk::{self, Durability, Stamp, if_found};
use crate::os::file::Stat;
use crate::os::locks::Lock;
use crate::os::{Errno, crash, retry};
use crate::store::{Overtaken, TooNew, now};

/// Starts the names of the files in which a ledger's directory keeps its replicas' settings.
pub const REPLICA_FILES: &str = "replica-";
const DROPPED: &str = ".dropped-";
const DAMAGED: &str = ".damaged-";
/// The milliseconds between the looks at a file that the disk has failed to read.
const PATIENCE: &[u64] = &[100, 400, 1000, 1500];

/// The disk has failed to read a file, which may well be whole.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreadable(pub String);

/// Which drawers of a ledger to read.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    All,
    /// These, and of the rest of the file only what it takes to find them.
    Only(&'a dyn Fn(&str) -> bool),
    /// All, unchecked but for their heads. No vector or field may be taken from such a reading.
    Heads,
}

/// One file of a ledger.
#[derive(Clone)]
pub struct Ledger {
    home: Home,
    collection: CollectionId,
    dimension: usize,
}

impl Ledger {
    pub fn new(home: &Home, collection: CollectionId, dimension: usize) -> Self {
        Self { home: home.clone(), collection, dimension }
    }

    pub fn of(home: &Home, collection: &Collection) -> Self {
        Self::new(home, collection.id, collection.geometry().dimension)
    }

    /// The files of the catalogue and of the other files.
    pub fn others(home: &Home) -> [Self; 2] {
        [catalogues::ledger(home), files::ledger(home)]
    }

    pub fn collection(&self) -> CollectionId {
        self.collection
    }

    fn name(&self) -> String {
        format!("{}.log", self.collection)
    }

    fn path(&self) -> PathBuf {
        self.home.dir().join(self.name())
    }

    /// The file, under its own name or the one that it got when its collection was dropped.
    fn locate(&self) -> io::Result<PathBuf> {
        if self.path().symlink_metadata().is_ok() {
            return Ok(self.path());
        }
        let (name, prefix) = (self.name(), format!("{}{DROPPED}", self.collection));
        for dir in self.home.dirs() {
            let names = match disk::names(dir) {
                // Someone who may read a palace need not be let into its ledger.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => continue,
                names => names?,
            };
            let dropped = || names.iter().rfind(|other| other.starts_with(&prefix));
            if let Some(found) = names.iter().find(|other| **other == name).or_else(dropped) {
                return Ok(dir.join(found));
            }
        }
        Ok(self.path())
    }

    /// The same, for writing to it.
    fn own_file(&self) -> anyhow::Result<PathBuf> {
        let path = self.locate()?;
        anyhow::ensure!(path.parent() == Some(self.home.dir()), "the ledger has yet to be moved; run `palacefs heal`");
        Ok(path)
    }

    /// Takes back a file that was set aside, since its collection has returned with an earlier database.
    pub fn revive(&self) -> io::Result<()> {
        let (found, path) = (self.locate()?, self.path());
        if found == path || found.parent() != path.parent() { Ok(()) } else { disk::rename(found, path) }
    }

    pub fn stamp(&self) -> io::Result<Option<Stamp>> {
        Stamp::at(&self.path())
    }

    pub fn read(&self) -> anyhow::Result<History> {
        self.read_some(Scope::All)
    }

    pub fn read_some(&self, scope: Scope<'_>) -> anyhow::Result<History> {
        let history = self.read_remains(scope)?;
        self.require_read_through(&history)?;
        Ok(history)
    }

    /// As much as the disk gives, with the rest as damage. What such a reading lacks may still be in the file.
    pub fn read_remains(&self, scope: Scope<'_>) -> anyhow::Result<History> {
        self.read_file(&self.locate().or_else(|_| self.locate())?, scope)
    }

    /// Fails if within a few seconds the disk gives more than it did for `history`. Writing the file anew drops what was
    /// not read, and a disk that fails for a moment must not cost that.
    pub fn require_all_it_gives(&self, history: &History) -> Result<(), Unreadable> {
        let versions = |history: &History| history.all().map(|(_, versions)| versions.len()).sum::<usize>();
        let is_more = |later: History| later.failure.is_none() || versions(&later) > versions(history);
        let recovers =
            history.failure.is_some() && retry(PATIENCE, || self.read_remains(Scope::All).is_ok_and(is_more));
        if recovers { self.require_read_through(history) } else { Ok(()) }
    }

    pub fn require_read_through(&self, history: &History) -> Result<(), Unreadable> {
        history.failure.as_ref().map_or(Ok(()), |_| Err(Unreadable(self.damage(history).pop().unwrap_or_default())))
    }

    #[tracing::instrument(level = "debug", skip_all)]
    fn read_file(&self, path: &Path, scope: Scope<'_>) -> anyhow::Result<History> {
        let attempt = || {
            let mut history = History::default();
            match self.read_into(path, &mut history, scope) {
                Err(error) if error.is::<TooNew>() => return Err(error),
                Err(error) => {
                    history.failure = Some(format!("the ledger cannot be read: {error}"));
                    history.damaged.push(0..history.stamp.map_or(0, |stamp| stamp.len));
                    history.anchor = None;
                }
                Ok(()) => {}
            }
            Ok(history)
        };
        attempt().and_then(|history| if history.failure.is_some() { attempt() } else { Ok(history) })
    }

    fn read_into(&self, path: &Path, history: &mut History, scope: Scope<'_>) -> anyhow::Result<()> {
        let Some(meta) = if_found(path.lstat())? else { return Ok(()) };
        (history.stamp, history.dimension) = (Some(Stamp::of(&meta)), self.dimension);
        if !meta.is_file() {
            history.damaged.push(0..0);
            return Ok(());
        }
        let file = disk::options().open(path)?;
        let stamp = Stamp::of(&file.stat()?);
        (history.file, history.stamp) = (Some(file.try_clone()?), Some(stamp));
        let mut scanner = Scanner::new(&file, stamp.len, self.collection)?;
        history.stated_dimension = scanner.stated_dimension;
        if scanner.stated_dimension.is_some_and(|stated| stated != self.dimension) {
            history.damaged.push(0..stamp.len);
            return Ok(());
        }
        let is_wanted = |id: &str| if let Scope::Only(is_wanted) = scope { is_wanted(id) } else { true };
        let is_needed = |id: &str| !matches!(scope, Scope::Heads) && is_wanted(id);
        history.end = scanner.scan(0, self.dimension, &is_needed, &mut |found| match found {
            Found::Entry(entry) => {
                let is_wanted = is_wanted(entry.id);
                history.add(entry, is_wanted);
            }
            Found::Damage(stretch) => {
                history.damaged.push(stretch);
                history.anchor = None;
            }
        })?;
        Ok(())
    }

    /// What is damaged in a reading of this file, a sentence for each stretch.
    pub fn damage(&self, history: &History) -> Vec<String> {
        let path = self.home.shown().join(self.locate().unwrap_or_default().file_name().unwrap_or_default());
        let named = |stretch: &std::ops::Range<u64>| match &history.failure {
            Some(failure) => format!("{}: {failure}", path.display()),
            None => format!("bytes {} to {} of {} are damaged", stretch.start, stretch.end, path.display()),
        };
        history.damaged.iter().map(named).collect()
    }

    pub fn damage_now(&self) -> anyhow::Result<Vec<String>> {
        Ok(self.damage(&self.read_remains(Scope::All)?))
    }

    /// Opens and locks the file at `path`, if it is still the one that had this stamp. `None` stands for no file.
    fn lock(&self, path: &Path, known: Option<Stamp>) -> anyhow::Result<File> {
        let file = match known {
            Some(_) => if_found(disk::options().write(true).open(path))?.ok_or(Overtaken)?,
            None => {
                self.home.create()?;
                let file = disk::options().write(true).create(true).truncate(false).open(path)?;
                self.home.files().apply(&file, path).map(|()| file)?
            }
        };
        // Its holder may have been stopped, and must not stop the guard.
        anyhow::ensure!(
            retry(&[20; 250], || Lock::Exclusive.try_take(&file).unwrap_or(false)),
            "another process keeps the ledger locked"
        );
        let found = Stamp::of(&file.stat()?);
        let is_known = known.map_or(found.len == 0, |known| known == found);
        anyhow::ensure!(is_known && Stamp::at(path)? == Some(found), Overtaken);
        Ok(file)
    }

    /// Appends durably at `end`, where the last whole frame ends. After a failure the file has the bytes that it had.
    pub fn append(
        &self,
        known: Option<Stamp>,
        end: u64,
        records: impl Iterator<Item = io::Result<Record>>,
    ) -> anyhow::Result<Stamp> {
        self.append_to(&self.path(), known, end, records)
    }

    #[tracing::instrument(name = "append", level = "debug", skip_all)]
    fn append_to(
        &self,
        path: &Path,
        known: Option<Stamp>,
        end: u64,
        records: impl Iterator<Item = io::Result<Record>>,
    ) -> anyhow::Result<Stamp> {
        let file = self.lock(path, known)?;
        let outcome = file.set_len(end).and_then(|()| self.write(&file, end, self.clocked(records))).and_then(|()| {
            crash::point("ledger-written");
            file.sync_data()
        });
        if outcome.is_err() {
            let _ = file.set_len(end);
        }
        outcome?;
        if end == 0 {
            disk::sync_parent(path)?;
        }
        crash::point("ledger-synced");
        self.home.note_written();
        Ok(Stamp::of(&file.stat()?))
    }

    /// Adds records to the file that `history` is of. A damaged one is written anew, and is kept beside the new one.
    pub fn extend(
        &self,
        history: &History,
        records: impl Iterator<Item = io::Result<Record>>,
    ) -> anyhow::Result<Stamp> {
        if history.damaged.is_empty() {
            return self.append(history.stamp, history.end, records);
        }
        let (path, dir) = (self.own_file()?, self.home.dir());
        let mut names = (now()..).map(|time| dir.join(format!("{}{DAMAGED}{time}", self.collection)));
        let kept = names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
        let lock = if path.symlink_metadata()?.is_file() {
            let lock = match self.lock(&path, history.stamp) {
                // Nobody can write to a file that the disk fails to open.
                Err(error) if history.file.is_none() && Errno::Io.is(&error) => None,
                lock => Some(lock?),
            };
            fs::hard_link(&path, &kept).or_else(|_| fs::copy(&path, &kept).map(drop)).map(|()| lock)?
        } else {
            disk::rename(&path, &kept).map(|()| None)?
        };
        let stamp =
            self.replace(&path, None, history.records(Retention::KEEP_ALL, |_| true).chain(self.clocked(records)));
        drop(lock);
        stamp
    }

    /// Appends the `rows` that have come since `history` was read, and returns the ledger as it then is. A comparison would
    /// find only their outcome.
    pub fn with_latest(&self, history: History, rows: &[Change]) -> anyhow::Result<History> {
        let latest = history.anchor.and_then(|anchor| anchor.rows_after(rows)).unwrap_or_default();
        if latest.is_empty() || !self.follow(history.anchor, latest)? {
            return Ok(history);
        }
        drop(history);
        self.read()
    }

    /// Appends those of `rows` that it lacks. They are a collection's rows, with none left out, from `after` on.
    /// False if they do not follow on from what it has.
    pub fn follow(&self, after: Option<Anchor>, rows: &[Change]) -> anyhow::Result<bool> {
        let history = self.read_some(Scope::Only(&|_| false))?;
        let start = match rows.iter().position(|row| Some(Anchor::of(row)) == history.anchor) {
            _ if !history.damaged.is_empty() || (history.end > 0 && !history.has_base) => return Ok(false),
            Some(at) => at + 1,
            None if after.map_or(history.end == 0, |after| history.anchor == Some(after)) => 0,
            None => return Ok(false),
        };
        if start < rows.len() {
            self.append_to(&self.own_file()?, history.stamp, history.end, Record::of_rows(&rows[start..]))?;
        }
        Ok(true)
    }

    /// The same records. After the last, the clock is told how early their dates are.
    fn clocked(
        &self,
        mut records: impl Iterator<Item = io::Result<Record>>,
    ) -> impl Iterator<Item = io::Result<Record>> {
        let mut earliest = now();
        std::iter::from_fn(move || {
            let next = records.next();
            match &next {
                Some(record) => earliest = record.as_ref().map_or(earliest, |record| record.head.time.min(earliest)),
                None => drop(Clock::consult(&self.home, now(), earliest)),
            }
            next
        })
        .fuse()
    }

    fn write(&self, mut file: &File, at: u64, records: impl Iterator<Item = io::Result<Record>>) -> io::Result<()> {
        file.seek(SeekFrom::Start(at))?;
        let mut out = BufWriter::with_capacity(1 << 18, file);
        if at == 0 {
            out.write_all(&frames::heading(frames::FORMAT, self.collection, self.dimension))?;
        }
        frames::write(&mut out, self.collection, records)?;
        out.flush()
    }

    /// Writes the file anew, without the versions that have expired and the drawers that are not `kept`.
    pub fn compact(
        &self,
        history: &History,
        retention: Retention,
        kept: impl Fn(&str) -> bool,
    ) -> anyhow::Result<Stamp> {
        self.require_read_through(history)?;
        let path = self.own_file()?;
        let old = self.lock(&path, history.stamp)?;
        self.home.advance_horizon(retention.cutoff)?;
        self.replace(
            &path,
            Some(&old),
            history.records(retention, kept).chain(history.has_base.then(|| Ok(Record::anchor(history.anchor)))),
        )
    }

    /// `compacted` is the old file, if the new one lacks only what is meant to go.
    fn replace(
        &self,
        path: &Path,
        compacted: Option<&File>,
        records: impl Iterator<Item = io::Result<Record>>,
    ) -> anyhow::Result<Stamp> {
        let mut new = None;
        self.home.files().replace_with(path, Durability::Synced, |file| {
            Lock::Exclusive.take(file)?;
            self.write(file, 0, records)?;
            compacted.map_or(Ok(()), |old| descent::note(&self.home, self.collection, old, file))?;
            crash::point("ledger-rewritten");
            file.try_clone().map(|file| new = Some(file))
        })?;
        self.home.note_written();
        Ok(Stamp::of(&new.ok_or(Overtaken)?.stat()?))
    }
}

#[cfg(test)]
mod tests;
