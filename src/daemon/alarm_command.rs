//! `--on-alarm`: the user's command, run for each alarm.

use std::io;
use std::process::Stdio;

use super::wire;
use crate::os::processes;
use crate::store::audit::Entry;

/// Each run has a thread of its own, so a command that hangs holds nothing up.
pub fn runner(command: Option<String>) -> Box<dyn Fn(&Entry) + Send + Sync> {
    Box::new(move |entry| {
        let Some((command, entry)) = command.clone().map(|command| (command, entry.clone())) else { return };
        let report = |outcome: io::Result<()>| outcome.unwrap_or_else(|error| tracing::warn!("--on-alarm: {error}"));
        report(std::thread::Builder::new().spawn(move || report(run(&command, &entry))).map(drop));
    })
}

fn run(command: &str, entry: &Entry) -> io::Result<()> {
    let mut child = processes::shell(command).stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    // A command need not read its input.
    let _ = child.stdin.take().map(|input| wire::send(input, entry));
    let status = child.wait()?;
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("the command ended with {status}"))) }
}
