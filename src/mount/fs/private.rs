//! Inodes that one open file has to itself, so that it can use the page cache where a shared one would mix up processes.
//!
//! An open that should have one is answered with `ESTALE`. The kernel then looks the name up again, within the same
//! system call, and that thread's lookup gets a new node that nobody else's does.
//!
//! A *scratch* file takes a session's writes to one graph file. It starts empty, so the kernel never reads before it
//! writes, and hands over a few whole pages where Chroma made thousands of small writes. The SQL worker reaches it by a name
//! that exists for the SQL worker alone.

use std::ffi::{OsStr, OsString};
use std::io;
use std::time::{Duration, Instant};

use fuser::{FileAttr, INodeNo};

use super::nodes::Link;
use super::{Passthrough, errno, file_attr};
use crate::chroma::names::Part;
use crate::guard::Private;
use crate::mount::sql_worker;
use crate::mount::sql_worker::is_worker;
use crate::os::processes::Pid;

const ALIAS: &str = ".palacefs-scratch-";
/// A second attempt that has not come by then has failed on its way, and the thread's id may be another's by now.
const RETRY_TIME: Duration = Duration::from_secs(60);

/// A thread that was told to look a name up again. The kernel does that once, so it is not told twice.
pub struct LookupRetry {
    since: Instant,
    wanted: Option<(Link, Private)>,
    given: Option<INodeNo>,
}

/// The name, in the palace's directory, by which the SQL worker finds a scratch file.
pub fn alias(id: INodeNo) -> OsString {
    format!("{ALIAS}{}", id.0).into()
}

/// Which of the kernel's attempts at an open this is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    First,
    Second,
    /// The second, on the node that was made for it.
    Private,
}

/// Whether a name is one of those that exist for the SQL worker alone.
pub fn is_alias(name: &OsStr) -> bool {
    name == sql_worker::CACHED_DATA || name.as_encoded_bytes().starts_with(ALIAS.as_bytes())
}

impl Passthrough {
    /// Which attempt this open is. `id` is `None` for a new file.
    pub(super) fn arrive(&self, thread: u32, id: Option<INodeNo>) -> Attempt {
        match self.lookup_retries.remove(&thread) {
            None => Attempt::First,
            Some((_, retry)) if id.is_some() && retry.given == id => Attempt::Private,
            _ => Attempt::Second,
        }
    }

    /// Fails with `ESTALE` if the open wants a node of its own, or if the kernel has the size of a file that has been
    /// swapped out.
    pub(super) fn insist_on_node(
        &self,
        thread: u32,
        id: Option<INodeNo>,
        attempt: Attempt,
        wanted: Option<(Link, Private)>,
    ) -> io::Result<()> {
        let Some(id) = id else { return Ok(()) };
        if attempt != Attempt::Private && self.nodes.is_scratch(id) {
            // Reopened through /proc. The kernel would write the session's pages through this handle too.
            return Err(errno(libc::EACCES));
        }
        // 0 stands for every thread in a namespace that cannot be seen from here.
        let wanted = wanted.filter(|_| thread != 0);
        if attempt != Attempt::First || (wanted.is_none() && self.nodes.is_current(id)) {
            return Ok(());
        }
        self.lookup_retries.retain(|_, retry| retry.since.elapsed() < RETRY_TIME);
        self.lookup_retries.insert(thread, LookupRetry { since: Instant::now(), wanted, given: None });
        Err(errno(libc::ESTALE))
    }

    /// A lookup as this thread sees it.
    pub(super) fn look_up_for(&self, thread: u32, link: &Link) -> io::Result<FileAttr> {
        if let Some(id) = self.aliased(thread, link) {
            self.nodes.remember(id)?;
            return self.stat(id);
        }
        if link.1 == sql_worker::CACHED_DATA && is_worker(Pid(thread)) {
            return self.look_up(&(link.0, Part::Data.name().into()));
        }
        let wanted = self.lookup_retries.get(&thread).filter(|retry| retry.since.elapsed() < RETRY_TIME);
        let wanted = wanted.and_then(|retry| retry.wanted.clone()).filter(|(name, _)| name == link);
        let Some((_, private)) = wanted else { return self.look_up(link) };
        let (id, meta) = self.nodes.look_up_private(link, private)?;
        self.lookup_retries.entry(thread).and_modify(|retry| retry.given = Some(id));
        Ok(FileAttr { nlink: 1, ..file_attr(id, &meta)? })
    }

    /// The scratch file that a name stands for, if it is the SQL worker who asks.
    pub(super) fn aliased(&self, thread: u32, (_, name): &Link) -> Option<INodeNo> {
        let id = INodeNo(name.to_str()?.strip_prefix(ALIAS)?.parse().ok()?);
        (is_worker(Pid(thread)) && self.nodes.is_scratch(id)).then_some(id)
    }
}
