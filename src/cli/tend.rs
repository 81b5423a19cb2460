//! The daemon's rounds: alarms, automatic snapshots and their retention. They run in a child process, as a client of the
//! mount, for the same reason as the guard's SQL does.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;

use super::output::{clean, say};
use super::settings::Schedule;
use super::{Exit, vaults};
use crate::chroma::names;
use crate::snapshot::Vault;
use crate::snapshot::capture::{self, Request};
use crate::snapshot::manifest::Kind;
use crate::state::audit::Verdict;
use crate::system::{disk, processes};

/// What a snapshot must leave free, beyond the room for itself and its scratch copy.
const RESERVE: u64 = 64 << 20;
const RETRY: Duration = Duration::from_secs(60);

/// Prints the seconds until a snapshot will be due, if one is waiting, and a line for each thing that has failed.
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
        self.round().unwrap_or_else(|error| {
            say(clean(format_args!("snapshots and alarms have stopped: {error:#}")));
            say(RETRY.as_secs());
        });
        Ok(Exit::Done)
    }

    fn round(&self) -> anyhow::Result<()> {
        let vault = vaults::open(&self.root)?;
        let mut watched = vault.palaces()?;
        watched.extend(self.palaces.iter().filter(|palace| !watched.contains(palace)).cloned().collect::<Vec<_>>());
        for palace in &watched {
            vaults::review(&vault, palace)?;
        }
        for palace in
            self.palaces.iter().filter(|palace| names::is_any_palace(palace) && !self.schedule.every().is_zero())
        {
            let wait = self.snapshot(&vault, palace).unwrap_or_else(|error| {
                // A palace that has just been removed or replaced is nothing to report.
                if names::is_any_palace(palace) {
                    vaults::record(palace, "take a snapshot".into(), Verdict::Failed, format!("{error:#}"));
                    say(clean(format_args!("{} gets no snapshots: {error:#}", palace.display())));
                }
                Some(self.schedule.every().min(RETRY))
            });
            wait.inspect(|wait| say(wait.as_secs_f64()));
        }
        Ok(())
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
            let was_empty = !last.drawers.is_empty() && last.drawers.values().all(|drawers| *drawers == 0);
            if let Some(wait) = self.schedule.every().checked_sub(age).filter(|_| !was_empty) {
                return Ok(Some(wait));
            }
        }
        // What cannot be counted, such as a schema or a backend that palacefs does not know, is stored all the same.
        let mut db = crate::sqlite::Direct::new(palace.join(names::DATABASE), Duration::from_secs(30));
        let count = crate::snapshot::alarm::count(&mut db, crate::sqlite::Mode::Inspect, false);
        if count.is_ok_and(|count| count.drawers.values().all(|drawers| *drawers == 0))
            && names::other_backend(palace).is_none()
        {
            return Ok(None);
        }
        let size = disk::usage(&dir).saturating_sub(disk::usage(&dir.join(crate::state::DIR)));
        ensure!(
            disk::free_space(&dir)? >= 2 * size + RESERVE,
            "the disk has too little room, and the palace needs it more"
        );
        vault
            .create(&lock, &Request { palace, owns_graph, name: None, kind: Kind::Automatic, progress: &|_, _| {} })?;
        // So that an alarm which arose meanwhile has pinned its snapshot.
        vaults::review(vault, palace)?;
        let budget = self.schedule.snapshot_budget.map_or((3 * size).max(1 << 30), |budget| budget.as_u64());
        vault.prune(&lock, &key, self.schedule.keep(), budget)?;
        Ok(None)
    }
}
