//! The life of a mount: from the checks before it, through serving, to an unmount that leaves nothing pending.

mod preflight;

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::Context;
use fuser::{Config, MountOption, Session, SessionACL};

pub use self::preflight::{clear_dead, require_mountable};
use crate::daemon::server::{self, Order};
use crate::daemon::state::{Setup, in_parallel, settle};
use crate::daemon::{outside, scheduler, senders};
use crate::guard::PalaceGuard;
use crate::mount::fs::{Adapter, BusyPoll};
use crate::mount::host::Mount;
use crate::os::mounts::{Presence, SUBTYPE};
use crate::os::processes::Busy;
use crate::os::{holders, retry, service, socket};

/// Enough that a few slow `fsync` calls leave threads for everyone else.
const THREADS: usize = 8;
/// How often a daemon that was told to stop tries again to unmount.
const STOP_RETRY: Duration = Duration::from_millis(250);

/// How long it waits for replicas once more, after the unmount.
const LAST_FLUSH_TIME: Duration = Duration::from_secs(10);

/// Mounts over `root`, and serves until unmounted. `covered` is that directory, locked.
/// `ready` is called once the mount is up and its palaces have been checked.
pub fn serve(root: &Path, covered: File, setup: Setup, allow_other: bool, ready: impl FnOnce()) -> anyhow::Result<()> {
    require_mountable(root)?;
    let (orders, inbox) = channel();
    let signals = orders.clone();
    service::prepare(move || drop(signals.send(Order::Signal)))?;
    // The kernel has applied each client's own mask.
    nix::sys::stat::umask(nix::sys::stat::Mode::empty());
    let mount = Arc::new(Mount::new(covered, setup)?);
    let palaces = mount.guard.palaces();
    crate::daemon::preflight::require_usable_state(&mount.guard, &palaces)?;
    preflight::require_memory(&palaces)?;
    let databases = preflight::fence(&mount, &palaces)?;
    mount.log_predecessor("mount again", "restart the programs that had the palace open");
    palaces.iter().for_each(|palace| palace.expect_opening());

    let source = format!("{SUBTYPE}@{:032x}", fastrand::u128(..));
    let listener = socket::listen(&source).context("cannot open the control socket")?;
    // fuser leaves its own `Subtype` out when root mounts without fusermount3.
    let subtype = MountOption::CUSTOM(format!("subtype={SUBTYPE}"));
    let mut config = Config::default();
    config.mount_options = vec![MountOption::FSName(source.clone()), subtype, MountOption::DefaultPermissions];
    (config.acl, config.n_threads) = (if allow_other { SessionACL::All } else { SessionACL::Owner }, Some(THREADS));
    let busy_poll = Arc::new(BusyPoll::default());
    let session = Session::new(Adapter::new(mount.clone(), busy_poll.clone())?, root, &config)
        .map_err(|error| preflight::explain(error, root, allow_other))?;
    busy_poll.watch(&session)?;
    mount.attachment.attach(Presence::of(mount.guard.root.dir(), &source)?);
    let ended = orders.clone();
    std::thread::spawn(move || ended.send(Order::Ended(session.run())));

    // Someone may have opened a file between the first look and the mount.
    if let Err(error) = preflight::require_no_bypass(root, &palaces, &databases) {
        detach(root, UnmountMode::Lazy)?;
        return Err(error);
    }
    server::start(listener, mount.state.clone(), orders);
    // The gates are shut, so systemd need not wait for a long heal.
    service::tell_ready();
    in_parallel(&palaces, |palace| palace.open());
    outside::watch(mount.state.clone());
    ready();
    let attachment = mount.attachment.clone();
    let scheduler = scheduler::Scheduler::start(mount.state.clone(), Box::new(move || attachment.is_detached()));
    let (senders, is_sending) = (senders::Senders::start(mount.state.clone()), std::cell::Cell::new(true));
    let unmount = |mount| scheduler.without(|| unmount(mount, &|| is_sending.set(senders.flush(senders::FLUSH_TIME))));

    // Those who asked for the unmount see their connection close when this process ends.
    let (mut askers, mut stopping) = (Vec::new(), false);
    loop {
        let Ok(order) = inbox.recv_timeout(if stopping { STOP_RETRY } else { Duration::MAX }) else {
            // The work after the end sees to whatever was written meanwhile.
            stopping = !mount.attachment.is_detached()
                && undisturbed(&mount.guard.palaces(), &|| detach(&mount.guard.root.path(), UnmountMode::Orderly))
                    .is_err();
            continue;
        };
        match order {
            Order::Signal => {
                let outcome = unmount(&mount)
                    .inspect_err(|error| tracing::error!("it will be unmounted once it is free: {error:#}"));
                stopping = outcome.is_err();
            }
            Order::Stop(asker) => match unmount(&mount) {
                Ok(()) => askers.push(asker),
                failure => server::answer(&asker, failure),
            },
            Order::Ended(outcome) => {
                // Whatever slipped in after the last look, or was left by an unmount that the daemon had no part in.
                mount.attachment.end();
                let palaces = mount.guard.palaces();
                scheduler.without(|| in_parallel(&palaces, settle));
                undisturbed(&palaces, &|| {
                    mount.attachment.fences.lower();
                    senders.flush(if is_sending.get() { LAST_FLUSH_TIME } else { Duration::ZERO })
                });
                askers.iter().for_each(|asker| server::answer(asker, Ok(())));
                std::mem::forget(askers);
                return outcome.context("the connection to the kernel failed");
            }
        }
    }
}

/// The SQL worker's whole life.
pub fn serve_sql() -> anyhow::Result<()> {
    Ok(super::sql_worker::child::serve()?)
}

/// Never lazily: a client of a detached mount and one of the bare files would not see each other's locks.
fn unmount(mount: &Mount, flush: &dyn Fn()) -> anyhow::Result<()> {
    let root = &mount.guard.root.path();
    if mount.attachment.is_detached() {
        return Ok(());
    }
    let palaces = mount.guard.palaces();
    in_parallel(&palaces, settle);
    flush();
    let mut outcome = Ok(());
    // A process that has just ended can take a moment to let go.
    let attempt = || {
        outcome = undisturbed(&palaces, &|| detach(root, UnmountMode::Orderly));
        outcome.is_ok()
    };
    if retry(&[20, 100, 400], attempt) {
        return outcome;
    }
    let mut holders = holders::holders(root, &[])?;
    holders.retain(|holder| !super::sql_worker::is_worker(holder.process.pid));
    let (root, described) = (root.display(), holders::describe(&holders));
    outcome.map_err(|error| match &holders[..] {
        [] => Busy(format!("cannot unmount {root}: {error:#}")).into(),
        _ => Busy(format!("{root} is in use; stop these processes and try again:{described}")).into(),
    })
}

fn undisturbed<T>(palaces: &[Arc<PalaceGuard>], work: &dyn Fn() -> T) -> T {
    match palaces {
        [] => work(),
        [first, rest @ ..] => first.coordinator.undisturbed(|| undisturbed(rest, work)),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UnmountMode {
    Orderly,
    Lazy,
}

pub fn detach(root: &Path, mode: UnmountMode) -> anyhow::Result<()> {
    use nix::mount::{MntFlags, umount2};
    match umount2(root, if mode == UnmountMode::Lazy { MntFlags::MNT_DETACH } else { MntFlags::empty() }) {
        Err(nix::Error::EPERM) => {
            let mut worker = Command::new("fusermount3");
            worker.arg(if mode == UnmountMode::Lazy { "-uz" } else { "-u" }).arg("--").arg(root).stdin(Stdio::null());
            let output = worker.output().context("cannot run fusermount3; install the fuse3 package")?;
            anyhow::ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
            Ok(())
        }
        outcome => Ok(outcome?),
    }
}
