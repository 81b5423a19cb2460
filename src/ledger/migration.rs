//! Takes a palace's past into its ledger: from a ledger of format 1, or from where the palace was before it was moved or
//! copied. Each file is durable in its new place, and has been compared, before the old one goes.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::Context;

use super::frames::{self, FORMAT, HEADING_LEN, Scanner};
use super::home::{self, Home};
use super::record::{Origin, Record};
use super::retirement::Name;
use super::{DAMAGED, Ledger, REPLICA_FILES};
use crate::chroma::{CollectionId, SeqId, names};
use crate::os::crash;
use crate::os::disk::{self, Durability, if_found};
use crate::os::file::Stat;
use crate::os::removal::{Proof, remove_below};
use crate::store::{State, StateDir, now};

/// The ledger has the same frames.
struct Copied;
impl Proof for Copied {}

/// Gets the ledger ready to be written to. Returns whether that has upgraded one of format 1.
pub fn settle(home: &Home) -> anyhow::Result<bool> {
    let state = home.state().context("the palace is gone")?;
    let (format_1, mut upgraded) = (state.path(StateDir::Ledger), false);
    let mut taken = Vec::new();
    for dir in home.dirs().skip(1) {
        let files = ledger_files(dir)?;
        for (name, collection) in &files {
            home.create()?;
            let is_covered = take(home, &dir.join(name), name, *collection, dir == format_1);
            let is_covered = is_covered.with_context(|| format!("cannot take {name} into the ledger"))?;
            taken.extend((is_covered && is_its_own(home, state, dir)?).then(|| (dir, name.clone())));
            crash::point("ledger-copied");
        }
        if !files.is_empty() && is_its_own(home, state, dir)? {
            taken.extend(take_replicas(home, dir)?.into_iter().map(|name| (dir, name)));
        }
        upgraded |= dir == format_1 && !files.is_empty();
    }
    if !taken.is_empty() || !home.is_linked() {
        home.link(state)?;
        crash::point("ledger-linked");
    }
    for (dir, name) in taken {
        remove_below(dir, name.as_ref(), &Copied)?;
        crash::point("ledger-moved");
    }
    Ok(upgraded)
}

/// A palace that has moved keeps its replicas. Returns the files of theirs that the ledger now has.
fn take_replicas(home: &Home, dir: &Path) -> io::Result<Vec<String>> {
    let mut names = disk::names(dir)?;
    names.retain(|name| name.starts_with(REPLICA_FILES) && !home.dir().join(name).exists());
    let take =
        |name: &String| home.files().replace(&home.dir().join(name), &fs::read(dir.join(name))?, Durability::Synced);
    names.iter().try_for_each(take).map(|()| names)
}

/// Fails if a later palacefs has written any of the ledger's files.
pub fn require_known(home: &Home) -> anyhow::Result<()> {
    for dir in home.dirs() {
        for (name, collection) in ledger_files(dir)? {
            // One that cannot be read is a diagnosis's to report.
            let Ok(file) = disk::options().open(dir.join(name)) else { continue };
            Scanner::new(&file, file.metadata()?.len(), collection)?;
        }
    }
    Ok(())
}

fn ledger_files(dir: &Path) -> io::Result<Vec<(String, CollectionId)>> {
    if !if_found(dir.symlink_metadata())?.is_some_and(|meta| meta.is_dir()) {
        return Ok(Vec::new());
    }
    let is_file = |name: &String| dir.join(name).symlink_metadata().is_ok_and(|meta| meta.is_file());
    let collection = |name: &str| Name::parse(name).filter(|name| !name.is_draft()).map(|name| name.collection);
    Ok(disk::names(dir)?
        .into_iter()
        .filter(is_file)
        .filter_map(|name| collection(&name).map(|id| (name, id)))
        .collect())
}

/// Whether a directory is this palace's, as opposed to that of a palace which this one is a copy of.
fn is_its_own(home: &Home, state: &State, dir: &Path) -> anyhow::Result<bool> {
    if dir.starts_with(state.home()) || dir.file_name() == home.dir().file_name() {
        return Ok(true);
    }
    let inode = state.home().stat()?.inode();
    Ok(home::about(dir)?
        .is_some_and(|about| about.inode == inode && !names::is_palace(&home.location().reach(about.palace.as_ref()))))
}

/// Copies a file unless the ledger has one of that name. Returns whether the ledger then has all that the file has.
fn take(home: &Home, from: &Path, name: &str, collection: CollectionId, is_format_1: bool) -> anyhow::Result<bool> {
    let (old, to) = (disk::options().open(from)?, home.dir().join(name));
    let dimension = Scanner::new(&old, old.metadata()?.len(), collection)?.stated_dimension;
    let heading = dimension.map(|dimension| frames::heading(FORMAT, collection, dimension)).unwrap_or_default();
    let copy = |to: &Path, rest: &dyn Fn(&File) -> io::Result<()>| {
        home.files().replace_with(to, Durability::Synced, |mut new| {
            new.write_all(&heading)?;
            io::copy(&mut frames_of(&old, heading.len())?, &mut new)?;
            rest(new)
        })
    };
    let has_it = |to: &Path| {
        let digest = |reader: &mut dyn Read| blake3::Hasher::new().update_reader(reader).map(|sum| sum.finalize());
        let (mut expected, new) = (frames_of(&old, heading.len())?, disk::options().open(to)?);
        let mut found = frames_of(&new, heading.len())?.take(expected.limit());
        io::Result::Ok(digest(&mut expected)? == digest(&mut found)?)
    };
    if if_found(to.symlink_metadata())?.is_none() {
        copy(&to, &|_| Ok(()))?;
    } else if is_format_1 && !has_it(&to)? {
        // It has come back with a snapshot. Its vectors go before all else, as those of drawers that were then deleted.
        let ledger = Ledger::new(home, collection, dimension.unwrap_or(0));
        let present = ledger.lock(&to, disk::Stamp::at(&to)?)?;
        let stated = Scanner::new(&present, present.metadata()?.len(), collection)?.stated_dimension;
        let history = ledger.read_file(from, super::Scope::Heads)?;
        ledger.require_read_through(&history)?;
        if dimension.is_none() || stated != dimension || history.end != old.metadata()?.len() {
            let aside = home.dir().join(format!("{collection}{DAMAGED}{}", now()));
            return Ok(copy(&aside, &|_| Ok(())).and_then(|()| has_it(&aside))?);
        }
        copy(&to, &|mut new| {
            let deletion = |id| Ok(Record::delete(id, SeqId(0)).with_origin(Origin::Format1));
            frames::write(&mut new, collection, history.live().map(deletion))?;
            io::copy(&mut frames_of(&present, HEADING_LEN)?, &mut new).map(drop)
        })?;
    }
    Ok(has_it(&to)?)
}

/// A file from `start` on. A hole, which only damage leaves, is not written out.
fn frames_of(mut file: &File, start: usize) -> io::Result<io::Take<&File>> {
    let meta = file.stat()?;
    let len = if meta.len() > 2 * meta.occupied() + (1 << 30) { meta.occupied() } else { meta.len() };
    file.seek(SeekFrom::Start(start as u64))?;
    Ok(file.take(len.saturating_sub(start as u64)))
}
