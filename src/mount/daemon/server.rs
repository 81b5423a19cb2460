//! The daemon's end of the control socket.

use std::io::{self, BufReader};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use super::DaemonEvent;
use crate::guard::Guard;
use crate::guard::PalaceStatus;
use crate::heal::RepairMode;
use crate::mount::control::{self, DaemonStatus, Reply};
use crate::mount::request::Request;
use crate::os::processes::{Busy, Pid};

/// A client that stops reading is dropped after this long, since work may be waiting to tell it of its progress.
const WRITE_TIME: Duration = Duration::from_secs(5);

pub fn start(listener: UnixListener, guard: Arc<Guard>, orders: Sender<DaemonEvent>) {
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let (guard, orders) = (guard.clone(), orders.clone());
            let started = stream.and_then(|stream| {
                let Some(asker) = owner(&stream)? else { return Ok(()) };
                std::thread::Builder::new().spawn(move || converse(stream, asker, &guard, &orders)).map(drop)
            });
            if started.is_err() {
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    });
}

/// The process at the other end, unless it is a stranger's, which is told so before anything is read from it.
fn owner(stream: &UnixStream) -> io::Result<Option<Pid>> {
    let (peer, own) = (control::peer(stream)?, nix::unistd::geteuid().as_raw());
    stream.set_write_timeout(Some(WRITE_TIME))?;
    let welcome = peer.uid() == own || peer.uid() == 0;
    answer(
        stream,
        if welcome { Ok(()) } else { Err(anyhow::anyhow!("it belongs to user {own}; run the command as that user")) },
    );
    Ok(welcome.then_some(Pid(peer.pid().cast_unsigned())))
}

pub fn answer<T: Serialize>(stream: &UnixStream, outcome: anyhow::Result<T>) {
    let reply = match outcome {
        Ok(value) => Reply::Done(value),
        Err(error) if error.is::<Busy>() => Reply::Busy(format!("{error:#}")),
        Err(error) => Reply::Failed(format!("{error:#}")),
    };
    let _ = control::send(stream, &reply);
}

fn converse(stream: UnixStream, asker: Pid, guard: &Guard, orders: &Sender<DaemonEvent>) -> io::Result<()> {
    let mut input = BufReader::new(&stream);
    let turn = Mutex::new(());
    let events = |event| {
        let _turn = turn.lock();
        if control::send(&stream, &Reply::<()>::Event(event)).is_err() {
            let _ = stream.shutdown(std::net::Shutdown::Both);
        }
    };
    let heal_palace = |palace: &std::ffi::OsStr, repair, supplied| {
        Ok(guard.palace_at(palace.as_ref())?.heal_palace(asker, repair, &supplied, &events))
    };
    loop {
        match control::receive(&mut input) {
            Ok(Request::Status) => answer(&stream, Ok(status(guard))),
            Ok(Request::Log { after }) => {
                let entries = guard.mount.audit.lock().after(after);
                answer(&stream, Ok(entries));
            }
            Ok(Request::Check { palace, supplied }) => {
                answer(&stream, heal_palace(&palace, RepairMode::Inspect, supplied))
            }
            Ok(Request::Heal { palace, supplied }) => answer(&stream, heal_palace(&palace, RepairMode::Heal, supplied)),
            Ok(Request::Quarantine { palace, segment }) => {
                answer(
                    &stream,
                    guard.palace_at(palace.as_ref()).and_then(|palace| palace.quarantine(asker, segment, &events)),
                );
            }
            Ok(Request::Gc { palace, dry_run }) => {
                answer(&stream, guard.palace_at(palace.as_ref()).and_then(|palace| palace.collect(dry_run)));
            }
            Ok(Request::Record { palace, action, verdict, reason }) => {
                guard.mount.log(palace, Some(asker), action, verdict, reason);
                answer(&stream, Ok(()));
            }
            Ok(Request::Covered) => answer(&stream, Ok(std::os::fd::AsRawFd::as_raw_fd(&*guard.mount.covered))),
            Ok(Request::Unmount) => {
                return orders.send(DaemonEvent::Unmount(stream.try_clone()?)).map_err(io::Error::other);
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                answer::<()>(
                    &stream,
                    Err(anyhow::anyhow!("the daemon is of another version; unmount and mount again ({error})")),
                );
            }
            Err(error) => return Err(error),
        }
    }
}

fn status(guard: &Guard) -> DaemonStatus {
    let mut palaces: Vec<_> = guard.palaces().iter().map(|palace| palace.status()).collect();
    let other = |path: &std::path::PathBuf| PalaceStatus {
        path: path.to_string_lossy().into_owned(),
        in_use: true,
        ..Default::default()
    };
    palaces.extend(guard.other_palaces().iter().map(other));
    let problems = guard.mount.problems.lock().values().flatten().cloned().collect();
    DaemonStatus {
        pid: Pid::own(),
        heal: guard.mount.options.heal,
        palaces,
        problems,
        flags: guard.mount.options.flags.clone(),
        interventions: guard.mount.audit.lock().counts().clone(),
    }
}
