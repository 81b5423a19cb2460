//! The daemon's periodic work: alarms, automatic snapshots and their retention. It runs in a child process, as a client of
//! the mount, for the same reason as the guard's SQL does.

use std::path::PathBuf;
use std::time::Duration;

use super::output::{clean, say};
use super::settings::Schedule;
use super::{Exit, stores};
use crate::chroma::names;
use crate::os::processes;
use crate::store::audit::Verdict;

const RETRY: Duration = Duration::from_secs(60);

/// Prints the seconds until a snapshot will be due, if one is waiting, and a line for each thing that has failed.
#[derive(clap::Args)]
pub struct Maintenance {
    root: PathBuf,
    /// The palaces that are in use and whole.
    palaces: Vec<PathBuf>,
    #[command(flatten)]
    schedule: Schedule,
}

impl Maintenance {
    pub fn run(self) -> anyhow::Result<Exit> {
        processes::take_own_name();
        self.maintain().unwrap_or_else(|error| {
            say(clean(format_args!("snapshots and alarms have stopped: {error:#}")));
            say(RETRY.as_secs());
        });
        Ok(Exit::Done)
    }

    fn maintain(&self) -> anyhow::Result<()> {
        let store = stores::open(&self.root)?;
        let mut watched = store.palaces()?;
        watched.extend(self.palaces.iter().filter(|palace| !watched.contains(palace)).cloned().collect::<Vec<_>>());
        for palace in &watched {
            stores::review(&store, palace)?;
        }
        for palace in
            self.palaces.iter().filter(|palace| names::is_any_palace(palace) && !self.schedule.every().is_zero())
        {
            let review = || stores::review(&store, palace).map(drop);
            let taken = self.schedule.resolved().take_if_due(&store, palace, stores::owns_graph(palace), review);
            let wait = taken.unwrap_or_else(|error| {
                // A palace that has just been removed or replaced is nothing to report.
                if names::is_any_palace(palace) {
                    stores::record(palace, "take a snapshot".into(), Verdict::Failed, format!("{error:#}"));
                    say(clean(format_args!("{} gets no snapshots: {error:#}", palace.display())));
                }
                Some(self.schedule.every().min(RETRY))
            });
            wait.inspect(|wait| say(wait.as_secs_f64()));
        }
        Ok(())
    }
}
