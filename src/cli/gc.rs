//! `palacefs gc`.

use std::path::PathBuf;

use anyhow::{Context, bail};
use indicatif::HumanBytes;
use serde::Serialize;

use super::Exit;
use super::output::{self, clean, say};
use super::venue::{self, Venue};
use crate::chroma::catalogue::{self, Schema};
use crate::heal::report::{DirectoryReport, Leftover};
use crate::heal::{Licence, gc};
use crate::sqlite::Mode;
use crate::system::{crash, disk};

/// Remove quarantined and orphaned segment directories that the palace does not need.
///
/// A directory goes only once a full check has shown that every drawer it could hold has its vector in the live index
/// or the queue. Parked backups are never touched.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 done, 1 the palace is in use, 2 could not check it.")]
pub struct Gc {
    /// A palace, or the directory that holds it [default: MemPalace's palace]
    path: Option<PathBuf>,
    /// Say what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Fate {
    palace: String,
    #[serde(flatten)]
    dir: DirectoryReport,
    /// Why it stays, or `None` if it goes.
    kept: Option<String>,
}

impl Gc {
    pub fn run(self) -> anyhow::Result<Exit> {
        let mut fates = Vec::new();
        for palace in venue::palaces_in_use(self.path.as_deref())? {
            let mut venue = if self.dry_run { Venue::reading(&palace) } else { Venue::changing(&palace)? };
            let report = venue.visit(Licence::Inspect, &Default::default(), &|_| {});
            if let Some(error) = &report.error {
                bail!("cannot check {}, so nothing was removed: {error}", report.path);
            }
            // A collection made during the check has a directory that the check took for an orphan.
            let Schema::Known(live) = catalogue::read(&mut venue.database(), Mode::Inspect)? else {
                bail!("the schema has changed")
            };
            let is_live = |dir: &DirectoryReport| {
                dir.kind == Leftover::Orphaned && live.iter().any(|c| c.segment.to_string() == dir.name)
            };
            for (dir, kept) in gc::sort(&palace, &report).into_iter().filter(|(dir, _)| !is_live(dir)) {
                if kept.is_none() && !self.dry_run {
                    disk::remove(&palace.join(&dir.name))
                        .with_context(|| format!("cannot remove {} from {}", dir.name, report.path))?;
                    crash::point("collected");
                }
                fates.push(Fate { palace: report.path.clone(), dir: dir.clone(), kept });
            }
        }
        let freed: u64 = fates.iter().filter(|fate| fate.kept.is_none()).map(|fate| fate.dir.bytes).sum();
        if self.json {
            output::json(&serde_json::json!({ "dry_run": self.dry_run, "freed_bytes": freed, "directories": fates }))?;
            return Ok(Exit::Done);
        }
        let (removed, freed_word) =
            if self.dry_run { ("would be removed", "would free") } else { ("removed", "freed") };
        let row = |Fate { dir, kept, .. }: &Fate| {
            let fate = kept.as_ref().map_or_else(|| removed.to_owned(), |reason| format!("kept: {}", clean(reason)));
            format!("{}\t{}\t{}\t{fate}", clean(&dir.name), output::word(dir.kind), HumanBytes(dir.bytes))
        };
        output::table("directory\tkind\tsize\t", fates.iter().map(row));
        say(format_args!("{freed_word} {}", HumanBytes(freed)));
        Ok(Exit::Done)
    }
}
