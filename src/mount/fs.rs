//! The filesystem: a passthrough to the covered directory. It knows inodes and handles, asks the guard, and decides
//! nothing.
//!
//! Locks are left to the kernel, and so is caching: every client of the files, the guard's SQLite included, comes
//! through the mount. A request that may have to wait for the guard is answered from a thread of its own, so that one
//! palace cannot use up the threads of the others.

mod adapter;
mod attributes;
mod busy_poll;
mod entries;
mod files;
mod freshness;
mod log_times;
mod nodes;
mod opening;
mod private;

use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use adapter::Adapter;
pub use busy_poll::BusyPoll;
use dashmap::DashMap;
use fuser::{FileAttr, FileHandle, INodeNo};

use self::files::Handle;
use self::log_times::LogTimes;
use self::nodes::{Link, Nodes};
use self::private::LookupRetry;
use crate::chroma::SegmentId;
use crate::chroma::names::{DATABASE, Part};
use crate::guard::PalaceGuard;
use crate::mempalace::files::bears_on_data;
use crate::mount::host::{self, Mount};
use crate::os::disk::with_suffix;
use crate::os::file::Stat;
use crate::store;

/// What a client's own `.palacefs` has after its name on disk.
const COPIED: &str = ".copied";

struct Passthrough {
    mount: Arc<Mount>,
    nodes: Nodes,
    handles: DashMap<FileHandle, Arc<Handle>>,
    next_handle: AtomicU64,
    /// Inode 0, which lets the kernel remember that a name is free. SQLite asks for its journal on every read.
    no_entry: FileAttr,
    /// By thread.
    lookup_retries: DashMap<u32, LookupRetry>,
    log_times: Arc<LogTimes>,
}

/// An index file in a palace.
struct Guarded {
    palace: Arc<PalaceGuard>,
    segment: SegmentId,
    part: Part,
}

impl Passthrough {
    fn new(mount: Arc<Mount>) -> io::Result<Self> {
        let nodes = Nodes::new(mount.covered.clone())?;
        let no_entry = file_attr(INodeNo(0), &mount.covered.metadata()?)?;
        let (handles, lookup_retries) = Default::default();
        let log_times = LogTimes::new(mount.clone());
        Ok(Self { mount, nodes, handles, next_handle: AtomicU64::new(1), no_entry, lookup_retries, log_times })
    }

    fn handle(&self, number: FileHandle) -> io::Result<Arc<Handle>> {
        self.handles.get(&number).map(|handle| handle.clone()).ok_or_else(|| errno(libc::EBADF))
    }

    fn register(&self, handle: Handle) -> FileHandle {
        let number = FileHandle(self.next_handle.fetch_add(1, Ordering::Relaxed));
        self.handles.insert(number, Arc::new(handle));
        number
    }

    fn palace(&self, dir: INodeNo) -> Option<Arc<PalaceGuard>> {
        self.mount.guard.palace(&*self.nodes.locate(dir).ok()?)
    }

    /// Tells a palace that the file of this name is no longer the database that it knew, if that is the name.
    fn note_replacement(&self, link: &Link) {
        let dir = (link.1 == DATABASE).then(|| self.nodes.locate(link.0).ok()?.stat().ok()).flatten();
        if let Some(palace) = dir.and_then(|dir| self.mount.guard.known(&dir)) {
            palace.database_replaced();
        }
    }

    /// SQLite shortens a database that has one in order to roll it back, and the rows that go then must not be saved.
    fn has_journal(&self, (dir, name): &Link) -> bool {
        let journal = with_suffix(name.as_ref(), "-journal");
        self.nodes.locate(*dir).and_then(|dir| nodes::child(&dir, journal.as_os_str())).is_ok()
    }

    /// Whether the ledger may lack something that a change to this name would destroy.
    fn is_at_risk(&self, link: &Link) -> bool {
        opening::is_database(link) || (bears_on_data(&link.1) && self.mount.guard.has_unsaved_files())
    }

    /// Gets that into the ledger, before the file is removed, renamed or cut short. It waits for no client.
    fn save_before_loss(&self, thread: u32, link: &Link) {
        if link.1 == DATABASE || !opening::is_database(link) {
            self.mount.guard.save_other_files();
        }
        if !opening::is_database(link) {
            return;
        }
        let (caller, palace) = (host::caller(thread), self.palace(link.0));
        // SQLite removes its log as its last user leaves, once the database has all that was in it.
        let palace = palace.filter(|palace| !caller.is_worker && (link.1 == DATABASE || !palace.has_user(caller)));
        palace.inspect(|palace| palace.save_rows());
    }

    fn guarded(&self, link: &Link) -> Option<Guarded> {
        let (palace, segment, part) = self.nodes.index_place(link)?;
        Some(Guarded { palace: self.palace(palace)?, segment, part })
    }
}

fn errno(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

fn file_attr(id: INodeNo, meta: &Metadata) -> io::Result<FileAttr> {
    Ok(FileAttr { ino: id, ..FileAttr::try_from(meta)? })
}

/// The guard's state cannot be named through the mount. A client can still copy in a palace that has a `.palacefs` of
/// its own: that name, and those it would collide with, are one `.copied` longer on disk.
fn link(parent: INodeNo, name: &OsStr) -> Link {
    let mut name = name.to_owned();
    if is_reserved(&name) {
        name.push(COPIED);
    }
    (parent, name)
}

/// The name that clients see, if they see it.
fn visible(name: OsString) -> Option<OsString> {
    if is_reserved(&name) { name.to_str()?.strip_suffix(COPIED).map(OsString::from) } else { Some(name) }
}

fn is_reserved(name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| name.trim_end_matches(COPIED) == store::DIR)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_is_usable_and_none_leads_to_the_state() {
        for name in [".palacefs", ".palacefs.copied", ".palacefs.copied.copied", ".palacefs2", "x.copied"] {
            let (_, on_disk) = link(INodeNo::ROOT, name.as_ref());
            assert_ne!(on_disk, store::DIR);
            assert_eq!(visible(on_disk), Some(name.into()));
        }
        assert_eq!(visible(store::DIR.into()), None);
    }
}
