"""What the paths in an archive say: their stems, the folders that only wrap them, and the parts that they lie in."""

import posixpath
from collections.abc import Iterable

from onnxfit.data.parts import Part, part_named


def stem_of(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def folders_of(path: str, wrapper: str = "") -> list[str]:
    """The names of the folders that a file lies in, from the outermost one within the `wrapper`."""
    return path.removeprefix(wrapper).split("/")[:-1]


def wrapper_of(paths: Iterable[str]) -> str:
    """The folder that all these files lie in, with a final slash. It is empty if there is none."""
    folder = posixpath.commonpath({posixpath.dirname(path) for path in paths} or {""})
    return f"{folder}/" if folder else ""


def nearest_part(path: str) -> Part | None:
    """The part that one of a file's two innermost folders names, as in `val/images/1.jpg` or `images/val/1.jpg`."""
    named = (part_named(folder) for folder in reversed(folders_of(path)[-2:]))
    return next((part for part in named if part is not None), None)


def part_of_file(path: str) -> Part | None:
    """The part that a list, a table or a file of annotations is about, by its own name or else by its folders."""
    part = part_named(stem_of(path.removesuffix(".gz")))
    return nearest_part(path) if part is None else part


def are_in_other_parts(first: str, second: str) -> bool:
    """Whether two files lie in the folders of two parts, so that one is no name or annotation of the other."""
    wrapper = wrapper_of([first, second])
    parts = {nearest_part(path.removeprefix(wrapper)) for path in (first, second)}
    return len(parts - {None}) > 1


def in_part(paths: list[str], list_path: str) -> list[str]:
    """Among files of one name, keep those that lie in the part which a list is about, if there are any."""
    if len(paths) < 2 or (part := part_of_file(list_path)) is None:
        return paths
    return [path for path in paths if nearest_part(path) == part] or paths
