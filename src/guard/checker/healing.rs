//! A diagnosis and its cure, with the new seal and the entry in the log.

use super::{CLEAR_DELAY, Checker};
use crate::chroma::catalogue::Collection;
use crate::guard::activity::Problem;
use crate::guard::schedule::Task;
use crate::guard::turn::Turn;
use crate::heal::evidence::Supplied;
use crate::heal::report::{CollectionReport, PalaceReport, Status};
use crate::heal::seal::Seal;
use crate::heal::{self, RepairMode, Sharing, recording};
use crate::os::disk;
use crate::os::processes::Pid;
use crate::store::audit::Verdict;

impl Checker {
    /// `palacefs check` and `palacefs heal`.
    pub fn heal_palace(&mut self, turn: &mut Turn<'_>, by: Pid, repair: RepairMode, given: &Supplied) -> PalaceReport {
        // Taking a backup's write lock could change its files.
        if repair == RepairMode::Inspect && !turn.palace.is_in_use() {
            turn.context.sharing = Sharing::Exclusive;
        }
        if repair != RepairMode::Inspect
            && let Err(error) = turn.palace.save_rows_first(None)
        {
            return PalaceReport::new(turn.context.name).conclude(Some(error));
        }
        let report = heal::heal_palace(&mut turn.context, repair, given);
        if repair == RepairMode::Heal {
            self.seals.keep_only(&[]);
            report.collections.iter().for_each(|collection| self.log_heal(turn, Some(by), collection, repair));
            // Takes up the new seals, and with them the end of any problem.
            if let Err(error) = self.admit(turn, Some(by), None) {
                tracing::debug!("the next admission will be a full one: {error:#}");
            }
        }
        report
    }

    /// The full diagnosis, and the cure that the repair mode allows.
    pub(super) fn heal(
        &mut self,
        turn: &mut Turn<'_>,
        collection: &Collection,
        by: Option<Pid>,
        repair: RepairMode,
    ) -> anyhow::Result<Option<Seal>> {
        let (palace, segment) = (turn.palace, collection.segment);
        let has_followed = recording::follow(&mut turn.context, collection).unwrap_or(false);
        let saved = if has_followed { Ok(()) } else { palace.save_rows_first(Some(collection.id)) };
        self.seals.write_back(turn, collection.id);
        self.publisher.forget(segment);
        let tampered = palace.activity().segments.unseal(segment);
        let mut heal = |repair| heal::heal_collection(&mut turn.context, collection, repair, &Supplied::default());
        let outcome = saved.and_then(|()| heal(repair)).or_else(|error| {
            // A palace that works on a full disk without palacefs must work with it.
            let observed = disk::is_full(&error).then(|| heal(RepairMode::Observe).ok()).flatten();
            let usable = observed.filter(|seen| seen.report.status == Status::Healthy || seen.report.is_beyond_help());
            let mut usable = usable.ok_or(error)?;
            usable.seal.iter_mut().for_each(|seal| seal.unhealed = false);
            anyhow::Ok(usable)
        });
        if outcome.is_err() && tampered {
            palace.activity().segments.tamper(segment);
        }
        let heal::Outcome { report, seal } = outcome?;
        self.log_heal(turn, by, &report, repair);
        palace.schedule.erase_by(0);
        if let Some(seal) = &seal {
            let mut collection = collection.clone();
            collection.segment = seal.segment;
            self.seals.set(turn, &collection, seal);
            if seal.segment != segment {
                palace.schedule.set(Task::Clear, Some(CLEAR_DELAY));
                self.read_catalogue(turn)?;
                self.record_catalogue(turn);
            }
            if palace.root.is_watched() {
                self.verifier.learn(turn, &collection, seal)?;
            }
        } else {
            let problem = format!("{} is not protected: {}", collection.name, report.reasons.join("; "));
            let mut activity = palace.activity();
            activity.segments.seal(segment, None);
            activity.problems.report(Problem::Collection(collection.id), Some(problem));
        }
        Ok(seal)
    }

    fn log_heal(&mut self, turn: &Turn<'_>, by: Option<Pid>, report: &CollectionReport, repair: RepairMode) {
        let (name, reasons) = (&report.name, report.reasons.join("; "));
        let (action, verdict, reason) = if let Some(error) = &report.error {
            (format!("heal {name}"), Verdict::Failed, error.clone())
        } else if report.status == Status::Healthy {
            return drop(self.complaints.remove(&Some(report.id)));
        } else if repair == RepairMode::Heal && !report.plan.is_empty() && !report.is_beyond_help() {
            let (steps, recovered) = (report.plan.join("; "), report.recoverable.values().sum::<usize>());
            let (doubtful, lost) = (report.doubtful.len(), report.lost.len());
            let counts = format!("{recovered} vectors recovered, {doubtful} doubtful, {lost} with no copy");
            (format!("heal {name}"), Verdict::Healed, format!("{reasons}. Steps: {steps}. {counts}"))
        } else {
            (format!("admit {name}"), Verdict::Reported, format!("{reasons}; see `palacefs check`"))
        };
        if verdict == Verdict::Healed || self.is_news(Some(report.id), &reason) {
            turn.palace.log(by, action, verdict, reason);
        }
    }
}
