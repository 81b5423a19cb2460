//! `palacefs replica`.

mod add;
mod remove;
mod verify;

use std::path::PathBuf;

use anyhow::ensure;
use serde_json::json;

use super::output::{self, clean, say};
use super::palace_client::Daemons;
use super::{Exit, past, replicas, stores};
use crate::chroma::names;
use crate::daemon::control;
use crate::guard::upkeep::Daemon;
use crate::ledger::Home;
use crate::replica::settings::Replica as Stored;

/// Keep encrypted copies of the history on another disk or in an S3 bucket. `restore --from` reads them.
#[derive(clap::Subcommand)]
pub enum Replica {
    Add(add::Add),
    /// Show each replica and how far it is behind. It makes no request.
    #[command(after_help = "Exit codes: 0 listed, 1 one has been behind for a day or cannot be used, 2 could not.")]
    List(Palace),
    /// Send what the replicas lack now, as a guard does by itself.
    #[command(after_help = "Exit codes: 0 all are up to date, 1 the ledger is behind the palace, 2 could not.")]
    Sync(Palace),
    /// Download and check every object. What is damaged is sent again by the guard, or by `replica sync`.
    #[command(after_help = "Exit codes: 0 all is whole, 1 an object is missing or damaged, 2 could not.")]
    Verify(Palace),
    Remove(remove::Remove),
}

#[derive(clap::Args)]
pub struct Palace {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The palace, even if it has been removed [default: MemPalace's palace]
    palace: Option<PathBuf>,
}

impl Palace {
    fn home(&self) -> anyhow::Result<Home> {
        let palace = stores::palace_or_remembered(self.palace.as_deref())?;
        let home = Daemons.home(&palace)?;
        ensure!(names::is_any_palace(&palace) || home.about()?.is_some(), "there is no palace at {}", palace.display());
        Ok(home)
    }

    fn home_with_replicas(&self) -> anyhow::Result<Home> {
        let home = self.home()?;
        // A palace that has been moved brings its replicas with its ledger.
        if !home.is_linked() {
            past::try_to_level(home.palace());
        }
        let palace = home.palace().display();
        ensure!(!Stored::names(&home)?.is_empty(), "{palace} has no replica; `palacefs replica add URL` makes one");
        Ok(home)
    }

    /// Prints each replica's lag. Returns whether one needs attention.
    fn list(&self, home: &Home) -> anyhow::Result<bool> {
        let (lags, problems) = replicas::lags(home);
        if self.json {
            output::json(
                &json!({ "palace": home.palace().to_string_lossy(), "replicas": lags, "problems": problems }),
            )?;
        } else if lags.is_empty() && problems.is_empty() {
            say("there is no replica; `palacefs replica add URL` makes one");
        } else {
            lags.iter().map(replicas::describe).chain(problems.clone()).for_each(|line| say(clean(line)));
            if control::find(home.palace()).is_none() {
                say("nothing is guarding the palace, so its changes are sent only by `palacefs replica sync`");
            }
        }
        Ok(replicas::are_failing(&lags, &problems))
    }

    fn sync(&self) -> anyhow::Result<Exit> {
        let home = self.home_with_replicas()?;
        let is_level = replicas::level(&home);
        let failures = replicas::send_to_all(&home)?;
        self.list(&home)?;
        failures.iter().for_each(output::complain);
        Ok(match (failures.is_empty(), is_level) {
            (false, _) => Exit::Failed,
            (true, false) => Exit::Attention,
            (true, true) => Exit::Done,
        })
    }
}

impl Replica {
    pub fn run(self) -> anyhow::Result<Exit> {
        match self {
            Self::Add(command) => command.run(),
            Self::List(palace) => Ok(if palace.list(&palace.home()?)? { Exit::Attention } else { Exit::Done }),
            Self::Sync(palace) => palace.sync(),
            Self::Verify(palace) => verify::run(&palace.home_with_replicas()?, palace.json),
            Self::Remove(command) => command.run(),
        }
    }
}
