//! The changes to a palace's drawers, across its collections, oldest first.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::{Filter, Past, ROOM, SOURCE, WING, is_named};
use crate::chroma::fields::Fields;
use crate::chroma::{DrawerId, names, vector};
use crate::ledger::catalogues::Known;
use crate::ledger::{History, Ledger, Origin, Reader, Scope, Unreadable, Version};

/// Changes that are no more seconds apart than this are one event.
pub const GAP: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, derive_more::Display)]
#[serde(rename_all = "lowercase")]
#[display(rename_all = "lowercase")]
pub enum Action {
    /// The drawer was there when its history starts.
    Found,
    Added,
    Changed,
    Deleted,
}

#[derive(Clone, Debug)]
pub struct Change {
    /// Which of [`Timeline::collections`].
    pub collection: usize,
    pub id: DrawerId,
    /// Which of the drawer's versions it made. One past the last if its collection was dropped.
    pub version: usize,
    pub time: u64,
    pub action: Action,
    pub origin: Origin,
    /// The drawer has not changed since, nor come back in a later collection of the same name.
    pub is_last: bool,
    /// The drawer's wing, room and source file.
    pub labels: [Option<Arc<str>>; 3],
}

pub struct Timeline<'a> {
    /// Each with the versions of the drawers that the filter may be about.
    pub collections: Vec<(Known<'a>, History)>,
    pub changes: Vec<Change>,
    /// What could not be read.
    pub damage: Vec<String>,
}

impl<'a> Timeline<'a> {
    pub fn read(past: &'a Past, filter: &Filter) -> anyhow::Result<Self> {
        let mut known = past.catalogues.known();
        known.retain(|known| known.listed.dimension.is_some() && !names::is_temporary(&known.listed.name));
        let ledger = |known: &Known<'_>| Ledger::new(&past.home, known.listed.id, known.listed.dimension.unwrap_or(0));
        let mut damage = Vec::new();
        // A dropped collection must not stand in the way of the others. A part of it would pass for its last state.
        let mut read = |known: &Known<'_>, scope: Scope<'_>| match ledger(known).read_some(scope) {
            Err(error) if error.is::<Unreadable>() && known.dropped.is_some() => {
                damage.push(error.to_string());
                Ok(History::default())
            }
            history => history,
        };
        let mut changed = FxHashSet::default();
        for known in known.iter().filter(|_| filter.ids.is_empty()) {
            let is_in_time = |time: u64| filter.has_time(time) && (filter.since.is_some() || time >= past.start);
            let is_change = |one: &Version| {
                matches!(one.origin, Origin::Queue | Origin::Comparison)
                    && is_in_time(one.time)
                    && !(filter.only_deletions && one.exists())
            };
            let (heads, was_dropped) =
                (read(known, Scope::Heads)?, known.dropped.is_some_and(|time| filter.has_time(time)));
            let drawers = heads.all().filter(|(_, versions)| was_dropped || versions.iter().any(is_change));
            changed.extend(drawers.map(|(id, _)| id.clone()));
        }
        let is_wanted = |id: &str| changed.contains(id) || filter.ids.iter().any(|named| is_named(id, named));
        let mut timeline = Self { collections: Vec::new(), changes: Vec::new(), damage: Vec::new() };
        for known in known {
            let history = read(&known, Scope::Only(&is_wanted))?;
            timeline.damage.extend(ledger(&known).damage(&history));
            timeline.collections.push((known, history));
        }
        damage.dedup();
        timeline.damage.extend(damage);
        let (mut changes, mut labels) = (Vec::new(), Labels::default());
        for (n, (_, history)) in timeline.collections.iter().enumerate() {
            let mut reader = history.reader();
            for (id, _) in history.in_order() {
                changes.extend(timeline.changes_of(n, id, filter, &mut reader, &mut labels)?);
            }
        }
        changes.sort_by_key(|change| (change.time, change.collection, change.version));
        Ok(Self { changes, ..timeline })
    }

    fn changes_of(
        &self,
        collection: usize,
        id: &DrawerId,
        filter: &Filter,
        reader: &mut Reader<'_>,
        labels: &mut Labels,
    ) -> io::Result<Vec<Change>> {
        let (known, history) = &self.collections[collection];
        let (versions, mut all) = (history.versions(id), Vec::new());
        let mut note = |version, time, action, origin, states: [Option<&Fields>; 2]| {
            let labels = labels.of(states.iter().flatten().next().copied());
            let change = Change { collection, id: id.clone(), version, time, action, origin, is_last: false, labels };
            all.push((change, states.iter().flatten().any(|fields| filter.matches(fields))));
        };
        let mut before = None::<Fields>;
        for (n, version) in versions.iter().enumerate() {
            let after = reader.fields(&versions[..=n])?;
            let action = match (&before, &after) {
                (Some(_), _) if !version.exists() => Some(Action::Deleted),
                // Its fields are not known. It is told as part of the next change.
                (_, None) => continue,
                (None, _) if version.origin == Origin::Base => Some(Action::Found),
                (None, _) => Some(Action::Added),
                (Some(before), Some(after)) => {
                    let differs = !before.differences(after).is_empty() || has_new_vector(reader, &versions[..=n])?;
                    differs.then_some(Action::Changed)
                }
            };
            action.inspect(|action| note(n, version.time, *action, version.origin, [after.as_ref(), before.as_ref()]));
            before = after;
        }
        if let Some(time) = known.dropped.filter(|_| before.is_some()) {
            note(versions.len(), time, Action::Deleted, Origin::Comparison, [before.as_ref(), None]);
        }
        // A clock that was wrong must not put a change after the drawer's next.
        for n in (1..all.len()).rev() {
            all[n - 1].0.time = all[n - 1].0.time.min(all[n].0.time);
        }
        let has_it = |(later, history): &(Known<'_>, History)| {
            later.listed.name == known.listed.name && !history.versions(id).is_empty()
        };
        let is_succeeded = known.dropped.is_some() && self.successors(collection).any(has_it);
        all.last_mut().into_iter().for_each(|(last, _)| last.is_last = !is_succeeded);
        let is_meant = |change: &Change| match change.action {
            Action::Found => !filter.ids.is_empty() && !filter.only_deletions && filter.has_time(change.time),
            action => filter.has_time(change.time) && (action == Action::Deleted || !filter.only_deletions),
        };
        Ok(all.into_iter().filter(|(change, matches)| *matches && is_meant(change)).map(|(change, _)| change).collect())
    }

    /// The collections that have outlived this one.
    fn successors(&self, collection: usize) -> impl Iterator<Item = &(Known<'a>, History)> {
        let end = |n: usize| (self.collections[n].0.dropped.unwrap_or(u64::MAX), n);
        self.collections.iter().enumerate().filter(move |(n, _)| end(*n) > end(collection)).map(|(_, later)| later)
    }

    /// A drawer's versions before a change, and those with it.
    pub fn versions(&self, change: &Change) -> (&[Version], &[Version]) {
        let all = self.collections[change.collection].1.versions(&change.id);
        (&all[..change.version], all.get(..=change.version).unwrap_or_default())
    }

    pub fn readers(&self) -> Vec<Reader<'_>> {
        self.collections.iter().map(|(_, history)| history.reader()).collect()
    }

    /// Whether the change is the end of its whole collection.
    pub fn is_drop(&self, change: &Change) -> bool {
        self.versions(change).1.is_empty()
    }

    /// Changes of one kind to one wing that are close in time, as one event each.
    pub fn events<'c>(&self, changes: impl Iterator<Item = &'c Change>) -> Vec<Event> {
        let (mut events, mut open) = (Vec::<Event>::new(), FxHashMap::<_, usize>::default());
        for change in changes {
            let Change { action, time, origin, labels: [wing, room, source], .. } = change.clone();
            let (collection, dropped) = (&self.collections[change.collection].0.listed.name, self.is_drop(change));
            let key = (action, collection, wing.clone(), dropped, origin == Origin::Comparison);
            let at = open.get(&key).copied().filter(|at| time <= events[*at].until + GAP).unwrap_or_else(|| {
                let (collection, by_comparison) = (collection.clone(), key.4 && !dropped);
                let (rooms, sources) = Default::default();
                events.push(Event {
                    since: time,
                    until: time,
                    action,
                    collection,
                    wing,
                    rooms,
                    sources,
                    drawers: 0,
                    dropped,
                    by_comparison,
                });
                events.len() - 1
            });
            open.insert(key, at);
            let event = &mut events[at];
            (event.until, event.drawers) = (time, event.drawers + 1);
            event.rooms.extend(room);
            event.sources.extend(source);
        }
        events
    }
}

/// Whether the last of `versions` has another vector than the one before it, as far as both are known.
pub fn has_new_vector(reader: &mut Reader<'_>, versions: &[Version]) -> io::Result<bool> {
    let [.., old, new] = versions else { return Ok(false) };
    match old.content.place().zip(new.content.place()) {
        Some((old, new)) if old != new => Ok(!vector::same(&reader.vector(old)?, &reader.vector(new)?)),
        _ => Ok(false),
    }
}

pub struct Event {
    pub since: u64,
    pub until: u64,
    pub action: Action,
    pub collection: String,
    pub wing: Option<Arc<str>>,
    pub rooms: BTreeSet<Arc<str>>,
    pub sources: BTreeSet<Arc<str>>,
    pub drawers: usize,
    /// They went with their collection.
    pub dropped: bool,
    pub by_comparison: bool,
}

impl Event {
    /// Such as "66 drawers in wing work, room notes, from 3 files".
    pub fn subject(&self) -> String {
        let mut words = names::counted(self.drawers, &self.collection);
        words.extend(self.wing.as_ref().map(|wing| format!(" in wing {wing}")));
        for (values, one, several) in [(&self.rooms, "room", "rooms"), (&self.sources, "from", "source files")] {
            match values.first() {
                Some(only) if values.len() == 1 => words += &format!(", {one} {only}"),
                Some(_) => words += &format!(", {} {several}", values.len()),
                None => {}
            }
        }
        words
    }
}

/// Holds each wing, room and source file once.
#[derive(Default)]
struct Labels(FxHashSet<Arc<str>>);

impl Labels {
    fn of(&mut self, fields: Option<&Fields>) -> [Option<Arc<str>>; 3] {
        [WING, ROOM, SOURCE].map(|key| {
            let label = fields?.string(key).filter(|label| !label.is_empty())?;
            if !self.0.contains(label) {
                self.0.insert(label.into());
            }
            self.0.get(label).cloned()
        })
    }
}
