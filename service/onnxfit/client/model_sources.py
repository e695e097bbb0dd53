"""Turns a model, however it is held, into the files to upload."""

import mmap
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, TypeAlias

from onnxfit.client.staging import FileSource, Staged, is_file_source, new_file, stage_file
from onnxfit.errors import InvalidModel

if TYPE_CHECKING:
    from onnx import ModelProto

ModelSource: TypeAlias = "FileSource | ModelProto"

_LARGEST_PROTO = 2**31 - 1


def stage_model(
    model: Any,
    scratch: Path,
    tokenizer: FileSource | None = None,
    external_data: Iterable[str | os.PathLike[str]] | None = None,
) -> Staged:
    """Stage a model with its tokenizer and data files: `external_data` if given, else those that the model names."""
    if isinstance(model, Staged):
        return model
    staged = stage_file(model, "model", "model.onnx", scratch) if is_file_source(model) else _from_proto(model, scratch)
    if external_data is not None:
        data_files = [stage_file(path, "data file", "", scratch) for path in external_data]
    else:
        data_files = [Staged(name, _beside(staged.path, name)) for name in _data_file_names(staged.path)]
    companions = [("external_data", file) for file in data_files]
    if tokenizer is not None:
        companions.append(("tokenizer", stage_file(tokenizer, "tokenizer", "tokenizer.json", scratch)))
    return replace(staged, companions=tuple(companions))


def _from_proto(model: object, scratch: Path) -> Staged:
    import onnx
    from google.protobuf.message import EncodeError

    if not isinstance(model, onnx.ModelProto):
        raise InvalidModel(
            f"A model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}. Export it to ONNX first."
        )
    staged = new_file("model.onnx", scratch)
    try:
        fits = model.ByteSize() <= _LARGEST_PROTO
    except EncodeError:
        fits = False
    if fits:
        staged.path.write_bytes(model.SerializeToString())
    else:
        copy = onnx.ModelProto()
        copy.CopyFrom(model)  # saving takes the weights out of it
        location = f"{staged.path.parent.name}.data"  # onnx refuses a name that the working directory has
        onnx.save_model(copy, staged.path, "protobuf", save_as_external_data=True, location=location)
    return staged


def _data_file_names(path: Path) -> list[str]:
    """List the external data files that a model names. A file that is no model has none; the service refuses it."""
    if not 0 < path.stat().st_size <= _LARGEST_PROTO:
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content[:2] == b"PK" or content.find(b"\x08location") < 0:  # spares parsing most models
            return []

    from google.protobuf.message import DecodeError
    from onnx import ModelProto, TensorProto

    from onnxfit.graph.protos import all_tensors

    try:
        tensors = all_tensors(ModelProto.FromString(path.read_bytes()))
    except DecodeError:
        return []
    names = []
    for tensor in tensors:
        if tensor.data_location == TensorProto.EXTERNAL:
            names += [str(entry.value) for entry in tensor.external_data if entry.key == "location"]
    return list(dict.fromkeys(names))


def _beside(model: Path, name: str) -> Path:
    """Find a data file in the model's folder. An untrusted model must not make the client send any file it names."""
    location = PureWindowsPath(name)  # which takes either kind of slash
    candidates = [model.parent / location.name]
    if not location.anchor and ".." not in location.parts:
        candidates.insert(0, model.parent.joinpath(*location.parts))
    if "\0" in name:  # no path can hold it
        candidates = []
    for path in candidates:
        real = Path(os.path.realpath(path))
        # A model hub's cache links both files into one other folder.
        if real.is_file() and (real.is_relative_to(model.parent.resolve()) or real.parent == model.resolve().parent):
            return path
    raise InvalidModel(
        f"The model keeps weights in the file {name[:200]!r}. Put that in the model's folder, not as a link to "
        "another one; or in Python, name it in `upload_model`'s `external_data`.",
        "missing_external_data",
    )
