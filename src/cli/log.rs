//! `palacefs log`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use console::style;

use super::output::{self, clean};
use super::{Exit, palace_client};
use crate::chroma::names;
use crate::daemon::control;
use crate::daemon::request::Request;
use crate::store::State;
use crate::store::audit::{self, Entry, Verdict};

const POLL: Duration = Duration::from_millis(250);

/// Show what was tried, by which process, and what the guard did about it.
#[derive(clap::Args)]
pub struct Log {
    /// The guarded directory, or a palace in it [default: that of MemPalace's palace]
    dir: Option<PathBuf>,
    /// Keep printing new entries
    #[arg(short, long)]
    follow: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

impl Log {
    pub fn run(self) -> anyhow::Result<Exit> {
        let root = root_of(self.dir.as_deref())?;
        // So that a loss of a moment ago is in the log.
        super::stores::alarms(&root);
        super::past::tell_of_deletions(&root);
        let mut entries = read(&root, 0).with_context(|| format!("cannot read the log of {}", root.display()))?;
        let mut last = 0;
        loop {
            for entry in &entries {
                let line = if self.json { serde_json::to_string(entry)? } else { line(entry) };
                if writeln!(std::io::stdout(), "{line}").is_err() {
                    return Ok(Exit::Done);
                }
                last = entry.number;
            }
            if !self.follow {
                return Ok(Exit::Done);
            }
            std::thread::sleep(POLL);
            // A daemon may end, and another start, at any moment.
            entries = read(&root, last).unwrap_or_default();
        }
    }
}

/// The directory that is, or would be, guarded for `dir`.
pub fn root_of(dir: Option<&Path>) -> anyhow::Result<PathBuf> {
    let path = palace_client::resolve(dir)?;
    if let Some(running) = control::find(&path) {
        return Ok(running.root);
    }
    if dir.is_some() {
        path.read_dir().with_context(|| format!("cannot read {}", path.display()))?;
    }
    let is_palace = dir.is_none() || names::is_palace(&path);
    Ok(path.parent().filter(|_| is_palace).unwrap_or(&path).to_owned())
}

fn read(root: &Path, after: u64) -> anyhow::Result<Vec<Entry>> {
    if let Some(running) = control::find(root) {
        return running.connect()?.ask(&Request::Log { after }, &|_| {});
    }
    let mut entries = if root.exists() { audit::read(&State::of(root)?)?.entries } else { Vec::new() };
    entries.retain(|entry| entry.number > after);
    Ok(entries)
}

fn line(entry: &Entry) -> String {
    let time = output::local_time(entry.time);
    let verdict = style(format!("{:8}", output::word(entry.verdict)));
    let verdict = match entry.verdict {
        Verdict::Failed | Verdict::Alarm | Verdict::Reported => verdict.red(),
        Verdict::Refused | Verdict::Absorbed => verdict.yellow(),
        Verdict::Allowed | Verdict::Healed => verdict.green(),
    };
    let who = entry.process.as_ref().map_or_else(|| "palacefs".into(), ToString::to_string);
    format!(
        "{} {verdict} {}",
        style(time).dim(),
        clean(format_args!("{who}: {} in {}: {}", entry.action, entry.palace, entry.reason))
    )
}
