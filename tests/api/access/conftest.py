import pytest

from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.catalog import keys
from tests.service import Service


@pytest.fixture(scope="package")
def public(tmp_path_factory):
    """A service on every address, which therefore needs keys. Its projects have little room."""
    limits = {"project_storage": "200KB", "project_queue": 3}
    with Service(tmp_path_factory.mktemp("public"), host="0.0.0.0", device="cpu", **limits) as running:
        yield running


@pytest.fixture(scope="package")
def member(public):
    """Makes a client of `public` with a new key of a project."""
    clients = []

    def of(project):
        with store.database.write() as tx:
            _, secret = keys.create(tx, project)
        clients.append(public.with_key(secret))
        return clients[-1]

    with Store(Settings(data_dir=public.data_dir, database_url=None, storage_url=None)) as store:
        yield of
    for client in clients:
        client.http.close()
