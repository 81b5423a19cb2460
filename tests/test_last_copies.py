"""Nothing is deleted because nothing refers to it."""

import contextlib
import os
import shutil
import sqlite3
import time

import pytest

from rig import PICKLE, damage, failing, files, until

READS = "read,pread64,readv,preadv,preadv2"


def fresh_database(rig):
    rig.client(palace=str(rig.home / "other"), live={}).put(5000, 5020).close()
    shutil.copy(rig.home / "other/chroma.sqlite3", rig.palace)


ACCIDENTS = {
    "emptied": lambda rig: os.truncate(rig.palace / "chroma.sqlite3", 0),
    "replaced": fresh_database,
    "no segment": lambda rig: rig.sql("DELETE FROM segments WHERE scope = 'VECTOR'"),
    "no drawers": lambda rig: rig.sql("DELETE FROM embeddings"),
}


def outlast_the_grace(rig):
    """Erasure runs at each unmount, and goes by whole seconds."""
    rig.mount("--grace", "0s").unmount()
    time.sleep(1.1)
    rig.mount("--grace", "0s").unmount()


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_gc_keeps_the_only_index_of_a_damaged_database(rig, accident):
    segment = rig.seed().segment()
    drift = shutil.copytree(segment, f"{segment}.drift-20260101-000000")
    before = files(segment)
    ACCIDENTS[accident](rig)
    assert rig.json("gc", rig.palace)["freed_bytes"] == 0
    assert files(segment) == files(rig.palace / drift) == before


def test_gc_keeps_a_dropped_collection_and_counts_what_only_it_has(rig):
    rig.seed().client(name="dropped", live={}).put(200, 300).call("drop")
    rig.close_clients()
    (fate,) = rig.json("gc")["directories"]
    assert fate["kept"].startswith("50 of its vectors have no other copy")


@pytest.mark.parametrize("command", ["gc", "heal"])
def test_a_data_file_without_its_header_is_no_stub(rig, command):
    segment = rig.seed().segment()
    data = (segment / "data_level0.bin").read_bytes()
    for name in ("header.bin", "link_lists.bin", PICKLE):
        (segment / name).unlink()
    if command == "gc":
        segment.rename(f"{segment}.drift-20260101-000000")
    rig.run(command, exit=None)
    assert data in [path.read_bytes() for path in rig.palace.rglob("data_level0.bin")]


def test_a_database_overwritten_through_sqlite_is_not_taken_for_a_drop(rig):
    rig.seed().run("heal")
    ledger, paths = rig.ledger().read_bytes(), (rig.home / "other/chroma.sqlite3", rig.palace / "chroma.sqlite3")
    rig.mount("--grace", "0s").client(palace=str(rig.home / "other"), live={}).put(5000, 5300).close()
    with contextlib.closing(sqlite3.connect(paths[0])) as other, contextlib.closing(sqlite3.connect(paths[1])) as own:
        other.backup(own)
    rig.unmount()
    shutil.rmtree(rig.root / ".palacefs/alarms", ignore_errors=True)
    outlast_the_grace(rig)
    assert ledger in [path.read_bytes() for path in rig.ledgers()]


def test_gc_takes_a_recorded_change_or_deletion_for_proof(rig):
    segment = rig.seed().segment()
    shutil.copytree(segment, f"{segment}.drift-20260101-000000")
    rig.mount().client().put(0, 30, version=1).delete(30, 60).put(250, 450).close()
    assert [fate["kept"] for fate in rig.json("gc")["directories"]] == [None]
    rig.verdict()


@pytest.mark.parametrize("mounted", [False, True])
@pytest.mark.parametrize("accident", ACCIDENTS)
def test_the_ledger_outlives_the_grace_when_its_drawers_went_unseen(rig, accident, mounted):
    segment = rig.seed().segment()
    database = (rig.palace / "chroma.sqlite3").read_bytes()
    rig.mount()
    if not mounted:
        rig.unmount()
    ACCIDENTS[accident](rig)
    if mounted:
        rig.unmount()
    # Without any alarm to hold things up.
    shutil.rmtree(rig.root / ".palacefs/alarms", ignore_errors=True)
    shutil.rmtree(rig.palace / ".palacefs/seals")
    outlast_the_grace(rig)
    if accident == "emptied":
        assert rig.sql("SELECT count(*) FROM embeddings") == [(250,)]
    rig.run("uninstall", exit=int(accident != "emptied"))
    (rig.palace / "chroma.sqlite3").write_bytes(database)
    shutil.rmtree(segment, ignore_errors=True)
    shutil.rmtree(rig.palace / ".palacefs/replaced", ignore_errors=True)
    rig.run("heal")
    rig.verdict()


def test_an_alarm_holds_up_erasure_until_it_is_acknowledged(rig):
    rig.seed().mount().run("snapshot", "create")
    rig.client().call("drop")
    rig.close_clients()
    rig.unmount()
    outlast_the_grace(rig)
    assert len(rig.ledgers()) == 1
    rig.run("acknowledge")
    outlast_the_grace(rig)
    assert rig.ledgers() == []


def test_a_replaced_index_stays_while_it_is_the_only_copy_and_goes_when_it_is_not(rig):
    database = rig.seed().palace / "chroma.sqlite3"
    whole = database.read_bytes()
    rig.sql("DELETE FROM embeddings WHERE id <= 150")
    outlast_the_grace(rig)
    database.write_bytes(whole)
    assert rig.report("heal")["recoverable"] == {"salvage": 150}
    outlast_the_grace(rig)
    assert os.listdir(rig.palace / ".palacefs/replaced") == []
    rig.verdict()


@pytest.mark.parametrize("name", ["", "ledger", "replaced", "seals", "spare", "../../.palacefs/blocks"])
def test_a_link_in_its_own_directory_is_refused_at_the_start_and_never_followed(rig, name):
    rig.seed().mount().run("snapshot", "create")
    rig.unmount()
    link, elsewhere = (rig.palace / ".palacefs" / name).resolve(), rig.home / "other disk"
    link.mkdir(exist_ok=True)
    link.rename(elsewhere)
    link.symlink_to(elsewhere)
    (elsewhere / "notes.txt").write_text("irreplaceable")
    before = files(elsewhere)
    assert f"{link.name} is a symlink" in rig.run("mount", exit=2).stderr
    assert "is a symlink" in rig.run(*(["snapshot", "create"] if "blocks" in name else ["heal"]), exit=2).stderr
    assert files(elsewhere) == before


def test_files_that_palacefs_did_not_make_stay_in_its_directories(rig):
    rig.seed().mount().unmount()
    strays = [rig.palace / ".palacefs" / name / "notes.txt" for name in ("ledger", "replaced", "seals", "spare")]
    for stray in strays:
        stray.parent.mkdir(exist_ok=True)
        stray.touch()
    outlast_the_grace(rig)
    assert all(stray.exists() for stray in strays)


@pytest.mark.parametrize("ledger", [False, True])
def test_a_wrong_dimension_in_the_catalogue_is_named_and_not_believed(rig, ledger):
    rig.seed()
    if ledger:
        rig.mount().unmount()
    rig.sql("UPDATE collections SET dimension = 768")
    before = files(rig.palace), ledger and rig.ledger().read_bytes()
    for command in ("check", "heal"):
        assert "768 dimensions, and its vectors have 24" in rig.run(command, exit=1).stdout
    assert "768 dimensions" in rig.mount().problems()
    rig.unmount()
    assert (files(rig.palace), ledger and rig.ledger().read_bytes()) == before
    rig.sql("UPDATE collections SET dimension = 24")
    rig.verdict()


def test_a_wrong_space_in_the_catalogue_removes_no_vector(rig):
    rig.seed(space="l2")
    change = "UPDATE collections SET schema_str = replace(schema_str, ?, ?)"
    rig.sql(change, '"l2"', '"cosine"')
    assert len(rig.report("heal", exit=1)["lost"]) == 199
    rig.sql(change, '"cosine"', '"l2"')
    rig.run("heal")
    rig.verdict()


@pytest.mark.parametrize("name", ["header.bin", "data_level0.bin", "link_lists.bin", "index_metadata.pickle", "ledger"])
@pytest.mark.parametrize("calls", [READS, "openat"])
def test_heal_does_without_a_file_that_cannot_be_read(rig, name, calls):
    rig.seed().run("heal")
    bad = rig.ledger() if name == "ledger" else rig.segment() / name
    inode = bad.stat().st_ino
    rig.run("heal", under=failing(calls, "EIO", [bad]))
    assert bad.stat().st_ino != inode
    rig.verdict()


def test_heal_changes_nothing_when_the_only_copy_cannot_be_read(rig):
    before, data = files(rig.seed().palace), rig.segment() / "data_level0.bin"
    assert "199 vectors have no other" in rig.run("heal", exit=2, under=failing(READS, "EIO", [data])).stderr
    assert files(rig.palace) == before


def test_a_persist_that_has_the_only_copy_is_not_dropped(rig):
    """The queue is emptied while the guard is stopped, so the ledger never sees these rows."""
    writer = rig.seed().mount().client().put(250, 300)
    rig.run("quarantine", rig.segment())
    ledger_free = "DELETE FROM embeddings_queue WHERE seq_id < (SELECT max(seq_id) FROM embeddings_queue)"
    rig.sql(f"CREATE TRIGGER purge AFTER UPDATE ON embeddings BEGIN {ledger_free}; END")
    writer.put(0, 20, version=1)
    rig.sql("DROP TRIGGER purge")
    writer.put(300, 500)
    rig.verdict()


def test_a_damaged_ledger_is_kept_until_the_grace_has_passed(rig):
    rig.seed().run("heal")
    damage.poke(rig.ledger(), 9000, bytes(3000))
    damaged = rig.ledger().read_bytes()
    rig.run("heal")
    (kept,) = rig.ledgers("damaged-*")
    assert kept.read_bytes() == damaged
    outlast_the_grace(rig)
    until(lambda: not kept.exists(), "its erasure")


def test_an_older_copy_does_not_stand_in_for_a_newer_one_that_cannot_be_read(rig):
    segment = rig.seed().segment()
    shutil.copytree(segment, f"{segment}.drift-20260101-000000")
    rig.client().put(250, 300).put(0, 30, version=1).put(300, 500).close()
    newer = segment.rename(f"{segment}.drift-20260201-000000")
    rig.run("heal", exit=1, under=failing(READS, "EIO", [newer / "data_level0.bin"]))
    rig.run("heal")
    rig.verdict()
