"""Puts a spec together from a file and from options."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from onnxfit.cli import earlier_jobs
from onnxfit.cli.printing import Printer
from onnxfit.client.specs import as_json, checked_spec, spelt_out
from onnxfit.errors import InvalidInput, InvalidSpec, first_line
from onnxfit.spec import EvaluationSpec, JobSpec
from onnxfit.spec.reading import MAX_SPEC_BYTES, read_json

_ADDED_TO = ("require", "ignore", "freeze")  # an option must not lift what the file forbids
_REQUIREMENT = re.compile(r"\s*(?P<metric>[^<>=+]+?)\s*(?:(?P<sign>>=|<=|\+)\s*(?P<number>\S+))?\s*")
_BOUNDS = {">=": "at_least", "<=": "at_most", "+": "min_gain"}
_MOST_YAML_VALUES = 10**6  # aliases let a short file stand for any number


def compose(file: Path | None, fields: dict[str, Any], assignments: list[str] | None) -> dict[str, Any]:
    """Build a spec from a file, then the options' `fields`, then the `--set` assignments.

    `fields` are keyed by dotted path, and are None or empty where the option was not given.
    """
    spec = spelt_out(_spec_in(file)) if file else {}
    for path, value in fields.items():
        if path in _ADDED_TO and isinstance(spec.get(path), list):
            spec[path] += value or []
        elif value is not None and value != []:
            _assign(spec, path, value)
    for path, text in pairs("--set", assignments):
        _assign(spec, path, _read_yaml(text, f"--set {path}"))
        spec = spelt_out(spec)
    return spec


def common_fields(
    target: list[str] | None, ignore: list[str] | None, loss: str | None, drop_missing: bool, batch_size: int | None
) -> dict[str, Any]:
    """Map the options that `train` and `evaluate` share to fields of the spec."""
    return {
        "target": _one_or_list(target),
        "ignore": ignore,
        "losses.0.kind": loss,
        "missing": "drop" if drop_missing else None,
        "batch_size": batch_size,
    }


def window_fields(
    order_by: list[str] | None, series: list[str] | None, length: int | None, horizon: int | None
) -> dict[str, Any]:
    """Map the options that cut a long table into windows to fields of the spec."""
    return {
        "window.order_by": _one_or_list(order_by),
        "window.series": _one_or_list(series),
        "window.length": length,
        "window.horizon": horizon,
    }


def state_given(texts: list[str] | None) -> dict[str, str] | None:
    """Parse `--state` into the spec's field."""
    if not texts:
        return None
    return {} if texts == ["none"] else dict(pairs("--state", texts))


def _one_or_list(columns: list[str] | None) -> str | list[str] | None:
    return columns[0] if columns and len(columns) == 1 else columns


def with_pixels(spec: dict[str, Any], text: str | None) -> dict[str, Any]:
    """Give the spec's columns of images, or all if it names none, the scaling that `--pixels` asks for."""
    entries = spec.get("preprocess") or {}
    if text is None or not isinstance(entries, dict):
        return spec
    named = {name: each for name, each in entries.items() if isinstance(each, dict) and each.get("kind") != "text"}
    scaling = {"kind": "image", "scale": None, "mean": None, "std": None} | _pixel_scaling(text)
    scaled = {name: entry | {"preset": None} | scaling for name, entry in (named or {"*": {}}).items()}
    return spec | {"preprocess": entries | scaled}


def with_audio(spec: dict[str, Any], **fields: int | None) -> dict[str, Any]:
    """Give the spec's columns of audio, or all if it names none, those of these fields that are set."""
    entries = spec.get("preprocess") or {}
    given = {field: value for field, value in fields.items() if value is not None}
    if not given or not isinstance(entries, dict):
        return spec
    named = {name: each for name, each in entries.items() if isinstance(each, dict) and each.get("kind") == "audio"}
    changed = {name: entry | given for name, entry in (named or {"*": {"kind": "audio"}}).items()}
    return spec | {"preprocess": entries | changed}


def _pixel_scaling(text: str) -> dict[str, Any]:
    """Parse `--pixels` into fields of `preprocess`."""
    if text.lower() == "imagenet":
        return {"preset": "imagenet"}
    with suppress(ValueError):
        if "/" in text:
            mean, std = ([float(number) for number in part.split(",")] for part in text.split("/"))
            return {"scale": 1, "mean": mean, "std": std}
        low, high = map(float, text.split(".."))
        if low < high:
            return {"scale": (high - low) / 255, "mean": 0 - low}
    raise InvalidInput(f"--pixels {text!r}: write imagenet, a range such as 0..1 or -1..1, or MEAN/STD as in 127/128.")


def hold_rows_out(spec: dict[str, Any], *, wanted: bool) -> None:
    """Turn validation on, even with a given rate, unless the spec decides it. Turn it off if it is not `wanted`."""
    if not wanted:
        spec["validation"] = None
    elif spec.get("validation", "auto") == "auto":
        spec["validation"] = {}
    elif isinstance(validation := spec["validation"], dict) and validation.get("fraction") is not None:
        for field in ("dataset_id", "folds", "part"):  # the file's, where an option has given a fraction
            validation.pop(field, None)


def without_training(spec: dict[str, Any]) -> dict[str, Any]:
    """Return the checked part of a job's spec that an evaluation takes. Columns that split the rows are ignored."""
    of_training = JobSpec.model_fields.keys() - EvaluationSpec.model_fields.keys()
    if of_training & spec.keys():  # a job's `part` is the one that it trains on
        of_training.add("part")
    kept = checked_spec(EvaluationSpec, {field: value for field, value in spec.items() if field not in of_training})
    validation = spec.get("validation")
    if isinstance(validation, dict) and not kept.get("inputs"):
        splitting = filter(None, map(validation.get, ("group_by", "order_by")))
        kept["ignore"] = [*kept.get("ignore", []), *splitting]
    return kept


def requirement(text: str) -> dict[str, Any]:
    """Parse a `--require` rule, such as `accuracy>=0.9`."""
    if parts := _REQUIREMENT.fullmatch(text):
        bound = {_BOUNDS[parts["sign"]]: _read_yaml(parts["number"], "--require")} if parts["sign"] else {}
        return {"metric": parts["metric"], **bound}
    raise InvalidInput(f"--require {text!r}: write it like 'accuracy>=0.9', 'rmse<=2', 'auc+0.01' or 'loss'.")


def pairs(option: str, texts: list[str] | None) -> list[tuple[str, str]]:
    """Split each `NAME=VALUE` that was given to `option`."""
    for text in texts or ():
        if "=" not in text:
            raise InvalidInput(f"{option} {text!r}: write it as NAME=VALUE.")
    return [text.partition("=")[::2] for text in texts or ()]


def _spec_in(file: Path) -> dict[str, Any]:
    """Read the spec in a file, which holds either a spec or a whole job to run again."""
    content = _read_file(file)
    if not earlier_jobs.is_job(content):
        return content
    spec, warnings = earlier_jobs.spec_to_repeat(content)
    Printer().warn(warnings)
    return spec


def _read_file(file: Path) -> dict[str, Any]:
    try:
        with file.expanduser().open("rb") as opened:
            content = opened.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"The spec {str(file)!r} cannot be read: {error.strerror}.", "unreadable_file") from None
    if len(content) > MAX_SPEC_BYTES:
        raise InvalidSpec(f"The spec {str(file)!r} is larger than the limit of {MAX_SPEC_BYTES:,} bytes.")
    if file.suffix.lower() == ".json":
        return read_json(content)
    spec = _read_yaml(content, f"The spec {str(file)!r}")
    if not isinstance(spec, dict):
        raise InvalidSpec(f"The spec {str(file)!r} must have fields, such as `epochs: 20`.")
    return spec


def _read_yaml(text: bytes | str, source: str) -> Any:
    """Parse YAML 1.2, in which `on` is a string and 1e-3 a number. Aliases are expanded into copies."""
    try:
        value = YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        place = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InvalidSpec(f"{source} is not valid YAML{place}: {error.problem}.", "invalid_yaml") from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise InvalidSpec(f"{source} is not valid YAML: {first_line(error)}.", "invalid_yaml") from None
    waiting = [value]
    count = 0
    while waiting:
        part = waiting.pop()
        count += 1
        if isinstance(part, dict):
            waiting += part.values()
        elif isinstance(part, list | tuple):
            waiting += part
        if count + len(waiting) > _MOST_YAML_VALUES:
            raise InvalidSpec(f"{source} has aliases that repeat it past {_MOST_YAML_VALUES:,} values.", "invalid_yaml")
    return as_json({"value": value})["value"]


def _assign(spec: dict[str, Any], path: str, value: Any) -> None:
    """Set the field at a dotted path, making sections on the way. A number indexes a list, or appends at its end."""
    steps = path.split(".")
    section: Any = spec
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        key: str | int = step
        if isinstance(section, list) and step.isdecimal() and int(step) <= len(section):
            key = int(step)
            if key == len(section):
                section.append(None)
        elif isinstance(section, dict):
            section.setdefault(key, None)
        else:
            raise InvalidSpec(f"{path}: the spec has no place for {step!r} there.")
        if following is None:
            section[key] = value
        elif section[key] in (None, "auto"):
            section[key] = [] if following.isdecimal() else {}
        section = section[key]
