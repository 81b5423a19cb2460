//! Takes the place of the mount's daemon in a build that has none.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};

use crate::daemon::control;
use crate::daemon::state::Setup;

const ABSENT: &str = "this palacefs cannot mount, which takes Linux and the `mount` feature";

pub fn require_mountable(_: &Path) -> anyhow::Result<()> {
    bail!("{ABSENT}; `palacefs watch` needs neither")
}

pub fn clear_dead(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let is_dead = control::find(path).is_some_and(|running| running.is_dead());
    ensure!(!is_dead, "{} is in a dead mount, and {ABSENT}; run `fusermount3 -uz` on it", path.display());
    Ok(Vec::new())
}

pub fn serve(_: &Path, _: File, _: Setup, _: bool, _: impl FnOnce()) -> anyhow::Result<()> {
    bail!(ABSENT)
}

pub fn serve_sql() -> anyhow::Result<()> {
    bail!(ABSENT)
}
