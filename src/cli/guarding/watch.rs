//! `palacefs watch` and `palacefs unwatch`.

use std::path::{Path, PathBuf};

use anyhow::Context;

use super::start::{Start, Wanted};
use crate::chroma::names;
use crate::cli::Exit;
use crate::cli::output::{clean, say};
use crate::cli::palace_client::PalaceClient;
use crate::daemon::control::{self, FrontEnd};
use crate::heal::report::Status;
use crate::heal::seal::Seal;
use crate::store::State;
use crate::{heal, watch};

/// Guard a palace with no mount: copy each change into the ledger, and mend the index after damage.
///
/// It needs no privilege, and starts while MemPalace is running. Unlike a mount it cannot prevent damage, so a search can
/// miss drawers until the index is mended, seconds later. It turns off Chroma's purge of its queue, and does that itself.
/// A watcher that dies in the background is replaced.
#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: 0 the palace is protected, 1 the watcher runs but something is not protected, 2 could not start."
)]
pub struct Watch {
    #[command(flatten)]
    start: Start,
    /// Why it is no mount, for `status`.
    #[arg(long, hide = true)]
    because: Option<String>,
    /// It stands in for a mount that has failed with this exit code.
    #[arg(long, hide = true)]
    then_exit: Option<u8>,
}

impl Watch {
    pub fn run(self) -> anyhow::Result<Exit> {
        let exit = self.start.run(&Wanted::Watcher(self.because), &self.start.place()?, || {})?;
        Ok(self.then_exit.map_or(exit, Exit::of))
    }
}

/// Finish pending work, stop the watcher, and give Chroma its own settings back, also after a watcher has died.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 it is not watched any more, 1 the same, but a palace needs `heal`, 2 could not.")]
pub struct Unwatch {
    /// The watched directory, or a palace in it [default: that of MemPalace's palace]
    pub dir: Option<PathBuf>,
}

impl Unwatch {
    pub fn run(self) -> anyhow::Result<Exit> {
        let root = crate::cli::log::root_of(self.dir.as_deref())?;
        let shown = clean(root.display());
        let running = control::find(&root);
        let was_watched = running.is_some();
        match running {
            None => say(format_args!("{shown} is not watched")),
            Some(running) if running.front_end == FrontEnd::Mount => {
                say(format_args!("{shown} is not watched; `palacefs unmount` ends its mount"));
                return Ok(Exit::Done);
            }
            Some(running) => {
                running.stop()?;
                say(format_args!("stopped watching {shown}"));
                crate::cli::replicas::warn_of_lags(&root);
            }
        }
        let named = self.dir.as_deref().map(|dir| crate::cli::palace_client::resolve(Some(dir))).transpose()?;
        let mut left = abandoned(&root);
        left.extend(named.filter(|named| !left.contains(named) && watch::is_taken_over(named)));
        let exit = if was_watched && !report_faults(&root) { Exit::Attention } else { Exit::Done };
        left.iter().try_fold(exit, |exit, palace| Ok(exit.max(hand_back(palace)?)))
    }
}

fn in_use(root: &Path) -> impl Iterator<Item = PathBuf> {
    let is_backup = move |palace: &PathBuf| names::looks_like_backup(palace.strip_prefix(root).unwrap_or(palace));
    names::find_palaces(root).into_iter().filter(move |palace| !is_backup(palace))
}

/// The palaces below `root`, backups aside, that are as a watcher leaves them when it dies.
pub fn abandoned(root: &Path) -> Vec<PathBuf> {
    in_use(root).filter(|palace| control::find(palace).is_none() && watch::is_taken_over(palace)).collect()
}

/// Says what the watcher has left unmended. Returns whether there was nothing.
fn report_faults(root: &Path) -> bool {
    let mut is_whole = true;
    for palace in in_use(root) {
        for fault in State::of(&palace).map(|state| Seal::faults(&state)).unwrap_or_default() {
            say(clean(format_args!("{}: {fault}; run `palacefs heal`", palace.display())));
            is_whole = false;
        }
    }
    is_whole
}

fn hand_back(palace: &Path) -> anyhow::Result<Exit> {
    let status = PalaceClient::beside_others(palace)?.here(&|_| {}, heal::hand_back);
    let status = status.with_context(|| format!("Chroma's purge stays off in {}", palace.display()))?;
    let advice = if status == Status::Healthy { "" } else { "; it is not healthy, so run `palacefs heal`" };
    say(clean(format_args!("{} has Chroma's own settings again{advice}", palace.display())));
    Ok(if status == Status::Healthy { Exit::Done } else { Exit::Attention })
}
