"""Old opsets and odd forms of the elementwise, reducing, layout and indexing operators, which ONNX's cases miss."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, numpy_helper

from onnxfit.graph.lowering import lower
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.ops.shapes import shape_of, size_of
from onnxfit.runtime.values import Unsupported
from tests.runtime.ops.forms.one_node import Constant, assert_matches_onnxruntime, floats, ints, one_node, run_onnxfit

CUBE = floats(2, 3, 4)
TIED = np.array([[1, 3, 3, 0, 3, 0], [2, 2, 2, 2, 2, 2]], np.float32)
SIGNED = np.array([[-7, 7, -8], [9, 0, -1]], np.int32)
DIVISORS = np.array([2, -2, -3], np.int32)
REDUCTIONS = ["Sum", "Mean", "Prod", "Max", "Min", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"]


def scalar(value, dtype=np.float32):
    return Constant(np.array(value, dtype))


def form(op_type, opset, *inputs, **node):
    return pytest.param(op_type, list(inputs), {"opset": opset, **node}, id=f"{op_type}-{opset}")


FORMS = [
    *(form(name, 11, CUBE, axis=axis) for name in ("Softmax", "LogSoftmax", "Hardmax") for axis in (0, 1, -1, -2)),
    *(form(name, opset, CUBE) for name in ("Softmax", "LogSoftmax", "Hardmax") for opset in (7, 12, 13)),
    form("Hardmax", 13, TIED),
    form("Add", 7, CUBE, scalar(2)),
    form("Add", 14, SIGNED, scalar(2, np.int32)),
    form("Mul", 14, CUBE.astype(np.float16), scalar(2, np.float16), rtol=2e-3),
    form("Div", 14, SIGNED, DIVISORS),
    form("Div", 14, np.array([2**62 + 1]), np.array([1])),
    form("Mod", 10, SIGNED, DIVISORS),
    form("Mod", 10, SIGNED, DIVISORS, fmod=1),
    form("Mod", 13, CUBE, scalar(-0.3), fmod=1),
    form("Pow", 7, CUBE, scalar(2)),
    form("Pow", 15, np.float32(3), scalar([[2]])),
    form("Pow", 15, np.float32(3), np.array([2.0, 0.5])),
    form("Pow", 15, CUBE, scalar(3, np.int64)),
    form("Pow", 15, abs(SIGNED), scalar(0.5)),
    form("Pow", 15, SIGNED, scalar(3, np.int64)),
    *(form(name, 8, CUBE, floats(3, 1), scalar(0)) for name in ("Sum", "Max", "Min")),
    form("Mean", 7, CUBE, floats(2, 3, 4, seed=1)),
    form("Clip", 7, CUBE, min=-0.5),
    form("Clip", 10, CUBE),
    form("Clip", 11, CUBE, None, scalar(0.5)),
    form("Clip", 13, CUBE, scalar(0.5), scalar(-0.5)),
    form("Clip", 13, CUBE, np.float32(-0.5), scalar(0.5)),
    form("Clip", 13, SIGNED, scalar(-2, np.int32), scalar(3, np.int32)),
    *(form("PRelu", 9, floats(3, 3, 3), floats(*shape)) for shape in [(1,), (3,), (3, 1), (3, 1, 1), (1, 3, 3)]),
    form("PRelu", 7, floats(5), floats(5, seed=1)),
    form("Selu", 7, CUBE, alpha=2.0, gamma=3.0),
    form("Softplus", 7, np.array([-100, -20, 0, 19, 21, 100], np.float32)),
    form("Shrink", 9, SIGNED, bias=1.5, lambd=1.5),
    form("Erf", 9, CUBE),
    form("IsNaN", 9, np.array([np.nan, 1], np.float32)),
    form("IsInf", 10, np.array([np.inf, -np.inf], np.float32), detect_negative=0, detect_positive=0),
    form("Where", 9, CUBE > 0, scalar(1), CUBE),
    form("Cast", 9, CUBE * 3, to=TensorProto.INT32),
    form("Cast", 9, np.array([0, 0.25, -2], np.float32), to=TensorProto.BOOL),
    form("CastLike", 15, scalar(2.5), SIGNED),
    form("Gemm", 7, floats(3, 2), floats(4, 3), floats(2, 1), transA=1, transB=1, alpha=0.5, beta=2.0),
    form("Gemm", 11, floats(2, 3), floats(3, 4), alpha=0.5),
    form("MatMul", 9, floats(3), CUBE),
    form("Einsum", 12, SIGNED, equation="ij -> i"),
    form("Einsum", 12, floats(2, 3), floats(3, 4), equation="ca,ab"),
    *(form(f"Reduce{name}", 7, abs(CUBE), axes=[2, 0], keepdims=0) for name in REDUCTIONS),
    *(form(f"Reduce{name}", 11, abs(CUBE)) for name in REDUCTIONS),
    *(form(f"Reduce{name}", 18, abs(CUBE), ints(-1, 0)) for name in REDUCTIONS),
    *(form(f"Reduce{name}", 18, abs(CUBE), ints(), noop_with_empty_axes=1) for name in REDUCTIONS),
    *(form(f"Reduce{name}", 18, np.float32(2)) for name in REDUCTIONS),
    *(form(f"Reduce{name}", 18, SIGNED, ints(1)) for name in REDUCTIONS if "Log" not in name),
    form("ReduceMax", 18, floats(0, 3), ints(1)),
    form("ArgMax", 7, TIED, axis=1, keepdims=0),
    form("ArgMin", 12, TIED, axis=-1, select_last_index=1),
    form("TopK", 9, TIED, k=2, n_outputs=2),
    form("TopK", 10, TIED, ints(4), n_outputs=2),
    form("TopK", 11, TIED.T.copy(), ints(3), axis=0, largest=0, n_outputs=2),
    form("CumSum", 14, SIGNED, scalar(-1, np.int64), exclusive=1, reverse=1),
    form("Reshape", 7, CUBE, ints(0, -1)),
    form("Reshape", 13, floats(1, 1), ints()),
    *(form("Flatten", 8, CUBE, axis=axis) for axis in (0, 3)),
    form("Flatten", 13, floats(0, 3, 2)),
    form("Squeeze", 7, floats(1, 3, 1)),
    form("Squeeze", 11, floats(1, 3, 1), axes=[-1]),
    form("Squeeze", 13, floats(1, 3, 1), ints()),
    form("Unsqueeze", 11, CUBE, axes=[-1, 0, 2]),
    form("Unsqueeze", 13, np.float32(1), scalar(0, np.int64)),
    form("Transpose", 21, CUBE),
    form("Transpose", 13, np.float32(1)),
    form("Concat", 7, floats(2, 0), floats(2, 3), axis=1),
    form("Split", 7, CUBE, axis=2, split=[1, 3], n_outputs=2),
    form("Split", 11, CUBE, axis=-1, n_outputs=2),
    form("Split", 13, CUBE, n_outputs=1),
    form("Split", 18, floats(7), num_outputs=3, n_outputs=3),
    form("Slice", 9, CUBE, starts=[1, -3], ends=[1000, -1], axes=[0, 2]),
    form("Slice", 9, CUBE, starts=[0, 2], ends=[1, 1]),
    form("Slice", 13, CUBE, ints(1), ints(0), None, ints(-1)),
    form("Expand", 8, floats(3, 1), ints(2, 1, 4)),
    form("Expand", 13, CUBE, ints(1)),
    form("Expand", 13, floats(1, 2), ints(0, 1)),
    form("Tile", 7, CUBE, ints(2, 0, 1)),
    form("Shape", 15, CUBE, start=-10, end=-1),
    form("Shape", 7, np.float32(1)),
    form("DepthToSpace", 7, floats(2, 8, 2, 3), blocksize=2),
    form("SpaceToDepth", 7, floats(2, 3, 4, 6), blocksize=2),
    form("ReverseSequence", 10, CUBE, np.array([3, 1]), batch_axis=0, time_axis=1),
    form("Gather", 7, floats(5, 3), np.array([[-1, 0], [4, -5]], np.int32)),
    form("Gather", 13, SIGNED, np.array([1, -2])),
    form("Gather", 13, CUBE, scalar(-1, np.int64), axis=-2),
    form("Gather", 13, CUBE, np.int64(1), axis=1),
    form("Gather", 13, floats(5, 3), np.int64(1)),
    form("Gather", 13, CUBE, np.zeros((2, 0), np.int64), axis=2),
    form("GatherElements", 11, CUBE, np.array([[[-1], [0]]], np.int32), axis=-1),
    form("GatherND", 12, CUBE, np.array([[[-1], [0]], [[1], [2]]]), batch_dims=1),
    form("Scatter", 9, floats(2, 3), np.array([[-1, 0]]), floats(1, 2), axis=1),
    form("ScatterND", 11, CUBE, np.array([[[-1, -1]], [[0, 1]]]), floats(2, 1, 4)),
    form("ScatterND", 18, SIGNED, np.array([[0], [0]]), SIGNED, reduction="mul"),
    form("OneHot", 9, np.array([0, 2, 5]), scalar(3, np.int64), floats(2), axis=0),
    form("OneHot", 11, np.array([-1, -4, 3]), ints(3), floats(2)),
    form("Compress", 9, CUBE, np.array([False, True]), axis=1),
    form("NonZero", 9, SIGNED),
    form("Unique", 11, TIED, sorted=0, n_outputs=4),
    form("Unique", 11, TIED, axis=1, sorted=0, n_outputs=4),
    form("ConstantOfShape", 9, ints(2, 0)),
    form("ConstantOfShape", 9, ints(), value=numpy_helper.from_array(np.array([True]))),
    form("Range", 11, scalar(0), scalar(1), scalar(0.1)),
    form("Range", 11, *(scalar(each, np.int32) for each in (10, -3, -4))),
    form("Range", 11, *(scalar(each, np.int64) for each in (5, 2, 1))),
    form("Range", 11, *(scalar(each, np.float64) for each in (0.1, 3, 0.7)), rtol=1e-12, atol=0),
    form("EyeLike", 9, floats(2, 4), k=-1, dtype=TensorProto.INT64),
]


@pytest.mark.parametrize(("op_type", "inputs", "node"), FORMS)
def test_form_matches_onnxruntime(op_type, inputs, node):
    assert_matches_onnxruntime(op_type, inputs, **node)


@pytest.mark.parametrize("step", [1, 2, 2**62, -1, -3])
def test_slice_clamps_its_bounds_as_onnxruntime_does(step):
    for start in (-(2**63), -9, -5, -2, 0, 4, 9):
        for end in (-(2**63), -6, -5, -1, 0, 3, 9):
            assert_matches_onnxruntime("Slice", [floats(2, 5), ints(start), ints(end), ints(-1), ints(step)], opset=13)


@pytest.mark.parametrize(
    ("op_type", "inputs", "node"),
    [
        form("Gather", 13, floats(3, 2), np.array([3])),
        form("Gather", 13, floats(3, 2), np.array([-4])),
        form("ScatterND", 13, floats(3, 2), np.array([[0, 2]]), floats(1)),
        form("Squeeze", 13, CUBE, ints(0)),
        form("Split", 13, floats(5), n_outputs=2),
        form("ReduceSum", 13, CUBE, ints(3)),
        form("Expand", 13, CUBE, ints(-1)),
    ],
)
def test_invalid_input_is_an_error_rather_than_a_number(op_type, inputs, node):
    with pytest.raises(NodeFailed):
        run_onnxfit(*one_node(op_type, inputs, **node))


@pytest.mark.parametrize(
    ("op_type", "inputs", "node"),
    [
        form("Add", 6, CUBE, floats(2), broadcast=1, axis=0),
        form("Softplus", 13, CUBE, beta=2.0),
        form("Cast", 13, CUBE, to=TensorProto.UINT32),
        form("Gelu", 20, CUBE, approximate="sigmoid"),
    ],
)
def test_unknown_form_is_refused(op_type, inputs, node):
    with pytest.raises(NodeFailed) as failure:
        run_onnxfit(*one_node(op_type, inputs, **node))
    assert isinstance(failure.value.__cause__, Unsupported)


def gradient_of_sum(op_type, x, *others, **node):
    model, _ = one_node(op_type, [np.array(x, np.float32), *others], **node)
    x = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    OnnxModule(lower(model))({"x0": x})["y0"].sum().backward()
    return x.grad.tolist()


def test_gradient_flows_between_constant_bounds_of_clip():
    assert gradient_of_sum("Clip", [-1, 3, 7], scalar(0), scalar(6), opset=13) == [0, 1, 0]


def test_gradient_of_a_square_is_finite_at_zero_and_below():
    assert gradient_of_sum("Pow", [-1, 0], scalar(2), opset=13) == [-2, 0]


def test_gradient_of_a_norm_is_finite_at_zero():
    assert gradient_of_sum("ReduceL2", [0, 0], opset=13) == [0, 0]


def test_equal_shapes_are_one_object_so_that_arithmetic_on_them_is_remembered():
    assert shape_of(torch.zeros(2, 3)) is shape_of(torch.ones(2, 3))
    assert size_of(torch.zeros(2, 3)) is size_of(torch.ones(6))
    assert shape_of(torch.zeros(6)) is not size_of(torch.zeros(6))
