//! One entry in a ledger: a queue row, or a fact that a comparison has found.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::chroma::queue::{Change, Operation, RowKind};
use crate::chroma::vector::Vector;
use crate::chroma::{DrawerId, SeqId, TextHash};
use crate::store::now;

/// In place of a text hash, marks the deletion of a drawer that was found missing, among so many that it may be an accident.
pub const VANISHED: TextHash = TextHash(1);

/// A queue row that the ledger has. While the queue still has it too, none after it was purged unseen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Anchor {
    pub seq: SeqId,
    pub digest: u64,
}

impl Anchor {
    /// `None` unless it is among the rows, and all that follow it are whole.
    pub fn rows_after(self, rows: &[Change]) -> Option<&[Change]> {
        let at = rows.iter().position(|row| Self::of(row) == self)?;
        Some(&rows[at + 1..]).filter(|rest| rest.iter().all(Change::is_whole))
    }

    pub fn of(change: &Change) -> Self {
        Self { seq: change.seq, digest: change.digest }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub enum Kind {
    Add = 1,
    Update,
    Put,
    Touch,
    Delete,
    Hole,
    Anchor,
    /// A put of the best vector that could be found, which may be an outdated one.
    Doubtful,
}

impl Kind {
    /// The kind of queue row that applies in the same cases.
    pub fn row_kind(self) -> RowKind {
        match self {
            Self::Add => RowKind::Add,
            Self::Update | Self::Touch => RowKind::Update,
            Self::Delete => RowKind::Delete,
            Self::Put | Self::Hole | Self::Anchor | Self::Doubtful => RowKind::Upsert,
        }
    }

    pub fn has_vector(self) -> bool {
        matches!(self, Self::Add | Self::Update | Self::Put | Self::Doubtful)
    }
}

/// How the ledger came to know of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::FromRepr)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// From its queue row.
    Queue = 1,
    /// The drawer was like this when its history starts.
    Base,
    /// It left no queue row, and was found by comparison. Its time is that of the finding.
    Comparison,
    /// From a ledger of format 1, which has vectors alone.
    Format1,
}

/// All of a record but its vector and its body.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub kind: Kind,
    pub origin: Origin,
    /// Its body is a queue row's metadata, and not all of the drawer's fields.
    pub merges: bool,
    pub seq: SeqId,
    pub text: Option<TextHash>,
    pub time: u64,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub(super) head: Head,
    pub(super) id: DrawerId,
    pub(super) vector: Option<Vector>,
    /// `None` if the fields are not known.
    pub(super) body: Option<Arc<[u8]>>,
}

impl Record {
    fn new(kind: Kind, id: &DrawerId, seq: SeqId, text: Option<TextHash>, vector: Option<Vector>) -> Self {
        let head = Head { kind, origin: Origin::Comparison, merges: false, seq, text, time: now() };
        Self { head, id: id.clone(), vector, body: None }
    }

    pub fn put(id: &DrawerId, seq: SeqId, text: Option<TextHash>, vector: Vector) -> Self {
        Self::new(Kind::Put, id, seq, text, Some(vector))
    }

    pub fn touch(id: &DrawerId, seq: SeqId, text: Option<TextHash>) -> Self {
        Self::new(Kind::Touch, id, seq, text, None)
    }

    pub fn hole(id: &DrawerId, seq: SeqId, text: Option<TextHash>) -> Self {
        Self::new(Kind::Hole, id, seq, text, None)
    }

    pub fn delete(id: &DrawerId, seq: SeqId) -> Self {
        Self::new(Kind::Delete, id, seq, None, None)
    }

    /// Ends what is appended in one go. `None` if the queue has no row of the collection.
    pub fn anchor(anchor: Option<Anchor>) -> Self {
        let anchor = anchor.unwrap_or(Anchor { seq: SeqId(0), digest: 0 });
        Self::new(Kind::Anchor, &"".into(), anchor.seq, Some(TextHash(anchor.digest)), None)
    }

    /// A version of something that is no drawer, and has no vector.
    pub(super) fn version(name: &str, number: SeqId, body: Vec<u8>) -> Self {
        Self::put(&name.into(), number, None, Vector::default()).with_body(Some(body))
    }

    pub fn with_body(self, body: Option<Vec<u8>>) -> Self {
        Self { body: body.map(Arc::from), ..self }
    }

    /// Marks a deletion as one that nobody is known to have meant.
    pub fn vanished(mut self, vanished: bool) -> Self {
        self.head.text = vanished.then_some(VANISHED);
        self
    }

    /// Marks a put as doubtful.
    pub fn doubted(mut self, doubtful: bool) -> Self {
        self.head.kind = if doubtful { Kind::Doubtful } else { self.head.kind };
        self
    }

    pub fn dated(mut self, time: u64) -> Self {
        self.head.time = time;
        self
    }

    pub fn with_origin(mut self, origin: Origin) -> Self {
        self.head.origin = origin;
        self
    }

    /// These rows, and the anchor that ends them.
    pub fn of_rows(rows: &[Change]) -> impl Iterator<Item = std::io::Result<Self>> {
        rows.iter().map(Self::from).chain([Self::anchor(rows.last().map(Anchor::of))]).map(Ok)
    }
}

impl From<&Change> for Record {
    fn from(change: &Change) -> Self {
        let kind = match change.operation {
            Operation::Add(_) => Kind::Add,
            Operation::Update(_) => Kind::Update,
            Operation::Upsert(_) => Kind::Put,
            Operation::Touch => Kind::Touch,
            Operation::Delete => Kind::Delete,
            Operation::Unreadable => Kind::Hole,
        };
        let record = Self::new(kind, &change.id, change.seq, change.text, change.operation.vector().cloned());
        let time = change.time.unwrap_or(u64::MAX).min(record.head.time);
        let body = (kind != Kind::Delete).then(|| change.metadata.clone());
        Self { head: Head { origin: Origin::Queue, merges: true, time, ..record.head }, body, ..record }
    }
}
