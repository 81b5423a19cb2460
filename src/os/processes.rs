//! Who is calling, and how programs are started.

#[cfg_attr(unix, path = "processes/unix.rs")]
#[cfg_attr(windows, path = "processes/windows.rs")]
mod system;
#[cfg_attr(target_os = "linux", path = "processes/procfs.rs")]
#[cfg_attr(not(target_os = "linux"), path = "processes/no_procfs.rs")]
mod table;

use std::fs;

use serde::{Deserialize, Serialize};
pub use system::*;

use super::Answer;

/// The name of every palacefs process, by which each knows the others.
const OWN_NAME: &std::ffi::CStr = c"palacefs";

/// The id of a process or of a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pid(pub u32);

impl Pid {
    /// Stands for every process that cannot be identified. It is the id that the kernel gives for one in a namespace
    /// that cannot be seen from here.
    pub const UNKNOWN: Self = Self(0);

    pub fn own() -> Self {
        Self(std::process::id())
    }

    /// The process of the thread with this id. FUSE names the calling thread, and Chroma calls from many.
    pub fn process(self) -> Option<Self> {
        table::process(self)
    }

    /// Whether the process is gone, or would be if its system call returned.
    pub fn is_dying(self) -> Answer {
        if self == Self::UNKNOWN { Answer::CannotTell } else { table::is_dying(self).into() }
    }

    pub fn is_stopped(self) -> Answer {
        table::is_stopped(self).into()
    }

    /// Opens what the process has open under this number. It needs Linux.
    pub fn open_file(self, number: i32) -> std::io::Result<fs::File> {
        fs::File::open(format!("/proc/{}/fd/{number}", self.0))
    }
}

/// A process as people know it. Its arguments are left out: they can be the text of a search.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("{} (pid {})", name.escape_debug(), pid.0)]
pub struct Process {
    pub pid: Pid,
    pub name: String,
}

impl Process {
    pub fn is_palacefs(&self) -> bool {
        self.name.as_bytes() == OWN_NAME.to_bytes()
    }

    pub fn of(pid: Pid) -> Self {
        Self { pid, name: table::name(pid).unwrap_or_else(|| "?".into()) }
    }
}

/// Other processes keep a command from doing its work.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Busy(pub String);
