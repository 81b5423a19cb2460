//! `palacefs replica verify`.

use serde::Serialize;
use serde_json::json;

use crate::cli::output::{self, Meter, clean, say};
use crate::cli::palace_client::Daemons;
use crate::cli::{Exit, replicas, time};
use crate::ledger::Home;
use crate::replica::branch::Summary;
use crate::replica::fetch::Fetched;
use crate::replica::remote::Damage;
use crate::replica::settings::{Lag, Replica};

/// Fields may be added, never changed.
#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    lag: Lag,
    /// Of all of it.
    damage: Vec<Damage>,
    branches: Vec<BranchReport>,
}

#[derive(Serialize)]
struct BranchReport {
    #[serde(flatten)]
    summary: Summary,
    complete: bool,
    whole_until: Option<jiff::Timestamp>,
}

pub fn run(home: &Home, as_json: bool) -> anyhow::Result<Exit> {
    let (mut reports, mut errors) = (Vec::new(), Vec::new());
    for replica in Replica::all(home)? {
        let verify = |replica: Replica| {
            verify(&replica).map_err(|error| error.context(format!("cannot verify {}", replica.address())))
        };
        match replica.and_then(verify).inspect_err(output::complain) {
            Ok(report) => reports.push(report),
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    Daemons.replicate(home.palace());
    if as_json {
        output::json(&json!({ "palace": home.palace().to_string_lossy(), "replicas": reports, "problems": errors }))?;
    } else {
        reports.iter().for_each(print);
    }
    let is_whole = |report: &Report| {
        let is_own = |one: &&BranchReport| Some(&one.summary.branch) == report.lag.branch.as_ref();
        report.damage.is_empty() && report.branches.iter().find(is_own).is_some_and(|own| own.complete)
    };
    Ok(match (errors.is_empty(), reports.iter().all(is_whole)) {
        (false, _) => Exit::Failed,
        (true, false) => Exit::Attention,
        (true, true) => Exit::Done,
    })
}

fn verify(replica: &Replica) -> anyhow::Result<Report> {
    let meter = Meter::new("reading, in kB");
    let (mut damage, all) = crate::replica::verify::verify(replica, &|done, total| meter.show_bytes(done, total))?;
    damage.extend(all.iter().flat_map(|one| one.branch.damage.clone()));
    let report = |one: &Fetched| BranchReport {
        summary: one.branch.summary(),
        complete: one.is_complete(),
        whole_until: one.whole_until().map(time::timestamp),
    };
    Ok(Report { lag: replica.lag()?, damage, branches: all.iter().map(report).collect() })
}

fn print(Report { lag, damage, branches }: &Report) {
    say(clean(replicas::describe(lag)));
    for BranchReport { summary, complete, whole_until } in branches {
        let state = match whole_until.map(output::local_time) {
            _ if *complete => "whole".into(),
            Some(time) => format!("whole until {time}"),
            None => "not whole".into(),
        };
        let whose = if Some(&summary.branch) == lag.branch.as_ref() { "this palace's branch" } else { "branch" };
        say(clean(format_args!("  {whose} {}: {state}", replicas::describe_branch(summary))));
    }
    damage.iter().for_each(|damage| say(clean(format_args!("  {damage}"))));
    if !damage.is_empty() {
        say("  `palacefs replica sync` mends this palace's branch");
    }
}
