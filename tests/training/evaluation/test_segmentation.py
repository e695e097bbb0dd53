"""A segmenter's scores, and the decisions that go by them."""

import numpy as np
import onnx
import pytest
from sklearn.metrics import f1_score, jaccard_score

from tests.jobs import predict
from tests.models import initializers
from tests.segmenters import IGNORE, PIXELS, as_input, scenes, segmenter, zipped

BRIEFLY = {"optimizer": {"kind": "adam", "learning_rate": 0.02}, "epochs": 2, "batch_size": 5}


def with_weights(model, **weights):
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32(weights[tensor.name]), tensor.name))
    return model


def by_redness(slope, bias):
    """A model of one channel. Its logit is `bias`, plus about 1.4 times `slope` on an object and minus that off it."""
    kernel = np.zeros((1, 3, 3, 3))
    kernel[0, 0, 1, 1] = slope
    return with_weights(segmenter(1), W=kernel, b=[bias])


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_dice_and_iou_lead_and_are_taken_over_all_pixels(bench, channels):
    images, masks = scenes(classes=max(channels, 2), ignored=True)

    job = bench.train(segmenter(channels), zipped(images, masks), preprocess=PIXELS, **BRIEFLY)

    logits = predict(job.model, {"image": as_input(images)})
    found = logits.argmax(1) if channels > 1 else logits[:, 0] > 0
    pair = masks[masks != IGNORE], found[masks != IGNORE]
    assert [name for name, _ in job.result.after] == ["loss", "dice", "iou", "accuracy"]
    for name, oracle in {"dice": f1_score, "iou": jaccard_score}.items():
        assert job.result.after[name] == pytest.approx(oracle(*pair, average="macro" if channels > 2 else "binary"))
        assert [getattr(each, name) for each in job.result.per_class] == pytest.approx(oracle(*pair, average=None))
    assert [each.rows for each in job.result.per_class] == np.bincount(pair[0]).tolist()


def test_the_foreground_is_the_class_that_is_not_the_background(bench):
    model, data = segmenter(2, names=["cell", "background"]), zipped(*scenes(classes=2), ["background", "cell"])

    result = bench.train(model, data, preprocess=PIXELS, **BRIEFLY).result

    assert result.after["dice"] == result.per_class[0].dice != result.per_class[1].dice


@pytest.mark.parametrize("bias", [-5, 5])
def test_a_blank_or_a_full_mask_is_no_better_than_a_constant(bench, bias):
    spec = BRIEFLY | {"optimizer": {"kind": "sgd", "learning_rate": 1e-6}}

    job = bench.train(by_redness(1, bias), zipped(*scenes(classes=2)), preprocess=PIXELS, **spec)

    assert "no_better_than_constant" in job.warnings


@pytest.mark.parametrize("keep_best", [True, False])
def test_a_model_that_finds_nothing_does_not_win_by_its_lower_loss(bench, keep_best):
    model = by_redness(0.1, 0)  # right everywhere, but so unsure that a blank mask has the lower cross-entropy
    spec = {"train": ["b"], "optimizer": {"kind": "sgd", "learning_rate": 2}, "epochs": 8, "keep_best": keep_best}

    job = bench.train(
        model, zipped(*scenes(classes=2)), preprocess=PIXELS, losses=[{"kind": "binary_cross_entropy"}], **spec
    )

    assert job.curves["train/loss"][-1] < job.curves["train/loss"][0] / 2
    assert job.result.before["dice"] == 1
    assert not job.result.improved
    assert job.result.kept_original == keep_best
    assert job.result.after["dice"] == (1 if keep_best else 0)
    assert ("got_worse" in job.warnings) != keep_best


@pytest.mark.parametrize(("slope", "bias", "wins"), [(0, -1, True), (0.1, 0, False)])
def test_one_image_is_evidence_only_against_a_model_that_finds_nothing(bench, slope, bias, wins):
    validation = {"dataset_id": bench.dataset_id(zipped(*scenes(rows=1, classes=2, seed=1)))}
    spec = BRIEFLY | {"epochs": 6, "keep_best": True, "validation": validation}

    job = bench.train(by_redness(slope, bias), zipped(*scenes(classes=2)), preprocess=PIXELS, **spec)

    assert job.curves["validation/loss"][-1] < job.result.before["loss"]
    assert job.result.improved == wins


def test_old_rows_are_preserved_by_their_dice_and_not_by_their_accuracy(bench):
    old = bench.dataset_id(zipped(*scenes(rows=40, classes=2, seed=1)))
    spec = {"train": ["b"], "optimizer": {"kind": "sgd", "learning_rate": 2}, "epochs": 8}

    job = bench.train(
        by_redness(0.1, 0),
        zipped(*scenes(classes=2)),
        preprocess=PIXELS,
        losses=[{"kind": "binary_cross_entropy"}],
        preserve={"dataset_id": old, "max_drop": 0.2},
        **spec,
    )

    assert job.result.preserved.after["accuracy"] > 0.8
    assert "old_rows_got_worse" in job.warnings


def test_a_job_with_no_settings_learns_the_masks_and_its_spec_repeats_it(bench):
    model, data = segmenter(3), zipped(*scenes(rows=24))

    job = bench.train(model, data, preprocess=PIXELS)
    again = bench.train(model, data, **job.spec.model_dump(mode="json", exclude={"model_id", "dataset_id"}))

    assert job.result.improved
    assert job.result.after["dice"] > 0.95
    np.testing.assert_equal(initializers(again.model), initializers(job.model))
