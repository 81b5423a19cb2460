//! Under a watcher: what has changed in a palace, by the stamps of its files. Events only say when to look.

use std::io;
use std::path::Path;

use crate::chroma::names::{self, DATABASE, Part};
use crate::os::disk::{self, Stamp, if_found, with_suffix};
use crate::os::file::{Identity, Stat};

#[derive(Default)]
pub struct Changes {
    pub database: bool,
    /// Another file has the database's name, or none has.
    pub replaced: bool,
    /// An index, or the names in the palace.
    pub files: bool,
}

#[derive(PartialEq)]
struct Database {
    file: Option<(Identity, Stamp)>,
    /// Its length and when it was written. Its stamp changes each time that root opens the database.
    log: Option<(u64, (i64, i64))>,
}

#[derive(Default)]
pub struct Observer {
    database: Option<Database>,
    files: Vec<(String, Vec<Option<Stamp>>)>,
}

impl Observer {
    /// What differs from the last look. What cannot be read counts as changed once.
    pub fn look(&mut self, palace: &Path) -> Changes {
        let (database, files) = (database(palace).ok(), files(palace).unwrap_or_default());
        let identity = |database: &Database| database.file.map(|(identity, _)| identity);
        let replaced =
            self.database.as_ref().zip(database.as_ref()).is_some_and(|(old, new)| identity(old) != identity(new));
        let changes = Changes { database: self.database != database, replaced, files: self.files != files };
        *self = Self { database, files };
        changes
    }
}

fn database(palace: &Path) -> io::Result<Database> {
    let path = palace.join(DATABASE);
    let (file, log) = (if_found(path.lstat())?, if_found(with_suffix(&path, "-wal").lstat())?);
    Ok(Database {
        file: file.map(|meta| (Identity::of(&meta), Stamp::of(&meta))),
        log: log.filter(|log| log.len() > 0).map(|log| (log.len(), log.modified_at())),
    })
}

fn files(palace: &Path) -> io::Result<Vec<(String, Vec<Option<Stamp>>)>> {
    let stamps = |name: String| {
        let parts = Part::ALL.iter().filter(|_| names::origin(&name).is_some());
        let stamps = parts.map(|part| Stamp::at(&palace.join(&name).join(part.name()))).collect::<io::Result<_>>()?;
        Ok((name, stamps))
    };
    let is_listed = |name: &String| !name.starts_with('.') && palace.join(name).is_dir();
    disk::names(palace)?.into_iter().filter(is_listed).map(stamps).collect()
}
