//! Alarms and automatic snapshots. This work runs outside the daemon, as a client of the palace.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::chroma::names;
use crate::history::Past;
use crate::history::bursts::{self, Burst};
use crate::ledger::Home;
use crate::os::disk;
use crate::os::processes::shell_word;
use crate::snapshot::SnapshotStore;
use crate::snapshot::alarm::{self, Alarm, ReviewMode};
use crate::snapshot::schedule::SnapshotPolicy;
use crate::sqlite::Direct;
use crate::store::audit::Verdict;

/// When work that has failed is tried again.
pub const RETRY: Duration = Duration::from_secs(60);

/// The daemon that guards a palace, as another process sees it. Where there is none, nothing is gated or logged.
pub trait Daemon {
    /// Whether opening the palace's database now would mean waiting for the guard.
    fn is_gated(&self, palace: &Path) -> bool;
    /// Writes to the audit log.
    fn record(&self, palace: &Path, action: String, verdict: Verdict, reason: String);
    /// Has the ledger take in the latest changes, if it can.
    fn level(&self, palace: &Path);
    /// The palace's ledger.
    fn home(&self, palace: &Path) -> anyhow::Result<Home>;
}

#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    /// How long until a snapshot is due, if one is waiting.
    pub wait: Option<Duration>,
    pub problems: Vec<String>,
}

impl Outcome {
    pub fn stopped(error: impl std::fmt::Display) -> Self {
        Self { wait: Some(RETRY), problems: vec![format!("snapshots and alarms have stopped: {error:#}")] }
    }
}

/// Reviews every palace that the store knows, and takes the snapshots that are due of those `in_use`.
pub fn run(
    store: &SnapshotStore,
    in_use: &[PathBuf],
    policy: &SnapshotPolicy,
    daemon: &impl Daemon,
) -> anyhow::Result<Outcome> {
    let (known, mut outcome) = (alarm::palaces(store)?, Outcome::default());
    for palace in known.iter().chain(in_use.iter().filter(|palace| !known.contains(palace))) {
        review(store, palace, daemon)?;
    }
    for palace in in_use {
        let wait = tell_of_deletions(palace, daemon).unwrap_or_else(|error| {
            tracing::debug!("cannot look for deletions: {error:#}");
            Some(RETRY)
        });
        outcome.wait = outcome.wait.into_iter().chain(wait).min();
    }
    for palace in in_use.iter().filter(|palace| names::is_any_palace(palace) && !policy.every.is_zero()) {
        let taken = policy.take_if_due(store, palace, || review(store, palace, daemon).map(drop));
        let wait = taken.unwrap_or_else(|error| {
            // A palace that has just been removed or replaced is nothing to report.
            if names::is_any_palace(palace) {
                daemon.record(palace, "take a snapshot".into(), Verdict::Failed, format!("{error:#}"));
                outcome.problems.push(format!("{} gets no snapshots: {error:#}", palace.display()));
            }
            Some(policy.every.min(RETRY))
        });
        outcome.wait = outcome.wait.into_iter().chain(wait).min();
    }
    Ok(outcome)
}

/// Logs each deletion that looks like an accident, once. Returns when to look again, if need be.
pub fn tell_of_deletions(palace: &Path, daemon: &impl Daemon) -> anyhow::Result<Option<Duration>> {
    let Some((past, mut db)) = Past::find(&daemon.home(palace)?)?.zip(database(palace)?) else { return Ok(None) };
    let tell = |burst: &Burst| {
        let reason = format!("deleted {}; `{}` brings them back", burst.subject, burst.undo(&past.home));
        daemon.record(palace, "delete drawers".into(), Verdict::Alarm, reason);
    };
    Ok(bursts::review(&past, &mut db, tell)?.map(Duration::from_secs))
}

/// The command that brings a shrunken palace's drawers back from the ledger, if that has them.
fn recommend(store: &SnapshotStore, palace: &Path, daemon: &impl Daemon) -> anyhow::Result<Option<String>> {
    let Some(past) = Past::find(&daemon.home(palace)?)? else { return Ok(None) };
    if !names::is_palace(palace) {
        return Ok(Some(format!("palacefs restore {}", shell_word(&palace.to_string_lossy()))));
    }
    let all = bursts::since(&past, alarm::acknowledged(store, palace)?)?;
    Ok(all.iter().max_by_key(|burst| burst.drawers).map(|burst| burst.undo(&past.home)))
}

/// Counts a palace's drawers, and returns the alarms that stand. Under a guard, what is new is remembered and logged.
pub fn review(store: &SnapshotStore, palace: &Path, daemon: &impl Daemon) -> anyhow::Result<Vec<Alarm>> {
    let (mut db, home) = (database(palace)?, daemon.home(palace).ok());
    let mut look = |mode| {
        let mut review = alarm::review(store, palace, home.as_ref(), db.as_mut().map(|db| db as _), mode)?;
        if !review.standing.is_empty() {
            if mode == ReviewMode::Remember && !review.raised.is_empty() {
                daemon.level(palace);
            }
            let recommended = recommend(store, palace, daemon).unwrap_or_default();
            review
                .standing
                .iter_mut()
                .chain(&mut review.raised)
                .for_each(|alarm| alarm.recommended.clone_from(&recommended));
        }
        anyhow::Ok(review)
    };
    // `status` is how one watches a long heal, so it must not wait for one.
    if daemon.is_gated(palace) {
        return Ok(look(ReviewMode::Recall)?.standing);
    }
    // A full disk must not hide an alarm.
    let Some(review) = store.is_guarded().then(|| look(ReviewMode::Remember).ok()).flatten() else {
        return Ok(look(ReviewMode::Count)?.standing);
    };
    for alarm in &review.raised {
        daemon.record(palace, format!("shrink {}", alarm.collection), Verdict::Alarm, alarm.to_string());
    }
    for collection in &review.cleared {
        let reason = "its drawers are back, and its alarm is cleared".into();
        daemon.record(palace, format!("refill {collection}"), Verdict::Allowed, reason);
    }
    Ok(review.standing)
}

pub fn acknowledge(store: &SnapshotStore, palace: &Path, daemon: &impl Daemon) -> anyhow::Result<()> {
    alarm::acknowledge(store, palace, daemon.home(palace).ok().as_ref(), database(palace)?.as_mut().map(|db| db as _))
}

/// `None` if the palace has none.
fn database(palace: &Path) -> std::io::Result<Option<Direct>> {
    let path = palace.join(names::DATABASE);
    Ok(disk::if_found(path.metadata())?.map(|_| Direct::new(path, Duration::from_secs(1))))
}
