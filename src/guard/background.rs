//! Does a palace's tasks as they fall due, and tries again those that fail.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::activity::Problem;
use super::coordinator::Coordinator;
use super::palace::Palace;
use super::schedule::Task;
use crate::sqlite::Error;

/// When a task is tried again: after a lock, after a first other failure, and after any later one.
const RETRIES: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(60)];

/// With `wait` it returns only when the palace has been removed, and otherwise when nothing more is due.
pub fn run(palace: &Palace, coordinator: &Coordinator, wait: bool) {
    let mut failed = Vec::new();
    while let Some(task) = palace.schedule.next(wait) {
        let work = AssertUnwindSafe(|| {
            crate::os::crash::point("background-task");
            coordinator.run(task)
        });
        let outcome = catch_unwind(work).unwrap_or_else(|_| Err(anyhow::anyhow!("it panicked")));
        let what = match task {
            Task::Capture => "copy the queue",
            Task::Mend => "check and mend the palace",
            Task::Purge => "shorten the queue",
            Task::Clear => "remove a retired index",
            Task::Files => "record MemPalace's other files",
            Task::Explain | Task::Compare => "compare the database with the ledger",
            Task::Fold => "fold the queue into the index",
            Task::Erase => "erase what has expired",
            // These serve speed alone.
            Task::Preload(_) | Task::Level | Task::Rest => continue,
        };
        let report = |text| palace.activity().problems.report(Problem::Background(what), text);
        let Err(error) = outcome else {
            failed.retain(|other| *other != task);
            report(None);
            continue;
        };
        tracing::debug!("cannot {what} in {:?}: {error:#}", palace.path());
        let retry = if matches!(error.downcast_ref(), Some(Error::Locked)) {
            RETRIES[0]
        } else if failed.contains(&task) {
            report(Some(format!("the guard cannot {what}: {error:#}")));
            RETRIES[2]
        } else {
            // A palace that is being moved or replaced fails once.
            failed.push(task);
            RETRIES[1]
        };
        match task {
            Task::Capture => palace.schedule_capture(retry),
            Task::Erase => palace.schedule.erase_at(Some(palace.root.host.time() + retry.as_secs().max(2))),
            _ => palace.schedule.set(task, Some(retry)),
        }
    }
}
