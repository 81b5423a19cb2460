//! Named steps at which a test can kill or hold up the process. Without the `crash-points` feature they compile to nothing.

/// With `PALACEFS_CRASH_AT=step` or `step:n`, dies as if killed on the first or nth arrival at `step`.
/// With `PALACEFS_PANIC_AT=step`, panics there.
/// With `PALACEFS_PAUSE_IN=dir`, renames `dir/step` to `dir/paused` and waits until that is gone.
#[cfg(feature = "crash-points")]
pub fn point(step: &str) {
    use std::sync::atomic::{AtomicU32, Ordering};
    static ARRIVALS: AtomicU32 = AtomicU32::new(0);

    assert!(std::env::var("PALACEFS_PANIC_AT").as_deref() != Ok(step), "asked to panic at {step}");
    if let Some(dir) = std::env::var_os("PALACEFS_PAUSE_IN").map(std::path::PathBuf::from)
        && super::disk::rename(dir.join(step), dir.join("paused")).is_ok()
    {
        while dir.join("paused").exists() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
    let Ok(wanted) = std::env::var("PALACEFS_CRASH_AT") else { return };
    let (name, nth) = wanted.split_once(':').unwrap_or((&wanted, "1"));
    if name == step && nth.parse() == Ok(ARRIVALS.fetch_add(1, Ordering::SeqCst) + 1) {
        super::processes::die();
    }
}

#[cfg(not(feature = "crash-points"))]
pub fn point(_step: &str) {}
