"""The exported loss of a streaming model carries the state as its job does."""

import pytest
import torch

from onnxfit.export.refusal import NotExportable
from tests.export.running import assert_close, runner
from tests.streaming import networks

DATA = networks.sequences(steps=4)
SPEC = {"optimizer": {"kind": "sgd", "learning_rate": 0.1}, "unroll": 2}


def in_torch():
    weights = {name: torch.tensor(values, requires_grad=True) for name, values in networks.WEIGHTS.items()}
    loss = torch.nn.functional.mse_loss(networks.in_torch(weights, DATA["x"], 2), torch.tensor(DATA["target"]))
    loss.backward()
    return {"loss": loss} | {f"{name}_grad": each.grad for name, each in weights.items()}


@pytest.mark.slow
def test_the_gradients_through_a_call_for_each_step_are_torchs(bench, export):
    spec, expected = bench.check(networks.cell("batch"), DATA, **SPEC).spec, in_torch()

    found = runner(export(spec, "gradient.onnx"))(DATA | {"x": DATA["x"][:, :, None]})

    assert_close({name: found[name] for name in expected}, expected)


@pytest.mark.slow
def test_rows_that_are_cut_into_segments_have_a_loss_graph_only(bench, export):
    spec = bench.check(networks.time_first(), DATA, **SPEC).spec

    assert_close(runner(export(spec, "loss.onnx"))(DATA), {"loss": in_torch()["loss"]})
    with pytest.raises(NotExportable, match="`unroll`"):
        export(spec, "gradient.onnx")
