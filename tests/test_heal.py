"""Salvage, rebuilds, the queue's numbering, and the heal command."""

import pickle
import shutil
import struct
import sys

import pytest

from rig import PICKLE, Refused, damage, files, until
from rig.disks import FragileDisk, SmallDisk

ANY_DAMAGE = damage.SALVAGEABLE | damage.NUMBERING | damage.DESTRUCTIVE
# src/guard/model/matrix.rs heals every kind. These show that Chroma takes what each kind of cure leaves: a rebuild, a
# graft, and each watermark set right.
OLD_DAMAGE = ["pickle torn", "links huge", "both watermarks poisoned", "vector watermark past its index"]
NEW_DAMAGE = ["links a fifo", "segment removed", "vectors rotted", "metadata watermark in digits"]


def set_aside(rig, stamp):
    return rig.segment().rename(f"{rig.segment()}.drift-{stamp}")


def drawers(ids):
    return sorted(int(name.split("_")[1]) for name in ids)


@pytest.mark.parametrize("kind", OLD_DAMAGE)
def test_damage_older_than_the_guard_is_healed_at_mount(rig, kind):
    ANY_DAMAGE[kind][0](rig.seed(), rig.segment())
    rig.mount()
    assert len(rig.entries("healed")) == 1
    rig.client().put(250, 400).close()
    rig.verdict()
    assert sum(path.lstat().st_size for path in rig.palace.rglob("link_lists.bin")) < 1 << 20


@pytest.mark.parametrize("kind", NEW_DAMAGE)
def test_damage_through_the_mount_is_healed_before_the_next_load(rig, kind):
    ANY_DAMAGE[kind][0](rig.seed().mount(), rig.segment())
    rig.client().put(250, 400).close()
    rig.verdict()


@pytest.mark.parametrize("kind", ["segment removed", "pickle torn", "vectors rotted"])
def test_a_process_that_came_before_the_damage_still_loads_a_whole_index(rig, kind):
    early = rig.seed().mount().client()
    ANY_DAMAGE[kind][0](rig, rig.segment())
    assert sorted(early.call("contents")) == [[n, 0, True] for n in range(250)]


def test_a_palace_of_any_name_is_healed_when_chroma_loads_it_and_not_before(rig):
    rig.palace = rig.root / "work"
    damage.SALVAGEABLE["neighbour out of range"][0](rig.seed(), rig.segment())
    before = files(rig.palace)
    rig.mount().sql("SELECT 1 FROM segments")
    assert files(rig.palace) == before
    rig.verdict()


def test_no_heal_only_reports(rig):
    damage.SALVAGEABLE["pickle torn"][0](rig.seed(), rig.segment())
    before = files(rig.palace)
    rig.mount("--no-heal").sql("SELECT 1 FROM segments")
    (entry,) = rig.entries("reported")
    rig.unmount()
    assert "cut short" in entry["reason"] and files(rig.palace) == before


def test_a_healthy_palace_gets_its_dimensionality_once_and_is_then_not_rewritten(rig):
    rig.seed().mount().unmount()
    assert pickle.loads((rig.segment() / PICKLE).read_bytes())["dimensionality"] == 24

    def stamps():
        return {path: path.stat().st_ctime_ns for path in rig.palace.rglob("*") if path.is_file()}

    before = stamps()
    rig.mount().sql("SELECT 1 FROM segments")
    rig.run("heal")
    assert rig.preflight("old") == [] and rig.entries("refused") == []
    rig.unmount()
    assert {path: stamp for path, stamp in stamps().items() if "seals" not in path.parts}.items() <= before.items()


def test_salvage_takes_the_newest_copy_and_leaves_the_deleted_dead(rig):
    set_aside(rig.seed(), "20260518-101500")
    rig.client().put(250, 300).put(10, 40, version=1).delete(60, 80).retag(100, 120).put(300, 500).close()
    set_aside(rig, "20260831-094810")
    rig.client().put(500, 700).close()
    before = files(rig.palace)
    planned = rig.report("heal", "--dry-run")
    assert files(rig.palace) == before and not (rig.palace / ".palacefs").exists()
    healed = rig.report("heal")
    assert healed["recoverable"] == planned["recoverable"] and set(healed["recoverable"]) == {"salvage"}
    assert drawers(healed["doubtful"]) == list(range(100, 120))
    rig.verdict()


def test_a_pickle_torn_early_yields_what_survives_and_the_rest_is_listed(rig):
    rig.seed()
    damage.cut(PICKLE, 0.25)(rig, rig.segment())
    torn = (rig.segment() / PICKLE).read_bytes()
    lost = drawers(rig.report("heal", exit=1)["lost"])
    assert 80 < len(lost) < 120
    assert sorted(n for n, _, right in rig.client().call("contents") if not right) == lost
    rig.close_clients()
    assert [path.read_bytes() for path in (rig.palace / ".palacefs/replaced").rglob(PICKLE)] == [torn]
    assert f"    drawer_{lost[0]}\n" in rig.run("heal", exit=1).stdout


@pytest.mark.parametrize("migrated", [False, True])
def test_a_palace_of_chromadb_0_6_is_healed_for_either_chroma(rig, migrated):
    rig.options = {"m": 8}
    rig.client("legacy").put(0, 250).delete(5, 9).close()
    if migrated:
        rig.client().close()
    damage.garble("header.bin")(rig, rig.segment())
    rig.run("heal")
    if not migrated:
        rig.client("legacy").delete(20, 30).put(250, 400).close()
        rig.audit(stack="legacy")
    rig.mount().client().put(400, 600).close()
    rig.verdict()


@pytest.mark.parametrize(("space", "dim", "m"), [("cosine", 384, 16), ("l2", 3, 8), ("ip", 50, 32)])
def test_a_rebuilt_index_has_its_collections_parameters_and_chromas_recall(rig, space, dim, m):
    rig.options = {"space": space, "dim": dim, "m": m, "sync": 1000}
    writer = rig.client().put(0, 4000, batch=1000)
    own, _ = writer.call("recall", drawers=list(rig.live.items()))
    writer.close()
    header = (rig.segment() / "header.bin").read_bytes()
    rig.mount().unmount()
    shutil.rmtree(rig.segment())
    assert rig.report("heal")["recoverable"] == {"ledger": 3999}
    rebuilt = (rig.segment() / "header.bin").read_bytes()
    assert (rebuilt[20:52], rebuilt[60:84], rebuilt[92:]) == (header[20:52], header[60:84], header[92:])
    assert struct.unpack("<d", rebuilt[84:92]) == pytest.approx(struct.unpack("<d", header[84:92]))
    reader = rig.client()
    assert reader.call("recall", drawers=list(rig.live.items()))[0] >= own - 0.01
    reader.put(4000, 5000, batch=1000).close()
    rig.verdict()


def test_an_emptied_queue_goes_on_numbering_and_its_rows_come_from_the_ledger(rig):
    rig.seed().mount()
    rig.client().put(250, 280).delete(0, 5).close()
    rig.sql("DELETE FROM embeddings_queue")
    rig.client().put(280, 320).close()
    rig.verdict()


@pytest.mark.parametrize("kind", ["numbering restarted", "metadata poisoned"])
def test_acknowledged_writes_that_chroma_ignored_are_kept(rig, kind):
    rig.options = {"sync": 50000}
    rig.client().put(0, 100).close()
    rig.mount().unmount()
    if kind == "numbering restarted":
        rig.sql("DELETE FROM embeddings_queue")
    else:
        damage.set_watermark("METADATA", damage.POISON)(rig, None)
    rig.client().put(100, 130).put(0, 10, version=1).close()
    assert rig.sql("SELECT count(*) FROM embeddings") == [(100,)]
    rig.mount().client().put(130, 140).close()
    rig.verdict()


def test_a_running_writer_outlasts_a_poisoned_watermark(rig):
    writer = rig.seed().mount().client().put(250, 260)
    damage.set_watermark("%", damage.POISON)(rig, None)
    until(lambda: rig.entries("healed"), "the guard to notice")
    writer.put(260, 500)
    rig.verdict()


@pytest.mark.parametrize("how", ["copied", "renamed", "unmounted"])
def test_a_restored_database_finds_the_vectors_that_it_had(rig, how):
    rig.seed().mount()
    database, then = rig.palace / "chroma.sqlite3", dict(rig.live)
    backup = shutil.copy(database, rig.root / "older")
    rig.client().put(0, 50, version=1).delete(50, 80).put(250, 500).close()
    if how == "unmounted":
        rig.unmount()
    (shutil.move if how == "renamed" else shutil.copy)(backup, database)
    if how == "unmounted":
        rig.mount()
    rig.live = then
    rig.client().put(0, 20, version=2).put(600, 750).close()
    shutil.rmtree(rig.segment())
    rig.verdict()


EMBEDDER = """import json, sys, numpy as np
basis = np.random.default_rng(0).normal(size=(16, 24)) / 20
for line in sys.stdin:
    asked = json.loads(line)
    print(asked["id"], file=open(sys.argv[1], "a"))
    _, n, _, version = asked["text"].split()
    vector = np.random.default_rng([int(n), int(version) + int(sys.argv[2])]).normal(size=16) @ basis
    print(json.dumps({"id": asked["id"], "vector": vector.tolist()}))
"""


@pytest.mark.parametrize("mounted", [False, True])
def test_embed_with_makes_only_the_lost_vectors_and_only_with_the_right_embedder(rig, mounted):
    shutil.rmtree(rig.seed().segment())
    if mounted:
        rig.mount()
    (rig.home / "embed.py").write_text(EMBEDDER)
    command = f"{sys.executable} {rig.home}/embed.py {rig.home}/asked"
    for wrong, complaint in [
        (f"{command} 1", "does not reproduce the known vector"),
        ("exit 3", "exit status: 3"),
        ("echo nonsense", "line 1"),
        ("echo '[1, 2]'", "2 dimensions"),
        ("cat >/dev/null", "answered for 0 of"),
    ]:
        assert complaint in rig.run("heal", "--embed-with", wrong, exit=2).stderr
    assert len(rig.report(exit=1)["lost"]) == 199
    (rig.home / "asked").unlink()
    assert rig.report("heal", "--embed-with", f"{command} 0")["recoverable"] == {"embedder": 199}
    asked = drawers((rig.home / "asked").read_text().split())
    assert asked[:199] == list(range(199)) and len(asked) <= 199 + 5
    rig.verdict()


@pytest.mark.parametrize(
    "step",
    [
        "ledger-written",
        "ledger-synced",
        "draft-data-written",
        "draft-written",
        "draft-synced",
        "swapped",
        "swap-synced",
        "database-mended",
    ],
)
def test_a_heal_cut_off_by_a_power_cut_can_be_run_again(rig, step):
    disk = FragileDisk(rig)
    damage.SALVAGEABLE["pickle torn"][0](rig.seed(), rig.segment())
    disk.sync()
    rig.run("heal", rig.palace, env={"PALACEFS_CRASH_AT": step}, exit=-9)
    disk.cut_power()
    disk.restart()
    assert rig.report("heal")["lost"] == []
    rig.verdict()


def test_a_heal_that_runs_out_of_disk_leaves_the_palace_no_worse(rig):
    disk = SmallDisk(rig, 8)
    damage.SALVAGEABLE["pickle torn"][0](rig.seed(), rig.segment())
    before, failures = files(rig.segment()), 0
    for room in range(0, 1 << 20, 16 << 10):
        disk.fill(leave=room)
        done = rig.run("heal", rig.palace, exit=None)
        if done.returncode == 0:
            break
        failures += 1
        assert done.returncode == 2 and ("No space" in done.stderr or "is full" in done.stderr), done
        assert files(rig.segment()) == before or rig.report(exit=None)["with_vector"] == 250
    assert failures >= 3
    disk.free()
    rig.verdict()


@pytest.mark.parametrize("kind", ["neighbour out of range", "pickle missing", "segment removed"])
def test_an_index_that_cannot_be_healed_yet_is_not_handed_to_chroma(rig, kind):
    disk = SmallDisk(rig, 8)
    reader = rig.seed().mount().client()
    ANY_DAMAGE[kind][0](rig, rig.segment())
    disk.fill(leave=24 << 10)
    with pytest.raises(Refused, match="Error"):
        reader.call("search", n=7)
    disk.free()
    assert 7 in reader.call("search", n=7)
    rig.verdict()


def test_searches_of_a_rebuilt_index_find_their_way_between_dense_clusters(rig):
    rig.options = {"dim": 128, "m": 8, "clusters": 60, "texts": False}
    writer = rig.client().put(0, 20_000, batch=5000)
    own, _ = writer.call("recall", drawers=list(rig.live.items()), queries=1000)
    writer.close()
    (rig.segment() / "header.bin").write_text("damage")
    rig.run("heal", rig.palace)
    rebuilt, _ = rig.client().call("recall", drawers=list(rig.live.items()), queries=1000)
    assert rebuilt >= own - 0.01


@pytest.mark.parametrize("mounted", [False, True])
def test_an_update_that_came_before_its_drawer_is_not_taken_for_its_vector(rig, mounted):
    rig.seed()
    if mounted:
        rig.mount()
    rig.client().put(300, 305, version=1, how="update").put(300, 305, how="add").retag(300, 305).close()
    for _ in range(2):
        rig.run("heal")
    rig.verdict()


@pytest.mark.parametrize("ledger", [False, True])
def test_an_ignored_add_of_a_drawers_old_vector_does_not_undo_its_update(rig, ledger):
    rig.seed()
    if ledger:
        rig.run("heal")
    rig.client().put(10, 15, version=1, how="update").put(10, 15, how="add").retag(10, 15).close()
    rig.run("check")
    for _ in range(2):
        rig.run("heal")
    rig.verdict()


@pytest.mark.parametrize("deleted", [0, 10, 110], ids=["alone", "with a graft", "with a rebuild"])
def test_lost_lengths_are_noticed_and_healed_without_a_ledger(rig, deleted):
    lengths = rig.seed().segment() / "length.bin"
    lengths.write_bytes(bytes(lengths.stat().st_size))
    rig.sql("DELETE FROM embeddings WHERE id <= ?", deleted)
    assert (
        f"{200 - deleted} drawers have a vector that is not theirs" in rig.report("check", "--quick", exit=1)["reasons"]
    )
    rig.run("heal", "--quick")
    assert sorted(rig.client().call("directions")) == list(range(deleted, 250))
    rig.run("check", "--quick")


def test_rot_in_a_copy_that_was_taken_back_and_put_in_again_is_named_as_doubtful(rig):
    def put_back(name):
        shutil.rmtree(rig.palace)
        shutil.copytree(rig.home / name, rig.palace)

    rig.seed(space="l2").run("heal", rig.palace)
    shutil.copytree(rig.palace, rig.home / "old")
    rig.mount().client().put(0, 250, 1).close()
    rig.unmount()
    shutil.copytree(rig.palace, rig.home / "new")
    put_back("old")
    rig.run("heal", rig.palace)
    put_back("new")
    damage.each_slot(140, bytes(40), range(30, 60))(rig, rig.segment())
    for command in ("check", "heal", "check"):
        (collection,) = rig.json(command, rig.palace)["palaces"][0]["collections"]
        assert len(collection["doubtful"]) == 30
