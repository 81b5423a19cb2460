"""MemPalace's whole directory is removed, and MemPalace starts afresh without a word."""

import shlex
import shutil
import subprocess
import time

import pytest

from rig import until

OLD, NEW = ".mempalace/palace", ".config/mempalace/palace"


def start_afresh(rig, place):
    palace = rig.home / place
    palace.parent.mkdir(parents=True, exist_ok=True)
    rig.client(palace=str(palace), live={}).put(900, 902).close()
    return palace


def advised(text):
    (command,) = {part for part in text.split("`") if part.startswith("palacefs restore /")}
    return shlex.split(command)[1:]


def test_commands_lead_to_the_removed_palace_when_the_new_one_is_in_the_other_directory(rig):
    rig.run("heal", shutil.copytree(rig.seed().palace, rig.home / "earlier/palace"))
    time.sleep(1)
    rig.client().put(250, 260).close()
    rig.run("heal")
    shutil.rmtree(rig.root)
    fresh = start_afresh(rig, NEW)
    wanted = ["restore", str(rig.palace)]
    for command in ["restore", "undo", "history"]:
        assert advised(rig.run(command, exit=2).stderr) == wanted
    rig.run("heal")
    assert advised(rig.run("restore", exit=1).stderr) == wanted
    assert advised(rig.run("status").stdout) == wanted
    assert "was removed" not in rig.run("restore", fresh).stderr
    assert f"{fresh}, and the two are not merged" in rig.run(*wanted, "--dry-run").stderr
    assert f"what it has filed in {fresh} stays there" in rig.run(*wanted).stderr
    assert "was removed" not in rig.run("history").stderr
    rig.verdict()


def test_a_restore_says_so_if_mempalace_will_go_on_with_the_new_palace(rig):
    rig.root.rmdir()
    rig.palace = rig.home / NEW
    rig.root = rig.palace.parent
    rig.root.mkdir(parents=True)
    rig.seed().run("heal")
    shutil.rmtree(rig.root)
    start_afresh(rig, OLD)
    said = rig.run(*advised(rig.run("restore", exit=2).stderr)).stderr
    assert f"set MEMPALACE_PALACE_PATH={rig.palace}" in said
    rig.verdict()


@pytest.mark.parametrize("how", ["moved", "copied", "restored", "beside a third"])
def test_a_palace_that_lives_on_elsewhere_is_not_called_removed(rig, how):
    rig.client(live={}).put(0, 5).close()
    rig.run("heal")
    shutil.rmtree(rig.palace)
    rig.seed().run("heal")
    present = rig.home / NEW
    present.parent.mkdir(parents=True)
    if how == "restored":
        rig.run("restore", "--to", present)
    elif how == "beside a third":
        rig.run("heal", shutil.copytree(rig.palace, rig.home / "data/palace"))
        start_afresh(rig, NEW)
    else:
        (shutil.move if how == "moved" else shutil.copytree)(rig.palace, present)
    shutil.rmtree(rig.root)
    for _ in range(2):
        assert [one["palace"] for one in rig.json("status")["protection"]] == [str(present)]
        rig.run("heal")


def test_a_loss_that_was_acknowledged_raises_no_alarm_after_an_uninstall(rig):
    rig.seed().run("heal")
    shutil.rmtree(rig.root)
    start_afresh(rig, OLD)
    rig.watch()
    until(lambda: rig.json("status", exit=None)["alarms"], "the alarm")
    rig.run("acknowledge")
    rig.unmount()
    rig.run("uninstall")
    rig.watch()
    until(lambda: list(rig.root.glob(".palacefs/alarms/*.json")), "the first count")
    assert rig.json("status")["alarms"] == []


@pytest.mark.parametrize("guard", ["mount", "watch"])
def test_status_finds_the_guard_of_the_removed_palace_by_itself(rig, guard):
    getattr(rig.seed(), guard)()
    subprocess.run(["rm", "-rf", rig.root], stderr=subprocess.DEVNULL)
    assert advised(rig.run("status", exit=1).stdout) == ["restore", str(rig.palace)]
    start_afresh(rig, NEW)
    assert advised(rig.run("status", exit=1).stdout) == ["restore", str(rig.palace)]


@pytest.mark.parametrize("watched", [True, False], ids=["under the watcher", "before it"])
def test_the_shrink_alarm_rises_though_the_counts_went_with_the_directory(rig, watched):
    rig.seed().run("heal")
    if watched:
        rig.watch()
    subprocess.run(["rm", "-rf", rig.root], stderr=subprocess.DEVNULL)
    rig.root.mkdir(exist_ok=True)
    rig.client().put(900, 902).close()
    if not watched:
        rig.watch()

    def alarms():
        return rig.json("status", exit=None)["alarms"]

    until(lambda: [one["now"] for one in alarms() if one["recommended"]] == [2], "the alarm")
    (alarm,) = rig.json("status", exit=1)["alarms"]
    assert alarm["before"] == 250
    rig.run(*shlex.split(alarm["recommended"])[1:], "--yes")
    assert rig.json("status")["alarms"] == []
    rig.audit()
