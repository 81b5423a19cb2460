//! A ledger's files as bytes to copy elsewhere.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use super::descent::ancestor;
pub use super::descent::{Mark, leave_marks};
use super::frames::{Found, HEADING_LEN, Scanner};
use super::home::Home;
use super::retirement::Name;
use super::{catalogues, files};
use crate::chroma::CollectionId;
use crate::os::disk::{self, Stamp, if_found};
use crate::os::file::Stat;
use crate::os::file::{FileAt, Identity};
use crate::os::locks::{self, Lock};
use crate::store::Overtaken;

/// The collection whose file this is, if it is one that a copy of the ledger has.
pub fn collection_of(name: &str) -> Option<CollectionId> {
    Name::parse(name).filter(Name::is_whole).map(|name| name.collection)
}

/// The catalogue comes first, so that no collection is older than the list of them.
fn names(home: &Home) -> io::Result<Vec<(String, CollectionId)>> {
    let all = disk::names(home.dir())?.into_iter().filter_map(|name| collection_of(&name).map(|id| (name, id)));
    let mut all: Vec<_> = all.collect();
    all.sort_by_key(|(_, id)| (*id != catalogues::ID, *id != files::ID));
    Ok(all)
}

/// They differ once anything has been recorded or erased.
pub fn stamps(home: &Home) -> io::Result<BTreeMap<String, Stamp>> {
    let stamp = |name: String| Ok(Stamp::at(&home.dir().join(&name))?.map(|stamp| (name, stamp)));
    names(home)?.into_iter().filter_map(|(name, _)| stamp(name).transpose()).collect()
}

/// One file, as it was between two appends.
pub struct Source {
    pub name: String,
    pub collection: CollectionId,
    pub stamp: Stamp,
    pub identity: Identity,
    pub ancestor: Identity,
    file: File,
}

impl Source {
    pub fn open_all(home: &Home) -> anyhow::Result<Vec<Self>> {
        let open = |(name, collection): (String, CollectionId)| {
            let file = if_found(disk::options().open(home.dir().join(&name)))?.ok_or(Overtaken)?;
            // An append that fails is taken back before its lock is.
            let meta = Lock::Shared.take(&file).and_then(|()| file.stat());
            let (stamp, identity) =
                locks::release(&file).and(meta).map(|meta| (Stamp::of(&meta), Identity::of(&meta)))?;
            Ok(Self { name, collection, stamp, identity, ancestor: ancestor(home, collection, &file)?, file })
        };
        names(home)?.into_iter().map(open).collect()
    }

    /// Where its last whole frame ends, and whether it has damage, from the frame at `start` on.
    pub fn examine(&self, start: u64) -> anyhow::Result<(u64, bool)> {
        let (mut scanner, mut is_damaged) = (Scanner::new(&self.file, self.stamp.len, self.collection)?, false);
        let Some(dimension) = scanner.stated_dimension else {
            return Ok((self.stamp.len, self.stamp.len > HEADING_LEN as u64));
        };
        let end = scanner.scan(start, dimension, &|_| true, &mut |found| {
            is_damaged |= matches!(found, Found::Damage(_));
        })?;
        Ok((end, is_damaged))
    }

    pub fn mark(&self, at: u64) -> io::Result<Mark> {
        Mark::new(&self.file, at)
    }

    /// `None` if it is shorter than that.
    pub fn read(&self, start: u64, len: u64) -> io::Result<Option<Vec<u8>>> {
        if start + len > self.stamp.len {
            return Ok(None);
        }
        let mut bytes = vec![0; len as usize];
        self.file.read_exact_at(&mut bytes, start).map(|()| Some(bytes))
    }
}
