import gc
import os
from uuid import uuid4

import pytest
import sqlalchemy as sa

# Before any test module imports the libraries that read them.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0")
# As a service does for its tasks. Tests run side by side, so a thread that spins takes the core from another test.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

pytest.register_assert_rewrite("tests.service", "tests.end_to_end.faults.rig")

from onnxfit.processes import forkserver  # noqa: E402
from tests.service import Service  # noqa: E402
from tests.tiers import END_TO_END, place_among_end_to_end  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector away from all that is imported. It would take a quarter of the time to collect."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Marks the end-to-end tests, and puts them first."""
    places = {}
    for item in items:
        if (place := place_among_end_to_end(item.nodeid)) is not None:
            item.add_marker(pytest.mark.end_to_end)
            places[item] = place
    items.sort(key=lambda item: places.get(item, len(END_TO_END)))


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache of compiled code for all jobs and services, or each would begin with seconds in the C++ compiler."""
    os.environ.setdefault("ONNXFIT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "compiled"))


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """One `onnxfit serve` with one worker, shared by all tests. Leave no job of yours running on it."""
    with Service(tmp_path_factory.mktemp("service")) as running:
        yield running


@pytest.fixture(scope="module")
def forking():
    """A forkserver that has imported torch, for workers in the test's own process. Others import less."""
    with forkserver("onnxfit.tasks.preload"):
        yield


@pytest.fixture
def bench(tmp_path, tmp_path_factory):
    """Jobs in the test's own process."""
    from tests.jobs import Bench  # it imports torch, which most tests of the service do without

    return Bench(tmp_path, tmp_path_factory.getbasetemp() / "compiled")


@pytest.fixture
def unnoticed_mixing(monkeypatch):
    """Planning lets rows that affect each other pass, as it does where only other weights or rows would show it."""
    from onnxfit.planning import findings, row_mixing  # they import torch

    monkeypatch.setattr(findings, "outputs_that_mix_rows", lambda outputs: row_mixing.Mixing())


@pytest.fixture(params=["off", "on"], ids=["eager", "compiled"])
def mode(request):
    """The `compile` field for each way to run a step."""
    return request.param


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'test.db'}"
        return
    if not (given := os.environ.get("ONNXFIT_TEST_POSTGRES_URL")):
        pytest.skip(
            "PostgreSQL is not tested: set ONNXFIT_TEST_POSTGRES_URL to a server where tests may make databases"
        )
    url, name = sa.make_url(given).set(drivername="postgresql+psycopg"), f"onnxfit_test_{uuid4().hex}"
    with sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as server:
        server.exec_driver_sql(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING 'UTF8'")
        yield url.set(database=name).render_as_string(hide_password=False)
        server.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
