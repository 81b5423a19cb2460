//! `palacefs undo`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Serialize;
use serde_json::json;

use super::history::{self, Described};
use super::output::{self, clean, note, say};
use super::palace_client::{Daemons, PalaceClient};
use super::past::{self, Filters};
use super::{Exit, removed, stores};
use crate::chroma::names::{self, DATABASE};
use crate::guard::upkeep::Daemon;
use crate::heal::recording;
use crate::history::Past;
use crate::history::timeline::{Change, Timeline};
use crate::history::undo::{self, Plan};
use crate::sqlite::Direct;
use crate::store::audit::Verdict;

/// Ids that are named for each reason why drawers are left alone.
const NAMED: usize = 5;

/// Bring back drawers that were deleted or overwritten, while MemPalace keeps running.
///
/// With --id alone it takes back that drawer's last change. With a time it takes back the deletions and overwrites in that
/// window, and with neither the latest of them. It never deletes a drawer, leaves alone one that has changed again since,
/// and embeds nothing.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 done, 1 there is nothing to take back or you said no, 2 could not.")]
pub struct Undo {
    #[command(flatten)]
    filters: Filters,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Say what would come back, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// [default: MemPalace's palace]
    palace: Option<PathBuf>,
}

impl Undo {
    pub fn run(self) -> anyhow::Result<Exit> {
        let palace = &stores::palace(self.palace.as_deref())?;
        removed::mention(self.palace.as_deref(), palace);
        Past::open(&Daemons.home(palace)?)?;
        ensure!(
            names::is_palace(palace),
            "there is no palace at {}; `palacefs restore` brings it back",
            palace.display()
        );
        let mut client = PalaceClient::beside_others(palace)?;
        let mut read = || {
            past::level(&mut client).context("the ledger cannot be brought up to date, so nothing was changed")?;
            Past::open(&Daemons.home(palace)?)
        };
        let past = read()?;
        let filter = self.filters.resolve(&past)?;
        let timeline = Timeline::read(&past, &filter)?;
        timeline
            .damage
            .iter()
            .for_each(|damage| note(clean(format_args!("{damage}; what they held cannot come back"))));
        let plan = undo::plan(&timeline, &filter)?;
        if !self.json {
            preview(&timeline, &plan)?;
        }
        warn_of_doubt(&timeline, &plan);
        if plan.changes.is_empty() {
            note(if timeline.changes.is_empty() {
                history::nothing(&past, &filter, &timeline)
            } else {
                "there is nothing to take back".into()
            });
            return self.tell(&timeline, &plan).map(|()| Exit::Attention);
        }
        if self.dry_run {
            return self.tell(&timeline, &plan).map(|()| Exit::Done);
        }
        let told = plan.left.len();
        if self.yes {
            return self.apply(&timeline, plan, told, &mut client, palace);
        }
        if !output::confirm(&format!("Bring back {}?", names::counted(plan.changes.len(), names::DRAWERS)))? {
            note("nothing was changed; --yes does it without asking");
            return Ok(Exit::Attention);
        }
        // The answer may have taken a while.
        let past = read()?;
        let later = Timeline::read(&past, &filter)?;
        let plan = undo::still_possible(&timeline, plan, &later);
        self.apply(&later, plan, told, &mut client, palace)
    }

    /// The first `told` of the drawers that are left alone have been named already.
    fn apply(
        &self,
        timeline: &Timeline<'_>,
        plan: Plan,
        told: usize,
        client: &mut PalaceClient,
        palace: &Path,
    ) -> anyhow::Result<Exit> {
        let write = || undo::apply(timeline, plan, &mut Direct::new(palace.join(DATABASE), Duration::from_secs(60)));
        let done = if client.is_guarded() {
            write().inspect(|_| Daemons.level(palace))?
        } else {
            client.here(&|_| {}, |context| recording::with_queued_writes(context, write))?
        };
        let back = format!("brought back {}", names::counted(done.changes.len(), names::DRAWERS));
        Daemons.record(palace, "undo".into(), Verdict::Allowed, back.clone());
        if !self.json {
            print_left(&done.left[told..]);
            say(back);
        }
        self.tell(timeline, &done)?;
        Ok(if done.changes.is_empty() { Exit::Attention } else { Exit::Done })
    }

    fn tell(&self, timeline: &Timeline<'_>, plan: &Plan) -> anyhow::Result<()> {
        #[derive(Serialize)]
        struct Report<'a> {
            dry_run: bool,
            undone: Described<'a>,
            left: Vec<serde_json::Value>,
        }
        let left = plan.left.iter().map(|(id, reason)| json!({ "id": id, "reason": reason })).collect();
        if self.json {
            output::json(&Report { dry_run: self.dry_run, undone: Described(timeline, &plan.changes), left })
        } else {
            Ok(())
        }
    }
}

fn preview(timeline: &Timeline<'_>, plan: &Plan) -> anyhow::Result<()> {
    let mut changes: Vec<Change> = plan.changes.clone();
    changes.sort_by_key(|change| change.time);
    if !changes.is_empty() {
        say("This takes back:");
        history::print_events(&timeline.events(changes.iter()));
        history::print_drawers(timeline, &changes)?;
    }
    print_left(&plan.left);
    Ok(())
}

/// A vector that goes through the queue again counts as sure, so this is the last word of the doubt.
fn warn_of_doubt(timeline: &Timeline<'_>, plan: &Plan) {
    let is_doubtful = |change: &&Change| timeline.versions(change).0.last().is_some_and(|last| last.doubtful);
    let ids: Vec<_> = plan.changes.iter().filter(is_doubtful).map(|change| &*change.id).collect();
    if !ids.is_empty() {
        note(clean(format_args!(
            "search may miss {}, whose vectors were doubtful, and `check` will no longer list them; file them again to be sure: {}",
            names::counted(ids.len(), names::DRAWERS),
            ids.join(", ")
        )));
    }
}

fn print_left(left: &[(crate::chroma::DrawerId, undo::Obstacle)]) {
    let mut left = left.to_vec();
    left.sort_by_key(|(_, reason)| *reason);
    for alike in left.chunk_by(|a, b| a.1 == b.1) {
        let ids: Vec<_> =
            alike.iter().take(NAMED).map(|(id, _)| &**id).chain((alike.len() > NAMED).then_some("…")).collect();
        let count = names::counted(alike.len(), names::DRAWERS);
        say(clean(format_args!("left alone, {count} ({}): {}", alike[0].1, ids.join(", "))));
    }
}
