//! The guarded directory, and what the palaces in it have in common.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::host::Host;
use crate::heal::{Event, Sharing};
use crate::ledger::Location;
use crate::mempalace::files::Installation;
use crate::os::disk;
use crate::os::processes::Pid;
use crate::snapshot::SnapshotStore;
use crate::store::audit::{Audit, Entry, Verdict};

pub struct Options {
    /// Whether damage is mended at mount and at admission, or only reported.
    pub heal: bool,
    /// How far back the ledger reaches.
    pub grace: Duration,
    /// The palace that MemPalace is set to use, or that the user named.
    pub configured: Option<PathBuf>,
    pub location: Location,
    pub installation: Installation,
    pub events: Box<dyn Fn(Event) + Send + Sync>,
    pub on_alarm: Box<dyn Fn(&Entry) + Send + Sync>,
}

/// How the guard gets at the directory, which depends on its front end.
pub enum Base {
    /// The directory that a mount covers.
    Covered(Arc<File>),
    /// Whatever has this name. A watched directory can be removed and made again.
    Watched(PathBuf),
}

impl Base {
    pub(super) fn dir(&self) -> PathBuf {
        match self {
            Self::Covered(dir) => disk::path_of(dir),
            Self::Watched(path) => path.clone(),
        }
    }
}

pub struct Root {
    pub base: Base,
    pub options: Options,
    pub host: Arc<dyn Host>,
    pub audit: Mutex<Audit>,
    pub changes: SyncSender<()>,
    /// The palaces that a watcher has been told are in use, whether or not they exist yet.
    pub named: Mutex<BTreeSet<PathBuf>>,
    /// Has it search the directory for palaces again.
    pub rescan: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Root {
    /// The way to its files, which leads under any mount.
    pub fn dir(&self) -> PathBuf {
        self.base.dir()
    }

    /// Its path. That of a mount changes when a directory above it is renamed.
    pub fn path(&self) -> PathBuf {
        if self.is_watched() { self.dir() } else { fs::read_link(self.dir()).unwrap_or_default() }
    }

    pub fn covered(&self) -> Option<&Arc<File>> {
        if let Base::Covered(dir) = &self.base { Some(dir) } else { None }
    }

    pub fn is_watched(&self) -> bool {
        self.covered().is_none()
    }

    pub(super) fn sharing(&self) -> Sharing {
        if self.is_watched() { Sharing::Shared } else { Sharing::Exclusive }
    }

    pub fn location(&self) -> Location {
        Location { mount: self.covered().map(|dir| (self.path(), dir.clone())), ..self.options.location.clone() }
    }

    pub(super) fn store(&self) -> anyhow::Result<SnapshotStore> {
        match self.covered() {
            Some(dir) => SnapshotStore::under_mount(&self.path(), dir.try_clone()?),
            None => SnapshotStore::under_watcher(&self.path()),
        }
    }

    /// Tells the front end that some palace has been written to, moved or removed.
    pub fn note_change(&self) {
        let _ = self.changes.try_send(());
    }

    pub fn log(&self, palace: String, by: Option<Pid>, action: String, verdict: Verdict, reason: String) {
        tracing::info!(?palace, ?action, ?verdict, ?reason, pid = by.map(|pid| pid.0));
        let entry = Entry::new(palace, by, action, verdict, reason);
        let entry = self.audit.lock().record(entry);
        if verdict == Verdict::Alarm {
            (self.options.on_alarm)(&entry);
        }
    }
}
