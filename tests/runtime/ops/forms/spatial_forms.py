"""Seeded random forms of the convolutions, pools, pads, resizes and samplers."""

import math
import random
from dataclasses import dataclass

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.runtime.ops.forms.one_node import Constant, assert_same, floats, ints, one_node, run_onnxfit, run_onnxruntime

TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


@dataclass
class Form:
    op_type: str
    inputs: list
    node: dict  # the opset, the number of outputs and the attributes

    def build(self):
        return one_node(self.op_type, self.inputs, **self.node)


def run_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def sweep(draw, count, *, judge=run_onnxruntime, **choices):
    """Compares `count` forms with the judge. A failure names the form."""
    for seed in range(count):
        form = draw(random.Random(seed), **choices)
        model, feeds = form.build()
        try:
            assert_same(run_onnxfit(model, feeds), judge(model, feeds), atol=1e-4)
        except Exception as error:
            error.add_note(f"seed {seed}: {form.op_type} on {form.inputs[0].shape} with {form.node}")
            raise


def window(rng, rank, *, dilated=True, auto_pad="NOTSET"):
    """The lengths of an image, and attributes for a window that fits in it."""
    kernel = [rng.randint(1, 4) for _ in range(rank)]
    node = {"kernel_shape": kernel, "strides": [rng.randint(1, 3) for _ in kernel]}
    if dilated and rng.random() < 0.4:
        node["dilations"] = [rng.randint(1, 2) for _ in kernel]
    if auto_pad == "NOTSET":
        before = [rng.randrange(size) for size in kernel]
        node["pads"] = before + rng.choice([before, [rng.randrange(size) for size in kernel]])
    else:
        node["auto_pad"] = auto_pad
    return [rng.randint(7, 10) for _ in kernel], node


def any_auto_pad(rng):
    return rng.choice(["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])


def extents(node):
    dilations = node.get("dilations", [1] * len(node["kernel_shape"]))
    return (np.array(node["kernel_shape"]) - 1) * dilations + 1


def places(lengths, node):
    room = lengths + np.reshape(node["pads"], (2, -1)).sum(axis=0) - extents(node)
    return (room // node["strides"] + 1).tolist()


def conv(rng):
    auto_pad, group = any_auto_pad(rng), rng.choice([1, 2, 4])
    lengths, node = window(rng, rng.randint(1, 3), dilated="SAME" not in auto_pad, auto_pad=auto_pad)
    inputs = [floats(2, 4, *lengths), floats(8, 4 // group, *node["kernel_shape"]), floats(8)]
    return Form("Conv", inputs[: rng.randint(2, 3)], node | {"group": group, "opset": rng.choice([7, 11, 22])})


def conv_transpose(rng):
    group = rng.choice([1, 2])
    lengths, node = window(rng, rng.randint(1, 3), auto_pad=any_auto_pad(rng))
    if rng.random() < 0.5:
        node["output_padding"] = [rng.randrange(stride) for stride in node["strides"]]
    if rng.random() < 0.4:
        whole = (np.array(lengths) - 1) * node["strides"] + extents(node)
        node["output_shape"] = (whole + np.array([rng.randrange(-3, stride) for stride in node["strides"]])).tolist()
    inputs = [floats(2, 4, *lengths), floats(4, 3, *node["kernel_shape"]), floats(3 * group)]
    return Form("ConvTranspose", inputs[: rng.randint(2, 3)], node | {"group": group, "opset": rng.choice([7, 11, 22])})


def deform_conv(rng, rank=2):
    lengths, node = window(rng, rank)
    taps, output = math.prod(node["kernel_shape"]), places(lengths, node)
    group, offset_group = rng.choice([1, 2]), rng.choice([1, 2])
    inputs = [
        floats(2, 4, *lengths),
        floats(6, 4 // group, *node["kernel_shape"]),
        floats(2, offset_group * taps * rank, *output),
        floats(6),
        floats(2, offset_group * taps, *output),
    ]
    return Form(
        "DeformConv", inputs[: rng.randint(3, 5)], node | {"group": group, "offset_group": offset_group, "opset": 19}
    )


def col2im(rng, ranks=(1, 2, 3)):
    lengths, node = window(rng, rng.choice(ranks))
    count, block = math.prod(places(lengths, node)), node.pop("kernel_shape")
    return Form("Col2Im", [floats(2, 2 * math.prod(block), count), ints(*lengths), ints(*block)], node | {"opset": 18})


def pool(rng, op_type, opset, *, dilated, rounds):
    lengths, node = window(rng, rng.randint(1, 3), dilated=dilated, auto_pad=any_auto_pad(rng))
    if "SAME" in node.get("auto_pad", ""):  # most kernels of onnxruntime refuse SAME with gaps between the windows
        node["strides"] = np.minimum(node["strides"], node["kernel_shape"]).tolist()
    if rounds:
        node["ceil_mode"] = rng.randint(0, 1)
    return Form(op_type, [floats(2, 3, *lengths)], node | {"opset": opset})


def max_pool(rng):
    opset = rng.choice([7, 8, 10, 12, 22])
    form = pool(rng, "MaxPool", opset, dilated=opset >= 10, rounds=opset >= 10)
    if opset >= 8 and rng.random() < 0.5:
        form.node |= {"n_outputs": 2, "storage_order": rng.randint(0, 1)}
    return form


def average_pool(rng):
    opset = rng.choice([7, 10, 11, 19, 22])
    form = pool(rng, "AveragePool", opset, dilated=opset >= 19, rounds=opset >= 10)
    form.node["count_include_pad"] = rng.randint(0, 1)
    return form


def lp_pool(rng):
    opset = rng.choice([7, 11, 18, 22])
    form = pool(rng, "LpPool", opset, dilated=opset >= 18, rounds=opset >= 18)
    form.node["p"] = rng.randint(1, 3)
    return form


def global_pool(rng):
    x = floats(2, 3, *[rng.randint(1, 5) for _ in range(rng.randint(1, 3))])
    op_type, node = rng.choice([("GlobalAveragePool", {}), ("GlobalMaxPool", {}), ("GlobalLpPool", {"p": 3})])
    return Form(op_type, [x], node | {"opset": 11})


def max_unpool(rng):
    lengths = [rng.randint(2, 4) for _ in range(rng.randint(1, 3))]
    x, rank = floats(2, 3, *lengths), len(lengths)
    indices = np.array(rng.sample(range(x.size * 2**rank), x.size)).reshape(x.shape)
    larger = ints(2, 3, *[2 * length + 1 for length in lengths])
    node = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1] * rank + [0] * rank}
    return Form("MaxUnpool", [x, indices, larger][: rng.randint(2, 3)], node | {"opset": rng.choice([9, 11, 22])})


def boxes(rng):
    """Some reach far beyond a 7 by 9 image, and some are inside out."""
    ranges = [(-8, 8), (-30, 8), (3, 50), (3, 12)]
    return np.float32([[rng.uniform(*limits) for limits in ranges] for _ in range(4)])


def roi_align(rng):
    node = {"opset": rng.choice([10, 16]), "spatial_scale": rng.choice([1.0, 0.5])}
    node |= {"output_height": rng.randint(1, 4), "output_width": rng.randint(1, 3)}
    node["mode"], node["sampling_ratio"] = rng.choice([("avg", 0), ("avg", 2), ("avg", 3), ("max", 1), ("max", 2)])
    if node["opset"] == 16:
        node["coordinate_transformation_mode"] = rng.choice(["half_pixel", "output_half_pixel"])
    return Form("RoiAlign", [floats(2, 3, 7, 9), Constant(boxes(rng)), ints(0, 1, 1, 0)], node)


def max_roi_pool(rng):
    rois = np.column_stack([np.float32([0, 1, 1, 0]), boxes(rng).round()])
    node = {"opset": 11, "pooled_shape": [rng.randint(1, 7), 3], "spatial_scale": rng.choice([1.0, 0.5])}
    return Form("MaxRoiPool", [floats(2, 3, 7, 9), Constant(rois)], node)


def pad(rng):
    x, opset = floats(*[rng.randint(5, 6) for _ in range(rng.randint(1, 4))]), rng.choice([7, 11, 18, 19])
    mode = rng.choice(["constant", "edge", "reflect", "wrap"][: 4 if opset >= 19 else 3])
    amounts = [0, 0, 0, 1, 2, -1] if mode == "reflect" else [0, 0, 0, 1, 2, -1, 7]
    axes = rng.sample(range(-x.ndim, 0), rng.randint(1, x.ndim)) if opset >= 18 else range(x.ndim)
    pads = [rng.choice(amounts) for _ in range(2 * len(axes))]
    if opset < 11:
        return Form("Pad", [x], {"opset": opset, "mode": mode, "pads": pads, "value": 2.5})
    value = rng.choice([None, np.float32(2.5), Constant(np.float32(2.5))])
    return Form("Pad", [x, ints(*pads), value, ints(*axes)][: 4 if opset >= 18 else 3], {"opset": opset, "mode": mode})


def center_crop_pad(rng):
    axes = rng.sample(range(-3, 0), rng.randint(1, 3))
    shape = ints(*[rng.randint(1, 9) for _ in axes])
    return Form("CenterCropPad", [floats(4, 5, 6), shape], {"opset": 18, "axes": axes})


def resize(rng, mode=None, transformation=None):
    mode, transformation = mode or rng.choice(["nearest", "linear", "cubic"]), transformation or "half_pixel"
    lengths = [rng.randint(1, 12) for _ in range(2 if mode == "cubic" else rng.randint(1, 3))]
    node = {"mode": mode, "coordinate_transformation_mode": transformation, "extrapolation_value": 7.0}
    node["opset"] = 11 if transformation == "tf_half_pixel_for_nn" else 19
    if mode == "nearest":
        node["nearest_mode"] = rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    elif node["opset"] >= 18:
        node["antialias"] = rng.randint(0, 1)
    if mode == "cubic" or node.get("antialias"):
        node |= {"exclude_outside": rng.randint(0, 1), "cubic_coeff_a": rng.choice([-0.5, -0.75])}
    roi = [0, 0, *(rng.uniform(-0.2, 0.4) for _ in lengths), 1, 1, *(rng.uniform(0.6, 1.2) for _ in lengths)]
    inputs = [floats(2, 3, *lengths), Constant(np.float32(roi))]
    if rng.random() < 0.5:
        factors = [0.3, 0.5, 0.6, 1, 1.05, 1.5, 1.7, 2, 3]
        scales = [rng.choice([factor for factor in factors if factor * length >= 1]) for length in lengths]
        return Form("Resize", [*inputs, Constant(np.float32([1, 1, *scales]))], node)
    sizes = ints(2, 3, *[rng.randint(1, 20) for _ in lengths])
    return Form("Resize", [*inputs, Constant(np.float32([])), sizes], node)


def resize_some_axes(rng):
    channels_last = rng.random() < 0.5
    node = {"opset": 18, "mode": rng.choice(["nearest", "linear"])}
    node["axes"] = rng.sample([1, 2] if channels_last else [2, 3], 2)
    node["keep_aspect_ratio_policy"] = rng.choice(["stretch", "not_larger", "not_smaller"])
    return Form("Resize", [floats(2, 5, 8, 6), None, None, ints(rng.randint(3, 14), rng.randint(3, 14))], node)


def old_resize(rng):
    op_type, opset = rng.choice([("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
    factors = [1.0, 1.5, 1.7, 2.0, 3.0] + ([0.3, 0.5, 0.6] if op_type == "Resize" else [])
    scales = [1.0, 1.0, rng.choice(factors), rng.choice(factors)]
    x, node = floats(2, 3, rng.randint(4, 9), 7), {"opset": opset, "mode": rng.choice(["nearest", "linear"])}
    if opset == 7:
        return Form(op_type, [x], node | {"scales": scales})
    return Form(op_type, [x, Constant(np.float32(scales))], node)


def grid_sample(rng, ranks=(2, 3)):
    rank = rng.choice(ranks)
    opset = rng.choice([16, 20, 22]) if rank == 2 else 20
    modes = ["nearest", "bilinear", "bicubic"] if opset == 16 else ["nearest", "linear", "cubic"]
    node = {"opset": opset, "mode": rng.choice(modes[: 2 if rank == 3 else 3]), "align_corners": rng.randint(0, 1)}
    node["padding_mode"] = rng.choice(["zeros", "border", "reflection"])
    x = floats(2, 3, *[rng.randint(2, 6) for _ in range(rank)])
    return Form("GridSample", [x, floats(2, *[4] * rank, rank) * rng.choice([0.5, 2])], node)


def affine_grid(rng):
    rank = rng.choice([2, 3])
    size = ints(2, 3, *[rng.randint(1, 4) for _ in range(rank)])
    return Form("AffineGrid", [floats(2, rank, rank + 1), size], {"opset": 20, "align_corners": rng.randint(0, 1)})
