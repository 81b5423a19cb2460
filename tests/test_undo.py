"""`undo` brings drawers back and never takes one away, and the user is told when it is needed."""

import json
import shlex
import shutil
import subprocess

import pytest

from rig import BINARY, files, until
from rig.history import dump, moment, story


def undo(rig, *filters, exit=0):
    done = rig.json("undo", "--yes", *filters, rig.palace, exit=exit)
    return sorted(change["id"] for change in done["undone"]), {left["id"]: left["reason"] for left in done["left"]}


def named(*ranges):
    return sorted(f"drawer_{n}" for ns in ranges for n in ns)


@pytest.mark.parametrize("mounted", [True, False])
def test_a_window_is_taken_back_under_a_running_writer(rig, mounted, wal):
    rig.seed(wal).mount()
    if not mounted:
        rig.unmount()
    writer = rig.client().delete(200, 205)
    since = moment()
    writer.delete(0, 10).put(10, 20, version=1).put(10, 15, version=2).put(0, 2, version=3).put(300, 305)
    until_ = moment()
    writer.put(19, 20, version=4).put(9, 10, version=4)
    left = dict.fromkeys(named([0, 1, 9, 19]), "changed_again")
    assert undo(rig, "--since", since, "--until", until_) == (named(range(2, 9), range(10, 19)), left)
    rig.live.update(dict.fromkeys([*range(2, 9), *range(10, 19)], 0))
    assert writer.call("containing", text="memory 5 version 0") == 1
    assert writer.put(400, 520).call("search", n=5)[0] == 5
    rig.verdict()


@pytest.mark.parametrize("stack", ["new", "legacy"])
def test_every_field_comes_back_with_its_type_and_nothing_else_stays(rig, stack):
    writer = rig.mount().client(stack)
    metadata = {"i": 2**62, "f": 1.0, "t": True, "s": "é\n'", "tiny": 1.1e-300} | (
        {"l": [1.5, 2.0]} if stack == "new" else {}
    )
    ids, vectors = ["full", "bare"], [[1.0] * 24, [0.5] * 23 + [2.0]]
    writer.call(
        "send", how="add", ids=ids[:1], embeddings=vectors[:1], documents=["a"], uris=["u"], metadatas=[metadata]
    )
    writer.call("send", how="add", ids=ids[1:], embeddings=vectors[1:])
    before = dump(rig, stack=stack)
    others = [{"i": 1.5, "l": "one", "new": 1}, {"new": False}]
    writer.call("send", how="upsert", ids=ids, embeddings=vectors[::-1], documents=["b", "c"], metadatas=others)
    writer.close()
    after = dump(rig, stack=stack)
    assert undo(rig, "--id", "full", "--id", "bare") == (sorted(ids), {})
    assert dump(rig, stack=stack) == before
    undo(rig, "--id", "full")
    assert dump(rig, stack=stack)["mempalace_drawers"][1]["full"] == after["mempalace_drawers"][1]["full"]


def test_it_never_deletes_and_says_so(rig):
    rig.seed().mount().client().put(250, 251).delete(0, 1).close()
    assert undo(rig, "--id", "drawer_0") == (["drawer_0"], {})
    for name in named([0, 1, 250]):
        assert undo(rig, "--id", name, exit=1) == ([], {name: "would_delete"})
    assert [action for action, _ in story(rig, 0)] == ["found", "deleted", "added"]
    rig.live[0] = 0
    rig.verdict()


def test_it_asks_first_and_a_dry_run_changes_nothing(rig):
    rig.seed().mount().client().delete(0, 10).close()
    before = files(rig.palace)
    assert "deleted 2 drawers in wing wing_3" in rig.run("undo", "--dry-run").stdout
    for answer in ("", "n\n"):
        assert "nothing was changed" in rig.run("undo", input=answer, exit=1).stderr
    assert files(rig.palace) == before
    assert "brought back 2 drawers" in rig.run("undo", "--wing", "wing_3", input="Yes\r\n").stdout
    rig.live |= {3: 0, 8: 0}
    rig.verdict()


def test_a_drawer_that_changes_while_the_question_stands_is_left_alone(rig):
    writer = rig.seed().mount().client().put(0, 2, version=1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    asking = rig.spawn(BINARY, "undo", **pipes)
    assert asking.stderr.read(10) == "Bring back"
    writer.delete(0, 1).put(300, 500)
    assert "left alone, 1 drawer (changed again since): drawer_0" in asking.communicate("y\n")[0]
    rig.live[1] = 0
    rig.verdict()


@pytest.mark.parametrize("since", ["nothing", "made again", "written to"])
def test_a_dropped_collection_comes_back(rig, since):
    writer = rig.seed().mount().client().put(250, 260).delete(0, 5)
    before, start, live = dump(rig), moment(), dict(rig.live)
    writer.call("drop")
    if since != "nothing":
        writer = rig.client()
    if since == "written to":
        writer.put(7, 8, version=1).put(900, 901)
        live |= {7: 1, 900: 0}
    undone, left = undo(rig, "--since", start)
    assert (len(undone), left) == ((254, {"drawer_7": "changed_again"}) if since == "written to" else (255, {}))
    assert since == "written to" or dump(rig) == before
    rig.live = live
    rig.verdict()


def test_an_undo_that_is_killed_can_be_run_again(rig):
    writer = rig.mount().client().put(0, 2500, batch=1250)
    live = dict(rig.live)
    writer.delete(0, 2400).close()
    rig.run("undo", "--yes", env={"PALACEFS_CRASH_AT": "undone"}, exit=-9)
    assert len(undo(rig)[0]) == 400
    rig.live = live
    rig.verdict()


def mine(writer, source, count, version=0):
    ids, metadata = [f"{source}_{version}_{n}" for n in range(count)], {"wing": "mined", "source_file": source}
    writer.call("send", how="delete", where={"source_file": source})
    writer.call(
        "send", how="add", ids=ids, embeddings=[[n + 1.0] * 24 for n in range(count)], metadatas=[metadata] * count
    )


def command_in(text):
    return shlex.split(text.split("`")[1])[1:]


def test_a_deleted_wing_is_logged_with_the_line_that_reverses_it_and_mining_is_not(rig):
    told = rig.home / "told $HOME.json"
    writer = rig.seed().mount("--on-alarm", f"cat >> {shlex.quote(str(told))}").client()
    for version in range(2):
        mine(writer, "a.md", 30, version)
        mine(writer, "b.md", 30, version)
    wing = "-it's $(small)"
    writer.call("send", how="add", ids=["x", "y"], embeddings=[[1.0] * 24] * 2, metadatas=[{"wing": wing}] * 2)
    before = dump(rig)
    assert rig.entries("alarm") == []
    writer.call("send", how="delete", where={"wing": wing})
    event = json.loads(until(lambda: told.exists() and told.read_text(), "the command"))
    assert rig.entries("alarm") == [event] and f"deleted 2 drawers in wing {wing};" in event["reason"]
    assert told.stat().st_mode & 0o077 == 0
    rig.run(*command_in(event["reason"]), "--yes")
    assert dump(rig) == before and rig.entries("alarm") == [event]


def test_the_shrink_alarm_recommends_undo_and_ends_with_it(rig):
    rig.seed().mount().run("snapshot", "create")
    live = dict(rig.live)
    rig.client().delete(0, 200).put(300, 310).close()
    (alarm,) = rig.json("status", exit=1)["alarms"]
    assert f"`{alarm['recommended']}`" in rig.run("status", exit=1).stdout
    rig.run(*shlex.split(alarm["recommended"])[1:], "--yes")
    assert rig.json("status")["alarms"] == []
    rig.live |= live
    rig.verdict()


def test_status_says_first_whether_the_memories_are_safe(rig):
    rig.seed().client(name="mempalace_closets", live={}).put(0, 7).close()
    assert "250 drawers, and 7 closets, with no history yet" in rig.run("status").stdout
    rig.mount().run("snapshot", "create")
    lines = rig.run("status").stdout.splitlines()
    assert "250 drawers, and 7 closets, protected up to" in lines[1] and str(rig.ledger_dir()) in lines[2]
    (found,) = rig.json("status")["protection"]
    assert [copy["kind"] for copy in found["copies"] if copy["bytes"] > 0] == ["ledger", "snapshots"]
    assert found["advice"] is None and found["history_from"] <= found["protected_until"]
    rig.unmount()
    stopped = moment()
    rig.client().put(250, 251).close()
    (found,) = rig.json("status")["protection"]
    assert "palacefs mount" in found["advice"] and found["protected_until"] < stopped
    shutil.rmtree(rig.root)
    assert (
        f"the palace is gone; `palacefs restore {rig.palace}`"
        in rig.run("status", env={"MEMPALACE_CONFIG_DIR": str(rig.root)}).stdout
    )
