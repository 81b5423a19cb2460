//! An admission: the database and each collection are made whole, and the purge goes to whoever should have it.

use std::time::Duration;

use super::{CLEAR_DELAY, Checker};
use crate::chroma::{SegmentId, purge};
use crate::guard::activity::{Flags, Problem};
use crate::guard::schedule::Task;
use crate::guard::seals::Rows;
use crate::guard::turn::Turn;
use crate::heal::recording::DatabaseFiles;
use crate::heal::{RepairMode, redo};
use crate::os::processes::Pid;
use crate::sqlite::Error;
use crate::store::audit::Verdict;

impl Checker {
    /// Makes every collection whole, or only reports it under `--no-heal`. `loading` is about to be read by Chroma.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn admit(&mut self, turn: &mut Turn<'_>, by: Option<Pid>, loading: Option<SegmentId>) -> anyhow::Result<()> {
        let palace = turn.palace;
        let was_known = palace.is_known();
        let outcome = self.try_to_admit(turn, by, loading);
        let is_locked = outcome.as_ref().is_err_and(|error| matches!(error.downcast_ref(), Some(Error::Locked)));
        // A mount has its gates, and lets no load in until an admission has worked.
        if palace.root.is_watched() && !(was_known && is_locked) {
            let problem = outcome.as_ref().err().map(|error| format!("the watcher has yet to check it: {error:#}"));
            palace.activity().problems.report(Problem::Unchecked, problem);
        }
        outcome
    }

    fn try_to_admit(&mut self, turn: &mut Turn<'_>, by: Option<Pid>, loading: Option<SegmentId>) -> anyhow::Result<()> {
        let (palace, home) = (turn.palace, &turn.context.home);
        let is_first = !palace.is(Flags::ADMITTED);
        let is_unknown = palace.is(Flags::REPLACED)
            || (is_first && DatabaseFiles::compared(home) != Some(DatabaseFiles::of(turn.context.dir)?));
        if is_first || is_unknown {
            palace.schedule.within(Task::Files, Duration::ZERO);
            self.rebuilder.run(turn, is_unknown)?;
        }
        let is_corrupt = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Error::Corrupt(_)));
        let mut outcome = self.admit_collections(turn, by, loading, is_unknown);
        let is_doubtful = outcome.as_ref().map_or_else(is_corrupt, |()| self.collections.is_empty());
        if is_doubtful && self.rebuilder.run(turn, outcome.is_err())? {
            outcome = self.admit_collections(turn, by, loading, true);
        }
        if palace.root.is_watched() && !outcome.as_ref().is_err_and(is_corrupt) {
            (is_first || is_unknown).then(|| palace.schedule.within(Task::Clear, CLEAR_DELAY));
            return outcome.and(self.take_over_purge(turn));
        }
        if (is_first || is_unknown) && outcome.is_ok() && palace.is_in_use() {
            self.give_back_purge(turn).unwrap_or_else(|error| tracing::warn!("the queue stays long: {error:#}"));
        }
        outcome
    }

    fn take_over_purge(&self, turn: &mut Turn<'_>) -> anyhow::Result<()> {
        let is_wanted = self.is_known && turn.palace.is_in_use() && !turn.palace.is(Flags::LEAVING);
        Ok(is_wanted.then(|| purge::take_over(turn.context.db)).transpose().map(drop)?)
    }

    /// Lets Chroma purge again after a watcher, provided that the ledger has the queue's rows.
    pub fn give_back_purge(&self, turn: &mut Turn<'_>) -> anyhow::Result<()> {
        let is_recorded = |one| self.seals.get(turn, one).is_none_or(|seal| !seal.unrecorded);
        let is_safe = self.is_known && self.collections.iter().all(is_recorded);
        Ok(is_safe.then(|| purge::give_back(turn.context.db)).transpose().map(drop)?)
    }

    /// For a watcher: whether each collection is as its seal says, once the persists since have been verified.
    pub fn is_whole(&mut self, turn: &mut Turn<'_>) -> anyhow::Result<bool> {
        let (palace, had_collections) = (turn.palace, !self.collections.is_empty());
        self.read_catalogue(turn)?;
        self.take_over_purge(turn)?;
        let repair = if palace.root.options.heal { RepairMode::Heal } else { RepairMode::Record };
        let mut is_whole = !had_collections || !self.collections.is_empty();
        for collection in self.collections.clone().iter().filter(|one| one.dimension.is_some()) {
            let is_passed_through = palace.activity().segments.is_unknown(collection.segment);
            (!is_passed_through).then(|| redo::unnoted(&mut turn.context, collection)).transpose()?;
            is_whole &=
                is_passed_through || self.true_seal(turn, collection, repair, Rows::Uncaptured, true)?.is_some();
        }
        Ok(is_whole)
    }

    /// With `compare` each gets a diagnosis, whatever its seal says.
    fn admit_collections(
        &mut self,
        turn: &mut Turn<'_>,
        by: Option<Pid>,
        loading: Option<SegmentId>,
        compare: bool,
    ) -> anyhow::Result<()> {
        let palace = turn.palace;
        turn.finish_renames()?;
        self.read_catalogue(turn)?;
        palace.set(Flags::ADMITTED, true);
        if compare {
            self.collections.iter().for_each(|collection| palace.activity().segments.tamper(collection.segment));
        }
        self.record_catalogue(turn);
        let repair = if palace.root.options.heal { RepairMode::Heal } else { RepairMode::Record };
        let mut outcome = Ok(());
        for collection in self.collections.clone() {
            // A segment that is still being copied in would look damaged.
            if loading != Some(collection.segment) && palace.activity().foreign.is_open(collection.segment) {
                continue;
            }
            turn.redo(&collection);
            if let Err(error) = self.ensure(turn, &collection, by, repair, Rows::Uncaptured) {
                let reason = format!("{error:#}");
                if !matches!(error.downcast_ref(), Some(Error::Locked)) {
                    let problem = format!("{} could not be checked or healed: {reason}", collection.name);
                    palace.activity().problems.report(Problem::Collection(collection.id), Some(problem));
                }
                if self.is_news(Some(collection.id), &reason) {
                    palace.log(by, format!("admit {}", collection.name), Verdict::Failed, reason);
                }
                outcome = outcome.and(Err(error));
            }
        }
        palace.set(Flags::REPLACED, false);
        outcome
    }
}
