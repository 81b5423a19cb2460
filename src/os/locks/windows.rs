#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::io::AsRawHandle;
use std::path::Path;

use windows_sys::Win32::Foundation::ERROR_LOCK_VIOLATION;
use windows_sys::Win32::Storage::FileSystem::{
    LOCKFILE_EXCLUSIVE_LOCK, LOCKFILE_FAIL_IMMEDIATELY, LockFileEx, UnlockFile,
};
use windows_sys::Win32::System::IO::{OVERLAPPED, OVERLAPPED_0, OVERLAPPED_0_0};

use super::Lock;
use crate::os::file::{self, Stat};
use crate::os::win32::check;
use crate::os::{SQLITE_LOCKS, users};

/// Windows enforces a lock on the bytes that it covers, so it covers one that no file has.
const BEYOND: u64 = 1 << 62;

fn lock_bytes(file: &File, bytes: Range<u64>, lock: Lock, waits: bool) -> io::Result<bool> {
    let start = OVERLAPPED_0_0 { Offset: bytes.start as u32, OffsetHigh: (bytes.start >> 32) as u32 };
    let mut place = OVERLAPPED { Anonymous: OVERLAPPED_0 { Anonymous: start }, ..OVERLAPPED::default() };
    let flags = if lock == Lock::Exclusive { LOCKFILE_EXCLUSIVE_LOCK } else { 0 }
        | if waits { 0 } else { LOCKFILE_FAIL_IMMEDIATELY };
    // SAFETY: the handle is open, and is a synchronous one, so the call has done with `place` when it returns.
    match check(unsafe { LockFileEx(file.as_raw_handle(), flags, 0, (bytes.end - bytes.start) as u32, 0, &mut place) })
    {
        Err(error) if error.raw_os_error() == Some(ERROR_LOCK_VIOLATION.cast_signed()) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

pub(super) fn take(file: &File, lock: Lock, waits: bool) -> io::Result<bool> {
    lock_bytes(file, BEYOND..BEYOND + 1, lock, waits)
}

pub fn release(file: &File) -> io::Result<()> {
    // SAFETY: the handle is open.
    check(unsafe { UnlockFile(file.as_raw_handle(), BEYOND as u32, (BEYOND >> 32) as u32, 1, 0) })
}

/// A directory cannot be locked, and an open file in it would keep it from being renamed. So this is an empty file
/// elsewhere, which is named after its inode.
pub fn for_dir(dir: &Path) -> io::Result<File> {
    let (id, locks) = (dir.stat()?.id(), users::data_dir().ok_or(io::ErrorKind::NotFound)?.join("palacefs-locks"));
    file::create_private_dir(&locks)?;
    file::options().write(true).create(true).truncate(false).open(locks.join(id.to_string()))
}

pub fn lock_database(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().read(true).write(true).open(path)?;
    Ok(lock_bytes(&file, SQLITE_LOCKS, Lock::Exclusive, false)?.then_some(file))
}

/// Holds up commits to a database that is not in WAL mode, for as long as the file returned is open. Opening the journal
/// can put off its removal, and a commit whose journal stays is rolled back.
pub fn to_open_journal(database: &Path) -> io::Result<Option<File>> {
    let (file, readers) = (File::open(database)?, SQLITE_LOCKS.start + 2..SQLITE_LOCKS.end);
    let is_locked =
        crate::os::retry(&[5; 1000], || lock_bytes(&file, readers.clone(), Lock::Shared, false).is_ok_and(|is| is));
    if is_locked { Ok(Some(file)) } else { Err(io::Error::other("it stays locked")) }
}
