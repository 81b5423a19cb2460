//! Under a watcher: when a palace that is not as it was sealed gets its admission.
//!
//! Files that are changing may be in the middle of a persist, a copy or a removal. And each running Chroma keeps one more
//! index in memory for each that is published. So an admission waits for a pause, and under a writer that makes none
//! comes ever more seldom. Chroma's purge cannot wait that long, and is taken over at the first sign of a writer.

use std::time::{Duration, Instant};

use super::activity::{Flags, Problem};
use super::checker::Checker;
use super::palace::{MEND_DELAY, QUIET};
use super::schedule::Task;
use super::turn::Turn;
use crate::chroma::names::{self, DATABASE};
use crate::chroma::{SeqId, catalogue, purge, queue};
use crate::heal::recording::DatabaseFiles;
use crate::os::file::{Identity, Stat};
use crate::sqlite::{self, Error, Mode};

/// The wait for a pause, and that after a failure, start at the first and double up to the second.
const PATIENCE: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(600)];

#[derive(Default)]
pub struct Mender {
    /// Since when the palace has been in doubt, and where its queue ended then.
    suspect: Option<(Instant, Option<SeqId>)>,
    /// A database that has yet to be admitted, with its count of commits when it could first be read.
    newcomer: Option<(Identity, u32)>,
    /// The admissions since the last that had a pause and succeeded.
    hurried: u32,
    failed_at: Option<Instant>,
    /// The database in the last pause, with its count of commits.
    database: Option<(DatabaseFiles, u32)>,
}

impl Mender {
    pub fn run(&mut self, turn: &mut Turn<'_>, checker: &mut Checker) -> anyhow::Result<()> {
        let (palace, now) = (turn.palace, turn.palace.root.host.now());
        let is_quiet = palace.is_quiet();
        if is_quiet && self.is_overwritten(turn)? {
            palace.database_replaced();
        }
        let changed = palace.take_changed_directories();
        palace.activity().segments.doubt_losses(&changed);
        let is_known = palace.is_known();
        match is_known.then(|| checker.is_whole(turn)) {
            Some(Ok(true)) => {
                (self.suspect, self.newcomer, self.failed_at) = (None, None, None);
                palace.activity().problems.report(Problem::Unchecked, None);
                (!is_quiet).then(|| palace.schedule.within(Task::Mend, 2 * QUIET));
                return Ok(());
            }
            Some(Err(error)) if matches!(error.downcast_ref(), Some(Error::Locked)) => return Err(error),
            _ => {}
        }
        let has_committed = !is_known && self.has_committed(turn);
        // Only a Chroma makes the queue grow. A copy is waited for, however long it takes.
        let top = queue::top(turn.context.db).ok();
        let (since, first) = self.suspect.get_or_insert((now, top));
        *first = first.or(top);
        let patience = PATIENCE[1].min(PATIENCE[0] * (1 << self.hurried.min(8)));
        let is_growing = first.zip(top).is_some_and(|(first, top)| first < top);
        let is_overdue = if is_known {
            now >= *since + patience && (is_growing || palace.are_files_quiet())
        } else {
            let is_taken_over = (has_committed || is_growing) && take_over_purge(turn)?;
            is_growing || (is_taken_over && palace.are_files_quiet())
        };
        let is_runaway = |segment| palace.files(segment).is_ok_and(|files| files.is_runaway());
        let is_due = is_quiet || is_overdue || checker.collections().iter().any(|one| is_runaway(one.segment));
        let rest = self.failed_at.map_or(Duration::ZERO, |then| (then + patience / 4).saturating_duration_since(now));
        if !is_due || !rest.is_zero() {
            if now >= *since + PATIENCE[0] && self.failed_at.is_none() {
                let problem = "it has changes that could not be verified, and is mended at the next pause";
                palace.activity().problems.report(Problem::Unchecked, Some(problem.into()));
            }
            palace.schedule.set(Task::Mend, Some(rest.max(MEND_DELAY)));
            return Ok(());
        }
        let outcome = checker.admit(turn, None, None);
        if !outcome.as_ref().is_err_and(|error| matches!(error.downcast_ref(), Some(Error::Locked))) {
            self.hurried = if is_quiet && outcome.is_ok() { 0 } else { self.hurried.saturating_add(1) };
            (self.suspect, self.newcomer) = (None, None);
            self.failed_at = outcome.is_err().then(|| palace.root.host.now());
        }
        outcome
    }

    /// Whether SQLite has committed to a newcomer. A program that copies it writes its header once.
    fn has_committed(&mut self, turn: &Turn<'_>) -> bool {
        let path = turn.context.dir.join(DATABASE);
        let commits = sqlite::count_of_commits(&path).ok().flatten().filter(|commits| *commits > 0);
        let Some((file, commits)) = path.lstat().ok().as_ref().map(Identity::of).zip(commits) else { return false };
        self.newcomer.take_if(|(first, _)| *first != file);
        self.newcomer.get_or_insert((file, commits)).1 < commits
    }

    /// Whether something other than SQLite has written to the database since the last pause.
    fn is_overwritten(&mut self, turn: &Turn<'_>) -> std::io::Result<bool> {
        let dir = turn.context.dir;
        let commits = names::is_palace(dir).then(|| sqlite::count_of_commits(&dir.join(DATABASE))).transpose()?;
        let now = commits.flatten().map(|commits| DatabaseFiles::of(dir).map(|files| (files, commits))).transpose()?;
        let before = std::mem::replace(&mut self.database, now.clone());
        Ok(before.zip(now).is_some_and(|(before, now)| before.0 != now.0 && before.1 >= now.1))
    }
}

/// Ahead of an admission, since writers that collide can purge vectors which no index has. Returns whether the database is
/// one that palacefs knows. Whatever is wrong with any other is for the admission to report.
fn take_over_purge(turn: &mut Turn<'_>) -> Result<bool, Error> {
    let mut take_over = || {
        let is_known = catalogue::read(turn.context.db, Mode::Read)?.known().is_ok();
        if is_known && !turn.palace.is(Flags::LEAVING) {
            turn.palace.set(Flags::TAKEN_OVER, true);
            purge::take_over(turn.context.db)?;
        }
        Ok(is_known)
    };
    take_over().or_else(|error| if matches!(error, Error::Locked) { Err(error) } else { Ok(false) })
}
