"""Each kind of accident costs no memory, on any system."""

import contextlib
import os
import shutil
import signal
import sqlite3
import time

import pytest

PICKLE = "index_metadata.pickle"


def names(directory):
    return sorted(path.name for path in directory.iterdir() if path.is_dir() and not path.name.startswith("."))


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_colliding_writers_lose_nothing(home, journal):
    home.sql(f"PRAGMA journal_mode = {journal}")
    server, old = home.chroma(), home.segment()
    server.call("search", n=1)
    assert home.run("watch").stdout.startswith("watching") and not home.purges()
    home.chroma().put(250, 420).put(0, 10, version=1).close()
    server.put(420, 570)
    home.until(lambda: home.segment() != old, "a new index")
    assert server.call("search", n=300)[0] == 300
    server.put(570, 700).close()
    home.until(lambda: names(home.palace) == [home.segment().name], "the retired index to go")
    home.mended()
    home.run("unwatch")
    assert home.purges() and not home.json("status")["watching"]
    home.audit()


def test_a_quarantine_loses_nothing_and_a_backup_gets_its_name_back(home):
    old = home.segment()
    parked = shutil.copytree(old, f"{old}.mine")
    home.run("watch")
    home.until(lambda: home.json("status")["watching"], "the first look")
    time.sleep(1)
    for directory in (old, parked):
        os.rename(directory, f"{directory}.drift-20260101-000000")
    home.until(lambda: home.segment() != old and os.path.isdir(parked), "a new index, and the backup")
    home.audit()


def test_a_writer_that_is_killed_in_a_persist_loses_nothing(home):
    home.run("watch")
    writer, pickle = home.chroma().put(250, 400), home.segment() / PICKLE
    # Drawers that are written again as they are stay the same, whether or not this call gets through.
    data = pickle.with_name("data_level0.bin")
    before = data.stat().st_mtime_ns
    writer.send("write", how="upsert", ns=list(range(400)), version=0)
    while data.stat().st_mtime_ns == before and writer.process.poll() is None:
        pass
    writer.close()
    # A kill lands where it will. This is what one a moment later leaves.
    os.truncate(pickle, pickle.stat().st_size // 2)
    home.until(lambda: home.segment() != pickle.parent, "a new index")
    home.audit()


def test_a_watcher_that_is_killed_is_replaced_and_loses_nothing(home):
    home.run("watch")
    writer, first = home.chroma(), home.json("status")["pid"]
    os.kill(first, getattr(signal, "SIGKILL", signal.SIGTERM))
    writer.put(250, 480).close()
    home.until(lambda: "died" in home.run("log", exit=None).stdout, "another")
    home.lose_index()
    home.mended()
    assert home.json("status")["pid"] != first
    home.audit()


def test_undo_works_beside_a_running_process(home):
    home.run("watch")
    server = home.chroma()
    server.call("delete", ns=list(range(20, 60)))
    assert home.run("history").stdout.count("deleted 8 drawers") == 5
    home.run("undo", "--yes", "--since", "10m", "--deletions")
    assert server.call("search", n=30)[0] == 30
    server.close()
    home.audit()


def test_restore_brings_back_a_removed_directory_with_its_other_files(home):
    (home.root / "agents").mkdir()
    (home.root / "agents/é.json").write_text("{}")
    home.run("watch")
    home.chroma().put(250, 300).close()
    assert len(home.json("history", "--id", "drawer_299")["changes"]) == 1
    home.until(lambda: shutil.rmtree(home.root, ignore_errors=True) or not home.palace.exists(), "the removal")
    home.run("restore", home.palace)
    assert (home.root / "agents/é.json").read_text() == "{}"
    home.audit()


def test_a_directory_that_is_named_like_a_journal_is_kept(home):
    (notes := home.root / "work-journal").mkdir()
    (notes / "monday.md").write_text("rain")
    home.run("watch")
    home.run("unwatch")
    shutil.rmtree(notes)
    home.run("restore")
    assert (notes / "monday.md").read_text() == "rain"


def test_another_database_that_commits_all_the_time_is_copied_and_loses_no_commit(home):
    def connect():
        return contextlib.closing(sqlite3.connect(home.root / "diary.sqlite3", timeout=60, isolation_level=None))

    home.run("watch")
    with connect() as db:
        db.execute("CREATE TABLE lines (n)")
        for n in range(1000):
            db.execute("INSERT INTO lines VALUES (?)", [n])
            time.sleep(0.002)
    home.run("unwatch")
    (home.root / "diary.sqlite3").unlink()
    home.run("restore")
    with connect() as db:
        assert db.execute("SELECT count(*) FROM lines").fetchone() == (1000,)


def test_a_palace_can_be_moved_away_under_a_watcher_and_another_takes_its_place(home):
    home.run("watch")
    backup = home.root / "palace.backup"
    home.palace.rename(backup)
    home.live.clear()
    home.chroma().put(1000, 1250).close()
    home.until(lambda: not home.purges(), "the new palace to be watched")
    assert len(home.json("history", "--id", "drawer_1249")["changes"]) == 1
    home.lose_index()
    home.mended()
    home.audit()
    home.run("check", backup)


def test_heal_and_snapshots_work_with_no_guard_and_wait_for_an_open_palace(home):
    home.run("snapshot", "create", "--name", "early")
    early, holder = dict(home.live), home.chroma().put(250, 310)
    for command in (["heal"], ["snapshot", "restore", "early"]):
        assert "is open in" in home.run(*command, exit=1).stderr
    holder.close()
    home.run("heal")
    os.truncate(home.segment() / PICKLE, 1000)
    home.run("check", exit=1)
    home.run("heal")
    os.truncate(home.palace / "chroma.sqlite3", 50_000)
    home.run("heal")
    home.audit()
    home.run("snapshot", "restore", "early")
    home.live = early
    home.audit()


def test_a_replica_in_a_directory_restores_another_home(home):
    secret, replica, other = {"PALACEFS_PASSPHRASE": "correct horse battery"}, home.path / "copy", home.path / "other"
    replica.mkdir()
    home.run("watch")
    home.run("replica", "add", replica, env=secret)
    home.chroma().put(250, 300).close()
    home.run("unwatch")
    other.mkdir()
    elsewhere = {"HOME": str(other), "USERPROFILE": str(other), "LOCALAPPDATA": str(other / "AppData/Local")}
    home.run("restore", "--from", replica.as_uri(), env=secret | elsewhere)
    (database,) = other.glob("**/palace/chroma.sqlite3")
    home.audit(database.parent)
