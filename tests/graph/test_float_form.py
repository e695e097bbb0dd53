"""The float form of a quantised model gives onnxruntime's results, or says once why there is none."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

from onnxfit.errors import InvalidSpec, OnnxfitError
from onnxfit.graph.files import StoredModel, open_model
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.roles import is_quantised
from onnxfit.runtime.interpreter import RunOptions
from onnxfit.runtime.module import OnnxModule
from tests.jobs import predict
from tests.models import initializers, model_of, node, random, value
from tests.quantised import FORMS, MICROSOFT, dense, dynamic, in_blocks, integer_operators, quantised, rows_for, static

X = {"X": ["N", 40]}


def contrib(op_type, inputs, outputs, name="", **attributes):
    return node(op_type, inputs, outputs, name, domain="com.microsoft", **attributes)


def levels(seed, *shape, dtype=np.uint8, most=256):
    return np.random.default_rng(seed).integers(0, most, shape).astype(dtype)


def between_a_pair(*middle, **stored):
    """`middle` turns the levels `a` into the levels `b`. Both have the scale `s` and the zero point `z`."""
    nodes = [node("QuantizeLinear", ["X", "s", "z"], ["a"]), *middle, node("DequantizeLinear", ["b", "s", "z"], ["Y"])]
    stored = {"s": np.float32(0.03), "z": np.uint8(120), **stored}
    return model_of(nodes, X, {"Y": ["rows", "columns"]}, stored, domains=MICROSOFT)


def packed_table():
    nodes = [
        contrib("GatherBlockQuantized", ["table", "ids", "scales", "zeros"], ["rows"], block_size=16, bits=4),
        node("Flatten", ["rows"], ["Y"]),
    ]
    stored = {"table": levels(0, 16, 24), "scales": random(1, 16, 3), "zeros": levels(2, 16, 2)}
    inputs = [value("ids", ["N", 6], TensorProto.INT32)]
    return model_of(nodes, inputs, [value("Y", ["N", 288])], stored, domains=MICROSOFT)


def blocks(*further, **stored):
    nodes = [contrib("MatMulNBits", ["X", "B", "scales", *further], ["Y"], "blocks", K=40, N=5, bits=4, block_size=16)]
    return model_of(
        nodes, X, {"Y": ["N", 5]}, {"B": levels(0, 5, 3, 8), "scales": random(1, 15), **stored}, domains=MICROSOFT
    )


BY_HAND = {
    "where": lambda: between_a_pair(
        node("Greater", ["X", "s"], ["which"]),
        contrib("QLinearWhere", ["which", "a", "s", "z", "other", "t", "z", "s", "z"], ["b"]),
        other=levels(0, 40),
        t=np.float32(0.02),
    ),
    "split": lambda: between_a_pair(node("Split", ["a"], ["unused", "b"], axis=1)),
    "scaled gemm": lambda: between_a_pair(
        contrib("QGemm", ["a", "s", "z", "W", "t", "z", "C", "s", "z"], ["b"], alpha=0.5),
        W=levels(0, 40, 6),
        t=np.float32(0.002),
        C=levels(1, 6, dtype=np.int32, most=30000),
    ),
    "packed table": packed_table,
    "float zero points and a bias": lambda: blocks("zeros", "", "bias", zeros=7 + random(2, 15), bias=random(3, 5)),
}


def model_in(form):
    return BY_HAND[form]() if form in BY_HAND else quantised(form)


@pytest.mark.parametrize("form", [*FORMS, *BY_HAND])
def test_it_has_no_integers_left_and_gives_onnxruntimes_results(bench, form):
    model = model_in(form)
    program = open_model(bench.inspect(model).path).program
    rows, name = rows_for(model, 64, seed=9), model.graph.input[0].name
    found = OnnxModule(program, options=RunOptions(widen_halves=True))({name: torch.from_numpy(rows[name])})["Y"]

    assert not any(map(is_quantised, program.graph.walk()))
    expected = predict(model, rows)
    assert np.abs(found.numpy() - expected).mean() < 0.01 * np.abs(expected).max()


@pytest.mark.parametrize("form", [*FORMS, *BY_HAND])
@pytest.mark.parametrize("as_lists", [False, True])
def test_tensors_are_written_as_they_were_read(bench, form, as_lists):
    model = model_in(form)
    for tensor in model.graph.initializer if as_lists else ():
        values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, values.shape, values.reshape(-1)))
    source = StoredModel(bench.inspect(model).path)
    tensors = [each for each in source.open().program.stored.values() if isinstance(each, StoredQuantised)]
    encoded = {name: values for each in tensors for name, values in each.encoded(each.parts()).items()}
    written = onnx.load(source.write_back(encoded, {}, bench.scratch()))

    rows = rows_for(model, 8)
    assert as_lists or written.ByteSize() == model.ByteSize()  # in a list, a larger number takes more bytes
    np.testing.assert_array_equal(predict(written, rows), predict(model, rows))


def test_a_large_4_bit_tensor_is_written_in_its_place(bench):
    model = in_blocks(dense(opset=21, width=512), quant_format=QuantFormat.QDQ)
    job = bench.train(model, rows_for(model), optimizer={"learning_rate": 0.01}, epochs=2)

    old, new = (initializers(each)["W1_DQ_Q4"] for each in (model, job.model))
    assert new.dtype == old.dtype
    assert (new != old).any()
    assert job.result.improved


def test_weights_are_listed_with_the_files_types(bench):
    described = bench.inspect(quantised("4 bits")).description
    listed = {each.name: (each.dtype, each.shape, each.trainable) for each in described.weights}

    assert listed["W0_Q4"] == ("uint4", [40, 48], True)
    assert "W0_scales" not in listed
    assert (described.trainable, described.problems) == (True, [])


def of_matmuls():
    model = dense()
    model.graph.node[-1].CopyFrom(node("MatMul", ["features", "V"], ["Y"], "last"))
    model.graph.initializer.append(numpy_helper.from_array(random(0, 48, 4), "V"))
    return model


def normal_floats():
    quantiser = MatMulBnb4Quantizer(of_matmuls(), MatMulBnb4Quantizer.NF4, 16)
    quantiser.process()
    return quantiser.model.model


def small_floats():
    nodes, stored = [], {"scale": np.float32(0.1)}
    for layer, source, result in ((0, "X", "hidden"), (1, "hidden", "Y")):
        stored[f"W{layer}"] = random(layer, 40, 40).astype(ml_dtypes.float8_e4m3fn)
        nodes.append(node("DequantizeLinear", [f"W{layer}", "scale"], [f"matrix{layer}"]))
        nodes.append(node("MatMul", [source, f"matrix{layer}"], [result]))
    return model_of(nodes, X, {"Y": ["N", 40]}, stored, opset=21)


def unscaled_products():
    model = dynamic(of_matmuls())
    for each in model.graph.node:
        if each.op_type == "Mul" and "cast" in each.input[0]:
            each.op_type = "Div"
    return model


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (normal_floats, ["operator MatMulBnb4", "2 more like it"]),
        (small_floats, ["float8_e4m3fn", "1 more like it"]),
        (unscaled_products, ["not simply multiplied", "2 more like it"]),
        (lambda: blocks("", "order", order=np.arange(40, dtype=np.int32) % 3), ["`g_idx`", "'blocks'"]),
    ],
)
def test_a_form_that_cannot_train_is_refused_once_with_its_reason(bench, make, words):
    model = make()
    described = bench.inspect(model).description

    assert not described.trainable
    (problem,) = described.problems
    assert problem.code == "quantised"
    assert all(word in problem.detail for word in words)
    with pytest.raises(InvalidSpec) as refusal:
        bench.check(model, rows_for(model))
    assert refusal.value.detail.count(words[0]) == 1


def test_layers_after_an_integer_step_with_no_float_form_train_and_those_before_keep_their_bytes(bench):
    model = integer_operators(dense())
    second = next(each for each in model.graph.node if each.name.startswith("second"))
    place, source = list(model.graph.node).index(second), second.input[0]
    second.input[0] = "masked"
    model.graph.node.insert(place, node("Max", [source, source], ["masked"], "odd"))
    job = bench.train(model, rows_for(model, spread=3), optimizer={"learning_rate": 0.01})

    assert job.result.trained_weights == ["W1_quantized", "W2_quantized", "b2_quantized"]
    assert "integers pass through a Max node" in job.warnings["weights_unreached"]
    old, new = initializers(model), initializers(job.model)
    assert all(np.array_equal(old[name], new[name]) for name in ("W0_quantized", "X_scale", second.input[1]))
    assert job.result.improved


def test_a_scale_that_is_not_finite_is_named(bench):
    model = static(dense())
    (scale,) = (each for each in model.graph.initializer if each.name == "wide_scale")
    scale.CopyFrom(numpy_helper.from_array(np.float32(np.inf), scale.name))

    with pytest.raises(InvalidSpec, match="a scale that is not finite"):
        bench.check(model, rows_for(model))


def test_constants_are_told_from_weights_by_their_levels(bench):
    angles = np.arange(64)[:, None] / 100 ** (np.arange(20) / 20)
    stored = {
        "waves": np.float32(np.hstack([np.sin(angles), np.cos(angles)])),
        "positions": random(0, 64, 40, scale=0.02),
        "gain": 1 + random(1, 40, scale=0.03),
        "window": np.float32(np.hanning(64)[:, None] + 0.1),
        **{name: random(seed, 40, 40) for seed, name in enumerate(("W", "V"))},
    }
    steps = [
        ("MatMul", "W"),
        ("Add", "waves"),
        ("Add", "positions"),
        ("Mul", "gain"),
        ("Mul", "window"),
        ("MatMul", "V"),
    ]
    names = ["X", *(f"after_{name}" for _, name in steps[:-1]), "Y"]
    nodes = [node(kind, [names[at], name], [names[at + 1]]) for at, (kind, name) in enumerate(steps)]
    model = static(model_of(nodes, {"X": ["N", 64, 40]}, {"Y": ["N", 64, 40]}, stored), {"X": random(2, 4, 64, 40)})

    weights = bench.inspect(model).description.weights
    assert {each.name for each in weights if not each.trainable} == {"waves_quantized", "window_quantized"}
    assert len(weights) == 6


def damaged(model, chance):
    """Change one size, type, attribute or input."""
    tensor, step = (each[chance.integers(len(each))] for each in (model.graph.initializer, model.graph.node))
    values = numpy_helper.to_array(tensor)
    match chance.integers(5):
        case 0:
            tensor.CopyFrom(
                numpy_helper.from_array(np.resize(values, chance.integers(0, 4, chance.integers(3))), tensor.name)
            )
        case 1:
            dtype = chance.choice(["int8", "uint8", "int32", "float32", "float16"])
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32).astype(dtype), tensor.name))
        case 2:
            tensor.CopyFrom(numpy_helper.from_array(np.zeros_like(values), tensor.name))
        case 3:
            for attribute in (each for each in step.attribute if each.type == each.INT):
                attribute.i = chance.choice([attribute.i, -7, 0, 3, 2**40])
        case _:
            step.input[chance.integers(len(step.input))] = chance.choice(["", tensor.name, model.graph.input[0].name])
    return model


@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_file_is_taken_or_refused_in_words(bench, form):
    chance, outcomes = np.random.default_rng(FORMS.index(form)), []
    for _ in range(12):
        model = damaged(quantised(form), chance)
        try:
            with np.errstate(all="ignore"):
                outcomes.append(
                    bench.check(model, rows_for(model, 16), optimizer={"learning_rate": 0.01}).spec.model_id
                )
        except OnnxfitError as refusal:
            outcomes.append(refusal.detail)
    assert all(outcomes)
