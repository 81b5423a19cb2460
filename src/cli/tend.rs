//! The daemon's rounds: alarms, automatic snapshots and their retention. They run in a child process, as a client of the
//! mount, for the same reason as the guard's SQL does.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use bytesize::ByteSize;

use super::output::say;
use super::{Exit, vaults};
use crate::chroma::names;
use crate::snapshot::Vault;
use crate::snapshot::capture::{self, Request};
use crate::snapshot::manifest::Kind;
use crate::state::audit::Verdict;
use crate::system::{disk, processes};

/// What a snapshot must leave free, beyond the room for itself and its scratch copy.
const RESERVE: u64 = 64 << 20;

#[derive(Clone, clap::Args)]
pub struct Schedule {
    /// Take a snapshot this often while the palace changes; 0s takes none
    #[arg(long, value_name = "DURATION", default_value = "1h", env = "PALACEFS_SNAPSHOT_EVERY")]
    snapshot_every: humantime::Duration,
    /// Keep this many of the latest automatic snapshots, besides one a day for 7 days and one a week for 8 weeks
    #[arg(long, value_name = "COUNT", default_value = "24", env = "PALACEFS_SNAPSHOT_KEEP")]
    snapshot_keep: usize,
    /// Delete the oldest automatic snapshots beyond this much disk [default: 3 times the palace, and at least 1 GiB]
    #[arg(long, value_name = "SIZE", env = "PALACEFS_SNAPSHOT_BUDGET")]
    snapshot_budget: Option<ByteSize>,
}

impl Schedule {
    pub fn flags(&self) -> Vec<String> {
        let budget = self.snapshot_budget.map(|budget| format!("--snapshot-budget={}", budget.as_u64()));
        [format!("--snapshot-every={}", self.snapshot_every), format!("--snapshot-keep={}", self.snapshot_keep)]
            .into_iter()
            .chain(budget)
            .collect()
    }
}

/// Prints the seconds until a snapshot will be due, if one is waiting.
#[derive(clap::Args)]
pub struct Tend {
    root: PathBuf,
    /// The palaces that are in use and whole.
    palaces: Vec<PathBuf>,
    #[command(flatten)]
    schedule: Schedule,
}

impl Tend {
    pub fn run(self) -> anyhow::Result<Exit> {
        processes::take_own_name();
        let vault = vaults::open(&self.root)?;
        let mut watched = vault.palaces()?;
        watched.extend(self.palaces.iter().filter(|palace| !watched.contains(palace)).cloned().collect::<Vec<_>>());
        for palace in &watched {
            vaults::review(&vault, palace)?;
        }
        for palace in
            self.palaces.iter().filter(|palace| names::is_palace(palace) && !self.schedule.snapshot_every.is_zero())
        {
            let wait = self.snapshot(&vault, palace).unwrap_or_else(|error| {
                // A palace that has just been removed or replaced is nothing to report.
                if names::is_palace(palace) && !error.is::<crate::chroma::Flaw>() {
                    vaults::record(palace, "take a snapshot".into(), Verdict::Failed, format!("{error:#}"));
                }
                Some(Duration::min(*self.schedule.snapshot_every, Duration::from_secs(600)))
            });
            wait.inspect(|wait| say(wait.as_secs_f64()));
        }
        Ok(Exit::Done)
    }

    /// Takes a snapshot if one is due, or else says how long until it is.
    fn snapshot(&self, vault: &Vault, palace: &Path) -> anyhow::Result<Option<Duration>> {
        let (key, dir, owns_graph) = (vault.key(palace), vault.uncover(palace), vaults::owns_graph(palace));
        let lock = vault.lock(|| {})?;
        if let Some(last) = vault.list()?.into_iter().rfind(|summary| summary.palace == key) {
            if last.signature == capture::signature(&dir, owns_graph)? {
                return Ok(None);
            }
            // After the clock was set back, the last snapshot lies in the future.
            let age = jiff::Timestamp::now().duration_since(last.time).try_into().unwrap_or(Duration::MAX);
            if let Some(wait) = self
                .schedule
                .snapshot_every
                .checked_sub(age)
                .filter(|_| last.drawers.values().any(|drawers| *drawers > 0))
            {
                return Ok(Some(wait));
            }
        }
        let mut db = crate::sqlite::Direct { path: palace.join(names::DATABASE), patience: Duration::from_secs(30) };
        let (census, _) = crate::snapshot::alarm::count(&mut db, crate::sqlite::Mode::Inspect, false)?;
        if census.values().all(|drawers| *drawers == 0) {
            return Ok(None);
        }
        let size = disk::usage(&dir).saturating_sub(disk::usage(&dir.join(crate::state::DIR)));
        let space = rustix::fs::statvfs(&dir)?;
        ensure!(
            space.f_bavail * space.f_frsize >= 2 * size + RESERVE,
            "the disk has too little room, and the palace needs it more"
        );
        vault
            .create(&lock, &Request { palace, owns_graph, name: None, kind: Kind::Automatic, progress: &|_, _| {} })?;
        // So that an alarm which arose meanwhile has pinned its snapshot.
        vaults::review(vault, palace)?;
        let budget = self.schedule.snapshot_budget.map_or((3 * size).max(1 << 30), |budget| budget.as_u64());
        vault.prune(&lock, &key, self.schedule.snapshot_keep, budget)?;
        Ok(None)
    }
}
