//! What the standard library offers about a file only for one system at a time.

#[cfg_attr(unix, path = "file/unix.rs")]
#[cfg_attr(windows, path = "file/windows.rs")]
mod system;

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
pub use system::*;

/// Tells a file from every other on this machine, whatever its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{_0:x}-{_1:x}")]
pub struct FileId(u64, u64);

/// A file's inode, and when that was made. Unlike a [`FileId`] it can be stored, and tells a file from a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(u64, Option<SystemTime>);

impl Identity {
    pub fn of(meta: &Meta) -> Self {
        Self(meta.inode(), meta.born())
    }
}

/// The way to a [`Meta`]. The standard library's metadata does not say on Windows which file it is of.
pub trait Stat {
    fn stat(&self) -> io::Result<Meta>;

    /// Of a symlink itself.
    fn lstat(&self) -> io::Result<Meta> {
        self.stat()
    }
}

impl Stat for File {
    fn stat(&self) -> io::Result<Meta> {
        Meta::of(self)
    }
}

impl Stat for Path {
    fn stat(&self) -> io::Result<Meta> {
        Meta::at(self, true)
    }

    fn lstat(&self) -> io::Result<Meta> {
        Meta::at(self, false)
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
