//! What to do about a diagnosis.

use super::Sharing;
use super::diagnosis::{Diagnosis, Served};
use crate::chroma::SeqId;
use crate::chroma::watermark::Watermark;
use crate::index::generation::worth_rebuilding;

/// In the order in which they are done.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Step {
    #[display("set the metadata watermark to {_0}")]
    SetMetadataWatermark(SeqId),
    #[display("renumber the queued writes above {above}, so that Chroma applies them")]
    RenumberRows { above: SeqId },
    #[display("make the queue's numbering go on after {after}")]
    ContinueNumbering { after: SeqId },
    #[display("mend the torn rows in the queue, whose changes the tables have")]
    MendTornRows { up_to: SeqId },
    #[display("bring the ledger up to date for {drawers} drawers")]
    Record { drawers: usize },
    #[display("rebuild the ledger")]
    RewriteLedger,
    /// A graft or a rebuild, as [`crate::index::generation::next`] chooses. The text says which.
    ReplaceIndex(String),
    #[display("write the dimensionality into the pickle")]
    SetDimensionality,
    #[display("set the vector watermark to {_0}")]
    SetWatermark(SeqId),
    #[display("clear the vector watermark")]
    ClearWatermark,
}

pub fn plan(diagnosis: &Diagnosis) -> Vec<Step> {
    if diagnosis.is_healable() {
        [numbering(diagnosis), ledger(diagnosis), index(diagnosis)].concat()
    } else {
        Vec::new()
    }
}

/// The steps that move or change queue rows, after which the diagnosis must be made again.
pub fn numbering(diagnosis: &Diagnosis) -> Vec<Step> {
    let numbering = diagnosis.numbering;
    let mut steps = Vec::from_iter(numbering.misstated.then_some(Step::SetMetadataWatermark(numbering.applied)));
    if numbering.restarted {
        steps.push(Step::RenumberRows { above: numbering.head });
    } else if numbering.would_restart {
        steps.push(Step::ContinueNumbering { after: numbering.head });
    }
    let has_torn = diagnosis.torn.iter().any(|seq| diagnosis.is_applied(*seq));
    steps.extend(has_torn.then_some(Step::MendTornRows { up_to: numbering.applied }));
    steps
}

fn ledger(diagnosis: &Diagnosis) -> Vec<Step> {
    let ledger = &diagnosis.evidence.ledger;
    if !ledger.damaged.is_empty() {
        return vec![Step::RewriteLedger];
    }
    let drawers =
        diagnosis.cases.iter().filter(|case| !case.recorded || !case.described).count() + diagnosis.departed.len();
    Vec::from_iter(
        (drawers > 0 || !ledger.has_base || ledger.anchor != diagnosis.anchor).then_some(Step::Record { drawers }),
    )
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
    let in_place = diagnosis.sharing == Sharing::Exclusive;
    let name_dimension = (in_place && index.metadata.ids.dimensionality.is_none()).then_some(Step::SetDimensionality);
    if !amiss && watermark.is_some() {
        return Vec::from_iter(name_dimension);
    }
    let (vectors, removals) = (diagnosis.unindexed().count(), diagnosis.removals().count());
    let change = match vectors + removals {
        0 if in_place => name_dimension,
        // A process that has loaded it goes by the false watermark until it loads another.
        0 => Some(Step::ReplaceIndex("copy the index".into())),
        edits if worth_rebuilding(index, edits) => return rebuild(diagnosis, found),
        _ => Some(Step::ReplaceIndex(format!("put {vectors} vectors into the index and remove {removals}"))),
    };
    change.into_iter().chain([Step::SetWatermark(diagnosis.numbering.head)]).collect()
}

fn rebuild(diagnosis: &Diagnosis, vectors: usize) -> Vec<Step> {
    let (replacement, watermark) = match vectors {
        0 => ("set the index aside".into(), Step::ClearWatermark),
        _ => (format!("rebuild the index from {vectors} vectors"), Step::SetWatermark(diagnosis.numbering.head)),
    };
    vec![Step::ReplaceIndex(replacement), watermark]
}

impl Step {
    /// Whether it touches only palacefs's own files.
    pub fn is_bookkeeping(&self) -> bool {
        matches!(self, Self::Record { .. } | Self::RewriteLedger)
    }
}
