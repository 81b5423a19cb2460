//! How the guard reaches a palace's database. The front end supplies the way, since the guard must take the same locks as
//! the palace's other clients.

use std::ffi::OsString;
use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;

use crate::chroma::SegmentId;
use crate::os::processes::Pid;
use crate::sqlite::{Database, Error, Mode, Row, Statement};

/// A client of one palace that acts for the guard. Each call fails with [`Error::Locked`] after `timeout`.
pub trait Worker: Send {
    /// As [`Database::run`].
    fn run(&self, timeout: Duration, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error>;
    /// Whether another client is in a write transaction.
    fn is_being_written(&self, timeout: Duration) -> Result<bool, Error>;
    /// Returns once everything that was written to these scratch files has reached the guard.
    fn drain(&self, timeout: Duration, aliases: &[OsString]) -> Result<(), Error>;
    /// Has the kernel read a part of a segment's data file, for a client that is about to.
    fn preload(&self, timeout: Duration, segment: SegmentId, part: Range<u64>) -> Result<(), Error>;
    /// Frees what it holds until the next call.
    fn rest(&self);
}

/// A worker, and how long it may wait.
#[derive(Clone, Copy)]
pub struct WorkerDb<'a> {
    pub worker: &'a dyn Worker,
    pub timeout: Duration,
}

impl WorkerDb<'_> {
    pub fn is_being_written(self) -> Result<bool, Error> {
        self.worker.is_being_written(self.timeout)
    }

    pub fn drain(self, aliases: &[OsString]) -> Result<(), Error> {
        self.worker.drain(self.timeout, aliases)
    }

    pub fn preload(self, segment: SegmentId, part: Range<u64>) -> Result<(), Error> {
        self.worker.preload(self.timeout, segment, part)
    }
}

impl Database for WorkerDb<'_> {
    fn run(&mut self, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        self.worker.run(self.timeout, mode, batch)
    }
}

static PROCESSES: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// Makes a process known as a worker for as long as this value lives.
pub struct Registration(Pid);

impl Registration {
    pub fn of(process: Pid) -> Self {
        PROCESSES.lock().push(process);
        Self(process)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        PROCESSES.lock().retain(|process| *process != self.0);
    }
}

/// Whether a request comes from the guard itself, which must never wait at its own gates.
pub fn is_worker(process: Pid) -> bool {
    PROCESSES.lock().contains(&process)
}
