//! Where MemPalace keeps its palace, worked out by MemPalace's own rules.

pub mod files;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use crate::chroma::names;
use crate::os::disk::{self, if_found};
use crate::os::mounts;

pub const CONFIG: &str = "config.json";
const PALACE_VARIABLES: [&str; 3] = ["MEMPALACE_PALACE_PATH", "MEMPALACE_PALACE", "MEMPAL_PALACE_PATH"];

fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.as_encoded_bytes().trim_ascii().is_empty())
}

/// The places in which MemPalace looks for its directory, in its order.
pub fn config_dirs() -> anyhow::Result<Vec<PathBuf>> {
    if let Some(dir) = variable("MEMPALACE_CONFIG_DIR") {
        return Ok(vec![expand(dir.as_ref())]);
    }
    let first = first_home()?;
    let xdg = variable("XDG_CONFIG_HOME").map(|dir| expand(dir.as_ref())).filter(|dir| dir.is_absolute());
    let second = xdg.unwrap_or_else(|| first.with_file_name(".config")).join("mempalace");
    Ok(vec![first, second])
}

fn is_install(dir: &&PathBuf) -> bool {
    ["config.json", "people_map.json"].iter().any(|marker| dir.join(marker).is_file())
        || names::is_palace(&dir.join("palace"))
}

fn named_palace() -> std::io::Result<Option<PathBuf>> {
    let named = PALACE_VARIABLES.into_iter().find_map(variable);
    // Python's `abspath` removes `..` by the text alone.
    named.map(|path| Ok(path_clean::clean(std::path::absolute(expand(path.as_ref()))?))).transpose()
}

fn first_home() -> anyhow::Result<PathBuf> {
    Ok(std::env::home_dir().context("there is no home directory; set HOME, or name the palace")?.join(".mempalace"))
}

/// Whether the MemPalace that is installed with this command is one of those, like 3.3.5, that know only `~/.mempalace`.
/// `None` if none is found there.
fn knows_one_home(command: &OsStr) -> Option<bool> {
    let command = crate::os::processes::find_program(command)?;
    let prefixes = [Some(command.clone()), command.canonicalize().ok()].into_iter().flatten();
    // Windows has no directory for each version of Python.
    let with_versions =
        |lib: PathBuf| lib.read_dir().into_iter().flatten().flatten().map(|one| one.path()).chain([lib]);
    let pythons = prefixes.filter_map(|command| Some(command.parent()?.with_file_name("lib"))).flat_map(with_versions);
    let sources = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|packages| python.join(packages)));
    let source =
        sources.filter_map(|packages| std::fs::read_to_string(packages.join("mempalace/config.py")).ok()).next()?;
    Some(!source.contains("XDG_CONFIG_HOME"))
}

/// The palaces that a command may use. There are two if nothing is installed yet and its MemPalace's version is unknown.
pub fn palaces_of(command: &OsStr) -> anyhow::Result<Vec<PathBuf>> {
    if let Some(path) = named_palace()? {
        return Ok(vec![path]);
    }
    let dirs = config_dirs()?;
    let mut chosen = match (knows_one_home(command), dirs.iter().find(is_install)) {
        (Some(true), _) => vec![first_home()?],
        (_, Some(install)) => vec![install.clone()],
        (Some(false), None) => Vec::from_iter(dirs.last().cloned()),
        (None, None) => dirs,
    };
    chosen.dedup();
    chosen.iter().map(|dir| palace_in(dir)).collect()
}

/// The palace that MemPalace would use in this environment. It need not exist yet.
pub fn palace() -> anyhow::Result<PathBuf> {
    if let Some(path) = named_palace()? {
        return Ok(path);
    }
    // One that palacefs guards stays the one, though its palace be removed or hidden by a dead mount.
    let is_guarded = |dir: &&PathBuf| {
        let is_mounted = |dir: PathBuf| mounts::guarding(&dir).is_some_and(|mount| mount.point == dir);
        disk::real_path(dir).is_ok_and(is_mounted) || dir.join(crate::store::DIR).is_dir()
    };
    let dirs = config_dirs()?;
    let dir = dirs.iter().find(is_install).or_else(|| dirs.iter().find(is_guarded));
    let dir =
        dir.or_else(|| if knows_one_home("mempalace".as_ref()) == Some(true) { dirs.first() } else { dirs.last() });
    palace_in(dir.context("MemPalace has no directory")?)
}

/// Whether a palace is one that MemPalace uses, and not a copy: the `configured` one, or one with MemPalace's name for it
/// and nothing below `root` in its path that marks a backup.
pub fn is_own(palace: &Path, root: &Path, configured: impl FnOnce() -> Option<PathBuf>) -> bool {
    (palace.ends_with("palace") && !names::looks_like_backup(palace.strip_prefix(root).unwrap_or(palace)))
        || configured().is_some_and(|configured| configured == palace)
}

/// [`palace`] without symlinks, if it can be worked out.
pub fn configured() -> Option<PathBuf> {
    disk::real_path(&palace().ok()?).ok()
}

fn palace_in(dir: &Path) -> anyhow::Result<PathBuf> {
    let config = dir.join(CONFIG);
    let setting = palace_setting(&config).with_context(|| format!("cannot use {}", config.display()))?;
    Ok(setting.map_or_else(|| dir.join("palace"), |path| expand(path.as_ref())))
}

fn settings(config: &[u8]) -> serde_json::Result<serde_json::Map<String, serde_json::Value>> {
    serde_json::from_slice(config.strip_prefix(b"\xef\xbb\xbf").unwrap_or(config))
}

/// The bytes of a `config.json` for `dir`, changed to lead to `palace` unless they lead to one that `stays`.
pub fn config_leading_to(config: Vec<u8>, dir: &Path, palace: &Path, stays: impl Fn(&Path) -> bool) -> Vec<u8> {
    let Ok(mut settings) = settings(&config) else { return config };
    let named = settings.get("palace_path").and_then(|path| path.as_str());
    let named = named.map_or_else(|| dir.join("palace"), |path| expand(path.as_ref()));
    if disk::real_path(&named).is_ok_and(|named| named == palace || stays(&named)) {
        return config;
    }
    settings.insert("palace_path".into(), palace.to_string_lossy().into());
    serde_json::to_vec_pretty(&settings).unwrap_or(config)
}

/// Like MemPalace, this takes a file that it cannot read for one with no settings, and says so.
fn palace_setting(config: &Path) -> anyhow::Result<Option<String>> {
    let read = || {
        let is_file = if_found(config.metadata())?.is_some_and(|meta| meta.is_file());
        let bytes = if is_file { disk::read(&config.canonicalize()?, 64 << 20)? } else { b"{}".into() };
        anyhow::Ok(settings(&bytes)?)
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
    let home = match components.next().map(|first| first.as_os_str().as_encoded_bytes()) {
        Some(b"~") => std::env::home_dir(),
        Some([b'~', user @ ..]) => str::from_utf8(user).ok().and_then(crate::os::users::home_of),
        _ => None,
    };
    home.map_or_else(|| path.to_owned(), |home| home.join(components))
}
