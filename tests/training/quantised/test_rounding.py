"""What a quantised job does to weights, scales, zero points, ranges and biases."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, numpy_helper
from onnxruntime.quantization import QuantType
from torch.nn import functional

from onnxfit.planning.weights.quantised import FloatCopy
from tests.jobs import predict
from tests.models import initializers, model_of, node, random, value
from tests.quantised import CLASSES, dense, dynamic, in_blocks, integer_operators, quantised, rows_for, static

QUICK = {"optimizer": {"learning_rate": 0.01}, "epochs": 4, "batch_size": 64}


def pair(source, result, name):
    settings = [f"{name}_scale", f"{name}_zero"]
    return [
        node("QuantizeLinear", [source, *settings], [f"{result}_levels"]),
        node("DequantizeLinear", [f"{result}_levels", *settings], [result]),
    ]


def layer(scale=0.011, output=(0.05, 0), **replaced):
    """`Y = X @ W`, with int8 weights and a rounded result."""
    nodes = [
        node("DequantizeLinear", ["W", "W_scale", "W_zero"], ["matrix"]),
        node("MatMul", ["X", "matrix"], ["product"]),
        *pair("product", "Y", "Y"),
    ]
    stored = {"W": random(0, 40, 3, scale=30).clip(-127, 127).astype(np.int8), "W_scale": np.float32(scale)}
    stored |= {"W_zero": np.int8(0), "Y_scale": np.float32(output[0]), "Y_zero": np.int8(output[1])}
    return model_of(nodes, {"X": ["N", 40]}, {"Y": ["N", 3]}, stored | replaced)


def regression(factor, seed=0, rows=512):
    x = random([seed, 3], rows, 40, scale=1)
    return {"X": x, "target": factor * x @ random(4, 40, 3)}


def test_steps_are_those_of_torchs_fake_quantisation(bench, mode, monkeypatch):
    """The scales are powers of two, so they stay, and values beyond the range are cut off."""
    monkeypatch.setattr(FloatCopy, "read", lambda copy: copy.stored.read())
    model, data = layer(2**-6, (2**-4, 3)), regression(1, rows=64)
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 0.1}, "epochs": 5, "batch_size": 64, "shuffle": False}
    job = bench.train(model, data, compile=mode, **spec)

    x, target = torch.from_numpy(data["X"]), torch.from_numpy(data["target"])
    weight = torch.from_numpy(initializers(model)["W"] * np.float32(2**-6)).requires_grad_()
    losses = []
    for _ in range(5):
        matrix = torch.fake_quantize_per_tensor_affine(weight, 2**-6, 0, -127, 127)
        loss = functional.mse_loss(torch.fake_quantize_per_tensor_affine(x @ matrix, 2**-4, 3, -128, 127), target)
        weight = (weight - 0.1 * torch.autograd.grad(loss, weight)[0]).detach().requires_grad_()
        losses.append(loss.item())
    assert job.progress.compiled == (mode == "on")
    np.testing.assert_allclose(job.curves["train/loss"], losses, rtol=1e-3)
    stored = initializers(job.model)
    assert (stored["W"] != (weight.detach() * 2**6).round().numpy()).mean() < 0.02
    assert (stored["W_scale"], stored["Y_scale"], stored["Y_zero"]) == (2**-6, 2**-4, 3)


def test_scales_widen_for_targets_far_beyond_what_the_file_could_give(bench):
    model, unseen = layer(), regression(20, seed=1)
    job = bench.train(model, regression(20))

    assert np.abs(predict(model, unseen)).max() < 0.1 * np.abs(unseen["target"]).max()
    assert np.mean((predict(job.model, unseen) - unseen["target"]) ** 2) < 0.002 * unseen["target"].var()
    stored = initializers(job.model)
    assert (stored["W_zero"], stored["Y_zero"], np.abs(stored["W"]).max()) == (0, 0, 127)


def test_a_range_narrows_for_targets_that_would_all_round_to_one_level(bench):
    unseen = regression(0.02, seed=1)
    job = bench.train(layer(scale=0.0002, output=(0.9, 0)), regression(0.02), init="glorot")

    assert np.mean((predict(job.model, unseen) - unseen["target"]) ** 2) < 0.01 * unseen["target"].var()


def test_a_zero_point_follows_targets_that_lie_on_one_side(bench):
    data = regression(1)
    data["X"][:, 0], data["target"] = 1, data["target"] + 30
    job = bench.train(layer(output=(0.05, 9)), data, optimizer={"learning_rate": 0.3}, epochs=30)

    assert initializers(job.model)["Y_zero"] < -64


def test_a_zero_point_that_another_tensor_shares_stays(bench):
    model = layer(output=(0.05, 9), W_zero=np.int8(9))
    for each in model.graph.node:
        each.input[:] = ["Y_zero" if name == "W_zero" else name for name in each.input]
    job = bench.train(model, regression(20))

    assert initializers(job.model)["Y_zero"] == 9
    assert job.result.after.r2 > 0.99


def test_a_scale_that_a_float_node_reads_too_stays(bench):
    model = layer()
    model.graph.node.append(node("Mul", ["X", "W_scale"], ["other"]))
    model.graph.output.append(value("other", ["N", 40]))
    job = bench.train(model, regression(5), losses=[{"output": "Y"}], **QUICK)

    assert initializers(job.model)["W_scale"] == np.float32(0.011)
    assert job.result.improved


def test_copies_of_a_scale_all_follow(bench):
    """torch's exporter gives each node constants of its own, and casts the levels between them."""
    nodes = [node("Constant", [], [name], value=numpy_helper.from_array(np.float32(0.05))) for name in ("one", "two")]
    nodes += [
        node("MatMul", ["X", "W"], ["product"]),
        node("QuantizeLinear", ["product", "one", "zero"], ["levels"]),
        node("Cast", ["levels"], ["cast"], to=TensorProto.UINT8),
        node("DequantizeLinear", ["cast", "two", "zero"], ["Y"]),
    ]
    model = model_of(nodes, {"X": ["N", 40]}, {"Y": ["N", 3]}, {"W": random(0, 40, 3), "zero": np.uint8(128)})
    job = bench.train(model, regression(20))

    one, two = (numpy_helper.to_array(each.attribute[0].t) for each in job.model.graph.node[:2])
    assert one == two > 0.5
    assert job.result.after.r2 > 0.99


@pytest.mark.parametrize("top", [6, 5.3])
def test_a_range_still_does_the_work_of_the_activation_that_it_replaced(bench, top):
    model = layer(output=(top / 255, -128))
    job = bench.train(model, regression(20), optimizer={"learning_rate": 0.1}, epochs=5)

    outputs = predict(job.model, regression(1))
    assert outputs.min() == 0
    assert outputs.max() == pytest.approx(6) if top == 6 else outputs.max() > 12


@pytest.mark.parametrize("form", ["pairs", "pairs per channel"])
@pytest.mark.parametrize("frozen", [[], ["K1*", "c1*"]])
def test_each_bias_keeps_the_scale_that_integer_kernels_need(bench, form, frozen):
    model = quantised(form)
    job = bench.train(model, rows_for(model, spread=3), freeze=frozen, **QUICK)

    old, new = initializers(model), initializers(job.model)
    makers = {each.output[0]: each for each in model.graph.node}
    for each in (each for each in model.graph.node if each.op_type in ("Conv", "Gemm")):
        of_input, of_matrix, of_bias = (makers[name].input[1] for name in each.input)
        np.testing.assert_allclose(new[of_bias], new[of_input] * new[of_matrix], rtol=1e-5)
    assert new["stem_out_scale"] > 1.5 * old["stem_out_scale"]
    if frozen:
        assert np.array_equal(new["K1_quantized"], old["K1_quantized"])
        before, after = (each["c1_quantized"] * each["c1_quantized_scale"] for each in (old, new))
        np.testing.assert_allclose(after, before, atol=new["c1_quantized_scale"].max())


def test_a_bias_has_room_in_a_channel_with_hardly_any_weights(bench):
    floats = dense()
    (matrix,) = (each for each in floats.graph.initializer if each.name == "W2")
    matrix.CopyFrom(numpy_helper.from_array(initializers(floats)["W2"] * np.float32([[1], [1], [1], [1e-9]]), "W2"))
    model = integer_operators(floats, per_channel=True)
    data = {"X": rows_for(model)["X"], "target": np.full((256, CLASSES), 3, np.float32) + random(0, 256, CLASSES)}
    job = bench.train(
        model,
        data,
        train=["b2*", "W2*"],
        groups=[{"match": ["W2*"], "optimizer": {"learning_rate": 1e-15}}],
        optimizer={"learning_rate": 0.2},
        epochs=10,
    )

    assert predict(job.model, data)[:, 3].mean() == pytest.approx(3, abs=0.2)


def test_frozen_first_layers_keep_every_byte(bench):
    model = quantised("operators")
    job = bench.train(model, rows_for(model, spread=3), train=["W_quantized", "b_quantized"], **QUICK)

    old, new = initializers(model), initializers(job.model)
    changed = {name for name in old if not np.array_equal(old[name], new[name])}
    assert (
        {"W_quantized", "b_quantized"}
        <= changed
        <= {"W_quantized", "W_scale", "b_quantized", "Y_scale", "Y_zero_point"}
    )


def test_seven_bit_weights_stay_within_seven_bits(bench):
    model = quantised("operators of 7 bits")
    job = bench.train(model, rows_for(model), optimizer={"learning_rate": 0.1}, epochs=5)

    assert np.abs(initializers(job.model)["W0_quantized"]).max() == 64


@pytest.mark.parametrize("form", ["dynamic", "4 bits", "2 bits"])
def test_the_zeros_of_rounding_are_not_taken_for_pruning(bench, form):
    model = quantised(form)
    assert bench.check(model, rows_for(model)).spec.keep_zeros is False


@pytest.mark.parametrize("lora", [None, {"match": ["W0*"]}])
def test_a_pruned_matrix_keeps_its_zeros(bench, lora):
    floats = dense()
    (matrix,) = (each for each in floats.graph.initializer if each.name == "W0")
    is_kept = random(5, 40, 48) > 0
    matrix.CopyFrom(numpy_helper.from_array(initializers(floats)["W0"] * is_kept, "W0"))
    model = dynamic(floats)
    job = bench.train(model, rows_for(model), lora=lora, **QUICK)

    old, new = (initializers(each)["W0_quantized"] for each in (model, job.model))
    assert not new[~is_kept].any()
    assert (new != old)[is_kept].mean() > 0.5


def test_integer_inputs_and_outputs_keep_their_meaning(bench):
    """A file for a device may take and give levels, whose scales its callers know."""
    model = static(dense("Softmax"))
    first, last = (next(each for each in model.graph.node if name in [*each.input, *each.output]) for name in "XY")
    model.graph.input[0].CopyFrom(value(first.output[0], ["N", 40], TensorProto.INT8))
    model.graph.output[0].CopyFrom(value(last.input[0], ["N", CLASSES], TensorProto.INT8))
    model.graph.node.remove(first)
    model.graph.node.remove(last)
    old = initializers(model)

    def as_levels(rows):
        levels = (rows["X"] / old["X_scale"]).round() + old["X_zero_point"]
        return {model.graph.input[0].name: levels.clip(-128, 127).astype(np.int8), "target": rows["target"]}

    job = bench.train(model, as_levels(rows_for(dense(), 1024)))

    new, unseen = initializers(job.model), as_levels(rows_for(dense(), seed=1))
    assert all(new[name] == old[name] for name in ("X_scale", "X_zero_point", "Y_scale", "Y_zero_point"))
    assert (predict(job.model, unseen).argmax(axis=1) == unseen["target"]).mean() > 0.8


@pytest.mark.parametrize("train", [["*"], ["b*"], ["W0*"]])
def test_coarse_biases_before_a_float_output_pass_the_check(bench, train):
    narrow = {"weight_type": QuantType.QInt4, "activation_type": QuantType.QInt4}
    model = static(dense(opset=21), extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm"]}, **narrow)
    data = {"X": rows_for(model, spread=2)["X"], "target": random(0, 256, CLASSES)}

    assert bench.train(model, data, train=train, **QUICK).result.improved


@pytest.mark.parametrize("scale", [2**-6, 2**-7])
def test_floats_that_the_graph_rounds_are_written_as_they_were_cut_off(bench, scale):
    nodes = [*pair("W", "matrix", "W"), node("MatMul", ["X", "matrix"], ["Y"])]
    stored = {"W": random(0, 40, 3).clip(-0.99, 0.99), "W_scale": np.float32(scale), "W_zero": np.int8(0)}
    model, data = model_of(nodes, {"X": ["N", 40]}, {"Y": ["N", 3]}, stored), regression(10)
    job = bench.train(model, data, optimizer={"learning_rate": 0.1})

    assert np.abs(initializers(job.model)["W"]).max() == pytest.approx(127 * scale, rel=0.005)


def test_a_block_of_zeros_trains(bench):
    floats = dense()
    (matrix,) = (each for each in floats.graph.initializer if each.name == "W0")
    matrix.CopyFrom(numpy_helper.from_array(initializers(floats)["W0"] * (np.arange(40) >= 16)[:, None], "W0"))
    model = in_blocks(floats, is_symmetric=True)
    job = bench.train(model, rows_for(model, 768), keep_zeros=False, **QUICK)

    unseen = rows_for(model, seed=1)
    assert (predict(job.model, unseen).argmax(axis=1) == unseen["target"]).mean() > 0.75


def test_a_coarse_grid_on_which_most_weights_round_to_zero_is_not_pruned(bench):
    floats = dense(opset=21)
    (matrix,) = (each for each in floats.graph.initializer if each.name == "W1")
    matrix.CopyFrom(numpy_helper.from_array(np.float32(np.random.default_rng(0).laplace(0, 0.1, (48, 48))), "W1"))
    model = static(floats, weight_type=QuantType.QInt4)

    assert (initializers(model)["W1_quantized"] == 0).mean() > 0.4
    assert bench.check(model, rows_for(model)).spec.keep_zeros is False


def test_ranges_that_share_a_stored_scale_widen_together(bench):
    nodes = [node("MatMul", ["X", "W"], ["product"]), *pair("product", "rounded", "P")]
    nodes += [node("Add", ["rounded", "b"], ["sum"]), *pair("sum", "Y", "Y")]
    for each in nodes:
        each.input[:] = ["Y_scale" if name == "P_scale" else name for name in each.input]
    stored = {
        "W": random(0, 40, 3),
        "b": random(1, 3),
        "Y_scale": np.float32(0.05),
        "P_zero": np.int8(5),
        "Y_zero": np.int8(-9),
    }
    job = bench.train(model_of(nodes, {"X": ["N", 40]}, {"Y": ["N", 3]}, stored), regression(20))

    assert job.result.after.r2 > 0.99


@pytest.mark.parametrize(
    ("output", "words"), [((0.05, -128), "0 to inf"), ((2**-4, 0), "-8 to 7.938"), ((0.05, 0), None)]
)
def test_targets_that_a_fixed_end_of_the_range_shuts_out_are_named(bench, output, words):
    warnings = {each.code: each.detail for each in bench.check(layer(output=output), regression(5)).warnings}

    assert words in warnings["targets_out_of_range"] if words else "targets_out_of_range" not in warnings


def test_a_clip_between_a_pair_narrows_its_levels(bench):
    """torch writes 7-bit activations so, and Brevitas any width."""
    nodes = [*pair("W", "matrix", "W"), node("MatMul", ["X", "matrix"], ["product"]), *pair("product", "Y", "Y")]
    for place, name, bounds in ((4, "Y", ["", "most"]), (1, "matrix", ["low", "high"])):
        nodes[place].input[0] = f"{name}_clipped"
        nodes.insert(place, node("Clip", [f"{name}_levels", *bounds], [f"{name}_clipped"]))
    stored = {
        "W": random(0, 40, 3),
        "W_scale": np.float32(0.03),
        "W_zero": np.int8(0),
        "low": np.int8(-31),
        "high": np.int8(31),
    }
    stored |= {"Y_scale": np.float32(0.1), "Y_zero": np.uint8(60), "most": np.uint8(127)}
    job = bench.train(model_of(nodes, {"X": ["N", 40]}, {"Y": ["N", 3]}, stored), regression(10))

    new = initializers(job.model)
    assert np.abs(new["W"] / new["W_scale"]).max() == pytest.approx(31, abs=0.5)
    assert job.result.after.r2 > 0.99
