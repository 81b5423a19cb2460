//! Sockets between this machine's processes, known by a name alone: abstract sockets on Linux, named pipes on Windows,
//! and files in `/tmp` on macOS.

use std::io;
use std::time::Duration;

use interprocess::local_socket::{GenericNamespaced, ListenerOptions, ToNsName};
pub use interprocess::local_socket::{Listener, Stream, prelude};
use prelude::*;

use super::processes::Pid;
use super::users::User;

/// The caller has the lock that goes with the name, so a file that has it is a dead process's.
pub fn listen(name: &str) -> io::Result<Listener> {
    ListenerOptions::new()
        .name(name.to_ns_name::<GenericNamespaced>()?)
        .try_overwrite(cfg!(target_os = "macos"))
        .create_sync()
}

pub fn connect(name: &str) -> io::Result<Stream> {
    Stream::connect(name.to_ns_name::<GenericNamespaced>()?)
}

/// Sets a time limit by [`Stream::set_recv_timeout`] or its twin. A named pipe has none.
pub fn limit(
    stream: &Stream,
    set: fn(&Stream, Option<Duration>) -> io::Result<()>,
    time: Option<Duration>,
) -> io::Result<()> {
    if cfg!(windows) { Ok(()) } else { set(stream, time) }
}

/// The process at the other end.
pub struct Peer {
    pub pid: Pid,
    pub user: User,
}

impl Peer {
    /// Not by `peer_creds`, which fails for a process in another pid namespace.
    #[cfg(target_os = "linux")]
    pub fn of(Stream::UdSocket(stream): &Stream) -> io::Result<Self> {
        let credentials = nix::sys::socket::getsockopt(stream.inner(), nix::sys::socket::sockopt::PeerCredentials)?;
        Ok(Self { pid: Pid(credentials.pid().cast_unsigned()), user: User(credentials.uid()) })
    }

    #[cfg(target_os = "macos")]
    pub fn of(stream: &Stream) -> io::Result<Self> {
        let credentials = stream.peer_creds()?;
        let pid = credentials.pid().map_or(Pid::UNKNOWN, |pid| Pid(pid.cast_unsigned()));
        Ok(Self { pid, user: User(credentials.euid().ok_or(io::ErrorKind::Unsupported)?) })
    }

    #[cfg(windows)]
    pub fn of(stream: &Stream) -> io::Result<Self> {
        let pid = stream.peer_creds()?.pid().ok_or(io::ErrorKind::Unsupported)?;
        Ok(Self { pid: Pid(pid), user: User::of(pid)? })
    }

    /// Whether it is this process's user, or root.
    pub fn is_trusted(&self) -> bool {
        self.user == User::own() || self.user.is_root()
    }
}
