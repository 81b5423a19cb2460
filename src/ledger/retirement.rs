//! Ledger files that are no collection's present one, and when they may be erased.
//!
//! That the database does not list a collection proves nothing: the database may be empty, old or damaged. So its ledger
//! is only set aside, and goes after the grace period if the guard saw the drop, or once the owner has accepted the loss.

use std::io;

use super::{DAMAGED, DROPPED};
use crate::chroma::CollectionId;
use crate::os::disk;
use crate::store::{State, StateDir};

/// Ends the name of a ledger whose collection was seen to be dropped.
const SEEN: &str = ".seen";

/// A ledger file, by its name.
struct Name<'a> {
    collection: CollectionId,
    /// When it was set aside.
    since: Option<u64>,
    rest: &'a str,
}

impl<'a> Name<'a> {
    /// `None` for a name that palacefs does not give.
    fn parse(name: &'a str) -> Option<Self> {
        let (collection, rest) = (CollectionId::parse(name.get(..36)?)?, &name[36..]);
        let time = [DROPPED, DAMAGED].iter().find_map(|mark| rest.strip_prefix(mark));
        let since = time.and_then(|time| time.trim_end_matches(SEEN).parse().ok());
        (since.is_some() || matches!(rest, ".log" | ".log.new")).then_some(Self { collection, since, rest })
    }

    fn is_unexplained(&self, acknowledged: u64) -> bool {
        let is_whole = self.rest == ".log" || self.rest.starts_with(DROPPED);
        is_whole && !self.rest.ends_with(SEEN) && self.since.is_none_or(|since| since > acknowledged)
    }
}

/// The collections that have a ledger, are not among `live`, and are not known to have been dropped on purpose.
pub fn unexplained(state: &State, live: &[CollectionId], acknowledged: u64) -> io::Result<Vec<CollectionId>> {
    let (dir, mut found) = (state.path(StateDir::Ledger), Vec::new());
    for text in disk::names(&dir)? {
        let Some(mut name) = Name::parse(&text).filter(|name| !live.contains(&name.collection)) else { continue };
        // One that no mount has set aside yet goes by its last change.
        let changed = dir.join(&text).symlink_metadata()?.modified()?.duration_since(std::time::UNIX_EPOCH);
        name.since = name.since.or(changed.ok().map(|time| time.as_secs()));
        found.extend(name.is_unexplained(acknowledged).then_some(name.collection));
    }
    Ok(found)
}

/// Sets aside the ledgers of the collections that are not `live`. Those in `dropped` were seen to go.
pub fn set_aside(state: &State, live: &[CollectionId], dropped: &[CollectionId]) -> io::Result<()> {
    let dir = state.path(StateDir::Ledger);
    for text in disk::names(&dir)? {
        let Some(name) = Name::parse(&text).filter(|name| !live.contains(&name.collection)) else { continue };
        if name.rest == ".log" {
            let (id, seen) = (name.collection, if dropped.contains(&name.collection) { SEEN } else { "" });
            state.enter(StateDir::Ledger)?;
            std::fs::rename(dir.join(&text), dir.join(format!("{id}{DROPPED}{}{seen}", crate::store::now())))?;
        } else if name.since.is_none() {
            state.remove(StateDir::Ledger, &text, &crate::os::removal::Scratch)?;
        }
    }
    Ok(())
}

/// Erases the files that have been set aside for long enough, and returns since when the oldest other one has waited.
/// A damaged ledger stays until its collection is among the `whole`, and a dropped one while it is `live` again.
pub fn erase(
    state: &State,
    live: &[CollectionId],
    whole: &[CollectionId],
    retention: super::Retention,
) -> io::Result<Option<u64>> {
    struct Expired;
    impl crate::os::removal::Proof for Expired {}

    let mut waiting = Vec::new();
    for text in disk::names(&state.path(StateDir::Ledger))? {
        let Some((since, name)) = Name::parse(&text).and_then(|name| Some((name.since?, name))) else { continue };
        let is_spare = match name.rest.starts_with(DAMAGED) {
            true => whole.contains(&name.collection) || since <= retention.acknowledged,
            false => !live.contains(&name.collection) && !name.is_unexplained(retention.acknowledged),
        };
        if is_spare && since <= retention.cutoff {
            state.remove(StateDir::Ledger, &text, &Expired)?;
        } else if is_spare {
            waiting.push(since);
        }
    }
    Ok(waiting.into_iter().min())
}
