"""Whole jobs on images."""

import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from PIL import Image

from onnxfit.errors import InvalidSpec
from tests import models
from tests.data.images.pictures import UNIT, classifier, tinted, zipped
from tests.jobs import predict
from tests.service import environment

FILES = tinted()
QUICK = {"optimizer": {"learning_rate": 0.01}, "epochs": 4, "batch_size": 5}
VARIED = {"image": {"kind": "image", "preset": "imagenet", "flip": "horizontal", "random_crop": True}}


def with_table(header, cells):
    rows = [f"{name},{cells(row)}" for row, name in enumerate(FILES)]
    return zipped(FILES | {"table.csv": "\n".join([header, *rows])})


def test_images_train_to_the_same_weights_as_the_arrays_that_pillow_makes_of_them(bench):
    names = sorted(FILES)
    small = [Image.open(io.BytesIO(FILES[name])).resize((8, 8), Image.Resampling.BILINEAR) for name in names]
    pixels = np.stack(small).transpose(0, 3, 1, 2).astype(np.float32) * np.float32(1 / 255)
    arrays = {"pixels": pixels, "label": np.array([name.split("/")[0] for name in names])}
    job = bench.train(classifier(), zipped(FILES), preprocess=UNIT, **QUICK)

    np.testing.assert_equal(
        *(models.initializers(each.model) for each in (job, bench.train(classifier(), arrays, **QUICK)))
    )
    assert (np.array(job.spec.classes)[predict(job.model, arrays).argmax(1)] == arrays["label"]).all()


def test_an_interrupted_job_with_augmentation_gives_the_same_bytes(bench):
    spec = QUICK | {"preprocess": VARIED, "validation": {"fraction": 0.25}, "head": {}, "batch_size": 2}
    undisturbed = bench.train(classifier(outputs=5), zipped(FILES), **spec)
    job = bench.train(classifier(outputs=5), zipped(FILES), stop_at=1, **spec)
    assert job.result is None
    job.stop_at = None
    assert bench.attempt(job).path.read_bytes() == undisturbed.path.read_bytes()

    spec["preprocess"] = {"image": {"kind": "image", "preset": "imagenet"}}
    assert bench.train(classifier(outputs=5), zipped(FILES), **spec).curves != job.curves


def test_the_next_retraining_prepares_images_alike_but_for_augmentation_whatever_the_columns_name(bench):
    validation = {"dataset_id": bench.dataset_id(zipped(tinted(6)))}
    job = bench.train(classifier(), zipped(FILES), preprocess=VARIED, validation=validation, **QUICK)
    again = bench.check(job.model, with_table("file,label", lambda row: ("red", "blue")[row % 2])).spec

    steady = job.spec.preprocess["image"].model_copy(update={"preset": None, "flip": None, "random_crop": False})
    assert again.preprocess == {"file": steady}
    assert job.curves["validation/accuracy"][-1] == 1
    with pytest.raises(InvalidSpec, match="is scaled"):
        bench.check(job.model, zipped(FILES), preprocess={"image": {"kind": "image", "channels": "bgr"}})


def test_a_job_feeds_a_pixel_mask_in_training_in_validation_and_in_the_next_retraining(bench):
    model = classifier()
    model.graph.input.append(models.value("pixel_mask", ["N", 8, 8], TensorProto.INT64))
    model.graph.initializer.append(numpy_helper.from_array(np.array([1]), "axis"))
    masking = [
        models.node("Cast", ["pixel_mask"], ["real"], to=TensorProto.FLOAT),
        models.node("Unsqueeze", ["real", "axis"], ["plane"]),
        models.node("Mul", ["pixels", "plane"], ["masked"]),
    ]
    model.graph.node[0].input[0] = "masked"
    for place, node in enumerate(masking):
        model.graph.node.insert(place, node)
    entry = UNIT["image"] | {"random_scale": [0.5, 1.2], "random_shift": 0.1, "brightness": 0.1}
    spec = QUICK | {"preprocess": {"*": entry}, "validation": {"dataset_id": bench.dataset_id(zipped(tinted(6)))}}

    job = bench.train(model, zipped(FILES), **spec)
    interrupted = bench.train(model, zipped(FILES), stop_at=1, **spec)
    interrupted.stop_at = None

    assert job.curves["validation/accuracy"][-1] == 1
    assert bench.attempt(interrupted).path.read_bytes() == job.path.read_bytes()
    assert bench.check(job.model, zipped(FILES)).spec.inputs == {"pixels": "image", "pixel_mask": "pixel_mask"}


def test_labels_in_a_table_beside_the_images_keep_their_spelling(bench):
    data = with_table("image,label", lambda row: ("yes", "no", "no", "")[row % 4])

    job = bench.train(classifier(), data, preprocess=UNIT, classes=["yes", "no"], missing="drop", **QUICK)

    assert [(each.name, each.rows) for each in job.result.per_class] == [("yes", 6), ("no", 12)]


def test_a_row_without_an_image_is_refused_or_dropped(bench):
    data = zipped(FILES | {"table.csv": "image,y\nred/000.png,0\n,1\nblue/001.png,1\n"})
    with pytest.raises(InvalidSpec, match="'image', row 2"):
        bench.check(classifier(), data, preprocess=UNIT)
    assert "rows_dropped" in bench.train(classifier(), data, preprocess=UNIT, missing="drop", **QUICK).warnings


def test_augmentation_takes_labels_or_one_number_but_no_positions(bench):
    data = with_table("image,left,top,is_red,is_big", lambda row: f"{row / 30},{row / 40},{row % 2},{row // 12}")
    spec = {"preprocess": VARIED, "inputs": {"pixels": "image"}}
    bench.check(classifier(outputs=1), data, target="left", **spec)
    bench.check(classifier(), data, target=["is_red", "is_big"], **spec)
    with pytest.raises(InvalidSpec, match="'left', 'top' may hold positions"):
        bench.check(classifier(), data, target=["left", "top"], **spec)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({}, "does not say how its input 'pixels' is scaled"),
        ({"preprocess": {"photo": UNIT["image"]}}, "'photo', which the dataset lacks"),
        ({"preprocess": UNIT | {"label": UNIT["image"]}}, "'label' for images, but it holds no image files"),
        ({"preprocess": UNIT, "ignore": ["image"]}, "both `preprocess` and `ignore`"),
        ({"target": "image"}, "can only be an input"),
    ],
)
def test_preprocess_must_match_the_columns(bench, spec, words):
    with pytest.raises(InvalidSpec, match=words):
        bench.check(classifier(), zipped(FILES), **spec)


@pytest.mark.slow
def test_the_example_fine_tunes_a_resnet_from_a_zip(service, tmp_path):
    (tmp_path / "images.zip").write_bytes(zipped(tinted(320)))
    example = Path(__file__).parents[3] / "examples" / "image_folders.py"
    command = [sys.executable, example, "images.zip", "--size", "32"]
    variables = environment(url=service.url) | {"no_proxy": "127.0.0.1"}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=1200)

    assert done.returncode == 0, done.stderr
    assert float(re.search(r"validation accuracy  (\S+)", done.stdout)[1]) >= 0.9
    assert (tmp_path / "resnet18.retrained.onnx").exists()
