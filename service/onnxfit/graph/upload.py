"""Checks an uploaded model, and brings it into the stored form. It never reads a file that was not uploaded."""

import math
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper

from onnxfit.errors import InvalidModel, TooLarge, first_line, listed
from onnxfit.graph import files
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.onnxruntime import open_session
from onnxfit.graph.protos import all_nodes, all_tensors
from onnxfit.graph.stored import is_float

_MOST_COMPRESSION = 100  # weights barely compress, so a zip that unpacks further than this holds something else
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


@dataclass(frozen=True)
class _Span:
    tensor: TensorProto
    path: Path
    offset: int
    length: int


def accept_upload(file: Path, external_data: Mapping[str, Path], scratch: Path) -> Path:
    """The path of the model in stored form: `file` itself, if that holds all its weights."""
    if files.is_zip(file):
        file, external_data = _unzip(file, files.new_folder(scratch))
    proto = _parse(file)
    outside = [tensor for tensor in all_tensors(proto) if tensor.data_location == TensorProto.EXTERNAL]
    spans = _locate(outside, external_data)
    if not spans:
        return file
    zipped = file.stat().st_size + sum(span.length for span in spans) > files.LARGEST_PROTO
    model = OnnxFile(proto, files.new_folder(scratch), zipped)
    with (model.folder / files.DATA_NAME).open("wb") as data:
        for span in spans:
            content = files.chunks(span.path, span.offset, span.length)
            if zipped and span.length > files.SMALL_TENSOR:
                files.move_out(span.tensor, content, data)
            else:
                span.tensor.raw_data = b"".join(content)
                span.tensor.ClearField("external_data")
                span.tensor.data_location = TensorProto.DEFAULT
    return model.save()


def check(model: OnnxFile) -> None:
    """Refuse a model that both ONNX's checker and onnxruntime find broken. The checker alone rejects working files."""
    path = model.folder / "checked.onnx"
    path.write_bytes(model.proto.SerializeToString())
    try:
        onnx.checker.check_model(path)
    except (onnx.checker.ValidationError, ValueError) as fault:
        if "No Op registered" in str(fault):  # the description names unknown operators, all at once
            return
        try:
            open_session(path)
        except Exception:
            raise InvalidModel(f"The file is not a valid ONNX model: {' '.join(str(fault).split())[:400]}") from None


def _parse(file: Path) -> ModelProto:
    if not (size := file.stat().st_size):
        raise InvalidModel("The model file is empty.")
    if size >= 2**31:
        raise InvalidModel("An ONNX file cannot pass 2 GB. Save its weights as external data, and upload that too.")
    content = file.read_bytes()
    for start, what in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise InvalidModel(f"The file is {what}, not an ONNX model.")
    try:
        proto = ModelProto.FromString(content)
    except DecodeError:
        raise InvalidModel("The file is not an ONNX model, or it is cut short: it does not parse.") from None
    if not (proto.graph.output and proto.opset_import):
        raise InvalidModel("The file is not an ONNX model, or it is cut short: it lacks a graph or an opset.")
    graph = proto.graph
    names = [value.name for value in (*graph.input, *graph.output, *graph.initializer)]
    names += [name for node in all_nodes(proto) for name in (node.name, node.op_type, node.domain, *node.output)]
    if any(isinstance(name, bytes) for name in names):  # how protobuf hands over broken text
        raise InvalidModel("The file is damaged: a name in it is not UTF-8 text.")
    return proto


def _locate(tensors: list[TensorProto], uploaded: Mapping[str, Path]) -> list[_Span]:
    by_name = {PureWindowsPath(name).name: path for name, path in uploaded.items()} | dict(uploaded)
    spans, missing = [], {}
    for tensor in tensors:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = str(entries.get("location", ""))
        if path := by_name.get(location) or by_name.get(PureWindowsPath(location).name):
            spans.append(_span(tensor, entries, path))
        else:
            missing[location] = True
    if missing:
        raise InvalidModel(
            f"The model keeps weights in {listed(missing)}. Upload each such file beside it, as an `external_data` "
            "part with that file name.",
            code="missing_external_data",
        )
    return spans


def _span(tensor: TensorProto, entries: dict[str, str], path: Path) -> _Span:
    try:
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        wanted = math.prod(tensor.dims) * dtype.itemsize
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", wanted))
    except (KeyError, ValueError):
        raise InvalidModel(f"The tensor {tensor.name!r} has a broken type, offset or length.") from None
    size = path.stat().st_size
    if min(offset, length) < 0 or offset + length > size or (is_float(dtype) and length != wanted):
        raise InvalidModel(
            f"The tensor {tensor.name!r} needs {wanted:,} bytes at offset {offset:,} of {entries['location']!r}, "
            f"which has {size:,}. The data file is cut short, or belongs to another model."
        )
    return _Span(tensor, path, offset, length)


def _unzip(file: Path, folder: Path) -> tuple[Path, dict[str, Path]]:
    """The one model in a zip, and the other members as its data files."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = [each for each in archive.infolist() if not each.is_dir() and "__MACOSX" not in each.filename]
            models = [each.filename for each in members if each.filename.lower().endswith(".onnx")]
            if len(models) != 1:
                raise InvalidModel(
                    f"The file is a zip with {len(models)} ONNX models in it, not one. Export a PyTorch or Keras "
                    "checkpoint to ONNX first."
                )
            if sum(each.file_size for each in members) > max(_MOST_COMPRESSION * file.stat().st_size, 2**26):
                raise TooLarge(f"The zip unpacks to more than {_MOST_COMPRESSION} times its size. Upload its files.")
            paths = {each.filename: folder / str(position) for position, each in enumerate(members)}
            for name, path in paths.items():
                with archive.open(name) as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise InvalidModel(f"The file is a zip that cannot be read: {first_line(error)}") from None
    return paths.pop(models[0]), paths
