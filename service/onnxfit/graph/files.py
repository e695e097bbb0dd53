"""Stored models: opening one, and writing it back with new numbers.

A stored model is one ONNX file with its weights inside. Protobuf ends at 2 GB, so a larger one is a zip of
`model.onnx` and `model.onnx.data`.
"""

import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import BinaryIO

import numpy as np
from onnx import ModelProto, TensorProto

from onnxfit.archives import is_zip
from onnxfit.graph.hollow import hollow_tensors, place_of, read_hollow, write_filled
from onnxfit.graph.ir import Program
from onnxfit.graph.limits.declared import check_declared
from onnxfit.graph.lowering import lower
from onnxfit.graph.protos import switch_off_training
from onnxfit.graph.stored import Array, StoredTensor

MODEL_NAME, DATA_NAME = "model.onnx", "model.onnx.data"
LARGEST_PROTO = 2**31 - 2**20  # leaves room for the metadata that retraining adds
_ALIGNMENT = 4096


@dataclass
class OnnxFile:
    """An opened model: its protobuf message, and the folder that holds its data file if it has one."""

    proto: ModelProto
    folder: Path
    zipped: bool = False
    # The model as uploaded, which is what its users run. Set only if training mode was switched off in `proto`.
    with_training_mode: ModelProto | None = None

    @cached_property
    def program(self) -> Program:
        return lower(self.proto, self.folder)

    @property
    def metadata(self) -> dict[str, str]:
        """The model's metadata, without values that are not UTF-8, which protobuf returns as bytes."""
        return {entry.key: entry.value for entry in self.proto.metadata_props if isinstance(entry.value, str)}

    def for_inference(self) -> "OnnxFile":
        """Return the model without its training-mode original.

        A reference run of it then uses no dropout or batch statistics, so that two results can be compared.
        """
        if self.with_training_mode is None:
            return self
        return OnnxFile(self.proto, self.folder, self.zipped)

    def set_metadata(self, values: Mapping[str, str]) -> None:
        entries = {entry.key: entry for entry in self.proto.metadata_props}
        for key, value in values.items():
            entry = entries.get(key) or self.proto.metadata_props.add(key=key)
            entry.value = value

    def save(self) -> Path:
        """Write the model into its folder in the stored form, and return the path."""
        path = self.folder / MODEL_NAME
        path.write_bytes(self.proto.SerializeToString(deterministic=True))
        if not self.zipped:
            return path
        with zipfile.ZipFile(self.folder / "model.zip", "w") as archive:
            for name in (MODEL_NAME, DATA_NAME):
                # A fresh ZipInfo has a fixed date, so equal models give equal bytes.
                with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                    member.writelines(chunks(self.folder / name))
        return self.folder / "model.zip"


def new_folder(scratch: Path) -> Path:
    return Path(mkdtemp(dir=scratch))


def read_proto(path: Path) -> ModelProto:
    """Parse a stored model. The limits are checked again, since they may have been lowered after the upload."""
    if is_zip(path):
        with zipfile.ZipFile(path) as archive:
            proto = ModelProto.FromString(archive.read(MODEL_NAME))
    else:
        proto = ModelProto.FromString(path.read_bytes())
    check_declared(proto)
    return proto


def open_whole(path: Path, scratch: Path) -> OnnxFile:
    """Open a model exactly as it is stored."""
    folder = new_folder(scratch)
    if not is_zip(path):
        return OnnxFile(read_proto(path), folder)
    proto = read_proto(path)
    with zipfile.ZipFile(path) as archive:
        archive.extract(DATA_NAME, folder)
    return OnnxFile(proto, folder, zipped=True)


def open_model(path: Path, scratch: Path) -> OnnxFile:
    """Open a model to compute with.

    Its large tensors stay on disk, so opening, holding or copying it costs little memory.

    Training mode is switched off in it, since the trainer sets the mode itself.
    """
    model = open_whole(path, scratch) if is_zip(path) else OnnxFile(_read_hollow(path), new_folder(scratch))
    # onnxruntime takes external data only from the model's own folder, and best where it is aligned.
    with (model.folder / DATA_NAME).open("ab") as data:
        for tensor, place in hollow_tensors(model.proto):
            move_out(tensor, chunks(path, *place), data)
    content = model.proto.SerializeToString()
    if switch_off_training(model.proto):
        model.with_training_mode = ModelProto.FromString(content)
    return model


def write_back(path: Path, weights: Mapping[str, Array], metadata: Mapping[str, str], scratch: Path) -> Path:
    """Write a copy of the stored model with new weights and extra metadata, and return its path.

    Nothing else changes.
    """
    model = open_whole(path, scratch) if is_zip(path) else OnnxFile(_read_hollow(path), path.parent)
    changed = {}
    for name, values in weights.items():
        stored = model.program.stored[name]
        if isinstance(stored, StoredTensor) and (place := place_of(stored.proto)):
            changed[place] = np.ascontiguousarray(values, stored.dtype).reshape(-1).view(np.uint8).data
        else:
            stored.write(values)
    model.set_metadata(metadata)
    if model.zipped:
        written = model.save()
        (model.folder / DATA_NAME).unlink()
        return written
    written = new_folder(scratch) / MODEL_NAME
    write_filled(model.proto, path, changed, written)
    return written


def _read_hollow(path: Path) -> ModelProto:
    proto = read_hollow(path)
    check_declared(proto)
    return proto


def move_out(tensor: TensorProto, content: Iterable[bytes], data: BinaryIO) -> None:
    """Append a tensor's bytes to the data file, and point the tensor at them."""
    data.write(bytes(-data.tell() % _ALIGNMENT))
    offset = data.tell()
    data.writelines(content)
    tensor.ClearField("raw_data")
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", DATA_NAME), ("offset", offset), ("length", data.tell() - offset)):
        tensor.external_data.add(key=key, value=str(value))


def chunks(path: Path, offset: int = 0, length: int | None = None) -> Iterable[bytes]:
    """Yield `length` bytes of a file from `offset`, or all the rest, a mebibyte at a time."""
    left = path.stat().st_size - offset if length is None else length
    with path.open("rb") as file:
        file.seek(offset)
        while left and (chunk := file.read(min(left, 2**20))):
            left -= len(chunk)
            yield chunk
