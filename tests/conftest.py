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


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: item.path.stem not in ("test_torture", "test_differential", "test_mempalace"))
