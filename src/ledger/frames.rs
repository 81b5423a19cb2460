//! The bytes of a ledger file: a heading, and then frames. `docs/formats.md` has the layout.
//!
//! A frame of format 2 is a batch of records. Their heads can be read and checked without their vectors and bodies,
//! which follow as its payload. A frame of format 1 is one record with no body, and is still read wherever it stands.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::record::{Head, Kind, Origin, Record};
use crate::chroma::vector::to_bytes;
use crate::chroma::{CollectionId, SeqId, TextHash};
use crate::os::file::FileAt;
use crate::os::window::Window;
use crate::store::TooNew;

pub const FORMAT: u32 = 2;
pub const HEADING_LEN: usize = 32;
const TITLE: &[u8; 16] = b"palacefs ledger\n";
const SYNC: &[u8; 4] = b"\xf7PFL";
/// The sync mark, and the length and checksum of what follows.
const PREFIX_LEN: usize = 16;
/// A kind and three numbers start each frame, and each head in a batch.
const FIXED_LEN: usize = 25;
const BATCH: u8 = 9;
/// Beside the origin in a head's flags.
const MERGES: u8 = 0x80;
const NO_BODY: u32 = u32::MAX;
/// A batch is compressed, read and lost as one. It ends at this many records or bytes.
const BATCH_RECORDS: usize = 128;
const BATCH_BYTES: usize = 256 << 10;
/// SQLite stores no longer row.
const MAX_LEN: usize = 1 << 30;
/// After this much without a frame, the rest is taken for garbage or for the hole in a sparse file.
const MAX_GAP: u64 = 256 << 20;

/// Where in the file a vector lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(pub(super) u64);

/// Where a body lies: its batch's compressed bodies in the file, and its own place among them once they are expanded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BodyPlace {
    pub packed_at: u64,
    packed_len: u32,
    at: u32,
    len: u32,
}

impl BodyPlace {
    pub fn expand(&self, file: &File) -> io::Result<Vec<u8>> {
        let (mut packed, mut bodies) = (vec![0; self.packed_len as usize], Vec::new());
        file.read_exact_at(&mut packed, self.packed_at)?;
        zstd::Decoder::with_buffer(&packed[..])?.take(2 * MAX_LEN as u64).read_to_end(&mut bodies).map(|_| bodies)
    }

    pub fn within<'a>(&self, bodies: &'a [u8]) -> io::Result<&'a [u8]> {
        bodies
            .get(self.at as usize..)
            .and_then(|rest| rest.get(..self.len as usize))
            .ok_or(io::ErrorKind::InvalidData.into())
    }
}

/// Seeded by the collection, so that another collection's frames are never taken for this one's.
fn checksum(bytes: &[u8], collection: CollectionId) -> u64 {
    let (high, low) = collection.0.as_u64_pair();
    xxh3_64_with_seed(bytes, high ^ low)
}

pub fn heading(format: u32, collection: CollectionId, dimension: usize) -> Vec<u8> {
    let mut bytes = [&TITLE[..], &format.to_le_bytes(), &(dimension as u32).to_le_bytes()].concat();
    bytes.extend(checksum(&bytes, collection).to_le_bytes());
    bytes
}

fn fixed(kind: u8, numbers: [u64; 3]) -> Vec<u8> {
    [&[kind], numbers.map(u64::to_le_bytes).as_flattened()].concat()
}

fn split_fixed(bytes: &[u8]) -> Option<(u8, [u64; 3], &[u8])> {
    let ([kind, numbers @ ..], rest) = bytes.split_first_chunk::<FIXED_LEN>()?;
    let numbers: [[u8; 8]; 3] = numbers.as_chunks().0.try_into().ok()?;
    Some((*kind, numbers.map(u64::from_le_bytes), rest))
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().map(|word| u32::from_le_bytes(*word))
}

pub fn write(
    out: &mut impl Write,
    collection: CollectionId,
    records: impl Iterator<Item = io::Result<Record>>,
) -> io::Result<()> {
    let (mut records, mut compressor) = (records.peekable(), zstd::bulk::Compressor::new(3)?);
    while records.peek().is_some() {
        let (mut heads, mut payload, mut bodies) = (Vec::new(), Vec::new(), Vec::new());
        for record in records.by_ref().take(BATCH_RECORDS) {
            let Record { head: Head { kind, origin, merges, seq, text, time }, id, vector, body } = record?;
            heads.extend(fixed(kind as u8, [seq.0, text.map_or(0, |text| text.0), time]));
            heads.push(origin as u8 | if merges { MERGES } else { 0 });
            heads.extend(
                [body.as_ref().map_or(NO_BODY, |body| body.len() as u32), id.len() as u32]
                    .map(u32::to_le_bytes)
                    .as_flattened(),
            );
            heads.extend(id.as_bytes());
            payload.extend(vector.as_deref().map(to_bytes).unwrap_or_default());
            bodies.extend(body.as_deref().unwrap_or_default());
            if heads.len() + payload.len() + bodies.len() >= BATCH_BYTES {
                break;
            }
        }
        let vectors_len = payload.len() as u64;
        payload.extend(compressor.compress(&bodies)?);
        let frame = [fixed(BATCH, [payload.len() as u64, checksum(&payload, collection), vectors_len]), heads].concat();
        if frame.len().max(payload.len()) > MAX_LEN {
            return Err(io::Error::other("a drawer is larger than 1 GiB"));
        }
        let (len, sum) = ((frame.len() as u32).to_le_bytes(), checksum(&frame, collection).to_le_bytes());
        [SYNC, &len, &sum[..], &frame, &payload].iter().try_for_each(|bytes| out.write_all(bytes))?;
    }
    Ok(())
}

/// A record as it lies in the file.
pub struct Entry<'a> {
    pub head: Head,
    pub id: &'a str,
    /// `None` if its batch's payload is damaged, and for a kind that has none.
    pub vector: Option<Place>,
    pub body: Option<BodyPlace>,
}

pub enum Found<'a> {
    Entry(Entry<'a>),
    Damage(Range<u64>),
}

/// Reads the frames in order, and finds the next one after a damaged stretch.
pub struct Scanner<'a> {
    file: &'a File,
    len: u64,
    collection: CollectionId,
    window: Window,
    /// What the heading says, if it is whole.
    pub stated_dimension: Option<usize>,
}

impl<'a> Scanner<'a> {
    pub fn new(file: &'a File, len: u64, collection: CollectionId) -> anyhow::Result<Self> {
        let mut scanner = Self { file, len, collection, window: Window::default(), stated_dimension: None };
        let found = scanner.view(0, HEADING_LEN)?;
        if let Some((format, dimension)) = word(found, 16).zip(word(found, 20))
            && found == heading(format, collection, dimension as usize)
        {
            anyhow::ensure!(format <= FORMAT, TooNew { what: "the ledger".into(), found: format, known: FORMAT });
            scanner.stated_dimension = Some(dimension as usize);
        }
        Ok(scanner)
    }

    /// Hands `visit` all that it finds from the frame at `from` on, and returns where the last whole frame ends. Only
    /// the payloads of batches with an id that `is_needed` are read and checked.
    pub fn scan(
        &mut self,
        from: u64,
        dimension: usize,
        is_needed: &dyn Fn(&str) -> bool,
        visit: &mut dyn FnMut(Found<'_>),
    ) -> io::Result<u64> {
        let mut at = if self.stated_dimension.is_some() { from.max(HEADING_LEN as u64) } else { 0 };
        let (mut end, collection) = (at, self.collection);
        let start = self.view(0, HEADING_LEN)?;
        if at == 0 && (1..=FORMAT).any(|format| heading(format, collection, dimension).starts_with(start)) {
            return Ok(0);
        }
        while at < self.len {
            let Some(frame) = self.whole_at(at)? else {
                let next = self.resume_after(at)?;
                if next < self.len || !self.is_torn_tail(at)? {
                    visit(Found::Damage(at..next));
                }
                at = next;
                continue;
            };
            let (start, payload_at) = (at, at + (PREFIX_LEN + frame.len()) as u64);
            let Some((entries, payload_len, sum)) = decode(&frame, dimension * 4, payload_at) else {
                at = payload_at;
                visit(Found::Damage(start..at));
                continue;
            };
            at = payload_at + payload_len as u64;
            if at > self.len {
                break;
            }
            let is_checked = payload_len > 0 && entries.iter().any(|entry| is_needed(entry.id));
            let is_damaged = is_checked && checksum(self.view(payload_at, payload_len)?, collection) != sum;
            for entry in entries {
                visit(Found::Entry(if is_damaged { Entry { vector: None, body: None, ..entry } } else { entry }));
            }
            if is_damaged {
                visit(Found::Damage(payload_at..at));
            }
            end = at;
        }
        Ok(end)
    }

    /// What follows the prefix of the frame at `at`, if its checksum holds.
    fn whole_at(&mut self, at: u64) -> io::Result<Option<Vec<u8>>> {
        let Some(len) = self.announced(at)? else { return Ok(None) };
        let collection = self.collection;
        let (prefix, frame) = self.view(at, PREFIX_LEN + len)?.split_at_checked(PREFIX_LEN).unwrap_or_default();
        Ok((frame.len() == len && prefix[8..] == checksum(frame, collection).to_le_bytes()).then(|| frame.to_vec()))
    }

    fn announced(&mut self, at: u64) -> io::Result<Option<usize>> {
        let len = self.view(at, 8)?.strip_prefix(SYNC).and_then(|rest| word(rest, 0));
        Ok(len.map(|len| len as usize).filter(|len| (FIXED_LEN..=MAX_LEN).contains(len)))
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

    /// Whether what starts at `at` is the beginning of a frame that the file ends in.
    fn is_torn_tail(&mut self, at: u64) -> io::Result<bool> {
        let left = self.len - at;
        Ok(at > 0 && (left < 8 || self.announced(at)?.is_some_and(|len| (PREFIX_LEN + len) as u64 > left)))
    }

    /// `len` bytes at `at`, or fewer at the end of the file.
    fn view(&mut self, at: u64, len: usize) -> io::Result<&[u8]> {
        self.window.read(self.file, at, self.len.saturating_sub(at).min(len as u64) as usize)
    }
}

fn head(kind: u8, [seq, text, time]: [u64; 3], flags: u8) -> Option<Head> {
    let (kind, origin) = (Kind::from_repr(kind.into())?, Origin::from_repr((flags & !MERGES).into())?);
    Some(Head {
        kind,
        origin,
        merges: flags & MERGES != 0,
        seq: SeqId(seq),
        text: (text != 0).then_some(TextHash(text)),
        time,
    })
}

/// The records of a frame that ends at `end`, and the length and checksum of the payload that starts there.
fn decode(frame: &[u8], vector_len: usize, end: u64) -> Option<(Vec<Entry<'_>>, usize, u64)> {
    let (kind, numbers, mut rest) = split_fixed(frame)?;
    if kind != BATCH {
        let head = head(kind, numbers, Origin::Format1 as u8)?;
        let vector = head.kind.has_vector().then(|| Place(end - rest.len() as u64));
        let id = str::from_utf8(rest.get(vector.map_or(0, |_| vector_len)..)?).ok()?;
        return Some((vec![Entry { head, id, vector, body: None }], 0, 0));
    }
    let [payload_len, sum, vectors_len] = numbers;
    let packed_len = payload_len.checked_sub(vectors_len).filter(|_| payload_len <= MAX_LEN as u64)? as u32;
    let (mut entries, mut vector_at, mut body_at) = (Vec::new(), end, 0u32);
    while !rest.is_empty() {
        let (kind, numbers, more) = split_fixed(rest)?;
        let (head, len) = (head(kind, numbers, *more.first()?)?, word(more, 1)?);
        let id_len = word(more, 5)? as usize;
        let (id, more) = more[9..].split_at_checked(id_len)?;
        let vector = head.kind.has_vector().then_some(Place(vector_at));
        let body = (len != NO_BODY).then_some(BodyPlace { packed_at: end + vectors_len, packed_len, at: body_at, len });
        entries.push(Entry { head, id: str::from_utf8(id).ok()?, vector, body });
        vector_at += vector.map_or(0, |_| vector_len as u64);
        (body_at, rest) = (body_at.checked_add(body.map_or(0, |body| body.len))?, more);
    }
    (vector_at == end + vectors_len).then_some((entries, payload_len as usize, sum))
}
