"""check tells the truth, and changes nothing."""

import os
import pickle
import re
import resource
import shutil
import sqlite3
import struct
import subprocess
import sys

import pytest

from rig import PICKLE, damage, files

ALL = damage.SALVAGEABLE | damage.DESTRUCTIVE | damage.NUMBERING


def stamps(directory):
    return {path: (path.lstat().st_size, path.lstat().st_ctime_ns) for path in [directory, *directory.rglob("*")]}


def bounded():
    resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))


@pytest.mark.parametrize("kind", ALL)
def test_damage_is_named_in_bounded_memory_without_a_change(rig, kind):
    inflict, reason = ALL[kind]
    inflict(rig.seed(), rig.segment())
    before = stamps(rig.palace)
    report = rig.report(exit=1, preexec_fn=bounded)
    assert re.search(reason, "; ".join(report["reasons"])), report
    assert report["drawers"] == 250 and stamps(rig.palace) == before


@pytest.mark.parametrize("mounted", [False, True])
def test_a_healthy_palace_is_counted_and_left_untouched(rig, wal, mounted):
    rig.seed(wal)
    rig.client().delete(10, 20).put(0, 5, version=1).retag(30, 40).close()
    rig.sql("SELECT 1 FROM segments")
    segment = rig.segment() if not wal else next(path for path in rig.palace.iterdir() if path.is_dir())
    for suffix in (".drift-20260101-000000", ".before-upgrade"):
        shutil.copytree(segment, f"{segment}{suffix}")
    (rig.palace / "00000000-0000-0000-0000-000000000001").mkdir()
    for file in segment.iterdir():
        os.utime(file, (0, 0))
    if mounted:
        rig.mount()
    before = stamps(rig.palace)
    (palace,) = rig.json("check")["palaces"]
    (found,) = palace["collections"]
    assert [found[key] for key in ("drawers", "with_vector", "in_index", "in_queue")] == [240, 240, 185, 55]
    assert found["in_ledger"] == (240 if mounted else 0)
    assert sorted(entry["kind"] for entry in palace["directories"]) == ["orphaned", "parked", "quarantined"]
    assert stamps(rig.palace) == before


def test_empty_unflushed_and_emptied_collections_are_healthy(rig):
    rig.client(name="empty").close()
    rig.client(name="unflushed").put(0, 30).close()
    rig.client(name="emptied").put(0, 100).delete(0, 100).close()
    found = rig.json("check")["palaces"][0]["collections"]
    assert {c["name"]: (c["segment_state"], c["with_vector"]) for c in found} == {
        "empty": ("unflushed", 0),
        "unflushed": ("unflushed", 30),
        "emptied": ("healthy", 0),
    }


def test_a_palace_of_chromadb_0_6_is_healthy(rig):
    rig.client("legacy").put(0, 250).delete(0, 10).close()
    assert b"PersistentData" in (rig.segment() / PICKLE).read_bytes()
    assert rig.report()["with_vector"] == 240


def test_a_pickle_is_never_executed(rig):
    class Bomb:
        def __reduce__(self):
            return os.mkdir, (str(rig.home / "executed"),)

    (rig.seed().segment() / PICKLE).write_bytes(pickle.dumps({"id_to_label": Bomb()}, protocol=3))
    assert rig.report(exit=1)["segment_state"] == "damaged"
    rig.mount().unmount()
    assert not (rig.home / "executed").exists()


@pytest.mark.parametrize(
    "make_strange",
    [
        lambda rig: damage.poke(rig.segment() / "header.bin", 0, struct.pack("<I", 2)),
        lambda rig: damage.edit_pickle(rig.segment(), lambda fields: fields.update(shards=2)),
        lambda rig: rig.sql("INSERT INTO migrations VALUES ('metadb', 99, '', '', '')"),
        lambda rig: rig.sql("UPDATE segments SET type = 'urn:chroma:segment/vector/spann' WHERE scope = 'VECTOR'"),
    ],
    ids=["header", "pickle", "schema", "segment type"],
)
def test_an_unknown_format_is_reported_and_passed_through(rig, make_strange):
    make_strange(rig.seed())
    segment, before = rig.segment(), files(rig.palace)
    assert "unknown format" in rig.run("check", exit=2).stdout
    rig.run("heal", exit=2)
    rig.mount()
    rig.sql("SELECT 1 FROM segments")
    assert files(rig.palace) == before
    index = files(segment)
    drift = segment.rename(f"{segment}.drift-1")
    rig.unmount()
    assert files(drift) == index


def too_many_slots(rig):
    slots, segment = (1 << 25) + 1, rig.segment()
    (record,) = struct.unpack_from("<Q", (segment / "header.bin").read_bytes(), 28)
    damage.poke(segment / "header.bin", 12, struct.pack("<QQ", slots, slots))
    for name, size in [("data_level0.bin", record), ("length.bin", 4), ("link_lists.bin", 4)]:
        os.truncate(segment / name, slots * size)


@pytest.mark.parametrize(
    ("exceed", "limit"),
    [
        (too_many_slots, "33554433 slots; palacefs handles 33554432"),
        (lambda rig: rig.sql("UPDATE collections SET dimension = 65537"), "palacefs handles 1 to 65536"),
        (lambda rig: rig.sql("UPDATE collections SET dimension = -1"), "palacefs handles 1 to 65536"),
    ],
    ids=["slots", "dimensions", "negative dimensions"],
)
def test_a_palace_beyond_a_limit_is_refused_by_name_and_left_alone(rig, exceed, limit):
    exceed(rig.seed())
    before = stamps(rig.segment())
    for command in ("check", "heal"):
        assert limit in rig.run(command, exit=2, preexec_fn=bounded).stdout
    assert stamps(rig.segment()) == before


@pytest.mark.parametrize("spoil", [lambda db: db.write_bytes(b"garbage" * 999), lambda db: os.truncate(db, 50_000)])
def test_a_corrupt_database_is_named_and_stays_open_to_repair(rig, spoil):
    database, segment = rig.seed().palace / "chroma.sqlite3", rig.segment()
    good = database.read_bytes()
    spoil(database)
    before = files(rig.palace)
    assert "database is corrupt" in rig.run("check", exit=2).stdout
    rig.mount()
    with pytest.raises(PermissionError):
        segment.rename(f"{segment}.drift-1")
    assert files(rig.palace) == before
    database.write_bytes(good)
    rig.verdict()


def test_a_locked_database_is_named(rig):
    holder = sqlite3.connect(rig.seed().palace / "chroma.sqlite3", isolation_level=None)
    holder.execute("BEGIN EXCLUSIVE")
    assert "locked by another process" in rig.run("check", exit=2).stdout
    holder.close()


def test_an_interrupted_transaction_is_looked_past_and_left_in_place(rig):
    script = """import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1]); db.execute("PRAGMA cache_size = 1"); db.execute("DELETE FROM embedding_metadata")
db.execute("DELETE FROM embeddings"); os._exit(0)"""
    subprocess.run([sys.executable, "-c", script, rig.seed().palace / "chroma.sqlite3"], check=True)
    before = files(rig.palace)
    assert "chroma.sqlite3-journal" in before
    assert rig.report()["drawers"] == 250 and files(rig.palace) == before


def test_no_palace_is_exit_2_with_json_that_says_so(rig):
    assert "no palace at" in rig.json("check", rig.root, exit=2)["error"]
