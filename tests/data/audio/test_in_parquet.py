"""Parquet files that hold their clips, as Hugging Face's datasets do."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from onnxfit.data.audio.files import ClipFormat
from onnxfit.errors import InvalidDataset
from tests.audio.sounds import saved, tone
from tests.data.images.pictures import zipped

LOW, HIGH = saved(tone(300, 400)), saved(tone(1500, 800), kind="MP3")


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=1)
    return buffer.getvalue()


def in_structs(*clips):
    return [{"bytes": clip, "path": "clip.mp3"} for clip in clips]


@pytest.mark.parametrize("cells", [in_structs(HIGH, None, LOW), [HIGH, None, LOW]])
def test_it_gives_what_an_archive_with_a_table_does(read, cells):
    read(zipped({"a.wav": LOW, "b.mp3": HIGH, "t.csv": "file,label\nb.mp3,1\n,2\na.wav,0"}))
    wanted = {name: column[:].tolist() for name, column in read.dataset.columns.items()}
    read(parquet(speech=cells, label=[1, 2, 0]))

    assert {name: column[:].tolist() for name, column in read.dataset.columns.items()} == wanted
    assert not read.warnings


def test_two_columns_keep_their_names_and_a_column_of_paths_stays_text(read):
    read(parquet(file=["/cache/1.wav"], noisy=in_structs(HIGH), clean=in_structs(LOW), digest=[b"\1\2"]))
    columns = read.dataset.columns

    assert [ClipFormat.of(columns[name], 0).samples for name in ("noisy", "clean")] == [800, 400]
    assert columns["file"].texts(np.arange(1)) == ["/cache/1.wav"]
    assert "'digest' was left out" in read.warnings["columns_left_out"]


def test_a_broken_clip_is_refused_with_its_row(read):
    with pytest.raises(InvalidDataset, match="'audio, row 2' is broken"):
        read(parquet(audio=in_structs(LOW, b"nothing"), label=[0, 1]))
