"""gc removes only what the palace is proved not to need."""

import shutil

import pytest

from rig import files
from rig.disks import SmallDisk


def leftovers(rig):
    return {entry["name"][36:] for entry in rig.json("check", rig.palace, exit=None)["palaces"][0]["directories"]}


@pytest.mark.parametrize("mounted", [False, True])
def test_quarantined_and_orphaned_directories_go_and_backups_stay(rig, mounted):
    segment = rig.seed().segment()
    backups = {".mine", ".mine.drift-20260101-000000", ".drift-20260101-000000.keep", ".drift-3"}
    for suffix in {".drift-1", ".corrupt-1.drift-2"} | backups:
        shutil.copytree(segment, f"{segment}{suffix}")
    segment.with_suffix(".drift-3").joinpath("notes.txt").touch()
    rig.client(name="dropped", live={}).put(0, 100).call("drop")
    rig.close_clients()
    if mounted:
        rig.mount()
    before = files(rig.palace)
    planned = rig.json("gc", "--dry-run")["freed_bytes"]
    assert files(rig.palace) == before
    assert rig.json("gc")["freed_bytes"] == planned > 100_000
    assert leftovers(rig) == backups
    rig.verdict()


def test_a_directory_with_the_only_copy_stays_until_the_palace_is_healed(rig):
    rig.seed().run("quarantine", rig.segment())
    shutil.copytree(next(rig.palace.glob("*.drift-*")), rig.palace / "00000000-0000-0000-0000-000000000001")
    assert [("heal" in fate["kept"]) for fate in rig.json("gc")["directories"]] == [True, True]
    rig.run("heal")
    rig.run("gc")
    assert leftovers(rig) == set()
    rig.verdict()


def test_a_killed_gc_on_a_full_disk_loses_nothing(rig):
    disk = SmallDisk(rig, 8)
    segment = rig.seed().segment()
    for n in range(3):
        shutil.copytree(segment, f"{segment}.drift-{n}")
    disk.fill()
    rig.run("gc", rig.palace, env={"PALACEFS_CRASH_AT": "collected"}, exit=-9)
    assert len(leftovers(rig)) == 2
    rig.run("gc", rig.palace)
    disk.free()
    assert leftovers(rig) == set()
    rig.verdict()
