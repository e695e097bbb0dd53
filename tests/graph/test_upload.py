import io
import pickle
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxfit.errors import InvalidModel, OnnxfitError
from onnxfit.graph import files
from tests import models
from tests.jobs import predict, without_numbers


def saved_with_side_file(model, folder):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return folder / "m.onnx"


def test_a_model_is_described(bench):
    described = bench.inspect(models.mlp((4, 3))).description

    assert [(each.name, each.dtype, each.shape) for each in described.inputs] == [("X", "float32", ["N", 4])]
    assert [(each.name, each.shape, each.aliases) for each in described.weights] == [
        ("W0", [4, 3], ["layers.0.MatMul"]),
        ("b0", [3], ["layers.0.Add"]),
    ]
    assert (described.opsets, described.trainable, described.problems) == ({"ai.onnx": 17}, True, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"just some words", "not an ONNX model"),
        (models.mlp().SerializeToString()[:300], "cut short"),
        (pickle.dumps([1]), "pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04 and no more", "zip"),
    ],
)
def test_a_file_that_is_no_model_is_refused_with_the_cause(bench, content, cause):
    with pytest.raises(InvalidModel, match=cause):
        bench.inspect(content)


def test_an_ort_file_is_named_with_the_fix(bench, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(models.mlp().SerializeToString(), options)

    with pytest.raises(InvalidModel, match=r"`\.ort` format.*Upload the `\.onnx` file"):
        bench.inspect((tmp_path / "model.ort").read_bytes())


def test_a_graph_that_reads_a_value_nobody_makes_is_refused(bench):
    model = models.mlp()
    model.graph.node[0].input[0] = "nowhere"

    with pytest.raises(InvalidModel, match="nowhere"):
        bench.inspect(model)


def test_damaged_files_are_described_or_refused_but_never_crash(bench):
    content, random, refused = models.mlp((3, 2, 2), "Softmax").SerializeToString(), np.random.default_rng(0), 0
    for _ in range(300):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(len(content), size=2)] = random.integers(256, size=2)
        try:
            bench.inspect(damaged.tobytes()).description.model_dump_json()
        except OnnxfitError:
            refused += 1
    assert 100 < refused < 300


def test_nodes_out_of_order_train_and_stay_in_their_order(bench):
    model = models.mlp()
    model.graph.node.reverse()
    job = bench.train(model, models.regression(), epochs=2)

    assert job.result.improved
    assert without_numbers(job.model) == without_numbers(model)


def test_a_side_file_comes_back_inside_the_model(bench, tmp_path):
    model, data = models.mlp(), models.regression()
    job = bench.train(saved_with_side_file(model, tmp_path), data, epochs=2)

    in_one_file = bench.train(model, data, epochs=2)
    assert job.result.improved
    np.testing.assert_equal(models.initializers(job.model), models.initializers(in_one_file.model))


def test_a_missing_or_short_side_file_is_named(bench, tmp_path):
    path = saved_with_side_file(models.mlp(), tmp_path)
    with pytest.raises(InvalidModel, match=r"'m\.data'.*external_data"):
        bench.inspect(path, {})

    (tmp_path / "m.data").write_bytes(bytes(100))
    with pytest.raises(InvalidModel, match="cut short"):
        bench.inspect(path)


def test_a_side_file_is_never_looked_for_on_disk(bench, tmp_path):
    model = onnx.load(saved_with_side_file(models.mlp(), tmp_path), load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = str(tmp_path / "m.data")

    with pytest.raises(InvalidModel, match="external_data"):
        bench.inspect(model)


def test_a_model_too_large_for_one_file_comes_back_as_a_zip_that_uploads_again(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_PROTO", 10_000)
    model, data = models.mlp((10, 600, 1)), models.regression()
    job = bench.train(saved_with_side_file(model, tmp_path), data, validation=None)

    zipfile.ZipFile(io.BytesIO(job.path.read_bytes())).extractall(tmp_path / "result")
    retrained = onnx.load(tmp_path / "result" / "model.onnx")
    assert job.result.after.loss == pytest.approx(np.mean((predict(retrained, data) - data["target"]) ** 2), rel=1e-4)
    assert not np.array_equal(models.initializers(retrained)["W0"], models.initializers(model)["W0"])
    assert bench.train(job.path, data, validation=None).result.before == job.result.after
