//! The guard's host in a real daemon: the system's clock and the system's processes.

use std::path::Path;
use std::time::Instant;

use crate::guard::{Caller, Host, Worker};
use crate::os::Answer;
use crate::os::processes::Pid;

pub struct System<Workers> {
    /// Makes the worker for a palace.
    pub worker: Workers,
    pub is_worker: fn(Pid) -> bool,
}

pub fn caller(thread: u32, is_worker: fn(Pid) -> bool) -> Caller {
    let (thread, is_worker) = (Pid(thread), is_worker(Pid(thread)));
    Caller { thread, process: if is_worker { thread } else { thread.process().unwrap_or(Pid::UNKNOWN) }, is_worker }
}

impl<Workers: Fn(&Path) -> Box<dyn Worker> + Send + Sync> Host for System<Workers> {
    fn worker(&self, dir: &Path) -> Box<dyn Worker> {
        (self.worker)(dir)
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn time(&self) -> u64 {
        crate::store::now()
    }

    fn spawn(&self, work: Box<dyn FnOnce() + Send>) -> bool {
        std::thread::Builder::new().name("background".into()).spawn(work).is_ok()
    }

    fn caller(&self, thread: u32) -> Caller {
        caller(thread, self.is_worker)
    }

    fn is_dying(&self, thread: Pid) -> Answer {
        thread.is_dying()
    }

    fn is_stopped(&self, thread: Pid) -> Answer {
        thread.is_stopped()
    }
}
