//! SQLite's byte locks, taken and tested without SQLite.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use super::disk::{if_found, with_suffix};

/// The bytes of a database on which SQLite takes all its locks.
const ALL: Range<i64> = 0x4000_0000..0x4000_0200;
/// Held throughout a write transaction: in the database in rollback mode, and in its `-shm` file in WAL mode.
const WRITER: [(&str, Range<i64>); 2] = [("", 0x4000_0001..0x4000_0002), ("-shm", 120..121)];

fn lock(kind: libc::c_int, bytes: &Range<i64>) -> libc::flock {
    let (l_start, l_len) = (bytes.start, bytes.end - bytes.start);
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 }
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
    let all = lock(kind, &ALL);
    let request = cfg_select! {
        target_os = "linux" => FcntlArg::F_OFD_SETLK(&all),
        _ => FcntlArg::F_SETLK(&all),
    };
    match fcntl(&file, request) {
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
        outcome => Ok(outcome.map(|_| Some(file))?),
    }
}

/// Whether some process is in a write transaction. Looking takes no lock, so it cannot make a writer fail.
#[cfg(target_os = "linux")]
pub fn is_being_written(database: &Path) -> io::Result<bool> {
    for (suffix, bytes) in &WRITER {
        let Some(file) = if_found(File::open(with_suffix(database, suffix)))? else { continue };
        let mut found = lock(libc::F_RDLCK, bytes);
        fcntl(&file, FcntlArg::F_OFD_GETLK(&mut found))?;
        if i32::from(found.l_type) != libc::F_UNLCK {
            return Ok(true);
        }
    }
    Ok(false)
}
