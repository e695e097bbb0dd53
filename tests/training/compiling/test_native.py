"""native.cpp against NumPy."""

from pathlib import Path

import numpy as np
import pytest
import torch

from onnxfit.cpp.toolchain import build_library, load_library
from onnxfit.training.compiling import native as module
from onnxfit.training.compiling.native import KernelFailed, NativeLibrary
from tests.toolchains import using

BUILDS = [
    pytest.param((None, "-march=native"), id="usual"),
    pytest.param((None, "-mtune=generic"), id="generic", marks=pytest.mark.slow),
    pytest.param(("clang++", "-march=native"), id="clang++", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=BUILDS)
def native(request, tmp_path_factory):
    compiler, instructions = request.param
    scratch, source = tmp_path_factory.mktemp("native"), Path(module.__file__).with_suffix(".cpp")
    with using(compiler):
        return NativeLibrary(load_library(build_library([source], ["-O1", instructions], scratch), scratch))


def matrix(random, rows, columns):
    """In any layout, with NaN all around it."""
    turned, gap = random.integers(2), random.choice([1, 1, 1, 2])
    rows, columns = (columns, rows) if turned else (rows, columns)
    whole = torch.full((rows + 2, columns * gap + random.integers(3)), torch.nan)
    part = whole[1:-1, : columns * gap : gap].copy_(torch.from_numpy(random.normal(size=(rows, columns))))
    return whole, part.T if turned else part


def test_products_of_every_shape_and_layout_equal_numpys_and_touch_nothing_else(native):
    random = np.random.default_rng(0)
    for _ in range(1500):
        rows, depth, columns = random.choice([1, 2, 3, 5, 7, 8, 10, 13, 16, 17, 32, 33, 100, 256], 3).tolist()
        a, b = matrix(random, rows, depth)[1], matrix(random, depth, columns)[1]
        whole, result = matrix(random, rows, columns)
        bias = matrix(random, 1, columns)[1].expand(rows, columns) if random.integers(2) else None
        described = [word for each in (a, b, result) for word in (each, *each.stride())]

        native.multiply([rows, depth, columns, *described, *((0, 0, 0) if bias is None else (bias, *bias.stride()))])

        wanted = a.double().numpy() @ b.double().numpy() + (0 if bias is None else bias.numpy())
        np.testing.assert_allclose(result, wanted, atol=1e-5 * depth, err_msg=str((rows, depth, columns)))
        assert whole.isfinite().sum() == rows * columns


def test_an_infinite_number_spoils_only_its_own_row(native):
    a, b, result = torch.ones(7, 9), torch.ones(9, 3), torch.empty(7, 3)
    a[2, 4] = torch.inf

    native.multiply([7, 9, 3, a, 9, 1, b, 3, 1, result, 3, 1, 0, 0, 0])

    np.testing.assert_array_equal(result, a.numpy() @ b.numpy())


@pytest.mark.parametrize("width", [1, 2, 3, 200])
def test_rows_are_taken_summed_and_written(native, width):
    random = np.random.default_rng(width)
    table, indices = torch.randn(50, width), torch.from_numpy(random.integers(50, size=80))
    rows, sizes = torch.empty(80, width), [50, 80, 4 * width]

    native.take_rows([table, indices, rows, *sizes])
    np.testing.assert_array_equal(rows, table.numpy()[indices])

    counts = np.bincount(indices, minlength=50)[:, None]
    native.sum_rows([sums := torch.full_like(table, torch.nan), indices, rows, *sizes])
    np.testing.assert_allclose(sums, counts * table.numpy(), rtol=1e-6)

    native.write_rows([written := torch.zeros_like(table), indices, rows, *sizes])
    np.testing.assert_array_equal(written, (counts > 0) * table.numpy())


@pytest.mark.parametrize("index", [-1, 50])
def test_an_index_outside_the_table_is_refused(native, index):
    for function in (native.take_rows, native.sum_rows, native.write_rows):
        with pytest.raises(KernelFailed, match="out of bounds"):
            function([torch.zeros(50), torch.tensor([3, index]), torch.zeros(2), 50, 2, 4])


@pytest.mark.parametrize(("count", "kinds"), [(1, 1), (2, 1), (256, 40), (1000, 2**40)])
def test_equal_indices_share_the_place_of_the_first(native, count, kinds):
    indices = np.random.default_rng(0).integers(kinds, size=count) * 1024
    native.shared_places([torch.from_numpy(indices), places := torch.empty(count, dtype=torch.int64), count])

    _, firsts, kind = np.unique(indices, return_index=True, return_inverse=True)
    np.testing.assert_array_equal(places, firsts[kind])
