//! When the daemon sends to replicas: soon after a ledger has changed, again after a failure, and before it stops.
//!
//! Each attempt is a process of its own, so no store can hold up the daemon, and an idle one has no connection open.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, channel, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::state::DaemonState;
use super::wire;
use crate::ledger::Home;
use crate::os::{processes, service};
use crate::replica::settings::{Lag, Replica};
use crate::store::audit::Verdict;

/// The hidden command that makes one attempt.
pub const COMMAND: &str = "send";
/// Changes are gathered for this long, since stores charge for each request.
const GATHER: Duration = Duration::from_secs(3);
/// The pause after a failure doubles up to this. With the time that a store is given to answer, it is under a minute.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a daemon that is stopping waits for replicas. It is within the unit's time to stop.
pub const FLUSH_TIME: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub error: Option<String>,
    pub notices: Vec<String>,
}

/// A palace, and the name of one of its replicas.
type Target = (PathBuf, String);

pub struct Senders {
    state: Arc<DaemonState>,
    /// The threads of the replicas that are behind.
    running: Mutex<BTreeMap<Target, SyncSender<()>>>,
}

impl Senders {
    pub fn start(state: Arc<DaemonState>) -> Arc<Self> {
        let senders = Arc::new(Self { state, running: Mutex::default() });
        let own = senders.clone();
        std::thread::spawn(move || own.follow());
        senders
    }

    fn follow(self: Arc<Self>) {
        let (written, mut palaces) = (self.state.written.lock(), self.palaces());
        loop {
            // Those that could not be seen to are tried again.
            palaces.retain(|palace| self.targets(palace).and_then(|all| self.wake(all)).is_err());
            let wait = if palaces.is_empty() { Duration::MAX } else { LONGEST_PAUSE };
            palaces.extend(written.recv_timeout(wait));
            std::thread::sleep(GATHER);
            palaces.extend(written.try_iter());
        }
    }

    /// Makes sure that each replica that may be behind has a thread.
    fn wake(self: &Arc<Self>, targets: Vec<Target>) -> anyhow::Result<()> {
        for target in targets {
            let (mut running, (wake, woken), own) = (self.running.lock(), sync_channel(1), self.clone());
            if let Some(thread) = running.get(&target) {
                let _ = thread.try_send(());
            } else if !matches!(self.behind(&target), Ok(None)) {
                let key = target.clone();
                std::thread::Builder::new().spawn(move || own.catch_up(&target, &woken))?;
                running.insert(key, wake);
            }
        }
        Ok(())
    }

    /// Those that have been removed have a ledger too.
    fn palaces(&self) -> BTreeSet<PathBuf> {
        let root = &self.state.guard.root;
        let known = root.location().palaces().into_iter().filter(|palace| palace.starts_with(root.path()));
        known.chain(self.state.guard.palaces().iter().map(|palace| palace.path())).collect()
    }

    fn home(&self, palace: &Path) -> anyhow::Result<Home> {
        Home::find(palace, &self.state.guard.root.location())
    }

    fn targets(&self, palace: &Path) -> anyhow::Result<Vec<Target>> {
        Ok(Replica::names(&self.home(palace)?)?.into_iter().map(|name| (palace.to_owned(), name)).collect())
    }

    /// `None` if it is up to date, or has been removed.
    fn behind(&self, (palace, name): &Target) -> anyhow::Result<Option<(Home, Lag)>> {
        let home = self.home(palace)?;
        let lag = Replica::load(&home, name)?.map(|replica| replica.lag()).transpose()?;
        Ok(lag.filter(|lag| !lag.up_to_date).map(|lag| (home, lag)))
    }

    /// The log gets the first failure and the recovery. `status` has the latest cause.
    fn catch_up(&self, target: &Target, woken: &Receiver<()>) {
        let (mut pause, mut has_alarmed) = (None, false);
        loop {
            let mut running = self.running.lock();
            let Some(behind) = self.behind(target).transpose() else { return drop(running.remove(target)) };
            drop(running);
            let ((attempt, url), started) = (attempt(behind, &target.1), Instant::now());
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
            let has_no_error = |behind: Option<(Home, Lag)>| behind.is_none_or(|(_, lag)| lag.error.is_none());
            let is_cured = || pause.is_some() && self.behind(target).is_ok_and(has_no_error);
            while woken.recv_timeout(until.saturating_duration_since(Instant::now())).is_ok() && !is_cured() {}
        }
    }

    /// Returns whether the replica has been behind for long enough.
    fn raise_alarm(&self, target: &Target) -> bool {
        let Some((_, lag)) = self.behind(target).ok().flatten().filter(|(_, lag)| lag.overdue) else { return false };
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
        self.state.guard.root.log(palace, None, format!("send to {url}"), verdict, reason);
    }

    /// Makes an attempt for each replica that is behind, and waits that long at most. What takes longer goes on by itself.
    /// Returns whether all have succeeded.
    pub fn flush(&self, limit: Duration) -> bool {
        let (until, mut succeeded) = (Instant::now() + limit, true);
        let warn = |error: &anyhow::Error| tracing::warn!("a palace's replicas may be left behind: {error:#}");
        let targets = self.palaces().into_iter().flat_map(|palace| self.targets(&palace).inspect_err(warn)).flatten();
        let start = |target| self.behind(&target).transpose().map(|behind| (attempt(behind, &target.1), target));
        for ((attempt, url), target) in targets.filter_map(start).collect::<Vec<_>>() {
            let outcome = attempt.recv_timeout(until.saturating_duration_since(Instant::now()));
            succeeded &= outcome.is_ok_and(|outcome| self.report(&target, &url, outcome).is_none());
        }
        succeeded
    }
}

/// Returns the way to its outcome, and the URL. The ledger's directory is the process's own, which is how it gets to one
/// under the mount.
fn attempt(behind: anyhow::Result<(Home, Lag)>, name: &str) -> (Receiver<Outcome>, String) {
    let (mut command, (done, outcome)) = (processes::own_command(), channel());
    let url = behind.as_ref().map_or("a replica", |(_, lag)| &lag.url).to_owned();
    service::apart(&mut command)
        .args([COMMAND, name])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let child = behind.and_then(|(home, _)| Ok(command.current_dir(home.dir()).spawn()?));
    let wait = || {
        let output = child?.wait_with_output()?;
        wire::receive(&mut &output.stdout[..]).map_err(|_| anyhow::anyhow!("its process ended with {}", output.status))
    };
    let failed = |error: anyhow::Error| Outcome { error: Some(format!("{error:#}")), notices: Vec::new() };
    let _ = std::thread::Builder::new().spawn(move || done.send(wait().unwrap_or_else(failed)));
    (outcome, url)
}
