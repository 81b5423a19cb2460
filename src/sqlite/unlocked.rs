//! A look that takes no lock, at a covered database or at a private copy.
//!
//! The kernel locks a directory until a rename in it is answered, and a client in mid-transaction needs that directory
//! for its journal. So the verdict on a rename cannot wait for SQLite. Such a look is exact when no transaction is being
//! committed; otherwise it can fail, or show either side of that transaction.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Once;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, ffi};

use super::direct::{answer, define_functions, is_in_wal_mode, transact, uri};
use super::{Database, Error, Mode, Row, Statement};
use crate::os::disk::{if_found, with_suffix};
use crate::os::file::{FileAt, FileId, Stat};

const PLAIN_VFS: &CStr = if cfg!(windows) { c"win32-longpath-none" } else { c"unix-none" };
const VFS: &CStr = c"palacefs-unlocked";
/// The same, and it finds no journal.
const BLIND_VFS: &CStr = c"palacefs-blind";
static REGISTERED: Once = Once::new();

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

/// The same look at one commit after another. Reading the schema and the statements costs far more than running them, so
/// outside WAL mode it keeps those from one commit to the next.
#[derive(Default)]
pub struct Follower(Option<(FileId, u32, Connection)>);

/// A [`Follower`] at one commit.
pub struct Look<'a> {
    follower: &'a mut Follower,
    plain: UnlockedDb,
}

impl Follower {
    pub fn look(&mut self, path: &Path) -> Look<'_> {
        Look { follower: self, plain: UnlockedDb { path: path.to_owned() } }
    }

    /// `None` if it takes a new connection to say.
    fn run(&mut self, path: &Path, batch: &[Statement]) -> Option<Vec<Vec<Row>>> {
        let (kept, file, mut counter) = (self.0.take(), File::open(path).ok()?, [0; 4]);
        file.read_exact_at(&mut counter, 24).ok().filter(|()| is_in_wal_mode(&file).is_ok_and(|is_wal| !is_wal))?;
        let (id, counter) = (file.stat().ok()?.id(), u32::from_be_bytes(counter));
        let db = match kept {
            // Otherwise the file may have been overwritten, with another schema.
            Some((same, last, db)) if same == id && counter.wrapping_sub(last) <= 1 => db,
            _ => {
                REGISTERED.call_once(register);
                let access = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
                let db = Connection::open_with_flags_and_vfs(uri(path, ""), access, BLIND_VFS).ok()?;
                db.execute_batch("PRAGMA writable_schema = ON")
                    .and_then(|()| define_functions(&db))
                    .ok()
                    .map(|()| db)?
            }
        };
        let rows = answer(&db, Mode::Inspect, batch).ok()?;
        // No page is kept: a commit that is rolled back leaves its number to the next.
        self.0 = db.release_memory().ok().map(|()| (id, counter, db));
        Some(rows)
    }
}

impl Database for Look<'_> {
    fn run(&mut self, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        self.follower.run(&self.plain.path, batch).map_or_else(|| self.plain.run(mode, batch), Ok)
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
    REGISTERED.call_once(register);
    Connection::open_with_flags_and_vfs(uri(path, query), access | OpenFlags::SQLITE_OPEN_URI, VFS)
}

/// Registers SQLite's lock-free VFS under a new name, with paths left as they are: SQLite would resolve
/// `/proc/self/fd/N` to the directory's name, which leads back into the mount.
fn register() {
    // SAFETY: `sqlite3_vfs_find` returns null or a VFS that lives as long as the process. The copy is leaked, so it
    // does too, and registering it overwrites only its `pNext`.
    unsafe {
        let Some(plain) = ffi::sqlite3_vfs_find(PLAIN_VFS.as_ptr()).as_ref() else { return };
        let vfs = ffi::sqlite3_vfs { zName: VFS.as_ptr(), xFullPathname: Some(keep_path), ..*plain };
        let blind = ffi::sqlite3_vfs { zName: BLIND_VFS.as_ptr(), xAccess: Some(find_nothing), ..vfs };
        ffi::sqlite3_vfs_register(Box::leak(Box::new(vfs)), 0);
        ffi::sqlite3_vfs_register(Box::leak(Box::new(blind)), 0);
    }
}

unsafe extern "C" fn find_nothing(_: *mut ffi::sqlite3_vfs, _: *const c_char, _: c_int, found: *mut c_int) -> c_int {
    // SAFETY: SQLite passes a place for the answer.
    unsafe { *found = 0 };
    ffi::SQLITE_OK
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_sees_each_commit_also_in_a_file_that_has_grown_or_been_overwritten() {
        let dir = tempfile::tempdir().unwrap();
        let (path, other, mut follower) = (dir.path().join("a"), dir.path().join("b"), Follower::default());
        let write = |path: &Path, sql| Connection::open(path).unwrap().execute_batch(sql).unwrap();
        let mut total = || {
            let rows = follower.look(&path).select(Mode::Inspect, "SELECT sum(length(x)) FROM t", &[]).unwrap();
            (rows[0][0].integer().unwrap(), follower.0.is_some())
        };
        write(&path, "CREATE TABLE t (x); CREATE TABLE u (x); INSERT INTO t VALUES ('a')");
        assert_eq!(total(), (1, true));
        let before = std::fs::read(&path).unwrap();
        write(&path, "INSERT INTO t VALUES (zeroblob(100000))");
        std::fs::write(with_suffix(&path, "-journal"), [1; 1000]).unwrap();
        assert_eq!(total(), (100_001, true));
        std::fs::write(with_suffix(&path, "-journal"), []).and_then(|()| std::fs::write(&path, before)).unwrap();
        write(&path, "INSERT INTO t VALUES (zeroblob(100001))");
        assert_eq!(total(), (100_002, true));
        write(&other, "CREATE TABLE u (x); CREATE TABLE t (x); INSERT INTO t VALUES ('abc')");
        std::fs::write(&path, std::fs::read(other).unwrap()).unwrap();
        assert_eq!(total(), (3, true));
        write(&path, "PRAGMA journal_mode = WAL; INSERT INTO t VALUES ('d')");
        assert_eq!(total(), (4, false));
    }
}
