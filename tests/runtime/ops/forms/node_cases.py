"""The ONNX standard's own test cases for operators, and what becomes of each in onnxfit."""

import os
import pickle
import warnings
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxfit.graph.lowering import lower
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.registry import find
from onnxfit.runtime.values import DTYPES, Unsupported, to_numpy, value_of
from tests.runtime.ops.forms.one_node import assert_same

CACHE = Path(__file__).parents[4] / ".pytest_cache" / "d" / "onnx-node-cases" / f"{onnx.__version__}.pickle"
SUPPORTED_TYPES = {helper.tensor_dtype_to_np_dtype(kind) for kind in DTYPES}
BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
# The expected values carry the rounding of each step of their own computation, which torch does differently.
TOLERANCES = {np.dtype(np.float16): {"rtol": 4e-3, "atol": 2e-3}, BFLOAT16: {"rtol": 3e-2, "atol": 2e-2}}
DEFAULT_TOLERANCE = {"rtol": 1e-3, "atol": 1e-5}


@dataclass
class Case:
    name: str
    serialized: bytes
    inputs: list
    outputs: list

    @cached_property
    def model(self):
        return onnx.load_from_string(self.serialized)

    @cached_property
    def program(self):
        return lower(self.model)

    @cached_property
    def feeds(self):
        return dict(zip((value.name for value in self.model.graph.input), self.inputs, strict=True))

    @cached_property
    def types(self):
        """Those of its inputs, outputs and stored tensors."""
        stored = [each.read() for each in self.program.stored.values()]
        return {array.dtype for array in arrays_in([self.inputs, self.outputs, stored])}

    def is_covered(self):
        """Whether the registry has all of its operators, and torch all of its types."""
        try:
            for node in self.program.graph.walk():
                find(node)
        except Unsupported:
            return False
        return self.types <= SUPPORTED_TYPES

    def counts(self):
        """Whether it has a float output and only NumPy's common types."""
        has_float_output = any(each.dtype.kind == "f" for each in arrays_in(self.outputs))
        return has_float_output and self.types <= SUPPORTED_TYPES - {BFLOAT16}

    def check(self):
        """Raises `Unsupported` if the case is refused, and `AssertionError` if it gives a wrong result."""
        try:
            results = OnnxModule(self.program)({name: as_value(fed) for name, fed in self.feeds.items()})
        except NodeFailed as failure:
            if isinstance(failure.__cause__, Unsupported):
                raise Unsupported(str(failure)) from failure
            raise
        found = [to_numpy(results[value.name]) for value in self.model.graph.output]
        loosest = next((kind for kind in (BFLOAT16, np.dtype(np.float16)) if kind in self.types), None)
        assert_same(found, self.outputs, **TOLERANCES.get(loosest, DEFAULT_TOLERANCE))

    def passes(self):
        try:
            self.check()
        except (Unsupported, NodeFailed, AssertionError):
            return False
        return True


def is_listed(name, patterns_by_reason):
    return any(fnmatchcase(name, pattern) for patterns in patterns_by_reason.values() for pattern in patterns)


def arrays_in(value):
    if isinstance(value, list):
        return [array for each in value for array in arrays_in(each)]
    return [] if value is None else [value]


def as_value(fed):
    if isinstance(fed, list):
        return [as_value(each) for each in fed]
    return None if fed is None else value_of(fed.copy())


@cache
def node_cases():
    """Generating them takes seconds, so they are kept on disk for each version of onnx."""
    if not CACHE.exists():
        CACHE.parent.mkdir(parents=True, exist_ok=True)
        unfinished = CACHE.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(pickle.dumps(_generate()))
        unfinished.replace(CACHE)
    return [Case(*fields) for fields in pickle.loads(CACHE.read_bytes())]


def _generate():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases divide by zero on purpose
        cases = load_model_tests(kind="node")
    return [
        (case.name.removeprefix("test_"), case.model.SerializeToString(), *map(_as_arrays, case.data_sets[0]))
        for case in sorted(cases, key=lambda case: case.name)
    ]


def _as_arrays(value):
    if isinstance(value, list | tuple):
        return [_as_arrays(each) for each in value]
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def count_float_passes():
    """How many cases pass, and out of how many that count."""
    eligible = [case for case in node_cases() if case.counts()]
    return sum(case.passes() for case in eligible), len(eligible)


if __name__ == "__main__":
    print("{} of {} cases with a float output pass.".format(*count_float_passes()))
