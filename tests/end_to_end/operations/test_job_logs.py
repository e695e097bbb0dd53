import re

from onnxfit.store.catalog import keys
from onnxfit.store.jobs import logs
from tests import models
from tests.service import expect, refusal


def test_log_tells_a_real_jobs_way_in_pages_and_as_text(service):
    id = service.wait(
        service.submit(models.mlp(), models.regression(), optimizer={"kind": "sgd", "learning_rate": 1e6})
    )["id"]
    path = f"/v1/jobs/{id}/logs"

    lines = service.get(path)["items"]

    assert lines[-1]["message"] == "The job was accepted."
    assert (lines[0]["level"], lines[0]["attempt"]) == ("error", 1)
    assert "diverged" in lines[0]["message"]
    first = service.get(path, limit=2)
    assert first["items"] + service.get(path, cursor=first["next_cursor"])["items"] == lines
    text = expect(service.http.get(path, params={"format": "text"}), 200)
    assert text.headers["content-type"] == "text/plain; charset=utf-8"
    assert re.findall(r"(?m)^\S+Z \w+ +\[attempt=1\] (.*)", text.text) == [
        line["message"].split("\n")[0] for line in reversed(lines)
    ]


def test_long_log_keeps_its_ends_and_counts_what_it_dropped(bench, serve):
    id, other = bench.submit(), bench.submit()
    with bench.store.database.write() as tx:
        for number in range(1, 1300):
            logs.append(tx, id, 1, "info", f"line {number}")
    http = serve()

    messages = [line.partition("] ")[2] for line in http.get(f"/v1/jobs/{id}/logs?format=text").text.splitlines()]

    assert len(messages) <= 1000
    assert messages[:100] == ["The job was accepted.", *(f"line {number}" for number in range(1, 100))]
    dropped = int(re.match(r"(\d+) lines were dropped", messages[100])[1])
    assert messages[101:] == [f"line {number}" for number in range(100 + dropped, 1300)]
    assert len(http.get(f"/v1/jobs/{other}/logs").json()["items"]) == 1


def test_log_is_its_projects_alone_and_stays_text(bench, serve):
    id, http = bench.submit(), serve()
    bench.do(logs.append, id, 1, "warning", "\x1b[2Jone\0\ud800\r\n2030-01-01T00:00:00.000Z INFO    forged")
    _, secret = bench.do(keys.create, "other")

    for format in ("json", "text"):
        refusal(http.get(f"/v1/jobs/{id}/logs?format={format}", headers={"Authorization": f"Bearer {secret}"}), 404)
    printed, continued = http.get(f"/v1/jobs/{id}/logs?format=text&limit=1").text.splitlines()
    assert printed.endswith(r"WARNING [attempt=1] \x1b[2Jone\0\ud800\r")
    assert continued.startswith("  | ")
