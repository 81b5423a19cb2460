//! The `.palacefs` directories, in which palacefs keeps what is its own. `docs/formats.md` describes each file.
//!
//! Everything here belongs to the palace's owner and is readable by nobody else. Reading creates nothing.

pub mod audit;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use strum::VariantArray;

use crate::os::disk::{self, Access, Durability, if_found};
use crate::os::file::Stat;
use crate::os::removal::{self, Proof};

pub const DIR: &str = ".palacefs";
/// The file in a palace's [`DIR`] that says where its ledger is.
pub const LEDGER_NOTE: &str = "ledger-path";
/// Chroma's database. Its owner is the palace's.
pub const DATABASE: &str = "chroma.sqlite3";
/// The version of the directory's layout and of the small files in it.
const FORMAT: u32 = 1;

#[derive(Debug, thiserror::Error)]
#[error("{what} has format {found}, and this palacefs reads up to {known}; upgrade palacefs")]
pub struct TooNew {
    pub what: String,
    pub found: u32,
    pub known: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("another process changed the palace's files meanwhile")]
pub struct Overtaken;

/// The subdirectories.
#[derive(Clone, Copy, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum StateDir {
    // In a palace.
    /// The ledger, where there is no data directory for it.
    History,
    Intents,
    /// That of format 1.
    Ledger,
    Replaced,
    Seals,
    Setbacks,
    Spare,
    // At a mount's root.
    Alarms,
    Audit,
    Blocks,
    Scratch,
    Snapshots,
}

impl StateDir {
    /// Its path below the palace or the root.
    pub fn path(self) -> PathBuf {
        Path::new(DIR).join(<&str>::from(self))
    }
}

#[derive(Clone, Debug)]
pub struct State {
    home: PathBuf,
    dir: PathBuf,
    owner: Access,
}

impl State {
    /// The state of a palace, or of a mount's root.
    pub fn of(dir: &Path) -> anyhow::Result<Self> {
        let owner = Access::of(&fs::metadata(dir.join(DATABASE)).or_else(|_| fs::metadata(dir))?);
        let state = Self { home: dir.to_owned(), dir: dir.join(DIR), owner };
        match read_json(&state.dir.join("format"))? {
            Some(found) if found > FORMAT => {
                Err(TooNew { what: format!("its {DIR} directory"), found, known: FORMAT }.into())
            }
            _ => Ok(state),
        }
    }

    pub fn path(&self, kind: StateDir) -> PathBuf {
        self.home.join(kind.path())
    }

    /// The palace or the root.
    pub fn home(&self) -> &Path {
        &self.home
    }

    /// The path of a file beside the subdirectories.
    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// Fails unless palacefs can write here. It follows no link in its own directory, since it removes things there, and
    /// it moves indexes in and out by renaming them.
    pub fn require_usable(&self) -> anyhow::Result<()> {
        let device = self.home.stat()?.device();
        let state_dirs =
            StateDir::VARIANTS.iter().map(|kind| (kind.path(), matches!(kind, StateDir::Replaced | StateDir::Spare)));
        for (name, holds_indexes) in [(DIR.into(), true)].into_iter().chain(state_dirs) {
            let Some(meta) = if_found(self.home.join(&name).lstat())? else { continue };
            let (name, what) = (name.display(), if meta.is_symlink() { "a symlink" } else { "not a directory" });
            anyhow::ensure!(meta.is_dir(), "its {name} is {what}; put the real directory in its place");
            anyhow::ensure!(
                !holds_indexes || meta.device() == device,
                "its {name} is on another filesystem; move it back to the palace's own"
            );
        }
        Ok(())
    }

    /// Removes something from a subdirectory, following no link on the way.
    pub fn remove(&self, kind: StateDir, name: &str, proof: &impl Proof) -> io::Result<()> {
        removal::remove_below(&self.home, &kind.path().join(name), proof)
    }

    /// The path of a subdirectory, made if need be.
    pub fn enter(&self, kind: StateDir) -> io::Result<PathBuf> {
        let (path, format) = (self.path(kind), self.dir.join("format"));
        self.dirs().ensure_dir(&self.dir)?;
        if if_found(fs::symlink_metadata(&format))?.is_none() {
            // Under a name of its own first, since the daemon and a command can be here at once.
            let draft = self.dir.join(format!("format.{:x}", fastrand::u64(..)));
            self.files().replace(&draft, format!("{FORMAT}\n").as_bytes(), Durability::Synced)?;
            disk::rename(draft, format)?;
        }
        self.dirs().ensure_dir(&path)?;
        Ok(path)
    }

    pub fn files(&self) -> Access {
        self.owner.with_mode(0o600)
    }

    pub fn dirs(&self) -> Access {
        self.owner.with_mode(0o700)
    }
}

/// A small JSON file, or `None` if it is missing or is anything else. One that cannot be read is an error.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    if !if_found(fs::symlink_metadata(path))?.is_some_and(|meta| meta.is_file()) {
        return Ok(None);
    }
    Ok(if_found(disk::read(path, 64 << 20))?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

/// [`read_json`] for each such file in `dir`.
pub fn read_all<T: DeserializeOwned>(dir: &Path) -> io::Result<impl Iterator<Item = io::Result<T>>> {
    let names = disk::names(dir)?.into_iter().filter(|name| name.ends_with(".json"));
    Ok(names.filter_map(move |name| read_json(&dir.join(name)).transpose()))
}

/// Seconds since 1970, the unit of every time that the state records.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}
