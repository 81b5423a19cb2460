use std::ffi::OsStr;
use std::fs::{DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
/// Reads and writes at an offset, which several threads can do on one file.
pub use std::os::unix::fs::FileExt as FileAt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use super::{FileId, OpenFlags, OpenMode};

#[derive(Clone, Debug, derive_more::Deref, derive_more::From)]
pub struct Meta(Metadata);

impl Meta {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(Self)
    }

    pub(super) fn at(path: &Path, follows: bool) -> io::Result<Self> {
        if follows { path.metadata() } else { path.symlink_metadata() }.map(Self)
    }

    pub fn id(&self) -> FileId {
        FileId(self.device(), self.inode())
    }

    pub fn device(&self) -> u64 {
        self.dev()
    }

    pub fn inode(&self) -> u64 {
        self.ino()
    }

    /// How many names it has.
    pub fn links(&self) -> u64 {
        self.nlink()
    }

    pub fn permission_bits(&self) -> u32 {
        self.mode() & 0o777
    }

    /// Bytes on disk, so a hole counts for nothing.
    pub fn occupied(&self) -> u64 {
        self.blocks() * 512
    }

    /// Seconds since 1970, and nanoseconds.
    pub fn modified_at(&self) -> (i64, i64) {
        (self.mtime(), self.mtime_nsec())
    }

    /// Differs after any change, and cannot be set.
    pub fn changed(&self) -> (i64, i64) {
        (self.ctime(), self.ctime_nsec())
    }

    pub(super) fn born(&self) -> Option<SystemTime> {
        self.created().ok()
    }
}

/// Options that neither follow a symlink nor wait on a FIFO that has taken the file's name.
pub fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

/// All of a file, also of a database that SQLite has locked.
pub fn whole(mut file: &File) -> io::Result<impl Read> {
    file.rewind().map(|()| file)
}

/// A path to whatever a descriptor refers to, also after it was renamed or covered by a mount. It needs Linux.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)).into()
}

/// A relative path as every system reads it.
pub fn portable(path: &Path) -> PathBuf {
    path.to_owned()
}

/// A path as C libraries need it, whatever its length.
pub fn for_library(path: &Path) -> PathBuf {
    path.to_owned()
}

/// The absolute path without symlinks, of something that exists.
pub fn canonical(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize()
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
