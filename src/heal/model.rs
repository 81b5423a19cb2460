//! Random writes, persists, kills and damage, against a map of what the palace was told to hold.

mod chroma;
mod damage;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use self::chroma::{Chroma, Stage, Write};
use super::report::Status;
use super::*;
use crate::chroma::names::DATABASE;
use crate::sqlite::Direct;

const SEEDS: u64 = 4;
const STEPS: u64 = 200;
const DRAWERS: u64 = 60;

fn run(chroma: &Chroma, repair: RepairMode) -> PalaceReport {
    let (dir, writer) = (chroma.dir(), &WriterLock::default());
    let (db, state) = (&mut Direct::new(dir.join(DATABASE), Duration::ZERO), State::of(dir).unwrap());
    heal_palace(&mut PalaceContext { dir, name: dir, db, state, writer, events: &|_| {} }, repair, &Supplied::default())
}

/// Each drawer's vector, by the seed that it was made from.
type Model = BTreeMap<u64, u64>;

fn write(chroma: &Chroma, model: &mut Model, random: &mut Rng) {
    let drawer = random.u64(..DRAWERS);
    // Few for each drawer, so that a write often brings back an earlier vector.
    let seed = drawer * 3 + random.u64(..3);
    let write = random.choice([Write::Add, Write::Update, Write::Upsert, Write::Upsert, Write::Retag, Write::Delete]);
    match (write.unwrap(), model.contains_key(&drawer)) {
        (Write::Add, false) | (Write::Update, true) | (Write::Upsert, _) => model.insert(drawer, seed),
        (Write::Delete, _) => model.remove(&drawer),
        _ => None,
    };
    chroma.write(write.unwrap(), drawer, seed);
}

/// Damage to a value's lowest bits cannot be told from rounding, and changes no search.
fn is_whole(chroma: &Chroma, model: &Model) -> bool {
    let Some(held) = chroma.load() else { return false };
    let is_right = |(&drawer, &seed): (&u64, &u64)| {
        let close = |(held, right): (&f32, f32)| (held - right).abs() < 1e-4;
        held.get(&chroma::id(drawer)).is_some_and(|held| held.iter().zip(chroma::vector(seed)).all(close))
    };
    held.len() == model.len() && model.iter().all(is_right)
}

/// Returns how often the damage cost Chroma a vector.
fn play(seed: u64) -> usize {
    let (mut random, chroma, mut model) = (Rng::with_seed(seed), Chroma::create(), Model::new());
    let (mut old_indexes, mut harmful) = (Vec::new(), 0);
    for step in 0..STEPS {
        match random.u8(..10) {
            0..5 => (0..random.u8(1..12)).for_each(|_| write(&chroma, &mut model, &mut random)),
            5..7 => {
                // As under a mount, the ledger has the rows before the persist that purges them.
                run(&chroma, RepairMode::Record);
                old_indexes.push(chroma.index_files());
                let stage = random.choice([Stage::Files, Stage::Watermark, Stage::Purge, Stage::Purge]).unwrap();
                chroma.persist(stage);
                if stage == Stage::Files {
                    // Chroma would replay rows over an index that has them, and apply an update that it once ignored.
                    run(&chroma, RepairMode::Heal);
                }
            }
            _ => {
                run(&chroma, RepairMode::Record);
                let damage = damage::inflict(&chroma, &old_indexes, &mut random);
                let at = format!("seed {seed}, step {step}, after {damage}");
                let (before, whole) = (chroma.index_files(), is_whole(&chroma, &model));
                let found = run(&chroma, RepairMode::Inspect);
                assert!(whole || found.status != Status::Healthy, "{at}: called healthy");
                assert!(chroma.index_files() == before, "{at}: an inspection changed the index");
                harmful += usize::from(!whole);

                run(&chroma, RepairMode::Heal);
                let healed = run(&chroma, RepairMode::Inspect);
                assert!(is_whole(&chroma, &model), "{at}: not healed; {}", serde_json::json!(found));
                assert_eq!(healed.status, Status::Healthy, "{at}: {}", serde_json::json!(healed));
                assert_eq!(healed.collections[0].in_ledger, model.len(), "{at}: the ledger is not whole");
            }
        }
        assert!(is_whole(&chroma, &model), "seed {seed}, step {step}: Chroma has other vectors");
    }
    harmful
}

#[test]
fn any_one_damage_is_noticed_and_healed_at_any_point_of_a_history() {
    let seeds = std::env::var("MODEL_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    let harmful: usize = (0..seeds).map(play).sum();
    assert!(harmful as u64 > 20 * seeds, "only {harmful} cases of damage did any harm");
}
