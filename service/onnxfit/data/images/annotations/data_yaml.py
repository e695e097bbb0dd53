"""Reads the `data.yaml` of a YOLO dataset: its classes, and where its parts lie. No other key is acted on."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxfit.data.images.annotations.objects import MOST_CLASSES, bad_annotation, checked_names
from onnxfit.data.images.files import IMAGES
from onnxfit.data.media.archive import Archive, clean_path
from onnxfit.data.media.names import FileIndex
from onnxfit.data.media.own_parts import Claims, listed_files
from onnxfit.data.media.paths import folders_of, nearest_part, stem_of
from onnxfit.data.media.remarks import Remarks
from onnxfit.data.parts import Part
from onnxfit.errors import first_line

_LARGEST_FILE = 2**18
_MOST_ALIASES, _MOST_LEVELS = 8, 16
_MOST_PLACES = 1000
_KEYS = {"train": Part.TRAIN, **dict.fromkeys(("val", "valid", "validation"), Part.VALIDATION), "test": Part.TEST}


@dataclass(frozen=True)
class DataYaml:
    """What a `data.yaml` says."""

    path: str
    names: dict[int, str]  # by class number
    count: int  # of classes, or 0 if it does not say
    has_key_points: bool
    root: str
    places: list[tuple[Part, str]]  # folders, or lists of images

    def claims(
        self, archive: Archive, images: Sequence[str], others: Sequence[str], remarks: Remarks
    ) -> tuple[Claims, set[str]]:
        """Find the images of each part. Returns their claims, and the lists that were read."""
        inside: dict[str, list[str]] = defaultdict(list)
        for image in images:
            folders = folders_of(image)
            for depth in range(len(folders) + 1):
                inside["/".join(folders[:depth])].append(image)
        claims: Claims = defaultdict(set)
        lists = set()
        index = FileIndex(images, IMAGES)
        for part, place in dict.fromkeys(self.places):
            is_list = place.lower().endswith(".txt")
            found = self._find(place, others if is_list else list(inside))
            if found is None:
                if part != Part.TEST:  # Roboflow names a test folder whether or not it made one
                    sentence = f"The archive lacks {{}} of the folders or lists that {self.path!r} names"
                    remarks.add("images_missing", sentence, place)
                continue
            if not is_list:
                named = inside[found]
            else:
                lists.add(found)
                named, unknown = listed_files(archive, found, index)
                remarks.add("images_missing", f"{{}} of the lines of {found!r} name no image, or several", *unknown)
            for image in named:
                claims[image].add(part)
        return dict(claims), lists

    def _find(self, place: str, paths: Sequence[str]) -> str | None:
        """Find a folder or a list. The path may be its author's own, so the longest ending that fits counts."""
        folder = posixpath.dirname(self.path)
        for start in (posixpath.join(folder, clean_path(self.root)), folder):
            exact = clean_path(posixpath.normpath(posixpath.join(start, clean_path(place))))
            if exact in paths:
                return exact
        steps = clean_path(f"{self.root}/{place}").split("/")
        part = nearest_part(f"{clean_path(place)}/")
        for first in range(len(steps)):
            ending = "/".join(steps[first:])
            if part is not None and nearest_part(f"{ending}/") != part:  # `test/images` is not just any `images`
                break
            fitting = [path for path in paths if f"/{path}".endswith(f"/{ending}")]
            if fitting:
                return max(fitting, key=lambda path: (len(posixpath.commonpath([path, folder])), len(path)))
        return None


def read_data_yaml(archive: Archive, others: Sequence[str]) -> DataYaml | None:
    """Read the outermost YAML file that describes a dataset, preferring one called `data`.

    Refuses an archive of several datasets whose class numbers mean different things.
    """
    paths = [path for path in others if path.lower().endswith((".yaml", ".yml"))]
    paths.sort(key=lambda path: (stem_of(path).lower() != "data", path.count("/"), path))
    first = next(filter(None, (_read(archive, path) for path in paths)), None)
    if first is None:
        return None
    for path in paths:
        folder = posixpath.dirname(path)
        if folder == posixpath.dirname(first.path):
            continue
        has_labels = any(file.startswith(f"{folder}/") and "labels" in folders_of(file) for file in others)
        if has_labels and (other := _read(archive, path)) and other.names != first.names:
            fault = f"the classes are not those of {first.path!r}. Upload each dataset as an archive of its own"
            raise bad_annotation(path, fault)
    return first


def _read(archive: Archive, path: str) -> DataYaml | None:
    text = archive.text(path, _LARGEST_FILE)
    if "names" not in text and not ("nc" in text and "train" in text):
        return None
    fields = _parsed(text, path)
    if isinstance(fields, dict) and ("names" in fields or {"nc", "train"} <= fields.keys()):
        return _described(fields, path)
    return None


def _parsed(text: str, path: str) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError
    from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent

    try:
        # The base loader keeps every value as text, so `no` and `007` stay names. It builds no objects from tags.
        aliases = depth = 0
        for event in YAML(typ="base", pure=True).parse(text):
            aliases += isinstance(event, AliasEvent)
            depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
            if aliases > _MOST_ALIASES or depth > _MOST_LEVELS:
                raise bad_annotation(path, f"it has over {_MOST_ALIASES} aliases, or {_MOST_LEVELS} levels of nesting")
        return YAML(typ="base", pure=True).load(text)
    except (YAMLError, RecursionError, ValueError, TypeError, AssertionError) as error:
        where = getattr(error, "problem_mark", None)
        problem = f"{getattr(error, 'problem', '')} in line {where.line + 1}" if where else first_line(error)
        raise bad_annotation(path, f"it is not valid YAML: {problem[:300]}") from None


def _described(fields: dict[Any, Any], path: str) -> DataYaml:
    names = fields.get("names") or {}
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(_is_count(key) and isinstance(name, str) for key, name in names.items()):
        raise bad_annotation(path, "`names` is neither a list of names, nor names by class number")
    by_number = dict(zip(map(int, names), checked_names(list(names.values()), path), strict=True))
    places = []
    for key, part in _KEYS.items():
        given = fields.get(key) or []
        given = given if isinstance(given, list) else [given]
        if len(given) > _MOST_PLACES or not all(isinstance(place, str) and len(place) < 2048 for place in given):
            raise bad_annotation(path, f"`{key}` is neither a path nor a list of up to {_MOST_PLACES:,} paths")
        places += [(part, place) for place in given if place not in ("null", "~", "None")]
    root = fields.get("path")
    count = int(fields["nc"]) if _is_count(fields.get("nc")) else 0
    return DataYaml(path, by_number, count, "kpt_shape" in fields, root[:2048] if isinstance(root, str) else "", places)


def _is_count(text: object) -> bool:
    return isinstance(text, str) and text.isdecimal() and len(text) < 9 and int(text) < MOST_CLASSES
