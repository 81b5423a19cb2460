//! `palacefs uninstall`.

use std::path::PathBuf;

use anyhow::Context;

use super::output::{clean, say};
use super::venue::Venue;
use super::{Exit, log, vaults};
use crate::chroma::names;
use crate::heal::Licence;
use crate::heal::report::Status;
use crate::state::{self, Room, State};
use crate::system::disk;

/// Remove the service, unmount, and remove palacefs's own files, leaving a plain palace.
///
/// A palace that is not healthy keeps its ledger, which may be the only copy of some vectors. Snapshots stay unless you
/// say otherwise.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 done, 1 the palace is in use or not healthy, 2 could not.")]
pub struct Uninstall {
    /// The mounted directory, or a palace in it [default: that of MemPalace's palace]
    dir: Option<PathBuf>,
    /// Delete all snapshots too
    #[arg(long)]
    delete_snapshots: bool,
}

impl Uninstall {
    pub fn run(self) -> anyhow::Result<Exit> {
        let root = log::root_of(self.dir.as_deref())?;
        #[cfg(feature = "mount")]
        {
            // First, since stopping the service would kill a daemon whose palace is in use.
            super::mount::Unmount { dir: root.exists().then(|| root.clone()) }.run()?;
            super::service::uninstall()?;
        }
        let mut exit = Exit::Done;
        for palace in
            names::find_palaces(&root).iter().filter(|palace| **palace != root && palace.join(state::DIR).exists())
        {
            let mut venue = Venue::changing(palace)?;
            if venue.visit(Licence::Inspect, &Default::default(), &|_| {}).status == Status::Healthy {
                disk::remove(&palace.join(state::DIR)).with_context(|| format!("cannot tidy {}", palace.display()))?;
                say(clean(format_args!("{} is a plain palace", palace.display())));
            } else {
                say(clean(format_args!(
                    "{} is not healthy, so its ledger stays; run `palacefs heal` on it, and then this again",
                    palace.display()
                )));
                exit = Exit::Attention;
            }
        }
        if !root.join(state::DIR).exists() {
            return Ok(exit);
        }
        let vault = vaults::open(&root.join("palace"))?;
        let kept = if self.delete_snapshots || vault.root != root { 0 } else { vault.list()?.len() };
        if kept > 0 {
            disk::remove(&State::of(&root)?.path(Room::Audit))?;
            say(clean(format_args!(
                "{kept} snapshots stay in {}; --delete-snapshots removes them",
                root.join(state::DIR).display()
            )));
        } else if !names::is_palace(&root) {
            let _lock = vaults::lock(&vault)?;
            disk::remove(&root.join(state::DIR))?;
        }
        Ok(exit)
    }
}
