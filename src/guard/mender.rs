//! Under a watcher: when a palace that is not as it was sealed gets its admission.
//!
//! Files that are changing may be in the middle of a persist, a copy or a removal. And each running Chroma keeps one more
//! index in memory for each that is published. So an admission waits for a pause, and under a writer that makes none
//! comes ever more seldom.

use std::time::{Duration, Instant};

use super::activity::{Flags, Problem};
use super::checker::Checker;
use super::palace::{MEND_DELAY, QUIET};
use super::schedule::Task;
use super::turn::Turn;
use crate::chroma::names::{self, DATABASE};
use crate::chroma::{SeqId, queue};
use crate::heal::recording::DatabaseFiles;
use crate::sqlite::{self, Error};

/// The wait for a pause, and that after a failure, start at the first and double up to the second.
const PATIENCE: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(600)];

#[derive(Default)]
pub struct Mender {
    /// Since when the palace has been in doubt, and where its queue ended then.
    suspect: Option<(Instant, Option<SeqId>)>,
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
        let is_known = palace.is(Flags::ADMITTED) && !palace.is(Flags::REPLACED);
        match is_known.then(|| checker.is_whole(turn)) {
            Some(Ok(true)) => {
                (self.suspect, self.failed_at) = (None, None);
                palace.activity().problems.report(Problem::Unchecked, None);
                (!is_quiet).then(|| palace.schedule.within(Task::Mend, 2 * QUIET));
                return Ok(());
            }
            Some(Err(error)) if matches!(error.downcast_ref(), Some(Error::Locked)) => return Err(error),
            _ => {}
        }
        // Only a Chroma makes the queue grow. A copy is waited for, however long it takes.
        let top = queue::top(turn.context.db).ok();
        let (since, first) = self.suspect.get_or_insert((now, top));
        *first = first.or(top);
        let patience = PATIENCE[1].min(PATIENCE[0] * (1 << self.hurried.min(8)));
        let is_growing = first.zip(top).is_some_and(|(first, top)| first < top);
        let is_overdue =
            if is_known { now >= *since + patience && (is_growing || palace.are_files_quiet()) } else { is_growing };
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
            (self.suspect, self.failed_at) = (None, outcome.is_err().then(|| palace.root.host.now()));
        }
        outcome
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
