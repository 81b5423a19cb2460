//! Who is calling.

use std::fs;
use std::path::PathBuf;

use procfs_core::FromRead;
use procfs_core::process::{Stat, StatFlags, Status};
use serde::{Deserialize, Serialize};

use super::Answer;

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

    /// One of its files in `/proc`. That may hide other users' processes, or number those of another pid namespace.
    fn read<T: FromRead>(self, name: &str) -> Option<T> {
        let is_ours = || fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == &*Self::own().0.to_string());
        let bytes = fs::read(format!("/proc/{}/{name}", self.0)).ok().filter(|_| is_ours())?;
        // The kernel cuts a process's name after 15 bytes, which may be inside a character.
        T::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
    }

    /// The process of the thread with this id. FUSE names the calling thread, and Chroma calls from many.
    pub fn process(self) -> Option<Self> {
        self.read("status").map(|status: Status| Self(status.tgid.cast_unsigned()))
    }

    /// Whether the process is gone, or would be if its system call returned.
    pub fn is_dying(self) -> Answer {
        const KILL: u64 = 1 << (libc::SIGKILL - 1);
        if self == Self::UNKNOWN {
            return Answer::CannotTell;
        }
        if nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.0.cast_signed()), None) == Err(nix::Error::ESRCH) {
            return Answer::Yes;
        }
        let is_dying = |(stat, status): (Stat, Status)| {
            stat.flags & StatFlags::PF_EXITING.bits() != 0 || (status.sigpnd | status.shdpnd) & KILL != 0
        };
        self.read("stat").zip(self.read("status")).map(is_dying).into()
    }

    /// Opens what the process has open under this number.
    pub fn open_file(self, number: i32) -> std::io::Result<fs::File> {
        fs::File::open(format!("/proc/{}/fd/{number}", self.0))
    }

    pub fn is_stopped(self) -> Answer {
        self.read("stat").map(|stat: Stat| matches!(stat.state, 'T' | 't')).into()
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
        Self { pid, name: pid.read("stat").map_or_else(|| "?".into(), |stat: Stat| stat.comm) }
    }
}

/// Other processes keep a command from doing its work.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Busy(pub String);

/// The name of every palacefs process, by which each knows the others.
const OWN_NAME: &std::ffi::CStr = c"palacefs";

/// Starts this very binary again, also if its file has been replaced.
pub fn own_command() -> std::process::Command {
    let mut command = std::process::Command::new("/proc/self/exe");
    std::os::unix::process::CommandExt::arg0(&mut command, "palacefs");
    command
}

/// For a process started by [`own_command`], which is otherwise called "exe".
pub fn take_own_name() {
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_name(OWN_NAME);
}

/// For a process started by a daemon, whose own mask is empty.
pub fn take_usual_mask() {
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
}

pub fn own_user() -> u32 {
    nix::unistd::geteuid().as_raw()
}

pub fn machine_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// Makes this process the command. It returns only if that fails.
pub fn exec(command: &mut std::process::Command) -> std::io::Error {
    std::os::unix::process::CommandExt::exec(command)
}

/// The number by which this process knows an open file, for [`Pid::open_file`].
pub fn number_of(file: &fs::File) -> i32 {
    std::os::fd::AsRawFd::as_raw_fd(file)
}

/// A word as a POSIX shell must be given it.
pub fn shell_word(word: &str) -> std::borrow::Cow<'_, str> {
    shlex::Quoter::new().allow_nul(true).quote(word).unwrap_or_default()
}

/// The home directory in this user's account, whatever the environment says.
pub fn own_home() -> Option<PathBuf> {
    Some(nix::unistd::User::from_uid(nix::unistd::getuid()).ok()??.dir)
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
