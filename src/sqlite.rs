//! Ways to reach a SQLite file. Each runs a batch of statements as one transaction and then lets go of the file,
//! so palacefs never holds a lock between two calls. Only a [`Follower`] keeps a descriptor, and only [`Held`] a lock.

pub mod copy;
mod direct;
mod held;
pub mod log_copy;
pub mod raw;
pub mod rebuild;
mod unlocked;

use derive_more::From;
pub use direct::{Direct, count_of_commits, field_hash, is_in_wal_mode};
pub use held::Held;
use serde::{Deserialize, Serialize};
pub use unlocked::{Exclusive, Follower, UnlockedDb, open_private};

/// End the names of the files that SQLite keeps beside a database.
pub const SIDECARS: [&str; 3] = ["-journal", "-wal", "-shm"];

#[derive(Clone, Debug, PartialEq, From, Serialize, Deserialize)]
pub enum Value {
    Null,
    #[from]
    Integer(i64),
    /// By its bits, since JSON has no infinity.
    Real(u64),
    #[from(&str, String)]
    Text(String),
    Blob(#[serde(with = "const_hex::serde::no_prefix")] Vec<u8>),
}

impl Value {
    pub fn integer(&self) -> Option<i64> {
        if let Self::Integer(number) = self { Some(*number) } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statement {
    sql: String,
    params: Vec<Value>,
}

impl Statement {
    /// The SQL is a constant, so nothing read from a palace can become part of it.
    pub fn new(sql: &'static str, params: impl Into<Vec<Value>>) -> Self {
        Self { sql: sql.to_owned(), params: params.into() }
    }

    /// Every row of a table.
    pub fn all_of(table: &str) -> Self {
        Self { sql: format!("SELECT * FROM {}", quoted(table)), params: Vec::new() }
    }
}

/// A name as SQL takes it for a name, whatever is in it.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub type Row = Vec<Value>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// Changes no file, even where a crash left a transaction to roll back.
    Inspect,
    /// Reads as any client would, which includes SQLite's own recovery.
    Read,
    /// Reads what is committed, also if a writer has locked readers out. That writer must be standing still.
    PastWriter,
    Write,
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("the database is locked by another process; try again when it has finished")]
    Locked,
    #[error(
        "the database is corrupt ({0}); `palacefs heal` makes it again if the ledger has it; otherwise restore it from a snapshot or a backup"
    )]
    Corrupt(String),
    #[error("the disk that holds the database is full")]
    Full,
    #[error("the database could not be read in the time allowed")]
    TimeUp,
    #[error("the database cannot be used: {0}")]
    Failed(String),
}

pub trait Database {
    /// The rows of each statement, in order.
    fn run(&mut self, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error>;

    /// Whether it keeps the write lock from one call to the next. A call that writes gives that up.
    fn is_holding(&self) -> bool {
        false
    }

    /// [`raw::overwrite`], with the names of two files beside the database.
    fn overwrite(&mut self, _kept: &str, _new: &str) -> Result<(), Error> {
        Err(Error::Failed("it cannot be written this way".into()))
    }

    /// The rows of one statement.
    fn select(&mut self, mode: Mode, sql: &'static str, params: &[Value]) -> Result<Vec<Row>, Error> {
        Ok(self.run(mode, &[Statement::new(sql, params)])?.pop().unwrap_or_default())
    }
}

/// [`Database::run`] for a batch of known size.
pub fn query<const N: usize>(db: &mut dyn Database, mode: Mode, batch: [Statement; N]) -> Result<[Vec<Row>; N], Error> {
    db.run(mode, &batch)?.try_into().map_err(|_| Error::Failed("a statement went unanswered".into()))
}
