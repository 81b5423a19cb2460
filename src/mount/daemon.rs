//! The life of a mount: from the checks before it, through serving, to an unmount that leaves nothing pending.

pub mod alarm_command;
pub mod background;
mod outside;
pub mod preflight;
pub mod scheduler;
pub mod senders;
mod server;
pub mod supervisor;

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use anyhow::Context;
use fuser::{Config, MountOption, Session, SessionACL};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};

use crate::guard::PalaceGuard;
use crate::mount::control;
use crate::mount::fs::{Adapter, BusyPoll};
pub use crate::mount::host::Mount;
use crate::os::mounts::{Presence, SUBTYPE};
use crate::os::processes::Busy;
use crate::os::{disk, holders, retry};
use crate::store::audit::Verdict;

/// Enough that a few slow `fsync` calls leave threads for everyone else.
const THREADS: usize = 8;
/// How often a daemon that was told to stop tries again to unmount.
const STOP_RETRY: Duration = Duration::from_millis(250);

/// How long it waits for replicas before it unmounts, and afterwards. Together they are within the unit's time to stop.
const FLUSH_TIMES: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(10)];

/// What the main thread waits for.
enum DaemonEvent {
    Signal,
    /// From `palacefs unmount`, which waits for the outcome.
    Unmount(std::os::unix::net::UnixStream),
    /// The kernel has ended the connection.
    Ended(std::io::Result<()>),
}

/// Mounts over `root`, and serves until unmounted. `mount` has the locked descriptor of that directory.
/// `predecessor` is how the daemon before it ended, if that one died. `schedule` has the flags for its snapshots.
/// `ready` is called once the mount is up and its palaces have been checked.
pub fn serve(
    root: &Path,
    mount: Arc<Mount>,
    allow_other: bool,
    schedule: Vec<String>,
    predecessor: Option<String>,
    ready: impl FnOnce(),
) -> anyhow::Result<()> {
    let (orders, inbox) = channel();
    prepare_process(orders.clone())?;
    let palaces = mount.guard.palaces();
    report_panics(mount.clone());
    preflight::require_usable_state(&mount, &palaces)?;
    preflight::require_memory(&palaces)?;
    let databases = preflight::fence(&mount, &palaces)?;
    if let Some(end) = predecessor {
        let reason = format!("the daemon before this one died ({end}); restart the programs that had the palace open");
        mount.guard.root.log(
            root.to_string_lossy().into_owned(),
            None,
            "mount again".into(),
            Verdict::Reported,
            reason,
        );
    }
    palaces.iter().for_each(|palace| palace.expect_opening());

    let source = format!("{SUBTYPE}@{:032x}", fastrand::u128(..));
    let listener = UnixListener::bind_addr(&control::address(&source)?).context("cannot open the control socket")?;
    // fuser leaves its own `Subtype` out when root mounts without fusermount3.
    let subtype = MountOption::CUSTOM(format!("subtype={SUBTYPE}"));
    let mut config = Config::default();
    config.mount_options = vec![MountOption::FSName(source.clone()), subtype, MountOption::DefaultPermissions];
    (config.acl, config.n_threads) = (if allow_other { SessionACL::All } else { SessionACL::Owner }, Some(THREADS));
    let busy_poll = Arc::new(BusyPoll::default());
    let session = Session::new(Adapter::new(mount.clone(), busy_poll.clone())?, root, &config)
        .map_err(|error| preflight::explain(error, root, allow_other))?;
    busy_poll.watch(&session)?;
    mount.attachment.attach(Presence::of(disk::path_of(&mount.guard.root.dir), &source)?);
    let ended = orders.clone();
    std::thread::spawn(move || ended.send(DaemonEvent::Ended(session.run())));

    // Someone may have opened a file between the first look and the mount.
    if let Err(error) = preflight::require_no_bypass(root, &palaces, &databases) {
        detach(root, UnmountMode::Lazy)?;
        return Err(error);
    }
    server::start(listener, mount.clone(), orders);
    // The gates are shut, so systemd need not wait for a long heal.
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    in_parallel(&palaces, |palace| palace.open());
    outside::watch(mount.clone());
    ready();
    let scheduler = scheduler::Scheduler::start(mount.clone(), schedule);
    let (senders, is_sending) = (senders::Senders::start(mount.clone()), std::cell::Cell::new(true));
    let unmount = |mount| scheduler.without(|| unmount(mount, &|| is_sending.set(senders.flush(FLUSH_TIMES[0]))));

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
            DaemonEvent::Signal => {
                let outcome = unmount(&mount)
                    .inspect_err(|error| tracing::error!("it will be unmounted once it is free: {error:#}"));
                stopping = outcome.is_err();
            }
            DaemonEvent::Unmount(asker) => match unmount(&mount) {
                Ok(()) => askers.push(asker),
                failure => server::answer(&asker, failure),
            },
            DaemonEvent::Ended(outcome) => {
                // Whatever slipped in after the last look, or was left by an unmount that the daemon had no part in.
                mount.attachment.end();
                let palaces = mount.guard.palaces();
                scheduler.without(|| in_parallel(&palaces, settle));
                undisturbed(&palaces, &|| {
                    mount.attachment.fences.lower();
                    senders.flush(if is_sending.get() { FLUSH_TIMES[1] } else { Duration::ZERO })
                });
                askers.iter().for_each(|asker| server::answer(asker, Ok(())));
                std::mem::forget(askers);
                return outcome.context("the connection to the kernel failed");
            }
        }
    }
}

/// A thread that has died leaves some work undone for good, which `status` must say.
fn report_panics(mount: Arc<Mount>) {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        let problem = format!("a thread of the daemon has failed ({panic}); unmount and mount again");
        if let Some(mut problems) = mount.problems.try_lock_for(Duration::from_secs(1)) {
            problems.insert("panic", vec![problem]);
        }
    }));
}

fn prepare_process(orders: Sender<DaemonEvent>) -> anyhow::Result<()> {
    crate::os::memory::expect_bursts();
    // The kernel has applied each client's own mask.
    nix::sys::stat::umask(nix::sys::stat::Mode::empty());
    std::env::set_current_dir("/")?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    // Blocked before any other thread starts, so that all inherit the mask. A file-size limit then shows as an error.
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    (signals | Signal::SIGXFSZ).thread_block()?;
    std::thread::spawn(move || while signals.wait().is_ok() && orders.send(DaemonEvent::Signal).is_ok() {});
    Ok(())
}

fn in_parallel(palaces: &[Arc<PalaceGuard>], work: impl Fn(&Arc<PalaceGuard>) + Sync) {
    std::thread::scope(|scope| {
        let threads: Vec<_> = palaces.iter().map(|palace| scope.spawn(|| work(palace))).collect();
        // A panic has been reported, and must not take the other palaces down.
        threads.into_iter().for_each(|thread| drop(thread.join()));
    });
}

fn settle(palace: &Arc<PalaceGuard>) {
    if let Err(error) = palace.settle() {
        tracing::warn!(
            "{:?} is left as it is; `palacefs heal` or the next mount will see to it: {error:#}",
            palace.path()
        );
    }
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
