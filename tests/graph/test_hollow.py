"""A model that is read without its large tensors, and written again, is what protobuf alone makes of it."""

import hashlib

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from onnxfit.errors import InvalidModel
from onnxfit.graph.files import OnnxFile, StoredModel, open_model
from onnxfit.graph.hollow import filled, read_hollow
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.graph.spans import blocks_of
from onnxfit.graph.upload.accept import accept_upload
from tests import models
from tests.jobs import predict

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


def tensors_of(model):
    constants = {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
    return {tensor.name: tensor for tensor in model.graph.initializer} | constants


@pytest.mark.parametrize("seed", range(5))
def test_written_file_has_the_bytes_that_protobuf_writes(seed, tmp_path):
    (path := tmp_path / "upload").write_bytes(content := sample(seed))
    whole, opened = OnnxFile(onnx.ModelProto.FromString(content), tmp_path), open_model(path)
    stored = whole.program.stored
    weights = {name: (stored[name].read() + 1).T.copy().T for name in list(stored)[::2]}  # in Fortran's order

    written = StoredModel(path).write_back(weights, {"replaced": "a longer value"}, tmp_path)

    assert opened.proto.ByteSize() < len(content) / 2
    assert opened.program.stored.keys() == stored.keys()
    for name, each in stored.items():
        np.testing.assert_array_equal(opened.program.stored[name].read(), each.read())
        np.testing.assert_array_equal(opened.program.stored[name].view(), each.read())
    for name, values in weights.items():
        stored[name].write(values)
        opened.program.stored[name].write(values)
    whole.set_metadata({"replaced": "a longer value"})
    assert written.read_bytes() == whole.proto.SerializeToString(deterministic=True)
    assert path.read_bytes() == content


def test_edited_graph_has_the_hash_of_the_file_that_protobuf_would_write(tmp_path):
    (path := tmp_path / "upload").write_bytes(content := sample(0))
    whole, hollow = onnx.ModelProto.FromString(content), StoredModel(path).read().proto
    for model in (whole, hollow):
        model.graph.initializer.insert(1, numpy_helper.from_array(np.ones((100, 100), np.float32), "added"))

    edited = StoredModel(path).with_graph(hollow, tmp_path)

    assert list(tmp_path.iterdir()) == [path]
    assert edited.sha256() == hashlib.sha256(whole.SerializeToString(deterministic=True)).hexdigest()
    assert edited.write_back({}, {}, tmp_path).read_bytes() == whole.SerializeToString(deterministic=True)


def test_external_data_is_stored_as_onnx_itself_would_put_it_inside(tmp_path):
    model = onnx.ModelProto.FromString(sample(0))
    for tensor in tensors_of(model).values():
        tensor.ClearField("external_data")
    options = {"save_as_external_data": True, "location": "m.data", "convert_attribute": True, "size_threshold": 0}
    onnx.save(model, path := tmp_path / "m.onnx", **options)

    stored = accept_upload(path, {"m.data": tmp_path / "m.data"}, tmp_path, 2**30)

    assert stored.read_bytes() == onnx.load(path).SerializeToString(deterministic=True)


@pytest.mark.parametrize("shift", range(4))
def test_onnxruntime_takes_tensors_from_any_offset(shift, tmp_path):
    stored = {"W": models.random(0, 64, 32, 3, 3), "M": models.random(1, 64, 80), "E": models.random(2, 80, 80)}
    nodes = [
        helper.make_node("Conv", ["x", "W"], ["maps"]),
        helper.make_node("Flatten", ["maps"], ["flat"]),
        helper.make_node("MatMul", ["flat", "M"], ["row"]),
        helper.make_node("ReduceL2", ["E"], ["norm"]),
        helper.make_node("Softmax", ["E"], ["shares"]),
        helper.make_node("Sum", ["row", "norm", "shares", "E"], ["y"]),
    ]
    model = models.model_of(nodes, [models.value("x", [1, 32, 3, 3])], [models.value("y", [80, 80])], stored)
    model.producer_name = "p" * (1 + shift)
    (path := tmp_path / "upload").write_bytes(model.SerializeToString())
    feeds = {"x": models.random(3, 1, 32, 3, 3)}

    found = ReferenceRunner(open_model(path), ["y"]).run(feeds)["y"]

    np.testing.assert_allclose(found, predict(model, feeds), rtol=1e-5)


@pytest.mark.parametrize("fault", ["short", "long", "wrong field", "given twice"])
def test_large_tensor_whose_bytes_do_not_fit_its_shape_is_refused(fault, tmp_path):
    tensor = tensor_in("floats" if fault == "wrong field" else "raw", "w", np.ones((200, 64), np.float32))
    tensor.dims[0] += {"short": 1, "long": -1}.get(fault, 0)
    if fault == "wrong field":
        tensor.data_type = TensorProto.INT32
    node = helper.make_node("Constant", [], ["w"], value=tensor)
    if fault == "given twice":  # protobuf merges the two, which adds an axis
        second = onnx.AttributeProto(t=TensorProto(dims=[2])).SerializeToString()
        attribute = field(5, node.attribute.pop().SerializeToString() + second)
    else:
        attribute = b""
    graph = field(7, field(1, node.SerializeToString() + attribute))
    (path := tmp_path / "upload").write_bytes(
        models.model_of([], [], [models.value("w", None)]).SerializeToString() + graph
    )

    with pytest.raises(InvalidModel, match="The tensor 'w'"):
        accept_upload(path, {}, tmp_path, 2**30)


def field(number, content):
    """A protobuf field with a length of up to 2 MiB."""
    length = len(content)
    return bytes([number << 3 | 2, length & 0x7F | 0x80, length >> 7 & 0x7F | 0x80, length >> 14]) + content


def test_damaged_file_that_protobuf_reads_comes_back_whole_and_any_other_is_refused(tmp_path):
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
            with pytest.raises(DecodeError):
                read_hollow(path)
        else:
            verdicts.add("read")
            found = onnx.ModelProto.FromString(b"".join(blocks_of(filled(read_hollow(path), tmp_path, {}))))
            assert found.SerializeToString() == expected.SerializeToString()
        path.unlink()
    assert verdicts == {"refused", "read"}
