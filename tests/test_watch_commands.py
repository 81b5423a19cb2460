"""Starting and stopping a watcher, and the choice between it and a mount."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess

import pytest

from rig import BINARY, WITHOUT_MOUNT, mounts_below, until

needs_a_mount = pytest.mark.skipif(WITHOUT_MOUNT, reason="this binary was built without the mount")


def test_watch_goes_to_the_background_once_and_is_replaced_when_it_dies(rig):
    assert rig.seed().run("watch", "--grace=2days").stdout.startswith("watching")
    assert not rig.purges() and "already watched" in rig.run("watch", f"{rig.palace}/").stdout
    assert "already watched without --no-heal" in rig.run("watch", "--no-heal", exit=2).stderr
    assert "`palacefs unwatch`" in rig.run("unmount").stdout
    first = rig.json("status")
    assert (first["watching"], first["mounted"], first["protection"][0]["advice"]) == (True, False, None)
    assert "a mount would" in rig.run("status").stdout
    os.kill(first["pid"], signal.SIGKILL)
    until(lambda: "died (signal: 9" in rig.run("log", exit=None).stdout, "another")
    until(lambda: rig.json("status", exit=None)["watching"], "it to be ready")
    rig.run("unwatch")
    assert rig.purges() and not rig.json("status")["watching"]


def test_exit_0_is_not_given_for_a_palace_that_is_not_protected(rig):
    rig.seed().sql("INSERT INTO migrations (dir, version, filename, sql, hash) VALUES ('sysdb', 99, 'later', '', '')")
    assert "does not know" in rig.run("watch", exit=1).stderr
    assert rig.purges()


def test_exit_0_waits_for_a_database_that_is_locked_at_the_start(rig):
    with contextlib.closing(sqlite3.connect(rig.seed().palace / "chroma.sqlite3", isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        watch = rig.spawn(BINARY, "watch", stdout=rig.log, stderr=rig.log)
        until(lambda: "check the palace" in rig.run("log", exit=None).stdout, "the first attempt to fail")
        assert watch.poll() is None and "yet to check" in rig.problems()
    assert watch.wait(60) == 0 and b"drawer_249" in rig.ledger().read_bytes() and not rig.purges()


def test_a_directory_whose_only_palace_is_not_in_use_is_not_called_protected(rig):
    rig.palace = rig.seed().palace.rename(rig.root / "work")
    assert f"run `palacefs watch {rig.palace}`" in rig.run("watch", rig.root, exit=1).stderr
    assert "is not protected" in rig.problems()
    rig.run("watch", rig.palace)
    assert not rig.purges() and not rig.problems(exit=0)


@pytest.mark.parametrize("command", ["unwatch", "uninstall", pytest.param("mount", marks=needs_a_mount)])
def test_the_purge_comes_back_after_a_crash_once_the_ledger_has_the_queue(rig, command):
    rig.seed().watch().crash()
    rig.client().put(250, 480).close()
    assert "has died" in rig.problems()
    rig.run(command)
    assert rig.purges() and (command == "uninstall" or rig.report()["in_ledger"] == 480)
    rig.audit()


def test_the_purge_stays_off_while_the_ledger_cannot_take_the_queue(rig):
    rig.seed().watch().crash()
    rig.client().put(250, 480).close()
    full = ["prlimit", f"--fsize={rig.ledger().stat().st_size}", "env", "--ignore-signal=XFSZ"]
    assert "stays off" in rig.run("unwatch", under=full, exit=2).stderr and not rig.purges()


def test_a_signal_ends_it_like_unwatch(rig):
    rig.seed().watch().daemon.terminate()
    assert rig.daemon.wait(60) == 0 and rig.purges()


def test_run_watches_a_palace_that_is_open_and_status_says_why(rig):
    holder = rig.seed().client()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    for child in [rig.spawn(BINARY, "run", "--", "sh", "-c", "echo ran; exit 7", **pipes) for _ in range(3)]:
        assert child.communicate(timeout=60) == ("ran\n", "") and child.returncode == 7
    status = rig.json("status")
    assert status["watching"] and (WITHOUT_MOUNT or f"(pid {holder.pid})" in status["reason"])
    assert not rig.purges() and mounts_below(rig.home) == []


def test_run_has_a_watcher_take_in_a_second_palace_that_does_not_exist_yet(rig):
    rig.seed().watch()
    rig.palace, rig.live = rig.root / "deeper/work", {}
    rig.run("run", "--", "true", "--palace", rig.palace)
    rig.client().put(0, 50).close()
    until(lambda: not rig.purges(), "the new palace to be watched")
    rig.client().put(50, 250).close()
    shutil.rmtree(rig.segment())
    rig.verdict()


@needs_a_mount
def test_mount_takes_over_from_a_watcher_unless_the_palace_is_open(rig):
    holder = rig.seed().watch().client().put(250, 400)
    assert f"(pid {holder.pid})" in rig.run("mount", exit=1).stderr and rig.json("status")["watching"]
    holder.close()
    rig.run("mount")
    assert rig.daemon.wait(60) == 0 and rig.serving() and rig.purges()
    assert "already mounted" in rig.run("watch").stdout and rig.purges()
    rig.audit()


@needs_a_mount
def test_a_mount_that_fails_leaves_the_palace_watched(rig):
    rig.seed().watch("--grace=90days")
    unable = ["setpriv", "--bounding-set=-sys_admin", "--no-new-privs"]
    assert "cannot mount" in rig.run("mount", under=unable, exit=2).stderr
    assert rig.json("status")["watching"] and "already watched" in rig.run("watch", "--grace=90days").stdout


@needs_a_mount
def test_a_service_that_cannot_mount_watches_as_the_same_process(rig):
    unable = ["setpriv", "--bounding-set=-sys_admin", "--no-new-privs"]
    daemon = rig.seed().spawn(*unable, BINARY, "mount", "--foreground", "--or-watch", stderr=rig.log)
    status = until(lambda: (found := rig.json("status", exit=None))["watching"] and found, "a watcher")
    assert status["pid"] == daemon.pid and "cannot mount" in status["reason"]
    daemon.terminate()
    assert daemon.wait(60) == 0 and rig.purges()


def test_no_guard_starts_around_another(rig):
    inner = rig.home / "outer/inner"
    shutil.copytree(rig.seed().palace, inner / "palace")
    rig.run("watch", inner)
    for command in ["watch"] + ["mount"] * (not WITHOUT_MOUNT):
        assert "already guarded, inside" in rig.run(command, inner.parent, exit=2).stderr


def test_a_synced_folder_gets_a_warning(rig):
    (rig.home / "OneDrive - Firm/notes").mkdir(parents=True)
    palace = rig.seed().palace.rename(rig.home / "OneDrive - Firm/notes/palace")
    assert "in the synced folder" in rig.run("watch", palace).stderr
    assert "another machine" in rig.json("status", palace)["warning"]
