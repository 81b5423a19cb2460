//! The guarded directory, and what the palaces in it have in common.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use parking_lot::Mutex;

use super::host::Host;
use crate::heal::Event;
use crate::ledger::Location;
use crate::mempalace::files::Installation;
use crate::os::disk;
use crate::os::processes::Pid;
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

pub struct Root {
    /// It leads under any mount.
    pub dir: Arc<File>,
    pub options: Options,
    pub host: Arc<dyn Host>,
    pub audit: Mutex<Audit>,
    pub changes: SyncSender<()>,
}

impl Root {
    /// Its path, which changes when a directory above it is renamed.
    pub fn path(&self) -> PathBuf {
        fs::read_link(disk::path_of(&self.dir)).unwrap_or_default()
    }

    pub fn location(&self) -> Location {
        Location { mount: Some((self.path(), self.dir.clone())), ..self.options.location.clone() }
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
