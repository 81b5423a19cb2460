"""A corrupt database is made again from the ledger, and one that was removed is not."""

import contextlib
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import damage, files
from rig.clients import PATIENCE
from rig.damage import database
from rig.history import dump
from test_database import alter_a_text, garble_root, lose_a_write, script


def worked_in(rig, wal=False):
    rig.seed(wal).mount().client().put(0, 20, version=1).delete(30, 40).put(250, 380).retag(5, 9).close()
    return dump(rig)


@pytest.mark.parametrize("cure", ["heal", "mount", "under the mount"])
@pytest.mark.parametrize("accident", damage.OF_THE_DATABASE)
def test_it_is_made_again_and_the_damaged_file_is_kept(rig, accident, cure):
    before = worked_in(rig, wal=accident == "cut short")
    if cure != "under the mount":
        rig.unmount()
    # Or SQLite would move what is left in the log into the damaged file.
    rig.sql("PRAGMA wal_checkpoint(TRUNCATE)")
    damage.OF_THE_DATABASE[accident](rig)
    damaged = database(rig).read_bytes()
    if cure == "heal":
        untouched = files(rig.palace)
        assert "`palacefs heal` would mend this" in rig.run("check", exit=1).stdout
        rig.run("heal", "--dry-run")
        assert files(rig.palace) == untouched
        rig.run("heal")
    elif cure == "mount":
        rig.mount()
    assert dump(rig) == before
    assert [path.read_bytes() for path in rig.palace.glob("chroma.sqlite3.damaged-*[0-9]-????")] == [damaged]
    assert rig.client().put(400, 520).call("containing", text="version 1") == 20
    rig.verdict()
    assert rig.sql("PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("inflict", [alter_a_text, script("DROP TABLE collection_metadata"), garble_root("embeddings")])
def test_heal_takes_damaged_tables_from_the_ledger(rig, inflict):
    rig.seed().run("heal")
    before = dump(rig)
    inflict(rig)
    rig.run("heal")
    assert dump(rig) == before
    rig.verdict()


def test_a_lost_write_is_made_good_from_the_queue(rig):
    rig.seed().run("heal")
    lose_a_write(rig)
    rig.run("heal")
    rig.verdict()


@pytest.mark.parametrize("count", [20, 300], ids=["in the queue", "purged"])
def test_what_was_written_while_unguarded_is_taken_from_the_damaged_file(rig, count):
    rig.seed().run("heal")
    rig.client().put(0, 5, version=1).delete(5, 10).put(250, 250 + count).close()
    garble_root("collection_metadata")(rig)
    rig.mount().verdict()


def test_newer_rows_that_cannot_be_read_are_not_passed_over_in_silence(rig):
    rig.seed().run("heal")
    rig.client().put(250, 550).close()
    garble_root("embedding_metadata")(rig)
    assert "not all of them could be read" in rig.run("heal", exit=1).stdout
    assert set(range(250)) <= {n for n, _, right in rig.client().call("contents") if right}


def test_a_running_chroma_goes_on_with_the_new_database(rig):
    writer = rig.seed().mount().client().put(250, 260)
    os.truncate(database(rig), 50_000)
    rig.run("heal")
    writer.put(260, 400)
    rig.verdict()


@pytest.mark.parametrize("step", ["database-drafted", "database-overwritten"])
def test_a_rebuild_that_is_killed_can_be_run_again(rig, step):
    rig.seed().run("heal")
    rig.client().put(250, 270).close()
    garble_root("collection_metadata")(rig)
    rig.run("heal", env={"PALACEFS_CRASH_AT": step}, exit=-9)
    rig.run("heal")
    rig.verdict()


def test_no_heal_leaves_it_as_it_is(rig):
    rig.seed().run("heal")
    damage.garble_database(rig)
    damaged = database(rig).read_bytes()
    assert "corrupt" in (problems := rig.mount("--no-heal").problems()) or "damaged" in problems
    assert database(rig).read_bytes() == damaged


@pytest.mark.parametrize("mounted", [False, True])
def test_a_database_that_was_removed_is_a_fresh_start(rig, mounted):
    rig.seed().mount()
    if not mounted:
        rig.unmount()
    database(rig).unlink()
    database(rig).touch()
    if not mounted:
        rig.mount()
    rig.live.clear()
    rig.client().put(900, 910)
    rig.verdict()


def test_another_corrupt_palace_in_its_place_is_not_taken_for_it(rig):
    rig.seed().run("heal")
    shutil.rmtree(rig.palace)
    rig.client(live={}).put(900, 1100).close()
    damage.OF_THE_DATABASE["no header"](rig)
    damaged = database(rig).read_bytes()
    rig.run("heal", exit=2)
    rig.mount()
    assert database(rig).read_bytes() == damaged


def test_what_was_written_while_unguarded_is_read_past_a_broken_header(rig):
    rig.seed().run("heal")
    rig.client().put(250, 550).close()
    damage.poke(database(rig), 0, bytes(100))
    assert "300 newer changes" in rig.run("heal").stdout
    rig.verdict()


@pytest.mark.parametrize("count", [0, 300])
def test_an_unreadable_file_is_not_taken_to_have_had_nothing_newer(rig, count):
    rig.seed().run("heal")
    rig.client().put(250, 250 + count).close()
    damage.poke(database(rig), 0, bytes(8192))
    rig.mount()
    if count:
        assert "not all of them could be read" in rig.problems()
    else:
        assert "while no guard ran, it could not be read" in rig.entries("healed")[0]["reason"]


def test_a_collection_that_was_made_again_while_unguarded_is_the_one_that_stays(rig):
    rig.seed().client(name="mempalace_closets", live={}).put(0, 7).close()
    rig.run("heal")
    rig.client(name="mempalace_closets", live={}).call("drop")
    rig.client(name="mempalace_closets", live={}).put(100, 400)
    rig.close_clients()
    before = dump(rig)
    garble_root("embedding_metadata_array")(rig)
    assert "not all of them could be read" in rig.run("heal", exit=1).stdout
    assert dump(rig) == before


def test_emptying_it_does_not_wait_for_a_checkpoint_that_waits_for_the_emptying(rig):
    writer = rig.seed(wal=True, sync=5).mount().client().put(250, 255)
    rig.run("history", rig.palace)
    worker = rig.sql_worker()
    os.kill(worker, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        # Its persist waits for the worker, which will be the last to close the database.
        pool.submit(writer.put, 250, 255)
        time.sleep(1)
        writer.signal(signal.SIGKILL)
    writer.close()
    emptying = rig.spawn("cp", os.devnull, rig.palace / "chroma.sqlite3")
    time.sleep(0.5)
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, signal.SIGCONT)
    assert emptying.wait(PATIENCE) == 0
    rig.run("heal", rig.palace)
    rig.verdict()
