//! Named steps at which a test can kill the process. Without the `crash-points` feature they compile to nothing.

/// With `PALACEFS_CRASH_AT=step` or `step:n`, dies as if killed on the first or nth arrival at `step`.
/// With `PALACEFS_PANIC_AT=step`, panics there.
#[cfg(feature = "crash-points")]
pub fn point(step: &str) {
    use std::sync::atomic::{AtomicU32, Ordering};
    static ARRIVALS: AtomicU32 = AtomicU32::new(0);

    assert!(std::env::var("PALACEFS_PANIC_AT").as_deref() != Ok(step), "asked to panic at {step}");
    let Ok(wanted) = std::env::var("PALACEFS_CRASH_AT") else { return };
    let (name, nth) = wanted.split_once(':').unwrap_or((&wanted, "1"));
    if name == step && nth.parse() == Ok(ARRIVALS.fetch_add(1, Ordering::SeqCst) + 1) {
        super::processes::die();
    }
}

#[cfg(not(feature = "crash-points"))]
pub fn point(_step: &str) {}
