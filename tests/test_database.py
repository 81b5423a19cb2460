"""check reads the whole database, and heal makes again what follows from its tables."""

import contextlib
import os
import re
import shutil
import sqlite3

import pytest

from rig import PICKLE, damage, files

FTS = "embedding_fulltext_search"
TABLE_LEAF = 0x0D


def script(text):
    def run(rig):
        with contextlib.closing(sqlite3.connect(rig.palace / "chroma.sqlite3")) as db:
            db.executescript(text)

    return run


def garble_root(name):
    def garble(rig):
        ((page,),) = rig.sql("SELECT rootpage FROM sqlite_master WHERE name = ?", name)
        damage.poke(rig.palace / "chroma.sqlite3", (page - 1) * 4096, b"\xa5" * 4096)

    return garble


def out_of_step(rig):
    name = "embedding_metadata_string_value"
    ((whole,),) = rig.sql("SELECT sql FROM sqlite_master WHERE name = ?", name)
    restore = f"PRAGMA writable_schema = ON; UPDATE sqlite_master SET sql = '{whole}' WHERE name = '{name}'"
    script(f"DROP INDEX {name}; {whole} AND id NOT BETWEEN 100 AND 150; {restore}")(rig)


MENDABLE = {
    "index page": (garble_root("embedding_metadata_string_value"), "own indexes is damaged"),
    "primary key's page": (garble_root("sqlite_autoindex_embedding_metadata_1"), "own indexes is damaged"),
    "index out of step": (out_of_step, "embedding_metadata_string_value"),
    "full-text index": (script(f"DELETE FROM {FTS}_data WHERE id > 10"), "full-text table is damaged"),
    "full-text page": (garble_root(f"{FTS}_data"), "damaged"),
    "full-text settings": (script(f"DELETE FROM {FTS}_config"), "full-text table is damaged"),
    "full-text row altered": (script(f"UPDATE {FTS} SET string_value = 'other' WHERE rowid = 7"), "in 1 rows"),
    "full-text rows missing": (script(f"DELETE FROM {FTS} WHERE rowid <= 9"), "in 9 rows"),
    "full-text tokenizer": (
        script(f"DROP TABLE {FTS}; CREATE VIRTUAL TABLE {FTS} USING fts5(string_value)"),
        "not defined as Chroma",
    ),
    "full-text unregistered": (
        script(f"PRAGMA writable_schema = ON; DELETE FROM sqlite_master WHERE name = '{FTS}'"),
        "full-text table is missing",
    ),
}


@pytest.mark.parametrize("kind", MENDABLE)
def test_damage_that_follows_from_the_tables_is_named_and_mended(rig, kind):
    inflict, reason = MENDABLE[kind]
    inflict(rig.seed())
    before = files(rig.palace)
    (found,) = rig.json("check", exit=1)["palaces"]
    assert re.search(reason, found["reasons"][0]) and found["unmendable"] == []
    rig.run("heal", "--dry-run", exit=None)
    assert files(rig.palace) == before
    rig.run("heal")
    assert len(list(rig.palace.glob("chroma.sqlite3.damaged-*"))) == 1
    writer = rig.client().put(120, 130, version=3).delete(130, 140)
    assert writer.call("containing", text="version 0") == 230 and writer.call("search", n=107, wing="wing_2")[0] == 107
    rig.verdict()


def test_the_database_is_mended_under_a_mount_and_under_a_running_writer(rig):
    writer = rig.seed().mount().client().put(250, 260)
    MENDABLE["full-text index"][0](rig)
    assert "full-text" in rig.problems()
    rig.run("check", "--quick")
    rig.run("heal")
    assert writer.put(260, 400).call("containing", text="version 0") == 400 and rig.problems(exit=0) == ""
    rig.verdict()


def test_a_database_in_wal_mode_stays_in_it(rig):
    out_of_step(rig.seed(wal=True))
    rig.run("heal")
    assert rig.sql("PRAGMA journal_mode") == [("wal",)]
    rig.verdict()


def alter_a_text(rig):
    """One byte of the table's copy, and not of the index's or the full-text table's."""
    path, text = rig.palace / "chroma.sqlite3", b"chroma:documentmemory 17 version 0"
    data = path.read_bytes()
    at = next(found.start() for found in re.finditer(text, data) if data[found.start() // 4096 * 4096] == TABLE_LEAF)
    damage.poke(path, at + 15, b"X")


def lose_a_write(rig):
    """The last page of a table is as it was before six more drawers."""
    path = rig.palace / "chroma.sqlite3"
    old = path.read_bytes()
    rig.client().put(250, 256).close()
    ((root,),) = rig.sql("SELECT rootpage FROM sqlite_master WHERE name = 'embeddings'")
    start = (int.from_bytes(old[(root - 1) * 4096 + 8 :][:4]) - 1) * 4096
    damage.poke(path, start, old[start : start + 4096])


UNMENDABLE = {
    "texts missing": (
        script("DELETE FROM embedding_metadata WHERE key = 'chroma:document' AND id <= 40"),
        "40 texts are missing",
    ),
    "empty": (lambda rig: os.truncate(rig.palace / "chroma.sqlite3", 0), "database is empty"),
    "no vector segment": (script("DELETE FROM segments WHERE scope = 'VECTOR'"), "has 0 vector segments"),
    "no metadata segment": (script("DELETE FROM segments WHERE scope = 'METADATA'"), "has 0 metadata segments"),
    "no collection": (script("DELETE FROM collections"), "belongs to no collection"),
    "table's page": (garble_root("collection_metadata"), "table collection_metadata is damaged"),
    "table missing": (script("DROP TABLE collection_metadata"), "table collection_metadata is missing"),
}


@pytest.mark.parametrize("kind", UNMENDABLE)
def test_damage_to_the_tables_is_named_by_every_command_and_left_alone(rig, kind):
    inflict, reason = UNMENDABLE[kind]
    segment = rig.seed().segment()
    inflict(rig)
    before = (rig.palace / "chroma.sqlite3").read_bytes(), (segment / "data_level0.bin").read_bytes()
    for command in ("check", "heal"):
        assert reason in rig.run(command, exit=1).stdout
    assert reason in rig.mount().problems()
    assert ((rig.palace / "chroma.sqlite3").read_bytes(), (segment / "data_level0.bin").read_bytes()) == before


@pytest.mark.parametrize(
    ("inflict", "reason"),
    [(alter_a_text, "1 texts in embedding_metadata differ"), (lose_a_write, "6 drawers are missing")],
)
def test_an_index_is_not_made_again_from_a_table_that_is_the_damaged_one(rig, inflict, reason):
    inflict(rig.seed())
    before = (rig.palace / "chroma.sqlite3").read_bytes()
    for command in ("check", "heal"):
        assert reason in rig.run(command, exit=1).stdout
    assert (rig.palace / "chroma.sqlite3").read_bytes() == before


@pytest.mark.parametrize("mounted", [False, True])
def test_a_torn_queue_row_is_named_and_mended(rig, mounted):
    rig.seed()
    if mounted:
        rig.mount()
    rig.sql("UPDATE embeddings_queue SET metadata = substr(metadata, 1, 20) WHERE seq_id = 240")
    assert rig.report("check", "--quick", exit=1)["reasons"] == ["1 queue rows are torn"]
    if not mounted:
        rig.run("heal")
    rig.verdict()


def test_a_torn_row_that_was_never_applied_is_left(rig):
    copy = "SELECT operation, topic, 'drawer_999', vector, encoding, '{\"wi' FROM embeddings_queue LIMIT 1"
    rig.seed().sql(f"INSERT INTO embeddings_queue (operation, topic, id, vector, encoding, metadata) {copy}")
    assert "queue row 251 is torn" in rig.report("heal", exit=1)["unmendable"][0]


@pytest.mark.parametrize("stack", ["new", "legacy"])
def test_a_nul_byte_in_a_text_is_no_damage_and_hides_none(rig, stack):
    writer = rig.client(stack).put(0, 250)
    for n, text in enumerate(["before\0after it", "\0", "a\0", "ab\0\0cd"]):
        writer.call("put_odd", name=f"drawer_{900 + n}", text=text, n=900 + n)
    writer.close()
    rig.run("check")
    rig.sql(f"UPDATE {FTS}_content SET c0 = 'other' WHERE id = 7")
    rig.sql("UPDATE embedding_metadata SET string_value = 'other' WHERE id = 7 AND key = 'chroma:document'")
    assert "full-text table is damaged" in rig.run("check", exit=1).stdout
    rig.run("heal")
    rig.run("check")


def test_sync_conflicts_are_named(rig):
    segment = rig.seed().segment()
    names = [
        "chroma (Ann's conflicted copy 2026-01-02).sqlite3",
        f"{segment.name}/header.sync-conflict-20260102-030405-ABCDEFG.bin",
    ]
    for name in names:
        (rig.palace / name).touch()
    assert sorted(rig.json("check", exit=1)["palaces"][0]["conflicts"]) == sorted(names)
    assert "two machines share this palace" in rig.run("check", exit=1).stdout


def wrong_drawers(rig):
    client = rig.client()
    wrong = {f"drawer_{n}" for n, _, right in client.call("contents") if not right}
    client.close()
    return wrong


def test_the_old_vector_of_a_rewritten_drawer_is_not_counted_as_right(rig):
    """What an unguarded writer leaves whose index writes went astray."""
    rig.seed().run("heal")
    old = shutil.copytree(rig.segment(), rig.home / "old")
    rig.client().put(250, 300).close()
    rig.run("heal")
    shutil.copytree(rig.segment(), old, dirs_exist_ok=True)
    rig.client().put(0, 100, version=1).close()
    shutil.copytree(old, rig.segment(), dirs_exist_ok=True)
    assert rig.report(exit=1)["with_vector"] == 200
    for command in ("heal", "check"):
        assert set(rig.report(command, exit=1)["lost"]) == wrong_drawers(rig) == {f"drawer_{n}" for n in range(99)}


def test_one_drawers_vector_under_anothers_id_is_not_counted_as_right(rig):
    """Two unguarded writers gave the same labels to different drawers, and the second one's pickle came last."""
    rig.client().put(0, 200).close()
    first, second = rig.client(), rig.client()
    first.put(200, 300).close()
    graph = {name: data for name, data in files(rig.segment()).items() if name != PICKLE}
    copy = shutil.copytree(rig.palace, rig.home / "copy")
    rig.run("heal", copy)
    second.put(300, 400).close()
    shutil.copytree(copy / ".palacefs", rig.palace / ".palacefs")

    def swap(fields):
        fields["id_to_label"] = {
            f"drawer_{n + 100 * (n >= 200)}": label
            for name, label in fields["id_to_label"].items()
            for n in [int(name.split("_")[1])]
        }
        fields["label_to_id"] = {label: name for name, label in fields["id_to_label"].items()}

    shutil.copy(copy / rig.segment().name / PICKLE, rig.segment())
    damage.edit_pickle(rig.segment(), swap)
    for name, data in graph.items():
        (rig.segment() / name).write_bytes(data)
    assert rig.report(exit=1)["with_vector"] == 200
    for command in ("heal", "check", "heal"):
        assert (
            set(rig.report(command, exit=1)["lost"]) == wrong_drawers(rig) == {f"drawer_{n}" for n in range(300, 399)}
        )
