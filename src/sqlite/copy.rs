//! A copy of a database that is in use, which holds its writers up for as short a time as possible.
//!
//! In rollback mode a reader's lock stops every commit. So the file is first copied with no lock, and under the lock it
//! is only read again, from the page cache, to find the few blocks that changed. In WAL mode a reader stops nobody.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rayon::prelude::*;
use rusqlite::backup::{Backup, StepResult};
use rusqlite::{Connection, ErrorCode};
use xxhash_rust::xxh3::xxh3_128;

use super::direct::is_in_wal_mode;
use super::{Database, Direct, Error, Exclusive, Mode, SIDECARS};
use crate::os::disk::{self, Stamp, if_found, with_suffix};
use crate::os::file::FileAt;
use crate::os::file::Stat;

const BLOCK: usize = 1 << 16;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Has SQLite finish in a [`super::raw::copy`] what its journal or its log holds, so that the one file is the whole database.
pub fn settle(copy: &Path) -> Result<(), Error> {
    if SIDECARS[..2].iter().any(|part| with_suffix(copy, part).metadata().is_ok_and(|meta| meta.len() > 0)) {
        Exclusive { path: copy.to_owned() }.select(Mode::Write, "PRAGMA schema_version", &[])?;
    }
    Ok(())
}

enum Hold {
    /// A read transaction.
    Rollback(Connection),
    Wal(Connection),
    /// Nobody has this WAL database open, and connecting would leave files beside it.
    Idle(Stamp),
    /// SQLite cannot read it as it is, so it is copied as it is, with its journal.
    Raw,
}

pub struct LiveCopy {
    /// Declared first, so dropped first: closing `source` would release this process's locks on the file.
    hold: Option<Hold>,
    source: File,
    from: PathBuf,
    pub to: PathBuf,
    target: File,
    sums: Vec<u128>,
    is_wal: bool,
}

impl LiveCopy {
    /// Does the bulk of the copying, with no lock.
    pub fn begin(from: &Path, to: &Path) -> io::Result<Self> {
        let (source, target) = (File::open(from)?, disk::options().write(true).create(true).truncate(true).open(to)?);
        let (from, to, is_wal) = (from.to_owned(), to.to_owned(), is_in_wal_mode(&source)?);
        let mut copy = Self { hold: None, source, from, to, target, sums: Vec::new(), is_wal };
        if !is_wal {
            copy.refresh()?;
        }
        Ok(copy)
    }

    pub fn is_wal(&self) -> bool {
        self.is_wal
    }

    fn idle_stamp(&self) -> io::Result<Option<Stamp>> {
        Ok((!with_suffix(&self.from, "-wal").try_exists()?).then_some(Stamp::of(&self.source.stat()?)))
    }

    /// Fixes the moment that the copy will show.
    pub fn freeze(&mut self) -> anyhow::Result<()> {
        let begin = || {
            let db = Direct::new(self.from.clone(), TIMEOUT).connect(&self.from, Mode::Inspect)?;
            db.execute_batch("BEGIN")?;
            db.query_row("PRAGMA schema_version", [], |_| Ok(())).map(|()| db)
        };
        self.hold = Some(match self.idle_stamp()?.filter(|_| self.is_wal()) {
            Some(stamp) => Hold::Idle(stamp),
            None => match begin() {
                Ok(db) if db.query_row("PRAGMA journal_mode", [], |row| row.get::<_, String>(0))? == "wal" => {
                    Hold::Wal(db)
                }
                Ok(db) => Hold::Rollback(db),
                Err(error)
                    if matches!(
                        error.sqlite_error_code(),
                        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::ReadOnly)
                    ) =>
                {
                    Hold::Raw
                }
                Err(error) => return Err(Error::from(error).into()),
            },
        });
        Ok(())
    }

    /// Makes the copy exact, and lets go of the database. False if it has to be frozen and finished again.
    pub fn finish(&mut self) -> anyhow::Result<bool> {
        match self.hold.take() {
            None => Ok(false),
            Some(Hold::Rollback(_lock)) => Ok(self.refresh().map(|()| true)?),
            Some(Hold::Idle(stamp)) => Ok(self.refresh().and_then(|()| self.idle_stamp())? == Some(stamp)),
            Some(Hold::Wal(db)) => {
                self.sums.clear();
                self.target.set_len(0)?;
                let backup = || {
                    let mut target = super::unlocked::open_private(&self.to)?;
                    Backup::new(&db, &mut target)?.step(-1)
                };
                Ok(backup().map_err(Error::from)? == StepResult::Done)
            }
            Some(Hold::Raw) => {
                self.refresh()?;
                for suffix in &SIDECARS[..2] {
                    if_found(std::fs::copy(with_suffix(&self.from, suffix), with_suffix(&self.to, suffix)))?;
                }
                Ok(true)
            }
        }
    }

    pub fn thaw(&mut self) {
        self.hold = None;
    }

    /// Writes the blocks that differ from what has been copied.
    fn refresh(&mut self) -> io::Result<()> {
        let len = self.source.metadata()?.len();
        self.target.set_len(len)?;
        self.sums.resize(len.div_ceil(BLOCK as u64) as usize, 0);
        let (source, target) = (&self.source, &self.target);
        self.sums.par_iter_mut().enumerate().try_for_each_init(
            || vec![0; BLOCK],
            |buffer, (n, known)| {
                let at = (n * BLOCK) as u64;
                let block = &mut buffer[..BLOCK.min((len - at) as usize)];
                match source.read_exact_at(block, at) {
                    // It has shrunk, which the pass under the lock will see to.
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                    outcome => outcome?,
                }
                let sum = xxh3_128(block);
                if std::mem::replace(known, sum) == sum { Ok(()) } else { target.write_all_at(block, at) }
            },
        )
    }
}
