//! The policy of a mount: what each palace allows, and when it is checked and mended.
//!
//! Each palace has three locks, taken in this order:
//!
//! 1. The *keeper*, for long work that may wait for SQLite: admissions, persists and heals take turns at it.
//! 2. The *writer lock*, for the moment in which a segment's files or name change. It is never held while waiting for
//!    SQLite, so a rename can take it although the kernel holds the palace's directory locked until the answer.
//! 3. The *board*, which says who is using the palace. It is the only one that FUSE's own threads take.

mod admission;
mod board;
mod database;
mod erasure;
mod fence;
mod fold;
mod index_file;
mod keeper;
mod load;
mod palace;
mod persist;
mod publication;
mod recent;
mod redo;
mod rename;
mod sparse;
mod stage;
mod uncommitted;
mod vetting;
mod watcher;

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub use admission::{DatabaseUse, Ticket};
use dashmap::DashMap;
pub use index_file::{IndexFile, Opening};
pub use load::Private;
pub use palace::Palace;
use parking_lot::{Condvar, Mutex};
pub use rename::{End, rename};

use crate::chroma::SegmentId;
use crate::chroma::names::{self, DATABASE};
use crate::heal::Event;
use crate::state::State;
use crate::state::audit::{Audit, Entry, Verdict};
use crate::system::mounts::Presence;
use crate::system::processes::{Pid, Process};
use crate::system::removal::{self, Requested};
use crate::system::{Answer, disk};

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
}

/// What the palaces of a mount have in common.
pub struct Mount {
    pub options: Options,
    pub audit: Mutex<Audit>,
    pub stir: Stir,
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
pub struct Stir(Mutex<bool>, Condvar);

impl Stir {
    pub fn note(&self) {
        if !std::mem::replace(&mut *self.0.lock(), true) {
            self.1.notify_all();
        }
    }

    /// Whether there has been one since the last call, or is one by `deadline`.
    pub fn wait(&self, deadline: Option<Instant>) -> bool {
        let mut stirred = self.0.lock();
        match deadline {
            Some(deadline) => drop(self.1.wait_while_until(&mut stirred, |stirred| !*stirred, deadline)),
            None => self.1.wait_while(&mut stirred, |stirred| !*stirred),
        }
        std::mem::take(&mut *stirred)
    }
}

pub struct Guard {
    pub mount: Arc<Mount>,
    /// By device and inode, so that a palace stays the same one when it is renamed.
    palaces: DashMap<(u64, u64), Arc<Palace>>,
}

impl Guard {
    pub fn new(covered: File, options: Options) -> anyhow::Result<Self> {
        let audit = Mutex::new(Audit::open(State::of(&disk::path_of(&covered))?)?);
        let (stir, fences, problems, presence, told_detached, ended) = Default::default();
        let covered = Arc::new(covered);
        let mount = Mount { options, audit, stir, covered, fences, problems, presence, told_detached, ended };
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
        let entry = self.palaces.entry((meta.dev(), meta.ino()));
        entry.or_try_insert_with(|| Palace::new(self.mount.clone(), dir)).ok().map(|palace| palace.clone())
    }

    /// The palace at a path in the mount, found without going through the mount.
    pub fn palace_at(&self, path: &Path) -> anyhow::Result<Arc<Palace>> {
        let dir = File::open(disk::path_of(&self.mount.covered).join(path.strip_prefix(self.mount.root())?))?;
        self.palace(&dir).ok_or_else(|| anyhow::anyhow!("it holds no {DATABASE}"))
    }

    /// The palace that a directory has been, even if its database is gone.
    pub fn known(&self, dir: &Metadata) -> Option<Arc<Palace>> {
        self.palaces.get(&(dir.dev(), dir.ino())).map(|palace| palace.clone())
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
                .is_ok_and(|mut all| all.all(|one| one.is_ok_and(|e| e.file_name() == crate::state::DIR)))
        };
        let mut outcome = remove();
        // Work that is still going on can put a file back; with the database gone, it ends soon.
        for attempt in 0..50 {
            let not_empty = outcome
                .as_ref()
                .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::ENOTEMPTY | libc::EEXIST)));
            if !not_empty || !only_state() {
                break;
            }
            std::thread::sleep(Duration::from_millis(attempt));
            let _ = removal::remove_below(&path, crate::state::DIR.as_ref(), &Requested);
            outcome = remove();
        }
        outcome?;
        if let Some((_, palace)) = self.palaces.remove(&(meta.dev(), meta.ino())) {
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
        let process = if crate::helper::is_helper(Pid(thread)) { Some(Pid(thread)) } else { Pid::of_thread(thread) };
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
                Err(_) => return Err(io::Error::from_raw_os_error(libc::EIO)),
            }
        }
    }
}

/// The errno that tells a client why the guard's work failed.
fn errno(error: &anyhow::Error) -> io::Error {
    let code = match error.downcast_ref() {
        Some(crate::sqlite::Error::Locked) => Some(libc::EBUSY),
        Some(crate::sqlite::Error::Full) => Some(libc::ENOSPC),
        _ => error
            .downcast_ref()
            .and_then(io::Error::raw_os_error)
            .filter(|code| matches!(*code, libc::ENOSPC | libc::EDQUOT)),
    };
    io::Error::from_raw_os_error(code.unwrap_or(libc::EIO))
}
