"""Kills, damaged objects and bad input. `tests/run --s3` runs these against a real S3 server too."""

import contextlib
import json
import os
import pty
import random
import re
import subprocess
import threading

import pytest

from rig import BINARY, failing, files, until
from rig.replicas import ON_S3, PASSPHRASE, held

LABELS = ["replica-copy.json", "replica.json"]
# Two parts of the ledger.
LARGE = random.Random(0).randbytes(9 << 20)


def fall_behind(rig, store, work):
    """Leaves several parts to be sent, with or without a compaction. Returns the drawers that were sent before."""
    rig.seed()
    rig.client().delete(0, 2).close()
    rig.run("heal")
    store.add()
    sent = dict(rig.live)
    rig.client().put(250, 280).put(5, 10, version=1).delete(20, 25).close()
    (rig.root / "diary.jsonl").write_bytes(LARGE)
    if work == "compaction":
        (settings,) = rig.ledger_dir().glob("replica-*.json")
        aside = settings.rename(rig.home / "settings")
        rig.run("forget", "--id", "drawer_20")
        aside.rename(settings)
    rig.run("heal")
    return sent


def assert_catches_up(rig, store):
    if not rig.daemon:
        rig.mount()
    store.await_sent()
    new = store.restore()
    assert held(new) == rig.live and (new.root / "diary.jsonl").read_bytes() == LARGE
    (branch,) = rig.json("replica", "verify")["replicas"][0]["branches"]
    stored = sum(map(len, store.contents().values()))
    assert stored < branch["bytes"] + 100_000, "something was left behind"


@pytest.mark.parametrize(
    ("work", "step"),
    [("upload", "part-sent"), ("upload", "manifest-sent")]
    + [("compaction", step) for step in ("part-sent", "manifest-sent", "head-sent", "cleared")],
)
def test_a_killed_guard_leaves_a_true_state(rig, store, work, step):
    sent = fall_behind(rig, store, work)
    rig.mount(crash_at=f"replica-{step}")
    until(lambda: any("SIGKILL" in entry["reason"] for entry in rig.entries("failed")), "the sender's death")
    rig.crash()
    new = store.restore()
    assert (held(new), (new.root / "diary.jsonl").exists()) == (
        (sent, False) if step == "part-sent" else (rig.live, True)
    )
    assert_catches_up(rig, store)


@pytest.mark.parametrize("work", ["upload", "compaction"])
def test_a_store_that_dies_while_it_is_written_leaves_a_true_state(rig, store, work):
    sent = fall_behind(rig, store, work)
    store.go_away_while_written()
    rig.mount()
    until(lambda: rig.entries("failed"), "the failure")
    rig.crash()
    store.come_back()
    assert held(store.restore()) in (sent, rig.live)
    assert_catches_up(rig, store)


def test_an_upload_and_a_restore_go_on_where_they_were_interrupted(rig, store):
    fall_behind(rig, store, "upload")
    assert store.sync(env={"PALACEFS_CRASH_AT": "replica-part-sent:2"}, exit=None).returncode == -9
    before = {name: data for name, data in store.contents().items() if len(data) > 1 << 20}
    store.sync()
    assert before and before.items() <= store.contents().items()

    new = store.restore(env=store.env | {"PALACEFS_CRASH_AT": "replica-part-fetched:4"}, exit=-9)
    assert not new.root.exists()
    # Had it to read this again, it would fail.
    (downloaded,) = new.home.glob(".local/share/palacefs/downloads/*/*0000000f.log")
    assert LARGE[:1000] in downloaded.read_bytes()
    for name in before:
        store.delete(name)
    store.restore(machine=new, env=store.env | {"PALACEFS_CRASH_AT": "restore-unpacked"}, exit=-9)
    assert held(store.restore(machine=new)) == rig.live and (new.root / "diary.jsonl").read_bytes() == LARGE


def test_a_manifest_whose_answer_was_lost_is_known_again_after_a_compaction(rig, store):
    rig.seed()
    store.add()
    rig.client().delete(0, 1).close()
    store.sync(env={"PALACEFS_CRASH_AT": "replica-manifest-sent"}, exit=-9)
    report = rig.json("forget", "--id", "drawer_0")
    assert report["other_branches"] == report["replicas_behind"] == []
    new = store.restore()
    new.run("history", "--id", "drawer_0", new.palace, exit=1)


def harm(store, name, how):
    data = store.read(name)
    if how == "missing":
        store.delete(name)
    elif how == "swapped":
        store.write(name, store.read(next(other for other in store.names() if other != name)))
    else:
        middle = len(data) // 2
        store.write(name, data[:-1] if how == "cut" else data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])


def three_states(rig, store):
    rig.seed()
    store.add()
    states = [dict(rig.live)]
    for n in (1, 2):
        rig.client().put(0, 10 * n, version=n).put(300 * n, 300 * n + 5).close()
        store.sync()
        states.append(dict(rig.live))
    return states


@pytest.mark.parametrize("how", ["missing", "cut", "altered", "swapped"])
def test_verify_names_any_damaged_object_and_sync_mends_it(rig, store, how):
    three_states(rig, store)
    names = store.names()
    assert len(names) >= 8
    for name in names:
        harm(store, name, how)
        (report,) = rig.json("replica", "verify", exit=1)["replicas"]
        assert {damage["object"] for damage in report["damage"]} == {name} and not report["up_to_date"]
        store.sync()
        rig.run("replica", "verify")
    assert held(store.restore()) == rig.live


@pytest.mark.parametrize(("how", "number"), [("missing", 3), ("cut", 2), ("altered", 3), ("swapped", 2)])
def test_restore_names_a_damaged_object_and_offers_the_last_whole_moment(rig, store, how, number):
    states = three_states(rig, store)
    (name,) = (name for name in store.names() if name.endswith(f"{number}.manifest"))
    harm(store, name, how)
    new = store.restore(exit=2)
    assert name in new.done.stderr and not new.root.exists()
    offered = re.search(r"`--at (\S+)`", new.done.stderr)[1]
    assert held(store.restore("--at", offered, machine=new)) == states[number - 2]


def test_what_has_a_second_copy_costs_nothing_and_the_rest_can_be_salvaged(rig, store):
    three_states(rig, store)
    (head,) = (name for name in store.names() if name.endswith("/head"))
    harm(store, head, "altered")
    harm(store, "replica.json", "cut")
    new = store.restore(exit=1)
    assert head in new.done.stderr and "replica.json" in new.done.stderr and held(new) == rig.live

    store.delete(next(name for name in store.names() if name.endswith("1.manifest")))
    new = store.restore(exit=2)
    assert "no moment of it is whole" in new.done.stderr
    salvaged = held(store.restore("--salvage", machine=new, exit=1))
    assert salvaged and salvaged.items() <= rig.live.items()

    store.delete("replica-copy.json")
    assert "both missing or damaged" in store.restore(exit=2).done.stderr
    store.add()
    assert held(store.restore()) == rig.live


def test_a_store_that_has_gone_back_is_noticed_and_filled_again(rig, store):
    rig.seed()
    store.add()
    earlier = store.contents()
    rig.client().put(250, 255).close()
    store.sync()
    for name in store.names():
        store.write(name, earlier[name]) if name in earlier else store.delete(name)
    assert "2.manifest is missing" in rig.run("replica", "verify", exit=1).stdout
    store.sync()
    assert held(store.restore()) == rig.live


def assert_refused(rig, store, cause, url=None, env=None, commands=("add", "restore")):
    new, before = store.machine(), (store.contents(), files(rig.root), files(rig.home / ".local"))
    env = {name: value for name, value in (store.env | (env or {})).items() if value is not None}
    for command in commands:
        machine, words = (rig, ["replica", "add"]) if command == "add" else (new, ["restore", "--from"])
        done = machine.run(*words, url or store.url, machine.palace, env=env, exit=2, stdin=subprocess.DEVNULL)
        assert cause in done.stderr and "hunter2" not in done.stderr
    assert (store.contents(), files(rig.root), files(rig.home / ".local")) == before
    assert os.listdir(new.home) == ["daemon.log"]


def test_bad_input_is_named_and_changes_nothing(rig, store):
    rig.seed()
    assert_refused(rig, store, "no passphrase", env={"PALACEFS_PASSPHRASE": None}, commands=["add"])
    assert_refused(rig, store, "is no kind of replica", url="ftp://127.0.0.1/x")
    assert_refused(rig, store, "takes no name or password", url="s3://me:hunter2@bucket/x")
    assert_refused(rig, store, "file:///", url="file://copies/x")
    assert_refused(rig, store, "among the things that it should outlive", url=rig.root / "copies", commands=["add"])
    store.write("holiday.jpg", b"sand")
    assert_refused(rig, store, "holds something else")
    store.delete("holiday.jpg")
    assert_refused(rig, store, "there is no replica", commands=["restore"])
    store.add()
    assert_refused(rig, store, "the passphrase is wrong", env={"PALACEFS_PASSPHRASE": "hunter2"})
    for name in LABELS:
        store.write(name, json.dumps({"palacefs_replica": 2}).encode())
    assert_refused(rig, store, "has format 2")
    assert "has format 2" in store.sync(exit=2).stderr


def test_settings_that_cannot_be_read_are_reported(rig, store):
    rig.seed()
    store.add()
    (settings,) = rig.ledger_dir().glob("replica-*.json")
    for text, cause in [('{"format": 2}', "has format 2"), ("{", "is damaged")]:
        settings.write_text(text)
        assert cause in rig.run("status", exit=1).stdout and cause in store.sync(exit=2).stderr
    store.add()
    rig.run("status")


def test_a_guard_that_could_not_read_the_settings_tries_again_by_itself(rig, store):
    rig.seed().mount()
    store.add()
    (settings,) = rig.ledger_dir().glob("replica-*.json")
    whole = settings.read_bytes()
    settings.write_text("{")
    rig.client().put(250, 255)
    # A replica is up to date with the ledger, which may itself be a second behind.
    rig.run("history", rig.palace)
    until(lambda: any("is damaged" in entry["reason"] for entry in rig.entries("failed")), "the failure")
    settings.write_bytes(whole)
    until(lambda: store.lag()["up_to_date"], "the replica to catch up")
    assert held(store.restore()) == rig.live


def test_no_other_branch_is_deleted_while_this_one_has_an_altered_object(rig, store):
    rig.seed()
    store.add()
    old, new = store.lag()["branch"], store.restore()
    store.add(new)
    harm(store, next(name for name in store.names() if old not in name and name.endswith(".manifest")), "altered")
    before, removal = store.contents(), ["replica", "remove", store.url, "--branch", old, "--yes", new.palace]
    assert "own is whole" in new.run(*removal, exit=2).stderr
    assert {name for name in before if old in name} <= set(store.names())
    new.run("replica", "verify", new.palace, exit=1)
    new.run(*removal)
    assert held(store.restore()) == rig.live and not any(old in name for name in store.names())


def test_the_passphrase_comes_from_a_file_as_people_save_it_or_from_the_terminal(rig, store):
    rig.seed()
    env = {name: value for name, value in store.env.items() if name != "PALACEFS_PASSPHRASE"}
    ours, theirs = pty.openpty()
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    adding, shown = rig.spawn(BINARY, "replica", "add", store.url, env=rig.env | env, **ends), b""
    os.close(theirs)
    for prompt in (b"New passphrase: ", b"again: "):
        while not shown.endswith(prompt):
            shown += os.read(ours, 1000)
        until(lambda: not pty.tty.tcgetattr(ours)[3] & pty.tty.ECHO, "the echo to be turned off")
        os.write(ours, f"{PASSPHRASE}\n".encode())
    with contextlib.suppress(OSError):
        while more := os.read(ours, 1000):
            shown += more
    os.close(ours)
    assert adding.wait() == 0 and PASSPHRASE.encode() not in shown

    new = store.machine()
    for text, cause in [("", "is empty"), ("a\nb", "one line"), ("a" * 5000, "longer than")]:
        (new.home / "secret").write_text(text)
        assert cause in store.restore("--passphrase-file=~/secret", machine=new, env=env, exit=2).done.stderr
    (new.home / "secret").write_bytes(f"\ufeff{PASSPHRASE} \r\n \r\n".encode())
    assert held(store.restore("--passphrase-file=~/secret", machine=new, env=env)) == rig.live


if ON_S3:

    def test_a_bucket_that_cannot_be_used_is_named_and_nothing_changes(rig, store):
        rig.seed()
        assert_refused(rig, store, "no such bucket", url="s3://nobodys-bucket/x")
        assert_refused(rig, store, "access is denied", env={"AWS_SECRET_ACCESS_KEY": "hunter2"})
        assert_refused(rig, store, "AWS_ALLOW_HTTP", env={"AWS_ALLOW_HTTP": None})
        assert_refused(rig, store, "AWS_ENDPOINT_URL", env={"AWS_ENDPOINT_URL": "http://me:hunter2@127.0.0.1:1"})
        requests = store.activity()
        assert_refused(rig, store, "no credentials", env={"AWS_SECRET_ACCESS_KEY": None})
        assert store.activity() == requests
        reader = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "the-readers-secret-key\r\n"}
        assert_refused(rig, store, "access is denied", env=reader, commands=["add"])
        store.add()
        assert_refused(rig, store, "access is denied", env=reader, commands=["add"])
        assert held(store.restore(env=store.env | reader)) == rig.live

    def test_a_store_that_hangs_holds_up_no_write_and_is_given_up(rig, store):
        rig.seed().mount()
        store.add()
        released, requests = threading.Event(), store.activity()
        store.relay.before = lambda method, path: released.wait()
        try:
            rig.client().put(250, 260)
            until(lambda: store.activity() > requests, "a request")
            rig.client().put(260, 400)
            until(lambda: "has not answered" in (store.lag()["error"] or ""), "the time limit")
        finally:
            released.set()
        store.await_sent()
        assert held(store.restore()) == rig.live

else:

    def test_a_full_disk_keeps_what_it_has_and_is_caught_up(rig, store):
        sent = fall_behind(rig, store, "compaction")
        subprocess.run(["mount", "-o", "remount,size=5m", store.disk], check=True)
        rig.mount()
        until(lambda: "No space left" in (store.lag()["error"] or ""), "the failure")
        assert held(store.restore()) == sent
        rig.client().put(280, 330).close()
        subprocess.run(["mount", "-o", "remount,size=200m", store.disk], check=True)
        assert_catches_up(rig, store)

    def test_a_deletion_that_fails_half_way_is_not_sent_again_and_can_be_repeated(rig, store):
        three_states(rig, store)
        rig.mount()
        (last,) = store.dir.glob("branches/*/*3.manifest")
        last = store.point / last.relative_to(store.disk)
        removal = ["replica", "remove", store.url, "--delete-objects", "--yes"]
        assert "is left" in rig.run(*removal, under=failing("unlink", "EIO", [last]), exit=2).stderr
        left = store.contents()
        rig.client().put(250, 255).close()
        rig.unmount()
        assert store.contents() == left and last.exists()
        store.add()
        rig.run(*removal)
        assert store.names() == LABELS

    def test_a_whole_disk_with_no_hard_links_serves_and_its_mount_point_is_not_filled(rig, store):
        rig.seed()
        (store.disk / "lost+found").mkdir()
        store.url, store.dir = f"{store.point}/", store.disk
        store.add(under=failing("linkat", "EPERM", []))
        rig.client().put(250, 255).close()
        store.go_away()
        (store.point / ".keep").touch()
        assert "plug in its disk" in store.sync(exit=2).stderr
        assert "plug in its disk" in store.add(exit=2).stderr
        (store.point / ".keep").unlink()
        store.come_back()
        store.sync(under=failing("linkat", "EPERM", []))
        assert held(store.restore()) == rig.live
