//! Every kind of damage that has a name, done to one palace: `check` names it, and the guard heals it.

use std::fs::{self, File};
use std::path::PathBuf;

use super::chroma::{Chroma, GEOMETRY, METADATA, SEGMENT, Stage, Write};
use super::world::World;
use crate::chroma::index::Files;
use crate::chroma::names::Part::{self, Data, Header, Length, Links, Pickle};
use crate::chroma::pickle::{Form, IdMap};
use crate::chroma::vector::Space;
use crate::heal::RepairMode;
use crate::heal::report::Status;
use crate::os::file::FileAt;
use crate::os::removal::{Scratch, remove};
use crate::store::audit::Verdict;

/// A name, the damage, and a part of what `check` must say.
type Case = (&'static str, fn(&Chroma), &'static str);

const DIGITS: &[u8; 8] = b"\x11\x11000250";
const POISON: i64 = i64::from_be_bytes(*DIGITS);

/// The files are damaged, and every vector can still be salvaged from them.
const SALVAGEABLE: [Case; 19] = [
    ("pickle torn", |c| resize(c, Pickle, |len| len * 3 / 4), "cut short"),
    ("pickle huge", |c| resize(c, Pickle, |_| 200 << 30), "cut short"),
    ("pickle's dimensionality wrong", |c| edit_ids(c, |ids| ids.dimensionality = Some(7)), "dimensionality"),
    ("pickle's last label low", |c| edit_ids(c, |ids| ids.last_label = 9), "never gave out"),
    ("pickle's maps disagree", drop_one_label, "disagree"),
    ("header garbage", |c| garble(c, Header), "header.bin"),
    ("header missing", |c| remove(&path(c, Header), &Scratch).unwrap(), "header.bin is missing"),
    ("header counts too many", |c| poke(c, Header, 20, &(1u64 << 40).to_le_bytes()), "counts"),
    ("header counts too few", |c| poke(c, Header, 20, &150u64.to_le_bytes()), "slot"),
    ("entry point out of range", |c| poke(c, Header, 56, &5000u32.to_le_bytes()), "starts searches"),
    ("links huge", |c| resize(c, Links, |_| 200 << 30), "link_lists.bin has"),
    ("links empty", |c| resize(c, Links, |_| 0), "link_lists.bin has 0 bytes"),
    ("links a fifo", make_fifo, "not a regular file"),
    ("link size wrong", |c| poke(c, Links, 0, &6_800_000u32.to_le_bytes()), "no level has"),
    ("data huge", |c| resize(c, Data, |_| 200 << 30), "data_level0.bin has"),
    ("neighbour out of range", |c| poke_slots(c, 17..18, 4, &99999u32.to_le_bytes()), "neighbour 99999"),
    ("neighbour count too high", |c| poke_slots(c, 17..18, 0, &[0xff, 0]), "more neighbours"),
    ("neighbours wiped", |c| poke_slots(c, 0..200, 0, &[0; 132]), "no neighbours"),
    ("marked deleted", |c| poke_slots(c, 17..18, 2, &[1]), "no slot of its own"),
];

/// Vectors are gone from the files, so only the ledger has them.
const DESTRUCTIVE: [Case; 8] = [
    ("segment removed", |c| remove(&c.segment(), &Scratch).unwrap(), "no vector"),
    ("pickle missing", |c| remove(&path(c, Pickle), &Scratch).unwrap(), "pickle is missing"),
    ("pickle garbage", |c| garble(c, Pickle), "pickle"),
    ("pickle of other ids", rename_ids, "that the database does not"),
    ("data cut", |c| resize(c, Data, |len| len / 2), "data_level0.bin has"),
    ("lengths cut", |c| resize(c, Length, |len| len / 2), "length.bin has"),
    ("vectors rotted", |c| poke_slots(c, 30..60, 140, &[0; 40]), "30 drawers have a vector that is not theirs"),
    ("vectors not numbers", |c| poke_slots(c, 30..60, 140, &[0xff; 40]), "30 drawers have a vector that is not theirs"),
];

/// The database is damaged, and no vector is gone.
const NUMBERING: [Case; 8] = [
    ("both watermarks poisoned", |c| [SEGMENT, METADATA].iter().for_each(|s| c.set_watermark(s, POISON)), "poisoned"),
    ("vector watermark poisoned", |c| c.set_watermark(SEGMENT, POISON), "vector watermark is poisoned"),
    ("vector watermark too high", |c| c.set_watermark(SEGMENT, 9999), "vector watermark is 9999"),
    ("vector watermark past its index", |c| c.set_watermark(SEGMENT, 240), "40 of 250 drawers have no vector"),
    ("vector watermark a blob", |c| c.set_watermark(SEGMENT, 200u64.to_be_bytes()), "type"),
    ("vector watermark text", |c| c.set_watermark(SEGMENT, "many"), "poisoned"),
    ("metadata watermark too high", |c| c.set_watermark(METADATA, 9999), "metadata watermark is 9999"),
    ("metadata watermark in digits", |c| c.set_watermark(METADATA, DIGITS), "type"),
];

fn path(chroma: &Chroma, part: Part) -> PathBuf {
    chroma.segment().join(part.name())
}

fn open(chroma: &Chroma, part: Part) -> File {
    File::options().write(true).open(path(chroma, part)).unwrap()
}

fn resize(chroma: &Chroma, part: Part, len: fn(u64) -> u64) {
    open(chroma, part).set_len(len(path(chroma, part).metadata().unwrap().len())).unwrap();
}

fn poke(chroma: &Chroma, part: Part, at: u64, bytes: &[u8]) {
    open(chroma, part).write_all_at(bytes, at).unwrap();
}

fn poke_slots(chroma: &Chroma, slots: std::ops::Range<u32>, at: u64, bytes: &[u8]) {
    slots.for_each(|slot| poke(chroma, Data, GEOMETRY.offset(slot) + at, bytes));
}

fn garble(chroma: &Chroma, part: Part) {
    let mut bytes = [0; 5000];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    fs::write(path(chroma, part), bytes).unwrap();
}

fn edit_ids(chroma: &Chroma, edit: fn(&mut IdMap)) {
    let mut ids = IdMap::parse(&fs::read(path(chroma, Pickle)).unwrap()[..]).unwrap();
    edit(&mut ids);
    fs::write(path(chroma, Pickle), ids.encode(Form::Dict)).unwrap();
}

fn rename_ids(chroma: &Chroma) {
    edit_ids(chroma, |ids| ids.labels = ids.labels.drain().map(|(id, n)| (format!("other_{id}").into(), n)).collect());
}

/// Takes the first entry out of `label_to_id`: a number of five bytes, and a string with five before it.
fn drop_one_label(chroma: &Chroma) {
    let mut bytes = fs::read(path(chroma, Pickle)).unwrap();
    let at = bytes.windows(13).position(|window| window == b"label_to_id}(").unwrap() + 13;
    bytes.drain(at..at + 10 + usize::from(bytes[at + 6]));
    fs::write(path(chroma, Pickle), bytes).unwrap();
}

fn make_fifo(chroma: &Chroma) {
    remove(&path(chroma, Links), &Scratch).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(path(chroma, Links)).status().unwrap().success());
}

/// 250 drawers, 199 of them in the index files alone.
fn seeded(case: &str) -> World {
    println!("{case}");
    let mut world = World::new(Space::Cosine);
    (0..200).for_each(|n| world.write(Write::Upsert, n, n));
    world.chroma.persist(Stage::Purge);
    (200..250).for_each(|n| world.write(Write::Upsert, n, n));
    world
}

/// A process loads the palace, adds to it and persists, and the palace is whole with the guard and without it.
fn assert_usable(mut world: World, mut process: super::process::Process) {
    world.load(&mut process);
    (250..400).for_each(|n| world.write(Write::Upsert, n, n));
    let pickle = process.write_graph(&world.chroma, None).unwrap();
    process.write_pickle(&pickle).unwrap();
    world.chroma.finish_persist(Stage::Purge);
    assert_eq!((world.logged(Verdict::Healed), world.logged(Verdict::Absorbed)), (1, 0));
    drop(process);
    world.unmount();
    world.assert_protected();
}

#[test]
fn each_damage_is_named_without_a_change() {
    for (name, inflict, reason) in SALVAGEABLE.iter().chain(&DESTRUCTIVE).chain(&NUMBERING) {
        let world = seeded(name);
        inflict(&world.chroma);
        let fingerprint = || Files::open(&world.chroma.segment()).unwrap().fingerprint().unwrap();
        let (before, report) = (fingerprint(), world.run(RepairMode::Inspect));
        assert!(report.reasons.join("; ").contains(reason), "{:?}", report.reasons);
        assert!(report.status >= Status::Incomplete && report.drawers == 250 && fingerprint() == before);
    }
}

#[test]
fn damage_older_than_the_guard_is_healed_at_mount() {
    for (name, inflict, _) in SALVAGEABLE.iter().chain(&NUMBERING) {
        let mut world = seeded(name);
        inflict(&world.chroma);
        world.mount();
        world.assert_protected();
        let replaced = fs::read_dir(world.chroma.dir().join(".palacefs/replaced")).into_iter().flatten();
        let links = replaced.filter_map(|dir| dir.unwrap().path().join(Links.name()).metadata().ok());
        assert!(links.map(|links| links.len()).sum::<u64>() < 1 << 20, "a runaway link file is kept");
        let process = world.start().unwrap();
        assert_usable(world, process);
    }
}

#[test]
fn damage_through_the_mount_is_healed_before_the_next_load() {
    for (cases, with_database) in [(&SALVAGEABLE[..], false), (&DESTRUCTIVE, false), (&NUMBERING, true)] {
        // A process that has the database open already is held up only for damage to the index.
        let early = cases.iter().filter(|_| !with_database).map(|case| (case, true));
        for ((name, inflict, _), came_before) in cases.iter().map(|case| (case, false)).chain(early) {
            let mut world = seeded(name);
            world.mount();
            let early = came_before.then(|| world.start().unwrap());
            world.interfere(with_database, inflict);
            let process = early.unwrap_or_else(|| world.start().unwrap());
            assert_usable(world, process);
        }
    }
}
