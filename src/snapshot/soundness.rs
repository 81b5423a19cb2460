//! Whether the databases in a snapshot are sound. A snapshot of a damaged palace is kept, and never counts as a good one.

use std::path::{Path, PathBuf};

use anyhow::Context;
use rayon::prelude::*;

use super::manifest::{Content, Entry, Manifest, Summary};
use super::unpack::unpack;
use super::{SnapshotStore, StoreLock};
use crate::chroma::catalogue::{self, Schema};
use crate::chroma::integrity;
use crate::chroma::names::{self, DATABASE};
use crate::os::disk::with_suffix;
use crate::sqlite::SIDECARS;
use crate::sqlite::{Direct, Error, Mode, UnlockedDb};
use crate::store::StateDir;

/// What is wrong with `copy`, a private copy of the database called `name`.
pub fn flaw(name: &Path, copy: &Path) -> Result<Option<String>, Error> {
    // Only an unfinished transaction needs more than a look.
    let (mut direct, mut unlocked_db) =
        (Direct::new(copy.to_owned(), Default::default()), UnlockedDb { path: copy.to_owned() });
    let db: &mut dyn crate::sqlite::Database =
        if with_suffix(copy, SIDECARS[0]).exists() { &mut direct } else { &mut unlocked_db };
    let look = || {
        if name != Path::new(DATABASE) {
            // Another program's file may merely be named like a database, and its full-text tables are its own affair.
            let complaint = integrity::first_complaint(db)?;
            return Ok(complaint
                .filter(|text| !integrity::is_about_full_text(text) && name.extension() != Some("db".as_ref())));
        }
        if let Ok(Schema::Unknown(_)) = catalogue::read(db, Mode::Inspect) {
            return Ok(integrity::first_complaint(db)?.filter(|text| !integrity::is_about_full_text(text)));
        }
        match integrity::inspect(db)? {
            Some(damage) => Ok(Some(damage.to_string())),
            None if catalogue::exists(db, Mode::Inspect)? => {
                Ok(catalogue::defects(db, Mode::Inspect)?.into_iter().next())
            }
            None => Ok(Some("it is empty".into())),
        }
    };
    let flaw = match integrity::confirmed(look) {
        Err(Error::Corrupt(reason)) => Some(reason),
        outcome => outcome?,
    };
    Ok(flaw.map(|flaw| {
        format!("{}: {}", name.display(), flaw.lines().find(|line| !line.starts_with("***")).unwrap_or(&flaw))
    }))
}

/// Reads back every byte of a snapshot, compares it with its hash, and has SQLite check the databases.
pub fn verify(store: &SnapshotStore, _: &StoreLock, summary: &Summary) -> anyhow::Result<()> {
    let (blocks, manifest) = (store.blocks(), store.load(summary)?);
    manifest.entries.iter().try_for_each(|entry| {
        let read = entry.blocks().par_iter().try_for_each(|block| blocks.read(&block.hash).map(drop));
        read.with_context(|| format!("{} is damaged", entry.path.as_path().display()))
    })?;
    // Its databases were looked at when it was taken, and have the same bytes now.
    let flaw = match manifest.summary.checked {
        true => manifest.summary.flaw.clone(),
        false => stored_flaw(store, &manifest).context("its databases cannot be checked")?,
    };
    flaw.map_or(Ok(()), |flaw| anyhow::bail!("it is a true copy of a damaged palace: {flaw}"))
}

/// [`flaw`] for a snapshot that was stored unchecked. Its databases are written out for the purpose.
fn stored_flaw(store: &SnapshotStore, manifest: &Manifest) -> anyhow::Result<Option<String>> {
    store.clear_scratch()?;
    let scratch = store.state.enter(StateDir::Scratch)?;
    let copy = |entry: &Entry| {
        with_suffix(
            &scratch.join(if entry.beside { "beside-" } else { "in-" }),
            &entry.path.as_path().to_string_lossy(),
        )
    };
    let is_database = |entry: &Entry, suffix: &str| {
        let name = entry.path.as_path().to_str().and_then(|name| name.strip_suffix(suffix)).map(PathBuf::from);
        let is_named = name.is_some_and(|name| name.components().count() == 1 && names::is_database(&name));
        is_named && matches!(entry.content, Content::File { .. })
    };
    let place =
        |entry: &Entry| ["", SIDECARS[0], SIDECARS[1]].iter().any(|end| is_database(entry, end)).then(|| copy(entry));
    let outcome = unpack(store, manifest, &scratch, &place, &|_, _| {}).and_then(|()| {
        let mut flaws = manifest.entries.iter().filter(|entry| is_database(entry, ""));
        Ok(flaws.find_map(|entry| flaw(entry.path.as_path(), &copy(entry)).transpose()).transpose()?)
    });
    store.clear_scratch()?;
    outcome
}
