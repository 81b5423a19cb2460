//! A file's mode, owner, size and times.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::{Duration, UNIX_EPOCH};

use fuser::{FileAttr, FileHandle, FileType, INodeNo, TimeOrNow};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

use super::entries::LONG;
use super::files::{DATABASE_LIFETIME, Handle};
use super::{Passthrough, errno, file_attr};
use crate::chroma::names::DATABASE;
use crate::os::disk::{self, path_of};
use crate::os::file::Stat;

#[derive(Clone, Copy)]
pub struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<TimeOrNow>,
    pub mtime: Option<TimeOrNow>,
    pub drop_privileges: bool,
}

impl Passthrough {
    /// How long the kernel may remember them. The guard adds entries to directories, which changes their times.
    pub(super) fn lifetime(&self, attr: &FileAttr) -> Duration {
        match attr.kind {
            FileType::Directory => Duration::from_secs(1),
            _ if self.nodes.links_of(attr.ino).iter().any(|link| link.1 == DATABASE) => DATABASE_LIFETIME,
            _ => LONG,
        }
    }

    /// For a read, the kernel names the handle. That must need neither a name nor a free descriptor.
    pub(super) fn stat_open(&self, id: INodeNo, handle: Option<FileHandle>) -> io::Result<FileAttr> {
        self.mount.attachment.require_readable(id)?;
        match handle.and_then(|number| self.handle(number).ok()).as_deref() {
            Some(Handle::File { file, .. }) => file_attr(id, &file.metadata()?),
            // One of its names may be gone from under the mount. This has the kernel look up the caller's again.
            _ => disk::if_found(self.stat(id))?.ok_or_else(|| errno(libc::ESTALE)),
        }
    }

    pub(super) fn stat(&self, id: INodeNo) -> io::Result<FileAttr> {
        let attr = file_attr(id, &self.nodes.locate(id)?.metadata()?)?;
        Ok(if self.nodes.is_scratch(id) { FileAttr { nlink: 1, ..attr } } else { attr })
    }

    pub(super) fn change(&self, id: INodeNo, handle: Option<FileHandle>, changes: Changes) -> io::Result<FileAttr> {
        let handle = handle.map(|number| self.handle(number)).transpose()?;
        let file: &File = match handle.as_deref() {
            Some(Handle::File { file, .. }) => file,
            _ => &*self.nodes.locate_own(id)?,
        };
        if self.nodes.is_scratch(id) {
            if let (Some(_), Some(Handle::Index(index))) = (changes.size, handle.as_deref()) {
                index.truncate();
            }
            return self.stat(id);
        }
        self.nodes.change(id, file, || self.apply(id, file, handle.as_deref(), changes))
    }

    fn apply(&self, id: INodeNo, file: &File, handle: Option<&Handle>, changes: Changes) -> io::Result<FileAttr> {
        let path = path_of(file);
        if changes.uid.is_some() || changes.gid.is_some() {
            std::os::unix::fs::chown(&path, changes.uid, changes.gid)?;
        }
        if let Some(mode) = changes.mode {
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
        } else if changes.drop_privileges {
            drop_privileges(file)?;
        }
        if let Some(size) = changes.size {
            // SQLite shortens its database through a handle, and never to nothing.
            if let Some(link) = self.nodes.link_of(id).filter(|_| size == 0 || handle.is_none()) {
                self.note_replacement(&link);
            }
            match (handle, handle.and_then(Handle::file)) {
                (_, Some(open)) => open.set_len(size)?,
                (Some(Handle::Index(staged)), None) => {
                    self.nodes.retire(id);
                    staged.truncate();
                }
                _ => File::options().write(true).open(&path)?.set_len(size)?,
            }
        }
        // The kernel writes back the time of staged writes too, which the real file never had.
        if (changes.atime.is_some() || changes.mtime.is_some()) && !self.nodes.is_retired(id) {
            utimensat(
                AT_FDCWD,
                &path,
                &timespec(changes.atime),
                &timespec(changes.mtime),
                UtimensatFlags::FollowSymlink,
            )?;
        }
        let meta = file.stat()?;
        self.nodes.restamp(id, &meta);
        file_attr(id, &meta)
    }
}

/// Clears set-user-id, and set-group-id where it is not a mark for mandatory locking, as a write by an ordinary user does.
pub fn drop_privileges(file: &File) -> io::Result<()> {
    let meta = file.metadata()?;
    let dropped = libc::S_ISUID | if meta.mode() & libc::S_IXGRP == 0 { 0 } else { libc::S_ISGID };
    if meta.is_file() && meta.mode() & dropped != 0 {
        fs::set_permissions(path_of(file), Permissions::from_mode(meta.mode() & !dropped))?;
    }
    Ok(())
}

fn timespec(time: Option<TimeOrNow>) -> TimeSpec {
    match time {
        None => TimeSpec::UTIME_OMIT,
        Some(TimeOrNow::Now) => TimeSpec::UTIME_NOW,
        Some(TimeOrNow::SpecificTime(time)) => {
            let nanos = time
                .duration_since(UNIX_EPOCH)
                .map_or_else(|early| -(early.duration().as_nanos() as i128), |late| late.as_nanos() as i128);
            TimeSpec::new(nanos.div_euclid(1_000_000_000) as _, nanos.rem_euclid(1_000_000_000) as _)
        }
    }
}
