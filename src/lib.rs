//! palacefs: a guard under MemPalace that keeps every memory recoverable.
//!
//! The commands, their exit codes and their JSON are the interface. This library offers only [`main`].
//! `docs/architecture.md` says how the modules work together.

// Much of what the lower layers offer has the mount as its only user.
#![cfg_attr(not(mount), allow(dead_code, unused_imports))]

mod chroma;
mod cli;
mod daemon;
#[cfg(any(test, feature = "fuzz"))]
mod fuzzing;
mod guard;
mod heal;
mod history;
mod index;
mod ledger;
mod mempalace;
mod mount;
mod os;
mod replica;
mod snapshot;
mod sqlite;
mod store;
mod watch;

pub use cli::main;

/// The settings of every property test: the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(2026), failure_persistence: None, ..Config::default() }
}
