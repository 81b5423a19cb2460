//! From a path on the command line to its palace, its snapshot store and its alarms. The palace need not exist any more.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::output::note;
use super::palace_client::{self, daemon_of};
use crate::chroma::names;
use crate::mount::control::Client;
use crate::mount::request::Request;
use crate::os::{disk, mounts};
use crate::snapshot::alarm::{Alarm, Review, ReviewMode};
use crate::snapshot::{SnapshotStore, StoreLock};
use crate::sqlite::Direct;
use crate::store::audit::Verdict;

/// The palace that `path` names: itself, or the one in it.
pub fn palace(path: Option<&Path>) -> anyhow::Result<PathBuf> {
    let path = palace_client::resolve(path)?;
    if names::is_any_palace(&path) || path.ends_with("palace") && !path.join("palace").exists() {
        return Ok(path);
    }
    let is_root = mounts::guarding(&path).is_some_and(|mount| mount.point == path)
        || path.join(crate::store::DIR).join("snapshots").is_dir();
    Ok(match &palace_client::palaces_in_use(Some(&path)).unwrap_or_default()[..] {
        [only] => only.clone(),
        [] if is_root => palace_client::resolve(None)
            .ok()
            .filter(|palace| palace.starts_with(&path))
            .unwrap_or_else(|| path.join("palace")),
        [] => path,
        _ => anyhow::bail!("{} holds several palaces; name one", path.display()),
    })
}

pub fn open(palace: &Path) -> anyhow::Result<SnapshotStore> {
    match mounts::guarding(palace) {
        None => SnapshotStore::above(palace),
        Some(mount) => SnapshotStore::under_mount(&mount.point, Client::connect(&mount)?.covered()?),
    }
}

pub fn lock(store: &SnapshotStore) -> anyhow::Result<StoreLock> {
    store.lock(|| note("waiting for another snapshot command"))
}

/// MemPalace keeps the knowledge graph of its usual palace beside that palace, and any other's inside it.
pub fn owns_graph(palace: &Path) -> bool {
    palace.ends_with("palace") || palace_client::resolve(None).is_ok_and(|configured| configured == palace)
}

/// Writes to the audit log of a mounted palace.
pub fn record(palace: &Path, action: String, verdict: Verdict, reason: String) {
    if let Some(mut daemon) = daemon_of(palace) {
        let request = Request::Record { palace: palace.to_string_lossy().into_owned(), action, verdict, reason };
        let _ = daemon.ask::<()>(&request, &|_| {});
    }
}

/// `None` if the palace has none.
fn database(palace: &Path) -> std::io::Result<Option<Direct>> {
    let path = palace.join(names::DATABASE);
    Ok(disk::if_found(path.metadata())?.map(|_| Direct::new(path, Duration::from_secs(1))))
}

pub fn acknowledge(store: &SnapshotStore, palace: &Path) -> anyhow::Result<()> {
    store.acknowledge(palace, database(palace)?.as_mut().map(|db| db as _))
}

/// Counts a palace's drawers. Under a mount, what is new is remembered and logged.
pub fn review(store: &SnapshotStore, palace: &Path) -> anyhow::Result<Vec<Alarm>> {
    let mut db = database(palace)?;
    let mut look = |look| store.review(palace, db.as_mut().map(|db| db as _), look);
    // `status` is how one watches a long heal, so it must not wait for one.
    if daemon_of(palace).is_some_and(|mut daemon| daemon.is_gated(palace)) {
        return Ok(look(ReviewMode::Recall)?.standing);
    }
    let mounted = mounts::guarding(palace).is_some();
    let remembered = mounted.then(|| look(ReviewMode::Remember).ok()).flatten();
    // A full disk must not hide an alarm.
    let Some(Review { standing, raised, cleared }) = remembered else {
        return Ok(look(ReviewMode::Count)?.standing);
    };
    raised
        .iter()
        .for_each(|alarm| record(palace, format!("shrink {}", alarm.collection), Verdict::Alarm, alarm.to_string()));
    for collection in cleared {
        record(
            palace,
            format!("refill {collection}"),
            Verdict::Allowed,
            "its drawers are back, and its alarm is cleared".into(),
        );
    }
    Ok(standing)
}

/// The alarms of the palaces at or below `path`.
pub fn find_alarms(path: &Path) -> anyhow::Result<Vec<Alarm>> {
    let store = open(&if names::is_palace(path) || !path.exists() { path.to_owned() } else { path.join("palace") })?;
    let mut alarms = Vec::new();
    for palace in store.palaces()?.iter().filter(|palace| palace.starts_with(path)) {
        alarms.extend(review(&store, palace)?);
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
