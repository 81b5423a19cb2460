"""What a released palacefs stored opens whole. Each archive was made by the release that introduced its format."""

import shutil
import tarfile
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).with_name("formats").glob("*.tar.xz")), ids=lambda path: path.name
)
def test_stored_state_opens_whole(rig, archive):
    """Snapshot `first` has drawers 0 to 249. Then 0 to 9 were updated and 10 to 19 deleted, before `second`."""
    with tarfile.open(archive) as packed:
        packed.extractall(rig.root, filter="data")
    first = dict.fromkeys(range(250), 0)
    second = {n: int(n < 10) for n in first if not 10 <= n < 20}
    assert [entry["action"].split()[0] for entry in rig.entries("refused")] == ["rename"]
    shutil.rmtree(rig.segment())
    assert rig.report("heal")["recoverable"] == {"ledger": 179}
    rig.audit(second)
    for name, live in [("first", first), ("second", second)]:
        rig.run("snapshot", "restore", name)
        rig.audit(live)
