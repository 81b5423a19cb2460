"""A Chroma that is held up between reading the queue and applying it must not undo what others did meanwhile."""

import contextlib
import shutil
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig import BINARY, Refused, until
from rig.history import changes

# Each leaves the database as Chroma has it between the two transactions of a write.
DELETING = (
    "INSERT INTO embeddings_queue (topic, id, operation) SELECT topic, 'drawer_7', 3 FROM embeddings_queue LIMIT 1"
)
REPEATING = """INSERT INTO embeddings_queue (topic, id, operation, vector, encoding, metadata)
    SELECT topic, id, operation, vector, encoding, metadata FROM embeddings_queue WHERE id = 'drawer_7'"""


def stop_between_attempts(client, wal):
    """Each attempt takes a read lock. Stopped with that, it blocks every commit outside WAL mode, as on bare disk."""
    client.signal(signal.SIGSTOP)
    threads = Path(f"/proc/{client.pid}/task")
    until(lambda: all(") T " in stat.read_text() for stat in threads.glob("*/stat")), "the reader to stop")
    if wal or f" {client.pid} " not in Path("/proc/locks").read_text():
        return True
    client.signal(signal.SIGCONT)
    return False


@contextlib.contextmanager
def reader_held_up(rig, statement, wal):
    """A search that has read the row which `statement` adds to the queue, and applies it only after the block."""
    reader = rig.client()
    db = sqlite3.connect(rig.palace / "chroma.sqlite3", isolation_level=None, timeout=60)
    with contextlib.closing(db), ThreadPoolExecutor() as pool:
        db.execute(statement)
        db.execute("BEGIN IMMEDIATE")
        search = pool.submit(reader.call, "search", n=1)
        try:
            until(reader.is_waiting_for_a_lock, "the reader to wait")
            until(lambda: stop_between_attempts(reader, wal), "the reader to hold no lock")
            db.execute("ROLLBACK")
            yield
        finally:
            db.close()
            reader.signal(signal.SIGCONT)
        search.result()


def skip_past_the_setback(rig):
    """What a third process does that had read the queue before the setback, and applies its own row after it."""
    query = """UPDATE max_seq_id SET seq_id = (SELECT max(seq_id) FROM embeddings_queue)
        WHERE segment_id IN (SELECT id FROM segments WHERE scope = 'METADATA')"""
    rig.sql(query)


CHANGES = {
    "deleted, then added": (DELETING, lambda writer: writer.live.pop(7) and writer.put(7, 8, version=2, how="add")),
    "written, then rewritten": (REPEATING, lambda writer: writer.put(7, 8, version=2).retag(7, 8)),
    "written, then deleted": (REPEATING, lambda writer: writer.delete(7, 8)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_a_slow_reader_undoes_is_made_again(rig, wal, change):
    earlier, later = CHANGES[change]
    writer = rig.seed(wal).mount().client().put(7, 8, version=1)
    with reader_held_up(rig, earlier, wal):
        later(writer)
        writer.put(300, 500)
    writer.put(500, 510)
    rig.audit()
    assert any('undid the last changes to ["drawer_7"]' in entry["reason"] for entry in rig.entries("healed"))
    rig.verdict()


@pytest.mark.parametrize("change", CHANGES)
def test_so_is_one_whose_rows_are_still_in_the_queue_and_are_skipped(rig, change):
    earlier, later = CHANGES[change]
    writer = rig.seed().mount().client().put(7, 8, version=1)
    with reader_held_up(rig, earlier, wal=False):
        later(writer)
        writer.put(300, 305)
    skip_past_the_setback(rig)
    rig.verdict()


@pytest.mark.parametrize("change", CHANGES)
def test_so_is_one_that_is_undone_as_a_diagnosis_begins(rig, change):
    earlier, later = CHANGES[change]
    rig.env["PALACEFS_PAUSE_IN"] = str(rig.home)
    writer = rig.seed().mount().client().put(7, 8, version=1)
    with contextlib.ExitStack() as stack:
        pool, pause = stack.enter_context(ThreadPoolExecutor()), stack.enter_context(contextlib.ExitStack())
        with reader_held_up(rig, earlier, wal=False):
            later(writer)
            applied = writer.put(300, 500) and rig.watermark("METADATA")
            await_pause = pause.enter_context(rig.pausing_at("before-diagnosis"))
            heal = rig.spawn(BINARY, "heal", rig.palace)
            await_pause()
            pool.submit(lambda: (until(lambda: rig.watermark("METADATA") < applied, "the setback"), pause.close()))
    heal.wait()
    rig.verdict()


def test_so_is_one_whose_commit_is_slow_to_end(rig):
    earlier, later = CHANGES["written, then rewritten"]
    rig.env["PALACEFS_PAUSE_IN"] = str(rig.home)
    writer = rig.seed(wal=True).mount().client().put(7, 8, version=1)

    def hold_up():
        with rig.pausing_at("setback-noted") as await_pause:
            await_pause()
            # The guard looks into each commit within a second.
            time.sleep(1.5)

    with ThreadPoolExecutor() as pool:
        held = pool.submit(hold_up)
        with reader_held_up(rig, earlier, wal=True):
            later(writer)
            writer.put(300, 500)
            rig.run("history", rig.palace)
        held.result()
    rig.verdict()


def test_changes_that_come_as_a_diagnosis_begins_each_get_their_version(rig):
    rig.env["PALACEFS_PAUSE_IN"] = str(rig.home)
    writer = rig.seed().mount().client().put(7, 8, version=1)
    with rig.pausing_at("before-diagnosis") as await_pause:
        heal = rig.spawn(BINARY, "heal", rig.palace)
        await_pause()
        writer.put(7, 8, version=2).put(7, 8, version=3)
    heal.wait()
    assert [change["metadata"]["version"] for change in changes(rig, "--id=drawer_7")] == [0, 1, 2, 3]


def test_an_older_database_put_back_is_not_taken_for_undone_changes(rig):
    rig.seed().mount()
    writer, _bystander = rig.client(), rig.client()
    writer.put(0, 100, version=1)
    older, then = shutil.copy(rig.palace / "chroma.sqlite3", rig.home), dict(rig.live)
    writer.put(0, 200, version=2).delete(0, 10).put(300, 400)
    shutil.copy(older, rig.palace)
    rig.close_clients()
    rig.live = then
    rig.verdict()


def test_a_watcher_keeps_writers_out_of_a_cure_though_a_setback_is_noted(rig):
    rig.env["PALACEFS_PAUSE_IN"] = str(rig.home)
    rig.seed().run("heal")
    applied, notes = rig.watermark("METADATA"), rig.palace / ".palacefs/setbacks"
    notes.mkdir(exist_ok=True)
    (notes / f"{rig.ledger().stem}.{applied + 5}.{applied}.{applied + 5}").touch()
    (rig.segment() / "header.bin").write_bytes(b"rot")
    with rig.pausing_at("draft-synced") as wait:
        rig.daemon = rig.spawn(BINARY, "watch", "-f", rig.root, stdout=rig.log, stderr=rig.log)
        wait()
        db = sqlite3.connect(rig.palace / "chroma.sqlite3", timeout=0, isolation_level=None)
        with contextlib.closing(db), pytest.raises(sqlite3.OperationalError, match="locked"):
            db.execute("BEGIN IMMEDIATE")


def die_before_a_redo(rig):
    earlier, later = CHANGES["written, then rewritten"]
    writer = rig.seed().mount(crash_at="before-redo").client().put(7, 8, version=1)
    with contextlib.suppress(Refused), reader_held_up(rig, earlier, False):
        later(writer)
        writer.put(300, 500)
    assert rig.daemon.wait(60) == -9
    rig.crash()


def test_it_is_made_again_after_the_guard_was_killed(rig):
    die_before_a_redo(rig)
    assert rig.sql("SELECT 1 FROM embedding_metadata WHERE string_value = 'memory 7 version 1'")
    rig.run("heal")
    rig.verdict()


def test_it_is_made_again_however_much_was_rewritten_meanwhile(rig):
    rig.options = {"dim": 384, "sync": 1000}
    earlier, later = CHANGES["deleted, then added"]
    writer = rig.mount("--no-heal").client().put(0, 2600, batch=1300)
    with reader_held_up(rig, earlier, False):
        later(writer)
        writer.put(100, 2600, version=1, batch=1250).put(100, 2600, version=2, batch=1250)
    rig.verdict()


def test_raw_sql_that_deletes_a_drawer_which_had_come_back_is_not_taken_for_a_slow_reader(rig):
    rig.seed().mount()
    writer, _bystander = rig.client(), rig.client()
    writer.delete(7, 8).put(7, 8, version=1).put(300, 500)
    row = "(SELECT id FROM embeddings WHERE embedding_id = 'drawer_7')"
    rig.sql(f"DELETE FROM embedding_fulltext_search WHERE rowid = {row}")
    rig.sql(f"DELETE FROM embedding_metadata WHERE id = {row}")
    rig.sql(f"DELETE FROM embeddings WHERE id = {row}")
    del rig.live[7]
    writer.put(500, 700)
    rig.verdict()


@pytest.mark.parametrize("wing", [2, 3], ids=["its own", "another"])
def test_a_deletion_by_filter_counts_for_a_drawer_that_a_slow_reader_has_removed(rig, wing):
    earlier, later = CHANGES["deleted, then added"]
    rig.env["PALACEFS_PANIC_AT"] = "background-task"
    writer = rig.seed().mount().client()
    with reader_held_up(rig, earlier, False):
        later(writer)
        writer.put(300, 500)
    assert not rig.sql("SELECT 1 FROM embeddings WHERE embedding_id = 'drawer_7'", mode="ro")
    writer.call("send", how="delete", where={"wing": f"wing_{wing}"})
    rig.live = {n: version for n, version in rig.live.items() if n % 5 != wing}
    rig.verdict()


def test_an_early_update_that_a_slow_reader_repeats_is_in_the_history_after_the_next_comparison(rig):
    rig.seed().client().put(7, 8, version=1).delete(7, 8).close()
    update_then_add = """INSERT INTO embeddings_queue (topic, id, operation, vector, encoding, metadata)
        SELECT topic, id, column1, vector, encoding, coalesce(column2, metadata)
        FROM (SELECT * FROM embeddings_queue WHERE id = 'drawer_7' AND vector NOTNULL ORDER BY seq_id DESC LIMIT 1),
            (VALUES (1, '{"room": "early"}'), (2, NULL)) ORDER BY column1"""
    other = rig.mount().client()
    with reader_held_up(rig, update_then_add, wal=False):
        other.call("search", n=1)
        ((_, text, own),) = other.call("records", ns=[7])
    assert other.call("records", ns=[7]) == [["drawer_7", text, own | {"room": "early"}]]
    rig.close_clients()
    rig.unmount()
    *_, added, found = changes(rig, "--id=drawer_7")
    assert (added["origin"], added["metadata"]) == ("queue", own)
    assert (found["origin"], found["changed"]) == ("comparison", ["room"])
