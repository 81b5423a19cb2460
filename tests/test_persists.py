"""Persists are transactions: many writers, kills, power cuts and full disks."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig import PICKLE, Refused, files, until
from rig.disks import FragileDisk, SmallDisk

STEPS = """persist-staged ledger-written ledger-synced draft-data-written draft-written draft-synced swapped
    swap-synced persist-sealed"""


def writers(rig):
    return {
        writer["pid"]: (writer["generation"], writer["stale"])
        for writer in rig.json("status", exit=None)["palaces"][0]["writers"]
    }


def io_of(pid, counter):
    return int(Path(f"/proc/{pid}/io").read_text().split(f"{counter}: ")[1].split()[0])


@pytest.mark.parametrize("space", ["cosine", "l2"])
def test_a_lone_writers_own_persists_are_published(rig, wal, space):
    rig.client(space=space).close()
    rig.sql(f"PRAGMA journal_mode = {'WAL' if wal else 'DELETE'}")
    rig.options = {"space": space}
    writer = (
        rig.mount().client().put(0, 300).put(0, 100, version=1).delete(100, 200).retag(0, 100).put(150, 250, version=2)
    )
    assert rig.entries("absorbed") == [] and writers(rig) == {writer.pid: (8, False)}
    rig.verdict()


def test_a_stale_persist_is_absorbed_and_shown(rig, wal):
    server = rig.seed(wal).mount().client()
    server.call("search", n=1)
    other = rig.client("old").put(250, 400).put(0, 40, version=1).delete(50, 110)
    assert writers(rig) == {server.pid: (1, True), other.pid: (4, False)}
    server.put(400, 500)
    (entry,) = rig.entries("absorbed")
    assert entry["process"]["pid"] == server.pid and "stale: it builds on generation 1" in entry["reason"]
    rig.verdict()


@pytest.mark.parametrize(("sync", "count", "batch"), [(2, 120, 1), (1000, 4000, 500), (50_000, 2000, 500)])
def test_a_stale_process_that_writes_alone_keeps_the_queue_and_the_state_bounded(rig, sync, count, batch):
    rig.options = {"sync": sync}
    server = rig.mount().client().put(0, 10)
    rig.run("quarantine", rig.segment())
    rig.client().put(10, 10 + min(sync, 1000), batch=500).close()
    server.put(2000, 2000 + count, batch=batch)
    if sync <= count:
        assert rig.sql("SELECT count(*) FROM embeddings_queue")[0][0] <= sync + batch
        assert len(rig.entries("absorbed")) >= count // sync - 1
    else:
        server.close()
        # Each look is a use of the palace, and a fold waits for two idle seconds.
        until(lambda: rig.watermark() == len(rig.live) or time.sleep(2.5), "the guard to fold the queue")
    rig.verdict()
    state = sum(path.stat().st_size for path in (rig.palace / ".palacefs").rglob("*") if path.is_file())
    assert state < 4 * len(rig.live) * 236 + 65536


def test_four_writers_at_once_lose_nothing(rig, wal):
    rig.seed(wal, sync=40).mount()
    crowd = [rig.client(stack) for stack in ("new", "old", "new", "old")]
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda w, n: w.put(n, n + 300, batch=10).delete(n, n + 30).put(n + 50, n + 90, 1),
                crowd,
                range(1000, 5000, 1000),
            )
        )
    rig.verdict()


@pytest.mark.parametrize(
    ("file", "fault"),
    [
        ("header.bin", "error=EIO"),
        ("data_level0.bin", "error=ENOSPC:when=40+"),
        ("length.bin", "error=ENOSPC:when=20+"),
        ("link_lists.bin", "error=ENOSPC"),
    ],
)
def test_writes_that_fail_unnoticed_cost_nothing(rig, file, fault):
    writer = rig.seed().mount().client().put(250, 260).inject(rig.segment() / file, fault)
    writer.put(260, 500)
    assert "torn or wrong" in rig.entries("absorbed")[0]["reason"]
    rig.verdict()


@pytest.mark.parametrize(
    ("file", "when"), [("header.bin", 1), ("data_level0.bin", 40), ("link_lists.bin", 1), (PICKLE, 2)]
)
def test_a_kill_in_mid_persist_leaves_the_old_generation(rig, wal, file, when):
    segment = rig.seed(wal).mount().segment()
    writer = rig.client().put(250, 290).inject(segment / file, f"signal=KILL:when={when}")
    before = files(segment)
    with pytest.raises(Refused):
        writer.put(290, 300)
    writer.close()
    assert files(segment) == before
    rig.live.update(dict.fromkeys(range(290, 300), 0))
    rig.crash()
    rig.verdict()


def test_a_writer_stopped_in_mid_persist_holds_up_nobody(rig):
    segment = rig.seed().mount().segment()
    sleeper = rig.client().put(250, 290).inject(segment / PICKLE, "delay_enter=60s:when=2")
    with ThreadPoolExecutor() as pool:
        persist = pool.submit(sleeper.put, 290, 300)
        until(sleeper.is_held_up, "the writer to stall")
        rig.client().put(300, 600).close()
        assert not persist.done()
        sleeper.tracers[0].kill()
        persist.result()
    rig.verdict()


@pytest.mark.parametrize(
    ("file", "calls"), [("header.bin", "openat"), ("data_level0.bin", "read"), ("link_lists.bin", "read")]
)
def test_a_load_sees_one_generation_while_others_are_published(rig, file, calls):
    segment = rig.seed().mount().segment()
    reader = rig.client().inject(segment / file, "delay_enter=60s:when=1", calls)
    with ThreadPoolExecutor() as pool:
        search = pool.submit(reader.call, "search", n=7, k=200)
        until(reader.is_held_up, "the load to stall")
        rig.client().put(0, 200, version=1).put(250, 600).close()
        reader.tracers[0].kill()
        found = search.result()
    assert found[0] == 7 and sorted(found) == list(range(200))
    rig.verdict()


def test_a_late_stub_wipes_nothing(rig):
    writer = rig.mount().client().put(0, 50)
    reader = rig.client().inject(rig.segment() / "header.bin", "delay_enter=60s:when=1", "openat")
    with ThreadPoolExecutor() as pool:
        search = pool.submit(reader.call, "search", n=7)
        until(reader.is_held_up, "the reader to stall")
        writer.put(50, 250)
        published = files(rig.segment())
        reader.tracers[0].kill()
        search.result()
    assert files(rig.segment()) == published
    reader.put(250, 400)
    rig.crash()
    rig.verdict()


def test_an_older_index_copied_over_a_running_writers_costs_no_vector(rig):
    segment = rig.seed().mount().segment()
    old = shutil.copytree(segment, rig.home / "old")
    writer = rig.client().put(250, 500).put(0, 50, version=1).delete(50, 60)
    shutil.copytree(old, segment, dirs_exist_ok=True)
    assert files(segment) == files(old)
    writer.put(500, 700)
    rig.verdict()


@pytest.mark.parametrize("stale", [False, True], ids=["published", "absorbed"])
@pytest.mark.parametrize("step", STEPS.split())
def test_a_power_cut_at_any_step_leaves_a_whole_palace_even_without_palacefs(rig, step, stale):
    disk = FragileDisk(rig)
    rig.seed().mount().client().put(250, 400).close()
    rig.unmount()
    disk.sync()
    # Each persist here passes each step once, and nothing else does.
    writer = rig.mount(crash_at=f"{step}:3").client()
    writer.call("search", n=1)
    first = rig.client() if stale else writer
    with pytest.raises(Refused):
        for n, client in enumerate([first, first, writer]):
            rig.live.update(dict.fromkeys(range(n * 100 + 380, n * 100 + 480), n + 1))
            client.put(n * 100 + 380, n * 100 + 480, version=n + 1, batch=100)
    assert rig.daemon.wait(60) == -9
    disk.cut_power()
    rig.crash()
    disk.restart()
    if rig.report()["drawers"] == 580 and step == "ledger-written":
        # The guard can copy the unacknowledged batch just after its commit, which SQLite had not yet made final.
        rig.live = {n: version for n, version in rig.live.items() if n < 580}
    plain = shutil.copytree(rig.palace, rig.home / "plain", ignore=shutil.ignore_patterns(".palacefs"))
    rig.audit(palace=str(plain))
    rig.mount().client().put(700, 900).close()
    rig.verdict()


def test_a_persist_on_a_full_disk_fails_whole(rig):
    disk = SmallDisk(rig, 16)
    writer = rig.seed(dim=384).mount().client().put(250, 299)
    segment = rig.segment()
    before = files(segment)
    disk.fill(leave=300 << 10)
    with pytest.raises(Refused):
        writer.put(299, 300)
    assert files(segment) == before and rig.watermark() == 200 and rig.entries("failed")
    disk.free()
    writer.put(299, 450)
    rig.verdict()


def test_a_persist_writes_what_changed_and_not_the_whole_index(rig):
    rig.options = {"dim": 384, "sync": 2}
    rig.client().put(0, 3000, batch=3000).close()
    writer = rig.mount().client().put(3000, 3006, batch=2)
    before = io_of(rig.daemon.pid, "wchar")
    writer.put(3006, 3026, batch=2)
    assert (io_of(rig.daemon.pid, "wchar") - before) / 10 < (rig.segment() / "data_level0.bin").stat().st_size / 4


def test_a_persists_small_writes_reach_the_daemon_as_a_few_large_ones(rig):
    writer = rig.seed(sync=3000).mount().client().put(250, 251).put(251, 2999, batch=3000)
    before = io_of(rig.daemon.pid, "syscw")
    writer.put(2999, 3000)
    # One answer for each of a slot's three writes would make 9,000.
    assert io_of(rig.daemon.pid, "syscw") - before < 3000
    assert rig.watermark() == 3000 and rig.entries("absorbed") == []


def test_a_persist_is_whole_though_the_kernel_lets_go_of_its_pages_halfway(rig):
    segment = rig.seed().mount().segment()
    writer = rig.client().put(250, 290).inject(segment / "data_level0.bin", "delay_enter=60s:when=40")
    with ThreadPoolExecutor() as pool:
        persist = pool.submit(writer.put, 290, 300)
        until(writer.is_held_up, "the writer to stall")
        writer.evict("data_level0.bin")
        writer.tracers[0].kill()
        persist.result()
    assert rig.watermark() == 300 and rig.entries("absorbed") == []
    rig.verdict()


def test_a_process_that_holds_the_index_leaves_its_files_looking_as_they_are(rig):
    segment = rig.seed().segment()
    rig.mount()
    before, names = files(segment), sorted(os.listdir(rig.palace))
    writer = rig.client().put(250, 260)
    assert files(segment) == before
    assert {path.name: path.stat().st_size for path in segment.iterdir()} == {
        name: len(before[name]) for name in before
    }
    writer.put(260, 300)
    assert sorted(os.listdir(rig.palace)) == names and not (segment / ".palacefs-cached").exists()


def test_a_program_that_looks_for_the_workers_names_finds_none_and_disturbs_no_persist(rig):
    writer = rig.seed().mount().client().put(250, 300)
    assert not any((rig.palace / f".palacefs-scratch-{(1 << 62) + n}").exists() for n in range(200))
    writer.put(300, 400)
    assert rig.watermark() == 400 and rig.entries("absorbed") == []


def test_the_guard_outlives_its_sql_worker(rig):
    writer = rig.seed().mount().client().put(250, 300)
    os.kill(rig.sql_worker(), signal.SIGKILL)
    writer.put(300, 500)
    rig.verdict()


def test_a_hard_link_to_the_database_does_not_switch_the_guard_off(rig):
    rig.seed().mount().sql("SELECT 1 FROM segments")
    subprocess.run(["cp", "-al", rig.palace, rig.root / "palace.bak"], check=True)
    linked = rig.root / "palace.bak" / rig.segment().name
    before = files(linked)
    writer = rig.client().put(250, 500)
    assert writer.pid in writers(rig) and files(linked) == before
    rig.verdict()


def test_a_persist_that_failed_does_not_take_another_collections_pickle(rig):
    first = rig.seed().mount().segment()
    writer = rig.client().put(250, 290).inject(first / PICKLE, "error=EMFILE", "openat")
    with pytest.raises(Refused):
        writer.put(290, 300)
    writer.live = {}
    writer.call("open", palace=str(rig.palace), name="second")
    writer.put(0, 1000)
    rig.crash()
    rig.audit(writer.live, name="second")


def test_a_script_with_the_database_open_can_copy_a_segment_in(rig):
    segment = rig.seed().mount().segment()
    saved = files(segment)
    with contextlib.closing(sqlite3.connect(rig.palace / "chroma.sqlite3")) as db:
        db.execute("SELECT 1 FROM segments")
        shutil.rmtree(segment)
        segment.mkdir()
        for name in sorted(saved, key=lambda name: name != PICKLE):
            (segment / name).write_bytes(saved[name])
    assert files(segment) == saved
    rig.verdict()


@pytest.mark.parametrize("crash_at", [None, "folded"])
def test_an_idle_palaces_long_queue_is_folded_into_its_index(rig, crash_at):
    rig.options = {"sync": 50_000, "dim": 8}
    rig.client().put(0, 5200, batch=2600).put(0, 100, version=1).delete(4990, 5010).close()
    rig.mount(crash_at=crash_at)
    if crash_at:
        assert rig.daemon.wait(60) == -9
        rig.crash()
        rig.audit()
        rig.mount()
    until(lambda: ((rig.segment() / PICKLE).exists() and rig.watermark() == 5320) or time.sleep(2.5), "the fold")
    assert rig.report()["in_queue"] == 0
    rig.client().put(6000, 6010).close()
    assert rig.sql("SELECT count(*) FROM embeddings_queue") == [(11,)]
    rig.verdict()
