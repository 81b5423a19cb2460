//! The policy of a mount: what each palace allows, and when it is checked and mended.
//!
//! Each palace has three locks, taken in this order:
//!
//! 1. The *coordinator*, for long work that may wait for SQLite: admissions, persists and heals take turns at it.
//! 2. The *writer lock*, for the moment in which a segment's files or name change. It is never held while waiting for
//!    SQLite, so a rename can take it although the kernel holds the palace's directory locked until the answer.
//! 3. The *activity lock*, which says who is using the palace. It is the only one that FUSE's own threads take.

mod activity;
mod admission;
mod coordinator;
mod database;
mod erasure;
mod fence;
mod fold;
mod index_file;
mod load;
mod palace;
mod persist;
mod publication;
mod redo;
mod rename;
mod row_history;
mod sparse;
mod stage;
mod status;
mod uncommitted;
mod validation;
mod watcher;
pub mod worker;

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::os::Errno;
use crate::os::file::FileId;
use crate::os::file::Stat;

pub use admission::{DatabaseUse, OpenHandle};
use dashmap::DashMap;
pub use index_file::{IndexFile, Opening};
pub use load::Private;
pub use palace::Palace;
use parking_lot::{Condvar, Mutex};
pub use rename::{End, rename};
pub use status::{PalaceStatus, Progress, Writer};
use worker::Worker;

use crate::chroma::SegmentId;
use crate::chroma::names::{self, DATABASE};
use crate::heal::Event;
use crate::os::mounts::Presence;
use crate::os::processes::{Pid, Process};
use crate::os::removal::{self, Requested};
use crate::os::{Answer, disk};
use crate::sqlite;
use crate::store::State;
use crate::store::audit::{Audit, Entry, Verdict};

pub struct Options {
    /// Whether damage is mended at mount and at admission, or only reported.
    pub heal: bool,
    /// How long superseded and deleted vectors are kept.
    pub grace: Duration,
    /// The palace that MemPalace is set to use, or that the user named.
    pub configured: Option<PathBuf>,
    /// All the settings, each as a flag of `mount`.
    pub flags: Vec<String>,
    pub events: Box<dyn Fn(Event) + Send + Sync>,
    /// Makes the way to the database of the palace at a directory.
    pub worker: fn(&Path) -> Box<dyn Worker>,
}

/// What the palaces of a mount have in common.
pub struct Mount {
    pub options: Options,
    pub audit: Mutex<Audit>,
    pub changes: ChangeSignal,
    /// The directory that the mount covers.
    pub covered: Arc<File>,
    pub fences: fence::Fences,
    /// What has failed that is no one palace's, by its subject.
    pub problems: Mutex<std::collections::BTreeMap<&'static str, Vec<String>>>,
    presence: OnceLock<Mutex<Presence>>,
    /// The log has an entry about commits that failed since it was detached.
    told_detached: AtomicBool,
    ended: AtomicBool,
}

impl Mount {
    /// Its path, which changes when a directory above it is renamed.
    pub fn root(&self) -> PathBuf {
        fs::read_link(disk::path_of(&self.covered)).unwrap_or_default()
    }

    /// The mount has appeared, under this name in the mount table.
    pub fn attached(&self, source: &str) -> io::Result<()> {
        let _ = self.presence.set(Mutex::new(Presence::of(disk::path_of(&self.covered), source)?));
        Ok(())
    }

    /// Whether its path may no longer lead into it, as after a lazy unmount.
    pub fn is_detached(&self) -> bool {
        self.presence.get().is_some_and(|presence| presence.lock().is_mounted() != Answer::Yes)
    }

    /// The kernel has ended the connection, so no client is left.
    pub fn end(&self) {
        self.ended.store(true, Ordering::Relaxed);
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Relaxed)
    }
    pub fn log(&self, palace: String, by: Option<Pid>, action: String, verdict: Verdict, reason: String) {
        tracing::info!(?palace, ?action, ?verdict, ?reason, pid = by.map(|pid| pid.0));
        let (time, process) = (jiff::Timestamp::now(), by.map(Process::of));
        self.audit.lock().record(Entry { number: 0, time, palace, process, action, verdict, reason });
    }
}

/// Says that some palace has been written to, moved or removed.
#[derive(Default)]
pub struct ChangeSignal(Mutex<bool>, Condvar);

impl ChangeSignal {
    pub fn note(&self) {
        if !std::mem::replace(&mut *self.0.lock(), true) {
            self.1.notify_all();
        }
    }

    /// Whether there has been one since the last call, or is one by `deadline`.
    pub fn wait(&self, deadline: Option<Instant>) -> bool {
        let mut changed = self.0.lock();
        match deadline {
            Some(deadline) => drop(self.1.wait_while_until(&mut changed, |changed| !*changed, deadline)),
            None => self.1.wait_while(&mut changed, |changed| !*changed),
        }
        std::mem::take(&mut *changed)
    }
}

pub struct Guard {
    pub mount: Arc<Mount>,
    /// By device and inode, so that a palace stays the same one when it is renamed.
    palaces: DashMap<FileId, Arc<Palace>>,
}

impl Guard {
    pub fn new(covered: File, options: Options) -> anyhow::Result<Self> {
        let audit = Mutex::new(Audit::open(State::of(&disk::path_of(&covered))?)?);
        let (changes, fences, problems, presence, told_detached, ended) = Default::default();
        let covered = Arc::new(covered);
        let mount = Mount { options, audit, changes, covered, fences, problems, presence, told_detached, ended };
        Ok(Self { mount: Arc::new(mount), palaces: DashMap::new() })
    }

    /// The palaces of other backends than Chroma, backups aside, by their paths through the mount.
    pub fn other_palaces(&self) -> Vec<PathBuf> {
        let covered = disk::path_of(&self.mount.covered);
        let found = names::find_any_palaces(&covered).into_iter().filter(|dir| !names::is_palace(dir));
        let found = found.filter_map(|dir| Some(self.mount.root().join(dir.strip_prefix(&covered).ok()?)));
        let is_copy =
            |palace: &Path| names::looks_like_backup(palace.strip_prefix(self.mount.root()).unwrap_or(palace));
        found.filter(|palace| !is_copy(palace) || self.mount.options.configured.as_ref() == Some(palace)).collect()
    }

    /// The palace that a directory is, if it is one.
    pub fn palace(&self, dir: &File) -> Option<Arc<Palace>> {
        fs::symlink_metadata(disk::path_of(dir).join(DATABASE)).ok().filter(Metadata::is_file)?;
        let meta = dir.metadata().ok()?;
        let entry = self.palaces.entry(meta.id());
        entry.or_try_insert_with(|| Palace::new(self.mount.clone(), dir)).ok().map(|palace| palace.clone())
    }

    /// The palace at a path in the mount, found without going through the mount.
    pub fn palace_at(&self, path: &Path) -> anyhow::Result<Arc<Palace>> {
        let dir = File::open(disk::path_of(&self.mount.covered).join(path.strip_prefix(self.mount.root())?))?;
        self.palace(&dir).ok_or_else(|| anyhow::anyhow!("it holds no {DATABASE}"))
    }

    /// The palace that a directory has been, even if its database is gone.
    pub fn known(&self, dir: &Metadata) -> Option<Arc<Palace>> {
        self.palaces.get(&dir.id()).map(|palace| palace.clone())
    }

    /// The palace in which a thread is in the middle of persisting a segment, whatever was renamed since it began.
    pub fn persisted_by(&self, thread: u32, segment: SegmentId) -> Option<Arc<Palace>> {
        self.palaces.iter().find(|palace| palace.is_persisted_by(Pid(thread), segment)).map(|palace| palace.clone())
    }

    /// Every palace that has been used, or that a search of the mount finds.
    pub fn palaces(&self) -> Vec<Arc<Palace>> {
        let found = names::find_palaces(&disk::path_of(&self.mount.covered));
        for dir in found.iter().filter_map(|path| File::open(path).ok()) {
            self.palace(&dir);
        }
        let mut palaces: Vec<_> = self.palaces.iter().map(|palace| palace.clone()).collect();
        palaces.retain(|palace| names::is_palace(palace.dir()));
        palaces.sort_by_cached_key(|palace| palace.path());
        palaces
    }

    /// Runs `remove`, which needs `dir` empty. State that the caller cannot see does not stand in its way.
    pub fn remove_dir(&self, dir: &File, mut remove: impl FnMut() -> io::Result<()>) -> io::Result<()> {
        let (path, meta) = (disk::path_of(dir), dir.metadata()?);
        let only_state = || {
            fs::read_dir(&path)
                .is_ok_and(|mut all| all.all(|one| one.is_ok_and(|e| e.file_name() == crate::store::DIR)))
        };
        let mut outcome = remove();
        // Work that is still going on can put a file back; with the database gone, it ends soon.
        for attempt in 0..50 {
            let not_empty = outcome.as_ref().is_err_and(|error| {
                matches!(error.kind(), io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::AlreadyExists)
            });
            if !not_empty || !only_state() {
                break;
            }
            std::thread::sleep(Duration::from_millis(attempt));
            let _ = removal::remove_below(&path, crate::store::DIR.as_ref(), &Requested);
            outcome = remove();
        }
        outcome?;
        if let Some((_, palace)) = self.palaces.remove(&meta.id()) {
            palace.close();
        }
        Ok(())
    }
}

/// The thread that made a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Caller {
    pub thread: Pid,
    pub process: Pid,
}

impl Caller {
    pub fn of(thread: u32) -> Self {
        let process = if worker::is_worker(Pid(thread)) { Some(Pid(thread)) } else { Pid::of_thread(thread) };
        Self { thread: Pid(thread), process: process.unwrap_or(Pid::UNKNOWN) }
    }

    pub fn is_identified(self) -> bool {
        self.process != Pid::UNKNOWN
    }

    /// Runs `work` and waits for it, unless the caller is killed meanwhile: the kernel would not let it die unanswered.
    /// Other signals do not end the wait, since Chroma takes an interrupted `stat` for a missing index.
    fn wait_for<T: Send + 'static>(self, work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
        use std::sync::mpsc::{RecvTimeoutError, channel};
        let (done, outcome) = channel();
        std::thread::Builder::new().spawn(move || done.send(work()).is_ok())?;
        loop {
            match outcome.recv_timeout(Duration::from_millis(100)) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) if self.thread.is_dying() != Answer::Yes => {}
                Err(_) => return Err(Errno::Io.error()),
            }
        }
    }
}

/// The errno that tells a client why the guard's work failed.
fn errno(error: &anyhow::Error) -> io::Error {
    let errno = match (error.downcast_ref(), error.downcast_ref().map(io::Error::kind)) {
        (Some(sqlite::Error::Locked), _) => Errno::Busy,
        (Some(sqlite::Error::Full), _) | (_, Some(io::ErrorKind::StorageFull)) => Errno::NoSpace,
        (_, Some(io::ErrorKind::QuotaExceeded)) => Errno::QuotaExceeded,
        _ => Errno::Io,
    };
    errno.error()
}
