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
mod undone;
mod vector_set;

use std::time::Duration;

use anyhow::Context;

pub use self::context::{Event, Events, PalaceContext, Sharing};

use self::diagnosis::Diagnosis;
use self::evidence::Supplied;
use self::plan::Step;
use self::recording::DatabaseFiles;
use self::report::{CollectionReport, PalaceReport, Status};
use self::seal::Seal;
use crate::chroma::catalogue::{self, Collection};
use crate::chroma::integrity::Damage;
use crate::chroma::names::DATABASE;
use crate::chroma::purge::{self, Purger};
use crate::ledger::{Home, Ledger, Unreadable, files};
use crate::mempalace::files::{Installation, Places};
use crate::sqlite::{Direct, Held, Mode, log_copy};
use crate::store::Overtaken;

/// How often to start over when the palace changes in mid-heal.
const ATTEMPTS: usize = 5;
/// How long to wait for a transaction of a program that shares the palace.
const HOLD_TIMEOUT: Duration = Duration::from_secs(10);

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
    if context.sharing == Sharing::Exclusive {
        return diagnose_and_apply(context, collection, repair, supplied);
    }
    // The guard's own way to the database refuses this while a log is being copied in.
    context.db.run(Mode::Read, &[])?;
    let held = &mut Held::new(Direct::new(context.dir.join(DATABASE), HOLD_TIMEOUT));
    diagnose_and_apply(&mut context.with_database(held), collection, repair, supplied)
}

fn diagnose_and_apply(
    context: &mut PalaceContext<'_>,
    collection: &Collection,
    repair: RepairMode,
    supplied: &Supplied,
) -> anyhow::Result<Outcome> {
    let mut first_report = None;
    for attempt in 1..=ATTEMPTS {
        let diagnosis = match diagnose(context, collection, repair, supplied) {
            Err(error) if error.is::<Overtaken>() || (error.is::<Unreadable>() && attempt < ATTEMPTS) => continue,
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

/// A diagnosis, after the ledger has been given the queue's rows if the repair mode allows that.
fn diagnose(
    context: &mut PalaceContext<'_>,
    collection: &Collection,
    repair: RepairMode,
    supplied: &Supplied,
) -> anyhow::Result<Diagnosis> {
    if !repair.records() {
        return Diagnosis::make(context, collection, repair, supplied);
    }
    let caught_up = match catch_up(context, collection) {
        Err(error) if !error.is::<Unreadable>() => return Err(error),
        outcome => outcome,
    };
    let diagnosis = Diagnosis::make(context, collection, repair, supplied)?;
    if diagnosis.evidence.ledger.failure.is_some() {
        // Where no cure follows, a watcher must not keep Chroma waiting too.
        if !context.db.is_holding() || (diagnosis.is_healable() && diagnosis.obstacle().is_none()) {
            Ledger::of(&context.home, collection).require_all_it_gives(&diagnosis.evidence.ledger)?;
        }
        return Ok(diagnosis);
    }
    caught_up?;
    // What a slow Chroma has undone meanwhile must not pass for a change.
    anyhow::ensure!(!redo::run(context, collection)?, Overtaken);
    Ok(diagnosis)
}

fn catch_up(context: &mut PalaceContext<'_>, collection: &Collection) -> anyhow::Result<()> {
    redo::run(context, collection)?;
    // A watcher that has died may have left setbacks that it never saw.
    if context.sharing == Sharing::Shared || purge::read(context.db, Mode::Read)? == Purger::Watcher {
        redo::unnoted(context, collection)?;
    }
    recording::follow(context, collection).map(drop)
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
    heal_palace(context, RepairMode::Record, &Supplied::default()).require_done()
}

/// Lets Chroma purge again in a palace whose watcher has died, once the ledger has all of it. Returns how healthy it is.
pub fn hand_back(context: &mut PalaceContext<'_>) -> anyhow::Result<Status> {
    context.sharing = Sharing::Shared;
    log_copy::require_none(&context.dir.join(DATABASE))?;
    let report = heal_palace(context, RepairMode::Record, &Supplied::default());
    report.require_done()?;
    purge::give_back(context.db)?;
    Ok(report.status)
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
        let mut live = Vec::new();
        for collection in &collections {
            let outcome = heal_collection(context, collection, repair, supplied);
            let sealed = outcome.as_ref().ok().and_then(|done| done.seal.as_ref());
            live.push(sealed.map_or(collection.segment, |seal| seal.segment).to_string());
            report
                .collections
                .push(outcome.map_or_else(|error| CollectionReport::failed(collection, &error), |done| done.report));
        }
        if repair.records() && !report.has_failed() && report.unmendable.is_empty() {
            files.note_compared(&context.home);
        }
        report.directories = report::directories(context.dir)?;
        report.directories.retain(|dir| !live.contains(&dir.name));
        anyhow::Ok(())
    };
    let outcome = run().and(report.list_conflicts(context.dir).map_err(Into::into));
    report.conclude(outcome.err())
}
