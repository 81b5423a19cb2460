//! The programs that have a palace's files open, and their commits.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::host::Caller;
use crate::os::file::{OpenFlags, OpenMode};
use crate::os::processes::Pid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DatabaseUse {
    Read,
    /// As SQLite opens it.
    ReadWrite,
    /// As `cp` opens it.
    Overwrite,
}

impl DatabaseUse {
    pub fn of(flags: OpenFlags) -> Self {
        match (flags.mode, flags.truncate) {
            (OpenMode::Read, false) => Self::Read,
            (OpenMode::ReadWrite, false) => Self::ReadWrite,
            _ => Self::Overwrite,
        }
    }
}

/// A process that has the database open for reading and writing.
struct User {
    handles: u32,
    /// How many commits there had been when it came, and how many of those since were its own.
    arrival: u64,
    commits: u64,
    /// It is palacefs, or has loaded an index as Chroma does, so what it changes is in the queue.
    uses_queue: bool,
}

#[derive(Default)]
pub struct Clients {
    users: FxHashMap<Pid, User>,
    /// Handles through which the database or its write-ahead log is being overwritten.
    copiers: u32,
    /// Handles through which the database or an index is being read by something other than SQLite's writers.
    readers: u32,
    commits: u64,
    last_use: Option<Instant>,
    files_touched: Option<Instant>,
    /// Those that have committed, and may have changed the tables with no queue row.
    unexplained: FxHashSet<Pid>,
}

impl Clients {
    pub fn open(&mut self, process: Pid, purpose: DatabaseUse, now: Instant) {
        self.last_use = Some(now);
        let newcomer = User { handles: 0, arrival: self.commits, commits: 0, uses_queue: false };
        *match purpose {
            DatabaseUse::Read => &mut self.readers,
            DatabaseUse::ReadWrite => &mut self.users.entry(process).or_insert(newcomer).handles,
            DatabaseUse::Overwrite => &mut self.copiers,
        } += 1;
    }

    /// True if it was the last handle of a user that has seen a commit.
    pub fn close(&mut self, process: Pid, purpose: DatabaseUse, now: Instant) -> bool {
        self.last_use = Some(now);
        match (purpose, self.users.get_mut(&process)) {
            (DatabaseUse::Read, _) => self.readers -= 1,
            (DatabaseUse::Overwrite, _) => self.copiers -= 1,
            (_, Some(User { handles: handles @ 2.., .. })) => *handles -= 1,
            _ => return self.users.remove(&process).is_some_and(|user| user.arrival < self.commits),
        }
        false
    }

    /// Returns whether the queue explains what it has changed.
    pub fn commit(&mut self, process: Pid, now: Instant) -> bool {
        (self.commits, self.last_use) = (self.commits + 1, Some(now));
        self.users.entry(process).and_modify(|user| user.commits += 1);
        let is_explained = self.uses_queue(process);
        self.unexplained.extend((!is_explained).then_some(process));
        is_explained
    }

    /// A watcher has seen a change to something other than the database.
    pub fn touch_files(&mut self, now: Instant) {
        (self.last_use, self.files_touched) = (Some(now), Some(now));
    }

    pub fn files_touched(&self) -> Option<Instant> {
        self.files_touched
    }

    pub fn uses_queue(&self, process: Pid) -> bool {
        self.users.get(&process).is_some_and(|user| user.uses_queue)
    }

    pub fn explain(&mut self, process: Pid) {
        self.users.entry(process).and_modify(|user| user.uses_queue = true);
        self.unexplained.remove(&process);
    }

    pub fn has_unexplained(&self) -> bool {
        !self.unexplained.is_empty()
    }

    pub fn forget_unexplained(&mut self) {
        self.unexplained.clear();
    }

    /// Whether a process has the database open, and is not known for a Chroma or for one that commits.
    pub fn is_silent(&self, process: Pid) -> bool {
        self.users.get(&process).is_some_and(|user| user.commits == 0 && !user.uses_queue)
    }

    pub fn commits(&self) -> u64 {
        self.commits
    }

    pub fn commits_by_others(&self, process: Pid) -> u64 {
        self.commits - self.users.get(&process).map_or(0, |user| user.commits)
    }

    /// How many commits there have been since the caller's process opened the database, if it may have it open. One that
    /// cannot be identified may be anyone's.
    pub fn commits_since_arrival(&self, caller: Caller) -> Option<u64> {
        let own = self.users.get(&caller.process).or(self.users.get(&Pid::UNKNOWN));
        own.or_else(|| self.users.values().find(|_| !caller.is_identified())).map(|user| self.commits - user.arrival)
    }

    /// Whether the caller's process is certain to have the database open.
    pub fn includes(&self, caller: Caller) -> bool {
        caller.is_identified() && self.users.contains_key(&caller.process)
    }

    pub fn users(&self) -> impl ExactSizeIterator<Item = Pid> {
        self.users.keys().copied()
    }

    pub fn is_overwriting(&self) -> bool {
        self.copiers > 0
    }

    /// The time since a client last committed, or opened or closed a file. `None` while one may be making a copy.
    pub fn idle_time(&self, now: Instant) -> Option<Duration> {
        (self.readers + self.copiers == 0).then(|| self.last_use.map_or(Duration::MAX, |used| now - used))
    }
}
