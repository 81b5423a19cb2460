import tempfile
from pathlib import Path

import pytest

import s3

pytest.register_assert_rewrite("rig", "torture")

from rig import Rig, replicas  # noqa: E402


@pytest.fixture
def rig():
    rig = Rig(Path(tempfile.mkdtemp(prefix="palacefs-test-")).resolve())
    yield rig
    rig.stop()


@pytest.fixture(scope="session")
def seaweed():
    with tempfile.TemporaryDirectory(prefix="palacefs-test-") as directory:
        server = s3.Seaweed(Path(directory))
        try:
            server.start()
            yield server
        finally:
            server.kill()


@pytest.fixture
def store(rig, request):
    store = replicas.Bucket(rig, request.getfixturevalue("seaweed")) if replicas.ON_S3 else replicas.Directory(rig)
    yield store
    store.close()


@pytest.fixture(params=[False, True], ids=["journal", "wal"])
def wal(request):
    return request.param


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: item.path.stem not in ("test_torture", "test_differential", "test_mempalace"))
