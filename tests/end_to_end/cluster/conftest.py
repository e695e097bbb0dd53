import os

import pytest

from onnxfit.settings import Settings
from onnxfit.store import Store
from tests.end_to_end.cluster.seaweed import Prefix, Seaweed
from tests.end_to_end.faults.conftest import sample  # noqa: F401
from tests.store.conftest import Bench


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as running:
        yield running


@pytest.fixture
def prefix(seaweed, monkeypatch):
    """The developer's own account and proxy stay out."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in seaweed.variables.items():
        monkeypatch.setenv(name, value)
    return Prefix()


@pytest.fixture
def host(prefix, tmp_path):
    """Opens a store with the data directory of that name. All share the database and the bucket."""
    opened = []

    def open_host(name, **changes):
        shared = {"database_url": f"sqlite:///{tmp_path / 'shared.db'}", "storage_url": prefix.url}
        settings = Settings(data_dir=tmp_path / name, **shared | changes)
        opened.append(Store(settings))
        return Bench(opened[-1], settings)

    yield open_host
    for store in opened:
        store.__exit__()
