//! What a process does in order to run for long, and by itself.

#[cfg_attr(unix, path = "service/unix.rs")]
#[cfg_attr(windows, path = "service/windows.rs")]
mod system;

pub use system::*;

/// The label of the launchd agent.
pub const AGENT: &str = "palacefs";
