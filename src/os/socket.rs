//! Sockets between this machine's processes, known by a name that is in no directory.

use std::io;

use interprocess::local_socket::{GenericNamespaced, ListenerOptions, ToNsName};
pub use interprocess::local_socket::{Listener, Stream, prelude};
use prelude::*;

use super::processes::Pid;

pub fn listen(name: &str) -> io::Result<Listener> {
    ListenerOptions::new().name(name.to_ns_name::<GenericNamespaced>()?).create_sync()
}

pub fn connect(name: &str) -> io::Result<Stream> {
    Stream::connect(name.to_ns_name::<GenericNamespaced>()?)
}

/// The process at the other end.
pub struct Peer {
    pub pid: Pid,
    pub user: u32,
}

impl Peer {
    /// Not by `peer_creds`, which fails for a process in another pid namespace.
    #[cfg(target_os = "linux")]
    pub fn of(Stream::UdSocket(stream): &Stream) -> io::Result<Self> {
        let credentials = nix::sys::socket::getsockopt(stream.inner(), nix::sys::socket::sockopt::PeerCredentials)?;
        Ok(Self { pid: Pid(credentials.pid().cast_unsigned()), user: credentials.uid() })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn of(stream: &Stream) -> io::Result<Self> {
        let credentials = stream.peer_creds()?;
        let pid = credentials.pid().map_or(Pid::UNKNOWN, |pid| Pid(pid.cast_unsigned()));
        Ok(Self { pid, user: credentials.euid().ok_or(io::ErrorKind::Unsupported)? })
    }

    /// Whether it is this process's user, or root.
    pub fn is_trusted(&self) -> bool {
        self.user == super::processes::own_user() || self.user == 0
    }
}
