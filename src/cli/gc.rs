//! `palacefs gc`.

use std::path::PathBuf;

use super::Exit;
use super::output::{self, clean, say};
use super::palace_client::{self, PalaceClient};
use crate::heal::gc::Disposal;

/// Remove quarantined and orphaned segment directories that the palace does not need.
///
/// A directory goes only once each vector in it has been found in the live index, the queue or the ledger, or is known
/// to be that of a drawer which was changed or deleted since. Parked backups are never touched.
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

impl Gc {
    pub fn run(self) -> anyhow::Result<Exit> {
        let mut disposals = Vec::new();
        for palace in palace_client::palaces_in_use(self.path.as_deref())? {
            let mut palace_client =
                if self.dry_run { PalaceClient::reading(&palace) } else { PalaceClient::changing(&palace)? };
            disposals.extend(palace_client.collect(self.dry_run)?);
        }
        let freed: u64 =
            disposals.iter().filter(|disposal| disposal.kept.is_none()).map(|disposal| disposal.dir.bytes).sum();
        if self.json {
            output::json(
                &serde_json::json!({ "dry_run": self.dry_run, "freed_bytes": freed, "directories": disposals }),
            )?;
            return Ok(Exit::Done);
        }
        let (removed, freed_word) =
            if self.dry_run { ("would be removed", "would free") } else { ("removed", "freed") };
        let row = |Disposal { dir, kept, .. }: &Disposal| {
            let disposal =
                kept.as_ref().map_or_else(|| removed.to_owned(), |reason| format!("kept: {}", clean(reason)));
            format!("{}\t{}\t{}\t{disposal}", clean(&dir.name), output::word(dir.kind), output::size(dir.bytes))
        };
        output::table("directory\tkind\tsize\t", disposals.iter().map(row));
        say(format_args!("{freed_word} {}", output::size(freed)));
        Ok(Exit::Done)
    }
}
