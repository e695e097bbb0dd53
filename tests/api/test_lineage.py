import numpy as np
import pytest

from tests import models
from tests.service import expect, refusal


def test_changes_are_the_distances_between_the_two_files(service, dataset_id):
    model = models.mlp()
    job, retrained = service.train(model, dataset_id, epochs=1, freeze=["W0"])
    parent, child = job["spec"]["model_id"], job["result"]["model_id"]

    changes = service.get(f"/v1/models/{child}/changes")

    old, new = models.initializers(model), models.initializers(retrained)
    assert changes["parent_id"] == parent
    assert [each["name"] for each in changes["weights"]] == list(old)
    for each in changes["weights"]:
        moved = new[each["name"]] - old[each["name"]]
        distance = np.linalg.norm(moved)
        expected = [distance, distance / np.linalg.norm(old[each["name"]]), np.abs(moved).max()]
        assert [each["distance"], each["relative"], each["largest"]] == pytest.approx(expected, rel=1e-5)
        assert (distance == 0) == (each["name"] == "W0")

    [listed] = service.get("/v1/models", parent_id=parent)["items"]
    assert (listed["id"], listed["job_id"]) == (child, job["id"])
    assert refusal(service.http.get(f"/v1/models/{parent}/changes"), 409)["code"] == "no_parent"
    expect(service.http.delete(f"/v1/models/{parent}"), 204)
    assert refusal(service.http.get(f"/v1/models/{child}/changes"), 409)["code"] == "input_deleted"


def test_new_head_has_nothing_to_differ_from(service):
    job, _ = service.train(models.mlp((10, 6, 2)), models.classification(classes=4), head={}, epochs=1)

    weights = service.get(f"/v1/models/{job['result']['model_id']}/changes")["weights"]

    assert sorted(each["distance"] is None for each in weights) == [False, False, True, True]
    assert np.array(job["result"]["confusion"]).sum(axis=1).tolist() == [c["rows"] for c in job["result"]["per_class"]]
