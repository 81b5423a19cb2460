//! A diagnosis in words and numbers. These types are the JSON of `check` and `heal`: fields may be added, never changed.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::diagnosis::{Diagnosis, Served};
use super::embed::Sample;
use super::evidence::Origin;
use super::plan::Step;
use crate::chroma::catalogue::Collection;
use crate::chroma::integrity::Damage;
use crate::chroma::names::{self, Directory, Part};
use crate::chroma::{CollectionId, DrawerId, Flaw, SegmentId};
use crate::os::disk;

/// From best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Healthy,
    /// It could not be checked, or is in a format that palacefs does not know.
    #[default]
    Unknown,
    /// It loads, and lacks vectors.
    Incomplete,
    Damaged,
}

/// The state of a segment's files, whatever SQLite says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SegmentState {
    Healthy,
    Unflushed,
    Missing,
    Damaged,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CollectionReport {
    pub name: String,
    pub id: CollectionId,
    pub segment: SegmentId,
    pub dimension: Option<usize>,
    pub status: Status,
    pub segment_state: SegmentState,
    pub reasons: Vec<String>,
    /// Those of the reasons that a heal leaves, other than lost vectors.
    #[serde(default)]
    pub unmendable: Vec<String>,
    /// The parts of its ledger that cannot be read.
    #[serde(default)]
    pub ledger_damage: Vec<String>,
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
    /// Drawers whose vector may be that of another version.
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
        let Collection { id, segment, dimension, .. } = *collection;
        Self { name: collection.name.clone(), id, segment, dimension, ..Self::default() }
    }

    pub fn of(diagnosis: &Diagnosis, steps: &[Step]) -> Self {
        let mut report = Self { drawers: diagnosis.cases.len(), ..Self::blank(&diagnosis.collection) };
        if let Some(reason) = diagnosis.flaw.as_ref().filter(|_| diagnosis.contradicted).map(Flaw::to_string) {
            return Self { status: Status::Damaged, reasons: vec![reason.clone()], unmendable: vec![reason], ..report };
        }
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
        report.error = diagnosis.obstacle();
        if let Some(row) = diagnosis.torn.iter().find(|row| !diagnosis.is_applied(**row)) {
            let cure = "Chroma cannot go on until it is deleted from embeddings_queue";
            report.unmendable.push(format!("queue row {row} is torn, and no table has what it said; {cure}"));
            report.reasons.extend(report.unmendable.clone());
        }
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

    /// Whether it only lacks vectors of which there is no copy.
    pub fn is_beyond_help(&self) -> bool {
        self.status == Status::Incomplete && self.recoverable.is_empty()
    }

    /// Whether it is damaged, and a heal leaves nothing wrong.
    pub fn is_mendable(&self) -> bool {
        self.status == Status::Damaged && self.status_after_heal() == Status::Healthy
    }

    fn status_after_heal(&self) -> Status {
        match self.status {
            _ if !self.unmendable.is_empty() => Status::Damaged,
            _ if !self.lost.is_empty() => Status::Incomplete,
            Status::Unknown => Status::Unknown,
            _ => Status::Healthy,
        }
    }

    /// What is still wrong after a heal that has `left` some of its steps undone.
    pub fn fault_after(&self, left: &[Step]) -> Option<String> {
        if self.status != Status::Healthy && left.iter().any(|step| !step.is_bookkeeping()) {
            return Some(self.reasons.join("; "));
        }
        let lost = (!self.lost.is_empty()).then(|| format!("{} vectors have no copy anywhere", self.lost.len()));
        self.unmendable.first().cloned().or(lost)
    }
}

/// Everything that is wrong, other than missing vectors.
fn faults(diagnosis: &Diagnosis, steps: &[Step], wrong: usize) -> Vec<String> {
    if !diagnosis.is_healable() {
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
    let torn = diagnosis.torn.iter().filter(|row| diagnosis.is_applied(**row)).count();
    note(torn > 0, format!("{torn} queue rows are torn"));
    note(!diagnosis.evidence.ledger.damaged.is_empty(), "palacefs's own ledger is damaged".into());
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PalaceReport {
    pub path: String,
    pub status: Status,
    /// Why it could not be checked.
    pub error: Option<String>,
    /// What is wrong with its database, and which of that a heal leaves.
    #[serde(default)]
    pub reasons: Vec<String>,
    #[serde(default)]
    pub unmendable: Vec<String>,
    /// Files that a sync program made when two machines had changed the palace.
    #[serde(default)]
    pub conflicts: Vec<String>,
    pub collections: Vec<CollectionReport>,
    pub directories: Vec<DirectoryReport>,
}

impl PalaceReport {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_string_lossy().into_owned(), ..Self::default() }
    }

    pub fn note_damage(&mut self, damage: &Damage) {
        self.status = Status::Damaged;
        self.reasons.push(damage.to_string());
        self.unmendable.extend((!matches!(damage, Damage::Derived(_))).then(|| damage.to_string()));
    }

    /// Looks in the palace and in its segments.
    pub fn list_conflicts(&mut self, palace: &Path) -> std::io::Result<()> {
        for name in disk::names(palace)? {
            let inner = if SegmentId::parse(&name).is_some() { disk::names(&palace.join(&name))? } else { Vec::new() };
            let inner: Vec<_> = inner.iter().map(|inner| format!("{name}/{inner}")).collect();
            self.conflicts.extend([name].into_iter().chain(inner).filter(|name| names::is_sync_conflict(name)));
        }
        Ok(())
    }

    /// The status that it has apart from its collections, given these reasons.
    fn own_status(&self, reasons: &[String]) -> Status {
        match (&self.error, reasons, &self.conflicts[..]) {
            (_, [_, ..], _) => Status::Damaged,
            (Some(_), ..) => Status::Unknown,
            (None, [], [_, ..]) => Status::Incomplete,
            (None, [], []) => Status::Healthy,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some() || self.collections.iter().any(|collection| collection.error.is_some())
    }

    /// Fails with its first error, if it has one.
    pub fn require_done(&self) -> anyhow::Result<()> {
        let errors = self.collections.iter().filter_map(|collection| collection.error.as_ref());
        self.error.iter().chain(errors).next().map_or(Ok(()), |error| anyhow::bail!("{error}"))
    }

    pub fn status_after_heal(&self) -> Status {
        let collections = self.collections.iter().map(CollectionReport::status_after_heal);
        collections
            .chain(self.has_failed().then_some(Status::Unknown))
            .fold(self.own_status(&self.unmendable), Status::max)
    }

    pub fn conclude(mut self, error: Option<anyhow::Error>) -> Self {
        self.error = self.error.or(error.map(|error| format!("{error:#}")));
        let own = self.own_status(&self.reasons);
        self.status = self.collections.iter().map(|collection| collection.status).fold(own, Status::max);
        self
    }
}

/// The directories in a palace that are or were indexes. A live segment is listed as orphaned, for the caller to take out.
pub fn directories(palace: &Path) -> std::io::Result<Vec<DirectoryReport>> {
    let mut found = Vec::new();
    for name in disk::names_to_look_at(palace)?.into_iter().filter(|name| !name.starts_with('.')) {
        let dir = palace.join(&name);
        let kind = match Directory::named(name.as_ref()) {
            _ if !disk::if_found(dir.symlink_metadata())?.is_some_and(|meta| meta.is_dir()) => continue,
            Directory::Segment(_) => Leftover::Orphaned,
            Directory::Quarantined => Leftover::Quarantined,
            Directory::Parked if Part::ALL.iter().any(|part| dir.join(part.name()).exists()) => Leftover::Parked,
            Directory::Parked => continue,
        };
        found.push(DirectoryReport { bytes: disk::usage(&dir), name, kind });
    }
    Ok(found)
}
