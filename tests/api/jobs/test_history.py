"""Real jobs that go on from each other, or are compared."""

import csv
import io

import pytest

import onnxfit
from tests import models
from tests.api.dashboard.browsing import new_key
from tests.service import expect, refusal

STEPS = {"optimizer": {"learning_rate": 0.01}, "validation": {"fraction": 0.2}}


@pytest.fixture
def client(service):
    with onnxfit.Client(service.url, key="", progress=False) as client:
        yield client


def test_resumed_jobs_have_the_curves_of_one_long_job_even_after_a_deletion(service, client, model_id, dataset_id):
    whole, _ = service.train(model_id, dataset_id, epochs=4, **STEPS)
    first, _ = service.train(model_id, dataset_id, epochs=2, **STEPS)
    second, _ = service.train(model_id, dataset_id, epochs=3, resume_from=first["id"], **STEPS)
    last, _ = service.train(model_id, dataset_id, epochs=4, resume_from=second["id"], **STEPS)
    assert (first["checkpoint"], last["checkpoint"]) == ({"epoch": 2, "step": 6}, {"epoch": 4, "step": 12})
    assert f"from step 9 of {second['id']}." in client.log(last["id"])

    for deleted in (None, second, first):
        if deleted:
            client.delete(deleted["id"])
        for per in ("epoch", "step"):
            assert client.curves(last["id"], per=per, earlier=True) == client.curves(whole["id"], per=per)
        assert client.plot(last["id"]).svg.replace(last["id"], whole["id"]) == client.plot(whole["id"]).svg
        assert service.curves(last["id"])["train/loss"]["epoch"] == [4]


def test_job_resumed_with_larger_batches_has_each_epoch_once(service, model_id, dataset_id):
    first, _ = service.train(model_id, dataset_id, epochs=3, max_steps=25, batch_size=8, **STEPS)
    second, _ = service.train(model_id, dataset_id, epochs=4, batch_size=40, resume_from=first["id"], **STEPS)

    loss = service.curves(second["id"], earlier=True)["validation/loss"]

    assert (loss["epoch"], loss["step"]) == ([1, 2, 3, 4], [2, 4, 6, 8])
    assert loss["value"][:2] == service.curves(first["id"])["validation/loss"]["value"][:2]
    assert service.curves(second["id"], per="step", earlier=True)["train/loss"]["step"] == list(range(1, 9))


def test_solved_job_has_the_earlier_epochs_only_if_it_goes_on_from_them(service, dataset_id):
    model_id = service.upload_model(models.mlp((10, 4, 1)))["id"]

    def solved(pull, **spec):
        return service.train(model_id, dataset_id, optimizer={"kind": "lbfgs", "pull": pull}, validation=None, **spec)

    first = solved(1e-6, epochs=1)[0]["id"]
    same, other = (solved(pull, epochs=2, resume_from=first)[0]["id"] for pull in (1e-6, 1e-5))

    assert service.curves(same)["train/loss"]["epoch"] == [2]
    assert service.curves(same, earlier=True)["train/loss"]["epoch"] == [1, 2]
    assert service.curves(other, earlier=True) == service.curves(other)


def test_job_that_never_ran_has_no_checkpoint(service, model_id, dataset_id):
    id = service.submit(model_id, dataset_id, device="cuda:99")

    assert expect(service.http.post(f"/v1/jobs/{id}/cancel"), 200).json()["checkpoint"] is None
    assert refusal(service.post_job(model_id, dataset_id, resume_from=id), 409)["code"] == "no_checkpoint"


def test_csv_per_step_has_validation_where_epochs_end(service, model_id, dataset_id):
    id = service.train(model_id, dataset_id, epochs=2, **STEPS)[0]["id"]

    text = expect(service.http.get(f"/v1/jobs/{id}/curves?format=csv&per=step"), 200).text

    rows, validation = list(csv.DictReader(io.StringIO(text))), service.curves(id)["validation/loss"]
    assert [int(row["step"]) for row in rows] == [1, 2, 3, 4, 5, 6]
    found = {int(row["step"]): float(row["validation/loss"]) for row in rows if row["validation/loss"]}
    assert found == dict(zip(validation["step"], validation["value"], strict=True))
    assert list(rows[0])[:5] == ["epoch", "step", *service.curves(id, per="step")]


def test_jobs_on_two_uploads_of_the_same_data_are_compared_but_not_their_weighted_losses(service, client):
    def job(rate, name, **spec):
        data = service.upload_dataset(models.classification(), name)["id"]
        optimizer = {"optimizer": {"learning_rate": rate}}
        return service.train(models.mlp((10, 3)), data, epochs=3, **STEPS | optimizer | spec)[0]["id"]

    slow, fast = job(1e-5, "one.npz"), job(0.1, "two.npz")
    weighted = job(1e-5, "one.npz", losses=[{"class_weights": [1, 1, 5]}])

    scores = client.compare(slow, fast, weighted).scores

    assert [(each.job_ids, each.best_job_ids) for each in scores["loss"].groups] == [
        ([slow, fast], [fast]),
        ([weighted], []),
    ]
    assert [each.code for each in scores["loss"].differences] == ["different_class_weights"]
    assert [each.best_job_ids for each in scores["accuracy"].groups] == [[fast]]
    refusal(service.http.get("/v1/jobs/comparison", params={"ids": ",".join([slow] * 101)}))


def test_another_project_sees_no_job_in_a_comparison_and_no_lineage(service, client, model_id, dataset_id):
    job, _ = service.train(model_id, dataset_id, epochs=1, **STEPS)
    child = job["result"]["model_id"]
    stranger = onnxfit.Client(service.url, key=new_key(service, "stranger"))

    with stranger:
        found = stranger.compare(job["id"])
        with pytest.raises(onnxfit.NotFound):
            stranger.lineage(child)

    assert (found.jobs, found.missing, found.scores) == ([], [job["id"]], {})
    assert [each.id for each in client.lineage(child).ancestors] == [model_id]
