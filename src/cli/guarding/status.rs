//! `palacefs status`.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use console::style;
use serde::Serialize;

use super::protection::{self, Protection};
use super::watch::abandoned;
use crate::chroma::catalogue::{self, Schema};
use crate::chroma::names;
use crate::cli::output::{self, clean, say};
use crate::cli::{Exit, palace_client, removed, stores};
use crate::daemon::control::{self, DaemonStatus, FrontEnd};
use crate::daemon::request::Request;
use crate::guard::PalaceStatus;
use crate::heal::database;
use crate::os::locks::{self, Lock};
use crate::os::processes::Pid;
use crate::os::retry;
use crate::snapshot::alarm::Alarm;
use crate::snapshot::manifest::Kind;
use crate::sqlite::{self, Direct, Mode};
use crate::store::State;
use crate::store::audit::{self, Counts};

/// How long it reads each database, and so the longest that it holds up a writer.
const LOOK: Duration = Duration::from_secs(1);

/// Show whether your memories are safe, where their copies are, who is using the palace, and how often the guard has stepped in.
#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: 0 guarded or not, 1 a shrink alarm stands, the daemon has died, a replica has been behind for a day or something is not protected, 2 could not tell."
)]
pub struct Status {
    /// The guarded directory, or a palace in it [default: that of MemPalace's palace]
    dir: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    root: String,
    mounted: bool,
    /// A watcher is running, and has checked its palaces.
    watching: bool,
    /// Why it is no mount, if one was tried.
    reason: Option<String>,
    /// Of where the palace is.
    warning: Option<String>,
    /// A killed daemon has left its mount behind.
    dead: bool,
    pid: Option<Pid>,
    heal: Option<bool>,
    /// What has failed that is no one palace's.
    problems: Vec<String>,
    palaces: Vec<PalaceStatus>,
    interventions: Counts,
    alarms: Vec<Alarm>,
    /// For each palace that is, or has been, protected.
    protection: Vec<Protection>,
}

impl Status {
    pub fn run(self) -> anyhow::Result<Exit> {
        let root = crate::cli::log::root_of(self.dir.as_deref())?;
        let alarms = stores::find_alarms(&root);
        let mut report = gather(&root)?;
        match alarms {
            Ok(alarms) => report.alarms = alarms,
            Err(error) if report.pid.is_some() => report.problems.push(format!("the alarms cannot be read: {error:#}")),
            Err(_) => {}
        }
        for &verdict in <audit::Verdict as strum::VariantArray>::VARIANTS {
            report.interventions.entry(verdict).or_default();
        }
        report.protection = protection::of_all(&root, &report.palaces, report.pid.is_some(), report.dead);
        if report.pid.is_some() && report.protection.iter().any(|protection| protection.is_gone) {
            report.problems.push("a palace that was guarded has been removed".into());
        }
        if self.dir.is_none() && !report.dead {
            report.add_removed(&palace_client::resolve(None)?);
        }
        if self.json {
            output::json(&report)?;
        } else {
            print(&report);
        }
        let has_problem = !report.problems.is_empty()
            || report.palaces.iter().any(|palace| !palace.problems.is_empty())
            || report.protection.iter().any(Protection::has_failing_replica);
        Ok(if report.dead || has_problem || !report.alarms.is_empty() { Exit::Attention } else { Exit::Done })
    }
}

impl Report {
    /// Adds the palaces that MemPalace had before `present`, in its other directory.
    fn add_removed(&mut self, present: &Path) {
        for palace in removed::before(present) {
            self.protection.extend(Protection::of(&palace, None));
            let running = control::find(&palace).map(|running| running.root.display().to_string());
            self.problems.extend(running.map(|root| format!("the palace that was guarded in {root} has been removed")));
        }
    }
}

fn gather(root: &Path) -> anyhow::Result<Report> {
    let report = Report { root: root.to_string_lossy().into_owned(), ..Report::default() };
    match control::find(root) {
        Some(running) if running.is_dead() => Ok(Report { dead: true, ..report }),
        Some(running) => {
            let (mut daemon, mounted) = (running.connect()?, running.front_end == FrontEnd::Mount);
            let mut ask = || daemon.ask::<DaemonStatus>(&Request::Status, &|_| {});
            let open = ask()?.palaces.into_iter().filter(|palace| palace.in_use && !palace.gated);
            let mut found: BTreeMap<_, _> =
                open.map(|palace| (palace.path.clone(), file_problems(palace.path.as_ref()))).collect();
            // Again, since opening the databases has shown the daemon whether it can tell who this process is.
            let DaemonStatus { pid, heal, mut palaces, interventions, problems, reason, .. } = ask()?;
            palaces
                .iter_mut()
                .for_each(|palace| palace.problems.extend(found.remove(&palace.path).unwrap_or_default()));
            let (pid, heal, watching) = (Some(pid), Some(heal), !mounted && palaces.iter().all(|palace| !palace.gated));
            let warning = crate::watch::hazards::warning(root);
            Ok(Report { mounted, watching, reason, warning, pid, heal, problems, palaces, interventions, ..report })
        }
        None if !root.exists() => Ok(report),
        None => {
            let palaces = names::find_any_palaces(root).iter().map(|path| PalaceStatus::at(path, false)).collect();
            let lingering = "a daemon that was unmounted lazily keeps the databases locked; stop the programs that still have them open";
            let is_held = |dir: File| matches!(Lock::Shared.try_take(&dir), Ok(false));
            let is_free = || !locks::for_dir(root).is_ok_and(is_held) || control::find(root).is_some();
            // One that is just starting or ending holds it for a moment.
            let mut problems = Vec::from_iter((!retry(&[100, 400, 1000], is_free)).then(|| lingering.into()));
            let cure = "Chroma keeps its whole queue until `palacefs watch` or `palacefs unwatch` is run";
            problems.extend(
                abandoned(root).iter().map(|palace| format!("the watcher of {} has died; {cure}", palace.display())),
            );
            Ok(Report { palaces, problems, interventions: audit::read(&State::of(root)?)?.counts, ..report })
        }
    }
}

/// What a palace's own files show to be unprotected.
fn file_problems(palace: &Path) -> Vec<String> {
    let backend = names::other_backend(palace).map(|backend| {
        format!("it uses MemPalace's {backend} backend, whose files get snapshots and no other protection")
    });
    let database = names::is_palace(palace).then(|| database_problem(palace)).flatten();
    backend.into_iter().chain(database).collect()
}

fn database_problem(palace: &Path) -> Option<String> {
    let mut db = Direct { deadline: Some(Instant::now() + LOOK), ..Direct::new(palace.join(names::DATABASE), LOOK) };
    let mut look = || {
        if let Schema::Unknown(reason) = catalogue::read(&mut db, Mode::Inspect)? {
            return Ok(Some(format!(
                "{reason}. It gets snapshots; the ledger, healing, alarms and the rename policy have stopped"
            )));
        }
        let defect = database::defects(&mut db, Mode::Inspect, palace)?.into_iter().next();
        let damage =
            if defect.is_some() { defect } else { database::inspect(&mut db)?.map(|damage| damage.to_string()) };
        anyhow::Ok(damage.map(|damage| format!("{damage}; see `palacefs check`")))
    };
    look().unwrap_or_else(|error| match error.downcast_ref() {
        // A large or busy database is checked with each snapshot instead.
        Some(sqlite::Error::TimeUp | sqlite::Error::Locked) => {
            let store = stores::open(palace).ok()?;
            let last = store.list_of(palace).ok()?.into_iter().rfind(|summary| summary.kind != Kind::PreRestore)?;
            Some(format!("its last snapshot found damage ({}); see `palacefs check`", last.flaw?))
        }
        _ => Some(format!("{error:#}. Until it can be read, nothing new is protected")),
    })
}

fn print(report: &Report) {
    let state = if report.mounted { FrontEnd::Mount } else { FrontEnd::Watcher }.state();
    let state = match report.pid {
        Some(pid) if report.heal == Some(false) => style(format!("{state} with --no-heal (pid {})", pid.0)).green(),
        Some(pid) => style(format!("{state} (pid {})", pid.0)).green(),
        None if report.dead => style("not mounted: its daemon has died; run `palacefs mount`".into()).red(),
        None => style("not mounted".into()).yellow(),
    };
    say(format_args!("{}: {state}", style(clean(&report.root)).bold()));
    report.protection.iter().for_each(|protection| protection.print(report.protection.len() > 1));
    if report.pid.is_some() && !report.mounted {
        let why = report.reason.as_deref().unwrap_or("`palacefs watch` was asked for");
        say(clean(format_args!("  it is no mount because {why}")));
        say(
            "  a watcher mends the index seconds after damage; a mount would prevent that, and copy each change before it can be destroyed",
        );
    }
    report.warning.iter().for_each(|warning| say(format_args!("  {}", style(clean(warning)).yellow())));
    stores::print(&report.alarms);
    report.problems.iter().for_each(|problem| say(format_args!("  {}", style(clean(problem)).red())));
    for palace in &report.palaces {
        let state = match &palace.rebuilding {
            Some(progress) => format!("rebuilding an index, {} of {}", progress.done, progress.total),
            None if palace.in_use && palace.problems.is_empty() && report.problems.is_empty() => "guarded".into(),
            None if palace.in_use => "not fully protected".into(),
            None if report.pid.is_some() => "not in use".into(),
            None => "unguarded".into(),
        };
        say(format_args!("{}: {state}", clean(palace.path.as_str())));
        palace.problems.iter().for_each(|problem| say(format_args!("  {}", style(clean(problem)).red())));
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
}
