//! `palacefs history`.

use std::io;
use std::path::PathBuf;

use console::style;
use serde::{Serialize, Serializer};
use serde_json::json;

use super::output::{self, clean, note, say};
use super::past::{self, Filters};
use super::{Exit, time};
use crate::chroma::fields::{Fields, TEXT, URI};
use crate::history::timeline::{Action, Change, Event, Timeline, has_new_vector};
use crate::history::{Filter, Past};
use crate::ledger::moment::Drawer;
use crate::ledger::{Origin, Reader};

/// With no time given, the timeline has this many of the latest events.
const EVENTS: usize = 20;
/// Up to this many drawers are listed one by one.
const LISTED: usize = 30;
const EXCERPT: usize = 70;

/// Show what has happened to the drawers: a timeline, or with --id each version of one drawer.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 shown, 1 nothing matches, 2 could not read the history.")]
pub struct History {
    #[command(flatten)]
    filters: Filters,
    /// Print one JSON object, with every change that matches
    #[arg(long)]
    json: bool,
    /// The palace, even if it has been removed [default: MemPalace's palace]
    palace: Option<PathBuf>,
}

impl History {
    pub fn run(self) -> anyhow::Result<Exit> {
        let past = past::open(self.palace.as_deref())?;
        let filter = self.filters.resolve(&past)?;
        let timeline = Timeline::read(&past, &filter)?;
        timeline.damage.iter().for_each(|damage| note(clean(format_args!("{damage}; what they held is missing here"))));
        if self.json {
            #[derive(Serialize)]
            struct Report<'a> {
                palace: std::borrow::Cow<'a, str>,
                start: jiff::Timestamp,
                changes: Described<'a>,
            }
            let (palace, start) = (past.home.palace().to_string_lossy(), time::timestamp(past.start));
            output::json(&Report { palace, start, changes: Described(&timeline, &timeline.changes) })?;
        } else if !filter.ids.is_empty() {
            print_versions(&timeline)?;
        } else {
            let events = timeline.events(timeline.changes.iter());
            let hidden = if filter.since.is_some() { 0 } else { events.len().saturating_sub(EVENTS) };
            (hidden > 0).then(|| say(style(format_args!("{hidden} earlier events; --since shows them")).dim()));
            print_events(&events[hidden..]);
            if self.filters.name_drawers() || filter.only_deletions {
                print_drawers(&timeline, &timeline.changes)?;
            }
        }
        if !timeline.changes.is_empty() {
            return Ok(Exit::Done);
        }
        let is_filtered =
            self.filters.name_drawers() || filter.only_deletions || filter.since.or(filter.until).is_some();
        note(nothing(&past, &filter, &timeline));
        Ok(if is_filtered { Exit::Attention } else { Exit::Done })
    }
}

/// Why there is no change to show.
pub fn nothing(past: &Past, filter: &Filter, timeline: &Timeline<'_>) -> String {
    let start = time::show(past.start);
    match timeline.collections.iter().all(|(_, history)| history.all().next().is_none()) {
        true if !filter.ids.is_empty() => {
            clean(format_args!("the history has no drawer {}; it starts at {start}", filter.ids.join(" or ")))
        }
        _ => format!("no change matches; the history starts at {start}"),
    }
}

pub fn print_events(events: &[Event]) {
    let mut last_day = String::new();
    for event in events {
        let shown = time::show(event.since);
        let (day, clock) = shown.split_once(' ').unwrap_or_default();
        if day != last_day {
            say(style(day).bold());
            day.clone_into(&mut last_day);
        }
        let how = match event {
            Event { dropped: true, .. } => ", with their collection",
            Event { by_comparison: true, .. } => " (found by comparison)",
            _ => "",
        };
        let until = (event.until > event.since)
            .then(|| format!(", until {}", time::show(event.until).trim_start_matches(day).trim()));
        say(format_args!("  {clock} {} {}{how}{}", event.action, clean(event.subject()), until.unwrap_or_default()));
    }
}

/// The drawer that a change is about: as it left it, or as it was before it was deleted. And as it was before.
fn states(
    timeline: &Timeline<'_>,
    readers: &mut [Reader<'_>],
    change: &Change,
) -> io::Result<(Fields, Option<Fields>)> {
    let ((before, after), reader) = (timeline.versions(change), &mut readers[change.collection]);
    let before = Drawer::read_nearest(reader, before)?.map(|drawer| drawer.fields);
    Ok(match reader.fields(after)? {
        Some(fields) => (fields, before),
        None => (before.unwrap_or_default(), None),
    })
}

/// The names of what an overwrite has changed.
fn differences(timeline: &Timeline<'_>, readers: &mut [Reader<'_>], change: &Change) -> io::Result<Vec<String>> {
    let (fields, Some(before)) = states(timeline, readers, change)? else { return Ok(Vec::new()) };
    let name = |key: String| {
        [(TEXT, "text"), (URI, "uri")].iter().find(|(own, _)| *own == key).map_or(key, |(_, name)| name.to_string())
    };
    let vector = has_new_vector(&mut readers[change.collection], timeline.versions(change).1)?.then(|| "vector".into());
    Ok(before.differences(&fields).into_iter().map(name).chain(vector).collect())
}

/// One line for each of the last of these changes.
pub fn print_drawers(timeline: &Timeline<'_>, changes: &[Change]) -> io::Result<()> {
    let (mut readers, hidden, mut rows) = (timeline.readers(), changes.len().saturating_sub(LISTED), Vec::new());
    for change in &changes[hidden..] {
        let (fields, _) = states(timeline, &mut readers, change)?;
        let text = fields.string(TEXT).unwrap_or_default();
        let end = text.char_indices().nth(EXCERPT).map_or(text.len(), |(at, _)| at);
        let excerpt = format!("{}{}", clean(&text[..end]), if end < text.len() { "…" } else { "" });
        rows.push(format!("{}\t{}\t{}\t{excerpt}", time::show(change.time), change.action, clean(&change.id)));
    }
    output::table("time\tchange\tdrawer\ttext", rows);
    (hidden > 0).then(|| say(style(format_args!("  and {hidden} more; --json lists all")).dim()));
    Ok(())
}

fn print_versions(timeline: &Timeline<'_>) -> io::Result<()> {
    let mut readers = timeline.readers();
    for change in &timeline.changes {
        let ((fields, before), changed) =
            (states(timeline, &mut readers, change)?, differences(timeline, &mut readers, change)?);
        let how = match change.action {
            Action::Found => " when its history starts".into(),
            Action::Changed => format!(": {}", changed.join(", ")),
            _ if timeline.is_drop(change) => " with its collection".into(),
            _ => String::new(),
        };
        let found = if change.origin == Origin::Comparison && !timeline.is_drop(change) {
            " (found by comparison)"
        } else {
            ""
        };
        say(style(clean(format_args!("{} {} {}{how}{found}", time::show(change.time), change.id, change.action)))
            .bold());
        if change.action == Action::Deleted {
            continue;
        }
        let (new, old) = (fields.metadata(), before.as_ref().map(Fields::metadata).unwrap_or_default());
        let keys: std::collections::BTreeSet<_> =
            new.keys().chain(old.keys()).filter(|key| new.get(*key) != old.get(*key)).collect();
        for key in keys {
            let value = new.get(key).map_or_else(|| "removed".into(), ToString::to_string);
            let was = old.get(key).map(|old| format!(" (was {old})")).unwrap_or_default();
            say(clean(format_args!("  {key}: {value}{was}")));
        }
        let is_new = |key| {
            fields.string(key).filter(|value| before.as_ref().is_none_or(|before| before.string(key) != Some(value)))
        };
        is_new(URI).inspect(|uri| say(clean(format_args!("  uri: {uri}"))));
        is_new(TEXT)
            .into_iter()
            .flat_map(|text| text.split('\n'))
            .for_each(|line| say(format_args!("  | {}", clean(line))));
    }
    Ok(())
}

/// Changes as JSON. Their texts are read one at a time.
pub struct Described<'a>(pub &'a Timeline<'a>, pub &'a [Change]);

impl Serialize for Described<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::{Error, SerializeSeq};
        let (Self(timeline, changes), mut readers) = (self, self.0.readers());
        let mut describe = |change: &Change| {
            let (fields, _) = states(timeline, &mut readers, change)?;
            io::Result::Ok(json!({
                "time": time::timestamp(change.time),
                "action": change.action,
                "origin": change.origin,
                "collection": timeline.collections[change.collection].0.listed.name,
                "id": change.id,
                "text": fields.string(TEXT),
                "uri": fields.string(URI),
                "metadata": fields.metadata(),
                "changed": differences(timeline, &mut readers, change)?,
            }))
        };
        let mut list = serializer.serialize_seq(Some(changes.len()))?;
        changes.iter().try_for_each(|change| list.serialize_element(&describe(change).map_err(S::Error::custom)?))?;
        list.end()
    }
}
