//! What Linux says of a process. Each answer is `None` if it does not.

use std::fs;

use procfs_core::FromRead;
use procfs_core::process::{Stat, StatFlags, Status};

use super::Pid;

/// One of its files in `/proc`. That may hide other users' processes, or number those of another pid namespace.
fn read<T: FromRead>(pid: Pid, name: &str) -> Option<T> {
    let is_ours = || fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == &*Pid::own().0.to_string());
    let bytes = fs::read(format!("/proc/{}/{name}", pid.0)).ok().filter(|_| is_ours())?;
    // The kernel cuts a process's name after 15 bytes, which may be inside a character.
    T::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

pub fn name(pid: Pid) -> Option<String> {
    read(pid, "stat").map(|stat: Stat| stat.comm)
}

pub fn process(thread: Pid) -> Option<Pid> {
    read(thread, "status").map(|status: Status| Pid(status.tgid.cast_unsigned()))
}

pub fn is_dying(pid: Pid) -> Option<bool> {
    const KILL: u64 = 1 << (libc::SIGKILL - 1);
    if nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.0.cast_signed()), None) == Err(nix::Error::ESRCH) {
        return Some(true);
    }
    let is_dying = |(stat, status): (Stat, Status)| {
        stat.flags & StatFlags::PF_EXITING.bits() != 0 || (status.sigpnd | status.shdpnd) & KILL != 0
    };
    read(pid, "stat").zip(read(pid, "status")).map(is_dying)
}

pub fn is_stopped(pid: Pid) -> Option<bool> {
    read(pid, "stat").map(|stat: Stat| matches!(stat.state, 'T' | 't'))
}
