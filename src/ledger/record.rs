//! The bytes of a ledger file. `docs/formats.md` has the layout.

use std::fs::File;
use std::io;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Anchor, Place};
use crate::chroma::queue::{Change, Operation, RowKind};
use crate::chroma::vector::{Vector, to_bytes};
use crate::chroma::{CollectionId, DrawerId, SeqId, TextHash};
use crate::os::window::Window;
use crate::store::{TooNew, now};

const FORMAT: u32 = 1;
const TITLE: &[u8; 16] = b"palacefs ledger\n";
const HEADING_LEN: usize = 32;
const SYNC: &[u8; 4] = b"\xf7PFL";
/// The sync mark, the body's length and its checksum.
const FRAME_LEN: usize = 16;
/// The kind, sequence number, text hash and time that start each body.
const FIXED_LEN: usize = 25;
/// SQLite stores no longer row.
const MAX_BODY: usize = 1 << 30;
/// In place of a text hash, marks the deletion of a drawer that was found missing, among so many that it may be an accident.
pub(super) const VANISHED: TextHash = TextHash(1);
/// After this much without a record, the rest is taken for garbage or for the hole in a sparse file.
const MAX_GAP: u64 = 256 << 20;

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

#[derive(Clone, Debug)]
pub struct Record {
    kind: Kind,
    id: DrawerId,
    seq: SeqId,
    text: Option<TextHash>,
    time: u64,
    vector: Option<Vector>,
}

impl Record {
    fn new(kind: Kind, id: &DrawerId, seq: SeqId, text: Option<TextHash>, vector: Option<Vector>) -> Self {
        Self { kind, id: id.clone(), seq, text, time: now(), vector }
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

    /// Marks a deletion as one that nobody is known to have meant.
    pub fn vanished(self, vanished: bool) -> Self {
        Self { text: vanished.then_some(VANISHED), ..self }
    }

    pub fn anchor(anchor: Anchor) -> Self {
        Self::new(Kind::Anchor, &"".into(), anchor.seq, Some(TextHash(anchor.digest)), None)
    }

    /// Marks a put as doubtful.
    pub fn doubted(self, doubtful: bool) -> Self {
        Self { kind: if doubtful { Kind::Doubtful } else { self.kind }, ..self }
    }

    pub fn dated(self, time: u64) -> Self {
        Self { time, ..self }
    }

    pub(super) fn encode(&self, collection: CollectionId) -> Vec<u8> {
        let mut bytes =
            Vec::with_capacity(FRAME_LEN + FIXED_LEN + self.id.len() + self.vector.as_ref().map_or(0, |v| v.len() * 4));
        bytes.resize(FRAME_LEN, 0);
        bytes.push(self.kind as u8);
        bytes.extend([self.seq.0, self.text.map_or(0, |text| text.0), self.time].map(u64::to_le_bytes).as_flattened());
        bytes.extend(self.vector.as_deref().map(to_bytes).unwrap_or_default());
        bytes.extend(self.id.as_bytes());
        let (frame, body) = bytes.split_at_mut(FRAME_LEN);
        frame[..4].copy_from_slice(SYNC);
        frame[4..8].copy_from_slice(&(body.len() as u32).to_le_bytes());
        frame[8..].copy_from_slice(&checksum(body, collection));
        bytes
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
        Self::new(kind, &change.id, change.seq, change.text, change.operation.vector().cloned())
    }
}

/// Seeded by the collection, so that another collection's records are never taken for this one's.
fn checksum(bytes: &[u8], collection: CollectionId) -> [u8; 8] {
    let (high, low) = collection.0.as_u64_pair();
    xxh3_64_with_seed(bytes, high ^ low).to_le_bytes()
}

pub fn heading(collection: CollectionId, dimension: usize) -> Vec<u8> {
    heading_of_format(FORMAT, collection, dimension)
}

pub(super) fn heading_of_format(format: u32, collection: CollectionId, dimension: usize) -> Vec<u8> {
    let mut bytes = [&TITLE[..], &format.to_le_bytes(), &(dimension as u32).to_le_bytes()].concat();
    bytes.extend(checksum(&bytes, collection));
    bytes
}

pub enum Found<'a> {
    Record { kind: Kind, id: &'a str, seq: SeqId, text: Option<TextHash>, time: u64, place: Place },
    Damage,
}

/// Reads the records in order, and finds the next one after a damaged stretch.
pub struct Scanner<'a> {
    file: &'a File,
    len: u64,
    collection: CollectionId,
    vector_len: usize,
    window: Window,
    at: u64,
    /// Where the last thing that was whole ends.
    end: u64,
    /// What the heading says, if it is whole.
    pub stated_dimension: Option<usize>,
}

impl<'a> Scanner<'a> {
    pub fn new(file: &'a File, collection: CollectionId, dimension: usize) -> anyhow::Result<Self> {
        let len = file.metadata()?.len();
        let (vector_len, window) = (dimension * 4, Window::default());
        let mut scanner = Self { file, len, collection, vector_len, window, at: 0, end: 0, stated_dimension: None };
        let found = scanner.view(0, HEADING_LEN)?.to_vec();
        let stated = found.get(20..).and_then(<[u8]>::first_chunk).map(|word| u32::from_le_bytes(*word) as usize);
        scanner.stated_dimension = stated.filter(|stated| found == heading(collection, *stated));
        if found == heading(collection, dimension) {
            (scanner.at, scanner.end) = (HEADING_LEN as u64, HEADING_LEN as u64);
        } else if heading(collection, dimension).starts_with(&found) {
            scanner.at = len;
        } else if let Some(format) =
            found.strip_prefix(TITLE).and_then(<[u8]>::first_chunk).map(|word| u32::from_le_bytes(*word))
            && format > FORMAT
            && found.get(24..) == found.get(..24).map(|start| checksum(start, collection)).as_ref().map(|sum| &sum[..])
        {
            return Err(TooNew { what: "the ledger".into(), found: format, known: FORMAT }.into());
        }
        Ok(scanner)
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn next(&mut self) -> io::Result<Option<Found<'_>>> {
        let start = self.at;
        if start >= self.len {
            return Ok(None);
        }
        if let Some(len) = self.whole_at(start)? {
            self.at = start + (FRAME_LEN + len) as u64;
            self.end = self.at;
            let vector_len = self.vector_len;
            let body = self.view(start + FRAME_LEN as u64, len)?;
            return Ok(Some(
                decode(body, vector_len, Place(start + (FRAME_LEN + FIXED_LEN) as u64)).unwrap_or(Found::Damage),
            ));
        }
        self.at = self.resume_after(start)?;
        Ok((self.at < self.len || !self.is_torn_tail(start)?).then_some(Found::Damage))
    }

    /// The length of the body of the record at `at`, if its checksum holds.
    fn whole_at(&mut self, at: u64) -> io::Result<Option<usize>> {
        let Some(len) = self.announced(at)? else { return Ok(None) };
        let collection = self.collection;
        let bytes = self.view(at, FRAME_LEN + len)?;
        Ok((bytes.len() == FRAME_LEN + len && bytes[8..FRAME_LEN] == checksum(&bytes[FRAME_LEN..], collection))
            .then_some(len))
    }

    fn announced(&mut self, at: u64) -> io::Result<Option<usize>> {
        let len =
            self.view(at, 8)?.strip_prefix(SYNC).and_then(<[u8]>::first_chunk).map(|word| u32::from_le_bytes(*word));
        Ok(len.map(|len| len as usize).filter(|len| (FIXED_LEN..=MAX_BODY).contains(len)))
    }

    fn resume_after(&mut self, start: u64) -> io::Result<u64> {
        let mut at = start + 1;
        while at < self.len.min(start + MAX_GAP) {
            let stretch = self.view(at, 1 << 12)?;
            let found = stretch.iter().position(|&byte| byte == SYNC[0]);
            at += found.unwrap_or(stretch.len().max(1)) as u64;
            if found.is_some() {
                if self.whole_at(at)?.is_some() {
                    return Ok(at);
                }
                at += 1;
            }
        }
        Ok(self.len)
    }

    /// Whether what starts at `at` is the beginning of a record that the file ends in.
    fn is_torn_tail(&mut self, at: u64) -> io::Result<bool> {
        let left = self.len - at;
        Ok(at > 0 && (left < 8 || self.announced(at)?.is_some_and(|len| (FRAME_LEN + len) as u64 > left)))
    }

    /// `len` bytes at `at`, or fewer at the end of the file.
    fn view(&mut self, at: u64, len: usize) -> io::Result<&[u8]> {
        self.window.read(self.file, at, self.len.saturating_sub(at).min(len as u64) as usize)
    }
}

fn decode(body: &[u8], vector_len: usize, place: Place) -> Option<Found<'_>> {
    let kind = Kind::from_repr(body[0].into())?;
    let [seq, text, time] = *body[1..FIXED_LEN].as_chunks().0 else { return None };
    let [seq, text, time] = [seq, text, time].map(u64::from_le_bytes);
    let id = std::str::from_utf8(body.get(FIXED_LEN + if kind.has_vector() { vector_len } else { 0 }..)?).ok()?;
    Some(Found::Record { kind, id, seq: SeqId(seq), text: (text != 0).then_some(TextHash(text)), time, place })
}
