//! A directory that a daemon keeps working in.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use super::file::{FileId, Stat, path_of};

/// On Linux it stays the same directory when it is renamed or covered by a mount. Elsewhere it is whatever has its
/// path: macOS has no path through a descriptor, and on Windows a handle would keep its parent from being renamed.
pub struct PinnedDir {
    handle: Option<File>,
    way: PathBuf,
    id: FileId,
}

impl PinnedDir {
    pub fn at(path: &Path) -> io::Result<Self> {
        if cfg!(target_os = "linux") {
            return Self::of(File::open(path)?);
        }
        Ok(Self { handle: None, way: path.to_owned(), id: path.stat()?.id() })
    }

    pub fn of(handle: File) -> io::Result<Self> {
        Ok(Self { way: path_of(&handle), id: handle.stat()?.id(), handle: Some(handle) })
    }

    pub fn id(&self) -> FileId {
        self.id
    }

    /// The way to its files.
    pub fn way(&self) -> &Path {
        &self.way
    }

    /// The path that it has now.
    pub fn path(&self) -> PathBuf {
        if self.handle.is_some() { self.way.read_link().unwrap_or_default() } else { self.way.clone() }
    }
}
