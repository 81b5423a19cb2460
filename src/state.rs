//! The `.palacefs` directories, in which palacefs keeps what is its own. `docs/formats.md` describes each file.
//!
//! Everything here belongs to the palace's owner and is readable by nobody else. Reading creates nothing.

pub mod audit;
pub mod draft;
pub mod intent;
pub mod seal;

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::chroma::names::DATABASE;
use crate::system::disk::{self, Access, Durability, if_found};

pub const DIR: &str = ".palacefs";
/// The version of the directory's layout and of the small files in it.
const FORMAT: u32 = 1;

#[derive(Debug, thiserror::Error)]
#[error("{what} has format {found}, and this palacefs reads up to {known}; upgrade palacefs")]
pub struct TooNew {
    pub what: String,
    pub found: u32,
    pub known: u32,
}

/// The subdirectories.
#[derive(Clone, Copy)]
pub enum Room {
    // In a palace.
    Intents,
    Ledger,
    Replaced,
    Seals,
    Spare,
    // At a mount's root.
    Alarms,
    Audit,
    Blocks,
    Scratch,
    Snapshots,
}

impl Room {
    pub fn name(self) -> &'static str {
        match self {
            Self::Intents => "intents",
            Self::Ledger => "ledger",
            Self::Replaced => "replaced",
            Self::Seals => "seals",
            Self::Spare => "spare",
            Self::Alarms => "alarms",
            Self::Audit => "audit",
            Self::Blocks => "blocks",
            Self::Scratch => "scratch",
            Self::Snapshots => "snapshots",
        }
    }
}

#[derive(Clone, Debug)]
pub struct State {
    dir: PathBuf,
    owner: Access,
}

impl State {
    /// The state of a palace, or of a mount's root.
    pub fn of(dir: &Path) -> anyhow::Result<Self> {
        let owner = Access::of(&fs::metadata(dir.join(DATABASE)).or_else(|_| fs::metadata(dir))?);
        let state = Self { dir: dir.join(DIR), owner };
        match read_json(&state.dir.join("format")) {
            Some(found) if found > FORMAT => {
                Err(TooNew { what: format!("its {DIR} directory"), found, known: FORMAT }.into())
            }
            _ => Ok(state),
        }
    }

    pub fn path(&self, room: Room) -> PathBuf {
        self.dir.join(room.name())
    }

    /// The path of a room, made if need be.
    pub fn enter(&self, room: Room) -> io::Result<PathBuf> {
        let (path, format) = (self.path(room), self.dir.join("format"));
        self.dirs().ensure_dir(&self.dir)?;
        if if_found(fs::symlink_metadata(&format))?.is_none() {
            // Under a name of its own first, since the daemon and a command can be here at once.
            let draft = self.dir.join(format!("format.{:x}", fastrand::u64(..)));
            self.files().replace(&draft, format!("{FORMAT}\n").as_bytes(), Durability::Synced)?;
            fs::rename(draft, format)?;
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

/// A small JSON file, or `None` if it is missing or is anything else.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let mut bytes = Vec::new();
    disk::options().open(path).ok()?.take(1 << 20).read_to_end(&mut bytes).ok()?;
    serde_json::from_slice(&bytes).ok()
}

/// Seconds since 1970, the unit of every time that the state records.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}
