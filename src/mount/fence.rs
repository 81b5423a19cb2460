//! Keeps everyone who does not come through the mount out of the covered databases.
//!
//! Locks are left to the kernel, so a client's lock sits on the mount's inode, and a lock on the covered file is another
//! lock. A process that reaches that file, through an earlier bind mount, from an old working directory or after a lazy
//! unmount, would corrupt it. So the daemon holds all of SQLite's locks on it, and such a process finds it locked.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::os::Errno;
use crate::os::file::{FileId, Stat};
use crate::os::locks;

/// The locked files, by device and inode.
#[derive(Default)]
pub struct Fences(Mutex<FxHashMap<FileId, File>>);

impl Fences {
    /// Locks a covered database for as long as the daemon lives. Fails with `EBUSY` if an outsider is using it.
    pub fn raise(&self, database: &Path) -> io::Result<()> {
        let meta = database.stat()?;
        for pause in [0, 10, 40, 200, 750] {
            std::thread::sleep(Duration::from_millis(pause));
            let mut fences = self.0.lock();
            if fences.contains_key(&meta.id()) {
                return Ok(());
            }
            if let Some(file) = locks::lock_database(database)? {
                let meta = file.stat()?;
                fences.insert(meta.id(), file);
                return Ok(());
            }
        }
        Err(Errno::Busy.error())
    }

    /// For a daemon that has done with all databases.
    pub fn lower(&self) {
        self.0.lock().clear();
    }

    /// Lets go of the databases that have been removed, which frees their space.
    pub fn prune(&self) {
        self.0.lock().retain(|_, file| !file.stat().is_ok_and(|meta| meta.links() == 0));
    }
}
