//! What a heal is given to work with.

use std::path::{Path, PathBuf};

use crate::chroma::SegmentId;
use crate::index::draft::WriterLock;
use crate::ledger::Home;
use crate::sqlite::Database;
use crate::store::State;
use crate::store::audit::Verdict;

/// What a heal tells its caller while it works.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Event {
    Plan {
        collection: String,
        steps: Vec<String>,
    },
    Progress {
        done: usize,
        total: usize,
    },
    /// Something that the user should know, and the log should have.
    Notice {
        action: String,
        verdict: Verdict,
        reason: String,
    },
}

pub type Events<'a> = &'a (dyn Fn(Event) + Sync);

/// Whether other programs can be using a palace's index files unseen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Nobody has the palace open, or a mount stands between.
    Exclusive,
    /// So their writes wait during a diagnosis, and a mended index gets a new id, and never the old one's place.
    Shared,
}

/// A palace, and the means to read and change it.
pub struct PalaceContext<'a> {
    /// Where its files are. For the daemon that is under the mount, while `db` goes through it.
    pub dir: &'a Path,
    /// Its path as users know it.
    pub name: &'a Path,
    pub db: &'a mut dyn Database,
    pub state: State,
    pub home: Home,
    pub writer: &'a WriterLock,
    pub events: Events<'a>,
    pub sharing: Sharing,
}

impl<'a> PalaceContext<'a> {
    /// The same, with another way to its database.
    pub fn with_database<'b>(&'b self, db: &'b mut dyn Database) -> PalaceContext<'b> {
        PalaceContext { db, state: self.state.clone(), home: self.home.clone(), ..*self }
    }

    pub fn segment_dir(&self, segment: SegmentId) -> PathBuf {
        self.dir.join(segment.to_string())
    }

    pub fn progress(&self) -> impl Fn(usize, usize) + Sync + use<'a> {
        let events = self.events;
        move |done, total| {
            if done % 500 == 0 || done == total {
                events(Event::Progress { done, total });
            }
        }
    }
}
