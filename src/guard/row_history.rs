//! The latest queue rows of each drawer, from which to tell whether a change to it has been undone. Plain data.

use rustc_hash::FxHashMap;

use crate::chroma::queue::RowKind;
use crate::chroma::resend::{self, Entry, Head};
use crate::chroma::{DrawerId, SeqId, TextHash};

/// About 2,000 rewritten drawers of 384 dimensions. Beyond this many bytes, those changed longest ago are forgotten.
const ROOM: usize = 8 << 20;
const ROW_SIZE: usize = 200;
/// A drawer that is still wrong after this many attempts has some other cause.
const ATTEMPTS: u8 = 3;

#[derive(Default)]
pub struct RowHistory {
    /// The last row that was seen. While the queue has it, none after it has been missed.
    pub last: Option<Head>,
    drawers: FxHashMap<DrawerId, DrawerRows>,
}

/// All of a drawer's rows from some point on. The first needs no body, since it is never the one that was undone.
#[derive(Default)]
struct DrawerRows {
    rows: Vec<(Head, Option<String>)>,
    attempts: u8,
}

/// What a drawer's rows say of it.
#[derive(Clone, Copy, PartialEq)]
enum DrawerState {
    Unknown,
    Absent,
    Present(Option<SeqId>, Option<TextHash>),
}

impl DrawerState {
    fn after(self, row: &Head) -> Self {
        match (row.row_kind, self) {
            (None, _) => Self::Unknown,
            (Some(RowKind::Delete), _) => Self::Absent,
            (Some(RowKind::Add), Self::Unknown) => Self::Present(None, None),
            (Some(kind), _) if !kind.applies(matches!(self, Self::Present(..))) => self,
            (_, Self::Present(_, text)) => Self::Present(Some(row.seq), row.text.or(text)),
            _ => Self::Present(Some(row.seq), row.text),
        }
    }
}

impl DrawerRows {
    fn state(&self, rows: usize) -> DrawerState {
        self.rows[..rows].iter().fold(DrawerState::Unknown, |state, (head, _)| state.after(head))
    }

    /// The rows to send again, if the database has the drawer as an earlier row left it and not as the last one did.
    fn undone(&self, found: Option<Entry>) -> Option<Vec<&str>> {
        let latest = |fits: &dyn Fn(&Head) -> bool| self.rows.iter().rposition(|(head, _)| fits(head));
        let repeated = match (self.state(self.rows.len()), found) {
            (DrawerState::Present(..), None) => latest(&|row| row.row_kind == Some(RowKind::Delete)),
            (DrawerState::Present(_, Some(wanted)), Some((_, Some(text)))) if text != wanted => {
                latest(&|row| row.text == Some(text))
            }
            (DrawerState::Present(Some(wanted), _), Some((seq, _))) if seq < wanted => latest(&|row| row.seq == seq),
            (DrawerState::Absent, Some((seq, _))) => latest(&|row| row.seq == seq),
            _ => None,
        }?;
        // What an add or an update does depends on whether the drawer exists, and the index still has it.
        let start = (self.state(repeated + 1) == DrawerState::Absent).then_some(Some(resend::DELETE));
        start.into_iter().chain(self.rows[repeated + 1..].iter().map(|(_, body)| body.as_deref())).collect()
    }

    fn last_seq(&self) -> SeqId {
        self.rows.last().map(|(head, _)| head.seq).unwrap_or_default()
    }

    fn size(&self) -> usize {
        self.rows.len() * ROW_SIZE + self.rows.iter().skip(1).map(|(head, _)| head.size).sum::<usize>()
    }
}

impl RowHistory {
    /// The drawers that have changed more than once.
    pub fn rewritten(&self) -> Vec<&DrawerId> {
        self.drawers.iter().filter(|(_, drawer)| drawer.rows.len() > 1).map(|(id, _)| id).collect()
    }

    /// Takes the queue's rows from the last one seen on, and returns those whose bodies it needs.
    pub fn follow(&mut self, heads: Vec<Head>) -> Vec<(DrawerId, SeqId)> {
        let continues = self.last.is_some() && heads.first() == self.last.as_ref();
        if !continues {
            self.drawers.clear();
        }
        self.last = heads.last().cloned();
        let mut needed = Vec::new();
        for head in heads.into_iter().skip(continues.into()) {
            let drawer = self.drawers.entry(head.id.clone()).or_default();
            needed.extend((!drawer.rows.is_empty()).then(|| (head.id.clone(), head.seq)));
            drawer.rows.push((head, None));
        }
        self.make_room();
        needed.retain(|(id, _)| self.drawers.contains_key(id));
        needed
    }

    fn make_room(&mut self) {
        if self.drawers.values().map(DrawerRows::size).sum::<usize>() <= ROOM {
            return;
        }
        let mut sizes: Vec<_> = self.drawers.values().map(|drawer| (drawer.last_seq(), drawer.size())).collect();
        sizes.sort_unstable();
        let mut kept = 0;
        let first_lost = sizes.into_iter().rfind(|(_, size)| {
            kept += size;
            kept > ROOM / 8 * 7
        });
        self.drawers.retain(|_, drawer| Some(drawer.last_seq()) > first_lost.map(|(seq, _)| seq));
    }

    pub fn give_body(&mut self, id: &str, seq: SeqId, body: String) {
        let rows = self.drawers.get_mut(id).map(|drawer| &mut drawer.rows[..]).unwrap_or_default();
        if let Ok(at) = rows.binary_search_by_key(&seq, |(head, _)| head.seq) {
            rows[at].1 = Some(body);
        }
    }

    /// Whether Chroma has yet to apply a drawer's last row, so that nothing can be said of it.
    pub fn is_waiting(&self, id: &str, waiting_from: SeqId) -> bool {
        self.drawers.get(id).is_some_and(|drawer| drawer.last_seq() >= waiting_from)
    }

    /// The rows that would redo what has been undone, given the drawer's entry in the database.
    pub fn undone(&self, id: &str, found: Option<Entry>) -> Option<Vec<&str>> {
        self.drawers.get(id).filter(|drawer| drawer.attempts < ATTEMPTS)?.undone(found)
    }

    pub fn count_attempt(&mut self, id: &str) {
        self.drawers.get_mut(id).into_iter().for_each(|drawer| drawer.attempts += 1);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn head(seq: u64, row_kind: RowKind, text: Option<u64>) -> Head {
        Head { seq: SeqId(seq), id: "d".into(), row_kind: Some(row_kind), text: text.map(TextHash), size: 4000 }
    }

    /// What Chroma's metadata segment does with a row.
    fn apply(entry: Option<Entry>, row: &Head) -> Option<Entry> {
        match (row.row_kind?, entry) {
            (RowKind::Delete, _) | (RowKind::Update, None) => None,
            (RowKind::Add, Some(_)) => entry,
            _ => Some((row.seq, row.text.or(entry.and_then(|(_, text)| text)))),
        }
    }

    fn following(rows: &[Head]) -> RowHistory {
        let mut row_history = RowHistory::default();
        for (id, seq) in row_history.follow(rows.to_vec()) {
            row_history.give_body(&id, seq, seq.to_string());
        }
        row_history
    }

    /// Every add and upsert has a text of its own.
    fn rows() -> impl Strategy<Value = Vec<Head>> {
        let row_kind = prop::sample::select(&[RowKind::Add, RowKind::Update, RowKind::Upsert, RowKind::Delete][..]);
        prop::collection::vec((row_kind, any::<bool>()), 1..7).prop_map(|rows| {
            let text = |seq, row_kind, has| {
                (row_kind != RowKind::Delete && (row_kind != RowKind::Update || has)).then_some(seq)
            };
            (10..).zip(rows).map(|(seq, (row_kind, has))| head(seq, row_kind, text(seq, row_kind, has))).collect()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, ..crate::seeded() })]

        #[test]
        fn rows_applied_once_leave_nothing_to_redo(rows in rows(), existed: bool) {
            let entry = rows.iter().fold(existed.then_some((SeqId(1), Some(TextHash(1)))), apply);
            prop_assert_eq!(following(&rows).undone("d", entry).is_some(), false);
        }

        #[test]
        fn a_row_applied_again_late_is_made_good(mut rows in rows(), late: prop::sample::Index) {
            rows.insert(0, head(9, RowKind::Upsert, Some(9)));
            let right = rows.iter().fold(None, apply);
            let (row_history, wrong) = (following(&rows), apply(right, late.get(&rows)));
            let row = |body: &str| body.parse().map_or(head(99, RowKind::Delete, None), |seq: usize| rows[seq - 9].clone());
            let resent: Vec<_> = row_history.undone("d", wrong).unwrap_or_default().into_iter().map(row).collect();
            let text = |entry: Option<Entry>| entry.map(|(_, text)| text);
            prop_assert_eq!(text(resent.iter().fold(wrong, apply)), text(right));
            // The index never saw the late row.
            prop_assert_eq!(text(resent.iter().fold(right, apply)), text(right));
        }
    }

    #[test]
    fn a_gap_in_the_rows_forgets_everything_before_it() {
        let mut row_history = following(&[head(1, RowKind::Delete, None), head(2, RowKind::Add, Some(2))]);
        assert_eq!(row_history.undone("d", None), Some(vec![resend::DELETE, "2"]));
        row_history.follow(vec![Head { id: "other".into(), ..head(4, RowKind::Add, None) }]);
        assert_eq!(row_history.undone("d", None), None);
    }

    #[test]
    fn only_the_latest_drawers_are_kept() {
        let row = |seq: u64| Head { id: (seq / 2).to_string().into(), ..head(seq, RowKind::Upsert, None) };
        let row_history = following(&Vec::from_iter((0..10_000).map(row)));
        let oldest = row_history.rewritten().iter().map(|id| id.parse::<usize>().unwrap()).min().unwrap();
        assert_eq!((oldest, row_history.rewritten().len()), (3332, 1668));
    }
}
