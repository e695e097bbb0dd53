"""Requests that do not end by themselves, on a service that stops or goes on."""

import http.client
import json
import socket
import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager

import pytest
from onnx import TensorProto, helper

from onnxfit.settings import Settings
from onnxfit.store import Store
from tests import models
from tests.service import Service, eventually, expect, is_gone
from tests.store.conftest import Bench

LARGE = 2**24  # more than a connection's buffers hold
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
FIRST_PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'


@pytest.fixture
def stored(tmp_path):
    """The ids of a large model and of a queued job, in the data directory of a service on `tmp_path`."""
    settings = Settings(data_dir=tmp_path / "data", database_url=None, storage_url=None)
    with Store(settings) as store:
        bench = Bench(store, settings)
        return bench.model(bytes(LARGE)), bench.submit()


@contextmanager
def asking(service, method, path, body=b"", headers=None, *, lacking=0):
    """The connection of a request whose last `lacking` bytes are not sent."""
    with closing(http.client.HTTPConnection("127.0.0.1", service.port, timeout=60)) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.request(method, path, body, {"Content-Length": len(body) + lacking} | (headers or {}))
        yield connection


@contextmanager
def locked(service):
    with closing(sqlite3.connect(service.data_dir / "onnxfit.db", timeout=60)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


def problem_of(connection, status):
    answer = connection.getresponse()
    assert (answer.status, answer.headers["content-type"]) == (status, "application/problem+json")
    assert answer.headers["x-request-id"]
    assert ("retry-after" in answer.headers) == (status == 503)
    return json.load(answer)


def request_folders(service):
    return list(service.data_dir.glob("storage/scratch/*/tmp*"))


def endless_model():
    """It counts up to its input."""
    count, going = models.value("count", [], TensorProto.INT64), models.value("going", [], TensorProto.BOOL)
    nodes = [helper.make_node("Identity", ["going"], ["still"]), helper.make_node("Neg", ["last"], ["next"])]
    outputs = [models.value("still", [], TensorProto.BOOL), models.value("next", [1])]
    body = helper.make_graph(nodes, "body", [count, going, models.value("last", [1])], outputs)
    nodes = [
        helper.make_node("Cast", ["x"], ["trips"], to=TensorProto.INT64),
        helper.make_node("Loop", ["trips", "", "x"], ["y"], body=body),
    ]
    return models.model_of(nodes, [models.value("x", [1])], [models.value("y", [1])])


def running_prediction(service):
    for process in service.process.children(recursive=True):
        if not is_gone(process) and process.name() == "predict":
            return process
    return None


def test_sigterm_ends_every_kind_of_request_in_time(stored, tmp_path):
    model_id, job_id = stored
    settings = {"stop_seconds": 9, "task_processes": 1, "max_loop_trips": 10**16}  # so that no limit ends the loop
    with Service(tmp_path, workers=0, **settings) as service, ExitStack() as stack:

        def ask(*request, **options):
            return stack.enter_context(asking(service, *request, **options))

        predict = f"/v1/models/{service.upload_model(endless_model())['id']}/predict"
        refused = [ask("POST", predict, b'{"inputs": {"x": [1e15]}}') for _ in range(2)]
        task = eventually(lambda: running_prediction(service), seconds=60)
        refused.append(ask("POST", "/v1/datasets", b"x,y\n", lacking=100))
        finishing = ask("POST", "/v1/jobs", b"{", {"Content-Type": "application/json"}, lacking=1)
        waiting = ask("GET", f"/v1/jobs/{job_id}?wait=60")
        events = ask("GET", f"/v1/jobs/{job_id}/events").getresponse()
        download = ask("GET", f"/v1/models/{model_id}/file").getresponse()
        with locked(service):
            refused.append(ask("POST", f"/v1/jobs/{job_id}/cancel"))
            expect(service.http.get("/healthz"), 200)  # by now it has taken all of them

            service.process.terminate()
            started = time.monotonic()
            assert json.load(waiting.getresponse())["status"] == "queued"
            finishing.send(b"}")
            assert problem_of(finishing, 422)["code"] == "invalid_spec"
            assert {problem_of(each, 503)["code"] for each in refused} == {"unavailable"}

        assert service.process.wait(60) == 0
        assert time.monotonic() - started < 9
        assert b"event: status" in events.read()
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            download.read()
        assert is_gone(task)
        assert request_folders(service) == []
        assert "Traceback" not in service.log.read_text()


@pytest.mark.slow
def test_thread_that_cannot_be_interrupted_does_not_keep_the_process(stored, tmp_path):
    with Service(tmp_path, workers=0, stop_seconds=0.5) as service, locked(service):
        with asking(service, "POST", f"/v1/jobs/{stored[1]}/cancel") as stuck:
            expect(service.http.get("/healthz"), 200)
            service.process.terminate()
            assert problem_of(stuck, 503)["code"] == "unavailable"

        service.process.wait(12)


def test_stalled_clients_are_dropped_and_slow_or_waiting_ones_are_not(stored, tmp_path):
    model_id, job_id = stored
    bodies = [
        ("/v1/datasets", b"x,y\n", {}),
        ("/v1/models", FIRST_PART + bytes(2**21), MULTIPART),
        ("/v1/jobs", b"", {"Content-Type": "application/json"}),
        (f"/v1/models/{model_id}/predict", b"{", {"Content-Type": "application/json"}),
    ]
    with Service(tmp_path, workers=0, stall_seconds=2) as service, ExitStack() as stack:
        stalled = [stack.enter_context(asking(service, "POST", *each, lacking=100)) for each in bodies]
        download = stack.enter_context(asking(service, "GET", f"/v1/models/{model_id}/file")).getresponse()
        waiting = stack.enter_context(asking(service, "GET", f"/v1/jobs/{job_id}?wait=3"))
        unrouted = [stack.enter_context(socket.create_connection(("127.0.0.1", service.port), 60)) for _ in range(3)]
        _, within_headers, after_refusal = unrouted
        within_headers.sendall(b"GET /healthz HTTP/1.1\r\n")
        after_refusal.sendall(b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        (refusal := http.client.HTTPResponse(after_refusal)).begin()
        assert json.load(refusal)["status"] == 404
        after_refusal.sendall(b"more")
        slow = stack.enter_context(asking(service, "POST", "/v1/jobs", b"{}", lacking=30))
        for _ in range(30):
            time.sleep(0.1)
            slow.send(b" ")

        assert problem_of(slow, 422)["code"] == "invalid_spec"
        assert waiting.getresponse().status == 200
        assert {problem_of(each, 408)["code"] for each in stalled} == {"stalled_body"}
        assert [each.recv(1) for each in unrouted] == [b""] * 3
        eventually(lambda: not request_folders(service), seconds=30)
        eventually(lambda: not any("/files/" in file.path for file in service.process.open_files()), seconds=30)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            download.read()
