//! The socket between the command line and a daemon: one request, then replies.
//!
//! It is an abstract socket with a random name, which the mount table carries as the mount's source. So it needs no
//! file, cannot be left behind or claimed in advance, and is found from any environment. Each end checks that the other
//! is the same user, or root.

use std::io::{self, BufReader};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use anyhow::{Context, bail};
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::request::Request;
use super::wire::{receive, send};
use crate::guard::PalaceStatus;
use crate::heal::Event;
use crate::os::mounts::Mount;
use crate::os::processes::{Busy, Pid};
use crate::store::audit::Counts;

/// A daemon greets at once, whatever else it is doing.
const GREETING_TIME: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub enum Reply<T> {
    Event(Event),
    Done(T),
    Failed(String),
    /// Processes stand in the way.
    Busy(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DaemonStatus {
    pub pid: Pid,
    pub heal: bool,
    pub palaces: Vec<PalaceStatus>,
    pub interventions: Counts,
    /// What has failed that is no one palace's.
    #[serde(default)]
    pub problems: Vec<String>,
    /// Its settings, each as a flag of `mount`.
    #[serde(default)]
    pub flags: Vec<String>,
}

pub fn address(source: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(source)
}

pub fn peer(stream: &UnixStream) -> io::Result<UnixCredentials> {
    Ok(getsockopt(stream, sockopt::PeerCredentials)?)
}

/// Whether the mount's daemon is gone, so that every use of the mount fails.
pub fn is_dead(mount: &Mount) -> bool {
    address(&mount.source).and_then(|address| UnixStream::connect_addr(&address)).is_err()
        && matches!(nix::sys::statvfs::statvfs(&mount.point), Err(nix::Error::ENOTCONN | nix::Error::ECONNABORTED))
}

pub struct Client(BufReader<UnixStream>);

impl Client {
    pub fn connect(mount: &Mount) -> anyhow::Result<Self> {
        let point = mount.point.display();
        let stream = match UnixStream::connect_addr(&address(&mount.source)?) {
            Err(_) if is_dead(mount) => {
                bail!("the daemon of {point} has died; run `palacefs mount` to replace its mount")
            }
            outcome => outcome.with_context(|| format!("cannot reach the daemon of {point}"))?,
        };
        let (theirs, ours) = (peer(&stream)?.uid(), nix::unistd::geteuid());
        if theirs != ours.as_raw() && theirs != 0 && !ours.is_root() {
            bail!("{point} was mounted by user {theirs}; run the command as that user");
        }
        stream.set_read_timeout(Some(GREETING_TIME))?;
        let mut client = Self(BufReader::new(stream));
        client.wait::<()>(&|_| {}).with_context(|| format!("the daemon of {point} does not answer"))?;
        client.0.get_ref().set_read_timeout(None)?;
        Ok(client)
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request, events: &dyn Fn(Event)) -> anyhow::Result<T> {
        send(self.0.get_ref(), request)?;
        self.wait(events)
    }

    fn wait<T: DeserializeOwned>(&mut self, events: &dyn Fn(Event)) -> anyhow::Result<T> {
        loop {
            match receive(&mut self.0).context("the daemon broke off")? {
                Reply::Event(event) => events(event),
                Reply::Done(value) => return Ok(value),
                Reply::Failed(reason) => bail!(reason),
                Reply::Busy(reason) => return Err(Busy(reason).into()),
            }
        }
    }

    /// The directory under the mount, where the snapshot store is.
    pub fn covered(&mut self) -> anyhow::Result<std::fs::File> {
        let (descriptor, daemon): (i32, _) = (self.ask(&Request::Covered, &|_| {})?, peer(self.0.get_ref())?.pid());
        std::fs::File::open(format!("/proc/{daemon}/fd/{descriptor}"))
            .context("cannot reach under the mount; run the command where the daemon runs")
    }

    /// Whether opening this palace's database now would mean waiting for the guard.
    pub fn is_gated(&mut self, palace: &std::path::Path) -> bool {
        let is_it = |other: &PalaceStatus| other.gated && other.path == palace.to_string_lossy();
        self.ask::<DaemonStatus>(&Request::Status, &|_| {}).is_ok_and(|status| status.palaces.iter().any(is_it))
    }

    /// Returns once the daemon has closed the connection, which after an unmount it does by exiting.
    pub fn await_end(mut self) {
        let _ = io::copy(&mut self.0, &mut io::sink());
    }
}
