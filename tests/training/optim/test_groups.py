"""What the optimizers' fused kernels leave to their caller: types, layouts and missing gradients."""

from types import SimpleNamespace

import pytest
import torch
from pydantic import TypeAdapter

from onnxfit import spec
from onnxfit.training.optim.groups import WeightGroup

CLASSES = {
    "sgd": torch.optim.SGD,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}
OPTIONS = {"sgd": {"momentum": 0.9}, "adagrad": {"lr_decay": 0.5}}


@pytest.mark.parametrize("kind", CLASSES)
def test_updates_are_torch_s_whatever_the_type_and_layout_and_with_gradients_missing(kind):
    torch.manual_seed(0)
    weights = {"rows": torch.randn(3, 5), "columns": torch.randn(3, 5).t(), "double": torch.randn(4, 2).double()}
    twins = {name: each.clone().requires_grad_() for name, each in weights.items()}
    options = OPTIONS.get(kind, {})
    plan = SimpleNamespace(
        weights=list(weights),
        sparse=[],
        optimizer=TypeAdapter(spec.Optimizer).validate_python({"kind": kind, "learning_rate": 0.1} | options),
        penalty=spec.Penalty(),
        schedule=spec.JobSpec(model_id="model", dataset_id="data").schedule,
    )
    group, oracle = WeightGroup(plan, weights, 4), CLASSES[kind](twins.values(), 0.1, **options)

    for step, missing in enumerate(["rows", None, "double", None], 1):
        gradients = {name: torch.randn(each.shape, dtype=each.dtype) for name, each in weights.items()}
        gradients["rows"] = gradients["rows"].t().contiguous().t()
        gradients.pop(missing, None)
        for name, twin in twins.items():
            twin.grad = gradients.get(name)
        oracle.step()
        group.step(gradients, 0.1, step)

    torch.testing.assert_close(weights, twins)
