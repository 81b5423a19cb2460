//! Snapshots of whole palaces, kept in the snapshot store: `.palacefs/snapshots` beside them, where they outlive any palace.
//!
//! A snapshot is a manifest that names blocks. The blocks are durable before the manifest appears, and a block is removed
//! only when every manifest could be read and none needs it. So a kill or a full disk leaves at most unused blocks.

pub mod alarm;
mod blocks;
pub mod capture;
pub mod manifest;
pub mod restore;
mod retention;
pub mod schedule;
pub mod soundness;
mod unpack;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustc_hash::FxHashSet;

use self::blocks::Blocks;
use self::manifest::{Manifest, Summary};
use crate::os::locks::{self, Lock};
use crate::os::removal::{self, Proof, Scratch};
use crate::os::{crash, disk};
use crate::store::{State, StateDir, TooNew};

/// How far above an unmounted palace its snapshot store is looked for.
const SEARCH_HEIGHT: usize = 4;

pub struct SnapshotStore {
    /// The directory that holds the snapshot store, as users know it.
    pub root: PathBuf,
    /// The way to the same directory that leads under any mount.
    covered: PathBuf,
    _handle: Option<File>,
    is_guarded: bool,
    state: State,
}

/// Keeps other commands from changing the snapshot store.
pub struct StoreLock {
    _dir: File,
}

impl SnapshotStore {
    /// The snapshot store of an unmounted palace: the nearest above it, or else a new one in its parent.
    pub fn above(palace: &Path) -> anyhow::Result<Self> {
        let mut root = palace.parent().context("a palace cannot be the root directory")?;
        for dir in palace.ancestors().skip(1).take(SEARCH_HEIGHT) {
            match disk::if_found(dir.join(StateDir::Snapshots.path()).metadata()) {
                // Another user's.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                Ok(None) => {}
                found => {
                    found.with_context(|| format!("cannot look for snapshots in {}", dir.display()))?;
                    root = dir;
                    break;
                }
            }
        }
        let state = State::of(root).with_context(|| format!("cannot use {}", root.display()))?;
        Ok(Self { root: root.to_owned(), covered: root.to_owned(), _handle: None, is_guarded: false, state })
    }

    pub fn under_mount(root: &Path, covered: File) -> anyhow::Result<Self> {
        let path = disk::path_of(&covered);
        Ok(Self {
            root: root.to_owned(),
            state: State::of(&path)?,
            covered: path,
            _handle: Some(covered),
            is_guarded: true,
        })
    }

    pub fn under_watcher(root: &Path) -> anyhow::Result<Self> {
        let state = State::of(root).with_context(|| format!("cannot use {}", root.display()))?;
        Ok(Self { root: root.to_owned(), covered: root.to_owned(), _handle: None, is_guarded: true, state })
    }

    pub fn is_guarded(&self) -> bool {
        self.is_guarded
    }

    pub fn is_mounted(&self) -> bool {
        self.covered != self.root
    }

    /// A palace's path below the root, which is how the snapshot store tells palaces apart.
    pub fn key(&self, palace: &Path) -> String {
        palace.strip_prefix(&self.root).unwrap_or(palace).to_string_lossy().into_owned()
    }

    /// The palace that a key stands for, unless the key leads out of the root.
    pub fn palace_of(&self, key: &str) -> Option<PathBuf> {
        (!key.is_empty() && disk::stays_inside(key.as_ref())).then(|| self.root.join(key))
    }

    /// The way to a path below the root that leads under any mount.
    pub fn uncover(&self, path: &Path) -> PathBuf {
        self.covered.join(path.strip_prefix(&self.root).unwrap_or(path))
    }

    fn blocks(&self) -> Blocks {
        Blocks { dir: self.state.path(StateDir::Blocks), access: self.state.files() }
    }

    fn manifest_path(&self, id: &str) -> PathBuf {
        self.state.path(StateDir::Snapshots).join(format!("{id}.snapshot"))
    }

    /// Waits for other commands. `waiting` is called if there is one.
    pub fn lock(&self, waiting: impl FnOnce()) -> anyhow::Result<StoreLock> {
        let enter = || {
            self.state.require_usable()?;
            self.state.enter(StateDir::Blocks)?;
            anyhow::Ok(locks::for_dir(&self.state.enter(StateDir::Snapshots)?)?)
        };
        let dir = enter().with_context(|| format!("cannot keep snapshots in {}", self.root.display()))?;
        if !Lock::Exclusive.try_take(&dir).unwrap_or(false) {
            waiting();
            Lock::Exclusive.take(&dir)?;
        }
        Ok(StoreLock { _dir: dir })
    }

    fn ids(&self) -> io::Result<Vec<String>> {
        let names = disk::names(&self.state.path(StateDir::Snapshots))?;
        Ok(names.iter().filter_map(|name| name.strip_suffix(".snapshot")).map(str::to_owned).collect())
    }

    /// Every snapshot, oldest first. One whose summary cannot be read is listed under its id, as damaged.
    pub fn list(&self) -> anyhow::Result<Vec<Summary>> {
        let mut all = Vec::new();
        for id in self.ids()? {
            let read = || Summary::read(&self.manifest_path(&id));
            match read().or_else(|_| read()) {
                Ok(summary) => all.push(Summary { id, ..summary }),
                Err(error) if error.is::<TooNew>() => return Err(error),
                Err(_) if !self.manifest_path(&id).try_exists()? => {}
                Err(_) => all.push(Summary::damaged(id)),
            }
        }
        all.sort_by_key(|summary| summary.time);
        Ok(all)
    }

    pub fn list_of(&self, palace: &Path) -> anyhow::Result<Vec<Summary>> {
        Ok(self.list()?.into_iter().filter(|summary| summary.palace == self.key(palace)).collect())
    }

    /// By its name or its id.
    pub fn find(&self, name: &str) -> anyhow::Result<Summary> {
        let found = self.list()?.into_iter().find(|summary| summary.name == name || summary.id == name);
        found.with_context(|| {
            format!("{} has no snapshot {name:?}; `palacefs snapshot list` shows those it has", self.root.display())
        })
    }

    pub fn load(&self, summary: &Summary) -> anyhow::Result<Manifest> {
        Manifest::read(&self.manifest_path(&summary.id))
            .with_context(|| format!("snapshot {:?} cannot be read", summary.name))
    }

    /// Removes snapshots, and the blocks that only they needed. Returns the bytes freed.
    pub fn delete(&self, lock: &StoreLock, doomed: &[Summary], proof: &impl Proof) -> anyhow::Result<u64> {
        let before = self.usage();
        doomed.iter().try_for_each(|summary| {
            self.state.remove(StateDir::Snapshots, &format!("{}.snapshot", summary.id), proof)
        })?;
        disk::sync(&self.state.path(StateDir::Snapshots))?;
        crash::point("snapshot-deleted");
        self.sweep(lock).context("its blocks stay until the next snapshot is deleted")?;
        Ok(before.saturating_sub(self.usage()))
    }

    fn clear_scratch(&self) -> io::Result<()> {
        removal::remove_below(&self.covered, &StateDir::Scratch.path(), &Scratch)
    }

    fn sweep(&self, _: &StoreLock) -> anyhow::Result<()> {
        self.clear_scratch()?;
        let mut needed = FxHashSet::default();
        for id in self.ids()? {
            // What an unreadable manifest needs is unknown, so nothing goes until that one is deleted.
            let Ok(manifest) = Manifest::read(&self.manifest_path(&id)) else { return Ok(()) };
            needed.extend(manifest.entries.iter().flat_map(|entry| entry.blocks()).map(|block| block.hash.clone()));
        }
        Ok(self.blocks().keep_only(needed)?)
    }

    pub fn usage(&self) -> u64 {
        disk::usage(&self.state.path(StateDir::Blocks)) + disk::usage(&self.state.path(StateDir::Snapshots))
    }
}
