//! What palacefs asks of the operating system. Apart from `mount`, no other module makes a call that only one system has.

pub mod crash;
pub mod disk;
pub mod file;
pub mod holders;
pub mod locks;
pub mod memory;
pub mod mounts;
pub mod processes;
pub mod removal;
pub mod service;
pub mod socket;
pub mod window;

use std::io;

/// The errors with which the guard fails a program's system call.
#[derive(Clone, Copy)]
pub enum Errno {
    Busy = libc::EBUSY as _,
    Io = libc::EIO as _,
    NoSpace = libc::ENOSPC as _,
    NotPermitted = libc::EPERM as _,
    QuotaExceeded = libc::EDQUOT as _,
    TooLarge = libc::EFBIG as _,
}

impl Errno {
    pub fn error(self) -> io::Error {
        io::Error::from_raw_os_error(self as i32)
    }

    pub fn is(self, error: &anyhow::Error) -> bool {
        error.downcast_ref().and_then(io::Error::raw_os_error) == Some(self as i32)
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
