//! `palacefs uninstall`.

use std::path::{Path, PathBuf};

use anyhow::Context;

use super::output::{clean, say};
use super::palace_client::{Daemons, PalaceClient};
use super::{Exit, log, stores};
use crate::chroma::names;
use crate::guard::upkeep::Daemon;
use crate::heal::report::Status;
use crate::heal::{RepairMode, gc};
use crate::os::removal::{Requested, remove, remove_below};
use crate::replica::settings::Replica;
use crate::snapshot::alarm;
use crate::store::{self, StateDir};

/// Remove the service, stop the guard, and remove palacefs's own files, leaving a plain palace.
///
/// A palace that is not healthy keeps all that palacefs has of it. Snapshots and the ledger, which has the only copy of
/// deleted drawers, stay unless you say otherwise.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 done, 1 the palace is in use or not healthy, 2 could not.")]
pub struct Uninstall {
    /// The guarded directory, or a palace in it [default: that of MemPalace's palace]
    dir: Option<PathBuf>,
    /// Delete all snapshots too
    #[arg(long)]
    delete_snapshots: bool,
    /// Delete the ledger too, and with it the history
    #[arg(long)]
    delete_history: bool,
}

impl Uninstall {
    pub fn run(self) -> anyhow::Result<Exit> {
        let root = log::root_of(self.dir.as_deref())?;
        super::guarding::stop(&root)?;
        let mut exit = Exit::Done;
        for palace in names::find_palaces(&root)
            .iter()
            .filter(|palace| **palace != root && (palace.join(store::DIR).exists() || self.delete_history))
        {
            let mut palace_client = PalaceClient::changing(palace)?;
            if let Some(reason) = objection(&mut palace_client)? {
                say(clean(format_args!("{}: {reason}, and then this again", palace.display())));
                exit = Exit::Attention;
            } else {
                self.tidy(palace).with_context(|| format!("cannot tidy {}", palace.display()))?;
            }
        }
        if !root.join(store::DIR).exists() {
            return Ok(exit);
        }
        let store = stores::open(&root.join("palace"))?;
        let kept = if self.delete_snapshots || store.root != root { 0 } else { store.list()?.len() };
        if kept > 0 {
            remove_below(&root, &StateDir::Audit.path(), &Requested)?;
            say(clean(format_args!(
                "{kept} snapshots stay in {}; --delete-snapshots removes them",
                root.join(store::DIR).display()
            )));
        } else if !names::is_palace(&root) {
            let _lock = stores::lock(&store)?;
            remove_below(&root, store::DIR.as_ref(), &Requested)?;
        }
        Ok(exit)
    }

    fn tidy(&self, palace: &Path) -> anyhow::Result<()> {
        let home = Daemons.home(palace)?;
        let has_history = home.dir().exists();
        for replica in Replica::all(&home)?.into_iter().flatten() {
            say(clean(format_args!("{} gets nothing more; what it has stays", replica.address())));
        }
        Replica::names(&home)?.iter().try_for_each(|name| Replica::remove(&home, name))?;
        if has_history && self.delete_history {
            remove(home.dir(), &Requested)?;
        }
        if self.delete_history || !has_history || !home.is_inside() {
            remove_below(palace, store::DIR.as_ref(), &Requested)?;
        }
        say(clean(format_args!("{} is a plain palace", palace.display())));
        if has_history && !self.delete_history {
            let dir = home.shown().display();
            say(clean(format_args!(
                "its history, with the texts of deleted drawers, stays in {dir}; --delete-history removes it"
            )));
        }
        Ok(())
    }
}

/// Why a palace's ledger must stay, with what to run.
fn objection(palace_client: &mut PalaceClient) -> anyhow::Result<Option<String>> {
    if palace_client.heal_palace(RepairMode::Inspect, &Default::default(), &|_| {}).status != Status::Healthy {
        return Ok(Some("it is not healthy, so its ledger stays; run `palacefs heal` on it".into()));
    }
    let acknowledged = alarm::acknowledged(&stores::open(&palace_client.palace)?, &palace_client.palace)?;
    let last_copies = palace_client.here(&|_| {}, |context| gc::last_copies(context, acknowledged))?;
    Ok(last_copies
        .map(|reason| format!("{reason}, so its ledger stays; if that was meant, run `palacefs acknowledge` on it")))
}
