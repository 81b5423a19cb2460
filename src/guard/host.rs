//! What a front end gives the guard: its way to each database, its clock and its view of processes.

use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::chroma::SegmentId;
use crate::os::Answer;
use crate::os::processes::Pid;
use crate::sqlite::{Error, Mode, Row, Statement};

pub trait Host: Send + Sync {
    /// The worker for the palace at `dir`.
    fn worker(&self, dir: &Path) -> Box<dyn Worker>;
    fn now(&self) -> Instant;
    /// Seconds since 1970.
    fn time(&self) -> u64;
    /// Starts a palace's background thread. False if there is none.
    fn spawn(&self, work: Box<dyn FnOnce() + Send>) -> bool;
    fn caller(&self, thread: u32) -> Caller;
    fn is_dying(&self, thread: Pid) -> Answer;
    fn is_stopped(&self, thread: Pid) -> Answer;
}

/// A client of one palace that acts for the guard, with the same locks as all others. Each call fails with
/// [`Error::Locked`] after `timeout`.
pub trait Worker: Send {
    /// As [`crate::sqlite::Database::run`].
    fn run(&self, timeout: Duration, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error>;
    /// As [`crate::sqlite::Database::overwrite`].
    fn overwrite(&self, timeout: Duration, kept: &str, new: &str) -> Result<(), Error>;
    /// The client that is in a write transaction. It is asked only after a persist that a mount has staged.
    fn writer(&self, _timeout: Duration) -> Result<Option<Pid>, Error> {
        Err(Error::Failed("only a mount can tell".into()))
    }
    /// Returns once everything that was written to these scratch files has reached the guard. Only a mount has any.
    fn drain(&self, _timeout: Duration, _aliases: &[OsString]) -> Result<(), Error> {
        Err(Error::Failed("there are no scratch files without a mount".into()))
    }
    /// Has the kernel read a part of a segment's data file, for a client that is about to.
    fn preload(&self, _timeout: Duration, _segment: SegmentId, _part: Range<u64>) -> Result<(), Error> {
        Ok(())
    }
    /// Frees what it holds until the next call.
    fn rest(&self) {}
}

/// The thread that made a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Caller {
    pub thread: Pid,
    pub process: Pid,
    /// It is a [`Worker`], which must never wait at the guard's own gates.
    pub is_worker: bool,
}

impl Caller {
    pub fn is_identified(self) -> bool {
        self.process != Pid::UNKNOWN
    }
}
