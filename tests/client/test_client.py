import pickle
import socket

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import onnxfit
from onnxfit.spec import Sgd
from tests import models

ENDLESS = {"epochs": 10**6, "optimizer": {"learning_rate": 1e-3}, "compile": "off"}


def mse(model, data):
    (predicted,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": data["X"]})
    return np.mean((predicted - data["target"]) ** 2)


def stored(client):
    return [each.id for each in (*client.models(), *client.datasets())]


def test_fit_returns_the_model_that_its_scores_curves_and_plot_describe(client, tmp_path):
    model, data, other = models.mlp(), models.regression(), models.regression(seed=1)
    optimizer = Sgd(kind="sgd", learning_rate=0.05)

    fitted = client.fit(model, data, validation_data=other, epochs=np.int64(5), optimizer=optimizer, compile="off")

    assert fitted.before["loss"] == pytest.approx(mse(model, other), rel=1e-5)
    assert fitted.after["loss"] == pytest.approx(mse(fitted.model, other), rel=1e-5)
    assert fitted.after["loss"] < fitted.before["loss"] / 2
    assert fitted.curves["validation/loss"].epoch == [1, 2, 3, 4, 5]
    assert onnx.load(fitted.save(tmp_path / "better.onnx")) == fitted.model
    fitted.plot.save(tmp_path / "curves.svg")
    assert (tmp_path / "curves.svg").read_text().startswith("<svg")
    assert f"loss {fitted.before['loss']:.4g} to {fitted.after['loss']:.4g}" in repr(fitted)


def test_result_survives_pickling_and_can_be_trained_again_with_shorthands(client):
    data = models.regression()
    first = pickle.loads(pickle.dumps(client.fit(models.mlp(), data, epochs=1, validation=None, compile="off")))

    second = client.fit(first, data, optimizer="sgd", learning_rate=0.01, loss="mae", validation=0.5, compile="off")

    assert first.after.loss == pytest.approx(mse(first.model, data), rel=1e-5)
    assert client.model(second.job.spec.model_id).sha256 == client.model(first.result.model_id).sha256
    spec = second.job.spec
    chosen = spec.optimizer.kind, spec.optimizer.learning_rate, spec.losses[0].kind, spec.validation.fraction
    assert chosen == ("sgd", 0.01, "mae", 0.5)
    with pytest.raises(onnxfit.InvalidInput, match="not a Fitted"):
        client.download(first, "model.onnx")


def test_spec_of_a_job_repeats_it(client):
    first = client.wait(client.submit(models.mlp(), models.regression(), epochs=2, compile="off"))

    again = client.wait(client.submit(first.spec.model_id, client.dataset(first.spec.dataset_id), **dict(first.spec)))

    assert client.model(again.result.model_id).sha256 == client.model(first.result.model_id).sha256
    assert [
        event.data["epoch"] for event in onnxfit.Client(client.url, key="").events(again) if event.name == "epoch"
    ] == [1, 2]
    assert "The job succeeded." in client.log(again)


def test_questions_and_refused_jobs_leave_nothing_stored(client):
    model, data, before = models.mlp(), models.regression(), stored(client)

    assert client.evaluate(model, data).scores.loss == pytest.approx(mse(model, data), rel=1e-5)
    assert client.plan(model, data, validation_data=data, epochs=3).progress.steps == 12
    with pytest.raises(onnxfit.InvalidInput, match="price") as refusal:
        client.submit(model, data, validation_data=data, target="price")

    assert (refusal.value.code, refusal.value.status) == ("unknown_column", 422)
    assert stored(client) == before


def test_predict_gives_onnxruntimes_numbers(client):
    model, rows = models.mlp(), models.random(0, 3, 10)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": rows})

    uploaded = client.upload_model(model)
    for each in (rows, pd.DataFrame(rows)):
        np.testing.assert_allclose(client.predict(uploaded, {"X": each})["output"], expected, rtol=1e-6)


def test_job_that_ends_without_a_model_raises_with_its_cause(client, tmp_path):
    job = client.submit(models.mlp(), models.regression(), **ENDLESS)
    try:
        with pytest.raises(TimeoutError, match=job.id):
            client.wait(job, timeout=0.1)
        with pytest.raises(onnxfit.Conflict, match="no retrained model"):
            client.download(job, tmp_path / "early.onnx")
    finally:
        client.cancel(job)

    with pytest.raises(onnxfit.JobFailed) as failure:
        client.wait(job)

    copy = pickle.loads(pickle.dumps(failure.value))
    assert (copy.code, copy.job.id) == ("cancelled", job.id)
    assert job.id in [each.id for each in client.jobs(status="cancelled")]
    client.delete(job)
    with pytest.raises(onnxfit.NotFound):
        client.job(job)


def test_wrong_key_is_refused_and_the_variables_are_the_defaults(service, monkeypatch):
    monkeypatch.setenv("ONNXFIT_URL", f"127.0.0.1:{service.port}/#/jobs")
    monkeypatch.setenv("ONNXFIT_KEY", "onnxfit_0000")

    with onnxfit.Client() as client, pytest.raises(onnxfit.Unauthorized) as refusal:
        list(client.jobs())

    assert refusal.value.code == "invalid_key"


def test_id_cannot_lead_to_another_route(client):
    with pytest.raises(onnxfit.InvalidInput, match="is no job id"):
        client.job("job_1/../../workers")


def test_address_that_never_answered_fails_without_retries_and_hides_its_password(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it was tried again"))
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{not_listening.getsockname()[1]}"

        with pytest.raises(onnxfit.Unavailable, match=f"No answer from http://{place}: "):
            list(onnxfit.Client(f"http://me:secret@{place}").jobs())


def test_bad_spec_is_refused_before_anything_is_sent():
    with pytest.raises(onnxfit.InvalidInput, match="did you mean 'epochs'"):
        onnxfit.Client("http://127.0.0.1:1").submit(models.mlp(), models.regression(), epoch=3)
