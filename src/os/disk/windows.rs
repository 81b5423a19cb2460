use std::fs::{self, File, Metadata};
use std::io;
use std::path::Path;
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::{
    ERROR_ACCESS_DENIED, ERROR_INVALID_FUNCTION, ERROR_NOT_SUPPORTED, ERROR_SHARING_VIOLATION,
};
use windows_sys::Win32::Storage::FileSystem::GetDiskFreeSpaceExW;

use crate::os::users::{self, User};
use crate::os::win32::{check, wide};
use crate::os::{file, retry};

/// All that palacefs makes belongs to the user who runs it, and is private.
#[derive(Clone, Copy, Debug)]
pub struct Owner;

impl Owner {
    pub fn of(_: &Metadata) -> Self {
        Self
    }

    pub fn own() -> Self {
        Self
    }

    pub fn user(self) -> User {
        User::own()
    }

    pub fn take(self, _: &File, path: &Path, _: u32) -> io::Result<()> {
        users::keep_private(&file::for_library(path))
    }
}

pub fn mode_of(_: &Metadata) -> u32 {
    0o600
}

pub fn create_dir(path: &Path) -> io::Result<()> {
    fs::create_dir(path)
}

fn is_any(error: &io::Error, codes: &[u32]) -> bool {
    error.raw_os_error().is_some_and(|code| codes.contains(&code.cast_unsigned()))
}

#[expect(unsafe_code, reason = "the standard library has no such call")]
pub fn free_space(path: &Path) -> io::Result<u64> {
    let dir = if path.metadata()?.is_dir() { path } else { path.parent().unwrap_or(path) };
    let (dir, mut free) = (wide(file::for_library(dir).join("")), 0);
    // SAFETY: the path is terminated, and the other figures may be null.
    check(unsafe { GetDiskFreeSpaceExW(dir.as_ptr(), &mut free, null_mut(), null_mut()) }).map(|()| free)
}

/// It takes a handle for writing. Some filesystems, and some directories such as a drive's root, give none for a directory.
pub fn sync(path: &Path) -> io::Result<()> {
    let refusals = [ERROR_ACCESS_DENIED, ERROR_INVALID_FUNCTION, ERROR_NOT_SUPPORTED, ERROR_SHARING_VIOLATION];
    match file::options().write(true).open(path).and_then(|file| file.sync_all()) {
        Err(error) if is_any(&error, &refusals) && path.is_dir() => Ok(()),
        outcome => outcome,
    }
}

/// As on Unix, a directory can take an empty one's name. A virus scanner or an indexer, which opens each new file for a
/// moment, is waited for.
#[expect(clippy::disallowed_methods, reason = "this is the call that all others use")]
pub fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    let (from, to, mut outcome) = (from.as_ref(), to.as_ref(), Ok(()));
    if [from, to].iter().all(|path| path.symlink_metadata().is_ok_and(|meta| meta.is_dir())) {
        fs::remove_dir(to)?;
    }
    retry(&[10, 30, 100, 300], || {
        outcome = fs::rename(from, to);
        !outcome.as_ref().is_err_and(|error| is_any(error, &[ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION]))
    });
    outcome
}

pub fn swap(_: &Path, _: &Path) -> io::Result<bool> {
    Ok(false)
}
