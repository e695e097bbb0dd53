"""The API in this process, so that its queries and threads can be counted. The tests play the worker."""

import http.client
import json
import resource
import socket
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import sqlalchemy as sa
import uvicorn

from onnxfit.api import context, create_app, watcher
from onnxfit.api.http.thread_pools import RENDERING, TRANSFERS
from onnxfit.api.jobs import events
from onnxfit.schemas.descriptions import Progress
from onnxfit.schemas.job_protocol import CurvePoints, Report
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.catalog import keys
from onnxfit.store.jobs import queue, records
from tests.api.jobs.test_events import epochs, ids_rise, parsed, until
from tests.service import eventually, expect, refusal
from tests.store.conftest import Bench

LOOK = "CAST(jobs.progress AS TEXT)"  # in the watcher's query
EPOCHS = 1_000_000


class Api(Bench):
    def __init__(self, store, settings, stack):
        super().__init__(store, settings)
        self.stack, self.statements, self.stopping = stack, [], threading.Event()
        sa.event.listen(store.database.engine, "before_cursor_execute", lambda *call: self.statements.append(call[2]))
        app = create_app(store, settings, self.stopping)
        self.watcher = app.state.context.watcher
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        self.address = listener.getsockname()
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        stack.callback(self.stopping.set)
        url = f"http://127.0.0.1:{self.address[1]}"
        self.http = stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False))

    def send(self, path, **headers):
        """A request whose answer is not read yet."""
        connection = self.stack.enter_context(closing(http.client.HTTPConnection(*self.address, timeout=120)))
        connection.request("GET", path, headers=headers)
        return connection

    def follow(self, id, **headers):
        response = self.send(f"/v1/jobs/{id}/events", **headers).getresponse()
        assert response.status == 200
        return parsed(SimpleNamespace(iter_lines=lambda: (line.decode().rstrip("\n") for line in response)))

    def waiting(self):
        return sum(len(each.asked) for each in list(self.watcher._watched.values()))

    def report(self, lease, first, last):
        numbers = np.arange(first, last + 1)
        points = CurvePoints("train/loss", "epoch", numbers, numbers * 3, 1 / numbers)
        self.do(queue.record, lease, Report(Progress(epoch=last, epochs=EPOCHS, step=last * 3), curves=[points]))


@contextmanager
def serving(folder, **settings):
    settings = Settings(data_dir=folder, **settings)
    with Store(settings) as store, ExitStack() as stack:
        yield Api(store, settings, stack)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("api")) as running:
        yield running


@pytest.fixture
def api(shared, monkeypatch):
    monkeypatch.setattr(watcher, "_POLL_SECONDS", 0.02)
    with ExitStack() as shared.stack:
        yield shared
    eventually(lambda: not shared.watcher._watched)  # clients that have left are forgotten
    while lease := shared.claim():
        shared.do(records.cancel, lease.job_id)


def answer(connection):
    response = connection.getresponse()
    return response.status, json.load(response)


def test_queries_follow_the_jobs_that_changed_and_not_the_clients(tmp_path, database_url):
    with serving(tmp_path, database_url=database_url) as api:
        id, lease, model, data = api.submit(), api.claim(), api.model(), api.dataset()
        others = [api.submit(model, data) for _ in range(10)]
        streams = [api.follow(id) for _ in range(60)]
        unchanged = [api.follow(other) for other in others]
        waits = [api.send(f"/v1/jobs/{each}?wait=60") for each in [id] * 50 + others]
        eventually(lambda: api.waiting() == 130)
        api.statements.clear()
        eventually(lambda: sum(LOOK in each for each in api.statements) >= 2)

        api.statements.clear()
        api.report(lease, 1, 5)
        api.do(records.cancel, id)
        api.do(queue.hand_back, lease)
        told, answers = [list(stream) for stream in streams], [answer(each) for each in waits[:50]]

        statements = list(api.statements)
        assert len(statements) < 40 + 4 * sum(LOOK in each for each in statements)
        assert all(epochs(each) == [1, 2, 3, 4, 5] and ids_rise(each) for each in told)
        assert [(200, each[-1].data["job"]) for each in told[:50]] == answers
        assert answers[0][1] == api.http.get(f"/v1/jobs/{id}").json()

        api.stopping.set()
        assert all([event.name for event in stream] == ["status", "progress"] for stream in unchanged)
        assert {answer(each)[1]["status"] for each in waits[50:]} == {"queued"}


def test_end_is_heard_without_a_poll(tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "_POLL_SECONDS", 3600)
    monkeypatch.setattr(events, "_KEEPALIVE_SECONDS", 3600)
    with serving(tmp_path) as api:
        id = api.submit()
        stream, wait = api.follow(id), api.send(f"/v1/jobs/{id}?wait=60")
        eventually(lambda: api.waiting() == 2)

        api.do(records.cancel, id)

        assert list(stream)[-1].name == "end"
        eventually(lambda: not api.waiting(), seconds=50)
        assert answer(wait)[1]["status"] == "cancelled"


def test_clients_that_come_and_go_are_each_told_every_epoch_once(api):
    id, lease = api.submit(), api.claim()
    ends = np.cumsum([3, 1, 700, 2, 9000, 1, 40, 5]).tolist()  # one report is too long to share
    api.report(lease, 1, 1)

    def client(leaves_after):
        seen = []
        while not seen or seen[-1].name != "end":
            for count, event in enumerate(api.follow(id, **{"Last-Event-ID": str(seen[-1].id) if seen else ""}), 1):
                seen.append(event)
                if count == leaves_after and event.name != "end":
                    break
        return seen

    with ThreadPoolExecutor(3) as pool:
        told = pool.map(client, [None, None, 3001])
        pace = api.follow(id)
        for first, last in zip([1, *ends], ends, strict=False):
            api.report(lease, first + 1, last)
            until(pace, lambda event, last=last: event.name == "progress" and event.data["epoch"] == last)
        api.do(records.cancel, id)
        api.do(queue.hand_back, lease)

    expected = [{"epoch": n, "step": 3 * n, "values": {"train/loss": 1 / n}} for n in range(1, ends[-1] + 1)]
    for seen in told:
        assert [event.data for event in seen if event.name == "epoch"] == expected
        assert ids_rise(seen)


def test_another_project_cannot_join_the_watchers_of_a_job(api):
    id, (_, secret) = api.submit(), api.do(keys.create, "other", "")
    api.follow(id)
    eventually(api.waiting)

    for path in (f"/v1/jobs/{id}/events", f"/v1/jobs/{id}?wait=60"):
        refusal(api.http.get(path, headers={"Authorization": f"Bearer {secret}"}), 404)


def test_job_that_is_deleted_between_two_looks_ends_only_its_own_clients(api):
    id, other = api.submit(), api.submit()
    stream, wait, goes_on = api.follow(id), api.send(f"/v1/jobs/{id}?wait=60"), api.follow(other)
    eventually(lambda: api.waiting() == 3)

    api.do(lambda tx: (records.cancel(tx, id), records.delete(tx, id)))

    assert [event.name for event in stream] == ["status", "progress"]
    assert answer(wait)[0] == 404
    api.do(records.cancel, other)
    assert list(goes_on)[-1].name == "end"


def test_database_outage_ends_all_clients_cleanly_and_they_can_come_back(api):
    id = api.submit()
    stream, wait = api.follow(id), api.send(f"/v1/jobs/{id}?wait=60")
    eventually(lambda: api.waiting() == 2)

    def fail(*_):
        raise sqlite3.OperationalError("disk I/O error")

    sa.event.listen(engine := api.store.database.engine, "do_execute", fail)
    try:
        seen, (status, problem) = list(stream), answer(wait)  # a stream that is cut would raise
    finally:
        sa.event.remove(engine, "do_execute", fail)

    assert (status, problem["code"]) == (503, "unavailable")
    again = api.follow(id, **{"Last-Event-ID": str(seen[-1].id)})
    api.do(records.cancel, id)
    assert list(again)[-1].name == "end"


def test_revoked_key_ends_its_silent_streams_and_its_waits_learn_nothing(api, monkeypatch):
    monkeypatch.setattr(events, "_KEEPALIVE_SECONDS", 0.05)
    monkeypatch.setattr(context, "_KEY_TRUSTED_SECONDS", 0)
    id, (key, secret), (_, other) = api.submit(), *(api.do(keys.create, "default", "") for _ in range(2))
    streams = [api.follow(id, Authorization=f"Bearer {secret}") for _ in range(3)]
    wait = api.send(f"/v1/jobs/{id}?wait=60", Authorization=f"Bearer {secret}")
    goes_on = api.follow(id, Authorization=f"Bearer {other}")
    eventually(lambda: api.waiting() == 5)

    api.do(keys.revoke, key.id)

    assert all([event.name for event in stream] == ["status", "progress"] for stream in streams)
    api.do(records.cancel, id)
    assert answer(wait)[0] == 401
    assert list(goes_on)[-1].name == "end"


def test_clients_that_do_not_read_hold_no_thread_and_no_transaction(api):
    content = np.random.default_rng(0).bytes(2**24)
    model, id, lease = api.model(content), api.submit(), api.claim()
    api.report(lease, 1, 200_000)
    paths = [f"/v1/models/{model}/file"] * 42 + [f"/v1/jobs/{id}/curves"]

    stalled = [api.send(path).getresponse() for path in paths]

    pool = api.store.database.engine.pool
    eventually(lambda: not (TRANSFERS.slots.borrowed_tokens or RENDERING.slots.borrowed_tokens or pool.checkedout()))
    expect(api.http.get(f"/v1/jobs/{id}"), 200)
    assert stalled[0].read() == content
    assert json.load(stalled[-1])["curves"]["train/loss"]["epoch"] == list(range(1, 200_001))
    api.stack.close()
    eventually(lambda: not TRANSFERS.slots.borrowed_tokens)


def test_waits_leave_half_of_the_open_files_to_others_and_one_that_left_frees_its_place(api, monkeypatch):
    monkeypatch.setattr(api.watcher, "_open_files", 4)
    id = api.submit()
    waits = [api.send(f"/v1/jobs/{id}?wait=60") for _ in range(2)]
    eventually(lambda: api.waiting() == 2)

    for path in (f"/v1/jobs/{id}/events", f"/v1/jobs/{id}?wait=60"):
        assert "ulimit -n" in refusal(api.http.get(path), 503)["detail"]
    expect(api.http.get(f"/v1/jobs/{id}"), 200)

    waits[0].close()
    eventually(lambda: api.waiting() == 1, seconds=50)
    assert expect(api.http.get(f"/v1/jobs/{id}", params={"wait": 0.05}), 200).json()["status"] == "queued"


def test_low_limit_on_open_files_is_raised():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    program = f"""if True:
        import resource
        from onnxfit.system.open_files import raise_open_file_limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, {min(hard, 900)}))
        raise_open_file_limit()
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    """

    assert int(subprocess.check_output([sys.executable, "-c", program])) == min(hard, 900)


def test_thinned_curves_are_the_same_real_points_as_json_and_as_csv(api):
    id, lease = api.submit(), api.claim()
    api.report(lease, 1, 100_000)
    path, query = f"/v1/jobs/{id}/curves", {"max_points": 50, "after_step": 300}

    curve = expect(api.http.get(path, params=query), 200).json()["curves"]["train/loss"]
    rows = expect(api.http.get(path, params=query | {"format": "csv"}), 200).text.split()[1:]

    assert 45 < len(curve["epoch"]) <= 50
    assert (curve["epoch"][0], curve["epoch"][-1]) == (101, 100_000)
    expected = [(epoch, 3 * epoch, 1 / epoch) for epoch in curve["epoch"]]
    assert list(zip(*curve.values(), strict=True)) == [tuple(map(float, row.split(","))) for row in rows] == expected
    for count in ("4", "100001", "many"):
        assert "max_points" in refusal(api.http.get(path, params={"max_points": count}))["detail"]
