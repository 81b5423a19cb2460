//! One guarded palace: where it is, and who is using it. Nothing here waits for SQLite.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::activity::{Activity, Flags, Problem};
use super::clients::DatabaseUse;
use super::host::Caller;
use super::loads::Loads;
use super::observer::Observer;
use super::recent_rows::{Chains, RecentRows};
use super::root::Root;
use super::schedule::{Schedule, Task};
use super::stage::Session;
use crate::chroma::SegmentId;
use crate::chroma::index::{Files, Fingerprint};
use crate::chroma::names::DATABASE;
use crate::heal::intent;
use crate::heal::redo::Setback;
use crate::index::draft::WriterLock;
use crate::ledger::clock::{DAY, LONG_GRACE, LONGEST_STEP};
use crate::ledger::{Home, files};
use crate::mempalace;
use crate::mempalace::files::Places;
use crate::os::disk::{self, Access};
use crate::os::pinned::PinnedDir;
use crate::os::processes::{Pid, Process};
use crate::store::State;
use crate::store::audit::Verdict;

/// The ledger gets a change this long after it was made, with those that have come meanwhile.
pub const CAPTURE_DELAY: Duration = Duration::from_millis(750);
/// A Chroma's process can run SQL of its own too. That is looked for this long after a commit.
const COMPARE_DELAY: Duration = Duration::from_secs(3600);
/// Other files that the front end does not hear of are looked at this long after a commit.
const FILES_DELAY: Duration = Duration::from_secs(20);
/// A watcher looks into a change to an index this long after it.
pub const MEND_DELAY: Duration = Duration::from_millis(250);
/// It takes this long without a change for a pause.
pub const QUIET: Duration = Duration::from_secs(1);
/// It shortens the queue after this long without a commit.
const PURGE_DELAY: Duration = Duration::from_secs(30);

pub struct Palace {
    pub(super) root: Arc<Root>,
    pub(super) writer: WriterLock,
    pub(super) schedule: Schedule,
    activity: Mutex<Activity>,
    pub(super) recent_rows: Mutex<RecentRows>,
    observer: Mutex<Observer>,
    /// The database has been written to since it was last synced.
    unsynced: AtomicBool,
    /// How often MemPalace's other files have changed, and how many of those changes the ledger has.
    file_changes: AtomicU64,
    saved_file_changes: AtomicU64,
    dir: PinnedDir,
}

impl Palace {
    pub(super) fn new(root: Arc<Root>, dir: PinnedDir, schedule: Schedule) -> Self {
        let mut activity = Activity::new(Loads::new(root.host.clone()));
        activity
            .flags
            .set(Flags::RENAMING, State::of(dir.way()).is_ok_and(|state| intent::any(&state).unwrap_or(false)));
        let (writer, recent_rows, observer, unsynced, file_changes, saved_file_changes) = Default::default();
        Self {
            root,
            writer,
            schedule,
            activity: Mutex::new(activity),
            recent_rows,
            observer,
            unsynced,
            file_changes,
            saved_file_changes,
            dir,
        }
    }

    /// The way to its files under the mount.
    pub fn dir(&self) -> &Path {
        self.dir.way()
    }

    /// The way to it through the mount, which has the same names as the directory that it covers.
    pub fn path(&self) -> PathBuf {
        self.dir.path()
    }

    pub fn home(&self) -> anyhow::Result<Home> {
        Home::of(&self.path(), Some(&State::of(self.dir())?), &self.root.location())
    }

    pub(super) fn activity(&self) -> MutexGuard<'_, Activity> {
        self.activity.lock()
    }

    /// Whether any of these flags is set.
    pub(super) fn is(&self, flags: Flags) -> bool {
        self.activity().flags.intersects(flags)
    }

    pub(super) fn set(&self, flag: Flags, holds: bool) {
        self.activity().flags.set(flag, holds);
    }

    /// Whether its present database has been through an admission.
    pub(super) fn is_known(&self) -> bool {
        self.is(Flags::ADMITTED) && !self.is(Flags::REPLACED)
    }

    pub(super) fn files(&self, segment: SegmentId) -> io::Result<Files> {
        Files::open_readable(&self.dir().join(segment.to_string()))
    }

    pub(super) fn fingerprint(&self, segment: SegmentId) -> io::Result<Fingerprint> {
        self.files(segment)?.fingerprint()
    }

    pub fn log(&self, by: Option<Pid>, action: impl Into<String>, verdict: Verdict, reason: impl Into<String>) {
        self.root.log(self.path().to_string_lossy().into_owned(), by, action.into(), verdict, reason.into());
    }

    /// Drops what a session has staged, and logs why.
    pub(super) fn discard(&self, session: &Session, verdict: Verdict, reason: &str) {
        session.fall_behind();
        self.log(Some(session.process), format!("persist {}", session.segment), verdict, reason);
    }

    /// Backups and half-finished copies look like any palace. Only one that is in use is healed, and its persists staged.
    pub fn is_in_use(&self) -> bool {
        mempalace::is_own(&self.path(), &self.root.path(), || self.root.options.configured.clone())
            || self.is(Flags::LOADED)
            || (self.root.is_watched() && self.root.named.lock().contains(&self.path()))
    }

    /// For a watcher: finds what has changed since the last look, and has it seen to. Returns whether anything has.
    pub fn look(&self) -> bool {
        let mut observer = self.observer.lock();
        let changes = observer.look(self.dir());
        if changes.replaced {
            self.database_replaced();
        }
        if changes.database {
            self.committed(Pid::UNKNOWN);
            self.schedule.within(Task::Mend, if self.is_known() { 2 * QUIET } else { Duration::ZERO });
            self.schedule.postpone(Task::Purge, PURGE_DELAY);
        }
        if changes.files {
            self.activity().clients.touch_files(self.root.host.now());
            self.schedule.within(Task::Mend, MEND_DELAY);
        }
        (changes.database || changes.files).then(|| self.root.note_change()).is_some()
    }

    /// The same for MemPalace's other files, of which those in subdirectories raise no event.
    pub fn look_at_other_files(&self) {
        let places = Places::of(&self.path(), &self.root.options.installation);
        if self.observer.lock().look_at_other_files(&places) {
            self.note_other_file(false);
            self.root.note_change();
        }
    }

    /// Its directories that the looks since the last call have found written to.
    pub(super) fn take_changed_directories(&self) -> BTreeSet<String> {
        std::mem::take(&mut self.observer.lock().changed)
    }

    /// Whether nothing has changed in it for a moment.
    pub(super) fn is_quiet(&self) -> bool {
        self.activity().clients.idle_time(self.root.host.now()).is_some_and(|idle| idle >= QUIET)
    }

    /// The same for all but its database.
    pub(super) fn are_files_quiet(&self) -> bool {
        self.activity().clients.files_touched().is_none_or(|then| self.root.host.now() >= then + QUIET)
    }

    /// A watcher's first look, which has nothing to compare with.
    pub(super) fn look_first(&self) {
        self.observer.lock().look(self.dir());
        self.schedule.within(Task::Mend, Duration::ZERO);
    }

    /// The palace has a new name, which may be that of an archive.
    pub fn moved(&self) {
        self.set(Flags::LOADED, false);
        self.root.note_change();
    }

    /// Another file has taken the database's name.
    pub fn database_replaced(&self) {
        self.set(Flags::REPLACED, true);
        self.root.note_change();
    }

    /// Whether its files are fit for a snapshot: nobody is in the middle of replacing or mending them.
    pub fn is_at_rest(&self) -> bool {
        let activity = self.activity();
        let is_untouched = !activity.flags.intersects(Flags::ADMITTED | Flags::OPENING | Flags::RENAMING)
            && !activity.clients.is_overwriting();
        drop(activity);
        is_untouched || self.is_as_sealed()
    }

    /// Whether it has been admitted, and no index has been touched since by anyone but the guard.
    pub(super) fn is_as_sealed(&self) -> bool {
        let activity = self.activity();
        let settled =
            activity.flags.intersects(Flags::ADMITTED) && !activity.flags.intersects(Flags::REPLACED | Flags::RENAMING);
        let segments: Vec<_> = activity.segments.known().filter(|one| !activity.segments.is_unknown(*one)).collect();
        drop(activity);
        let intact = |segment| {
            self.fingerprint(segment).is_ok_and(|found| self.activity().segments.sealed(segment, &found).is_some())
        };
        settled && segments.into_iter().all(intact)
    }

    /// Whether some Chroma holds one of its indexes in memory.
    pub fn has_sessions(&self) -> bool {
        self.activity().loads.sessions().next().is_some()
    }

    /// Whether it is the palace of Chroma 0.6, which hears only of an error in a commit. One that comes earlier makes SQLite
    /// roll back, and Chroma logs it and acknowledges the call.
    pub fn swallows_errors(&self) -> bool {
        self.activity().segments.is_python()
    }

    /// Whether a look at a segment's pickle may be the start of a load. Chroma has the database open by then, and has
    /// committed to it, which is also what shows a palace of any name to be in use.
    pub(super) fn may_load(&self, caller: Caller) -> bool {
        let (in_use, mut activity) = (self.is_in_use(), self.activity());
        let is_user = !caller.is_worker
            && activity.clients.commits_since_arrival(caller).is_some_and(|commits| in_use || commits > 0);
        if is_user && !in_use {
            activity.flags.set(Flags::LOADED, true);
        }
        activity.clients.explain(caller.process);
        is_user
    }

    /// Whether it is the start of a load that the guard can follow, which takes knowing whose each call is.
    pub(super) fn is_load(&self, caller: Caller) -> bool {
        self.may_load(caller) && self.activity().clients.includes(caller)
    }

    /// A client is about to sync the database or its write-ahead log, which makes a commit final.
    pub fn committed(&self, process: Pid) {
        let mut activity = self.activity();
        let is_explained = activity.clients.commit(process, self.root.host.now());
        let delay = if activity.unreviewed.is_empty() { CAPTURE_DELAY } else { Duration::ZERO };
        activity.flags.set(Flags::UNCOMPARED, true);
        drop(activity);
        self.unsynced.store(false, Ordering::Relaxed);
        self.schedule_capture(delay);
        if self.is(Flags::ADMITTED) {
            self.schedule.within(Task::Files, FILES_DELAY);
            self.schedule.within(Task::Compare, COMPARE_DELAY);
            // A watcher cannot tell who has committed, and would compare all the time.
            if !is_explained && !self.root.is_watched() {
                self.schedule.within(Task::Explain, CAPTURE_DELAY);
            }
        }
    }

    /// A client has written to the database or its write-ahead log.
    pub fn written(&self) {
        self.unsynced.store(true, Ordering::Relaxed);
    }

    /// Takes note of what a commit has done to the queue. Its writer is waiting for the sync of the log, or of the database.
    pub fn see_commit(&self, process: Pid, in_log: bool) {
        let database = self.dir().join(DATABASE);
        // In WAL mode a sync of the database is no commit, and keeps no writer waiting.
        if self.is_in_use() && (in_log || !disk::with_suffix(&database, "-wal").exists()) {
            // Any other program means what it does.
            let is_chroma = self.activity().clients.uses_queue(process);
            let note = |setback: Setback| if is_chroma { Ok(setback.note(&State::of(self.dir())?)?) } else { Ok(()) };
            let seen = self.recent_rows.lock().look(&database, &|| self.home(), &note);
            seen.unwrap_or_else(|error| tracing::debug!("a commit was not seen: {error:#}"));
        }
    }

    /// Gives the ledger the rows that it lacks, without SQLite.
    pub fn save_rows(&self) {
        drop(self.save_rows_first(Chains::All));
    }

    /// The same, before work after which the ledger can no longer take them. Fails if they must wait for room. A ledger
    /// that fails in any other way may need that work.
    pub(super) fn save_rows_first(&self, which: Chains) -> anyhow::Result<()> {
        const ACTION: &str = "copy the latest changes";
        let mut rows = self.recent_rows.lock();
        let (saved, has_ended) = (rows.save(which, &|| self.home()), rows.has_ended());
        drop(rows);
        let problem = || "the ledger cannot take some versions, which are now only in the daemon's memory".into();
        self.activity().problems.report(Problem::Background(ACTION), has_ended.then(problem));
        let Err(error) = saved else { return Ok(()) };
        self.log(None, ACTION, Verdict::Failed, format!("{error:#}"));
        if disk::is_full(&error) { Err(error) } else { Ok(()) }
    }

    pub fn has_user(&self, caller: Caller) -> bool {
        self.activity().clients.includes(caller)
    }

    pub(super) fn note_other_file(&self, removed: bool) {
        if self.is(Flags::ADMITTED) {
            self.file_changes.fetch_add(u64::from(!removed), Ordering::Relaxed);
            self.schedule.within(Task::Files, CAPTURE_DELAY);
        }
    }

    pub(super) fn has_unsaved_files(&self) -> bool {
        self.saved_file_changes.load(Ordering::Relaxed) < self.file_changes.load(Ordering::Relaxed)
    }

    pub(super) fn record_files(&self) -> anyhow::Result<()> {
        let (home, changes) = (self.home()?, self.file_changes.load(Ordering::Relaxed));
        if self.is_in_use() && home.is_linked() {
            let problems = files::record(&home, &Places::of(home.palace(), &self.root.options.installation))?;
            self.activity().problems.report(Problem::OtherFiles, (!problems.is_empty()).then(|| problems.join("; ")));
        }
        self.saved_file_changes.fetch_max(changes, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn schedule_capture(&self, delay: Duration) {
        if self.is(Flags::ADMITTED | Flags::RENAMING) {
            self.schedule.within(Task::Capture, delay);
        }
    }

    /// When to erase what was superseded at `since`. Waiting a quarter longer lets one rewrite serve many vectors.
    pub(super) fn erasure_time(&self, since: u64) -> u64 {
        let grace = self.root.options.grace.as_secs();
        let due = since.saturating_add(grace).saturating_add((grace / 4).max(2));
        // The clock must be read often enough for the time to count, and counts a day at least.
        let now = self.root.host.time();
        if grace < LONG_GRACE { due } else { due.clamp(now + DAY, now + (grace / 4).min(LONGEST_STEP - DAY)) }
    }

    /// Runs a change that another program makes to a segment's files.
    pub fn tamper<T>(&self, segment: SegmentId, change: impl FnOnce() -> T) -> T {
        let _turn = self.writer.lock();
        self.activity().segments.tamper(segment);
        change()
    }

    /// Gives a persist somewhere to put its pickle, after its segment's directory was taken away under it.
    pub fn restore_directory(&self, segment: SegmentId) -> io::Result<()> {
        let _turn = self.writer.lock();
        Access::of(&self.dir().metadata()?).ensure_dir(&self.dir().join(segment.to_string()))
    }
}

/// Stands for one open handle on the database, or for one through which its log is overwritten or an index is read.
pub struct OpenHandle {
    palace: Arc<Palace>,
    process: Pid,
    purpose: DatabaseUse,
}

impl OpenHandle {
    /// The guard's own handles get none.
    pub fn new(palace: &Arc<Palace>, caller: Caller, purpose: DatabaseUse) -> Option<Self> {
        if caller.is_worker {
            return None;
        }
        let (is_own, mut activity) = (Process::of(caller.process).is_palacefs(), palace.activity());
        if !caller.is_identified() {
            let problem = "some of its users cannot be identified, as those in another pid namespace cannot. \
                Their writes to an index are not serialised; the ledger still gets their vectors, and the index is healed before the next load";
            activity.problems.report(Problem::Callers, Some(problem.into()));
        }
        activity.clients.open(caller.process, purpose, palace.root.host.now());
        if is_own {
            activity.clients.explain(caller.process);
        }
        if purpose == DatabaseUse::Overwrite {
            activity.flags.set(Flags::REPLACED, true);
        }
        Some(Self { palace: palace.clone(), process: caller.process, purpose })
    }
}

impl Drop for OpenHandle {
    fn drop(&mut self) {
        let Self { palace, process, purpose } = self;
        // SQLite syncs what it writes. A program that has not may have written anything.
        if palace.unsynced.load(Ordering::Relaxed)
            && *purpose == DatabaseUse::ReadWrite
            && palace.activity().clients.is_silent(*process)
        {
            palace.database_replaced();
        }
        if palace.activity().clients.close(*process, *purpose, palace.root.host.now()) {
            palace.schedule_capture(Duration::ZERO);
        } else if *purpose == DatabaseUse::Overwrite {
            palace.root.note_change();
        }
    }
}
