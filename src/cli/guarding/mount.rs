//! `palacefs mount` and `palacefs unmount`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::settings::Settings;
use crate::cli::Exit;
use crate::cli::output::{Meter, clean, note, say};
use crate::guard::Options;
use crate::mempalace;
use crate::mempalace::files::Installation;
use crate::mount::control::{self, Client, DaemonStatus};
use crate::mount::daemon::{self, alarm_command, background, preflight, supervisor};
use crate::mount::request::Request;
use crate::os::{disk, file, mounts};

/// Guard a palace, by mounting over the directory that holds it.
///
/// No data moves, and MemPalace goes on using the same paths. Damage is healed at once. Mounting twice is harmless, but
/// changes no setting. A daemon that dies in the background is replaced, and so is a mount that one has left behind.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 it is serving, 1 other processes have files open, 2 could not mount.")]
pub struct Mount {
    /// A palace, whose parent is mounted; or any other directory, mounted as it is [default: MemPalace's palace]
    dir: Option<PathBuf>,
    /// Stay in the foreground, with diagnostics on standard error
    #[arg(short, long)]
    foreground: bool,
    #[command(flatten)]
    settings: Settings,
    /// This is the process that a background mount has started, and it supervises the daemon.
    #[arg(long, hide = true)]
    detached: bool,
    /// This is that daemon. DIR is the directory to mount, and this the palace in it, if it is known.
    #[arg(long, hide = true)]
    supervised: bool,
    #[arg(long, hide = true)]
    configured: Option<PathBuf>,
    /// How the daemon before this one ended.
    #[arg(long = supervisor::AFTER, hide = true)]
    after: Option<String>,
    /// Only warn if it is already mounted with other settings.
    #[arg(long, hide = true)]
    lenient: bool,
}

/// What a mount for some directory comes to.
pub enum Placement {
    Guarded(PathBuf),
    Unguarded { root: PathBuf, palace: Option<PathBuf>, was_dead: bool },
}

/// Clears the dead mounts at or above `path`, and returns whether there were any.
fn clear(path: &Path) -> anyhow::Result<bool> {
    let cleared = preflight::clear_dead(&disk::real_path(path)?)?;
    cleared.iter().for_each(|root| note(format_args!("cleared the dead mount on {}", clean(root.display()))));
    Ok(!cleared.is_empty())
}

/// The setting that names the palace may be under a dead mount.
pub fn is_config_dir_dead() -> bool {
    let dirs = mempalace::config_dirs().unwrap_or_default();
    dirs.iter().filter_map(|dir| mounts::guarding(&disk::real_path(dir).ok()?)).any(|mount| control::is_dead(&mount))
}

fn clear_config_dirs() -> anyhow::Result<bool> {
    mempalace::config_dirs().unwrap_or_default().iter().try_fold(false, |any, dir| Ok(any | clear(dir)?))
}

/// Works out where to mount, clearing any dead mount that is in the way.
pub fn place(dir: Option<&Path>) -> anyhow::Result<Placement> {
    let mut was_dead = dir.is_none() && clear_config_dirs()?;
    let target = dir.map_or_else(mempalace::palace, |dir| Ok(mempalace::expand(dir)))?;
    was_dead |= clear(&target)?;
    let real = disk::real_path(&target)?;
    if let Some(mount) = mounts::guarding(&real) {
        return Ok(Placement::Guarded(mount.point));
    }
    let root = preflight::root_for(&target, dir.is_none())?;
    let palace = if root == real { mempalace::configured().filter(|own| own.starts_with(&root)) } else { Some(real) };
    Ok(Placement::Unguarded { root, palace, was_dead })
}

/// Makes the directory of a MemPalace that has not been used yet. Returns whether it had to.
pub fn create_root(root: &Path) -> anyhow::Result<bool> {
    let missing = !root.exists();
    if missing {
        file::create_private_dir(root).with_context(|| format!("cannot create {}", root.display()))?;
    }
    Ok(missing)
}

/// The settings of the daemon that serves `root`, each as a flag.
pub fn running_flags(root: &Path) -> anyhow::Result<Vec<String>> {
    let mount = mounts::guarding(root).with_context(|| format!("{} has just been unmounted", root.display()))?;
    Ok(Client::connect(&mount)?.ask::<DaemonStatus>(&Request::Status, &|_| {})?.flags)
}

impl Mount {
    fn tell(&self, line: String) {
        if !self.detached && !self.supervised {
            say(clean(line));
        }
    }

    fn already_mounted(&self, root: &Path) -> anyhow::Result<Exit> {
        // Exit 0 promises that it is serving.
        disk::free_space(root).with_context(|| format!("{} is mounted, and cannot be used", root.display()))?;
        let is_service = self.foreground && std::env::var_os("NOTIFY_SOCKET").is_some();
        let mut unmet = self.settings.given();
        if !unmet.is_empty() {
            let running = running_flags(root).unwrap_or_default();
            unmet.retain(|flag| !running.contains(flag));
        }
        if !unmet.is_empty() {
            let unmet = format!(
                "{} is already mounted without {}; unmount it first to change that",
                root.display(),
                unmet.join(" ")
            );
            anyhow::ensure!(self.lenient || is_service, unmet);
            note(clean(unmet));
        }
        self.tell(format!("{} is already mounted", root.display()));
        if is_service { stand_by(root) } else { Ok(Exit::Done) }
    }

    /// The arguments of the next process on the way to the background.
    fn arguments(&self, role: &str, root: &Path, palace: Option<&Path>, after: Option<&str>) -> Vec<OsString> {
        let mut arguments = vec!["mount".into(), OsString::from(role)];
        arguments.extend(self.lenient.then(|| "--lenient".into()));
        arguments.extend(after.map(|after| format!("--{}={after}", supervisor::AFTER).into()));
        arguments.extend(palace.into_iter().flat_map(|palace| ["--configured".into(), palace.into()]));
        arguments.extend(self.settings.given().into_iter().map(OsString::from).chain(["--".into(), root.into()]));
        arguments
    }

    pub fn run(self) -> anyhow::Result<Exit> {
        crate::os::processes::take_own_name();
        let placement = match self.dir.clone().filter(|_| self.detached || self.supervised) {
            Some(root) => Placement::Unguarded { root, palace: self.configured.clone(), was_dead: false },
            None => place(self.dir.as_deref())?,
        };
        let (root, palace, after) = match placement {
            Placement::Guarded(root) => return self.already_mounted(&root),
            Placement::Unguarded { root, palace, was_dead } => {
                (root, palace, self.after.clone().or(was_dead.then(|| "it left a dead mount".into())))
            }
        };
        let exit = |code| [Exit::Done, Exit::Attention].get(usize::from(code)).copied().unwrap_or(Exit::Failed);
        if self.detached {
            background::detach()?;
            let arguments = |after: Option<&str>| self.arguments("--supervised", &root, palace.as_deref(), after);
            return supervisor::supervise(&root, after.as_deref(), &arguments).map(exit);
        }
        if !self.supervised && create_root(&root)? {
            self.tell(format!("there is no palace yet; created {} for it", root.display()));
        }
        let mounted = match &palace {
            Some(palace) if palace.parent() == Some(&root) => {
                format!("mounted {}, the parent of the palace {}", root.display(), palace.display())
            }
            _ => format!("mounted {}", root.display()),
        };
        if !self.foreground && !self.supervised {
            let exit =
                exit(background::launch(&self.arguments("--detached", &root, palace.as_deref(), after.as_deref()))?);
            if exit == Exit::Done {
                self.tell(mounted);
            }
            return Ok(exit);
        }
        let Some(covered) = preflight::claim(&root)? else { return self.already_mounted(&root) };
        preflight::require_mountable(&root)?;
        let meter = Meter::new("building the index");
        let (settings, events) = (&self.settings, Box::new(move |event| meter.follow(event)));
        let (heal, grace, location) = (!settings.no_heal, settings.grace(), settings.location()?);
        let (installation, on_alarm) = (Installation::find(), alarm_command::runner(settings.on_alarm.clone()));
        let options = Options { heal, grace, configured: palace, location, installation, events, on_alarm };
        let mount = daemon::Mount::new(covered, options, settings.effective())?;
        daemon::serve(&root, mount.into(), settings.allow_other, settings.snapshots.given(), after, || {
            self.tell(mounted);
            if self.supervised {
                let _ = background::release();
            }
        })?;
        Ok(Exit::Done)
    }
}

/// As a service beside a daemon that was started by hand: if that one dies, this fails, and systemd starts it again.
fn stand_by(root: &Path) -> anyhow::Result<Exit> {
    let Some(mount) = mounts::guarding(root) else { return Ok(Exit::Done) };
    let daemon = Client::connect(&mount)?;
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    daemon.await_end();
    anyhow::ensure!(!mounts::all().contains(&mount), "the daemon of {} has died", root.display());
    Ok(Exit::Done)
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
                self.dir.as_deref().map_or_else(clear_config_dirs, clear)?;
            }
            return Ok(Exit::Done);
        }
        let root = crate::cli::log::root_of(self.dir.as_deref())?;
        // This process must not be what keeps it busy.
        std::env::set_current_dir("/")?;
        let shown = clean(root.display());
        match mounts::guarding(&root) {
            None => say(format_args!("{shown} is not mounted")),
            Some(mount) if control::is_dead(&mount) => {
                preflight::clear_dead(&root)?;
                say(format_args!(
                    "cleared the dead mount on {shown}; `palacefs heal` finishes what its daemon had begun"
                ));
            }
            Some(mount) => {
                let mut daemon = Client::connect(&mount)?;
                daemon.ask::<()>(&Request::Unmount, &|_| {})?;
                daemon.await_end();
                say(format_args!("unmounted {shown}"));
                crate::cli::replicas::warn_of_lags(&root);
            }
        }
        Ok(Exit::Done)
    }
}
