//! From a path on the command line to its palace, its snapshot store and its alarms. The palace need not exist any more.

use super::output::note;
use super::palace_client::{self, Daemons};
use crate::chroma::names;
use crate::daemon::control::{self, FrontEnd};
use crate::guard::upkeep::{self, Daemon};
use crate::mempalace;
use crate::snapshot::alarm::{self, Alarm};
use crate::snapshot::{SnapshotStore, StoreLock};
use std::path::{Path, PathBuf};

/// The palace that `path` names: itself, or the one in it.
pub fn palace(path: Option<&Path>) -> anyhow::Result<PathBuf> {
    let path = palace_client::resolve(path)?;
    if names::is_any_palace(&path) || path.ends_with("palace") && !path.join("palace").exists() {
        return Ok(path);
    }
    let is_root = control::find(&path).is_some_and(|running| running.root == path)
        || path.join(crate::store::StateDir::Snapshots.path()).is_dir();
    Ok(match &palace_client::palaces_in_use(Some(&path)).unwrap_or_default()[..] {
        [only] => only.clone(),
        [] if is_root => {
            mempalace::configured().filter(|palace| palace.starts_with(&path)).unwrap_or_else(|| path.join("palace"))
        }
        [] => path,
        _ => anyhow::bail!("{} holds several palaces; name one", path.display()),
    })
}

/// The same, or else the only palace at or below `path` that has a history. The settings that named it may be gone with it.
pub fn palace_or_remembered(path: Option<&Path>) -> anyhow::Result<PathBuf> {
    let named = palace(path)?;
    let home = Daemons.home(&named)?;
    if names::is_any_palace(&named) || home.about()?.is_some() {
        return Ok(named);
    }
    let below = path.map(|path| palace_client::resolve(Some(path))).transpose()?;
    let mut known = home.location().palaces();
    known.retain(|palace| below.as_ref().is_none_or(|below| palace.starts_with(below)));
    if known.len() > 1 {
        known.retain(|palace| mempalace::is_own(palace, palace, || None) && !names::is_palace(palace));
    }
    match &known[..] {
        [] => Ok(named),
        [only] => Ok(only.clone()),
        several => anyhow::bail!("several palaces have a history; name one of {several:?}"),
    }
}

pub fn open(palace: &Path) -> anyhow::Result<SnapshotStore> {
    match control::find(palace) {
        None => SnapshotStore::above(palace),
        Some(running) if running.front_end == FrontEnd::Watcher => SnapshotStore::under_watcher(&running.root),
        Some(running) => SnapshotStore::under_mount(&running.root, running.connect()?.covered()?),
    }
}

pub fn lock(store: &SnapshotStore) -> anyhow::Result<StoreLock> {
    store.lock(|| note("waiting for another snapshot command"))
}

/// The alarms of the palaces at or below `path`.
pub fn find_alarms(path: &Path) -> anyhow::Result<Vec<Alarm>> {
    let store = open(&if names::is_palace(path) || !path.exists() { path.to_owned() } else { path.join("palace") })?;
    let mut alarms = Vec::new();
    for palace in alarm::palaces(&store)?.iter().filter(|palace| palace.starts_with(path)) {
        alarms.extend(upkeep::review(&store, palace, &Daemons)?);
    }
    Ok(alarms)
}

/// The same for a command that only mentions them, and may be run by someone who cannot read the snapshot store.
pub fn alarms(path: &Path) -> Vec<Alarm> {
    find_alarms(path).inspect_err(|error| tracing::debug!("cannot look for alarms: {error:#}")).unwrap_or_default()
}

pub fn print(alarms: &[Alarm]) {
    alarms.iter().for_each(|alarm| {
        super::output::say(format_args!("{} {}", console::style("alarm:").red().bold(), super::output::clean(alarm)))
    });
}
