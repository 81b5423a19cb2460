//! What `service` needs of the program that starts a user's services.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, ensure};

use crate::os::processes;

/// The guard that is to be kept running.
pub struct Job {
    pub binary: PathBuf,
    pub root: PathBuf,
    pub palace: Option<PathBuf>,
    pub flags: Vec<String>,
}

impl Job {
    /// A service has none of this shell's variables, so it is told the palace and the directories outright.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let own = |name| Some((name, std::env::var_os(name)?));
        let dirs = ["XDG_DATA_HOME", "XDG_CONFIG_HOME", "MEMPALACE_CONFIG_DIR"].into_iter().filter_map(own);
        self.palace.iter().map(|palace| ("MEMPALACE_PALACE_PATH", palace.into())).chain(dirs).collect()
    }

    /// The arguments, but for the root, of a guard that stays the manager's child.
    pub fn in_foreground(&self) -> Vec<String> {
        ["mount", "--foreground", "--or-watch"].map(String::from).into_iter().chain(self.flags.clone()).collect()
    }
}

pub trait Manager {
    /// Of the unit.
    fn path(&self) -> anyhow::Result<PathBuf>;
    fn unit(&self, job: &Job) -> anyhow::Result<Vec<u8>>;
    /// Tells it of a unit that has been written. It fails if there is no manager to tell.
    fn register(&self, path: &Path) -> anyhow::Result<()>;
    /// What to do then.
    fn advice(&self) -> &'static str;
    /// `is_outdated` if it may be running an earlier unit, which guards nothing here.
    fn start(&self, job: &Job, path: &Path, is_outdated: bool) -> anyhow::Result<()>;
    /// `remove` removes the unit.
    fn unregister(&self, path: &Path, remove: &dyn Fn() -> anyhow::Result<()>) -> anyhow::Result<()>;
}

pub fn home() -> anyhow::Result<PathBuf> {
    std::env::home_dir().context("there is no home directory; set HOME")
}

/// For the formats that can hold nothing else.
pub fn text(word: &(impl AsRef<OsStr> + ?Sized)) -> anyhow::Result<&str> {
    let word = word.as_ref();
    let plain = word.to_str().filter(|text| !text.contains(char::is_control));
    plain.with_context(|| format!("{word:?} cannot be written into a unit, since it is not plain text"))
}

/// Runs a manager's command, which says why it fails.
pub fn call(program: &str, arguments: &[impl AsRef<OsStr>]) -> anyhow::Result<()> {
    let output = processes::program(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
