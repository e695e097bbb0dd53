import onnx

from tests import models
from tests.service import expect, refusal

ONNX = ["loss.onnx", "gradient.onnx", "penalty.onnx", "update.onnx"]


def test_a_jobs_graphs_are_listed_and_served_until_an_input_is_deleted(service):
    job, _ = service.train(models.mlp(), models.regression(), epochs=1)
    path = f"/v1/jobs/{job['id']}/graphs"

    first = service.get(path, limit=4)
    rest = service.get(path, cursor=first["next_cursor"])
    assert [each["name"] for each in first["items"]] == ONNX
    assert [each["name"] for each in rest["items"]] == ["step.txt", "step.optimized.txt", "step.dot"]
    assert rest["next_cursor"] is None

    loss = onnx.load_from_string(expect(service.http.get(first["items"][0]["url"]), 200).content)
    assert [each.name for each in loss.graph.output] == ["loss"]
    assert "loss.onnx" in refusal(service.http.get(f"{path}/loss"), 404)["detail"]

    expect(service.http.delete(f"/v1/datasets/{job['spec']['dataset_id']}"), 204)
    problem = refusal(service.http.get(f"{path}/step.txt"), 409)
    assert problem["code"] == "input_deleted"
    assert job["spec"]["dataset_id"] in problem["detail"]


def test_an_unknown_job_has_no_graphs(service):
    for path in ("graphs", "graphs/loss.onnx"):
        assert refusal(service.http.get(f"/v1/jobs/job_0/{path}"), 404)["code"] == "not_found"
