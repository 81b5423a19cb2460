//! What palacefs asks of the operating system, apart from FUSE itself.

pub mod crash;
pub mod disk;
pub mod mounts;
pub mod processes;
pub mod window;

/// glibc's allocator gives each thread an arena, fills it with fresh pages, and cannot be made to hand all of it back.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Hands freed memory back to the system. The allocator does that by itself only while it is being used.
pub fn release_memory() {
    mimalloc::collect(true);
}

/// For the daemon, which works in bursts and calls [`release_memory`] when it rests. Until then it reuses what it has
/// freed. It takes no huge pages, since a few live bytes would keep each of them in memory.
#[cfg(feature = "mount")]
pub fn allocate_for_bursts() {
    use mimalloc::sys::{mi_option_arena_purge_min_size, mi_option_purge_delay};
    let _ = nix::sys::prctl::set_thp_disable(true);
    mimalloc::option_set(mi_option_arena_purge_min_size, 64);
    mimalloc::option_set(mi_option_purge_delay, 10_000);
}
