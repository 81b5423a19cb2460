//! The coordinator's way to a palace's database, which depends on what has become of the mount.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Palace;
use super::worker::WorkerDb;
use crate::chroma::names::DATABASE;
use crate::sqlite::{Database, Error, Exclusive, Mode, Row, Statement};

pub struct CoordinatorDb<'a> {
    pub palace: &'a Palace,
    pub worker_db: WorkerDb<'a>,
}

impl Database for CoordinatorDb<'_> {
    fn run(&mut self, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        let mount = &self.palace.mount;
        if mount.has_ended() {
            let path = self.palace.dir().join(DATABASE);
            mount.fences.raise(&path).map_err(|_| Error::Locked)?;
            return Exclusive { path }.run(mode, batch);
        }
        if mount.is_detached() {
            // The palace's path now leads to the covered file, on which no client's lock shows.
            return Err(Error::Failed("the mount has been detached".into()));
        }
        self.require_committed()?;
        self.worker_db.run(mode, batch)
    }
}

impl CoordinatorDb<'_> {
    /// An index that was persisted inside a transaction is ahead of the database until that ends. Comparing the two
    /// meanwhile would take its newest vectors for those of drawers that do not exist.
    fn require_committed(&self) -> Result<(), Error> {
        let marks = self.palace.activity.lock().uncommitted;
        if marks > 0 && self.worker_db.is_being_written()? {
            return Err(Error::Locked);
        }
        let mut activity = self.palace.activity.lock();
        activity.uncommitted -= marks;
        if activity.uncommitted > 0 { Err(Error::Locked) } else { Ok(()) }
    }
}

impl Palace {
    /// Waits for such a transaction without holding the coordinator, which its next persist needs.
    pub(super) fn await_commit(self: &Arc<Self>, timeout: Duration) {
        let since = Instant::now();
        while self.activity.lock().uncommitted > 0 && !self.mount.is_detached() && since.elapsed() < timeout {
            let ended = self.keep(timeout, &|_| {}, |coordinator| {
                Ok(CoordinatorDb { palace: self, worker_db: coordinator.worker_db }.require_committed()?)
            });
            if ended.is_err() {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
    }
}
