"""What a released palacefs stored opens whole. Each archive was made by the release that introduced its format.

`replica/` has the same palace as a replica, beside the settings of the machine that wrote it.

Snapshot `first` has drawers 0 to 249. Then 0 to 9 were updated and 10 to 19 deleted, before `second`.
"""

import os
import shutil
from pathlib import Path

import pytest
from blake3 import blake3

from rig import files
from rig.history import graph, story

ARCHIVES = Path(__file__).with_name("formats")
FIRST = dict.fromkeys(range(250), 0)
SECOND = {n: int(n < 10) for n in FIRST if not 10 <= n < 20}


def unpack(rig, format):
    shutil.unpack_archive(ARCHIVES / f"{format}.tar.xz", rig.root)
    if (rig.root / "ledger").exists():
        home = rig.home / ".local/share/palacefs" / blake3(os.fsencode(rig.palace)).hexdigest()[:32]
        home.parent.mkdir(parents=True)
        (rig.root / "ledger").rename(home)


@pytest.mark.parametrize("format", sorted(path.name.split(".")[0] for path in ARCHIVES.glob("*.tar.xz")))
def test_stored_state_opens_whole(rig, format):
    unpack(rig, format)
    assert [entry["action"].split()[0] for entry in rig.entries("refused")] == ["rename"]
    shutil.rmtree(rig.segment())
    assert rig.report("heal")["recoverable"] == {"ledger": 179}
    rig.audit(SECOND)
    for name, live in [("first", FIRST), ("second", SECOND)]:
        rig.run("snapshot", "restore", name)
        rig.audit(live)


@pytest.mark.parametrize("step", ["ledger-copied", "ledger-linked", "ledger-moved", "ledger-written", "ledger-synced"])
def test_an_upgrade_that_is_killed_loses_no_vector(rig, step):
    unpack(rig, 1)
    shutil.rmtree(rig.segment())
    assert rig.run("heal", env={"PALACEFS_CRASH_AT": step}, exit=None).returncode not in (0, 1, 2)
    shutil.rmtree(rig.segment(), ignore_errors=True)
    assert rig.report("heal")["recoverable"] == {"ledger": 179}
    assert not files(rig.palace / ".palacefs/ledger")
    shutil.rmtree(rig.palace)
    rig.run("restore", rig.palace)
    rig.audit(SECOND)


def test_check_reads_format_1_where_it_is_and_a_mount_says_that_it_upgrades_it(rig):
    unpack(rig, 1)
    before = files(rig.home)
    assert rig.report()["in_ledger"] == 240 and files(rig.home) == before
    rig.mount()
    (notice,) = (entry for entry in rig.entries("reported") if entry["action"] == "upgrade the ledger")
    assert "keeps the texts of deleted" in notice["reason"]
    rig.live = dict(SECOND)
    rig.client(live={}).delete(30, 31).close()
    rig.run("undo", "--yes", "--id", "drawer_30")
    rig.verdict()


def test_format_2_has_its_history_and_its_other_files(rig):
    unpack(rig, 2)
    shutil.rmtree(rig.root)
    assert [action for action, _ in story(rig, 15)] == ["found", "deleted"]
    rig.run("restore", rig.palace)
    rig.audit(SECOND)
    assert graph(rig.root / "knowledge_graph.sqlite3") == ["a fact"]
    assert (rig.root / "identity.txt").read_text() == "I remember."
    rig.run("undo", "--yes", "--since", "2026-01-01", rig.palace)
    rig.audit(FIRST)


@pytest.mark.parametrize("format", sorted(path.name.split(".")[0] for path in ARCHIVES.glob("replica/*.tar.xz")))
def test_a_stored_replica_restores_and_its_settings_still_reach_it(rig, format):
    shutil.unpack_archive(ARCHIVES / f"replica/{format}.tar.xz", rig.home)
    replica = rig.home / "replica"
    rig.run("restore", "--from", replica, rig.palace, env={"PALACEFS_PASSPHRASE": "a sample"})
    rig.audit(SECOND)
    assert [action for action, _ in story(rig, 15)] == ["found", "deleted"]
    assert graph(rig.root / "knowledge_graph.sqlite3") == ["a fact"]

    name = f"replica-{blake3(os.fsencode(replica)).hexdigest()[:16]}"
    settings = (rig.home / "settings.json").read_text().replace("DIRECTORY", str(replica))
    (rig.ledger_dir() / f"{name}.json").write_text(settings)
    shutil.copy(rig.home / "settings.sent", rig.ledger_dir() / f"{name}.sent")
    rig.run("replica", "sync")
    assert len(rig.json("replica", "verify")["replicas"][0]["branches"]) == 1
