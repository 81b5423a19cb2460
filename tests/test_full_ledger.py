"""The ledger's own disk is full, so versions wait in the daemon's memory while Chroma purges them."""

import shutil

import pytest

from rig import damage, until
from rig.disks import SmallDisk
from rig.history import story


def overwrite_with_no_room(rig, **options):
    """Writes versions 1 to 19 of 50 drawers. The ledger has room for the last of them, and not for all."""
    root, palace, disk = rig.root, rig.palace, SmallDisk(rig, 16)
    rig.root, rig.palace = root, palace
    rig.options |= {"dim": 384, **options}
    writer = rig.mount().client().put(0, 250).put(0, 50, version=1)
    story(rig, 7)
    shutil.copy(rig.palace / "chroma.sqlite3", rig.home / "older.sqlite3")
    disk.fill(leave=400 << 10)
    for version in range(2, 20):
        writer.put(0, 50, version=version)
    return disk, writer


def versions(rig):
    return [int(text.split()[-1]) for action, text in story(rig, 7) if action != "deleted"]


@pytest.mark.parametrize("cause", ["heal", "raw SQL"])
def test_they_outlast_a_diagnosis(rig, cause):
    disk, writer = overwrite_with_no_room(rig)
    if cause == "heal":
        healed = rig.run("heal", rig.palace, exit=2)
        assert "No space left" in healed.stdout + healed.stderr
    else:
        rig.sql("UPDATE embeddings SET created_at = '2020-01-01' WHERE embedding_id = 'drawer_99'")
        until(lambda: rig.entries("failed"), "a diagnosis")
    writer.put(0, 50, version=20)
    disk.free()
    writer.put(0, 50, version=21).close()
    assert versions(rig) == list(range(22))
    rig.verdict()


def test_they_outlast_an_older_database_that_is_copied_in(rig):
    disk, writer = overwrite_with_no_room(rig, sync=5000)
    writer.close()
    shutil.copyfile(rig.home / "older.sqlite3", rig.palace / "chroma.sqlite3")
    rig.client().close()
    assert "too full for the ledger" in rig.problems()
    disk.free()
    rig.run("heal", rig.palace)
    assert versions(rig) == [*range(20), 1]


def test_they_outlast_a_drop_and_forget_erases_them(rig):
    disk, writer = overwrite_with_no_room(rig)
    writer.call("drop")
    writer.close()
    until(lambda: any(".dropped" in path.name for path in rig.ledgers()), "the ledger to be set aside")
    until(lambda: "only in the daemon's memory" in rig.problems(exit=None), "status to say so")
    assert "No space left" in rig.run("forget", "--id", "drawer_7", rig.palace, exit=2).stderr
    disk.free()
    assert versions(rig) == list(range(20))
    rig.run("forget", "--id", "drawer_7", rig.palace)
    shutil.copyfile(rig.home / "older.sqlite3", rig.palace / "chroma.sqlite3")
    rig.run("heal", rig.palace, exit=None)
    assert versions(rig) == [1]


@pytest.mark.parametrize("by_command", [False, True])
def test_they_do_not_keep_a_torn_index_from_being_healed(rig, by_command):
    disk, writer = overwrite_with_no_room(rig)
    writer.close()
    damage.cut("index_metadata.pickle", 0.75)(rig, rig.segment())
    if by_command:
        rig.run("heal", rig.palace)
    rig.audit()
    assert any("the history may lack them" in entry["reason"] for entry in rig.entries("reported"))
    disk.free()
    rig.verdict()


def test_nor_a_watermark_under_a_running_writer(rig):
    disk, writer = overwrite_with_no_room(rig)
    damage.set_watermark("METADATA", 99999)(rig, None)
    until(lambda: rig.watermark("METADATA") < 99999, "the watermark to be mended")
    writer.put(300, 350).close()
    rig.audit()
    disk.free()
    rig.verdict()


def test_with_chroma_0_6_status_says_at_once_that_versions_are_missed(rig):
    rig.stack = "legacy"
    disk, writer = overwrite_with_no_room(rig)
    assert "too full for the ledger" in rig.problems()
    disk.free()
    writer.put(0, 50, version=20).close()
    assert versions(rig)[-1] == 20 and rig.problems(exit=0) == ""
    rig.verdict()
