//! From a path on the command line to its palace, its vault and its alarms. The palace need not exist any more.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::output::note;
use super::venue;
use crate::chroma::names;
use crate::snapshot::alarm::{Alarm, Look, Review};
use crate::snapshot::{Vault, VaultLock};
use crate::sqlite::Direct;
use crate::state::audit::Verdict;
use crate::system::{disk, mounts};

/// The palace that `path` names: itself, or the one in it.
pub fn palace(path: Option<&Path>) -> anyhow::Result<PathBuf> {
    let path = venue::resolve(path)?;
    if names::is_any_palace(&path) || path.ends_with("palace") && !path.join("palace").exists() {
        return Ok(path);
    }
    let is_root = mounts::guarding(&path).is_some_and(|mount| mount.point == path)
        || path.join(crate::state::DIR).join("snapshots").is_dir();
    Ok(match &venue::palaces_in_use(Some(&path)).unwrap_or_default()[..] {
        [only] => only.clone(),
        [] if is_root => {
            venue::resolve(None).ok().filter(|palace| palace.starts_with(&path)).unwrap_or_else(|| path.join("palace"))
        }
        [] => path,
        _ => anyhow::bail!("{} holds several palaces; name one", path.display()),
    })
}

pub fn open(palace: &Path) -> anyhow::Result<Vault> {
    match mounts::guarding(palace) {
        None => Vault::above(palace),
        #[cfg(feature = "mount")]
        Some(mount) => Vault::under_mount(&mount.point, crate::control::Client::connect(&mount)?.covered()?),
        #[cfg(not(feature = "mount"))]
        Some(_) => anyhow::bail!(
            "{} is mounted, and this palacefs was built without the mount; unmount it first",
            palace.display()
        ),
    }
}

pub fn lock(vault: &Vault) -> anyhow::Result<VaultLock> {
    vault.lock(|| note("waiting for another snapshot command"))
}

/// MemPalace keeps the knowledge graph of its usual palace beside that palace, and any other's inside it.
pub fn owns_graph(palace: &Path) -> bool {
    palace.ends_with("palace") || venue::resolve(None).is_ok_and(|configured| configured == palace)
}

/// Writes to the audit log of a mounted palace.
pub fn record(palace: &Path, action: String, verdict: Verdict, reason: String) {
    #[cfg(feature = "mount")]
    if let Some(mut daemon) = mounts::guarding(palace).and_then(|mount| crate::control::Client::connect(&mount).ok()) {
        let request =
            crate::control::Request::Record { palace: palace.to_string_lossy().into_owned(), action, verdict, reason };
        let _ = daemon.ask::<()>(&request, &|_| {});
    }
    #[cfg(not(feature = "mount"))]
    tracing::debug!(?palace, action, ?verdict, reason);
}

/// `status` is how one watches a long heal, so it must not wait for one.
#[cfg(feature = "mount")]
fn is_gated(palace: &Path) -> bool {
    use crate::control::{Client, DaemonStatus, Request};
    let status = mounts::guarding(palace)
        .and_then(|mount| Client::connect(&mount).ok()?.ask::<DaemonStatus>(&Request::Status, &|_| {}).ok());
    status
        .is_some_and(|status| status.palaces.iter().any(|other| other.gated && other.path == palace.to_string_lossy()))
}

#[cfg(not(feature = "mount"))]
fn is_gated(_: &Path) -> bool {
    false
}

/// `None` if the palace has none.
fn database(palace: &Path) -> std::io::Result<Option<Direct>> {
    let path = palace.join(names::DATABASE);
    Ok(disk::if_found(path.metadata())?.map(|_| Direct::new(path, Duration::from_secs(1))))
}

pub fn acknowledge(vault: &Vault, palace: &Path) -> anyhow::Result<()> {
    vault.acknowledge(palace, database(palace)?.as_mut().map(|db| db as _))
}

/// Counts a palace's drawers. Under a mount, what is new is remembered and logged.
pub fn review(vault: &Vault, palace: &Path) -> anyhow::Result<Vec<Alarm>> {
    let mut db = database(palace)?;
    let mut look = |look| vault.review(palace, db.as_mut().map(|db| db as _), look);
    if is_gated(palace) {
        return Ok(look(Look::Recall)?.standing);
    }
    let mounted = mounts::guarding(palace).is_some();
    let remembered = mounted.then(|| look(Look::Remember).ok()).flatten();
    // A full disk must not hide an alarm.
    let Some(Review { standing, raised, cleared }) = remembered else {
        return Ok(look(Look::Count)?.standing);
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
    let vault = open(&if names::is_palace(path) || !path.exists() { path.to_owned() } else { path.join("palace") })?;
    let mut alarms = Vec::new();
    for palace in vault.palaces()?.iter().filter(|palace| palace.starts_with(path)) {
        alarms.extend(review(&vault, palace)?);
    }
    Ok(alarms)
}

/// The same for a command that only mentions them, and may be run by someone who cannot read the vault.
pub fn alarms(path: &Path) -> Vec<Alarm> {
    find_alarms(path).inspect_err(|error| tracing::debug!("cannot look for alarms: {error:#}")).unwrap_or_default()
}

pub fn print(alarms: &[Alarm]) {
    alarms.iter().for_each(|alarm| {
        super::output::say(format_args!("{} {}", console::style("alarm:").red().bold(), super::output::clean(alarm)))
    });
}
