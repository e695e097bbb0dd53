"""Turns Parquet's lists into what JSON Lines would have for them."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from onnxfit.user_text import is_unicode

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_LONGEST_CLASS_NAME = 256  # it is stored once for each word


def plain_value(value: Any, kind: pa.DataType) -> Any:
    """Give a value of this type the form that it had before it was saved."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(kind, pa.MapType) and pa.types.is_string(kind.key_type):
        return {key: plain_value(each, kind.item_type) for key, each in value}
    if isinstance(kind, pa.StructType):
        # A struct has the fields of all rows, so a null stands for a key that this one lacked. A chat template tells
        # the two apart, and only a message's content is null on purpose.
        present = [field for field in kind if value[field.name] is not None or field.name == "content"]
        return {field.name: plain_value(value[field.name], field.type) for field in present}
    if isinstance(kind, LISTS) and (pa.types.is_nested(kind.value_type) or isinstance(kind.value_type, pa.JsonType)):
        return [plain_value(each, kind.value_type) for each in value]
    return value


def holds_words(kind: pa.DataType) -> bool:
    return isinstance(kind, LISTS) and kind.value_type in (pa.string(), pa.large_string())


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Find the lists of whole numbers that Hugging Face's datasets saved as `ClassLabel`, and their classes' names."""
    try:
        features = dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}
    found = {}
    for field in schema:
        match features.get(field.name):
            case {"feature": {"_type": "ClassLabel", "names": list(names)}} | [{"names": list(names)}]:
                are_names = all(map(_is_a_name, names))
                if are_names and isinstance(field.type, LISTS) and pa.types.is_integer(field.type.value_type):
                    found[field.name] = names
    return found


def _is_a_name(name: object) -> bool:
    return isinstance(name, str) and len(name) <= _LONGEST_CLASS_NAME and is_unicode(name)


def are_classes(lists: pa.Array, count: int) -> bool:
    """Whether each number in these lists stands for one of so many classes, unlike the -100 of an ignored token."""
    numbers = lists.flatten()
    least, most = (each.as_py() for each in pc.min_max(numbers).values())
    return not numbers.null_count and (least is None or 0 <= least <= most < count)


def named_classes(lists: pa.Array, names: list[str]) -> list[list[str] | None]:
    return [None if row is None else [names[number] for number in row] for row in lists.to_pylist()]
