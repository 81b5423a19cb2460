//! Where MemPalace keeps its palace, worked out by MemPalace's own rules.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail};

use crate::chroma::names;
use crate::system::disk::{self, if_found};
use crate::system::mounts;

const PALACE_VARIABLES: [&str; 3] = ["MEMPALACE_PALACE_PATH", "MEMPALACE_PALACE", "MEMPAL_PALACE_PATH"];

fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.as_bytes().trim_ascii().is_empty())
}

/// The places in which MemPalace looks for its directory, in its order.
pub fn config_dirs() -> anyhow::Result<Vec<PathBuf>> {
    if let Some(dir) = variable("MEMPALACE_CONFIG_DIR") {
        return Ok(vec![expand(dir.as_ref())]);
    }
    let home = std::env::home_dir().context("there is no home directory; set HOME, or name the palace")?;
    let xdg = variable("XDG_CONFIG_HOME").map(|dir| expand(dir.as_ref())).filter(|dir| dir.is_absolute());
    Ok(vec![home.join(".mempalace"), xdg.unwrap_or_else(|| home.join(".config")).join("mempalace")])
}

/// The palace that MemPalace would use in this environment. It need not exist yet.
pub fn palace() -> anyhow::Result<PathBuf> {
    if let Some(path) = PALACE_VARIABLES.into_iter().find_map(variable) {
        return Ok(collapse(&std::path::absolute(expand(path.as_ref()))?));
    }
    let is_install = |dir: &&PathBuf| {
        ["config.json", "people_map.json"].iter().any(|marker| dir.join(marker).is_file())
            || names::is_palace(&dir.join("palace"))
    };
    // One that palacefs guards stays the one, though its palace be removed or hidden by a dead mount.
    let is_guarded = |dir: &&PathBuf| {
        let is_mounted = |dir: PathBuf| mounts::guarding(&dir).is_some_and(|mount| mount.point == dir);
        disk::real_path(dir).is_ok_and(is_mounted) || dir.join(crate::state::DIR).is_dir()
    };
    let dirs = config_dirs()?;
    let dir = dirs.iter().find(is_install).or_else(|| dirs.iter().find(is_guarded));
    let dir = dir.or(dirs.last()).context("MemPalace has no directory")?;
    let config = dir.join("config.json");
    let setting = palace_setting(&config).with_context(|| format!("cannot use {}", config.display()))?;
    Ok(setting.map_or_else(|| dir.join("palace"), |path| expand(path.as_ref())))
}

/// Like MemPalace, this takes a file that it cannot read for one with no settings, and says so.
fn palace_setting(config: &Path) -> anyhow::Result<Option<String>> {
    let read = || {
        let mut bytes = Vec::new();
        if if_found(config.metadata())?.is_some_and(|meta| meta.is_file()) {
            std::fs::File::open(config)?.take(64 << 20).read_to_end(&mut bytes)?;
        } else {
            bytes.extend(b"{}");
        }
        anyhow::Ok(serde_json::from_slice::<serde_json::Map<_, _>>(
            bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes),
        )?)
    };
    match read().map(|mut settings| settings.remove("palace_path")) {
        Ok(None) => Ok(None),
        Ok(Some(serde_json::Value::String(path))) if !path.is_empty() => Ok(Some(path)),
        Ok(Some(other)) => bail!("its palace_path is {other}, which is no path; correct it, or name the palace"),
        Err(error) => {
            tracing::warn!(
                "{config:?} is not a JSON object in UTF-8 ({error}); like MemPalace, using the default palace"
            );
            Ok(None)
        }
    }
}

/// Expands a leading `~` or `~user`, which no shell has done for a path from a file or in quotes.
pub fn expand(path: &Path) -> PathBuf {
    let mut components = path.components();
    let home = match components.next().map(|first| first.as_os_str().as_bytes()) {
        Some(b"~") => std::env::home_dir(),
        Some([b'~', user @ ..]) => {
            OsStr::from_bytes(user).to_str().and_then(|name| Some(nix::unistd::User::from_name(name).ok()??.dir))
        }
        _ => None,
    };
    home.map_or_else(|| path.to_owned(), |home| home.join(components))
}

/// Removes `..` by the text alone, as Python's `abspath` does.
fn collapse(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(plain.pop()),
            other => plain.push(other),
        }
    }
    plain
}
