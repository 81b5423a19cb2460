//! Random writes, persists, kills, renames and damage, against a map of what the palace was told to hold.
//!
//! It needs no mount and no Python. `MODEL_SEEDS` plays more histories, and a failure prints its seed and its steps.

mod chroma;
mod damage;
mod host;
mod matrix;
mod process;
mod world;

use std::io::ErrorKind;
use std::sync::atomic::Ordering;
use std::time::Duration;

use fastrand::Rng;

use self::chroma::{IndexFiles, METADATA, SEGMENT, Stage};
use self::damage::Target;
use self::process::Slip;
use self::world::{GRACE, World};
use super::seals::LONG_QUEUE;
use crate::chroma::vector::Space;
use crate::heal::RepairMode;
use crate::heal::report::Status;
use crate::store::audit::Verdict;

struct Game {
    world: World,
    random: Rng,
    old_indexes: Vec<IndexFiles>,
    /// How often damage cost Chroma a vector.
    harmful: u64,
}

/// Plays `steps` steps of each of `seeds` histories. Returns the games.
fn play(seeds: u64, steps: u64, begin: fn(&mut World), step: fn(&mut Game)) -> Vec<Game> {
    let game = |seed: u64| {
        let world = World::new([Space::L2, Space::Cosine, Space::Ip][seed as usize % 3]);
        let mut game = Game { world, random: Rng::with_seed(seed), old_indexes: Vec::new(), harmful: 0 };
        begin(&mut game.world);
        for number in 0..steps {
            print!("\nseed {seed}, step {number}: ");
            step(&mut game);
            assert!(game.world.is_whole(), "a Chroma on bare disk would hold other vectors");
        }
        game
    };
    (0..std::env::var("MODEL_SEEDS").map_or(seeds, |seeds| seeds.parse().unwrap())).map(game).collect()
}

impl Game {
    fn damage(&mut self, target: Target) {
        let Self { world, random, old_indexes, .. } = self;
        let done = world.interfere(target == Target::Database, |on| damage::inflict(on, target, old_indexes, random));
        print!("{done}; ");
        self.harmful += u64::from(!world.is_whole());
    }

    /// One accident to a palace that has no guard, and whose ledger is up to date.
    fn damage_unguarded(&mut self) {
        let targets = [Target::Index, Target::Index, Target::Index, Target::Database, Target::Ledger];
        let target = self.random.choice(targets).unwrap();
        self.damage(target);
        let (world, before) = (&self.world, self.world.chroma.index_files());
        assert!(world.is_whole() || world.run(RepairMode::Inspect).status != Status::Healthy, "it is called healthy");
        assert!(world.chroma.index_files() == before, "an inspection changed the index");
    }

    /// How far a persist gets once its files are written.
    fn stage(&mut self) -> Stage {
        self.old_indexes.push(self.world.chroma.index_files());
        self.random.choice([Stage::Files, Stage::Watermark, Stage::Purge, Stage::Purge, Stage::Purge]).unwrap()
    }

    fn step_unguarded(&mut self) {
        match self.random.u8(..10) {
            0..5 => self.world.write_randomly(self.random.usize(1..12), &mut self.random),
            5..7 => {
                self.world.run(RepairMode::Record);
                let stage = self.stage();
                self.world.chroma.persist(stage);
                if stage == Stage::Files {
                    // Chroma would replay rows over an index that has them, and apply an update that it once ignored.
                    self.world.run(RepairMode::Heal);
                }
            }
            _ => {
                self.world.run(RepairMode::Record);
                self.damage_unguarded();
                self.world.run(RepairMode::Heal);
                self.world.assert_protected();
            }
        }
    }

    /// Moves a process that has loaded the index to the end of the list, starting one if need be.
    fn choose_process(&mut self, prefer_new: bool) {
        let world = &mut self.world;
        let mut process = match world.processes.len() {
            count @ 1.. if !prefer_new => world.processes.remove(self.random.usize(..count)),
            _ => world.start().unwrap(),
        };
        if !process.has_loaded() {
            world.load(&mut process);
        }
        world.processes.push(process);
        world.processes.drain(..world.processes.len().saturating_sub(3));
    }

    fn write(&mut self, count: usize) {
        self.choose_process(false);
        self.world.write_randomly(count, &mut self.random);
        self.world.processes.last_mut().unwrap().catch_up(&self.world.chroma);
    }

    fn persist(&mut self, has_accidents: bool) {
        let count = self.random.usize(1..5);
        self.write(count);
        let (mut process, stage) = (self.world.processes.pop().unwrap(), self.stage());
        let (world, accident) = (&mut self.world, if has_accidents { self.random.u8(..14) } else { u8::MAX });
        let slip = [Slip::SkipsRecord, Slip::AltersVector].get(usize::from(accident)).copied();
        print!("a persist, with accident {accident}; ");
        let Some(pickle) = process.write_graph(&world.chroma, slip) else { return };
        match accident {
            2 => return,
            3 => world.host.killed.lock().push(process.caller.thread),
            4 => world.host.locked.store(true, Ordering::Relaxed),
            _ => {}
        }
        let outcome = process.write_pickle(&pickle);
        world.host.locked.store(false, Ordering::Relaxed);
        assert_eq!(outcome.is_err(), matches!(accident, 3 | 4), "{outcome:?}");
        if outcome.is_ok() {
            world.chroma.finish_persist(if world.has_ignored_update { Stage::Purge } else { stage });
            world.has_ignored_update = false;
            world.assert_protected();
        }
        if accident == 4 || (outcome.is_ok() && stage == Stage::Purge) {
            world.processes.push(process);
        }
    }

    /// MemPalace or a person sets the segment aside, which is refused unless it is damaged.
    fn rename(&mut self, after_damage: bool) {
        let (world, mark) = (&mut self.world, if self.random.bool() { "drift" } else { "aside" });
        let (name, is_locked) = (world.name_aside(mark), self.random.u8(..3) == 0);
        print!("a rename to {name}; ");
        if !world.chroma.segment().exists() {
            return;
        }
        let is_sound = world.chroma.index_at(&world.chroma.segment()).is_some();
        world.host.locked.store(is_locked, Ordering::Relaxed);
        let Ok(()) = world.rename(SEGMENT, &name) else {
            assert!(is_sound, "a damaged index is held in place");
            return world.host.locked.store(false, Ordering::Relaxed);
        };
        assert!(after_damage, "a healthy index was set aside");
        if is_locked {
            assert_eq!(world.start().err().map(|error| error.kind()), Some(ErrorKind::ResourceBusy));
            world.host.locked.store(false, Ordering::Relaxed);
            if self.random.bool() {
                world.crash();
                world.mount();
            }
        } else if mark == "aside" {
            assert_eq!(world.chroma.watermark(SEGMENT), Some(0), "the watermark has outlived its index");
            world.rename(&name, &format!("{name}.drift-1")).expect_err("a parked backup was quarantined");
        }
    }

    fn step_guarded(&mut self) {
        match self.random.u16(..400) {
            0..130 => {
                let count = self.random.usize(1..12);
                self.write(count);
            }
            130..230 => self.persist(true),
            230..255 => self.choose_process(true),
            255..265 => {
                let early = self.world.start().unwrap();
                self.world.processes.push(early);
            }
            265..280 => self.rename(false),
            280..335 => {
                let target = if self.random.u8(..4) == 0 { Target::Database } else { Target::Index };
                if target == Target::Database {
                    // A process that has only opened the database passes no gate for a change to it.
                    self.world.processes.retain(|process| process.has_loaded());
                }
                self.damage(target);
                if target == Target::Index && self.random.bool() {
                    self.rename(true);
                }
                if self.random.bool() { self.persist(false) } else { self.choose_process(true) }
            }
            335..360 => {
                let seconds = self.random.choice([1, 70, 2 * GRACE.as_secs()]).unwrap();
                print!("{seconds} seconds pass; ");
                self.world.pass_time(Duration::from_secs(seconds));
                self.world.assert_protected();
            }
            360..399 => self.restart(),
            _ => {
                print!("a long queue; ");
                self.write(LONG_QUEUE as usize);
                [1, 70].into_iter().for_each(|seconds| self.world.pass_time(Duration::from_secs(seconds)));
                assert_eq!(self.world.chroma.watermark(SEGMENT), self.world.chroma.watermark(METADATA), "no fold");
            }
        }
    }

    /// The guard is killed or unmounted, and the palace is used or damaged before it is back.
    fn restart(&mut self) {
        print!("a restart; ");
        if self.random.bool() {
            self.world.unmount();
            self.world.assert_protected();
            self.damage_unguarded();
        } else {
            self.world.crash();
            self.world.write_randomly(self.random.usize(..5), &mut self.random);
            if self.random.bool() {
                self.world.chroma.persist(Stage::Purge);
            }
        }
        self.world.mount();
        self.world.assert_protected();
    }
}

#[test]
fn heal_notices_and_mends_any_one_damage_at_any_point_of_a_history() {
    for game in play(4, 200, |_| {}, Game::step_unguarded) {
        assert!(game.harmful > 15, "only {} cases of damage did any harm", game.harmful);
    }
}

#[test]
fn the_guard_loses_nothing_in_any_history() {
    for Game { world, harmful, .. } in play(6, 500, World::mount, Game::step_guarded) {
        let counts = [Verdict::Refused, Verdict::Allowed, Verdict::Absorbed, Verdict::Healed].map(|v| world.logged(v));
        assert!(harmful > 15 && counts.iter().all(|count| *count > 3), "too little happened: {harmful}, {counts:?}");
    }
}
