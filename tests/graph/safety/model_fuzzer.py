"""Damages small models, and takes each through all that reads a model. A case follows from its number alone."""

import io
import json
import random
import shutil
import traceback
import warnings
import zipfile
from collections import Counter
from functools import cache
from xml.etree import ElementTree

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, TensorProto, defs, numpy_helper

from onnxfit.errors import OnnxfitError
from onnxfit.schemas.tasks import CheckSpec, DrawModel, Predict
from onnxfit.spec import JobSpec
from tests.graph.safety.model_samples import DATA, samples
from tests.jobs import Bench

_SMALL = (-2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 16, 22)
_LARGE = (64, 1000, 2**31 - 1, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63))
_FLOATS = (0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan"))
_TEXTS = ("", "", "\0", "\n", '"', "../x", "ai.onnx", "com.microsoft", "\ufffe", "[]", "{}", '{"X": [1]}', "x" * 5000)
_SPECS = (
    {},
    {},
    {},
    {"lora": {"match": ["*"], "rank": 1}},
    {"init": "glorot"},
    {"batch_size": 1},
    {"head": {}, "target": "label"},
)
_samples = cache(samples)


def run(cases, scratch):
    """A task. Returns how many cases ended in which way, and the faults. `scratch / "case"` names the running one."""
    warnings.simplefilter("ignore")
    bench = Bench(scratch, scratch)
    dataset, request = bench.read(DATA | {"label": np.arange(6) % 3}).path, scratch / "request"
    request.write_text(json.dumps({"inputs": {"X": DATA["X"].tolist()}}))
    outcomes, faults = Counter(), {}
    for number in cases:
        (scratch / "case").write_text(str(number))
        bench.folder = scratch / f"case_{number}"
        bench.folder.mkdir()
        for stage, step in _stages(number, bench, dataset, request):
            try:
                step()
                outcomes[stage, "done"] += 1
            except Exception as error:
                outcomes[stage, "refused"] += 1
                if not (isinstance(error, OnnxfitError) and error.status < 500 and error.detail.encode()):
                    faults[number, stage] = traceback.format_exc()
                if stage == "inspect":
                    break
        shutil.rmtree(bench.folder)
    return outcomes, faults


def _stages(number, bench, dataset, request):
    stored = []

    def inspect():
        stored.append(bench.inspect(case(number)))
        stored[0].description.model_dump_json()

    def draw(format):
        path = DrawModel(stored[0].path, format, bench.scratch()).run()
        return ElementTree.parse(path) if format == "svg" else path

    def check():
        spec = JobSpec(model_id="model_0", dataset_id="data_0", inputs={"X": "X"}, **_SPECS[number % len(_SPECS)])
        CheckSpec(spec, {"model_0": stored[0].path, "data_0": dataset}, bench.scratch()).run().spec.model_dump_json()

    yield "inspect", inspect
    yield from ((format, lambda format=format: draw(format)) for format in ("text", "dot", "svg"))
    yield "predict", lambda: json.loads(Predict(stored[0].path, request, 2**20, bench.scratch()).run().read_bytes())
    yield "check_spec", check


def case(number):
    """The bytes of an upload."""
    draw = random.Random(number)
    model = onnx.ModelProto()
    model.CopyFrom(draw.choice(_samples()))
    form = draw.choices(["fields", "unchecked", "bytes", "zip", "zip bytes"], [10, 4, 3, 2, 1])[0]
    data = _move_out(model) if "zip" in form else b""
    if form == "unchecked":  # ONNX's checker stops at the first operator that it does not know
        model.graph.node.insert(0, NodeProto(op_type="Unknown", input=["X"], output=["unused"]))
    for _ in range(0 if "bytes" in form else draw.choice([1, 1, 1, 2, 2, 4])):
        draw.choice([_change_field] * 4 + [_change_operator, _add_attribute, _change_numbers, _rewire])(model, draw)
    content = model.SerializeToString()
    if "zip" in form:
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, member in (("m.onnx", content), ("m.data", data)):
                archive.writestr(zipfile.ZipInfo(name), member, draw.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
        content = file.getvalue()
    return _change_bytes(content, draw) if "bytes" in form else content


def _move_out(model):
    data = b""
    for tensor in model.graph.initializer:
        for key, value in (("location", "m.data"), ("offset", len(data)), ("length", len(tensor.raw_data))):
            tensor.external_data.add(key=key, value=str(value))
        data += tensor.raw_data
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
    return data


def _change_bytes(content, draw):
    changed = bytearray(content)
    for _ in range(draw.choice([1, 1, 2, 5])):
        at, (removed, added) = draw.randrange(len(changed)), draw.choice([(1, 1)] * 6 + [(0, 1), (1, 0), (4, 4)])
        changed[at : at + removed] = bytes(draw.choice([0, 1, 127, 255, draw.randrange(256)]) for _ in range(added))
    return bytes(changed)


def _messages(model, kind=None):
    found = [model]
    for message in found:
        for field, held in message.ListFields():
            if field.message_type:
                found += held if field.is_repeated else [held]
    return [each for each in found if kind is None or isinstance(each, kind)] or [kind()]


def _number(draw):
    return draw.choice(_SMALL if draw.random() < 0.7 else _LARGE)


def _scalar(field, model, draw):
    if field.enum_type:
        return draw.choice(field.enum_type.values).number
    if field.type == field.TYPE_STRING:
        names = [name for node in _messages(model, NodeProto) for name in (*node.input, *node.output, node.op_type)]
        return draw.choice(draw.choice([names, names, _TEXTS, [str(_number(draw))]]))
    if field.type == field.TYPE_BYTES:
        return draw.choice([b"", b"\xff", b"NOTSET", draw.randbytes(draw.choice([4, 8, 32]))])
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return draw.choice(_FLOATS)
    return {field.TYPE_INT32: draw.choice(_SMALL), field.TYPE_UINT64: abs(_number(draw))}.get(field.type, _number(draw))


def _change_field(model, draw):
    messages = _messages(model)
    kind = draw.choice(list(dict.fromkeys(map(type, messages))))
    message = draw.choice([each for each in messages if isinstance(each, kind)] if draw.random() < 0.5 else messages)
    present = [field for field, _ in message.ListFields()]
    field = draw.choice(present if present and draw.random() < 0.75 else list(message.DESCRIPTOR.fields))
    held, action = getattr(message, field.name), draw.random()
    if action < 0.12:
        message.ClearField(field.name)
    elif field.is_repeated and held and action < 0.35:
        del held[draw.randrange(len(held))]
    elif field.message_type:
        donors = [
            each for each in (*messages, *_messages(draw.choice(_samples()))) if each.DESCRIPTOR is field.message_type
        ]
        content = draw.choice(donors).SerializeToString() if donors else b""
        (held.add() if field.is_repeated else held).ParseFromString(content)
    elif not field.is_repeated:
        setattr(message, field.name, _scalar(field, model, draw))
    elif held and action < 0.75:
        held[draw.randrange(len(held))] = _scalar(field, model, draw)
    else:
        held.append(_scalar(field, model, draw))


def _change_operator(model, draw):
    node = draw.choice(_messages(model, NodeProto))
    fitting = [each for each in _schemas() if each.min_input <= len(node.input) <= each.max_input]
    schema = draw.choice(fitting)
    node.op_type, node.domain = schema.name, schema.domain
    node.ClearField("attribute")
    for declared in schema.attributes.values():
        if declared.required:
            _fill(node, declared, model, draw)


@cache
def _schemas():
    return sorted(defs.get_all_schemas(), key=lambda each: (each.domain, each.name))


def _add_attribute(model, draw):
    node = draw.choice(_messages(model, NodeProto))
    schemas = [each for each in _schemas() if each.name == node.op_type and each.attributes]
    if schemas:
        _fill(node, schemas[0].attributes[draw.choice(sorted(schemas[0].attributes))], model, draw)


def _fill(node, declared, model, draw):
    attribute = next((each for each in node.attribute if each.name == declared.name), None) or node.attribute.add()
    attribute.CopyFrom(AttributeProto(name=declared.name, type=int(declared.type)))
    names = {"INT": "i", "FLOAT": "f", "STRING": "s", "INTS": "ints", "FLOATS": "floats", "STRINGS": "strings"}
    if field := attribute.DESCRIPTOR.fields_by_name.get(names.get(declared.type.name, "")):
        if field.is_repeated:
            getattr(attribute, field.name).extend(_scalar(field, model, draw) for _ in range(draw.randrange(5)))
        else:
            setattr(attribute, field.name, _scalar(field, model, draw))


def _change_numbers(model, draw):
    """A tensor that is whole, but has other values, another shape or another type."""
    tensor = draw.choice(_messages(model, TensorProto))
    kind = tensor.data_type if draw.random() < 0.7 else draw.choice(TensorProto.DataType.values())
    shape = [min(max(size, 0), 8) for size in tensor.dims[:4]]
    if draw.random() < 0.4:
        shape = [draw.choice([0, 1, 2, 4]) for _ in range(draw.randrange(4))]
    if kind > 0 and kind in TensorProto.DataType.values():
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
        numbers = [draw.choice(_FLOATS) if dtype.kind == "f" else _number(draw) for _ in range(int(np.prod(shape)))]
        values = np.array(list(map(str, numbers)), object) if dtype.kind == "O" else np.array(numbers).astype(dtype)
        tensor.CopyFrom(numpy_helper.from_array(values.reshape(shape), tensor.name))


def _rewire(model, draw):
    nodes = _messages(model, NodeProto)
    node, other = draw.choice(nodes), draw.choice(nodes)
    if node.input:
        node.input[draw.randrange(len(node.input))] = draw.choice(["", *other.input, *other.output])
