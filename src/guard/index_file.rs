//! Handles on the five files of a segment.
//!
//! A session's writes to the graph files, and that process's pickles, are staged. All other writes reach the real files,
//! which are then validated before the next load.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::persist::Persist;
use super::stage::{Session, Stage};
use super::worker;
use super::{Caller, DatabaseUse, OpenHandle, Palace};
use crate::chroma::SegmentId;
use crate::chroma::catalogue::Dialect;
use crate::chroma::index::Files;
use crate::chroma::names::Part;
use crate::chroma::pickle::{self, IdMap};
use crate::os::Answer;
use crate::os::Errno;
use crate::os::disk::Access;
use crate::os::file::Stat;
use crate::os::file::{OpenFlags, OpenMode};
use crate::os::processes::Pid;
use crate::store::audit::Verdict;

const MAX_PICKLE: u64 = 16 << 30;

#[derive(Clone, Copy)]
pub struct Opening {
    pub caller: Caller,
    pub segment: SegmentId,
    pub part: Part,
    pub flags: OpenFlags,
}

pub struct IndexFile {
    palace: Arc<Palace>,
    opening: Opening,
    kind: Kind,
    _open_handle: Option<OpenHandle>,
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

impl Palace {
    /// Gives a persist somewhere to put its pickle, after its segment's directory was taken away under it.
    pub fn restore_directory(&self, segment: SegmentId) -> io::Result<()> {
        let _turn = self.writer.lock();
        Access::of(&self.dir().metadata()?).ensure_dir(&self.dir().join(segment.to_string()))
    }

    /// Waits for whatever must come before this open.
    pub fn pass_index_gate(self: &Arc<Self>, opening: Opening) -> io::Result<()> {
        let Opening { caller, segment, part, flags } = opening;
        if flags.mode != OpenMode::Read && self.session_of(caller, segment).is_some() {
            // In the middle of a persist, which does its own waiting.
            return Ok(());
        }
        self.await_pending(caller)?;
        let is_read = flags.mode == OpenMode::Read;
        if part == Part::Pickle && is_read && self.may_load(caller) {
            self.pass_load_gate(caller, segment)?;
        } else if part == Part::Pickle && !is_read {
            // No load writes the pickle, so this is a copy. Or it is a Chroma whose load went unrecognised, and then its
            // purge comes next.
            self.activity.lock().loads.remove(&(caller, segment));
            if self.may_load(caller) {
                let palace = self.clone();
                caller.wait_for(move || palace.secure_queue(caller, segment))?;
            }
        }
        Ok(())
    }

    /// Gets the queue's rows into the ledger before a persist that is not staged, or fails that persist.
    fn secure_queue(self: &Arc<Self>, caller: Caller, segment: SegmentId) -> io::Result<()> {
        let is_python = self.activity.lock().dialect == Some(Dialect::Python);
        // Chroma 0.6 holds the lock itself, and its newest rows are in no queue that others can see.
        let timeout = if is_python { Duration::from_millis(50) } else { super::persist::TIMEOUT };
        let secured = self.keep(timeout, &|_| {}, |coordinator| coordinator.secure_queue(segment));
        let mut activity = self.activity.lock();
        activity.uncommitted += u32::from(is_python);
        activity.note_unreviewed(segment);
        drop(activity);
        match secured {
            // A corrupt database must stay open to repair.
            Err(error) if !is_python && !matches!(error.downcast_ref(), Some(crate::sqlite::Error::Corrupt(_))) => {
                let reason = format!("the queue could not be copied first: {error:#}");
                self.log(Some(caller.process), format!("persist {segment}"), Verdict::Refused, reason);
                Err(super::errno(&error))
            }
            _ => Ok(()),
        }
    }

    /// Fails a pickle of Chroma 0.6 unless its vectors have just gone to the live files. They may have gone to files that
    /// were swapped out after it had opened them, or to a mount whose daemon has died.
    fn require_live_files(&self, segment: SegmentId) -> io::Result<()> {
        let mut activity = self.activity.lock();
        let is_python = activity.dialect == Some(Dialect::Python);
        let writes = activity.foreign_writes.extract_if(.., |(written, ..)| *written == segment).filter(|_| is_python);
        let held: Vec<_> = writes.filter_map(|(_, part, file)| Some((part, file.upgrade()?))).collect();
        drop(activity);
        if is_python && held.is_empty() {
            return Err(Errno::Io.error());
        }
        for (part, file) in held {
            let live = self.dir().join(segment.to_string()).join(part.name()).symlink_metadata()?;
            if live.inode() != file.metadata()?.inode() {
                return Err(Errno::Io.error());
            }
        }
        Ok(())
    }

    /// Has the ledger take what only the index holds so far, before another program changes the index.
    pub fn await_recording(self: &Arc<Self>, caller: Caller) -> io::Result<()> {
        self.await_pending(caller)?;
        if self.activity.lock().unreviewed.is_empty() || worker::is_worker(caller.process) {
            return Ok(());
        }
        let palace = self.clone();
        caller.wait_for(move || {
            palace.capture().unwrap_or_else(|error| tracing::debug!("the ledger is behind: {error:#}"));
            Ok(())
        })
    }

    /// Runs a change that another program makes to a segment's files.
    pub fn tamper<T>(&self, segment: SegmentId, change: impl FnOnce() -> T) -> T {
        let _turn = self.writer.lock();
        self.activity.lock().tampered.insert(segment);
        change()
    }

    /// `real` opens the file as an ordinary filesystem would.
    pub fn open_index_file(
        self: &Arc<Self>,
        opening: Opening,
        real: impl FnOnce() -> io::Result<File>,
    ) -> io::Result<IndexFile> {
        let Opening { caller, segment, part, flags } = opening;
        let guarded = self.is_in_use() && !self.activity.lock().is_unknown(segment);
        let real = || {
            let file = real()?;
            // Keeps the file from being reused as a draft for as long as it is open.
            file.lock_shared()?;
            io::Result::Ok(Arc::new(file))
        };
        let _turn = self.writer.lock();
        let kind = match (part, flags.mode, flags.truncate) {
            (Part::Pickle, _, true) if let Some(session) = self.session_of(caller, segment) => {
                Kind::Pickle(session, Mutex::new(Some(Vec::new())))
            }
            _ if !guarded => Kind::Plain(real()?),
            (Part::Pickle, OpenMode::Read, false) if self.is_load(caller) => {
                let files = self.files(segment)?;
                files.get(Part::Data).map(|data| data.lock_shared()).transpose()?;
                self.schedule_preload(segment, files.len(Part::Data));
                Kind::Loading(files.get(part).cloned().map_or_else(real, Ok)?, Arc::new(files))
            }
            (Part::Pickle, OpenMode::Read, false) => Kind::Plain(real()?),
            (_, OpenMode::Read, false) => Kind::Plain(self.next_of_load(opening)?.map_or_else(real, Ok)?),
            (_, OpenMode::Write, true) if self.is_stub(opening) => {
                // An index has appeared since this thread found none. hnswlib goes on without its stub.
                if !self.files(segment)?.fingerprint()?.is_blank() {
                    return Err(Errno::NotPermitted.error());
                }
                Kind::Plain(real()?)
            }
            (_, OpenMode::ReadWrite, false) if let Some(session) = self.keep_for_load(opening) => Kind::Graph(session),
            _ => {
                if part == Part::Pickle && self.may_load(caller) {
                    self.require_live_files(segment)?;
                }
                let file = real()?;
                let mut activity = self.activity.lock();
                activity.tampered.insert(segment);
                activity.foreign_writers.retain(|(.., file)| file.strong_count() > 0);
                activity.foreign_writers.push((segment, Arc::downgrade(&file)));
                Kind::Foreign(file)
            }
        };
        let open_handle = (flags.mode == OpenMode::Read).then(|| self.open_handle(caller, DatabaseUse::Read)).flatten();
        Ok(IndexFile { palace: self.clone(), opening, kind, _open_handle: open_handle })
    }
}

impl IndexFile {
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
        let caller = Caller { thread: Pid(thread), process: self.opening.caller.process };
        if offset == 0 {
            self.palace.begin_load(caller, self.opening.segment, Some(files.clone()), files.fingerprint()?);
        } else if let Some(load) = self.palace.activity.lock().loads.get_mut(&(caller, self.opening.segment)) {
            (load.active, load.pinned) = (Instant::now(), Some(files.clone()));
        }
        Ok(())
    }

    /// A write is about to reach the real file.
    pub fn will_write(&self) {
        let (Kind::Foreign(file), Opening { segment, part, .. }) = (&self.kind, self.opening) else { return };
        let (writes, file) = (&mut self.palace.activity.lock().foreign_writes, Arc::downgrade(file));
        writes.retain(|(.., other)| other.strong_count() > 0 && !other.ptr_eq(&file));
        writes.extend((part != Part::Pickle).then_some((segment, part, file)));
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
            session.stage.lock().read(self.opening.part, offset, buffer);
        }
    }

    /// Takes a write to a handle with no real file. True if it may have been the last one of a persist.
    pub fn stage(&self, thread: Option<u32>, offset: u64, bytes: &[u8]) -> io::Result<bool> {
        match &self.kind {
            Kind::Graph(session) => session.stage.lock().write(thread.map(Pid), self.opening.part, offset, bytes),
            Kind::Pickle(_, written) => {
                let mut written = written.lock();
                let Some(written) = written.as_mut() else { return Ok(false) };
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
        matches!(&self.kind, Kind::Pickle(session, written) if written.lock().is_some() && Pid::of_thread(thread).is_none_or(|process| process == session.process))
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
        let caller = Caller { thread: Pid(thread), process: session.process };
        if caller.thread.is_dying() == Answer::Yes {
            session.fall_behind();
            *session.stage.lock() = Stage::default();
            let reason = "torn: the process died in the middle of it; its records stay in the queue";
            self.palace.log(Some(session.process), format!("persist {}", session.segment), Verdict::Absorbed, reason);
            return Err(Errno::Io.error());
        }
        self.palace.commit(caller, session.clone(), Persist::new(pickle, ids))
    }
}

impl Drop for IndexFile {
    fn drop(&mut self) {
        let segment = self.opening.segment;
        match &self.kind {
            Kind::Foreign(_) => {
                let mut activity = self.palace.activity.lock();
                activity.tampered.insert(segment);
                if !self.opening.caller.is_identified() && self.opening.flags.mode == OpenMode::ReadWrite {
                    activity.note_unreviewed(segment);
                    self.palace.schedule_capture(&mut activity, Instant::now() + super::watcher::CAPTURE_DELAY);
                }
            }
            Kind::Graph(session) if std::mem::take(&mut *session.stage.lock()).thread.is_some() => {
                session.fall_behind();
                let reason =
                    "torn: the process closed the index before it wrote the pickle; its records stay in the queue";
                self.palace.log(Some(session.process), format!("persist {segment}"), Verdict::Absorbed, reason);
            }
            _ => {}
        }
    }
}
