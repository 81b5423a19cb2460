//! Which palaces a command is about, and who does the work on each: its daemon if it is guarded, else this process.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::de::DeserializeOwned;

use crate::chroma::SegmentId;
use crate::chroma::names::{self, DATABASE};
use crate::daemon::control::{self, Client, FrontEnd};
use crate::daemon::request::Request;
use crate::guard::upkeep::Daemon;
use crate::heal::evidence::Supplied;
use crate::heal::rebuild::{self, Rebuilt};
use crate::heal::report::PalaceReport;
use crate::heal::{self, Events, PalaceContext, RepairMode, Sharing, gc, quarantine};
use crate::index::draft::WriterLock;
use crate::ledger::{Home, Location};
use crate::mempalace;
use crate::os::locks::{self, Lock};
use crate::os::processes::Busy;
use crate::os::{disk, holders};
use crate::sqlite::Direct;
use crate::store::State;
use crate::store::audit::Verdict;

const TIMEOUT: Duration = Duration::from_secs(5);

/// The path that the user gave, or else MemPalace's palace; absolute and without symlinks.
pub fn resolve(path: Option<&Path>) -> anyhow::Result<PathBuf> {
    let path = path.map_or_else(mempalace::palace, |path| Ok(mempalace::expand(path)))?;
    disk::real_path(&path).with_context(|| format!("cannot find {}", path.display()))
}

/// The palace at `path`, the one that `path` is a file or segment of, or those below it.
pub fn palaces(path: Option<&Path>) -> anyhow::Result<Vec<PathBuf>> {
    let path = resolve(path)?;
    match path.read_dir() {
        Err(error) if error.kind() == std::io::ErrorKind::NotConnected => {
            bail!("the daemon that guarded {} has died; run `palacefs mount` or `palacefs unmount`", path.display())
        }
        Err(error) if !path.ends_with(DATABASE) || !path.is_file() => {
            return Err(error).with_context(|| format!("cannot read {}", path.display()));
        }
        _ => {}
    }
    let mut found = names::find_palaces(&path);
    if found.is_empty() {
        let linked = disk::real_path(&path.join("palace"))?;
        found.extend(
            [Some(&*linked), path.parent()].into_iter().flatten().find(|dir| names::is_palace(dir)).map(Path::to_owned),
        );
    }
    if let Some(backend) = names::other_backend(&path).filter(|_| found.is_empty()) {
        bail!("{} uses MemPalace's {backend} backend, of which palacefs can only take snapshots", path.display());
    }
    ensure!(!found.is_empty(), "there is no palace at {}: no {DATABASE} is in it or below it", path.display());
    Ok(found)
}

/// As [`palaces`], for a command that changes things. A backup is only ever changed when it is named itself.
pub fn palaces_in_use(path: Option<&Path>) -> anyhow::Result<Vec<PathBuf>> {
    let (asked, mut found) = (resolve(path)?, palaces(path)?);
    found.retain(|palace| !names::looks_like_backup(palace.strip_prefix(&asked).unwrap_or(Path::new(""))));
    ensure!(!found.is_empty(), "{} holds only backups; name one to work on it", asked.display());
    let configured = mempalace::configured();
    let is_main = |palace: &PathBuf| mempalace::is_own(palace, palace, || configured.clone());
    if found.iter().any(is_main) {
        found.retain(is_main);
    }
    Ok(found)
}

/// The daemon that guards a palace, if there is one and this user can reach it.
fn daemon_of(palace: &Path) -> Option<Client> {
    control::find(palace)?.connect().ok()
}

/// Stands for whichever daemon guards each palace.
pub struct Daemons;

impl Daemons {
    /// Has the daemon look whether the palace's replicas are behind.
    pub fn replicate(&self, palace: &Path) {
        daemon_of(palace).map(|mut daemon| daemon.ask::<()>(&Request::Replicate { palace: palace.into() }, &|_| {}));
    }
}

impl Daemon for Daemons {
    fn is_gated(&self, palace: &Path) -> bool {
        daemon_of(palace).is_some_and(|mut daemon| daemon.is_gated(palace))
    }

    fn record(&self, palace: &Path, action: String, verdict: Verdict, reason: String) {
        let request = Request::Record { palace: palace.to_string_lossy().into_owned(), action, verdict, reason };
        daemon_of(palace).map(|mut daemon| daemon.ask::<()>(&request, &|_| {}));
    }

    fn level(&self, palace: &Path) {
        daemon_of(palace).map(|mut daemon| daemon.ask::<()>(&Request::Level { palace: palace.into() }, &|_| {}));
    }

    fn home(&self, palace: &Path) -> anyhow::Result<Home> {
        let Some(running) = control::find(palace) else { return Home::find(palace, &Location::new(None)?) };
        let mut daemon = running.connect()?;
        let location = daemon.ask(&Request::Location, &|_| {})?;
        let covered = (running.front_end == FrontEnd::Mount).then(|| daemon.covered()).transpose()?;
        Home::find(palace, &Location { mount: covered.map(|covered| (running.root, covered.into())), ..location })
    }
}

pub struct PalaceClient {
    pub palace: PathBuf,
    daemon: Option<Client>,
    /// Keeps other commands, and a mount, away from a palace that this process changes.
    _lock: Option<File>,
}

impl PalaceClient {
    /// For reading. Anyone who can read a mounted palace can check it, though only its owner gets at the ledger.
    pub fn reading(palace: &Path) -> Self {
        Self { palace: palace.to_owned(), daemon: daemon_of(palace), _lock: None }
    }

    pub fn changing(palace: &Path) -> anyhow::Result<Self> {
        let client = Self::beside_others(palace)?;
        if client.daemon.is_none() {
            holders::require_unused(palace, &names::databases(palace))?;
        }
        Ok(client)
    }

    /// For work that other programs may go on beside.
    pub fn beside_others(palace: &Path) -> anyhow::Result<Self> {
        let shown = palace.display();
        let lock = locks::for_dir(palace).with_context(|| format!("cannot open {shown}"))?;
        let locked = Lock::Exclusive.try_take(&lock);
        if let Some(running) = control::find(palace) {
            return Ok(Self { palace: palace.to_owned(), daemon: Some(running.connect()?), _lock: None });
        }
        if matches!(locked, Ok(false)) {
            return Err(Busy(format!("another palacefs command is working on {shown}; let it finish")).into());
        }
        Ok(Self { _lock: Some(lock), ..Self::reading(palace) })
    }

    pub fn database(&self) -> Direct {
        Direct::new(self.palace.join(DATABASE), TIMEOUT)
    }

    /// Does the work in this process, which only reaches palacefs's own files if the palace is not mounted.
    pub fn here<T>(
        &self,
        events: Events<'_>,
        work: impl FnOnce(&mut PalaceContext<'_>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let (dir, state, writer) = (&self.palace, State::of(&self.palace)?, &WriterLock::default());
        let home = Home::of(dir, Some(&state), &Location::new(None)?)?;
        let (db, sharing) = (&mut self.database(), Sharing::Exclusive);
        work(&mut PalaceContext { dir, name: dir, db, state, home, writer, events, sharing })
    }

    /// Has the daemon do `request`, or else does the same `work` here.
    fn run<T: DeserializeOwned>(
        &mut self,
        request: impl FnOnce(OsString) -> Request,
        events: Events<'_>,
        work: impl FnOnce(&mut PalaceContext<'_>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        match &mut self.daemon {
            Some(daemon) => daemon.ask(&request(self.palace.clone().into()), events),
            None => self.here(events, work),
        }
    }

    pub fn heal_palace(&mut self, repair: RepairMode, supplied: &Supplied, events: Events<'_>) -> PalaceReport {
        let request = |palace| match (repair, supplied.clone()) {
            (RepairMode::Heal, supplied) => Request::Heal { palace, supplied },
            (_, supplied) => Request::Check { palace, supplied },
        };
        let report = self.run(request, events, |context| Ok(heal::heal_palace(context, repair, supplied)));
        report.unwrap_or_else(|error| PalaceReport::new(&self.palace).conclude(Some(error)))
    }

    pub fn is_guarded(&self) -> bool {
        self.daemon.is_some()
    }

    /// Gets all that the palace holds into its ledger.
    pub fn level(&mut self, events: Events<'_>) -> anyhow::Result<()> {
        self.run(|palace| Request::Level { palace }, events, heal::level)
    }

    pub fn replace_database(&mut self, events: Events<'_>) -> anyhow::Result<Rebuilt> {
        self.run(|palace| Request::ReplaceDatabase { palace }, events, rebuild::replace_database)
    }

    pub fn collect(&mut self, dry_run: bool) -> anyhow::Result<Vec<gc::Disposal>> {
        self.run(|palace| Request::Gc { palace, dry_run }, &|_| {}, |context| gc::collect(context, dry_run, &|_| true))
    }

    /// Returns the directory's new name, and whether a new index has taken its place.
    pub fn quarantine(&mut self, segment: SegmentId, events: Events<'_>) -> anyhow::Result<(String, bool)> {
        let request = |palace| Request::Quarantine { palace, segment };
        self.run(request, events, |context| Ok((quarantine::set_aside(context, segment)?, false)))
    }
}
