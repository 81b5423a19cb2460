"""mount, unmount, status and log."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import BINARY, files, mounts_below, until


def hold(rig, file):
    holder = rig.spawn(
        sys.executable,
        "-c",
        "import sys; f = open(sys.argv[1]); print(flush=True); sys.stdin.read()",
        file,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    holder.stdout.readline()
    return holder


def test_exit_0_means_serving_and_mounting_twice_is_harmless(rig):
    rig.seed()
    assert f"mounted {rig.root}, the parent of the palace" in rig.run("mount").stdout
    assert rig.serving()
    for again in ([], [rig.root], [f"{rig.palace}/"]):
        assert "already mounted" in rig.run("mount", *again).stdout
    assert mounts_below(rig.home) == [rig.root]
    rig.run("unmount")
    assert mounts_below(rig.home) == []
    assert "not mounted" in rig.run("unmount").stdout


@pytest.mark.parametrize("dead", [False, True])
def test_racing_mounts_make_one_mount(rig, dead):
    rig.seed()
    if dead:
        rig.mount().daemon.kill()
        rig.daemon.wait()
        assert rig.json("status", exit=1)["dead"]
        assert "has died" in rig.run("check", exit=2).stderr
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: rig.run("mount"), range(4)))
    assert mounts_below(rig.home) == [rig.root]
    rig.audit()
    rig.run("unmount")


@pytest.mark.parametrize(
    ("config", "env", "expected"),
    [
        (None, {}, ".config/mempalace"),
        (None, {"XDG_CONFIG_HOME": "~/xdg"}, "xdg/mempalace"),
        (None, {"XDG_CONFIG_HOME": "relative"}, ".config/mempalace"),
        (b"{}", {"XDG_CONFIG_HOME": "~/xdg"}, ".mempalace"),
        (b"{}", {"MEMPALACE_CONFIG_DIR": "~/own"}, "own"),
        (b'\xef\xbb\xbf{\r\n "palace_path": "~/a b/c\xc3\xa9/"\r\n}\r\n', {}, "a b"),
        (b'{"palace_path": ', {}, ".mempalace"),
        (b'{"palace_path": "~/a/b"}', {"MEMPAL_PALACE_PATH": "~/x/../y/p"}, "y"),
        (b"{}", {"MEMPAL_PALACE_PATH": "~/x/p", "MEMPALACE_PALACE": "~/z/p"}, "z"),
    ],
)
def test_the_palace_is_found_the_way_mempalace_finds_it(rig, config, env, expected):
    if config:
        (rig.root / "config.json").write_bytes(config)
    rig.run("mount", env=env)
    assert mounts_below(rig.home) == [rig.home / expected]
    rig.run("unmount", env=env)
    assert mounts_below(rig.home) == []


def test_odd_characters_in_a_path_stay_text(rig):
    rig.root = rig.home / "a b?c#d%20é,'\"\\$x\n\x1b[2J"
    rig.palace = rig.root / "palace"
    rig.seed().mount()
    with pytest.raises(PermissionError):
        rig.segment().rename(rig.palace / "x")
    for command in ("check", "status", "log"):
        output = rig.run(command, rig.palace).stdout
        assert "a b?c#d%20é" in output and "\\n\\u{1b}[2J" in output and "\x1b" not in output
    shutil.rmtree(rig.segment())
    rig.verdict()


def test_each_refusal_names_its_cause_and_its_cure(rig):
    rig.seed()
    in_home = shutil.copytree(rig.palace, rig.home / "memories")
    assert "too much to guard; move the palace" in rig.run("mount", in_home, exit=2).stderr
    assert "No such file" in rig.run("mount", rig.home / "absent", exit=2).stderr
    assert "not a directory" in rig.run("mount", rig.home / "daemon.log", exit=2).stderr
    (rig.home / "data").mkdir()
    real = rig.palace.rename(rig.home / "data/real")
    rig.palace.symlink_to(real)
    for how in ([], [rig.root], [rig.palace]):
        assert f"run `palacefs mount {real}` instead" in rig.run("mount", *how, exit=2).stderr
    (rig.root / "config.json").write_text('{"palace_path": 5}')
    assert "palace_path is 5" in rig.run("mount", exit=2).stderr
    assert mounts_below(rig.home) == []


def test_a_network_filesystem_is_refused(rig):
    (rig.home / "share").mkdir()
    subprocess.run(["bindfs", "-o", "subtype=sshfs", rig.root, rig.home / "share"], check=True)
    assert "network filesystem (fuse.sshfs)" in rig.run("mount", rig.home / "share", exit=2).stderr


def test_unmount_says_that_it_waits_for_a_copy_of_the_mount(rig):
    rig.seed().mount()
    # The copies of other tests' mounts would hold those up.
    others = "findmnt -nl -t fuse.palacefs -o TARGET | grep -vF $HOME | xargs -r umount -cl"
    sandbox = rig.spawn("unshare", "-m", "sh", "-c", f"{others}; echo; exec sleep 200", stdout=subprocess.PIPE)
    sandbox.stdout.readline()
    unmount = rig.spawn(BINARY, "unmount", rig.root, stderr=subprocess.PIPE)
    assert b"has a copy of the mount" in unmount.stderr.readline() and unmount.poll() is None
    sandbox.kill()
    assert unmount.wait(120) == 0 and rig.daemon.wait(60) == 0
    rig.audit()


def as_nobody(rig, script, device="mknod -m 666 $HOME/dev/fuse c 10 229; mount --bind $HOME/dev/fuse /dev/fuse"):
    """Runs a script as an ordinary user, with a /dev/fuse of its own in a mount namespace of its own."""
    shutil.copy(BINARY, rig.home / "palacefs")
    (rig.home / "dev").mkdir(exist_ok=True)
    subprocess.run(["chown", "-R", "nobody:nogroup", rig.home], check=True)
    setup = f"mount -t tmpfs tmpfs $HOME/dev; {device}"
    user = f"setpriv --reuid nobody --regid nogroup --clear-groups sh -ec {shlex.quote(script)}"
    command = ["unshare", "-m", "sh", "-ec", f"{setup}; trap 'umount -l $HOME/.mempalace 2>&- || true' EXIT; {user}"]
    return subprocess.run(
        command, env=rig.env | {"PATH": "/usr/bin:/usr/sbin"}, cwd=rig.home, capture_output=True, text=True
    )


def test_an_ordinary_user_mounts_is_guarded_and_unmounts(rig):
    rig.seed()
    segment = rig.segment()
    script = f"""
        ./palacefs mount
        if mv {segment} {segment}.drift-1; then exit 9; fi
        : > {segment}/link_lists.bin
        mv {segment} {segment}.drift-2
        (umask 577; echo write-only > .mempalace/odd; echo more >> .mempalace/odd)
        ./palacefs heal
        ./palacefs check
        ./palacefs unmount
    """
    done = as_nobody(rig, script)
    assert done.returncode == 0 and "not permitted" in done.stderr, done
    assert (rig.root / "odd").read_text() == "write-only\nmore\n"
    rig.verdict()


@pytest.mark.parametrize(
    ("script", "device", "cure"),
    [
        ("./palacefs mount", "mount -t tmpfs tmpfs /dev; mknod -m 666 /dev/null c 1 3", "modprobe fuse"),
        (
            "./palacefs mount",
            "mknod -m 600 $HOME/dev/fuse c 10 229; mount --bind $HOME/dev/fuse /dev/fuse",
            "chmod 666",
        ),
        ("PATH=/nowhere ./palacefs mount", None, "install the fuse3 package"),
    ],
)
def test_missing_fuse_is_explained(rig, script, device, cure):
    done = as_nobody(rig, script, *filter(None, [device]))
    assert done.returncode == 2 and cure in done.stderr, done


def test_root_leaves_a_users_palace_to_that_user_and_the_socket_to_itself(rig):
    rig.seed()
    shutil.copy(BINARY, rig.home / "palacefs")
    subprocess.run(["chown", "-R", "nobody:nogroup", rig.home], check=True)
    rig.mount("--allow-other")
    shutil.rmtree(rig.segment())
    rig.run("heal")
    stranger = subprocess.run(
        [rig.home / "palacefs", "unmount", rig.root], user="nobody", capture_output=True, text=True
    )
    assert stranger.returncode == 2 and "belongs to user 0" in stranger.stderr
    rig.unmount()
    assert {path.owner() for path in rig.palace.rglob("*")} == {"nobody"}


def test_processes_in_the_way_are_named(rig):
    rig.seed()
    holder = hold(rig, rig.palace / "chroma.sqlite3")
    for command in ("mount", "heal"):
        assert f"(pid {holder.pid}) holds {rig.palace}/chroma.sqlite3" in rig.run(command, exit=1).stderr
    holder.communicate()
    holder = hold(rig.mount(), rig.palace / "chroma.sqlite3")
    assert f"(pid {holder.pid})" in rig.run("unmount", exit=1).stderr
    rig.daemon.terminate()
    until(lambda: f"(pid {holder.pid})" in (rig.home / "daemon.log").read_text(), "the daemon to name the holder")
    holder.communicate()
    assert rig.daemon.wait(60) == 0 and mounts_below(rig.home) == []
    rig.audit()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_pending_work_and_unmounts(rig, number):
    rig.seed().mount()
    shutil.rmtree(rig.segment())
    rig.daemon.send_signal(number)
    assert rig.daemon.wait(60) == 0 and mounts_below(rig.home) == []
    rig.audit()


def test_status_and_log_tell_who_did_what(rig):
    rig.seed()
    assert not rig.json("status")["mounted"]
    rig.mount()
    follower = rig.spawn(BINARY, "log", "--follow", "--json", stdout=subprocess.PIPE)
    reader = rig.client()
    reader.call("search", n=1)
    with pytest.raises(PermissionError):
        rig.segment().rename(rig.palace / "line\nbreak")
    entry = json.loads(follower.stdout.readline())
    assert (entry["verdict"], entry["process"]["pid"], entry["palace"]) == ("refused", os.getpid(), str(rig.palace))
    assert entry["action"].endswith("to line\nbreak") and "healthy" in entry["reason"]
    status = rig.json("status")
    assert (status["mounted"], status["pid"], status["interventions"]["refused"]) == (True, rig.daemon.pid, 1)
    assert [writer["pid"] for writer in status["palaces"][0]["writers"]] == [reader.pid]
    reader.close()
    rig.unmount()
    assert rig.json("status")["interventions"]["refused"] == 1
    assert len(rig.run("log").stdout.splitlines()) == 1


def test_state_in_a_newer_format_is_refused_and_left_alone(rig):
    rig.seed().mount().unmount()
    (rig.palace / ".palacefs/format").write_text("2\n")
    before = files(rig.palace)
    for command in ("mount", "heal", "check"):
        done = rig.run(command, exit=2)
        assert "has format 2" in done.stdout + done.stderr
    assert files(rig.palace) == before and mounts_below(rig.home) == []
