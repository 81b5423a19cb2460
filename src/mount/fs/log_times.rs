//! Keeps the times of write-ahead logs moving.
//!
//! The kernel keeps a file's times itself, and moves them only for writes to its cache, which a log does not use. Backup
//! programs and MemPalace tell by the time whether a log has changed. So an SQL worker touches it through the mount.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::mount::host::Mount;
use crate::mount::sql_worker::SqlWorker;
use crate::os::disk::path_of;

/// One touch serves all the writes of this long.
const PACE: Duration = Duration::from_millis(10);
const IDLE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Waiting {
    /// By their paths through the mount.
    logs: BTreeSet<PathBuf>,
    has_thread: bool,
}

pub struct LogTimes {
    mount: Arc<Mount>,
    waiting: Mutex<Waiting>,
    wakeup: Condvar,
}

impl LogTimes {
    pub fn new(mount: Arc<Mount>) -> Arc<Self> {
        Arc::new(Self { mount, waiting: Mutex::default(), wakeup: Condvar::new() })
    }

    /// The touch comes later, since the kernel keeps the file locked during a write.
    pub fn note_write(self: &Arc<Self>, log: &File) {
        let Ok(path) = path_of(log).read_link() else { return };
        let (this, mut waiting) = (self.clone(), self.waiting.lock());
        waiting.logs.insert(path);
        waiting.has_thread = waiting.has_thread || std::thread::Builder::new().spawn(move || this.touch_all()).is_ok();
        self.wakeup.notify_one();
    }

    fn touch_all(&self) {
        let worker = SqlWorker::new(&path_of(&self.mount.covered), self.mount.attachment.clone());
        let mut waiting = self.waiting.lock();
        loop {
            self.wakeup.wait_while_for(&mut waiting, |waiting| waiting.logs.is_empty(), IDLE);
            let logs = std::mem::take(&mut waiting.logs);
            if logs.is_empty() {
                break;
            }
            MutexGuard::unlocked(&mut waiting, || {
                for log in logs {
                    worker.touch(&log).unwrap_or_else(|error| tracing::debug!("{log:?} keeps its time: {error}"));
                }
                std::thread::sleep(PACE);
            });
        }
        waiting.has_thread = false;
    }
}
