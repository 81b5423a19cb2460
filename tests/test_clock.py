"""A clock that is wrong for a while costs no history and no snapshot."""

import json
import shutil

import pytest

from rig.clock import DAY, HOUR, Clock
from rig.history import changes, story

GUARDS = pytest.mark.parametrize("guard", ["mount", "watch"])


def visit(rig, clock, guard, *offsets):
    for offset in offsets:
        clock.set(offset)
        getattr(rig, guard)().unmount()


def is_remembered(rig, n):
    return ("deleted", f"memory {n} version 0") in story(rig, n)


def weeks(first, last):
    return [week * 7 * DAY for week in range(first, last + 1)]


@GUARDS
def test_history_outlasts_jumps_ahead_and_expires_once_the_time_has_passed(rig, guard):
    clock = Clock(rig.seed())
    visit(rig, clock, guard, *weeks(-5, 0))
    getattr(rig, guard)().client().delete(0, 3).close()
    rig.unmount()
    visit(rig, clock, guard, 400 * DAY, 401 * DAY + HOUR, 800 * DAY, HOUR)
    assert is_remembered(rig, 0)
    rig.run("restore", "--at", "1d", "--dry-run", rig.palace)
    visit(rig, clock, guard, *weeks(1, 3))
    assert is_remembered(rig, 0)
    visit(rig, clock, guard, *weeks(4, 6))
    assert changes(rig, "--id", "drawer_0", exit=1) == []


@GUARDS
def test_what_is_deleted_under_a_clock_that_is_years_behind_has_its_whole_grace(rig, guard):
    clock = Clock(rig.seed())
    rig.client(name="other", live={}).put(900, 903).close()
    visit(rig, clock, guard, *weeks(-5, 0), -4002 * DAY)
    clock.set(-4000 * DAY)
    getattr(rig, guard)().client().delete(0, 3)
    rig.client(name="other", live={}).call("drop")
    rig.close_clients()
    rig.unmount()
    visit(rig, clock, guard, *weeks(1, 5))
    assert is_remembered(rig, 0) and is_remembered(rig, 900)


def test_what_chroma_dated_years_back_with_no_guard_running_has_its_whole_grace(rig):
    clock = Clock(rig.seed())
    visit(rig, clock, "mount", *weeks(-5, 0))
    rig.client().delete(0, 3).close()
    rig.sql("UPDATE embeddings_queue SET created_at = datetime('now', '-4000 days') WHERE operation = 3")
    visit(rig, clock, "mount", *weeks(0, 3))
    assert is_remembered(rig, 0)
    visit(rig, clock, "mount", *weeks(4, 6))
    assert changes(rig, "--id", "drawer_0", exit=1) == []


def test_an_acknowledgement_from_the_future_accepts_no_later_loss(rig):
    clock = Clock(rig.seed())
    rig.run("heal", rig.palace)
    shutil.copytree(rig.palace, rig.home / "old")
    clock.set(40 * DAY)
    rig.run("acknowledge", rig.palace)
    clock.set(0)
    rig.client(name="other", live={}).put(900, 950).close()
    rig.run("heal", rig.palace)
    shutil.rmtree(rig.palace)
    shutil.copytree(rig.home / "old", rig.palace)
    visit(rig, clock, "mount", *weeks(0, 6))
    assert story(rig, 900)


def test_a_loss_can_be_acknowledged_after_a_snapshot_from_the_future(rig):
    clock = Clock(rig.seed())
    clock.set(400 * DAY)
    rig.run("snapshot", "create", rig.palace)
    clock.set(0)
    rig.mount().client().delete(0, 200).close()
    rig.run("acknowledge", rig.palace)
    assert rig.json("status", rig.root)["alarms"] == []


def test_snapshots_go_on_by_their_schedule_and_stay_after_a_jump_ahead(rig):
    clock, kept = Clock(rig.seed()), []

    def tend(offset):
        clock.set(offset)
        rig.client().put(0, 1, version=len(kept) + 1).close()
        assert json.loads(rig.run("tend", "--snapshot-every=1h", "--snapshot-keep=1", rig.root, rig.palace).stdout)
        kept.append({snapshot["id"] for snapshot in rig.json("snapshot", "list", rig.palace)["snapshots"]})

    for offset in (0, DAY, 2 * DAY, 400 * DAY, 3 * DAY, 3 * DAY + 60):
        tend(offset)
    assert [len(ids) for ids in kept] == [1, 2, 3, 4, 5, 5]


def test_a_drawers_versions_are_told_in_their_order_whatever_their_dates(rig):
    clock = Clock(rig.seed())
    rig.run("heal", rig.palace)
    for version, offset in enumerate([0, 400 * DAY, 0]):
        clock.set(offset)
        rig.sql("UPDATE embedding_metadata SET string_value = ? WHERE id = 1 AND key = 'chroma:document'", str(version))
        told = story(rig, 0)
    assert [text for _, text in told] == ["memory 0 version 0", "0", "1", "2"]
