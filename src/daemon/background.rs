//! Going to the background: the command starts itself again, and waits until that process is serving or has failed.

use std::ffi::OsString;
use std::io::Read;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::Context;

use crate::os::service;

/// Runs palacefs with `arguments`. Returns its exit code, or 0 once it has called [`service::release`].
pub fn launch(arguments: &[OsString]) -> anyhow::Result<u8> {
    let (mut daemon, serves) = start(service::by_own_path()?.args(arguments))?;
    if serves { Ok(0) } else { exit_code(daemon.wait()?) }
}

/// Of a daemon that has ended without serving.
pub fn exit_code(status: ExitStatus) -> anyhow::Result<u8> {
    status.code().map(|code| code as u8).with_context(|| format!("the daemon ended before it served ({status})"))
}

/// Starts a palacefs, and returns it with whether it has called [`service::release`] or has ended without.
pub fn start(command: &mut Command) -> anyhow::Result<(Child, bool)> {
    let child = service::spawn_daemon(command.stdin(Stdio::null()).stdout(Stdio::piped()));
    let mut child = child.context("cannot start the daemon")?;
    let serves = child.stdout.take().is_some_and(|mut pipe| pipe.read_exact(&mut [0]).is_ok());
    Ok((child, serves))
}
