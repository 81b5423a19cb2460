//! The socket between the command line and a daemon: one request, then replies.
//!
//! It needs no file, so it cannot be left behind, and is found from any environment. A mount's has a random name, which the
//! mount table carries as its source. A watcher's is named after its directory. Each end checks who the other is.

use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::request::Request;
use super::wire::{receive, send};
use crate::guard::PalaceStatus;
use crate::heal::Event;
use crate::os::disk::Access;
use crate::os::processes::{Busy, Pid};
use crate::os::socket::prelude::*;
use crate::os::socket::{self, Peer, Stream};
use crate::os::users::User;
use crate::os::{mounts, retry};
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
    /// Why it is no mount, if one was tried.
    #[serde(default)]
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrontEnd {
    Mount,
    Watcher,
}

impl FrontEnd {
    /// What its directory is said to be.
    pub fn state(self) -> &'static str {
        if self == Self::Mount { "mounted" } else { "watched" }
    }

    pub fn started(self) -> &'static str {
        if self == Self::Mount { "mounted" } else { "watching" }
    }

    /// The command that ends it.
    pub fn stop(self) -> &'static str {
        if self == Self::Mount { "unmount" } else { "unwatch" }
    }
}

/// A guard, as other processes find it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Running {
    pub root: PathBuf,
    pub front_end: FrontEnd,
    socket: String,
}

pub fn watchers_name(root: &Path) -> String {
    format!("palacefs-watch-{}", &blake3::hash(root.as_os_str().as_encoded_bytes()).to_hex()[..32])
}

/// The guard at or above `path`, which must be absolute and free of symlinks.
pub fn find(path: &Path) -> Option<Running> {
    if let Some(mount) = mounts::guarding(path) {
        return Some(Running { root: mount.point, front_end: FrontEnd::Mount, socket: mount.source });
    }
    // Anyone can take such a name, so it counts only in the hands of someone who could change the palace anyway.
    let is_watched = |dir: &&Path| {
        let peer = socket::connect(&watchers_name(dir)).and_then(|stream| Peer::of(&stream));
        peer.is_ok_and(|peer| peer.is_trusted() || dir.metadata().is_ok_and(|meta| Access::of(&meta).is_of(&peer.user)))
    };
    let root = path.ancestors().find(is_watched)?;
    Some(Running { root: root.to_owned(), front_end: FrontEnd::Watcher, socket: watchers_name(root) })
}

impl Running {
    /// Whether it is a mount whose daemon is gone, so that every use of it fails.
    pub fn is_dead(&self) -> bool {
        socket::connect(&self.socket).is_err() && mounts::is_disconnected(&self.root)
    }

    pub fn connect(&self) -> anyhow::Result<Client> {
        let point = self.root.display();
        let stream = match socket::connect(&self.socket) {
            Err(_) if self.is_dead() => {
                bail!("the daemon of {point} has died; run `palacefs mount` to replace its mount")
            }
            outcome => outcome.with_context(|| format!("cannot reach the daemon of {point}"))?,
        };
        let peer = Peer::of(&stream)?;
        if !peer.is_trusted() && !User::own().is_root() {
            bail!("{point} was {} by user {}; run the command as that user", self.front_end.state(), peer.user);
        }
        socket::limit(&stream, Stream::set_recv_timeout, Some(GREETING_TIME))?;
        let mut client = Client(BufReader::new(stream));
        client.wait::<()>(&|_| {}).with_context(|| format!("the daemon of {point} does not answer"))?;
        socket::limit(client.0.get_ref(), Stream::set_recv_timeout, None)?;
        Ok(client)
    }

    pub fn status(&self) -> anyhow::Result<DaemonStatus> {
        self.connect()?.ask(&Request::Status, &|_| {})
    }

    /// Returns once its process has ended.
    pub fn stop(&self) -> anyhow::Result<()> {
        let mut daemon = self.connect()?;
        daemon.ask::<()>(&Request::Stop, &|_| {})?;
        daemon.await_end();
        // The system closes its files one by one, and the socket by which it is found can be the last.
        retry(&[5; 400], || socket::connect(&self.socket).is_err());
        Ok(())
    }
}

pub struct Client(BufReader<Stream>);

impl Client {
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
        let (descriptor, daemon) = (self.ask(&Request::Covered, &|_| {})?, Peer::of(self.0.get_ref())?.pid);
        daemon.open_file(descriptor).context("cannot reach under the mount; run the command where the daemon runs")
    }

    /// Whether opening this palace's database now would mean waiting for the guard.
    pub fn is_gated(&mut self, palace: &std::path::Path) -> bool {
        let is_it = |other: &PalaceStatus| other.gated && other.path == palace.to_string_lossy();
        self.ask::<DaemonStatus>(&Request::Status, &|_| {}).is_ok_and(|status| status.palaces.iter().any(is_it))
    }

    /// Returns once the daemon has closed the connection, which after a stop it does by exiting.
    pub fn await_end(mut self) {
        let _ = io::copy(&mut self.0, &mut io::sink());
    }
}
