//! The gates: who must wait before opening the database or an index, and for what.
//!
//! Only a program that is about to use the palace sets off a heal. One that copies or removes it never does, or files
//! would appear under its hands.

use std::io;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::activity::Flags;
use super::background;
use super::clients::DatabaseUse;
use super::coordinator::Coordinator;
use super::host::Caller;
use super::loads::Opening;
use super::palace::Palace;
use super::root::Root;
use super::schedule::{Schedule, Task};
use super::status::PalaceStatus;
use super::unlocked;
use crate::chroma::index::{Fingerprint, Health};
use crate::chroma::names::Part;
use crate::chroma::{Flaw, SegmentId};
use crate::heal::seal::Seal;
use crate::os::file::OpenMode;
use crate::os::pinned::PinnedDir;
use crate::os::{Answer, Errno, retry};
use crate::sqlite::Error;
use crate::store::audit::Verdict;
use crate::store::{State, TooNew};

/// A palace with its coordinator, as a front end holds it.
#[derive(derive_more::Deref)]
pub struct PalaceGuard {
    #[deref]
    palace: Arc<Palace>,
    pub coordinator: Coordinator,
}

impl PalaceGuard {
    pub(super) fn new(root: Arc<Root>, dir: PinnedDir) -> Arc<Self> {
        Arc::new_cyclic(|own: &Weak<Self>| {
            let (own, host) = (own.clone(), root.host.clone());
            let run = |own: Arc<Self>| Box::new(move || background::run(&own, &own.coordinator, true));
            let start = move || own.upgrade().is_some_and(|own| host.spawn(run(own)));
            let schedule = Schedule::new(root.host.clone(), Box::new(start));
            let palace = Arc::new(Palace::new(root, dir, schedule));
            Self { coordinator: Coordinator::new(palace.clone()), palace }
        })
    }

    pub fn status(&self) -> PalaceStatus {
        PalaceStatus::of(self, self.coordinator.progress())
    }

    /// Shuts the gates. Called before the mount appears, and followed by [`Self::open`].
    pub fn expect_opening(&self) {
        self.set(Flags::OPENING, self.is_in_use());
    }

    /// The work when the guard starts.
    pub fn open(&self) {
        if self.root.is_watched() {
            self.look_first();
        }
        let work = || match (self.is_in_use(), self.is_pending()) {
            (true, _) => Some(self.coordinator.admit(None, None).inspect(|()| drop(self.coordinator.record_files()))),
            (false, pending) => pending.then(|| self.coordinator.finish_renames()),
        };
        // A panic is reported by its hook, and must not leave the gates shut.
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        self.set(Flags::OPENING, false);
        match outcome.ok().flatten() {
            Some(Ok(())) => self.schedule.erase_by(0),
            Some(Err(error)) => self.log(
                None,
                if self.root.is_watched() { "check the palace" } else { "check the palace at mount" },
                Verdict::Failed,
                format!("{error:#}"),
            ),
            None => {}
        }
    }

    /// The work before the guard ends, which leaves a palace that is whole without palacefs.
    pub fn settle(&self) -> anyhow::Result<()> {
        self.set(Flags::LEAVING, self.root.is_watched());
        if self.is(Flags::ADMITTED | Flags::TAKEN_OVER) && self.is_in_use() && self.copy_ends() {
            self.root.is_watched().then(|| self.coordinator.hand_back()).transpose()?;
            self.coordinator.level(true).and_then(|()| self.coordinator.run(Task::Erase))
        } else if self.is_pending() {
            self.coordinator.finish_renames()
        } else {
            Ok(())
        }
    }

    /// Runs `work` and waits for it, unless the caller is killed meanwhile: the kernel would not let it die unanswered.
    /// Other signals do not end the wait, since Chroma takes an interrupted `stat` for a missing index.
    pub(super) fn wait_for(
        self: &Arc<Self>,
        caller: Caller,
        work: impl FnOnce(&Self) -> anyhow::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let (own, (done, outcome)) = (self.clone(), channel());
        std::thread::Builder::new().spawn(move || done.send(work(&own)).is_ok())?;
        loop {
            match outcome.recv_timeout(Duration::from_millis(100)) {
                Ok(outcome) => return outcome.map_err(|error| errno(&error).error()),
                Err(RecvTimeoutError::Timeout) if self.root.host.is_dying(caller.thread) != Answer::Yes => {}
                Err(_) => return Err(Errno::Io.error()),
            }
        }
    }

    fn refuse(&self, caller: Caller, action: String, why: &str, error: anyhow::Error) -> anyhow::Result<()> {
        self.log(Some(caller.process), action, Verdict::Refused, format!("{why}: {error:#}"));
        Err(error)
    }

    fn is_pending(&self) -> bool {
        self.is(Flags::OPENING | Flags::RENAMING | Flags::FOLDING)
    }

    /// Waits for the admission at mount, for a slice of a fold, and for the watermarks of renamed segments to be cleared.
    fn await_pending(self: &Arc<Self>, caller: Caller) -> io::Result<()> {
        if !self.is_pending() || caller.is_worker {
            return Ok(());
        }
        self.wait_for(caller, move |palace| {
            while palace.is(Flags::OPENING) {
                palace.coordinator.undisturbed(|| std::thread::sleep(Duration::from_millis(1)));
            }
            match palace.coordinator.finish_renames() {
                Err(error) if matches!(error.downcast_ref(), Some(Error::Locked | Error::Full)) => {
                    let why = "a renamed segment's watermark cannot be cleared yet";
                    palace.refuse(caller, "open the palace".into(), why, error)
                }
                // A database that palacefs cannot read shows nobody a stale watermark, and must stay open to repair.
                _ => Ok(()),
            }
        })
    }

    /// Whether [`Self::pass_database_gate`] has anything to do.
    pub fn is_database_gated(&self, caller: Caller, purpose: DatabaseUse) -> bool {
        !caller.is_worker && (self.is_pending() || self.needs_admission(caller, purpose))
    }

    fn needs_admission(&self, caller: Caller, purpose: DatabaseUse) -> bool {
        let needed = match purpose {
            DatabaseUse::Read => false,
            DatabaseUse::ReadWrite => self.is(Flags::REPLACED) || !self.activity().clients.includes(caller),
            DatabaseUse::Overwrite => self.is(Flags::ADMITTED),
        };
        needed && self.is_in_use()
    }

    pub fn pass_database_gate(self: &Arc<Self>, caller: Caller, purpose: DatabaseUse) -> io::Result<()> {
        self.await_pending(caller)?;
        if !self.needs_admission(caller, purpose) {
            return Ok(());
        }
        self.wait_for(caller, move |palace| {
            if purpose == DatabaseUse::Overwrite {
                // A heal that is under way must not write into the middle of the copy.
                palace.coordinator.undisturbed(|| palace.save_rows());
            } else if palace.copy_ends()
                && let Err(error) = palace.coordinator.admit(Some(caller.process), None)
            {
                // The palace is no worse for being used, and its own errors tell the caller more than an errno could.
                tracing::warn!("{:?} was opened unchecked: {error:#}", palace.path());
            }
            Ok(())
        })
    }

    /// Waits a moment for whoever overwrites the database: the kernel reports a close after it has returned.
    fn copy_ends(&self) -> bool {
        retry(&[5; 49], || !self.activity().clients.is_overwriting())
    }

    /// Waits for whatever must come before this open.
    pub fn pass_index_gate(self: &Arc<Self>, opening: Opening) -> io::Result<()> {
        let (Opening { caller, segment, part, .. }, is_read) = (opening, opening.flags.mode == OpenMode::Read);
        if !is_read && self.activity().loads.session_of(caller, segment).is_some() {
            // In the middle of a persist, which does its own waiting.
            return Ok(());
        }
        self.await_pending(caller)?;
        if part == Part::Pickle && !is_read {
            self.activity().loads.abandon(caller, segment);
        }
        match (part == Part::Pickle && self.may_load(caller), is_read) {
            (false, _) => Ok(()),
            (true, true) => self.pass_load_gate(caller, segment),
            // No load writes the pickle. This may be a Chroma whose load went unrecognised, and its purge comes next.
            (true, false) => self.wait_for(caller, move |palace| {
                let why = "the queue could not be copied first";
                let secured = palace.coordinator.secure_queue(segment);
                secured.or_else(|error| palace.refuse(caller, format!("persist {segment}"), why, error))
            }),
        }
    }

    /// A lookup has found no pickle. If that starts a load, the index may exist by the time that it looks again.
    pub fn pickle_missed<T>(
        self: &Arc<Self>,
        caller: Caller,
        segment: SegmentId,
        look_again: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        // The first persist looks for the pickle too, in order to create it.
        let activity = self.activity();
        let is_persisting = activity.loads.persisted_by(caller.thread, segment).is_some()
            || (!caller.is_identified() && activity.foreign.is_persisting(segment));
        drop(activity);
        if !self.may_load(caller) || is_persisting {
            return look_again();
        }
        let gate = self.await_pending(caller).and_then(|()| self.pass_load_gate(caller, segment));
        let found = look_again();
        if found.is_err() {
            gate?;
            if self.is_load(caller) {
                self.activity().loads.begin(caller, segment, None, Fingerprint::default());
            }
        }
        found
    }

    /// Lets a load go on only once its index is one that Chroma can survive.
    fn pass_load_gate(self: &Arc<Self>, caller: Caller, segment: SegmentId) -> io::Result<()> {
        let (files, may_heal) = (self.files(segment)?, self.root.options.heal);
        let found = files.fingerprint()?;
        let is_fit = self.activity().segments.sealed(segment, &found).is_some_and(|seal| !seal.unhealed || !may_heal);
        if files.failure().is_some() {
            self.activity().segments.tamper(segment);
        } else if is_fit && !self.is(Flags::REPLACED) {
            return Ok(());
        }
        self.wait_for(caller, move |palace| {
            let Err(error) = palace.coordinator.admit(Some(caller.process), Some(segment)) else { return Ok(()) };
            if error.is::<TooNew>() {
                palace.activity().segments.seal(segment, None);
            }
            let seal = || Seal::of_segment(&State::of(palace.dir()).ok()?, segment);
            let damage = match palace.files(segment)?.validate(None)? {
                _ if !may_heal => return Ok(()),
                Health::Flawed(Flaw::Damaged(damage)) => damage,
                Health::Unflushed if seal().is_some_and(|seal| !seal.index.is_blank()) => "the index is gone".into(),
                _ => return Ok(()),
            };
            palace.refuse(caller, format!("load {segment}"), &format!("{damage}, and it could not be healed"), error)
        })
    }

    /// Once a commit is final: the work that gets into the ledger what [`Palace::see_commit`] could not see, if any.
    pub fn missed_rows(self: &Arc<Self>) -> Option<impl FnOnce() + Send + use<>> {
        let (palace, missed) = (self.clone(), self.recent_rows.lock().take_missed());
        (!missed.is_empty()).then_some(move || {
            for collection in missed {
                let recorded = unlocked::record(&palace, &collection);
                recorded.unwrap_or_else(|error| tracing::debug!("the ledger is behind: {error:#}"));
            }
        })
    }

    /// Has the ledger take what only the index holds so far, before another program changes the index.
    pub fn await_recording(self: &Arc<Self>, caller: Caller) -> io::Result<()> {
        self.await_pending(caller)?;
        if self.activity().unreviewed.is_empty() || caller.is_worker {
            return Ok(());
        }
        self.wait_for(caller, |palace| {
            let recorded = palace.coordinator.run(Task::Capture);
            recorded.unwrap_or_else(|error| tracing::debug!("the ledger is behind: {error:#}"));
            Ok(())
        })
    }
}

/// Tells a client why the guard's work failed.
fn errno(error: &anyhow::Error) -> Errno {
    match (error.downcast_ref(), error.downcast_ref().map(io::Error::kind)) {
        (Some(Error::Locked), _) => Errno::Busy,
        (Some(Error::Full), _) | (_, Some(io::ErrorKind::StorageFull)) => Errno::NoSpace,
        (_, Some(io::ErrorKind::QuotaExceeded)) => Errno::QuotaExceeded,
        _ => Errno::Io,
    }
}
