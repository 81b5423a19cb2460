//! What palacefs asks of the operating system, apart from FUSE itself.

pub mod crash;
pub mod disk;
pub mod holders;
#[cfg(feature = "mount")]
pub mod locks;
pub mod memory;
pub mod mounts;
pub mod processes;
pub mod removal;
pub mod window;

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
