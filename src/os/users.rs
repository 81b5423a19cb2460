//! Accounts.

#[cfg_attr(unix, path = "users/unix.rs")]
#[cfg_attr(windows, path = "users/windows.rs")]
mod system;

pub use system::*;
