//! Whether the mount is still in its place.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use dashmap::DashSet;
use fuser::INodeNo;
use parking_lot::Mutex;

use super::fence::Fences;
use crate::guard::PalaceGuard;
use crate::os::mounts::Presence;
use crate::os::{Answer, Errno};
use crate::store::audit::Verdict;

#[derive(Default)]
pub struct Attachment {
    pub fences: Fences,
    presence: OnceLock<Mutex<Presence>>,
    /// The databases and logs to which a commit was refused.
    pub cut_off: DashSet<INodeNo>,
    logged: AtomicBool,
    ended: AtomicBool,
}

impl Attachment {
    /// The mount has appeared.
    pub fn attach(&self, presence: Presence) {
        let _ = self.presence.set(Mutex::new(presence));
    }

    /// Whether its path may no longer lead into it, as after a lazy unmount.
    pub fn is_detached(&self) -> bool {
        self.presence.get().is_some_and(|presence| presence.lock().is_mounted() != Answer::Yes)
    }

    /// The kernel has ended the connection, so no client is left.
    pub fn end(&self) {
        self.ended.store(true, Ordering::Relaxed);
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Relaxed)
    }

    /// After a lazy unmount a process has its open files inside the mount and opens all others outside. It would write
    /// half of an index to each side, and the guard can no longer read the queue, so nothing more may be committed.
    pub fn require(&self, palace: &PalaceGuard) -> io::Result<()> {
        if !self.is_detached() {
            return Ok(());
        }
        if !self.logged.swap(true, Ordering::Relaxed) {
            let reason = "the mount has been detached; restart the programs that have the palace open, and mount again";
            palace.log(None, "commit to the database", Verdict::Refused, reason);
        }
        Err(Errno::Io.error())
    }

    /// Fails as a dead mount would. SQLite takes `EIO` from a read for corruption.
    pub fn require_readable(&self, id: INodeNo) -> io::Result<()> {
        let is_cut_off = self.cut_off.contains(&id) && self.is_detached();
        if is_cut_off { Err(io::Error::from_raw_os_error(libc::ENOTCONN)) } else { Ok(()) }
    }
}
