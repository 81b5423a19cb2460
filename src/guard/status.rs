//! What `status` says of one palace. These types are its JSON: fields may be added, never changed.

use serde::{Deserialize, Serialize};

use crate::chroma::SegmentId;
use crate::os::processes::Process;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PalaceStatus {
    pub path: String,
    pub in_use: bool,
    /// Whoever opens the database now waits for a check, a heal or a rename to end.
    pub gated: bool,
    /// What is not protected, and why.
    #[serde(default)]
    pub problems: Vec<String>,
    /// The processes that have the database open for writing.
    pub users: Vec<Process>,
    pub writers: Vec<Writer>,
    pub rebuilding: Option<Progress>,
}

/// A process that holds an index in memory, and may persist it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Writer {
    #[serde(flatten)]
    pub process: Process,
    pub segment: SegmentId,
    pub generation: u64,
    pub stale: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Progress {
    pub done: usize,
    pub total: usize,
}
