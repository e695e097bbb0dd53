import http.client
import json
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pytest

from tests import models
from tests.jobs import predict
from tests.service import expect, refusal


def test_the_graph_is_a_listing_unless_asked_otherwise(service, model_id):
    text = expect(service.http.get(f"/v1/models/{model_id}/graph"), 200)
    dot = expect(service.http.get(f"/v1/models/{model_id}/graph?format=dot"), 200)

    assert text.headers["content-type"] == "text/plain; charset=utf-8"
    assert "W0: float32[10, 10]" in text.text
    assert dot.text.startswith("digraph")
    assert "format" in refusal(service.http.get(f"/v1/models/{model_id}/graph?format=png"))["detail"]


def test_an_svg_may_run_no_scripts(service, model_id):
    svg = expect(service.http.get(f"/v1/models/{model_id}/graph?format=svg"), 200)

    assert svg.headers["content-type"] == "image/svg+xml"
    assert "script-src 'none'" in svg.headers["content-security-policy"]
    assert ElementTree.fromstring(svg.content).tag == "{http://www.w3.org/2000/svg}svg"


def test_a_prediction_is_that_of_onnxruntime(service, model_id):
    x = models.random(0, 3, 10)

    answer = expect(service.http.post(f"/v1/models/{model_id}/predict", json={"inputs": {"X": x.tolist()}}), 200)

    assert answer.headers["content-type"] == "application/json"
    np.testing.assert_allclose(answer.json()["outputs"]["output"], predict(models.mlp(), {"X": x}), atol=1e-6)


def test_a_bad_prediction_request_is_a_problem_that_names_the_input(service, model_id):
    problem = refusal(service.http.post(f"/v1/models/{model_id}/predict", json={"inputs": {"X": [[1]]}}))

    assert problem["code"] == "shape_mismatch"
    assert "'X'" in problem["detail"]


def test_too_large_a_prediction_request_is_refused_before_it_is_sent(service, model_id):
    with closing(http.client.HTTPConnection("127.0.0.1", service.port, timeout=60)) as connection:
        connection.request("POST", f"/v1/models/{model_id}/predict", headers={"Content-Length": str(2**26 + 1)})
        response = connection.getresponse()

        assert response.status == 413
        assert "ONNXFIT_MAX_PREDICT_SIZE" in json.load(response)["detail"]


@pytest.mark.parametrize(("method", "route"), [("GET", "graph"), ("POST", "predict")])
def test_an_unknown_model_is_not_found(service, method, route):
    assert refusal(service.http.request(method, f"/v1/models/model_none/{route}"), 404)["code"] == "not_found"
