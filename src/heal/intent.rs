//! The promise to clear a segment's watermark, made durable before its directory is renamed.
//!
//! Clearing is safe whatever has happened since: Chroma then replays all of its queue, which changes nothing that is
//! already in the index. So an intent is dropped unkept only when it is certain that the rename never took place.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::chroma::{SegmentId, names};
use crate::os::disk::{self, Durability, if_found};
use crate::os::file::Stat;
use crate::os::removal::Scratch;
use crate::store::{State, StateDir, read_json};

#[derive(Serialize, Deserialize)]
struct Record {
    /// What had the segment's name before the rename.
    inode: Option<u64>,
}

pub struct Intent {
    pub segment: SegmentId,
    pub renamed: bool,
    name: String,
}

fn occupant(palace: &Path, segment: SegmentId) -> io::Result<Option<u64>> {
    Ok(if_found(palace.join(segment.to_string()).lstat())?.map(|meta| meta.inode()))
}

/// Each rename has a file of its own, so that finishing one never withdraws a later one.
pub fn record(state: &State, palace: &Path, segment: SegmentId) -> io::Result<()> {
    let record = serde_json::to_vec(&Record { inode: occupant(palace, segment)? })?;
    let path = state.enter(StateDir::Intents)?.join(format!("{segment}.{:016x}.json", fastrand::u64(..)));
    state.files().replace(&path, &record, Durability::Synced)
}

pub fn any(state: &State) -> io::Result<bool> {
    Ok(disk::names(&state.path(StateDir::Intents))?.iter().any(|name| names::origin(name).is_some()))
}

/// The caller holds the writer lock, so no rename has recorded its intent and is still to be made.
pub fn pending(state: &State, palace: &Path) -> io::Result<Vec<Intent>> {
    let dir = state.path(StateDir::Intents);
    let mut intents = Vec::new();
    for name in disk::names(&dir)? {
        let Some(segment) = names::origin(&name) else { continue };
        let before = read_json::<Record>(&dir.join(&name))?.map(|record| record.inode);
        let renamed = name.ends_with(".json") && before != Some(occupant(palace, segment)?);
        intents.push(Intent { segment, renamed, name });
    }
    Ok(intents)
}

impl Intent {
    pub fn finish(self, state: &State) -> io::Result<()> {
        state.remove(StateDir::Intents, &self.name, &Scratch)?;
        disk::sync(&state.path(StateDir::Intents))
    }
}
