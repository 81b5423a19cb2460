//! Who is using a palace, and what is pending in it. Plain data, behind a lock that is only ever held for a moment.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::Caller;
use super::stage::Session;
use crate::chroma::catalogue::Dialect;
use crate::chroma::index::{Files, Fingerprint};
use crate::chroma::names::Part;
use crate::chroma::{CollectionId, SegmentId};
use crate::os::Answer;
use crate::os::processes::Pid;

/// A load goes from the pickle to the other files within microseconds. After this long it was only a look at the pickle.
const PIN_TIME: Duration = Duration::from_secs(5);

/// What the coordinator last found a segment to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "one for each collection, and nearly all are sealed")]
pub enum SealState {
    Sealed {
        fingerprint: Fingerprint,
        generation: u64,
        unhealed: bool,
    },
    /// In a format that palacefs does not know: passed through.
    Unknown,
}

/// What a lapse in a palace's protection is about. Each stands until what it is about works again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Problem {
    Collection(CollectionId),
    Ledger(CollectionId),
    Persist(SegmentId),
    Callers,
    Background(&'static str),
}

/// A process that has the database open for reading and writing.
pub struct User {
    pub handles: u32,
    /// [`Activity::commits`] when it came.
    pub arrival: u64,
    /// How many of the commits since then were its own.
    pub commits: u64,
}

/// One thread's way from the pickle to four descriptors that are open for writing.
pub struct Load {
    /// The generation that it is reading, kept whole for it. `None` if it found no pickle, or took too long.
    pub pinned: Option<Arc<Files>>,
    pub base: Fingerprint,
    /// It found no ids, so it will write a stub.
    pub found_nothing: bool,
    /// Which of the four graph files it has read or stubbed, and which it has then opened to keep.
    pub visited: [bool; 4],
    pub kept: [bool; 4],
    pub session: Option<Arc<Session>>,
    pub active: Instant,
}

#[derive(Default)]
pub struct Activity {
    /// Chroma has loaded an index from it, under its present name.
    pub loaded: bool,
    pub admitted: bool,
    /// The admission at mount has not ended.
    pub opening: bool,
    /// A rename's watermark may still have to be cleared.
    pub renaming: bool,
    /// The database file has been replaced or overwritten since the last admission.
    pub replaced: bool,
    pub closed: bool,
    pub unknown_schema: bool,
    pub dialect: Option<Dialect>,
    pub problems: BTreeMap<Problem, String>,
    /// Persists inside a transaction that may still be open.
    pub uncommitted: u32,
    /// Persisted without the guard having seen the rows, and so due for a diagnosis. With [`Self::commits`] at the time.
    pub unreviewed: FxHashMap<SegmentId, u64>,
    pub users: FxHashMap<Pid, User>,
    /// Handles through which the database is being overwritten.
    pub copiers: u32,
    /// Handles through which the database or an index is being read by something other than SQLite's writers.
    pub readers: u32,
    pub commits: u64,
    /// When a client last committed, or opened or closed one of its files.
    pub last_use: Option<Instant>,
    /// A slice of the queue is being folded into the index.
    pub folding: bool,
    pub seal_states: FxHashMap<SegmentId, SealState>,
    /// Handles through which other programs write to a segment.
    pub foreign_writers: Vec<(SegmentId, Weak<File>)>,
    /// The graph files that such handles have written to since the segment's pickle was last written.
    pub foreign_writes: Vec<(SegmentId, Part, Weak<File>)>,
    /// Written to by another program. File times alone are too coarse to show that on older kernels.
    pub tampered: FxHashSet<SegmentId>,
    pub loads: FxHashMap<(Caller, SegmentId), Load>,
    pub sessions: Vec<Weak<Session>>,
    /// A segment whose pickle is being read, and whose data will be next.
    pub preload_due: Option<SegmentId>,
    /// A spare has fallen far behind.
    pub level_due: bool,
    /// When the watcher should next copy the queue.
    pub capture_due: Option<Instant>,
    /// When it should next see whether the palace is idle enough for a fold.
    pub fold_due: Option<Instant>,
    /// When it should next erase, in seconds since 1970.
    pub erasure_due: Option<u64>,
    /// When it should let go of the SQL worker and of the indexes in memory.
    pub rest_due: Option<Instant>,
    pub watched: bool,
    /// Vectors placed, of how many, in a rebuild that is under way.
    pub progress: Option<(usize, usize)>,
}

impl Activity {
    pub fn sessions(&self) -> impl DoubleEndedIterator<Item = Arc<Session>> {
        self.sessions.iter().filter_map(Weak::upgrade)
    }

    pub fn is_unknown(&self, segment: SegmentId) -> bool {
        self.unknown_schema || self.seal_states.get(&segment) == Some(&SealState::Unknown)
    }

    pub fn is_being_written(&self, segment: SegmentId) -> bool {
        self.foreign_writers.iter().any(|(written, file)| *written == segment && file.strong_count() > 0)
    }

    /// Whether a handle that stays open, as Chroma's do, has written to a graph file and no pickle has followed.
    pub fn is_mid_foreign_persist(&self, segment: SegmentId) -> bool {
        self.foreign_writes.iter().any(|(written, _, file)| *written == segment && file.strong_count() > 0)
    }

    /// Notes a problem, or with `None` its end.
    pub fn report(&mut self, problem: Problem, text: Option<String>) {
        match text {
            Some(text) => self.problems.insert(problem, text),
            None => self.problems.remove(&problem),
        };
    }

    /// Notes a persist whose rows the guard has not seen. Returns whether an earlier, committed one is still unreviewed.
    pub fn note_unreviewed(&mut self, segment: SegmentId) -> bool {
        *self.unreviewed.entry(segment).or_insert(self.commits) < self.commits
    }

    pub fn commits_by_others(&self, process: Pid) -> u64 {
        self.commits - self.users.get(&process).map_or(0, |user| user.commits)
    }

    /// The entry of the process that has the database open and may be the caller's. One that cannot be identified may
    /// be anyone's.
    pub fn user(&self, caller: Caller) -> Option<&User> {
        let own = self.users.get(&caller.process).or(self.users.get(&Pid::UNKNOWN));
        own.or_else(|| self.users.values().find(|_| !caller.is_identified()))
    }

    /// The generation and soundness of these files, if they are the ones that were sealed.
    pub fn sealed(&self, segment: SegmentId, found: &Fingerprint) -> Option<(u64, bool)> {
        match self.seal_states.get(&segment)? {
            SealState::Sealed { fingerprint, generation, unhealed }
                if fingerprint == found && !self.tampered.contains(&segment) =>
            {
                Some((*generation, !unhealed))
            }
            _ => None,
        }
    }

    /// Forgets the loads of processes that are gone, and frees the generations that nobody is about to read.
    pub fn prune(&mut self) {
        self.sessions.retain(|session| session.strong_count() > 0);
        self.loads.retain(|(caller, _), load| {
            if load.active.elapsed() > PIN_TIME && caller.thread.is_stopped() == Answer::No {
                load.pinned = None;
            }
            caller.thread.is_dying() != Answer::Yes
        });
    }
}
