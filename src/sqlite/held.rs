//! A way to a database that keeps other writers waiting, so that several batches see one state.
//!
//! While it is open, this process must not open and close the file otherwise: that would release its locks.

use rusqlite::Connection;

use super::direct::{define_functions, run_each};
use super::{Database, Direct, Error, Mode, Row, Statement};

/// It takes the write lock at its first batch, and keeps it until it is dropped or a batch that writes is committed.
pub struct Held {
    direct: Direct,
    transaction: Option<Connection>,
}

impl Held {
    pub fn new(direct: Direct) -> Self {
        Self { direct, transaction: None }
    }
}

impl Database for Held {
    fn run(&mut self, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        let begin = || self.direct.begin().and_then(|db| define_functions(&db).map(|()| db));
        let db = self.transaction.take().map_or_else(begin, Ok)?;
        if mode == Mode::Write && !db.is_autocommit() {
            let rows = run_each(&db, batch)?;
            return Ok(db.execute_batch("COMMIT").map(|()| rows)?);
        }
        let db = self.transaction.insert(db);
        if db.is_autocommit() {
            return Err(Error::Failed("an earlier error has ended the transaction".into()));
        }
        Ok(run_each(db, batch)?)
    }

    fn is_holding(&self) -> bool {
        true
    }
}
