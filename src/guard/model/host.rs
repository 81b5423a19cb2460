//! A host with no mount: SQLite in this process, a clock that the test moves, and processes that are only numbers.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::chroma::names::DATABASE;
use crate::guard::{Caller, Host, Worker};
use crate::os::Answer;
use crate::os::processes::Pid;
use crate::sqlite::{Database, Direct, Error, Mode, Row, Statement};

pub struct TestHost {
    start: Instant,
    pub elapsed: Mutex<Duration>,
    pub killed: Mutex<Vec<Pid>>,
    /// While it is set, someone else holds the database's lock.
    pub locked: Arc<AtomicBool>,
}

impl TestHost {
    pub fn new() -> Arc<Self> {
        let (elapsed, killed, locked) = Default::default();
        Arc::new(Self { start: Instant::now(), elapsed, killed, locked })
    }
}

impl Host for TestHost {
    fn worker(&self, dir: &Path) -> Box<dyn Worker> {
        Box::new(TestWorker { path: dir.join(DATABASE), locked: self.locked.clone() })
    }

    fn now(&self) -> Instant {
        self.start + *self.elapsed.lock()
    }

    fn time(&self) -> u64 {
        crate::store::now() + self.elapsed.lock().as_secs()
    }

    /// The test runs the tasks itself.
    fn spawn(&self, _: Box<dyn FnOnce() + Send>) -> bool {
        false
    }

    fn caller(&self, thread: u32) -> Caller {
        Caller { thread: Pid(thread), process: Pid(thread), is_worker: false }
    }

    fn is_dying(&self, thread: Pid) -> Answer {
        Some(self.killed.lock().contains(&thread)).into()
    }

    fn is_stopped(&self, _: Pid) -> Answer {
        Answer::No
    }
}

struct TestWorker {
    path: PathBuf,
    locked: Arc<AtomicBool>,
}

impl Worker for TestWorker {
    fn run(&self, _: Duration, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        if self.locked.load(Ordering::Relaxed) {
            return Err(Error::Locked);
        }
        Direct::new(self.path.clone(), Duration::ZERO).run(mode, batch)
    }

    fn overwrite(&self, _: Duration, kept: &str, new: &str) -> Result<(), Error> {
        Direct::new(self.path.clone(), Duration::ZERO).overwrite(kept, new)
    }

    fn writer(&self, _: Duration) -> Result<Option<Pid>, Error> {
        Ok(self.locked.load(Ordering::Relaxed).then_some(Pid::UNKNOWN))
    }
}
