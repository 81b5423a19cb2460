"""A Chroma that is held up between reading the queue and applying it must not undo what others did meanwhile."""

import contextlib
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig import until

# Each leaves the database as Chroma has it between the two transactions of a write.
DELETING = (
    "INSERT INTO embeddings_queue (topic, id, operation) SELECT topic, 'drawer_7', 3 FROM embeddings_queue LIMIT 1"
)
REPEATING = """INSERT INTO embeddings_queue (topic, id, operation, vector, encoding, metadata)
    SELECT topic, id, operation, vector, encoding, metadata FROM embeddings_queue WHERE id = 'drawer_7'"""


def is_waiting_for_a_lock(client):
    """SQLite sleeps between attempts, and none of Chroma's other threads does."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return any("nanosleep" in stack.read_text() for stack in Path(f"/proc/{client.pid}/task").glob("*/wchan"))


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
            until(lambda: is_waiting_for_a_lock(reader), "the reader to wait")
            until(lambda: stop_between_attempts(reader, wal), "the reader to hold no lock")
            db.execute("ROLLBACK")
            yield
        finally:
            db.close()
            reader.signal(signal.SIGCONT)
        search.result()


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
