//! A look that takes no lock, at a covered database or at a private copy.
//!
//! The kernel locks a directory until a rename in it is answered, and a client in mid-transaction needs that directory
//! for its journal. So the verdict on a rename cannot wait for SQLite. Such a look is exact when no transaction is being
//! committed; otherwise it can fail, or show either side of that transaction.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};
use std::sync::Once;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, ffi};

use super::direct::{transact, uri};
use super::{Database, Error, Mode, Row, Statement};
use crate::os::disk::{if_found, with_suffix};

const VFS: &CStr = c"palacefs-unlocked";

pub struct UnlockedDb {
    /// A path through `/proc/self/fd`, which leads under the mount.
    pub path: PathBuf,
}

impl Database for UnlockedDb {
    fn run(&mut self, _: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        let wal = if_found(with_suffix(&self.path, "-wal").symlink_metadata());
        let has_wal =
            wal.map_err(|error| Error::Failed(error.to_string()))?.is_some_and(|wal| wal.is_file() && wal.len() > 0);
        let db = open_unlocked(&self.path, if has_wal { "" } else { "immutable=1" }, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        // Exclusive mode keeps the WAL's index in this process instead of in `-shm`. A writable schema, on a connection
        // that cannot write, makes SQLite accept a first page that already counts pages still to be written.
        db.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA writable_schema = ON")?;
        Ok(transact(&db, Mode::Inspect, batch)?)
    }
}

/// A covered database that this process has locked all others out of, so that SQLite needs no lock of its own.
pub struct Exclusive {
    pub path: PathBuf,
}

impl Database for Exclusive {
    fn run(&mut self, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        let db = open_unlocked(&self.path, "", OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
        Ok(transact(&db, mode, batch)?)
    }
}

/// For filling a file that nobody else knows of. Nothing is journalled or synced.
pub fn open_private(path: &Path) -> rusqlite::Result<Connection> {
    let db = open_unlocked(path, "", OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    db.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        .map(|()| db)
}

/// Opens a database by the very path given, and never locks it.
pub(super) fn open_unlocked(path: &Path, query: &str, access: OpenFlags) -> rusqlite::Result<Connection> {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(register);
    Connection::open_with_flags_and_vfs(uri(path, query), access | OpenFlags::SQLITE_OPEN_URI, VFS)
}

/// Registers SQLite's lock-free VFS under a new name, with paths left as they are: SQLite would resolve
/// `/proc/self/fd/N` to the directory's name, which leads back into the mount.
fn register() {
    // SAFETY: `sqlite3_vfs_find` returns null or a VFS that lives as long as the process. The copy is leaked, so it
    // does too, and registering it overwrites only its `pNext`.
    unsafe {
        let Some(plain) = ffi::sqlite3_vfs_find(c"unix-none".as_ptr()).as_ref() else { return };
        let vfs = ffi::sqlite3_vfs { zName: VFS.as_ptr(), xFullPathname: Some(keep_path), ..*plain };
        ffi::sqlite3_vfs_register(Box::leak(Box::new(vfs)), 0);
    }
}

unsafe extern "C" fn keep_path(_: *mut ffi::sqlite3_vfs, path: *const c_char, room: c_int, out: *mut c_char) -> c_int {
    // SAFETY: SQLite passes a terminated string, and a separate buffer of `room` bytes.
    unsafe {
        let len = CStr::from_ptr(path).count_bytes() + 1;
        if usize::try_from(room).is_ok_and(|room| len <= room) {
            std::ptr::copy_nonoverlapping(path, out, len);
            ffi::SQLITE_OK
        } else {
            ffi::SQLITE_CANTOPEN
        }
    }
}
