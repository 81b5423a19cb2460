//! When the daemon sends to replicas: soon after a ledger has changed, again after a failure, and before it stops.
//!
//! Each attempt is a process of its own, so no store can hold up the daemon, and an idle one has no connection open.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, channel, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::ledger::Home;
use crate::mount::host::Mount;
use crate::mount::wire;
use crate::os::processes;
use crate::replica::settings::{Lag, Replica};
use crate::store::audit::Verdict;

/// The hidden command that makes one attempt.
pub const COMMAND: &str = "send";
/// Changes are gathered for this long, since stores charge for each request.
const GATHER: Duration = Duration::from_secs(3);
/// The pause after a failure doubles up to this. With the time that a store is given to answer, it is under a minute.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub error: Option<String>,
    pub notices: Vec<String>,
}

/// A palace, and the name of one of its replicas.
type Target = (PathBuf, String);

pub struct Senders {
    mount: Arc<Mount>,
    /// The threads of the replicas that are behind.
    running: Mutex<BTreeMap<Target, SyncSender<()>>>,
}

impl Senders {
    pub fn start(mount: Arc<Mount>) -> Arc<Self> {
        let senders = Arc::new(Self { mount, running: Mutex::default() });
        let own = senders.clone();
        std::thread::spawn(move || own.follow());
        senders
    }

    fn follow(self: Arc<Self>) {
        let (written, mut palaces) = (self.mount.written.lock(), self.palaces());
        loop {
            for target in palaces.iter().flat_map(|palace| self.targets(palace)) {
                let (mut running, (wake, woken), own) = (self.running.lock(), sync_channel(1), self.clone());
                if let Some(thread) = running.get(&target) {
                    let _ = thread.try_send(());
                } else if self.behind(&target).is_some() {
                    let key = target.clone();
                    let started = std::thread::Builder::new().spawn(move || own.catch_up(&target, &woken));
                    running.extend(started.ok().map(|_| (key, wake)));
                }
            }
            let Ok(first) = written.recv() else { return };
            std::thread::sleep(GATHER);
            palaces = written.try_iter().chain([first]).collect();
        }
    }

    /// Those that have been removed have a ledger too.
    fn palaces(&self) -> BTreeSet<PathBuf> {
        let root = &self.mount.guard.root;
        let known = root.location().palaces().into_iter().filter(|palace| palace.starts_with(root.path()));
        known.chain(self.mount.guard.palaces().iter().map(|palace| palace.path())).collect()
    }

    fn home(&self, palace: &Path) -> Option<Home> {
        Home::find(palace, &self.mount.guard.root.location()).ok()
    }

    fn targets(&self, palace: &Path) -> Vec<Target> {
        let names = self.home(palace).and_then(|home| Replica::names(&home).ok()).unwrap_or_default();
        names.into_iter().map(|name| (palace.to_owned(), name)).collect()
    }

    /// Settings that cannot be read are for `status` to report.
    fn behind(&self, (palace, name): &Target) -> Option<(Home, Lag)> {
        let home = self.home(palace)?;
        let lag = Replica::load(&home, name).ok()??.lag().ok()?;
        (!lag.up_to_date).then_some((home, lag))
    }

    fn catch_up(&self, target: &Target, woken: &Receiver<()>) {
        let (mut pause, mut has_alarmed) = (None, false);
        loop {
            let mut running = self.running.lock();
            let Some((home, Lag { url, .. })) = self.behind(target) else {
                return drop(running.remove(target));
            };
            drop(running);
            let (attempt, started) = (attempt(&home, &target.1), Instant::now());
            let error = loop {
                let outcome = attempt.recv_timeout(LONGEST_PAUSE);
                has_alarmed = has_alarmed || self.raise_alarm(target);
                match outcome {
                    Ok(outcome) => break self.report(target, &url, outcome),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => break Some("no process could be started".into()),
                }
            };
            match (&error, pause) {
                (Some(error), None) => self.log(target, &url, Verdict::Failed, format!("{error}; it is tried again")),
                (None, Some(_)) => self.log(target, &url, Verdict::Allowed, "it has caught up".into()),
                _ => {}
            }
            pause = error.map(|_| pause.map_or(GATHER / 2, |last: Duration| LONGEST_PAUSE.min(2 * last)));
            let until = pause.map_or(started + GATHER, |pause| Instant::now() + pause);
            // A command may get through meanwhile.
            let is_cured = || pause.is_some() && self.behind(target).is_none_or(|(_, lag)| lag.error.is_none());
            while woken.recv_timeout(until.saturating_duration_since(Instant::now())).is_ok() && !is_cured() {}
        }
    }

    /// Returns whether the replica has been behind for long enough.
    fn raise_alarm(&self, target: &Target) -> bool {
        let Some((_, lag)) = self.behind(target).filter(|(_, lag)| lag.overdue) else { return false };
        let (hours, error) = (lag.lag_seconds / 3600, lag.error.as_deref().unwrap_or("it is slow"));
        let reason = format!("it has been behind for {hours} hours, and lacks what came since: {error}");
        self.log(target, &lag.url, Verdict::Alarm, reason);
        true
    }

    fn report(&self, target: &Target, url: &str, outcome: Outcome) -> Option<String> {
        outcome.notices.into_iter().for_each(|notice| self.log(target, url, Verdict::Reported, notice));
        outcome.error
    }

    fn log(&self, (palace, _): &Target, url: &str, verdict: Verdict, reason: String) {
        let palace = palace.to_string_lossy().into_owned();
        self.mount.guard.root.log(palace, None, format!("send to {url}"), verdict, reason);
    }

    /// Makes an attempt for each replica that is behind, and waits that long at most. What takes longer goes on by itself.
    /// Returns whether all have succeeded.
    pub fn flush(&self, limit: Duration) -> bool {
        let (until, targets) = (Instant::now() + limit, self.palaces().into_iter().flat_map(|one| self.targets(&one)));
        let start = |target| self.behind(&target).map(|(home, lag)| (attempt(&home, &target.1), lag.url, target));
        let mut succeeded = true;
        for (attempt, url, target) in targets.filter_map(start).collect::<Vec<_>>() {
            let outcome = attempt.recv_timeout(until.saturating_duration_since(Instant::now()));
            succeeded &= outcome.is_ok_and(|outcome| self.report(&target, &url, outcome).is_none());
        }
        succeeded
    }
}

/// The ledger's directory is the process's own, which is how it gets to one under the mount.
fn attempt(home: &Home, name: &str) -> Receiver<Outcome> {
    let (mut command, (done, outcome)) = (processes::own_command(), channel());
    command.args([COMMAND, name]).current_dir(home.dir()).process_group(0);
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let wait = || {
        let output = child?.wait_with_output()?;
        let ended = || io::Error::other(format!("its process ended with {}", output.status));
        wire::receive(&mut BufReader::new(&output.stdout[..])).map_err(|_| ended())
    };
    let failed = |error: io::Error| Outcome { error: Some(error.to_string()), notices: Vec::new() };
    let _ = std::thread::Builder::new().spawn(move || done.send(wait().unwrap_or_else(failed)));
    outcome
}
