//! Whether a ledger file that has taken another's place was meant to.
//!
//! A file only grows, until a compaction replaces it. Any other change is damage, which must not reach a good copy
//! elsewhere. So a compaction notes that its file descends from the old one.

use std::fs::File;
use std::io;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::home::Home;
use crate::chroma::CollectionId;
use crate::os::disk::Durability;
use crate::os::file::Stat;
use crate::store::read_json;

/// A file's inode, and when that was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(u64, Option<SystemTime>);

impl Identity {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(|meta| Self(meta.inode(), meta.created().ok()))
    }
}

#[derive(Serialize, Deserialize)]
struct Descent {
    ancestor: Identity,
    /// The files before and after the last compaction, which may not have ended.
    files: [Identity; 2],
}

fn note_name(collection: CollectionId) -> String {
    format!("descent-{collection}.json")
}

/// The file from which compactions alone have led to this one.
pub fn ancestor(home: &Home, collection: CollectionId, file: Identity) -> io::Result<Identity> {
    let descent = read_json::<Descent>(&home.dir().join(note_name(collection)))?;
    Ok(descent.filter(|descent| descent.files.contains(&file)).map_or(file, |descent| descent.ancestor))
}

/// For a compaction, before `new` takes the place of `old`.
pub fn note(home: &Home, collection: CollectionId, old: &File, new: &File) -> io::Result<()> {
    let files = [Identity::of(old)?, Identity::of(new)?];
    let note = serde_json::to_vec(&Descent { ancestor: ancestor(home, collection, files[0])?, files })?;
    home.files().replace(&home.dir().join(note_name(collection)), &note, Durability::Synced)
}
