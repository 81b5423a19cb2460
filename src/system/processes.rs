//! Who is calling, and who has files open.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// A process id: the whole process, never one of its threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pid(pub u32);

impl Pid {
    pub fn own() -> Self {
        Self(std::process::id())
    }

    /// FUSE names the calling thread, and Chroma calls from many.
    #[cfg(feature = "mount")]
    pub fn of_thread(thread: u32) -> Self {
        Self(Self(thread).status("Tgid:").and_then(|id| id.parse().ok()).unwrap_or(thread))
    }

    /// Whether the process is gone, or would be if its system call returned.
    #[cfg(feature = "mount")]
    pub fn is_dying(self) -> bool {
        const KILL: u64 = 1 << (libc::SIGKILL - 1);
        let killed =
            |key| self.status(key).and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0) & KILL != 0;
        const EXITING: u64 = 4;
        let flags = || {
            let stat = fs::read(format!("/proc/{}/stat", self.0)).ok()?;
            String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(6)?.parse::<u64>().ok()
        };
        // 0 stands for a caller in a namespace that cannot be seen from here.
        self.0 != 0 && (flags().is_none_or(|flags| flags & EXITING != 0) || killed("SigPnd:") || killed("ShdPnd:"))
    }

    #[cfg(feature = "mount")]
    pub fn is_stopped(self) -> bool {
        self.status("State:").is_some_and(|state| state.starts_with(['T', 't']))
    }

    #[cfg(feature = "mount")]
    fn status(self, key: &str) -> Option<String> {
        let status = fs::read(format!("/proc/{}/status", self.0)).ok()?;
        String::from_utf8_lossy(&status).lines().find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()))
    }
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
        let name = fs::read(format!("/proc/{}/comm", pid.0)).unwrap_or_else(|_| b"?".to_vec());
        Self { pid, name: String::from_utf8_lossy(&name).trim_end().to_owned() }
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name.escape_debug(), self.pid.0)
    }
}

/// Another process's hold on something in a directory tree.
#[derive(Clone, Debug)]
pub struct Holder {
    pub process: Process,
    pub path: PathBuf,
    /// An open or mapped file, as opposed to a working directory or an open directory.
    pub is_file: bool,
    /// The device and inode of an open file. A path does not tell a covered file from the same one through the mount.
    #[cfg_attr(not(feature = "mount"), expect(dead_code))]
    pub inode: Option<(u64, u64)>,
}

/// Other processes keep a command from doing its work.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Busy(pub String);

/// The name of every palacefs process, by which each knows the others.
const OWN_NAME: &std::ffi::CStr = c"palacefs";

/// For a process started through `/proc/self/exe`, which is otherwise called "exe".
#[cfg(feature = "mount")]
pub fn take_own_name() {
    let _ = nix::sys::prctl::set_name(OWN_NAME);
}

/// Those of [`holders`] that have files open, other than palacefs's own, which keep out of each other's way by locks.
pub fn users(dir: &Path) -> std::io::Result<Vec<Holder>> {
    let mut holders = holders(dir)?;
    holders.retain(|holder| holder.is_file && !holder.process.is_palacefs());
    Ok(holders)
}

/// Fails with [`Busy`] if another program has a file open at or below `path`.
pub fn require_unused(path: &Path) -> anyhow::Result<()> {
    let users = anyhow::Context::context(users(path), "cannot tell whether the palace is in use")?;
    let busy =
        || Busy(format!("{} is open in other processes; stop them and try again:{}", path.display(), describe(&users)));
    if users.is_empty() { Ok(()) } else { Err(busy().into()) }
}

/// The file that a shell would run for this name.
pub fn find_program(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(name)).find(|path| path.is_file())
}

/// One line for each process.
pub fn describe(holders: &[Holder]) -> String {
    let mut holders = holders.to_vec();
    holders.dedup_by_key(|holder| holder.process.pid);
    let line =
        |holder: &Holder| format!("\n  {} holds {}", holder.process, holder.path.to_string_lossy().escape_debug());
    holders.iter().map(line).collect()
}

/// Everything under `dir` that other processes hold, as far as the caller may look into them.
#[cfg(target_os = "linux")]
pub fn holders(dir: &Path) -> std::io::Result<Vec<Holder>> {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::MetadataExt;

    let mut holders = Vec::new();
    for entry in fs::read_dir("/proc")?.flatten() {
        let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()).map(Pid) else { continue };
        if pid == Pid::own() {
            continue;
        }
        let mut note =
            |path: PathBuf, is_file, inode| holders.push(Holder { process: Process::of(pid), path, is_file, inode });
        let target = |link: &Path| fs::read_link(link).ok().filter(|path| path.starts_with(dir));
        for descriptor in fs::read_dir(entry.path().join("fd")).into_iter().flatten().flatten() {
            if let Some(path) = target(&descriptor.path()) {
                let file = fs::metadata(descriptor.path()).ok().filter(fs::Metadata::is_file);
                note(path, file.is_some(), file.map(|meta| (meta.dev(), meta.ino())));
            }
        }
        for line in fs::read(entry.path().join("maps")).unwrap_or_default().split(|&byte| byte == b'\n') {
            let path = line.iter().position(|&byte| byte == b'/').map(|at| Path::new(OsStr::from_bytes(&line[at..])));
            if let Some(path) = path.filter(|path| path.starts_with(dir)) {
                note(path.to_owned(), true, None);
            }
        }
        if let Some(path) = target(&entry.path().join("cwd")) {
            note(path, false, None);
        }
    }
    Ok(holders)
}

#[cfg(not(target_os = "linux"))]
pub use by_lsof as holders;

/// The same for systems without `/proc`.
#[cfg(any(test, not(target_os = "linux")))]
pub fn by_lsof(dir: &Path) -> std::io::Result<Vec<Holder>> {
    let output = std::process::Command::new("lsof").args(["-w", "-Fpctn", "+D"]).arg(dir).output()?;
    let (mut holders, mut process, mut is_file) = (Vec::new(), Process { pid: Pid(0), name: String::new() }, false);
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        match line.split_at_checked(1) {
            Some(("p", pid)) => process.pid = Pid(pid.parse().unwrap_or(0)),
            Some(("c", name)) => process.name = name.to_owned(),
            Some(("t", kind)) => is_file = kind == "REG",
            Some(("n", path)) if process.pid != Pid::own() => {
                holders.push(Holder { process: process.clone(), path: path.into(), is_file, inode: None });
            }
            _ => {}
        }
    }
    Ok(holders)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_looking_name_the_process_that_holds_a_file() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().canonicalize().unwrap();
        let file = fs::File::create(dir.join("held")).unwrap();
        let mut child = std::process::Command::new("sleep").arg("60").stdout(file).spawn().unwrap();
        let found = [holders(&dir), by_lsof(&dir)];
        child.kill().unwrap();
        child.wait().unwrap();
        for holders in found {
            let holder = holders.unwrap().into_iter().find(|holder| holder.process.pid == Pid(child.id())).unwrap();
            assert_eq!((holder.path, holder.is_file), (dir.join("held"), true));
        }
    }
}
