//! `palacefs forget`.

use std::path::PathBuf;

use serde_json::json;

use super::output::{self, clean, say};
use super::palace_client::{Daemons, PalaceClient};
use super::{Exit, past, replicas, stores};
use crate::chroma::names;
use crate::guard::upkeep::Daemon;
use crate::history::{Past, forget};
use crate::ledger::Home;
use crate::ledger::download::Download;
use crate::replica::branch::Branch;
use crate::replica::settings::Replica;
use crate::store::audit::Verdict;

/// Erase deleted drawers from the ledger and its replicas for good, and name the snapshots that still hold them.
#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: 0 erased, 1 a replica could not be reached, 2 a drawer is unknown or is still in the palace, or it could not."
)]
pub struct Forget {
    /// The drawers, which must have been deleted. A last word that is a directory is the palace
    #[arg(long = "id", value_name = "ID", required = true, num_args = 1..)]
    ids: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The palace, even if it has been removed [default: MemPalace's palace]
    palace: Option<PathBuf>,
}

impl Forget {
    pub fn run(mut self) -> anyhow::Result<Exit> {
        let has_history = |word: &str| {
            stores::palace(Some(word.as_ref()))
                .and_then(|palace| Daemons.home(&palace)?.about())
                .is_ok_and(|about| about.is_some())
        };
        if self.palace.is_none() && self.ids.len() > 1 {
            self.palace =
                self.ids.pop_if(|last| std::path::Path::new(last).is_dir() || has_history(last)).map(PathBuf::from);
        }
        let palace = &stores::palace(self.palace.as_deref())?;
        Past::open(&Daemons.home(palace)?)?;
        let mut client = names::is_palace(palace).then(|| PalaceClient::beside_others(palace)).transpose()?;
        client.as_mut().map(past::level).transpose()?;
        let forgotten = forget::forget(&Past::open(&Daemons.home(palace)?)?, &self.ids)?;
        let erased = format!("erased {} from the ledger", names::counted(forgotten.ids.len(), names::DRAWERS));
        Daemons.record(palace, "forget".into(), Verdict::Allowed, erased.clone());
        let home = Daemons.home(palace)?;
        let behind: Vec<_> = replicas::send_to_all(&home)?.iter().map(|error| format!("{error:#}")).collect();
        let (branches, exit) = (other_branches(&home)?, if behind.is_empty() { Exit::Done } else { Exit::Attention });
        let removed = Vec::from_iter(Replica::removed(&home)?.into_iter().map(|(url, id)| format!("{id} in {url}")));
        let downloads = Vec::from_iter(Download::all(home.location()).iter().map(|dir| dir.display().to_string()));

        let has_store = palace.parent().is_some_and(|parent| parent.exists());
        let all = has_store.then(|| stores::open(palace)?.list_of(palace)).transpose()?.unwrap_or_default();
        let (mut holding, mut later) = (Vec::new(), Vec::new());
        for snapshot in all {
            let time = snapshot.time.as_second().cast_unsigned();
            if forgotten.lifetimes.iter().any(|life| life.contains(&time)) {
                holding.push(snapshot.name);
            } else if forgotten.lifetimes.iter().any(|life| *life.end() < time) {
                later.push(snapshot.name);
            }
        }
        if self.json {
            let forget::Forgotten { ids, versions, damaged_copies, other_palaces, .. } = forgotten;
            output::json(
                &json!({ "ids": ids, "versions": versions, "snapshots": holding, "later_snapshots": later, "damaged_copies": damaged_copies, "other_palaces": other_palaces, "replicas_behind": behind, "other_branches": branches, "removed_replicas": removed, "downloads": downloads }),
            )?;
            return Ok(exit);
        }
        say(erased);
        for (names, what) in [
            (&holding, "snapshots that still hold it, which `palacefs snapshot delete` removes"),
            (&later, "later snapshots, which may have its text in Chroma's queue or in free pages"),
            (&forgotten.damaged_copies, "copies of a damaged ledger that may hold it"),
            (&forgotten.other_palaces, "copies of the palace, in whose own history it is still to be forgotten"),
            (&behind, "replicas that have it until the guard or `palacefs replica sync` gets through"),
            (&branches, "other branches that may hold it, which `palacefs replica remove URL --branch ID` deletes"),
            (
                &removed,
                "branches of removed replicas that may hold it, and that `palacefs replica add` brings up to date",
            ),
            (&downloads, "downloads of an unfinished `restore --from` that may hold it, and can be deleted"),
        ] {
            (!names.is_empty()).then(|| say(clean(format_args!("{what}: {}", names.join(", ")))));
        }
        say("Chroma's own files can keep a deleted text too; `palacefs restore --to DIR` writes a palace without it");
        Ok(exit)
    }
}

/// In the replicas that can be reached.
fn other_branches(home: &Home) -> anyhow::Result<Vec<String>> {
    let mut found = Vec::new();
    for replica in
        Replica::all(home)?.into_iter().flatten().filter(|one| one.lag().is_ok_and(|lag| lag.error.is_none()))
    {
        let (own, url) = (replica.branch()?, replica.address());
        match replica.connect().and_then(|remote| Branch::ids(&remote)) {
            Ok(ids) => {
                found.extend(ids.iter().filter(|id| Some(*id) != own.as_ref()).map(|id| format!("{id} in {url}")))
            }
            Err(_) => found.push(format!("any that there are in {url}")),
        }
    }
    Ok(found)
}
