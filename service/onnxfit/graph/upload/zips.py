"""Unpacks a model that was uploaded as a zip: with its data files, or as its whole folder."""

import shutil
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from onnxfit.archives import ZIP_DAMAGE, check_unpacked_size, is_zip, open_zip
from onnxfit.errors import InvalidModel, TooLarge, first_line
from onnxfit.graph.files import new_folder
from onnxfit.schemas.companions import COMPANIONS, TEXT_PARTS, TOKENIZER, VOCABULARY
from onnxfit.schemas.model_folders import is_onnx, main_model
from onnxfit.schemas.vocabularies import MOST_VOCABULARY_BYTES, is_an_alphabet, vocabulary_names

_MOST_COMPRESSION = 100  # weights barely compress, so a zip that unpacks further than this holds something else
_MOST_MEMBERS = 100_000


@dataclass(frozen=True)
class Allowance:
    """Limits how far an upload may grow when it is unpacked."""

    uploaded_bytes: int
    most_bytes: int

    def check(self, size: int, what: str) -> None:
        check_unpacked_size(size, self.most_bytes, what)
        if size > max(_MOST_COMPRESSION * self.uploaded_bytes, 2**26):
            raise TooLarge(f"{what} unpacks to more than {_MOST_COMPRESSION} times its size. Upload it unpacked.")


def unzip_model(file: Path, scratch: Path, allowance: Allowance) -> tuple[Path, dict[str, Path]]:
    """Unpack a zip, and return the path of its model, and by name those of the members that may hold its weights."""
    with _opened(file, allowance) as (archive, names, model):
        paths = _extract(archive, [model, *(name for name in names if not is_onnx(name))], scratch)
    # Another variant's folder may have a data file of the same name, so those beside the model go before the others.
    folder = model[: model.rfind("/") + 1]
    beside = {name.removeprefix(folder): path for name, path in paths.items() if name.startswith(folder)}
    return paths[model], paths | beside


def unzip_companions(file: Path, given: Collection[str], scratch: Path, most_bytes: int) -> dict[str, Path]:
    """Unpack the files that come with the model in a zip, by their part's name. It leaves out the parts `given`."""
    if not is_zip(file):
        return {}
    with _opened(file, Allowance(file.stat().st_size, most_bytes)) as (archive, names, model):
        by_place = {PurePosixPath(name): name for name in names}
        found = {}
        for part, companion in COMPANIONS.items():
            places = (folder / companion.path for folder in PurePosixPath(model).parents)
            if part not in (*given, VOCABULARY) and (
                place := next((each for each in places if each in by_place), None)
            ):
                found[part] = by_place[place]
        if TOKENIZER not in {*found, *given}:
            found = {part: name for part, name in found.items() if part not in TEXT_PARTS}
        if VOCABULARY not in given and (name := _vocabulary(archive, by_place, model, TOKENIZER in found)):
            found[VOCABULARY] = name
        paths = _extract(archive, list(found.values()), scratch)
    return {part: paths[name] for part, name in found.items()}


def _vocabulary(
    archive: zipfile.ZipFile, by_place: dict[PurePosixPath, str], model: str, beside_a_tokenizer: bool
) -> str | None:
    """Find the member that lists a recogniser's alphabet, nearest to the model."""
    for folder in PurePosixPath(model).parents:
        for name in vocabulary_names(place.name for place in by_place if place.parent == folder):
            member = archive.getinfo(by_place[folder / name])
            if member.file_size <= MOST_VOCABULARY_BYTES and is_an_alphabet(archive.read(member), beside_a_tokenizer):
                return member.filename
    return None


@contextmanager
def _opened(file: Path, allowance: Allowance) -> Iterator[tuple[zipfile.ZipFile, list[str], str]]:
    """Open a zip that is within the limits. Provides it with the names of its files, and that of its model."""
    try:
        with open_zip(file, allowance.most_bytes, "The zip") as archive:
            members = [member for member in archive.infolist() if not member.filename.endswith("/")]
            members = [member for member in members if "__MACOSX" not in member.filename]
            if len(members) > _MOST_MEMBERS:
                raise TooLarge(f"The zip holds more than {_MOST_MEMBERS:,} files. Save the weights in one data file.")
            names = [member.filename for member in members]
            model = main_model([name for name in names if is_onnx(name)], "The zip")
            allowance.check(sum(member.file_size for member in members), "The zip")
            yield archive, names, model
    except (*ZIP_DAMAGE, ValueError, OverflowError) as error:
        raise InvalidModel(f"The file is a zip that cannot be read: {first_line(error)}") from None


def _extract(archive: zipfile.ZipFile, names: list[str], scratch: Path) -> dict[str, Path]:
    """Copy members to numbered files, so that no name from the zip is ever used as a path."""
    folder = new_folder(scratch)
    paths = {name: folder / str(position) for position, name in enumerate(names)}
    for name, path in paths.items():
        with archive.open(name) as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
    return paths
