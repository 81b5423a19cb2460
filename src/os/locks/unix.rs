#![expect(clippy::disallowed_methods, reason = "these are the calls that all others use")]

use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use super::Lock;
use crate::os::SQLITE_LOCKS;
use crate::os::disk::{if_found, with_suffix};

pub(super) fn take(file: &File, lock: Lock, waits: bool) -> io::Result<bool> {
    let outcome = match (lock, waits) {
        (Lock::Shared, true) => file.lock_shared().map_err(TryLockError::Error),
        (Lock::Exclusive, true) => file.lock().map_err(TryLockError::Error),
        (Lock::Shared, false) => file.try_lock_shared(),
        (Lock::Exclusive, false) => file.try_lock(),
    };
    match outcome {
        Err(TryLockError::Error(error)) => Err(error),
        outcome => Ok(outcome.is_ok()),
    }
}

pub fn release(file: &File) -> io::Result<()> {
    file.unlock()
}

/// The file whose [`Lock`] is a directory's.
pub fn for_dir(dir: &Path) -> io::Result<File> {
    File::open(dir)
}

/// Held throughout a write transaction: in the database in rollback mode, and in its `-shm` file in WAL mode.
const WRITER: [(&str, Range<u64>); 2] = [("", 0x4000_0001..0x4000_0002), ("-shm", 120..121)];

fn lock(kind: impl Into<libc::c_int>, bytes: &Range<u64>) -> libc::flock {
    let (l_start, l_len) = (bytes.start as _, (bytes.end - bytes.start) as _);
    libc::flock { l_type: kind.into() as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 }
}

/// Keeps every SQLite out of a database for as long as the file returned is open. `None` if one is using it just now.
/// A database that this user cannot write gets a read lock, which still stops any commit.
pub fn lock_database(path: &Path) -> io::Result<Option<File>> {
    let (file, kind) = match File::options().read(true).write(true).open(path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem) => {
            (File::open(path)?, libc::F_RDLCK)
        }
        file => (file?, libc::F_WRLCK),
    };
    let all = lock(kind, &SQLITE_LOCKS);
    let request = cfg_select! {
        target_os = "linux" => FcntlArg::F_OFD_SETLK(&all),
        _ => FcntlArg::F_SETLK(&all),
    };
    match fcntl(&file, request) {
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
        outcome => Ok(outcome.map(|_| Some(file))?),
    }
}

/// The process that is in a write transaction, by a number below 1 if it has none here. Looking takes no lock, so it
/// cannot make a writer fail.
#[cfg(target_os = "linux")]
pub fn writer(database: &Path) -> io::Result<Option<libc::pid_t>> {
    for (suffix, bytes) in &WRITER {
        let Some(file) = if_found(File::open(with_suffix(database, suffix)))? else { continue };
        let mut found = lock(libc::F_RDLCK, bytes);
        fcntl(&file, FcntlArg::F_OFD_GETLK(&mut found))?;
        if i32::from(found.l_type) != libc::F_UNLCK {
            return Ok(Some(found.l_pid));
        }
    }
    Ok(None)
}

/// Nothing is needed, since an open file is removed like any other.
#[expect(clippy::unnecessary_wraps, reason = "on Windows it can fail")]
pub fn to_open_journal(_database: &Path) -> io::Result<Option<File>> {
    Ok(None)
}
