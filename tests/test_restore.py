"""`restore` makes a palace and MemPalace's other files again from the ledger, as of any moment."""

import contextlib
import json
import os
import pty
import random
import shlex
import shutil
import sqlite3
import subprocess

import pytest

from rig import BINARY, damage, files, until
from rig.history import changes, dump, graph, moment
from test_database import garble_root

VALUES = [1, 2**60, 1.0, 0.1 + 0.2, -1e300, True, False, "", "é\0\n", None]
LISTS = [[1, 2], [2.0, 1.5], ["a", "a"], [True]]


def random_change(chance, rig, writers, stack):
    name = chance.choice(["first", "first", "second"])
    if name not in writers:
        writers[name] = rig.client(stack, name=name, dim=4, sync=chance.choice([5, 1000]), space="l2")
    if chance.random() < 0.05:
        writers[name].call("drop")
        return writers.pop(name).close()
    how = chance.choice(["add", "upsert", "upsert", "update", "update", "delete"])
    ids = [f"d{n}" for n in chance.sample(range(12), chance.randint(1, 5))]
    values = VALUES + LISTS if stack == "new" else VALUES[:-1]
    values = [value for value in values if value is not None or how != "add"]
    parts = {
        "embeddings": [[chance.randint(-9, 9) / 4 for _ in range(4)] for _ in ids],
        "documents": [f"text {chance.random()}" for _ in ids],
        "uris": [f"uri:{chance.random()}" for _ in ids],
        "metadatas": [{key: chance.choice(values) for key in chance.sample("abcd", chance.randint(1, 3))} for _ in ids],
    }
    chosen = chance.sample(list(parts), chance.randint(1, 4))
    if how != "update" or chosen != ["metadatas"]:
        chosen.append("embeddings")
    return writers[name].call("send", how=how, ids=ids, **{key: parts[key] for key in chosen if how != "delete"})


def copy(source, target):
    """SQLite removes its log when the guard's connection is the last to close."""
    with contextlib.suppress(FileNotFoundError):
        shutil.copy2(source, target)


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORY_SEEDS", 4))))
def test_the_palace_restored_to_any_moment_is_what_chroma_held_then(rig, seed):
    chance, stack, writers, held = random.Random(seed), "legacy" if seed % 4 == 3 else "new", {}, {}
    rig.mount()
    for step in range(5):
        for _ in range(chance.randint(3, 12)):
            random_change(chance, rig, writers, stack)
        if step == 0 and seed % 2:
            rig.close_clients()
            writers.clear()
            rig.sql("PRAGMA journal_mode = WAL")
        # A copy is read, since a second chromadb 0.6 would change the palace.
        time = moment()
        held[time] = dump(rig, shutil.copytree(rig.palace, rig.home / f"then {step}", copy_function=copy), stack)
        if chance.random() < 0.3:
            rig.close_clients()
            writers.clear()
            rig.unmount()
            rig.mount()
    rig.close_clients()
    assert any(drawers for collections in held.values() for _, drawers in collections.values())
    for n, (time, expected) in enumerate(held.items()):
        rig.run("restore", "--at", time, "--to", rig.home / str(n), rig.palace)
        assert dump(rig, rig.home / str(n), stack) == expected
    # In place, back and forth, since a restore is part of the history too.
    for time in chance.sample(list(held), 2):
        rig.run("restore", "--at", time, rig.palace)
        assert dump(rig, stack=stack) == held[time]
        rig.run("check")


@pytest.mark.parametrize("mounted", [False, True])
def test_it_says_what_would_be_lost_and_keeps_what_it_replaces(rig, mounted):
    rig.seed().mount()
    then, live = moment(), dict(rig.live)
    writer = rig.client().put(0, 20, version=1).delete(20, 23).put(250, 450)
    later = dict(rig.live)
    assert "is open in other processes" in rig.run("restore", "--at", then, exit=1).stderr
    writer.close()
    if not mounted:
        rig.unmount()
    before = files(rig.palace)
    said = rig.run("restore", "--at", then, "--dry-run").stdout
    assert (
        "loses 200 drawers added since" in said
        and "later changes to 20 drawers" in said
        and files(rig.palace) == before
    )
    between = moment()
    replaced = rig.json("restore", "--at", then)["replaced"]
    rig.audit(live)
    assert rig.json("status")["alarms"] == [] and rig.entries("alarm") == []
    rig.run("snapshot", "export", replaced, rig.home / "replaced")
    rig.audit(later, palace=str(rig.home / "replaced"))
    rig.run("restore", "--at", between)
    rig.client().put(500, 650).close()
    rig.verdict()


def test_it_asks_in_a_terminal(rig):
    rig.seed().run("heal")
    then = moment()
    rig.client().delete(0, 5).close()
    before = files(rig.palace)
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    done = subprocess.run([BINARY, "restore", "--at", then], stdin=theirs, capture_output=True, env=rig.env, timeout=60)
    os.close(ours)
    os.close(theirs)
    assert done.returncode == 1 and b"[y/N]" in done.stderr and files(rig.palace) == before


@pytest.mark.parametrize("step", ["restore-unpacked", "restore-saved", "restore-swapped"])
def test_a_restore_that_is_killed_leaves_one_whole_palace_and_can_be_run_again(rig, step):
    rig.seed().run("heal")
    then, live = moment(), dict(rig.live)
    rig.client().delete(0, 50).put(250, 400).close()
    rig.run("restore", "--at", then, env={"PALACEFS_CRASH_AT": step}, exit=-9)
    rig.audit(live if step == "restore-swapped" else None)
    rig.run("restore", "--at", then)
    rig.live = live
    rig.verdict()


def test_the_latest_state_is_not_the_empty_palace_that_came_after_a_removal(rig):
    rig.seed(wal=True).mount()
    shutil.rmtree(rig.palace)
    rig.client().close()
    assert "before it was emptied" in rig.run("restore").stdout
    assert rig.sql("PRAGMA journal_mode") == [("wal",)]
    rig.verdict()


def test_a_whole_palace_is_left_as_it_is(rig):
    writer = rig.seed().mount().client().put(250, 260)
    assert "is already as the ledger last saw it" in rig.run("restore").stdout
    writer.put(260, 270)
    rig.verdict()


def xdg_layout(rig):
    """As a fresh MemPalace 3.11 has it. Returns the directory that it still keeps much in."""
    old, rig.root = rig.root, rig.home / ".config/mempalace"
    rig.palace = rig.root / "palace"
    rig.root.mkdir(parents=True)
    return old


def write_others(rig, old):
    kept = [
        rig.root / "config.json",
        rig.root / "tunnels.json",
        rig.root / "of/a later release.bin",
        old / "identity.txt",
    ]
    kept += [rig.palace / "rooms/hall.json", rig.palace / "peers.json"]
    left = [old / "daemon/key", old / "locks/mine", rig.root / "server_token", rig.palace / "write.lock"]
    for path in kept + left:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}" if path.name == "config.json" else f"\ufeff{path.name}\r\n")
    graph(old / "knowledge_graph.sqlite3", "a fact")
    return {path: path.read_bytes() for path in kept}, left


@pytest.mark.parametrize("layout", ["one directory", "two"])
@pytest.mark.parametrize("source", ["ledger", "snapshot"])
def test_the_other_files_come_back_to_their_places_without_tokens_and_locks(rig, layout, source):
    old = xdg_layout(rig) if layout == "two" else rig.root
    kept, left = write_others(rig.seed().mount(), old)
    if source == "snapshot":
        rig.run("snapshot", "create", "--name", "all")
    rig.unmount()
    for path in [*old.iterdir(), *rig.root.iterdir()]:
        if path.exists() and (source == "ledger" or path.name != ".palacefs"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    if source == "ledger":
        shutil.rmtree(rig.root)
        shutil.rmtree(old, ignore_errors=True)
    rig.run(*(["restore"] if source == "ledger" else ["snapshot", "restore", "all"]))
    assert {path: path.read_bytes() for path in kept} == kept
    assert graph(old / "knowledge_graph.sqlite3") == ["a fact"]
    assert not any(path.exists() for path in left if source == "ledger" or rig.palace not in path.parents)
    rig.verdict()


def test_other_files_are_recorded_before_they_are_removed_under_the_mount(rig):
    rig.env["PALACEFS_PANIC_AT"] = "background-task"
    kept, _ = write_others(rig.seed().mount(), rig.root)
    subprocess.run(["rm", "-rf", rig.root], stderr=subprocess.DEVNULL)
    rig.crash()
    rig.run("restore", rig.palace)
    assert {path: path.read_bytes() for path in kept} == kept
    assert graph(rig.root / "knowledge_graph.sqlite3") == ["a fact"]


def test_a_change_outside_the_mount_is_noticed_while_its_database_stays_open(rig):
    old = xdg_layout(rig)
    old.rmdir()
    rig.seed().mount("--snapshot-every=100ms")
    until(lambda: rig.json("snapshot", "list")["snapshots"], "the first snapshot")
    old.mkdir()
    graph(old / "knowledge_graph.sqlite3")
    db = sqlite3.connect(old / "knowledge_graph.sqlite3", isolation_level=None)
    db.execute("INSERT INTO facts VALUES ('only in the log')")
    moment()
    until(lambda: len(rig.json("snapshot", "list")["snapshots"]) > 1, "another")
    rig.crash()
    db.close()
    shutil.rmtree(old)
    inode = (rig.palace / "chroma.sqlite3").stat().st_ino
    rig.run("restore")
    assert graph(old / "knowledge_graph.sqlite3") == ["only in the log"]
    assert (rig.palace / "chroma.sqlite3").stat().st_ino == inode


def test_a_change_to_the_logstream_alone_starts_a_snapshot(rig):
    rig.seed().mount("--snapshot-every=100ms")
    until(lambda: rig.json("snapshot", "list")["snapshots"], "the first snapshot")
    graph(rig.palace / "logstream.sqlite3", "an event")
    until(lambda: len(rig.json("snapshot", "list")["snapshots"]) > 1, "another")


@pytest.mark.parametrize("removed", [False, True])
def test_files_go_back_in_time_and_the_logstream_does_not(rig, removed):
    identity, logstream = rig.root / "identity.txt", rig.palace / "logstream.sqlite3"
    rig.seed().client().close()
    identity.write_text("first")
    graph(logstream, 1)
    rig.mount()
    then = moment()
    identity.write_text("second")
    (rig.palace / "later.json").write_text("[]")
    graph(logstream, 2)
    rig.client().put(250, 251).close()
    if removed:
        shutil.rmtree(rig.palace)
    rig.run("restore", "--at", then)
    assert (identity.read_text(), graph(logstream)) == ("first", [1, 2])
    assert (rig.palace / "later.json").exists() != removed


def test_a_growing_database_costs_its_changes_and_old_versions_expire(rig):
    path, chance = rig.root / "knowledge_graph.sqlite3", random.Random(1)
    graph(path, *[chance.randbytes(1000) for _ in range(3000)])
    rig.seed().run("heal")
    (ledger,) = rig.ledger_dir().glob("*000f.log")
    first = ledger.stat().st_size
    for n in range(5):
        graph(path, n)
        rig.run("history")
    grown = ledger.stat().st_size
    assert first < grown < 1.1 * first
    moment()
    rig.mount("--grace", "0s").unmount()
    assert ledger.stat().st_size < (first + grown) / 2
    path.unlink()
    rig.run("restore")
    assert graph(path)[3000:] == list(range(5))


def test_a_palace_among_a_users_own_files_takes_only_mempalaces(rig):
    rig.palace = rig.home / "project/memory"
    rig.env["MEMPALACE_PALACE_PATH"] = str(rig.palace)
    rig.seed()
    for name in ("README.md", "tunnels.json"):
        rig.palace.with_name(name).write_text("old")
    rig.run("heal")
    shutil.rmtree(rig.palace.parent)
    rig.run("restore")
    assert sorted(os.listdir(rig.palace.parent)) == [".palacefs", "memory", "tunnels.json"]


def events(path, count=0):
    """Adds events to a logstream, and returns how many it has."""
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS events (id)")
        db.executemany("INSERT INTO events VALUES (?)", [(n,) for n in range(count)])
        return db.execute("SELECT count(*) FROM events").fetchone()[0]


@pytest.mark.parametrize("mounted", [False, True])
def test_what_mempalace_makes_afresh_after_a_removal_is_not_the_latest_state(rig, mounted):
    kept, _ = write_others(rig.seed(), rig.root)
    events(rig.palace / "logstream.sqlite3", 3)
    rig.mount()
    if not mounted:
        rig.unmount()
    subprocess.run(["rm", "-rf", rig.root], stderr=subprocess.DEVNULL)
    rig.root.mkdir(exist_ok=True)
    graph(rig.root / "knowledge_graph.sqlite3")
    (rig.root / "tunnels.json").write_text("[]")
    rig.client().close()
    events(rig.palace / "logstream.sqlite3", 1)
    promised = rig.json("restore", "--dry-run")["files"]
    # As if it had been run long enough ago for the missing files to count as removed.
    seen = json.loads((rig.ledger_dir() / "files.json").read_text())
    assert seen["missing"]
    (rig.ledger_dir() / "files.json").write_text(json.dumps(seen | {"missing": dict.fromkeys(seen["missing"], 1)}))
    assert rig.json("restore")["files"] == promised
    assert {path: path.read_bytes() for path in kept} == kept
    assert (graph(rig.root / "knowledge_graph.sqlite3"), events(rig.palace / "logstream.sqlite3")) == (["a fact"], 3)
    rig.verdict()


def test_files_that_outlived_the_palace_keep_their_later_changes(rig):
    write_others(rig.seed(), rig.root)
    rig.mount()
    shutil.rmtree(rig.palace)
    graph(rig.root / "knowledge_graph.sqlite3", "a later one")
    (rig.root / "tunnels.json").write_text("[1]")
    rig.client().close()
    rig.run("restore")
    assert graph(rig.root / "knowledge_graph.sqlite3") == ["a fact", "a later one"]
    assert (rig.root / "tunnels.json").read_text() == "[1]"


def test_a_fresh_palace_with_drawers_stays_and_the_way_to_the_earlier_ones_is_given(rig):
    rig.seed().run("heal")
    shutil.rmtree(rig.root)
    rig.client().put(900, 901).close()
    said = rig.run("restore", exit=1).stderr
    assert "250 drawers went" in said
    rig.run(*shlex.split(said.split("`")[1])[1:], "--yes")
    rig.run("restore")
    rig.verdict()


def test_a_file_is_not_replaced_until_the_ledger_has_it(rig):
    path, large = rig.root / "knowledge_graph.sqlite3", rig.root / "large.bin"
    graph(path, "first")
    large.write_text("small")
    rig.seed().run("heal")
    then = moment()
    graph(path, "second")
    ours, theirs = pty.openpty()
    asking = rig.spawn(BINARY, "restore", "--at", then, stdin=theirs, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert asking.stderr.read(8) == b"Restore?"
    graph(path, "while it asks")
    os.write(ours, b"y\n")
    said = asking.communicate()[0].decode()
    assert "loses the later changes to" in said and graph(path) == ["first"]
    rig.run("restore", *said.split("`")[-2].split())
    assert graph(path) == ["first", "second", "while it asks"]

    large.write_text("larger")
    rig.run("history")
    os.truncate(large, (1 << 30) + 1)
    assert "no copy of large.bin" in rig.run("restore", "--at", then, exit=2).stderr
    assert large.stat().st_size > 1 << 30


def test_a_palace_that_may_have_more_than_its_ledger_is_left_to_heal(rig):
    rig.seed().run("heal")
    rig.client().put(250, 550).close()
    garble_root("collection_metadata")(rig)
    before = files(rig.palace)
    assert "`palacefs heal`" in rig.run("restore", exit=2).stderr and files(rig.palace) == before
    rig.run("heal")
    rig.verdict()


@pytest.mark.parametrize("accident", ["cut", "garbled", "removed"])
@pytest.mark.parametrize("mounted", [False, True])
def test_a_ledger_that_has_lost_drawers_is_not_called_level(rig, accident, mounted):
    rig.seed().mount().client().put(250, 550).close()
    rig.run("history")
    if not mounted:
        rig.unmount()
    ledger, size = rig.ledger(), rig.ledger().stat().st_size
    {
        "cut": lambda: os.truncate(ledger, size * 3 // 4),
        "garbled": lambda: damage.poke(ledger, size // 4, b"\xa5" * 4096),
        "removed": ledger.unlink,
    }[accident]()
    rig.run("status" if mounted and accident != "garbled" else "restore")
    if mounted:
        rig.crash()
    shutil.rmtree(rig.palace)
    rig.run("restore", rig.palace)
    rig.verdict()


@pytest.mark.parametrize("name", ["*000c.log", "*000f.log"])
def test_damage_to_the_catalogue_or_the_files_in_the_ledger_is_named(rig, name):
    rig.seed().run("heal")
    (ledger,) = rig.ledger_dir().glob(name)
    first = ledger.stat().st_size
    write_others(rig, rig.root)
    rig.client(name="mempalace_closets", live={}).put(0, 70).close()
    rig.run("heal")
    damage.poke(ledger, (first + ledger.stat().st_size) // 2, b"\xa5" * 4)
    shutil.rmtree(rig.root)
    assert f"{ledger} are damaged" in rig.run("restore", rig.palace, exit=1).stderr


def test_files_come_back_though_the_settings_that_led_to_them_are_gone(rig):
    rig.palace = rig.home / "data/memory"
    (rig.root / "config.json").write_text(json.dumps({"palace_path": str(rig.palace)}))
    (rig.root / "identity.txt").write_text("me")
    rig.seed().run("heal")
    shutil.rmtree(rig.root)
    rig.run("restore", rig.palace)
    assert sorted(os.listdir(rig.root)) == ["config.json", "identity.txt"]


def test_the_restored_palace_still_knows_where_its_ledger_was_moved(rig):
    rig.seed().mount("--ledger-dir", rig.home / "safe")
    then = moment()
    rig.client().put(250, 251).close()
    rig.unmount()
    rig.run("restore", "--at", then)
    assert [change["action"] for change in changes(rig, "--id", "drawer_250")] == ["added", "deleted"]


def test_a_time_at_which_no_guard_ran_gets_a_warning(rig):
    rig.seed().run("heal")
    rig.client().put(250, 550).close()
    then = moment()
    assert "changes to 300 drawers were found later" in rig.run("restore", "--dry-run", "--at", then).stderr
