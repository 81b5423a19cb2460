"""Snapshots, their schedule, and the shrink alarm."""

import contextlib
import json
import os
import shlex
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import blake3
import pytest

from rig import damage, failing, files, until
from rig.disks import FragileDisk, SmallDisk


@pytest.fixture(params=[False, True], ids=["bare", "mounted"])
def seeded(rig, request):
    return rig.seed().mount() if request.param else rig.seed()


def listed(rig):
    return rig.json("snapshot", "list", rig.palace)["snapshots"]


def alarms(rig, standing):
    """The build without the mount has no `status`, and shows them in `check` alone."""
    found = rig.json("check", rig.root, exit=None)["alarms"]
    assert rig.json("status", rig.root, exit=int(standing))["alarms"] == found
    assert bool(found) == standing
    return found


def facts(graph, *new):
    with contextlib.closing(sqlite3.connect(graph, timeout=60)) as db, db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS facts (n)")
        db.executemany("INSERT INTO facts VALUES (?)", [(n,) for n in new])
        return [n for (n,) in db.execute("SELECT n FROM facts")]


def test_a_mass_deletion_raises_the_alarm_and_its_command_undoes_it(seeded):
    rig, whole = seeded, dict(seeded.live)
    facts(rig.root / "knowledge_graph.sqlite3", 1)
    rig.run("snapshot", "create", "--name", "it's; good")
    rig.client().delete(0, 20).close()
    alarms(rig, False)
    rig.client().delete(0, 220).close()
    facts(rig.root / "knowledge_graph.sqlite3", 2)
    (alarm,) = alarms(rig, True)
    assert (alarm["before"], alarm["now"]) == (250, 30) and alarm["undo"] in rig.run("check").stdout
    assert not rig.daemon or alarm["undo"] in rig.entries("alarm")[0]["reason"]
    assert "pinned" in rig.run("snapshot", "delete", "it's; good", exit=2).stderr

    shrunk, rig.live = rig.live, whole
    replaced = rig.json(*shlex.split(alarm["undo"])[1:])["replaced"]
    alarms(rig, False)
    assert facts(rig.root / "knowledge_graph.sqlite3") == [1]
    rig.run("snapshot", "export", replaced["name"], rig.home / "undone")
    rig.audit(shrunk, palace=str(rig.home / "undone"))
    assert facts(rig.home / "undone/knowledge_graph.sqlite3") == [1, 2]
    rig.verdict()


def test_snapshots_outlive_their_palace(seeded):
    rig = seeded
    rig.run("snapshot", "create", "--name", "good")
    shutil.rmtree(rig.palace)
    assert alarms(rig, True)[0]["now"] == 0
    assert "snapshot restore good" in rig.run("check", rig.palace, exit=2).stdout
    rig.run("snapshot", "restore", "good", rig.palace)
    rig.client().put(250, 400).close()
    rig.verdict()


def test_the_default_palace_is_found_again_after_its_removal(seeded):
    seeded.run("snapshot", "create", "--name", "good")
    shutil.rmtree(seeded.palace)
    seeded.run("snapshot", "restore", "good")
    seeded.verdict()


def test_an_alarm_stands_until_it_is_acknowledged_or_the_same_drawers_are_back(rig):
    rig.seed().mount().run("snapshot", "create")
    rig.palace.rename(rig.root / "palace.pre-rebuild-1")
    writer = rig.client().put(0, 20)
    until(lambda: "verdict=Alarm" in (rig.home / "daemon.log").read_text(), "the daemon to notice by itself")
    writer.put(20, 250)
    assert rig.json("status")["alarms"] == []
    writer.delete(0, 200)
    rig.run("status", exit=1)
    writer.put(1000, 1300).close()
    rig.unmount()
    rig.mount().run("status", exit=1)
    rig.run("acknowledge")
    rig.run("status")
    assert not any(snapshot["pinned"] for snapshot in listed(rig))


@pytest.mark.parametrize("mounted", [False, True])
def test_snapshots_taken_in_a_storm_are_each_healthy_and_consistent(rig, wal, mounted):
    rig.seed(wal, sync=30)
    graph, over = rig.palace / "knowledge_graph.sqlite3", threading.Event()
    facts(graph)
    if mounted:
        rig.mount()

    def write(client, first):
        for start in range(first, first + 100_000, 10):
            if over.wait(0 if mounted else 0.05):
                break
            client.put(start, start + 10)
            facts(graph, start)

    # Several writers would damage a bare palace by themselves.
    with ThreadPoolExecutor() as pool:
        writers = [
            pool.submit(write, rig.client(), first) for first in [10**6, 2 * 10**6, 3 * 10**6][: 3 if mounted else 1]
        ]
        try:
            until(lambda: len(rig.live) > 300, "the storm")
            taken = [(set(rig.live.copy()), rig.json("snapshot", "create")["snapshot"]["name"]) for _ in range(6)]
        finally:
            over.set()
    for writer in writers:
        writer.result()
    for acknowledged, name in taken:
        copy = rig.home / name
        rig.run("snapshot", "restore", name, "--to", copy)
        rig.run("check", copy)
        rows = rig.client(palace=str(copy)).call("contents")
        assert all(right for _, _, right in rows)
        assert acknowledged | set(facts(copy / graph.name)) <= {n for n, _, _ in rows}


def test_a_snapshot_after_one_percent_more_takes_under_a_tenth(rig):
    rig.options = {"dim": 384, "sync": 30}
    writer = rig.client().put(0, 3000, batch=3000)
    first = rig.json("snapshot", "create", "--name", "first")["snapshot"]["added_bytes"]
    before = rig.json("snapshot", "list")["bytes"]
    writer.put(3000, 3030).close()
    rig.run("snapshot", "create", "--name", "second")
    assert rig.json("snapshot", "list")["bytes"] - before < first / 10
    rig.run("snapshot", "delete", "first")
    rig.run("snapshot", "restore", "second")
    rig.verdict()
    for snapshot in listed(rig):
        rig.run("snapshot", "delete", snapshot["name"])
    assert rig.json("snapshot", "list")["bytes"] < 20_000


def test_restore_refuses_while_the_palace_is_open_and_keeps_parked_backups(seeded):
    rig = seeded
    rig.run("snapshot", "create", "--name", "good")
    parked = shutil.copytree(rig.segment(), rig.palace / "my-backup")
    saved, holder = files(parked), rig.client()
    assert f"(pid {holder.pid})" in rig.run("snapshot", "restore", "good", exit=1).stderr
    holder.close()
    rig.run("snapshot", "restore", "good")
    assert files(parked) == saved and sorted(os.listdir(rig.root)) == [".palacefs", "palace"][bool(rig.daemon) :]


def test_a_damaged_palace_is_saved_with_its_ledger_before_it_is_replaced(rig):
    rig.seed().run("snapshot", "create", "--name", "early")
    rig.client().put(250, 450).close()
    rig.run("heal")
    damage.bloat("link_lists.bin")(rig, rig.segment())
    damage.remove("data_level0.bin")(rig, rig.segment())
    replaced = rig.json("snapshot", "restore", "early")["replaced"]
    rig.run("snapshot", "restore", replaced["name"])
    rig.run("heal")
    rig.verdict()


def test_a_palace_with_a_sound_index_is_saved_with_its_ledger_too(rig):
    rig.seed().run("snapshot", "create", "--name", "early")
    rig.client().put(250, 290).close()
    rig.run("heal")
    rig.sql("DELETE FROM embeddings_queue")
    replaced = rig.json("snapshot", "restore", "early")["replaced"]
    rig.run("snapshot", "restore", replaced["name"])
    rig.run("heal")
    rig.verdict()


def test_a_palace_with_a_corrupt_database_can_be_restored(seeded):
    seeded.run("snapshot", "create", "--name", "good")
    (seeded.palace / "chroma.sqlite3").write_bytes(b"garbage" * 999)
    seeded.run("snapshot", "restore", "good")
    seeded.verdict()


def test_damage_to_the_vault_is_found_and_never_restored(rig):
    rig.seed().run("snapshot", "create", "--name", "good")
    rig.run("snapshot", "verify")
    damage.poke(max(rig.root.glob(".palacefs/blocks/*"), key=lambda block: block.stat().st_size), 900, b"rot")
    before = files(rig.root)
    assert "does not match its hash" in rig.run("snapshot", "verify", exit=1).stdout
    assert "does not match its hash" in rig.run("snapshot", "restore", "good", exit=2).stderr
    assert files(rig.root) == before
    rig.run("snapshot", "create", "--name", "again")
    rig.run("snapshot", "verify")
    manifest = next(rig.root.glob(".palacefs/snapshots/*"))
    manifest.write_text(manifest.read_text().replace('"format":2', '"format":3'))
    assert "upgrade palacefs" in rig.run("snapshot", "list", exit=2).stderr


def test_bad_names_and_places_are_refused(rig):
    rig.seed().run("snapshot", "create", "--name", "../../x")
    assert "already a snapshot" in rig.run("snapshot", "create", "--name", "../../x", exit=2).stderr
    assert "1 to 200" in rig.run("snapshot", "create", "--name", " ", exit=2).stderr
    assert "no snapshot" in rig.run("snapshot", "restore", "y", exit=2).stderr
    (rig.root / "documents").mkdir()
    (rig.root / "documents/thesis").touch()
    assert "not empty" in rig.run("snapshot", "export", "../../x", rig.root / "documents", exit=2).stderr
    assert "not a palace" in rig.run("snapshot", "restore", "../../x", rig.root / "documents", exit=2).stderr


@pytest.mark.parametrize("limit", ["--snapshot-keep=2", "--snapshot-budget=1KB"])
def test_the_daemon_takes_snapshots_when_something_changed_and_prunes_its_own(rig, limit):
    rig.seed().run("snapshot", "create", "--name", "mine")
    writer = rig.mount("--snapshot-every=100ms", limit).client()
    for count in (260, 270, 280):
        writer.put(count - 10, count)
        until(lambda: listed(rig)[-1]["drawers"]["mempalace_drawers"] == count, "a snapshot")  # noqa: B023
    until(lambda: len(listed(rig)) == (3 if "keep" in limit else 2), "the pruning")
    before = listed(rig)
    rig.run("tend", "--snapshot-every=1ms", rig.root, rig.palace)
    assert listed(rig) == before and before[0]["name"] == "mine"
    rig.run("snapshot", "verify")


@pytest.mark.parametrize(
    "step", ["snapshot-frozen", "snapshot-stored", "restore-unpacked", "restore-saved", "restore-swapped"]
)
def test_a_power_cut_during_a_restore_or_its_snapshot_loses_nothing(rig, step):
    disk = FragileDisk(rig)
    early = dict(rig.seed().live)
    rig.run("snapshot", "create", "--name", "early", rig.palace)
    rig.client().put(250, 400).close()
    disk.sync()
    rig.run("snapshot", "restore", "early", rig.palace, env={"PALACEFS_CRASH_AT": step}, exit=-9)
    disk.cut_power()
    disk.restart()
    rig.run("snapshot", "verify", rig.palace)
    rig.audit(early if step == "restore-swapped" else rig.live)
    rig.run("snapshot", "restore", "early", rig.palace)
    rig.audit(early)
    rig.run("snapshot", "restore", listed(rig)[1]["name"], rig.palace)
    rig.verdict()
    assert sorted(os.listdir(rig.root)) == [".palacefs", "palace"]


def test_a_full_disk_during_a_restore_or_a_snapshot_loses_nothing(rig):
    disk = SmallDisk(rig, 16)
    early = dict(rig.seed().live)
    rig.run("snapshot", "create", "--name", "early", rig.palace)
    rig.client().put(250, 400).close()
    before = files(rig.root)
    for room in range(0, 8 << 20, 100 << 10):
        disk.fill(leave=room)
        done = rig.run("snapshot", "restore", "early", rig.palace, exit=None)
        if done.returncode == 0:
            break
        assert "No space" in done.stderr and files(rig.root) == before
        rig.run("snapshot", "verify", rig.palace)
    disk.free()
    assert room > 500 << 10
    rig.audit(early)


def test_a_read_error_while_deleting_a_snapshot_harms_no_other(rig):
    rig.seed(dim=384).run("snapshot", "create", "--name", "first")
    before = set(rig.root.glob(".palacefs/blocks/*"))
    rig.client().put(250, 260).close()
    rig.run("snapshot", "create", "--name", "second")
    blocks = set(rig.root.glob(".palacefs/blocks/*")) - before
    assert (
        "its blocks stay" in rig.run("snapshot", "delete", "first", exit=2, under=failing("read", "EIO", blocks)).stderr
    )
    rig.run("snapshot", "restore", "second")
    rig.verdict()


@pytest.mark.parametrize("limit", ["--snapshot-keep=1", "--snapshot-budget=1KB"])
def test_snapshots_of_a_malformed_database_are_marked_and_push_out_no_sound_one(rig, limit):
    rig.seed().mount("--snapshot-every=100ms", limit)
    (sound,) = until(lambda: listed(rig), "a snapshot")
    rig.sql("DELETE FROM embedding_fulltext_search_data WHERE id > 10")
    for n in range(3):
        last = listed(rig)[-1]
        rig.sql(f"PRAGMA user_version = {n + 1}")
        until(lambda: listed(rig)[-1] != last and len(listed(rig)) == 2, "the next, and the pruning")  # noqa: B023
    verified = rig.json("snapshot", "verify", exit=1)["snapshots"]
    assert verified[0] == {"name": sound["name"], "intact": True, "error": None}
    assert "true copy of a damaged palace" in verified[-1]["error"]


def edit_manifest(rig, edit):
    """With a true hash, as a manifest from elsewhere would have."""
    (manifest,) = rig.root.glob(".palacefs/snapshots/*")
    summary, body = map(json.loads, manifest.read_text().splitlines()[:2])
    edit(summary, body["entries"])
    lines = f"{json.dumps(summary)}\n{json.dumps(body)}\n"
    manifest.write_text(f"{lines}{blake3.blake3(lines.encode()).hexdigest()}\n")


def test_verify_looks_into_a_snapshot_that_was_stored_unchecked(rig):
    rig.seed().sql("DELETE FROM embedding_fulltext_search_data WHERE id > 10")
    rig.run("snapshot", "create")
    edit_manifest(rig, lambda summary, _: (summary.pop("checked"), summary.pop("flaw")))
    assert "full-text table is damaged" in rig.run("snapshot", "verify", exit=1).stdout


@pytest.mark.parametrize("place", ["../victim", "{home}/victim", "documents", "link", "new"])
def test_a_manifest_does_not_choose_where_it_is_restored(rig, place):
    rig.seed().run("snapshot", "create", "--name", "good")
    for directory in (rig.home / "victim", rig.root / "documents"):
        directory.mkdir()
        (directory / "thesis").write_text("mine")
    shutil.copy(rig.palace / "chroma.sqlite3", rig.home / "victim")
    (rig.root / "link").symlink_to(rig.home / "victim")
    edit_manifest(rig, lambda summary, _: summary.update(palace=place.format(home=rig.home)))
    before = files(rig.home)
    assert "name the palace" in rig.run("snapshot", "restore", "good", exit=2).stderr
    assert files(rig.home) == before


def test_nothing_is_restored_through_a_symlink_in_a_manifest(rig):
    rig.seed().run("snapshot", "create", "--name", "good")
    links = [("out", str(rig.home)), ("out/planted", "anything")]
    edit_manifest(rig, lambda _, all: all.extend(all[0] | {"path": p, "content": {"symlink": to}} for p, to in links))
    assert "outside the palace" in rig.run("snapshot", "restore", "good", exit=2).stderr
    assert not (rig.home / "planted").is_symlink()


@pytest.mark.parametrize("accident", ["deletion", "truncation"])
def test_an_alarm_after_a_restore_recommends_the_snapshot_that_has_the_drawers(seeded, accident):
    rig = seeded
    rig.run("snapshot", "create", "--name", "good")
    if accident == "deletion":
        rig.client(live={}).delete(0, 130).close()
    else:
        os.truncate(rig.palace / "chroma.sqlite3", 50_000)
    rig.run("snapshot", "restore", "good")
    shutil.rmtree(rig.palace)
    (alarm,) = alarms(rig, True)
    # A mount has made a truncated database again by the time that the restore keeps what it replaces.
    assert alarm["before"] == 250 and (alarm["snapshot"] == "good" or (rig.daemon and accident == "truncation"))
    rig.run(*shlex.split(alarm["undo"])[1:])
    rig.verdict()


def test_a_renamed_collection_raises_no_alarm_and_is_still_watched(seeded):
    rig = seeded
    rig.run("snapshot", "create", "--name", "good")
    alarms(rig, False)
    client = rig.client()
    client.call("modify", name="renamed")
    alarms(rig, False)
    client.delete(0, 200)
    (alarm,) = alarms(rig, True)
    assert (alarm["collection"], alarm["before"], alarm["now"], alarm["snapshot"]) == ("renamed", 250, 50, "good")
