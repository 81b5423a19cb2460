//! `palacefs mount` and `palacefs unmount`.

use std::cell::Cell;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use super::start::{self, Placement, Start, Wanted};
use crate::cli::Exit;
use crate::cli::output::{self, clean, note, say};
use crate::daemon::control::{self, FrontEnd, Running};
use crate::mount::daemon;
use crate::os::{processes, service};

/// Guard a palace, by mounting over the directory that holds it.
///
/// No data moves, and MemPalace goes on using the same paths. Damage is healed at once. Mounting twice is harmless, but
/// changes no setting. A daemon that dies in the background is replaced, and so is a mount that one has left behind.
/// It takes over from a watcher.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 it is serving, 1 other processes have files open, 2 could not mount.")]
pub struct Mount {
    #[command(flatten)]
    start: Start,
    /// Start a watcher if no mount can be had, and keep one that is running
    #[arg(long)]
    or_watch: bool,
}

impl Mount {
    pub fn run(self) -> anyhow::Result<Exit> {
        let (start, mut at) = (&self.start, self.start.place()?);
        // Other users are let in by a mount alone.
        if self.or_watch && !start.settings.allow_other {
            return self.mount_or_watch(&at);
        }
        match at.running.take_if(|running| running.front_end == FrontEnd::Watcher) {
            Some(watcher) => self.take_over(&watcher, &at),
            None => start.run(&Wanted::Mount, &at, || {}),
        }
    }

    fn mount_or_watch(&self, at: &Placement) -> anyhow::Result<Exit> {
        let (start, served) = (&self.start, Cell::new(false));
        if !start.is_first() || at.running.is_some() {
            return start.run(&Wanted::Either, at, || {});
        }
        let outcome =
            daemon::require_mountable(&at.root).and_then(|()| start.run(&Wanted::Either, at, || served.set(true)));
        let reason = match outcome {
            Ok(exit) if exit == Exit::Done || control::find(&at.root).is_some() => return Ok(exit),
            Ok(_) => "the mount failed, and `palacefs mount` says why".into(),
            Err(error) if served.get() => return Err(error),
            Err(error) => format!("{error:#}"),
        };
        let watcher = Wanted::Watcher(Some(reason.split_whitespace().collect::<Vec<_>>().join(" ")));
        if !start.foreground {
            return start.run(&watcher, at, || {});
        }
        // The attempt has left this process with threads and locks.
        Err(processes::exec(service::by_own_path()?.args(start.arguments(&watcher, "--foreground", at, None))).into())
    }

    /// If the mount fails, the watcher is started again.
    fn take_over(&self, watcher: &Running, at: &Placement) -> anyhow::Result<Exit> {
        daemon::require_mountable(&at.root)?;
        let (status, served) = (watcher.status()?, Cell::new(false));
        watcher.stop()?;
        let outcome = self.start.run(&Wanted::Mount, at, || served.set(true));
        if !served.get() && !matches!(outcome, Ok(Exit::Done)) {
            // By `exec`, since the attempt has left this process with threads and locks.
            outcome.as_ref().err().inspect(|error| output::complain(error));
            note("the watcher is started again");
            let mut watch = service::by_own_path()?;
            watch.args([
                "watch",
                "--because=the mount failed",
                "--then-exit",
                &(outcome.unwrap_or(Exit::Failed) as u8).to_string(),
            ]);
            watch.args(status.flags).arg("--").arg(at.palace.as_ref().filter(|one| one.exists()).unwrap_or(&at.root));
            return Err(processes::exec(watch.stdout(Stdio::null())).into());
        }
        outcome
    }
}

/// Finish pending work and unmount, leaving a plain palace.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 it is not mounted any more, 1 processes are using it, 2 could not unmount.")]
pub struct Unmount {
    /// The mounted directory, or a palace in it [default: that of MemPalace's palace]
    pub dir: Option<PathBuf>,
    /// For the unit: only clear the mount of a daemon that systemd has killed for not stopping in time.
    #[arg(long, hide = true)]
    pub after_stop: bool,
}

impl Unmount {
    pub fn run(self) -> anyhow::Result<Exit> {
        if self.after_stop {
            // After a crash the dead mount stays until the restart, which keeps writers off the bare files.
            if std::env::var_os("SERVICE_RESULT").is_some_and(|result| result == "timeout") {
                self.dir.as_deref().map_or_else(start::clear_config_dirs, start::clear)?;
            }
            return Ok(Exit::Done);
        }
        let root = crate::cli::log::root_of(self.dir.as_deref())?;
        // This process must not be what keeps it busy.
        std::env::set_current_dir("/")?;
        let shown = clean(root.display());
        match control::find(&root) {
            None => say(format_args!("{shown} is not mounted")),
            Some(running) if running.front_end == FrontEnd::Watcher => {
                say(format_args!("{shown} is not mounted; `palacefs unwatch` stops its watcher"));
            }
            Some(running) if running.is_dead() => {
                daemon::clear_dead(&root)?;
                say(format_args!(
                    "cleared the dead mount on {shown}; `palacefs heal` finishes what its daemon had begun"
                ));
            }
            Some(running) => {
                explain_long_wait(root.clone());
                running.stop()?;
                say(format_args!("unmounted {shown}"));
                crate::cli::replicas::warn_of_lags(&root);
            }
        }
        Ok(Exit::Done)
    }
}

/// The kernel ends a mount only with its last copy, and a private mount namespace has one of each mount that it began with.
fn explain_long_wait(root: PathBuf) {
    std::thread::spawn(move || {
        while control::find(&root).is_some() {
            std::thread::sleep(Duration::from_millis(500));
        }
        std::thread::sleep(Duration::from_secs(10));
        note(
            "still waiting for the daemon to end. If a container or sandbox was started while the palace was mounted, \
             stop it: it has a copy of the mount, and the palace stays locked until then",
        );
    });
}
