"""Damaged datasets are read or refused. `data_fuzzing.input_of(kind, seed)` gives the input behind a finding."""

import io
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from onnxfit.errors import InvalidDataset, TaskDied
from onnxfit.processes import forkserver
from onnxfit.processes.child import Limits, run_task
from onnxfit.schemas.tasks import ReadDataset
from tests.calls import Call
from tests.data.safety import data_files as files
from tests.data.safety import data_fuzzing

LIMITS = Limits(seconds=600, memory_bytes=2**30, setting_prefix="ONNXFIT_TASK")


@pytest.fixture(scope="module", autouse=True)
def _forkserver():
    with forkserver("onnxfit.tasks.datasets"):
        yield


@pytest.mark.parametrize("kind", data_fuzzing.KINDS)
@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 2500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_damaged_file_is_read_or_refused(tmp_path, kind, seeds):
    try:
        outcomes, findings = run_task(Call(data_fuzzing.run, kind=kind, seeds=seeds, folder=tmp_path), LIMITS)
    except TaskDied as death:
        pytest.fail(f"Seed {(tmp_path / 'seed').read_text()}: {death.detail}")
    assert findings == {}
    assert outcomes.keys() == {"read", "refused"}


def required_but_with_levels():
    """The footer calls a column required, but counts its nulls."""
    content = files.parquet({"day": [1]}, store_schema=False)
    return content.replace(b"%\x02\x18\x03day", b"%\x00\x18\x03day")


def parquet_with_fewer_rows_than_it_says():
    content = files.parquet({"x": [1, 2, 3]}, store_schema=False).replace(b"\x16\x06\x19\x1c", b"\x16\x08\x19\x1c")
    assert pq.read_metadata(io.BytesIO(content)).num_rows == 4
    return content


def array_shorter_than_the_zip_says():
    array = files.npy(np.ones(10_000))
    return files.restated({"x.npy": array[:-4]}, "x.npy", (len(array), zlib.crc32(array[:-4])))


FINDINGS = {
    "Parquet's column metadata": (required_but_with_levels, "histogram size mismatch"),
    "Parquet's count of rows": (parquet_with_fewer_rows_than_it_says, "holds 3 rows, but says 4"),
    "Parquet's text": (lambda: files.parquet({"x": pa.array([b"\xff"]).view(pa.string())}), "damaged"),
    "Parquet's time": (lambda: files.parquet({"x": pa.array([2**60], pa.duration("s"))}), "cannot be read"),
    "short array": (array_shorter_than_the_zip_says, "shorter than its header says"),
    "code point": (lambda: files.npy_claiming((1,), "<U1", b"\xff" * 4), "not valid Unicode"),
    "field's name": (lambda: files.npy_claiming((1,), [("\ud800", "<i4")], bytes(4)), "not valid Unicode"),
    "axes": (lambda: files.zipped({"x.npy": files.npy_claiming((1,) * 70, content=bytes(4))}), "70 axes"),
    "key": (lambda: b'{"\\ud800": 1}', "not valid Unicode"),
    "sparse tar": (
        lambda: files.tar_entry("a/b", b"x", tarfile.PAX_FORMAT, pax_headers={"GNU.sparse.map": "x"}) + bytes(1024),
        "archive is damaged",
    ),
}


@pytest.mark.parametrize(("make", "cause"), FINDINGS.values(), ids=FINDINGS)
def test_damage_that_slips_past_a_librarys_checks_is_refused(tmp_path, make, cause):
    (file := tmp_path / "upload").write_bytes(make())
    with pytest.raises(InvalidDataset, match=cause):
        run_task(ReadDataset(file, "data", tmp_path), LIMITS)
