//! The daemon's end of the control socket.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufReader};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use super::control::{DaemonStatus, Reply};
use super::request::Request;
use super::state::DaemonState;
use super::wire;
use crate::guard::{PalaceGuard, PalaceStatus};
use crate::heal::RepairMode;
use crate::os::processes::{self, Busy, Pid};
use crate::os::socket::prelude::*;
use crate::os::socket::{self, Listener, Peer, Stream};
use crate::os::users::User;
use crate::sqlite::Error;

/// A client that stops reading is dropped after this long, since work may be waiting to tell it of its progress.
const WRITE_TIME: Duration = Duration::from_secs(5);

/// What a daemon's main thread waits for.
pub enum Order {
    Signal,
    /// From a command, which waits for the outcome.
    Stop(Stream),
    /// The kernel has ended a mount's connection.
    Ended(io::Result<()>),
}

pub fn start(listener: Listener, state: Arc<DaemonState>, orders: Sender<Order>) {
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let (state, orders) = (state.clone(), orders.clone());
            let started = stream.and_then(|stream| {
                let Some(asker) = owner(&stream)? else { return Ok(()) };
                std::thread::Builder::new().spawn(move || converse(stream, asker, &state, &orders)).map(drop)
            });
            if started.is_err() {
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    });
}

/// The process at the other end, unless it is a stranger's, which is told so before anything is read from it.
fn owner(stream: &Stream) -> io::Result<Option<Pid>> {
    let (peer, own) = (Peer::of(stream)?, User::own());
    socket::limit(stream, Stream::set_send_timeout, Some(WRITE_TIME))?;
    let welcome = peer.is_trusted();
    answer(
        stream,
        if welcome { Ok(()) } else { Err(anyhow::anyhow!("it belongs to user {own}; run the command as that user")) },
    );
    Ok(welcome.then_some(peer.pid))
}

pub fn answer<T: Serialize>(stream: &Stream, outcome: anyhow::Result<T>) {
    let reply = match outcome {
        Ok(value) => Reply::Done(value),
        Err(error) if error.is::<Busy>() => Reply::Busy(format!("{error:#}")),
        Err(error) => Reply::Failed(format!("{error:#}")),
    };
    let _ = wire::send(stream, &reply);
}

fn converse(stream: Stream, asker: Pid, state: &DaemonState, orders: &Sender<Order>) -> io::Result<()> {
    let mut input = BufReader::new(&stream);
    let is_reading = Mutex::new(true);
    let events = |event| {
        let mut is_reading = is_reading.lock();
        *is_reading = *is_reading && wire::send(&stream, &Reply::<()>::Event(event)).is_ok();
    };
    let find = |palace: &OsStr| state.guard.palace_at(palace.as_ref());
    let heal_palace =
        |palace: &OsStr, repair, supplied| Ok(find(palace)?.coordinator.heal_palace(asker, repair, &supplied, &events));
    while *is_reading.lock() {
        match wire::receive(&mut input) {
            Ok(Request::Status) => answer(&stream, Ok(status(state))),
            Ok(Request::Log { after }) => {
                let entries = state.guard.root.audit.lock().after(after);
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
                state.guard.root.options.location.note_written(palace.as_ref());
                answer(&stream, Ok(()));
            }
            Ok(Request::Location) => answer(&stream, Ok(&state.guard.root.options.location)),
            Ok(Request::Record { palace, action, verdict, reason }) => {
                state.guard.root.log(palace, Some(asker), action, verdict, reason);
                answer(&stream, Ok(()));
            }
            Ok(Request::Covered) => {
                let covered = state.guard.root.covered().ok_or_else(|| anyhow::anyhow!("it is no mount"));
                answer(&stream, covered.map(|dir| processes::number_of(dir)));
            }
            Ok(Request::Protect { palace }) => answer(&stream, Ok(protect(state, palace))),
            Ok(Request::Stop) => return orders.send(Order::Stop(stream)).map_err(io::Error::other),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                let error = anyhow::anyhow!("the daemon is of another version; stop it and start it again ({error})");
                answer::<()>(&stream, Err(error));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Returns a sentence for each palace in use that is not protected.
fn protect(state: &DaemonState, palace: Option<OsString>) -> Vec<String> {
    state.guard.root.named.lock().extend(palace.map(Into::into));
    state.guard.look_again();
    let problem = |palace: Arc<PalaceGuard>| {
        // A large batch of Chroma's can keep the database locked for a minute.
        let mut attempts = std::iter::repeat_with(|| palace.coordinator.protect()).take(10).enumerate();
        let is_locked = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Error::Locked));
        let (_, outcome) = attempts.find(|(n, outcome)| *n == 9 || !outcome.as_ref().is_err_and(is_locked))?;
        outcome.err().map(|error| format!("{} is not fully protected: {error:#}", palace.path().display()))
    };
    let others = state.guard.other_palaces().into_iter();
    let others = others.map(|palace| format!("{} is no palace of Chroma, and gets snapshots alone", palace.display()));
    let in_use = state.guard.palaces().into_iter().filter(|palace| palace.is_in_use());
    in_use.filter_map(problem).chain(others).chain(overlooked(state)).collect()
}

fn overlooked(state: &DaemonState) -> impl Iterator<Item = String> {
    state.guard.overlooked().into_iter().map(|palace| {
        let command = format!("palacefs watch {}", processes::shell_word(&palace.to_string_lossy()));
        format!("{} is not protected, since MemPalace is not set to use it; run `{command}`", palace.display())
    })
}

fn status(state: &DaemonState) -> DaemonStatus {
    state.guard.look_again();
    let mut palaces: Vec<_> = state.guard.palaces().iter().map(|palace| palace.status()).collect();
    palaces.extend(state.guard.other_palaces().iter().map(|path| PalaceStatus::at(path, true)));
    let mut problems = Vec::from_iter(overlooked(state));
    problems.extend(state.problems.lock().values().flatten().cloned());
    DaemonStatus {
        pid: Pid::own(),
        heal: state.guard.root.options.heal,
        palaces,
        problems,
        flags: state.flags.clone(),
        reason: state.reason.clone(),
        interventions: state.guard.root.audit.lock().counts().clone(),
    }
}
