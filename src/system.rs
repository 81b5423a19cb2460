//! What palacefs asks of the operating system, apart from FUSE itself.

pub mod crash;
pub mod disk;
pub mod memory;
pub mod mounts;
pub mod processes;
pub mod window;
