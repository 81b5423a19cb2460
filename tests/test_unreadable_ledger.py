"""A ledger that the disk fails to read is not taken for an empty or a damaged one."""

import os
import shutil
import subprocess

import pytest

from rig import BINARY, failing, until
from rig.bad_stretch import BadStretch
from rig.history import changes
from test_slow_processes import die_before_a_redo


def saved(rig):
    """Returns a function that puts the files of the palace and the ledger back as they are now."""

    def paths():
        return [path for top in (rig.root, rig.ledger_dir()) for path in top.rglob("*") if path.is_file()]

    def put_back():
        for path in paths() - known.keys():
            path.unlink()
        for path, (data, stat) in known.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    known = {path: (path.read_bytes(), path.stat()) for path in paths()}
    return put_back


@pytest.mark.parametrize("when", ["1..9", "2+2"], ids=["for a while", "now and then"])
@pytest.mark.parametrize("spoil", [lambda _: None, lambda file: os.truncate(file, 50_000)], ids=["whole", "cut short"])
def test_reads_of_the_ledger_that_fail_for_a_moment_cost_no_past_version(rig, when, spoil):
    rig.seed().mount().client().put(0, 1, version=1).put(0, 1, version=2).delete(1, 2).close()
    rig.unmount()
    before = changes(rig, "--id", "drawer_0", "--id", "drawer_1")
    spoil(rig.palace / "chroma.sqlite3")
    rig.run("heal", under=failing("pread64", "EIO", [rig.ledger()], when), exit=None)
    rig.run("heal")
    assert len(before) == 5 and changes(rig, "--id", "drawer_0", "--id", "drawer_1") == before
    assert not rig.ledgers("damaged-*")


def test_a_ledger_that_stays_unreadable_is_written_anew_and_kept(rig):
    rig.seed().run("heal")
    old = rig.ledger().read_bytes()
    rig.run("heal", under=failing("pread64", "EIO", [rig.ledger()]))
    assert [kept.read_bytes() for kept in rig.ledgers("damaged-*")] == [old]
    assert rig.report()["in_ledger"] == len(rig.live)


def test_not_if_the_database_is_gone_too(rig):
    rig.seed().run("heal")
    os.truncate(rig.palace / "chroma.sqlite3", 0)
    failed = rig.run("heal", exit=2, under=failing("pread64", "EIO", [rig.ledger()]))
    assert "the ledger cannot be read" in failed.stderr
    rig.run("heal")
    rig.audit()


def test_heal_fails_on_an_emptied_palace_while_the_ledger_cannot_be_read(rig):
    rig.seed().run("heal")
    shutil.rmtree(rig.segment())
    os.truncate(rig.palace / "chroma.sqlite3", 0)
    failed = rig.run("heal", exit=2, under=failing("pread64", "EIO", [rig.ledger()], "1..4"))
    assert rig.ledger().name in failed.stderr
    rig.run("heal")
    rig.audit()


def test_what_becomes_readable_during_the_wait_is_kept(rig):
    stretch, log = BadStretch(rig), rig.home / "trace"
    rig.seed().mount().client().put(0, 1, version=1).put(0, 1, version=2).delete(1, 2).close()
    rig.unmount()
    rig.mount().client().put(300, 305).close()
    rig.unmount()
    before = changes(rig, "--id", "drawer_0", "--id", "drawer_1")
    stretch.set(rig.ledger(), 0)
    log.touch()
    heal = rig.spawn("strace", "-o", log, "-e", "clock_nanosleep", BINARY, "heal")
    until(lambda: "tv_nsec=400000000" in log.read_text(), "the wait for the disk")
    stretch.set(rig.ledger(), -1)
    assert heal.wait(60) == 0 and rig.ledgers("damaged-*")
    assert len(before) == 5 and changes(rig, "--id", "drawer_0", "--id", "drawer_1") == before


def dropped_ledger(rig):
    live = rig.seed().mount().ledger()
    other = rig.client(name="other", live={}).put(0, 100)
    other.call("drop")
    other.close()
    rig.unmount()
    (path,) = set(rig.ledgers()) - {live}
    return path


def test_a_dropped_collection_that_cannot_be_read_stops_no_undo_or_restore(rig):
    stretch, path = BadStretch(rig), dropped_ledger(rig)
    rig.client(live={}).delete(1, 2).close()
    stretch.set(path, 0)
    undone = rig.run("undo", "--id", "drawer_1", "--yes")
    assert path.name in undone.stdout + undone.stderr
    shutil.rmtree(rig.palace)
    rig.run("restore", rig.palace)
    rig.audit()


@pytest.mark.parametrize("name", ["dropped", "*000c.log", "*000f.log"], ids=["dropped", "catalogue", "other files"])
def test_heal_writes_anew_any_file_of_the_ledger_that_stays_unreadable(rig, name):
    (rig.root / "identity.txt").write_text("me")
    stretch, path = BadStretch(rig), dropped_ledger(rig)
    (path,) = [path] if name == "dropped" else rig.ledger_dir().glob(name)
    old = path.read_bytes()
    stretch.set(path, -1)
    rig.run("check", exit=1)
    rig.run("heal")
    rig.run("check")
    assert [kept.read_bytes() for kept in rig.ledger_dir().glob("*.damaged-*")] == [old]
    shutil.rmtree(rig.root)
    rig.run("restore", rig.palace)
    rig.audit()
    assert (rig.root / "identity.txt").read_text() == "me"


def test_a_mount_makes_the_database_again_once_the_ledger_can_be_read(rig):
    stretch = BadStretch(rig)
    rig.seed().run("heal")
    os.truncate(rig.palace / "chroma.sqlite3", 50_000)
    middle = rig.ledger().stat().st_size // 2
    stretch.set(rig.ledger(), middle, middle + 1)
    rig.mount()
    until(lambda: "the ledger cannot be read" in rig.run("log").stdout, "the first try")
    stretch.clear()
    rig.audit()


def test_a_watcher_does_not_wait_for_the_disk_with_the_write_lock_where_no_cure_follows(rig):
    stretch, log = BadStretch(rig), rig.home / "trace"
    shutil.rmtree(rig.seed().segment())
    rig.run("heal", exit=1)
    stretch.set(rig.ledger(), -1)
    rig.ledger().touch()
    rig.watch(under=["strace", "-D", "-f", "-o", log, "-e", "clock_nanosleep"])
    until(lambda: "no other sure copy" in rig.run("status", exit=None).stdout, "the first diagnosis")
    assert "tv_sec=1, tv_nsec=500000000" not in log.read_text()


def test_an_undone_change_is_made_again_whichever_reading_fails(rig):
    die_before_a_redo(rig)
    put_back = saved(rig)
    for first in range(1, 7):
        put_back()
        rig.run("heal", exit=None, under=failing("openat", "EIO", [rig.ledger()], f"{first}..{first + 1}"))
        rig.run("heal")
        assert changes(rig, "--id=drawer_7")[-1]["text"] == "memory 7 version 2", first


def test_the_history_of_other_files_is_kept_whichever_readings_fail(rig):
    rig.seed()
    for n in range(2):
        (rig.root / "identity.txt").write_text(f"me {n}")
        rig.run("heal")
    (rig.root / "identity.txt").write_text("me again")
    (path,), log = rig.ledger_dir().glob("*000f.log"), rig.home / "trace"
    old, put_back = path.read_bytes(), saved(rig)

    def heal(*faults):
        """Returns how many reads came before the file was opened for writing."""
        put_back()
        injected = [word for fault in faults for word in ("-e", f"inject={fault}:error=EIO")]
        rig.run("heal", exit=None, under=["strace", "-f", "-o", log, "-P", path, *injected])
        assert path.read_bytes().startswith(old), faults
        return log.read_text().partition("O_RDWR")[0].count("pread64(")

    heal()
    for first in range(1, log.read_text().count("openat(")):
        opens = f"openat:when={first}..{first + 1}"
        reads = heal(opens)
        heal(opens, f"pread64:when={reads + 1}..{reads + 4}")


def test_uninstall_keeps_a_ledger_that_it_cannot_read(rig):
    rig.seed().run("heal")
    rig.client().delete(0, 200).put(300, 500).delete(300, 500).put(600, 800).delete(600, 800).close()
    rig.run("heal", exit=None)
    rig.run("uninstall", "--delete-history", exit=1)
    ledger, step, paused = rig.ledger(), rig.home / "before-diagnosis", rig.home / "paused"
    rig.env["PALACEFS_PAUSE_IN"] = str(rig.home)
    step.touch()
    uninstall = rig.spawn(BINARY, "uninstall", "--delete-history")
    until(paused.exists, "the check of its health")
    step.touch()
    paused.unlink()
    until(paused.exists, "the look for last copies")
    tracer = rig.spawn(*failing("pread64", "EIO", [ledger], "1..4"), "-p", str(uninstall.pid), stderr=subprocess.PIPE)
    assert b"attached" in tracer.stderr.readline()
    paused.unlink()
    assert uninstall.wait(60) != 0 and ledger.exists()
