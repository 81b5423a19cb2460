"""The ledger has every change to every drawer, and `history` shows it."""

import json
import os
import shutil
import subprocess
import time

import pytest

from rig import Refused, damage, files, until
from rig.history import changes, dump, moment, story


def test_each_version_is_shown_with_what_changed(rig):
    writer = rig.seed().mount().client().put(7, 8, version=1).retag(7, 8)
    writer.call("revector", ns=[7], version=2)
    writer.put(7, 8, version=5, how="add").delete(7, 8).put(7, 8, version=3)
    found = changes(rig, "--id", "drawer_7")
    assert [(change["action"], change["text"][-1], change["changed"]) for change in found] == [
        ("found", "0", []),
        ("changed", "1", ["text", "version", "vector"]),
        ("changed", "1", ["room"]),
        ("changed", "1", ["vector"]),
        ("deleted", "1", []),
        ("added", "3", []),
    ]
    assert found[2]["metadata"] == {"wing": "wing_2", "version": 1, "room": "moved"}
    shown = rig.run("history", "--id", "drawer_7").stdout
    assert "version: 1 (was 0)" in shown and "| memory 7 version 3" in shown


def test_the_timeline_groups_changes_and_the_filters_narrow_it(rig):
    writer = rig.seed().mount().client()
    sources = [{"wing": "work", "source_file": f"/notes/{n % 2}.md"} for n in range(66)]
    ids = [f"note_{n}" for n in range(66)]
    texts = [f"Note {n} on the Budget" for n in range(66)]
    writer.call(
        "send", how="add", ids=ids, embeddings=[[n + 1.0] * 24 for n in range(66)], documents=texts, metadatas=sources
    )
    between = moment()
    writer.call("send", how="delete", where={"wing": "work"})
    writer.put(0, 5, version=1)
    assert "deleted 66 drawers in wing work, 2 source files" in rig.run("history").stdout
    for filters, count in [
        (["--wing", "work"], 132),
        (["--wing", "work", "--deletions"], 66),
        (["--source", "1.md", "--until", between], 33),
        (["--since", between], 71),
        (["--since", "1h ago", "--grep", "note 65 on the budget"], 2),
        (["--grep", "memory 3 version 0"], 1),
    ]:
        assert len(changes(rig, *filters)) == count, filters


@pytest.mark.parametrize("command", [["history"], ["undo", "--yes"]], ids=["history", "undo"])
def test_what_matches_nothing_is_said_plainly_and_changes_nothing(rig, command):
    rig.seed().mount().client().delete(0, 3).close()
    before = files(rig.palace)
    for arguments, code, said in [
        (["--id", "drawer_9999"], 1, "the history has no drawer drawer_9999"),
        (["--wing", "none'; DROP TABLE embeddings; --"], 1, "no change matches"),
        (["--until", "2001-02-03"], 2, "before the history starts"),
        (["--since", "the other day"], 2, "it is no time"),
        (["--since", "1m", "--until", "2m"], 2, "--since is later than --until"),
    ]:
        assert said in rig.run(*command, *arguments, exit=code).stderr
    assert files(rig.palace) == before


def test_a_palace_that_was_never_guarded_has_no_history_and_gets_none_by_asking(rig):
    rig.seed()
    for command in (["history"], ["undo", "--yes"], ["restore"], ["forget", "--id", "drawer_1"]):
        assert "has no history" in rig.run(*command, exit=2).stderr
    assert not (rig.home / ".local").exists()


def test_texts_cannot_steer_the_terminal(rig):
    writer = rig.mount().client()
    odd = {"ids": ["a\x1b[2Jb"], "embeddings": [[1.0] * 24], "metadatas": [{"wing": "w\x1b]0;x\x07"}]}
    writer.call("send", how="add", documents=["one\x1b[31m\r\ntwo\u202e\0"], **odd)
    writer.call("send", how="delete", ids=odd["ids"])
    for command in (["history"], ["history", "--id", odd["ids"][0]], ["undo", "--dry-run"]):
        shown = rig.run(*command).stdout
        assert "\\u{1b}" in shown and not set("\x1b\x07\r\u202e\0") & set(shown)


@pytest.mark.parametrize("when", ["mounted", "unmounted", "from under a running Chroma"])
def test_what_raw_sql_changes_is_found_by_comparison(rig, when):
    rig.seed().mount()
    if when == "unmounted":
        rig.unmount()
    elif when != "mounted":
        rig.client().put(250, 260)
    row = "(SELECT id FROM embeddings WHERE embedding_id = ?)"
    rig.sql(f"UPDATE embedding_metadata SET string_value = 'other' WHERE key = 'wing' AND id = {row}", "drawer_1")
    rig.sql("DELETE FROM embeddings WHERE embedding_id = 'drawer_2'")
    found = changes(rig, "--wing", "other") + changes(rig, "--deletions")
    assert [(change["id"], change["origin"]) for change in found] == [(f"drawer_{n}", "comparison") for n in (1, 2)]
    assert found[0]["changed"] == ["wing"]


def test_the_guard_finds_raw_sql_without_being_asked(rig):
    size = rig.seed().mount().ledger().stat().st_size
    rig.sql("UPDATE embedding_metadata SET string_value = 'other' WHERE key = 'wing' AND id = 2")
    until(lambda: rig.ledger().stat().st_size > size, "the comparison")
    rig.crash()
    shutil.rmtree(rig.palace)
    assert [change["metadata"]["wing"] for change in changes(rig)] == ["other"]


def test_use_while_unguarded_is_in_the_history(rig):
    rig.seed().mount().unmount()
    rig.client().put(300, 301).delete(300, 301).close()
    rig.mount().unmount()
    rig.client().put(1, 2, version=1).delete(2, 3).put(400, 700).close()
    rig.mount()
    assert story(rig, 300) == [("added", "memory 300 version 0"), ("deleted", "memory 300 version 0")]
    assert story(rig, 1) == [("found", "memory 1 version 0"), ("changed", "memory 1 version 1")]
    assert story(rig, 2)[-1] == ("deleted", "memory 2 version 0")


def truncate(path):
    with path.open("r+b") as file:
        file.truncate(4096)


DESTRUCTIONS = {
    "drop": lambda rig, writer: writer.call("drop"),
    "purge": lambda rig, writer: rig.sql("DELETE FROM embeddings_queue"),
    "unlink": lambda rig, writer: (rig.palace / "chroma.sqlite3").unlink(),
    "truncate": lambda rig, writer: os.truncate(rig.palace / "chroma.sqlite3", 0),
    "truncate through a handle": lambda rig, writer: truncate(rig.palace / "chroma.sqlite3"),
    "overwrite": lambda rig, writer: (rig.palace / "chroma.sqlite3").write_bytes(b"garbage"),
    "rename": lambda rig, writer: (rig.palace / "chroma.sqlite3").rename(rig.root / "elsewhere"),
    "rename the palace": lambda rig, writer: rig.palace.rename(rig.root / "palace.backup"),
    "unlink the log": lambda rig, writer: (rig.palace / "chroma.sqlite3-wal").unlink(),
    "truncate the log": lambda rig, writer: (rig.palace / "chroma.sqlite3-wal").write_bytes(b""),
}


@pytest.mark.parametrize(
    ("how", "wal"), [(how, "log" in how) for how in DESTRUCTIONS] + [("drop", True), ("unlink", True)]
)
def test_a_change_is_in_the_ledger_before_anything_destroys_it(rig, how, wal):
    """The guard's own copying never gets its turn, and it is killed as soon as the call has returned."""
    rig.env["PALACEFS_PANIC_AT"] = "background-task"
    writer = rig.seed(wal).mount().client().put(250, 255).put(3, 4, version=1)
    DESTRUCTIONS[how](rig, writer)
    rig.crash()
    shutil.rmtree(rig.root)
    rig.run("restore", rig.palace)
    rig.audit()


@pytest.mark.parametrize("rolled_back_by", ["a writer", "the guard"])
def test_a_commit_that_is_rolled_back_after_its_sync_hides_no_later_version(rig, rolled_back_by):
    # With no free pages the commit makes the file longer, and its rollback cuts it short.
    rig.seed().sql("VACUUM")
    killed, writer = rig.mount().client().put(250, 251), rig.client().put(251, 252)
    journal = rig.palace / "chroma.sqlite3-journal"
    with pytest.raises(Refused):
        killed.inject(journal, "signal=KILL", calls="unlink").put(260, 350, batch=90)
    until(lambda: rolled_back_by == "a writer" or not journal.exists(), "the guard's next look at the queue")
    writer.put(7, 8, version=1).put(7, 8, version=2).put(7, 8, version=3)
    assert [text[-1] for _, text in story(rig, 7)] == list("0123")
    assert not changes(rig, "--id", "drawer_260", exit=1)
    rig.verdict()


def test_a_collection_that_lives_for_a_moment_has_a_history(rig):
    rig.mount().client().put(0, 3).delete(1, 2).put(3, 4).call("drop")
    assert [action for n in (1, 3) for action, _ in story(rig, n)] == ["added", "deleted"] * 2


def test_the_ledger_is_private_and_a_setting_moves_it(rig):
    rig.seed().mount().client().delete(0, 1).close()
    rig.unmount()
    first = rig.ledger_dir()
    assert all(path.stat().st_mode & 0o077 == 0 for path in [first.parent, first, *first.iterdir()])
    rig.mount("--ledger-dir", "~/other disk/").unmount()
    assert not list(first.glob("*.log")) and len(list(rig.home.glob("other disk/*/*.log"))) >= 2
    # The palace remembers where it is.
    assert story(rig, 0)[-1][0] == "deleted"
    shutil.rmtree(rig.root)
    rig.env["PALACEFS_LEDGER_DIR"] = str(rig.home / "other disk")
    rig.run("restore", rig.palace)
    rig.audit()


def test_with_no_data_directory_the_ledger_is_in_the_palace_and_status_says_so(rig):
    (rig.home / ".local").write_text("")
    rig.seed().mount().client().delete(0, 1).close()
    assert "its ledger is inside the palace" in rig.run("status").stdout
    rig.unmount()
    (rig.home / ".local").unlink()
    rig.mount().run("undo", "--yes")
    rig.live[0] = 0
    rig.verdict()
    assert not list(rig.palace.glob(".palacefs/history/*.log"))


def test_a_copy_brings_the_past_along_and_never_writes_into_the_original(rig):
    rig.seed().mount().client().delete(0, 1).close()
    rig.unmount()
    original, ledger = rig.palace, rig.ledger_dir()
    before = files(ledger)
    rig.root = shutil.copytree(rig.root, rig.home / "copy")
    rig.palace = rig.root / "palace"
    shutil.rmtree(rig.segment())
    rig.mount().client().delete(1, 2).close()
    assert [change["id"] for change in changes(rig, "--deletions")] == ["drawer_0", "drawer_1"]
    rig.verdict()
    assert files(ledger) == before
    rig.palace = original
    assert [change["id"] for change in changes(rig, "--deletions")] == ["drawer_0"]


def test_a_palace_that_is_moved_takes_its_history_with_it(rig):
    rig.seed().mount().client().delete(0, 1).close()
    rig.unmount()
    old = rig.ledger_dir()
    rig.root = rig.root.rename(rig.home / "moved")
    rig.palace = rig.root / "palace"
    assert story(rig, 0)[-1][0] == "deleted" and not list(old.glob("*.log"))


def test_the_history_reaches_back_as_far_as_the_grace(rig):
    rig.seed().mount()
    early = moment()
    rig.client().put(0, 1, version=1).delete(1, 2).retag(0, 1).close()
    whole = dump(rig)
    rig.run("mount", "--grace", "30days")
    rig.unmount()
    time.sleep(1)
    rig.mount("--grace", "0s").unmount()
    assert story(rig, 0) == [("found", "memory 0 version 1")] and changes(rig, "--id", "drawer_1", exit=1) == []
    assert "before the history starts" in rig.run("restore", "--at", early, exit=2).stderr
    rig.run("restore", "--to", rig.home / "copy")
    assert dump(rig, rig.home / "copy") == whole


def test_damage_to_the_ledger_costs_only_what_it_held_and_check_names_it(rig):
    rig.seed().mount().client().retag(240, 245).delete(245, 250).close()
    rig.unmount()
    damage.poke(rig.ledger(), 9000, b"rot")
    (named,) = rig.report(exit=1)["ledger_damage"]
    assert str(rig.ledger()) in named and named in rig.run("check", exit=1).stdout
    shutil.rmtree(rig.palace)
    done = rig.json("restore", rig.palace, exit=1)
    assert sorted(done["unreadable"]) == sorted(f"drawer_{n}" for n in range(128)) and not done["without_vector"]
    rig.audit(dict.fromkeys(range(128, 245), 0))


@pytest.mark.parametrize("name", ["c", "f"], ids=["catalogue", "other files"])
def test_damage_to_the_ledgers_other_parts_is_named_and_mended(rig, name):
    (rig.root / "identity.txt").write_text("me")
    rig.seed().run("heal")
    (path,) = rig.ledger_dir().glob(f"*000{name}.log")
    damage.poke(path, path.stat().st_size - 5, b"rot")
    assert str(path) in rig.run("check", exit=1).stdout
    rig.run("heal")
    rig.run("check")
    shutil.rmtree(rig.root)
    rig.run("restore", rig.palace)
    assert (rig.root / "identity.txt").read_text() == "me"


def test_a_ledger_of_a_later_format_is_refused_and_left_alone(rig):
    rig.seed().run("heal")
    about = (ledger := rig.ledger_dir()) / "ledger.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"format": 3}))
    before = files(ledger)
    for command in ("history", "heal", "restore", "mount"):
        assert "format 3" in rig.run(command, exit=2).stderr
    assert files(ledger) == before


def expanded(path):
    """A ledger file's bytes, and those of each zstd frame in it."""
    data = path.read_bytes()
    frames = (b"\x28\xb5\x2f\xfd" + rest for rest in data.split(b"\x28\xb5\x2f\xfd")[1:])
    return data + b"".join(
        subprocess.run(["zstd", "-dcq"], input=frame, capture_output=True).stdout for frame in frames
    )


@pytest.mark.parametrize("mounted", [False, True])
def test_forget_erases_a_deleted_drawer_and_names_the_snapshots_that_have_it(rig, mounted):
    rig.seed().mount().run("snapshot", "create", "--name", "before")
    moment()
    writer = rig.client()
    writer.call("put_odd", name="secret", text="the password is swordfish", n=900)
    rig.run("snapshot", "create", "--name", "during")
    assert "still in the palace" in rig.run("forget", "--id", "secret", exit=2).stderr
    writer.call("send", how="delete", ids=["secret"])
    writer.delete(0, 2).close()
    if not mounted:
        rig.unmount()
    assert 'no drawer "other"' in rig.run("forget", "--id", "secret", "other", rig.palace, exit=2).stderr
    assert b"swordfish" in expanded(rig.ledger())
    if not mounted:
        rig.run("heal", shutil.copytree(rig.palace, rig.home / "copy"))
    done = rig.json("forget", "--id", "secret", rig.palace)
    assert (done["ids"], done["snapshots"]) == (["secret"], ["during"])
    assert done["other_palaces"] == [str(rig.home / "copy")] * (not mounted)
    rig.client().put(250, 400).close()
    assert changes(rig, "--id", "secret", exit=1) == []
    assert not any(b"swordfish" in (data := expanded(path)) or b"secret" in data for path in rig.ledger_dir().iterdir())
    rig.run("undo", "--yes", "--id", "drawer_1")
    rig.live[1] = 0
    rig.verdict()
