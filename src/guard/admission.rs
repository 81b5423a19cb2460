//! The gates: who must wait before opening the database or an index, and for what.
//!
//! Only a program that is about to use the palace sets off a heal. One that copies or removes it never does, or files
//! would appear under its hands.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::activity::{Problem, User};
use super::worker;
use super::{Caller, Palace, errno};
use crate::chroma::catalogue::Dialect;
use crate::chroma::index::Health;
use crate::chroma::{Flaw, SegmentId};
use crate::heal::seal::Seal;
use crate::os::Errno;
use crate::os::file::{OpenFlags, OpenMode};
use crate::os::processes::Pid;
use crate::sqlite;
use crate::store::State;
use crate::store::audit::Verdict;

/// How long a newcomer waits for a lock on the database before it is let in unchecked.
const TIMEOUT: Duration = Duration::from_secs(3);
/// How long it waits where the alternative is to be turned away: for a heal of the index that it is loading, or for a
/// rename's watermark to be cleared.
const LONG_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DatabaseUse {
    Read,
    /// As SQLite opens it.
    ReadWrite,
    /// As `cp` opens it.
    Overwrite,
}

impl DatabaseUse {
    pub fn of(flags: OpenFlags) -> Self {
        match flags.mode {
            _ if flags.truncate => Self::Overwrite,
            OpenMode::Read => Self::Read,
            OpenMode::ReadWrite => Self::ReadWrite,
            _ => Self::Overwrite,
        }
    }
}

/// Stands for one open handle on the database, or for one through which an index is read.
pub struct OpenHandle {
    palace: Arc<Palace>,
    process: Pid,
    purpose: DatabaseUse,
}

impl Palace {
    /// Whether [`Self::pass_database_gate`] has anything to do.
    pub fn is_database_gated(&self, caller: Caller, purpose: DatabaseUse) -> bool {
        !worker::is_worker(caller.process) && (self.is_pending() || self.wants_check(caller, purpose))
    }

    pub fn is_pending(&self) -> bool {
        let activity = self.activity.lock();
        activity.opening || activity.renaming || activity.folding
    }

    fn wants_check(&self, caller: Caller, purpose: DatabaseUse) -> bool {
        let activity = self.activity.lock();
        let wanted = match purpose {
            DatabaseUse::Read => false,
            DatabaseUse::ReadWrite => {
                activity.replaced || !caller.is_identified() || !activity.users.contains_key(&caller.process)
            }
            DatabaseUse::Overwrite => activity.admitted,
        };
        drop(activity);
        wanted && self.is_in_use()
    }

    pub fn pass_database_gate(self: &Arc<Self>, caller: Caller, purpose: DatabaseUse) -> io::Result<()> {
        self.await_pending(caller)?;
        if !self.wants_check(caller, purpose) {
            return Ok(());
        }
        let palace = self.clone();
        caller.wait_for(move || {
            let outcome = match purpose {
                // A heal that is under way must not write into the middle of the copy.
                DatabaseUse::Overwrite => palace.undisturbed(|| Ok(())),
                _ if palace.copy_ends() => palace.admit(Some(caller.process), None),
                _ => Ok(()),
            };
            // The palace is no worse for being used, and its own errors tell the caller more than an errno could.
            outcome.unwrap_or_else(|error| tracing::warn!("{:?} was opened unchecked: {error:#}", palace.path()));
            Ok(())
        })
    }

    /// Waits a moment for whoever overwrites the database: the kernel reports a close after it has returned.
    fn copy_ends(&self) -> bool {
        (0..50).any(|_| {
            let ended = self.activity.lock().copiers == 0;
            if !ended {
                std::thread::sleep(Duration::from_millis(5));
            }
            ended
        })
    }

    /// Waits for the admission at mount, for a slice of a fold, and for the watermarks of renamed segments to be cleared.
    pub fn await_pending(self: &Arc<Self>, caller: Caller) -> io::Result<()> {
        if !self.is_pending() || worker::is_worker(caller.process) {
            return Ok(());
        }
        let palace = self.clone();
        caller.wait_for(move || {
            while palace.activity.lock().opening {
                palace.undisturbed(|| std::thread::sleep(Duration::from_millis(1)));
            }
            match palace.finish_renames() {
                Err(error) if matches!(error.downcast_ref(), Some(sqlite::Error::Locked | sqlite::Error::Full)) => {
                    let reason = format!("a renamed segment's watermark cannot be cleared yet: {error:#}");
                    palace.log(Some(caller.process), "open the palace", Verdict::Refused, reason);
                    Err(errno(&error))
                }
                // A database that palacefs cannot read shows nobody a stale watermark, and must stay open to repair.
                _ => Ok(()),
            }
        })
    }

    pub(super) fn finish_renames(self: &Arc<Self>) -> anyhow::Result<()> {
        self.keep(LONG_TIMEOUT, &|_| {}, |coordinator| coordinator.finish_renames())
    }

    pub(super) fn admit(self: &Arc<Self>, by: Option<Pid>, loading: Option<SegmentId>) -> anyhow::Result<()> {
        let timeout = if loading.is_some() { LONG_TIMEOUT } else { TIMEOUT };
        self.await_commit(timeout);
        // Chroma 0.6 can load an index from inside a transaction.
        let timeout = if self.activity.lock().dialect == Some(Dialect::Python) { TIMEOUT } else { timeout };
        self.keep(timeout, &*self.mount.options.events, |coordinator| coordinator.admit(by, loading))
    }

    /// Shuts the gates. Called before the mount appears, and followed by [`Self::open`].
    pub fn expect_opening(&self) {
        let in_use = self.is_in_use();
        self.activity.lock().opening = in_use;
    }

    /// The work at mount.
    pub fn open(self: &Arc<Self>) {
        struct Opened<'a>(&'a Palace);
        impl Drop for Opened<'_> {
            fn drop(&mut self) {
                self.0.activity.lock().opening = false;
            }
        }
        let opened = Opened(self);
        let outcome = match (self.is_in_use(), self.is_pending()) {
            (true, _) => self.admit(None, None),
            (false, true) => self.finish_renames(),
            (false, false) => return,
        };
        drop(opened);
        match outcome {
            Ok(()) => self.schedule_erasure(),
            Err(error) => self.log(None, "check the palace at mount", Verdict::Failed, format!("{error:#}")),
        }
    }

    /// The work before an unmount, which leaves a palace that is whole without palacefs.
    pub fn settle(self: &Arc<Self>) -> anyhow::Result<()> {
        if self.activity.lock().admitted && self.is_in_use() && self.copy_ends() {
            self.admit(None, None).and_then(|()| self.erase())
        } else if self.is_pending() {
            self.finish_renames()
        } else {
            Ok(())
        }
    }

    /// Whether a look at a segment's pickle may be the start of a load. Chroma has the database open by then, and has
    /// committed to it, which is also what shows a palace of any name to be in use.
    pub(super) fn may_load(&self, caller: Caller) -> bool {
        let in_use = self.is_in_use();
        let mut activity = self.activity.lock();
        let is_user = !worker::is_worker(caller.process)
            && activity.user(caller).is_some_and(|user| in_use || activity.commits > user.arrival);
        activity.loaded |= is_user && !in_use;
        is_user
    }

    /// Whether it is the start of a load that the guard can follow, which takes knowing whose each call is.
    pub(super) fn is_load(&self, caller: Caller) -> bool {
        self.may_load(caller) && caller.is_identified() && self.activity.lock().users.contains_key(&caller.process)
    }

    /// Lets a load go on only once its index is one that Chroma can survive.
    pub(super) fn pass_load_gate(self: &Arc<Self>, caller: Caller, segment: SegmentId) -> io::Result<()> {
        let files = self.files(segment)?;
        let (found, activity) = (files.fingerprint()?, self.activity.lock());
        let is_fit = activity.sealed(segment, &found).is_some_and(|(_, sound)| sound || !self.mount.options.heal);
        if !activity.replaced && is_fit && files.failure().is_none() {
            return Ok(());
        }
        drop(activity);
        if files.failure().is_some() {
            self.activity.lock().tampered.insert(segment);
        }
        let palace = self.clone();
        caller.wait_for(move || {
            let Err(error) = palace.admit(Some(caller.process), Some(segment)) else { return Ok(()) };
            if error.is::<crate::store::TooNew>() {
                palace.activity.lock().seal_states.insert(segment, super::activity::SealState::Unknown);
            }
            let had_index = || {
                State::of(palace.dir())
                    .is_ok_and(|state| Seal::of_segment(&state, segment).is_some_and(|seal| !seal.index.is_blank()))
            };
            let damage = match palace.files(segment)?.validate(None)? {
                _ if !palace.mount.options.heal => return Ok(()),
                Health::Flawed(Flaw::Damaged(damage)) => damage,
                Health::Unflushed if had_index() => "the index is gone".into(),
                _ => return Ok(()),
            };
            let reason = format!("{damage}, and it could not be healed: {error:#}");
            palace.log(Some(caller.process), format!("load {segment}"), Verdict::Refused, reason);
            Err(errno(&error))
        })
    }

    /// Registers a handle on the database. The guard's own get none.
    pub fn open_handle(self: &Arc<Self>, caller: Caller, purpose: DatabaseUse) -> Option<OpenHandle> {
        if worker::is_worker(caller.process) {
            return None;
        }
        let mut activity = self.activity.lock();
        if !caller.is_identified() {
            let problem = "some of its users cannot be identified, as those in another pid namespace cannot. \
                Their writes to an index are not serialised; the ledger still gets their vectors, and the index is healed before the next load";
            activity.report(Problem::Callers, Some(problem.into()));
        }
        let arrival = activity.commits;
        activity.last_use = Some(Instant::now());
        match purpose {
            DatabaseUse::Read => activity.readers += 1,
            DatabaseUse::ReadWrite => {
                activity.users.entry(caller.process).or_insert(User { handles: 0, arrival, commits: 0 }).handles += 1
            }
            DatabaseUse::Overwrite => (activity.copiers, activity.replaced) = (activity.copiers + 1, true),
        }
        Some(OpenHandle { palace: self.clone(), process: caller.process, purpose })
    }

    /// Another file has taken the database's name.
    pub fn database_replaced(&self) {
        self.activity.lock().replaced = true;
        self.mount.changes.note();
    }

    /// A client is about to sync the database or its write-ahead log, which makes a commit final.
    pub fn committed(self: &Arc<Self>, process: Pid) -> io::Result<()> {
        self.require_attached()?;
        let mut activity = self.activity.lock();
        (activity.commits, activity.last_use) = (activity.commits + 1, Some(Instant::now()));
        activity.users.entry(process).and_modify(|user| user.commits += 1);
        let delay = if activity.unreviewed.is_empty() { super::watcher::CAPTURE_DELAY } else { Duration::ZERO };
        self.schedule_capture(&mut activity, Instant::now() + delay);
        Ok(())
    }

    /// A write to the write-ahead log stays there although its commit has failed, so Chroma's must fail too.
    pub fn writing_log(&self) -> io::Result<()> {
        let has_chroma = self.activity.lock().sessions().next().is_some();
        if has_chroma { self.require_attached() } else { Ok(()) }
    }

    /// After a lazy unmount a process has its open files inside the mount and opens all others outside. It would write
    /// half of an index to each side, and the guard can no longer read the queue, so nothing more may be committed.
    fn require_attached(&self) -> io::Result<()> {
        if !self.mount.is_detached() {
            return Ok(());
        }
        if !self.mount.told_detached.swap(true, std::sync::atomic::Ordering::Relaxed) {
            let reason = "the mount has been detached; restart the programs that have the palace open, and mount again";
            self.log(None, "commit to the database", Verdict::Refused, reason);
        }
        Err(Errno::Io.error())
    }
}

impl Drop for OpenHandle {
    fn drop(&mut self) {
        let mut activity = self.palace.activity.lock();
        let commits = activity.commits;
        activity.last_use = Some(Instant::now());
        if self.purpose == DatabaseUse::Read {
            activity.readers -= 1;
        } else if self.purpose == DatabaseUse::Overwrite {
            self.palace.mount.changes.note();
            activity.copiers -= 1;
        } else if let Some(user) = activity.users.get_mut(&self.process) {
            user.handles -= 1;
            if user.handles == 0 {
                let wrote = user.arrival < commits;
                activity.users.remove(&self.process);
                if wrote {
                    self.palace.schedule_capture(&mut activity, Instant::now());
                }
            }
        }
    }
}
