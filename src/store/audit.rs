//! The audit log: what was tried, by whom, and what the guard made of it.
//!
//! Two files of JSON lines, the current and the previous, bound its size. The first line of each carries the format and
//! the totals so far, so the counts outlive the entries.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use super::{State, StateDir, TooNew};
use crate::os::disk::{self, if_found};
use crate::os::file::FileAt;
use crate::os::processes::{Pid, Process};

const FORMAT: u32 = 1;
const FILES: [&str; 2] = ["previous.jsonl", "current.jsonl"];
const FILE_LIMIT: u64 = 1 << 20;
const TEXT_LIMIT: usize = 2000;
const ENTRIES_IN_MEMORY: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::VariantArray)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Refused,
    Allowed,
    Absorbed,
    Healed,
    /// Something is wrong, and was left as it is.
    Reported,
    Failed,
    /// A collection has lost a large share of its drawers.
    Alarm,
}

pub type Counts = BTreeMap<Verdict, u64>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub number: u64,
    pub time: jiff::Timestamp,
    pub palace: String,
    /// `None` when the guard acted by itself.
    pub process: Option<Process>,
    pub action: String,
    pub verdict: Verdict,
    pub reason: String,
}

impl Entry {
    /// One of this moment. [`Audit::record`] gives it its number.
    pub fn new(palace: String, by: Option<Pid>, action: String, verdict: Verdict, reason: String) -> Self {
        Self { number: 0, time: jiff::Timestamp::now(), palace, process: by.map(Process::of), action, verdict, reason }
    }
}

#[derive(Serialize, Deserialize)]
struct Heading {
    format: u32,
    #[serde(default)]
    before: Counts,
}

#[derive(Default)]
pub struct History {
    pub entries: Vec<Entry>,
    pub counts: Counts,
}

/// Lines that a crash tore are passed over.
pub fn read(state: &State) -> anyhow::Result<History> {
    let mut history = History::default();
    for name in FILES {
        let contents = if_found(disk::read(&state.path(StateDir::Audit).join(name), 2 * FILE_LIMIT))?;
        for line in contents.unwrap_or_default().split(|&byte| byte == b'\n') {
            if let Ok(entry) = serde_json::from_slice::<Entry>(line) {
                *history.counts.entry(entry.verdict).or_default() += 1;
                history.entries.push(entry);
            } else if let Ok(heading) = serde_json::from_slice::<Heading>(line) {
                if heading.format > FORMAT {
                    return Err(TooNew { what: "the audit log".into(), found: heading.format, known: FORMAT }.into());
                }
                history.counts = heading.before;
            }
        }
    }
    Ok(history)
}

/// The daemon's end. It answers from memory, so a full disk hides nothing from `log` while it runs.
pub struct Audit {
    state: State,
    recent: VecDeque<Entry>,
    counts: Counts,
}

impl Audit {
    pub fn open(state: State) -> anyhow::Result<Self> {
        let History { entries, counts } = read(&state)?;
        Ok(Self { state, recent: entries.into(), counts })
    }

    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    pub fn after(&self, number: u64) -> Vec<Entry> {
        self.recent.iter().filter(|entry| entry.number > number).cloned().collect()
    }

    /// Numbers the entry, and stores it if it can.
    pub fn record(&mut self, mut entry: Entry) -> Entry {
        entry.number = self.recent.back().map_or(0, |last| last.number) + 1;
        for text in [&mut entry.action, &mut entry.reason] {
            text.truncate(text.floor_char_boundary(TEXT_LIMIT));
        }
        if let Err(error) = self.store(&entry) {
            tracing::warn!("cannot write to the audit log: {error}");
        }
        *self.counts.entry(entry.verdict).or_default() += 1;
        self.recent.push_back(entry.clone());
        self.recent.drain(..self.recent.len().saturating_sub(ENTRIES_IN_MEMORY));
        entry
    }

    fn store(&self, entry: &Entry) -> io::Result<()> {
        let dir = self.state.enter(StateDir::Audit)?;
        let [previous, current] = FILES.map(|name| dir.join(name));
        let len = if_found(current.symlink_metadata())?.map_or(0, |meta| meta.len());
        if len >= FILE_LIMIT {
            disk::rename(&current, previous)?;
        }
        let mut lines = Vec::new();
        let mut file = if len == 0 || len >= FILE_LIMIT {
            let heading = Heading { format: FORMAT, before: self.counts.clone() };
            writeln!(lines, "{}", serde_json::to_string(&heading)?)?;
            self.state.files().create(&current)?
        } else {
            let file = disk::options().append(true).open(&current)?;
            let mut last = [0];
            file.read_exact_at(&mut last, len - 1)?;
            lines.extend((last != *b"\n").then_some(b'\n'));
            file
        };
        writeln!(lines, "{}", serde_json::to_string(entry)?)?;
        file.write_all(&lines)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_stays_bounded_and_its_counts_stay_whole() {
        let dir = tempfile::tempdir().unwrap();
        let state = State::of(dir.path()).unwrap();
        let mut audit = Audit::open(state.clone()).unwrap();
        for _ in 0..2000 {
            let (palace, action, reason) = ("p".into(), "line\nbreak".into(), "é".repeat(5000));
            audit.record(Entry::new(palace, None, action, Verdict::Refused, reason));
        }
        assert!(disk::usage(dir.path()) < 2 * FILE_LIMIT + (64 << 10));
        let history = read(&state).unwrap();
        assert_eq!(history.counts, Counts::from([(Verdict::Refused, 2000)]));
        assert_eq!(history.entries.last().map(|last| (last.number, &*last.action)), Some((2000, "line\nbreak")));
    }
}
