//! The daemon's end of the control socket.

use std::ffi::OsStr;
use std::io::{self, BufReader};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use super::DaemonEvent;
use crate::guard::PalaceStatus;
use crate::heal::RepairMode;
use crate::mount::control::{self, DaemonStatus, Reply};
use crate::mount::host::Mount;
use crate::mount::request::Request;
use crate::mount::wire;
use crate::os::processes::{Busy, Pid};

/// A client that stops reading is dropped after this long, since work may be waiting to tell it of its progress.
const WRITE_TIME: Duration = Duration::from_secs(5);

pub fn start(listener: UnixListener, mount: Arc<Mount>, orders: Sender<DaemonEvent>) {
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let (mount, orders) = (mount.clone(), orders.clone());
            let started = stream.and_then(|stream| {
                let Some(asker) = owner(&stream)? else { return Ok(()) };
                std::thread::Builder::new().spawn(move || converse(stream, asker, &mount, &orders)).map(drop)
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
    let _ = wire::send(stream, &reply);
}

fn converse(stream: UnixStream, asker: Pid, mount: &Mount, orders: &Sender<DaemonEvent>) -> io::Result<()> {
    let mut input = BufReader::new(&stream);
    let turn = Mutex::new(());
    let events = |event| {
        let _turn = turn.lock();
        if wire::send(&stream, &Reply::<()>::Event(event)).is_err() {
            let _ = stream.shutdown(std::net::Shutdown::Both);
        }
    };
    let find = |palace: &OsStr| mount.guard.palace_at(palace.as_ref());
    let heal_palace =
        |palace: &OsStr, repair, supplied| Ok(find(palace)?.coordinator.heal_palace(asker, repair, &supplied, &events));
    loop {
        match wire::receive(&mut input) {
            Ok(Request::Status) => answer(&stream, Ok(status(mount))),
            Ok(Request::Log { after }) => {
                let entries = mount.guard.root.audit.lock().after(after);
                answer(&stream, Ok(entries));
            }
            Ok(Request::Check { palace, supplied }) => {
                answer(&stream, heal_palace(&palace, RepairMode::Inspect, supplied))
            }
            Ok(Request::Heal { palace, supplied }) => answer(&stream, heal_palace(&palace, RepairMode::Heal, supplied)),
            Ok(Request::Quarantine { palace, segment }) => {
                answer(
                    &stream,
                    find(&palace).and_then(|palace| palace.coordinator.quarantine(asker, segment, &events)),
                );
            }
            Ok(Request::Gc { palace, dry_run }) => {
                answer(&stream, find(&palace).and_then(|palace| palace.coordinator.collect(dry_run)));
            }
            Ok(Request::Level { palace }) => {
                answer(&stream, find(&palace).and_then(|palace| palace.coordinator.level(false)))
            }
            Ok(Request::ReplaceDatabase { palace }) => {
                answer(&stream, find(&palace).and_then(|palace| palace.coordinator.replace_database(&events)));
            }
            Ok(Request::Replicate { palace }) => {
                mount.guard.root.options.location.note_written(palace.as_ref());
                answer(&stream, Ok(()));
            }
            Ok(Request::Location) => answer(&stream, Ok(&mount.guard.root.options.location)),
            Ok(Request::Record { palace, action, verdict, reason }) => {
                mount.guard.root.log(palace, Some(asker), action, verdict, reason);
                answer(&stream, Ok(()));
            }
            Ok(Request::Covered) => answer(&stream, Ok(std::os::fd::AsRawFd::as_raw_fd(&*mount.guard.root.dir))),
            Ok(Request::Unmount) => {
                return orders.send(DaemonEvent::Unmount(stream.try_clone()?)).map_err(io::Error::other);
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                let error = anyhow::anyhow!("the daemon is of another version; unmount and mount again ({error})");
                answer::<()>(&stream, Err(error));
            }
            Err(error) => return Err(error),
        }
    }
}

fn status(mount: &Mount) -> DaemonStatus {
    let mut palaces: Vec<_> = mount.guard.palaces().iter().map(|palace| palace.status()).collect();
    palaces.extend(mount.guard.other_palaces().iter().map(|path| PalaceStatus::at(path, true)));
    let problems = mount.problems.lock().values().flatten().cloned().collect();
    DaemonStatus {
        pid: Pid::own(),
        heal: mount.guard.root.options.heal,
        palaces,
        problems,
        flags: mount.flags.clone(),
        interventions: mount.guard.root.audit.lock().counts().clone(),
    }
}
