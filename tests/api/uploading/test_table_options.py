from tests import models
from tests.service import as_bytes, expect, refusal

AMBIGUOUS = ("prices.csv", b"x;y\n1.234;1\n2.500;2\n")


def test_an_option_in_the_query_settles_an_ambiguous_table(service):
    def upload(**options):
        return service.http.post("/v1/datasets", params=options, files={"file": AMBIGUOUS})

    assert refusal(upload())["code"] == "ambiguous_table"
    dataset = expect(upload(decimal="comma", name="mine"), 201).json()
    assert (dataset["name"], dataset["columns"][0]["dtype"]) == ("mine", "int64")
    assert "'decimal'" in refusal(upload(decimals="comma"))["detail"]
    assert refusal(upload(encoding="klingon"))["detail"].startswith("encoding:")


def test_an_idempotency_key_stands_for_the_options_too(service):
    def upload(decimal):
        headers = {"Idempotency-Key": "table options"}
        return service.http.post(
            "/v1/datasets", params={"decimal": decimal}, files={"file": AMBIGUOUS}, headers=headers
        )

    assert expect(upload("comma"), 201).json() == upload("comma").json()
    assert "Idempotency-Key" in upload("point").json()["detail"]


def test_a_job_takes_options_only_for_a_dataset_that_it_brings(service):
    files = {"model": ("model.onnx", as_bytes(models.mlp())), "dataset": AMBIGUOUS}
    with_file = service.http.post("/v1/jobs", params={"sheet": "a"}, files=files)
    with_id = service.http.post("/v1/jobs", params={"sheet": "a"}, json={"model_id": "m", "dataset_id": "d"})

    assert "does not apply to a text file" in refusal(with_file)["detail"]
    assert "without the part 'dataset'" in refusal(with_id)["detail"]
