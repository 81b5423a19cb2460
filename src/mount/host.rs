//! The guard as a mount runs it: with SQL workers, the system's clock and the system's processes.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel, sync_channel};
use std::time::Instant;

use parking_lot::Mutex;

use super::attachment::Attachment;
use super::sql_worker::{SqlWorker, is_worker};
use crate::guard::{Caller, Guard, Host, Options, Worker};
use crate::os::Answer;
use crate::os::processes::Pid;

pub struct Mount {
    pub guard: Guard,
    pub attachment: Arc<Attachment>,
    /// Has a message once some palace has changed.
    pub changes: Mutex<Receiver<()>>,
    /// Has the path of each palace whose ledger or replicas have changed.
    pub written: Mutex<Receiver<PathBuf>>,
    /// All the settings, each as a flag of `mount`.
    pub flags: Vec<String>,
    /// What has failed that is no one palace's, by its subject.
    pub problems: Mutex<BTreeMap<&'static str, Vec<String>>>,
}

impl Mount {
    pub fn new(covered: File, mut options: Options, flags: Vec<String>) -> anyhow::Result<Self> {
        let (attachment, (sender, changes)) = (Arc::new(Attachment::default()), sync_channel(1));
        let (writer, written) = channel();
        options.location.written = Some(writer);
        let guard = Guard::new(covered.into(), options, Arc::new(System(attachment.clone())), sender)?;
        Ok(Self {
            guard,
            attachment,
            changes: changes.into(),
            written: written.into(),
            flags,
            problems: Mutex::default(),
        })
    }
}

pub fn caller(thread: u32) -> Caller {
    let (thread, is_worker) = (Pid(thread), is_worker(Pid(thread)));
    Caller { thread, process: if is_worker { thread } else { thread.process().unwrap_or(Pid::UNKNOWN) }, is_worker }
}

struct System(Arc<Attachment>);

impl Host for System {
    fn worker(&self, dir: &Path) -> Box<dyn Worker> {
        Box::new(SqlWorker::new(dir, self.0.clone()))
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
        caller(thread)
    }

    fn is_dying(&self, thread: Pid) -> Answer {
        thread.is_dying()
    }

    fn is_stopped(&self, thread: Pid) -> Answer {
        thread.is_stopped()
    }
}
