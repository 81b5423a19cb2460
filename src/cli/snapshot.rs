//! `palacefs snapshot` and `palacefs acknowledge`.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::json;

use super::output::{self, Meter, clean, say};
use super::palace_client::{self, Daemons, PalaceClient};
use super::{Exit, past, stores};
use crate::chroma::names::{self, DATABASE};
use crate::guard::upkeep::{self, Daemon};
use crate::mempalace::files::{Installation, Places};
use crate::os::removal::Requested;
use crate::snapshot::capture::{self, Request};
use crate::snapshot::manifest::{Kind, Summary};
use crate::snapshot::{SnapshotStore, alarm, restore, soundness};
use crate::store::audit::Verdict;

/// Take, list, verify, restore and delete snapshots of a palace.
///
/// A snapshot holds the databases, the indexes and MemPalace's other files as they were at one moment. Snapshots are kept
/// beside the palace, and outlive it. A mount takes them by itself.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 done, 1 a snapshot is damaged or the palace is in use, 2 could not.")]
pub struct Snapshot {
    #[command(subcommand)]
    action: Action,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Args)]
struct Palace {
    /// The palace, even if it has been removed [default: MemPalace's palace]
    palace: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Take a snapshot, while writers keep running
    Create {
        /// [default: the date and time]
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        of: Palace,
    },
    /// List the snapshots, oldest first
    List(Palace),
    /// Read every byte of a snapshot back, and tell whether it is a true copy of a sound palace
    Verify {
        /// [default: all of them]
        name: Option<String>,
        #[command(flatten)]
        of: Palace,
    },
    /// Put a snapshot in the palace's place, after taking a snapshot of what is there
    Restore {
        name: String,
        #[command(flatten)]
        of: Palace,
        /// Restore into this new directory instead, and leave the palace alone
        #[arg(long, value_name = "DIR")]
        to: Option<PathBuf>,
    },
    /// Write a snapshot as a plain palace in a new directory
    Export {
        name: String,
        dir: PathBuf,
        #[command(flatten)]
        of: Palace,
    },
    /// Delete a snapshot, and free the space that only it took
    Delete {
        name: String,
        #[command(flatten)]
        of: Palace,
    },
}

impl Palace {
    fn open(&self) -> anyhow::Result<(PathBuf, SnapshotStore)> {
        let palace = stores::palace(self.palace.as_deref())?;
        stores::open(&palace).map(|store| (palace, store))
    }
}

impl Snapshot {
    pub fn run(self) -> anyhow::Result<Exit> {
        match &self.action {
            Action::Create { name, of } => self.create(name.as_deref(), of),
            Action::List(of) => self.list(of),
            // A lone argument that is a directory and no snapshot's name is the palace.
            Action::Verify { name: Some(path), of }
                if of.palace.is_none()
                    && Path::new(path).is_dir()
                    && of.open().and_then(|(_, store)| store.find(path)).is_err() =>
            {
                self.verify(None, &Palace { palace: Some(path.into()) })
            }
            Action::Verify { name, of } => self.verify(name.as_deref(), of),
            Action::Restore { name, of, to: None } => self.restore(name, of),
            Action::Restore { name, of, to: Some(dir) } | Action::Export { name, dir, of } => {
                self.export(name, of, dir)
            }
            Action::Delete { name, of } => self.delete(name, of),
        }
    }

    fn tell(&self, json: serde_json::Value, text: String) -> anyhow::Result<Exit> {
        if self.json {
            output::json(&json)?;
        } else {
            say(clean(text));
        }
        Ok(Exit::Done)
    }

    fn create(&self, name: Option<&str>, of: &Palace) -> anyhow::Result<Exit> {
        let (palace, store) = of.open()?;
        ensure!(names::is_any_palace(&palace), "there is no palace at {}: it holds no {DATABASE}", palace.display());
        let meter = Meter::new("storing megabytes");
        let progress = &|done, total| meter.show(done, total);
        let places = &Places::of(&palace, &Installation::find());
        let request = Request { palace: &palace, places, name, kind: Kind::Manual, progress };
        let taken = capture::create(&store, &stores::lock(&store)?, &request)?;
        let (drawers, added) = (taken.drawers.values().sum::<u64>(), output::size(taken.added_bytes));
        self.tell(
            json!({ "snapshot": taken }),
            format!("took snapshot {} of {}: {drawers} drawers, {added} added", taken.name, palace.display()),
        )
    }

    fn list(&self, of: &Palace) -> anyhow::Result<Exit> {
        let (_, store) = of.open()?;
        let alarms = stores::alarms(&store.root);
        let (all, is_pinned) = (store.list()?, |summary: &Summary| {
            alarms.iter().any(|alarm| alarm.snapshot.as_ref() == Some(&summary.name))
        });
        let mut listed = Vec::new();
        for summary in &all {
            listed.push(serde_json::to_value(summary)?);
            listed.last_mut().into_iter().for_each(|entry| entry["pinned"] = is_pinned(summary).into());
        }
        let row = |s: &Summary| {
            let (kind, pinned) = (output::word(s.kind), if is_pinned(s) { ", pinned" } else { "" });
            let flawed = if s.flaw.is_some() { ", of a damaged palace" } else { "" };
            let (drawers, added) = (s.drawers.values().sum::<u64>(), output::size(s.added_bytes));
            format!(
                "{}\t{}\t{}\t{drawers}\t{added}\t{kind}{pinned}{flawed}",
                clean(&s.name),
                output::local_time(s.time),
                clean(&s.palace)
            )
        };
        if !self.json {
            output::table("name\ttaken\tpalace\tdrawers\tadded\tkind", all.iter().map(row));
        }
        let usage = store.usage();
        self.tell(
            json!({ "snapshots": listed, "bytes": usage }),
            format!("{} snapshots in {} take {}", all.len(), store.root.display(), output::size(usage)),
        )
    }

    fn verify(&self, name: Option<&str>, of: &Palace) -> anyhow::Result<Exit> {
        let (_, store) = of.open()?;
        let lock = stores::lock(&store)?;
        let chosen = name.map_or_else(|| store.list(), |name| Ok(vec![store.find(name)?]))?;
        let results: Vec<_> = chosen
            .iter()
            .map(|summary| {
                (&summary.name, soundness::verify(&store, &lock, summary).err().map(|error| format!("{error:#}")))
            })
            .collect();
        if !self.json {
            output::table(
                "name\tstate",
                results
                    .iter()
                    .map(|(name, error)| format!("{}\t{}", clean(name), clean(error.as_deref().unwrap_or("intact")))),
            );
        }
        let damaged = results.iter().filter(|(_, error)| error.is_some()).count();
        let listed: Vec<_> = results
            .iter()
            .map(|(name, error)| json!({ "name": name, "intact": error.is_none(), "error": error }))
            .collect();
        self.tell(json!({ "snapshots": listed }), format!("{} intact, {damaged} damaged", results.len() - damaged))?;
        Ok(if damaged == 0 { Exit::Done } else { Exit::Attention })
    }

    fn restore(&self, name: &str, of: &Palace) -> anyhow::Result<Exit> {
        let (mut palace, store) = of.open()?;
        let (summary, lock) = (store.find(name)?, stores::lock(&store)?);
        store.load(&summary)?;
        if of.palace.is_none() && store.key(&palace) != summary.palace {
            // Another palace's snapshot goes back to that palace, if it is still there to be seen. A manifest alone
            // chooses no other place.
            let is_inside = |own: &PathBuf| {
                crate::os::file::canonical(own).is_ok_and(|real| real == *own) && names::is_any_palace(own)
            };
            palace = store.palace_of(&summary.palace).filter(is_inside).with_context(|| {
                format!(
                    "snapshot {name:?} is of {:?}, which is no palace in {}; name the palace to restore",
                    summary.palace,
                    store.root.display()
                )
            })?;
        }
        let is_its_place =
            store.key(&palace) == summary.palace || names::is_any_palace(&palace) || !palace.try_exists()?;
        ensure!(
            is_its_place && palace != store.root,
            "{} is not a palace, and is not replaced; use --to with a new directory",
            palace.display()
        );
        past::try_to_level(&palace);
        let client = palace.exists().then(|| PalaceClient::changing(&palace)).transpose()?;
        let meter = Meter::new("megabytes");
        let replaced = restore::restore(&store, &lock, &summary, &palace, &|done, total| meter.show(done, total))?;
        drop(client);
        past::accept_restored(&store, &palace)?;
        let saved = replaced.as_ref().map_or_else(
            || "there was nothing to replace".into(),
            |replaced| format!("what it replaced is snapshot {}", replaced.name),
        );
        Daemons.record(&palace, format!("restore snapshot {}", summary.name), Verdict::Allowed, saved.clone());
        self.tell(
            json!({ "snapshot": summary, "replaced": replaced }),
            format!("restored {} from {}; {saved}", palace.display(), summary.name),
        )
    }

    fn export(&self, name: &str, of: &Palace, dir: &Path) -> anyhow::Result<Exit> {
        let ((_, store), dir, meter) =
            (of.open()?, palace_client::resolve(Some(dir))?, Meter::new("writing megabytes"));
        let summary = store.find(name)?;
        restore::export(&store, &stores::lock(&store)?, &summary, &dir, &|done, total| meter.show(done, total))?;
        self.tell(
            json!({ "snapshot": summary, "path": dir.to_string_lossy() }),
            format!("wrote {} as the palace {}", summary.name, dir.display()),
        )
    }

    fn delete(&self, name: &str, of: &Palace) -> anyhow::Result<Exit> {
        let (_, store) = of.open()?;
        let summary = store.find(name)?;
        let pinned = stores::alarms(&store.root).iter().any(|alarm| alarm.snapshot.as_ref() == Some(&summary.name))
            || alarm::pinned(&store)?.contains(&summary.id);
        ensure!(
            !pinned,
            "snapshot {name:?} is pinned by a shrink alarm; restore it, or run `palacefs acknowledge` first"
        );
        let freed = store.delete(&stores::lock(&store)?, std::slice::from_ref(&summary), &Requested)?;
        self.tell(
            json!({ "snapshot": summary, "freed_bytes": freed }),
            format!("deleted {}, which freed {}", summary.name, output::size(freed)),
        )
    }
}

/// Accept that a palace has shrunk. Clears its alarms and unpins their snapshots. The missing drawers are erased from the
/// ledger after the grace period.
#[derive(clap::Args)]
pub struct Acknowledge {
    #[command(flatten)]
    of: Palace,
}

impl Acknowledge {
    pub fn run(self) -> anyhow::Result<Exit> {
        let (palace, store) = self.of.open()?;
        let alarms = upkeep::review(&store, &palace, &Daemons)?;
        if !alarms.is_empty() || palace.exists() {
            upkeep::acknowledge(&store, &palace, &Daemons)?;
        }
        if !alarms.is_empty() {
            let reason = "the palace is meant to be smaller".into();
            Daemons.record(&palace, "acknowledge the shrink alarm".into(), Verdict::Allowed, reason);
        }
        say(format_args!("{} alarms cleared in {}", alarms.len(), clean(palace.display())));
        Ok(Exit::Done)
    }
}
