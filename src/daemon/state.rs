//! What a daemon's threads share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel, sync_channel};
use std::time::Duration;

use parking_lot::Mutex;

use crate::guard::{Base, Guard, Host, Options, PalaceGuard};
use crate::store::audit::Verdict;

/// All that a daemon is started with.
pub struct Setup {
    pub options: Options,
    /// All the settings, each as a flag of `mount`.
    pub flags: Vec<String>,
    /// The flags that were given for its snapshots.
    pub snapshot_flags: Vec<String>,
    /// How the daemon before it ended, if that one died.
    pub predecessor: Option<String>,
    /// Why it is no mount, if one was tried.
    pub reason: Option<String>,
}

pub struct DaemonState {
    pub guard: Guard,
    /// Has a message once some palace has changed.
    pub changes: Mutex<Receiver<()>>,
    /// Has the path of each palace whose ledger or replicas have changed.
    pub written: Mutex<Receiver<PathBuf>>,
    pub flags: Vec<String>,
    pub snapshot_flags: Vec<String>,
    pub reason: Option<String>,
    predecessor: Option<String>,
    /// What has failed that is no one palace's, by its subject.
    pub problems: Mutex<BTreeMap<&'static str, Vec<String>>>,
}

impl DaemonState {
    pub fn new(base: Base, host: impl Host + 'static, setup: Setup) -> anyhow::Result<Arc<Self>> {
        let Setup { mut options, flags, snapshot_flags, predecessor, reason } = setup;
        let ((sender, changes), (writer, written)) = (sync_channel(1), channel());
        options.location.written = Some(writer);
        let guard = Guard::new(base, options, Arc::new(host), sender)?;
        let (changes, written, problems) = (changes.into(), written.into(), Mutex::default());
        let state = Arc::new(Self { guard, changes, written, flags, snapshot_flags, reason, predecessor, problems });
        report_panics(state.clone());
        Ok(state)
    }

    /// Logs the death of the daemon before this one, if there was one.
    pub fn log_predecessor(&self, action: &str, consequence: &str) {
        let (root, Some(end)) = (&self.guard.root, &self.predecessor) else { return };
        let reason = format!("the daemon before this one died ({end}); {consequence}");
        root.log(root.path().to_string_lossy().into_owned(), None, action.into(), Verdict::Reported, reason);
    }
}

/// A thread that has died leaves some work undone for good, which `status` must say.
fn report_panics(state: Arc<DaemonState>) {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        let cure = if state.guard.root.is_watched() { "unwatch and watch" } else { "unmount and mount" };
        let problem = format!("a thread of the daemon has failed ({panic}); {cure} again");
        if let Some(mut problems) = state.problems.try_lock_for(Duration::from_secs(1)) {
            problems.insert("panic", vec![problem]);
        }
    }));
}

pub fn in_parallel(palaces: &[Arc<PalaceGuard>], work: impl Fn(&Arc<PalaceGuard>) + Sync) {
    std::thread::scope(|scope| {
        let threads: Vec<_> = palaces.iter().map(|palace| scope.spawn(|| work(palace))).collect();
        // A panic has been reported, and must not take the other palaces down.
        threads.into_iter().for_each(|thread| drop(thread.join()));
    });
}

pub fn settle(palace: &Arc<PalaceGuard>) {
    if let Err(error) = palace.settle() {
        tracing::warn!(
            "{:?} is left as it is; `palacefs heal` or the next guard will see to it: {error:#}",
            palace.path()
        );
    }
}
