//! Notices changes to MemPalace's files in those of its directories that are outside the guarded one.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

use super::state::DaemonState;
use crate::mempalace::files::bears_on_data;

/// On Windows notify would open each new file to learn its kind, which can make a journal outlast its commit. So there a
/// new file shows only when it is written to.
pub fn events_wanted() -> Config {
    let kinds = if cfg!(windows) { EventKindMask::CORE - EventKindMask::CREATE } else { EventKindMask::CORE };
    Config::default().with_event_kinds(kinds)
}

pub fn watch(state: Arc<DaemonState>) {
    let root = state.guard.root.path();
    let dirs: Vec<_> =
        state.guard.root.options.installation.dirs().filter(|dir| !dir.starts_with(&root)).cloned().collect();
    let (sender, events) = channel();
    match RecommendedWatcher::new(sender, events_wanted())
        .and_then(|mut watcher| aim(&mut watcher, &dirs).map(|()| watcher))
    {
        Ok(watcher) => drop(std::thread::spawn(move || follow(&state, &dirs, watcher, events).unwrap_or_else(give_up))),
        Err(error) => give_up(error),
    }
}

fn give_up(error: notify::Error) {
    tracing::warn!("MemPalace's other files are recorded only after a change to the palace: {error}");
}

/// A directory that does not exist yet shows up in the one above it.
fn aim(watcher: &mut impl Watcher, dirs: &[PathBuf]) -> notify::Result<()> {
    dirs.iter()
        .filter_map(|dir| dir.ancestors().find(|dir| dir.is_dir()))
        .try_for_each(|dir| watcher.watch(dir, RecursiveMode::NonRecursive))
}

fn follow(
    state: &DaemonState,
    dirs: &[PathBuf],
    mut watcher: impl Watcher,
    events: Receiver<notify::Result<Event>>,
) -> notify::Result<()> {
    for event in events {
        let Event { kind, paths, .. } = event?;
        let is_dir = |path: &PathBuf| dirs.iter().any(|dir| dir.starts_with(path));
        let is_file = |path: &PathBuf| {
            path.parent().is_some_and(|parent: &Path| dirs.iter().any(|dir| dir == parent))
                && path.file_name().is_some_and(bears_on_data)
        };
        if !(paths.is_empty() || paths.iter().any(|path| is_dir(path) || is_file(path))) {
            continue;
        }
        if paths.iter().any(is_dir) {
            let _ = aim(&mut watcher, dirs);
        }
        state.guard.note_other_file(matches!(kind, EventKind::Remove(_)));
    }
    Ok(())
}
