"""A database that arrives under a running guard: a watcher turns the purge off at once, and a copy is left alone."""

import contextlib
import shutil
import signal
import time

import pytest

from rig import PATIENCE, until
from test_watcher import stopped_with_no_lock


def taken_over_with_no_pause(rig):
    """Each Chroma commits as it starts, and the growing backup keeps an admission away."""

    def is_taken_over():
        rig.client().close()
        with (rig.palace / "chroma.sqlite3.backup").open("ab") as backup:
            backup.write(b".")
        return not rig.purges()

    until(is_taken_over, "the purge to be taken over")


@pytest.mark.parametrize("is_copy", [False, True])
def test_writers_that_collide_before_its_first_pause_lose_nothing(rig, is_copy):
    source = is_copy and rig.seed().palace.rename(rig.home / "source")
    rig.watch()
    if source:
        shutil.copytree(source, rig.palace)
    taken_over_with_no_pause(rig)
    rig.crash()
    stale = rig.client().put(300, 310)
    rig.client().put(400, 650)
    stale.put(700, 950)
    rig.close_clients()
    rig.watch().verdict()


def test_a_watcher_that_ends_before_that_pause_gives_the_purge_back(rig):
    taken_over_with_no_pause(rig.watch())
    rig.daemon.send_signal(signal.SIGTERM)
    assert rig.daemon.wait(PATIENCE) == 0
    assert rig.purges()


def test_a_database_that_is_copied_into_a_file_of_its_full_size_is_not_written_to(rig):
    data = (rig.seed().palace / "chroma.sqlite3").read_bytes()
    rig.palace.rename(rig.home / "source")
    rig.watch().palace.mkdir()
    with (rig.palace / "chroma.sqlite3").open("wb", buffering=0) as copy:
        copy.truncate(len(data))
        copy.write(data[:-20])
        for byte in data[-20:]:
            time.sleep(0.05)
            copy.write(bytes([byte]))
        assert (rig.palace / "chroma.sqlite3").read_bytes() == data
    until(lambda: not rig.purges(), "the palace to be watched")


@contextlib.contextmanager
def half_a_log_copied_in(rig, front, is_new_file=True):
    """From a backup that was made under that guard, with 40 drawers in its log. The other half follows at the end."""
    getattr(rig.seed(wal=True), front)().client().put(250, 290, batch=5)
    database, log = (rig.palace / name for name in ("chroma.sqlite3", "chroma.sqlite3-wal"))
    pages, frames = database.read_bytes(), log.read_bytes()
    rig.close_clients()
    rig.unmount()
    getattr(rig, front)().run("check", rig.palace)
    # A copy that begins while a watcher is connected is beyond it.
    until(lambda: front == "mount" or stopped_with_no_lock(rig), "the watcher to hold no lock")
    for file in rig.palace.glob("chroma.sqlite3*" if is_new_file else "chroma.sqlite3-*"):
        file.unlink()
    database.write_bytes(pages)
    with log.open("wb", buffering=0) as copy:
        copy.write(frames[: len(frames) // 2])
        rig.daemon.send_signal(signal.SIGCONT)
        yield
        copy.write(frames[len(frames) // 2 :])


def test_a_mount_leaves_a_write_ahead_log_to_its_copier(rig):
    with half_a_log_copied_in(rig, "mount"):
        time.sleep(1.5)
    rig.verdict()


@pytest.mark.parametrize("is_new_file", [True, False])
def test_so_does_a_watcher_whatever_reads_the_database_meanwhile(rig, is_new_file):
    with half_a_log_copied_in(rig, "watch", is_new_file), (rig.palace / "chroma.sqlite3").open("rb") as backup:
        rig.spawn("sleep", "600", stdin=backup)
        backup.close()
        until(lambda: "is writing chroma.sqlite3-wal" in rig.problems(exit=None), "the watcher to say why it waits")
        rig.run("check", rig.palace, exit=2)
    rig.children.pop().kill()
    rig.verdict()


def test_so_does_unwatch(rig):
    with half_a_log_copied_in(rig, "watch"):
        assert "purge stays off" in rig.run("unwatch", rig.root, exit=2).stderr
    rig.daemon.wait(PATIENCE)
    rig.watch().verdict()
