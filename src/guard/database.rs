//! The keeper's way to a palace's database, which depends on what has become of the mount.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Palace;
use crate::chroma::names::DATABASE;
use crate::helper::Remote;
use crate::sqlite::{Database, Error, Exclusive, Mode, Row, Statement};

pub struct KeeperDb<'a> {
    pub palace: &'a Palace,
    pub remote: Remote<'a>,
}

impl Database for KeeperDb<'_> {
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
        self.remote.run(mode, batch)
    }
}

impl KeeperDb<'_> {
    /// An index that was persisted inside a transaction is ahead of the database until that ends. Comparing the two
    /// meanwhile would take its newest vectors for those of drawers that do not exist.
    fn require_committed(&self) -> Result<(), Error> {
        let marks = self.palace.board.lock().uncommitted;
        if marks > 0 && self.remote.is_being_written()? {
            return Err(Error::Locked);
        }
        let mut board = self.palace.board.lock();
        board.uncommitted -= marks;
        if board.uncommitted > 0 { Err(Error::Locked) } else { Ok(()) }
    }
}

impl Palace {
    /// Waits for such a transaction without holding the keeper, which its next persist needs.
    pub(super) fn await_commit(self: &Arc<Self>, patience: Duration) {
        let since = Instant::now();
        while self.board.lock().uncommitted > 0 && !self.mount.is_detached() && since.elapsed() < patience {
            let ended = self.keep(patience, &|_| {}, |keeper| {
                Ok(KeeperDb { palace: self, remote: keeper.remote }.require_committed()?)
            });
            if ended.is_err() {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
    }
}
