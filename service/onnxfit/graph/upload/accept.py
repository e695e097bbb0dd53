"""Checks an uploaded model, and brings it into the stored form. It never reads a file that was not uploaded."""

import math
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from onnxfit.archives import is_zip
from onnxfit.errors import InvalidModel, listed
from onnxfit.graph import files
from onnxfit.graph.checker import checkers_fault
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.hollow import SMALL_TENSOR, filled, is_hollow, make_internal, read_hollow
from onnxfit.graph.limits.declared import LimitExceeded, check_declared
from onnxfit.graph.onnxruntime import open_session
from onnxfit.graph.protos import external_tensors
from onnxfit.graph.spans import Piece, Span, point_at
from onnxfit.graph.stored import bits_of
from onnxfit.graph.upload.vetting import check_names_are_utf8, check_self_contained, check_tensor_data
from onnxfit.graph.upload.zips import Allowance, unzip_model

_ALIGNMENT = 4096  # of the tensors in a data file
_OTHER_FORMATS = {
    b"\x89HDF": "a Keras HDF5 file",
    b"\x80\x02": "a pickle",
    b"\x80\x03": "a pickle",
    b"\x80\x04": "a pickle",
    b"\x80\x05": "a pickle",
    b"\x1f\x8b": "a gzip file",
    b"GGUF": "a GGUF file",
    b"version https://git-lfs": "a Git LFS pointer",
}
# Flatbuffers, which have their identifier in bytes 4 to 8.
_CONVERTED_FORMATS = {
    b"ORTM": "in onnxruntime's own `.ort` format, whose graph is already rewritten for inference. Upload the `.onnx` "
    "file that it was made from, and convert the result with `python -m onnxruntime.tools.convert_onnx_models_to_ort`",
    b"TFL3": "a TensorFlow Lite model, not an ONNX model. Convert it with `python -m tf2onnx.convert --tflite`",
}


def accept_upload(file: Path, external_data: Mapping[str, Path], scratch: Path, most_bytes: int) -> Path:
    """Check an upload, and return the path of the model in stored form.

    That is `file` itself, if it holds all its weights.
    """
    allowance = Allowance(sum(path.stat().st_size for path in (file, *external_data.values())), most_bytes)
    if is_zip(file):
        file, external_data = unzip_model(file, scratch, allowance)
    proto = _parse(file)
    spans = _locate([tensor for tensor in external_tensors(proto) if not is_hollow(tensor)], external_data)
    if not spans:
        return file
    size = file.stat().st_size + sum(len(span) for _, span in spans)
    allowance.check(size, "With a copy of its external data for each tensor, the model")
    data = None
    if size > files.LARGEST_PROTO:
        data = _data_file([(tensor, span) for tensor, span in spans if len(span) > SMALL_TENSOR])
        spans = [(tensor, span) for tensor, span in spans if len(span) <= SMALL_TENSOR]
    make_internal(proto, spans)
    return files.write_model(filled(proto, file.parent, {}), data, scratch)


def check(model: OnnxFile) -> None:
    """Refuse a model that both ONNX's checker and onnxruntime find broken. The checker alone rejects working files."""
    fault = checkers_fault(model.proto)
    if fault is None or "No Op registered" in str(fault):  # the description names unknown operators, all at once
        return
    try:
        open_session(model.proto.SerializeToString(), folder=model.folder)
    except Exception:
        raise InvalidModel(f"The file is not a valid ONNX model: {' '.join(str(fault).split())[:400]}") from None


def _data_file(spans: list[tuple[TensorProto, Span]]) -> list[Piece]:
    """Lay out one data file for these tensors, and point them into it. Returns its pieces."""
    pieces: list[Piece] = []
    end = 0
    for tensor, span in spans:
        padding = bytes(-end % _ALIGNMENT)
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
        point_at(tensor, files.DATA_NAME, end + len(padding), len(span))
        pieces += [padding, span]
        end += len(padding) + len(span)
    return pieces


def _parse(file: Path) -> ModelProto:
    """Parse and validate an uploaded file. If it is in another well-known format, the error says which."""
    if not (size := file.stat().st_size):
        raise InvalidModel("The model file is empty.")
    if size >= 2**31:
        raise InvalidModel("An ONNX file cannot pass 2 GB. Save its weights as external data, and upload that too.")
    with file.open("rb") as stream:
        beginning = stream.read(max(map(len, _OTHER_FORMATS)))
    if advice := _CONVERTED_FORMATS.get(beginning[4:8]):
        raise InvalidModel(f"The file is {advice}.")
    for start, what in _OTHER_FORMATS.items():
        if beginning.startswith(start):
            raise InvalidModel(f"The file is {what}, not an ONNX model.")
    try:
        proto = read_hollow(file)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise LimitExceeded(
                "The model's subgraphs or types nest deeper than protobuf can read, whatever ONNXFIT_MAX_NESTING "
                "allows. That is about 30 subgraphs.",
                "nested_too_deep",
            ) from None
        raise InvalidModel("The file is not an ONNX model, or it is cut short: it does not parse.") from None
    if not (proto.graph.output and proto.opset_import):
        raise InvalidModel("The file is not an ONNX model, or it is cut short: it lacks a graph or an opset.")
    check_names_are_utf8(proto)
    check_declared(proto)
    check_self_contained(proto)
    check_tensor_data(proto)
    return proto


def _locate(tensors: list[TensorProto], uploaded: Mapping[str, Path]) -> list[tuple[TensorProto, Span]]:
    """Find each external tensor in the uploaded files. Its `location` is only matched to their names, never opened."""
    by_name = {PureWindowsPath(name).name: path for name, path in uploaded.items()} | dict(uploaded)
    spans, missing = [], {}
    for tensor in tensors:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = str(entries.get("location", ""))
        if path := by_name.get(location) or by_name.get(PureWindowsPath(location).name):
            spans.append((tensor, _span(tensor, entries, path)))
        else:
            missing[location] = True
    if missing:
        raise InvalidModel(
            f"The model keeps weights in {listed(missing)}. Upload each such file beside it, as an `external_data` "
            "part with that file name.",
            code="missing_external_data",
        )
    return spans


def _span(tensor: TensorProto, entries: dict[str, str], path: Path) -> Span:
    try:
        wanted = -(-math.prod(tensor.dims) * bits_of(tensor.data_type) // 8)  # bytes, rounded up
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", wanted))
    except ValueError:
        raise InvalidModel(f"The tensor {tensor.name!r} has a broken offset or length.") from None
    size = path.stat().st_size
    if min(offset, length) < 0 or offset + length > size or length != wanted:
        raise InvalidModel(
            f"The tensor {tensor.name!r} needs {wanted:,} bytes at offset {offset:,} of {entries.get('location')!r}, "
            f"which has {size:,}. The data file is cut short, or belongs to another model."
        )
    return Span(path, offset, length)
