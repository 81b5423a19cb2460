//! SQLite in this process, by the same path and with the same locks as any other client.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use rusqlite::functions::FunctionFlags;
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{Connection, ErrorCode, OpenFlags, ToSql, ffi};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Database, Error, Mode, Row, Statement, Value};
use crate::os::disk::{Stamp, with_suffix};
use crate::os::file::{FileAt, Stat, for_library, whole};

/// The largest database that is copied in order to look past an interrupted transaction.
const COPY_LIMIT: u64 = 2 << 30;

pub struct Direct {
    pub path: PathBuf,
    /// How long to wait for another process's lock.
    pub timeout: Duration,
    /// When to give up on a statement, with [`Error::TimeUp`].
    pub deadline: Option<Instant>,
}

impl Database for Direct {
    fn run(&mut self, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        let meta = fs::metadata(&self.path).map_err(failed)?;
        if !meta.is_file() {
            return Err(Error::Failed("it is not a regular file".into()));
        }
        let idle = (mode != Mode::Write).then(|| self.idle_wal()).flatten();
        if let Some(rows) = idle.and_then(|stamp| self.read_idle_wal(stamp, batch)) {
            return rows;
        }
        // What has disturbed that read may be a copy, whose log a connection that can write would remove.
        match self
            .connect(&self.path, if idle.is_some() { Mode::Inspect } else { mode })
            .and_then(|db| transact(&db, mode, batch))
        {
            Err(error)
                if error.sqlite_error().is_some_and(|e| e.extended_code.get() == ffi::SQLITE_READONLY_ROLLBACK) =>
            {
                self.read_rolled_back_copy(meta.len(), batch)
            }
            outcome => match outcome.map_err(Error::from) {
                Err(Error::Locked) if mode == Mode::PastWriter => self.read_rolled_back_copy(meta.len(), batch),
                outcome => outcome,
            },
        }
    }

    fn overwrite(&mut self, kept: &str, new: &str) -> Result<(), Error> {
        super::raw::overwrite(&self.path, &self.path.with_file_name(kept), &self.path.with_file_name(new), self.timeout)
    }
}

impl Direct {
    pub fn new(path: PathBuf, timeout: Duration) -> Self {
        Self { path, timeout, deadline: None }
    }

    /// Runs `work` as one write transaction, which is committed only if it succeeds.
    pub fn write<T>(&self, work: impl FnOnce(&Connection) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let db = self.begin().map_err(Error::from)?;
        let outcome = work(&db)?;
        db.execute_batch("COMMIT").map_err(Error::from)?;
        Ok(outcome)
    }

    pub(super) fn begin(&self) -> rusqlite::Result<Connection> {
        let db = self.connect(&self.path, Mode::Write)?;
        // Chroma's `segments` refers to a table that does not exist.
        db.execute_batch("PRAGMA foreign_keys = OFF; BEGIN IMMEDIATE").map(|()| db)
    }

    fn limit(&self, db: &mut Connection) -> rusqlite::Result<()> {
        db.progress_handler(10_000, self.deadline.map(|deadline| move || Instant::now() > deadline))
    }

    pub(super) fn connect(&self, path: &Path, mode: Mode) -> rusqlite::Result<Connection> {
        let access =
            if mode == Mode::Inspect { OpenFlags::SQLITE_OPEN_READ_ONLY } else { OpenFlags::SQLITE_OPEN_READ_WRITE };
        let mut db = Connection::open_with_flags(
            uri(path, ""),
            access | OpenFlags::SQLITE_OPEN_URI | OpenFlags::SQLITE_OPEN_NO_MUTEX,
        )?;
        // SQLite's own handler backs off to 100 ms, and then misses the gaps between busy writers.
        let (timeout, mut since) = (self.timeout, Instant::now());
        db.busy_handler(Some(move |attempt| {
            if attempt == 0 {
                since = Instant::now();
            }
            std::thread::sleep(Duration::from_millis(if attempt < 2000 { 1 } else { 10 }));
            since.elapsed() < timeout
        }))?;
        self.limit(&mut db)?;
        if cfg!(target_os = "macos") {
            // A plain sync leaves the data in the drive's cache there.
            db.execute_batch("PRAGMA fullfsync = ON")?;
        }
        Ok(db)
    }

    fn stamp_without_log(&self) -> Option<Stamp> {
        let has_none = matches!(with_suffix(&self.path, "-wal").try_exists(), Ok(false));
        has_none.then(|| self.path.stat().ok()).flatten().as_ref().map(Stamp::of)
    }

    /// The stamp of a database in WAL mode that nobody has open.
    fn idle_wal(&self) -> Option<Stamp> {
        let is_wal = || fs::File::open(&self.path).and_then(|file| is_in_wal_mode(&file)).unwrap_or(false);
        self.stamp_without_log().filter(|_| is_wal())
    }

    /// Connecting to a WAL database that nobody has open would create `-wal` and `-shm` files, under the feet of
    /// whoever is copying the palace. Without them the main file is the whole database, for as long as it stays the same.
    fn read_idle_wal(&self, before: Stamp, batch: &[Statement]) -> Option<Result<Vec<Vec<Row>>, Error>> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        let rows = Connection::open_with_flags(uri(&self.path, "immutable=1"), flags)
            .and_then(|mut db| self.limit(&mut db).and_then(|()| transact(&db, Mode::Inspect, batch)));
        (self.stamp_without_log() == Some(before)).then(|| Ok(rows?))
    }

    fn read_rolled_back_copy(&self, len: u64, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        if len > COPY_LIMIT {
            return Err(Error::Failed(
                "a transaction is unfinished; if no process is writing, run `palacefs heal`".into(),
            ));
        }
        let scratch = tempfile::tempdir().map_err(failed)?;
        let copy = scratch.path().join("copy");
        for suffix in ["-journal", ""] {
            let from = fs::File::open(with_suffix(&self.path, suffix)).map_err(failed)?;
            let mut to = fs::File::create(with_suffix(&copy, suffix)).map_err(failed)?;
            whole(&from).and_then(|from| std::io::copy(&mut from.take(COPY_LIMIT), &mut to)).map_err(failed)?;
        }
        Ok(transact(&self.connect(&copy, Mode::Read)?, Mode::Read, batch)?)
    }
}

pub fn is_in_wal_mode(database: &fs::File) -> std::io::Result<bool> {
    let mut write_version = [0];
    database.read_at(&mut write_version, 18).map(|_| write_version == [2])
}

/// The number in a database's header that each commit raises. In WAL mode there is none.
pub fn count_of_commits(database: &Path) -> std::io::Result<Option<u32>> {
    let (file, mut count) = (fs::File::open(database)?, [0; 4]);
    file.read_at(&mut count, 24)?;
    Ok((!is_in_wal_mode(&file)?).then_some(u32::from_be_bytes(count)))
}

/// A `file:` URI in which `?`, `#` and `%` in the path stay part of the path.
pub(super) fn uri(path: &Path, query: &str) -> String {
    let escape = |&byte: &u8| match byte {
        b'/' | b'.' | b'-' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    format!("file:{}?{query}", for_library(path).as_os_str().as_encoded_bytes().iter().map(escape).collect::<String>())
}

pub(super) fn transact(db: &Connection, mode: Mode, batch: &[Statement]) -> rusqlite::Result<Vec<Vec<Row>>> {
    define_functions(db).and_then(|()| answer(db, mode, batch))
}

pub(super) fn define_functions(db: &Connection) -> rusqlite::Result<()> {
    // Lets a statement compare texts without carrying them out of SQLite.
    db.create_scalar_function("text_hash", 1, FunctionFlags::SQLITE_DETERMINISTIC, |call| {
        Ok(call.get_raw(0).as_bytes().ok().map(|text| xxh3_64(text).cast_signed()))
    })?;
    db.create_scalar_function("field_hash", 6, FunctionFlags::SQLITE_DETERMINISTIC, |call| {
        let (key, in_list) = (call.get_raw(0).as_bytes().unwrap_or_default(), call.get::<bool>(1)?);
        Ok(hash_columns(key, in_list, (2..6).map(|column| call.get_raw(column))))
    })?;
    db.create_scalar_function("is_torn", 1, FunctionFlags::SQLITE_DETERMINISTIC, |call| {
        Ok(match call.get_raw(0) {
            ValueRef::Null => false,
            ValueRef::Text(text) => !is_json_object(text),
            _ => true,
        })
    })
}

/// [`transact`], on a connection that has its functions.
pub(super) fn answer(db: &Connection, mode: Mode, batch: &[Statement]) -> rusqlite::Result<Vec<Vec<Row>>> {
    db.execute_batch(if mode == Mode::Write { "BEGIN IMMEDIATE" } else { "BEGIN" })?;
    let answers = run_each(db, batch)?;
    db.execute_batch("COMMIT").map(|()| answers)
}

pub(super) fn run_each(db: &Connection, batch: &[Statement]) -> rusqlite::Result<Vec<Vec<Row>>> {
    let mut answers = Vec::new();
    for statement in batch {
        let mut prepared = db.prepare_cached(&statement.sql)?;
        let columns = prepared.column_count();
        let rows = prepared.query_map(rusqlite::params_from_iter(&statement.params), |row| {
            (0..columns).map(|column| row.get_ref(column).map(Value::from)).collect()
        })?;
        answers.push(rows.collect::<rusqlite::Result<_>>()?);
    }
    Ok(answers)
}

/// The SQL function of this name: a hash of a key and of the first of its columns that is not null. Sums of it do not
/// overflow, and a real number's last bits, which depend on who parsed it, do not count.
pub fn field_hash(key: &str, in_list: bool, columns: &[Value]) -> i64 {
    hash_columns(key.as_bytes(), in_list, columns.iter().map(ValueRef::from))
}

fn hash_columns<'a>(key: &[u8], in_list: bool, columns: impl Iterator<Item = ValueRef<'a>>) -> i64 {
    let Some((column, value)) = (0..).zip(columns).find(|(_, value)| *value != ValueRef::Null) else { return 0 };
    let seed = xxh3_64_with_seed(key, 2 * column + u64::from(in_list));
    let hash = match value {
        ValueRef::Text(text) => xxh3_64_with_seed(text.to_str_lossy().as_bytes(), seed),
        ValueRef::Integer(number) => xxh3_64_with_seed(&number.to_le_bytes(), seed),
        ValueRef::Real(number) => {
            xxh3_64_with_seed(&((number + 0.0).to_bits().wrapping_add(0x555) >> 12).to_le_bytes(), seed)
        }
        ValueRef::Null | ValueRef::Blob(_) => 0,
    };
    (hash >> 24).cast_signed()
}

/// Python's JSON has words for numbers that are not finite, which SQLite's and serde's lack.
fn is_json_object(text: &[u8]) -> bool {
    let parses = |text: &str| text.starts_with('{') && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    let finite = |text: &str| text.replace("NaN", "0").replace("Infinity", "0");
    std::str::from_utf8(text).is_ok_and(|text| parses(text.trim_start()) || parses(&finite(text)))
}

fn failed(error: std::io::Error) -> Error {
    Error::Failed(error.to_string())
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => Self::Locked,
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Self::Corrupt(error.to_string()),
            Some(ErrorCode::DiskFull) => Self::Full,
            Some(ErrorCode::OperationInterrupted) => Self::TimeUp,
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<ValueRef<'_>> for Value {
    fn from(value: ValueRef<'_>) -> Self {
        match value {
            ValueRef::Null => Self::Null,
            ValueRef::Integer(number) => Self::Integer(number),
            ValueRef::Real(number) => Self::Real(number.to_bits()),
            ValueRef::Text(text) => Self::Text(text.to_str_lossy().into_owned()),
            ValueRef::Blob(bytes) => Self::Blob(bytes.to_vec()),
        }
    }
}

impl<'a> From<&'a Value> for ValueRef<'a> {
    fn from(value: &'a Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Integer(number) => Self::Integer(*number),
            Value::Real(bits) => Self::Real(f64::from_bits(*bits)),
            Value::Text(text) => Self::Text(text.as_bytes()),
            Value::Blob(bytes) => Self::Blob(bytes),
        }
    }
}

impl ToSql for Value {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        match self {
            Self::Null => assign.assign_null(),
            Self::Integer(number) => assign.assign_int(*number),
            Self::Real(bits) => assign.assign_real(f64::from_bits(*bits)),
            Self::Text(text) => assign.assign_transient_text(text),
            Self::Blob(bytes) => assign.assign_transient_blob(bytes),
        }
    }
}
