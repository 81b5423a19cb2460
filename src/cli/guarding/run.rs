//! `palacefs run`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, ensure};

use super::settings::Settings;
use super::start;
use crate::cli::{Exit, output};
use crate::mempalace;
use crate::os::{disk, file, processes, service};

/// Make sure that the palace is guarded, and then become COMMAND.
///
/// The command keeps this process's standard streams and signals, and except on Windows its id. The exit status is the
/// command's own. Nothing is written to standard output, so it can wrap `mempalace-mcp` in an editor's settings. It mounts
/// where it can, and otherwise starts a watcher. The guard stays afterwards.
#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: the command's own; 125 could not guard the palace, 126 could not run it, 127 not found."
)]
pub struct Run {
    /// What to guard, as for `mount` [default: the command's --palace, else MemPalace's palace]
    #[arg(long)]
    dir: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

impl Run {
    pub fn run(self) -> anyhow::Result<Exit> {
        if let Err(error) = self.guard() {
            output::complain(&error);
            return Ok(Exit::Unguarded);
        }
        let error = processes::exec(processes::program(&self.command[0]).args(&self.command[1..]));
        let exit = if error.kind() == ErrorKind::NotFound { Exit::NotFound } else { Exit::NotRunnable };
        output::complain(&anyhow::Error::new(error).context(format!("cannot run {}", self.command[0].display())));
        Ok(exit)
    }

    /// Through a process in between, so that the command does not inherit the daemon as its child.
    fn guard(&self) -> anyhow::Result<()> {
        if self.dir.is_none() && self.palace_argument().is_none() && start::is_config_dir_dead() {
            self.mount(None)?;
        }
        let palaces = match self.palace_argument() {
            Some(palace) => vec![mempalace::expand(palace.as_ref())],
            None if self.dir.is_some() => vec![mempalace::palace()?],
            None => mempalace::palaces_of(&self.command[0])?,
        };
        // Each is guarded where it really is, which a symlink leads to.
        palaces.iter().try_for_each(|palace| self.mount(Some(disk::real_path(palace)?)))?;
        // A working directory from before the mount would lead under it.
        if let Ok(here) = std::env::current_dir() {
            let _ = std::env::set_current_dir(here);
        }
        Ok(())
    }

    fn mount(&self, palace: Option<PathBuf>) -> anyhow::Result<()> {
        let mut mount = service::by_own_path()?;
        mount.args(["mount", "--or-watch", "--lenient"]).args(self.settings.given()).arg("--").args(&self.dir);
        mount.envs(palace.map(|palace| ("MEMPALACE_PALACE_PATH", palace))).stdin(Stdio::null()).stdout(Stdio::null());
        let status = mount.status().context("cannot start the guard")?;
        ensure!(status.success(), "the palace is not guarded, so {} was not started", self.command[0].display());
        Ok(())
    }

    fn palace_argument(&self) -> Option<OsString> {
        let separate = self.command.windows(2).find(|pair| pair[0] == "--palace").map(|pair| pair[1].clone());
        let joined = self.command.iter().find_map(|word| word.as_encoded_bytes().strip_prefix(b"--palace="));
        separate.or_else(|| joined.map(|path| file::name_from_bytes(path).to_owned()))
    }
}
