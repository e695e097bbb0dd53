import json
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

import pytest

from tests import models
from tests.service import Service, expect, refusal

SGD = {"kind": "sgd", "learning_rate": 0.01}


class Event(NamedTuple):
    id: int
    name: str
    data: dict


def parsed(response):
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            yield Event(int(fields.pop("id")), fields.pop("event"), json.loads(fields.pop("data")))


def follow(service, id, after=None):
    headers = {"Last-Event-ID": str(after.id)} if after else {}
    with service.http.stream("GET", f"/v1/jobs/{id}/events", headers=headers) as response:
        assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream; charset=utf-8")
        yield from parsed(response)


def until(stream, condition):
    seen = [next(stream)]
    while not condition(seen[-1]):
        seen.append(next(stream))
    return seen


def epochs(events):
    return [event.data["epoch"] for event in events if event.name == "epoch"]


def ids_rise(events):
    return all(earlier.id < later.id for earlier, later in pairwise(events))


@pytest.fixture(scope="module")
def finished(service, model_id, dataset_id):
    validation = {"fraction": 0.2, "every_epochs": 2}
    return service.train(model_id, dataset_id, optimizer=SGD, epochs=4, validation=validation)[0]


def test_finished_job_replays_its_curves_and_ends_with_itself(service, finished):
    *told, last = follow(service, finished["id"])

    assert epochs(told) == [1, 2, 3, 4]
    for name, curve in service.curves(finished["id"]).items():
        points = [event.data for event in told if name in event.data["values"]]
        assert [(each["step"], each["values"][name]) for each in points] == list(
            zip(curve["step"], curve["value"], strict=True)
        )
    assert (last.name, last.data) == ("end", {"epoch": 4, "step": 12, "job": finished})


def test_stream_goes_on_after_any_event_and_has_no_content_after_the_last(service, finished):
    events = list(follow(service, finished["id"]))

    for count, event in enumerate(events[:-1], 1):
        assert list(follow(service, finished["id"], after=event)) == events[count:]
    expect(service.http.get(f"/v1/jobs/{finished['id']}/events", headers={"Last-Event-ID": str(events[-1].id)}), 204)


def test_unknown_job_is_not_found(service):
    assert refusal(service.http.get("/v1/jobs/job_none/events"), 404)["code"] == "not_found"


@pytest.mark.parametrize("last_id", ["seven", "-1", "1.5", "9" * 26, "9" * 5000], ids=lambda text: text[:30])
def test_id_that_was_never_sent_is_refused(service, finished, last_id):
    response = service.http.get(f"/v1/jobs/{finished['id']}/events", headers={"Last-Event-ID": last_id})

    assert "Last-Event-ID" in refusal(response)["detail"]


def test_diverged_job_tells_null_for_its_loss_and_ends_with_its_error(service, model_id, dataset_id):
    *told, last = follow(service, service.submit(model_id, dataset_id, optimizer=SGD | {"learning_rate": 1e20}))

    assert [event for event in told if event.name == "epoch"][-1].data["values"]["train/loss"] is None
    assert last.data["job"]["error"]["code"] == "diverged"


@pytest.mark.slow
def test_retry_and_restart_neither_repeat_nor_skip_an_epoch(tmp_path):
    service = Service(tmp_path, checkpoint_seconds=3600)
    with service:
        id = service.submit(models.mlp(), models.regression(), optimizer=SGD, epochs=1_000_000)
        stream = follow(service, id)
        seen = until(stream, lambda event: event.name == "epoch" and event.data["epoch"] >= 20)
        (process,) = service.tasks()
        process.kill()  # with no checkpoint, the job starts over
        seen += until(stream, lambda event: event.data.get("attempt") == 2)
        seen += until(stream, lambda event: event.name == "epoch")

        service.process.terminate()
        seen += stream  # httpx would raise if the stream were cut, and not ended
        service.process.wait(60)
    assert seen[-1].name != "end"

    with service:
        stream = follow(service, id, after=seen[-1])
        seen += until(stream, lambda event: event.name == "epoch")
        expect(service.http.post(f"/v1/jobs/{id}/cancel"), 200)
        seen += stream

        assert epochs(seen) == service.curves(id)["train/loss"]["epoch"]
    assert ids_rise(seen)
    assert all({"epoch", "step"} <= event.data.keys() for event in seen)
    assert {event.name for event in seen} == {"status", "progress", "epoch", "end"}
    assert seen[-1].data["job"]["status"] == "cancelled"


def test_more_streams_than_threads_and_connections_are_all_served(service, model_id, dataset_id):
    id = service.submit(model_id, dataset_id, optimizer=SGD, epochs=1, device="cuda:999")  # no worker will take it

    with ExitStack() as stack:
        responses = [stack.enter_context(service.http.stream("GET", f"/v1/jobs/{id}/events")) for _ in range(70)]
        streams = [parsed(response) for response in responses]
        assert {next(stream).data["status"] for stream in streams} == {"queued"}
        expect(service.http.post(f"/v1/jobs/{id}/cancel"), 200)

        assert all([event.name for event in stream] == ["progress", "end"] for stream in streams)
