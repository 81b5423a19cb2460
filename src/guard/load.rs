//! Recognising Chroma's load of an index.
//!
//! Neither its name nor its open flags tell Chroma from another program; the order of its calls does. One thread looks
//! for the pickle, reads or stubs the four graph files, and opens all four again to keep. That makes a session.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::activity::Load;
use super::stage::{Base, Session};
use super::{Caller, Opening, Palace};
use crate::chroma::SegmentId;
use crate::chroma::index::{Files, Fingerprint};
use crate::chroma::names::Part;
use crate::os::file::OpenMode;
use crate::os::processes::Pid;

/// A pickle with no ids is shorter than this, and Chroma treats it like none.
const EMPTY_PICKLE: u64 = 256;

/// An inode that an open file should have to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Private {
    /// The pickle of a load. With a cache of its own, its first read still shows which thread is loading.
    Copy,
    /// A session's data, lengths or links. Its header stays uncached, and so shows which thread is persisting.
    Scratch,
}

impl Palace {
    /// A lookup has found no pickle. If that starts a load, the index may exist by the time that it looks again.
    pub fn pickle_missed<T>(
        self: &Arc<Self>,
        caller: Caller,
        segment: SegmentId,
        look_again: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        // The first persist looks for the pickle too, in order to create it.
        let may_be_persisting = !caller.is_identified() && self.activity.lock().is_mid_foreign_persist(segment);
        if !self.may_load(caller) || self.is_persisted_by(caller.thread, segment) || may_be_persisting {
            return look_again();
        }
        let gate = self.await_pending(caller).and_then(|()| self.pass_load_gate(caller, segment));
        let found = look_again();
        if found.is_err() {
            gate?;
            if self.is_load(caller) {
                self.begin_load(caller, segment, None, Fingerprint::default());
            }
        }
        found
    }

    pub(super) fn begin_load(&self, caller: Caller, segment: SegmentId, pinned: Option<Arc<Files>>, base: Fingerprint) {
        let found_nothing = pinned.as_ref().is_none_or(|files| files.len(Part::Pickle) < EMPTY_PICKLE);
        let load = Load {
            pinned,
            base,
            found_nothing,
            visited: [false; 4],
            kept: [false; 4],
            session: None,
            active: Instant::now(),
        };
        let mut activity = self.activity.lock();
        activity.prune();
        activity.loads.insert((caller, segment), load);
    }

    /// The session whose persist this thread is in, or else the process's newest.
    pub(super) fn session_of(&self, caller: Caller, segment: SegmentId) -> Option<Arc<Session>> {
        let sessions: Vec<_> = self.activity.lock().sessions().filter(|session| session.segment == segment).collect();
        let persisting = sessions.iter().find(|session| session.stage.lock().thread == Some(caller.thread));
        persisting.or_else(|| sessions.iter().rfind(|session| session.process == caller.process)).cloned()
    }

    pub(super) fn is_persisted_by(&self, thread: Pid, segment: SegmentId) -> bool {
        let sessions: Vec<_> = self.activity.lock().sessions().filter(|session| session.segment == segment).collect();
        sessions.iter().any(|session| session.stage.lock().thread == Some(thread))
    }

    /// The inode that this open should have to itself, if any.
    pub fn privacy(&self, Opening { caller, segment, part, flags }: Opening) -> Option<Private> {
        match (part, flags.mode) {
            _ if flags.truncate || flags.append => None,
            (Part::Pickle, OpenMode::Read) => self.is_load(caller).then_some(Private::Copy),
            (Part::Data | Part::Length | Part::Links, OpenMode::ReadWrite) => {
                let keeping = |load: &Load| load.kept[Part::Header as usize];
                self.activity.lock().loads.get(&(caller, segment)).is_some_and(keeping).then_some(Private::Scratch)
            }
            _ => None,
        }
    }

    /// The file from the generation whose pickle this thread has just read.
    pub(super) fn next_of_load(&self, Opening { caller, segment, part, .. }: Opening) -> io::Result<Option<Arc<File>>> {
        let mut activity = self.activity.lock();
        let Some(load) = activity.loads.get_mut(&(caller, segment)) else { return Ok(None) };
        if std::mem::replace(&mut load.visited[part as usize], true) {
            // Chroma reads each once.
            activity.loads.remove(&(caller, segment));
            return Ok(None);
        }
        load.active = Instant::now();
        let file = load.pinned.as_ref().and_then(|files| files.get(part)).cloned();
        load.pinned.take_if(|_| load.visited == [true; 4]);
        Ok(file)
    }

    pub(super) fn is_stub(&self, Opening { caller, segment, part, .. }: Opening) -> bool {
        let mut activity = self.activity.lock();
        let load = activity.loads.get_mut(&(caller, segment)).filter(|load| load.found_nothing && part != Part::Pickle);
        let Some(load) = load else { return false };
        (load.pinned, load.base, load.visited[part as usize]) = (None, Fingerprint::default(), true);
        true
    }

    pub(super) fn keep_for_load(&self, Opening { caller, segment, part, .. }: Opening) -> Option<Arc<Session>> {
        let mut activity = self.activity.lock();
        let base = activity
            .loads
            .get(&(caller, segment))
            .filter(|load| load.visited == [true; 4] && part != Part::Pickle)?
            .base;
        let generation = activity.sealed(segment, &base).map_or(0, |(generation, _)| generation);
        let base = Base {
            files: Some(base),
            generation,
            others_commits: activity.commits_by_others(caller.process),
            newest: Default::default(),
        };
        let load = activity.loads.get_mut(&(caller, segment))?;
        let first = load.session.is_none();
        let new = || Arc::new(Session::new(caller.process, segment, base));
        let session = load.session.get_or_insert_with(new).clone();
        load.kept[part as usize] = true;
        if load.kept == [true; 4] {
            activity.loads.remove(&(caller, segment));
        }
        activity.sessions.extend(first.then(|| Arc::downgrade(&session)));
        Some(session)
    }
}
