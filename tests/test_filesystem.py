"""Otherwise it is an ordinary filesystem."""

import contextlib
import errno
import fcntl
import mmap
import os
import re
import shutil
import sqlite3
import struct
import subprocess
import sys

import pytest

from rig import PICKLE, TOOLS, files, until

PJDFSTEST = """
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.02
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"], ["bin", "bin"]]
"""


def test_pjdfstest_has_no_failure(rig):
    rig.home.chmod(0o755)
    (rig.home / "pjdfstest.toml").write_text(PJDFSTEST)
    rig.mount("--allow-other")
    command = [TOOLS / "bin/pjdfstest", "-c", rig.home / "pjdfstest.toml", "-p", rig.root]
    output = subprocess.run(command, capture_output=True, text=True, cwd=rig.home).stdout
    counts = {word: int(count) for count, word in re.findall(r"(\d+) (failed|passed)", output)}
    assert counts["failed"] == 0 and counts["passed"] >= 351, re.findall(r".*FAILED.*\n.*", output)
    rig.unmount()


def test_fsx_passes(rig):
    weights = "close_open invalidate mapread mapwrite read write truncate fsync fdatasync posix_fallocate punch_hole"
    weights += " sendfile copy_file_range"
    (rig.home / "fsx.toml").write_text("[weights]\n" + "".join(f"{name} = 1\n" for name in weights.split()))
    rig.mount()
    command = [TOOLS / "bin/fsx", "-f", rig.home / "fsx.toml", "-N", "4000", "-S", "7", "-P", rig.home, rig.root / "f"]
    assert subprocess.run(command).returncode == 0
    through_mount = (rig.root / "f").read_bytes()
    rig.unmount()
    assert (rig.root / "f").read_bytes() == through_mount


@pytest.mark.parametrize(
    "lock",
    [
        "fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)",
        "fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)",
        "fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, 0, 0, 0))",
    ],
    ids=["posix", "flock", "ofd"],
)
def test_a_lock_keeps_other_processes_out_until_it_is_closed(rig, lock):
    rig.mount()
    rival = [sys.executable, "-c", f"import fcntl, struct, sys; file = open(sys.argv[1], 'r+'); {lock}", rig.root / "f"]
    with (rig.root / "f").open("w") as file:
        eval(lock, {"fcntl": fcntl, "struct": struct, "file": file})
        assert b"BlockingIOError" in subprocess.run(rival, capture_output=True).stderr
    assert subprocess.run(rival).returncode == 0


def test_a_shared_mapping_is_shared_and_reaches_the_disk(rig):
    rig.mount()
    (rig.root / "f").write_bytes(bytes(8192))
    with (rig.root / "f").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[5000:5005] = b"hello"
        assert subprocess.check_output(["cat", rig.root / "f"])[5000:5005] == b"hello"
    rig.unmount()
    assert (rig.root / "f").read_bytes()[5000:5005] == b"hello"


def test_an_xattr_is_created_or_replaced_only_as_asked(rig):
    file = rig.mount().root / "file"
    file.touch()
    with pytest.raises(OSError, match="No data"):
        os.setxattr(file, "user.a", b"1", os.XATTR_REPLACE)
    os.setxattr(file, "user.a", b"1", os.XATTR_CREATE)
    with pytest.raises(FileExistsError):
        os.setxattr(file, "user.a", b"2", os.XATTR_CREATE)
    os.setxattr(file, "user.a", b"3" * 3000, os.XATTR_REPLACE)
    os.setxattr(file, "user.b", b"")
    assert {name: os.getxattr(file, name) for name in os.listxattr(file)} == {"user.a": b"3" * 3000, "user.b": b""}
    os.removexattr(file, "user.a")
    with pytest.raises(OSError, match="No data"):
        os.getxattr(file, "user.a")


def test_xattrs_links_inodes_and_times_are_those_of_the_real_file(rig):
    rig.mount()
    file = rig.root / "f"
    file.write_text("text")
    os.setxattr(file, "user.colour", b"blue")
    os.link(file, rig.root / "hard")
    os.symlink("f", rig.root / "soft")
    os.utime(file, ns=(1, 1_234_567_890_123_456_789))

    def look():
        stat = (rig.root / "hard").stat()
        return (
            stat.st_ino,
            stat.st_nlink,
            stat.st_mtime_ns,
            os.listxattr(file),
            os.getxattr(rig.root / "soft", "user.colour"),
        )

    mounted = look()
    assert mounted == (file.stat().st_ino, 2, 1_234_567_890_123_456_789, ["user.colour"], b"blue")
    rig.unmount()
    assert look() == mounted
    rig.mount()
    assert look() == mounted


def test_open_files_outlive_their_names(rig):
    rig.mount()
    (rig.root / "d").mkdir()
    with (rig.root / "d/f").open("w+b", buffering=0) as file:
        (rig.root / "d").rename(rig.root / "e")
        shutil.rmtree(rig.root / "e")
        file.write(b"still here")
        os.fsync(file.fileno())
        os.fchmod(file.fileno(), 0o640)
        assert (os.pread(file.fileno(), 99, 0), os.fstat(file.fileno()).st_nlink) == (b"still here", 0)
    unnamed = os.open(rig.root, os.O_TMPFILE | os.O_WRONLY)
    os.write(unnamed, b"named later")
    directory = os.open(rig.root, os.O_RDONLY)
    os.link(f"/proc/self/fd/{unnamed}", "late", dst_dir_fd=directory, follow_symlinks=True)
    os.close(unnamed)
    os.close(directory)
    assert files(rig.root) == {"late": b"named later"}


def test_other_backends_and_the_knowledge_graph_pass_through(rig):
    rig.seed().mount()
    graph = rig.palace / "knowledge_graph.sqlite3"
    first, second = sqlite3.connect(graph, isolation_level=None), sqlite3.connect(graph, isolation_level=None)
    first.executescript("PRAGMA journal_mode = WAL; CREATE TABLE facts (n); INSERT INTO facts VALUES (42)")
    assert second.execute("SELECT n FROM facts").fetchall() == [(42,)]
    first.close()
    second.close()
    store = rig.root / "qdrant" / rig.segment().name
    store.mkdir(parents=True)
    (store / "header.bin").write_text("not Chroma's")
    store.rename(f"{store}.drift-1")
    rig.unmount()
    assert files(rig.root / "qdrant") == {f"{store.name}.drift-1/header.bin": b"not Chroma's"}


def test_the_state_is_hidden_private_and_removed_with_its_palace(rig):
    rig.seed().mount()
    assert ".palacefs" not in os.listdir(rig.palace) and not (rig.palace / ".palacefs").exists()
    with pytest.raises(OSError) as refusal:
        rig.palace.rmdir()
    assert refusal.value.errno == errno.ENOTEMPTY
    rig.unmount()
    assert all(path.stat().st_mode & 0o077 == 0 for path in (rig.palace / ".palacefs", rig.ledger()))
    rig.mount()
    subprocess.run(["rm", "-rf", rig.palace], check=True)
    rig.unmount()
    assert not rig.palace.exists()


@pytest.mark.parametrize("copy", [["cp", "-a"], ["cp", "-al"]])
def test_a_backup_is_never_changed_and_can_be_put_back(rig, copy):
    rig.seed().mount()
    rig.client().put(250, 450).close()
    backup, before = rig.root / "palace.backup", dict(rig.live)
    subprocess.run([*copy, rig.palace, backup], check=True)
    (backup / "chroma.sqlite3").unlink()
    shutil.copy(rig.palace / "chroma.sqlite3", backup)
    saved = files(backup)
    assert saved == files(rig.palace)
    rig.client().put(450, 900).close()
    rig.unmount()
    rig.mount()
    assert files(backup) == saved
    shutil.rmtree(rig.palace)
    shutil.copytree(backup, rig.palace)
    rig.live = before
    rig.verdict()


def test_a_copy_made_without_the_mount_can_be_copied_in(rig):
    rig.seed().mount().unmount()
    outside = shutil.move(rig.palace, rig.home / "outside")
    rig.mount()
    shutil.copytree(outside, rig.palace)
    assert subprocess.run(["diff", "-r", outside, rig.palace]).returncode == 0
    rig.verdict()


def test_sizes_and_strays_survive_the_swap_of_a_generation(rig):
    rig.seed().mount()
    segment = rig.segment()
    (segment / "notes.txt").write_text("mine")
    inode, writer = segment.stat().st_ino, rig.client()
    for start in (250, 350, 450):
        writer.put(start, start + 100)
        assert {name: len(data) for name, data in files(segment).items()} == {
            f.name: f.stat().st_size for f in segment.iterdir()
        }
    assert (segment.stat().st_ino, (segment / "notes.txt").read_text()) == (inode, "mine")
    seen = (segment / PICKLE).read_bytes()
    rig.verdict()
    assert (segment / PICKLE).read_bytes() == seen


def test_the_daemon_keeps_no_descriptor_for_files_that_are_closed(rig):
    rig.mount()

    def descriptors():
        return len(os.listdir(f"/proc/{rig.daemon.pid}/fd"))

    before = descriptors()
    for n in range(500):
        (rig.root / f"d{n}").mkdir()
        (rig.root / f"d{n}/f").write_text("x")
    until(lambda: descriptors() <= before, "the descriptors to be closed")
    assert len(files(rig.root)) == 500


@pytest.mark.parametrize("name", ["palace/chroma.sqlite3", "knowledge_graph.sqlite3"])
def test_each_commit_moves_the_time_of_a_write_ahead_log(rig, name):
    rig.seed(wal=True).mount()
    log = rig.root / f"{name}-wal"
    with contextlib.closing(sqlite3.connect(rig.root / name, timeout=60, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE facts (fact)")
        for n in range(3):
            os.utime(log, (0, 0))
            db.execute("INSERT INTO facts VALUES (?)", (n,))
            until(lambda: log.stat().st_mtime > 0, "the log's time to move")
