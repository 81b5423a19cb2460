//! `palacefs check`.

use std::path::PathBuf;

use console::style;
use serde_json::json;

use super::output::{self, clean, say};
use super::palace_client::{self, Daemons, PalaceClient};
use super::{Exit, stores};
use crate::chroma::integrity::Damage;
use crate::guard::upkeep::Daemon;
use crate::heal::report::{CollectionReport, PalaceReport, Status};
use crate::heal::{RepairMode, database, rebuild};
use crate::ledger::Unreadable;
use crate::sqlite;

/// Tell whether every drawer has its vector. Changes nothing.
///
/// Reads the whole database and the whole index, compares them with each other and with the ledger, and says what `heal`
/// would recover. Works mounted or not, and on palaces that crash Chroma.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 healthy, 1 damaged or incomplete, 2 could not check.")]
pub struct Check {
    /// A palace, or a directory with palaces below it [default: MemPalace's palace]
    path: Option<PathBuf>,
    /// Read only the tables that list the drawers, and leave out SQLite's indexes and the full-text table
    #[arg(long)]
    quick: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Check {
    pub fn run(self) -> anyhow::Result<Exit> {
        let alarms = palace_client::resolve(self.path.as_deref()).map(|path| stores::alarms(&path)).unwrap_or_default();
        let found = palace_client::palaces(self.path.as_deref()).inspect_err(|error| {
            if self.json {
                let error = format!("{error:#}");
                let _ = output::json(
                    &json!({ "status": Status::Unknown, "error": error, "palaces": [], "alarms": alarms }),
                );
            } else {
                stores::print(&alarms);
            }
        })?;
        let mut palaces: Vec<_> = found.iter().map(|palace| self.check(PalaceClient::reading(palace))).collect();
        palaces.iter_mut().flat_map(|palace| &mut palace.collections).for_each(|collection| collection.samples.clear());
        let status = palaces.iter().map(|palace| palace.status).max().unwrap_or(Status::Unknown);
        if self.json {
            output::json(&json!({ "status": status, "error": null, "palaces": palaces, "alarms": alarms }))?;
        } else {
            palaces.iter().for_each(print);
            stores::print(&alarms);
        }
        Ok(exit(status))
    }

    fn check(&self, mut palace_client: PalaceClient) -> PalaceReport {
        let mut report = palace_client.heal_palace(RepairMode::Inspect, &Default::default(), &|_| {});
        let damage = if self.quick { Ok(None) } else { database::inspect(&mut palace_client.database()) };
        let fault = corruption(&palace_client, &damage, false);
        if let Ok(Some(fault)) = fault {
            (report.error, report.reasons, report.unmendable) = (None, vec![fault], Vec::new());
            return report.conclude(None);
        }
        damage.iter().flatten().for_each(|damage| report.note_damage(damage));
        report.conclude(fault.err().or(damage.err().map(Into::into)))
    }
}

/// [`rebuild::need`]. With no ledger the damage is reported as it is. With one that the disk fails to read, nothing is known.
pub fn corruption(
    client: &PalaceClient,
    found: &Result<Option<Damage>, sqlite::Error>,
    is_past_mending: bool,
) -> anyhow::Result<Option<String>> {
    let need = |home| rebuild::need(&home, &mut client.database(), &client.palace, found, is_past_mending);
    Daemons
        .home(&client.palace)
        .and_then(need)
        .or_else(|error| if error.is::<Unreadable>() { Err(error) } else { Ok(None) })
}

pub fn exit(status: Status) -> Exit {
    match status {
        Status::Healthy => Exit::Done,
        Status::Incomplete | Status::Damaged => Exit::Attention,
        Status::Unknown => Exit::Failed,
    }
}

fn print(palace: &PalaceReport) {
    say(format_args!("{}: {}", style(clean(&palace.path)).bold(), output::status(palace.status)));
    if let Some(error) = &palace.error {
        say(format_args!("  could not check: {}", clean(error)));
    }
    for reason in &palace.reasons {
        let mendable = !palace.unmendable.contains(reason);
        let cure = if mendable { "`palacefs heal` would mend this" } else { "`palacefs heal` cannot mend this" };
        say(format_args!("  {}; {cure}", clean(reason)));
    }
    print_conflicts(palace);
    let row = |c: &CollectionReport| {
        let (name, state) = (clean(&c.name), output::word(c.segment_state));
        let counts = [c.drawers, c.with_vector, c.in_index, c.in_queue]
            .map(|count| if c.status == Status::Unknown { "?".into() } else { count.to_string() });
        format!("{name}\t{}\t{}\t{state}", counts.join("\t"), c.segment)
    };
    output::table(
        "collection\tdrawers\twith vector\tin index\tin queue\tsegment\tstate",
        palace.collections.iter().map(row),
    );
    for collection in &palace.collections {
        let line = |text: &str| say(clean(format_args!("  {}: {text}", collection.name)));
        let (doubtful, lost) = (collection.doubtful.len(), collection.lost.len());
        collection
            .error
            .iter()
            .chain(&collection.reasons)
            .chain(&collection.ledger_damage)
            .for_each(|reason| line(reason));
        if !collection.recoverable.is_empty() {
            line(&format!("`palacefs heal` would recover {}", sources(collection)));
        } else if collection.is_mendable() {
            line("`palacefs heal` would mend this");
        }
        if doubtful > 0 {
            line(&format!("{doubtful} vectors may be outdated; `palacefs heal` lists them"));
        }
        if lost > 0 {
            line(&format!("{lost} vectors have no copy anywhere; `palacefs heal --embed-with` makes them again"));
        }
    }
    let directories = palace.directories.iter();
    output::table(
        "directory\tkind\tsize",
        directories.map(|dir| format!("{}\t{}\t{}", clean(&dir.name), output::word(dir.kind), output::size(dir.bytes))),
    );
}

pub fn print_conflicts(palace: &PalaceReport) {
    palace.conflicts.iter().for_each(|name| say(format_args!("  {} is a sync conflict", clean(name))));
    if !palace.conflicts.is_empty() {
        say(
            "  two machines share this palace, and a conflict may hold drawers that it lacks; stop syncing it, and move those files out",
        );
    }
}

/// What comes from where.
pub fn sources(collection: &CollectionReport) -> String {
    let from = collection.recoverable.iter().map(|(origin, count)| format!("{count} from {origin}"));
    format!("{} vectors: {}", collection.recoverable.values().sum::<usize>(), from.collect::<Vec<_>>().join(", "))
}
