//! A diagnosis and its cure, with the new seal and the entry in the log.

use super::{CLEAR_DELAY, Checker};
use crate::chroma::catalogue::Collection;
use crate::guard::activity::Problem;
use crate::guard::recent_rows::Chains;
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
            && self.collections.iter().any(|collection| lacks_room(turn, collection))
            && let Err(error) = turn.palace.save_rows_first(Chains::All)
        {
            if heal::heal_palace(&mut turn.context, RepairMode::Inspect, given).status == Status::Healthy {
                return PalaceReport::new(turn.context.name).conclude(Some(error));
            }
            give_up_versions(turn);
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
        let has_followed =
            !lacks_room(turn, collection) && recording::follow(&mut turn.context, collection).unwrap_or(false);
        let saved = if has_followed { Ok(()) } else { palace.save_rows_first(Chains::Of(collection.id)) };
        self.seals.write_back(turn, collection.id);
        self.publisher.forget(segment);
        let tampered = palace.activity().segments.unseal(segment);
        let outcome = match saved {
            Ok(()) => cure(turn, collection, repair).or_else(|error| {
                // A palace that works on a full disk without palacefs must work with it.
                disk::is_full(&error).then(|| observe(turn, collection)).flatten().ok_or(error)
            }),
            Err(_) => observe(turn, collection).map(Ok).unwrap_or_else(|| {
                give_up_versions(turn);
                cure(turn, collection, repair)
            }),
        };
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

fn lacks_room(turn: &Turn<'_>, collection: &Collection) -> bool {
    turn.palace.activity().problems.has(Problem::Ledger(collection.id))
}

/// A cure records only the outcome of the rows that wait for room. A palace that works is worth more than they are.
fn give_up_versions(turn: &Turn<'_>) {
    let reason = "the ledger has no room for them and the palace must be mended now, so the history may lack them";
    turn.palace.log(None, "keep the latest versions", Verdict::Reported, reason);
}

fn cure(turn: &mut Turn<'_>, collection: &Collection, repair: RepairMode) -> anyhow::Result<heal::Outcome> {
    heal::heal_collection(&mut turn.context, collection, repair, &Supplied::default())
}

/// Leaves the ledger behind until there is room. `None` if the collection needs a cure.
fn observe(turn: &mut Turn<'_>, collection: &Collection) -> Option<heal::Outcome> {
    let mut seen = cure(turn, collection, RepairMode::Observe).ok()?;
    if let Some(seal) = &mut seen.seal {
        seal.unhealed = false;
        seal.unrecorded |= turn.palace.recent_rows.lock().size(collection.id) > 0;
    }
    (seen.report.status == Status::Healthy || seen.report.is_beyond_help()).then_some(seen)
}
