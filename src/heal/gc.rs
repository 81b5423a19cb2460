//! Which leftover directories can go. One goes only when the palace is proved not to need it.

use std::path::Path;

use super::report::{CollectionReport, DirectoryReport, Leftover, PalaceReport, Status};
use crate::chroma::names::{self, Part};
use crate::system::disk;

/// Why a directory must stay, if it must. `files` are the names in it.
fn objection(report: &PalaceReport, dir: &DirectoryReport, files: &[String]) -> Option<String> {
    if dir.kind == Leftover::Parked || (dir.kind == Leftover::Quarantined && !names::is_quarantined_segment(&dir.name))
    {
        return Some("it is a parked backup".into());
    }
    if let Some(stray) = files.iter().find(|name| Part::named(name.as_ref()).is_none()) {
        return Some(format!("it holds {stray}, which is no part of an index"));
    }
    // The proof is that Chroma already has every vector that could be in there. A repair gives the same drawers a new
    // segment, so a directory whose own collection is gone could serve any other.
    let owner = report.collections.iter().find(|collection| names::origin(&dir.name) == Some(collection.segment));
    let needy = |collection: &&CollectionReport| collection.status != Status::Healthy;
    let needy = owner.map_or_else(|| report.collections.iter().find(needy), |owner| Some(owner).filter(needy))?;
    Some(format!("{} is not healthy, and may need it; run `palacefs heal` first", needy.name))
}

/// Each leftover directory of a palace that has just been checked, with the reason to keep it if there is one.
pub fn sort<'a>(palace: &Path, report: &'a PalaceReport) -> Vec<(&'a DirectoryReport, Option<String>)> {
    let judge = |dir: &DirectoryReport| match disk::names(&palace.join(&dir.name)) {
        Ok(files) => objection(report, dir, &files),
        Err(error) => Some(format!("it cannot be read: {error}")),
    };
    report.directories.iter().map(|dir| (dir, judge(dir))).collect()
}
