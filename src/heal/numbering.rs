//! Whether the queue's numbering and the metadata segment's watermark still fit each other.
//!
//! A row's number is a plain rowid: when the queue empties it starts again at 1, below the watermarks, and Chroma
//! acknowledges writes that it never applies. A watermark that is too high does the same.

use rustc_hash::FxHashMap;

use crate::chroma::queue::{Contents, Drawer};
use crate::chroma::watermark::Watermark;
use crate::chroma::{SeqId, texts_agree};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Numbering {
    /// The rows up to here are in the `embeddings` table; the rest are acknowledged and waiting.
    pub applied: SeqId,
    /// The collection's last change, applied or not.
    pub head: SeqId,
    /// The metadata watermark is not `applied` in a form that Chroma can read.
    pub misstated: bool,
    /// The collection's rows were written after the numbering had started again.
    pub restarted: bool,
    /// The next row would get a number that has been used.
    pub would_restart: bool,
}

pub fn judge(contents: &Contents) -> Numbering {
    let newest_drawer = contents.drawers.iter().filter_map(|drawer| drawer.seq).max().unwrap_or_default();
    let last_row = contents.changes.last().map(|change| change.seq);
    let applied = match contents.marks.metadata {
        Watermark::Absent => SeqId(0),
        Watermark::Poisoned => newest_drawer,
        // Chroma never purges the row at the watermark, so a watermark past a queue that is otherwise whole is false.
        Watermark::Sane(seq) | Watermark::Mistyped(seq)
            if last_row.is_some_and(|last| (newest_drawer..seq).contains(&last)) =>
        {
            newest_drawer
        }
        Watermark::Sane(seq) | Watermark::Mistyped(seq) => seq,
    };
    let head = applied.max(newest_drawer).max(last_row.unwrap_or_default());
    Numbering {
        applied,
        head,
        misstated: contents.marks.metadata.usable() != Some(applied),
        restarted: restarted(contents, newest_drawer),
        would_restart: contents.marks.top < head,
    }
}

/// A drawer carries the number of its last change. A row with that number and another drawer or text is a reuse.
fn restarted(contents: &Contents, newest_drawer: SeqId) -> bool {
    // A row without an id is palacefs's own, and only holds a number.
    let rows: Vec<_> = contents.changes.iter().filter(|change| !change.id.is_empty()).collect();
    let (Some(first), Some(last)) = (rows.first(), rows.last()) else { return false };
    let mut by_seq: FxHashMap<u64, Vec<&Drawer>> = FxHashMap::default();
    for (drawer, seq) in contents.drawers.iter().filter_map(|drawer| Some((drawer, drawer.seq?))) {
        if (first.seq..=last.seq).contains(&seq) {
            by_seq.entry(seq.0).or_default().push(drawer);
        }
    }
    let mut confirmed = false;
    for row in &rows {
        let Some(drawers) = by_seq.get(&row.seq.0) else { continue };
        if !drawers.iter().any(|drawer| drawer.id == row.id && texts_agree(drawer.text, row.text)) {
            return true;
        }
        confirmed = true;
    }
    // Every drawer that had one of these numbers has changed since, so none can contradict them.
    !confirmed && contents.marks.bottom == SeqId(1) && last.seq < newest_drawer
}
