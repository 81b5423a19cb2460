//! MemPalace's files other than Chroma's: where they are, and how one is put back.
//!
//! Each release adds files, so in MemPalace's own directories all count but those that are known to hold no user's data.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::chroma::names::{self, DATABASE, KNOWLEDGE_GRAPH, Part};
use crate::os::disk::{self, Access, Durability, if_found, with_suffix};
use crate::os::file::{Meta, Stat, create_private_dir, portable};
use crate::os::removal::{Scratch, remove};
use crate::sqlite::{Database, Direct, Error, Mode, SIDECARS, Value};

/// Its peers keep their place in it by row number, so it must never be wound back.
pub const LOGSTREAM: &str = "logstream.sqlite3";
const MOST_FILES: usize = 10_000;
const NO_DATA: [&str; 7] = ["daemon", "server", "locks", "hook_state", "state", "watch", "__pycache__"];
const TRANSIENT: [&str; 10] = [".lock", ".pid", ".tmp", ".new", ".swp", "~", ".log", ".key", ".pem", ".env"];
const KNOWN: [(Place, &[&str]); 3] = [
    (Place::Beside, &["tunnels.json", "hallways.json", "diary.jsonl", "wing_config.json"]),
    (Place::Config, &["config.json", "people_map.json"]),
    (
        Place::Home,
        &[
            KNOWLEDGE_GRAPH,
            "identity.txt",
            "known_entities.json",
            "entity_registry.json",
            "known_names.json",
            "aaak_entities.md",
            "critical_facts.md",
        ],
    ),
];

/// Where MemPalace looks for a file. The last three are often one directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "lowercase")]
#[display(rename_all = "lowercase")]
pub enum Place {
    Palace,
    /// The palace's parent.
    Beside,
    /// The directory of `config.json`.
    Config,
    /// `~/.mempalace`, whatever the settings.
    Home,
}

/// Where a file was found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub place: Place,
    /// Below the place's directory.
    pub name: PathBuf,
}

pub struct OtherFile {
    pub address: Address,
    pub path: PathBuf,
    pub meta: Meta,
}

impl OtherFile {
    /// Changes whenever the file or its write-ahead log is written.
    pub fn signature(&self) -> String {
        let log = with_suffix(&self.path, "-wal").stat().ok().filter(|log| log.len() > 0);
        let one = |meta: &Meta| format!("{} {} {:?};", meta.inode(), meta.len(), meta.modified_at());
        [Some(&self.meta), log.as_ref()].into_iter().flatten().map(one).collect()
    }
}

/// MemPalace's directories in this environment, without symlinks. A daemon finds them before it mounts.
#[derive(Clone, Debug, Default)]
pub struct Installation {
    homes: Vec<PathBuf>,
    install: Option<PathBuf>,
    first_home: Option<PathBuf>,
    configured: Option<PathBuf>,
}

impl Installation {
    pub fn find() -> Self {
        let homes = super::config_dirs().unwrap_or_default();
        let homes: Vec<_> = homes.iter().filter_map(|dir| disk::real_path(dir).ok()).collect();
        let first_home = super::first_home().ok().and_then(|dir| disk::real_path(&dir).ok());
        Self {
            install: homes.iter().find(super::is_install).cloned(),
            homes,
            first_home,
            configured: super::configured(),
        }
    }

    /// The same once `palace` is MemPalace's, unless that has another palace already.
    pub fn moved_to(self, palace: &Path) -> Self {
        if self.configured.as_deref().is_some_and(|own| own != palace && names::is_any_palace(own)) {
            return self;
        }
        let usual = self.homes.iter().find(|home| self.configured.as_deref().and_then(Path::parent) == Some(home));
        let install = self.install.clone().or_else(|| usual.or(self.homes.last()).cloned());
        Self { install, configured: Some(palace.to_owned()), ..self }
    }

    /// The directories in which it may keep files.
    pub fn dirs(&self) -> impl Iterator<Item = &PathBuf> {
        self.homes.iter().chain(&self.first_home)
    }
}

/// The directories in which a palace's MemPalace keeps files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Places {
    dirs: Vec<(Place, PathBuf)>,
}

impl Places {
    /// A copy of a palace has none but itself.
    pub fn of(palace: &Path, installation: &Installation) -> Self {
        let Installation { homes, install, first_home, configured } = installation;
        let (is_configured, parent) = (configured.as_deref() == Some(palace), palace.parent());
        let beside = parent.filter(|_| is_configured || super::is_own(palace, palace, || None)).map(Path::to_owned);
        let config =
            beside.clone().filter(|dir| homes.contains(dir)).or_else(|| install.clone().filter(|_| is_configured));
        let home = first_home.clone().filter(|_| is_configured || config.is_some());
        let dirs = [
            (Place::Palace, Some(palace.to_owned())),
            (Place::Beside, beside),
            (Place::Config, config),
            (Place::Home, home),
        ];
        Self { dirs: dirs.into_iter().filter_map(|(place, dir)| Some((place, dir?))).collect() }
    }

    /// The same places by other paths.
    pub fn reached(&self, reach: impl Fn(&Path) -> PathBuf) -> Self {
        Self { dirs: self.dirs.iter().map(|(place, dir)| (*place, reach(dir))).collect() }
    }

    pub fn dir(&self, place: Place) -> Option<&Path> {
        self.dirs.iter().find(|(other, _)| *other == place).map(|(_, dir)| dir.as_path())
    }

    /// Each directory once.
    pub fn dirs(&self) -> impl Iterator<Item = (Place, &Path)> {
        let is_first =
            |(n, (_, dir)): &(usize, &(Place, PathBuf))| self.dirs[..*n].iter().all(|(_, other)| other != dir);
        self.dirs.iter().enumerate().filter(is_first).map(|(_, (place, dir))| (*place, dir.as_path()))
    }

    /// Where a file belongs, unless its name leads out of its place.
    pub fn path(&self, Address { place, name }: &Address) -> Option<PathBuf> {
        self.dir(*place).filter(|_| disk::stays_inside(name) && name.file_name().is_some()).map(|dir| dir.join(name))
    }

    /// Where a file from another machine belongs. One that only happened to be beside the palace goes to MemPalace's own
    /// directory, since here the palace's parent may be any directory.
    pub fn place_for(&self, Address { place, name }: &Address) -> Place {
        let is_known = KNOWN.iter().any(|(_, names)| names.iter().any(|known| name == Path::new(known)));
        let is_own = [Place::Config, Place::Home].iter().any(|own| self.dir(*own) == self.dir(Place::Beside));
        if *place == Place::Beside && !is_known && !is_own { Place::Config } else { *place }
    }

    /// These, and those that were recorded for the same palace: the settings that led to them may be gone.
    pub fn with_recorded(mut self, recorded: Option<&Self>) -> Self {
        let recorded = recorded.filter(|recorded| recorded.dir(Place::Palace) == self.dir(Place::Palace));
        self.dirs.extend(recorded.iter().flat_map(|recorded| recorded.dirs.clone()));
        self.dirs.sort_by_key(|(place, _)| *place);
        self.dirs.dedup_by_key(|(place, _)| *place);
        self
    }

    /// The files there are, outside the palace or `with_palace` too.
    pub fn files(&self, with_palace: bool) -> io::Result<Vec<OtherFile>> {
        let mut found = Vec::new();
        for (first, dir) in self.dirs().filter(|(place, _)| with_palace || *place != Place::Palace) {
            let is_here = |place: Place| self.dir(place) == Some(dir);
            // A palace's parent can be any directory, with files that are none of MemPalace's business.
            let takes_all = first != Place::Beside || is_here(Place::Config) || is_here(Place::Home);
            let mut all = Vec::new();
            self.walk(dir, Path::new(""), takes_all, &mut all)?;
            for (name, meta) in all {
                let known = KNOWN.iter().find(|(_, names)| names.iter().any(|known| name == Path::new(known)));
                let place = known.map(|(place, _)| *place).filter(|place| is_here(*place)).unwrap_or(first);
                let path = dir.join(&name);
                found.extend((takes_all || known.is_some()).then_some(OtherFile {
                    address: Address { place, name: portable(&name) },
                    path,
                    meta,
                }));
            }
        }
        Ok(found)
    }

    fn walk(&self, base: &Path, below: &Path, descend: bool, found: &mut Vec<(PathBuf, Meta)>) -> io::Result<()> {
        let names = disk::names_to_look_at(&base.join(below))?;
        for name in names.into_iter().filter(|name| !name.starts_with(crate::store::DIR)) {
            let (relative, path) = (below.join(&name), base.join(below).join(&name));
            let Some(meta) = if_found(path.lstat())? else { continue };
            if meta.is_dir() && descend && self.dirs().all(|(_, dir)| dir != path) && holds_data(&path, &name) {
                self.walk(base, &relative, descend, found)?;
            } else if is_data(&name) {
                // A link that leads nowhere has no data.
                let target = if meta.is_symlink() { path.stat().ok() } else { Some(meta) };
                found.extend(target.filter(|meta| meta.is_file()).map(|meta| (relative, meta)));
            }
            if found.len() > MOST_FILES {
                return Err(io::Error::other(format!("{} has more than {MOST_FILES} files", base.display())));
            }
        }
        Ok(())
    }
}

/// Whether a directory is neither MemPalace's working state, nor a palace, a ledger, an index, a backup or a program.
fn holds_data(dir: &Path, name: &str) -> bool {
    let marks = Part::ALL.map(Part::name).into_iter().chain(["pyvenv.cfg", "ledger.json"]);
    !(NO_DATA.contains(&name)
        || name.starts_with('.')
        || names::origin(name).is_some()
        || names::looks_like_backup(name.as_ref())
        || names::is_any_palace(dir)
        || marks.into_iter().any(|mark| dir.join(mark).exists()))
}

/// Whether a file of this name is neither a token, a lock or a draft, nor a backend's database or a part of any database.
pub fn is_data(name: &str) -> bool {
    let is_backend = [DATABASE, "sqlite_exact.sqlite3", "milvus.db"].iter().any(|database| name.starts_with(database));
    let is_token = name
        .to_lowercase()
        .split(|c: char| !c.is_alphanumeric())
        .any(|word| matches!(word, "token" | "tokens" | "lock"));
    !is_backend && !is_token && !TRANSIENT.iter().chain(&SIDECARS).any(|end| name.ends_with(end))
}

/// Whether a write to a file of this name can change one that [`is_data`].
pub fn bears_on_data(name: &std::ffi::OsStr) -> bool {
    name.to_str().is_some_and(|name| is_data(name.trim_end_matches("-wal")) && !name.starts_with(crate::store::DIR))
        && Part::named(name).is_none()
}

/// The last row of a logstream, if it has any.
pub fn last_event(logstream: &mut dyn Database) -> Result<Option<i64>, Error> {
    let rows = logstream.select(Mode::Read, "SELECT max(rowid) FROM events", &[])?;
    Ok(if let [Value::Integer(row)] = rows.concat()[..] { Some(row) } else { None })
}

/// Gives the file at `path` what `fill` writes, in one step. The caller has kept what it had.
pub fn put(path: &Path, mode: u32, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let path = &disk::real_path(path)?;
    let dir = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    create_private_dir(dir)?;
    Access::of(&dir.metadata()?).with_mode(mode & 0o777).replace_with(path, Durability::Synced, |file| {
        fill(file)?;
        if !names::is_database(path) {
            return Ok(());
        }
        // A log left beside the old file would be played into the new one, so it is folded into the old one first.
        if with_suffix(path, "-wal").try_exists()? || with_suffix(path, "-journal").try_exists()? {
            // SQLite recovers at the first transaction, and checkpoints when the last connection closes.
            let _ = Direct::new(path.to_owned(), Duration::from_secs(1)).run(Mode::Write, &[]);
        }
        SIDECARS.iter().try_for_each(|suffix| remove(&with_suffix(path, suffix), &Scratch))
    })
}

/// Copies the files in the palace `from` that are `wanted`, with their logs, in place of those in the palace `to`.
pub fn carry_over(from: &Path, to: &Path, wanted: impl Fn(&Path) -> bool) -> io::Result<()> {
    let places = Places { dirs: vec![(Place::Palace, from.to_owned())] };
    for OtherFile { address, path, meta } in places.files(true)?.into_iter().filter(|file| wanted(&file.address.name)) {
        for suffix in ["", SIDECARS[0], SIDECARS[1]] {
            if let Some(mut file) = if_found(fs::File::open(with_suffix(&path, suffix)))? {
                let target = with_suffix(&to.join(&address.name), suffix);
                put(&target, meta.permission_bits(), |mut new| io::copy(&mut file, &mut new).map(drop))?;
            }
        }
    }
    Ok(())
}
