"""A watcher loses nothing, and mends the index by itself, while Chroma runs."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig import BINARY, PICKLE, Refused, damage, files, until
from rig.disks import SmallDisk
from rig.history import graph, moment, story
from test_slow_processes import CHANGES, reader_held_up, skip_past_the_setback


def queue(rig):
    return [seq for (seq,) in rig.sql("SELECT seq_id FROM embeddings_queue ORDER BY seq_id", mode="ro")]


def segments(rig):
    return [path for path in rig.palace.iterdir() if len(path.name) == 36]


def replaced(rig, old):
    """Waits for the watcher alone: no command is run."""
    until(lambda: rig.segment() != old, "a new index")


def stopped_with_no_lock(rig):
    rig.daemon.send_signal(signal.SIGSTOP)
    threads = Path(f"/proc/{rig.daemon.pid}/task")
    until(lambda: all(") T " in stat.read_text() for stat in threads.glob("*/stat")), "the watcher to stop")
    is_free = not any(
        f" {rig.daemon.pid} " in line and "POSIX" in line for line in Path("/proc/locks").read_text().split("\n")
    )
    return is_free or rig.daemon.send_signal(signal.SIGCONT)


def verified(rig, watermark):
    (seal,) = rig.palace.glob(".palacefs/seals/*.json")
    until(lambda: json.loads(seal.read_text())["covered"] == watermark, "the persist to be verified")


@contextlib.contextmanager
def beneath_a_slow_persist(rig, slow, start, end):
    """The watcher is stopped meanwhile, and is left so."""
    slow.inject(rig.segment() / "header.bin", "delay_enter=600s")
    with ThreadPoolExecutor() as pool:
        persist = pool.submit(slow.put, start, end, batch=end - start)
        try:
            until(slow.is_held_up, "the slow writer to begin its persist")
            until(lambda: stopped_with_no_lock(rig), "the watcher to hold no lock")
            yield
        finally:
            slow.tracers[0].kill()
        persist.result()


def bytes_read(rig):
    return int(Path(f"/proc/{rig.daemon.pid}/io").read_text().split()[1])


def test_it_starts_beside_a_writer_keeps_its_queue_and_gives_the_purge_back(rig, wal):
    writer = rig.seed(wal).client().put(250, 260)
    setting, segment = rig.sql("SELECT * FROM embeddings_queue_config"), rig.segment()
    rig.watch()
    writer.put(260, 600).put(0, 30, version=1).delete(40, 60)
    assert not rig.purges() and queue(rig)[0] == 200
    rig.unmount()
    assert rig.sql("SELECT * FROM embeddings_queue_config") == setting
    assert (rig.segment(), rig.entries("healed")) == (segment, [])
    writer.put(600, 700)
    assert queue(rig)[0] > 600
    rig.verdict()


def test_a_purge_that_the_user_turned_off_stays_off(rig):
    rig.seed().sql("UPDATE embeddings_queue_config SET config_json_str = replace(config_json_str, 'true', 'false')")
    rig.watch().unmount()
    assert not rig.purges()


def test_it_shortens_the_queue_up_to_a_verified_persist_and_no_further(rig):
    rig.seed().watch().client().put(250, 530).close()
    until(lambda: queue(rig)[0] > 200, "a purge")
    assert queue(rig) == list(range(rig.watermark(), 531))
    shutil.rmtree(rig.segment())
    rig.verdict()


def test_an_ordinary_persist_is_verified_without_reading_the_index(rig):
    rig.options = {"dim": 3072, "sync": 20}
    writer = rig.client().put(0, 1000, batch=500)
    rig.watch()
    size, before = (rig.segment() / "data_level0.bin").stat().st_size, bytes_read(rig)
    writer.put(1000, 1010).put(0, 5, version=1).delete(10, 15)
    verified(rig, 1020)
    assert bytes_read(rig) - before < size / 2
    for start in (1020, 1040):
        before = bytes_read(rig)
        writer.put(start, start + 20, how="add")
        verified(rig, start + 20)
        assert bytes_read(rig) - before < size / 2


def test_a_stale_writer_is_mended_and_goes_on_with_the_new_index(rig, wal):
    server, old = rig.seed(wal).watch().client(), rig.segment()
    server.call("search", n=1)
    rig.client().put(250, 420).put(0, 10, version=1).delete(20, 30).close()
    server.put(420, 570)
    replaced(rig, old)
    assert server.call("search", n=300)[0] == 300 and server.call("search", n=569)[0] == 569
    assert old.is_dir(), "the server still has it open"
    server.put(570, 700).close()
    until(lambda: segments(rig) == [rig.segment()], "the retired index to go")
    rig.verdict()


@pytest.mark.parametrize("is_seen", [True, False])
def test_an_old_vector_that_a_stale_writer_puts_back_is_found(rig, is_seen):
    stale, old = rig.seed(sync=50).client(), rig.segment()
    stale.call("search", n=1)
    steps = [rig.watch, lambda: rig.client().put(0, 50, version=1).close()]
    for step in steps if is_seen else reversed(steps):
        step()
    verified(rig, 300)
    stale.put(100, 150, version=1)
    replaced(rig, old)
    rig.verdict()


@pytest.mark.parametrize("how", ["upsert", "add"])
def test_so_is_the_other_vector_of_a_new_drawer_that_two_processes_wrote(rig, how):
    rig.client().put(0, 300).close()
    stale, other, old = rig.watch().client(), rig.client(), rig.segment()
    for client in (stale, other):
        client.call("search", n=1)
    if how == "upsert":
        stale.put(300, 301)
        other.put(300, 301, version=1).retag(0, 99)
    else:
        other.put(300, 400, batch=1, how=how)
    verified(rig, rig.watermark())
    if how == "upsert":
        stale.put(301, 400, batch=99)
    else:
        stale.put(300, 400, version=1, batch=1, how=how)
    replaced(rig, old)
    rig.verdict()


def test_so_is_an_old_vector_whose_change_lies_far_back(rig):
    rig.client().put(0, 300).close()
    stale, old = rig.client(), rig.segment()
    stale.call("search", n=1)
    rig.client().put(0, 50, version=1).retag(100, 250).close()
    rig.watch()
    stale.put(300, 400, batch=100)
    replaced(rig, old)
    rig.verdict()


@pytest.mark.parametrize("file", [PICKLE, "link_lists.bin"])
def test_so_are_the_vectors_that_a_killed_stale_writer_left_in_other_drawers_slots(rig, file):
    rig.client().put(0, 3000, batch=500).close()
    stale, other, old = rig.watch().client(), rig.client(), rig.segment()
    for client in (stale, other):
        client.call("search", n=1)
    other.put(3000, 3100, batch=1)
    verified(rig, 3100)
    stale.put(3100, 3199, batch=1)
    until(lambda: stopped_with_no_lock(rig), "the watcher to hold no lock")
    stale.inject(old / file, "signal=KILL:when=1", calls="openat,write,writev,pwrite64")
    with pytest.raises(Refused):
        stale.put(3199, 3200)
    rig.live[3199] = 0
    other.put(3200, 3201)
    rig.daemon.send_signal(signal.SIGCONT)
    replaced(rig, old)
    rig.verdict()


def test_a_persist_that_was_cut_short_is_found_beneath_a_slower_writers_whole_one(rig):
    slow, other, old = rig.seed().watch().client(), rig.client(), rig.segment()
    for client in (slow, other):
        client.call("search", n=1)
    other.inject(old / "length.bin", "signal=KILL")
    with beneath_a_slow_persist(rig, slow, 250, 300), pytest.raises(Refused):
        other.delete(0, 100)
    for n in range(100):
        del rig.live[n]
    rig.daemon.send_signal(signal.SIGCONT)
    replaced(rig, old)
    rig.verdict()


def test_so_is_one_that_has_left_only_a_neighbour_that_the_index_lacks(rig):
    writer, old = rig.seed().watch().client(), rig.segment()
    until(lambda: stopped_with_no_lock(rig), "the watcher to hold no lock")
    writer.put(250, 300).close()
    with (old / "data_level0.bin").open("r+b") as data:
        data.seek(4)
        data.write((300).to_bytes(4, "little"))
    rig.daemon.send_signal(signal.SIGCONT)
    replaced(rig, old)
    rig.verdict()


def test_two_processes_that_gave_the_same_drawers_other_slots_are_found_out(rig):
    rig.client().put(0, 2000, batch=1000).close()
    slow, old = rig.watch().client(), rig.segment()
    slow.call("search", n=1)
    with beneath_a_slow_persist(rig, slow, 2000, 2100):
        reader = rig.client()
        reader.call("search", n=1)
    rig.daemon.send_signal(signal.SIGCONT)
    verified(rig, 2100)
    reader.put(2100, 2200, batch=100)
    replaced(rig, old)
    rig.verdict()


DAMAGE = {name: spoil for name, (spoil, _) in (damage.SALVAGEABLE | damage.DESTRUCTIVE | damage.NUMBERING).items()}


@pytest.mark.parametrize(
    "name", ["segment removed", "pickle torn", "links huge", "vectors rotted", "both watermarks poisoned"]
)
def test_damage_is_mended_under_a_new_id_for_a_running_process_too(rig, name):
    writer, old = rig.seed().watch().client().put(250, 260), rig.segment()
    DAMAGE[name](rig, old)
    replaced(rig, old)
    until(lambda: rig.entries("healed"), "the log to say so")
    assert all(path.stat().st_size < 1 << 20 for path in rig.palace.glob("*/link_lists.bin"))
    assert writer.put(260, 270).call("search", n=265)[0] == 265
    rig.verdict()


@pytest.mark.parametrize("adds", [True, False])
def test_a_writer_that_never_pauses_does_not_put_off_the_mend(rig, adds):
    writer, old = rig.seed(sync=100_000).watch().client().put(250, 251), rig.segment()
    (old / "header.bin").write_bytes(b"garbage")

    def write_and_look():
        if adds:
            writer.put(len(rig.live), len(rig.live) + 1)
        else:
            rig.sql("INSERT INTO acquire_write (lock_status) VALUES (1)")
        return rig.segment() != old

    until(write_and_look, "a new index")
    rig.verdict()


def test_its_own_reading_does_not_keep_it_awake(rig):
    rig.seed(wal=True).watch().client().put(250, 260)

    def is_resting():
        before = bytes_read(rig)
        time.sleep(2.5)
        return bytes_read(rig) == before

    until(is_resting, "the watcher to rest")


def test_a_quarantine_by_mempalace_happens_once_and_a_backup_gets_its_name_back(rig):
    backup = Path(shutil.copytree(rig.seed().segment(), f"{rig.segment()}.stale-watermark-20260901"))
    before, old = files(backup), rig.watch().segment()
    assert len(rig.preflight("old")) == 2
    replaced(rig, old)
    until(backup.is_dir, "the backup to be put back")
    assert files(backup) == before
    assert not any(rig.segment().name in name for name in rig.preflight("old"))
    rig.verdict()


@pytest.mark.parametrize(("file", "call"), [("data_level0.bin", 40), (PICKLE, 1)])
def test_a_writer_that_is_killed_in_a_persist_loses_nothing(rig, file, call):
    writer = rig.seed().watch().client().put(250, 260)
    writer.inject(rig.segment() / file, f"signal=KILL:when={call}")
    with pytest.raises(Refused):
        writer.put(260, 310)
    rig.live.update(dict.fromkeys(range(260, 310), 0))
    rig.verdict()


@pytest.mark.parametrize("step", ["ledger-written", "draft-written", "swapped", "switched"])
def test_a_watcher_that_dies_in_a_mend_loses_nothing_whatever_follows(rig, step):
    rig.seed().watch().crash()
    rig.client().put(250, 420).close()
    shutil.rmtree(rig.segment())
    assert rig.watch(crash_at=step).daemon.wait(60) == -signal.SIGKILL
    rig.client().put(420, 530).close()
    rig.watch().verdict()
    assert segments(rig) == [rig.segment()]


@pytest.mark.parametrize("is_started_first", [True, False])
def test_chroma_0_6_loses_nothing_though_it_may_not_notice_the_setting(rig, is_started_first):
    writer = rig.client("legacy").put(0, 150) if is_started_first else None
    rig.watch()
    writer = (writer or rig.client("legacy")).put(150, 700, batch=175).delete(5, 10)
    rig.run("history", rig.palace)
    shutil.rmtree(old := rig.segment())
    replaced(rig, old)
    writer.close()
    rig.mended().audit(stack="legacy")
    rig.unmount()
    rig.audit(stack="legacy")


@pytest.mark.parametrize("change", CHANGES)
def test_a_slow_process_undoes_nothing(rig, change):
    statement, work = CHANGES[change]
    writer = rig.seed().watch().client().put(7, 8, version=1)
    with reader_held_up(rig, statement, wal=False):
        work(writer)
        writer.put(250, 450)
    writer.put(450, 451)
    rig.verdict()


@pytest.mark.parametrize("change", CHANGES)
def test_a_setback_that_it_never_saw_is_redone_too(rig, change):
    statement, work = CHANGES[change]
    writer = rig.seed().watch().client().put(7, 8, version=1)
    rig.run("history", rig.palace)
    with contextlib.ExitStack() as stack:
        stack.callback(rig.daemon.send_signal, signal.SIGCONT)
        until(lambda: stopped_with_no_lock(rig), "the watcher to stop")
        with reader_held_up(rig, statement, wal=False):
            work(writer)
            writer.put(250, 260)
        skip_past_the_setback(rig)
    until(lambda: any("undid the last changes" in entry["reason"] for entry in rig.entries("healed")), "the redo")
    rig.verdict()


def test_so_is_one_between_two_updates_of_a_drawer_whose_first_row_is_purged(rig):
    statement = """INSERT INTO embeddings_queue (topic, id, operation, metadata)
        SELECT topic, 'drawer_7', 1, '{"room": "earlier"}' FROM embeddings_queue LIMIT 1"""
    writer = rig.seed().watch().client()
    assert not rig.sql("SELECT 1 FROM embeddings_queue WHERE id = 'drawer_7'")
    with contextlib.ExitStack() as stack:
        stack.callback(rig.daemon.send_signal, signal.SIGCONT)
        until(lambda: stopped_with_no_lock(rig), "the watcher to stop")
        with reader_held_up(rig, statement, wal=False):
            writer.retag(7, 8).put(250, 260)
        skip_past_the_setback(rig)
    until(lambda: any("undid the last changes" in entry["reason"] for entry in rig.entries("healed")), "the redo")
    rig.verdict()
    assert not rig.sql("SELECT 1 FROM embedding_metadata WHERE string_value = 'earlier'")


@pytest.mark.parametrize("successor", ["mount", "heal"])
def test_so_is_one_that_came_after_its_death(rig, successor):
    statement, work = CHANGES["written, then rewritten"]
    writer = rig.seed().watch().client().put(7, 8, version=1)
    rig.run("history", rig.palace)
    rig.daemon.kill()
    with reader_held_up(rig, statement, wal=False):
        work(writer)
        writer.put(250, 260)
    skip_past_the_setback(rig)
    rig.crash()
    rig.mount() if successor == "mount" else rig.run("heal")
    rig.verdict()


def test_the_write_lock_is_kept_for_a_whole_heal_whatever_else_is_recorded(rig):
    rig.options = {"dim": 384}
    rig.client().put(0, 1500, batch=500).close()
    old = rig.watch("--no-heal").segment()
    shutil.rmtree(old)
    healing = rig.spawn(BINARY, "heal", rig.palace, stdout=rig.log, stderr=rig.log)
    with contextlib.closing(sqlite3.connect(rig.palace / "chroma.sqlite3", timeout=0, isolation_level=None)) as db:
        while healing.poll() is None:
            (rig.root / "identity.txt").write_text(str(time.time()))
            if drafts := list(rig.palace.glob(".palacefs/spare/*/data_level0.bin")):
                with contextlib.suppress(sqlite3.OperationalError):
                    db.execute("BEGIN IMMEDIATE")
                    assert not drafts[0].exists(), "a writer got in while the index was being built"
                    db.execute("ROLLBACK")
            time.sleep(0.05)
    assert healing.returncode == 0 and rig.segment() != old
    rig.verdict()


def test_on_a_small_disk_the_queue_is_kept_as_short_as_chroma_keeps_it(rig):
    SmallDisk(rig, 24)
    writer = rig.seed().watch().client()
    for start in range(250, 650, 100):
        writer.put(start, start + 100)
        until(lambda: (writer.retag(0, 1), queue(rig)[0] >= rig.watermark() - 100)[1], "a purge")
    rig.verdict()


def test_a_kill_right_after_a_purge_leaves_what_was_purged_in_the_ledger(rig):
    SmallDisk(rig, 24)
    rig.seed().client().put(250, 260).close()
    rig.watch().crash()
    rig.client().put(260, 530).close()
    assert rig.watch(crash_at="purged").daemon.wait(60) == -signal.SIGKILL
    assert queue(rig)[0] > 400
    shutil.rmtree(rig.segment())
    rig.watch().verdict()


def test_rows_that_the_ledger_has_no_room_for_stay_in_the_queue(rig):
    disk, rig.options = SmallDisk(rig, 24), {"sync": 10}
    writer = rig.seed().watch().client()
    old = rig.segment()
    disk.fill(leave=400 << 10)
    writer.put(250, 262).put(262, 274).close()
    until(lambda: "too full for the ledger" in rig.run("status", rig.root, exit=None).stdout, "the ledger to be full")
    # Longer than a mend and the purge after it take to come.
    time.sleep(3)
    assert queue(rig)[-24:] == list(range(251, 275))
    shutil.rmtree(old)
    disk.free()
    rig.mended()
    rig.verdict()


def test_a_directory_above_it_that_is_replaced_does_not_blind_it(rig):
    above = rig.home / "data"
    above.mkdir()
    rig.root = rig.seed().root.rename(above / "root")
    rig.palace = rig.root / "palace"
    rig.watch()
    shutil.copytree(above.rename(rig.home / "was"), above)
    rig.client().put(250, 420).close()
    until(lambda: b"drawer_419" in rig.ledger().read_bytes(), "the new drawers to be recorded")
    rig.verdict()


def test_a_backup_beside_it_is_not_changed_by_check_nor_taken_over_by_heal(rig):
    holder = rig.seed(wal=True).client().put(250, 260)
    backup = shutil.copytree(rig.palace, rig.root / "palace.backup", ignore=shutil.ignore_patterns("*-shm"))
    holder.close()
    before = files(backup)
    rig.watch().run("check", backup)
    assert before.items() <= files(backup).items()
    rig.run("heal", backup)
    rig.palace = backup
    assert rig.purges()


def test_history_undo_and_restore_work_beside_a_running_process(rig):
    writer = rig.seed().watch().client().put(7, 8, version=1)
    then, live = moment(), dict(rig.live)
    writer.delete(20, 30)
    rig.sql("UPDATE embedding_metadata SET string_value = 'by hand' WHERE string_value = 'memory 9 version 0'")
    assert story(rig, 7) == [("found", "memory 7 version 0"), ("changed", "memory 7 version 1")]
    assert story(rig, 9)[-1] == ("changed", "by hand")
    rig.run("undo", "--yes", "--since", then)
    rig.live.update(live)
    writer.put(250, 400).close()
    rig.mended().audit()
    rig.run("restore", "--at", then, "--to", rig.home / "copy")
    assert b'"automatically_purge":true' in (rig.home / "copy/chroma.sqlite3").read_bytes()
    rig.run("restore", "--at", then)
    rig.live = live
    until(lambda: not rig.purges(), "the restored palace to be watched")
    rig.verdict()


def test_it_outlives_the_removal_of_its_directory(rig):
    rig.seed().watch().client().put(250, 260).close()
    graph(rig.root / "knowledge_graph.sqlite3", "a fact")
    rig.run("history", rig.palace)
    shutil.rmtree(rig.root)
    time.sleep(1.5)
    assert not rig.root.exists(), "nothing comes back unasked"
    rig.run("restore", rig.palace)
    assert graph(rig.root / "knowledge_graph.sqlite3") == ["a fact"]
    until(lambda: not rig.purges(), "the restored palace to be watched")
    shutil.rmtree(old := rig.segment())
    replaced(rig, old)
    rig.verdict()


@pytest.mark.parametrize("harm", ["cut", "garbled"])
def test_a_corrupt_database_is_made_again(rig, harm):
    rig.seed().watch().client().put(250, 280).close()
    rig.run("history", rig.palace)
    database = rig.palace / "chroma.sqlite3"
    ((page,),) = rig.sql("SELECT rootpage FROM sqlite_master WHERE name = 'embedding_metadata'")
    if harm == "cut":
        os.truncate(database, 50_000)
    else:
        # It is told from a commit by the count of those, which is taken in a pause.
        time.sleep(5)
        damage.poke(database, (page - 1) * 4096, b"\xa5" * 4096)
    until(lambda: list(rig.palace.glob("*.damaged-*")), "the database to be made again")
    rig.verdict()


def test_a_palace_that_is_copied_in_slowly_is_left_alone_until_it_is_whole(rig):
    source = rig.seed().palace.rename(rig.home / "source")
    wanted = files(source)
    rig.watch()
    for name, data in sorted(wanted.items(), key=lambda item: "/" in item[0]):
        (rig.palace / name).parent.mkdir(parents=True, exist_ok=True)
        (rig.palace / name).write_bytes(data)
        time.sleep(0.4)
    until(lambda: not rig.purges(), "the palace to be watched")
    rig.verdict()
    assert rig.segment().name in {Path(name).parts[0] for name in wanted}


@pytest.mark.parametrize("is_new_file", [True, False])
def test_a_database_whose_copying_stalls_is_left_to_its_copier(rig, is_new_file):
    database = rig.seed().palace / "chroma.sqlite3"
    rig.watch().crash()
    earlier = database.read_bytes()
    rig.client().put(250, 280).close()
    later = database.read_bytes()
    database.write_bytes(earlier)
    rig.watch()
    if is_new_file:
        database.unlink()
    with database.open("wb", buffering=0) as copy:
        copy.write(later[: len(later) // 2])
        until(lambda: "have it open" in rig.problems(exit=None), "the watcher to say why it waits")
        copy.write(later[len(later) // 2 :])
    rig.verdict()
    assert not list(rig.palace.glob("*.damaged-*"))


@pytest.mark.parametrize("stalls", [True, False])
def test_an_index_that_arrives_under_other_names_after_its_database_is_used(rig, stalls):
    source, segment = rig.seed().palace.with_name("source.backup"), rig.segment()
    rig.palace.rename(source)
    rig.watch()
    segment.mkdir(parents=True)
    shutil.copy(source / "chroma.sqlite3", rig.palace)
    with (segment / ".data_level0.bin.Xq3z").open("wb", buffering=0) as draft:
        if stalls:
            until(lambda: rig.entries("healed"), "an index without the vectors")
        for _ in range(0 if stalls else 20):
            draft.write(bytes(100))
            time.sleep(0.2)
    assert stalls or rig.segment() == segment
    os.unlink(draft.name)
    shutil.copytree(source / segment.name, segment, dirs_exist_ok=True)
    until(lambda: b"drawer_3" in (rig.segment() / PICKLE).read_bytes(), "the vectors to be taken in")
    rig.verdict()


def test_a_file_in_a_subdirectory_is_recorded_with_no_write_to_the_palace(rig):
    notes = rig.seed().root / "agents/reviewer.json"
    notes.parent.mkdir()
    notes.write_text("first")
    rig.watch()
    (log,) = rig.ledger_dir().glob("00000000-*f.log")
    time.sleep(1.5)
    size = log.stat().st_size
    notes.write_text("second")
    until(lambda: log.stat().st_size > size, "the file to be recorded")
    rig.crash()
    shutil.rmtree(rig.root)
    rig.run("restore", rig.palace)
    assert notes.read_text() == "second"


def test_snapshots_alarms_and_replicas_work(rig, store):
    rig.seed().watch("--snapshot-every=1s", f"--on-alarm=cat >>{rig.home}/alarms")
    store.add()
    until(lambda: rig.json("snapshot", "list")["snapshots"], "a snapshot")
    rig.client().delete(0, 200).close()
    until(lambda: (rig.home / "alarms").exists() and "shrink" in (rig.home / "alarms").read_text(), "the alarm")
    store.await_sent()
    store.restore().audit(rig.live)


def test_no_heal_only_reports(rig):
    old = rig.seed().watch("--no-heal").segment()
    shutil.rmtree(old)
    until(lambda: "no vector" in rig.problems(exit=None), "the report")
    assert rig.segment() == old and not old.exists()
    assert "run `palacefs heal`" in rig.run("unwatch", exit=1).stdout
    rig.daemon = None
    rig.run("heal")
    rig.verdict()


def test_history_waits_for_a_new_palace_that_is_yet_to_be_taken_in(rig):
    rig.watch().daemon.send_signal(signal.SIGSTOP)
    with contextlib.closing(sqlite3.connect(rig.seed().palace / "chroma.sqlite3")) as db:
        db.execute("BEGIN EXCLUSIVE")
        rig.daemon.send_signal(signal.SIGCONT)
        history = rig.spawn(BINARY, "history", "--id", "drawer_7", rig.palace, stdout=subprocess.PIPE, text=True)
        time.sleep(0.5)
    assert "memory 7 version 0" in history.communicate()[0]


def test_nothing_looks_at_a_journal_which_on_windows_could_undo_its_commit(rig):
    def traced(name):
        # SQLite's own looks are other calls.
        return ["strace", "-f", "-e", "trace=statx", "-o", rig.home / f"{name}.trace"]

    for database in (rig.seed().palace / "knowledge_graph.sqlite3", rig.root / "logstream.sqlite3"):
        graph(database, "a fact")
    rig.watch("--snapshot-every", "1s").run("history", rig.palace)
    tracer = rig.spawn(*traced("watcher"), "-p", str(rig.daemon.pid), stderr=subprocess.PIPE)
    assert b"attached" in tracer.stderr.readline()
    for database in list(rig.root.glob("**/*.sqlite3")):
        Path(f"{database}-journal").touch()
    (rig.palace / "notes").mkdir()
    time.sleep(2)
    for command in ("status", "history", "check", "snapshot create"):
        rig.run(*command.split(), rig.palace, under=traced(command))
    tracer.kill()
    tracer.communicate()
    for trace in rig.home.glob("*.trace"):
        looks = [line for line in trace.read_text().splitlines() if ".sqlite3" in line and "/.palacefs/" not in line]
        assert looks and not [line for line in looks if "-journal" in line], trace.name
