import asyncio
import json
from uuid import uuid4

import httpx
import pytest

from tests import models
from tests.service import as_bytes, expect, refusal

FILES = {"model": ("m.onnx", as_bytes(models.mlp())), "dataset": ("d.npz", as_bytes(models.regression()))}
SHORT = {"epochs": 1, "compile": "off"}


@pytest.fixture(scope="module")
def job(service, model_id, dataset_id):
    return service.train(model_id, dataset_id, epochs=3, validation=None)[0]


@pytest.fixture
def endless_job(service, model_id, dataset_id):
    seed = uuid4().int % 2**32  # so that no other job has an equal checkpoint
    id = service.submit(model_id, dataset_id, epochs=1_000_000, seed=seed, optimizer={"learning_rate": 0.01})
    service.wait(id, lambda job: job["progress"]["step"] > 0)
    yield id
    if service.http.post(f"/v1/jobs/{id}/cancel").is_success:  # unless the test deleted it
        service.wait(id)


def test_succeeded_job_tells_where_and_how_it_ran(service, job, dataset_id):
    (rank,) = job["ranks"]

    assert (rank["device"], rank["rows"]) == (job["device"], 3 * service.get(f"/v1/datasets/{dataset_id}")["rows"])
    assert (job["attempt"], job["error"], job["progress"]["step"]) == (1, None, job["progress"]["steps"])
    assert None not in (job["started_at"], job["finished_at"])
    assert job in service.get("/v1/jobs", status="succeeded")["items"]


def test_job_keeps_the_spec_as_it_was_posted_beside_the_resolved_one(job, model_id, dataset_id):
    posted = {"model_id": model_id, "dataset_id": dataset_id, "epochs": 3, "validation": None, "compile": "off"}
    assert job["request"] == posted
    assert isinstance(job["spec"]["optimizer"]["learning_rate"], float)


def test_old_rows_are_reported_and_cannot_be_deleted_from_under_a_job(service, model_id, dataset_id):
    old = service.upload_dataset(models.regression(rows=50, seed=1))["id"]
    spec = {"preserve": {"dataset_id": old}, "optimizer": {"learning_rate": 0.01}}
    running = service.submit(model_id, dataset_id, epochs=1_000_000, **spec)
    refused = service.http.delete(f"/v1/datasets/{old}")
    service.http.post(f"/v1/jobs/{running}/cancel")

    preserved = service.train(model_id, dataset_id, epochs=3, **spec)[0]["result"]["preserved"]

    assert refusal(refused, 409)["code"] == "in_use"
    assert (preserved["rows"], preserved["after"]["loss"] < preserved["before"]["loss"]) == (10, True)


def test_retrained_model_is_a_model_that_can_be_trained_again(service, job, model_id, dataset_id):
    retrained = service.get(f"/v1/models/{job['result']['model_id']}")

    again, _ = service.train(retrained["id"], dataset_id, epochs=1, validation=None)

    assert (retrained["parent_id"], retrained["name"]) == (model_id, "model-retrained.onnx")
    assert again["result"]["before"] == job["result"]["after"]


def test_curves_come_per_epoch_or_per_step_and_after_any_step(service, job):
    steps = job["progress"]["steps"]

    assert service.curves(job["id"])["train/loss"]["epoch"] == [1, 2, 3]
    assert service.curves(job["id"], per="step")["train/loss"]["step"] == list(range(1, steps + 1))
    assert service.curves(job["id"], per="step", after_step=steps - 1)["train/loss"]["step"] == [steps]
    assert service.curves(job["id"], after_step=steps) == {}


def test_diverged_job_fails_at_once_and_keeps_its_curves(service, model_id, dataset_id):
    job = service.wait(service.submit(model_id, dataset_id, optimizer={"kind": "sgd", "learning_rate": 1e6}))

    assert (job["status"], job["error"]["code"], job["attempt"]) == ("failed", "diverged", 1)
    assert service.curves(job["id"], per="step")["train/loss"]["value"]
    assert refusal(service.http.get(f"/v1/jobs/{job['id']}/model"), 409)["code"] == "no_model"


@pytest.mark.parametrize("filename", [None, "spec.json"])
def test_one_request_does_it_all_with_the_spec_as_a_field_or_a_file(service, filename):
    response = expect(service.http.post("/v1/jobs", files=FILES | {"spec": (filename, json.dumps(SHORT))}), 202)

    job = service.wait(response.json()["id"])

    assert service.get(response.headers["location"]) == job
    assert (job["status"], job["spec"]["epochs"]) == ("succeeded", 1)
    assert service.get(f"/v1/datasets/{job['spec']['dataset_id']}")["name"] == "d.npz"


def test_one_request_may_bring_new_data_for_a_stored_model(service, model_id):
    files = {"dataset": FILES["dataset"], "spec": (None, json.dumps(SHORT | {"model_id": model_id}))}

    job = expect(service.http.post("/v1/jobs", files=files), 202).json()

    assert service.wait(job["id"])["status"] == "succeeded"


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (FILES | {"spec": (None, '{"target": "price"}')}, "price"),
        (FILES | {"spec": (None, '{"model_id": "model_other"}')}, "model_id"),
        (FILES | {"dataset": ("d.npz", b"not an archive")}, ""),
        ({"model": FILES["model"]}, "'dataset' is missing"),
        ({"dataset": FILES["dataset"], "external_data": ("w.data", b"")}, "'external_data'"),
    ],
)
def test_refused_request_leaves_no_model_or_dataset(service, holdings, files, named):
    before = holdings()

    assert named in refusal(service.http.post("/v1/jobs", files=files))["detail"]
    assert holdings() == before


def test_job_on_an_untrainable_model_is_refused_with_its_problems(service, dataset_id):
    unknown = models.mlp()
    unknown.graph.node[0].domain, unknown.graph.node[0].op_type = "com.example", "Frobnicate"
    unknown.opset_import.add(domain="com.example", version=1)
    model = service.upload_model(unknown)

    by_id = service.post_job(model["id"], dataset_id)
    at_once = service.http.post("/v1/jobs", files=FILES | {"model": ("m.onnx", as_bytes(unknown))})

    assert not model["trainable"]
    assert "Frobnicate" in refusal(by_id)["detail"]
    assert "Frobnicate" in refusal(at_once)["detail"]


def test_ids_in_a_spec_must_exist_and_be_of_the_right_kind(service, model_id, dataset_id):
    def detail(*ids, **spec):
        return refusal(service.post_job(*ids, **spec))["detail"]

    assert detail("model_none", dataset_id).startswith("model_id: There is no model 'model_none'")
    assert detail(model_id, model_id).startswith("dataset_id: ")
    assert detail(model_id, dataset_id, validation={"dataset_id": "data_none"}).startswith("validation.dataset_id: ")


def test_idempotency_key_queues_a_job_once(service, model_id, dataset_id):
    spec, key = SHORT | {"model_id": model_id, "dataset_id": dataset_id}, {"Idempotency-Key": uuid4().hex}
    first = expect(service.http.post("/v1/jobs", json=spec, headers=key), 202)
    service.wait(first.json()["id"])

    again = expect(service.http.post("/v1/jobs", json=spec, headers=key), 202)

    assert (again.json(), again.headers["location"]) == (first.json(), first.headers["location"])
    refusal(service.http.post("/v1/jobs", json=spec | {"seed": 1}, headers=key))


def test_running_job_shows_on_its_worker_and_holds_on_to_its_inputs(service, endless_job, model_id, dataset_id):
    assert [worker["job_id"] for worker in service.get("/v1/workers")["items"]] == [endless_job]
    for path in (f"models/{model_id}", f"datasets/{dataset_id}", f"jobs/{endless_job}"):
        assert endless_job in refusal(service.http.delete(f"/v1/{path}"), 409)["detail"]


def test_cancel_keeps_a_checkpoint_that_goes_with_the_job(service, holdings, endless_job):
    def stored():
        return {path for path in holdings()[1] if "files" in path.parts}

    expect(service.http.post(f"/v1/jobs/{endless_job}/cancel"), 200)

    assert service.wait(endless_job)["status"] == "cancelled"
    with_checkpoint = stored()
    expect(service.http.delete(f"/v1/jobs/{endless_job}"), 204)
    assert len(with_checkpoint - stored()) == 1


def test_waiting_requests_hold_no_thread_and_are_answered_when_the_job_ends(service, endless_job):
    async def wait_and_cancel():
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=service.url, timeout=300, limits=limits, trust_env=False) as http:
            # More than the server has threads. If each held one, they would time out before the cancel got in.
            waits = [asyncio.create_task(http.get(f"/v1/jobs/{endless_job}?wait=60")) for _ in range(60)]
            assert (await http.get(f"/v1/jobs/{endless_job}?wait=0.5")).json()["status"] == "running"
            await http.post(f"/v1/jobs/{endless_job}/cancel")
            return await asyncio.gather(*waits)

    assert {response.json()["status"] for response in asyncio.run(wait_and_cancel())} == {"cancelled"}
