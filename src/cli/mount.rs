//! `palacefs mount` and `palacefs unmount`.

use std::ffi::OsString;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::output::{Meter, clean, note, say};
use super::{Exit, venue};
use crate::control::{self, Client, Request};
use crate::daemon::{self, background, preflight};
use crate::guard::Options;
use crate::heal::Event;
use crate::mempalace;
use crate::system::{disk, mounts};

/// Guard a palace, by mounting over the directory that holds it.
///
/// No data moves, and MemPalace goes on using the same paths. Damage is healed at once. Mounting twice is harmless, and
/// a mount left by a killed daemon is replaced.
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
    /// This is the process that a background mount has started.
    #[arg(long, hide = true)]
    detached: bool,
}

/// How a mount behaves.
#[derive(clap::Args)]
pub struct Settings {
    /// Let other users, root included, use the mount as the files' permissions allow
    #[arg(long)]
    allow_other: bool,
    /// Only report damage at mount and when a process arrives; leave it for `palacefs heal`
    #[arg(long)]
    no_heal: bool,
    /// How long deleted and superseded vectors stay recoverable before they are erased
    #[arg(long, value_name = "DURATION", default_value = "7days", env = "PALACEFS_GRACE")]
    grace: humantime::Duration,
    #[command(flatten)]
    schedule: super::tend::Schedule,
}

impl Settings {
    /// The flags that give another palacefs the same settings.
    pub fn flags(&self) -> Vec<OsString> {
        let switches = [(self.allow_other, "--allow-other"), (self.no_heal, "--no-heal")];
        let switches = switches.into_iter().filter(|(on, _)| *on).map(|(_, flag)| flag.to_owned());
        switches.chain([format!("--grace={}", self.grace)]).chain(self.schedule.flags()).map(OsString::from).collect()
    }
}

/// What a mount for some directory comes to.
pub enum Placement {
    Guarded(PathBuf),
    Unguarded { root: PathBuf, palace: Option<PathBuf> },
}

/// Works out where to mount, clearing any dead mount that is in the way.
pub fn place(dir: Option<&Path>) -> anyhow::Result<Placement> {
    let clear = |path: &Path| {
        preflight::clear_dead(&disk::real_path(path)?)?
            .iter()
            .for_each(|root| note(format_args!("cleared the dead mount on {}", clean(root.display()))));
        anyhow::Ok(())
    };
    if dir.is_none() {
        // The setting that names the palace may be under one.
        mempalace::config_dirs()?.iter().try_for_each(|dir| clear(dir))?;
    }
    let target = dir.map_or_else(mempalace::palace, |dir| Ok(mempalace::expand(dir)))?;
    clear(&target)?;
    let real = disk::real_path(&target)?;
    if let Some(mount) = mounts::guarding(&real) {
        return Ok(Placement::Guarded(mount.point));
    }
    let root = preflight::root_for(&target, dir.is_none())?;
    let palace =
        if root == real { venue::resolve(None).ok().filter(|palace| palace.starts_with(&root)) } else { Some(real) };
    Ok(Placement::Unguarded { root, palace })
}

/// Makes the directory of a MemPalace that has not been used yet. Returns whether it had to.
pub fn create_root(root: &Path) -> anyhow::Result<bool> {
    let missing = !root.exists();
    if missing {
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(root);
        made.with_context(|| format!("cannot create {}", root.display()))?;
    }
    Ok(missing)
}

impl Mount {
    pub fn run(self) -> anyhow::Result<Exit> {
        if self.detached {
            background::detach()?;
        }
        let tell = |line: String| {
            if !self.detached {
                say(clean(line));
            }
        };
        let already = |root: &Path| {
            // Exit 0 promises that it is serving.
            nix::sys::statvfs::statvfs(root)
                .with_context(|| format!("{} is mounted, and cannot be used", root.display()))?;
            tell(format!("{} is already mounted", root.display()));
            if self.foreground && std::env::var_os("NOTIFY_SOCKET").is_some() { stand_by(root) } else { Ok(Exit::Done) }
        };
        let (root, palace) = match place(self.dir.as_deref())? {
            Placement::Guarded(root) => return already(&root),
            Placement::Unguarded { root, palace } => (root, palace),
        };
        if create_root(&root)? {
            tell(format!("there is no palace yet; created {} for it", root.display()));
        }
        let mounted = match &palace {
            Some(palace) if palace.parent() == Some(&root) => {
                format!("mounted {}, the parent of the palace {}", root.display(), palace.display())
            }
            _ => format!("mounted {}", root.display()),
        };
        if !self.foreground && !self.detached {
            let mut arguments = vec!["mount".into(), "--detached".into()];
            arguments.extend(
                self.settings.flags().into_iter().chain(["--".into()]).chain(self.dir.clone().map(OsString::from)),
            );
            return Ok(match background::launch(&arguments)? {
                0 => {
                    tell(mounted);
                    Exit::Done
                }
                1 => Exit::Attention,
                _ => Exit::Failed,
            });
        }
        let Some(covered) = preflight::claim(&root)? else { return already(&root) };
        preflight::require_mountable(&root)?;
        let meter = Meter::new("building the index");
        let events = Box::new(move |event| {
            if let Event::Progress { done, total } = event {
                meter.show(done, total);
            }
        });
        let options =
            Options { heal: !self.settings.no_heal, grace: self.settings.grace.into(), configured: palace, events };
        daemon::serve(&root, covered, self.settings.allow_other, options, self.settings.schedule.flags(), || {
            tell(mounted);
            if self.detached {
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
}

impl Unmount {
    pub fn run(self) -> anyhow::Result<Exit> {
        let root = super::log::root_of(self.dir.as_deref())?;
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
            }
        }
        Ok(Exit::Done)
    }
}
