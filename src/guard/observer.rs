//! Under a watcher: what has changed in a palace, by the stamps of its files. Events only say when to look.

use std::io;
use std::path::Path;

use crate::chroma::names::{self, Part};
use crate::heal::recording::DatabaseFiles;
use crate::os::disk::{self, Stamp};

#[derive(Default)]
pub struct Changes {
    pub database: bool,
    /// Another file has the database's name, or none has.
    pub replaced: bool,
    /// An index, or the names in the palace.
    pub files: bool,
}

#[derive(Default)]
pub struct Observer {
    database: Option<DatabaseFiles>,
    files: Vec<(String, Vec<Option<Stamp>>)>,
}

impl Observer {
    /// What differs from the last look. What cannot be read counts as changed once.
    pub fn look(&mut self, palace: &Path) -> Changes {
        let (database, files) = (DatabaseFiles::of(palace).ok(), files(palace).unwrap_or_default());
        let replaced = self.database.as_ref().zip(database.as_ref()).is_some_and(|(old, new)| !old.is_same_file(new));
        let changes = Changes { database: self.database != database, replaced, files: self.files != files };
        *self = Self { database, files };
        changes
    }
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
