"""What a job reports and leaves behind."""

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from onnxfit.errors import TrainingFailed
from onnxfit.runtime import registry
from tests import models
from tests.jobs import predict, without_numbers

ADAM = {"learning_rate": 0.02}


def test_the_result_is_the_same_file_with_new_numbers_measured_by_onnxruntime(bench):
    model, data = models.mlp(), models.regression()
    model.metadata_props.add(key="owner", value="someone")
    job = bench.train(model, data, optimizer=ADAM)

    assert without_numbers(job.model) == without_numbers(model)
    for scores, file in ((job.result.before, model), (job.result.after, job.model)):
        assert scores.loss == pytest.approx(np.mean((predict(file, data) - data["target"]) ** 2), rel=1e-5)
    assert (job.result.improved, job.result.measured_on) == (True, "train")
    assert job.warnings.keys() == {"not_validated"}


def test_a_validation_dataset_is_measured_and_never_trained_on(bench):
    model, data, held = models.mlp((10, 8, 3)), models.classification(), models.classification(50, seed=1)
    validation = {"dataset_id": bench.dataset_id(held), "every_epochs": 4}
    job = bench.train(model, data, optimizer=ADAM, validation=validation)

    predicted = predict(job.model, held).argmax(axis=1)
    assert job.result.measured_on == "validation"
    assert job.result.after.accuracy == np.mean(predicted == held["target"])
    assert len(job.curves["validation/accuracy"]) == 3  # epochs 4, 8 and the last
    assert job.curves["validation/loss"][-1] == pytest.approx(job.result.after.loss, rel=1e-5)
    per_class = [[each.precision, each.recall, each.f1, each.rows] for each in job.result.per_class]
    np.testing.assert_allclose(per_class, np.transpose(precision_recall_fscore_support(held["target"], predicted)))
    assert job.model == bench.train(model, data, optimizer=ADAM).model


def test_a_validation_fraction_takes_rows_out_of_training(bench):
    job = bench.train(models.mlp(), models.regression(100), validation={"fraction": 0.2}, batch_size=10, epochs=2)

    assert job.progress.step == 16


def test_max_steps_ends_the_job_within_an_epoch(bench):
    job = bench.train(models.mlp(), models.regression(100), batch_size=10, max_steps=25)

    assert (job.progress.step, job.progress.steps, job.progress.epoch, job.progress.epochs) == (25, 25, 3, 3)
    assert job.curves["train/loss"][-1] == pytest.approx(np.mean(job.step_curves["train/loss"][20:]))


def test_each_shuffled_epoch_visits_every_row_once(bench):
    model, data = models.mlp(), models.regression(50)
    job = bench.train(model, data, optimizer={"kind": "sgd", "learning_rate": 0}, batch_size=1, epochs=2)

    first, second = np.reshape(job.step_curves["train/loss"], (2, 50))
    wanted = np.sort(((predict(model, data) - data["target"]) ** 2).ravel())
    np.testing.assert_allclose([np.sort(first), np.sort(second)], [wanted, wanted], rtol=1e-3, atol=1e-6)
    assert not np.allclose(first, second)


def test_the_reported_spec_repeats_the_run_and_another_seed_does_not(bench):
    model, data = models.mlp((10, 8, 3)), models.classification()
    job = bench.train(model, data, init="glorot", validation={"fraction": 0.25}, compile="auto", epochs=2)
    spec = job.spec.model_dump(mode="json", exclude={"model_id", "dataset_id"})

    assert "auto" not in str(spec)
    assert bench.train(model, data, **spec).model == job.model
    assert bench.train(model, data, **spec | {"seed": 1}).model != job.model


def test_init_starts_from_scratch(bench):
    model, data, still = models.mlp((10, 400, 1)), models.regression(), {"kind": "sgd", "learning_rate": 0}
    normal = models.initializers(bench.train(model, data, init="normal", optimizer=still, epochs=1).model)
    glorot = models.initializers(bench.train(model, data, init="glorot", optimizer=still, epochs=1).model)

    assert (normal["W0"].std(), normal["b0"].std()) == pytest.approx((1, 1), abs=0.1)
    assert np.abs(glorot["W0"]).max() == pytest.approx(np.sqrt(6 / 410), rel=0.01)
    assert not glorot["b0"].any()


def test_a_stopped_job_goes_on_to_the_same_bytes_and_curves(bench, mode):
    model, data = models.mlp(), models.regression(1000)
    model.graph.node[0].input[0] = "dropped"
    model.graph.node.insert(0, models.node("Dropout", ["X"], ["dropped"]))
    spec = {"optimizer": ADAM, "epochs": 4, "batch_size": 7, "compile": mode}
    undisturbed = bench.train(model, data, **spec)

    job = bench.train(model, data, stop_at=1, **spec)
    assert job.result is None
    assert job.progress.step % 143
    job.stop_at = None
    bench.attempt(job)

    assert job.path.read_bytes() == undisturbed.path.read_bytes()
    assert (job.curves, job.step_curves) == (undisturbed.curves, undisturbed.step_curves)


def test_a_loss_that_stops_being_finite_fails_the_job_and_keeps_its_curves(bench, mode):
    with pytest.raises(TrainingFailed, match="learning_rate") as failure:
        bench.train(models.mlp(), models.regression(), optimizer={"kind": "sgd", "learning_rate": 1e6}, compile=mode)

    *finite, last = bench.job.step_curves["train/loss"]
    assert failure.value.code == "diverged"
    assert finite
    assert np.isfinite(finite).all()
    assert not np.isfinite(last)


def test_a_worse_model_comes_with_a_warning(bench):
    data = models.regression()
    opposite = bench.dataset_id(data | {"target": -5 * data["target"]})
    job = bench.train(models.mlp(), data, optimizer=ADAM, validation={"dataset_id": opposite})

    assert not job.result.improved
    assert "got_worse" in job.warnings


def test_an_operator_that_disagrees_with_onnxruntime_fails_the_job_and_is_named(bench, monkeypatch):
    monkeypatch.setitem(registry._OPERATORS, ("", "Tanh"), {})
    registry.operator("Tanh")(lambda x: x.tanh() * 1.01)
    model = models.mlp()
    model.graph.node[2].name = "first_activation"

    with pytest.raises(TrainingFailed, match="first to differ is node 'first_activation'") as failure:
        bench.train(model, models.regression())

    assert failure.value.code == "onnxruntime_mismatch"
