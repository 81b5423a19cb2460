"""The ledger has every vector, the right one, and for no longer than it should."""

import json
import os
import random
import shutil
import struct

import pytest

from rig import PICKLE, damage, until


def lose_index(rig):
    for directory in rig.palace.glob("*-*"):
        shutil.rmtree(directory)
    shutil.rmtree(rig.palace / ".palacefs/replaced", ignore_errors=True)


@pytest.mark.parametrize("texts", [True, False], ids=["texts", "no texts"])
def test_every_kind_of_change_in_several_collections_comes_back(rig, texts):
    rig.mount()
    kinds = {
        space: {"name": f"in_{space}", "space": space, "dim": dim, "texts": texts}
        for space, dim in [("cosine", 24), ("l2", 1), ("ip", 130)]
    }
    lives = {space: {} for space in kinds}
    writers = [rig.client(live=lives[space], **kinds[space]) for space in kinds]
    for change in [
        lambda w: w.put(0, 200, how="add"),
        lambda w: w.put(0, 20, version=1, how="update").put(10, 30, version=2, how="add").retag(15, 50),
        lambda w: w.delete(40, 70).put(60, 80, version=3, how="update").put(45, 55, version=4, how="add"),
        lambda w: w.retag(50, 60).put(200, 400),
    ]:
        for writer in writers:
            change(writer)
    rig.close_clients()
    rig.unmount()
    lose_index(rig)
    rig.run("heal")
    for space in kinds:
        rig.audit(lives[space], **kinds[space])


def test_the_ledger_catches_up_with_use_while_unmounted(rig):
    rig.seed().mount().unmount()
    rig.client().put(0, 30, version=1).retag(30, 60).delete(60, 90).put(250, 500).close()
    rig.mount().unmount()
    lose_index(rig)
    rig.mount().verdict()


def test_a_vector_that_the_ledger_knows_to_be_outdated_is_never_used(rig):
    rig.seed().mount().unmount()
    old = shutil.copytree(rig.segment(), rig.home / "old")
    rig.client().put(0, 30, version=1).retag(30, 60).put(250, 450).close()
    segment = rig.segment()
    lose_index(rig)
    shutil.copytree(old, f"{segment}.drift-20260101-000000")
    lost = {int(name.split("_")[1]) for name in rig.report("heal", exit=1)["lost"]}
    assert {n for n in lost if n < 250} == set(range(30))
    assert {n for n, _, right in rig.client().call("contents") if not right} == lost


def test_the_same_numbers_used_again_after_a_restore_do_not_bring_old_vectors_back(rig):
    rig.seed().mount()
    older = shutil.copytree(rig.palace, rig.home / "older")
    rig.client().put(0, 200, version=1).close()
    rig.unmount()
    shutil.copytree(older, rig.palace, dirs_exist_ok=True)
    rig.client().put(0, 200, version=2).close()
    rig.mount().verdict()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda ledger: damage.poke(ledger, 9000, random.Random(1).randbytes(3000)),
        lambda ledger: damage.poke(ledger, 0, bytes(64)),
        lambda ledger: os.truncate(ledger, 200 << 30),
    ],
    ids=["middle", "heading", "huge"],
)
def test_a_damaged_ledger_is_noticed_rebuilt_and_harms_no_index(rig, spoil):
    rig.seed().mount().client().put(0, 100, version=1).retag(0, 100).put(250, 350).close()
    rig.unmount()
    index = (rig.segment() / "data_level0.bin").read_bytes()
    spoil(rig.ledger())
    assert rig.report(exit=1)["reasons"] == ["palacefs's own ledger is damaged"]
    rig.mount().unmount()
    assert (rig.segment() / "data_level0.bin").read_bytes() == index and rig.report()["in_ledger"] == 350
    lose_index(rig)
    rig.mount().verdict()


def test_rot_that_changes_no_time_is_found_by_check(rig):
    rig.seed(space="l2").mount().unmount()
    damage.each_slot(140, struct.pack("<f", 0.5), [3])(rig, rig.segment())
    # No call writes to a file and keeps its change time, so the seal is given the new one.
    data, (path,) = (rig.segment() / "data_level0.bin").stat(), rig.palace.glob(".palacefs/seals/*.json")
    seal = json.loads(path.read_text())
    (stamp,) = (stamp for stamp in seal["index"] if stamp["inode"] == data.st_ino)
    stamp["changed"] = divmod(data.st_ctime_ns, 10**9)
    path.write_text(json.dumps(seal))
    rig.mount().unmount()
    assert rig.report(exit=1)["recoverable"] == {"ledger": 1}
    rig.run("heal")
    rig.verdict()


def test_deleted_vectors_last_for_the_grace_period_and_are_then_erased(rig):
    rig.options = {"dim": 384}
    writer = rig.mount().client().put(0, 300).put(0, 300, version=1).delete(200, 300)
    rig.client(name="doomed", live={}).put(0, 100).call("drop")
    doomed = [struct.pack("<384f", *vector) for vector in writer.call("vectors", drawers=[[5, 0], [250, 1]])]
    rig.close_clients()
    rig.unmount()
    assert all(vector in rig.ledger().read_bytes() for vector in doomed)
    assert len(rig.ledgers()) == 2
    rig.mount("--grace", "1s")
    until(lambda: len(rig.ledgers()) == 1 and rig.ledger().stat().st_size <= 1.3 * 200 * 384 * 4, "erasure")
    rig.unmount()
    assert not any(vector in rig.ledger().read_bytes() for vector in doomed)
    lose_index(rig)
    rig.mount().verdict()


@pytest.mark.parametrize("seed", range(int(os.environ.get("MODEL_SEEDS", 4))))
def test_the_model_finds_no_lost_outdated_or_resurrected_vector(rig, seed):
    chance = random.Random(seed)
    rig.seed(wal=seed % 2, space=["cosine", "l2", "ip"][seed % 3], sync=chance.choice([7, 60, 100])).mount()
    segment, saved = rig.segment(), None
    harms = [inflict for inflict, _ in (damage.SALVAGEABLE | damage.DESTRUCTIVE).values()]
    harms += [damage.set_watermark(scope, damage.POISON) for scope in ("%", "VECTOR")]
    harms += [lambda rig, _: rig.sql("DELETE FROM embeddings_queue")]

    def write(version):
        client = rig.client(chance.choice(["new", "old"]))
        for step in range(chance.randint(1, 5)):
            start = chance.randrange(400)
            stop, how = (
                start + chance.randint(1, 70),
                chance.choice(["upsert", "upsert", "add", "update", "delete", "retag"]),
            )
            getattr(client, how)(start, stop) if how in ("delete", "retag") else client.put(
                start, stop, version * 10 + step, how=how
            )
        client.close()

    for version in range(1, 16):
        write(version)
        event = chance.choice(["harm", "harm", "harm unmounted", "write unmounted", "kill", "save", "restore"])
        print(version, event)
        if event == "kill":
            rig.crash()
        elif "unmounted" in event:
            rig.unmount()
        if event == "write unmounted":
            write(version + 100)
        elif "harm" in event and (segment / PICKLE).exists():
            chance.choice(harms)(rig, segment)
        elif event == "save":
            rig.sql("PRAGMA wal_checkpoint(TRUNCATE)")
            saved = (rig.palace / "chroma.sqlite3").read_bytes(), dict(rig.live)
        elif event == "restore" and saved:
            rig.sql("PRAGMA wal_checkpoint(TRUNCATE)")
            (rig.palace / "chroma.sqlite3").write_bytes(saved[0])
            rig.live = dict(saved[1])
        if not rig.daemon:
            rig.mount()
        rig.audit()
    rig.verdict()


def test_the_ledger_outlasts_a_spell_with_another_database(rig):
    other = rig.home / "other"
    rig.client(palace=str(other), live={}).put(0, 5).close()
    database = rig.seed().palace / "chroma.sqlite3"
    own = database.read_bytes()
    rig.mount()
    shutil.copy(other / "chroma.sqlite3", database)
    rig.unmount()
    assert rig.ledgers("dropped-*")
    database.write_bytes(own)
    rig.mount().client().put(250, 350).close()
    rig.unmount()
    lose_index(rig)
    rig.mount().verdict()


def test_a_doubtful_vector_stays_doubtful_and_gives_way_to_the_right_index(rig):
    segment = rig.seed().segment()
    shutil.copytree(segment, f"{segment}.drift-20260101-000000")
    rig.client().put(250, 300).put(0, 30, version=1).put(300, 500).close()
    right = segment.rename(rig.home / "right")
    assert len(rig.report("heal", exit=1)["doubtful"]) == len(rig.report(exit=1)["doubtful"]) == 30
    shutil.rmtree(segment)
    right.rename(segment)
    assert rig.report("heal")["doubtful"] == []
    rig.verdict()


def test_a_newer_copy_beats_the_ledgers_vector_for_the_same_text(rig):
    rig.seed().mount().unmount()
    writer = rig.client()
    writer.call("revector", ns=[3], version=1)
    writer.put(250, 450).close()
    rig.segment().rename(f"{rig.segment()}.drift-20260101-000000")
    rig.run("heal")
    assert rig.client().call("search", n=3, version=1)[0] == 3


def test_checkpoints_set_off_no_comparison(rig):
    rig.env["PALACEFS_LOG"] = "palacefs=debug"
    writer = rig.seed(wal=True, sync=5000).mount().client().put(250, 251)
    rig.run("history", rig.palace)
    log = rig.home / "daemon.log"
    before = log.read_text().count("make: close")
    writer.put(251, 551, batch=1)
    until(lambda: rig.report()["in_ledger"] == 551, "the ledger")
    assert before > 0 and "run{task=Capture}:make: close" not in log.read_text().split("make: close", before)[-1]
