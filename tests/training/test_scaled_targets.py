"""A target from 0 to 255 trains alike whichever type it is stored in, though a step reads floats where they lie."""

import numpy as np
import pytest

from tests import models


def test_floats_are_scaled_as_bytes_are(bench):
    model, data = models.mlp((10, 10, 4), "Sigmoid"), models.regression(200)
    marks = 255 * (data["X"][:, :4] > 0)
    spec = {"optimizer": {"learning_rate": 0.01}, "epochs": 3}

    jobs = [bench.train(model, data | {"target": marks.astype(kind)}, **spec) for kind in (np.float32, np.uint8)]

    assert jobs[0].result.after.loss == pytest.approx(jobs[1].result.after.loss, rel=1e-5)
