import json
import logging
import os
import pty
import subprocess
import sys

import pytest

from onnxfit import logs
from onnxfit.errors import InvalidInput
from onnxfit.serving.process import settings_with
from onnxfit.store.catalog import keys
from onnxfit.store.jobs import records
from tests import models
from tests.service import eventually, expect, refusal

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
FORGERY = 'x\n2030-01-01T00:00:00.000Z INFO    forged\r{"level": "info"}\u2028\x85\x1b[2J\x00\u202e\ud800'


def lines_of(logged, response):
    """The request's own line comes last, after its answer."""

    def look():
        found = [line for line in logged() if line.get("request_id") == response.headers["x-request-id"]]
        return found if found and "status" in found[-1] else None

    return eventually(look)


def test_submission_and_training_can_be_joined_by_the_ids_in_the_json_log(service):
    def logged():
        whole_lines = service.log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines if line.startswith("{")]

    response = expect(service.post_job(models.mlp(), models.regression(), epochs=1), 202)
    id = service.wait(response.json()["id"])["id"]

    (line,) = lines_of(logged, response)
    assert {
        "level": "info",
        "project": "default",
        "job_id": id,
        "method": "POST",
        "status": 202,
    }.items() <= line.items()
    of_the_job = [line for line in logged() if line.get("job_id") == id]
    assert any(line.get("attempt") == 1 and line["worker_id"].startswith("worker_") for line in of_the_job)
    assert not any(line.get("method") == "GET" for line in of_the_job)


@on_sqlite
def test_every_answer_has_an_id_which_is_the_clients_if_that_is_well_formed(serve):
    http = serve()
    answers = [http.get("/healthz"), http.get("/nowhere"), http.put("/v1/jobs"), http.get("/v1/jobs?limit=0")]
    answers.append(http.get("/v1/jobs", headers={"Origin": "null"}))

    assert [each.status_code for each in answers] == [200, 404, 405, 422, 403]
    assert len({each.headers["x-request-id"] for each in answers}) == len(answers)
    assert http.get("/healthz", headers={"X-Request-ID": "trace-1.a"}).headers["x-request-id"] == "trace-1.a"
    for bad in (b"", b"a b", b'a"', b"a]", b"a" * 129, b"\xff"):
        assert http.get("/healthz", headers={"X-Request-ID": bad}).headers["x-request-id"].startswith("req_")


@on_sqlite
def test_unexpected_failure_is_logged_once_and_every_line_of_its_request_has_the_ids(bench, serve, logged, monkeypatch):
    def fail(*_):
        logging.getLogger("onnxfit.store").warning("In a thread")
        raise ZeroDivisionError("the cause")

    id, http = bench.submit(), serve()
    _, secret = bench.do(keys.create, "vision")
    monkeypatch.setattr(records, "cancel", fail)

    response = http.post(f"/v1/jobs/{id}/cancel", headers={"Authorization": f"Bearer {secret}"})

    refusal(response, 500)
    inner, own = lines_of(logged, response)
    assert [(line["project"], line["job_id"]) for line in (inner, own)] == [("vision", id)] * 2
    assert (own["level"], own["code"]) == ("error", "internal_error")
    assert own["exception"].endswith("ZeroDivisionError: the cause")


@on_sqlite
def test_changes_and_failures_are_logged_and_reads_only_at_debug(bench, serve, logged):
    http = serve()
    answers = [http.get("/v1/models"), http.delete(f"/v1/models/{bench.model()}"), http.get("/v1/models/none")]
    lines_of(logged, answers[-1])
    logging.getLogger("onnxfit").setLevel(logging.DEBUG)
    lines_of(logged, http.get("/v1/datasets"))

    told = [(line["level"], line["status"], line.get("code")) for line in logged()]
    assert told == [("info", 204, None), ("warning", 404, "not_found"), ("debug", 200, None)]


@on_sqlite
def test_key_is_not_logged_wherever_it_is_sent(bench, serve, logged):
    _, secret = bench.do(keys.create, "vision")
    http = serve()
    for path in (
        f"/v1/jobs/{secret}",
        f"/{secret.replace('_', '%5F')}",
        f"/v1/jobs?{secret}=1",
        f"/v1/jobs?k={secret}",
    ):
        http.get(path, headers={"Authorization": f"Bearer {secret}", "X-Request-ID": secret})

    eventually(lambda: len(logged()) == 4)
    assert secret.removeprefix("onnxfit_") not in json.dumps(logged())


def record(text):
    fields = {"msg": "%s", "args": (text,), "levelname": "ERROR", "job_id": text, "name": "onnxfit"}
    return logging.makeLogRecord(fields | {"exc_info": (ValueError, ValueError(text), None)})


def test_text_cannot_forge_a_line_in_either_format():
    (line,) = logs.JsonFormat().format(record(FORGERY)).splitlines()
    assert json.loads(line)["message"] == FORGERY

    first, *others = logs.TextFormat().format(record(FORGERY)).splitlines()
    assert all(each.startswith("  | ") for each in others)
    assert "".join([first, *others]).isprintable()
    assert sum("forged" in each for each in others) == 2


@pytest.mark.parametrize("format", [logs.JsonFormat, logs.TextFormat])
@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:hunter2@db/onnxfit",
        "postgresql+psycopg://me:a@b/c:hunter2@db/onnxfit",
        "postgresql://db/onnxfit?password=hunter2&user=me",
        "host=db password='a hunter2'",
    ],
)
def test_database_password_is_hidden(format, text):
    line = format().format(record(text))

    assert "hunter2" not in line
    assert "db" in line


def test_password_that_would_be_quoted_as_a_host_is_refused_unquoted():
    with pytest.raises(InvalidInput, match="%40") as refused:
        settings_with(database_url="postgresql://me:a@hunter2@127.0.0.1/onnxfit")

    assert "hunter2" not in refused.value.detail
    assert settings_with(database_url="postgresql://me@team:a%40b@127.0.0.1/onnxfit?application_name=a@b")


CHATTER = """
import logging, sys, threading, warnings
from onnxfit import logs
logs.configure(*sys.argv[1:])
logging.getLogger("onnxfit.worker").info("ready")
logging.getLogger("uvicorn.error").warning("from a library", extra={"color_message": "unwanted"})
warnings.warn("from Python")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
raise KeyError("uncaught")
"""


def test_warnings_and_uncaught_exceptions_are_json_lines_too():
    done = subprocess.run([sys.executable, "-c", CHATTER, "auto", "warning"], capture_output=True, text=True)

    library, python, thread, main = map(json.loads, done.stderr.splitlines())
    assert library.keys() == {"time", "level", "logger", "message"}
    assert "from Python" in python["message"]
    assert "ZeroDivisionError" in thread["exception"]
    assert "uncaught" in main["exception"]


def test_a_terminal_gets_text():
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", CHATTER, "auto", "info"], stderr=theirs)

    assert os.read(ours, 1000).splitlines()[0].split()[1:] == [b"INFO", b"ready"]
    os.close(ours)
    os.close(theirs)
