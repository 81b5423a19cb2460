//! Files: telling whether one changed, and changing one so that a power cut leaves the old or the new.

#[cfg_attr(unix, path = "disk/unix.rs")]
#[cfg_attr(windows, path = "disk/windows.rs")]
mod system;

use std::ffi::OsStr;
use std::fs::{self, DirEntry, File, Metadata};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use system::Owner;
pub use system::{free_space, rename, sync};

use super::file::{Meta, Stat, canonical};
pub use super::file::{options, path_of};
pub use super::if_found;
use super::removal::{Scratch, remove};
use super::users::User;

/// Differs whenever a file was written, truncated or replaced. Setting the mtime back does not fool it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    inode: u64,
    pub len: u64,
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(meta: &Meta) -> Self {
        Self { inode: meta.inode(), len: meta.len(), changed: meta.changed() }
    }

    pub fn at(path: &Path) -> io::Result<Option<Self>> {
        Ok(if_found(path.lstat())?.as_ref().map(Self::of))
    }
}

/// Up to `limit` bytes from the start of a file that is opened with [`options`].
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    options().open(path)?.take(limit).read_to_end(&mut bytes).map(|_| bytes)
}

/// The names in a directory that are text, sorted. A missing directory is empty.
pub fn names(dir: &Path) -> io::Result<Vec<String>> {
    names_where(dir, |_| true)
}

fn names_where(dir: &Path, is_wanted: fn(&DirEntry) -> bool) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in if_found(fs::read_dir(dir))?.into_iter().flatten() {
        names.extend(Some(entry?).filter(is_wanted).and_then(|entry| entry.file_name().into_string().ok()));
    }
    names.sort();
    Ok(names)
}

/// The same without SQLite's journals, for a directory in which other programs commit.
///
/// Windows opens a file to look at it, which can put off its removal. A commit whose journal stays is rolled back.
pub fn names_to_look_at(dir: &Path) -> io::Result<Vec<String>> {
    names_where(dir, |entry| !is_journal(entry))
}

/// An entry's type comes with the listing, so nothing is opened.
fn is_journal(entry: &DirEntry) -> bool {
    journal_of(&entry.file_name()).is_some() && !entry.file_type().is_ok_and(|kind| kind.is_dir())
}

/// The name of the database that a file of this name is the journal of.
pub fn journal_of(name: &OsStr) -> Option<&str> {
    name.to_str()?.strip_suffix("-journal")
}

/// Bytes that a tree really occupies, so a sparse file counts for little. Journals do not count.
pub fn usage(path: &Path) -> u64 {
    let Ok(meta) = path.lstat() else { return 0 };
    let entries = meta.is_dir().then(|| fs::read_dir(path).ok()).flatten().into_iter().flatten().flatten();
    let entries = entries.filter(|entry| !is_journal(entry));
    meta.occupied() + entries.map(|entry| usage(&entry.path())).sum::<u64>()
}

/// Whether something failed for want of space.
pub fn is_full(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), sync)
}

/// Swaps two directories. It is one step wherever the filesystem can do that, and three moves elsewhere, between which
/// `old` is at a name beside `new`.
pub fn exchange(new: &Path, old: &Path) -> io::Result<()> {
    if system::swap(new, old)? {
        return Ok(());
    }
    let aside = with_suffix(new, &format!(".swap-{:08x}", fastrand::u32(..)));
    move_dir(old, &aside)?;
    if let Err(error) = move_dir(new, old) {
        move_dir(&aside, old)?;
        return Err(error);
    }
    move_dir(&aside, new)
}

/// Renames a directory. overlayfs refuses that for one from a lower layer. Its entries then move one by one into a new
/// directory. After a failure they are moved back.
pub fn move_dir(from: &Path, to: &Path) -> io::Result<()> {
    let error = match rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => error,
        outcome => return outcome,
    };
    // Through a mount of palacefs, some entries are hidden and others may not be moved.
    let (meta, is_guarded) = (fs::symlink_metadata(from)?, super::mounts::guarding(from).is_some());
    if !meta.is_dir() || is_guarded {
        return Err(error);
    }
    let move_entries = |from: &Path, to: &Path| {
        let names = fs::read_dir(from)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        names.iter().try_for_each(|name| move_dir(&from.join(name), &to.join(name)))?;
        sync(to).and_then(|()| fs::remove_dir(from))
    };
    Access::of(&meta).ensure_dir(to)?;
    move_entries(from, to).inspect_err(|_| drop(move_entries(to, from)))
}

/// The absolute path without symlinks, as far as it can be followed: its end may be missing, or lie in a dead mount.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    let (mut known, mut rest) = (std::path::absolute(path)?.components().collect::<PathBuf>(), PathBuf::new());
    for _ in 0..4096 {
        let error = match canonical(&known) {
            Ok(real) => return Ok(real.join(rest).components().collect()),
            Err(error) => error,
        };
        let (Some(parent), Some(name)) = (known.parent(), known.file_name()) else { return Err(error) };
        known = match fs::read_link(&known) {
            Ok(target) => parent.join(target).components().collect(),
            Err(_) => {
                rest = Path::new(name).join(rest);
                parent.to_owned()
            }
        };
    }
    Err(io::Error::other("too many levels of symbolic links"))
}

/// Whether a relative path has nothing but names in it.
pub fn stays_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, std::path::Component::Normal(_)))
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Whether a write must survive a power cut, or may be lost to one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    Synced,
    Cached,
}

/// The owner and mode that new files take, so that root leaves a user's palace usable by that user.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    owner: Owner,
    mode: u32,
}

impl Access {
    pub fn of(meta: &Metadata) -> Self {
        Self { owner: Owner::of(meta), mode: system::mode_of(meta) }
    }

    /// This process's user, with no access for anyone else.
    pub fn own() -> Self {
        Self { owner: Owner::own(), mode: 0o600 }
    }

    pub fn owns(self, meta: &Metadata) -> bool {
        self.is_of(&Owner::of(meta).user())
    }

    pub fn is_of(self, user: &User) -> bool {
        self.owner.user() == *user
    }

    pub fn with_mode(self, mode: u32) -> Self {
        Self { mode, ..self }
    }

    /// `path` is the file's. Windows goes by that, and Unix by the open file.
    pub fn apply(self, file: &File, path: &Path) -> io::Result<()> {
        self.owner.take(file, path, self.mode)
    }

    /// A new, empty file in place of whatever had the name. Other links to the old file keep their bytes.
    pub fn create(self, path: &Path) -> io::Result<File> {
        remove(path, &Scratch)?;
        let file = options().write(true).create_new(true).open(path)?;
        self.apply(&file, path)?;
        Ok(file)
    }

    /// Makes sure of a real directory at `path`, durably.
    pub fn ensure_dir(self, path: &Path) -> io::Result<()> {
        match system::create_dir(path) {
            Ok(()) => {
                self.apply(&options().open(path)?, path)?;
                sync_parent(path)
            }
            Err(_) if fs::symlink_metadata(path).is_ok_and(|meta| meta.is_dir()) => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Err(io::Error::other(format!("{:?} is not a real directory", path.file_name().unwrap_or_default())))
            }
            Err(error) => Err(error),
        }
    }

    /// The same, and for those above it that are missing.
    pub fn ensure_dirs(self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|dir| !dir.is_dir()).collect();
        missing.into_iter().rev().try_for_each(|dir| self.ensure_dir(dir))
    }

    /// Gives `path` these bytes in one step.
    pub fn replace(self, path: &Path, bytes: &[u8], durability: Durability) -> io::Result<()> {
        self.replace_with(path, durability, |mut file| file.write_all(bytes))
    }

    /// Gives `path` what `fill` writes, in one step.
    pub fn replace_with(
        self,
        path: &Path,
        durability: Durability,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        let draft = with_suffix(path, ".new");
        let outcome = self.create(&draft).and_then(|file| {
            fill(&file)?;
            if durability == Durability::Synced {
                file.sync_all()?;
            }
            rename(&draft, path)
        });
        if outcome.is_err() {
            let _ = remove(&draft, &Scratch);
        }
        outcome?;
        if durability == Durability::Synced { sync_parent(path) } else { Ok(()) }
    }
}
