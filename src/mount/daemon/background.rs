//! Going to the background: the command starts itself again, and waits until that process is serving or has failed.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::Context;

/// Runs palacefs with `arguments`. Returns its exit code, or 0 once it has called [`release`].
pub fn launch(arguments: &[OsString]) -> anyhow::Result<u8> {
    // By its real path, so that `ps` and `pgrep` show its name.
    let (mut daemon, serves) = start(Command::new(std::env::current_exe()?).arg0("palacefs").args(arguments))?;
    if serves { Ok(0) } else { exit_code(daemon.wait()?) }
}

/// Of a daemon that has ended without serving.
pub fn exit_code(status: ExitStatus) -> anyhow::Result<u8> {
    status.code().map(|code| code as u8).with_context(|| format!("the daemon ended before it served ({status})"))
}

/// Starts a palacefs, and returns it with whether it has called [`release`] or has ended without.
pub fn start(command: &mut Command) -> anyhow::Result<(Child, bool)> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start the daemon")?;
    let serves = child.stdout.take().is_some_and(|mut pipe| pipe.read_exact(&mut [0]).is_ok());
    Ok((child, serves))
}

/// The daemon's first step: it leaves the terminal's session, and closes what its ancestors left open to it.
/// An inherited pipe would otherwise keep whoever reads it waiting until the unmount.
pub fn detach() -> anyhow::Result<()> {
    nix::unistd::setsid()?;
    let inherited = crate::os::disk::names("/proc/self/fd".as_ref())?;
    for descriptor in
        inherited.iter().filter_map(|name| name.parse::<std::os::fd::RawFd>().ok()).filter(|number| *number > 2)
    {
        let _ = nix::unistd::close(descriptor);
    }
    Ok(())
}

/// Lets the launcher exit, and lets go of its terminal.
pub fn release() -> std::io::Result<()> {
    let nowhere = File::options().write(true).open("/dev/null")?;
    nix::unistd::dup2_stderr(&nowhere)?;
    let told = std::io::stdout().write_all(b"\n");
    nix::unistd::dup2_stdout(&nowhere)?;
    told
}
