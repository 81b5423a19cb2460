//! Opening a file: what it is to the guard, which gate it passes, and whether it may be cached.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use fuser::{FileAttr, FileHandle, FopenFlags, INodeNo, Owner};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat};
use nix::sys::stat::Mode;

use super::attributes::drop_privileges;
use super::entries::give;
use super::files::{Commits, Handle};
use super::nodes::{Entry, Link};
use super::private::{Attempt, alias};
use super::{Guarded, Passthrough, errno, file_attr};
use crate::chroma::names::{self, DATABASE, Part};
use crate::guard::{Caller, DatabaseUse, IndexFile, OpenHandle, Opening, PalaceGuard, Private};
use crate::mempalace::files::bears_on_data;
use crate::mount::host;
use crate::mount::sql_worker::{during_truncation, is_worker};
use crate::os::disk::path_of;
use crate::os::file::Stat;
use crate::os::processes::Pid;
use crate::os::retry;
use crate::store::audit::Verdict;

/// A request to open a file, or to create and open one.
pub struct Open {
    pub thread: u32,
    pub target: Target,
    pub flags: i32,
    pub drop_privileges: bool,
}

impl Open {
    pub fn existing(&self) -> Option<INodeNo> {
        if let Target::Existing(id) = self.target { Some(id) } else { None }
    }
}

pub enum Target {
    Existing(INodeNo),
    New { link: Link, mode: u32, owner: Owner },
}

pub struct Opened {
    pub handle: FileHandle,
    pub flags: FopenFlags,
    /// For a new file.
    pub attr: Option<FileAttr>,
}

/// What a file is to the guard.
pub enum Role {
    Ordinary,
    Database(Arc<PalaceGuard>, Caller),
    Index(Guarded, Caller),
    /// A scratch file, as the SQL worker opens it.
    Drain,
}

impl Role {
    /// Whether opening it may have to wait.
    pub fn is_gated(&self, flags: i32) -> bool {
        match self {
            Self::Ordinary | Self::Drain => false,
            Self::Database(palace, caller) => palace.is_database_gated(*caller, DatabaseUse::of(flags.into())),
            Self::Index(..) => true,
        }
    }
}

/// Chroma's database, or its write-ahead log.
pub fn is_database(link: &Link) -> bool {
    link.1.as_encoded_bytes().strip_prefix(DATABASE.as_bytes()).is_some_and(|end| matches!(end, b"" | b"-wal"))
}

impl Passthrough {
    fn link_of(&self, target: &Target) -> Option<Link> {
        match target {
            Target::Existing(id) => {
                // The kernel does not say by which of its hard links a file is opened. If one is a live database's,
                // that counts.
                let mut links = self.nodes.links_of(*id);
                let is_live =
                    |link: &Link| is_database(link) && self.palace(link.0).is_some_and(|palace| palace.is_in_use());
                let live = if links.len() > 1 { links.iter().position(is_live) } else { None };
                live.map(|at| links.swap_remove(at)).or_else(|| links.pop())
            }
            Target::New { link, .. } => Some(link.clone()),
        }
    }

    pub(super) fn role(&self, open: &Open) -> Role {
        if open.existing().is_some_and(|id| self.nodes.is_scratch(id)) && is_worker(Pid(open.thread)) {
            return Role::Drain;
        }
        let Some(link) = self.link_of(&open.target) else { return Role::Ordinary };
        if let Some(palace) = (link.1 == DATABASE).then(|| self.palace(link.0)).flatten() {
            return Role::Database(palace, host::caller(open.thread));
        }
        let segment = || names::origin(self.nodes.link_of(link.0)?.1.to_str()?);
        let persisting = (link.1 == Part::Pickle.name() && open.flags & libc::O_TRUNC != 0).then(segment).flatten();
        let persisting = persisting.and_then(|segment| {
            Some(Guarded { palace: self.mount.guard.persisted_by(open.thread, segment)?, segment, part: Part::Pickle })
        });
        persisting
            .or_else(|| self.guarded(&link))
            .map_or(Role::Ordinary, |guarded| Role::Index(guarded, host::caller(open.thread)))
    }

    pub(super) fn open(&self, open: &Open, role: Role) -> io::Result<Opened> {
        // Each process must see its own generation and stage its own writes, which a shared page cache cannot do.
        let (attempt, link) = (self.arrive(open.thread, open.existing()), self.link_of(&open.target));
        let index_link = link.as_ref().filter(|link| self.nodes.index_place(link).is_some());
        let (handle, cached) = match role {
            Role::Drain => (Handle::Drain, true),
            Role::Index(guarded, caller) => self.open_index(open, attempt, guarded, caller, index_link)?,
            _ => {
                let id = open.existing();
                if let Some(id) = id {
                    self.enter(id).inspect_err(|_| link.iter().for_each(|link| self.note_replacement(link)))?;
                }
                let pass = || {
                    if let Role::Database(palace, caller) = &role
                        && role.is_gated(open.flags)
                    {
                        let gate = || palace.pass_database_gate(*caller, DatabaseUse::of(open.flags.into()));
                        if open.flags & libc::O_TRUNC == 0 { gate() } else { during_truncation(palace.dir(), gate) }?;
                    }
                    self.insist_on_node(open.thread, open.existing(), attempt, None)?;
                    self.open_ordinary(open, link.as_ref(), index_link)
                };
                pass().inspect_err(|_| id.into_iter().for_each(|id| self.nodes.leave(id)))?
            }
        };
        let attr = match (&open.target, handle.file()) {
            (Target::Existing(id), None) if open.flags & libc::O_TRUNC != 0 => {
                self.nodes.retire(*id);
                None
            }
            (Target::Existing(id), Some(file)) if open.flags & libc::O_TRUNC != 0 => {
                self.nodes.restamp(*id, &file.stat()?);
                None
            }
            (Target::Existing(_), _) => None,
            (Target::New { link, .. }, Some(_)) => Some(self.look_up(link)?),
            // The kernel needs an inode for a file that will exist only once it is published.
            (Target::New { .. }, None) => Some(self.phantom()?),
        };
        if let (Some(attr), Handle::File { .. }) = (&attr, &handle) {
            self.nodes.enter_new(attr.ino);
        }
        let flags = if cached { FopenFlags::FOPEN_KEEP_CACHE } else { FopenFlags::FOPEN_DIRECT_IO };
        Ok(Opened { handle: self.register(handle), flags, attr })
    }

    /// Counts a handle on the node, or says why it cannot be opened. It waits a second for a stale database to be closed,
    /// since the one who has it open may be the guard itself.
    fn enter(&self, id: INodeNo) -> io::Result<()> {
        let mut entry = Entry::StaleInUse;
        retry(&[10, 40, 200, 750], || {
            entry = self.nodes.enter(id);
            entry != Entry::StaleInUse
        });
        match entry {
            Entry::Counted => Ok(()),
            Entry::Outdated => Err(errno(libc::ESTALE)),
            Entry::StaleInUse => {
                if self.nodes.note_refusal(id)
                    && let Ok(path) = self.nodes.locate(id).and_then(|file| path_of(&file).read_link())
                {
                    self.log_refusal(&path);
                }
                // After `ESTALE` the kernel would try again, and find the same node.
                Err(errno(libc::EBUSY))
            }
        }
    }

    fn log_refusal(&self, path: &Path) {
        let [dir, name] = [path.parent().map(Path::as_os_str), path.file_name()]
            .map(|part| part.unwrap_or_default().to_string_lossy());
        let reason = "it was changed from under the mount; stop the programs that have it open, and try again";
        self.mount.guard.root.log(dir.into(), None, format!("open {name}"), Verdict::Refused, reason.into());
    }

    /// The handle, and whether it may use the page cache.
    fn open_index(
        &self,
        open: &Open,
        attempt: Attempt,
        Guarded { palace, segment, part }: Guarded,
        caller: Caller,
        link: Option<&Link>,
    ) -> io::Result<(Handle, bool)> {
        let opening = Opening { caller, segment, part, flags: open.flags.into() };
        let is_own = attempt == Attempt::Private;
        // The first attempt has just passed the gate.
        if !is_own {
            palace.pass_index_gate(opening)?;
        }
        self.insist_on_node(open.thread, open.existing(), attempt, link.cloned().zip(Private::of(&palace, opening)))?;
        let index = IndexFile::open(palace, opening, || Ok(self.open_real(open, link)?.0))?;
        let cached = match (&open.target, index.file()) {
            (Target::Existing(id), None) => is_own && self.nodes.is_scratch(*id) && index.write_to_scratch(alias(*id)),
            // A shared pickle stays uncached, since its reader is who goes on to the rest.
            (_, Some(file)) => (is_own || part != Part::Pickle) && self.may_cache_index(open, file)?,
            _ => false,
        };
        Ok((Handle::Index(index), cached))
    }

    /// Chroma reads an index 4 KiB at a time.
    fn may_cache_index(&self, open: &Open, file: &File) -> io::Result<bool> {
        let Target::Existing(id) = open.target else { return Ok(false) };
        Ok(open.flags & libc::O_ACCMODE == libc::O_RDONLY && self.nodes.may_cache(id, &file.stat()?))
    }

    /// `index_link` is for what is named like an index file, in a directory that is no palace yet.
    fn open_ordinary(&self, open: &Open, link: Option<&Link>, index_link: Option<&Link>) -> io::Result<(Handle, bool)> {
        let needs_fence = open.flags & libc::O_ACCMODE == libc::O_RDWR
            && link.is_some_and(|link| names::is_database(link.1.as_ref()));
        // Before the open, which may truncate.
        if let (true, Target::Existing(id)) = (needs_fence, &open.target) {
            self.mount.attachment.fences.raise(&path_of(&*self.nodes.locate(*id)?))?;
        }
        if let Some(link) = link.filter(|link| open.flags & libc::O_TRUNC != 0 && is_database(link)) {
            self.save_before_loss(open.thread, link);
        }
        let (file, readable) = match open.existing().filter(|_| open.flags & libc::O_TRUNC != 0) {
            Some(id) => self.nodes.change(id, &*self.nodes.locate(id)?, || self.open_real(open, index_link))?,
            None => self.open_real(open, index_link)?,
        };
        let is_log = link.is_some_and(|(_, name)| name.as_encoded_bytes().ends_with(b"-wal"));
        let cached = match index_link {
            Some((_, name)) => name != Part::Pickle.name() && self.may_cache_index(open, &file)?,
            // SQLite must hear of a full disk at the write. Its next recovery would take pages that never left the cache
            // for a commit, and on disk all later ones would follow a hole.
            None => readable && !is_log,
        };
        if needs_fence {
            self.mount.attachment.fences.raise(&path_of(&file))?;
        }
        let (mut commits, mut open_handle) = (None, None);
        if let Some(link) = link.filter(|link| is_database(link))
            && let Some(palace) = self.palace(link.0)
        {
            let (caller, purpose) = (host::caller(open.thread), DatabaseUse::of(open.flags.into()));
            let (process, is_log) = (caller.process, link.1 != DATABASE);
            let is_counted = !is_log || purpose == DatabaseUse::Overwrite;
            open_handle = is_counted.then(|| OpenHandle::new(&palace, caller, purpose)).flatten();
            let is_client = purpose == DatabaseUse::ReadWrite && !caller.is_worker;
            commits = is_client.then_some(Commits { palace, process, is_log });
        }
        let is_other = link.is_some_and(|link| bears_on_data(&link.1));
        // A program that copies a log in sets the time itself.
        let is_log = is_log && open.flags & libc::O_ACCMODE == libc::O_RDWR;
        Ok((Handle::File { file, commits, is_other, is_log, _open_handle: open_handle }, cached))
    }

    /// The file, and whether it can be read. `by_name` is for a file that may have been swapped since its lookup.
    fn open_real(&self, open: &Open, by_name: Option<&Link>) -> io::Result<(File, bool)> {
        // The kernel works out where an append goes, and does the caching or not that was asked for.
        let asked =
            OFlag::from_bits_truncate(open.flags & (libc::O_ACCMODE | libc::O_TRUNC | libc::O_EXCL)) | OFlag::O_CLOEXEC;
        let attempt = |flags: OFlag| match (&open.target, by_name) {
            (Target::New { link, mode, owner }, _) => {
                let dir = self.nodes.locate(link.0)?;
                let flags = flags | OFlag::O_CREAT | OFlag::O_NOFOLLOW;
                let file = File::from(openat(&*dir, link.1.as_os_str(), flags, Mode::from_bits_truncate(*mode))?);
                give(&dir, || file.try_clone(), *owner)?;
                io::Result::Ok(file)
            }
            (_, Some((dir, name))) => {
                let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
                Ok(openat(&*self.nodes.locate(*dir)?, name.as_os_str(), flags, Mode::empty())?.into())
            }
            (Target::Existing(id), None) => {
                Ok(openat(AT_FDCWD, &path_of(&*self.nodes.locate(*id)?), flags, Mode::empty())?.into())
            }
        };
        // To write part of a page, the writeback cache reads the rest through the same handle.
        let write_only = open.flags & libc::O_ACCMODE == libc::O_WRONLY;
        let opened = match attempt(if write_only { (asked - OFlag::O_WRONLY) | OFlag::O_RDWR } else { asked }) {
            Err(error) if write_only && error.raw_os_error() == Some(Errno::EACCES as i32) => (attempt(asked)?, false),
            file => (file?, true),
        };
        if open.drop_privileges {
            drop_privileges(&opened.0)?;
        }
        Ok(opened)
    }

    pub(super) fn open_unnamed(
        &self,
        dir: INodeNo,
        mode: u32,
        flags: i32,
        owner: Owner,
    ) -> io::Result<(FileAttr, FileHandle)> {
        let dir = self.nodes.locate(dir)?;
        let flags =
            OFlag::from_bits_truncate(flags & libc::O_EXCL) | OFlag::O_TMPFILE | OFlag::O_RDWR | OFlag::O_CLOEXEC;
        let file = File::from(openat(&*dir, ".", flags, Mode::from_bits_truncate(mode))?);
        give(&dir, || file.try_clone(), owner)?;
        let (id, meta) = self.nodes.adopt(file.try_clone()?, false)?;
        self.nodes.enter_new(id);
        // The kernel takes the one link away itself.
        Ok((
            FileAttr { nlink: 1, ..file_attr(id, &meta)? },
            self.register(Handle::File { file, commits: None, is_other: false, is_log: false, _open_handle: None }),
        ))
    }
}
