//! Whether a ledger file that has taken another's place was meant to.
//!
//! A file only grows, until a compaction replaces it. Any other change is damage, which must not reach a good copy
//! elsewhere. So a compaction notes that its file descends from the old one, unless that has lost bytes which were copied.

use std::fs::File;
use std::io;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::home::Home;
use crate::chroma::CollectionId;
use crate::os::disk::{self, Durability};
use crate::os::file::Stat;
use crate::os::file::{FileAt, Identity};
use crate::store::read_json;

/// Ends the names of the files in which those who copy the ledger leave their marks.
const MARKS: &str = ".marks";

/// A place in a file, with the checksum of the bytes just before it. A file that was cut and has grown again lacks it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    file: Identity,
    at: u64,
    checksum: Option<u64>,
}

impl Mark {
    pub(super) fn new(file: &File, at: u64) -> io::Result<Self> {
        let mut bytes = vec![0; at.min(4096) as usize];
        let start = at - bytes.len() as u64;
        let checksum = (at <= file.metadata()?.len()).then(|| file.read_exact_at(&mut bytes, start)).transpose()?;
        Ok(Self { file: Identity::of(&file.stat()?), at, checksum: checksum.map(|()| xxh3_64(&bytes)) })
    }

    fn is_in(&self, file: &File) -> io::Result<bool> {
        Ok(Self::new(file, self.at)? == *self)
    }
}

/// Says how far the reader of this name has copied each file.
pub fn leave_marks(home: &Home, reader: &str, marks: &[Mark]) -> io::Result<()> {
    home.files().replace(&home.dir().join(format!("{reader}{MARKS}")), &serde_json::to_vec(marks)?, Durability::Synced)
}

fn has_its_marks(home: &Home, file: &File) -> io::Result<bool> {
    let (identity, mut has_all) = (Identity::of(&file.stat()?), true);
    for name in disk::names(home.dir())?.iter().filter(|name| name.ends_with(MARKS)) {
        let marks = read_json::<Vec<Mark>>(&home.dir().join(name))?.unwrap_or_default();
        for mark in marks.iter().filter(|mark| mark.file == identity) {
            has_all &= mark.is_in(file)?;
        }
    }
    Ok(has_all)
}

#[derive(Serialize, Deserialize)]
struct Descent {
    ancestor: Identity,
    /// Before the last compaction, which may not have ended.
    old: Identity,
    /// The end of the file that it made.
    new: Mark,
}

fn note_name(collection: CollectionId) -> String {
    format!("descent-{collection}.json")
}

/// The file from which compactions alone have led to this one.
pub fn ancestor(home: &Home, collection: CollectionId, file: &File) -> io::Result<Identity> {
    let identity = Identity::of(&file.stat()?);
    Ok(match read_json::<Descent>(&home.dir().join(note_name(collection)))? {
        Some(descent) if descent.old == identity || descent.new.is_in(file)? => descent.ancestor,
        _ => identity,
    })
}

/// For a compaction, before `new` takes the place of `old`.
pub fn note(home: &Home, collection: CollectionId, old: &File, new: &File) -> io::Result<()> {
    let new = Mark::new(new, new.metadata()?.len())?;
    let ancestor = if has_its_marks(home, old)? { ancestor(home, collection, old)? } else { new.file };
    let note = serde_json::to_vec(&Descent { ancestor, old: Identity::of(&old.stat()?), new })?;
    home.files().replace(&home.dir().join(note_name(collection)), &note, Durability::Synced)
}
