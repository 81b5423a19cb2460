//! What a command can ask of a daemon.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::chroma::SegmentId;
use crate::heal::evidence::Supplied;
use crate::store::audit::Verdict;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Status,
    Log {
        after: u64,
    },
    Check {
        palace: OsString,
        supplied: Supplied,
    },
    Heal {
        palace: OsString,
        supplied: Supplied,
    },
    Quarantine {
        palace: OsString,
        segment: SegmentId,
    },
    Gc {
        palace: OsString,
        dry_run: bool,
    },
    /// Gets all that the palace holds into its ledger.
    Level {
        palace: OsString,
    },
    /// Makes a corrupt database again from the ledger.
    ReplaceDatabase {
        palace: OsString,
    },
    /// Looks whether the palace's replicas are behind.
    Replicate {
        palace: OsString,
    },
    /// Where the daemon keeps ledgers.
    Location,
    /// An entry for the audit log.
    Record {
        palace: String,
        action: String,
        verdict: Verdict,
        reason: String,
    },
    /// The number of the daemon's descriptor of the covered directory.
    Covered,
    /// Has a watcher take this palace for one that is in use. Answers with what is not protected.
    Protect {
        palace: Option<OsString>,
    },
    #[serde(rename = "Unmount")]
    Stop,
}
