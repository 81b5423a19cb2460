"""chromadb 0.6 persists and purges in mid-batch, inside a transaction that nobody else can see."""

import contextlib
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import PICKLE, Refused, until
from rig.history import story


def verdict(rig):
    """Whole through the mount, on bare disk, and from the ledger alone."""
    rig.close_clients()
    rig.audit(stack="legacy")
    rig.unmount()
    rig.audit(stack="legacy")
    shutil.rmtree(rig.segment())
    shutil.rmtree(rig.palace / ".palacefs/replaced", ignore_errors=True)
    rig.run("heal", rig.palace)
    rig.audit(stack="legacy")


def start(rig, wal=False, **options):
    rig.options = options
    rig.client("legacy").close()
    rig.sql(f"PRAGMA journal_mode = {'WAL' if wal else 'DELETE'}")
    return rig.mount()


def test_a_lone_writers_persists_are_published_as_they_are(rig, wal):
    start(rig, wal, sync=1000).client("legacy").put(0, 1400, batch=350).put(0, 700, 1, batch=350).delete(100, 900)
    assert rig.entries("absorbed") == rig.entries("failed") == rig.entries("healed") == []
    verdict(rig)


@pytest.mark.parametrize(("dim", "batch"), [(24, 130), (384, 1200)], ids=["small", "locking readers out"])
def test_two_writers_that_take_turns_lose_nothing(rig, wal, dim, batch):
    start(rig, wal, dim=dim, sync=100 if batch < 1000 else 500).client("legacy").put(0, 10).close()
    writers = [rig.client("legacy"), rig.client("legacy")]
    for turn in range(4):
        first = 10 + turn * (batch + 7)
        writers[turn % 2].put(first, first + batch, batch=batch)
        writers[1 - turn % 2].put(first + batch, first + batch + 7)
    assert rig.entries("absorbed") and rig.entries("failed") == []
    rig.crash()
    rig.audit(stack="legacy")


def test_a_check_in_the_middle_of_its_transaction_takes_no_vector_for_a_ghost(rig):
    writer = start(rig).client("legacy").put(0, 100)
    segment = rig.segment()
    before = (segment / PICKLE).read_bytes()
    writer.inject(segment / PICKLE, "delay_enter=60s:when=2", "openat")
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(writer.put, 100, 350, batch=250)
        until(lambda: (segment / PICKLE).read_bytes() != before, "the first persist")
        rig.sql("SELECT 1 FROM segments")
        writer.tracers[0].kill()
        batch.result()
    assert rig.entries("healed") == []
    verdict(rig)


def test_a_starting_process_does_not_persist_the_queue_over_an_open_transaction(rig, wal):
    start(rig, wal, sync=100).client("legacy").put(0, 100, batch=100).close()
    writer, other, starter = (rig.client("legacy") for _ in range(3))
    writer.put(0, 1, version=1)
    other.put(100, 160, batch=60)
    writer.put(0, 60, version=1, batch=60)
    pickle = rig.segment() / PICKLE
    before = pickle.read_bytes()
    with ThreadPoolExecutor() as pool:
        # Its second open is to write.
        search = pool.submit(starter.inject(pickle, "delay_enter=60s:when=2", "openat").call, "search", n=1)
        until(starter.is_held_up, "the persist of the queue")
        writer.inject(pickle, "delay_enter=60s", "close")
        batch = pool.submit(writer.put, 0, 60, version=2, batch=60)
        until(lambda: pickle.read_bytes() != before, "the writer's persist")
        starter.tracers[0].kill()
        search.result()
        writer.tracers[0].kill()
        batch.result()
    assert rig.entries("failed") == []
    verdict(rig)


def test_a_transaction_that_never_commits_leaves_nothing_of_itself(rig):
    writer = start(rig).client("legacy").put(0, 100)
    writer.inject(rig.segment() / PICKLE, "signal=KILL:when=2", "openat")
    with pytest.raises(Refused):
        writer.put(50, 300, version=1, batch=250)
    verdict(rig)


@pytest.mark.parametrize("cause", ["emptied database", "no watermark"])
def test_its_own_index_gets_the_watermark_without_which_it_cannot_be_loaded(rig, cause):
    rig.client("legacy").put(0, 100, batch=100).close()
    rig.run("heal", rig.palace)
    if cause == "emptied database":
        os.truncate(rig.palace / "chroma.sqlite3", 0)
    else:
        rig.sql("DELETE FROM max_seq_id WHERE segment_id = ?", rig.segment().name)
        assert "the vector watermark is absent" in rig.run("check", rig.palace, exit=1).stdout
    rig.run("heal", rig.palace)
    rig.audit(stack="legacy")


def test_index_writes_that_fail_unnoticed_leave_the_rows_in_the_queue(rig):
    writer = start(rig).client("legacy").put(0, 100)
    writer.inject(rig.segment() / "data_level0.bin", "error=ENOSPC:when=20+").put(50, 300, version=1, batch=250)
    assert rig.entries("failed")
    verdict(rig)


def test_a_writer_whose_index_files_died_with_the_daemon_is_refused_or_kept(rig):
    rig.client("legacy").put(0, 10).close()
    rig.run("mount", rig.root)
    writer = rig.client("legacy").put(10, 250)
    first = rig.json("status")["pid"]
    os.kill(first, signal.SIGKILL)
    until(lambda: "died" in rig.run("log", rig.root, exit=None).stdout and rig.serving(), "the next daemon")
    for low in range(250, 650, 100):
        with contextlib.suppress(Refused):
            writer.call("write_in_a_new_thread", how="upsert", ns=list(range(low, low + 100)), version=0)
            rig.live.update(dict.fromkeys(range(low, low + 100), 0))
    rig.close_clients()
    rig.audit(stack="legacy")


@pytest.mark.parametrize("ledger", [False, True])
def test_a_parameter_changed_by_a_later_chroma_costs_no_vector(rig, ledger):
    rig.client("legacy").put(0, 250).close()
    if ledger:
        rig.mount().unmount()
    rig.client().call("modify", configuration={"hnsw": {"sync_threshold": 150}})
    rig.close_clients()
    rig.client().put(250, 550).close()
    rig.mount().client().put(550, 750).close()
    assert rig.report()["with_vector"] == 750
    assert sorted(rig.client().call("directions")) == list(range(750))


def test_rows_that_a_transaction_purges_itself_are_in_the_ledger_when_it_returns(rig, wal):
    writer = start(rig, wal).client("legacy").put(0, 10)
    writer.put(0, 130, version=1, batch=130).put(0, 130, version=2, batch=130)
    rig.crash()
    shutil.rmtree(rig.palace)
    rig.run("restore", rig.palace)
    rig.audit(stack="legacy")
    assert [text for _, text in story(rig, 5)] == [f"memory 5 version {version}" for version in range(3)]


def test_a_commit_that_is_rolled_back_leaves_no_history_and_no_vector(rig):
    writer = start(rig).client("legacy").put(0, 300, batch=100)
    writer.inject(rig.palace / "chroma.sqlite3-journal", "signal=KILL:when=1", "unlink,unlinkat")
    with pytest.raises(Refused):
        writer.call("revector", ns=list(range(300)), version=1)
    rig.client("legacy").call("revector", ns=list(range(300)), version=2)
    reader = rig.client("legacy")
    assert [reader.call("search", n=n, version=2, k=1) for n in range(0, 300, 10)] == [[n] for n in range(0, 300, 10)]
    assert [action for action, _ in story(rig, 5)] == ["added", "changed"]


def delete_past_a_read_error(rig):
    """It acknowledges the deletion all the same."""
    for nth_read in range(40, 0, -1):
        writer = rig.client("legacy")
        writer.call("search", n=0)
        writer.inject(rig.palace / "chroma.sqlite3", f"error=EIO:when={nth_read}", "pread64")
        with contextlib.suppress(Refused):
            writer.call("delete", ns=list(range(30)))
            writer.tracers[0].kill()
            if writer.call("swallowed_sqlite_errors"):
                return writer
            writer.put(0, 30)
        writer.close()
    pytest.fail("it swallowed no error")


def write_without_committing(rig, first=0, count=30):
    writer = rig.client("legacy")
    writer.call("search", n=0)
    is_wal = rig.sql("PRAGMA journal_mode") == [("wal",)]
    return fail_to_commit(writer, rig.palace / ("chroma.sqlite3-wal" if is_wal else "chroma.sqlite3"), first, count)


def fail_to_commit(writer, file, first, count):
    writer.inject(file, "error=ENOSPC:when=1")
    with pytest.raises(Refused):
        writer.put(first, first + count, version=1)
    writer.tracers[0].kill()
    return writer


@pytest.mark.parametrize("roll_back", [delete_past_a_read_error, write_without_committing])
def test_a_writer_that_carries_on_after_a_rollback_loses_no_vector(rig, wal, roll_back):
    start(rig, wal, sync=25).client("legacy").put(0, 400).close()
    writer = roll_back(rig)
    rig.audit(stack="legacy")
    # The rows of 395 to 398 and of 420 to 423 are purged too early.
    writer.put(400, 420, batch=10).put(395, 400, version=2).put(420, 425).retag(420, 422).put(425, 475, batch=5)
    assert story(rig, 5)[-1] == ("added", "memory 5 version 0")
    verdict(rig)


def test_a_vector_that_was_purged_early_is_saved_although_its_drawer_is_retagged_first(rig):
    start(rig, sync=25).client("legacy").put(0, 400).close()
    writer = write_without_committing(rig)
    rig.audit(stack="legacy")
    writer.put(400, 420, batch=10).put(395, 400, version=2)
    until(lambda: "no copy" in rig.problems(exit=None), "the guard to miss the vectors")
    writer.retag(395, 397).put(420, 475, batch=5)
    verdict(rig)


def lose_vectors(rig):
    rig.options = {"sync": 25}
    rig.client("legacy").put(0, 30, batch=30).close()
    shutil.rmtree(rig.segment())


def save_vectors_and_die_before_the_commit(rig):
    writer = rig.client("legacy")
    writer.call("search", n=0)
    writer.inject(rig.palace / "chroma.sqlite3", "signal=KILL:when=1")
    with pytest.raises(Refused):
        writer.put(0, 50, version=1)
    writer.close()


def test_a_rolled_back_vector_in_the_place_of_a_lost_one_is_named_as_doubtful(rig):
    lose_vectors(rig)
    lost = rig.mount().report(exit=1)["lost"]
    save_vectors_and_die_before_the_commit(rig)
    rig.unmount()
    rig.run("heal", rig.palace)
    assert len(lost) == 24 and sorted(rig.report()["doubtful"]) == sorted(lost)
    rig.mount().client("legacy").delete(0, 30).close()
    (warning,) = (line for line in rig.run("undo", "--yes").stderr.splitlines() if "doubtful" in line)
    assert sorted(warning.split(": ")[-1].split(", ")) == sorted(lost)


def test_such_a_vector_is_doubtful_also_if_a_later_chroma_opens_the_palace_first(rig):
    lose_vectors(rig)
    lost = rig.report("heal", exit=1)["lost"]
    save_vectors_and_die_before_the_commit(rig)
    rig.client("new").close()
    rig.run("heal", rig.palace)
    assert len(lost) == 24 and sorted(rig.report()["doubtful"]) == sorted(lost)


def test_a_vector_whose_number_went_to_another_change_of_its_drawer_is_named_as_doubtful(rig):
    start(rig, sync=25).client("legacy").put(0, 400).close()
    first = rig.client("legacy")
    first.call("search", n=0)
    second = write_without_committing(rig, 100).put(500, 520, batch=10)
    fail_to_commit(first, rig.palace / "chroma.sqlite3", 600, 5)
    second.put(600, 605, version=2).close()
    until(lambda: "no copy" in rig.problems(exit=None), "the guard to miss the vectors")
    first.put(700, 750, batch=10).close()
    assert set(rig.report()["doubtful"]) >= {f"drawer_{n}" for n in range(600, 604)}


def test_a_vector_that_was_rolled_back_does_not_stand_in_for_a_lost_one(rig):
    start(rig, sync=25).client("legacy").put(0, 400).close()
    writer = write_without_committing(rig)
    rig.client("legacy").put(400, 450).close()
    writer.put(450, 475).close()
    rig.client("legacy").put(475, 495).close()
    write_without_committing(rig, 100).put(500, 520, batch=10).put(25, 30, version=2).close()
    assert "4 vectors have no copy anywhere" in rig.run("check", rig.palace, exit=1).stdout


def test_a_vector_that_was_rolled_back_is_not_saved_in_place_of_one_that_is_lost_by_then(rig):
    start(rig, sync=25).client("legacy").put(0, 400).close()
    writer = write_without_committing(rig, 600, 5)
    write_without_committing(rig, 100).put(500, 520, batch=10).put(600, 605, version=2).close()
    writer.put(700, 750, batch=10).close()
    assert "4 vectors have no copy anywhere" in rig.run("check", rig.palace, exit=1).stdout


def test_a_vector_that_was_rolled_back_does_not_replace_the_one_that_got_its_number(rig):
    start(rig, sync=25).client("legacy").put(0, 100).close()
    writer = write_without_committing(rig, 0, 10)
    rig.client("legacy").put(0, 50, version=2).close()
    writer.put(200, 240, batch=10).close()
    rig.audit(stack="legacy")
    assert rig.entries("healed") == []


def test_a_stale_writer_does_not_have_forgotten_vectors_kept(rig):
    start(rig, sync=25).client("legacy").put(0, 400).close()
    stale = rig.client("legacy")
    stale.call("search", n=0)
    rig.client("legacy").delete(0, 25).close()
    rig.run("forget", "--id", *(f"drawer_{n}" for n in range(25)))
    stale.put(400, 500, batch=25).close()
    assert rig.entries("absorbed")
    rig.unmount()
    assert not list(rig.palace.glob(".palacefs/replaced/*"))


def test_a_number_that_was_taken_back_and_given_again_does_not_bring_its_first_vector(rig):
    start(rig).client("legacy").put(0, 300, batch=100).close()
    rig.unmount()
    shutil.copytree(rig.palace, rig.home / "before")
    for version in (1, 2):
        shutil.rmtree(rig.palace)
        shutil.copytree(rig.home / "before", rig.palace)
        rig.run("heal", rig.palace)
        rig.client("legacy").call("revector", ns=list(range(300)), version=version)
        rig.close_clients()
        rig.run("heal", rig.palace)
    reader = rig.client("legacy")
    assert [reader.call("search", n=n, version=2, k=1) for n in range(0, 300, 10)] == [[n] for n in range(0, 300, 10)]
