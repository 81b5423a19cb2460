//! `palacefs restore`.

mod source;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use serde_json::json;

use self::source::{Arrival, Source};
use super::output::{self, Meter, clean, note, say};
use super::palace_client::{self, Daemons, PalaceClient};
use super::time::{self, When};
use super::{Exit, past, removed, stores};
use crate::chroma::names;
use crate::guard::upkeep::Daemon;
use crate::heal::report::Status;
use crate::heal::{RepairMode, database};
use crate::history::Past;
use crate::history::restore::{Effect, Gaps, Plan, Provenance};
use crate::ledger::Location;
use crate::mempalace;
use crate::mempalace::files::{Installation, Places};
use crate::os::processes::shell_word;
use crate::snapshot::restore;
use crate::store::audit::Verdict;

/// Make the palace and MemPalace's other files again from the ledger or a replica, as they last were or as they were at some time.
///
/// It says first what would be lost, and asks if there is a terminal. What it replaces is kept as a snapshot, and stays in
/// the history. To bring drawers back and keep what has come since, use `undo`.
#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: 0 done, 1 the palace is in use, you said no or the ledger or replica lacked something, 2 could not."
)]
pub struct Restore {
    /// The time to go back to: 10m, '2h ago', yesterday, '2026-12-24 14:00', or RFC 3339 [default: the latest state]
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    at: Option<When>,
    /// Write into this new directory instead, and leave the palace alone
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    #[command(flatten)]
    source: Source,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The palace, even if it or its parent has been removed [default: MemPalace's palace]
    palace: Option<PathBuf>,
}

#[derive(Default)]
struct Done {
    gaps: Gaps,
    /// The name of the snapshot of what was replaced.
    replaced: Option<String>,
    /// If only files were replaced, the time of their last versions.
    replaced_at: Option<jiff::Timestamp>,
    /// The replica's history has become the palace's.
    has_history: bool,
}

impl Restore {
    pub fn run(self) -> anyhow::Result<Exit> {
        let target = self.to.as_deref().map(|to| palace_client::resolve(Some(to))).transpose()?;
        target.as_deref().map(restore::require_free).transpose()?;
        if !self.source.is_given() {
            let palace = &stores::palace_or_remembered(self.palace.as_deref())?;
            removed::mention(self.palace.as_deref(), palace);
            return self.restore(palace, target, None);
        }
        let palace = &target.clone().map_or_else(|| source::destination(self.palace.as_deref()), Ok)?;
        let location = if target.is_some() { Location::new(None)? } else { Daemons.home(palace)?.location().clone() };
        let arrival = self.source.fetch(palace, &location, self.at.map(|when| when.start))?;
        let outcome = self.restore(palace, target, Some(&arrival));
        if outcome.is_ok() || self.dry_run {
            arrival.download.remove()?;
        }
        outcome
    }

    fn restore(&self, palace: &Path, target: Option<PathBuf>, arrival: Option<&Arrival>) -> anyhow::Result<Exit> {
        let (is_level, installation) = (past::try_to_level(palace), Installation::find());
        let (home, time, installation, provenance) = match arrival {
            Some(Arrival { download, time, .. }) => {
                (download.home().clone(), *time, installation.moved_to(palace), Provenance::Replica)
            }
            None => (Daemons.home(palace)?, self.at.map(|when| when.start), installation, Provenance::Own),
        };
        let (past, is_own) = (Past::open(&home)?, arrival.is_none());
        time.map(|time| past::require_reach(&past, time)).transpose()?;
        let plan = Plan::new(&past, time, Places::of(palace, &installation), target.is_none(), provenance)?;
        // Its latest state is then in the palace, and perhaps nowhere else.
        ensure!(
            time.is_some()
                || target.is_some()
                || !is_own
                || !names::is_palace(palace)
                || (is_level && plan.moment.damage.is_empty()),
            "{} may have more than its ledger does; `palacefs heal` keeps the best of both, and `--at now` restores all the same",
            palace.display()
        );
        let effect = if target.is_none() && is_own { plan.effect(&past)? } else { Effect::default() };
        let is_same = effect.removed + effect.reverted + effect.returned == 0 && !plan.is_older;
        let with_palace = target.is_some() || !(is_own && is_level && is_same && is_healthy(palace));
        let files = if target.is_none() { plan.files_to_write()? } else { Vec::new() };
        let paths: Vec<_> = files.iter().map(|(_, path)| path.clone()).collect();
        let shown = target.as_deref().unwrap_or(palace);
        if !self.json {
            preview(&plan, &effect, with_palace.then_some(shown), &paths);
            (!is_own && target.is_none()).then(|| preview_arrival(&plan, palace));
        }
        plan.moment
            .damage
            .iter()
            .for_each(|damage| note(clean(format_args!("{damage}; what they held is missing or older"))));
        let (uncertain, left_behind) =
            (plan.uncertain(), if time.is_none() { plan.left_behind(&past)? } else { Vec::new() });
        warn(uncertain, &left_behind, palace);
        let in_use =
            mempalace::configured().filter(|other| target.is_none() && other != palace && names::is_palace(other));
        let successor =
            in_use.as_ref().filter(|other| is_own && removed::before(other).iter().any(|one| one == palace));
        successor.inspect(|other| {
            note(clean(format_args!("MemPalace now has a palace at {}, and the two are not merged", other.display())))
        });
        let has_work = with_palace || !files.is_empty();
        let asks = has_work && !self.yes && !self.dry_run && target.is_none() && std::io::stdin().is_terminal();
        if asks && !output::confirm("Restore?")? {
            note("nothing was changed");
            return Ok(Exit::Attention);
        }
        let meter = Meter::new("building the index");
        let progress = &|done, total| meter.show(done, total);
        let done = match &target {
            _ if self.dry_run => Done::default(),
            Some(target) => Done { gaps: plan.export(target, progress)?, ..Done::default() },
            None if with_palace => replace(&plan, palace, arrival, progress)?,
            None => {
                let replaced_at = plan.replace_files(&files)?.map(time::timestamp);
                past::try_to_level(palace);
                Done { replaced_at, ..Done::default() }
            }
        };
        if self.json {
            let drawers: std::collections::BTreeMap<_, _> = plan.drawers().into_iter().collect();
            let files: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
            output::json(&json!({
                "dry_run": self.dry_run, "path": shown.to_string_lossy(), "time": time.or(plan.emptied_at).map(time::timestamp),
                "palace_written": with_palace, "drawers": drawers, "effect": effect, "files": files, "replaced": done.replaced,
                "without_vector": done.gaps.without_vector, "unreadable": done.gaps.unreadable, "ledger_damage": plan.moment.damage,
                "uncertain": uncertain, "replaced_at": done.replaced_at,
                "branch": arrival.map(|arrival| &arrival.branch), "replica_damage": arrival.map_or(&[][..], |arrival| &arrival.damage),
            }))?;
        } else if has_work && !self.dry_run {
            print(&done);
            arrival.filter(|_| target.is_none()).inspect(|arrival| print_next_steps(arrival, &done, palace));
        }
        if let Some(before) = in_use.as_ref().filter(|_| !self.dry_run) {
            tell_which_is_used(palace, before, successor.is_some());
        }
        let is_whole = plan.moment.damage.is_empty()
            && done.gaps.without_vector.is_empty()
            && done.gaps.unreadable.is_empty()
            && arrival.is_none_or(Arrival::is_as_asked);
        let is_elsewhere = || !left_behind.is_empty() || (self.palace.is_none() && !removed::before(palace).is_empty());
        Ok(if is_whole && (has_work || !is_elsewhere()) { Exit::Done } else { Exit::Attention })
    }
}

fn is_healthy(palace: &Path) -> bool {
    let mut client = PalaceClient::reading(palace);
    client.heal_palace(RepairMode::Inspect, &Default::default(), &|_| {}).status == Status::Healthy
        && matches!(database::inspect(&mut client.database()), Ok(None))
}

fn replace(
    plan: &Plan,
    palace: &Path,
    arrival: Option<&Arrival>,
    progress: crate::index::Progress<'_>,
) -> anyhow::Result<Done> {
    let is_its_place = !palace.try_exists()? || palace.is_dir();
    ensure!(is_its_place, "{} is not a directory, and is not replaced; use --to with a new one", palace.display());
    palace.parent().map(crate::os::file::create_private_dir).transpose()?;
    let store = stores::open(palace)?;
    let client = palace.exists().then(|| PalaceClient::changing(palace)).transpose()?;
    let mut has_history = false;
    // Before a guard can find the palace, and start a ledger for it.
    let take_history = || {
        let Some(arrival) = arrival.filter(|arrival| arrival.is_complete) else { return Ok(()) };
        arrival.download.copy_to(&Daemons.home(palace)?).map(|is_copied| has_history = is_copied)
    };
    let (gaps, replaced) = plan.replace(&store, &stores::lock(&store)?, progress, take_history)?;
    drop(client);
    past::accept_restored(&store, palace)?;
    let done = Done { gaps, replaced: replaced.map(|snapshot| snapshot.name), replaced_at: None, has_history };
    let time = plan.moment.time.map_or_else(|| "the latest state".into(), time::show);
    Daemons.record(palace, format!("restore {time}"), Verdict::Allowed, kept(&done));
    Ok(done)
}

fn kept(done: &Done) -> String {
    match (&done.replaced, done.replaced_at) {
        (Some(name), _) => format!("what it replaced is snapshot {name}"),
        (None, Some(time)) => format!("`--at {time}` brings back what it replaced"),
        (None, None) => "nothing was replaced".into(),
    }
}

fn preview(plan: &Plan, effect: &Effect, palace: Option<&Path>, files: &[PathBuf]) {
    let when = match (plan.moment.time, plan.emptied_at) {
        (Some(time), _) => format!("as of {}", time::show(time)),
        (None, Some(time)) => format!("as it was before it was emptied at {}", time::show(time)),
        (None, None) => "as the ledger last saw it".into(),
    };
    let Some(palace) = palace else {
        say(format_args!(
            "the palace is already {when}; `palacefs history` shows what has changed, and `undo` or --at takes it back"
        ));
        return preview_files(files);
    };
    let counts: Vec<_> = plan.drawers().into_iter().map(|(name, count)| names::counted(count, name)).collect();
    say(clean(format_args!(
        "restore {} {when}: {}",
        palace.display(),
        if counts.is_empty() { "no drawers".into() } else { counts.join(", ") }
    )));
    for (count, what) in [
        (effect.removed, "loses {} added since"),
        (effect.reverted, "loses the later changes to {}"),
        (effect.returned, "brings back {} deleted since"),
    ] {
        (count > 0).then(|| say(format_args!("  {}", what.replace("{}", &names::counted(count, names::DRAWERS)))));
    }
    preview_files(files);
}

fn preview_arrival(plan: &Plan, palace: &Path) {
    if names::is_palace(palace) {
        say("  replaces the palace that is there, and keeps it as a snapshot");
    }
    if plan.unplaced().next().is_some() {
        say("  keeps MemPalace's other files inside it, since MemPalace has another palace here");
    }
}

fn print_next_steps(arrival: &Arrival, done: &Done, palace: &Path) {
    let (url, named) = (arrival.address.to_string(), palace.to_string_lossy());
    let (url, named) = (shell_word(&url), shell_word(&named));
    if !done.has_history {
        say("its earlier history stays in the replica, where `restore --from` reaches it with --at and --to");
    }
    if mempalace::configured().as_deref() != Some(palace) {
        say(clean(format_args!("MemPalace looks elsewhere for its palace; set MEMPALACE_PALACE_PATH={named}")));
    }
    say(clean(format_args!("to send this machine's changes to the replica, run `palacefs replica add {url} {named}`")));
}

fn warn(uncertain: usize, left_behind: &[(&str, usize, u64)], palace: &Path) {
    if uncertain > 0 {
        note(format_args!(
            "changes to {} were found later by comparison, and count as later; they may have been made before that time",
            names::counted(uncertain, names::DRAWERS)
        ));
    }
    for (name, count, time) in left_behind {
        note(clean(format_args!(
            "{} went with an earlier {name} at {}; `palacefs undo --deletions --since {time} --until {time} {}` adds them to this palace",
            names::counted(*count, name),
            time::show(*time),
            shell_word(&palace.to_string_lossy()),
            time = time::timestamp(*time),
        )));
    }
}

/// With `palace` or its settings back, MemPalace may stop using the one that it used `before`. If that one `took_its_place`,
/// the user expects it to.
fn tell_which_is_used(palace: &Path, before: &Path, took_its_place: bool) {
    let (shown, other) = (palace.to_string_lossy(), before.display());
    if mempalace::configured().as_deref() == Some(palace) {
        note(clean(format_args!(
            "MemPalace uses {shown} from its next start; what it has filed in {other} stays there"
        )));
    } else if took_its_place {
        note(clean(format_args!("MemPalace goes on using {other}; set MEMPALACE_PALACE_PATH={}", shell_word(&shown))));
    }
}

fn preview_files(files: &[PathBuf]) {
    for path in files {
        say(clean(format_args!(
            "  {} {}",
            if path.exists() { "loses the later changes to" } else { "brings back" },
            path.display()
        )));
    }
}

fn print(done: &Done) {
    for (ids, what) in [
        (&done.gaps.without_vector, "drawers have no vector; `palacefs heal --embed-with` makes them again"),
        (&done.gaps.unreadable, "drawers could not be read from the ledger"),
    ] {
        (!ids.is_empty()).then(|| say(format_args!("{} {what}:", ids.len())));
        ids.iter().for_each(|id| say(format_args!("  {}", clean(id))));
    }
    say(clean(format_args!("restored; {}", kept(done))));
}
