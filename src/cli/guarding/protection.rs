//! The first lines of `status`: how many memories there are, until when and how far back they are protected, and where.

use std::path::{Path, PathBuf};
use std::time::Duration;

use console::style;
use serde::Serialize;

use crate::chroma::names::{self, CLOSETS, DATABASE, DRAWERS};
use crate::cli::output::{self, clean, say};
use crate::cli::palace_client::Daemons;
use crate::cli::{replicas, stores, time};
use crate::guard::PalaceStatus;
use crate::guard::upkeep::Daemon;
use crate::heal::recording::{self, DatabaseFiles};
use crate::history::Past;
use crate::os::disk;
use crate::os::processes::shell_word;
use crate::replica::settings::Lag;
use crate::snapshot::alarm;
use crate::sqlite::{Direct, Mode};
use crate::store::{StateDir, now};

/// Part of the JSON of `status`: fields may be added, never changed.
#[derive(Default, Serialize)]
pub struct Protection {
    palace: String,
    /// `None` if the database cannot be read just now.
    drawers: Option<u64>,
    closets: Option<u64>,
    /// The ledger has every change up to this time, and from `history_from` on.
    protected_until: Option<jiff::Timestamp>,
    history_from: Option<jiff::Timestamp>,
    copies: Vec<Copy>,
    replicas: Vec<Lag>,
    /// Of replicas whose settings cannot be read.
    replica_problems: Vec<String>,
    /// What to do, if anything.
    advice: Option<String>,
    #[serde(skip)]
    pub is_gone: bool,
}

#[derive(Serialize)]
struct Copy {
    kind: &'static str,
    path: String,
    bytes: u64,
}

/// For MemPalace's palace below `root`, whether or not it is still there, and for the others that are in use.
pub fn of_all(root: &Path, palaces: &[PalaceStatus], is_guarded: bool, is_dead: bool) -> Vec<Protection> {
    let mut all: Vec<_> =
        palaces.iter().filter(|palace| palace.in_use).map(|palace| PathBuf::from(&palace.path)).collect();
    if all.is_empty() && !is_dead {
        all.extend(stores::palace_or_remembered(Some(root)).ok().filter(|palace| palace != root));
    }
    let status = |path: &Path| palaces.iter().find(|palace| is_guarded && path == Path::new(&palace.path));
    all.iter().filter_map(|palace| Protection::of(palace, status(palace))).collect()
}

impl Protection {
    /// `guarded` is what the daemon says of it.
    pub fn of(palace: &Path, guarded: Option<&PalaceStatus>) -> Option<Self> {
        let (exists, home) = (names::is_palace(palace), Daemons.home(palace).ok());
        let is_cut = || home.as_ref().is_some_and(|home| recording::has_lost_bytes(home).unwrap_or(true));
        // The guard would notice at the next write, and record the palace again.
        let is_cut = guarded.is_some_and(|status| !status.gated) && is_cut() && (Daemons.level(palace), is_cut()).1;
        let past = home.as_ref().and_then(|home| Past::find(home).ok()?);
        (exists || past.is_some()).then_some(())?;
        let mut protection =
            Self { palace: palace.to_string_lossy().into_owned(), is_gone: !exists, ..Self::default() };
        let mut db = Direct::new(palace.join(DATABASE), Duration::from_secs(1));
        let is_open = exists && guarded.is_none_or(|status| !status.gated);
        if let Some(mut count) = is_open.then(|| alarm::count(&mut db, Mode::Inspect, false).ok()).flatten() {
            protection.closets = Some(count.drawers.remove(CLOSETS).unwrap_or(0));
            protection.drawers = Some(count.drawers.values().sum());
        }
        let mut is_level = guarded
            .is_some_and(|status| status.problems.is_empty() && !status.gated && protection.drawers.is_some())
            && !is_cut;
        if let Some(Past { home, start, .. }) = &past {
            is_level |= guarded.is_none() && exists && DatabaseFiles::compared(home) == DatabaseFiles::of(palace).ok();
            protection.protected_until = Some(time::timestamp(if is_level { now() } else { home.last_written() }));
            protection.history_from = Some(time::timestamp(*start));
            protection.copies.push(Copy {
                kind: "ledger",
                path: home.shown().to_string_lossy().into_owned(),
                bytes: disk::usage(home.dir()),
            });
        }
        if let Some(store) =
            stores::open(palace).ok().filter(|store| store.list_of(palace).is_ok_and(|all| !all.is_empty()))
        {
            let path = store.root.join(StateDir::Snapshots.path()).to_string_lossy().into_owned();
            protection.copies.push(Copy { kind: "snapshots", path, bytes: store.usage() });
        }
        (protection.replicas, protection.replica_problems) = home.as_ref().map(replicas::lags).unwrap_or_default();
        let named = shell_word(&protection.palace);
        protection.advice = match guarded {
            _ if !exists => Some(format!("the palace is gone; `palacefs restore {named}` brings it back")),
            None => Some(format!("nothing is guarding it; run `palacefs mount {named}`")),
            Some(status) if is_cut || !status.problems.is_empty() => {
                Some(format!("it is not fully protected; see below, and run `palacefs check {named}`"))
            }
            Some(_) if protection.has_failing_replica() => {
                Some(format!("a replica is not getting the changes; run `palacefs replica sync {named}`"))
            }
            Some(_) if home.is_some_and(|home| home.is_inside()) => {
                Some("its ledger is inside the palace, and would be removed with it; --ledger-dir moves it".into())
            }
            Some(_) => None,
        };
        Some(protection)
    }

    pub fn has_failing_replica(&self) -> bool {
        replicas::are_failing(&self.replicas, &self.replica_problems)
    }

    pub fn print(&self, with_name: bool) {
        let mut facts = Vec::from_iter(self.drawers.map(|count| names::counted(count as usize, DRAWERS)));
        facts.extend(
            self.closets
                .filter(|count| *count > 0)
                .map(|count| format!("and {}", names::counted(count as usize, CLOSETS))),
        );
        facts.push(match self.protected_until.zip(self.history_from) {
            Some((until, from)) => {
                format!("protected up to {}, with history from {}", output::local_time(until), output::local_time(from))
            }
            None => "with no history yet".into(),
        });
        say(clean(format_args!(
            "  {}{}",
            if with_name { format!("{}: ", self.palace) } else { String::new() },
            facts.join(", ")
        )));
        self.copies.iter().for_each(|Copy { kind, path, bytes }| {
            say(clean(format_args!("  {kind}: {} in {path}", output::size(*bytes))))
        });
        for lag in &self.replicas {
            let line = style(clean(replicas::describe(lag)));
            say(format_args!("  {}", if lag.overdue { line.red() } else { line }));
        }
        self.replica_problems.iter().for_each(|problem| say(format_args!("  {}", style(clean(problem)).red())));
        self.advice.iter().for_each(|advice| say(format_args!("  {}", style(clean(advice)).yellow())));
    }
}
