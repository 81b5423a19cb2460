"""status says "guarded" only of what is."""

import contextlib
import shutil
import sqlite3

import pytest

from rig import damage, until
from rig.disks import SmallDisk


def snapshots(rig):
    return rig.json("snapshot", "list", rig.palace)["snapshots"]


@pytest.mark.parametrize("mounted", [False, True], ids=["before the mount", "under it"])
@pytest.mark.parametrize("offset", [0, 50 * 4096])
def test_a_corrupt_database_is_not_called_guarded(rig, mounted, offset):
    rig.seed()
    if mounted:
        assert ": guarded" in rig.mount().run("status").stdout
    damage.poke(rig.palace / "chroma.sqlite3", offset, b"\xa5" * 40960)
    if not mounted:
        rig.mount()
    said = rig.run("status", exit=1).stdout
    assert ": not fully protected" in said and ("corrupt" in said or "damaged" in said)


def test_an_unknown_migration_is_named_and_still_gets_snapshots(rig):
    rig.seed().sql("INSERT INTO migrations VALUES ('sysdb', 99, '', '', '')")
    problems = rig.mount("--snapshot-every=1h").problems()
    assert "migration 99" in problems and "rename policy have stopped" in problems
    (taken,) = until(lambda: snapshots(rig), "a snapshot")
    rig.run("snapshot", "export", taken["name"], rig.home / "copy", rig.palace)
    with contextlib.closing(sqlite3.connect(rig.home / "copy/chroma.sqlite3")) as db:
        assert db.execute("SELECT count(*) FROM embeddings").fetchone() == (250,)


def test_another_backend_is_named_and_gets_snapshots(rig):
    def write(n):
        with contextlib.closing(sqlite3.connect(rig.palace / "sqlite_exact.sqlite3")) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS documents (n)")
            db.executemany("INSERT INTO documents VALUES (?)", [(n,)] * bool(n))
            return [n for (n,) in db.execute("SELECT n FROM documents")]

    rig.mount("--snapshot-every=100ms").palace.mkdir()
    write(1)
    assert "sqlite_exact backend" in rig.problems()
    (first,) = until(lambda: snapshots(rig), "a snapshot")
    write(2)
    until(lambda: len(snapshots(rig)) == 2, "another")
    rig.run("snapshot", "restore", first["name"], rig.palace)
    assert write(0) == [1]


def test_vectors_with_no_copy_are_named_at_every_mount_until_they_are_back(rig):
    segment = rig.seed().segment()
    aside = segment.rename(rig.home / "aside")
    for _ in range(2):
        assert "199 vectors have no copy" in rig.mount().problems()
        rig.unmount()
    shutil.copytree(aside, f"{segment}.drift-20260101-000000")
    rig.mount().run("heal")
    assert rig.problems(exit=0) == ""


@pytest.mark.parametrize("guard", ["mount", "watch"])
def test_a_palace_that_is_removed_under_its_guard_is_a_problem_until_it_is_restored(rig, guard):
    getattr(rig.seed(), guard)()
    shutil.rmtree(rig.palace)
    assert "has been removed" in rig.problems()
    rig.run("restore", rig.palace)
    until(lambda: rig.problems(exit=None) == "", "the problem to end")
    rig.audit()


def test_snapshots_that_cannot_be_taken_are_named(rig):
    SmallDisk(rig, 16)
    rig.seed().mount("--snapshot-every=1h")
    until(lambda: "gets no snapshots: the disk has too little room" in rig.problems(exit=None), "the round")


def test_background_work_that_fails_is_named(rig):
    rig.env["PALACEFS_PANIC_AT"] = "background-task"
    rig.seed().mount()
    until(lambda: "cannot erase what has expired" in rig.problems(exit=None), "the second failure")
    assert "a thread of the daemon has failed" in rig.problems()
