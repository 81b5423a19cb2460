//! When each piece of a palace's background work is due. With nothing due, no timer runs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::host::Host;
use crate::chroma::SegmentId;

/// Of those that are due, the first here is done first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    /// Read an index's data into the cache while Chroma is still busy with the pickle.
    Preload(SegmentId),
    /// Give a spare the many slots that it lacks.
    Level,
    /// Copy the queue into the ledger.
    Capture,
    /// Under a watcher: verify what has changed, and mend it if need be.
    Mend,
    /// Under a watcher: shorten the queue, and remove retired indexes.
    Purge,
    Clear,
    /// Record MemPalace's other files.
    Files,
    /// Compare the tables with the ledger, if a program that is no Chroma has committed.
    Explain,
    /// Compare them whoever has.
    Compare,
    Fold,
    /// Let go of the worker and of the indexes in memory.
    Rest,
    Erase,
}

#[derive(Default)]
struct Due {
    tasks: BTreeMap<Task, Instant>,
    /// In seconds since 1970, so that the days on which the machine sleeps count.
    erasure: Option<u64>,
    started: bool,
    closed: bool,
}

pub struct Schedule {
    host: Arc<dyn Host>,
    /// Starts the thread that calls [`Self::next`], so that a palace with no work has none.
    start: Box<dyn Fn() -> bool + Send + Sync>,
    due: Mutex<Due>,
    wakeup: Condvar,
}

impl Schedule {
    pub fn new(host: Arc<dyn Host>, start: Box<dyn Fn() -> bool + Send + Sync>) -> Self {
        Self { host, start, due: Mutex::default(), wakeup: Condvar::new() }
    }

    /// Makes a task due after `delay`, or with `None` not at all.
    pub fn set(&self, task: Task, delay: Option<Duration>) {
        let mut due = self.due.lock();
        due.tasks.remove(&task);
        due.tasks.extend(delay.map(|delay| (task, self.host.now() + delay)));
        self.wake(&mut due);
    }

    /// Makes a task due after `delay` at the latest.
    pub fn within(&self, task: Task, delay: Duration) {
        let (when, mut due) = (self.host.now() + delay, self.due.lock());
        if due.tasks.get(&task).is_none_or(|earlier| when < *earlier) {
            due.tasks.insert(task, when);
            self.wake(&mut due);
        }
    }

    /// Makes a task due after `delay`, unless it is due already.
    pub fn postpone(&self, task: Task, delay: Duration) {
        let (now, mut due) = (self.host.now(), self.due.lock());
        if due.tasks.get(&task).is_none_or(|when| *when > now) {
            due.tasks.insert(task, now + delay);
            self.wake(&mut due);
        }
    }

    pub fn erase_at(&self, time: Option<u64>) {
        let mut due = self.due.lock();
        due.erasure = time;
        self.wake(&mut due);
    }

    pub fn erase_by(&self, time: u64) {
        let mut due = self.due.lock();
        due.erasure = Some(due.erasure.map_or(time, |earlier| earlier.min(time)));
        self.wake(&mut due);
    }

    pub fn close(&self) {
        self.due.lock().closed = true;
        self.wakeup.notify_all();
    }

    fn wake(&self, due: &mut Due) {
        due.started = due.started || (self.start)();
        self.wakeup.notify_all();
    }

    /// Takes a task that is due. With `wait` it returns `None` only once the schedule is closed.
    pub fn next(&self, wait: bool) -> Option<Task> {
        let mut due = self.due.lock();
        while !due.closed {
            let (now, time) = (self.host.now(), self.host.time());
            if let Some((task, _)) = due.tasks.extract_if(.., |_, when| *when <= now).next() {
                return Some(task);
            }
            if due.erasure.take_if(|when| *when <= time).is_some() {
                return Some(Task::Erase);
            }
            let erasure = due.erasure.map(|when| Duration::from_secs(when - time));
            match due.tasks.values().map(|when| *when - now).chain(erasure).min() {
                _ if !wait => break,
                Some(delay) => drop(self.wakeup.wait_for(&mut due, delay)),
                None => self.wakeup.wait(&mut due),
            }
        }
        None
    }
}
