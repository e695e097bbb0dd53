"""Writes the manual's references from the code: `make docs`.

A page asks for one with `<!-- generated: NAME ARGUMENTS -->`, and all up to the next `<!-- end -->` is replaced.
"""

import inspect
import json
import re
from itertools import groupby
from pathlib import Path

from pydantic import ByteSize

import onnxfit
from onnxfit import spec
from onnxfit.settings import Settings

PAGES = sorted(Path(__file__).parent.glob("*.md"))
_REGION = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_WORDS = {"string": "text", "integer": "whole number", "number": "number", "boolean": "`true` or `false`"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_NO_REAL_BOUND = 1e15  # past this, a bound only keeps the arithmetic safe


def refreshed(page):
    def region(found):
        name, *arguments = found[2].split()
        return f"{found[1]}\n{_REFERENCES[name](*arguments)}\n\n{found[3]}"

    return _REGION.sub(region, page)


def _table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(
        f"| {' | '.join(' '.join(cell.split()).replace('|', '&#124;') for cell in line)} |" for line in lines
    )


def _split_default(description):
    """Where no value can stand for the default, a description ends by saying it."""
    meaning, _, default = " ".join((description or "").split()).partition("Default: ")
    return meaning, default.removesuffix(".")


def _settings(first, last):
    names, rows = list(Settings.model_fields), []
    for name in names[names.index(first) : names.index(last) + 1]:
        field = Settings.model_fields[name]
        meaning, default = _split_default(field.description)
        rows.append([f"`ONNXFIT_{name.upper()}`", default or _setting_text(field.default), meaning])
    return _table(["variable", "default", "meaning"], rows)


def _setting_text(value):
    if isinstance(value, ByteSize):
        return f"`{value.human_readable().replace('.0', '')}`"
    return "none" if value is None else f"`{str(value).lower()}`"


def _fields(schema, left_out=()):
    rows = []
    for name, field in schema["properties"].items():
        if name not in left_out:
            meaning, default = _split_default(field.get("description"))
            if not default and name in schema.get("required", ()):
                default = "required"
            elif not default and field.get("default") is not None:
                is_section = field["default"] and "](#" in _type_text(field)
                default = "its defaults" if is_section else f"`{json.dumps(field['default'])}`"
            rows.append([f"`{name}`", _type_text(field), default, meaning])
    return _table(["field", "takes", "default", "meaning"], rows)


def _type_text(field):
    if options := field.get("anyOf") or field.get("oneOf"):
        return " or ".join(dict.fromkeys(_type_text(each) for each in options if each.get("type") != "null"))
    if reference := field.get("$ref"):
        name = reference.rpartition("/")[2]
        return "any JSON" if name == "JsonValue" else f"[{name}](#{name.lower()})"
    if choices := field.get("enum") or ([field["const"]] if "const" in field else None):
        return ", ".join(f"`{each}`" for each in choices)
    if field["type"] in ("array", "object"):
        inner = _type_text(field.get("items") or field.get("additionalProperties") or field["prefixItems"][0])
        kind = "object" if field["type"] == "object" else "pair" if field.get("maxItems") == 2 else "list"
        return f"{kind} of ({inner})" if " or " in inner else f"{kind} of {inner}"
    bounds = [
        f"{sign} {field[key]:,.10g}" for key, sign in _BOUNDS.items() if abs(field.get(key, 1e99)) < _NO_REAL_BOUND
    ]
    return " ".join([_WORDS[field["type"]], ", ".join(bounds)]).strip()


def _sections():
    """In the order in which the spec mentions them."""
    parts = []
    whole = spec.JobSpec.model_json_schema()
    for name in dict.fromkeys(re.findall(r'"#/\$defs/(\w+)"', json.dumps([whole["properties"], whole["$defs"]]))):
        if "properties" in (schema := whole["$defs"][name]):
            parts += [f"### {name}", " ".join(schema["description"].split()), _fields(schema)]
    return "\n\n".join(parts)


def _methods():
    rows = []
    for name, method in vars(onnxfit.Client).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            signature = inspect.signature(method)
            bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()][1:]
            rows.append([f"`{name}{inspect.Signature(bare)}`", inspect.getdoc(method)])
    return _table(["method", "does"], rows)


def _operators():
    import onnxfit.runtime.ops  # noqa: F401  (fills the registry)
    from onnxfit.runtime.registry import operators

    parts = []
    for domain, entries in groupby([each for each in operators() if each.source != "plugin"], lambda each: each.domain):
        rows = [[name, str(next(versions).since)] for name, versions in groupby(entries, lambda each: each.name)]
        parts += [f"### {domain or 'ai.onnx'}", _table(["operator", "from opset"], rows)]
    return "\n\n".join(parts)


_REFERENCES = {
    "settings": _settings,
    "evaluation-fields": lambda: _fields(spec.EvaluationSpec.model_json_schema()),
    "job-fields": lambda: _fields(spec.JobSpec.model_json_schema(), spec.EvaluationSpec.model_fields),
    "sections": _sections,
    "methods": _methods,
    "operators": _operators,
}

if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
