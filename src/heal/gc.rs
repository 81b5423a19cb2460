//! Removes leftover directories from a palace. One goes only when the palace is proved not to need it.

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::diagnosis::Diagnosis;
use super::inventory::{Duplicated, Inventory};
use super::report::{self, CollectionReport, DirectoryReport, Leftover, Status};
use super::{PalaceContext, RepairMode, plan};
use crate::chroma::catalogue::{self};
use crate::chroma::names;
use crate::ledger::{Ledger, retirement};
use crate::os::{crash, disk, removal};
use crate::sqlite::Mode;
use crate::store::StateDir;

#[derive(Serialize, Deserialize)]
pub struct Disposal {
    pub palace: String,
    #[serde(flatten)]
    pub dir: DirectoryReport,
    /// Why it stays, or `None` if it goes.
    pub kept: Option<String>,
}

/// Each leftover directory that `is_meant`, with what became of it.
pub fn collect(
    context: &mut PalaceContext<'_>,
    dry_run: bool,
    is_meant: &dyn Fn(&str) -> bool,
) -> anyhow::Result<Vec<Disposal>> {
    let palace = context.name.to_string_lossy().into_owned();
    let mut survey = || {
        // The directories first: Chroma lists a new collection before it makes its directory.
        let mut leftovers = report::directories(context.dir)?;
        let collections = catalogue::read(context.db, Mode::Inspect)?.known()?;
        let (mut inventory, mut reports) = (Inventory::default(), Vec::new());
        leftovers
            .retain(|dir| is_meant(&dir.name) && collections.iter().all(|live| live.segment.to_string() != dir.name));
        for collection in &collections {
            let diagnosis = Diagnosis::make(context, collection, RepairMode::Inspect, &Default::default())?;
            inventory.add(&diagnosis)?;
            reports.push(CollectionReport::of(&diagnosis, &plan::plan(&diagnosis)));
        }
        anyhow::Ok((leftovers, inventory, reports))
    };
    let (leftovers, inventory, reports) =
        survey().with_context(|| format!("cannot check {palace}, so nothing was removed"))?;
    let mut disposals = Vec::new();
    for dir in leftovers {
        let proof = judge(context, &dir, &reports, &inventory);
        if let Some(proof) = proof.as_ref().ok().filter(|_| !dry_run) {
            let _turn = context.writer.lock();
            // The vectors first: without the pickle, nothing would show any more whose they are.
            let path = std::path::Path::new(&dir.name);
            removal::remove_below(context.dir, &path.join(names::Part::Data.name()), proof)
                .and_then(|()| removal::remove_below(context.dir, path, proof))
                .with_context(|| format!("cannot remove {} from {palace}", dir.name))?;
            crash::point("collected");
        }
        disposals.push(Disposal { palace: palace.clone(), dir, kept: proof.err() });
    }
    Ok(disposals)
}

fn judge(
    context: &PalaceContext<'_>,
    dir: &DirectoryReport,
    reports: &[CollectionReport],
    inventory: &Inventory,
) -> Result<Duplicated, String> {
    if dir.kind == Leftover::Parked || (dir.kind == Leftover::Quarantined && !names::is_quarantined_segment(&dir.name))
    {
        return Err("it is a parked backup".into());
    }
    // A repair gives the same drawers a new segment, so a directory whose own collection is gone could serve any other.
    let owner = reports.iter().find(|collection| names::comes_from(&dir.name, collection.segment));
    let needy = |collection: &&CollectionReport| collection.status != Status::Healthy;
    match owner.map_or_else(|| reports.iter().find(needy), |owner| Some(owner).filter(needy)) {
        Some(needy) => Err(format!("{} is not healthy, and may need it; run `palacefs heal` first", needy.name)),
        None => inventory.judge(context.dir, &dir.name),
    }
}

/// Why palacefs's own directory in a healthy palace may hold the last copy of something, if it may.
/// The owner has accepted whatever had gone missing by `acknowledged`.
pub fn last_copies(context: &mut PalaceContext<'_>, acknowledged: u64) -> anyhow::Result<Option<String>> {
    let collections = catalogue::read(context.db, Mode::Inspect)?.known()?;
    let live: Vec<_> = collections.iter().map(|collection| collection.id).collect();
    if let Some(absent) = retirement::unexplained(&context.home, &live, acknowledged)?.first() {
        return Ok(Some(format!("its ledger has the collection {absent}, which the database lacks")));
    }
    let dir = context.state.path(StateDir::Replaced);
    let mut replaced = disk::names(&dir)?;
    replaced.retain(|name| super::apply::replaced_at(name).is_none_or(|since| since > acknowledged));
    let mut inventory = Inventory::default();
    for collection in &collections {
        let diagnosis = Diagnosis::make(context, collection, RepairMode::Inspect, &Default::default())?;
        Ledger::of(&context.home, collection).require_read_through(&diagnosis.evidence.ledger)?;
        let vanished = diagnosis.evidence.ledger.vanished_since(acknowledged);
        if vanished > 0 || (diagnosis.has_mass_departure() && diagnosis.evidence.ledger.changed() > acknowledged) {
            return Ok(Some(format!("its ledger has many drawers that {} has lost", collection.name)));
        }
        if !replaced.is_empty() {
            inventory.add(&diagnosis)?;
        }
    }
    let unproved = replaced.iter().find(|name| inventory.judge(&dir, name).is_err());
    Ok(unproved.map(|name| format!("the replaced index {name} has vectors that the palace lacks")))
}
