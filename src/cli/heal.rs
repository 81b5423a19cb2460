//! `palacefs heal`.

use std::path::{Path, PathBuf};

use anyhow::Context;
use console::style;

use super::output::{self, Meter, clean, say};
use super::palace_client::{self, Daemons, PalaceClient};
use super::{Exit, check};
use crate::chroma::catalogue::{self, Schema};
use crate::chroma::integrity::Damage;
use crate::guard::upkeep::Daemon;
use crate::heal::evidence::Supplied;
use crate::heal::report::{PalaceReport, Status};
use crate::heal::{Event, Events, RepairMode, database, embed};
use crate::sqlite::Mode;
use crate::store::audit::Verdict;

/// Recover lost vectors and mend the index and the database, without re-embedding.
///
/// Takes vectors from the queue, the ledger, the damaged index and quarantined directories, makes SQLite's own indexes and
/// the full-text table again if they are damaged, makes a corrupt database again from the ledger, and keeps what it replaces.
/// Works mounted or not; unmounted, it refuses while another process has the palace open. It can be interrupted and run
/// again.
#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: 0 every drawer has its vector, 1 some have none or the palace is in use, 2 could not heal.\n\
    With --dry-run: the code that the heal itself would end with."
)]
pub struct Heal {
    /// A palace, or the directory that holds it [default: MemPalace's palace]
    path: Option<PathBuf>,
    /// Print the plan and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Leave out SQLite's indexes and the full-text table, as `check --quick` does
    #[arg(long)]
    quick: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Embed the drawers whose vector has no copy, or only a doubtful one, with this shell command
    ///
    /// It reads lines of {"id": ..., "text": ...} and writes lines of {"id": ..., "vector": [...]}. It is first tried on a
    /// few drawers whose vectors are known. `palacefs embed` is that command for MemPalace's own embedder.
    #[arg(long, value_name = "COMMAND")]
    embed_with: Option<String>,
}

impl Heal {
    pub fn run(self) -> anyhow::Result<Exit> {
        let palaces = palace_client::palaces_in_use(self.path.as_deref())?;
        let reports = palaces.iter().map(|palace| self.heal(palace)).collect::<anyhow::Result<Vec<_>>>()?;
        let status = reports.iter().map(|report| report.status).max().unwrap_or(Status::Unknown);
        if self.json {
            output::json(&serde_json::json!({ "status": status, "dry_run": self.dry_run, "palaces": reports }))?;
        }
        let exit = |report: &PalaceReport| if report.has_failed() { Exit::Failed } else { check::exit(report.status) };
        Ok(reports.iter().map(exit).max().unwrap_or(Exit::Failed))
    }

    /// Each collection's report is of what was found; the palace's status is that after the heal.
    fn heal(&self, palace: &Path) -> anyhow::Result<PalaceReport> {
        let mut palace_client =
            if self.dry_run { PalaceClient::reading(palace) } else { PalaceClient::changing(palace)? };
        let meter = Meter::new("building the index");
        let events = |event| match event {
            Event::Plan { collection, steps } if !self.json => {
                steps.iter().for_each(|step| say(format_args!("  {}: plan: {step}", clean(&collection))));
            }
            event => meter.follow(event),
        };
        if !self.json {
            say(style(clean(palace.display())).bold());
        }
        let mut damage = if self.quick { Ok(None) } else { database::inspect(&mut palace_client.database()) };
        let mut mended = match &damage {
            Ok(Some(damage @ Damage::Derived(_))) => self.mend_database(&palace_client, damage),
            _ => Ok(()),
        };
        let (fault, unreadable) = match check::corruption(&palace_client, &damage, mended.is_err()) {
            Ok(fault) => (fault, None),
            Err(error) => (None, Some(error)),
        };
        let mut gaps = Vec::new();
        if let Some(fault) = &fault {
            (damage, mended) =
                (Ok(None), self.replace_database(&mut palace_client, fault, &events).map(|left| gaps = left));
        }
        // Damaged tables do not say truly which drawers exist, so the index is not made to match them.
        let only_look = self.dry_run
            || unreadable.is_some()
            || matches!(damage, Ok(Some(Damage::Tables(_) | Damage::Corrupt(_))))
            || (fault.is_some() && mended.is_err());
        let mut report = palace_client.heal_palace(
            if only_look { RepairMode::Inspect } else { RepairMode::Heal },
            &Supplied::default(),
            &events,
        );
        if fault.is_some() && self.dry_run {
            report = PalaceReport::new(palace);
        }
        damage.iter().flatten().for_each(|damage| report.note_damage(damage));
        report.reasons.extend(fault);
        gaps.into_iter().for_each(|gap| report.note_damage(&Damage::Tables(gap)));
        if !only_look && !palace_client.is_guarded() {
            let recorded = palace_client.here(&events, |context| crate::heal::record_files(&context.home));
            recorded.unwrap_or_else(|error| {
                output::note(clean(format_args!("MemPalace's other files were not recorded: {error:#}")))
            });
        }
        let mut report = report.conclude(unreadable.or(damage.map_err(Into::into).and(mended).err()));
        if let Some(command) = self.embed_with.as_ref().filter(|_| !only_look && report.error.is_none()) {
            let supplied = embed_lost(command, &palace_client, &mut report)?;
            if !supplied.is_empty() {
                let again = palace_client.heal_palace(RepairMode::Heal, &supplied, &events);
                merge(&mut report, again);
            }
        }
        report.collections.iter_mut().for_each(|collection| collection.samples.clear());
        report.status = report.status_after_heal();
        if !self.json {
            print(&report, only_look);
        }
        Ok(report)
    }

    fn tell(&self, line: String) {
        if !self.json {
            say(format_args!("  {}", clean(line)));
        }
    }

    /// Returns what may be missing from the new one.
    fn replace_database(
        &self,
        palace_client: &mut PalaceClient,
        fault: &str,
        events: Events<'_>,
    ) -> anyhow::Result<Vec<String>> {
        self.tell(format!("{fault}; plan: make the database again from the ledger"));
        if self.dry_run {
            return Ok(Vec::new());
        }
        let rebuilt = palace_client.replace_database(events)?;
        Daemons.record(
            &palace_client.palace,
            "heal the database".into(),
            Verdict::Healed,
            format!("{fault}; {rebuilt}"),
        );
        self.tell(rebuilt.to_string());
        Ok(rebuilt.gaps)
    }

    fn mend_database(&self, palace_client: &PalaceClient, damage: &Damage) -> anyhow::Result<()> {
        self.tell(format!("{damage}; plan: make SQLite's indexes and the full-text table again"));
        if !self.dry_run {
            let done =
                format!("made them again; the damaged file is kept as {}", database::mend(&palace_client.database())?);
            let (palace, reason) = (&palace_client.palace, format!("{damage}; {done}"));
            Daemons.record(palace, "heal the database".into(), Verdict::Healed, reason);
            self.tell(done);
        }
        Ok(())
    }
}

fn print(report: &PalaceReport, only_look: bool) {
    report.unmendable.iter().for_each(|reason| say(format_args!("  not mended: {}", clean(reason))));
    check::print_conflicts(report);
    if let Some(error) = &report.error {
        output::complain(&anyhow::anyhow!("cannot heal {}: {error}", report.path));
    }
    let (recovered, mended) = if only_look { ("would recover", "would be mended") } else { ("recovered", "mended") };
    for collection in &report.collections {
        let line = |text: String| say(format_args!("  {}: {}", clean(&collection.name), clean(text)));
        if let Some(error) = &collection.error {
            output::complain(&anyhow::anyhow!("cannot heal {} in {}: {error}", collection.name, report.path));
        }
        collection.unmendable.iter().for_each(|reason| line(format!("not mended: {reason}")));
        match collection.status {
            _ if collection.error.is_some() => {}
            Status::Healthy => line(format!("healthy, with all {} vectors", collection.drawers)),
            Status::Unknown => collection.reasons.iter().cloned().for_each(line),
            _ if !collection.recoverable.is_empty() => line(format!("{recovered} {}", check::sources(collection))),
            _ if collection.is_mendable() => line(format!("{mended}: {}", collection.reasons.join("; "))),
            Status::Damaged | Status::Incomplete => {}
        }
        for (ids, what) in [
            (&collection.doubtful, "vectors may be those of other versions; --embed-with makes sure of them"),
            (
                &collection.lost,
                "vectors have no copy anywhere; --embed-with makes them again from their drawers' texts",
            ),
        ] {
            if !ids.is_empty() {
                line(format!("{} {what}:", ids.len()));
                ids.iter().for_each(|id| say(format_args!("    {}", clean(id))));
            }
        }
    }
}

/// A command that fails is an error of its collection; what was healed without it stands.
fn embed_lost(command: &str, palace_client: &PalaceClient, report: &mut PalaceReport) -> anyhow::Result<Supplied> {
    let (mut db, mut supplied, meter) = (palace_client.database(), Supplied::default(), Meter::new("embedding"));
    let Schema::Known(collections) = catalogue::read(&mut db, Mode::Inspect)? else { return Ok(supplied) };
    for found in report.collections.iter_mut().filter(|found| !found.lost.is_empty() || !found.doubtful.is_empty()) {
        let collection = collections
            .iter()
            .find(|collection| collection.id == found.id)
            .context("the collection has been dropped")?;
        if found.samples.is_empty() {
            output::note(format_args!(
                "{}: no vector is left to try the command on, so it is taken on trust",
                clean(&found.name)
            ));
        }
        match embed::embed(
            command,
            &mut db,
            collection,
            &found.samples,
            &[&found.lost[..], &found.doubtful].concat(),
            &|done, total| meter.show(done, total),
        ) {
            Ok(vectors) => supplied.extend((!vectors.is_empty()).then_some((found.id, vectors))),
            Err(error) => found.error = Some(format!("--embed-with: {error:#}")),
        }
    }
    Ok(supplied)
}

fn merge(report: &mut PalaceReport, again: PalaceReport) {
    report.error = again.error;
    for later in again.collections {
        let Some(found) = report.collections.iter_mut().find(|found| found.id == later.id) else { continue };
        if later.error.is_some() {
            found.error = later.error;
            continue;
        }
        later
            .recoverable
            .into_iter()
            .for_each(|(origin, count)| *found.recoverable.entry(origin).or_default() += count);
        found.plan.extend(later.plan);
        (found.lost, found.doubtful) = (later.lost, later.doubtful);
    }
}
