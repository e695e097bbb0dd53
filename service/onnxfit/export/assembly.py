"""Declares an exported model's inputs and outputs, and checks its results against torch's."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import ModelProto, ValueInfoProto, helper

from onnxfit.errors import first_line, listed
from onnxfit.export.refusal import NotExportable
from onnxfit.graph.onnxruntime import open_session
from onnxfit.graph.stored import Array

_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes
Case = tuple[Mapping[str, Array], Mapping[str, Array]]  # inputs, and torch's outputs for them


def declared(name: str, example: Array, with_rows: bool = False) -> ValueInfoProto:
    """Declare an input or output with the example's type and shape. `with_rows` leaves its first axis open."""
    shape: Sequence[str | int] = ["rows", *example.shape[1:]] if with_rows else example.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), shape)


def refuse_clashes(names: Iterable[str]) -> None:
    if repeated := [name for name, uses in Counter(names).items() if uses > 1]:
        raise NotExportable(f"it would have two values with the same name: {listed(repeated)}")


def refuse_oversize(size_bytes: int) -> None:
    if size_bytes > _LARGEST_FILE:
        raise NotExportable("its weights pass the 2 GB that one ONNX file can hold")


def checked(model: ModelProto, name: str, description: str, cases: Iterable[Case]) -> bytes:
    """Serialise the model. Raises `NotExportable` unless onnxruntime gives torch's numbers in every case."""
    model.graph.name = name
    model.graph.doc_string = model.doc_string = description
    content = model.SerializeToString()
    try:
        onnx.checker.check_model(content)
        session = open_session(content)
    except Exception as error:
        raise NotExportable(f"onnxruntime cannot load what torch exported: {first_line(error)}") from error
    for inputs, wanted in cases:
        try:
            actual = session.run(list(wanted), inputs)
        except Exception as error:
            raise NotExportable(f"onnxruntime cannot run what torch exported: {first_line(error)}") from error
        largest = max(_largest_magnitude(each) for each in wanted.values())
        for (output, expected), values in zip(wanted.items(), actual, strict=True):
            if not _agree(values, expected, largest):
                raise NotExportable(f"onnxruntime and torch disagree on its output {output!r}")
    return content


def _agree(actual: Array, wanted: Array, largest: float) -> bool:
    """Whether two outputs are equal but for rounding.

    A gradient that cancels to 0 is all rounding, so the `largest` number of any output sets a floor.
    """
    floor = 1e-3 * _largest_magnitude(wanted) + 1e-6 * largest + float(np.finfo(wanted.dtype).smallest_subnormal)
    return actual.shape == wanted.shape and np.allclose(actual, wanted, rtol=1e-3, atol=floor, equal_nan=True)


def _largest_magnitude(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
