//! What `history`, `undo`, `restore` and `forget` have in common: the filters, and the way to a palace's ledger.

use std::path::{Path, PathBuf};

use anyhow::ensure;

use super::output::{Meter, clean, note};
use super::palace_client::{Daemons, PalaceClient};
use super::time::{self, When};
use super::{removed, stores};
use crate::chroma::names;
use crate::daemon::control;
use crate::guard::upkeep::{self, Daemon};
use crate::history::{Filter, Past, bursts};
use crate::snapshot::SnapshotStore;

#[derive(clap::Args)]
pub struct Filters {
    /// This drawer; may be given several times
    #[arg(long = "id", value_name = "ID", allow_hyphen_values = true)]
    ids: Vec<String>,
    /// Drawers in this wing
    #[arg(long)]
    wing: Option<String>,
    /// Drawers mined from this file, by its path or the end of its path
    #[arg(long, value_name = "FILE")]
    source: Option<PathBuf>,
    /// Drawers whose text has or had this in it, in any case
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    grep: Option<String>,
    /// Changes from this time on: 10m, '2h ago', yesterday, '2026-12-24 14:00', or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    since: Option<When>,
    /// Changes up to this time
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    until: Option<When>,
    /// Deletions alone
    #[arg(long)]
    deletions: bool,
}

impl Filters {
    pub fn resolve(&self, past: &Past) -> anyhow::Result<Filter> {
        let (since, until) = (self.since.map(|when| when.start), self.until.map(|when| when.end));
        ensure!(since.zip(until).is_none_or(|(since, until)| since <= until), "--since is later than --until");
        until.map(|until| require_reach(past, until)).transpose()?;
        if since.is_some_and(|since| since < past.start) {
            note(format_args!("the history starts at {}", time::show(past.start)));
        }
        let source = self
            .source
            .as_ref()
            .map(|file| path_clean::clean(crate::mempalace::expand(file)).to_string_lossy().into_owned());
        let (ids, wing, text) = (self.ids.clone(), self.wing.clone(), self.grep.clone());
        Ok(Filter { ids, wing, source, text, since, until, only_deletions: self.deletions })
    }

    /// Whether they single out drawers, and not only times or kinds of change.
    pub fn name_drawers(&self) -> bool {
        !self.ids.is_empty() || self.wing.is_some() || self.source.is_some() || self.grep.is_some()
    }
}

pub fn require_reach(past: &Past, time: u64) -> anyhow::Result<()> {
    let (asked, start) = (time::show(time), time::show(past.start));
    ensure!(
        time >= past.start,
        "{asked} is before the history starts, at {start}; `palacefs snapshot list` may have something older"
    );
    Ok(())
}

/// Has the ledger take in all that the palace holds.
pub fn level(client: &mut PalaceClient) -> anyhow::Result<()> {
    let meter = Meter::new("building the index");
    client.level(&|event| meter.follow(event))
}

/// The same if the palace is there and has a ledger, or a guard that is yet to start one. Returns whether that has worked,
/// and says why if it has failed.
pub fn try_to_level(palace: &Path) -> bool {
    let attempt = || {
        let is_known =
            names::is_palace(palace) && (control::find(palace).is_some() || Daemons.home(palace)?.about()?.is_some());
        is_known.then(|| level(&mut PalaceClient::beside_others(palace)?)).transpose()
    };
    let outcome: anyhow::Result<_> = attempt();
    outcome
        .inspect_err(|error| note(clean(format_args!("the ledger may lack the latest changes: {error:#}"))))
        .is_ok_and(|done| done.is_some())
}

/// The history of the palace that `path` names, as up to date as can be.
pub fn open(path: Option<&Path>) -> anyhow::Result<Past> {
    let palace = stores::palace_or_remembered(path)?;
    removed::mention(path, &palace);
    try_to_level(&palace);
    Past::open(&Daemons.home(&palace)?)
}

/// Takes a palace that has just been restored for what it should be, so that no alarm rises for what it lacks.
pub fn accept_restored(store: &SnapshotStore, palace: &Path) -> anyhow::Result<()> {
    if try_to_level(palace) {
        bursts::accept(&Daemons.home(palace)?)?;
    }
    upkeep::acknowledge(store, palace, &Daemons)
}

/// Has the log say what was deleted a moment ago in the palaces that are guarded below `root`.
pub fn tell_of_deletions(root: &Path) {
    let is_guarded = |palace: &&PathBuf| control::find(palace).is_some() && !Daemons.is_gated(palace);
    for palace in names::find_palaces(root).iter().filter(is_guarded) {
        let _ = upkeep::tell_of_deletions(palace, &Daemons).inspect_err(|error| tracing::debug!("{error:#}"));
    }
}
