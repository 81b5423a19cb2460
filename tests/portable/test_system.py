"""What each system does in its own way: starting programs, paths, private files and services."""

import ctypes
import os
import shutil
import subprocess
import sys

import pytest

ON_WINDOWS = os.name == "nt"
ECHO = "import sys; print(ascii(sys.argv[1:]), sys.stdin.read()); print('said', file=sys.stderr); sys.exit(7)"


@pytest.fixture
def holder(home):
    """With the palace open, Linux gets a watcher too."""
    return home.chroma()


def test_run_passes_on_the_arguments_the_streams_and_the_exit_code(home, holder):
    words = ["a b", 'c"d', "e\\", "%PATH%", "é", ""]
    # It returns only once every process has let go of its pipes, the watcher too.
    done = home.run("run", "--", sys.executable, "-c", ECHO, *words, input="typed", exit=7)
    assert (done.stdout, done.stderr) == (f"{words!a} typed\n", "said\n")
    assert home.json("status")["watching"] and not home.purges()
    assert "cannot run" in home.run("run", "--", "no-such-program", exit=127).stderr
    if ON_WINDOWS:
        (home.path / "tool.cmd").write_text("@exit /b 300")
        home.run("run", "--", "tool", env={"PATH": f"{home.path};{home.env['PATH']}"}, exit=300)


def test_the_command_ends_with_run_and_the_watcher_does_not(home, holder):
    command = [home.binary, "run", "--", sys.executable, "-c", "import time; print(flush=True); time.sleep(600)"]
    child = subprocess.Popen(command, env=home.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    child.stdout.readline()
    child.kill()
    assert child.communicate(timeout=60)[0] == b""
    assert home.json("status")["watching"]


def test_an_alarm_runs_its_command_in_the_shell(home):
    told = home.path / "told here.json"
    copy = "import sys; open(sys.argv[1], 'w').write(sys.stdin.read())"
    home.run("watch", "--on-alarm", f'"{sys.executable}" -c "{copy}" "{told}"')
    home.chroma().call("delete", ns=list(range(0, 250, 5)))
    home.until(lambda: told.exists() and "palacefs undo" in told.read_text(), "the alarm")


def test_a_long_path_that_is_not_ascii_works_like_any_other(home):
    """Chroma itself cannot open such a path on Windows, so it is given a copy."""
    root = home.path.joinpath(*["Gedächtnis 記憶 #1 " + "x" * 60] * 4)
    spelled = f"\\\\?\\{root}" if ON_WINDOWS else str(root)
    segment, palace = home.segment().name, root / "palace"
    shutil.copytree(home.root, spelled)
    home.watched.append(root)
    home.run("watch", palace)
    home.lose_index(os.path.join(spelled, "palace", segment))
    home.until(lambda: "healed" in home.run("log", root).stdout, "the palace to be mended")
    assert home.json("status", palace)["root"] == str(root)
    home.run("snapshot", "create", "--name", "mended", palace)
    home.run("snapshot", "export", "mended", home.path / "exported", palace)
    home.audit(home.path / "exported")


def test_a_path_in_another_case_is_the_same_palace(home):
    other = home.path / ".MemPalace/PALACE"
    if not other.exists():
        pytest.skip("this filesystem tells cases apart")
    home.run("watch")
    assert "already watched" in home.run("watch", other).stdout
    assert len(home.json("history", "--id", "drawer_1", other)["changes"]) == 1


def trustees(path):
    """Those whom a file's ACL names."""
    api, descriptor, text = ctypes.windll.advapi32, ctypes.create_string_buffer(4096), ctypes.c_wchar_p()
    assert api.GetFileSecurityW(str(path), 4, descriptor, len(descriptor), ctypes.byref(ctypes.c_ulong()))
    assert api.ConvertSecurityDescriptorToStringSecurityDescriptorW(descriptor, 1, 4, ctypes.byref(text), None)
    return {rule.rstrip(")").split(";")[-1] for rule in text.value.split("(")[1:]}


def test_the_ledger_is_private(home):
    home.run("watch")
    (about,) = home.path.glob("**/palacefs/*/ledger.json")
    for path in [about.parent, *about.parent.glob("*.log"), home.palace / ".palacefs"]:
        if ON_WINDOWS:
            assert len(trustees(path) - {"SY"}) == 1, path
        else:
            assert path.stat().st_mode & 0o077 == 0, path


@pytest.mark.skipif(not os.environ.get("PALACEFS_TEST_SERVICE"), reason="it would replace this user's real service")
def test_the_service_is_installed_guards_and_is_removed(home):
    if ON_WINDOWS:
        # Otherwise Wine starts its desktop as a child of schtasks, whose pipes it then keeps open.
        ctypes.windll.user32.GetDesktopWindow()
    try:
        assert "enabled and running" in home.run("service", "install", "--grace=2days").stdout
        home.until(lambda: home.json("status", exit=None)["watching"], "a watcher")
        assert "already watched" in home.run("watch", "--grace=2days").stdout
    finally:
        assert "removed" in home.run("service", "uninstall").stdout
    assert "no unit" in home.run("service", "uninstall").stdout
