//! palacefs: a FUSE filesystem under MemPalace that keeps every memory's vector recoverable.
//!
//! Dependencies point one way: `cli`, `daemon`, `fs`, `guard`, `heal` and `snapshot`, then `graph`, `helper`,
//! `ledger` and `state`, then `chroma`, `sqlite` and `system`.
//! `docs/architecture.md` says how they work together. There is no library: the commands, their
//! exit codes and their JSON are the whole interface.

mod chroma;
mod cli;
#[cfg(feature = "mount")]
mod control;
#[cfg(feature = "mount")]
mod daemon;
#[cfg(feature = "mount")]
mod fs;
mod graph;
#[cfg(feature = "mount")]
mod guard;
mod heal;
#[cfg(feature = "mount")]
mod helper;
mod ledger;
mod mempalace;
mod snapshot;
mod sqlite;
mod state;
mod system;

fn main() -> std::process::ExitCode {
    cli::main()
}

/// The settings of every property test: the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(2026), failure_persistence: None, ..Config::default() }
}
