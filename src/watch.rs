//! The front end with no mount. It sees changes after they were made, so it keeps Chroma's queue until the ledger has each
//! row, and mends what it cannot prevent.

mod events;
pub mod hazards;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::Context;

use crate::chroma::names::DATABASE;
use crate::chroma::purge::{self, Purger};
use crate::daemon::host::System;
use crate::daemon::scheduler::Scheduler;
use crate::daemon::senders::{self, Senders};
use crate::daemon::server::{self, Order};
use crate::daemon::state::{DaemonState, Setup, in_parallel, settle};
use crate::daemon::{control, outside, preflight};
use crate::guard::{Base, Worker};
use crate::os::{processes, service, socket};
use crate::sqlite::{Database, Direct, Error, Mode, Row, Statement};

/// Watches the palaces below `root` until it is told to stop. `lock` is that directory's.
/// `ready` is called once the palaces have been checked.
pub fn serve(root: &Path, lock: File, setup: Setup, ready: impl FnOnce()) -> anyhow::Result<()> {
    let (orders, inbox) = channel();
    let signals = orders.clone();
    service::prepare(move || drop(signals.send(Order::Signal)))?;
    processes::take_usual_mask();
    let worker = |dir: &Path| Box::new(InProcess(dir.join(DATABASE))) as _;
    let state = DaemonState::new(Base::Watched(root.to_owned()), System { worker, is_worker: |_| false }, setup)?;
    resume(&state, root);
    let palaces = state.guard.palaces();
    preflight::require_usable_state(&state.guard, &palaces)?;
    state.log_predecessor("watch again", "Chroma has kept its queue meanwhile");
    palaces.iter().for_each(|palace| palace.expect_opening());

    let listener = socket::listen(&control::watchers_name(root)).context("cannot open the control socket")?;
    server::start(listener, state.clone(), orders);
    service::tell_ready();
    in_parallel(&palaces, |palace| palace.open());
    events::follow(state.clone());
    outside::watch(state.clone());
    ready();
    let (scheduler, senders) = (Scheduler::start(state.clone(), Box::new(|| false)), Senders::start(state.clone()));

    let first = inbox.recv()?;
    scheduler.without(|| {
        in_parallel(&state.guard.palaces(), settle);
        senders.flush(senders::FLUSH_TIME);
        drop(lock);
        // Those who asked see their connection close when this process ends.
        for order in [first].into_iter().chain(inbox.try_iter()) {
            if let Order::Stop(asker) = order {
                server::answer(&asker, Ok(()));
                std::mem::forget(asker);
            }
        }
    });
    Ok(())
}

/// Goes on with the palaces that a watcher which died had been told of.
fn resume(state: &Arc<DaemonState>, root: &Path) {
    let known = state.guard.root.location().palaces().into_iter();
    state.guard.root.named.lock().extend(known.filter(|palace| palace.starts_with(root) && is_taken_over(palace)));
}

/// Whether a watcher has turned Chroma's purge off in a palace, and has not turned it on again.
pub fn is_taken_over(palace: &Path) -> bool {
    let db = &mut Direct::new(palace.join(DATABASE), Duration::from_secs(5));
    purge::read(db, Mode::Inspect).is_ok_and(|purge| purge == Purger::Watcher)
}

/// A watcher is a client like any other, and needs no process for its SQL.
struct InProcess(PathBuf);

impl Worker for InProcess {
    fn run(&self, timeout: Duration, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        Direct::new(self.0.clone(), timeout).run(mode, batch)
    }

    fn overwrite(&self, timeout: Duration, kept: &str, new: &str) -> Result<(), Error> {
        Direct::new(self.0.clone(), timeout).overwrite(kept, new)
    }
}
