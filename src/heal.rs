//! Diagnosis, plan and cure for a palace's collections. The daemon and the command line run the same code.
//!
//! [`diagnosis`] only reads, [`plan`] is a pure function of it, and [`apply`] has all the effects. Each step leaves the
//! palace no worse than it found it, so a heal can be killed anywhere and run again.

pub mod apply;
mod context;
pub mod database;
pub mod diagnosis;
pub mod embed;
pub mod evidence;
mod expected;
pub mod gc;
pub mod intent;
pub mod inventory;
mod numbering;
pub mod plan;
pub mod quarantine;
pub mod rebuild;
pub mod recording;
pub mod redo;
pub mod report;
mod salvage;
pub mod seal;
mod vector_set;

use anyhow::Context;

pub use self::context::{Event, Events, PalaceContext};

use self::diagnosis::Diagnosis;
use self::evidence::Supplied;
use self::plan::Step;
use self::recording::DatabaseFiles;
use self::report::{CollectionReport, PalaceReport};
use self::seal::Seal;
use crate::chroma::catalogue::{self, Collection};
use crate::chroma::integrity::Damage;
use crate::ledger::{Home, Ledger, files};
use crate::mempalace::files::{Installation, Places};
use crate::sqlite::Mode;
use crate::store::Overtaken;

/// How often to start over when the palace changes in mid-heal.
const ATTEMPTS: usize = 5;

/// What a pass over a palace may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RepairMode {
    Inspect,
    /// Only note how things stand, since the disk has no room for more.
    Observe,
    /// Bring the ledger up to date, and leave the palace's own files alone.
    Record,
    Heal,
}

impl RepairMode {
    fn permits(self, step: &Step) -> bool {
        self == Self::Heal || (self == Self::Record && step.is_bookkeeping())
    }

    fn records(self) -> bool {
        matches!(self, Self::Record | Self::Heal)
    }

    fn reading(self) -> Mode {
        if self == Self::Inspect { Mode::Inspect } else { Mode::Read }
    }
}

pub struct Outcome {
    /// The collection as it was found, with the steps that it needed.
    pub report: CollectionReport,
    /// `None` after an inspection, and for a collection that is empty or unknown.
    pub seal: Option<Seal>,
}

/// Diagnoses one collection, and does as much of the plan as the repair mode allows.
pub fn heal_collection(
    context: &mut PalaceContext<'_>,
    collection: &Collection,
    repair: RepairMode,
    supplied: &Supplied,
) -> anyhow::Result<Outcome> {
    let mut first_report = None;
    for _ in 0..ATTEMPTS {
        let mut catch_up = || redo::run(context, collection).and_then(|()| recording::follow(context, collection));
        let followed = if repair.records() { catch_up().map(drop) } else { Ok(()) };
        let diagnosis = match followed.and_then(|()| Diagnosis::make(context, collection, repair.reading(), supplied)) {
            Err(error) if error.is::<Overtaken>() => continue,
            outcome => outcome?,
        };
        let steps = plan::plan(&diagnosis);
        let report = first_report.take().unwrap_or_else(|| {
            let ledger_damage = Ledger::of(&context.home, collection).damage(&diagnosis.evidence.ledger);
            let report = CollectionReport { ledger_damage, ..CollectionReport::of(&diagnosis, &steps) };
            (context.events)(Event::Plan { collection: collection.name.clone(), steps: report.plan.clone() });
            report
        });
        if repair == RepairMode::Inspect || !diagnosis.is_healable() {
            // Freeing it takes a tenth as long as making it.
            rayon::spawn(move || drop(diagnosis));
            return Ok(Outcome { report, seal: None });
        }
        if let Some(failure) = diagnosis.obstacle() {
            anyhow::bail!("{failure}");
        }
        let renumbering = plan::numbering(&diagnosis);
        if repair == RepairMode::Heal && !renumbering.is_empty() {
            apply::edit_database(context, collection, &renumbering)?;
        } else {
            let (permitted, left): (Vec<Step>, Vec<Step>) = steps.into_iter().partition(|step| repair.permits(step));
            match apply::apply(context, &diagnosis, &permitted, &left, report.fault_after(&left)) {
                Err(error) if error.is::<Overtaken>() => {}
                seal => return Ok(Outcome { report, seal: Some(seal?) }),
            }
        }
        first_report = Some(report);
    }
    anyhow::bail!("the collection keeps changing; stop the programs that write to it and try again")
}

/// Gets all that an unguarded palace holds into its ledger, unless its database is corrupt.
pub fn level(context: &mut PalaceContext<'_>) -> anyhow::Result<()> {
    recording::prepare(context)?;
    record_files(&context.home)?;
    if DatabaseFiles::compared(&context.home) == Some(DatabaseFiles::of(context.dir)?) {
        return Ok(());
    }
    if let Some(fault) = rebuild::fault(context, true)? {
        anyhow::bail!("{fault}; run `palacefs heal`");
    }
    let report = heal_palace(context, RepairMode::Record, &Supplied::default());
    let errors = report.collections.iter().filter_map(|collection| collection.error.as_ref());
    report.error.iter().chain(errors).next().map_or(Ok(()), |error| anyhow::bail!("{error}"))
}

/// Records MemPalace's other files, with no guard.
pub fn record_files(home: &Home) -> anyhow::Result<()> {
    let problems = files::record(home, &Places::of(home.palace(), &Installation::find()))?;
    problems.iter().for_each(|problem| tracing::warn!("{problem:?}"));
    Ok(())
}

/// Runs [`heal_collection`] on each. A failure is part of the report, and does not stop the others.
pub fn heal_palace(context: &mut PalaceContext<'_>, repair: RepairMode, supplied: &Supplied) -> PalaceReport {
    let mut report = PalaceReport::new(context.name);
    let mut run = || {
        let mode = repair.reading();
        let collections = catalogue::read(context.db, mode)?.known()?;
        for defect in database::defects(context.db, mode, context.dir)? {
            report.note_damage(&Damage::Tables(defect));
        }
        if repair == RepairMode::Heal {
            context.state.require_usable()?;
            quarantine::finish_renames(context).context("cannot finish an interrupted rename")?;
        }
        let files = DatabaseFiles::of(context.dir)?;
        report.reasons.extend(recording::review_rest(&context.home, &collections, repair == RepairMode::Heal)?);
        if repair.records() {
            recording::begin(context)?;
        }
        for collection in &collections {
            let outcome = heal_collection(context, collection, repair, supplied);
            report
                .collections
                .push(outcome.map_or_else(|error| CollectionReport::failed(collection, &error), |done| done.report));
        }
        if repair.records() && !report.has_failed() && report.unmendable.is_empty() {
            files.note_compared(&context.home);
        }
        report.directories = report::directories(context.dir)?;
        report.directories.retain(|dir| collections.iter().all(|live| live.segment.to_string() != dir.name));
        anyhow::Ok(())
    };
    let outcome = run().and(report.list_conflicts(context.dir).map_err(Into::into));
    report.conclude(outcome.err())
}
