import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("rig", "torture")

from rig import Rig  # noqa: E402


@pytest.fixture
def rig():
    rig = Rig(Path(tempfile.mkdtemp(prefix="palacefs-test-")).resolve())
    yield rig
    rig.stop()


@pytest.fixture(params=[False, True], ids=["journal", "wal"])
def wal(request):
    return request.param
