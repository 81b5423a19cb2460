//! The parent of a daemon in the background. It replaces one that dies, so that no dead mount is left behind, and no palace unwatched.

use std::ffi::OsString;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use super::background;
use super::control::{self, FrontEnd};
use crate::os::processes::own_command;
use crate::os::service;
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

/// Clears what a daemon that died has left, and returns whether another is needed.
type IsLost<'a> = &'a dyn Fn() -> anyhow::Result<bool>;

/// Keeps a daemon running for `root` until one is stopped. Returns the exit code.
pub fn supervise(
    root: &Path,
    front_end: FrontEnd,
    after: Option<&str>,
    arguments: Arguments<'_>,
    is_lost: IsLost<'_>,
) -> anyhow::Result<u8> {
    let (mut daemon, serves) = background::start(own_command().args(arguments(after)))?;
    if !serves {
        let status = daemon.wait()?;
        is_lost()?;
        return background::exit_code(status);
    }
    let _ = service::release();
    std::env::set_current_dir("/")?;
    let action = if front_end == FrontEnd::Mount { "mount again" } else { "watch again" };
    let (mut deaths, mut since) = (0, Instant::now());
    loop {
        let status = daemon.wait()?;
        // Without a dead mount, it was unmounted, or someone has mounted it again already.
        if status.success() || !is_lost()? {
            return Ok(0);
        }
        deaths = if since.elapsed() < STEADY { deaths + 1 } else { 1 };
        since = Instant::now();
        match (deaths < DEATHS).then(|| restart(arguments, status)).transpose()?.flatten() {
            Some(next) => daemon = next,
            None => return is_lost().and_then(|_| give_up(root, action, status)).map(|()| 2),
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

fn give_up(root: &Path, action: &str, status: ExitStatus) -> anyhow::Result<()> {
    let reason = format!("its daemon died ({status}), and no other could be kept running; the palace is not guarded");
    let entry = Entry::new(root.to_string_lossy().into_owned(), None, action.into(), Verdict::Failed, reason);
    if control::find(root).is_none() {
        Audit::open(State::of(root)?)?.record(entry);
    }
    Ok(())
}
