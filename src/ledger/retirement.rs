//! Ledger files that are no collection's present one, and when they may be erased.
//!
//! That the database does not list a collection proves nothing: the database may be empty, old or damaged. So its ledger
//! is only set aside, and goes after the grace period if the guard saw the drop, or once the owner has accepted the loss.

use std::io;

use super::catalogues::{Catalogues, Known};
use super::clock::Clock;
use super::{DAMAGED, DROPPED, Home, Ledger, Scope, catalogues, files};
use crate::chroma::{CollectionId, names};
use crate::os::disk;
use crate::os::removal::remove_below;
use crate::store::now;

/// Ends the name of a ledger whose collection was seen to be dropped.
const SEEN: &str = ".seen";
/// Lists the collections whose loss the owner has accepted. It outlasts the root's own note of that.
const ACCEPTED: &str = "accepted.json";

/// A ledger file, by its name.
pub(super) struct Name<'a> {
    pub collection: CollectionId,
    /// When it was set aside.
    since: Option<u64>,
    rest: &'a str,
}

impl<'a> Name<'a> {
    /// `None` for a name that palacefs does not give.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (collection, rest) = (CollectionId::parse(name.get(..36)?)?, &name[36..]);
        let time = [DROPPED, DAMAGED].iter().find_map(|mark| rest.strip_prefix(mark));
        let since = time.and_then(|time| time.trim_end_matches(SEEN).parse().ok());
        (since.is_some() || matches!(rest, ".log" | ".log.new")).then_some(Self { collection, since, rest })
    }

    pub fn is_draft(&self) -> bool {
        self.rest == ".log.new"
    }

    /// Whether it is neither a draft nor a copy of a damaged file.
    pub fn is_whole(&self) -> bool {
        self.rest == ".log" || self.rest.starts_with(DROPPED)
    }

    /// Whether it is the file of a collection, and that is not among `live`.
    fn is_gone(&self, live: &[CollectionId]) -> bool {
        ![catalogues::ID, files::ID].contains(&self.collection) && !live.contains(&self.collection)
    }

    fn is_unexplained(&self, acknowledged: u64) -> bool {
        self.is_whole() && !self.rest.ends_with(SEEN) && self.since.is_none_or(|since| since > acknowledged)
    }
}

fn all(home: &Home) -> io::Result<Vec<(&std::path::Path, String)>> {
    let mut all = Vec::new();
    for dir in home.dirs() {
        all.extend(disk::names(dir)?.into_iter().map(|name| (dir, name)));
    }
    Ok(all)
}

/// The collections that have a file, whatever has become of them.
pub fn collections(home: &Home) -> io::Result<Vec<CollectionId>> {
    Ok(all(home)?.iter().filter_map(|(_, name)| Some(Name::parse(name)?.collection)).collect())
}

/// The files that were kept when they were found damaged.
pub fn damaged(home: &Home) -> io::Result<Vec<(CollectionId, String)>> {
    let of = |name: &str| Name::parse(name).filter(|name| name.rest.starts_with(DAMAGED)).map(|name| name.collection);
    Ok(disk::names(home.dir())?.into_iter().filter_map(|name| Some((of(&name)?, name))).collect())
}

/// The collections that have a ledger, are not among `live`, and are not known to have been dropped on purpose.
pub fn unexplained(home: &Home, live: &[CollectionId], acknowledged: u64) -> io::Result<Vec<CollectionId>> {
    let mut found = Vec::new();
    for (dir, text) in all(home)? {
        let Some(mut name) = Name::parse(&text).filter(|name| name.is_gone(live)) else { continue };
        // One that no mount has set aside yet goes by its last change.
        let changed = dir.join(&text).symlink_metadata()?.modified()?.duration_since(std::time::UNIX_EPOCH);
        name.since = name.since.or(changed.ok().map(|time| time.as_secs()));
        found.extend(name.is_unexplained(acknowledged).then_some(name.collection));
    }
    Ok(found)
}

/// Keeps the collections that are not `live` out of [`lost_drawers`].
pub fn accept(home: &Home, live: &[CollectionId]) -> io::Result<()> {
    home.remember(ACCEPTED, &unexplained(home, live, 0)?)
}

/// The name of each [`unexplained`] collection, with the number of drawers that it last had.
pub fn lost_drawers(home: &Home, live: &[CollectionId]) -> anyhow::Result<Vec<(String, u64)>> {
    let accepted: Vec<_> = home.recall(ACCEPTED).unwrap_or_default();
    let (gone, mut lost) = (unexplained(home, &[live, &accepted].concat(), 0)?, Vec::new());
    // A copy reads the original's ledger at first, and never had what that has got since.
    if gone.is_empty() || home.about()?.is_none_or(|about| about.palace != home.palace().to_string_lossy()) {
        return Ok(lost);
    }
    for Known { listed, .. } in Catalogues::read(home)?.known() {
        let is_lost = gone.contains(&listed.id) && !names::is_temporary(&listed.name);
        let Some(dimension) = listed.dimension.filter(|_| is_lost) else { continue };
        let history = Ledger::new(home, listed.id, dimension).read_remains(Scope::Heads)?;
        lost.push((listed.name.clone(), history.live().count() as u64));
    }
    Ok(lost)
}

/// Sets aside the ledgers of the collections that are not `live`. Those in `dropped` were seen to go.
pub fn set_aside(home: &Home, live: &[CollectionId], dropped: &[CollectionId]) -> io::Result<()> {
    let dir = home.dir();
    for text in disk::names(dir)? {
        let Some(name) = Name::parse(&text).filter(|name| name.is_gone(live)) else { continue };
        if name.rest == ".log" {
            let (id, seen) = (name.collection, if dropped.contains(&name.collection) { SEEN } else { "" });
            let time = now();
            Clock::consult(home, time, time);
            disk::rename(dir.join(&text), dir.join(format!("{id}{DROPPED}{time}{seen}")))?;
            home.note_written();
        } else if name.since.is_none() {
            remove_below(home.dir(), text.as_ref(), &crate::os::removal::Scratch)?;
        }
    }
    Ok(())
}

/// Erases the files that have been set aside for long enough, and returns since when the oldest other one has waited.
/// A damaged ledger stays until its collection is among the `whole`, and a dropped one while it is `live` again.
pub fn erase(
    home: &Home,
    live: &[CollectionId],
    whole: &[CollectionId],
    retention: super::Retention,
) -> io::Result<Option<u64>> {
    struct Expired;
    impl crate::os::removal::Proof for Expired {}

    let mut waiting = Vec::new();
    for text in disk::names(home.dir())? {
        let Some((since, name)) = Name::parse(&text).and_then(|name| Some((name.since?, name))) else { continue };
        let is_spare = match name.rest.starts_with(DAMAGED) {
            true => whole.contains(&name.collection) || since <= retention.acknowledged,
            false => !live.contains(&name.collection) && !name.is_unexplained(retention.acknowledged),
        };
        if is_spare && since <= retention.cutoff {
            name.is_whole().then(|| home.note_erased(name.collection)).transpose().map_err(io::Error::other)?;
            remove_below(home.dir(), text.as_ref(), &Expired)?;
            home.note_written();
        } else if is_spare {
            waiting.push(since);
        }
    }
    Ok(waiting.into_iter().min())
}
