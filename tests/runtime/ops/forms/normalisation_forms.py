"""Seeded random forms of the normalisations."""

from tests.runtime.ops.forms.one_node import Constant, floats
from tests.runtime.ops.forms.spatial_forms import Form


def image(rng, least_rank=3):
    return floats(2, 4, *[rng.randint(1, 4) for _ in range(rng.randint(least_rank, 5) - 2)]) + 3


def batch_norm(rng):
    x, node = image(rng, least_rank=2), {"opset": rng.choice([7, 9, 14, 15]), "epsilon": 0.01, "momentum": 0.7}
    shape = (4,)
    if node["opset"] == 7 and rng.random() < 0.5:
        shape, node["spatial"] = x.shape[1:], 0
    elif rng.random() < 0.3:
        node |= {"training_mode": 1, "n_outputs": 3} if node["opset"] >= 14 else {"n_outputs": 5}
    scale, bias, mean, deviation = (floats(*shape, seed=seed) for seed in range(4))
    statistics = [mean, deviation**2 + 0.1]
    return Form("BatchNormalization", [x, scale, bias, *rng.choice([statistics, map(Constant, statistics)])], node)


def instance_norm(rng):
    node = {"opset": rng.choice([7, 22]), "epsilon": 0.01}
    return Form("InstanceNormalization", [image(rng), floats(4), floats(4, seed=1)], node)


def group_norm(rng):
    node = {"opset": rng.choice([18, 21]), "num_groups": rng.choice([1, 2, 4]), "epsilon": 0.01}
    size = node["num_groups"] if node["opset"] == 18 else 4
    return Form("GroupNormalization", [image(rng), floats(size), floats(size, seed=1)], node)


def layer_norm(rng):
    x = image(rng, least_rank=2)
    axis = rng.randrange(-x.ndim, x.ndim)
    shape = rng.choice([x.shape[axis:], x.shape[-1:]])
    node = {"opset": rng.choice([12, 17]), "axis": axis, "epsilon": 0.01, "n_outputs": rng.randint(1, 3)}
    return Form("LayerNormalization", [x, floats(*shape), floats(*shape, seed=1)][: rng.randint(2, 3)], node)


def rms_norm(rng):
    form = layer_norm(rng)
    if rng.random() < 0.5:
        return Form("RMSNormalization", form.inputs[:2], form.node | {"opset": 23, "n_outputs": 1})
    return Form("SimplifiedLayerNormalization", form.inputs[:2], form.node | {"n_outputs": rng.randint(1, 2)})


def lp_norm(rng):
    node = {"opset": rng.choice([7, 22]), "axis": rng.randint(-2, 1), "p": rng.randint(1, 2)}
    return Form("LpNormalization", [image(rng, least_rank=2)], node)


def mean_variance_norm(rng):
    node = {"opset": rng.choice([8, 9, 13])}
    if node["opset"] == 8:
        node |= {"across_channels": rng.randint(0, 1), "normalize_variance": rng.randint(0, 1)}
    elif rng.random() < 0.7:
        node["axes"] = sorted(rng.sample(range(4), 2))
    return Form("MeanVarianceNormalization", [floats(3, 4, 5, 6)], node)


def local_response_norm(rng):
    node = {"opset": rng.choice([7, 13]), "size": rng.choice([1, 3, 5]), "alpha": 0.5, "beta": 0.6, "bias": 2.0}
    return Form("LRN", [floats(2, 6, 3, 4)], node)


FORMS = [
    batch_norm,
    instance_norm,
    group_norm,
    layer_norm,
    rms_norm,
    lp_norm,
    mean_variance_norm,
    local_response_norm,
]
