//! Who has files open. A database is known by its inode, since a bind mount or a container gives it another path.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::Answer;
use super::processes::{Busy, Pid, Process};

/// Another process's hold on something in a directory tree.
#[derive(Clone, Debug)]
pub struct Holder {
    pub process: Process,
    pub path: PathBuf,
    /// An open or mapped file, as opposed to a working directory or an open directory.
    pub is_file: bool,
    /// It is one of the files that were asked about. A path does not tell a covered file from the same one through the mount.
    pub is_named: bool,
    /// It is known to be open for reading alone.
    pub only_reads: bool,
}

/// Fails with [`Busy`] if another program has a file open at or below `path`, or one of `databases` by any path.
/// One that only reads some other file, as a backup does, keeps the file that it has and is in nobody's way.
pub fn require_unused(path: &Path, databases: &[PathBuf]) -> anyhow::Result<()> {
    let mut users = holders(path, databases).context("cannot tell whether the palace is in use")?;
    // palacefs's own processes keep out of each other's way by locks.
    users.retain(|holder| holder.is_file && !holder.process.is_palacefs() && (holder.is_named || !holder.only_reads));
    if users.is_empty() {
        return require_no_hidden_user(databases);
    }
    let users = describe(&users);
    Err(Busy(format!("{} is open in other processes; stop them and try again:{users}", path.display())).into())
}

/// Fails with [`Busy`] if one of these files is open in a process that the process table does not show.
pub fn require_no_hidden_user(files: &[PathBuf]) -> anyhow::Result<()> {
    for file in files {
        // One that it does show can come and go between the two looks.
        let is_hidden = || {
            is_open_elsewhere(file) == Answer::Yes
                && holders(file, std::slice::from_ref(file)).is_ok_and(|seen| seen.is_empty())
        };
        if !super::retry(&[20, 50, 100, 300], || !is_hidden()) {
            let who = "a process of another user or in a container";
            return Err(Busy(format!("{} is open in {who}; stop it and try again", file.display())).into());
        }
    }
    Ok(())
}

/// The kernel grants a write lease only on a file that nobody else has open, whoever and wherever they are.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "nix has no leases")]
fn is_open_elsewhere(path: &Path) -> Answer {
    const F_SETSIG: libc::c_int = 10;
    let Ok(file) = super::disk::options().open(path) else { return Answer::CannotTell };
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(&file);
    // SAFETY: each call takes an open descriptor and an integer. An open by someone else during the lease sends a
    // signal, so one is chosen that is ignored by default. The lease ends when the file is closed.
    let granted = unsafe {
        libc::fcntl(descriptor, F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_WRLCK) == 0
    };
    match io::Error::last_os_error().kind() {
        _ if granted => Answer::No,
        io::ErrorKind::WouldBlock => Answer::Yes,
        _ => Answer::CannotTell,
    }
}

#[cfg(not(target_os = "linux"))]
fn is_open_elsewhere(_: &Path) -> Answer {
    Answer::CannotTell
}

/// One line for each process.
pub fn describe(holders: &[Holder]) -> String {
    let mut holders = holders.to_vec();
    holders.dedup_by_key(|holder| holder.process.pid);
    let line =
        |holder: &Holder| format!("\n  {} holds {}", holder.process, holder.path.to_string_lossy().escape_debug());
    holders.iter().map(line).collect()
}

/// Everything under `dir` that other processes hold, and their holds on `files` by any path, as far as the caller may
/// look into them.
#[cfg(target_os = "linux")]
pub fn holders(dir: &Path, files: &[PathBuf]) -> io::Result<Vec<Holder>> {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::MetadataExt;

    let inode = |meta: fs::Metadata| super::file::Stat::id(&meta);
    let named: Vec<_> = files.iter().filter_map(|file| fs::metadata(file).ok().map(inode)).collect();
    // Only these are looked at: another file may lie on a filesystem that does not answer.
    let may_be_named = |path: &Path| files.iter().any(|file| file.file_name() == path.file_name());
    let own = fs::read_link("/proc/self")?;
    let mut holders = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        let pid = entry.file_name().to_str().and_then(|name| name.parse().ok()).map(Pid);
        let Some(pid) = pid.filter(|_| entry.file_name() != own) else { continue };
        let mut note = |path: PathBuf, is_file, is_named, only_reads| {
            holders.push(Holder { process: Process::of(pid), path, is_file, is_named, only_reads });
        };
        for descriptor in fs::read_dir(entry.path().join("fd")).into_iter().flatten().flatten() {
            let Ok(path) = fs::read_link(descriptor.path()) else { continue };
            if path.starts_with(dir) || may_be_named(&path) {
                let file = fs::metadata(descriptor.path()).ok().filter(fs::Metadata::is_file).map(inode);
                let is_named = file.is_some_and(|file| named.contains(&file));
                if is_named || path.starts_with(dir) {
                    // The link's own permissions say how the file was opened.
                    let only_reads = descriptor.metadata().is_ok_and(|link| link.mode() & 0o200 == 0);
                    note(path, file.is_some(), is_named, only_reads);
                }
            }
        }
        for line in fs::read(entry.path().join("maps")).unwrap_or_default().split(|&byte| byte == b'\n') {
            let path = line.iter().position(|&byte| byte == b'/').map(|at| Path::new(OsStr::from_bytes(&line[at..])));
            if let Some(path) = path.filter(|path| path.starts_with(dir)) {
                note(path.to_owned(), true, false, false);
            }
        }
        if let Some(path) = fs::read_link(entry.path().join("cwd")).ok().filter(|path| path.starts_with(dir)) {
            note(path, false, false, false);
        }
    }
    Ok(holders)
}

#[cfg(not(target_os = "linux"))]
pub use by_lsof as holders;

/// The same for systems without `/proc`. lsof goes by inodes itself.
#[cfg(any(test, not(target_os = "linux")))]
pub fn by_lsof(dir: &Path, _: &[PathBuf]) -> io::Result<Vec<Holder>> {
    let mut lsof = std::process::Command::new("lsof");
    let output = lsof.args(["-w", "-Fpctn", if dir.is_dir() { "+D" } else { "--" }]).arg(dir).output()?;
    let (mut holders, mut process, mut is_file) = (Vec::new(), Process { pid: Pid(0), name: String::new() }, false);
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        match line.split_at_checked(1) {
            Some(("p", pid)) => process.pid = Pid(pid.parse().unwrap_or(0)),
            Some(("c", name)) => process.name = name.to_owned(),
            Some(("t", kind)) => is_file = kind == "REG",
            Some(("n", path)) if process.pid != Pid::own() => {
                let (process, path) = (process.clone(), path.into());
                holders.push(Holder { process, path, is_file, is_named: false, only_reads: false });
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
    fn every_way_of_looking_finds_the_process_that_holds_a_file() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().canonicalize().unwrap();
        let file = fs::File::create(dir.join("held")).unwrap();
        let mut child = std::process::Command::new("sleep").arg("60").stdout(file).spawn().unwrap();
        let found = [holders(&dir, &[]), by_lsof(&dir, &[]), holders("/nowhere".as_ref(), &[dir.join("held")])];
        let by_lease = is_open_elsewhere(&dir.join("held"));
        child.kill().unwrap();
        child.wait().unwrap();
        for holders in found {
            let holder = holders.unwrap().into_iter().find(|holder| holder.process.pid == Pid(child.id())).unwrap();
            assert_eq!((holder.path, holder.is_file), (dir.join("held"), true));
        }
        assert_eq!(by_lease, Answer::Yes);
    }
}
