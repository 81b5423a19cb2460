//! Fuzz targets for the parsers that palacefs has written itself. `tests/fuzz` runs them under libFuzzer, and the unit
//! tests run them on seeded mutations.
//!
//! A target may refuse any input. It must not panic, hang or run out of memory, and what it accepts must be usable.

mod index;
mod ledger;
mod replica;
mod snapshot;

use std::path::Path;

struct Target {
    name: &'static str,
    /// Valid inputs, as palacefs writes them.
    seeds: fn(&Path) -> anyhow::Result<Vec<Vec<u8>>>,
    /// Has an empty directory to itself. Returns whether the input was accepted.
    run: fn(&Path, &[u8]) -> anyhow::Result<bool>,
}

const TARGETS: [Target; 6] =
    [index::PICKLE, index::FILES, ledger::LEDGER, snapshot::MANIFEST, replica::MANIFEST, replica::OBJECTS];

impl Target {
    fn seeds(&self) -> anyhow::Result<Vec<Vec<u8>>> {
        (self.seeds)(tempfile::tempdir()?.path())
    }

    fn accepts(&self, input: &[u8]) -> anyhow::Result<bool> {
        fastrand::seed(1);
        (self.run)(tempfile::tempdir()?.path(), input)
    }
}

#[cfg(feature = "fuzz")]
mod engine {
    use std::sync::LazyLock;

    use super::{TARGETS, Target};

    /// It is named by the working directory, which gets its seeds.
    static TARGET: LazyLock<&Target> = LazyLock::new(|| {
        let dir = std::env::current_dir().expect("a working directory");
        let target = TARGETS.iter().find(|target| dir.ends_with(target.name)).expect("a target of that name");
        for (n, seed) in target.seeds().expect("seeds").iter().enumerate() {
            std::fs::write(format!("corpus/seed-{n}"), seed).expect("a directory for them");
        }
        target
    });

    libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |input: &[u8]| {
        TARGET.accepts(input).expect("an input that is refused, or is usable");
    });
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::TestRunner;

    use super::*;

    #[test]
    fn each_parser_accepts_its_seeds_and_survives_their_mutations() {
        for target in TARGETS {
            let seeds = target.seeds().unwrap();
            assert!(seeds.iter().all(|seed| target.accepts(seed).unwrap()), "{}", target.name);
            let byte = prop_oneof![any::<u8>(), Just(0), Just(0xff), b'0'..=b'9'];
            let edits = prop::collection::vec((any::<Index>(), prop::collection::vec(byte, 0..9), 0..8u8), 1..4);
            let outcome =
                TestRunner::new(crate::seeded()).run(&(prop::sample::select(seeds), edits), |(mut input, edits)| {
                    for (at, bytes, how) in edits {
                        let at = at.index(input.len() + 1);
                        let replaced = if how == 0 { 3 } else { bytes.len() };
                        input.splice(at..input.len().min(at + replaced), bytes);
                    }
                    target.accepts(&input).map(drop).map_err(|error| TestCaseError::fail(format!("{error:#}")))
                });
            outcome.unwrap_or_else(|error| panic!("{}: {error}", target.name));
        }
    }
}
