//! The parent of a daemon in the background. It replaces one that dies, so that no dead mount is left behind.

use std::ffi::OsString;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use super::{background, preflight};
use crate::os::processes::own_command;
use crate::store::State;
use crate::store::audit::{Audit, Entry, Verdict};

/// The hidden flag that tells a daemon how the one before it ended.
pub const AFTER: &str = "after";
/// It gives up after this many deaths in a row, none after a life as long as [`STEADY`].
const DEATHS: usize = 5;
const STEADY: Duration = Duration::from_secs(60);
/// How long it tries to mount again while processes have the uncovered files open.
const TIMEOUT: Duration = Duration::from_secs(30);

/// A daemon's arguments, given how the one before it ended.
type Arguments<'a> = &'a dyn Fn(Option<&str>) -> Vec<OsString>;

/// Keeps a daemon running for `root` until that is unmounted. Returns the exit code.
pub fn supervise(root: &Path, after: Option<&str>, arguments: Arguments<'_>) -> anyhow::Result<u8> {
    let (mut daemon, serves) = background::start(own_command().args(arguments(after)))?;
    if !serves {
        let status = daemon.wait()?;
        preflight::clear_dead(root)?;
        return background::exit_code(status);
    }
    let _ = background::release();
    std::env::set_current_dir("/")?;
    let (mut deaths, mut since) = (0, Instant::now());
    loop {
        let status = daemon.wait()?;
        // Without a dead mount, it was unmounted, or someone has mounted it again already.
        if status.success() || preflight::clear_dead(root)?.is_empty() {
            return Ok(0);
        }
        deaths = if since.elapsed() < STEADY { deaths + 1 } else { 1 };
        since = Instant::now();
        match (deaths < DEATHS).then(|| restart(arguments, status)).transpose()?.flatten() {
            Some(next) => daemon = next,
            None => return give_up(root, status).map(|()| 2),
        }
    }
}

fn restart(arguments: Arguments<'_>, after: ExitStatus) -> anyhow::Result<Option<std::process::Child>> {
    let since = Instant::now();
    loop {
        let arguments = arguments(Some(&after.to_string()));
        let (mut daemon, serves) = background::start(own_command().args(arguments).stderr(Stdio::null()))?;
        if serves {
            return Ok(Some(daemon));
        }
        if daemon.wait()?.code() != Some(1) || since.elapsed() > TIMEOUT {
            // One that has died in its turn, or has found another's mount, is for the caller to see to.
            return Ok(daemon.wait()?.code().is_none_or(|code| code == 0).then_some(daemon));
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

fn give_up(root: &Path, status: ExitStatus) -> anyhow::Result<()> {
    preflight::clear_dead(root)?;
    let reason = format!("its daemon died ({status}), and no other could be kept running; the palace is not guarded");
    let entry = Entry::new(root.to_string_lossy().into_owned(), None, "mount again".into(), Verdict::Failed, reason);
    if crate::os::mounts::guarding(root).is_none() {
        Audit::open(State::of(root)?)?.record(entry);
    }
    Ok(())
}
