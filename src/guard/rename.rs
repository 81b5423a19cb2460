//! The rename policy for directories in a palace.
//!
//! The kernel keeps the palace's directory locked until a rename is answered, so nothing here waits for SQLite. The
//! watermark is cleared after the answer, while the gates hold newcomers back.

use std::ffi::{OsStr, OsString};
use std::io;
use std::sync::Arc;

use super::activity::Flags;
use super::admission::PalaceGuard;
use super::host::Caller;
use super::palace::Palace;
use super::unlocked;
use crate::chroma::catalogue::{self, Collection, Schema};
use crate::chroma::index::Health;
use crate::chroma::names::Directory;
use crate::chroma::{Flaw, SegmentId};
use crate::heal::diagnosis::{Diagnosis, Served};
use crate::heal::{PalaceContext, RepairMode, quarantine};
use crate::os::Errno;
use crate::os::disk::with_suffix;
use crate::sqlite::Mode;
use crate::store::State;
use crate::store::audit::Verdict;

/// One side of a rename.
pub struct End {
    /// The palace that the name is in, if it is in one.
    pub palace: Option<Arc<PalaceGuard>>,
    pub name: OsString,
    /// Whether a directory leaves this name, and whether one arrives at it.
    pub leaves: bool,
    pub arrives: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum Subject {
    Healthy,
    Unflushed,
    /// A live segment that is damaged, or that palacefs cannot judge, with the reason.
    Unsound(String),
    Parked,
    Other,
}

#[derive(Debug, PartialEq, Eq)]
enum Decision {
    Refuse(&'static str),
    AllowAndClear(String),
    Allow,
}

/// MemPalace loads a segment whose quarantine was refused, so only one that is safe to load is held in place.
fn judge(subject: Subject, target: Directory) -> Decision {
    match subject {
        Subject::Healthy => Decision::Refuse("the index is healthy; `palacefs quarantine` sets one aside on purpose"),
        Subject::Unflushed => {
            Decision::Refuse("the index is merely unflushed; `palacefs quarantine` sets one aside on purpose")
        }
        Subject::Unsound(reason) => Decision::AllowAndClear(reason),
        Subject::Parked if target == Directory::Quarantined => {
            Decision::Refuse("it is a parked backup, not a live index")
        }
        Subject::Parked | Subject::Other => Decision::Allow,
    }
}

/// Judges a rename and, if it is allowed, has `perform` do it. The result of the rename goes to `answer`.
pub fn rename(
    caller: Caller,
    ends: [End; 2],
    perform: impl FnOnce() -> io::Result<()>,
    answer: impl FnOnce(io::Result<()>),
) {
    let mut palaces: Vec<_> = ends.iter().filter_map(|end| end.palace.as_ref()).collect();
    palaces.dedup_by(|a, b| Arc::ptr_eq(a, b));
    // The kernel lets only one rename between two directories run at a time, so the order cannot matter.
    let turns: Vec<_> = palaces.iter().map(|palace| palace.writer.lock()).collect();
    let action = format!("rename {} to {}", ends[0].name.display(), ends[1].name.display());

    let mut clearings = Vec::new();
    for (end, other) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
        let Some(palace) = &end.palace else { continue };
        let decision =
            if end.leaves { judge(subject(palace, &end.name), Directory::named(&other.name)) } else { Decision::Allow };
        match (decision, Directory::named(&end.name)) {
            (Decision::Refuse(reason), _) => {
                palace.log(Some(caller.process), action, Verdict::Refused, reason);
                return answer(Err(Errno::NotPermitted.error()));
            }
            (Decision::AllowAndClear(reason), Directory::Segment(segment)) => clearings.push((palace, segment, reason)),
            (_, Directory::Segment(segment)) if end.arrives && palace.is_in_use() && is_live(palace, segment) => {
                let reason = "it takes a live segment's place, and is validated before the next load";
                clearings.push((palace, segment, reason.into()));
            }
            _ => {}
        }
    }
    let mut step: Box<dyn FnOnce() -> io::Result<()>> = Box::new(perform);
    for &(palace, segment, _) in &clearings {
        // State in a newer format is left to the palacefs that wrote it.
        let Ok(state) = State::of(palace.dir()) else { continue };
        palace.set(Flags::RENAMING, true);
        step = Box::new(move || quarantine::rename_with_intent(&state, palace.dir(), segment, step));
    }
    let outcome = step();
    drop(turns);
    for (palace, _, reason) in clearings.iter().filter(|_| outcome.is_ok()) {
        palace.log(Some(caller.process), &action, Verdict::Allowed, reason);
    }
    // After any other rename its maker may be about to move something into the segment's place.
    let quarantined = outcome.is_ok() && Directory::named(&ends[1].name) == Directory::Quarantined;
    answer(outcome);

    for (palace, _, _) in clearings {
        let (coordinator, by) = (&palace.coordinator, Some(caller.process));
        let rebuild = |()| if quarantined && palace.is_in_use() { coordinator.admit(by, None) } else { Ok(()) };
        if let Err(error) = coordinator.finish_renames().and_then(rebuild) {
            palace.log(
                by,
                format!("finish the {action}"),
                Verdict::Failed,
                format!("{error:#}; it will be tried again"),
            );
            palace.schedule_capture(std::time::Duration::ZERO);
        }
    }
}

/// What an unlocked look at the database says of a segment.
enum Listing {
    Live(Collection),
    /// The database cannot be read just now, so the segment is taken to be live.
    Presumed,
    NotOurs,
}

fn is_mid_transaction(palace: &Palace) -> bool {
    with_suffix(&unlocked::database(palace).path, "-journal").metadata().is_ok_and(|journal| journal.len() > 0)
}

fn listing(palace: &Palace, segment: SegmentId) -> Listing {
    match catalogue::read(&mut unlocked::database(palace), Mode::Inspect) {
        Ok(Schema::Known(collections)) => {
            match collections.into_iter().find(|collection| collection.segment == segment) {
                Some(collection) => Listing::Live(collection),
                None if is_mid_transaction(palace)
                    && palace.activity().segments.known().any(|known| known == segment) =>
                {
                    Listing::Presumed
                }
                None => Listing::NotOurs,
            }
        }
        Ok(Schema::Unknown(_)) => Listing::NotOurs,
        Err(_) => Listing::Presumed,
    }
}

fn is_live(palace: &Palace, segment: SegmentId) -> bool {
    !matches!(listing(palace, segment), Listing::NotOurs)
}

fn subject(palace: &Palace, name: &OsStr) -> Subject {
    let segment = match Directory::named(name) {
        Directory::Segment(segment) => segment,
        Directory::Quarantined => return Subject::Other,
        Directory::Parked => return Subject::Parked,
    };
    let collection = match listing(palace, segment) {
        Listing::NotOurs => return Subject::Other,
        Listing::Live(collection) => Some(collection),
        Listing::Presumed => None,
    };
    condition(palace, segment, collection.as_ref())
        .unwrap_or_else(|error| Subject::Unsound(format!("it cannot be read: {error:#}")))
}

fn condition(palace: &Palace, segment: SegmentId, collection: Option<&Collection>) -> anyhow::Result<Subject> {
    if let Some(reason) = collection.and_then(|collection| collection.unknown.as_ref()) {
        return Ok(Subject::Unsound(format!("unknown format: {reason}")));
    }
    let files = palace.files(segment)?;
    let fingerprint = files.fingerprint()?;
    Ok(match files.validate(collection.and_then(|collection| collection.dimension))? {
        Health::Unflushed => Subject::Unflushed,
        Health::Flawed(Flaw::Damaged(reason)) => Subject::Unsound(format!("the index is damaged: {reason}")),
        Health::Flawed(Flaw::Unknown(reason)) => Subject::Unsound(format!("unknown format: {reason}")),
        Health::Sound(_) => {
            let vouched = palace.activity().segments.sealed(segment, &fingerprint).is_some_and(|seal| !seal.unhealed);
            let contradicted = collection.is_some_and(|collection| {
                !vouched && !is_mid_transaction(palace) && contradicts_database(palace, collection)
            });
            if contradicted {
                Subject::Unsound("the index is damaged: its drawers are not the database's".into())
            } else {
                Subject::Healthy
            }
        }
    })
}

/// An index that merely lacks vectors is not counted: it loads, and a quarantine would lose the rest of them.
fn contradicts_database(palace: &Palace, collection: &Collection) -> bool {
    let diagnose = |context: &mut PalaceContext<'_>| {
        Diagnosis::make(context, collection, RepairMode::Inspect, &Default::default())
    };
    // The index may be ahead of a transaction that has only just ended.
    palace.activity().unreviewed.is_empty()
        && unlocked::with_context(palace, diagnose).is_ok_and(|diagnosis| {
            diagnosis.ghosts > 0 || diagnosis.cases.iter().any(|case| case.served == Served::Wrong && !case.stays)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sound_segments_and_the_quarantine_of_backups_are_refused() {
        let refused = |subject, target| matches!(judge(subject, target), Decision::Refuse(_));
        for target in [Directory::Quarantined, Directory::Parked, Directory::Segment(SegmentId(uuid::Uuid::nil()))] {
            assert!(refused(Subject::Healthy, target) && refused(Subject::Unflushed, target));
            assert_eq!(refused(Subject::Parked, target), target == Directory::Quarantined);
            assert_eq!(judge(Subject::Unsound("torn".into()), target), Decision::AllowAndClear("torn".into()));
            assert_eq!(judge(Subject::Other, target), Decision::Allow);
        }
    }
}
