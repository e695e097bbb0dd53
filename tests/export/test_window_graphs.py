"""The loss graph of a job on windows takes each target's steps under its own name."""

import numpy as np
import pytest

from tests.export.running import runner
from tests.jobs import predict
from tests.series import BY_SHOP, by_hand, csv, linear, sales, with_each_steps_output


@pytest.mark.slow
def test_several_targets_are_laid_out_as_the_output_is(bench, export):
    model, windows = linear({"past": [6, 3]}, [4, 2]), by_hand(sales(), ["price", "sales", "size"], 10)
    spec = bench.check(model, csv(sales()), window=BY_SHOP, target=["price", "sales"]).spec
    past, following = {"past": windows[:, :6]}, windows[:, 6:, :2].astype(np.float64)

    found = runner(export(spec, "loss.onnx"))(past | {"price": following[..., 0], "sales": following[..., 1]})

    assert found["loss"] == pytest.approx(np.mean((predict(model, past) - following) ** 2), rel=1e-5)


@pytest.mark.slow
def test_the_loss_of_an_output_for_each_step_is_on_the_last(bench, export):
    model, windows = with_each_steps_output(6, 1), by_hand(sales(), ["price", "sales", "size"], 7)
    spec = bench.check(model, csv(sales()), window=BY_SHOP, target="sales").spec
    past, following = {"past": windows[:, :6]}, windows[:, 6, 1].astype(np.float64)

    found = runner(export(spec, "loss.onnx"))(past | {"sales": following})

    assert found["loss"] == pytest.approx(np.mean((predict(model, past)[:, -1, 0] - following) ** 2), rel=1e-5)
