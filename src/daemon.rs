//! What a mount and a watcher have in common: the process around the guard, and the way from a command to that process.

pub mod alarm_command;
pub mod background;
pub mod control;
pub mod host;
pub mod outside;
pub mod preflight;
pub mod request;
pub mod scheduler;
pub mod senders;
pub mod server;
pub mod state;
pub mod supervisor;
pub mod wire;
