"""schemathesis against a real service: no 500, no hang, and answers that fit the schema."""

import pytest

from tests.api.schema_fuzzing import Fuzzer
from tests.service import Service


def fuzz(fuzzer, requests, spec_fields, specs):
    for operation in fuzzer.operations:
        fuzzer.fuzz(operation, requests, seed=0)
    for field in spec_fields:
        fuzzer.fuzz_spec(field, specs, seed=0)

    assert fuzzer.findings == {}
    for reached in [("GET /v1/jobs/{id}/curves", 200), ("POST /v1/jobs", 422), ("job", "succeeded")]:
        assert fuzzer.statuses[reached], fuzzer.statuses


def test_a_few_requests_to_each_route(service):
    fuzz(Fuzzer(service), requests=3, spec_fields=["losses", "schedule"], specs=2)


@pytest.mark.slow
def test_many_requests_and_each_field_of_the_spec(tmp_path):
    with Service(tmp_path, task_memory="2GiB", job_memory="2GiB") as service:
        fuzzer = Fuzzer(service, graphs=["loss.onnx", "penalty.onnx"])
        fuzz(fuzzer, requests=25, spec_fields=fuzzer.spec_fields, specs=5)
