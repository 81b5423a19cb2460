"""Reading a palace's history, and comparing whole palaces."""

import contextlib
import sqlite3
import time
from datetime import UTC, datetime


def moment():
    """A time that no write shares, since Chroma stamps its queue in whole seconds."""
    time.sleep(1.01 - time.time() % 1)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    time.sleep(1.01 - time.time() % 1)
    return now


def changes(rig, *filters, exit=0):
    return rig.json("history", *filters, rig.palace, exit=exit)["changes"]


def story(rig, n):
    """What happened to drawer n, each time with its text."""
    return [(change["action"], change["text"]) for change in changes(rig, "--id", f"drawer_{n}")]


def dump(rig, palace=None, stack="new"):
    """All that a fresh Chroma holds: {collection: [its metadata, {id: [text, URI, typed metadata, vector]}]}."""
    with contextlib.closing(rig.client(stack, opened=False)) as client:
        return client.call("dump", palace=str(palace or rig.palace))


def graph(path, *facts):
    """Adds facts to a database in WAL mode, and returns all that it has."""
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("CREATE TABLE IF NOT EXISTS facts (fact)")
        db.executemany("INSERT INTO facts VALUES (?)", [(fact,) for fact in facts])
        return [fact for (fact,) in db.execute("SELECT fact FROM facts")]
