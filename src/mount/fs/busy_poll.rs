//! Keeps a thread awake for a moment after it has answered.
//!
//! A persist is thousands of small writes, and a commit dozens of calls, each made as soon as the last is answered.
//! Waking a thread that has gone to sleep on another core costs several times what serving the request does.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const MOMENT: Duration = Duration::from_micros(100);

#[derive(Default)]
pub struct BusyPoll {
    device: OnceLock<OwnedFd>,
    taken: AtomicBool,
}

impl BusyPoll {
    /// With one core, the client could not run meanwhile.
    pub fn watch(&self, device: impl AsFd) -> std::io::Result<()> {
        if std::thread::available_parallelism()?.get() > 1 {
            let _ = self.device.set(device.as_fd().try_clone_to_owned()?);
        }
        Ok(())
    }

    /// Returns when the next request is there, or after a moment. Only one thread waits at a time.
    pub fn await_next(&self) {
        let Some(device) = self.device.get().filter(|_| !self.taken.swap(true, Ordering::Relaxed)) else { return };
        let until = Instant::now() + MOMENT;
        while poll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(0)
            && Instant::now() < until
        {
            std::thread::yield_now();
        }
        self.taken.store(false, Ordering::Relaxed);
    }
}
