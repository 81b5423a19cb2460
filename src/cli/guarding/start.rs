//! What `mount` and `watch` have in common: their flags, where the guard goes, and its way into the background.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::settings::Settings;
use crate::cli::Exit;
use crate::cli::output::{Meter, clean, note, say};
use crate::daemon::control::{self, FrontEnd, Running};
use crate::daemon::request::Request;
use crate::daemon::state::Setup;
use crate::daemon::{alarm_command, background, preflight, supervisor};
use crate::guard::Options;
use crate::mempalace::files::Installation;
use crate::mount::daemon as mount;
use crate::os::processes::Busy;
use crate::os::{disk, file, service};
use crate::{mempalace, watch};

#[derive(clap::Args)]
pub struct Start {
    /// A palace, whose parent is guarded; or any other directory, guarded as it is [default: MemPalace's palace]
    pub dir: Option<PathBuf>,
    /// Stay in the foreground, with diagnostics on standard error
    #[arg(short, long)]
    pub foreground: bool,
    #[command(flatten)]
    pub settings: Settings,
    /// This is the process that a start in the background has started, and it supervises the daemon.
    #[arg(long, hide = true)]
    detached: bool,
    /// This is that daemon. DIR is the directory to guard, and this the palace in it, if it is known.
    #[arg(long, hide = true)]
    supervised: bool,
    #[arg(long, hide = true)]
    configured: Option<PathBuf>,
    /// How the daemon before this one ended.
    #[arg(long = supervisor::AFTER, hide = true)]
    after: Option<String>,
    /// Only warn if it is already guarded with other settings.
    #[arg(long, hide = true)]
    pub lenient: bool,
}

/// The kind of guard that is wanted.
pub enum Wanted {
    Mount,
    /// A mount, unless a watcher is there.
    Either,
    /// With why it is no mount, if one was tried.
    Watcher(Option<String>),
}

impl Wanted {
    fn front_end(&self) -> FrontEnd {
        if let Self::Watcher(_) = self { FrontEnd::Watcher } else { FrontEnd::Mount }
    }

    fn words(&self) -> Vec<String> {
        match self {
            Self::Mount => vec!["mount".into()],
            Self::Either => vec!["mount".into(), "--or-watch".into()],
            Self::Watcher(reason) => {
                ["watch".into()].into_iter().chain(reason.iter().map(|why| format!("--because={why}"))).collect()
            }
        }
    }
}

/// What a guard for some directory comes to.
pub struct Placement {
    pub root: PathBuf,
    pub palace: Option<PathBuf>,
    /// The guard that is there already.
    pub running: Option<Running>,
    was_dead: bool,
}

/// Clears the dead mounts at or above `path`, and returns whether there were any.
pub fn clear(path: &Path) -> anyhow::Result<bool> {
    let cleared = mount::clear_dead(&disk::real_path(path)?)?;
    cleared.iter().for_each(|root| note(format_args!("cleared the dead mount on {}", clean(root.display()))));
    Ok(!cleared.is_empty())
}

/// The setting that names the palace may be under a dead mount.
pub fn is_config_dir_dead() -> bool {
    let dirs = mempalace::config_dirs().unwrap_or_default();
    dirs.iter().filter_map(|dir| control::find(&disk::real_path(dir).ok()?)).any(|running| running.is_dead())
}

pub fn clear_config_dirs() -> anyhow::Result<bool> {
    mempalace::config_dirs().unwrap_or_default().iter().try_fold(false, |any, dir| Ok(any | clear(dir)?))
}

/// Works out where the guard goes, clearing any dead mount that is in the way.
pub fn place(dir: Option<&Path>) -> anyhow::Result<Placement> {
    let mut was_dead = dir.is_none() && clear_config_dirs()?;
    let target = dir.map_or_else(mempalace::palace, |dir| Ok(mempalace::expand(dir)))?;
    was_dead |= clear(&target)?;
    let real = disk::real_path(&target)?;
    let running = control::find(&real);
    let root =
        running.as_ref().map_or_else(|| preflight::root_for(&target, dir.is_none()), |one| Ok(one.root.clone()))?;
    let is_palace = root != real && (dir.is_none() || crate::chroma::names::is_any_palace(&real));
    let palace = if is_palace { Some(real) } else { mempalace::configured().filter(|own| own.starts_with(&root)) };
    Ok(Placement { root, palace, running, was_dead })
}

/// Makes the directory of a MemPalace that has not been used yet. Returns whether it had to.
pub fn create_root(root: &Path) -> anyhow::Result<bool> {
    let missing = !root.exists();
    if missing {
        file::create_private_dir(root).with_context(|| format!("cannot create {}", root.display()))?;
    }
    Ok(missing)
}

impl Start {
    /// Whether the user has started this process, and not another palacefs on the way to the background.
    pub fn is_first(&self) -> bool {
        !self.detached && !self.supervised
    }

    pub fn tell(&self, line: String) {
        if self.is_first() {
            say(clean(line));
        }
    }

    pub fn place(&self) -> anyhow::Result<Placement> {
        crate::os::processes::take_own_name();
        match self.dir.clone().filter(|_| self.configured.is_some() || !self.is_first()) {
            Some(root) => Ok(Placement { root, palace: self.configured.clone(), running: None, was_dead: false }),
            None => place(self.dir.as_deref()),
        }
    }

    /// The arguments of another palacefs that goes on with this start, in this `role`.
    pub fn arguments(&self, wanted: &Wanted, role: &str, at: &Placement, after: Option<&str>) -> Vec<OsString> {
        let mut words = wanted.words();
        words.extend([role.into()].into_iter().chain(self.lenient.then(|| "--lenient".into())));
        words.extend(
            after.map(|after| format!("--{}={after}", supervisor::AFTER)).into_iter().chain(self.settings.given()),
        );
        let palace = at.palace.iter().flat_map(|palace| ["--configured".into(), palace.into()]);
        words.into_iter().map(OsString::from).chain(palace).chain(["--".into(), at.root.clone().into()]).collect()
    }

    /// `served` is called if this very process has begun to guard.
    pub fn run(&self, wanted: &Wanted, at: &Placement, served: impl FnOnce()) -> anyhow::Result<Exit> {
        let (root, front_end) = (&at.root, wanted.front_end());
        if let Some(running) = &at.running {
            return self.join(wanted, running, at);
        }
        let after = self.after.clone().or(at.was_dead.then(|| "it left a dead mount".into()));
        if self.detached {
            service::detach()?;
            let arguments = |after: Option<&str>| self.arguments(wanted, "--supervised", at, after);
            let is_lost = || Ok(!mount::clear_dead(root)?.is_empty() || front_end == FrontEnd::Watcher);
            return supervisor::supervise(root, front_end, after.as_deref(), &arguments, &is_lost).map(Exit::of);
        }
        if !self.supervised && create_root(root)? {
            self.tell(format!("there is no palace yet; created {} for it", root.display()));
        }
        let started = match &at.palace {
            Some(palace) if palace.parent() == Some(root) => {
                format!("{} {}, the parent of the palace {}", front_end.started(), root.display(), palace.display())
            }
            _ => format!("{} {}", front_end.started(), root.display()),
        };
        if front_end == FrontEnd::Watcher && !self.supervised {
            watch::hazards::warning(root).inspect(|warning| note(clean(warning)));
        }
        if !self.foreground && !self.supervised {
            let exit = Exit::of(background::launch(&self.arguments(wanted, "--detached", at, after.as_deref()))?);
            if exit != Exit::Done {
                return Ok(exit);
            }
            self.tell(started);
            return control::find(root).map_or(Ok(exit), |running| self.confirm(&running, at));
        }
        let lock = match preflight::claim(root)? {
            Ok(lock) => lock,
            Err(running) => return self.join(wanted, &running, at),
        };
        let setup = self.setup(wanted, at, after)?;
        let ready = || {
            served();
            self.tell(started);
            if self.supervised {
                let _ = service::release();
            }
        };
        match front_end {
            FrontEnd::Mount => mount::serve(root, lock, setup, self.settings.allow_other, ready)?,
            FrontEnd::Watcher => watch::serve(root, lock, setup, ready)?,
        }
        Ok(Exit::Done)
    }

    fn setup(&self, wanted: &Wanted, at: &Placement, predecessor: Option<String>) -> anyhow::Result<Setup> {
        let meter = Meter::new("building the index");
        let (settings, events) = (&self.settings, Box::new(move |event| meter.follow(event)));
        let (heal, grace, location) = (!settings.no_heal, settings.grace(), settings.location()?);
        let (installation, on_alarm) = (Installation::find(), alarm_command::runner(settings.on_alarm.clone()));
        let options = Options { heal, grace, configured: at.palace.clone(), location, installation, events, on_alarm };
        let reason = if let Wanted::Watcher(reason) = wanted { reason.clone() } else { None };
        Ok(Setup {
            options,
            flags: settings.effective(),
            snapshot_flags: settings.snapshots.given(),
            predecessor,
            reason,
        })
    }

    /// For a directory that has its guard already.
    fn join(&self, wanted: &Wanted, running: &Running, at: &Placement) -> anyhow::Result<Exit> {
        let (shown, front_end) = (running.root.display(), running.front_end);
        let is_rival = matches!(wanted, Wanted::Mount) && front_end == FrontEnd::Watcher;
        anyhow::ensure!(!is_rival, Busy(format!("a watcher has just been started on {shown}; try again")));
        if front_end == FrontEnd::Mount {
            // Exit 0 promises that it is serving.
            disk::free_space(&running.root).with_context(|| format!("{shown} is mounted, and cannot be used"))?;
        }
        let is_service = self.foreground && service::is_managed();
        let mut unmet = self.settings.given();
        if !unmet.is_empty() {
            let flags = running.status().map(|status| status.flags).unwrap_or_default();
            unmet.retain(|flag| !flags.contains(flag));
        }
        if !unmet.is_empty() {
            let (state, stop) = (front_end.state(), front_end.stop());
            let unmet =
                format!("{shown} is already {state} without {}; {stop} it first to change that", unmet.join(" "));
            anyhow::ensure!(self.lenient || is_service, unmet);
            note(clean(unmet));
        }
        self.tell(format!("{shown} is already {}", front_end.state()));
        let exit = if self.is_first() { self.confirm(running, at)? } else { Exit::Done };
        if is_service { stand_by(running, at) } else { Ok(exit) }
    }

    /// Has a watcher take in the palace, and says what it does not protect. A mount sees each use of a palace itself.
    fn confirm(&self, running: &Running, at: &Placement) -> anyhow::Result<Exit> {
        if running.front_end == FrontEnd::Mount {
            return Ok(Exit::Done);
        }
        let request = Request::Protect { palace: at.palace.clone().map(Into::into) };
        let problems: Vec<String> = running.connect()?.ask(&request, &|_| {})?;
        problems.iter().for_each(|problem| note(clean(problem)));
        Ok(if problems.is_empty() || self.lenient { Exit::Done } else { Exit::Attention })
    }
}

/// As a service beside a daemon that was started by hand: if that one dies, this fails, and systemd starts it again.
fn stand_by(running: &Running, at: &Placement) -> anyhow::Result<Exit> {
    let daemon = running.connect()?;
    service::tell_ready();
    daemon.await_end();
    let has_died = match running.front_end {
        FrontEnd::Mount => control::find(&running.root).as_ref() == Some(running),
        FrontEnd::Watcher => watch::is_taken_over(&at.palace.clone().unwrap_or_else(|| at.root.join("palace"))),
    };
    anyhow::ensure!(!has_died, "the daemon of {} has died", running.root.display());
    Ok(Exit::Done)
}
