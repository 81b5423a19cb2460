//! Has the guard look at its palaces when the system reports a change, and for as long as they go on changing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use notify::event::ModifyKind;
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};

use crate::daemon::outside::events_wanted;
use crate::daemon::state::DaemonState;
use crate::guard::PalaceGuard;
use crate::mempalace::files::bears_on_data;
use crate::os::file::{Identity, Stat};
use crate::sqlite::SIDECARS;

/// Between two looks while something is changing.
const PAUSE: Duration = Duration::from_millis(100);
/// Between two looks where the system reports nothing.
const POLL: Duration = Duration::from_millis(500);
/// Between two looks otherwise. No event tells of a directory above the root that is moved, or of a mount over it.
const IDLE: Duration = Duration::from_secs(10);

pub fn follow(state: Arc<DaemonState>) {
    let ((wake, woken), renamed) = (sync_channel(1), Arc::new(AtomicBool::new(true)));
    let (flag, bell) = (renamed.clone(), wake.clone());
    let _ = state.guard.root.rescan.set(Box::new(move || {
        flag.store(true, Ordering::Relaxed);
        let _ = bell.try_send(());
    }));
    let config = events_wanted().with_follow_symlinks(false);
    let watcher = RecommendedWatcher::new(handler(state.clone(), wake, renamed.clone()), config);
    let watcher = watcher.inspect_err(fall_back).ok();
    std::thread::spawn(move || Follower { state, watcher, aimed: BTreeMap::new() }.run(&woken, &renamed));
}

fn fall_back(error: &notify::Error) {
    tracing::warn!("the system reports no changes ({error}), so the palace is looked at twice a second");
}

fn handler(
    state: Arc<DaemonState>,
    wake: SyncSender<()>,
    renamed: Arc<AtomicBool>,
) -> impl FnMut(notify::Result<Event>) + Send {
    let (root, mut rested) = (state.guard.root.path(), Instant::now());
    move |event| {
        let Event { kind, paths, .. } = event.unwrap_or_default();
        let is_own = |path: &Path| {
            path.strip_prefix(&root).is_ok_and(|below| below.iter().any(|part| part == crate::store::DIR))
        };
        let is_near = |path: &&PathBuf| (path.starts_with(&root) || root.starts_with(path)) && !is_own(path);
        let (is_unsure, near) = (paths.is_empty(), Vec::from_iter(paths.iter().filter(is_near)));
        let is_sidecar = |path: &&PathBuf| SIDECARS.iter().any(|end| path.to_string_lossy().ends_with(end));
        let is_write =
            matches!(kind, EventKind::Modify(ModifyKind::Data(_) | ModifyKind::Metadata(_) | ModifyKind::Any));
        if is_unsure || (!is_write && !near.iter().all(is_sidecar)) {
            renamed.store(true, Ordering::Relaxed);
        }
        if is_unsure || near.iter().any(|path| path.file_name().is_some_and(bears_on_data) && !path.is_dir()) {
            state.guard.note_other_file(matches!(kind, EventKind::Remove(_)));
        }
        if is_unsure || !near.is_empty() {
            let _ = wake.try_send(());
        }
        // A persist is many thousand writes. While nobody reads their events, the system makes one of them.
        if is_write && rested.elapsed() > PAUSE / 50 {
            std::thread::sleep(PAUSE / 4);
            rested = Instant::now();
        }
    }
}

struct Follower {
    state: Arc<DaemonState>,
    watcher: Option<RecommendedWatcher>,
    /// The directories whose changes are reported.
    aimed: BTreeMap<PathBuf, (Identity, RecursiveMode)>,
}

impl Follower {
    fn run(mut self, woken: &Receiver<()>, renamed: &AtomicBool) {
        let (mut palaces, mut walked) = (Vec::new(), None::<Instant>);
        loop {
            let root = self.state.guard.root.path();
            let is_moved =
                self.aimed.get(&root).map(|(aimed, _)| *aimed) != root.stat().ok().as_ref().map(Identity::of);
            let sees_new_names = self.watcher.is_some() && !cfg!(windows);
            if renamed.swap(false, Ordering::Relaxed) || is_moved || !sees_new_names {
                palaces = self.palaces();
                // What came before the new directories were watched has to be found too.
                renamed.fetch_or(self.aim(&palaces), Ordering::Relaxed);
            }
            let changed = palaces.iter().filter(|palace| palace.look()).count();
            let period = if self.watcher.is_some() { IDLE } else { POLL };
            if walked.is_none_or(|then| then.elapsed() >= period) {
                palaces.iter().for_each(|palace| palace.look_at_other_files());
                walked = Some(Instant::now());
            }
            std::thread::sleep(PAUSE);
            if changed == 0 && !renamed.load(Ordering::Relaxed) {
                let _ = woken.recv_timeout(period.saturating_sub(walked.map_or(period, |then| then.elapsed())));
            }
        }
    }

    fn palaces(&self) -> Vec<Arc<PalaceGuard>> {
        self.state.guard.forget_removed();
        self.state.guard.palaces().into_iter().filter(|palace| palace.is_in_use()).collect()
    }

    /// Watches each palace, the places in which one is expected, and the directories that lead to them. Returns whether
    /// any of those is new.
    fn aim(&mut self, palaces: &[Arc<PalaceGuard>]) -> bool {
        let (root, Some(watcher)) = (&self.state.guard.root, &mut self.watcher) else { return false };
        let mut places = Vec::from_iter(root.named.lock().iter().cloned());
        places.extend(palaces.iter().map(|palace| palace.path()).chain(root.options.configured.clone()));
        places.push(root.path().join("palace"));
        // One that does not exist shows up in the nearest that does.
        let top = root.path().ancestors().find(|dir| dir.is_dir()).map(Path::to_owned).unwrap_or_default();
        let above = places.iter().flat_map(|place| place.ancestors().skip(1)).filter(|dir| dir.starts_with(&top));
        let mut all = Vec::from_iter(above.map(|dir| (dir, RecursiveMode::NonRecursive)));
        all.extend(places.iter().map(|place| (place.as_path(), RecursiveMode::Recursive)));
        if cfg!(windows) {
            // A watch is an open handle, which keeps the directories above it from being renamed.
            all = vec![(&top, if top == root.path() { RecursiveMode::Recursive } else { RecursiveMode::NonRecursive })];
        }
        let identify = |(dir, mode): (&Path, _)| {
            let meta = dir.lstat().ok().filter(|meta| meta.is_dir() && meta.links() > 0)?;
            Some((dir.to_owned(), (Identity::of(&meta), mode)))
        };
        let wanted: BTreeMap<_, _> = all.into_iter().filter_map(identify).collect();
        self.aimed.retain(|dir, how| wanted.get(dir) == Some(how) || (watcher.unwatch(dir), false).1);
        let new: Vec<_> = wanted.into_iter().filter(|(dir, _)| !self.aimed.contains_key(dir)).collect();
        for (dir, how) in &new {
            match watcher.watch(dir, how.1) {
                Ok(()) => drop(self.aimed.insert(dir.clone(), *how)),
                Err(error) if matches!(error.kind, notify::ErrorKind::PathNotFound) => {}
                Err(error) => {
                    fall_back(&error);
                    self.watcher = None;
                    break;
                }
            }
        }
        !new.is_empty()
    }
}
