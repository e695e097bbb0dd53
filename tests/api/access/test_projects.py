"""Walks the OpenAPI schema, so that a new route is checked without anyone thinking of it."""

import json
from types import SimpleNamespace

import pytest

from tests import models
from tests.service import as_bytes, expect, refusal

OPEN_TO_ALL = {"/healthz", "/readyz"}
NO_ONES = {"models": "model_" + "0" * 16, "datasets": "data_" + "0" * 16, "jobs": "job_" + "0" * 16}
SPEC = {"epochs": 1, "optimizer": {"kind": "sgd", "learning_rate": 0.01}}


def filled(client):
    job, _ = client.train(models.mlp(), models.regression(), **SPEC)
    ids = {"models": job["spec"]["model_id"], "datasets": job["spec"]["dataset_id"], "jobs": job["id"]}
    return SimpleNamespace(client=client, ids=ids, every_id=[*ids.values(), job["result"]["model_id"]])


@pytest.fixture(scope="module")
def ours(member):
    return filled(member("ours"))


@pytest.fixture(scope="module")
def theirs(member):
    """They hold the same bytes as we do, which are stored only once."""
    return filled(member("theirs"))


@pytest.fixture(scope="module")
def schema(public):
    return public.get("/openapi.json")


@pytest.fixture(scope="module")
def operations(schema):
    return [(method, path) for path, methods in schema["paths"].items() for method in methods]


def call(client, method, path, ids):
    url = path.format(id=ids[path.split("/")[2]], name="loss.onnx", part="tokenizer") if "{" in path else path
    body = {"inputs": {"X": [[0.0] * 10]}} if path.endswith("predict") else None
    return client.http.request(method, url, json=body)


def test_every_route_needs_a_key_but_the_health_checks(public, ours, schema, operations):
    for method, path in operations:
        answer = call(public, method, path, ours.ids)

        assert answer.status_code == (200 if path in OPEN_TO_ALL else 401), (method, path)
        assert ("security" in schema["paths"][path][method]) == (path not in OPEN_TO_ALL)


def test_another_projects_id_is_answered_as_one_that_does_not_exist(ours, theirs, operations):
    with_an_id = [(method, path) for method, path in operations if "{id}" in path]
    assert len(with_an_id) >= 17

    for method, path in with_an_id:
        kind = path.split("/")[2]
        foreign = refusal(call(ours.client, method, path, theirs.ids), 404)
        absent = refusal(call(ours.client, method, path, NO_ONES), 404)
        assert foreign == absent | {"detail": absent["detail"].replace(NO_ONES[kind], theirs.ids[kind])}

    for kind, id in theirs.ids.items():
        assert theirs.client.get(f"/v1/{kind}/{id}")["id"] == id


def test_owner_is_answered_on_the_same_routes(theirs, operations):
    for method, path in operations:
        if "{id}" in path and method != "delete":
            expected = {"tokenizer": 404, "{part}": 404, "changes": 409, "cancel": 409, "images": 422}.get(
                path.rpartition("/")[2], 200
            )
            expect(call(theirs.client, method, path, theirs.ids), expected)


def test_no_list_shows_another_project(ours, theirs, operations):
    running = theirs.client.submit(theirs.ids["models"], theirs.ids["datasets"], **SPEC | {"epochs": 10**6})
    theirs.client.wait(running, lambda job: job["status"] == "running")
    try:
        lists = [path for method, path in operations if method == "get" and "{" not in path]
        shown = "".join(expect(ours.client.http.get(path), 200).text for path in lists)
        [as_we_see_it], [as_they_do] = (each.client.get("/v1/workers")["items"] for each in (ours, theirs))
        assert ours.client.get("/v1/jobs", status="running")["items"] == []
    finally:
        theirs.client.http.post(f"/v1/jobs/{running}/cancel")
        theirs.client.wait(running)

    assert all(id in shown for id in ours.every_id)
    assert not any(secret in shown for secret in [*theirs.every_id, running, "theirs"])
    assert (as_we_see_it["busy"], as_we_see_it["job_id"], as_they_do["job_id"]) == (True, None, running)


REFERENCES = {
    ("JobSpec", "model_id"): lambda ids: {"model_id": ids["models"]},
    ("JobSpec", "dataset_id"): lambda ids: {"dataset_id": ids["datasets"]},
    ("JobSpec", "resume_from"): lambda ids: {"resume_from": ids["jobs"], "epochs": 2},
    ("Validation", "dataset_id"): lambda ids: {"validation": {"dataset_id": ids["datasets"]}},
    ("Preserve", "dataset_id"): lambda ids: {"preserve": {"dataset_id": ids["datasets"]}},
    ("Loss", "model_id"): lambda ids: {"losses": [{"kind": "onnx", "model_id": ids["models"]}]},
}


def test_every_reference_in_a_spec_is_tried_below(schema):
    components, found = schema["components"]["schemas"], set()
    reached = ["JobSpec"]
    for name in reached:
        text = json.dumps(components[name])
        reached += [other for other in components if f'/schemas/{other}"' in text and other not in reached]
        found |= {(name, field) for field in components[name].get("properties", {}) if field.endswith(("_id", "_from"))}

    assert found == REFERENCES.keys()


@pytest.mark.parametrize("multipart", [False, True])
@pytest.mark.parametrize("field", REFERENCES, ids=".".join)
def test_spec_cannot_name_what_another_project_holds(ours, theirs, field, multipart):
    spec = SPEC | {"model_id": ours.ids["models"], "dataset_id": ours.ids["datasets"]} | REFERENCES[field](theirs.ids)
    body = {"files": {"spec": json.dumps(spec)}} if multipart else {"json": spec}

    problem = refusal(ours.client.http.post("/v1/jobs", **body))

    assert problem["code"] == "not_found"
    assert field[1] in problem["detail"]


@pytest.mark.parametrize("route", ["plans", "evaluations"])
@pytest.mark.parametrize("field", [each for each in REFERENCES if each[1] != "resume_from"], ids=".".join)
def test_neither_can_a_spec_that_is_only_tried(ours, theirs, field, route):
    spec = {"model_id": ours.ids["models"], "dataset_id": ours.ids["datasets"]} | REFERENCES[field](theirs.ids)

    problem = refusal(ours.client.http.post(f"/v1/{route}", json=spec))

    is_only_for_training = route == "evaluations" and field[0] in ("Validation", "Preserve")
    assert problem["code"] == ("invalid_spec" if is_only_for_training else "not_found")


@pytest.mark.parametrize("field", [("JobSpec", "model_id"), ("JobSpec", "dataset_id")], ids=".".join)
def test_neither_can_a_spec_whose_images_are_shown(ours, theirs, field):
    spec = {"model_id": ours.ids["models"], "dataset_id": ours.ids["datasets"]} | REFERENCES[field](theirs.ids)

    assert refusal(ours.client.http.post("/v1/plans/images", json=spec))["code"] == "not_found"


def test_children_of_another_projects_model_are_not_listed(ours, theirs):
    assert len(theirs.client.get("/v1/models", parent_id=theirs.ids["models"])["items"]) == 1
    assert ours.client.get("/v1/models", parent_id=theirs.ids["models"])["items"] == []


def test_each_project_has_its_own_idempotency_keys_and_files(ours, theirs):
    request = {"content": as_bytes(models.mlp(seed=5)), "headers": {"Idempotency-Key": "the same"}}
    our_model, their_model = (each.client.http.post("/v1/models", **request).json()["id"] for each in (ours, theirs))

    assert our_model != their_model
    expect(ours.client.http.delete(f"/v1/models/{our_model}"), 204)
    assert theirs.client.http.get(f"/v1/models/{their_model}/file").content == request["content"]


def test_keys_of_one_project_share_all_of_it(ours, member):
    assert member("ours").get("/v1/jobs") == ours.client.get("/v1/jobs")
