"""A model that is read without its large tensors, and written again, is what protobuf alone makes of it."""

from contextlib import suppress

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from onnxfit.graph.files import open_model, open_whole, write_back
from onnxfit.graph.hollow import read_hollow, write_filled

FORMS = ("raw", "floats", "doubles", "halves", "constant", "marked")


def tensor_in(form, name, values):
    if form == "floats":
        return helper.make_tensor(name, TensorProto.FLOAT, values.shape, values.ravel())
    if form == "doubles":
        return helper.make_tensor(name, TensorProto.DOUBLE, values.shape, values.ravel())
    if form == "halves":  # as whole numbers of varying length
        return helper.make_tensor(name, TensorProto.FLOAT16, values.shape, values.astype(np.float16).ravel())
    tensor = numpy_helper.from_array(values, name)
    if form == "marked":  # as onnx leaves a tensor that once was external
        tensor.data_location, tensor.doc_string = TensorProto.DEFAULT, "é"
        tensor.external_data.add(key="location", value="gone.data")
    return tensor


def sample(seed):
    random = np.random.default_rng(seed)
    nodes, initializers, outputs = [], [], []
    for place, form in enumerate(random.permutation(FORMS * 2)):
        values = random.standard_normal((random.choice([3, 64, 65, 200]), 64), np.float32)
        tensor = tensor_in(form, name := f"w{place}", values)
        if form == "constant":
            nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        else:
            initializers.append(tensor)
        nodes.append(helper.make_node("Neg", [name], [f"y{place}"]))
        outputs.append(helper.make_tensor_value_info(f"y{place}", tensor.data_type, values.shape))
    model = helper.make_model(helper.make_graph(nodes, "g", [], outputs, initializers))
    helper.set_model_props(model, {"kept": "1", "replaced": "old"})
    return model.SerializeToString() + b"\xa2\x06\x03new"  # a field that onnx does not know


@pytest.mark.parametrize("seed", range(5))
def test_written_file_has_the_bytes_that_protobuf_writes(seed, tmp_path):
    (path := tmp_path / "upload").write_bytes(content := sample(seed))
    whole, opened = open_whole(path, tmp_path), open_model(path, tmp_path)
    stored = whole.program.stored
    weights = {name: (stored[name].read() + 1).T.copy().T for name in list(stored)[::2]}  # in Fortran's order

    written = write_back(path, weights, {"replaced": "a longer value"}, tmp_path)

    assert opened.proto.ByteSize() < len(content) / 2
    assert opened.program.stored.keys() == stored.keys()
    for name, each in stored.items():
        np.testing.assert_array_equal(opened.program.stored[name].read(), each.read())
    for name, values in weights.items():
        stored[name].write(values)
    whole.set_metadata({"replaced": "a longer value"})
    assert written.read_bytes() == whole.proto.SerializeToString(deterministic=True)
    assert path.read_bytes() == content


def test_damaged_file_that_protobuf_reads_comes_back_whole_and_no_other_does_harm(tmp_path):
    random, content = np.random.default_rng(0), sample(0)
    # Most bytes are numbers, so the damage goes to where each tensor begins.
    starts = [content.rindex(f"w{place}".encode()) for place in range(2 * len(FORMS))]
    verdicts = set()
    for case in range(300):
        damaged = bytearray(content[: random.integers(1, len(content))] if case % 10 == 0 else content)
        for place in random.choice([0, *starts]) + random.integers(-12, 12, 2):
            damaged[np.clip(place, 0, len(damaged) - 1)] = random.integers(256)
        (path := tmp_path / str(case)).write_bytes(damaged)
        try:
            expected = onnx.ModelProto.FromString(bytes(damaged))
        except DecodeError:
            verdicts.add("refused")
            with suppress(DecodeError):  # the upload has refused it, if the fault lies among the numbers
                read_hollow(path)
        else:
            verdicts.add("read")
            write_filled(read_hollow(path), path, {}, tmp_path / "filled")
            found = onnx.ModelProto.FromString((tmp_path / "filled").read_bytes())
            assert found.SerializeToString() == expected.SerializeToString()
        path.unlink()
    assert verdicts == {"refused", "read"}
