//! What palacefs asks of the operating system, apart from FUSE itself.

pub mod crash;
pub mod disk;
pub mod mounts;
pub mod processes;

/// Hands freed memory back to the system. glibc keeps it otherwise, and a rebuild frees a great deal.
#[allow(unsafe_code)]
pub fn release_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` has no preconditions, and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
