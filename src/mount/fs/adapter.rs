//! fuser's callbacks, each turned into a call on [`Passthrough`] and a reply.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::*;
use nix::sys::stat::{Mode, SFlag, mkdirat, mknodat};

use super::attributes::{Changes, drop_privileges};
use super::entries::{LONG, Miss, name_lifetime};
use super::files::Handle;
use super::nodes::Link;
use super::opening::{Open, Opened, Target};
use super::{BusyPoll, Guarded, Passthrough, errno, link};
use crate::chroma::names::DATABASE;
use crate::guard::{self, PalaceGuard};
use crate::mount::host::{self, Mount};
use crate::os::disk::path_of;

pub struct Adapter(Arc<Passthrough>, Arc<BusyPoll>);

impl Adapter {
    pub fn new(mount: Arc<Mount>, busy_poll: Arc<BusyPoll>) -> io::Result<Self> {
        Ok(Self(Arc::new(Passthrough::new(mount)?), busy_poll))
    }

    /// Runs `work` here, or on a thread of its own if it may wait. If no thread can be had, the dropped reply says `EIO`.
    fn run(&self, may_wait: bool, work: impl FnOnce(&Passthrough) + Send + 'static) {
        if may_wait {
            let fs = self.0.clone();
            let _ = std::thread::Builder::new().spawn(move || work(&fs));
        } else {
            work(&self.0);
        }
    }

    /// Runs a change to what `links` name. It first waits for the ledger to have what they hold.
    fn alter<T>(
        &self,
        req: &Request,
        links: &[&Link],
        change: impl FnOnce(&Passthrough) -> io::Result<T> + Send + 'static,
        answer: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        let (guarded, thread) = (links.iter().find_map(|link| self.0.guarded(link)), req.pid());
        let at_risk: Vec<_> = links.iter().filter(|link| self.0.is_at_risk(link)).map(|&link| link.clone()).collect();
        self.run(guarded.is_some() || !at_risk.is_empty(), move |fs| {
            answer(attempt(|| {
                at_risk.iter().for_each(|link| fs.save_before_loss(thread, link));
                let Some(Guarded { palace, segment, .. }) = guarded else { return change(fs) };
                palace.await_recording(host::caller(thread))?;
                palace.tamper(segment, || change(fs))
            }));
        });
    }

    /// Answers the call that has made a commit final, once the ledger has the rows that it has purged.
    fn end_commit(&self, palace: Option<Arc<PalaceGuard>>, reply: ReplyEmpty) {
        let work = palace.and_then(|palace| palace.missed_rows());
        self.run(work.is_some(), move |_| {
            work.into_iter().for_each(|work| work());
            reply.ok();
        });
    }

    fn open_with(&self, open: Open, answer: impl FnOnce(Result<Opened, Errno>) + Send + 'static) {
        match attempt(|| Ok(self.0.role(&open))) {
            Ok(role) => {
                let may_wait =
                    role.is_gated(open.flags) || open.existing().is_some_and(|id| self.0.nodes.is_stale_database(id));
                self.run(may_wait, move |fs| answer(attempt(|| fs.open(&open, role))));
            }
            Err(errno) => answer(Err(errno)),
        }
    }

    fn on_path<T>(&self, id: INodeNo, call: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Errno> {
        attempt(|| call(&path_of(&*self.0.nodes.locate(id)?)))
    }
}

/// Turns an error, or a panic, into an errno. fuser would not notice that it had lost a thread.
fn attempt<T>(call: impl FnOnce() -> io::Result<T>) -> Result<T, Errno> {
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(errno(libc::EIO)));
    outcome.map_err(|error| {
        tracing::trace!("answering with {error}");
        Errno::from_i32(error.raw_os_error().unwrap_or(libc::EIO))
    })
}

/// Sends an error, or the value as `$ok` says.
macro_rules! answer {
    ($reply:ident, $outcome:expr) => {
        answer!($reply, $outcome, () => $reply.ok())
    };
    ($reply:ident, $outcome:expr, $value:pat => $ok:expr) => {
        match $outcome {
            Ok($value) => $ok,
            Err(errno) => $reply.error(errno),
        }
    };
}

fn entry(fs: &Passthrough, reply: ReplyEntry, link: &Link, outcome: Result<FileAttr, Errno>) {
    answer!(reply, outcome, attr => reply.entry_with_ttls(&fs.lifetime(&attr), &name_lifetime(&link.1), &attr, Generation(0)));
}

/// A `size` of 0 asks for the length alone.
fn xattr_answer(reply: ReplyXattr, size: u32, value: Result<Vec<u8>, Errno>) {
    match value {
        Ok(value) if size == 0 => reply.size(value.len() as u32),
        Ok(value) if value.len() > size as usize => reply.error(Errno::ERANGE),
        value => answer!(reply, value, value => reply.data(&value)),
    }
}

#[rustfmt::skip::macros(answer)]
impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Without this one the kernel would truncate an index file before the guard has seen who opens it.
        config.add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC).map_err(|_| errno(libc::ENOSYS))?;
        let welcome = InitFlags::FUSE_WRITEBACK_CACHE
            // With the writeback cache this drops nothing, and only has a cached read renew the file's attributes.
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_POSIX_ACL
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        config.add_capabilities(welcome & config.capabilities()).map_err(|_| errno(libc::ENOSYS))?;
        let _ = config.set_max_write(1 << 20);
        Ok(())
    }

    fn lookup(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (link, thread) = (link(parent, name), req.pid());
        let found = attempt(|| self.0.look_up_for(thread, &link));
        let missed = |found: &Result<_, Errno>| found.as_ref().is_err_and(|errno| *errno == Errno::ENOENT);
        let miss = missed(&found).then(|| self.0.notable_miss(thread, &link)).flatten();
        self.run(miss.is_some(), move |fs| {
            let again = |miss: Miss| attempt(|| fs.make_good(thread, &link, miss));
            let found = miss.map_or(found, again);
            entry(fs, reply, &link, if missed(&found) { Ok(fs.no_entry) } else { found });
        });
        self.1.await_next();
    }

    fn forget(&self, _: &Request, id: INodeNo, lookups: u64) {
        self.0.nodes.forget(id, lookups);
    }

    fn getattr(&self, _: &Request, id: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        answer!(reply, attempt(|| self.0.stat_open(id, handle)), attr => reply.attr(&self.0.lifetime(&attr), &attr));
        self.1.await_next();
    }

    #[rustfmt::skip]
    fn setattr(
        &self, req: &Request, id: INodeNo, mode: Option<u32>, uid: Option<u32>, gid: Option<u32>, size: Option<u64>,
        atime: Option<TimeOrNow>, mtime: Option<TimeOrNow>, _: Option<SystemTime>, handle: Option<FileHandle>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<SystemTime>, _: Option<BsdFileFlags>,
        drop_privileges: bool, reply: ReplyAttr,
    ) {
        let changes = Changes { mode, uid, gid, size, atime, mtime, drop_privileges };
        // Truncation of an index file through a handle passed the guard when the handle was opened.
        let truncated = size.filter(|_| !self.0.nodes.is_scratch(id)).and_then(|_| self.0.nodes.link_of(id));
        // Each checkpoint sets the database to the length that it has.
        let shortens = || !self.0.stat(id).is_ok_and(|attr| Some(attr.size) <= size);
        let destroys = |link: &Link| link.1 == DATABASE && shortens() && (size == Some(0) || !self.0.has_journal(link));
        let truncated = truncated.filter(|link| handle.is_none() || destroys(link));
        let change = move |fs: &Passthrough| fs.change(id, handle, changes).map(|attr| (fs.lifetime(&attr), attr));
        self.alter(req, truncated.as_ref().as_slice(), change, |outcome| {
            answer!(reply, outcome, (lifetime, attr) => reply.attr(&lifetime, &attr));
        });
        self.1.await_next();
    }

    fn readlink(&self, _: &Request, id: INodeNo, reply: ReplyData) {
        let target = attempt(|| Ok(nix::fcntl::readlinkat(&*self.0.nodes.locate(id)?, "")?));
        answer!(reply, target, target => reply.data(target.as_bytes()));
    }

    #[rustfmt::skip]
    fn mknod(&self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, device: u32, owner: Owner, reply: ReplyEntry) {
        let (link, kind) = (link(parent, name), SFlag::from_bits_truncate(mode));
        let make = |dir: &File| mknodat(dir, link.1.as_os_str(), kind, Mode::from_bits_truncate(mode), device.into());
        entry(&self.0, reply, &link, attempt(|| self.0.make(&link, owner, make)));
    }

    fn mkdir(&self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, owner: Owner, reply: ReplyEntry) {
        let link = link(parent, name);
        let make = |dir: &File| mkdirat(dir, link.1.as_os_str(), Mode::from_bits_truncate(mode));
        entry(&self.0, reply, &link, attempt(|| self.0.make(&link, owner, make)));
    }

    fn symlink(&self, _: &Request, parent: INodeNo, name: &OsStr, target: &Path, owner: Owner, reply: ReplyEntry) {
        let link = link(parent, name);
        let make = |dir: &File| nix::unistd::symlinkat(target, dir, link.1.as_os_str());
        entry(&self.0, reply, &link, attempt(|| self.0.make(&link, owner, make)));
    }

    fn link(&self, _: &Request, id: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let link = link(parent, name);
        entry(&self.0, reply, &link, attempt(|| self.0.hard_link(id, &link)));
    }

    fn unlink(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (link, thread) = (link(parent, name), req.pid());
        if name.as_bytes().strip_prefix(DATABASE.as_bytes()) == Some(b"-journal") {
            match attempt(|| self.0.unlink(thread, &link)) {
                Ok(()) => self.end_commit(self.0.palace(parent), reply),
                Err(errno) => reply.error(errno),
            }
        } else {
            self.alter(req, &[&link.clone()], move |fs| fs.unlink(thread, &link), |outcome| answer!(reply, outcome));
        }
        self.1.await_next();
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let link = link(parent, name);
        self.run(true, move |fs| answer!(reply, attempt(|| fs.remove_dir(&link))));
    }

    #[rustfmt::skip]
    fn rename(
        &self, req: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr, flags: RenameFlags,
        _: Option<Owner>, reply: ReplyEmpty,
    ) {
        let (from, to, thread) = (link(parent, name), link(new_parent, new_name), req.pid());
        let flags = nix::fcntl::RenameFlags::from_bits_retain(flags.bits());
        match self.0.rename_ends(&from, &to, flags) {
            Some(ends) => self.run(true, move |fs| {
                guard::rename(host::caller(thread), ends, || fs.rename(&from, &to, flags), |outcome| answer!(reply, attempt(|| outcome)));
            }),
            None => self.alter(req, &[&to.clone(), &from.clone()], move |fs| fs.rename(&from, &to, flags), |outcome| answer!(reply, outcome)),
        }
    }

    fn open(&self, req: &Request, id: INodeNo, flags: OpenFlags, drop_privileges: bool, reply: ReplyOpen) {
        let open = Open { thread: req.pid(), target: Target::Existing(id), flags: flags.0, drop_privileges };
        self.open_with(open, |outcome| answer!(reply, outcome, opened => reply.opened(opened.handle, opened.flags)));
        self.1.await_next();
    }

    #[rustfmt::skip]
    fn create(
        &self, req: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, flags: i32, _: bool, owner: Owner,
        reply: ReplyCreate,
    ) {
        let (target, lifetime) = (Target::New { link: link(parent, name), mode, owner }, name_lifetime(name));
        let fs = self.0.clone();
        self.open_with(Open { thread: req.pid(), target, flags, drop_privileges: false }, move |outcome| {
            let created = outcome.and_then(|opened| Ok((opened.attr.ok_or(Errno::EIO)?, opened)));
            answer!(reply, created, (attr, opened) => reply.created_with_ttls(&fs.lifetime(&attr), &lifetime, &attr, Generation(0), opened.handle, opened.flags));
        });
        self.1.await_next();
    }

    #[rustfmt::skip]
    fn tmpfile(&self, _: &Request, dir: INodeNo, mode: u32, _: u32, flags: i32, _: bool, owner: Owner, reply: ReplyCreate) {
        let opened = attempt(|| self.0.open_unnamed(dir, mode, flags, owner));
        answer!(reply, opened, (attr, handle) => reply.created(&LONG, &attr, Generation(0), handle, FopenFlags::FOPEN_KEEP_CACHE));
    }

    #[rustfmt::skip]
    fn read(
        &self, req: &Request, id: INodeNo, handle: FileHandle, offset: u64, size: u32, _: OpenFlags, _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        BUFFER.with_borrow_mut(|buffer| {
            buffer.resize(buffer.len().max(size as usize), 0);
            let filled = attempt(|| self.0.read(req.pid(), id, handle, offset, &mut buffer[..size as usize]));
            answer!(reply, filled, len => reply.data(&buffer[..len]));
        });
        self.1.await_next();
    }

    #[rustfmt::skip]
    fn write(
        &self, req: &Request, id: INodeNo, handle: FileHandle, offset: u64, bytes: &[u8], flags: WriteFlags, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        let (thread, len) = (req.pid(), bytes.len() as u32);
        let completed = attempt(|| {
            let handle = self.0.handle(handle)?;
            handle.file().filter(|_| flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID)).map(drop_privileges).transpose()?;
            Ok(self.0.write((!flags.contains(WriteFlags::FUSE_WRITE_CACHE)).then_some(thread), id, &handle, offset, bytes)?.then_some(handle))
        });
        match completed {
            Ok(Some(handle)) => self.run(true, move |_| answer!(reply, finish(&handle, thread, false), () => reply.written(len))),
            outcome => answer!(reply, outcome, _ => reply.written(len)),
        }
        self.1.await_next();
    }

    fn flush(&self, req: &Request, _: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        let thread = req.pid();
        match self.0.handle(handle) {
            Ok(handle) if matches!(&*handle, Handle::Index(index) if index.is_unfinished(thread)) => {
                self.run(true, move |_| answer!(reply, finish(&handle, thread, true)));
            }
            _ => reply.ok(),
        }
        self.1.await_next();
    }

    #[rustfmt::skip]
    fn release(&self, _: &Request, id: INodeNo, handle: FileHandle, _: OpenFlags, _: Option<LockOwner>, _: bool, reply: ReplyEmpty) {
        self.0.release(id, handle);
        reply.ok();
    }

    fn fsync(&self, _: &Request, id: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        match attempt(|| self.0.sync(id, handle, data_only)) {
            Ok(committed) => self.end_commit(committed, reply),
            Err(errno) => reply.error(errno),
        }
        self.1.await_next();
    }

    fn opendir(&self, _: &Request, id: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let dir = attempt(|| File::open(path_of(&*self.0.nodes.locate(id)?)));
        answer!(reply, dir, dir => reply.opened(self.0.register(Handle::Directory(dir, Default::default())), FopenFlags::empty()));
        self.1.await_next();
    }

    fn readdir(&self, _: &Request, id: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let filled = attempt(|| {
            let Handle::Directory(dir, entries) = &*self.0.handle(handle)? else { return Err(errno(libc::ENOTDIR)) };
            let mut entries = entries.lock();
            if offset == 0 || entries.is_empty() {
                *entries = self.0.list(id, dir)?;
            }
            let mut rest = (1..).zip(entries.iter()).skip(offset as usize);
            rest.any(|(next, entry)| reply.add(entry.id, next, entry.kind, &entry.name));
            Ok(())
        });
        answer!(reply, filled);
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        drop(self.0.handles.remove(&handle));
        reply.ok();
    }

    fn fsyncdir(&self, req: &Request, id: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.fsync(req, id, handle, data_only, reply);
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        answer!(reply, self.on_path(INodeNo::ROOT, |path| Ok(nix::sys::statvfs::statvfs(path)?)), fs => {
            reply.statfs(fs.blocks(), fs.blocks_free(), fs.blocks_available(), fs.files(), fs.files_free(), fs.block_size() as u32, fs.name_max() as u32, fs.fragment_size() as u32);
        });
    }

    fn setxattr(&self, _: &Request, id: INodeNo, name: &OsStr, value: &[u8], flags: i32, _: u32, reply: ReplyEmpty) {
        // The kernel holds the inode's lock, so nothing comes between the look and the change.
        let set = |path: &Path| match flags {
            _ if flags & libc::XATTR_CREATE != 0 && xattr::get_deref(path, name)?.is_some() => Err(errno(libc::EEXIST)),
            _ if flags & libc::XATTR_REPLACE != 0 && xattr::get_deref(path, name)?.is_none() => {
                Err(errno(libc::ENODATA))
            }
            _ => xattr::set_deref(path, name, value),
        };
        answer!(reply, self.on_path(id, set));
    }

    fn getxattr(&self, _: &Request, id: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        xattr_answer(reply, size, self.on_path(id, |path| xattr::get_deref(path, name)?.ok_or(errno(libc::ENODATA))));
        self.1.await_next();
    }

    fn listxattr(&self, _: &Request, id: INodeNo, size: u32, reply: ReplyXattr) {
        let terminated = |name: std::ffi::OsString| name.into_encoded_bytes().into_iter().chain([0]);
        xattr_answer(reply, size, self.on_path(id, |path| Ok(xattr::list_deref(path)?.flat_map(terminated).collect())));
    }

    fn removexattr(&self, _: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer!(reply, self.on_path(id, |path| xattr::remove_deref(path, name)));
    }

    #[rustfmt::skip]
    fn fallocate(&self, req: &Request, id: INodeNo, handle: FileHandle, offset: u64, len: u64, mode: i32, reply: ReplyEmpty) {
        let outcome = attempt(|| {
            let handle = self.0.handle(handle)?;
            let file = handle.file().ok_or_else(|| errno(libc::EOPNOTSUPP))?;
            let mode = nix::fcntl::FallocateFlags::from_bits_retain(mode);
            self.0.nodes.change(id, file, || nix::fcntl::fallocate(file, mode, offset.cast_signed(), len.cast_signed()))?;
            if req.uid() == Some(0) { Ok(()) } else { drop_privileges(file) }
        });
        answer!(reply, outcome);
    }
}

fn finish(handle: &Handle, thread: u32, closing: bool) -> Result<(), Errno> {
    attempt(|| if let Handle::Index(index) = handle { index.finish(thread, closing) } else { Ok(()) })
}
