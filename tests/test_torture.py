import os

import pytest

from torture import Torture, oracle

FAULTS, SEED = int(os.environ.get("TORTURE_FAULTS", 32)), int(os.environ.get("TORTURE_SEED", 1))


@pytest.mark.timeout(240 + 10 * FAULTS)
@pytest.mark.parametrize("guard", ["mount", "watcher"])
@pytest.mark.parametrize("chroma", ["1.5", "0.6"])
def test_torture_loses_nothing_and_leaks_nothing(rig, store, wal, guard, chroma):
    # 0.6 cannot open what 1.5 has. Without a mount, several of it hang each other with the database locked.
    stacks = ["new", "old"] * 2 if chroma == "1.5" else ["legacy"] * (4 if guard == "mount" else 1)
    counts = Torture(rig, store, SEED, wal, guard == "watcher", stacks).run(FAULTS)
    print(counts)
    assert (
        counts["acknowledged changes"] > 10 * FAULTS
        and counts["heals" if guard == "watcher" else "absorbed persists"] > 0
    )


def test_the_oracle_sees_a_lost_write_before_the_next_hides_it(rig, monkeypatch):
    monkeypatch.setattr(oracle, "REDO_TIME", 0)
    judge, client = oracle.Oracle(), rig.client()
    for version, written in ((1, [0, 1]), (2, [0])):
        with judge.asking(oracle.Change("write", version), [0, 1]):
            client.call("write", how="upsert", ns=written, version=version)
    judge.judge_before_a_change(rig, client, [0])
    with pytest.raises(AssertionError, match=r"number=2\), acknowledged"):
        judge.judge_before_a_change(rig, client, [0, 1])
