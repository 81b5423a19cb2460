//! A ledger as read: every drawer's versions, oldest first. The vectors and the fields stay on disk until they are asked for.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::frames::{BodyPlace, Entry, Place};
use super::record::{Anchor, Head, Kind, Origin, Record, VANISHED};
use crate::chroma::fields::{Fields, TEXT};
use crate::chroma::vector::{Vector, floats};
use crate::chroma::{DrawerId, SeqId, TextHash};
use crate::os::disk::Stamp;
use crate::os::window::Window;

/// How many batches a [`Reader`] keeps expanded.
const CACHED_BATCHES: usize = 8;

/// What may be erased. Both times are in seconds since 1970.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// What was superseded by then has outlived the grace period.
    pub cutoff: u64,
    /// The owner has accepted whatever had gone missing by then.
    pub acknowledged: u64,
}

impl Retention {
    /// Nothing is old enough yet.
    pub const KEEP_ALL: Self = Self { cutoff: 0, acknowledged: u64::MAX };

    /// Whether a drawer's earlier versions may be all that is left of it, however old they are.
    fn holds(self, versions: &[Version]) -> bool {
        versions.last().is_some_and(|last| {
            last.doubtful || last.content == Content::Hole || (last.has_vanished() && last.time > self.acknowledged)
        })
    }

    /// How many of a drawer's versions, from the first on, have expired.
    pub(super) fn expired(self, versions: &[Version]) -> usize {
        if self.holds(versions) {
            return 0;
        }
        let expired = versions.windows(2).take_while(|pair| pair[1].time <= self.cutoff).count();
        expired + usize::from(matches!(&versions[expired..], [Version { content: Content::Deleted, .. }]))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Vector(Place),
    /// The drawer exists, and its vector is not known.
    Hole,
    Deleted,
}

impl Content {
    pub fn place(self) -> Option<Place> {
        if let Self::Vector(place) = self { Some(place) } else { None }
    }
}

/// How a version's fields come about.
#[derive(Clone, Copy, Debug)]
enum Body {
    Unknown,
    Whole(BodyPlace),
    /// A change to those of the version before it.
    Merged(BodyPlace),
    Unchanged,
}

/// A drawer as one change left it.
#[derive(Clone, Copy, Debug)]
pub struct Version {
    pub seq: SeqId,
    pub text: Option<TextHash>,
    pub content: Content,
    pub doubtful: bool,
    pub origin: Origin,
    /// Seconds since 1970.
    pub time: u64,
    body: Body,
    /// How many damaged stretches came before it. A later one may have swallowed its successor.
    era: u32,
}

impl Version {
    pub fn exists(&self) -> bool {
        self.content != Content::Deleted
    }

    /// Whether the drawer was found missing, among so many that it may be an accident.
    pub fn has_vanished(&self) -> bool {
        !self.exists() && self.text == Some(VANISHED)
    }
}

#[derive(Default)]
pub struct History {
    pub(super) file: Option<File>,
    /// Of the file when it was read.
    pub stamp: Option<Stamp>,
    pub(super) dimension: usize,
    drawers: FxHashMap<DrawerId, Vec<Version>>,
    pub anchor: Option<Anchor>,
    /// Where the last whole frame ends.
    pub end: u64,
    /// The stretches that failed their checksum. A frame cut short by a crash, at the very end, is not one.
    pub damaged: Vec<Range<u64>>,
    /// Why the file could not be read to its end. Only [`super::Ledger::read_remains`] gives such a reading.
    pub failure: Option<String>,
    /// The dimension in the file's heading, if that is whole.
    pub stated_dimension: Option<usize>,
    /// Whether it has once had every drawer whole, as one of format 1 has not.
    pub has_base: bool,
}

impl History {
    fn era(&self) -> u32 {
        self.damaged.len() as u32
    }

    /// Takes in the next record. One that `is_wanted` becomes a version, if Chroma would apply it.
    pub(super) fn add(&mut self, Entry { head, id, vector, body }: Entry<'_>, is_wanted: bool) {
        let Head { kind, origin, merges, seq, text, time } = head;
        // Rows after an anchor may be half of a batch, so only the next anchor vouches for them.
        self.anchor =
            (kind == Kind::Anchor && seq.0 > 0).then(|| Anchor { seq, digest: text.map_or(0, |digest| digest.0) });
        self.has_base |= origin != Origin::Format1 && kind == Kind::Anchor;
        if !is_wanted || kind == Kind::Anchor {
            return;
        }
        let before = self.versions(id).last().copied();
        let (last, last_era) = (before.filter(Version::exists), before.map_or(0, |last| last.era));
        let certain = last_era == self.era();
        // What the other kinds do depends on whether the drawer existed, which damage leaves in doubt.
        let is_absolute = matches!(kind, Kind::Put | Kind::Doubtful | Kind::Delete | Kind::Hole);
        let era = if is_absolute { self.era() } else { last_era };
        let merges = merges && last.is_some() && kind != Kind::Add;
        let body = body.map_or(Body::Unknown, if merges { Body::Merged } else { Body::Whole });
        let (content, doubtful) = (vector.map_or(Content::Hole, Content::Vector), kind == Kind::Doubtful);
        let mut version = Version { seq, text, content, doubtful, origin, time, body, era };
        match (kind, last) {
            // Chroma's index takes this vector, though its metadata ignores the row.
            (Kind::Add, Some(last @ Version { content: Content::Hole, .. })) if certain => {
                (version.seq, version.text, version.body) = (last.seq, last.text, Body::Unchanged);
            }
            // After damage the drawer may not be as the ledger has it, so a vector is kept in any case.
            (Kind::Add | Kind::Update, _) if !certain => {}
            (Kind::Touch | Kind::Delete, None) => return,
            _ if !kind.row_kind().applies(last.is_some()) => return,
            (Kind::Touch, Some(last)) if certain => {
                version =
                    Version { text: text.or(last.text), content: last.content, doubtful: last.doubtful, ..version };
            }
            (Kind::Delete, _) => version.content = Content::Deleted,
            (Kind::Update | Kind::Put, Some(last)) if certain => version.text = text.or(last.text),
            _ => {}
        }
        if matches!(body, Body::Whole(_)) && origin != Origin::Queue {
            version.text = text;
        }
        match self.drawers.get_mut(id) {
            Some(versions) => versions.push(version),
            None => drop(self.drawers.insert(id.into(), vec![version])),
        }
    }

    pub fn versions(&self, id: &str) -> &[Version] {
        self.drawers.get(id).map_or(&[], Vec::as_slice)
    }

    /// The drawer's last version, unless damage may hide a later one.
    pub fn current(&self, id: &str) -> Option<&Version> {
        self.versions(id).last().filter(|last| last.era == self.era())
    }

    /// The drawers that exist as far as the ledger knows.
    pub fn live(&self) -> impl Iterator<Item = &DrawerId> {
        self.drawers.iter().filter(|(_, versions)| versions.last().is_some_and(Version::exists)).map(|(id, _)| id)
    }

    /// Every drawer that it has ever known, with its versions.
    pub fn all(&self) -> impl Iterator<Item = (&DrawerId, &[Version])> {
        self.drawers.iter().map(|(id, versions)| (id, versions.as_slice()))
    }

    /// The same, in an order in which the file is read from start to end.
    pub fn in_order(&self) -> Vec<(&DrawerId, &[Version])> {
        let mut all: Vec<_> = self.all().collect();
        all.sort_unstable_by_key(|(id, versions)| (versions[0].content.place(), versions[0].seq, *id));
        all
    }

    /// When a drawer last changed.
    pub fn changed(&self) -> u64 {
        self.drawers.values().filter_map(|versions| versions.last()).map(|last| last.time).max().unwrap_or(0)
    }

    /// How many drawers have vanished after `time`.
    pub fn vanished_since(&self, time: u64) -> usize {
        let lasts = self.drawers.values().filter_map(|versions| versions.last());
        lasts.filter(|last| last.has_vanished() && last.time > time).count()
    }

    pub fn vector(&self, place: Place) -> io::Result<Vector> {
        self.reader().vector(place)
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader { history: self, window: Window::default(), batches: VecDeque::new() }
    }

    /// The earliest time at which a version was superseded, among those that have yet to expire and one day will.
    pub fn superseded_since(&self, retention: Retention) -> Option<u64> {
        let expiring = self.drawers.values().filter(|versions| !retention.holds(versions));
        expiring.filter_map(|versions| versions.get(retention.expired(versions) + 1)).map(|next| next.time).min()
    }

    /// Records that give the same versions, less those that have expired and the drawers that are not `kept`.
    pub(super) fn records(
        &self,
        retention: Retention,
        kept: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = io::Result<Record>> {
        let (mut reader, drawers) = (self.reader(), self.in_order().into_iter().filter(move |(id, _)| kept(id)));
        let versions = drawers.flat_map(move |(id, all)| {
            let first = retention.expired(all);
            (first..all.len()).map(move |n| (id, &all[..=n], n == first))
        });
        versions.map(move |(id, versions, is_first)| reader.record(id, versions, is_first))
    }
}

/// Reads vectors and fields, quickly if they are asked for in the order of the file.
pub struct Reader<'a> {
    history: &'a History,
    window: Window,
    batches: VecDeque<(u64, Vec<u8>)>,
}

impl<'a> Reader<'a> {
    fn file(&self) -> io::Result<&'a File> {
        self.history.file.as_ref().ok_or(io::ErrorKind::NotFound.into())
    }

    pub fn vector(&mut self, place: Place) -> io::Result<Vector> {
        Ok(floats(self.window.read(self.file()?, place.0, self.history.dimension * 4)?).collect())
    }

    fn bytes(&mut self, place: BodyPlace) -> io::Result<&[u8]> {
        let cached =
            self.batches.iter().position(|(at, _)| *at == place.packed_at).and_then(|n| self.batches.remove(n));
        let batch = cached.map_or_else(|| io::Result::Ok((place.packed_at, place.expand(self.file()?)?)), Ok)?;
        self.batches.truncate(CACHED_BATCHES - 1);
        self.batches.push_front(batch);
        place.within(&self.batches[0].1)
    }

    /// The body of a version of something that is no drawer. `None` if damage has cost it.
    pub(super) fn body(&mut self, version: &Version) -> io::Result<Option<&[u8]>> {
        if let Body::Whole(place) = version.body { self.bytes(place).map(Some) } else { Ok(None) }
    }

    /// The fields of the last of a drawer's `versions`. `None` if it is deleted, or they are not known.
    pub fn fields(&mut self, versions: &[Version]) -> io::Result<Option<Fields>> {
        let start = versions.iter().rposition(|version| matches!(version.body, Body::Whole(_) | Body::Unknown));
        let mut fields = Fields::default();
        for version in &versions[start.unwrap_or(0)..] {
            let is_known = match version.body {
                Body::Whole(place) | Body::Merged(place) => fields.merge(self.bytes(place)?),
                Body::Unchanged => true,
                Body::Unknown => false,
            };
            if !is_known {
                return Ok(None);
            }
        }
        Ok(start.map(|_| fields))
    }

    /// The vector of the last of `versions`, or if that is not known the one that the drawer last had for `text`.
    pub fn place_for(&mut self, versions: &[Version], text: Option<&str>) -> io::Result<Option<Place>> {
        for end in (1..=versions.len()).rev() {
            let Some(place) = versions[end - 1].content.place() else { continue };
            if end == versions.len()
                || (text.is_some() && self.fields(&versions[..end])?.is_some_and(|fields| fields.string(TEXT) == text))
            {
                return Ok(Some(place));
            }
        }
        Ok(None)
    }

    /// The last of `versions` as a record that needs no earlier one but for an unchanged vector.
    fn record(&mut self, id: &DrawerId, versions: &[Version], is_first: bool) -> io::Result<Record> {
        let (version, earlier) = versions.split_last().ok_or(io::ErrorKind::InvalidInput)?;
        let Version { seq, text, content, doubtful, time, .. } = *version;
        let record = match content {
            Content::Vector(_) if !is_first && earlier.last().is_some_and(|last| last.content == content) => {
                Record::touch(id, seq, text)
            }
            Content::Vector(place) => Record::put(id, seq, text, self.vector(place)?).doubted(doubtful),
            Content::Hole => Record::hole(id, seq, text),
            Content::Deleted => Record::delete(id, seq).vanished(version.has_vanished()),
        };
        let body = match self.body(version)? {
            Some(whole) => Some(whole.to_vec()),
            None => self.fields(versions)?.as_ref().map(Fields::encode),
        };
        let starts_here = is_first && !earlier.is_empty() && version.origin != Origin::Format1;
        Ok(record.with_body(body).dated(time).with_origin(if starts_here { Origin::Base } else { version.origin }))
    }
}
