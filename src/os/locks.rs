//! Locks between palacefs's processes, which stop nobody's reads or writes, and SQLite's own, taken without SQLite.

#[cfg_attr(unix, path = "locks/unix.rs")]
#[cfg_attr(windows, path = "locks/windows.rs")]
mod system;

use std::fs::File;
use std::io;

pub use system::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lock {
    Shared,
    Exclusive,
}

impl Lock {
    /// Waits for it. It lasts until the file is closed.
    pub fn take(self, file: &File) -> io::Result<()> {
        system::take(file, self, true).map(drop)
    }

    /// False if another's is in the way.
    pub fn try_take(self, file: &File) -> io::Result<bool> {
        system::take(file, self, false)
    }
}
