"""Sends a real service the requests that schemathesis makes from its schema, and holds the answers to that schema."""

import json
import random
from collections import Counter
from contextlib import suppress

import hypothesis
import schemathesis
from hypothesis import strategies as st
from requests.exceptions import InvalidHeader
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.core.errors import UnsupportedSchema
from schemathesis.specs.openapi import checks

from tests import models
from tests.service import ENDED, as_bytes, expect

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
_SECONDS = 120  # only to tell a hang
_ID_KINDS = {"model_id": "models", "dataset_id": "datasets", "resume_from": "jobs"}
_SHORT_JOB = {"model_id": "", "dataset_id": "", "compile": "off", "max_steps": 2, "optimizer": {"learning_rate": 0.01}}
_OUR_FAULTS = ("internal_error", "crashed", "timed_out")


@st.composite
def _where_supported(draw, strategy):
    """schemathesis breaks a schema at random, and cannot make values for some of the results. Those are drawn again."""
    try:
        return draw(strategy)
    except UnsupportedSchema:
        hypothesis.reject()
    except ValueError as error:
        if "Unsupported type: 'Binary'" not in str(error):  # its validator cannot take the bytes that it has drawn
            raise
        hypothesis.reject()


def each_example(strategy, count, seed, act):
    """Nothing is shrunk, as that would take minutes, and nothing is stored."""
    settings = hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.seed(seed)(settings(hypothesis.given(_where_supported(strategy))(lambda example: act(example))))()


class Fuzzer:
    """`statuses` counts the answers by operation and status. `findings` has one request for each kind of fault."""

    def __init__(self, service, graphs=("none.onnx",)):
        """`graphs` are those of the job to ask for. Making one takes seconds."""
        self.graphs = graphs
        self.service, self.raw_schema = service, service.get("/openapi.json")
        for path in self.raw_schema["paths"].values():
            for operation in path.values():
                operation.pop("security", None)  # a made-up key would stop each request at the door
        self.schema = schemathesis.openapi.from_dict(self.raw_schema)
        self.operations = [each.ok() for each in self.schema.get_all_operations()]
        fields = self.raw_schema["components"]["schemas"]["JobSpec"]["properties"]
        self.spec_fields = {name: each for name, each in fields.items() if name not in ("compile", "device")}
        self.files = {"models": as_bytes(models.mlp((4, 3, 3))), "datasets": as_bytes(models.classification(24, 4))}
        model, data = service.upload_model(self.files["models"]), service.upload_dataset(self.files["datasets"])
        job, _ = service.train(model["id"], data["id"], epochs=1, optimizer={"learning_rate": 0.01})
        self.ids = {"models": model["id"], "datasets": data["id"], "jobs": job["id"]}
        self.chance = random.Random(0)
        self.statuses, self.findings = Counter(), {}

    def fuzz(self, operation, count, seed):
        """With requests that fit the schema, and with some that break it if there is anything to break."""
        raw = operation.definition.raw
        takes_input = "requestBody" in raw or any(each["in"] != "path" for each in raw.get("parameters", []))
        for mode in GenerationMode if takes_input else [GenerationMode.POSITIVE]:
            each_example(operation.as_strategy(generation_mode=mode), count, seed, self._try)

    def fuzz_spec(self, field, count, seed):
        """One field, with names that the model and the data have. A whole random spec seldom gets far."""
        body = {"type": "object", "properties": {field: self.spec_fields[field]}, "required": [field]}
        content = {"application/json": {"schema": body | {"additionalProperties": False}}}
        post = {"requestBody": {"required": True, "content": content}, "responses": {}}
        part = schemathesis.openapi.from_dict(self.raw_schema | {"paths": {"/": {"post": post}}})

        def submit(case):
            spec = self._with_real_names(_SHORT_JOB | case.body)
            case = self.schema["/v1/jobs"]["POST"].Case(body=spec, media_type="application/json")
            self._send(case, lets_run=field != "max_steps")

        each_example(part["/"]["POST"].as_strategy(), count, seed, submit)

    def _try(self, case):
        chance = self.chance
        kind = case.operation.path.split("/")[2] if case.operation.path.startswith("/v1/") else None
        path, query = case.path_parameters or {}, case.query or {}
        # The real ids stay, and their job has ended: so nothing waits, and each stream of events ends.
        if "id" in path and case.operation.method.upper() != "DELETE" and chance.random() < 0.85:
            path["id"] = self.ids[kind]
        if "name" in path and chance.random() < 0.5:
            path["name"] = chance.choice(self.graphs)
        if isinstance(case.body, dict) and case.media_type == "application/json":
            if "inputs" in case.body and kind == "models" and chance.random() < 0.7:
                given = case.body["inputs"]
                rows = [*given.values()] if isinstance(given, dict) else []
                case.body["inputs"] = {"X": chance.choice([*rows, [[0.5] * 4]])}
            elif kind == "jobs":
                case.body = self._with_real_names(case.body) | {"compile": "off"}
                query.clear()
        elif case.media_type == "application/octet-stream" and kind in self.files and chance.random() < 0.7:
            case.body = self.files[kind] if kind == "models" else b"x,y\n1,a\n2,b\n"
            for key in [key for key, value in query.items() if value is None or chance.random() < 0.7]:
                del query[key]  # else some option is nearly always refused
        self._send(case)

    def _with_real_names(self, value, key=None):
        chance = self.chance
        if isinstance(value, dict):
            keys = {name: "X" if key in ("inputs", "preprocess") else name for name in value}
            return {keys[name]: self._with_real_names(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [self._with_real_names(each, key) for each in value]
        if isinstance(value, str) and key in _ID_KINDS:
            return self.ids[_ID_KINDS[key]]
        if isinstance(value, str) and chance.random() < 0.8:
            if key in ("target", "sample_weight", "ignore", "group_by", "order_by"):
                return chance.choice(["target", "target", "X", "X[0]"])
            if key in ("train", "freeze", "match", "output"):
                return chance.choice(["output"] if key == "output" else ["*", "W*", "b1"])
        return value

    def _send(self, case, lets_run=False):
        label = case.operation.label
        with suppress(InvalidHeader):  # the client cannot send it
            response = case.call(self.service.url, timeout=_SECONDS, proxies={"http": ""}, allow_redirects=False)
            self.statuses[label, response.status_code] += 1
            sent = f"{response.request.url} {response.request.body!r:.1000}"
            try:
                case.validate_response(response, checks=CHECKS)
            except BaseExceptionGroup as failures:
                for failure in failures.exceptions:
                    self.findings.setdefault(f"{label}: {failure.title}: {failure.message[:200]}", sent)
            if response.status_code >= 400 and (problem := json.loads(response.content))["code"] in _OUR_FAULTS:
                self.findings.setdefault(f"{label}: {problem['detail']}", sent)
            if response.status_code in (201, 202):
                self._remove(case.operation.path, json.loads(response.content)["id"], lets_run, sent)

    def _remove(self, collection, id, lets_run, sent):
        http = self.service.http
        if collection == "/v1/jobs":
            job = http.get(f"/v1/jobs/{id}", params={"wait": 10 * lets_run})
            if job.status_code == 404:  # an idempotency key gave an earlier answer
                return
            if job.json()["status"] not in ENDED:
                http.post(f"/v1/jobs/{id}/cancel")
            job = self.service.wait(id)
            self.statuses["job", job["status"]] += 1
            if job["error"] and job["error"]["code"] in _OUR_FAULTS:
                self.findings.setdefault(f"job: {job['error']['detail']}", sent)
            if job["result"]:
                expect(http.delete(f"/v1/models/{job['result']['model_id']}"), 204)
        assert http.delete(f"{collection}/{id}").status_code in (204, 404)
