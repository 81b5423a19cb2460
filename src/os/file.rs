//! What the standard library offers about a file only for one system at a time.

use std::ffi::OsStr;
use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
/// Reads and writes at an offset, which several threads can do on one file.
pub use std::os::unix::fs::FileExt as FileAt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::time::SystemTime;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};
use serde::{Deserialize, Serialize};

/// Tells a file from every other on this machine, whatever its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(u64, u64);

/// A file's inode, and when that was made. Unlike a [`FileId`] it can be stored, and tells a file from a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(u64, Option<SystemTime>);

impl Identity {
    pub fn of(meta: &Metadata) -> Self {
        Self(meta.inode(), meta.created().ok())
    }
}

pub trait Stat {
    fn device(&self) -> u64;
    fn inode(&self) -> u64;
    /// How many names it has.
    fn links(&self) -> u64;
    fn permission_bits(&self) -> u32;
    /// Bytes on disk, so a hole counts for nothing.
    fn occupied(&self) -> u64;
    /// Seconds since 1970, and nanoseconds.
    fn modified_at(&self) -> (i64, i64);

    fn id(&self) -> FileId {
        FileId(self.device(), self.inode())
    }
}

impl Stat for Metadata {
    fn device(&self) -> u64 {
        self.dev()
    }

    fn inode(&self) -> u64 {
        self.ino()
    }

    fn links(&self) -> u64 {
        self.nlink()
    }

    fn permission_bits(&self) -> u32 {
        self.mode() & 0o777
    }

    fn occupied(&self) -> u64 {
        self.blocks() * 512
    }

    fn modified_at(&self) -> (i64, i64) {
        (self.mtime(), self.mtime_nsec())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    Read,
    Write,
    ReadWrite,
}

/// What a program asked for when it opened a file.
#[derive(Clone, Copy, Debug)]
pub struct OpenFlags {
    pub mode: OpenMode,
    pub truncate: bool,
    pub append: bool,
}

impl From<libc::c_int> for OpenFlags {
    fn from(flags: libc::c_int) -> Self {
        let mode = match flags & libc::O_ACCMODE {
            libc::O_RDONLY => OpenMode::Read,
            libc::O_RDWR => OpenMode::ReadWrite,
            _ => OpenMode::Write,
        };
        Self { mode, truncate: flags & libc::O_TRUNC != 0, append: flags & libc::O_APPEND != 0 }
    }
}

/// The first offset from `from` on that may hold data. `None` if the rest of the file is a hole.
pub fn next_data(file: &File, from: u64) -> Option<u64> {
    match lseek(file, from.cast_signed(), Whence::SeekData) {
        Err(Errno::ENXIO) => None,
        found => Some(found.map_or(from, i64::cast_unsigned)),
    }
}

pub fn symlink(target: &Path, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, path)
}

/// Makes a directory, and those above it, for this user alone.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn is_writable(dir: &Path) -> bool {
    nix::unistd::access(dir, nix::unistd::AccessFlags::W_OK | nix::unistd::AccessFlags::X_OK).is_ok()
}

/// The reverse of [`OsStr::as_encoded_bytes`].
pub fn name_from_bytes(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}
