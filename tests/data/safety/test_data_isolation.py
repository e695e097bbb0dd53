"""An uploaded dataset runs no code, and reads no file outside itself."""

import io
import pickle
import stat
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from onnxfit.data.columns import open_dataset
from onnxfit.errors import InvalidDataset
from onnxfit.schemas.tasks import ReadDataset
from tests.data.safety import data_files as files

TWO = {"cat/a.png": files.picture(), "dog/b.png": files.picture()}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (file := tmp_path / "upload").write_bytes(content)
        columns = open_dataset(ReadDataset(file, "data", tmp_path).run().path).columns
        return {name: column[:].tolist() for name, column in columns.items()}

    return read


@pytest.fixture
def trap(tmp_path):
    """An object that leaves a file when it is unpickled."""
    mark = tmp_path / "mark"

    class Trap:
        def __reduce__(self):
            return mark.touch, ()

    pickle.loads(pickle.dumps(Trap()))
    mark.unlink()  # so it works
    yield Trap()
    assert not mark.exists()


@pytest.mark.parametrize("kind", [object, [("x", object)]], ids=["plain", "structured"])
def test_pickles_in_arrays_are_never_loaded(read, trap, kind):
    array = files.npy(np.array([(trap,)], kind))
    for content in (array, files.zipped({"x.npy": array})):
        with pytest.raises(InvalidDataset, match="only a pickle can store"):
            read(content)


def test_a_bare_pickle_is_never_loaded(read, trap):
    for content in (pickle.dumps(trap), files.zipped({"archive/data.pkl": pickle.dumps(trap)})):
        with pytest.raises(InvalidDataset):
            read(content)


def test_an_arrow_extension_type_is_never_unpickled(read, trap):
    marks = {b"ARROW:extension:name": b"arrow.py_extension_type", b"ARROW:extension:metadata": pickle.dumps(trap)}
    pq.write_table(pa.table([[1, 2]], pa.schema([pa.field("x", pa.int64(), metadata=marks)])), buffer := io.BytesIO())
    assert read(buffer.getvalue()) == {"x": [1, 2]}


@pytest.mark.parametrize("kind", ["EPS", "ICO", "PCX", "TGA"])
def test_only_the_listed_image_formats_are_opened_whatever_the_suffix(read, kind):
    """Pillow would hand EPS to Ghostscript."""
    with pytest.raises(InvalidDataset, match="in none of the formats"):
        read(files.zipped(TWO | {"cat/c.png": files.picture(kind, sizes=[(4, 4)])}))


@pytest.mark.parametrize("entity", ['SYSTEM "file://{path}"', '"&inner;&inner;"'], ids=["external", "nested"])
def test_entities_in_a_workbook_are_never_expanded(read, tmp_path, entity):
    (path := tmp_path / "outside.txt").write_text("outside")
    parts = files.workbook_parts([["x", "y"], [1, "PLACE"]])
    (name,) = [name for name, part in parts.items() if b"PLACE" in part]
    declaration = f'<!DOCTYPE a [<!ENTITY inner "outside"><!ENTITY e {entity.format(path=path)}>]>'.encode()
    with pytest.raises(InvalidDataset, match="workbook is damaged"):
        read(files.zipped(parts | {name: declaration + parts[name].replace(b"PLACE", b"&e;")}))


@pytest.mark.parametrize("kind", ["SYMTYPE", "LNKTYPE", "CHRTYPE", "BLKTYPE", "FIFOTYPE", "GNUTYPE_SPARSE"])
def test_a_tars_links_and_special_files_are_refused(read, tmp_path, kind):
    (outside := tmp_path / "outside.png").write_bytes(files.picture())
    entry = files.tar_entry("cat/c.png", type=getattr(tarfile, kind), linkname=str(outside))
    with pytest.raises(InvalidDataset, match="link or a special file"):
        read(entry + files.tar_of(TWO))


@pytest.mark.parametrize("kind", [stat.S_IFLNK, stat.S_IFCHR, stat.S_IFIFO])
def test_a_zips_links_and_special_files_are_refused(read, kind):
    with zipfile.ZipFile(buffer := io.BytesIO(files.zipped(TWO)), "a") as archive:
        (entry := zipfile.ZipInfo("cat/c.png")).external_attr = kind << 16
        archive.writestr(entry, "a.png")
    with pytest.raises(InvalidDataset, match="link or a special file"):
        read(buffer.getvalue())


def test_a_path_in_a_pax_header_is_checked_too(read):
    entry = files.tar_entry("cat/c.png", TWO["cat/a.png"], tarfile.PAX_FORMAT, pax_headers={"path": "../c.png"})
    with pytest.raises(InvalidDataset, match="outside the archive"):
        read(entry + files.tar_of(TWO))


@pytest.mark.parametrize("cell", ["{path}", "file://{path}", "../outside.png", "outside.png"])
def test_a_path_in_a_cell_is_looked_up_only_in_the_archive(read, tmp_path, monkeypatch, cell):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "outside.png").write_bytes(files.picture())
    table = f"file,y\na.png,1\n{(cell := cell.format(path=path))},2\n".encode()

    assert read(table)["file"] == ["a.png", cell]
    with pytest.raises(InvalidDataset, match="is no image in the archive"):
        read(files.zipped(TWO | {"t.csv": table}))


def test_an_arrays_name_is_never_a_path(read, tmp_path):
    name = str(tmp_path / "written")
    assert read(files.zipped({f"{name}.npy": files.npy(np.ones((2, 2), order="F"))})) == {name: [[1, 1], [1, 1]]}
    assert {path.name for path in tmp_path.iterdir()} == {"upload", "columns.tar"}
