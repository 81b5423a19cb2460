//! When the daemon runs its maintenance: at its start, after its palaces have changed, and when a snapshot falls due.

use std::io::{self, BufReader};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::state::DaemonState;
use super::wire;
use crate::guard::upkeep::{Outcome, RETRY};
use crate::os::{processes, service};

/// The hidden command that runs it once. Scripts may know its name.
pub const COMMAND: &str = "tend";
/// A run waits for this long a pause in the writing, so as not to count in the middle of a repair.
const QUIET: Duration = Duration::from_secs(2);
/// Unless there has been none for this long.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LOOK_EVERY: Duration = Duration::from_millis(250);

pub struct Scheduler {
    state: Arc<DaemonState>,
    /// Whether the root's path may no longer lead to the guard.
    is_detached: Box<dyn Fn() -> bool + Send + Sync>,
    child: Mutex<Option<Child>>,
}

impl Scheduler {
    pub fn start(state: Arc<DaemonState>, is_detached: Box<dyn Fn() -> bool + Send + Sync>) -> Arc<Self> {
        let scheduler = Arc::new(Self { state, is_detached, child: Mutex::new(None) });
        let own = scheduler.clone();
        std::thread::spawn(move || own.repeat());
        scheduler
    }

    fn repeat(&self) {
        let changes = self.state.changes.lock();
        loop {
            let Outcome { wait, problems } = self.run_once().unwrap_or_else(|error| {
                tracing::warn!("cannot run the maintenance: {error}");
                Outcome::stopped(error)
            });
            self.state.problems.lock().insert(COMMAND, problems);
            let (since, wait) = (Instant::now(), wait.unwrap_or(Duration::MAX));
            let mut changed = changes.recv_timeout(wait).is_ok();
            let latest = Instant::now() + wait.saturating_sub(since.elapsed()).min(LONGEST_WAIT);
            while changed && Instant::now() < latest {
                std::thread::sleep(QUIET.min(latest.saturating_duration_since(Instant::now())));
                changed = changes.try_recv().is_ok();
            }
        }
    }

    fn run_once(&self) -> io::Result<Outcome> {
        let postponed = Outcome { wait: Some(RETRY), problems: Vec::new() };
        let palaces = self.state.guard.palaces().into_iter().filter(|palace| palace.is_in_use() && palace.is_at_rest());
        let mut command = processes::own_command();
        command
            .arg(COMMAND)
            .args(&self.state.snapshot_flags)
            .arg(self.state.guard.root.path())
            .args(palaces.map(|palace| palace.path()))
            .args(self.state.guard.other_palaces());
        let mut slot = self.child.lock();
        if (self.is_detached)() || !self.state.guard.root.dir().exists() {
            return Ok(postponed);
        }
        let child = slot.insert(
            service::apart(&mut command).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?,
        );
        let pipe = child.stdout.take();
        drop(slot);
        let outcome = self.await_outcome(pipe.ok_or(io::ErrorKind::BrokenPipe)?);
        // Under the lock, so that an unmount finds the process gone.
        match self.child.lock().take().map(|mut child| child.wait()).transpose()? {
            // Cut short for an unmount.
            None => Ok(postponed),
            Some(status) if !status.success() => Err(io::Error::other(format!("their process ended with {status}"))),
            Some(_) => outcome,
        }
    }

    /// Cuts the run short if the mount is detached: it would wait for the covered database, with the mount held open.
    fn await_outcome(&self, pipe: ChildStdout) -> io::Result<Outcome> {
        std::thread::scope(|scope| {
            let (_waiting, finished) = channel::<()>();
            std::thread::Builder::new().spawn_scoped(scope, move || {
                while finished.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
                    if (self.is_detached)() {
                        self.without(|| ());
                    }
                }
            })?;
            wire::receive(&mut BufReader::new(pipe))
        })
    }

    /// Runs `work` with no maintenance under way. One that is cut short leaves only unused blocks.
    pub fn without<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut slot = self.child.lock();
        if let Some(mut child) = slot.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
        work()
    }
}
