//! A diagnosis in words and numbers. These types are the JSON of `check` and `heal`: fields may be added, never changed.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::diagnosis::{Diagnosis, Served};
use super::embed::Sample;
use super::evidence::Origin;
use super::plan::Step;
use crate::chroma::catalogue::Collection;
use crate::chroma::names::{Directory, Part};
use crate::chroma::{CollectionId, DrawerId, Flaw, SegmentId};
use crate::system::disk;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Healthy,
    /// It could not be checked, or is in a format that palacefs does not know.
    Unknown,
    /// It loads, and lacks vectors.
    Incomplete,
    Damaged,
}

/// The state of a segment's files, whatever SQLite says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SegmentState {
    Healthy,
    Unflushed,
    Missing,
    Damaged,
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CollectionReport {
    pub name: String,
    pub id: CollectionId,
    pub segment: SegmentId,
    pub dimension: Option<usize>,
    pub status: Status,
    pub segment_state: SegmentState,
    pub reasons: Vec<String>,
    pub drawers: usize,
    /// Drawers for which Chroma would hold the right vector: `in_index` plus `in_queue`.
    pub with_vector: usize,
    pub in_index: usize,
    pub in_queue: usize,
    pub in_ledger: usize,
    /// The other drawers' vectors, by where a heal finds them.
    pub recoverable: BTreeMap<Origin, usize>,
    /// Drawers whose vector has no copy anywhere.
    pub lost: Vec<DrawerId>,
    /// Drawers that changed after the only copy of their vector was written.
    pub doubtful: Vec<DrawerId>,
    pub plan: Vec<String>,
    /// Why it could not be checked or healed.
    pub error: Option<String>,
    /// Known vectors to try an embedder on. They are for `heal` alone, which takes them out before it prints.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub samples: Vec<Sample>,
}

impl CollectionReport {
    pub fn failed(collection: &Collection, error: &anyhow::Error) -> Self {
        Self { error: Some(format!("{error:#}")), ..Self::blank(collection) }
    }

    fn blank(collection: &Collection) -> Self {
        Self {
            name: collection.name.clone(),
            id: collection.id,
            segment: collection.segment,
            dimension: collection.dimension,
            status: Status::Unknown,
            segment_state: SegmentState::Unknown,
            reasons: Vec::new(),
            drawers: 0,
            with_vector: 0,
            in_index: 0,
            in_queue: 0,
            in_ledger: 0,
            recoverable: BTreeMap::new(),
            lost: Vec::new(),
            doubtful: Vec::new(),
            plan: Vec::new(),
            error: None,
            samples: Vec::new(),
        }
    }

    pub fn of(diagnosis: &Diagnosis, steps: &[Step]) -> Self {
        let mut report = Self { drawers: diagnosis.cases.len(), ..Self::blank(&diagnosis.collection) };
        if let Some(Flaw::Unknown(reason)) = &diagnosis.flaw {
            report.reasons.push(format!("unknown format, passed through: {reason}"));
            return report;
        }
        let served = |how| diagnosis.cases.iter().filter(|case| case.served == how).count();
        (report.in_index, report.in_queue) = (served(Served::FromIndex), served(Served::FromQueue));
        report.with_vector = report.in_index + report.in_queue;
        for (case, source) in diagnosis.found() {
            report.in_ledger += usize::from(case.recorded);
            if matches!(case.served, Served::Wrong | Served::Missing) {
                *report.recoverable.entry(source.origin()).or_default() += 1;
            }
            if case.finding.as_ref().is_some_and(|finding| finding.doubtful) {
                report.doubtful.push(case.drawer.id.clone());
            }
        }
        report.lost = diagnosis.lost().map(|case| case.drawer.id.clone()).collect();
        report.plan = steps.iter().map(Step::to_string).collect();
        if !report.lost.is_empty() || !report.doubtful.is_empty() {
            report.samples = super::embed::samples(diagnosis);
        }

        let missing = served(Served::Missing);
        report.segment_state = match (&diagnosis.flaw, diagnosis.index()) {
            (Some(_), _) => SegmentState::Damaged,
            (None, Some(_)) => SegmentState::Healthy,
            (None, None) if missing > 0 => SegmentState::Missing,
            (None, None) => SegmentState::Unflushed,
        };
        report.reasons = faults(diagnosis, steps, served(Served::Wrong));
        report.status = match (report.reasons.is_empty(), missing) {
            (false, _) => Status::Damaged,
            (true, 0) => Status::Healthy,
            (true, _) => Status::Incomplete,
        };
        if missing > 0 {
            report.reasons.push(format!(
                "{missing} of {} drawers have no vector in a usable index or in the queue",
                report.drawers
            ));
        } else if report.segment_state == SegmentState::Unflushed {
            report.reasons.push("Chroma has not persisted this index yet; the queue holds every vector".into());
        }
        report
    }
}

/// Everything that is wrong, other than missing vectors.
fn faults(diagnosis: &Diagnosis, steps: &[Step], wrong: usize) -> Vec<String> {
    if !diagnosis.is_treatable() {
        return Vec::new();
    }
    let (marks, numbering) = (diagnosis.marks, diagnosis.numbering);
    let mut faults = Vec::from_iter(diagnosis.flaw.as_ref().map(Flaw::to_string));
    let mut note = |holds: bool, fault: String| faults.extend(holds.then_some(fault));
    note(
        numbering.misstated,
        format!("the metadata watermark is {}, and should be {}", marks.metadata, numbering.applied),
    );
    note(
        numbering.restarted,
        "the queue's numbering started again, so Chroma ignores the writes that are in it".into(),
    );
    note(
        numbering.would_restart && !numbering.restarted,
        format!(
            "the queue ends at {}, before the last change at {}, so Chroma would drop new writes",
            marks.top, numbering.head
        ),
    );
    note(
        diagnosis.watermark().is_none() && !numbering.restarted,
        format!("the vector watermark is {}, and the last change is {}", marks.vector, numbering.head),
    );
    note(
        diagnosis.flaw.is_none() && diagnosis.watermark().is_some() && steps.last() == Some(&Step::ClearWatermark),
        format!("the vector watermark is {}, and there is no index", marks.vector),
    );
    note(wrong > 0, format!("{wrong} drawers have a vector that is not theirs"));
    note(diagnosis.ghosts > 0, format!("the index holds {} drawers that the database does not", diagnosis.ghosts));
    note(diagnosis.unreadable > 0, format!("{} queue rows cannot be read", diagnosis.unreadable));
    note(diagnosis.evidence.ledger.damaged > 0, "palacefs's own ledger is damaged".into());
    faults
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Leftover {
    Quarantined,
    Parked,
    Orphaned,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DirectoryReport {
    pub name: String,
    pub kind: Leftover,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PalaceReport {
    pub path: String,
    pub status: Status,
    /// Why it could not be checked.
    pub error: Option<String>,
    pub collections: Vec<CollectionReport>,
    pub directories: Vec<DirectoryReport>,
}

impl PalaceReport {
    pub fn new(path: &Path) -> Self {
        let path = path.to_string_lossy().into_owned();
        Self { path, status: Status::Unknown, error: None, collections: Vec::new(), directories: Vec::new() }
    }

    pub fn list_directories(&mut self, palace: &Path, collections: &[Collection]) -> anyhow::Result<()> {
        for name in disk::names(palace)?.into_iter().filter(|name| !name.starts_with('.')) {
            let dir = palace.join(&name);
            let kind = match Directory::named(name.as_ref()) {
                _ if !dir.symlink_metadata().is_ok_and(|meta| meta.is_dir()) => continue,
                Directory::Segment(segment) if collections.iter().any(|live| live.segment == segment) => continue,
                Directory::Segment(_) => Leftover::Orphaned,
                Directory::Quarantined => Leftover::Quarantined,
                Directory::Parked if Part::ALL.iter().any(|part| dir.join(part.name()).exists()) => Leftover::Parked,
                Directory::Parked => continue,
            };
            self.directories.push(DirectoryReport { bytes: disk::usage(&dir), name, kind });
        }
        Ok(())
    }

    pub fn conclude(mut self, error: Option<anyhow::Error>) -> Self {
        let own = if error.is_some() { Status::Unknown } else { Status::Healthy };
        self.status = self.collections.iter().map(|collection| collection.status).fold(own, Status::max);
        self.error = error.map(|error| format!("{error:#}"));
        self
    }
}
