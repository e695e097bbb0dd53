"""Finds a model's state: the inputs that its own outputs feed in the next call."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from onnxfit.data.binding import Source, column_like, columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, inputs_of, outputs_of, recorded
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Constant, JobSpec
from onnxfit.transformer_names import is_cache_input

ZEROS = Constant(value=0)

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_OF_THE_OLD = frozenset({"in", "input", "i", "prev", "previous", "old", "init", "initial", "past"})
_OF_THE_NEW = frozenset({"out", "output", "o", "new", "next", "n", "updated", "final", "present"})
_OF_A_STATE = re.compile(r"[hc]x?\d*$|.*(state|hidden|cell|cache|mem|recurrent|context|buffer|lstm|gru|rnn)")


def state_pairs(spec: JobSpec, model: OnnxFile, dataset: ColumnDataset) -> dict[str, str]:
    """For each state input, name the output that feeds it: as the spec says, or else where names leave no doubt."""
    if spec.state is not None:
        _check_pairs(spec.state, model)
        return spec.state
    pairs = pairs_by_name(model)
    if not pairs:
        return {}
    earlier = recorded(model, INPUTS_KEY)

    def has_a_column(name: str) -> bool:
        if (source := _given(name, spec.inputs)) is not None:
            return bool(columns_of(source))
        return any(column_like(dataset, str(column)) for column in (name, *earlier.get(name, ())))

    # Data may come and go under such names too, as with `audio_in` and `audio_out`.
    if any(has_a_column(name) and is_named_like_a_state(name) for name in pairs):
        return {}
    pairs = {name: output for name, output in pairs.items() if not has_a_column(name)}
    others = [info.name for info in inputs_of(model) if info.name not in pairs and info.shape not in ([], [1])]
    has_a_result = any(info.name not in pairs.values() for info in outputs_of(model))
    for_data = next((name for name in pairs if not is_named_like_a_state(name)), None)
    if others and (has_a_result or not for_data):
        return pairs
    return {name: output for name, output in pairs.items() if for_data and name != for_data}


def zeros_for_the_state(spec: JobSpec, model: OnnxFile, dataset: ColumnDataset) -> dict[str, Source]:
    """Give zeros to each state input that the spec's `inputs` do not feed."""
    return {name: ZEROS for name in state_pairs(spec, model, dataset) if _given(name, spec.inputs) is None}


def pairs_by_name(model: OnnxFile) -> dict[str, str]:
    """Pair inputs with outputs of the same type and shape whose names differ only as old does from new."""
    inputs = {info.name: info for info in inputs_of(model) if not is_cache_input(info.name)}
    outputs = {info.name: info for info in outputs_of(model)}
    pairs: dict[str, str] = {}
    # `h0` goes with `h0_out` before it goes with `hn`, `h1` or `h`.
    for old_ending, new_ending in (("", ""), ("", "n"), ("0", "n"), ("0", "1"), ("0", "t"), ("0", ""), ("1", "")):
        old = _by_stem([name for name in inputs if name not in pairs], _OF_THE_OLD, old_ending)
        new = _by_stem([name for name in outputs if name not in pairs.values()], _OF_THE_NEW, new_ending)
        for stem in old.keys() & new.keys():
            is_plain = not (old_ending or new_ending) or _OF_A_STATE.match(stem)
            if is_plain and _could_feed(outputs[new[stem]], inputs[old[stem]]):
                pairs[old[stem]] = new[stem]
    return {name: pairs[name] for name in inputs if name in pairs}


def pairs_to_suggest(model: OnnxFile, constants: Iterable[str]) -> dict[str, str]:
    """Guess the `state` for a message. Those of the `constants` that names do not pair go by shape and order."""
    pairs, constants = pairs_by_name(model), set(constants)
    pairs = {name: output for name, output in pairs.items() if name in constants}
    for info in inputs_of(model):
        if info.name in constants and info.name not in pairs and info.shape and not is_cache_input(info.name):
            fitting = (each.name for each in outputs_of(model)[1:] if each.shape and _could_feed(each, info))
            if output := next((name for name in fitting if name not in pairs.values()), None):
                pairs[info.name] = output
    return pairs


def _check_pairs(state: Mapping[str, str], model: OnnxFile) -> None:
    inputs = {info.name: info for info in inputs_of(model)}
    outputs = {info.name: info for info in outputs_of(model)}
    for name, output in state.items():
        if name not in inputs:
            detail = f"`state` names the input {name!r}, but the model's inputs are {listed(inputs)}."
            raise InvalidSpec(
                f"{detail} Each key is an input, and its value the output that feeds it.", "unknown_input"
            )
        if output not in outputs:
            detail = f"`state` names the output {output!r}, but the model's outputs are {listed(outputs)}."
            raise InvalidSpec(detail, "unknown_output")
        old, new = inputs[name], outputs[output]
        if not _could_feed(new, old):
            raise InvalidSpec(
                f"In `state`, the output {output!r} ({new.dtype}, {new.shape}) cannot feed the input {name!r} "
                f"({old.dtype}, {old.shape}).",
                "shape_mismatch",
            )


def _could_feed(output: TensorInfo, info: TensorInfo) -> bool:
    """Whether the declared types agree, and the shapes do but for their free axes and those of size 1."""
    if output.dtype not in (info.dtype, "unknown"):
        return False
    if output.shape is None or info.shape is None:
        return True
    if len(output.shape) == len(info.shape):
        sizes = zip(output.shape, info.shape, strict=True)
        return all(new == old or not (isinstance(new, int) and isinstance(old, int)) for new, old in sizes)
    new, old = ([size for size in each.shape or () if isinstance(size, int) and size > 1] for each in (output, info))
    return new == old


def _stem(name: str, markers: frozenset[str], ending: str) -> str | None:
    """Spell a name without its words for old or new, and without `ending`. None if it lacks that, or all else."""
    words = [word.lower() for word in _WORD.findall(name.removesuffix(":0"))]
    if ending == "n" and words[:1] in (["hn"], ["cn"]):  # perhaps with a layer's number after it
        words, ending = [words[0][0], *words[1:]], ""
    kept = [word for word in words if word not in markers or word == ending]
    stem = "".join(kept)
    if not stem.endswith(ending) or not re.search("[a-z]", stem.removesuffix(ending)):
        return None
    return stem.removesuffix(ending)


def _by_stem(names: list[str], markers: frozenset[str], ending: str) -> dict[str, str]:
    """Index names by their stems, without those that share one."""
    stems = [_stem(name, markers, ending) for name in names]
    return {stem: name for stem, name in zip(stems, names, strict=True) if stem and stems.count(stem) == 1}


def is_named_like_a_state(name: str) -> bool:
    """Whether an input is called as states are, such as `h0`, `hidden` or `cache_in`."""
    return bool(_OF_A_STATE.match(_stem(name, _OF_THE_OLD, "") or ""))


def _given(name: str, inputs: Mapping[str, Source]) -> Source | None:
    """What the spec's `inputs` give this input, by its name or by a pattern."""
    if name in inputs:
        return inputs[name]
    return next((source for pattern, source in inputs.items() if fnmatchcase(name, pattern)), None)
