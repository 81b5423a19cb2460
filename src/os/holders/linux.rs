use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::Holder;
use crate::os::file::Meta;
use crate::os::processes::{Pid, Process};
use crate::os::{Answer, disk};

/// The kernel grants a write lease only on a file that nobody else has open, whoever and wherever they are.
#[expect(unsafe_code, reason = "nix has no leases")]
pub fn is_open_elsewhere(path: &Path) -> Answer {
    const F_SETSIG: libc::c_int = 10;
    let Ok(file) = disk::options().open(path) else { return Answer::CannotTell };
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

/// Everything under `dir` that other processes hold, and their holds on `files` by any path, as far as the caller may
/// look into them.
pub fn holders(dir: &Path, files: &[PathBuf]) -> io::Result<Vec<Holder>> {
    let inode = |meta: fs::Metadata| Meta::from(meta).id();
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
