//! The hidden command by which a daemon runs its alarms and snapshots in a child process, for the same reason as its SQL.

use std::path::PathBuf;

use super::settings::SnapshotFlags;
use crate::cli::palace_client::Daemons;
use crate::cli::{Exit, stores};
use crate::daemon::wire;
use crate::guard::upkeep::{self, Outcome};

#[derive(clap::Args)]
pub struct Maintenance {
    root: PathBuf,
    /// The palaces that are in use and whole.
    palaces: Vec<PathBuf>,
    #[command(flatten)]
    snapshots: SnapshotFlags,
}

impl Maintenance {
    pub fn run(self) -> anyhow::Result<Exit> {
        crate::os::processes::take_own_name();
        let outcome = stores::open(&self.root)
            .and_then(|store| upkeep::run(&store, &self.palaces, &self.snapshots.policy(), &Daemons));
        wire::send(std::io::stdout(), &outcome.unwrap_or_else(Outcome::stopped))?;
        Ok(Exit::Done)
    }
}
