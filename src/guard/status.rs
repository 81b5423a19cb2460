//! What `status` says of one palace. These types are its JSON: fields may be added, never changed.

use serde::{Deserialize, Serialize};

use super::activity::Flags;
use super::palace::Palace;
use super::stage::Session;
use crate::chroma::SegmentId;
use crate::os::processes::Process;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PalaceStatus {
    pub path: String,
    pub in_use: bool,
    /// Whoever opens the database now waits for a check, a heal or a rename to end.
    pub gated: bool,
    /// What is not protected, and why.
    #[serde(default)]
    pub problems: Vec<String>,
    /// The processes that have the database open for writing.
    pub users: Vec<Process>,
    pub writers: Vec<Writer>,
    pub rebuilding: Option<Progress>,
}

impl PalaceStatus {
    /// Of a palace of which nothing more is known.
    pub fn at(path: &std::path::Path, in_use: bool) -> Self {
        Self { path: path.to_string_lossy().into_owned(), in_use, ..Self::default() }
    }

    pub(super) fn of(palace: &Palace, rebuilding: Option<Progress>) -> Self {
        let (status, activity) = (Self::at(&palace.path(), palace.is_in_use()), palace.activity());
        let gated = activity.flags.intersects(Flags::OPENING | Flags::RENAMING);
        let mut problems = if status.in_use { activity.problems.texts() } else { Vec::new() };
        let is_unchecked = palace.root.is_watched() && status.in_use && !activity.flags.contains(Flags::ADMITTED);
        problems
            .extend((is_unchecked && !gated && problems.is_empty()).then(|| "the watcher has yet to check it".into()));
        let (mut users, sessions) =
            (Vec::from_iter(activity.clients.users()), Vec::from_iter(activity.loads.sessions()));
        drop(activity);
        users.sort();
        let writer = |session: &Session| Writer {
            process: Process::of(session.process),
            segment: session.segment,
            generation: session.base().generation,
            stale: !palace.fingerprint(session.segment).is_ok_and(|live| session.base().builds_on(&live)),
        };
        let writers = sessions.iter().map(|session| writer(session)).collect();
        Self { gated, problems, users: users.into_iter().map(Process::of).collect(), writers, rebuilding, ..status }
    }
}

/// A process that holds an index in memory, and may persist it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Writer {
    #[serde(flatten)]
    pub process: Process,
    pub segment: SegmentId,
    pub generation: u64,
    pub stale: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub done: usize,
    pub total: usize,
}
