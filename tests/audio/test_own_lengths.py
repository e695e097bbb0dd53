"""Clips of different lengths. The oracle runs each clip alone, in onnxruntime or in plain torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, numpy_helper

from onnxfit.targets.frame_counts import counts_by_search
from tests.audio.sounds import AT_ITS_RATE, as_files, classifier, hums, scores, train
from tests.data.images.pictures import zipped
from tests.jobs import predict
from tests.models import initializers, model_of, node, random, value

CLIPS = hums()
DATA = zipped(as_files(CLIPS))
LABELS = torch.tensor([int(name[0]) for name in CLIPS])


def loss_alone(model, inputs):
    logits = np.concatenate([predict(model, inputs(samples)) for samples in CLIPS.values()])
    return float(F.cross_entropy(torch.tensor(logits), LABELS))


@pytest.mark.parametrize("shape", [("N", "T"), (1, "T"), ("T",), ("N", 1, "T"), ("N", "T", 1)], ids=str)
def test_a_score_is_that_of_each_clip_alone_at_any_batch_size(bench, shape):
    model, sizes = classifier(shape), [-1 if size == "T" else 1 for size in shape]
    wanted = loss_alone(model, lambda samples: {"audio": samples.reshape(sizes)})

    for size in (1, 5, 32):
        assert scores(bench, model, DATA, batch_size=size)["loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("options", [{"batch_size": 12}, {"batch_size": 4, "accumulation": 3}])
def test_a_job_with_a_rate_equals_plain_torch_on_each_clip_alone(bench, options):
    weights = {name: torch.tensor(values) for name, values in initializers(classifier()).items()}
    trained = [weights[name].requires_grad_() for name in ("bank", "bias", "W", "b")]
    optimizer = torch.optim.SGD(trained, lr=0.01)
    for _ in range(3):
        bands = [F.conv1d(torch.tensor(clip)[None], *trained[:2], stride=20) for clip in CLIPS.values()]
        logits = torch.stack([each.square().mean(1) for each in bands]) @ weights["W"] + weights["b"]
        optimizer.zero_grad()
        F.cross_entropy(logits, LABELS).backward()
        optimizer.step()

    job = train(bench, classifier(), DATA, optimizer={"kind": "sgd", "learning_rate": 0.01}, epochs=3, **options)

    for name, values in initializers(job.model).items():
        np.testing.assert_allclose(values, weights[name].detach(), atol=1e-5)


def test_a_default_job_learns_and_its_model_remembers_the_rate(bench):
    job = train(bench, classifier(), zipped(as_files(hums(40))), batch_size=8)
    again = bench.check(job.model, DATA).spec

    assert scores(bench, job.model, DATA)["accuracy"] == 1
    assert again.preprocess["audio"].rate == job.spec.preprocess["audio"].rate == 8000


def test_a_stopped_job_goes_on_to_the_same_weights(bench):
    spec = {"optimizer": {"learning_rate": 0.01}, "epochs": 30, "batch_size": 5}
    stopped = train(bench, classifier(), DATA, stop_at=2, **spec)
    assert stopped.result is None
    stopped.stop_at = None

    assert bench.attempt(stopped).path.read_bytes() == train(bench, classifier(), DATA, **spec).path.read_bytes()


def with_mask_length_and_rate():
    """It sums the real samples' squares, divides by their number, and scales by the rate."""
    nodes = [
        node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
        node("Add", ["audio", "shift"], ["shifted"]),
        node("Mul", ["shifted", "mask"], ["real"]),
        node("ReduceSumSquare", ["real"], ["sum"], axes=[1]),
        node("Mul", ["lengths", "sr"], ["product"]),
        node("Cast", ["product"], ["count"], to=TensorProto.FLOAT),
        node("Unsqueeze", ["count", "one"], ["counts"]),
        node("Div", ["sum", "counts"], ["energy"]),
        node("MatMul", ["energy", "W"], ["logits"]),
    ]
    whole = {"attention_mask": ["N", "T"], "lengths": ["N"], "sr": []}
    inputs = [*(value(name, shape, TensorProto.INT64) for name, shape in whole.items()), value("audio", ["N", "T"])]
    stored = {"shift": np.float32(1), "one": [1], "W": random(0, 1, 2, scale=8000)}
    return model_of(nodes, inputs, {"logits": ["N", 2]}, stored)


@pytest.mark.parametrize("length", [None, 700])
def test_inputs_for_the_mask_the_lengths_and_the_rate_are_fed(bench, length):
    def inputs(samples):
        mask = np.ones((1, len(samples)), np.int64)
        return {"audio": samples[None], "attention_mask": mask, "lengths": mask.sum(1), "sr": np.int64(8000)}

    model, preprocess = with_mask_length_and_rate(), {"audio": AT_ITS_RATE["audio"] | {"length": length}}
    job = train(bench, model, DATA, preprocess=preprocess, optimizer={"learning_rate": 1}, epochs=1, validation=None)

    assert job.result.before.loss == pytest.approx(loss_alone(model, inputs), rel=1e-5)


def test_a_clip_that_is_too_short_for_the_model_is_padded_to_the_least_that_it_takes(bench):
    clips = {"0/a.wav": random(0, 25, scale=0.2), "1/b.wav": random(1, 90, scale=0.2)}
    logits = np.concatenate(
        [
            predict(classifier(), {"audio": [np.pad(clips["0/a.wav"], (0, 15))]}),
            predict(classifier(), {"audio": [clips["1/b.wav"]]}),
        ]
    )
    wanted = float(F.cross_entropy(torch.tensor(logits), torch.tensor([0, 1])))

    assert scores(bench, classifier(), zipped(as_files(clips)))["loss"] == pytest.approx(wanted, rel=1e-5)


def test_rows_keep_their_lengths_when_others_are_dropped_or_lie_in_a_validation_dataset(bench):
    table = "file,label,who\n0/000.wav,,x\n" + "".join(f"{name},{name[0]},x\n" for name in CLIPS)
    with_a_gap = zipped(as_files(CLIPS) | {"t.csv": table})
    wanted = loss_alone(classifier(), lambda samples: {"audio": samples[None]})
    validation = {"dataset_id": bench.dataset_id(DATA)}
    job = train(bench, classifier(), zipped(as_files(hums(8, 90, 150))), validation=validation, epochs=1)

    assert scores(bench, classifier(), with_a_gap, missing="drop")["loss"] == pytest.approx(wanted, rel=1e-5)
    assert job.result.before.loss == pytest.approx(wanted, rel=1e-5)


def test_a_step_is_compiled_only_for_clips_of_one_length(bench):
    spec = {"optimizer": {"learning_rate": 0.01}, "epochs": 2, "batch_size": 4, "compile": "on"}
    fixed = {"audio": AT_ITS_RATE["audio"] | {"length": 400}}

    assert train(bench, classifier(), DATA, preprocess=fixed, **spec).progress.compiled
    assert "each clip runs at its own length" in train(bench, classifier(), DATA, **spec).warnings["not_compiled"]


def test_frames_that_follow_no_rule_are_counted_with_few_runs():
    lengths, runs = np.random.default_rng(0).integers(1, 10_000, 2000), set()

    def count(length):
        runs.add(length)
        return int(np.log2(length))

    assert counts_by_search(count, lengths).tolist() == np.log2(lengths).astype(int).tolist()
    assert len(runs) < 100


def with_batch_norm():
    model = classifier()
    stored = {"scale": np.ones(4, "f"), "shift": np.zeros(4, "f"), "average": np.zeros(4, "f"), "var": np.ones(4, "f")}
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in stored.items())
    model.graph.node[1].output[0] = "raw"
    model.graph.node.insert(2, node("BatchNormalization", ["raw", *stored], ["bands"], momentum=0.5))
    return model


def test_moving_statistics_are_those_of_looped_clips_and_a_given_rate_keeps_them_fixed(bench):
    start, longest = initializers(with_batch_norm()), max(map(len, CLIPS.values()))
    looped = torch.tensor(np.stack([np.resize(samples, longest) for samples in CLIPS.values()]))[:, None]
    bands = F.conv1d(looped, torch.tensor(start["bank"]), torch.tensor(start["bias"]), stride=20)
    spec = {"optimizer": {"learning_rate": 1e-9}, "epochs": 1, "validation": None}

    moved = train(bench, with_batch_norm(), DATA, batch_norm="update", **spec)

    np.testing.assert_allclose(initializers(moved.model)["var"], (1 + bands.var((0, 2))) / 2, rtol=1e-3)
    assert train(bench, with_batch_norm(), DATA, **spec).spec.batch_norm == "fixed"


def test_a_few_clips_get_enough_steps_where_trials_end_too_soon_to_tell(bench, monkeypatch):
    monkeypatch.setattr("onnxfit.training.trials.budget._FREE_SECONDS", 0.01)
    monkeypatch.setattr("onnxfit.training.trials.search._RateSearch._wants_longer", lambda *_: True)
    job = train(bench, classifier(("N", 400)), zipped(as_files(hums())), batch_size=4, validation={"fraction": 0.33})

    assert job.progress.step >= 200


def test_a_last_layer_on_padded_clips_takes_gradient_steps_unless_the_solver_is_asked_for(bench):
    spec = {"preprocess": AT_ITS_RATE, "train": ["W", "b"]}
    model = classifier(("N", 2000))

    assert bench.check(model, DATA, **spec).spec.optimizer.kind == "adam"
    assert bench.check(model, DATA, optimizer={"kind": "lbfgs"}, **spec).spec.optimizer.kind == "lbfgs"
