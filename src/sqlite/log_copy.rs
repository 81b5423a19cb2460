//! A write-ahead log that is being copied in. The last connection to close would fold in the part that has come, and
//! remove the file under its copier.

use std::cell::LazyCell;
use std::path::Path;

use super::Error;
use crate::os::disk::with_suffix;
use crate::os::file::{Identity, Stat};
use crate::os::holders::holders;
use crate::os::{locks, retry};

/// Fails with [`Error::Locked`] if a program has the log open for writing and not the database, which SQLite never has.
pub fn require_none(database: &Path) -> Result<(), Error> {
    let log = with_suffix(database, "-wal");
    let holders_of = |file: &Path| holders(file, &[file.to_owned()]).unwrap_or_default().into_iter();
    let is_clear = || {
        let users = LazyCell::new(|| Vec::from_iter(holders_of(database).map(|user| user.process.pid)));
        !log.exists() || holders_of(&log).all(|one| one.only_reads || users.contains(&one.process.pid))
    };
    // A SQLite can close its files between two looks.
    if retry(&[50, 200], is_clear) { Ok(()) } else { Err(Error::Locked) }
}

/// The log that was last found to be SQLite's own. Listing the open files takes too long to do it before each batch.
#[derive(Clone, Copy, Default)]
pub struct Vetted(Option<Identity>);

impl Vetted {
    /// As [`require_none`], unless the log is still that one and is in use. This opens and closes the database, so the
    /// process must have no connection to it.
    pub fn renew(self, database: &Path) -> Result<Self, Error> {
        let log = with_suffix(database, "-wal").stat().ok().as_ref().map(Identity::of);
        let is_unused = || locks::lock_database(database).is_ok_and(|lock| lock.is_some());
        (log.is_some() && (log != self.0 || is_unused())).then(|| require_none(database)).transpose()?;
        Ok(Self(log))
    }
}
