//! Turning a snapshot back into a palace. It is written beside its place, made durable, and swapped in in one step.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};

use super::capture::{self, Request};
use super::manifest::{Entry, Kind, Summary};
use super::unpack::unpack;
use super::{SnapshotStore, StoreLock};
use crate::chroma::names::{self, Directory, KNOWLEDGE_GRAPH};
use crate::index::Progress;
use crate::os::crash;
use crate::os::disk::{self, Access, if_found, with_suffix};
use crate::os::holders;
use crate::os::processes::Busy;
use crate::os::removal::{Scratch, remove};
use crate::sqlite::copy::SIDECARS;
use crate::sqlite::{Database, Direct, Mode, Statement};
use crate::store::DIR;

/// A directory beside `target` that is removed with all in it. Whatever a killed command left there is in a snapshot.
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
        let _ = remove(&self.0, &Scratch).and_then(|()| remove(&with_suffix(&self.0, ".graph"), &Scratch));
    }
}

/// Writes a snapshot as a plain palace at `target`, which is new or empty. The knowledge graph goes inside it.
pub fn export(
    store: &SnapshotStore,
    _: &StoreLock,
    summary: &Summary,
    target: &Path,
    progress: Progress<'_>,
) -> anyhow::Result<()> {
    let manifest = store.load(summary)?;
    let is_free = if_found(target.symlink_metadata())?.is_none()
        || fs::read_dir(target).is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_free, "{} exists and is not empty; name a new directory", target.display());
    let work = ScratchDir::beside(target)?;
    let has_own_graph =
        manifest.entries.iter().any(|entry| !entry.beside && entry.path.as_path() == Path::new(KNOWLEDGE_GRAPH));
    let place = |entry: &Entry| {
        let path = entry.path.as_path();
        let name =
            if entry.beside && has_own_graph { format!("parent-{}", path.display()).into() } else { path.to_owned() };
        (!path.starts_with(DIR)).then(|| work.0.join(name))
    };
    unpack(store, &manifest, &work.0, &place, progress)?;
    fs::rename(&work.0, target)?;
    Ok(disk::sync_parent(target)?)
}

/// Puts a snapshot in the place of `palace`. Returns the snapshot of what it replaced, if there was anything.
pub fn restore(
    store: &SnapshotStore,
    lock: &StoreLock,
    summary: &Summary,
    palace: &Path,
    progress: Progress<'_>,
) -> anyhow::Result<Option<Summary>> {
    let manifest = store.load(summary)?;
    let (graph, owns_graph) = (palace.with_file_name(KNOWLEDGE_GRAPH), crate::mempalace::owns_graph(palace));
    let with_graph = owns_graph && manifest.entries.iter().any(|entry| entry.beside);
    let require_unused = |dir: &Path| {
        holders::require_unused(dir, &names::databases(dir))?;
        if with_graph { holders::require_unused(&graph, std::slice::from_ref(&graph)) } else { Ok(()) }
    };
    require_unused(palace)?;

    let work = ScratchDir::beside(palace)?;
    // Written under the mount, which is faster; the kernel has never heard of these names.
    let (draft, old) = (store.uncover(&work.0), store.uncover(palace));
    let place = |entry: &Entry| match entry.beside {
        true => {
            (with_graph && entry.path.as_path() == Path::new(KNOWLEDGE_GRAPH)).then(|| with_suffix(&draft, ".graph"))
        }
        false => Some(draft.join(entry.path.as_path())),
    };
    unpack(store, &manifest, &draft, &place, progress)?;
    crash::point("restore-unpacked");

    let existed = if_found(old.symlink_metadata())?.is_some();
    if !existed {
        Access::of(&draft.metadata()?).ensure_dir(palace)?;
    }
    let has_graph = graph.try_exists()?;
    let request = Request { palace, name: None, kind: Kind::PreRestore, progress };
    let replaced =
        (existed || (with_graph && has_graph)).then(|| capture::create(store, lock, &request)).transpose()?;
    let before = replaced
        .as_ref()
        .map_or_else(|| capture::signature(&old, owns_graph), |replaced| Ok(replaced.signature.clone()))?;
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
        let unchanged = capture::signature(&draft, owns_graph)? == before;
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
        let kept = fs::rename(&work.0, &safe).map_or_else(|_| work.0.clone(), |()| safe);
        std::mem::forget(work);
        return Err(error)
            .with_context(|| format!("the palace was in use, and is now at {}; move it back", kept.display()));
    }
    undisturbed?;
    disk::sync_parent(palace)?;
    crash::point("restore-swapped");
    if with_graph {
        replace_database(&with_suffix(&work.0, ".graph"), &graph)
            .context("the palace is restored, but its knowledge graph is not")?;
    }
    Ok(replaced)
}

/// Backups parked since the snapshot stay in the palace, as further links to the same files.
fn keep_leftovers(old: &Path, new: &Path) -> io::Result<()> {
    fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
        let meta = from.symlink_metadata()?;
        if !meta.is_dir() {
            return fs::hard_link(from, to);
        }
        Access::of(&meta).ensure_dir(to)?;
        fs::read_dir(from)?
            .try_for_each(|entry| entry.and_then(|entry| link_tree(&entry.path(), &to.join(entry.file_name()))))?;
        disk::sync_dir(to)
    }
    for name in disk::names(old)?.iter().filter(|name| !name.starts_with('.')) {
        let is_dir = old.join(name).symlink_metadata()?.is_dir();
        if is_dir && Directory::named(name.as_ref()) == Directory::Parked && new.join(name).symlink_metadata().is_err()
        {
            link_tree(&old.join(name), &new.join(name))?;
        }
    }
    disk::sync_dir(new)
}

/// A log left beside the old file would be played into the new one, so it is folded into the old one first.
fn replace_database(new: &Path, old: &Path) -> io::Result<()> {
    if with_suffix(old, "-wal").try_exists()? || with_suffix(old, "-journal").try_exists()? {
        // SQLite recovers at the first transaction, and checkpoints when the last connection closes.
        let _ = Direct::new(old.to_owned(), Duration::from_secs(1)).run(Mode::Write, &[] as &[Statement]);
    }
    // The snapshot taken before the restore has what they held.
    SIDECARS.iter().try_for_each(|suffix| remove(&with_suffix(old, suffix), &Scratch))?;
    fs::rename(new, old)?;
    disk::sync_parent(old)
}
