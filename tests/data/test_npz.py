import io

import numpy as np
import pytest

from onnxfit.data.columns import open_dataset
from onnxfit.data.splits import hold_out
from onnxfit.errors import InvalidDataset
from tests.service import as_bytes


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_come_back_as_columns_however_they_were_laid_out(bench, save):
    numbers = np.arange(24.0).reshape(4, 3, 2)
    arrays = {
        "plain": numbers,
        "column major": np.asfortranarray(numbers),
        "big endian": numbers.astype(">i4"),
        "flags/größe": numbers[:, 0, 0] > 6,
        "text": np.array(["a", "größe", "", "d"]),
        "gaps": np.array([[1, np.nan], [np.nan, np.nan], [2, 3], [4, 5]], np.float16),
    }
    save(content := io.BytesIO(), **arrays, bytes=np.strings.encode(arrays["text"]))
    read = bench.read(content.getvalue())

    np.testing.assert_equal(open_dataset(read.path).columns, arrays | {"bytes": arrays["text"]})
    described = {column.name: (column.dtype, column.shape, column.missing) for column in read.description.columns}
    assert (described["gaps"], described["bytes"]) == (("float16", [2], 2), ("str", [], 0))
    assert described["big endian"] == ("int32", [3, 2], 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (as_bytes({"x": np.ones(100)})[:300], "cut short"),
        ({"x": np.ones(3), "y": np.ones(4)}, "'y' has 4 rows, but 'x' has 3"),
        ({"x": np.array([{}, 1], object)}, "'x' holds Python objects"),
        ({"x": np.ones(3, complex)}, "complex128"),
        ({"x": np.float32(1)}, "single value"),
        ({"x": np.ones((0, 3))}, "no rows"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(bench, content, cause):
    with pytest.raises(InvalidDataset, match=cause):
        bench.read(content)


def test_a_flipped_bit_in_the_values_is_noticed(bench):
    content = bytearray(as_bytes({"x": np.ones(10_000)}))
    content[40_000] ^= 1

    with pytest.raises(InvalidDataset, match="damaged"):
        bench.read(bytes(content))


@pytest.mark.parametrize("seed", range(5))
def test_a_held_out_fraction_has_its_share_of_each_class(seed):
    classes = np.random.default_rng(seed).permutation(np.repeat([0, 1, 2, 3], [800, 150, 49, 1]))
    kept, held = hold_out(np.arange(1000), 0.2, seed, classes)

    assert sorted([*kept, *held]) == list(range(1000))
    np.testing.assert_allclose(np.bincount(classes[held], minlength=4), [160, 30, 10, 0], atol=1)
    assert 3 in classes[kept]
