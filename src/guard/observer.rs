//! Under a watcher: what has changed in a palace, by the stamps of its files. Events only say when to look.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use crate::chroma::names::{self, DATABASE};
use crate::mempalace::files::{OtherFile, Places};
use crate::os::disk::{self, Stamp, if_found, with_suffix};
use crate::os::file::{Identity, Stat};
use crate::sqlite::SIDECARS;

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
    files: Listing,
    /// The directories that have been written to since they were last asked for.
    pub changed: BTreeSet<String>,
    other_files: Vec<(PathBuf, String)>,
}

/// The stamps of what is at or in each name.
type Listing = BTreeMap<String, Vec<(String, Option<Stamp>)>>;

impl Observer {
    /// What differs from the last look. What cannot be read counts as changed once.
    pub fn look(&mut self, palace: &Path) -> Changes {
        let (database, files) = (database(palace).ok(), files(palace).unwrap_or_default());
        let identity = |database: &Database| database.file.map(|(identity, _)| identity);
        let replaced =
            self.database.as_ref().zip(database.as_ref()).is_some_and(|(old, new)| identity(old) != identity(new));
        let changes = Changes { database: self.database != database, replaced, files: self.files != files };
        let written = files.iter().filter(|(name, stamps)| self.files.get(*name) != Some(stamps));
        self.changed.extend(written.map(|(name, _)| name.clone()));
        (self.database, self.files) = (database, files);
        changes
    }

    /// Whether MemPalace's other files differ from the last look at them.
    pub fn look_at_other_files(&mut self, places: &Places) -> bool {
        let sign = |file: &OtherFile| (file.path.clone(), file.signature());
        let found = places.files(true).unwrap_or_default().iter().map(sign).collect();
        std::mem::replace(&mut self.other_files, found) != self.other_files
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

/// Tools such as rsync write each file under another name first, so those count too.
fn files(palace: &Path) -> io::Result<Listing> {
    let is_sqlites =
        |name: &str| name.strip_prefix(DATABASE).is_some_and(|end| end.is_empty() || SIDECARS.contains(&end));
    let mut listing = Listing::new();
    for name in disk::names_to_look_at(palace)?.into_iter().filter(|name| !is_sqlites(name)) {
        let path = palace.join(&name);
        if name.contains(DATABASE) {
            listing.insert(name.clone(), vec![(name, Stamp::at(&path)?)]);
        } else if !name.starts_with('.') && path.is_dir() {
            let entries = names::origin(&name).and_then(|_| disk::names(&path).ok()).unwrap_or_default();
            let stamp = |entry: String| Stamp::at(&path.join(&entry)).map(|stamp| (entry, stamp));
            listing.insert(name, entries.into_iter().map(stamp).collect::<io::Result<_>>()?);
        }
    }
    Ok(listing)
}
