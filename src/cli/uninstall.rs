//! `palacefs uninstall`.

use std::path::{Path, PathBuf};

use anyhow::Context;

use super::output::{clean, say};
use super::venue::Venue;
use super::{Exit, log, vaults};
use crate::chroma::names;
use crate::heal::report::Status;
use crate::heal::{Licence, gc};
use crate::state::{self, Room};
use crate::system::removal::{Requested, remove_below};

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
            super::mount::Unmount { dir: root.exists().then(|| root.clone()), after_stop: false }.run()?;
            super::service::uninstall()?;
        }
        let mut exit = Exit::Done;
        for palace in
            names::find_palaces(&root).iter().filter(|palace| **palace != root && palace.join(state::DIR).exists())
        {
            let mut venue = Venue::changing(palace)?;
            if let Some(reason) = objection(&mut venue)? {
                say(clean(format_args!("{}: {reason}, and then this again", palace.display())));
                exit = Exit::Attention;
            } else {
                remove_below(palace, state::DIR.as_ref(), &Requested)
                    .with_context(|| format!("cannot tidy {}", palace.display()))?;
                say(clean(format_args!("{} is a plain palace", palace.display())));
            }
        }
        if !root.join(state::DIR).exists() {
            return Ok(exit);
        }
        let vault = vaults::open(&root.join("palace"))?;
        let kept = if self.delete_snapshots || vault.root != root { 0 } else { vault.list()?.len() };
        if kept > 0 {
            remove_below(&root, &Path::new(state::DIR).join(Room::Audit.name()), &Requested)?;
            say(clean(format_args!(
                "{kept} snapshots stay in {}; --delete-snapshots removes them",
                root.join(state::DIR).display()
            )));
        } else if !names::is_palace(&root) {
            let _lock = vaults::lock(&vault)?;
            remove_below(&root, state::DIR.as_ref(), &Requested)?;
        }
        Ok(exit)
    }
}

/// Why a palace's ledger must stay, with what to run.
fn objection(venue: &mut Venue) -> anyhow::Result<Option<String>> {
    if venue.visit(Licence::Inspect, &Default::default(), &|_| {}).status != Status::Healthy {
        return Ok(Some("it is not healthy, so its ledger stays; run `palacefs heal` on it".into()));
    }
    let acknowledged = vaults::open(&venue.palace)?.acknowledged(&venue.palace)?;
    let last_copies = venue.here(&|_| {}, |site| gc::last_copies(site, acknowledged))?;
    Ok(last_copies
        .map(|reason| format!("{reason}, so its ledger stays; if that was meant, run `palacefs acknowledge` on it")))
}
