//! The directory that holds a palace's ledger.
//!
//! It is named after the palace's path, so it is found when the palace is gone, and a copy at another path has its own.
//! The palace has a note of the directory that it was last recorded in, by which a moved or copied one brings its past.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::Sender;

use serde::{Deserialize, Serialize};

use super::frames::FORMAT;
use crate::chroma::CollectionId;
use crate::os::disk::{self, Access, Durability, if_found};
use crate::os::file::{self, Stat};
use crate::os::locks::{self, Lock};
use crate::os::users;
use crate::store::{self, LEDGER_NOTE, State, StateDir, TooNew, read_json};

const ABOUT: &str = "ledger.json";
const MOST_ERASED: usize = 256;

/// Where ledgers are kept.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Location {
    /// The directory that the user has chosen.
    pub chosen: Option<PathBuf>,
    pub usual: Option<PathBuf>,
    /// A mount's root, and the directory that it covers.
    #[serde(skip)]
    pub mount: Option<(PathBuf, Arc<File>)>,
    /// Is sent the path of each palace whose ledger this process changes.
    #[serde(skip)]
    pub written: Option<Sender<PathBuf>>,
}

impl Location {
    pub const VARIABLE: &str = "PALACEFS_LEDGER_DIR";

    /// `chosen`, or else the directory in [`Self::VARIABLE`], or else the user's data directory.
    pub fn new(chosen: Option<&Path>) -> io::Result<Self> {
        let variable = std::env::var_os(Self::VARIABLE).filter(|value| !value.is_empty()).map(PathBuf::from);
        let chosen = chosen.or(variable.as_deref()).map(|dir| disk::real_path(&crate::mempalace::expand(dir)));
        let usual = users::data_dir().and_then(|dir| disk::real_path(&dir.join("palacefs")).ok());
        Ok(Self { chosen: chosen.transpose()?, usual, ..Self::default() })
    }

    /// The way to a path that leads under the mount.
    pub fn reach(&self, path: &Path) -> PathBuf {
        let below = self
            .mount
            .as_ref()
            .and_then(|(root, covered)| Some(disk::path_of(covered).join(path.strip_prefix(root).ok()?)));
        below.unwrap_or_else(|| path.to_owned())
    }

    pub fn note_written(&self, palace: &Path) {
        let _ = self.written.as_ref().map(|written| written.send(palace.to_owned()));
    }

    /// The palaces that have a ledger here, whether or not they still exist.
    pub fn palaces(&self) -> Vec<PathBuf> {
        let base = self.chosen.as_ref().or(self.usual.as_ref()).map(|base| self.reach(base)).unwrap_or_default();
        let names = disk::names(&base).unwrap_or_default();
        names.iter().filter_map(|name| Some(about(&base.join(name)).ok()??.palace.into())).collect()
    }

    /// Whether `owner` can keep files at `dir`, which need not exist yet, and this process can write them.
    fn serves(&self, dir: &Path, owner: Access) -> bool {
        let dir = self.reach(dir);
        let nearest = dir.ancestors().find_map(|dir| Some((dir, dir.metadata().ok()?)));
        nearest.is_some_and(|(dir, meta)| dir.parent().is_some() && owner.owns(&meta) && file::is_writable(dir))
    }
}

/// `ledger.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct About {
    pub format: u32,
    pub palace: String,
    /// Of the palace's directory, which keeps it when it is moved.
    pub inode: u64,
    /// Versions that were superseded before this time may have been erased.
    pub horizon: u64,
    /// The last collections whose files have expired, by which a replica tells those from files that were lost.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub erased: Vec<CollectionId>,
}

#[derive(Clone, Debug)]
pub struct Home {
    palace: PathBuf,
    /// `None` if the palace is gone.
    state: Option<State>,
    shown: PathBuf,
    dir: PathBuf,
    /// Other directories that have the palace's past, until [`super::migration`] has taken it over.
    earlier: Vec<PathBuf>,
    is_noted: bool,
    owner: Access,
    location: Location,
}

impl Home {
    /// It creates nothing.
    pub fn of(palace: &Path, state: Option<&State>, location: &Location) -> anyhow::Result<Self> {
        let key = &Self::key(palace);
        let owner = state.map_or_else(Access::own, State::files);
        let note = state.map(|state| disk::read(&state.file(LEDGER_NOTE), 1 << 16)).transpose().ok().flatten();
        let noted = note.map(|bytes| PathBuf::from(file::name_from_bytes(&bytes))).filter(|dir| {
            let about = location.reach(dir).join(ABOUT).symlink_metadata();
            dir.is_absolute() && about.is_ok_and(|meta| owner.owns(&meta) || Access::own().owns(&meta))
        });
        let usual = location.usual.as_ref().map(|dir| dir.join(key));
        let shown = (location.chosen.as_ref().map(|dir| dir.join(key)))
            .or_else(|| noted.clone().filter(|dir| dir.ends_with(key)))
            .or_else(|| usual.filter(|dir| state.is_none() || location.serves(dir, owner)));
        let inside = state.map(|state| state.path(StateDir::History));
        let dir = shown.as_ref().map(|dir| location.reach(dir)).or_else(|| inside.clone()).unwrap_or_default();
        let shown_inside = palace.join(StateDir::History.path());
        let noted = noted.filter(|dir| *dir != shown_inside);
        let is_noted = noted == shown;
        let earlier = [noted.map(|dir| location.reach(&dir)), inside, state.map(|state| state.path(StateDir::Ledger))];
        let may_exist = |other: &PathBuf| !matches!(if_found(other.symlink_metadata()), Ok(None));
        let earlier = earlier.into_iter().flatten().filter(|other| *other != dir && may_exist(other)).collect();
        let shown = shown.unwrap_or(shown_inside);
        let (palace, state, location) = (palace.to_owned(), state.cloned(), location.clone());
        let home = Self { palace, state, shown, dir, earlier, is_noted, owner, location };
        home.dirs().try_for_each(|dir| about(dir).map(drop))?;
        Ok(home)
    }

    pub(super) fn key(palace: &Path) -> String {
        blake3::hash(palace.as_os_str().as_encoded_bytes()).to_hex()[..32].to_owned()
    }

    /// The ledger in this very directory, apart from any palace.
    pub fn at(dir: &Path) -> anyhow::Result<Self> {
        let (owner, palace) = (Access::of(&dir.metadata()?), about(dir)?.unwrap_or_default().palace.into());
        let (shown, dir, location) = (dir.to_owned(), dir.to_owned(), Location::default());
        Ok(Self { palace, state: None, shown, dir, earlier: Vec::new(), is_noted: false, owner, location })
    }

    /// [`Self::of`] for a palace that may be gone.
    pub fn find(palace: &Path, location: &Location) -> anyhow::Result<Self> {
        let dir = location.reach(palace);
        let state = if_found(dir.metadata())?.map(|_| State::of(&dir)).transpose()?;
        Self::of(palace, state.as_ref(), location)
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    /// Waits for other processes that do the work of this name.
    pub fn lock(&self, work: &str) -> io::Result<File> {
        self.create()?;
        let path = self.dir.join(format!("{work}.lock"));
        let file = disk::options().write(true).create(true).truncate(false).open(&path)?;
        self.files().apply(&file, &path).and_then(|()| Lock::Exclusive.take(&file)).map(|()| file)
    }

    pub fn palace(&self) -> &Path {
        &self.palace
    }

    /// Its path as users know it.
    pub fn shown(&self) -> &Path {
        &self.shown
    }

    /// Whether it is in the palace, for want of a data directory, and so goes when the palace does.
    pub fn is_inside(&self) -> bool {
        self.shown == self.palace.join(StateDir::History.path())
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// All that can be read from, the one that is written to first.
    pub fn dirs(&self) -> impl Iterator<Item = &Path> {
        std::iter::once(&self.dir).chain(&self.earlier).map(PathBuf::as_path)
    }

    pub fn files(&self) -> Access {
        self.owner.with_mode(0o600)
    }

    pub fn state(&self) -> Option<&State> {
        self.state.as_ref()
    }

    pub fn about(&self) -> anyhow::Result<Option<About>> {
        self.dirs().find_map(|dir| about(dir).transpose()).transpose()
    }

    /// When anything was last recorded, in seconds since 1970.
    pub fn last_written(&self) -> u64 {
        let names = disk::names(&self.dir).unwrap_or_default().into_iter().filter(|name| name.ends_with(".log"));
        let times = names.filter_map(|name| self.dir.join(name).stat().ok());
        times.map(|meta| meta.modified_at().0.cast_unsigned()).max().unwrap_or(0)
    }

    /// Changes with the files of the collections and of the catalogue.
    pub fn signature(&self) -> io::Result<String> {
        let names = disk::names(&self.dir)?.into_iter().filter(|name| name.ends_with(".log"));
        let names = names.filter(|name| !name.starts_with(&super::files::ID.to_string()));
        let stamps = names.map(|name| disk::Stamp::at(&self.dir.join(name))).collect::<io::Result<Vec<_>>>()?;
        Ok(blake3::hash(&serde_json::to_vec(&stamps)?).to_hex()[..32].to_owned())
    }

    /// Makes the directory, and those above it.
    pub(super) fn create(&self) -> io::Result<()> {
        if let Some(state) = self.state.as_ref().filter(|_| self.is_inside()) {
            state.enter(StateDir::History)?;
        }
        self.owner.with_mode(0o700).ensure_dirs(&self.dir)
    }

    /// Whether it says whose it is, and the palace says where it is.
    pub fn is_linked(&self) -> bool {
        self.is_noted && self.dir.join(ABOUT).exists()
    }

    pub(super) fn link(&self, state: &State) -> anyhow::Result<()> {
        self.create()?;
        let horizons = self.dirs().map(about).collect::<anyhow::Result<Vec<_>>>()?.into_iter().flatten();
        let horizon = horizons.map(|about| about.horizon).max().unwrap_or(0);
        let (palace, inode) = (self.palace.to_string_lossy().into_owned(), state.home().stat()?.inode());
        self.update(|about| *about = About { palace, inode, horizon, ..about.clone() })?;
        state.enter(StateDir::Seals)?;
        Ok(state.files().replace(
            &state.file(LEDGER_NOTE),
            self.shown.as_os_str().as_encoded_bytes(),
            Durability::Synced,
        )?)
    }

    pub(super) fn note_written(&self) {
        self.location.note_written(&self.palace);
    }

    pub(super) fn note_erased(&self, collection: CollectionId) -> anyhow::Result<()> {
        self.update(|about| {
            about.erased.insert(0, collection);
            about.erased.truncate(MOST_ERASED);
        })
    }

    pub fn advance_horizon(&self, time: u64) -> anyhow::Result<()> {
        self.update(|about| about.horizon = about.horizon.max(time.min(store::now())))
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut About)) -> anyhow::Result<()> {
        let lock = locks::for_dir(&self.dir)?;
        Lock::Exclusive.take(&lock)?;
        let before = about(&self.dir)?;
        let mut about = before.clone().unwrap_or(About { format: FORMAT, ..About::default() });
        change(&mut about);
        if Some(&about) != before.as_ref() {
            self.files().replace(&self.dir.join(ABOUT), &serde_json::to_vec(&about)?, Durability::Synced)?;
        }
        Ok(())
    }

    /// A small file that only saves work. `None` if it is missing or cannot be read.
    pub fn recall<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        read_json(&self.dir.join(name)).ok()?
    }

    pub fn remember(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        if_found(self.files().replace(&self.dir.join(name), &serde_json::to_vec(value)?, Durability::Cached)).map(drop)
    }
}

/// Fails if a later palacefs has written the directory.
pub(super) fn about(dir: &Path) -> anyhow::Result<Option<About>> {
    let found = match read_json::<serde_json::Value>(&dir.join(ABOUT)) {
        // Someone who may read a palace need not be let into its ledger.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
        found => found?,
    };
    let format = found.as_ref().and_then(|found| found["format"].as_u64()).unwrap_or(0);
    let too_new = TooNew { what: "the ledger".into(), found: format.try_into().unwrap_or(u32::MAX), known: FORMAT };
    anyhow::ensure!(format <= FORMAT.into(), too_new);
    Ok(found.and_then(|found| serde_json::from_value(found).ok()))
}
