"""Jobs on data in which most images show nothing."""

import numpy as np
import pytest
import torch
from torch import nn

from onnxfit.errors import InvalidSpec
from onnxfit.planning.planner import make_plan
from onnxfit.training.rare_objects import Oversampler, sample_with_objects
from tests import models, segmenters
from tests.detectors import networks
from tests.detectors.scenes import PIXELS, as_yolo, scenes
from tests.jobs import predict

SIZE = 32


def scratched(count, every, seed=0):
    """Noisy images, of which every so many has a faint scratch, and their masks."""
    random = np.random.default_rng(seed)
    masks = np.zeros((count, SIZE, SIZE), np.uint8)
    for mask in masks[::every]:
        top, left = random.integers(2, 20, 2)
        height, width = random.permutation([2, 10])
        mask[top : top + height, left : left + width] = 1
    images = random.normal(120, 18, (*masks.shape, 3)) - 30 * masks[..., None]
    return images.clip(0, 255).astype(np.uint8), masks


def segmenter():
    torch.manual_seed(0)
    first, second, last = (nn.Conv2d(*channels, 3, padding=1) for channels in ((3, 12), (12, 12), (12, 1)))
    return segmenters.exported(nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last, nn.Sigmoid()), SIZE)


def with_masks(count, every):
    images, masks = scratched(count, every)
    masks[:, 0] = segmenters.IGNORE  # which is no object
    return segmenter(), segmenters.zipped(images, masks), segmenters.PIXELS


def with_boxes(count, every):
    objects = [[] if row % every else [("red", 2, 2, 20, 20)] for row in range(count)]
    return networks.Points().exported(), as_yolo(train=(scenes(count)[0], objects)), PIXELS


def all_rows(bench, model, data, pixels):
    checked = bench.check(model, data, preprocess=pixels, validation=None)
    return make_plan(checked.spec, bench.files | checked.prepared, bench.scratch()).train


@pytest.mark.slow
def test_job_with_no_settings_finds_rare_scratches(bench):
    data, (images, masks) = segmenters.zipped(*scratched(400, every=16)), scratched(100, every=16, seed=1)

    def dice(**spec):
        job = bench.train(segmenter(), data, preprocess=segmenters.PIXELS, **spec)
        assert "backed_off" not in job.warnings
        found = predict(job.model, {"image": segmenters.as_input(images)})[:, 0] > 0.5
        return 2 * (found * masks).sum() / (found.sum() + masks.sum())

    assert dice() > max(0.6, dice(oversample=False))


@pytest.mark.parametrize("kind", [with_masks, with_boxes])
@pytest.mark.parametrize(("every", "with_objects"), [(1, 90), (3, 30), (10, 30), (90, 16)])
def test_images_with_objects_make_up_a_third_of_an_epoch_with_at_most_16_copies(bench, kind, every, with_objects):
    train = all_rows(bench, *kind(90, every))
    epochs = [Oversampler(train, seed=0).oversample(train.rows, epoch) for epoch in range(1, 13)]
    assert {(len(rows), np.count_nonzero(rows % every == 0)) for rows in epochs} == {(90, with_objects)}
    assert set(np.concatenate(epochs)) == set(range(90))
    np.testing.assert_array_equal(Oversampler(train, seed=0).oversample(train.rows, 5), epochs[4])


@pytest.mark.parametrize("kind", [with_masks, with_boxes])
def test_the_check_for_a_collapse_gets_images_that_show_an_object(bench, kind):
    train = all_rows(bench, *kind(90, every=10))
    assert (sample_with_objects(train, 8, seed=0).rows % 10).tolist() == [0] * 8


def test_oversampling_is_only_for_boxes_and_masks_and_a_given_rate_leaves_it_off(bench):
    model, data, pixels = with_masks(12, every=6)
    assert bench.check(model, data, preprocess=pixels, optimizer={"learning_rate": 0.01}).spec.oversample is False
    with pytest.raises(InvalidSpec, match="boxes or masks"):
        bench.check(models.mlp((10, 1)), models.regression(32), oversample=True)
