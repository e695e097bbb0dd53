import gzip
from concurrent.futures import ThreadPoolExecutor

from tests import models
from tests.service import as_bytes, expect, refusal

NEVER_RUNS = {"device": "cuda:7", "epochs": 1}


def table_of(kilobytes):
    return as_bytes(models.regression(rows=kilobytes * 1000 // 44))


def test_full_project_is_refused_until_it_deletes_and_others_are_not(member):
    full, other = member("full"), member("roomy")
    request = {"content": table_of(120), "headers": {"Idempotency-Key": "first"}}
    first = expect(full.http.post("/v1/datasets", **request), 201).json()

    problem = refusal(full.http.post("/v1/datasets", content=table_of(120)), 413)

    assert problem["code"] == "project_storage_full"
    assert "ONNXFIT_PROJECT_STORAGE" in problem["detail"]
    assert expect(full.http.post("/v1/datasets", **request), 201).json() == first
    other.upload_dataset(table_of(120))
    expect(full.http.delete(f"/v1/datasets/{first['id']}"), 204)
    full.upload_dataset(table_of(120))


def test_small_upload_counts_as_large_as_it_is_stored(public, member):
    client, before = member("packed"), public.stored_files()
    packed = gzip.compress(b"x,target\n" + b"0.123456789,0.25\n" * 50_000)

    problem = refusal(client.http.post("/v1/datasets?name=a.csv.gz", content=packed), 413)

    assert problem["code"] == "project_storage_full"
    assert public.stored_files() == before


def test_racing_jobs_do_not_pass_the_limit_of_the_queue(member):
    client = member("eager")
    ids = client.upload_model(models.mlp())["id"], client.upload_dataset(models.regression())["id"]

    with ThreadPoolExecutor(5) as pool:
        answers = list(pool.map(lambda _: client.post_job(*ids, **NEVER_RUNS), range(5)))

    answers.sort(key=lambda answer: answer.status_code)
    assert [answer.status_code for answer in answers] == [202, 202, 202, 429, 429]
    assert "ONNXFIT_PROJECT_QUEUE" in refusal(answers[-1], 429)["detail"]
    member("patient").submit(models.mlp(), models.regression(), **NEVER_RUNS)
    expect(client.http.post(f"/v1/jobs/{answers[0].json()['id']}/cancel"), 200)
    client.submit(*ids, **NEVER_RUNS)
