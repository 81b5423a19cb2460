"""A database that arrives under a running guard: a watcher turns the purge off at once, and a copy is left alone."""

import shutil
import signal
import time

import pytest

from rig import PATIENCE, until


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


@pytest.mark.parametrize("front", ["mount", "watch"])
@pytest.mark.parametrize("is_new_file", [True, False])
def test_a_write_ahead_log_that_is_being_copied_in_is_left_to_its_copier(rig, front, is_new_file):
    rig.seed(wal=True).client().put(250, 290, batch=5)
    database, log = (rig.palace / name for name in ("chroma.sqlite3", "chroma.sqlite3-wal"))
    pages, frames = database.read_bytes(), log.read_bytes()
    rig.close_clients()
    getattr(rig, front)().run("check", rig.palace)
    for file in rig.palace.glob("chroma.sqlite3*" if is_new_file else "chroma.sqlite3-*"):
        file.unlink()
    database.write_bytes(pages)
    with log.open("wb", buffering=0) as copy:
        for quarter, pause in enumerate([0.3, 0.3, 2, 0]):
            copy.write(frames[len(frames) * quarter // 4 : len(frames) * (quarter + 1) // 4])
            time.sleep(pause)
        until(lambda: front == "mount" or "-wal open" in rig.problems(exit=None), "the watcher to say why it waits")
    rig.verdict()
