//! Recognising Chroma's load of an index.
//!
//! Neither its name nor its open flags tell Chroma from another program; the order of its calls does. One thread looks
//! for the pickle, reads or stubs the four graph files, and opens all four again to keep. That makes a session.

use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::host::{Caller, Host};
use super::stage::{Base, Session};
use crate::chroma::SegmentId;
use crate::chroma::index::{Files, Fingerprint};
use crate::chroma::names::Part;
use crate::os::Answer;
use crate::os::file::OpenFlags;
use crate::os::processes::Pid;

/// A pickle with no ids is shorter than this, and Chroma treats it like none.
const EMPTY_PICKLE: u64 = 256;
/// A load goes from the pickle to the other files within microseconds. After this long it was only a look at the pickle.
const PIN_TIME: Duration = Duration::from_secs(5);

/// A request to open an index file.
#[derive(Clone, Copy)]
pub struct Opening {
    pub caller: Caller,
    pub segment: SegmentId,
    pub part: Part,
    pub flags: OpenFlags,
}

/// One thread's way from the pickle to four descriptors that are open for writing.
struct Load {
    /// The generation that it is reading, kept whole for it. `None` if it found no pickle, or took too long.
    pinned: Option<Arc<Files>>,
    base: Fingerprint,
    /// It found no ids, so it will write a stub.
    found_nothing: bool,
    /// Which of the four graph files it has read or stubbed, and which it has then opened to keep.
    visited: [bool; 4],
    kept: [bool; 4],
    session: Option<Arc<Session>>,
    active: Instant,
}

pub struct Loads {
    host: Arc<dyn Host>,
    loads: FxHashMap<(Caller, SegmentId), Load>,
    sessions: Vec<Weak<Session>>,
}

impl Loads {
    pub fn new(host: Arc<dyn Host>) -> Self {
        Self { host, loads: FxHashMap::default(), sessions: Vec::new() }
    }

    pub fn begin(&mut self, caller: Caller, segment: SegmentId, pinned: Option<Arc<Files>>, base: Fingerprint) {
        self.prune();
        let found_nothing = pinned.as_ref().is_none_or(|files| files.len(Part::Pickle) < EMPTY_PICKLE);
        let (visited, kept, active) = ([false; 4], [false; 4], self.host.now());
        let load = Load { pinned, base, found_nothing, visited, kept, session: None, active };
        self.loads.insert((caller, segment), load);
    }

    /// The thread is still reading the pickle of these files.
    pub fn pin(&mut self, caller: Caller, segment: SegmentId, files: &Arc<Files>) {
        if let Some(load) = self.loads.get_mut(&(caller, segment)) {
            (load.active, load.pinned) = (self.host.now(), Some(files.clone()));
        }
    }

    pub fn abandon(&mut self, caller: Caller, segment: SegmentId) {
        self.loads.remove(&(caller, segment));
    }

    /// The file from the generation whose pickle this thread has just read.
    pub fn read(&mut self, Opening { caller, segment, part, .. }: Opening) -> Option<Arc<File>> {
        let load = self.loads.get_mut(&(caller, segment))?;
        if std::mem::replace(&mut load.visited[part as usize], true) {
            // Chroma reads each once.
            self.abandon(caller, segment);
            return None;
        }
        load.active = self.host.now();
        let file = load.pinned.as_ref().and_then(|files| files.get(part)).cloned();
        load.pinned.take_if(|_| load.visited == [true; 4]);
        file
    }

    /// Whether this open writes the stub of a load that has found no index.
    pub fn stub(&mut self, Opening { caller, segment, part, .. }: Opening) -> bool {
        let load = self.loads.get_mut(&(caller, segment)).filter(|load| load.found_nothing && part != Part::Pickle);
        let Some(load) = load else { return false };
        (load.pinned, load.base, load.visited[part as usize]) = (None, Fingerprint::default(), true);
        true
    }

    /// The session, if this open is one of a load's last four. `base` describes the files that it has loaded.
    pub fn keep(&mut self, opening: Opening, base: impl FnOnce(Fingerprint) -> Base) -> Option<Arc<Session>> {
        let Opening { caller, segment, part, .. } = opening;
        let load = self.loads.get_mut(&(caller, segment));
        let load = load.filter(|load| load.visited == [true; 4] && part != Part::Pickle)?;
        let start = || {
            let session = Arc::new(Session::new(caller.process, segment, base(load.base)));
            self.sessions.push(Arc::downgrade(&session));
            session
        };
        let session = load.session.get_or_insert_with(start).clone();
        load.kept[part as usize] = true;
        if load.kept == [true; 4] {
            self.abandon(caller, segment);
        }
        Some(session)
    }

    pub fn has_kept_header(&self, caller: Caller, segment: SegmentId) -> bool {
        self.loads.get(&(caller, segment)).is_some_and(|load| load.kept[Part::Header as usize])
    }

    pub fn sessions(&self) -> impl DoubleEndedIterator<Item = Arc<Session>> {
        self.sessions.iter().filter_map(Weak::upgrade)
    }

    /// The session whose persist this thread is in.
    pub fn persisted_by(&self, thread: Pid, segment: SegmentId) -> Option<Arc<Session>> {
        self.sessions().find(|session| session.segment == segment && session.stage.lock().thread == Some(thread))
    }

    /// The same, or else the process's newest.
    pub fn session_of(&self, caller: Caller, segment: SegmentId) -> Option<Arc<Session>> {
        let newest =
            || self.sessions().rfind(|session| (session.process, session.segment) == (caller.process, segment));
        self.persisted_by(caller.thread, segment).or_else(newest)
    }

    /// Forgets the loads of processes that are gone, and frees the generations that nobody is about to read.
    pub fn prune(&mut self) {
        self.sessions.retain(|session| session.strong_count() > 0);
        self.loads.retain(|(caller, _), load| {
            if self.host.now() - load.active > PIN_TIME && self.host.is_stopped(caller.thread) == Answer::No {
                load.pinned = None;
            }
            self.host.is_dying(caller.thread) != Answer::Yes
        });
    }
}
