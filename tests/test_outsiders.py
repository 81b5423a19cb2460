"""Processes that reach the covered files: through an earlier bind mount, an old working directory or a lazy unmount."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig import BINARY, Refused, until


@pytest.fixture
def volume(rig):
    """The root under a second path, as a container has it."""
    path = rig.home / "volume"
    path.mkdir()
    subprocess.run(["mount", "--bind", "--make-private", rig.root, path], check=True)
    return path


def is_refused_without_waiting(rig, writer, *drawers, **how):
    """For a write after a lazy unmount, which must not be acknowledged. Chroma 1.x opens another connection if the last
    is slow to return to its pool. That one waits 1,000 s for the lock on the covered file, so the writer is killed."""

    def waits():
        # A file inside the detached mount has another path.
        return writer.has_open(rig.palace / "chroma.sqlite3") and writer.is_waiting_for_a_lock()

    with ThreadPoolExecutor(1) as pool:
        write = pool.submit(writer.put, *drawers, **how)
        until(lambda: write.done() or waits(), "the write to fail, or to wait for the covered file")
        if not (has_ended := write.done()):
            writer.signal(signal.SIGKILL)
        with pytest.raises(Refused):
            write.result()
    return has_ended


def test_a_holder_under_another_path_is_named_by_mount_and_heal(rig, volume):
    outsider = rig.seed().client(palace=str(volume / "palace")).put(250, 260)
    for command in ("mount", "heal"):
        assert f"(pid {outsider.pid}) holds {volume}/palace" in rig.run(command, rig.palace, exit=1).stderr
    outsider.close()
    rig.mount().verdict()


def test_a_holder_that_no_process_table_shows_is_noticed(rig):
    rig.seed().client()
    blind = ["unshare", "--pid", "--fork", "--mount-proc"]
    for command in ("mount", "heal"):
        assert "in a container" in rig.run(command, rig.palace, exit=1, under=blind).stderr


@pytest.mark.parametrize("database", ["palace/chroma.sqlite3", "knowledge_graph.sqlite3", "palace/later.sqlite3"])
def test_a_latecomer_under_the_mount_finds_each_database_locked(rig, wal, volume, database):
    def write(root):
        with contextlib.closing(sqlite3.connect(root / database, timeout=0.2)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS ballast (x)")
            db.execute("INSERT INTO ballast VALUES (1)")
            return db.execute("SELECT count(*) FROM ballast").fetchone()[0]

    rig.seed(wal)
    early = int("later" not in database and write(rig.root))
    rig.mount()
    assert write(rig.root) == early + 1
    with pytest.raises(sqlite3.OperationalError, match="locked"):
        write(volume)
    rig.unmount()
    assert write(volume) == early + 2


@pytest.mark.parametrize("how", [shutil.copy, os.rename])
def test_a_file_replaced_from_an_old_working_directory_is_seen_as_it_is(rig, volume, how):
    older, then = shutil.copy(rig.seed().palace / "chroma.sqlite3", volume / "older"), dict(rig.live)
    (rig.root / "config.json").write_text("{}")
    rig.mount().client().put(250, 600).close()
    assert (rig.root / "config.json").read_text() == "{}"
    rig.await_no_users()
    how(older, volume / "palace/chroma.sqlite3")
    (volume / "config.json").write_text('{"longer": true}')
    assert (rig.root / "config.json").read_text() == '{"longer": true}'
    rig.live = then
    rig.client().put(700, 850).close()
    rig.verdict()


@pytest.mark.parametrize("then", ["nothing", "chmod", "touch", "another open"])
def test_a_database_that_is_copied_over_from_beneath_while_it_is_read_is_not_corrupted(rig, wal, volume, then):
    database = rig.seed(wal).palace / "chroma.sqlite3"
    older, live = shutil.copy(database, volume / "older"), dict(rig.live)
    rig.mount().client().put(250, 600).close()
    rig.await_no_users()
    if wal:
        rig.sql("PRAGMA wal_checkpoint(TRUNCATE)")
        rig.await_no_users()
    with database.open("rb") as reader:
        reader.read()
        shutil.copy(older, volume / "palace/chroma.sqlite3")
        if then == "chmod":
            database.chmod(0o600)
        elif then == "touch":
            os.utime(database)
        elif then == "another open":
            for _ in range(2):
                with pytest.raises(OSError, match="busy"):
                    database.open("rb")
            (entry,) = rig.entries("refused")
            assert (entry["palace"], entry["action"]) == (str(rig.palace), "open chroma.sqlite3")
            assert "stop the programs that have it open" in entry["reason"]
    rig.live = live
    rig.client().put(700, 850).close()
    rig.verdict()


def test_a_writer_that_ends_after_a_copy_from_beneath_does_not_hide_it(rig, volume):
    older, live = shutil.copy(rig.seed().palace / "chroma.sqlite3", volume / "older"), dict(rig.live)
    writer = rig.mount().client().put(250, 600)
    shutil.copy(older, volume / "palace/chroma.sqlite3")
    writer.close()
    rig.live = live
    rig.client().put(700, 850).close()
    rig.verdict()


def test_opens_that_wait_for_a_stale_database_leave_threads_for_its_close(rig, volume):
    path = rig.seed().mount().root / "other.db"
    path.write_bytes(b"old")
    with ThreadPoolExecutor(16) as pool, path.open("rb") as reader:
        (volume / "other.db").write_bytes(b"newer")
        reads = [pool.submit(path.read_bytes) for _ in range(16)]
        time.sleep(0.1)
        reader.close()
        assert [read.result() for read in reads] == [b"newer"] * 16


def test_a_stale_database_is_refused_though_its_newest_name_is_not_a_databases(rig, volume):
    path = rig.seed().mount().root / "other.db"
    path.write_bytes(b"old")
    os.link(path, rig.root / "backup")
    with path.open("rb"):
        (volume / "other.db").write_bytes(b"newer")
        with pytest.raises(OSError, match="busy"):
            path.read_bytes()
    assert path.read_bytes() == b"newer"


@pytest.mark.parametrize("then", [os.unlink, lambda link: link.rename(link.with_name("moved")), os.utime])
def test_a_hard_link_from_before_a_copy_from_beneath_does_not_make_the_new_database_stale(rig, volume, then):
    database, link = rig.seed().palace / "chroma.sqlite3", rig.root / "backup"
    older = shutil.copy(database, volume / "older")
    rig.mount()
    os.link(database, link)
    shutil.copy(older, volume / "palace/chroma.sqlite3")
    writer = rig.client().put(250, 360)
    then(link)
    database.open("rb").close()
    writer.put(360, 460).close()
    rig.verdict()


def test_the_holder_of_a_database_that_was_renamed_over_from_beneath_leaves_the_new_one_alone(rig, volume):
    path = rig.seed().mount().root / "other.db"
    path.write_bytes(b"old")
    (volume / "new").write_bytes(b"newer")
    os.utime(volume / "new", (1, 1))
    with path.open("r+b", buffering=0) as old:
        old.write(b"O")
        (volume / "new").rename(volume / "other.db")
        with path.open("rb"):
            with pytest.raises(OSError, match="Stale file handle"):
                os.fchmod(old.fileno(), 0o400)
            old.close()
            assert path.read_bytes() == b"newer"
    assert (volume / "other.db").stat().st_mtime == 1


def test_a_reader_does_not_hide_a_change_from_beneath(rig, volume):
    (rig.root / "config.json").write_text("{}")
    with (rig.seed().mount().root / "config.json").open() as reader:
        assert reader.read() == "{}"
        (volume / "config.json").write_text('{"longer": true}')
    # The kernel tells the daemon of the close a moment later.
    until(lambda: (rig.root / "config.json").read_text() == '{"longer": true}', "the new content")


def test_a_database_that_is_held_open_can_be_opened_after_each_kind_of_change_through_the_mount(rig):
    def write(path, change):
        with path.open("r+b", buffering=0) as file:
            change(file)

    path = rig.seed().mount().root / "other.db"
    path.write_bytes(b"old")
    changes = [
        (lambda: write(path, lambda file: file.write(b"newer")), b"newer"),
        (lambda: write(path, lambda file: os.posix_fallocate(file.fileno(), 0, 7)), b"newer\0\0"),
        (lambda: write(path, lambda file: file.truncate(4)), b"newe"),
        (lambda: os.truncate(path, 3), b"new"),
        (lambda: os.utime(path, (1, 1)), b"new"),
        (lambda: path.write_bytes(b""), b""),
    ]
    with path.open("rb"):
        for change, content in changes:
            change()
            assert path.read_bytes() == content


def test_truncations_at_once_are_not_taken_for_a_change_from_beneath(rig):
    path = rig.seed().mount().root / "other.db"
    path.touch()
    script = "import pathlib, sys\npath = pathlib.Path(sys.argv[1])\nfor _ in range(2000): path.{}"
    with path.open("rb"):
        calls = ["write_bytes(b'same')", "write_bytes(b'same')", "open().close()"]
        loops = [rig.spawn(sys.executable, "-c", script.format(call), path) for call in calls]
        assert [one.wait() for one in loops] == [0] * 3
        assert path.read_bytes() == b"same"


def test_a_live_transaction_survives_a_lazy_unmount(rig):
    rig.seed().mount()
    with contextlib.closing(sqlite3.connect(rig.palace / "chroma.sqlite3", isolation_level=None)) as db:
        db.executescript("PRAGMA cache_size = 5; CREATE TABLE ballast (x); BEGIN")
        db.execute("UPDATE embedding_metadata SET string_value = hex(zeroblob(900)) WHERE key = 'wing'")
        subprocess.run(["fusermount3", "-uz", rig.root], check=True)
        assert "unmounted lazily" in rig.problems()
        assert "locked" in rig.run("check", "--quick", exit=2).stdout
        assert (rig.palace / "chroma.sqlite3-journal").exists()
    assert rig.daemon.wait(60) == 0
    rig.daemon = None
    rig.verdict()


@pytest.mark.parametrize("stack", ["new", "legacy"])
def test_a_writer_that_carries_on_after_a_lazy_unmount_is_refused_and_loses_nothing(rig, wal, stack):
    def carry_on():
        writer = rig.mount().client(stack).put(250, 390)
        subprocess.run(["fusermount3", "-uz", rig.root], check=True)
        is_refused = is_refused_without_waiting(rig, writer, 390, 540, batch=150)
        writer.close()
        assert rig.daemon.wait(60) == 0
        rig.audit(stack=stack)
        rig.run("check", rig.palace)
        return is_refused

    rig.client(stack).put(0, 250).close()
    rig.sql(f"PRAGMA journal_mode = {'WAL' if wal else 'DELETE'}")
    until(carry_on, "a write that fails without waiting")


@pytest.mark.parametrize("count", [1, 5000], ids=["in its cache", "spilling to the log"])
def test_after_a_lazy_unmount_chroma_0_6_gets_its_error_at_the_commit_where_it_hears_it(rig, count):
    rig.options = {"sync": 10_000}
    rig.client("legacy").put(0, 3000, batch=1000).close()
    rig.sql("PRAGMA journal_mode = WAL")
    writers = [rig.mount().client("legacy").put(3000, 3010), rig.client("legacy").put(3010, 3030, batch=10)]
    subprocess.run(["fusermount3", "-uz", rig.root], check=True)
    for writer in writers:
        with pytest.raises(Refused):
            writer.put(0, count, version=1, batch=count)
        assert writer.call("swallowed_sqlite_errors") == []
    rig.close_clients()
    assert rig.daemon.wait(60) == 0
    rig.audit(stack="legacy")


def test_a_chroma_0_6_that_loads_its_index_after_a_lazy_unmount_commits_nothing(rig):
    rig.client("legacy").put(0, 250).close()
    rig.sql("PRAGMA journal_mode = WAL")
    rig.mount().client("legacy").put(250, 260).close()
    writer = rig.client("legacy")
    # The log is begun, so that nothing is synced before the commit.
    writer.call("modify", metadata={"owner": "me"})
    subprocess.run(["fusermount3", "-uz", rig.root], check=True)
    with pytest.raises(Refused):
        writer.put(260, 410, batch=150)
    writer.close()
    assert rig.daemon.wait(60) == 0
    rig.audit(stack="legacy")


def fail_a_write(rig, end, before):
    """Returns a writer whose mount is gone, once its write has failed and the database cannot be read. If it waited for
    the covered file instead, it returns None, with the palace unmounted."""
    writer = rig.mount().client().put(250, 260)
    if before == "a hard link":
        os.link(rig.palace / "chroma.sqlite3", rig.root / "backup.sqlite3")
    if before != "nothing":
        rig.sql("PRAGMA wal_checkpoint(TRUNCATE)")
    writer.call("search", n=0)
    with (rig.palace / "chroma.sqlite3").open("rb", buffering=0) as database:
        database.read()
        if end == "lazy unmount":
            subprocess.run(["fusermount3", "-uz", rig.root], check=True)
            has_failed = is_refused_without_waiting(rig, writer, 300, 301)
        else:
            rig.daemon.kill()
            rig.daemon.wait()
            rig.mount()
            with pytest.raises(Refused):
                writer.put(300, 301)
            has_failed = True
        if has_failed:
            with pytest.raises(OSError, match="not connected"):
                os.pread(database.fileno(), 4096, 0)
        with contextlib.suppress(OSError):
            database.close()
    if has_failed:
        return writer
    writer.close()
    assert rig.daemon.wait(60) == 0
    (rig.root / "backup.sqlite3").unlink(missing_ok=True)
    # The next attempt writes the same drawers, and would hide their loss.
    rig.audit()
    return None


@pytest.mark.parametrize("before", ["nothing", "a checkpoint", "a hard link"])
@pytest.mark.parametrize("end", ["lazy unmount", "daemon replaced"])
def test_once_its_mount_is_gone_a_failed_writer_reads_nothing_so_it_acknowledges_nothing(rig, end, before):
    rig.seed(wal=True)
    writer = until(lambda: fail_a_write(rig, end, before), "a write that fails without waiting")
    writer.socket.settimeout(3)
    # A connection that Chroma opens now leads to the new mount, or waits for the lock on the covered file.
    with contextlib.suppress(TimeoutError):
        for n in range(301, 400):
            with contextlib.suppress(Refused):
                writer.put(n, n + 1)
    writer.close()
    if end == "lazy unmount":
        assert rig.daemon.wait(60) == 0
        rig.mount()
    assert rig.live.keys() <= {n for n, _, is_right in rig.client().call("contents") if is_right}


def test_an_open_database_can_be_read_after_it_was_renamed_from_beneath(rig, volume):
    with (rig.seed().mount().palace / "chroma.sqlite3").open("rb", buffering=0) as database:
        content = database.read()
        (volume / "palace/chroma.sqlite3").rename(volume / "moved")
        time.sleep(0.05)
        assert os.pread(database.fileno(), len(content), 0) == content
        (volume / "moved").rename(volume / "palace/chroma.sqlite3")
    rig.verdict()


def test_sql_that_is_under_way_at_a_lazy_unmount_does_not_wait_for_the_daemons_own_lock(rig):
    worker = rig.seed().mount().sql_worker()
    with (rig.palace / "chroma.sqlite3").open("rb"):
        os.kill(worker, signal.SIGSTOP)
        check = rig.spawn(BINARY, "check", rig.palace, stdout=subprocess.PIPE, text=True)
        threads = Path(f"/proc/{check.pid}/task")
        until(lambda: any("unix_stream" in one.read_text() for one in threads.glob("*/wchan")), "the check to wait")
        time.sleep(0.5)
        subprocess.run(["fusermount3", "-uz", rig.root], check=True)
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGCONT)
        assert "detached" in check.communicate()[0]
    assert rig.daemon.wait(60) == 0
    rig.daemon = None
    rig.verdict()


def test_a_database_keeps_its_lock_when_a_link_to_it_is_removed_from_beneath(rig, volume):
    database = rig.seed().mount().palace / "chroma.sqlite3"
    begin = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN IMMEDIATE')"
    with contextlib.closing(sqlite3.connect(database, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        os.link(database, rig.root / "link")
        (volume / "link").unlink()
        assert b"locked" in subprocess.run([sys.executable, "-c", begin, database], capture_output=True).stderr


def test_a_mount_whose_parent_is_renamed_is_not_taken_for_a_detached_one(rig):
    def place(parent):
        rig.root = rig.home / parent / "root"
        rig.palace = rig.root / "palace"

    place("old")
    rig.root.mkdir(parents=True)
    rig.seed().mount()
    (rig.home / "old").rename(rig.home / "new")
    place("new")
    # Any change to the table of mounts makes the daemon look for its own.
    subprocess.run(["mount", "-t", "tmpfs", "none", rig.home / ".mempalace"], check=True)
    rig.client().put(250, 400)
    rig.verdict()


@pytest.mark.parametrize(
    ("name", "mode", "exit"), [("header.bin", "rb", 0), ("header.bin", "r+b", 1), ("../chroma.sqlite3", "rb", 1)]
)
def test_only_a_reader_of_an_index_file_lets_a_heal_go_ahead(rig, name, mode, exit):
    segment = rig.seed().segment()
    os.truncate(segment / "link_lists.bin", 10)
    with (segment / name).open(mode):
        rig.run("heal", exit=exit)
    rig.run("check", exit=exit)
