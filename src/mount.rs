//! The FUSE front end: the filesystem, and the daemon that serves it. It needs Linux.

#[cfg(mount)]
mod attachment;
#[cfg_attr(not(mount), path = "mount/absent.rs")]
pub mod daemon;
#[cfg(mount)]
mod fence;
#[cfg(mount)]
mod fs;
#[cfg(mount)]
mod host;
#[cfg(mount)]
mod sql_worker;

/// The hidden command that runs [`daemon::serve_sql`]. Process lists show it.
pub const SQL_COMMAND: &str = "helper";
