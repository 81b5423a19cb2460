//! What palacefs asks of the operating system. Apart from `mount`, no other module makes a call that only one system has.

pub mod crash;
pub mod disk;
pub mod file;
pub mod holders;
#[cfg(target_os = "linux")]
pub mod locks;
pub mod memory;
pub mod mounts;
pub mod processes;
pub mod removal;
pub mod window;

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
    pub fn error(self) -> std::io::Error {
        std::io::Error::from_raw_os_error(match self {
            Self::Busy => libc::EBUSY,
            Self::Io => libc::EIO,
            Self::NoSpace => libc::ENOSPC,
            Self::NotPermitted => libc::EPERM,
            Self::QuotaExceeded => libc::EDQUOT,
            Self::TooLarge => libc::EFBIG,
        })
    }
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
