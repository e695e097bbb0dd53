"""Turns a model, however it is held, into the files to upload."""

import mmap
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, TypeAlias

from onnxfit.client.model_folders import companions_beside, is_file_of, local_path, model_in
from onnxfit.client.staging import FileSource, Staged, is_file_source, new_file, stage_file
from onnxfit.errors import InvalidInput, InvalidModel, listed
from onnxfit.schemas.companions import COMPANIONS

if TYPE_CHECKING:
    from onnx import ModelProto

ModelSource: TypeAlias = "FileSource | ModelProto"

_LARGEST_PROTO = 2**31 - 1


def stage_model(
    model: Any,
    scratch: Path,
    tokenizer: FileSource | None = None,
    external_data: Iterable[str | os.PathLike[str]] | None = None,
    configs: Mapping[str, FileSource | None] | None = None,
) -> Staged:
    """Stage a model, or the one in a folder, with the files that go with it.

    Its data files are `external_data` if given, else those that it names. `configs` are by their part's name. For a
    model that is given as a path, any that is left out is looked for beside it, and so is its tokenizer.
    """
    if isinstance(model, Staged):
        return model
    if unknown := [part for part in configs or {} if part not in COMPANIONS]:
        raise InvalidInput(f"A model has no part {listed(unknown)}. Its parts are {', '.join(COMPANIONS)}.")
    path, folder = local_path(model), None
    if path and os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        folder = path
        model = path = model_in(folder)
    staged = stage_file(model, "model", "model.onnx", scratch) if is_file_source(model) else _from_proto(model, scratch)
    if external_data is not None:
        data_files = [stage_file(each, "data file", "", scratch) for each in external_data]
    else:
        data_files = [Staged(name, _beside(staged.path, name)) for name in _data_file_names(staged.path)]
    companions = [("external_data", file) for file in data_files]
    given = {part: source for part, source in (configs or {}).items() if source is not None}
    for part, source in (companions_beside(path, folder, tokenizer) | given).items():
        companions.append((part, stage_file(source, part, Path(COMPANIONS[part].path).name, scratch)))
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
        if is_file_of(model, path, model.parent):
            return path
    raise InvalidModel(
        f"The model keeps weights in the file {name[:200]!r}. Put that in the model's folder, not as a link to "
        "another one; or in Python, name it in `upload_model`'s `external_data`.",
        "missing_external_data",
    )
