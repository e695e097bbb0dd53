"""Stored jobs repeat their splits, orders and augmentations by these numbers, so no release may change them."""

import numpy as np

from onnxfit.random_streams import Stream, generator, row_generator


def test_streams_draw_what_the_first_release_drew():
    assert generator(5, Stream.EPOCH_ORDER, 2).random() == np.random.default_rng([5, 0, 2]).random()
    assert generator(5, Stream.VALIDATION_SPLIT).random() == np.random.default_rng([5, 1]).random()
    assert row_generator(seed=5, epoch=2, row=9).random() == np.random.default_rng([0x696D67, 9, 5, 2]).random()
