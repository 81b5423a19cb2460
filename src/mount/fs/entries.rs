//! Names: making, removing, renaming and listing them.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{DirEntryExt, MetadataExt, PermissionsExt};
use std::sync::Arc;
use std::time::Duration;

use fuser::{FileAttr, FileType, INodeNo, Owner};
use nix::fcntl::{AT_FDCWD, AtFlags, RenameFlags, renameat2};
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};

use super::files::DirEntry;
use super::nodes::{Link, blank, child};
use super::private::is_alias;
use super::{Guarded, Passthrough, file_attr, visible};
use crate::chroma::SegmentId;
use crate::chroma::names::{self, Directory, Part};
use crate::guard::{End, PalaceGuard};
use crate::mempalace::files::bears_on_data;
use crate::mount::host;
use crate::os::disk::path_of;
use crate::os::file::Stat;

/// Everything but segments changes only through the mount, where the kernel sees it.
pub const LONG: Duration = Duration::from_secs(3600);

/// How long the kernel may remember what a name stands for, or that it stands for nothing.
pub fn name_lifetime(name: &OsStr) -> Duration {
    let guard_changes_it = Part::named(name).is_some() || name.to_str().and_then(names::origin).is_some();
    if guard_changes_it || is_alias(name) { Duration::ZERO } else { LONG }
}

/// A name that a lookup did not find, and that the guard may bring into being.
pub enum Miss {
    Pickle(Guarded),
    /// The directory of a segment that the caller is persisting.
    Segment(Arc<PalaceGuard>, SegmentId),
}

impl Passthrough {
    pub(super) fn make_good(&self, thread: u32, link: &Link, miss: Miss) -> io::Result<FileAttr> {
        let file = match miss {
            Miss::Segment(palace, segment) => {
                return palace.restore_directory(segment).and_then(|()| self.look_up(link));
            }
            Miss::Pickle(file) => file,
        };
        match file.palace.pickle_missed(host::caller(thread), file.segment, || self.look_up(link)) {
            // Chroma takes any error here for "no index", and ignores errors on the stub that it then writes. Only a
            // pickle that it cannot read stops a load that the guard has refused.
            Err(refusal) if refusal.kind() != io::ErrorKind::NotFound => self.phantom(),
            found => found,
        }
    }

    /// An empty file that is on no disk, and cannot be filled.
    pub(super) fn phantom(&self) -> io::Result<FileAttr> {
        let (id, meta) = self.nodes.adopt(blank()?, true)?;
        Ok(FileAttr { nlink: 1, ..file_attr(id, &meta)? })
    }

    pub(super) fn notable_miss(&self, thread: u32, link: &Link) -> Option<Miss> {
        let Directory::Segment(named) = Directory::named(&link.1) else {
            return self.guarded(link).filter(|file| file.part == Part::Pickle).map(Miss::Pickle);
        };
        let palace = self.mount.guard.persisted_by(thread, named)?;
        Arc::ptr_eq(&palace, &self.palace(link.0)?).then_some(Miss::Segment(palace, named))
    }

    pub(super) fn look_up(&self, link: &Link) -> io::Result<FileAttr> {
        let (id, meta) = self.nodes.look_up(link)?;
        file_attr(id, &meta)
    }

    /// Has `make` create an entry in the directory, and gives it to its owner.
    pub(super) fn make(
        &self,
        link: &Link,
        owner: Owner,
        make: impl FnOnce(&File) -> nix::Result<()>,
    ) -> io::Result<FileAttr> {
        let dir = self.nodes.locate(link.0)?;
        make(&dir)?;
        give(&dir, || child(&dir, &link.1), owner)?;
        self.look_up(link)
    }

    pub(super) fn hard_link(&self, id: INodeNo, link: &Link) -> io::Result<FileAttr> {
        let (file, dir) = (self.nodes.locate(id)?, self.nodes.locate(link.0)?);
        linkat(AT_FDCWD, &path_of(&file), &*dir, link.1.as_os_str(), AtFlags::AT_SYMLINK_FOLLOW)?;
        self.look_up(link)
    }

    pub(super) fn unlink(&self, thread: u32, link: &Link) -> io::Result<()> {
        if self.aliased(thread, link).is_some() {
            return Ok(());
        }
        let dir = self.nodes.locate(link.0)?;
        self.nodes.unlink(link, || Ok(unlinkat(&*dir, link.1.as_os_str(), UnlinkatFlags::NoRemoveDir)?))?;
        self.name_changed(link, true);
        Ok(())
    }

    fn name_changed(&self, link: &Link, removed: bool) {
        if bears_on_data(&link.1) {
            self.mount.guard.note_other_file(removed);
        }
        if !link.1.as_encoded_bytes().ends_with(b"-journal") {
            self.note_replacement(link);
            self.mount.attachment.fences.prune();
        }
    }

    pub(super) fn remove_dir(&self, link: &Link) -> io::Result<()> {
        let dir = self.nodes.locate(link.0)?;
        let remove = || self.nodes.unlink(link, || Ok(unlinkat(&*dir, link.1.as_os_str(), UnlinkatFlags::RemoveDir)?));
        self.mount.guard.remove_dir(&child(&dir, &link.1)?, remove)
    }

    fn directory_at(&self, link: &Link) -> Option<File> {
        let file = child(&*self.nodes.locate(link.0).ok()?, &link.1).ok()?;
        file.metadata().ok()?.is_dir().then_some(file)
    }

    /// The two sides of a rename, if it moves a directory into, out of or within a palace.
    pub(super) fn rename_ends(&self, from: &Link, to: &Link, flags: RenameFlags) -> Option<[End; 2]> {
        let forth = self.directory_at(from).is_some();
        let back = flags.contains(RenameFlags::RENAME_EXCHANGE) && self.directory_at(to).is_some();
        let end =
            |link: &Link, leaves, arrives| End { palace: self.palace(link.0), name: link.1.clone(), leaves, arrives };
        (forth || back).then(|| [end(from, forth, back), end(to, back, forth)])
    }

    pub(super) fn rename(&self, from: &Link, to: &Link, flags: RenameFlags) -> io::Result<()> {
        let (old_dir, new_dir) = (self.nodes.locate(from.0)?, self.nodes.locate(to.0)?);
        let swap = flags.contains(RenameFlags::RENAME_EXCHANGE);
        let (source, target) = (self.directory_at(from), self.directory_at(to));
        let moved =
            [&source, &target].into_iter().flatten().filter_map(|dir| self.mount.guard.known(&dir.stat().ok()?));
        let moved: Vec<_> = moved.inspect(|palace| palace.save_rows()).collect();
        let rename = || {
            self.nodes.rename(from, to, swap, || {
                Ok(renameat2(&*old_dir, from.1.as_os_str(), &*new_dir, to.1.as_os_str(), flags)?)
            })
        };
        match target.as_ref().filter(|_| flags.is_empty()) {
            Some(replaced) => self.mount.guard.remove_dir(replaced, rename)?,
            None => rename()?,
        }
        moved.iter().for_each(|palace| palace.moved());
        [from, to].into_iter().for_each(|link| self.name_changed(link, false));
        Ok(())
    }

    pub(super) fn list(&self, id: INodeNo, dir: &File) -> io::Result<Vec<DirEntry>> {
        let dot = |id, name: &str| DirEntry { id, kind: FileType::Directory, name: name.into() };
        let mut entries = vec![dot(id, "."), dot(self.nodes.link_of(id).map_or(id, |(parent, _)| parent), "..")];
        for entry in fs::read_dir(path_of(dir))? {
            let entry = entry?;
            let (Some(name), Some(kind)) = (visible(entry.file_name()), FileType::from_std(entry.file_type()?)) else {
                continue;
            };
            let id = self.nodes.id_at(&(id, entry.file_name())).unwrap_or(INodeNo(entry.ino()));
            entries.push(DirEntry { id, kind, name });
        }
        Ok(entries)
    }
}

/// A daemon that runs as root creates files for other users. Any other daemon can only create its own.
pub fn give(dir: &File, file: impl FnOnce() -> io::Result<File>, owner: Owner) -> io::Result<()> {
    if !nix::unistd::geteuid().is_root() || (owner.uid, owner.gid) == (0, nix::unistd::getegid().as_raw()) {
        return Ok(());
    }
    let (file, inherits_group) = (file()?, dir.metadata()?.mode() & libc::S_ISGID != 0);
    let meta = file.metadata()?;
    std::os::unix::fs::chown(path_of(&file), Some(owner.uid), (!inherits_group).then_some(owner.gid))?;
    // A change of owner drops these bits.
    if meta.mode() & (libc::S_ISUID | libc::S_ISGID) != 0 {
        fs::set_permissions(path_of(&file), Permissions::from_mode(meta.mode()))?;
    }
    Ok(())
}
