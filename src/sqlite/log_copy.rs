//! A write-ahead log that is being copied in. The last connection to close would fold in the part that has come, and
//! remove the file under its copier.

use std::path::Path;

use crate::os::disk::with_suffix;
use crate::os::{holders, locks};

/// Whether some program has the log open and none has the database open, which is not how SQLite uses them. This opens and
/// closes the database, so the process must have no connection to it.
pub fn is_log_being_copied(database: &Path) -> bool {
    let is_open = |file: &Path| holders::require_unused(file, &[file.to_owned()]).is_err();
    let log = with_suffix(database, "-wal");
    // The lock is far quicker to ask than the list of open files, and a running Chroma holds it.
    let is_unlocked = || locks::lock_database(database).is_ok_and(|lock| lock.is_some());
    log.exists() && is_unlocked() && is_open(&log) && !is_open(database)
}
