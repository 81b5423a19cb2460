//! `palacefs service`.

mod launchd;
mod logon_task;
mod manager;
mod systemd;

use std::path::{Path, PathBuf};

use anyhow::Context;
use manager::{Job, Manager};

use super::mount::Unmount;
use super::settings::Settings;
use super::start::{self, Placement};
use super::watch::{self, Unwatch};
use crate::cli::Exit;
use crate::cli::output::{clean, note, say};
use crate::daemon::control::{self, FrontEnd};
use crate::os::removal::{Requested, remove};

const MANAGER: &dyn Manager = if cfg!(windows) {
    &logon_task::Scheduler
} else if cfg!(target_os = "macos") {
    &launchd::Launchd
} else {
    &systemd::Systemd
};

/// Keep the palace guarded from login on and after a crash: by a mount, or else by a watcher.
///
/// The unit is a systemd user unit on Linux, a launchd agent on macOS, and a task at logon on Windows.
#[derive(clap::Subcommand)]
#[command(after_help = "Exit codes: 0 done, 1 the unit is written but not running as written, 2 it could not start.")]
pub enum Service {
    /// Write, enable and start the unit
    Install {
        /// What to guard, as for `mount` [default: MemPalace's palace]
        dir: Option<PathBuf>,
        #[command(flatten)]
        settings: Settings,
    },
    /// Stop, disable and remove the unit
    Uninstall,
}

impl Service {
    pub fn run(self) -> anyhow::Result<Exit> {
        match self {
            Self::Install { dir, settings } => return install(dir.as_deref(), &settings),
            Self::Uninstall => {
                if !uninstall()? {
                    say("no unit is installed");
                }
            }
        }
        Ok(Exit::Done)
    }
}

fn install(dir: Option<&Path>, settings: &Settings) -> anyhow::Result<Exit> {
    let Placement { root, palace, .. } = start::place(dir)?;
    start::create_root(&root)?;
    let palace = palace.filter(|palace| palace.starts_with(&root));
    let job = Job { binary: std::env::current_exe()?, root, palace, flags: settings.given() };
    let (unit, path, root) = (MANAGER.unit(&job)?, MANAGER.path()?, &job.root);
    let had_unit = path.exists();
    let write = || std::fs::create_dir_all(path.parent().unwrap_or(&path)).and_then(|()| std::fs::write(&path, unit));
    write().with_context(|| format!("cannot write {}", path.display()))?;
    say(clean(format_args!("wrote {}, which guards {}", path.display(), root.display())));
    if let Err(error) = MANAGER.register(&path) {
        note(clean(format_args!("it is not running ({error:#}); {}", MANAGER.advice())));
        return Ok(Exit::Attention);
    }
    // Not by the manager, which would kill a daemon whose palace is in use.
    if control::find(root)
        .map(|running| running.status())
        .transpose()?
        .is_some_and(|status| status.flags != settings.effective())
    {
        stop_guard(root).context("the guard has other settings, and keeps them until this command is run again")?;
    }
    MANAGER.start(&job, &path, had_unit && control::find(root).is_none())?;
    say("it is enabled and running");
    Ok(Exit::Done)
}

/// Whichever kind it is, or was when it died.
pub fn stop_guard(root: &Path) -> anyhow::Result<()> {
    let dir = root.exists().then(|| root.to_owned());
    if control::find(root).is_none_or(|running| running.front_end == FrontEnd::Mount) {
        Unmount { dir: dir.clone(), after_stop: false }.run()?;
    }
    if control::find(root).is_some() || !watch::abandoned(root).is_empty() {
        Unwatch { dir }.run()?;
    }
    Ok(())
}

/// Returns whether there was a unit.
pub fn uninstall() -> anyhow::Result<bool> {
    let path = MANAGER.path()?;
    if !path.exists() {
        return Ok(false);
    }
    MANAGER.unregister(&path, &|| {
        remove(&path, &Requested).with_context(|| format!("cannot remove {}", path.display()))
    })?;
    say(clean(format_args!("removed {}", path.display())));
    Ok(true)
}
