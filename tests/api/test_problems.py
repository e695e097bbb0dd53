import pytest

from tests.service import refusal


def spec_with(fields):
    return '{"model_id": "model_a", "dataset_id": "data_b", ' + fields + "}"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (spec_with('"epoch": 3'), "epoch: no such field; did you mean 'epochs'?"),
        (spec_with('"batch_size": 0'), "batch_size: "),
        (spec_with('"losses": [{}, {"wieght": 1}]'), "losses[1].wieght: no such field"),
        (spec_with('"optimizer": {"learning_rate": NaN}'), "optimizer.learning_rate: "),
        (spec_with('"optimizer": {"kind": "sgd", "nesterov": true}'), "optimizer: nesterov needs"),
        (spec_with('"optimizer": {"kind": ["sgd"]}'), "optimizer"),
        (spec_with('"penalty": {"l2": 1e999}'), "penalty.l2: "),
        (spec_with(r'"name": "a\u0000"'), "name holds a NUL"),
        (spec_with(r'"freeze": ["\ud800"]'), "freeze[0] is not valid Unicode"),
        (spec_with(r'"inputs": {"\ud800": "X"}'), "of inputs is not valid Unicode"),
        (spec_with('"seed": 1, "seed": 2'), "'seed' appears twice"),
        (spec_with('"seed": ' + "9" * 5000), "not valid JSON"),
        ('{"model_id": "model_a"}', "dataset_id: field required"),
        ('{"model_id": ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        (b"\xff\x00\xfe", "not valid JSON"),
        ("", "not valid JSON"),
        ("[]", "JSON object"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_bad_spec_is_refused_by_field(service, body, named):
    assert named in refusal(service.http.post("/v1/jobs", content=body))["detail"]


def test_oversized_spec_is_refused(service):
    assert "spec" in refusal(service.http.post("/v1/jobs", content=b" " * 2_000_000), 413)["detail"]


@pytest.mark.parametrize(
    ("method", "url", "status", "named"),
    [
        ("GET", "/v1/nothing", 404, "/v1/nothing"),
        ("PUT", "/v1/models", 405, "PUT"),
        ("GET", "/v1/jobs/job_none", 404, "job_none"),
        ("GET", "/v1/jobs/job_none/curves", 404, "job_none"),
        ("POST", "/v1/jobs/job_none/cancel", 404, "job_none"),
        ("GET", "/v1/models/' OR 1=1 --/file", 404, "OR 1=1"),
        ("GET", "/v1/models/%00", 422, "id holds a NUL"),
        ("GET", "/v1/jobs?state=queued", 422, "'state'"),
        ("GET", "/v1/jobs?status=done", 422, "status"),
        ("GET", "/v1/jobs?limit=0", 422, "limit"),
        ("GET", "/v1/jobs?limit=1&limit=2", 422, "limit"),
        ("GET", "/v1/jobs?cursor=abc", 422, "cursor"),
        ("GET", "/v1/jobs/job_none?wait=61", 422, "wait"),
        ("GET", "/v1/jobs/job_none?wait=nan", 422, "wait"),
        ("GET", "/v1/jobs/job_none/curves?format=png", 422, "format"),
        ("GET", "/v1/jobs/job_none/curves?after_step=" + "9" * 30, 422, "after_step"),
    ],
)
def test_bad_url_gets_a_problem_that_names_the_fault(service, method, url, status, named):
    assert named in refusal(service.http.request(method, url), status)["detail"]
