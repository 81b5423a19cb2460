//! When the daemon runs its maintenance: at mount, after its palaces have changed, and when a snapshot falls due.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::guard::Guard;

/// The hidden command that runs it once. Scripts may know its name.
pub const COMMAND: &str = "tend";
/// A run waits for this long a pause in the writing, so as not to count in the middle of a repair.
const QUIET: Duration = Duration::from_secs(2);
/// Unless there has been none for this long.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub struct Scheduler {
    guard: Arc<Guard>,
    flags: Vec<String>,
    child: Mutex<Option<Child>>,
}

impl Scheduler {
    pub fn start(guard: Arc<Guard>, flags: Vec<String>) -> Arc<Self> {
        let scheduler = Arc::new(Self { guard, flags, child: Mutex::new(None) });
        let own = scheduler.clone();
        std::thread::spawn(move || own.repeat());
        scheduler
    }

    fn repeat(&self) {
        let changes = &self.guard.mount.changes;
        loop {
            let (wait, problems) = self.run_once().unwrap_or_else(|error| {
                tracing::warn!("cannot run the maintenance: {error}");
                (Some(LONGEST_WAIT), vec![format!("snapshots and alarms have stopped: {error}")])
            });
            self.guard.mount.problems.lock().insert(COMMAND, problems);
            let due = wait.and_then(|wait| Instant::now().checked_add(wait));
            if changes.wait(due) {
                let latest = due.into_iter().fold(Instant::now() + LONGEST_WAIT, Instant::min);
                while Instant::now() < latest {
                    std::thread::sleep(QUIET.min(latest.saturating_duration_since(Instant::now())));
                    if !changes.wait(Some(Instant::now())) {
                        break;
                    }
                }
            }
        }
    }

    /// Returns how long until the next snapshot is due, if one is waiting, and what has failed.
    fn run_once(&self) -> io::Result<(Option<Duration>, Vec<String>)> {
        let palaces = self.guard.palaces().into_iter().filter(|palace| palace.is_in_use() && palace.is_at_rest());
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("palacefs")
            .arg(COMMAND)
            .args(&self.flags)
            .arg(self.guard.mount.root())
            .args(palaces.map(|palace| palace.path()))
            .args(self.guard.other_palaces());
        let mut slot = self.child.lock();
        if self.guard.mount.is_detached() {
            return Ok((Some(LONGEST_WAIT), Vec::new()));
        }
        let child = slot.insert(
            command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?,
        );
        let pipe = child.stdout.take();
        drop(slot);
        let mut said = String::new();
        pipe.map(|mut pipe| pipe.read_to_string(&mut said)).transpose()?;
        let ended = self.child.lock().take().map(|mut child| child.wait()).transpose()?;
        let seconds = |line: &str| Duration::try_from_secs_f64(line.parse().ok()?).ok();
        let problems = said.lines().filter(|line| seconds(line).is_none()).map(str::to_owned).collect();
        match ended {
            // Cut short for an unmount.
            None => Ok((Some(LONGEST_WAIT), Vec::new())),
            Some(status) if !status.success() => Err(io::Error::other(format!("their process ended with {status}"))),
            Some(_) => Ok((said.lines().filter_map(seconds).min(), problems)),
        }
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
