"""Small models that between them use most parts of the file format. Each takes `X`, a row of four numbers."""

import numpy as np
from onnx import helper, numpy_helper, parser

from tests import models

DATA = {"X": models.random(0, 6, 4, scale=1), "target": np.float32([[0, 1], [1, 0]] * 3)}
_WEIGHTS = {"W": (4, 2), "V": (4, 4), "b": (2,), "K": (2, 1, 2, 2), "I": (1, 8, 2), "R": (1, 8, 2), "E": (5, 2)}


def parsed(body, functions="", opset=17, ir_version=10, inputs="float[N, 4] X", outputs="float[N, 2] y"):
    """`body` is in ONNX's text syntax. It may use the weights W, V, b, K, I, R and E, and functions of domain `f`."""
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}, "ai.onnx.ml" : 1, "f" : 1]>'
    model = parser.parse_model(f"{header} sample ({inputs}) => ({outputs}) {{ {body} }} {functions}")
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    for seed, name in enumerate(_WEIGHTS):
        if name in words:
            model.graph.initializer.append(numpy_helper.from_array(models.random(seed, *_WEIGHTS[name]), name))
    return model


def function(name, body, attributes=""):
    """From `x` to `z`."""
    return f'<domain: "f", opset_import: ["" : 17, "f" : 1]> {name} {attributes} (x) => (z) {{ {body} }} '


def ints(name, *numbers):
    return f"{name} = Constant <value = int64[{len(numbers)}] {{{', '.join(map(str, numbers))}}}> () "


def scalar(name, number, kind="int64"):
    return f"{name} = Constant <value = {kind} {{ {number} }}> () "


def loop(result, start, trips, step="Tanh({0})", goes_on="Identity({1})", before=""):
    """`trips` may be None. In the other parts, {0} is the state, and {1} the condition."""
    state, condition, count = f"{result}_state", f"{result}_condition", f"{result}_count"
    before, step, goes_on = (part.replace("{0}", state).replace("{1}", condition) for part in (before, step, goes_on))
    return (
        (scalar(count, trips) if trips is not None else "")
        + scalar(f"{result}_true", 1, "bool")
        + f"""{result} = Loop({'""' if trips is None else count}, {result}_true, {start}) <body = body (
            int64 {result}_trip, bool {condition}, float[N, 4] {state}
        ) => (bool {result}_on, float[N, 4] {result}_next) {{
            {before} {result}_next = {step} {result}_on = {goes_on}
        }}> """
    )


def _with_sparse_bias():
    model = parsed("h = MatMul(X, W) y = Add(h, sparse)")
    parts = numpy_helper.from_array(np.float32([3]), "sparse"), numpy_helper.from_array(np.int64([1]), "places")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    return model


def _with_metadata():
    model = parsed("h = Gemm <alpha = 0.5> (X, W, b) y = Softmax <axis = 1> (h)")
    entries = {"names": "{0: 'a', 1: 'b'}", "onnxfit.inputs": '{"X": ["X"]}', "onnxfit.classes": '{"y": ["a", "b"]}'}
    helper.set_model_props(model, entries | {"onnxfit.preprocess": "{}"})
    return model


def samples():
    return [
        parsed("h = MatMul(X, V) r = Relu(h) d = Dropout(r) p = MatMul(d, W) y = Add(p, b)"),
        _with_metadata(),
        _with_sparse_bias(),
        parsed(loop("h", "X", 3, "MatMul({0}, V)") + "y = MatMul(h, W)"),
        parsed(
            ints("shape", -1, 1, 2, 2)
            + """g = Constant <value = float[2] {1.1, 0.9}> () v = Constant <value = float[2] {1.3, 0.7}> ()
            m = Constant <value = float[2] {0.1, 0.2}> () image = Reshape(X, shape)
            c = Conv <pads = [1, 1, 1, 1], strides = [1, 1]> (image, K) n = BatchNormalization(c, g, b, m, v)
            p = MaxPool <kernel_shape = [3, 3]> (n) y = Flatten(p)"""
        ),
        parsed(
            ints("shape", -1, 2, 2)
            + ints("first", 0)
            + """s = Reshape(X, shape) t = Transpose <perm = [1, 0, 2]> (s)
            all, last = LSTM <hidden_size = 2> (t, I, R) y = Squeeze(last, first)"""
        ),
        parsed(
            """a = Abs(X) i = Cast <to = 7> (a) e = Gather(E, i) m = ReduceMean <axes = [1], keepdims = 0> (e)
            y = LayerNormalization(m, b)"""
        ),
        parsed(
            """s = ReduceSum <keepdims = 0> (X) zero = Constant <value_float = 0.0> () c = Less(s, zero)
            y = If(c) <then_branch = yes () => (float[N, 2] p) { p = MatMul(X, W) },
                       else_branch = no () => (float[N, 2] q) { n = Neg(X) q = MatMul(n, W) }>"""
        ),
        parsed(
            "h = MatMul(X, W) y = f.Outer <slope = 0.2> (h)",
            function("Outer", "t = f.Inner <slope: float = @slope> (x) z = f.Inner <slope = 0.1> (t)", "<slope>")
            + function("Inner", "z = LeakyRelu <alpha: float = @slope> (x)", "<slope>"),
        ),
        parsed(
            """s = ai.onnx.ml.Scaler <offset = [0.1, 0.2, 0.3, 0.4], scale = [1.0, 2.0, 1.0, 2.0]> (X)
            label, y = ai.onnx.ml.LinearClassifier <classlabels_strings = ["a", "b"], intercepts = [0.1, 0.2],
                coefficients = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8], post_transform = "SOFTMAX"> (s)
            named = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (y)""",
            outputs="string[N] label, seq(map(string, float)) named",
        ),
        parsed(
            scalar("start", 0)
            + scalar("end", 2)
            + scalar("step", 1)
            + ints("twice", 2)
            + ints("wide", 1, 4)
            + ints("pads", 0, 1, 0, 1)
            + """r = Range(start, end, step) t = Tile(r, twice) e = Expand(t, wide) c = Cast <to = 1> (e)
            s = Shape(X) ones = ConstantOfShape <value = float[1] {1}> (s) sum = Sum(X, c, ones)
            h = MatMul(sum, W) p = Pad(h, pads) left, right = Split <axis = 1> (p) y = Add(left, right)"""
        ),
        parsed(
            """h = MatMul(X, V) last, all = Scan <num_scan_inputs = 1, body = step (float[2] sum, float[4] row)
                => (float[2] new, float[2] out) { new = Identity(sum) out = MatMul(row, W) }> (b, h)
            y = Add(all, last)"""
        ),
    ]
