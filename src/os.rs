//! What palacefs asks of the operating system. Apart from `mount`, no other module makes a call that only one system has.
//!
//! A module here has what all systems share, and takes the rest from a file for each of them.

pub mod crash;
pub mod disk;
pub mod file;
pub mod holders;
pub mod locks;
pub mod memory;
pub mod mounts;
pub mod pinned;
pub mod processes;
pub mod removal;
pub mod service;
pub mod socket;
pub mod users;
#[cfg(windows)]
mod win32;
pub mod window;

use std::io;

/// The bytes of a database on which SQLite takes all its locks. It stores nothing in them.
const SQLITE_LOCKS: std::ops::Range<u64> = 0x4000_0000..0x4000_0200;

/// The errors with which the guard fails a program's system call.
#[derive(Clone, Copy)]
pub enum Errno {
    Busy,
    Io,
    NoSpace,
    NotPermitted,
    QuotaExceeded,
    TooLarge,
}

impl Errno {
    #[cfg(unix)]
    fn code(self) -> i32 {
        match self {
            Self::Busy => libc::EBUSY,
            Self::Io => libc::EIO,
            Self::NoSpace => libc::ENOSPC,
            Self::NotPermitted => libc::EPERM,
            Self::QuotaExceeded => libc::EDQUOT,
            Self::TooLarge => libc::EFBIG,
        }
    }

    #[cfg(windows)]
    fn code(self) -> i32 {
        use windows_sys::Win32::Foundation as win;
        u32::cast_signed(match self {
            Self::Busy => win::ERROR_BUSY,
            Self::Io => win::ERROR_IO_DEVICE,
            Self::NoSpace => win::ERROR_DISK_FULL,
            Self::NotPermitted => win::ERROR_ACCESS_DENIED,
            Self::QuotaExceeded => win::ERROR_DISK_QUOTA_EXCEEDED,
            Self::TooLarge => win::ERROR_FILE_TOO_LARGE,
        })
    }

    pub fn error(self) -> io::Error {
        io::Error::from_raw_os_error(self.code())
    }

    pub fn is(self, error: &anyhow::Error) -> bool {
        error.downcast_ref().and_then(io::Error::raw_os_error) == Some(self.code())
    }
}

/// Turns "no such file" into `None`.
pub fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        result => result.map(Some),
    }
}

/// Whether `succeeds` is true at once, or after one of these pauses, in milliseconds.
pub fn retry(pauses: &[u64], mut succeeds: impl FnMut() -> bool) -> bool {
    std::iter::once(&0).chain(pauses).any(|pause| {
        std::thread::sleep(std::time::Duration::from_millis(*pause));
        succeeds()
    })
}

/// The answer to a question about another process, which the system may refuse to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Yes,
    No,
    CannotTell,
}

impl From<Option<bool>> for Answer {
    fn from(known: Option<bool>) -> Self {
        known.map_or(Self::CannotTell, |holds| if holds { Self::Yes } else { Self::No })
    }
}
