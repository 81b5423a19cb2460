//! What each palace allows, and when it is checked and mended. A front end gives it a [`Host`], and tells it what
//! programs do. A mount tells it before each call takes effect; a watcher can only have it look afterwards.
//!
//! Each palace has three locks, taken in this order:
//!
//! 1. The *coordinator's turn*, for long work that may wait for SQLite: admissions, persists and heals.
//! 2. The *writer lock*, for the moment in which a segment's files or name change. It is never held while waiting for
//!    SQLite, so a rename can take it although the kernel holds the palace's directory locked until the answer.
//! 3. The *activity lock*, which says who is using the palace. It is the only one that FUSE's own threads take.

mod activity;
mod admission;
mod background;
mod checker;
mod clients;
mod coordinator;
mod erasure;
mod fold;
mod foreign;
mod host;
mod index_file;
mod leftovers;
mod loads;
mod mender;
#[cfg(test)]
mod model;
mod observer;
mod palace;
mod persist;
mod publisher;
mod purger;
mod rebuilder;
mod recent_rows;
mod rename;
mod root;
mod schedule;
mod seals;
mod segments;
mod sparse;
mod stage;
mod status;
mod turn;
mod uncommitted;
mod unlocked;
pub mod upkeep;
mod validation;
mod verifier;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

pub use admission::PalaceGuard;
pub use clients::DatabaseUse;
use dashmap::DashMap;
pub use host::{Caller, Host, Worker};
pub use index_file::{IndexFile, Private};
pub use loads::Opening;
pub use palace::OpenHandle;
pub use rename::{End, rename};
use root::Root;
pub use root::{Base, Options};
pub use status::PalaceStatus;

use crate::chroma::SegmentId;
use crate::chroma::names::{self, DATABASE};
use crate::os::disk;
use crate::os::file::{FileId, Meta, Stat};
use crate::os::pinned::PinnedDir;
use crate::os::processes::Pid;
use crate::os::removal::{self, Requested};
use crate::store::State;
use crate::store::audit::Audit;

/// The palaces below one directory.
pub struct Guard {
    pub root: Arc<Root>,
    /// By device and inode, so that a palace stays the same one when it is renamed.
    palaces: DashMap<FileId, Arc<PalaceGuard>>,
}

impl Guard {
    pub fn new(base: Base, options: Options, host: Arc<dyn Host>, changes: SyncSender<()>) -> anyhow::Result<Self> {
        let audit = Audit::open(State::of(&base.dir())?)?.into();
        let root = Root { base, options, host, audit, changes, named: Default::default(), rescan: Default::default() };
        Ok(Self { root: Arc::new(root), palaces: DashMap::new() })
    }

    /// The palaces of other backends than Chroma, backups aside, by their paths through the mount.
    pub fn other_palaces(&self) -> Vec<PathBuf> {
        let covered = self.root.dir();
        let found = names::find_any_palaces(&covered).into_iter().filter(|dir| !names::is_palace(dir));
        let found = found.filter_map(|dir| Some(self.root.path().join(dir.strip_prefix(&covered).ok()?)));
        found.filter(|palace| !self.is_copy(palace) || self.root.options.configured.as_ref() == Some(palace)).collect()
    }

    fn is_copy(&self, palace: &Path) -> bool {
        names::looks_like_backup(palace.strip_prefix(self.root.path()).unwrap_or(palace))
    }

    /// The palaces that are no backups, if this is a watcher with none in use. Unlike a mount it cannot see one being used.
    pub fn overlooked(&self) -> Vec<PathBuf> {
        let palaces = self.palaces();
        let is_idle = self.root.is_watched() && !palaces.iter().any(|palace| palace.is_in_use());
        palaces.iter().map(|palace| palace.path()).filter(|path| is_idle && !self.is_copy(path)).collect()
    }

    /// The palace that a directory is, if it is one.
    pub fn palace(&self, dir: &File) -> Option<Arc<PalaceGuard>> {
        holds_database(&disk::path_of(dir)).then_some(())?;
        self.known(&dir.stat().ok()?).or_else(|| self.enter(dir.try_clone().and_then(PinnedDir::of).ok()?))
    }

    fn enter(&self, dir: PinnedDir) -> Option<Arc<PalaceGuard>> {
        let entry = holds_database(dir.way()).then(|| self.palaces.entry(dir.id()))?;
        Some(entry.or_insert_with(|| PalaceGuard::new(self.root.clone(), dir)).clone())
    }

    /// The palace at a path in the mount, found without going through the mount.
    pub fn palace_at(&self, path: &Path) -> anyhow::Result<Arc<PalaceGuard>> {
        let dir = PinnedDir::at(&self.root.dir().join(path.strip_prefix(self.root.path())?))?;
        self.enter(dir).ok_or_else(|| anyhow::anyhow!("it holds no {DATABASE}"))
    }

    /// The palace that a directory has been, even if its database is gone.
    pub fn known(&self, dir: &Meta) -> Option<Arc<PalaceGuard>> {
        self.palaces.get(&dir.id()).map(|palace| palace.clone())
    }

    /// The palace in which a thread is in the middle of persisting a segment, whatever was renamed since it began.
    pub fn persisted_by(&self, thread: u32, segment: SegmentId) -> Option<Arc<PalaceGuard>> {
        let mut palaces = self.palaces.iter().map(|palace| palace.clone());
        palaces.find(|palace| palace.activity().loads.persisted_by(Pid(thread), segment).is_some())
    }

    /// Every palace that has been used, or that a search of the mount finds.
    pub fn palaces(&self) -> Vec<Arc<PalaceGuard>> {
        let mut found = names::find_palaces(&self.root.dir());
        found.extend(self.root.named.lock().iter().cloned());
        for dir in found.iter().filter_map(|path| PinnedDir::at(path).ok()) {
            self.enter(dir);
        }
        let mut palaces: Vec<_> = self.palaces.iter().map(|palace| palace.clone()).collect();
        palaces.retain(|palace| names::is_palace(palace.dir()));
        palaces.sort_by_cached_key(|palace| palace.path());
        palaces
    }

    /// For a watcher, which is told of no removal: lets go of the palaces that are no longer below the root.
    pub fn forget_removed(&self) {
        self.palaces.retain(|id, palace| {
            let path = palace.path();
            let is_there = path.starts_with(self.root.path()) && path.stat().is_ok_and(|meta| meta.id() == *id);
            (!is_there).then(|| palace.schedule.close()).is_none()
        });
    }

    /// Before a watcher vouches for its palaces: it makes sure that it has missed no event.
    pub fn look_again(&self) {
        let Some(rescan) = self.root.rescan.get() else { return };
        self.forget_removed();
        self.palaces().iter().filter(|palace| palace.is_in_use()).for_each(|palace| _ = palace.look());
        rescan();
    }

    /// One of MemPalace's other files may have changed. If it was only `removed`, it has no version to save.
    pub fn note_other_file(&self, removed: bool) {
        self.palaces.iter().for_each(|palace| palace.note_other_file(removed));
        self.root.note_change();
    }

    /// Gets the other files' latest versions into the ledgers, before one of them is removed.
    pub fn save_other_files(&self) {
        let changed: Vec<_> =
            self.palaces.iter().filter(|palace| palace.has_unsaved_files()).map(|palace| palace.clone()).collect();
        if changed.is_empty() {
            return;
        }
        let (done, outcome) = std::sync::mpsc::channel();
        let save = move || changed.iter().for_each(|palace| drop(palace.record_files()));
        // A link among the files could lead into the directory that the kernel has locked for the removal.
        if std::thread::Builder::new().spawn(move || (save(), done.send(()))).is_ok() {
            let _ = outcome.recv_timeout(Duration::from_secs(10));
        }
    }

    pub fn has_unsaved_files(&self) -> bool {
        self.palaces.iter().any(|palace| palace.has_unsaved_files())
    }

    /// Runs `remove`, which needs `dir` empty. State that the caller cannot see does not stand in its way.
    pub fn remove_dir(&self, dir: &File, mut remove: impl FnMut() -> io::Result<()>) -> io::Result<()> {
        let (path, meta) = (disk::path_of(dir), dir.stat()?);
        let only_state = || {
            fs::read_dir(&path)
                .is_ok_and(|mut all| all.all(|one| one.is_ok_and(|e| e.file_name() == crate::store::DIR)))
        };
        let mut outcome = remove();
        // Work that is still going on can put a file back; with the database gone, it ends soon.
        for attempt in 0..50 {
            let not_empty = outcome.as_ref().is_err_and(|error| {
                matches!(error.kind(), io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::AlreadyExists)
            });
            if !not_empty || !only_state() {
                break;
            }
            std::thread::sleep(Duration::from_millis(attempt));
            let _ = removal::remove_below(&path, crate::store::DIR.as_ref(), &Requested);
            outcome = remove();
        }
        outcome?;
        if let Some((_, palace)) = self.palaces.remove(&meta.id()) {
            palace.schedule.close();
            self.root.note_change();
        }
        Ok(())
    }
}

fn holds_database(dir: &Path) -> bool {
    dir.join(DATABASE).symlink_metadata().is_ok_and(|meta| meta.is_file())
}
