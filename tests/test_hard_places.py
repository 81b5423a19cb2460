"""What works on bare disk works under the mount, or the mount is refused at the start."""

import shutil
import subprocess
import sys

import pytest

from rig import Refused, mounts_below
from rig.disks import SmallDisk, move_to
from rig.history import graph


@pytest.mark.parametrize("recorded", [False, True])
def test_a_fresh_process_searches_on_a_disk_with_no_room_for_a_second_index(rig, recorded):
    disk = SmallDisk(rig, 96)
    rig.options = {"dim": 384, "sync": 1000, "texts": False}
    rig.client().put(0, 3000, batch=1000).close()
    writer = rig.mount().client()
    writer.inject(rig.segment() / "index_metadata.pickle", "error=ENOSPC")
    if not recorded:
        disk.fill(leave=(3 << 20) + (2300 << 10))
    with pytest.raises(Refused):
        writer.put(3000, 4000, batch=1000)
    rig.live.update(dict.fromkeys(range(3000, 4000), 0))
    writer.close()
    rig.sql("SELECT 1 FROM segments")
    disk.fill(leave=3 << 20)
    assert rig.client().call("search", n=3500)[0] == 3500 and rig.watermark() == 4000
    rig.close_clients()
    disk.free()
    rig.audit()
    rig.unmount()
    shutil.rmtree(rig.segment())
    rig.mount().verdict()


def test_a_disk_with_no_room_for_the_ledger_is_named_and_caught_up_with(rig):
    disk = SmallDisk(rig, 64)
    rig.options = {"dim": 384, "texts": False}
    rig.client().put(0, 2000, batch=1000).close()
    disk.fill(leave=1500 << 10)
    writer = rig.mount().client().put(2000, 2200)
    assert "too full for the ledger" in rig.problems()
    disk.free()
    writer.put(2200, 2300).close()
    assert rig.problems(exit=0) == "" and rig.report()["in_ledger"] == 2300
    rig.verdict()


def test_an_id_of_several_megabytes_is_an_id_like_any_other(rig):
    name = "drawer_" + "x" * (3 << 20)
    writer = rig.seed().mount().client()
    writer.call("put_odd", name=name, text="long", n=9999)
    writer.put(250, 500).close()
    assert rig.entries("absorbed") == rig.entries("failed") == []
    rig.run("snapshot", "create")
    shutil.rmtree(rig.segment())
    assert rig.client().call("has_odd", name=name, n=9999) and rig.report()["with_vector"] == 501


@pytest.fixture
def overlay(rig):
    """Puts what is in the root into the lower layer of an overlayfs, as in a container's image."""

    def lay():
        lower, upper, work, merged = (rig.home / name for name in ("lower", "upper", "work", "merged"))
        for directory in (lower, upper, work, merged):
            directory.mkdir()
        layers = f"lowerdir={lower},upperdir={upper},workdir={work},redirect_dir=nofollow"
        old = rig.root
        move_to(rig, lower)
        old.rename(rig.root)
        subprocess.run(["mount", "-t", "overlay", "overlay", "-o", layers, merged], check=True)
        rig.root, rig.palace = merged / "root", merged / "root/palace"

    return lay


@pytest.mark.parametrize("guarded_before", [False, True])
def test_persists_work_on_overlayfs(rig, overlay, guarded_before):
    rig.seed()
    if guarded_before:
        rig.mount().client().put(250, 400).close()
        rig.unmount()
    overlay()
    rig.mount().client().put(400, 700).close()
    assert rig.entries("failed") == rig.entries("absorbed") == []
    rig.verdict()


def test_a_file_whose_inode_changes_as_overlayfs_copies_it_up_can_be_touched(rig, overlay):
    (rig.seed().root / "config.json").write_text("{}")
    (rig.root / "backup").hardlink_to(rig.root / "config.json")
    overlay()
    subprocess.run(["touch", "--date=@1", rig.mount().root / "config.json"], check=True)
    rig.unmount()
    assert (rig.root / "config.json").stat().st_mtime == 1


def test_heal_and_restore_work_on_overlayfs(rig, overlay):
    rig.seed().run("snapshot", "create", "--name", "good")
    (rig.segment() / "header.bin").write_text("damage")
    overlay()
    rig.run("heal", rig.palace)
    rig.audit()
    rig.run("snapshot", "restore", "good", rig.palace)
    rig.verdict()


@pytest.mark.parametrize("limit", ["--data=200000000", "--as=1000000000"])
def test_a_memory_limit_that_would_kill_the_daemon_is_refused(rig, limit):
    refusal = rig.seed().run("mount", exit=2, under=["prlimit", limit]).stderr
    assert "memory is limited" in refusal and mounts_below(rig.home) == []


@pytest.mark.parametrize("limit", [f"--data={(1 << 30) + (1 << 20)}", f"--as={(3 << 30) + (1 << 20)}"])
def test_the_least_memory_that_is_accepted_is_enough(rig, limit):
    rig.seed().mount(under=["prlimit", limit]).client().put(250, 600).close()
    shutil.rmtree(rig.segment())
    rig.verdict()


@pytest.mark.parametrize("name", ["palace/chroma.sqlite3", "knowledge_graph.sqlite3"])
@pytest.mark.parametrize("synchronous", ["FULL", "NORMAL"])
def test_a_commit_that_the_disk_has_no_room_for_fails_and_costs_no_other(rig, name, synchronous):
    disk = SmallDisk(rig, 32)
    rig.seed(wal=True).mount()

    def commit_and_die(sql):
        script = "import os, sqlite3, sys; sys.excepthook = lambda *_: os._exit(1)\n"
        script += "(db := sqlite3.connect(sys.argv[1])).executescript(sys.argv[2]); os._exit(0)"
        command = [sys.executable, "-c", script, rig.root / name, f"PRAGMA synchronous = {synchronous}; {sql}"]
        return subprocess.run(command).returncode == 0

    assert commit_and_die("PRAGMA journal_mode = WAL; CREATE TABLE facts (fact)")
    disk.fill(leave=1 << 20)
    assert not commit_and_die("INSERT INTO facts VALUES (randomblob(1500000))")
    assert commit_and_die("INSERT INTO facts VALUES ('small')")
    disk.free()
    assert commit_and_die("INSERT INTO facts VALUES ('later')")
    rig.crash()
    assert graph(rig.root / name) == ["small", "later"]
