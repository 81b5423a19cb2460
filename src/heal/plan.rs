//! What to do about a diagnosis.

use std::fmt;

use super::diagnosis::{Diagnosis, Served};
use crate::chroma::SeqId;
use crate::chroma::watermark::Watermark;
use crate::index::worth_rebuilding;

/// In the order in which they are done.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    SetMetadataWatermark(SeqId),
    RenumberRows { above: SeqId },
    ContinueNumbering { after: SeqId },
    MendTornRows { up_to: SeqId },
    Record { drawers: usize },
    RewriteLedger,
    Rebuild { vectors: usize },
    Graft { vectors: usize, removals: usize },
    SetDimensionality,
    SetWatermark(SeqId),
    ClearWatermark,
}

pub fn plan(diagnosis: &Diagnosis) -> Vec<Step> {
    if !diagnosis.is_healable() {
        return Vec::new();
    }
    [numbering(diagnosis), ledger(diagnosis), index(diagnosis)].concat()
}

fn numbering(diagnosis: &Diagnosis) -> Vec<Step> {
    let numbering = diagnosis.numbering;
    let mut steps = Vec::from_iter(numbering.misstated.then_some(Step::SetMetadataWatermark(numbering.applied)));
    if numbering.restarted {
        steps.push(Step::RenumberRows { above: numbering.head });
    } else if numbering.would_restart {
        steps.push(Step::ContinueNumbering { after: numbering.head });
    }
    steps.extend(
        diagnosis
            .torn
            .iter()
            .any(|seq| diagnosis.is_applied(*seq))
            .then_some(Step::MendTornRows { up_to: numbering.applied }),
    );
    steps
}

fn ledger(diagnosis: &Diagnosis) -> Vec<Step> {
    let ledger = &diagnosis.evidence.ledger;
    if ledger.damaged > 0 {
        return vec![Step::RewriteLedger];
    }
    let drawers = diagnosis.cases.iter().filter(|case| !case.recorded).count() + diagnosis.departed.len();
    Vec::from_iter((drawers > 0 || ledger.anchor != diagnosis.anchor).then_some(Step::Record { drawers }))
}

fn index(diagnosis: &Diagnosis) -> Vec<Step> {
    let amiss = diagnosis.flaw.is_some()
        || diagnosis.ghosts > 0
        || diagnosis.unreadable > 0
        || diagnosis.cases.iter().any(|case| {
            (case.served == Served::Wrong && !case.stays) || (case.served == Served::Missing && case.finding.is_some())
        });
    let (watermark, found) = (diagnosis.watermark(), diagnosis.members().count());
    let Some(index) = diagnosis.index() else {
        let overclaims = watermark.is_none_or(|claimed| diagnosis.cases.iter().any(|case| case.drawer.seq <= claimed));
        let clear = (overclaims && diagnosis.marks.vector != Watermark::Absent).then_some(Step::ClearWatermark);
        // Unless something is amiss the queue has every vector, and Chroma builds the index itself.
        return if amiss { rebuild(diagnosis, found) } else { Vec::from_iter(clear) };
    };
    let name_dimension = index.metadata.ids.dimensionality.is_none().then_some(Step::SetDimensionality);
    if !amiss && watermark.is_some() {
        return Vec::from_iter(name_dimension);
    }
    let (vectors, removals) =
        (diagnosis.found().filter(|(case, _)| !case.indexed).count(), diagnosis.removals().count());
    let change = match vectors + removals {
        0 => name_dimension,
        edits if worth_rebuilding(index.metadata.ids.labels.len(), edits) => return rebuild(diagnosis, found),
        _ => Some(Step::Graft { vectors, removals }),
    };
    change.into_iter().chain([Step::SetWatermark(diagnosis.numbering.head)]).collect()
}

fn rebuild(diagnosis: &Diagnosis, vectors: usize) -> Vec<Step> {
    let watermark = if vectors == 0 { Step::ClearWatermark } else { Step::SetWatermark(diagnosis.numbering.head) };
    vec![Step::Rebuild { vectors }, watermark]
}

impl Step {
    pub fn is_renumbering(&self) -> bool {
        matches!(
            self,
            Self::SetMetadataWatermark(_)
                | Self::RenumberRows { .. }
                | Self::ContinueNumbering { .. }
                | Self::MendTornRows { .. }
        )
    }

    /// Whether it touches only palacefs's own files.
    pub fn is_bookkeeping(&self) -> bool {
        matches!(self, Self::Record { .. } | Self::RewriteLedger)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SetMetadataWatermark(seq) => write!(f, "set the metadata watermark to {seq}"),
            Self::RenumberRows { above } => {
                write!(f, "renumber the queued writes above {above}, so that Chroma applies them")
            }
            Self::ContinueNumbering { after } => write!(f, "make the queue's numbering go on after {after}"),
            Self::MendTornRows { .. } => f.write_str("mend the torn rows in the queue, whose changes the tables have"),
            Self::Record { drawers } => write!(f, "bring the ledger up to date for {drawers} drawers"),
            Self::RewriteLedger => f.write_str("rebuild the ledger"),
            Self::Rebuild { vectors: 0 } => f.write_str("set the index aside"),
            Self::Rebuild { vectors } => write!(f, "rebuild the index from {vectors} vectors"),
            Self::Graft { vectors, removals } => {
                write!(f, "put {vectors} vectors into the index and remove {removals}")
            }
            Self::SetDimensionality => f.write_str("write the dimensionality into the pickle"),
            Self::SetWatermark(seq) => write!(f, "set the vector watermark to {seq}"),
            Self::ClearWatermark => f.write_str("clear the vector watermark"),
        }
    }
}
