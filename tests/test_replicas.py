"""Replicas in everyday use. `tests/run --s3` has a real S3 server for these, and the plain run a directory."""

import json
import os
import random
import shutil
import sqlite3
import subprocess
import time

import pytest

from rig import files, until
from rig.history import dump, graph, moment, story
from rig.replicas import PASSPHRASE, held

GRAPH = "knowledge_graph.sqlite3"


def branches(store):
    return sorted({name.split("/")[1] for name in store.names() if name.startswith("branches/")})


def test_a_lost_machine_comes_back_with_its_files_and_its_history(rig, store):
    rig.seed().mount()
    assert "cannot be recovered" in store.add().stderr
    rig.client().put(250, 320).put(0, 10, version=1).delete(30, 35).close()
    graph(rig.root / GRAPH, "the key is under the mat")
    (rig.root / "identity.txt").write_text("I am the archivist.")
    (rig.root / "config.json").write_text(json.dumps({"palace_path": str(rig.palace), "hooks": {"quiet": True}}))
    store.await_sent()
    before = dump(rig)
    rig.crash()

    # MemPalace 3.11 has its own directory there, and the graph where it always was.
    new = store.machine()
    new.root, new.palace = new.home / ".config/mempalace", new.home / ".config/mempalace/palace"
    assert "run `palacefs replica add" in new.run("restore", "--from", store.url, env=store.env).stdout
    assert dump(new) == before
    assert graph(new.home / ".mempalace" / GRAPH) == ["the key is under the mat"]
    assert (new.home / ".mempalace/identity.txt").read_text() == "I am the archivist."
    config = json.loads((new.root / "config.json").read_text())
    assert config == {"palace_path": str(new.palace), "hooks": {"quiet": True}}
    assert not files(new.home / ".local/share/palacefs/downloads")

    new.mount()
    assert [action for action, _ in story(new, 31)] == ["found", "deleted"]
    new.run("undo", "--yes", "--id", "drawer_31")
    new.live = rig.live | {31: 0}
    assert not new.entries("alarm")
    new.verdict()


def test_nothing_is_readable_in_the_store_and_no_secret_is_shown(rig, store):
    rig.env["PALACEFS_LOG"] = "trace"
    rig.seed().mount()
    (rig.root / "identity.txt").write_text("I am the archivist.")
    shown = [store.add()] + [rig.run("replica", command, "--json") for command in ("sync", "verify", "list")]
    shown += [rig.run("status", "--json"), rig.run("log", "--json")]
    (settings,) = rig.ledger_dir().glob("replica-*.json")
    assert settings.stat().st_mode & 0o777 == 0o600 and PASSPHRASE not in settings.read_text()
    secrets = [PASSPHRASE, json.loads(settings.read_text())["key"], store.env.get("AWS_SECRET_ACCESS_KEY", PASSPHRASE)]
    said = "".join(done.stdout + done.stderr for done in shown) + (rig.home / "daemon.log").read_text()
    assert not [secret for secret in secrets if secret in said]

    stored = b"".join(name.encode() + data for name, data in store.contents().items())
    words = ["drawer_1", "memory 1", "identity", "archivist", rig.ledger().stem, str(rig.home), *secrets]
    assert len(stored) > 10_000 and not [word for word in words if word.encode() in stored]


def test_a_restarted_guard_sends_without_the_variables_rests_when_idle_and_sends_all_before_it_stops(rig, store):
    rig.seed()
    store.add()
    rig.client().put(250, 260).close()
    rig.mount()
    store.await_sent()
    # Longer than the guard gathers changes, and with a search, which changes nothing.
    time.sleep(3.5)
    before = store.activity()
    rig.audit()
    rig.run("status")
    time.sleep(4.5)
    assert store.activity() == before

    rig.client().put(260, 270).close()
    (rig.root / "tunnels.json").write_text("[1]")
    rig.daemon.terminate()
    assert rig.daemon.wait() == 0 and store.activity() > before
    new = store.restore()
    assert held(new) == rig.live and (new.root / "tunnels.json").read_text() == "[1]"


def test_an_absent_store_holds_up_no_write_raises_an_alarm_after_a_day_and_is_caught_up(rig, store):
    rig.seed().mount("--on-alarm", f"cat >> {rig.home}/alarms")
    store.add()
    store.go_away()
    rig.client().put(250, 330).close()
    until(lambda: rig.entries("failed"), "the failure to be logged")
    assert "behind for" in rig.run("status").stdout and store.lag()["error"]
    assert "behind for" in rig.run("unmount").stderr
    rig.daemon.wait()

    store.sync(exit=2)
    store.note(behind_since=int(time.time()) - 25 * 3600)
    rig.mount("--on-alarm", f"cat >> {rig.home}/alarms")
    (lag,) = rig.json("status", exit=1)["protection"][0]["replicas"]
    assert lag["overdue"] and lag["lag_seconds"] >= 25 * 3600
    until(lambda: (rig.home / "alarms").exists() and "25 hours" in (rig.home / "alarms").read_text(), "the alarm")

    store.come_back()
    until(lambda: store.lag()["up_to_date"], "the guard to catch up")
    rig.run("status")
    assert len(rig.entries("alarm")) == 1 and held(store.restore()) == rig.live


def test_objects_stay_few_and_what_has_expired_goes(rig, store):
    rig.seed()
    store.add()
    for n in range(45):
        (rig.root / "identity.txt").write_bytes(random.Random(n).randbytes(20_000))
        store.sync()
        assert len(store.names()) <= 40
    size = sum(map(len, store.contents().values()))
    rig.client(live={}, name="other_collection").put(0, 1).close()
    store.sync()
    rig.mount("--grace=0s")
    rig.client(name="other_collection").call("drop")
    rig.close_clients()
    rig.run("acknowledge")
    until(lambda: sum(path.stat().st_size for path in rig.ledger_dir().glob("*0000000f.log")) < 50_000, "the erasure")
    until(lambda: len(rig.ledgers()) == 1, "the dropped collection to expire")
    rig.unmount()
    assert sum(map(len, store.contents().values())) < size / 4 and len(branches(store)) == 1
    new = store.restore()
    assert held(new) == rig.live and (new.root / "identity.txt").read_bytes() == random.Random(44).randbytes(20_000)


def test_forget_reaches_the_replica_also_when_that_is_away_at_first(rig, store):
    rig.seed()
    store.add()
    rig.client().put(7, 9, version=1).delete(7, 9).close()
    store.sync()
    store.go_away()
    assert rig.json("forget", "--id", "drawer_7", exit=1)["replicas_behind"]
    store.come_back()
    before = store.names()
    assert rig.json("forget", "--id", "drawer_8")["replicas_behind"] == []

    (sent,) = rig.ledger_dir().glob("replica-*.sent")
    (parts,) = (
        file["parts"] for file in json.loads(sent.read_text())["manifest"]["files"] if rig.ledger().name == file["name"]
    )
    assert [part["number"] for part in parts] == [3] and len(set(before) - set(store.names())) == 2
    new = store.restore()
    assert held(new) == rig.live
    assert new.ledger().read_bytes().count(b"drawer_7") == rig.ledger().read_bytes().count(b"drawer_7")
    for n in (7, 8):
        new.run("history", "--id", f"drawer_{n}", new.palace, exit=1)


def test_restore_goes_back_to_a_time_and_can_write_elsewhere(rig, store):
    rig.seed().mount()
    (rig.root / "identity.txt").write_text("then")
    store.add()
    then, live = moment(), dict(rig.live)
    rig.client().delete(0, 100).put(250, 260).close()
    (rig.root / "identity.txt").write_text("now")
    store.sync()
    new = store.machine()
    assert "250 drawers" in store.restore("--at", then, "--dry-run", machine=new).done.stdout
    assert set(files(new.home)) == {"daemon.log"}
    new.run("restore", "--from", store.url, "--at", then, "--to", new.home / "copy", env=store.env)
    new.palace = new.home / "copy"
    assert held(new) == live and (new.palace / "other_files/home/identity.txt").read_text() == "then"
    new = store.restore("--at", "2020-01-01", "--dry-run", exit=2)
    assert "before the history starts" in new.done.stderr and set(files(new.home)) == {"daemon.log"}
    said = store.restore("--at", moment(), "--dry-run").done.stderr
    assert "last written" in said and "before the time that you ask for" in said


def test_restore_under_a_fresh_mount_and_over_a_fresh_palace(rig, store):
    rig.seed()
    with sqlite3.connect(rig.palace / "logstream.sqlite3") as db:
        db.executescript("CREATE TABLE events (n); INSERT INTO events VALUES (1), (2)")
    db.close()
    store.add()
    new = store.machine()
    new.root.mkdir()
    new.mount()
    store.restore(machine=new)
    assert story(new, 5) == story(rig, 5)
    new.live = dict(rig.live)
    new.verdict()

    # MemPalace has been started there, and has made a palace and a logstream.
    new = store.machine()
    new.root.mkdir()
    new.mount()
    new.client().put(900, 901).close()
    with sqlite3.connect(new.palace / "logstream.sqlite3") as db:
        db.execute("CREATE TABLE events (n)")
    db.close()
    said = store.restore(machine=new).done.stdout
    assert "replaces the palace that is there" in said and "history stays in the replica" in said
    with sqlite3.connect(new.palace / "logstream.sqlite3") as db:
        assert db.execute("SELECT count(*) FROM events").fetchone() == (2,)
    db.close()
    assert story(new, 900)[0][1] == "memory 900 version 0"
    new.live = dict(rig.live)
    new.verdict()


def test_restore_leaves_another_palaces_files_alone_and_leads_a_fresh_mempalace_to_its_own(rig, store):
    rig.seed()
    (rig.root / "config.json").write_text("{}")
    (rig.root / "notes.txt").write_text("MemPalace's")
    graph(rig.root / GRAPH, "old")
    store.add()
    graph(rig.root / GRAPH, "new")
    before = files(rig.root)
    said = rig.run("restore", "--from", store.url, rig.home / "second", env=store.env).stdout
    assert "MEMPALACE_PALACE_PATH" in said and files(rig.root) == before
    assert graph(rig.home / "second" / GRAPH) == ["old"]

    new = store.machine()
    new.palace = new.home / "data/memories"
    new.palace.parent.mkdir()
    (new.home / "data/notes.txt").write_text("the user's")
    assert "MEMPALACE_PALACE_PATH" not in store.restore(machine=new).done.stdout
    assert json.loads((new.home / ".config/mempalace/config.json").read_text()) == {"palace_path": str(new.palace)}
    assert graph(new.home / ".mempalace" / GRAPH) == ["old"]
    notes = [(new.home / directory / "notes.txt").read_text() for directory in ("data", ".config/mempalace")]
    assert notes == ["the user's", "MemPalace's"]
    assert "is not empty" in new.run("restore", "--from", store.url, new.home / ".local", env=store.env, exit=2).stderr


def test_two_machines_keep_a_branch_each_and_the_user_chooses(rig, store):
    rig.seed()
    store.add()
    new = store.restore()
    new.live = dict(rig.live)
    store.add(new)
    for machine, start in [(rig, 300), (new, 400)]:
        machine.client().put(start, start + 5).delete(start // 100, start // 100 + 1).close()
        store.sync(machine)
    ids = {machine: store.lag(machine)["branch"] for machine in (rig, new)}
    said = store.restore(exit=2).done.stderr
    assert "2 branches" in said and all(
        f"{id}, last written" in said and str(m.palace) in said for m, id in ids.items()
    )
    assert held(store.restore("--branch", ids[rig][:8])) == rig.live

    assert new.json("forget", "--id", "drawer_4", new.palace)["other_branches"][0].startswith(ids[rig])
    new.run("replica", "remove", store.url, "--branch", ids[new], "--yes", new.palace, exit=2)
    # Its own has to be whole before another goes.
    for name in store.names():
        if ids[new] in name and not name.endswith("head"):
            store.delete(name)
    new.run("replica", "remove", store.url, "--branch", ids[rig], new.palace, input="n\n", exit=1)
    new.run("replica", "remove", store.url, "--branch", ids[rig], "--yes", new.palace)
    assert branches(store) == [ids[new]] and held(store.restore()) == new.live


@pytest.mark.parametrize("rounds", [1, 2], ids=["its number is taken", "its number is free again"])
def test_a_clone_that_was_overtaken_starts_its_own_branch(rig, store, rounds):
    rig.seed()
    store.add()
    saved, live = rig.home / "clone", dict(rig.live)
    saved.mkdir()
    subprocess.run(["cp", "-a", rig.root, rig.home / ".local", saved], check=True)
    rig.client().put(300, 305).delete(0, 1).close()
    store.sync()
    if rounds == 2:
        rig.run("forget", "--id", "drawer_0")
    first, objects, rig.live = (store.lag()["branch"], dict(rig.live)), store.contents(), live

    for name in (".mempalace", ".local"):
        shutil.rmtree(rig.home / name)
        (saved / name).rename(rig.home / name)
    assert "a clone" in rig.run("replica", "remove", store.url, "--delete-objects", "--yes", exit=2).stderr
    rig.client().put(400, 405).close()
    assert "another machine has written" in store.sync().stderr
    assert objects.items() <= store.contents().items()
    for branch, live in [first, (store.lag()["branch"], rig.live)]:
        assert held(store.restore("--branch", branch)) == live


@pytest.mark.parametrize("harm", ["cut", "cut and compacted", "removed", "rotten"])
def test_a_damaged_ledger_never_takes_the_place_of_its_copy(rig, store, harm):
    rig.seed()
    store.add()
    rig.client().delete(0, 5).close()
    store.sync()
    branch, objects, ledger = store.lag()["branch"], store.contents(), rig.ledger()
    with ledger.open("r+b") as file:
        {
            "cut": lambda: file.truncate(5000),
            "removed": ledger.unlink,
            "rotten": lambda: os.pwrite(file.fileno(), b"rot", 5000),
        }[harm.split()[0]]()
    rig.run("heal")
    if harm == "cut and compacted":
        rig.client().put(900, 901).delete(900, 901).close()
        rig.run("forget", "--id", "drawer_900")
        assert store.lag()["branch"] != branch
    assert harm == "cut and compacted" or f"branch {branch} stays as it is" in store.sync().stderr
    assert objects.items() <= store.contents().items()
    assert [action for action, _ in story(store.restore("--branch", branch), 1)] == ["found", "deleted"]


def test_a_moved_palace_keeps_its_replica_and_a_copy_has_none(rig, store):
    rig.seed()
    store.add()
    branch, copy = store.lag()["branch"], shutil.copytree(rig.palace, rig.home / "copy")
    rig.run("heal", copy)
    assert rig.json("replica", "list", copy)["replicas"] == []
    rig.palace = rig.palace.rename(rig.home / "moved")
    rig.client().put(250, 255).close()
    store.sync()
    assert branches(store) == [branch] and held(store.restore()) == rig.live


def test_remove_takes_the_secrets_away_and_add_goes_on_where_it_was(rig, store):
    rig.seed().mount()
    store.add()
    before = store.contents()
    rig.run("replica", "remove", f"{store.url}/")
    rig.client().put(250, 255).close()
    rig.unmount()
    assert store.contents() == before and not list(rig.ledger_dir().glob("replica-*.json"))
    assert "has no replica" in store.sync(exit=2).stderr
    store.add()
    assert len(branches(store)) == 1 and set(before) <= set(store.names())
    rig.run("replica", "remove", store.url)
    rig.client().delete(0, 1).close()
    assert rig.json("forget", "--id", "drawer_0")["removed_replicas"][0].startswith(branches(store)[0])
    store.add()
    rig.run("replica", "remove", store.url, "--delete-objects", "--yes")
    assert store.names() == ["replica-copy.json", "replica.json"]
    assert "no whole copy" in store.restore(exit=2).done.stderr


def test_what_the_ledger_lacks_or_has_damaged_is_not_called_sent(rig, store):
    rig.seed()
    with (rig.root / "diary.jsonl").open("w") as file:
        file.truncate(2 << 30)
    assert "no replica has it" in store.add(exit=1).stderr
    (rig.root / "diary.jsonl").unlink()

    rig.client().put(250, 255).close()
    rig.run("heal")
    shutil.rmtree(rig.palace)
    with rig.ledger().open("r+b") as file:
        os.pwrite(file.fileno(), b"rot", rig.ledger().stat().st_size - 300)
    for _ in range(2):
        assert "is damaged, and so its copy is" in store.sync(exit=2).stderr and not store.lag()["up_to_date"]


def test_a_ledger_among_mempalaces_files_is_not_one_of_them(rig, store):
    rig.env["PALACEFS_LEDGER_DIR"] = str(rig.root / "ledgers")
    rig.seed()
    store.add()
    before = store.names()
    store.sync()
    assert store.names() == before and not (store.restore().root / "ledgers").exists()
