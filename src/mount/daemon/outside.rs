//! Notices changes to MemPalace's files in those of its directories that the mount does not cover.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::channel;

use notify::{Event, EventKind, RecursiveMode, Watcher};

use crate::mempalace::files::bears_on_data;
use crate::mount::host::Mount;

pub fn watch(mount: Arc<Mount>) {
    let root = mount.guard.root.path();
    let dirs: Vec<_> =
        mount.guard.root.options.installation.dirs().filter(|dir| !dir.starts_with(&root)).cloned().collect();
    std::thread::spawn(move || {
        if let Err(error) = follow(&mount, &dirs) {
            tracing::warn!("files outside the mount are recorded only after a change to the palace: {error}");
        }
    });
}

fn follow(mount: &Mount, dirs: &[PathBuf]) -> notify::Result<()> {
    let (sender, events) = channel();
    let mut watcher = notify::recommended_watcher(sender)?;
    // One that does not exist yet shows up in the directory above it.
    let mut watch = || {
        dirs.iter()
            .filter_map(|dir| dir.ancestors().find(|dir| dir.is_dir()))
            .try_for_each(|dir| watcher.watch(dir, RecursiveMode::NonRecursive))
    };
    watch()?;
    for event in events {
        let Event { kind, paths, .. } = event?;
        let is_dir = |path: &PathBuf| dirs.iter().any(|dir| dir.starts_with(path));
        let is_file = |path: &PathBuf| {
            path.parent().is_some_and(|parent: &Path| dirs.iter().any(|dir| dir == parent))
                && path.file_name().is_some_and(bears_on_data)
        };
        if matches!(kind, EventKind::Access(_))
            || !(paths.is_empty() || paths.iter().any(|path| is_dir(path) || is_file(path)))
        {
            continue;
        }
        if paths.iter().any(is_dir) {
            let _ = watch();
        }
        mount.guard.note_other_file(matches!(kind, EventKind::Remove(_)));
    }
    Ok(())
}
