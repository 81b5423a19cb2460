//! The gates: who must wait before opening the database or an index, and for what.
//!
//! Only a program that is about to use the palace sets off a heal. One that copies or removes it never does, or files
//! would appear under its hands.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::board::{Problem, User};
use super::{Caller, Palace, errno};
use crate::chroma::catalogue::Dialect;
use crate::chroma::index::Health;
use crate::chroma::{Flaw, SegmentId};
use crate::state::State;
use crate::state::audit::Verdict;
use crate::state::seal::Seal;
use crate::system::processes::Pid;
use crate::{helper, sqlite};

/// How long a newcomer waits for a lock on the database before it is let in unchecked.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long it waits where the alternative is to be turned away: for a heal of the index that it is loading, or for a
/// rename's watermark to be cleared.
const LONG_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DatabaseUse {
    Read,
    /// As SQLite opens it.
    ReadWrite,
    /// As `cp` opens it.
    Overwrite,
}

impl DatabaseUse {
    pub fn of(flags: i32) -> Self {
        match flags & libc::O_ACCMODE {
            _ if flags & libc::O_TRUNC != 0 => Self::Overwrite,
            libc::O_RDONLY => Self::Read,
            libc::O_RDWR => Self::ReadWrite,
            _ => Self::Overwrite,
        }
    }
}

/// Stands for one open handle on the database, or for one through which an index is read.
pub struct Ticket {
    palace: Arc<Palace>,
    process: Pid,
    purpose: DatabaseUse,
}

impl Palace {
    /// Whether [`Self::pass_database_gate`] has anything to do.
    pub fn is_database_gated(&self, caller: Caller, purpose: DatabaseUse) -> bool {
        !helper::is_helper(caller.process) && (self.is_pending() || self.wants_check(caller, purpose))
    }

    pub fn is_pending(&self) -> bool {
        let board = self.board.lock();
        board.opening || board.renaming || board.folding
    }

    fn wants_check(&self, caller: Caller, purpose: DatabaseUse) -> bool {
        let board = self.board.lock();
        let wanted = match purpose {
            DatabaseUse::Read => false,
            DatabaseUse::ReadWrite => {
                board.replaced || !caller.is_identified() || !board.users.contains_key(&caller.process)
            }
            DatabaseUse::Overwrite => board.admitted,
        };
        drop(board);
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
            let ended = self.board.lock().copiers == 0;
            if !ended {
                std::thread::sleep(Duration::from_millis(5));
            }
            ended
        })
    }

    /// Waits for the admission at mount, for a slice of a fold, and for the watermarks of renamed segments to be cleared.
    pub fn await_pending(self: &Arc<Self>, caller: Caller) -> io::Result<()> {
        if !self.is_pending() || helper::is_helper(caller.process) {
            return Ok(());
        }
        let palace = self.clone();
        caller.wait_for(move || {
            while palace.board.lock().opening {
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
        self.keep(LONG_PATIENCE, &|_| {}, |keeper| keeper.finish_renames())
    }

    pub(super) fn admit(self: &Arc<Self>, by: Option<Pid>, loading: Option<SegmentId>) -> anyhow::Result<()> {
        let patience = if loading.is_some() { LONG_PATIENCE } else { PATIENCE };
        self.await_commit(patience);
        // Chroma 0.6 can load an index from inside a transaction.
        let patience = if self.board.lock().dialect == Some(Dialect::Python) { PATIENCE } else { patience };
        self.keep(patience, &*self.mount.options.events, |keeper| keeper.admit(by, loading))
    }

    /// Shuts the gates. Called before the mount appears, and followed by [`Self::open`].
    pub fn expect_opening(&self) {
        let in_use = self.is_in_use();
        self.board.lock().opening = in_use;
    }

    /// The work at mount.
    pub fn open(self: &Arc<Self>) {
        struct Opened<'a>(&'a Palace);
        impl Drop for Opened<'_> {
            fn drop(&mut self) {
                self.0.board.lock().opening = false;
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
        if self.board.lock().admitted && self.is_in_use() && self.copy_ends() {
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
        let mut board = self.board.lock();
        let is_user = !helper::is_helper(caller.process)
            && board.user(caller).is_some_and(|user| in_use || board.commits > user.arrival);
        board.loaded |= is_user && !in_use;
        is_user
    }

    /// Whether it is the start of a load that the guard can follow, which takes knowing whose each call is.
    pub(super) fn is_load(&self, caller: Caller) -> bool {
        self.may_load(caller) && caller.is_identified() && self.board.lock().users.contains_key(&caller.process)
    }

    /// Lets a load go on only once its index is one that Chroma can survive.
    pub(super) fn pass_load_gate(self: &Arc<Self>, caller: Caller, segment: SegmentId) -> io::Result<()> {
        let files = self.files(segment)?;
        let (found, board) = (files.fingerprint()?, self.board.lock());
        let is_fit = board.sealed(segment, &found).is_some_and(|(_, sound)| sound || !self.mount.options.heal);
        if !board.replaced && is_fit && files.failure().is_none() {
            return Ok(());
        }
        drop(board);
        if files.failure().is_some() {
            self.board.lock().tampered.insert(segment);
        }
        let palace = self.clone();
        caller.wait_for(move || {
            let Err(error) = palace.admit(Some(caller.process), Some(segment)) else { return Ok(()) };
            if error.is::<crate::state::TooNew>() {
                palace.board.lock().standings.insert(segment, super::board::Standing::Unknown);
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
    pub fn ticket(self: &Arc<Self>, caller: Caller, purpose: DatabaseUse) -> Option<Ticket> {
        if helper::is_helper(caller.process) {
            return None;
        }
        let mut board = self.board.lock();
        if !caller.is_identified() {
            let problem = "some of its users cannot be identified, as those in another pid namespace cannot. \
                Their writes to an index are not serialised; the ledger still gets their vectors, and the index is healed before the next load";
            board.report(Problem::Callers, Some(problem.into()));
        }
        let arrival = board.commits;
        board.last_use = Some(Instant::now());
        match purpose {
            DatabaseUse::Read => board.readers += 1,
            DatabaseUse::ReadWrite => {
                board.users.entry(caller.process).or_insert(User { handles: 0, arrival, commits: 0 }).handles += 1
            }
            DatabaseUse::Overwrite => (board.copiers, board.replaced) = (board.copiers + 1, true),
        }
        Some(Ticket { palace: self.clone(), process: caller.process, purpose })
    }

    /// Another file has taken the database's name.
    pub fn database_replaced(&self) {
        self.board.lock().replaced = true;
        self.mount.stir.note();
    }

    /// A client is about to sync the database or its write-ahead log, which makes a commit final.
    pub fn committed(self: &Arc<Self>, process: Pid) -> io::Result<()> {
        self.require_attached()?;
        let mut board = self.board.lock();
        (board.commits, board.last_use) = (board.commits + 1, Some(Instant::now()));
        board.users.entry(process).and_modify(|user| user.commits += 1);
        let delay = if board.unreviewed.is_empty() { super::watcher::CAPTURE_DELAY } else { Duration::ZERO };
        self.schedule_capture(&mut board, Instant::now() + delay);
        Ok(())
    }

    /// A write to the write-ahead log stays there although its commit has failed, so Chroma's must fail too.
    pub fn writing_log(&self) -> io::Result<()> {
        let has_chroma = self.board.lock().sessions().next().is_some();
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
        Err(io::Error::from_raw_os_error(libc::EIO))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut board = self.palace.board.lock();
        let commits = board.commits;
        board.last_use = Some(Instant::now());
        if self.purpose == DatabaseUse::Read {
            board.readers -= 1;
        } else if self.purpose == DatabaseUse::Overwrite {
            self.palace.mount.stir.note();
            board.copiers -= 1;
        } else if let Some(user) = board.users.get_mut(&self.process) {
            user.handles -= 1;
            if user.handles == 0 {
                let wrote = user.arrival < commits;
                board.users.remove(&self.process);
                if wrote {
                    self.palace.schedule_capture(&mut board, Instant::now());
                }
            }
        }
    }
}
