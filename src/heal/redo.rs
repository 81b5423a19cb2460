//! Redoes changes that a slow Chroma has undone.
//!
//! Chroma reads the queue in one transaction and applies it to the tables in another. A process that is held up in
//! between, even one that only searches, applies old rows over newer ones: it deletes a drawer that has been added again,
//! or brings back an old text. It also sets the metadata watermark back, so the newer rows are applied once more, unless
//! a persist has purged them, or a third process raises the watermark past them. The guard notes each such setback before its commit is answered, and the
//! ledger says what the drawers in it should be.

use std::io;
use std::ops::RangeInclusive;

use super::context::{Event, PalaceContext};
use super::{recording, undone};
use crate::chroma::catalogue::Collection;
use crate::chroma::fields::Fields;
use crate::chroma::{CollectionId, DrawerId, SeqId, queue, resend, tables};
use crate::ledger::moment::Drawer;
use crate::ledger::{History, Ledger, Origin, Scope, Version};
use crate::os::removal::Scratch;
use crate::os::{crash, disk};
use crate::sqlite::{Database, Mode};
use crate::store::audit::Verdict;
use crate::store::{State, StateDir};

const IDS_PER_ENTRY: usize = 20;

/// A commit that set a collection's metadata watermark back.
#[derive(Clone, Copy)]
pub struct Setback {
    pub collection: CollectionId,
    pub from: SeqId,
    pub to: SeqId,
    /// The end of the queue at the time.
    pub top: SeqId,
}

impl Setback {
    /// Its note is an empty file of this name.
    fn name(&self) -> String {
        format!("{}.{}.{}.{}", self.collection, self.from, self.to, self.top)
    }

    fn parse(name: &str) -> Option<Self> {
        let mut parts = name.split('.');
        let collection = CollectionId::parse(parts.next()?)?;
        let mut number = || parts.next()?.parse().ok().map(SeqId);
        Some(Self { collection, from: number()?, to: number()?, top: number()? })
    }

    pub fn note(&self, state: &State) -> io::Result<()> {
        let dir = state.enter(StateDir::Setbacks)?;
        state.files().create(&dir.join(self.name()))?;
        disk::sync(&dir).inspect(|()| crash::point("setback-noted"))
    }

    /// The rows whose effect it may have undone.
    fn rows(&self) -> RangeInclusive<SeqId> {
        SeqId(self.to.0 + 1)..=self.from
    }
}

/// Sees to a collection's setbacks, and removes the notes of those that can do no more harm. Returns whether some
/// drawer was not as it should be.
pub fn run(context: &mut PalaceContext<'_>, collection: &Collection) -> anyhow::Result<bool> {
    let names = disk::names(&context.state.path(StateDir::Setbacks))?;
    let setbacks: Vec<_> =
        names.iter().filter_map(|name| Setback::parse(name)).filter(|one| one.collection == collection.id).collect();
    if setbacks.is_empty() {
        return Ok(false);
    }
    crash::point("before-redo");
    // The write lock waits for the commits that were noted. In WAL mode a reader would still see the state before them.
    let locking = if context.db.is_holding() { Mode::Read } else { Mode::Write };
    let (first, applied) = queue::reach(context.db, locking, collection)?;
    // Whatever comes before the queue's first row is never applied again.
    let settled = applied.max(SeqId(first.0.saturating_sub(1)));
    let due: Vec<_> = setbacks.iter().copied().filter(|one| settled > one.to).collect();
    let can_mend = !due.is_empty() && recording::follow(context, collection)?;
    let found = if can_mend { mend(context, collection, &due, settled)? } else { Found::Right };
    for setback in setbacks.iter().filter(|_| found != Found::Changing) {
        let is_over = settled >= setback.from || setback.from > setback.top;
        let is_partly_over = !is_over && can_mend && settled > setback.to;
        if is_partly_over {
            Setback { to: settled, ..*setback }.note(&context.state)?;
        }
        if is_over || is_partly_over {
            context.state.remove(StateDir::Setbacks, &setback.name(), &Scratch)?;
        }
    }
    Ok(found != Found::Right)
}

/// Sees to the setbacks that nobody has noted.
pub fn unnoted(context: &mut PalaceContext<'_>, collection: &Collection) -> anyhow::Result<()> {
    let setback = |row: SeqId| Setback { collection: collection.id, from: row, to: SeqId(row.0 - 1), top: row };
    let setbacks: Vec<_> = undone::find(context, collection)?.into_iter().map(setback).collect();
    if !setbacks.is_empty() && recording::follow(context, collection)? {
        let (_, applied) = queue::reach(context.db, Mode::Read, collection)?;
        mend(context, collection, &setbacks, applied)?;
    }
    Ok(())
}

/// How the drawers of some setbacks were.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Right,
    /// And their rows are back in the queue.
    Undone,
    /// Some drawer has to be looked at again.
    Changing,
}

fn mend(
    context: &mut PalaceContext<'_>,
    collection: &Collection,
    setbacks: &[Setback],
    settled: SeqId,
) -> anyhow::Result<Found> {
    let ledger = Ledger::of(&context.home, collection);
    let earliest = setbacks.iter().map(|one| one.to).min().unwrap_or_default();
    let heads = ledger.read_some(Scope::Heads)?;
    let history =
        ledger.read_some(Scope::Only(&|id| heads.versions(id).last().is_some_and(|last| last.seq > earliest)))?;
    let Some(anchor) = history.anchor.filter(|_| history.damaged.is_empty()) else { return Ok(Found::Right) };
    // A deletion that was found by comparison does not have the number of its own row.
    let is_from_row = |version: &&Version| version.origin == Origin::Queue || version.exists();
    let setback_of = |versions: &[Version]| {
        setbacks.iter().find(|one| versions.iter().filter(is_from_row).any(|version| one.rows().contains(&version.seq)))
    };
    let suspects: Vec<_> =
        history.all().filter_map(|(id, versions)| Some((id, versions, setback_of(versions)?))).collect();
    let stored =
        tables::read(context.db, Mode::Read, collection, &Vec::from_iter(suspects.iter().map(|(id, ..)| *id)))?;
    let (mut reader, mut batch, mut resent) = (history.reader(), vec![resend::begin()], Vec::new());
    for (id, versions, setback) in suspects {
        // It is right if it is as the last settled row left it, or as a later one did.
        let (present, mut is_right) = (stored.get(id).map(|(_, fields)| fields), false);
        let past = versions.iter().rposition(|version| version.seq <= settled).map_or(0, |at| at + 1);
        for end in past..=versions.len() {
            is_right |= match (reader.fields(&versions[..end])?, present) {
                (Some(expected), Some(present)) => expected.differences(present).is_empty(),
                (None, None) => true,
                _ => versions[..end].last().is_some_and(Version::exists) && present.is_some(),
            };
        }
        let last = Drawer::read(&mut reader, versions)?;
        let vector = last.as_ref().and_then(|last| last.vector).map(|place| reader.vector(place)).transpose()?;
        if is_right || (vector.is_none() && versions.last().is_some_and(Version::exists)) {
            continue;
        }
        let state = last.as_ref().map(|last| &last.fields).zip(vector.as_deref());
        let filter = match (state, present) {
            (Some((fields, _)), None) => deleting_filter(context.db, collection, &history, fields, setback.top)?,
            _ => None,
        };
        resent.push((batch.len(), id.clone(), filter.clone()));
        batch.extend(resend::resend(collection, id, anchor.seq, state.filter(|_| filter.is_none()), present));
    }
    if resent.is_empty() {
        return Ok(Found::Right);
    }
    let answers = context.db.run(Mode::Write, &batch)?;
    let (done, left): (Vec<_>, Vec<_>) = resent.into_iter().partition(|(at, ..)| !answers[*at].is_empty());
    let tell = |verdict, reason| {
        (context.events)(Event::Notice { action: format!("heal {}", collection.name), verdict, reason })
    };
    let redone: Vec<&DrawerId> = done.iter().filter(|(.., filter)| filter.is_none()).map(|(_, id, _)| id).collect();
    for ids in redone.chunks(IDS_PER_ENTRY) {
        tell(Verdict::Healed, format!("a slow process undid the last changes to {ids:?}; they are back in the queue"));
    }
    for (id, filter) in done.iter().filter_map(|(_, id, filter)| Some((id, filter.as_ref()?))) {
        let reason = format!(
            "a slow process removed {id:?}, and all else with {filter} was then deleted, so it stays deleted; `palacefs undo --id` brings it back"
        );
        tell(Verdict::Reported, reason);
    }
    Ok(if left.is_empty() { Found::Undone } else { Found::Changing })
}

/// A value that a drawer shares with ones that were deleted after `top`, and with none that outlived them. A deletion
/// by that filter would have taken this drawer too, had it been in the tables.
fn deleting_filter(
    db: &mut dyn Database,
    collection: &Collection,
    history: &History,
    fields: &Fields,
    top: SeqId,
) -> anyhow::Result<Option<String>> {
    let sql = "SELECT 1 FROM embedding_metadata m CROSS JOIN embeddings e ON e.id = m.id
        WHERE m.key = ? AND m.string_value = ? AND e.segment_id = ? AND e.seq_id < ? LIMIT 1";
    let mut reader = history.reader();
    for (_, versions) in history.all() {
        for (n, deletion) in versions.iter().enumerate().filter(|(_, version)| !version.exists() && version.seq > top) {
            let deleted = reader.fields(&versions[..n])?.unwrap_or_default();
            for (key, value) in deleted.metadata().into_iter().filter_map(|(key, value)| Some((key, value.as_str()?))) {
                let asked = [key.into(), value.into(), collection.metadata_segment.into(), deletion.seq.into()];
                if fields.string(key) == Some(value) && db.select(Mode::Read, sql, &asked)?.is_empty() {
                    return Ok(Some(format!("{key} {value:?}")));
                }
            }
        }
    }
    Ok(None)
}
