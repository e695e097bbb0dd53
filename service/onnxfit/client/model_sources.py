"""Turns a model, however it is held, into the files to upload."""

import json
import mmap
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, TypeAlias

from onnxfit.client.staging import FileSource, Staged, is_file_source, new_file, stage_file
from onnxfit.errors import InvalidModel

if TYPE_CHECKING:
    from onnx import ModelProto

ModelSource: TypeAlias = "FileSource | ModelProto"

_LARGEST_PROTO = 2**31 - 1
_LARGEST_CONFIG = 2**24
_READ_FROM_CONFIG = ("model_type", "id2label", "label_names", "pretrained_cfg")


def stage_model(
    model: Any,
    scratch: Path,
    tokenizer: FileSource | None = None,
    external_data: Iterable[str | os.PathLike[str]] | None = None,
    configs: Mapping[str, FileSource | None] | None = None,
) -> Staged:
    """Stage a model with the files that go with it.

    Its data files are `external_data` if given, else those that it names. `configs` are by their part's name, and for
    a model that is given as a path, any that is left out is looked for beside it.
    """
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
    found = _configs_beside(Path(model).expanduser()) if isinstance(model, str | os.PathLike) else {}
    for part, source in (found | {part: given for part, given in (configs or {}).items() if given is not None}).items():
        companions.append((part, stage_file(source, part, f"{part}.json", scratch)))
    return replace(staged, companions=tuple(companions))


def _configs_beside(model: Path) -> dict[str, FileSource]:
    """Find the `preprocessor_config.json` and the `config.json` of a model, by their part's name."""
    found: dict[str, FileSource] = {}
    if processor := _config_path(model, "preprocessor_config.json"):
        found["preprocessor_config"] = processor
    config_path = _config_path(model, "config.json")
    if not config_path or config_path.stat().st_size > _LARGEST_CONFIG:
        return found
    # Any program may have a file of this name, with secrets in it. So only the fields that are read leave the machine.
    try:
        config = json.loads(config_path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return found
    if isinstance(config, dict) and (fields := {key: config[key] for key in _READ_FROM_CONFIG if config.get(key)}):
        found["config"] = json.dumps(fields).encode()
    return found


def _config_path(model: Path, name: str) -> Path | None:
    """Look in the model's folder, and then above it if that is called `onnx`, as in a model hub's repositories."""
    folder = model.parent.resolve()
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return next((each / name for each in folders if _is_file_of(model, each / name, each)), None)


def _is_file_of(model: Path, path: Path, folder: Path) -> bool:
    """Whether `path` is a file that no link leads away from `folder`."""
    real = Path(os.path.realpath(path))
    # A model hub's cache links all files into one other folder.
    return real.is_file() and (real.is_relative_to(folder.resolve()) or real.parent == model.resolve().parent)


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
        if _is_file_of(model, path, model.parent):
            return path
    raise InvalidModel(
        f"The model keeps weights in the file {name[:200]!r}. Put that in the model's folder, not as a link to "
        "another one; or in Python, name it in `upload_model`'s `external_data`.",
        "missing_external_data",
    )
