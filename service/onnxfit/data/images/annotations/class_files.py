"""Reads the files in which datasets list their classes, such as `classes.txt`, `obj.names` and `labelmap.txt`."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass

from onnxfit.data.images.annotations.objects import checked_names
from onnxfit.data.media.archive import Archive

_LARGEST_FILE = 2**22
_FILE_NAME = re.compile(
    r"_?(class(es)?([-_]?(names?|dict|list|map))?|labels?([-_]?(names?|map|colou?rs))?)\.(txt|csv)|.*\.(names|labels)",
    re.IGNORECASE,
)
_LONGEST_LINE = 1024
_COLOUR = r"(?P<red>\d{1,3})[\s,;]+(?P<green>\d{1,3})[\s,;]+(?P<blue>\d{1,3})"
_NUMBER = r"(?P<number>\d{1,5})"
# The first of these that fits all of a file's lines, or all but a header, is its layout.
_LAYOUTS = [
    re.compile(rf"(?P<name>[^:]+):{_COLOUR}(:.*)?"),  # CVAT's
    re.compile(rf"(?P<name>[^,;]+)[,;]\s*{_COLOUR}([,;].*)?"),
    re.compile(rf"{_COLOUR}\s+(?P<name>.+)"),
    re.compile(rf"{_NUMBER}\s*[,;:\t ]\s*(?P<name>[^\s,;:].*)"),
    re.compile(rf"(?P<name>[^,;:]+)[,;:]\s*{_NUMBER}"),
]


@dataclass(frozen=True)
class ClassFile:
    """The classes that a file lists."""

    path: str
    names: dict[int, str]  # by class number
    colours: dict[int, int]  # for each colour as 0xRRGGBB, its class number. It is empty if the file has none.


def is_class_file(path: str) -> bool:
    return bool(_FILE_NAME.fullmatch(posixpath.basename(path)))


def read_class_files(archive: Archive, others: Iterable[str]) -> list[ClassFile]:
    """Read the lists of classes among these files, the outermost first."""
    paths = sorted(filter(is_class_file, others), key=lambda path: (path.count("/"), path))
    files = (_read(archive, path) for path in paths if archive.members[path].size <= _LARGEST_FILE)
    return [file for file in files if file.names]


def _read(archive: Archive, path: str) -> ClassFile:
    lines = [line.strip()[:_LONGEST_LINE] for line in archive.text(path, _LARGEST_FILE).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    is_table = path.lower().endswith(".csv")
    for layout in _LAYOUTS:
        matches = [layout.fullmatch(line.replace('"', "")) for line in lines]
        if is_table and matches and not matches[0]:
            del matches[0]
        entries = [match.groupdict() for match in matches if match]
        if not entries or len(entries) < len(matches):
            continue
        numbers = [int(entry.get("number", place)) for place, entry in enumerate(entries)]
        # Names may begin with a number of their own, as `10 euros` does. Class numbers begin with 0 or 1.
        if len(set(numbers)) < len(numbers) or min(numbers) > 1:
            continue
        names = checked_names([entry["name"] for entry in entries], path)
        if "number" in entries[0] and len(set(names)) < len(names) and min(numbers):  # as in `1 euro` and `2 euro`
            continue
        colours = {}
        for number, entry in zip(numbers, entries, strict=True):
            if "red" in entry:
                colours[int(entry["red"]) << 16 | int(entry["green"]) << 8 | int(entry["blue"])] = number
        return ClassFile(path, dict(zip(numbers, names, strict=True)), colours)
    if is_table:  # of something else, such as each image's label
        return ClassFile(path, {}, {})
    # labelme's lists begin with an entry for the number -1.
    lines = [line for line in lines if line != "__ignore__"]
    return ClassFile(path, dict(enumerate(checked_names(lines, path))), {})
