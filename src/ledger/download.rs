//! A ledger on its way from a replica. It stays after an interruption, so that the next attempt need not start again.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::export;
use super::home::{Home, Location};
use crate::os::disk::{self, Access, Durability};
use crate::os::removal::{Scratch, remove};

const DIR: &str = "downloads";

pub struct Download {
    home: Home,
    lock: File,
}

impl Download {
    /// The one for the palace at this path.
    pub fn open(palace: &Path, location: &Location) -> anyhow::Result<Self> {
        let base = location.chosen.as_ref().or(location.usual.as_ref());
        let base = base.with_context(|| format!("there is no data directory; set HOME or {}", Location::VARIABLE))?;
        let dir = location.reach(base).join(DIR).join(Home::key(palace));
        Access::own().with_mode(0o700).ensure_dirs(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let home = Home::at(&dir)?;
        Ok(Self { lock: home.lock("download")?, home })
    }

    /// Those that are waiting for a restore to be run again.
    pub fn all(location: &Location) -> Vec<PathBuf> {
        let dir = location.chosen.as_ref().or(location.usual.as_ref()).map(|base| base.join(DIR)).unwrap_or_default();
        disk::names(&location.reach(&dir)).unwrap_or_default().iter().map(|name| dir.join(name)).collect()
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    /// Makes a copy of it the ledger of a palace that has none, in one step. Returns whether it has.
    pub fn copy_to(&self, target: &Home) -> anyhow::Result<bool> {
        if target.is_inside() || target.dirs().any(|dir| !disk::names(dir).is_ok_and(|names| names.is_empty())) {
            return Ok(false);
        }
        let dir = self.home.dir().join("copy");
        remove(&dir, &Scratch)?;
        target.files().with_mode(0o700).ensure_dir(&dir)?;
        for name in export::stamps(&self.home)?.keys() {
            let mut from = disk::options().open(self.home.dir().join(name))?;
            let copy = |mut to: &File| io::copy(&mut from, &mut to).map(drop);
            target.files().replace_with(&dir.join(name), Durability::Synced, copy)?;
        }
        let (palace, horizon) = (target.palace().to_string_lossy(), self.home.about()?.unwrap_or_default().horizon);
        Home::at(&dir)?.update(|about| (about.palace, about.horizon) = (palace.into(), horizon))?;
        match disk::rename(&dir, target.dir()) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(false),
            outcome => Ok(outcome.and_then(|()| disk::sync_parent(target.dir())).map(|()| true)?),
        }
    }

    pub fn remove(self) -> io::Result<()> {
        // On Windows the lock's file can keep its name, and so the directory, until it is closed.
        remove(self.home.dir(), &Scratch).or_else(|_| {
            drop(self.lock);
            remove(self.home.dir(), &Scratch)
        })
    }
}
