//! `palacefs status`.

use std::path::{Path, PathBuf};

use console::style;
use serde::Serialize;

use super::output::{self, clean, say};
use super::{Exit, vaults};
use crate::chroma::names;
use crate::control::{self, Client, DaemonStatus, PalaceStatus, Request};
use crate::snapshot::alarm::Alarm;
use crate::state::State;
use crate::state::audit::{self, Counts};
use crate::system::mounts;
use crate::system::processes::Pid;

/// Show whether the palace is guarded, who is using it, and how often the guard has stepped in.
#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: 0 mounted or not, 1 a shrink alarm stands or the daemon has died, 2 could not tell."
)]
pub struct Status {
    /// The mounted directory, or a palace in it [default: that of MemPalace's palace]
    dir: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    root: String,
    mounted: bool,
    /// A killed daemon has left its mount behind.
    dead: bool,
    pid: Option<Pid>,
    heal: Option<bool>,
    palaces: Vec<PalaceStatus>,
    interventions: Counts,
    alarms: Vec<Alarm>,
}

impl Status {
    pub fn run(self) -> anyhow::Result<Exit> {
        let root = super::log::root_of(self.dir.as_deref())?;
        let alarms = vaults::alarms(&root);
        let mut report = Report { alarms, ..gather(&root)? };
        for verdict in audit::Verdict::ALL {
            report.interventions.entry(verdict).or_default();
        }
        if self.json {
            output::json(&report)?;
        } else {
            print(&report);
        }
        Ok(if report.dead || !report.alarms.is_empty() { Exit::Attention } else { Exit::Done })
    }
}

fn gather(root: &Path) -> anyhow::Result<Report> {
    let report = Report { root: root.to_string_lossy().into_owned(), ..Report::default() };
    match mounts::guarding(root) {
        Some(mount) if control::is_dead(&mount) => Ok(Report { dead: true, ..report }),
        Some(mount) => {
            let DaemonStatus { pid, heal, palaces, interventions } =
                Client::connect(&mount)?.ask(&Request::Status, &|_| {})?;
            Ok(Report { mounted: true, pid: Some(pid), heal: Some(heal), palaces, interventions, ..report })
        }
        None if !root.exists() => Ok(report),
        None => {
            let unguarded =
                |path: &PathBuf| PalaceStatus { path: path.to_string_lossy().into_owned(), ..PalaceStatus::default() };
            let palaces = names::find_palaces(root).iter().map(unguarded).collect();
            Ok(Report { palaces, interventions: audit::read(&State::of(root)?)?.counts, ..report })
        }
    }
}

fn print(report: &Report) {
    let state = match report.pid {
        Some(pid) if report.heal == Some(false) => style(format!("mounted with --no-heal (pid {})", pid.0)).green(),
        Some(pid) => style(format!("mounted (pid {})", pid.0)).green(),
        None if report.dead => style("not mounted: its daemon has died; run `palacefs mount`".into()).red(),
        None => style("not mounted".into()).yellow(),
    };
    say(format_args!("{}: {state}", style(clean(&report.root)).bold()));
    for palace in &report.palaces {
        let state = match &palace.rebuilding {
            Some(progress) => format!("rebuilding an index, {} of {}", progress.done, progress.total),
            None if palace.in_use => "guarded".into(),
            None if report.mounted => "not in use".into(),
            None => "unguarded".into(),
        };
        say(format_args!("{}: {state}", clean(palace.path.as_str())));
        let writers = palace.writers.iter().map(|w| {
            format!("{}\t{}\t{}\t{}", w.process, w.segment, w.generation, if w.stale { "stale" } else { "current" })
        });
        let others = palace.users.iter().filter(|user| palace.writers.iter().all(|writer| writer.process != **user));
        output::table(
            "process\tsegment\tgeneration\tindex",
            writers.chain(others.map(|user| format!("{user}\t-\t-\tnot loaded"))),
        );
    }
    let counts: Vec<_> =
        report.interventions.iter().map(|(verdict, count)| format!("{count} {}", output::word(verdict))).collect();
    say(format_args!("interventions: {}", counts.join(", ")));
    vaults::print(&report.alarms);
}
