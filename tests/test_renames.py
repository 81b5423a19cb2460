"""The rename policy, and the watermark that is cleared in one step with a rename."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import PICKLE, damage, files, until
from rig.disks import FragileDisk, SmallDisk

STEPS = ["before-intent", "intent-recorded", "renamed", "before-clear", "cleared"]


def spoil(segment):
    os.truncate(segment / "link_lists.bin", 0)
    return segment


@pytest.mark.parametrize("count", [30, 250], ids=["unflushed", "healthy"])
@pytest.mark.parametrize("flags", [[], ["--no-heal"]])
def test_a_sound_index_stays_wherever_it_is_sent(rig, count, flags):
    rig.client().put(0, count).close()
    segment = rig.mount(*flags).segment()
    for file in segment.iterdir():
        os.utime(file, (0, 0))
    for target in (f"{segment}.drift-1", f"{segment}.mine", rig.root / "elsewhere"):
        with pytest.raises(PermissionError):
            segment.rename(target)
    assert rig.preflight("old") == rig.preflight("new") == []
    rig.verdict()


def test_a_collection_that_is_newer_than_the_mount_is_guarded_too(rig, wal):
    rig.seed(wal).mount()
    writer = rig.client(name="second", live={}).put(0, 150)
    for segment in rig.sql("SELECT id FROM segments WHERE scope = 'VECTOR'"):
        with pytest.raises(PermissionError):
            (rig.palace / segment[0]).rename(rig.palace / "x")
    writer.call("drop")
    (orphan,) = rig.json("check")["palaces"][0]["directories"]
    (rig.palace / orphan["name"]).rename(rig.palace / f"{orphan['name']}.drift-1")
    rig.verdict()


def test_a_parked_backup_is_not_quarantined_but_is_its_owners_to_move(rig):
    segment = rig.seed().mount().segment()
    backup = spoil(shutil.copytree(segment, segment.with_suffix(".before-upgrade")))
    for suffix in (".drift-1", ".corrupt-1"):
        with pytest.raises(PermissionError):
            backup.rename(f"{backup}{suffix}")
    shutil.rmtree(backup.rename(f"{backup}-2").rename(rig.root / "out"))
    earlier = shutil.copytree(segment, segment.with_suffix(".corrupt-1"))
    earlier.rename(f"{earlier}.drift-2")
    assert rig.watermark() == 200


@pytest.mark.parametrize("kind", ["pickle torn", "neighbour out of range", "link size wrong", "pickle of other ids"])
def test_a_damaged_index_may_go_and_its_watermark_goes_with_it(rig, wal, kind):
    segment = rig.seed(wal).mount("--no-heal").segment()
    (damage.SALVAGEABLE | damage.DESTRUCTIVE)[kind][0](rig, segment)
    before = files(segment)
    drift = segment.rename(f"{segment}.drift-1")
    assert (rig.watermark(), rig.watermark("METADATA")) == (None, 250)
    rig.run("heal")
    assert files(drift) == before
    rig.verdict()


def test_a_permitted_quarantine_is_healed_unasked(rig):
    segment = spoil(rig.seed().mount().segment())
    segment.rename(f"{segment}.corrupt-1")
    until(lambda: (segment / PICKLE).exists(), "a new index")
    rig.verdict()


def test_a_directory_that_takes_a_segments_name_gets_a_true_watermark(rig):
    segment = rig.seed().mount().segment()
    old = shutil.copytree(segment, segment.with_suffix(".old"))
    rig.client().put(250, 600).put(0, 50, version=1).delete(60, 70).close()
    spoil(segment).rename(rig.root / "out")
    old.rename(segment)
    assert rig.watermark() is None
    rig.verdict()


@pytest.mark.parametrize("begin", ["BEGIN IMMEDIATE", "BEGIN EXCLUSIVE"])
def test_a_rename_is_answered_during_a_transaction_and_no_newcomer_sees_the_old_row(rig, wal, begin):
    segment = spoil(rig.seed(wal).mount("--no-heal").segment())
    holder = sqlite3.connect(rig.palace / "chroma.sqlite3", isolation_level=None)
    holder.execute(begin)
    holder.execute("INSERT INTO acquire_write VALUES (NULL, 7)")
    segment.rename(f"{segment}.drift-1")
    with ThreadPoolExecutor() as pool:
        newcomer = pool.submit(rig.watermark)
        with pytest.raises(TimeoutError):
            newcomer.result(0.3)
        holder.execute("COMMIT")
        assert newcomer.result() is None
    assert holder.execute("SELECT count(*) FROM acquire_write WHERE lock_status = 7").fetchone() == (1,)
    holder.close()


def test_a_palace_that_is_held_up_holds_up_no_other_and_its_waiters_can_be_killed(rig):
    segment = spoil(rig.seed().mount("--no-heal").segment())
    holder = sqlite3.connect(rig.palace / "chroma.sqlite3", isolation_level=None)
    holder.execute("BEGIN EXCLUSIVE")
    segment.rename(f"{segment}.drift-1")
    waiters = [rig.spawn("cat", rig.palace / "chroma.sqlite3", stdout=subprocess.DEVNULL) for _ in range(20)]
    assert rig.json("status", exit=1)["palaces"][0]["gated"]
    other = {}
    rig.client(palace=str(rig.root / "other"), live=other).put(0, 250).close()
    rig.audit(other, palace=str(rig.root / "other"))
    for waiter in waiters:
        waiter.kill()
    assert {waiter.wait() for waiter in waiters} == {-9}
    holder.close()
    assert rig.watermark() is None


@pytest.mark.parametrize("step", STEPS)
def test_a_crash_and_power_cut_at_any_step_is_finished_by_the_next_mount(rig, wal, step):
    disk = FragileDisk(rig)
    segment = spoil(rig.seed(wal).segment())
    disk.sync()
    rig.mount("--no-heal", crash_at=step)
    with contextlib.suppress(OSError):
        segment.rename(f"{segment}.drift-1")
    assert rig.daemon.wait(60) == -9
    if not wal:
        disk.cut_power()
    rig.crash()
    if not wal:
        disk.restart()
    rig.mount("--no-heal")
    assert rig.watermark() == (200 if segment.exists() else None)
    if step != "renamed":
        assert segment.exists() == (STEPS.index(step) < 2)
    rig.run("heal", rig.palace)
    rig.verdict()


@pytest.mark.parametrize("step", STEPS[2:4])
def test_a_killed_daemons_rename_is_finished_in_a_palace_that_is_not_in_use(rig, step):
    rig.palace = rig.root / "attic"
    segment = spoil(rig.seed().segment())
    rig.mount(crash_at=step)
    with contextlib.suppress(OSError):
        segment.rename(f"{segment}.drift-1")
    assert rig.daemon.wait(60) == -9
    assert rig.mount().watermark() is None and not segment.exists()


def test_a_rename_whose_intent_cannot_be_stored_does_not_happen(rig):
    disk = SmallDisk(rig, 8)
    segment = spoil(rig.seed().mount("--no-heal").segment())
    # The first round has been made once this returns, so nothing is about to free a page.
    rig.run("tend", "--snapshot-every=0s", rig.root, rig.palace)
    disk.fill()
    with pytest.raises(OSError, match="No space"):
        segment.rename(f"{segment}.drift-1")
    assert segment.exists() and rig.watermark() == 200


def test_renames_that_race_a_writer_lose_nothing(rig, wal):
    segment = rig.seed(wal).mount().segment()
    writer, done, outcomes = rig.client().put(250, 260), threading.Event(), []

    def rename():
        while not done.wait(0.02):
            with contextlib.suppress(FileNotFoundError):
                if len(outcomes) % 2:
                    spoil(segment)
                try:
                    outcomes.append(bool(segment.rename(f"{segment}.drift-{len(outcomes)}")))
                except PermissionError:
                    outcomes.append(False)

    with ThreadPoolExecutor() as pool:
        renamer = pool.submit(rename)
        try:
            for start in range(260, 20000, 20):
                writer.put(start, start + 20)
                if min(outcomes.count(True), outcomes.count(False)) >= 10 and start > 800:
                    break
        finally:
            done.set()
        renamer.result()
    assert min(outcomes.count(True), outcomes.count(False)) >= 10
    rig.verdict()


@pytest.mark.parametrize("how", ["path", "uuid", "collection"])
def test_quarantine_sets_a_healthy_segment_aside_on_purpose(rig, how):
    segment = rig.seed().segment()
    name = {"path": f"{segment}/", "uuid": segment.name, "collection": "mempalace_drawers"}[how]
    before = files(segment)
    assert "palacefs heal" in rig.run("quarantine", name).stdout
    (drift,) = rig.palace.glob("*.drift-*")
    assert files(drift) == before and not segment.exists() and rig.watermark() is None
    assert "no live segment" in rig.run("quarantine", drift, exit=2).stderr
    rig.mount()
    assert "new index has taken its place" in rig.run("quarantine", name).stdout
    assert len(list(rig.palace.glob("*.drift-*"))) == 2
    rig.verdict()


def test_a_stray_file_among_the_intents_is_ignored(rig):
    rig.seed().run("quarantine", rig.segment())
    (rig.palace / ".palacefs/intents/.DS_Store").touch()
    rig.mount().verdict()
