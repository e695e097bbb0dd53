"""Stored models: opening one, and writing it back with new numbers.

A stored model is one ONNX file with its weights inside. Protobuf ends at 2 GB, so a larger one is a zip of
`model.onnx` and `model.onnx.data`. Either way its large tensors are used where they lie, and it is never changed.
"""

import hashlib
import struct
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

from onnx import ModelProto

from onnxfit.archives import is_zip
from onnxfit.errors import TooLarge
from onnxfit.graph.configs import Configs
from onnxfit.graph.hollow import filled, read_hollow
from onnxfit.graph.ir import Program
from onnxfit.graph.limits.declared import check_declared
from onnxfit.graph.lowering import lower
from onnxfit.graph.merged_decoders import keep_prompt_branch
from onnxfit.graph.protos import external_tensors, switch_off_training
from onnxfit.graph.quantised.float_form import FloatForm, float_form_of
from onnxfit.graph.spans import Piece, Span, blocks_of, point_at
from onnxfit.graph.stored import Array, StoredTensor

MODEL_NAME, DATA_NAME = "model.onnx", "model.onnx.data"
LARGEST_PROTO = 2**31 - 2**20  # leaves room for the metadata that retraining adds
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip's member; it ends with the lengths of the name and the extras


@dataclass
class OnnxFile:
    """An opened model: its protobuf message, and the folder of the file that holds its large tensors."""

    proto: ModelProto
    folder: Path
    zipped: bool = False
    # The model as uploaded, which is what its users run. Set only if training mode was switched off in `proto`.
    with_training_mode: ModelProto | None = None
    configs: Configs = field(default_factory=Configs)
    # A merged decoder as uploaded. `proto` then has only its branch for a prompt, which ignores the cache.
    with_both_branches: ModelProto | None = None

    @cached_property
    def as_written(self) -> Program:
        """The graph with the file's own operators and tensors, even if they are quantised."""
        return lower(self.proto, self.folder)

    @cached_property
    def float_form(self) -> FloatForm:
        return float_form_of(self.as_written, self.proto.graph)

    @property
    def program(self) -> Program:
        """The graph that is analysed and trained."""
        return self.float_form.program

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
        return replace(self, with_training_mode=None)

    def with_its_cache(self) -> "OnnxFile":
        """Return the model as it is run to generate text, which for a merged decoder takes both branches."""
        if self.with_both_branches is None:
            return self
        return OnnxFile(self.with_both_branches, self.folder, self.zipped, configs=self.configs)

    def set_metadata(self, values: Mapping[str, str]) -> None:
        entries = {entry.key: entry for entry in self.proto.metadata_props}
        for key, value in values.items():
            entry = entries.get(key) or self.proto.metadata_props.add(key=key)
            entry.value = value


@dataclass(frozen=True)
class StoredModel:
    """A stored model's file, perhaps with changes to its graph that are not written yet."""

    path: Path
    edited: bytes | None = None  # the model without its large tensors, in place of the file's own
    configs: Configs = field(default_factory=Configs)  # they came with the file, and are never written into it

    def read(self) -> OnnxFile:
        """Open the model exactly as it is stored, to edit it. Its large tensors point into the file.

        The limits are checked again, since they may have been lowered after the upload.
        """
        file, data = self.path.resolve(), self._zipped_data  # onnxruntime follows no link out of a folder
        if self.edited is not None:
            proto = ModelProto.FromString(self.edited)
        elif data:
            with zipfile.ZipFile(file) as archive:
                proto = ModelProto.FromString(archive.read(MODEL_NAME))
            _relocate(proto, file.name, data.offset)
        else:
            proto = read_hollow(file)
        check_declared(proto)
        return OnnxFile(proto, file.parent, zipped=bool(data), configs=self.configs)

    def open(self) -> OnnxFile:
        """Open the model to compute with. Holding or copying it costs little memory.

        Training mode is switched off in it, since the trainer sets the mode itself. Of a merged decoder it has one
        branch, so that its layers are found, fused and packed like any other model's.
        """
        model = self._runnable()
        if keep_prompt_branch(model.proto):
            model.with_both_branches = self._runnable().proto
        if switch_off_training(model.proto):
            model.with_training_mode = self._runnable().proto
            keep_prompt_branch(model.with_training_mode)
        return model

    def with_graph(self, proto: ModelProto, scratch: Path) -> "StoredModel":
        """Return the model with `proto`, which came from `read` and was edited, in place of its own."""
        if self._zipped_data:  # only writing a zip tells its bytes, and so its hash
            return StoredModel(self._write(proto, {}, scratch), configs=self.configs)
        if sum(map(len, self._filled(proto, {}))) >= 2**31:
            raise TooLarge("With its new head, the model would pass the 2 GB that one ONNX file can hold.")
        return StoredModel(self.path, proto.SerializeToString(), self.configs)

    def write_back(self, weights: Mapping[str, Array], metadata: Mapping[str, str], scratch: Path) -> Path:
        """Write a copy of the model with new weights and extra metadata, and return its path. Nothing else changes."""
        model = self.read()
        changed = {}
        for name, values in weights.items():
            stored = model.as_written.stored[name]
            values = values.reshape(stored.shape)
            if isinstance(stored, StoredTensor) and (span := stored.span):
                changed[span] = stored.bytes_of(values)
            else:
                stored.write(values)
        model.set_metadata(metadata)
        return self._write(model.proto, changed, scratch)

    def sha256(self) -> str:
        """Hash the model's file, as it would be if it were written."""
        pieces: list[Piece] = [Span(self.path, 0, self.path.stat().st_size)]
        if self.edited is not None:
            pieces = self._filled(self.read().proto, {})
        digest = hashlib.sha256()
        for block in blocks_of(pieces):
            digest.update(block)
        return digest.hexdigest()

    @cached_property
    def _zipped_data(self) -> Span | None:
        """Where the data file lies, if the model is a zip. Its members are never compressed."""
        if not is_zip(self.path):
            return None
        with zipfile.ZipFile(self.path) as archive:
            member = archive.getinfo(DATA_NAME)
        header = Span(self.path, member.header_offset, _LOCAL_HEADER.size).read()
        start = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
        return Span(self.path.resolve(), start, member.file_size)

    def _runnable(self) -> OnnxFile:
        """Read the model, and leave only what onnxruntime knows in its external tensors: a place in this one file."""
        model = self.read()
        _relocate(model.proto, self.path.resolve().name)
        return model

    def _filled(self, proto: ModelProto, changed: Mapping[Span, memoryview]) -> list[Piece]:
        return filled(proto, self.path.resolve().parent, changed)

    def _write(self, proto: ModelProto, changed: Mapping[Span, memoryview], scratch: Path) -> Path:
        if not (data := self._zipped_data):
            return write_model(self._filled(proto, changed), None, scratch)
        _relocate(proto, DATA_NAME, -data.offset)
        return write_model([proto.SerializeToString(deterministic=True)], data.replacing(changed), scratch)


def open_model(path: Path) -> OnnxFile:
    """Open a stored model to compute with. Its file must stay for as long as it is used."""
    return StoredModel(path).open()


def write_model(model: Iterable[Piece], data: Iterable[Piece] | None, scratch: Path) -> Path:
    """Write a model in the stored form, and return its path. With the pieces of a data file, that is a zip."""
    folder = new_folder(scratch)
    if data is None:
        with (folder / MODEL_NAME).open("wb") as file:
            file.writelines(blocks_of(model))
        return folder / MODEL_NAME
    with zipfile.ZipFile(folder / "model.zip", "w") as archive:
        for name, pieces in ((MODEL_NAME, model), (DATA_NAME, data)):
            # A fresh ZipInfo has a fixed date, so equal models give equal bytes.
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                member.writelines(blocks_of(pieces))
    return folder / "model.zip"


def new_folder(scratch: Path) -> Path:
    return Path(mkdtemp(dir=scratch))


def _relocate(proto: ModelProto, location: str, shift: int = 0) -> None:
    """Point all external tensors into the file `location`, at their offsets plus `shift`."""
    for tensor in external_tensors(proto):
        span = Span.of(tensor, Path())
        tensor.ClearField("external_data")
        point_at(tensor, location, span.offset + shift, span.length)
