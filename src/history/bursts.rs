//! Deletions that look like an accident: a whole wing, or many drawers at once, that no mining has replaced.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::timeline::{Action, Change, GAP, Timeline};
use super::{Filter, Past, WING};
use crate::chroma::names;
use crate::ledger::Home;
use crate::os::processes::shell_word as quote;
use crate::snapshot::alarm::LEAST_LOSS;
use crate::sqlite::{Database, Mode};
use crate::store::now;

const TOLD: &str = "told.json";
/// Mining a file again deletes its drawers, and adds the new ones once it has embedded them. That gets this many seconds.
const MINING: u64 = 60;

pub struct Burst {
    since: u64,
    until: u64,
    pub drawers: usize,
    wings: BTreeSet<Option<Arc<str>>>,
    sources: BTreeSet<Option<Arc<str>>>,
    /// What was deleted, in words.
    pub subject: String,
}

impl Burst {
    /// The command that takes it back.
    pub fn undo(&self, home: &Home) -> String {
        let time = |seconds: u64| jiff::Timestamp::from_second(seconds.cast_signed()).unwrap_or_default();
        let wing = self.wings.first().and_then(Option::as_ref).filter(|_| self.wings.len() == 1);
        let wing = wing.map(|wing| format!(" {}", quote(&format!("--wing={wing}")))).unwrap_or_default();
        let (since, until, palace) = (time(self.since), time(self.until), home.palace().to_string_lossy());
        format!("palacefs undo --deletions --since {since} --until {until}{wing} {}", quote(&palace))
    }

    fn may_be_mining(&self) -> bool {
        self.sources.len() == 1 && !self.sources.contains(&None) && now() < self.until + MINING
    }
}

/// The groups of deletions since `since` whose drawers are not back, and whose source files have no newer drawers.
pub fn since(past: &Past, since: u64) -> anyhow::Result<Vec<Burst>> {
    let filter = Filter { since: Some(since), only_deletions: true, ..Filter::default() };
    let deletions = Timeline::read(past, &filter)?;
    let mut mined = FxHashMap::default();
    if let Some(first) = deletions.changes.iter().find(|change| change.is_last && change.labels[2].is_some()) {
        let later = Timeline::read(past, &Filter { since: Some(first.time), ..Filter::default() })?.changes;
        let added = later.into_iter().filter(|change| change.action == Action::Added && change.is_last);
        mined.extend(added.filter_map(|Change { labels: [.., source], time, .. }| Some((source?, time))));
    }
    let is_replaced = |change: &Change| {
        change.labels[2].as_ref().and_then(|source| mined.get(source)).is_some_and(|time| *time >= change.time)
    };
    let lost: Vec<_> = deletions.changes.iter().filter(|change| change.is_last && !is_replaced(change)).collect();
    let burst = |changes: &[&Change]| {
        let labels = |n: usize| changes.iter().map(|change| change.labels[n].clone()).collect();
        let events = deletions.events(changes.iter().copied());
        let mut subjects: Vec<_> = events.iter().take(3).map(|event| event.subject()).collect();
        subjects
            .extend((events.len() > 3).then(|| format!("{} in all", names::counted(changes.len(), names::DRAWERS))));
        let (since, until) = (changes[0].time, changes[changes.len() - 1].time);
        Burst {
            since,
            until,
            drawers: changes.len(),
            wings: labels(0),
            sources: labels(2),
            subject: subjects.join("; "),
        }
    };
    Ok(lost.chunk_by(|a, b| b.time <= a.time + GAP).map(burst).collect())
}

/// What has been said of a palace's deletions.
#[derive(Default, Serialize, Deserialize)]
struct Told {
    /// Those before this time need no further look.
    settled: u64,
    /// Later ones, by when they began, with how many drawers they had.
    bursts: Vec<(u64, usize)>,
}

/// Hands `tell` each accident that it has not been given yet. Returns in how many seconds to look again, if need be.
pub fn review(past: &Past, db: &mut dyn Database, tell: impl Fn(&Burst)) -> anyhow::Result<Option<u64>> {
    let _turn = past.home.lock("told")?;
    let (before, began) = (past.home.recall::<Told>(TOLD).unwrap_or_default(), now());
    // A row can reach the ledger a moment after its time.
    let mut told =
        Told { settled: before.settled.max(began.saturating_sub(2 * MINING)).min(began), bursts: Vec::new() };
    let mut wait = None;
    for burst in since(past, before.settled.min(began))? {
        if burst.until >= told.settled {
            told.settled = told.settled.min(burst.since);
        }
        let said = before.bursts.iter().find(|(since, _)| (*since..=*since + GAP).contains(&burst.since));
        if said.is_some_and(|(_, drawers)| *drawers >= burst.drawers) {
            told.bursts.extend(said);
        } else if burst.drawers < LEAST_LOSS as usize && !has_emptied_a_wing(db, &burst)? {
        } else if burst.may_be_mining() {
            wait = Some(burst.until + MINING - began.min(burst.until + MINING) + 1);
        } else {
            tell(&burst);
            told.bursts.push((burst.since, burst.drawers));
        }
    }
    past.home.remember(TOLD, &told)?;
    Ok(wait)
}

/// Takes the deletions so far for meant ones, as after a restore.
pub fn accept(home: &Home) -> anyhow::Result<()> {
    let _turn = home.lock("told")?;
    let bursts =
        Past::find(home)?.map(|past| since(&past, now().saturating_sub(MINING))).transpose()?.unwrap_or_default();
    let settled = bursts.first().map_or_else(now, |first| first.since);
    Ok(home
        .remember(TOLD, &Told { settled, bursts: bursts.iter().map(|burst| (burst.since, burst.drawers)).collect() })?)
}

fn has_emptied_a_wing(db: &mut dyn Database, burst: &Burst) -> anyhow::Result<bool> {
    let sql = "SELECT 1 FROM embedding_metadata WHERE key = ? AND string_value = ? LIMIT 1";
    for wing in burst.wings.iter().flatten() {
        if db.select(Mode::Inspect, sql, &[WING.into(), (&**wing).into()])?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}
