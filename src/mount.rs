//! The FUSE front end: the filesystem, the daemon that serves it, and the way to that daemon. It needs Linux.

#[cfg(mount)]
mod attachment;
#[cfg_attr(not(mount), path = "mount/no_control.rs")]
pub mod control;
#[cfg(mount)]
pub mod daemon;
#[cfg(mount)]
mod fence;
#[cfg(mount)]
mod fs;
#[cfg(mount)]
mod host;
pub mod request;
#[cfg(mount)]
pub mod sql_worker;
pub mod wire;
