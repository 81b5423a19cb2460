//! The allocator, and how the daemon keeps its memory small while it is idle.

/// glibc's allocator gives each thread an arena, fills it with fresh pages, and cannot be made to hand all of it back.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Hands freed memory back to the system. The allocator does that by itself only while it is being used.
pub fn release() {
    mimalloc::collect(true);
}

/// For the daemon, which works in bursts and calls [`release`] when it rests. Until then it reuses what it has
/// freed. It takes no huge pages, since a few live bytes would keep each of them in memory.
pub fn expect_bursts() {
    use mimalloc::sys::{mi_option_arena_purge_min_size, mi_option_purge_delay};
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_thp_disable(true);
    mimalloc::option_set(mi_option_arena_purge_min_size, 64);
    mimalloc::option_set(mi_option_purge_delay, 10_000);
}
