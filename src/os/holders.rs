//! Who has files open. A database is known by its inode, since a bind mount or a container gives it another path.

#[cfg(any(all(test, unix), target_os = "macos"))]
mod lsof;
#[cfg_attr(target_os = "linux", path = "holders/linux.rs")]
#[cfg_attr(target_os = "macos", path = "holders/macos.rs")]
#[cfg_attr(windows, path = "holders/windows.rs")]
mod system;

use std::path::{Path, PathBuf};

use anyhow::Context;
pub use system::holders;
use system::is_open_elsewhere;

use super::Answer;
use super::processes::{Busy, Process};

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
            let who = "a process that cannot be seen from here, such as one of another user or in a container";
            return Err(Busy(format!("{} is open in {who}; stop it and try again", file.display())).into());
        }
    }
    Ok(())
}

/// One line for each process.
pub fn describe(holders: &[Holder]) -> String {
    let mut holders = holders.to_vec();
    holders.dedup_by_key(|holder| holder.process.pid);
    let line =
        |holder: &Holder| format!("\n  {} holds {}", holder.process, holder.path.to_string_lossy().escape_debug());
    holders.iter().map(line).collect()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::os::processes::Pid;

    #[test]
    fn every_way_of_looking_finds_the_process_that_holds_a_file() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().canonicalize().unwrap();
        let file = std::fs::File::create(dir.join("held")).unwrap();
        let mut child = std::process::Command::new("sleep").arg("60").stdout(file).spawn().unwrap();
        let found = [holders(&dir, &[]), lsof::holders(&dir, &[]), holders("/nowhere".as_ref(), &[dir.join("held")])];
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
