//! Handles on the five files of a segment.
//!
//! A session's writes to the graph files, and that process's pickles, are staged. All other writes reach the real files,
//! which are then validated before the next load.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::activity::Activity;
use super::admission::PalaceGuard;
use super::clients::DatabaseUse;
use super::host::Caller;
use super::loads::Opening;
use super::palace::{CAPTURE_DELAY, OpenHandle, Palace};
use super::persist::Persist;
use super::schedule::Task;
use super::stage::{Base, Session};
use crate::chroma::SegmentId;
use crate::chroma::index::Files;
use crate::chroma::names::Part;
use crate::chroma::pickle::{self, IdMap};
use crate::os::file::{OpenMode, Stat};
use crate::os::locks::Lock;
use crate::os::processes::Pid;
use crate::os::{Answer, Errno};
use crate::store::audit::Verdict;

const MAX_PICKLE: u64 = 16 << 30;
/// A smaller data file is read as fast as the worker can be asked to.
const WORTH_PRELOADING: u64 = 2 << 20;

/// An inode that an open file should have to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Private {
    /// The pickle of a load. With a cache of its own, its first read still shows which thread is loading.
    Copy,
    /// A session's data, lengths or links. Its header stays uncached, and so shows which thread is persisting.
    Scratch,
}

impl Private {
    pub fn of(palace: &Palace, Opening { caller, segment, part, flags }: Opening) -> Option<Self> {
        match (part, flags.mode) {
            _ if flags.truncate || flags.append => None,
            (Part::Pickle, OpenMode::Read) => palace.is_load(caller).then_some(Self::Copy),
            (Part::Data | Part::Length | Part::Links, OpenMode::ReadWrite) => {
                palace.activity().loads.has_kept_header(caller, segment).then_some(Self::Scratch)
            }
            _ => None,
        }
    }
}

pub struct IndexFile {
    palace: Arc<PalaceGuard>,
    opening: Opening,
    kind: Kind,
    _reader: Option<OpenHandle>,
}

enum Kind {
    Plain(Arc<File>),
    /// The pickle of a load, with the generation that the rest of the load will see.
    Loading(Arc<File>, Arc<Files>),
    Foreign(Arc<File>),
    Graph(Arc<Session>),
    /// The bytes so far, or `None` once the persist has been judged.
    Pickle(Arc<Session>, Mutex<Option<Vec<u8>>>),
}

impl IndexFile {
    /// `real` opens the file as an ordinary filesystem would.
    pub fn open(
        palace: Arc<PalaceGuard>,
        opening: Opening,
        real: impl FnOnce() -> io::Result<File>,
    ) -> io::Result<Self> {
        let Opening { caller, segment, part, flags } = opening;
        let guarded = palace.is_in_use() && !palace.activity().segments.is_unknown(segment);
        // The lock keeps the file from being reused as a draft for as long as it is open.
        let real = || real().and_then(|file| Lock::Shared.take(&file).map(|()| Arc::new(file)));
        // Each lets go of the activity lock before its result is used.
        let session = || palace.activity().loads.session_of(caller, segment);
        let pinned = || palace.activity().loads.read(opening);
        let kept = || keep(&mut palace.activity(), opening);
        let turn = palace.writer.lock();
        let kind = match (part, flags.mode, flags.truncate) {
            (Part::Pickle, _, true) if let Some(session) = session() => Kind::Pickle(session, Mutex::new(Some(vec![]))),
            _ if !guarded => Kind::Plain(real()?),
            (Part::Pickle, OpenMode::Read, false) if palace.is_load(caller) => {
                let files = palace.files(segment)?;
                files.get(Part::Data).map(|data| Lock::Shared.take(data)).transpose()?;
                if files.len(Part::Data) >= WORTH_PRELOADING {
                    palace.schedule.within(Task::Preload(segment), Duration::ZERO);
                }
                Kind::Loading(files.get(part).cloned().map_or_else(real, Ok)?, Arc::new(files))
            }
            (Part::Pickle, OpenMode::Read, false) => Kind::Plain(real()?),
            (_, OpenMode::Read, false) => Kind::Plain(pinned().map_or_else(real, Ok)?),
            (_, OpenMode::Write, true) if palace.activity().loads.stub(opening) => {
                // An index has appeared since this thread found none. hnswlib goes on without its stub.
                if !palace.fingerprint(segment)?.is_blank() {
                    return Err(Errno::NotPermitted.error());
                }
                Kind::Plain(real()?)
            }
            (_, OpenMode::ReadWrite, false) if let Some(session) = kept() => Kind::Graph(session),
            _ => {
                if part == Part::Pickle && palace.may_load(caller) {
                    require_live_files(&palace, segment)?;
                }
                let (file, mut activity) = (real()?, palace.activity());
                activity.segments.tamper(segment);
                activity.foreign.open(segment, &file);
                Kind::Foreign(file)
            }
        };
        let _reader = (flags.mode == OpenMode::Read).then(|| OpenHandle::new(&palace, caller, DatabaseUse::Read));
        drop(turn);
        Ok(Self { palace, opening, kind, _reader: _reader.flatten() })
    }

    /// The real file behind the handle. `None` for one whose writes reach no file.
    pub fn file(&self) -> Option<&Arc<File>> {
        match &self.kind {
            Kind::Plain(file) | Kind::Loading(file, _) | Kind::Foreign(file) => Some(file),
            Kind::Graph(_) | Kind::Pickle(..) => None,
        }
    }

    /// The thread that reads the pickle is the one that goes on to the other files. It need not be the one that opened it.
    pub fn will_read(&self, thread: u32, offset: u64) -> io::Result<()> {
        let Kind::Loading(_, files) = &self.kind else { return Ok(()) };
        let (caller, segment) = (Caller { thread: Pid(thread), ..self.opening.caller }, self.opening.segment);
        match (offset == 0).then(|| files.fingerprint()).transpose()? {
            Some(base) => self.palace.activity().loads.begin(caller, segment, Some(files.clone()), base),
            None => self.palace.activity().loads.pin(caller, segment, files),
        }
        Ok(())
    }

    /// A write is about to reach the real file.
    pub fn will_write(&self) {
        if let Kind::Foreign(file) = &self.kind {
            self.palace.activity().foreign.write(self.opening.segment, self.opening.part, file);
        }
    }

    /// Says that its writes go to the scratch file of this name. False if it is no session's after all.
    pub fn write_to_scratch(&self, alias: OsString) -> bool {
        let Kind::Graph(session) = &self.kind else { return false };
        session.scratch.lock().push(alias);
        true
    }

    /// A page of its scratch file that the kernel has written back and let go of.
    pub fn read_staged(&self, offset: u64, buffer: &mut [u8]) {
        if let Kind::Graph(session) = &self.kind {
            session.stage.lock().files[self.opening.part as usize].read(offset, buffer);
        }
    }

    /// Takes a write to a handle with no real file. True if it may have been the last one of a persist.
    pub fn stage(&self, thread: Option<u32>, offset: u64, bytes: &[u8]) -> io::Result<bool> {
        match &self.kind {
            Kind::Graph(session) => session.stage.lock().write(thread.map(Pid), self.opening.part, offset, bytes),
            Kind::Pickle(_, written) if let Some(written) = written.lock().as_mut() => {
                // A write that was skipped leaves a hole, which no pickle survives; no need to store it.
                let offset = (offset as usize).min(written.len());
                if (offset + bytes.len()) as u64 > MAX_PICKLE {
                    return Err(Errno::TooLarge.error());
                }
                written.truncate(offset);
                written.extend(bytes);
                return Ok(pickle::ends_whole(written) && matches!(written[..], [.., b'}' | b'u' | b's', _, _]));
            }
            _ => {}
        }
        Ok(false)
    }

    pub fn truncate(&self) {
        if let Kind::Graph(session) | Kind::Pickle(session, _) = &self.kind {
            session.stage.lock().spoil(format!("it truncates {}", self.opening.part.name()));
        }
    }

    /// Whether a close by this thread ends a persist. A child that inherited the descriptor closes it too.
    pub fn is_unfinished(&self, thread: u32) -> bool {
        let Kind::Pickle(session, written) = &self.kind else { return false };
        written.lock().is_some()
            && [session.process, Pid::UNKNOWN].contains(&self.palace.root.host.caller(thread).process)
    }

    /// Commits the persist if its pickle is whole, or, at the close, whatever it is.
    ///
    /// Chroma ignores an error from `close`, and goes on to raise its watermark. An error from the last `write` stops it.
    pub fn finish(&self, thread: u32, closing: bool) -> io::Result<()> {
        let Kind::Pickle(session, written) = &self.kind else { return Ok(()) };
        let Some(pickle) = written.lock().take() else { return Ok(()) };
        let ids = IdMap::parse(&pickle[..]);
        if !closing && ids.as_ref().is_err_and(|flaw| *flaw == pickle::cut_short()) {
            *written.lock() = Some(pickle);
            return Ok(());
        }
        let caller = Caller { thread: Pid(thread), ..self.opening.caller };
        if self.palace.root.host.is_dying(caller.thread) == Answer::Yes {
            let reason = "torn: the process died in the middle of it; its records stay in the queue";
            self.palace.discard(session, Verdict::Absorbed, reason);
            return Err(Errno::Io.error());
        }
        let (session, persist) = (session.clone(), Persist::new(session.clone(), pickle, ids));
        self.palace.wait_for(caller, move |palace| palace.coordinator.commit(&session, persist))
    }
}

impl Drop for IndexFile {
    fn drop(&mut self) {
        let Opening { caller, segment, flags, .. } = self.opening;
        match &self.kind {
            Kind::Foreign(_) => {
                self.palace.activity().segments.tamper(segment);
                if !caller.is_identified() && flags.mode == OpenMode::ReadWrite {
                    self.palace.activity().note_unreviewed(segment, false);
                    self.palace.schedule_capture(CAPTURE_DELAY);
                }
            }
            Kind::Graph(session) if std::mem::take(&mut *session.stage.lock()).thread.is_some() => {
                let reason =
                    "torn: the process closed the index before it wrote the pickle; its records stay in the queue";
                self.palace.discard(session, Verdict::Absorbed, reason);
            }
            _ => {}
        }
    }
}

/// The session, if this open is one of a load's last four.
fn keep(Activity { loads, segments, clients, .. }: &mut Activity, opening: Opening) -> Option<Arc<Session>> {
    loads.keep(opening, |files| Base {
        files: Some(files),
        generation: segments.sealed(opening.segment, &files).map_or(0, |seal| seal.generation),
        others_commits: clients.commits_by_others(opening.caller.process),
        newest: Default::default(),
    })
}

/// Fails a pickle of Chroma 0.6 unless its vectors have just gone to the live files. They may have gone to files that
/// were swapped out after it had opened them, or to a mount whose daemon has died.
fn require_live_files(palace: &Palace, segment: SegmentId) -> io::Result<()> {
    let written = palace.activity().foreign.finish(segment);
    if !palace.activity().segments.is_python() {
        return Ok(());
    }
    let mut are_live = !written.is_empty();
    for (part, file) in written {
        let live = palace.dir().join(segment.to_string()).join(part.name()).lstat()?;
        are_live &= live.inode() == file.stat()?.inode();
    }
    if are_live { Ok(()) } else { Err(Errno::Io.error()) }
}
