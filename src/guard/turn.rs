//! One turn at a palace's coordinator, and its way to the database.

use std::time::Duration;

use super::activity::{Flags, Problem};
use super::host::Worker;
use super::palace::{MEND_DELAY, Palace};
use super::schedule::Task;
use crate::chroma::catalogue::Collection;
use crate::chroma::names::DATABASE;
use crate::heal::{PalaceContext, intent, quarantine, redo};
use crate::sqlite::{Database, Error, Mode, Row, Statement};

/// What each of the coordinator's parts is given to work with.
pub struct Turn<'a> {
    pub palace: &'a Palace,
    pub context: PalaceContext<'a>,
    pub db: WorkerDb<'a>,
}

impl Turn<'_> {
    pub fn finish_renames(&mut self) -> anyhow::Result<()> {
        while self.palace.is(Flags::RENAMING) {
            quarantine::finish_renames(&mut self.context)?;
            let _turn = self.palace.writer.lock();
            self.palace.set(Flags::RENAMING, intent::any(&self.context.state)?);
        }
        Ok(())
    }

    /// Nothing here may fail a persist. What is not redone now is redone after the next commit.
    pub fn redo(&mut self, collection: &Collection) {
        if let Err(error) = redo::run(&mut self.context, collection) {
            tracing::debug!("undone changes were not looked for: {error:#}");
        }
    }
}

#[derive(Clone, Copy)]
pub struct WorkerDb<'a> {
    pub palace: &'a Palace,
    pub worker: &'a dyn Worker,
    pub timeout: Duration,
}

impl WorkerDb<'_> {
    /// An index that was persisted inside a transaction is ahead of the database until that ends. Comparing the two
    /// meanwhile would take its newest vectors for those of drawers that do not exist.
    pub fn require_committed(&self) -> Result<(), Error> {
        let persists = self.palace.activity().unreviewed.uncommitted();
        let has_ended = persists == 0 || self.worker.writer(self.timeout)?.is_none();
        if has_ended && self.palace.activity().unreviewed.commit(persists) { Ok(()) } else { Err(Error::Locked) }
    }

    /// For a watcher. A mount sees the copier open the log.
    fn require_no_log_copy(&self) -> Result<(), Error> {
        let before = std::mem::take(&mut self.palace.activity().log);
        let outcome = before.renew(&self.palace.dir().join(DATABASE)).map(|now| self.palace.activity().log = now);
        let problem = || format!("a program is writing {DATABASE}-wal; the watcher waits until it has finished");
        self.palace.activity().problems.report(Problem::Background("wait for a copy"), outcome.is_err().then(problem));
        outcome.inspect_err(|_| self.palace.schedule.within(Task::Mend, MEND_DELAY))
    }
}

impl Database for WorkerDb<'_> {
    fn run(&mut self, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        self.require_committed()?;
        (self.palace.root.is_watched() && mode != Mode::Inspect).then(|| self.require_no_log_copy()).transpose()?;
        self.worker.run(self.timeout, mode, batch)
    }

    fn overwrite(&mut self, kept: &str, new: &str) -> Result<(), Error> {
        self.worker.overwrite(self.timeout, kept, new)
    }
}
