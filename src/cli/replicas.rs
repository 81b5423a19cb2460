//! What the commands that have to do with replicas share: sending to them, and the lines that describe them.

use std::path::Path;
use std::time::Duration;

use super::output::{self, Meter, clean, note};
use super::palace_client::Daemons;
use crate::chroma::names;
use crate::guard::upkeep::Daemon;
use crate::ledger::{Home, files};
use crate::replica::branch::Summary;
use crate::replica::send;
use crate::replica::settings::{Lag, Lock, Replica};
use crate::store::audit::Verdict;

/// Each replica's lag, and what is wrong with those whose settings cannot be read.
pub fn lags(home: &Home) -> (Vec<Lag>, Vec<String>) {
    let (mut lags, mut problems) = (Vec::new(), Vec::new());
    for replica in Replica::all(home).unwrap_or_else(|error| vec![Err(error.into())]) {
        match replica.and_then(|replica| Ok(replica.lag()?)) {
            Ok(lag) => lags.push(lag),
            Err(error) => problems.push(format!("a replica gets nothing: {error:#}")),
        }
    }
    (lags, problems)
}

/// Whether what [`lags`] has found needs attention.
pub fn are_failing(lags: &[Lag], problems: &[String]) -> bool {
    !problems.is_empty() || lags.iter().any(|lag| lag.overdue)
}

/// Sends what the replica lacks, with its progress. A guard goes on trying after a failure.
pub fn send(replica: &Replica, lock: &Lock) -> anyhow::Result<()> {
    let (meter, palace) = (Meter::new("sending, in kB"), replica.home().palace());
    let notice = |notice: String| {
        note(clean(&notice));
        Daemons.record(palace, format!("send to {}", replica.address()), Verdict::Reported, notice);
    };
    // Before it too, so that the guard goes on if this process is interrupted.
    Daemons.replicate(palace);
    let outcome = send::send(replica, lock, &|done, total| meter.show_bytes(done, total), &notice);
    Daemons.replicate(palace);
    outcome
}

/// Sends to each replica, whatever becomes of the others. Returns the failures.
pub fn send_to_all(home: &Home) -> anyhow::Result<Vec<anyhow::Error>> {
    let send_to = |replica: anyhow::Result<Replica>| {
        let replica = replica?;
        let outcome = replica.lock().map_err(Into::into).and_then(|lock| send(&replica, &lock));
        outcome.map_err(|error| error.context(format!("cannot send to {}", replica.address())))
    };
    Ok(Replica::all(home)?.into_iter().filter_map(|replica| send_to(replica).err()).collect())
}

/// Has the ledger take in all that the palace holds, if that is there. Returns whether it has, and says what it lacks.
pub fn level(home: &Home) -> bool {
    if !names::is_palace(home.palace()) {
        return true;
    }
    let (is_level, unrecorded) = (super::past::try_to_level(home.palace()), files::unrecorded(home));
    unrecorded.iter().for_each(|problem| note(clean(format_args!("{problem}, so no replica has it"))));
    is_level && unrecorded.is_empty()
}

/// For the end of a guard.
pub fn warn_of_lags(root: &Path) {
    for home in names::find_palaces(root).iter().filter_map(|palace| Daemons.home(palace).ok()) {
        for lag in lags(&home).0.iter().filter(|lag| !lag.up_to_date) {
            note(clean(format_args!("{}; `palacefs replica sync` sends the rest", describe(lag))));
        }
    }
}

pub fn describe(lag: &Lag) -> String {
    let start = format!("replica: {} in {}", output::size(lag.bytes), lag.url);
    if lag.up_to_date {
        return format!("{start}, up to date with the ledger");
    }
    let error = lag.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    format!("{start}, behind for {}{error}", humantime::format_duration(Duration::from_secs(lag.lag_seconds)))
}

pub fn describe_branch(Summary { branch, machine, palace, time, bytes }: &Summary) -> String {
    match time.map(output::local_time) {
        Some(time) => format!("{branch}, last written {time} from {palace} on {machine}, {}", output::size(*bytes)),
        None => format!("{branch}, which has no whole copy"),
    }
}
