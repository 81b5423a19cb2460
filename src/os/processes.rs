//! Who is calling.

use std::fmt;
use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Answer;

/// A process id: the whole process, never one of its threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pid(pub u32);

impl Pid {
    pub fn own() -> Self {
        Self(std::process::id())
    }

    /// One of its files in `/proc`. That may hide other users' processes, or number those of another pid namespace.
    fn read(self, name: &str) -> Option<String> {
        let is_ours = || fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == &*Self::own().0.to_string());
        let bytes = fs::read(format!("/proc/{}/{name}", self.0)).ok().filter(|_| is_ours())?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl Pid {
    /// Stands for every process that cannot be identified. It is the id that the kernel gives for one in a namespace
    /// that cannot be seen from here.
    pub const UNKNOWN: Self = Self(0);

    /// FUSE names the calling thread, and Chroma calls from many.
    pub fn of_thread(thread: u32) -> Option<Self> {
        field(&Self(thread).read("status")?, "Tgid:")?.parse().ok().map(Self)
    }

    /// Whether the process is gone, or would be if its system call returned.
    pub fn is_dying(self) -> Answer {
        const KILL: u64 = 1 << (libc::SIGKILL - 1);
        const EXITING: u64 = 4;
        if self == Self::UNKNOWN {
            return Answer::CannotTell;
        }
        if nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.0.cast_signed()), None) == Err(nix::Error::ESRCH) {
            return Answer::Yes;
        }
        let look = || {
            let (stat, status) = (self.read("stat")?, self.read("status")?);
            let flags: u64 = stat.rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok()?;
            let pending = |key| u64::from_str_radix(field(&status, key)?, 16).ok();
            Some(flags & EXITING != 0 || (pending("SigPnd:")? | pending("ShdPnd:")?) & KILL != 0)
        };
        look().into()
    }

    pub fn is_stopped(self) -> Answer {
        self.read("status").and_then(|status| Some(field(&status, "State:")?.starts_with(['T', 't']))).into()
    }
}

fn field<'a>(status: &'a str, key: &str) -> Option<&'a str> {
    status.lines().find_map(|line| Some(line.strip_prefix(key)?.trim()))
}

/// A process as people know it. Its arguments are left out: they can be the text of a search.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: Pid,
    pub name: String,
}

impl Process {
    pub fn is_palacefs(&self) -> bool {
        self.name.as_bytes() == OWN_NAME.to_bytes()
    }

    pub fn of(pid: Pid) -> Self {
        Self { pid, name: pid.read("comm").as_deref().unwrap_or("?").trim_end().to_owned() }
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name.escape_debug(), self.pid.0)
    }
}

/// Other processes keep a command from doing its work.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Busy(pub String);

/// The name of every palacefs process, by which each knows the others.
const OWN_NAME: &std::ffi::CStr = c"palacefs";

/// For a process started through `/proc/self/exe`, which is otherwise called "exe".
pub fn take_own_name() {
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_name(OWN_NAME);
}

/// Makes this process the command. It returns only if that fails.
pub fn exec(command: &mut std::process::Command) -> std::io::Error {
    std::os::unix::process::CommandExt::exec(command)
}

pub fn home_of(user: &str) -> Option<PathBuf> {
    Some(nix::unistd::User::from_name(user).ok()??.dir)
}

/// The file that a shell would run for this name.
pub fn find_program(name: impl AsRef<std::path::Path>) -> Option<PathBuf> {
    if name.as_ref().components().count() > 1 {
        return Some(name.as_ref().to_owned());
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(&name)).find(|path| path.is_file())
}
