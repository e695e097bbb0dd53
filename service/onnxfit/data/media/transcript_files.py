"""Finds transcripts that are in no table: in lists of names and texts, or in a text file beside each file."""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from onnxfit.data.media.archive import Archive
from onnxfit.data.media.names import FileIndex, mostly
from onnxfit.data.media.paths import part_of_file, wrapper_of
from onnxfit.data.parts import Part
from onnxfit.errors import InvalidDataset, TooLarge, listed

_LARGEST_LIST, _LARGEST_TEXT = 2**27, 2**20
_BESIDE = [".gt.txt", ".normalized.txt", ".txt", ".lab"]
_OF_A_RECOGNISER = re.compile(r"gt|label|rec|train|val|test|annot|transcr|lines|words", re.IGNORECASE)  # a list's name
_LINES_TRIED = 20
# With a tab, as PaddleOCR's; with a bar, as LJ Speech's; in quotes, as ICDAR's; and with a space, as LibriSpeech's.
_FORMS = [r"([^\t]+)\t(.*)", r"([^|]+)\|(?:.*\|)?(.*)", r'([^,]+), "(.*)"', r"([^,\s]+),(.*)", r"(\S+) +(.*)"]


class Transcript(NamedTuple):
    file: str
    text: str
    source: str  # the path of the file that has the text
    part: Part | None = None  # by the name of its list


def find_transcripts(
    archive: Archive, others: list[str], files: list[str], index: FileIndex, has_class_folders: bool
) -> list[Transcript]:
    """Read the texts of the archive's files. There are none unless it has one of the two layouts.

    Folders that could be classes give way only to texts that say more than they do. A classifier's images may come with
    captions or lists of their own, so for images those texts must also have a recogniser's form and name.
    """
    if not has_class_folders:
        return _in_files(archive, others, files, index, _BESIDE, _FORMS)
    forms = None
    if index.medium.kind == "image":
        forms, others = 1, [path for path in others if _OF_A_RECOGNISER.search(posixpath.basename(path))]
    try:
        found = _in_files(archive, others, files, index, _BESIDE[:forms], _FORMS[:forms])
    except (InvalidDataset, TooLarge):
        return []
    folders = {posixpath.dirname(each.file) for each in found}
    says_more = len({each.text for each in found}) > 2 * len(folders)
    return found if says_more and not mostly("\t" in each.text for each in found) else []


def _in_files(
    archive: Archive, others: list[str], files: list[str], index: FileIndex, suffixes: list[str], forms: list[str]
) -> list[Transcript]:
    stems = {file: index.medium.without_suffix(file) for file in files}
    present = set(others)
    for suffix in suffixes:
        sources = {file: stem + suffix for file, stem in stems.items() if stem + suffix in present}
        if 2 * len(sources) > len(files):
            return [Transcript(file, archive.text(path, _LARGEST_TEXT).strip(), path) for file, path in sources.items()]

    lists = [path for path in others if posixpath.splitext(path)[1].lower() in (".txt", ".list", "")]
    wrapper = wrapper_of([*lists, *files])
    found: dict[str, Transcript] = {}
    for path in lists:
        for transcript in _in_a_list(archive, path, part_of_file(path.removeprefix(wrapper)), index, forms):
            earlier = found.setdefault(transcript.file, transcript)
            if earlier.text != transcript.text:
                sources_named = listed(dict.fromkeys([earlier.source, path]))
                raise InvalidDataset(f"{transcript.file!r} has two different texts, in {sources_named}. Keep one.")
            if (transcript.part or Part.TRAIN) > (earlier.part or Part.TRAIN):  # beside a list of all files
                found[transcript.file] = transcript
    return list(found.values())


def _in_a_list(
    archive: Archive, path: str, part: Part | None, index: FileIndex, forms: list[str]
) -> Iterable[Transcript]:
    """Read a list, if most of its first lines begin with a file's name. Any later line must."""
    try:
        lines = re.split(r"\r\n|[\r\n]", archive.text(path, _LARGEST_LIST))
    except InvalidDataset:  # it is no text
        return
    first = [line for line in lines if line.strip()][:_LINES_TRIED]
    for form in map(re.compile, forms):
        if mostly(bool((pair := form.fullmatch(line)) and index.closest(pair[1], path)) for line in first):
            break
    else:
        return
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        pair = form.fullmatch(line)
        name, text = pair.groups() if pair else (line, "")
        named = index.closest(name, path)
        if len(named) != 1:
            fault = f"could be any of {listed(named)}" if named else f"is no {index.medium.noun} in the archive"
            raise InvalidDataset(f"{path!r}, line {number}: {name[:200]!r} {fault}.", f"unknown_{index.medium.noun}")
        yield Transcript(named[0], text.strip(), path, part)
