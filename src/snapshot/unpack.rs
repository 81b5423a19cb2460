//! Writing a snapshot's files out again.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rayon::prelude::*;

use super::manifest::{Content, Entry, Manifest};
use super::{SnapshotStore, blocks};
use crate::index::Progress;
use crate::os::disk::{self, Access};
use crate::os::file::FileAt;

/// Writes each entry where `place` says, durably. Every block is checked against its hash on the way.
pub fn unpack(
    store: &SnapshotStore,
    manifest: &Manifest,
    dir: &Path,
    place: &dyn Fn(&Entry) -> Option<PathBuf>,
    progress: Progress<'_>,
) -> anyhow::Result<()> {
    let (stored, owner) = (store.blocks(), Access::of(&fs::metadata(dir.parent().unwrap_or(dir))?));
    let mut entries: Vec<_> = manifest.entries.iter().filter_map(|entry| Some((entry, place(entry)?))).collect();
    // Symlinks last, so that nothing is written through one.
    entries.sort_by_key(|(entry, _)| matches!(entry.content, Content::Symlink(_)));
    let (total, mut done) = (entries.iter().map(|(entry, _)| entry.blocks().len()).sum(), 0);
    for (entry, path) in &entries {
        let write = || match &entry.content {
            Content::Directory => owner.with_mode(entry.mode | 0o700).ensure_dir(path),
            Content::Symlink(target) => crate::os::file::symlink(target.as_path(), path),
            Content::File { len, blocks } => {
                let file = owner.with_mode(entry.mode).create(path)?;
                file.set_len(*len)?;
                blocks.par_iter().try_for_each(|block| {
                    file.write_all_at(&stored.read(&block.hash)?, block.number * blocks::SIZE as u64)
                })?;
                file.set_modified(entry.modified.try_into().unwrap_or(std::time::UNIX_EPOCH))?;
                file.sync_all()
            }
        };
        write().with_context(|| {
            format!("cannot write {} of snapshot {:?}", entry.path.as_path().display(), manifest.summary.name)
        })?;
        done += entry.blocks().len();
        progress(done, total);
    }
    let mut dirs = entries.iter().filter(|(entry, _)| matches!(entry.content, Content::Directory));
    Ok(dirs.try_for_each(|(_, path)| disk::sync(path))?)
}

/// Writes one file from its start to its end.
pub fn write(store: &SnapshotStore, entry: &Entry, mut out: impl Write) -> io::Result<()> {
    let Content::File { len, blocks } = &entry.content else { return Ok(()) };
    let (stored, mut at) = (store.blocks(), 0);
    for block in blocks {
        at += io::copy(&mut io::repeat(0).take((block.number * blocks::SIZE as u64).saturating_sub(at)), &mut out)?;
        at += io::copy(&mut &stored.read(&block.hash)?[..], &mut out)?;
    }
    io::copy(&mut io::repeat(0).take(len.saturating_sub(at)), &mut out).map(drop)
}
