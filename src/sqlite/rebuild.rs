//! Makes a database anew from the rows of its tables, with indexes that are built afresh.
//!
//! `REINDEX` and `VACUUM` walk the old indexes, so they fail on a damaged one. Editing a damaged file could spread the
//! damage, so the new database is made aside, and then copied over the old one in one transaction.

use std::path::Path;

use rusqlite::backup::{Backup, StepResult};
use rusqlite::{Connection, OpenFlags};

use super::direct::uri;
use super::{Direct, Error, Mode};

/// A database that no other connection can read or write while this lives.
pub struct Locked(Connection);

impl Locked {
    pub fn open(database: &Direct) -> Result<Self, Error> {
        let db = database.connect(&database.path, Mode::Write)?;
        db.execute_batch("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")?;
        Ok(Self(db))
    }

    /// Copies every page, sound or not, into an empty file.
    pub fn copy_to(&self, path: &Path) -> Result<(), Error> {
        copy(&self.0, &mut open(path)?)
    }

    pub fn overwrite_with(&mut self, path: &Path) -> Result<(), Error> {
        copy(&open(path)?, &mut self.0)
    }
}

fn open(path: &Path) -> rusqlite::Result<Connection> {
    Connection::open_with_flags(uri(path, ""), OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_URI)
}

fn copy(from: &Connection, to: &mut Connection) -> Result<(), Error> {
    if Backup::new(from, to)?.step(-1)? == StepResult::Done { Ok(()) } else { Err(Error::Locked) }
}

/// Fills the empty file `to` from `from`. Tables whose names start with `derived` are left out, and `derive` makes them.
pub fn rebuild(from: &Path, to: &Path, derived: &str, derive: &[&str]) -> Result<(), Error> {
    let db = open(to)?;
    db.execute("ATTACH ? AS old", [uri(from, "immutable=1")])?;
    for setting in ["page_size", "auto_vacuum", "user_version", "application_id"] {
        let value: i64 = db.pragma_query_value(Some("old"), setting, |row| row.get(0))?;
        db.pragma_update(Some("main"), setting, value)?;
    }
    db.execute_batch("PRAGMA foreign_keys = OFF; PRAGMA main.journal_mode = OFF; BEGIN")?;
    let objects =
        "SELECT type, name, sql FROM old.sqlite_schema WHERE sql IS NOT NULL AND instr(tbl_name, 'sqlite_') != 1
        AND instr(tbl_name, ?) != 1 ORDER BY type != 'table', rowid";
    let objects: Vec<(String, String, String)> =
        db.prepare(objects)?.query_map([derived], |row| row.try_into())?.collect::<Result<_, _>>()?;
    for (kind, name, definition) in objects {
        db.execute(&definition, [])?;
        if kind == "table" {
            // Naming the columns keeps SQLite from copying the old indexes along with the rows.
            let statement = r#"SELECT printf('INSERT INTO main."%w" (%s) SELECT %s FROM old."%w" NOT INDEXED', ?1, columns, columns, ?1)
                FROM (SELECT group_concat(printf('"%w"', name)) AS columns FROM pragma_table_info(?1, 'main'))"#;
            db.execute(&db.query_row(statement, [&name], |row| row.get::<_, String>(0))?, [])?;
        }
    }
    db.execute_batch("COMMIT; DETACH old; BEGIN")?;
    derive.iter().try_for_each(|sql| db.execute_batch(sql))?;
    Ok(db.execute_batch("COMMIT")?)
}
