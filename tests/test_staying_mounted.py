"""run, the service, the fstab helper, and leaving again."""

import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from rig import BINARY, mounts_below, until

SCRIPTS = Path(__file__).parent.parent / "mount-scripts"


def test_run_mounts_once_and_leaves_streams_signals_and_status_alone(rig):
    rig.seed()
    script = f"mountpoint -q {rig.root} && echo $$ && cat && exit 7"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    for child in [rig.spawn(BINARY, "run", "--", "sh", "-c", script, **pipes) for _ in range(4)]:
        assert child.communicate("typed", timeout=60) == (f"{child.pid}\ntyped", "") and child.returncode == 7
    signals = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    assert rig.run("run", "--", *signals).stdout == subprocess.check_output(signals, text=True)
    assert mounts_below(rig.home) == [rig.root]
    rig.run("run", "--", "sh", "-c", "kill $$", exit=-signal.SIGTERM)
    assert "cannot run" in rig.run("run", "--", "no-such-command", exit=127).stderr
    rig.run("unmount")


def test_run_guards_the_commands_own_palace_or_does_not_start_it(rig):
    rig.run("run", "--", "true", "--palace", rig.home / "work/memories")
    assert mounts_below(rig.home) == [rig.home / "work"]
    (rig.seed().root / ".palacefs").symlink_to(rig.home)
    assert "is a symlink" in rig.run("run", "--", "touch", rig.home / "ran", exit=125).stderr
    assert not (rig.home / "ran").exists()


def test_the_unit_is_valid_for_any_path_and_is_enabled_and_removed(rig):
    (rig.home / "bin").mkdir()
    (rig.home / "bin/systemctl").write_text('#!/bin/sh\necho "$@" >>"$HOME/calls"\n')
    (rig.home / "bin/systemctl").chmod(0o755)
    env = {"PATH": f"{rig.home}/bin:{rig.env['PATH']}", "MEMPALACE_PALACE_PATH": f'{rig.home}/a b%h$x"é\n[Bad]/palace'}
    rig.run("service", "install", "--grace", "2days", env=env)
    unit = rig.home / ".config/systemd/user/palacefs.service"
    assert '"--grace=2days"' in unit.read_text() and f'"{rig.home}/a b%%h$$x\\x22é\\x0a[Bad]"\n' in unit.read_text()
    for file in (unit, SCRIPTS / "palacefs.service"):
        verify = ["systemd-analyze", "--user", "verify", file]
        done = subprocess.run(verify, env=rig.env | {"XDG_RUNTIME_DIR": str(rig.home)}, capture_output=True, text=True)
        assert (done.returncode, "palacefs" in done.stderr) == (0, False), done.stderr
    rig.run("service", "uninstall", env=env)
    calls = (rig.home / "calls").read_text()
    assert "--user enable --now palacefs.service" in calls and "--user disable" in calls and not unit.exists()


def test_the_daemon_tells_systemd_when_it_serves_and_a_standby_fails_with_it(rig):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(rig.home / "notify"))
        systemd.settimeout(60)
        daemons = []
        for _ in range(2):
            daemons.append(
                rig.spawn(BINARY, "mount", "-f", rig.root, env=rig.env | {"NOTIFY_SOCKET": systemd.getsockname()})
            )
            assert systemd.recv(99).split() == [b"READY=1"] and rig.serving()
    daemons[0].kill()
    assert daemons[1].wait(60) == 2


def test_the_fstab_helper_mounts_with_its_options(rig):
    helper = [SCRIPTS / "mount.palacefs", "palacefs", rig.seed().root, "-n", "-o"]
    assert subprocess.run([*helper, "rw,frobnicate"], env=rig.env).returncode == 1
    subprocess.run(
        [*helper, f"rw,nofail,noatime,relatime,no_heal,snapshot_keep=3,binary={BINARY}"], env=rig.env, check=True
    )
    assert rig.json("status")["heal"] is False
    # Unlike `palacefs unmount`, it does not cut the first snapshot short.
    until(lambda: subprocess.run(["umount", rig.root]).returncode == 0, "the guard's own reading to end")
    rig.verdict()


def test_uninstall_leaves_a_plain_palace_and_never_the_last_copy_behind(rig):
    rig.seed().mount("--no-heal").run("snapshot", "create")
    shutil.rmtree(rig.segment())
    assert "its ledger stays" in rig.run("uninstall", exit=1).stdout
    rig.daemon = None
    rig.run("heal")
    assert "1 snapshots stay" in rig.run("uninstall").stdout
    rig.run("uninstall", "--delete-snapshots")
    assert os.listdir(rig.root) == ["palace"] and not list(rig.root.rglob(".palacefs"))
    rig.verdict()


def test_completions_and_the_manual_know_the_commands(rig):
    for shell in ("bash", "zsh", "fish"):
        assert "embed-with" in rig.run("completions", shell).stdout
    assert "palacefs\\-heal" in rig.run("man").stdout
    rig.run("man", rig.home / "man1")
    assert "grace" in (rig.home / "man1/palacefs-mount.1").read_text()


def test_a_daemon_that_dies_in_the_background_is_replaced_and_logged(rig):
    rig.seed().run("run", "--", "true")
    first = rig.json("status")["pid"]
    os.kill(first, signal.SIGKILL)
    until(
        lambda: (
            f'"pid":{first}' not in (said := rig.run("status", "--json", exit=None).stdout) and '"mounted":true' in said
        ),
        "another",
    )
    (entry,) = rig.entries("reported")
    assert "died (signal: 9" in entry["reason"]
    rig.audit()
    rig.run("unmount")
    assert mounts_below(rig.home) == []


def test_a_daemon_that_dies_before_it_serves_leaves_no_dead_mount(rig):
    done = rig.seed().run("mount", exit=2, env={"PALACEFS_CRASH_AT": "ledger-written"})
    assert "ended before it served" in done.stderr and mounts_below(rig.home) == []


def test_run_guards_a_symlinked_palace_where_it_is(rig):
    (rig.home / "data").mkdir()
    rig.palace.symlink_to(rig.seed().palace.rename(rig.home / "data/real"))
    rig.run("run", "--", "true")
    assert mounts_below(rig.home) == [rig.home / "data"]
    with pytest.raises(PermissionError):
        rig.segment().rename(rig.palace / "aside")


def test_run_guards_both_places_of_a_fresh_home_for_a_command_that_it_does_not_know(rig):
    rig.run("run", "--", "true")
    assert mounts_below(rig.home) == [rig.root, rig.home / ".config/mempalace"]


def test_new_flags_for_a_live_mount_are_never_ignored_in_silence(rig):
    rig.seed().mount("--grace=2days")
    rig.run("mount", "--grace=48h")
    assert "already mounted without --no-heal" in rig.run("mount", "--no-heal", exit=2).stderr
    assert "already mounted without --grace=1h" in rig.run("run", "--grace=1h", "--", "true").stderr


def test_a_unit_that_is_not_running_is_no_success(rig):
    assert "it is not running" in rig.seed().run("service", "install", exit=1).stderr
