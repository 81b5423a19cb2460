//! An index that a process holds in memory, and the writes of its persist, which stay here until they are judged.

use std::ffi::OsString;

use parking_lot::Mutex;

use super::sparse::Sparse;
use crate::chroma::header::{self, Header, MAX_SLOTS};
use crate::chroma::index::Fingerprint;
use crate::chroma::names::Part;
use crate::chroma::pickle::IdMap;
use crate::chroma::vector::Stored;
use crate::chroma::{DrawerId, SegmentId, SeqId};
use crate::os::processes::Pid;

/// The generation that a process's graph builds on.
#[derive(Clone, Copy)]
pub struct Base {
    /// `None` once its memory holds anything that was not published as it is.
    pub files: Option<Fingerprint>,
    pub generation: u64,
    /// How often other processes had committed when it loaded. Chroma 0.6 never reads their rows after that.
    pub others_commits: u64,
    /// The last change in its previous persist, if it is a Chroma that numbers them there.
    pub newest: SeqId,
}

impl Base {
    pub fn builds_on(&self, live: &Fingerprint) -> bool {
        self.files.is_some_and(|files| files.same_graph(live))
    }
}

pub struct Session {
    pub process: Pid,
    pub segment: SegmentId,
    base: Mutex<Base>,
    pub stage: Mutex<Stage>,
    /// The aliases of its scratch files, whose writes reach the stage only when they are drained.
    pub scratch: Mutex<Vec<OsString>>,
}

impl Session {
    pub fn new(process: Pid, segment: SegmentId, base: Base) -> Self {
        Self { process, segment, base: Mutex::new(base), stage: Mutex::default(), scratch: Mutex::default() }
    }

    pub fn base(&self) -> Base {
        *self.base.lock()
    }

    pub fn rebase(&self, base: Base) {
        *self.base.lock() = base;
    }

    /// Its persist was not published as it wrote it, so no later one will be.
    pub fn fall_behind(&self) {
        self.base.lock().files = None;
        *self.stage.lock() = Stage::default();
    }
}

#[derive(Default)]
pub struct Stage {
    /// The thread that is persisting. It is the one that will write the pickle.
    pub thread: Option<Pid>,
    /// Each holds what was written since the last persist, among zeros.
    pub files: [Sparse; 4],
    pub header: Option<Header>,
    pub spoiled: Option<String>,
}

impl Stage {
    /// `thread` is `None` for pages from the kernel's cache.
    pub fn write(&mut self, thread: Option<Pid>, part: Part, at: u64, bytes: &[u8]) {
        self.thread = thread.or(self.thread);
        if self.spoiled.is_some() {
            return;
        }
        // The header comes first and bounds the rest, which is what stops a runaway, on disk and in memory.
        let allowed = match (part, self.header) {
            (Part::Header, _) => header::LEN as u64,
            (Part::Data, Some(header)) => header.geometry.offset(header.count),
            (Part::Length, Some(header)) => u64::from(header.count) * 4,
            (Part::Links, Some(header)) => header.max_links_len(),
            _ => 0,
        };
        if at + bytes.len() as u64 > allowed {
            return self.spoil(format!("it writes more to {} than its header allows", part.name()));
        }
        let file = &mut self.files[part as usize];
        file.write(at, bytes);
        if part == Part::Header {
            let mut bytes = vec![0; file.len as usize];
            file.read(0, &mut bytes);
            self.header = Header::parse(&bytes).ok().filter(|header| u64::from(header.count) <= MAX_SLOTS);
        }
    }

    pub fn spoil(&mut self, reason: String) {
        *self = Self { thread: self.thread, spoiled: Some(reason), ..Self::default() };
    }

    /// The vectors that were written whole, of the drawers that `ids` names.
    pub fn vectors(&self, ids: &IdMap) -> Vec<(DrawerId, Stored)> {
        let Some(Header { geometry, .. }) = self.header else { return Vec::new() };
        let [_, data, length, _] = &self.files;
        let stored = |(slot, record): (u64, Vec<u8>)| {
            let mut norm = [0; 4];
            length.read(slot * 4, &mut norm);
            (geometry.tag(&record).label, Stored { values: geometry.values(&record), norm: f32::from_le_bytes(norm) })
        };
        // A record's label comes last, so one that was cut short has none.
        let mut by_label: rustc_hash::FxHashMap<_, _> = data.records(geometry.record_len()).map(stored).collect();
        ids.labels.iter().filter_map(|(id, label)| Some((id.clone(), by_label.remove(label)?))).collect()
    }
}
