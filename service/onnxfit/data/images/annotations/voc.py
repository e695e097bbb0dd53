"""Reads Pascal VOC: an XML file for each image."""

import math
import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from onnxfit.data.images.annotations.objects import ImageObjects, Name, Objects, bad_annotation, checked_names
from onnxfit.data.images.annotations.pairing import paired
from onnxfit.data.images.files import IMAGES
from onnxfit.data.media.archive import Archive
from onnxfit.data.media.names import FileIndex
from onnxfit.data.media.remarks import Remarks
from onnxfit.errors import first_line

_LARGEST_FILE = 2**24
_HEAD_BYTES = 2048
_ROOT = re.compile(rb"<annotation[\s>/]|<!DOCTYPE annotation\b")
_DECLARATION = re.compile(r"\A\s*<\?xml[^>]*>")
_SIDES = ("xmin", "ymin", "xmax", "ymax")
_LARGEST_NUMBER = 1e9


def read_voc(archive: Archive, images: Sequence[str], others: Sequence[str], remarks: Remarks) -> Objects | None:
    """Read the archive's Pascal VOC files. Returns None if it has none, or if they have no objects."""
    files = [path for path in others if path.lower().endswith(".xml")]
    if not any(_ROOT.search(archive.read(path, _HEAD_BYTES).replace(b"\0", b"")) for path in files):
        return None
    pairs = paired(images, files)
    by_image = {image: _objects(_parsed(archive, file), file) for image, file in pairs.items()}

    # A file that was renamed may still name its image.
    index = FileIndex((image for image in images if image not in pairs), IMAGES)
    strays = []
    for file in sorted(set(files).difference(pairs.values())):
        if not _ROOT.search(archive.read(file, _HEAD_BYTES).replace(b"\0", b"")):
            continue
        root = _parsed(archive, file)
        named = index.closest((root.findtext("filename") or "")[:2048], file)
        if len(named) == 1 and named[0] not in by_image:
            by_image[named[0]] = _objects(root, file)
        else:
            strays.append(file)
    if not by_image:
        raise bad_annotation(strays[0], "no image of that name is in the archive, nor of any other XML file's name")
    names = {str(name) for own in by_image.values() for name in own.names}
    if not names:
        return None
    remarks.leave_out("images_missing", "annotate no image that is there", *strays)
    classes: list[Name] = [*checked_names(sorted(names), files[0])]
    return Objects(by_image, classes, {*(own.source for own in by_image.values()), *strays})


def _parsed(archive: Archive, path: str) -> Element:
    # The encoding that a file declares is often not the one that it was saved in.
    text = _DECLARATION.sub("", archive.text(path, _LARGEST_FILE))
    try:
        root: Element = ElementTree.fromstring(text)
    except DefusedXmlException:
        raise bad_annotation(path, "it defines XML entities, which are not read") from None
    except (ParseError, ValueError) as error:
        raise bad_annotation(path, f"it is not valid XML: {first_line(error)}") from None
    if root.tag != "annotation":
        raise bad_annotation(path, f"its root is {root.tag[:60]!r}, where Pascal VOC has 'annotation'")
    return root


def _objects(root: Element, path: str) -> ImageObjects:
    width, height = (_number(root.findtext(f"size/{side}")) for side in ("width", "height"))
    objects = ImageObjects(path)
    if width and height and min(width, height) >= 1:  # some tools write zeros
        objects.size = width, height
    for number, element in enumerate(root.findall("object"), 1):
        name = element.findtext("name") or ""
        if not name.strip():
            raise bad_annotation(path, f"object {number} has no `name`")
        corners = []
        for side in _SIDES:
            if (value := _number(element.findtext(f"bndbox/{side}"))) is None:
                raise bad_annotation(path, f"object {number} has no number in `bndbox/{side}`")
            corners.append(value)
        objects.add(corners, checked_names([name], path)[0])
    return objects


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if math.isfinite(number) and abs(number) < _LARGEST_NUMBER else None
