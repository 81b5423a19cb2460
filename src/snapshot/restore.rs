//! Turning a snapshot back into a palace. It is written beside its place, made durable, and swapped in in one step.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::capture::{self, Request};
use super::manifest::{Entry, Kind, Summary};
use super::unpack::{unpack, write};
use super::{SnapshotStore, StoreLock};
use crate::chroma::names::{self, Directory, KNOWLEDGE_GRAPH};
use crate::index::Progress;
use crate::mempalace::files::{self, Address, Installation, Place, Places};
use crate::os::crash;
use crate::os::disk::{self, Access, if_found, with_suffix};
use crate::os::holders;
use crate::os::processes::Busy;
use crate::os::removal::{Scratch, remove};
use crate::store::{DIR, LEDGER_NOTE, StateDir};

/// A directory beside `target` that is removed with all in it. Whatever a killed command left there is in a snapshot or the ledger.
struct ScratchDir(PathBuf);

impl ScratchDir {
    fn beside(target: &Path) -> anyhow::Result<Self> {
        let parent = target.parent().context("the root directory cannot be a palace")?;
        let prefix =
            format!(".palacefs-restoring-{}-", &blake3::hash(target.as_os_str().as_encoded_bytes()).to_hex()[..8]);
        for name in disk::names(parent)?.iter().filter(|name| name.starts_with(&prefix)) {
            remove(&parent.join(name), &Scratch)?;
        }
        fs::create_dir_all(parent)?;
        Ok(Self(parent.join(format!("{prefix}{:08x}", fastrand::u32(..)))))
    }
}

impl Drop for ScratchDir {
    fn drop(&mut self) {
        let _ = remove(&self.0, &Scratch);
    }
}

/// Where one of MemPalace's files from outside the palace goes in a palace that stands by itself. The knowledge graph
/// goes where MemPalace looks for it under `--palace`.
pub fn exported_name(Address { place, name }: &Address, has_own_graph: bool) -> PathBuf {
    match name.to_str().filter(|name| name.starts_with(KNOWLEDGE_GRAPH)) {
        Some(graph) if has_own_graph => format!("parent-{graph}").into(),
        Some(graph) => graph.into(),
        None => Path::new("other_files").join(place.to_string()).join(name),
    }
}

/// Has `fill` make a palace, and gives it the name `target`, which is new or an empty directory.
pub fn write_new<T>(target: &Path, fill: impl FnOnce(&Path) -> anyhow::Result<T>) -> anyhow::Result<T> {
    require_free(target)?;
    let work = ScratchDir::beside(target)?;
    let made = fill(&work.0)?;
    disk::rename(&work.0, target)?;
    Ok(disk::sync_parent(target).map(|()| made)?)
}

pub fn require_free(target: &Path) -> anyhow::Result<()> {
    let is_free = if_found(target.symlink_metadata())?.is_none()
        || fs::read_dir(target).is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_free, "{} exists and is not empty; name a new directory", target.display());
    Ok(())
}

/// Writes a snapshot as a plain palace at `target`.
pub fn export(
    store: &SnapshotStore,
    _: &StoreLock,
    summary: &Summary,
    target: &Path,
    progress: Progress<'_>,
) -> anyhow::Result<()> {
    let manifest = store.load(summary)?;
    let has_own_graph =
        manifest.entries.iter().any(|entry| !entry.beside && entry.path.as_path() == Path::new(KNOWLEDGE_GRAPH));
    write_new(target, |dir| {
        let inside = |entry: &Entry| {
            (!entry.beside && !entry.path.as_path().starts_with(DIR)).then(|| dir.join(entry.path.as_path()))
        };
        unpack(store, &manifest, dir, &inside, progress)?;
        let mut outside = manifest.entries.iter().filter_map(|entry| Some((entry, entry.outside()?)));
        outside.try_for_each(|(entry, address)| put(store, entry, &dir.join(exported_name(&address, has_own_graph))))
    })
}

/// Puts a snapshot in the place of `palace`. Returns the snapshot of what it replaced, if there was anything.
pub fn restore(
    store: &SnapshotStore,
    lock: &StoreLock,
    summary: &Summary,
    palace: &Path,
    progress: Progress<'_>,
) -> anyhow::Result<Option<Summary>> {
    let (manifest, places) = (store.load(summary)?, Places::of(palace, &Installation::find()));
    let target = |entry: &Entry| {
        places.path(&entry.outside().filter(|address| files::is_data(&address.name.to_string_lossy()))?)
    };
    let (entries, outside): (Vec<_>, Vec<_>) =
        manifest.entries.iter().filter_map(|entry| Some((entry, target(entry)?))).unzip();
    let fill = |draft: &Path| {
        unpack(store, &manifest, draft, &|entry| (!entry.beside).then(|| draft.join(entry.path.as_path())), progress)?;
        // So that a damaged block is found before anything is replaced.
        Ok(entries.iter().try_for_each(|entry| write(store, entry, io::sink()))?)
    };
    let replaced = replace(store, lock, &places, &outside, progress, fill)?;
    for (entry, path) in entries.iter().zip(&outside) {
        put(store, entry, path).context("the palace is restored, but not all of MemPalace's other files are")?;
    }
    Ok(replaced)
}

fn put(store: &SnapshotStore, entry: &Entry, path: &Path) -> anyhow::Result<()> {
    files::put(path, entry.mode, |file| write(store, entry, file))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Fails if a program has one of these files open that is a database.
pub fn require_closed(files: &[PathBuf]) -> anyhow::Result<()> {
    let mut databases = files.iter().filter(|file| names::is_database(file) && file.exists());
    databases.try_for_each(|database| holders::require_unused(database, std::slice::from_ref(database)))
}

/// Has `fill` make a palace, and swaps that in for the one among `places`. The caller then replaces the files `outside`.
/// Returns the snapshot of what there was, if there was anything.
pub fn replace(
    store: &SnapshotStore,
    lock: &StoreLock,
    places: &Places,
    outside: &[PathBuf],
    progress: Progress<'_>,
    fill: impl FnOnce(&Path) -> anyhow::Result<()>,
) -> anyhow::Result<Option<Summary>> {
    let palace = places.dir(Place::Palace).context("there is no palace")?;
    let require_unused =
        |dir: &Path| holders::require_unused(dir, &names::databases(dir)).and_then(|()| require_closed(outside));
    require_unused(palace)?;

    let work = ScratchDir::beside(palace)?;
    // Written under the mount, which is faster; the kernel has never heard of these names.
    let (draft, old) = (store.uncover(&work.0), store.uncover(palace));
    fill(&draft)?;
    crash::point("restore-unpacked");

    let existed = if_found(old.symlink_metadata())?.is_some();
    if !existed {
        Access::of(&draft.metadata()?).ensure_dir(palace)?;
    }
    let has_outside = outside.iter().map(|file| file.try_exists()).collect::<io::Result<Vec<_>>>()?.contains(&true);
    let request = Request { palace, places, name: None, kind: Kind::PreRestore, progress };
    let replaced = (existed || has_outside).then(|| capture::create(store, lock, &request)).transpose()?;
    let before = replaced
        .as_ref()
        .map_or_else(|| capture::signature(store, &old, places), |replaced| Ok(replaced.signature.clone()))?;
    keep_leftovers(&old, &draft)?;
    crash::point("restore-saved");

    disk::exchange(&work.0, palace).map_err(|error| match error.kind() {
        io::ErrorKind::CrossesDevices => {
            anyhow::anyhow!("{} cannot be swapped out while it is mounted; unmount it first", palace.display())
        }
        _ => error.into(),
    })?;
    // Whoever came since the snapshot above has written, or is about to write, to what is now set aside.
    let undisturbed = require_unused(&work.0).and_then(|()| {
        let unchanged = capture::signature(store, &draft, places)? == before;
        ensure!(
            unchanged,
            Busy(format!("{} was written to during the restore; stop its writers and try again", palace.display()))
        );
        Ok(())
    });
    if undisturbed.is_err()
        && let Err(error) = disk::exchange(&work.0, palace)
    {
        // Under a name that no later restore takes for its own leftover.
        let safe = with_suffix(palace, &format!(".before-restore-{:08x}", fastrand::u32(..)));
        let kept = disk::rename(&work.0, &safe).map_or_else(|_| work.0.clone(), |()| safe);
        std::mem::forget(work);
        return Err(error)
            .with_context(|| format!("the palace was in use, and is now at {}; move it back", kept.display()));
    }
    undisturbed?;
    disk::sync_parent(palace)?;
    crash::point("restore-swapped");
    Ok(replaced)
}

/// Backups parked since the snapshot stay in the palace, as further links to the same files. So does the
/// ledger, or the note of where it is.
fn keep_leftovers(old: &Path, new: &Path) -> io::Result<()> {
    fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
        let meta = from.symlink_metadata()?;
        if !meta.is_dir() {
            return fs::hard_link(from, to);
        }
        Access::of(&meta).ensure_dir(to)?;
        fs::read_dir(from)?
            .try_for_each(|entry| entry.and_then(|entry| link_tree(&entry.path(), &to.join(entry.file_name()))))?;
        disk::sync(to)
    }
    for name in disk::names(old)?.iter().filter(|name| !name.starts_with('.')) {
        let is_dir = old.join(name).symlink_metadata()?.is_dir();
        if is_dir && Directory::named(name.as_ref()) == Directory::Parked && new.join(name).symlink_metadata().is_err()
        {
            link_tree(&old.join(name), &new.join(name))?;
        }
    }
    for kept in [StateDir::History.path(), Path::new(DIR).join(LEDGER_NOTE)] {
        if if_found(old.join(&kept).symlink_metadata())?.is_some() {
            Access::of(&old.join(DIR).metadata()?).ensure_dir(&new.join(DIR))?;
            remove(&new.join(&kept), &Scratch)?;
            link_tree(&old.join(&kept), &new.join(&kept)).and_then(|()| disk::sync(&new.join(DIR)))?;
        }
    }
    disk::sync(new)
}
