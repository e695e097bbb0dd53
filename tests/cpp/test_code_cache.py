import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxfit.cpp import code_cache
from onnxfit.cpp.code_cache import CodeCache
from tests.toolchains import being_built


def entry(seed):
    return {"kernels.so": np.random.default_rng(seed).bytes(10_000)}


def test_past_its_limit_the_least_recently_used_entries_go(tmp_path):
    cache = CodeCache(tmp_path, 35_000)
    for age, key in enumerate("cba", 1):
        cache.put(key, entry(age))
        os.utime(cache.entries_folder / f"{key}.zip", (1000 - age, 1000 - age))

    assert cache.get("a") == entry(3)
    cache.put("d", entry(4))

    assert [key for key in "abcd" if cache.has(key)] == ["a", "c", "d"]


def test_kernels_for_a_gpu_count_towards_the_limit(tmp_path):
    cache = CodeCache(tmp_path, 15_000)
    cache.inductor_folder.mkdir(parents=True)
    (cache.inductor_folder / "kernel").write_bytes(bytes(10_000))
    for path in (cache.inductor_folder / "kernel", cache.inductor_folder):
        os.utime(path, (1, 1))

    cache.put("a", entry(0))

    assert [path.name for path in cache.entries_folder.iterdir()] == ["a.zip"]


def marked_as_encrypted(old):
    at = old.rindex(b"PK\x01\x02") + 8
    return old[:at] + bytes([old[at] | 1]) + old[at + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:5000], lambda old: old[:99] + b"?" + old[100:], marked_as_encrypted]
)
def test_a_damaged_entry_is_a_missing_one(tmp_path, damage):
    cache = CodeCache(tmp_path, 2**20)
    path = cache.entries_folder / "a.zip"
    cache.put("a", entry(0))
    path.write_bytes(damage(path.read_bytes()))

    assert cache.get("a") is None


def test_a_cache_that_cannot_be_written_stays_empty(tmp_path):
    (tmp_path / "file").touch()
    cache = CodeCache(tmp_path / "file", 2**20)

    cache.put("a", entry(0))

    assert cache.get("a") is None


def test_a_library_is_built_only_when_it_is_missing_or_damaged(tmp_path):
    cache, builds = CodeCache(tmp_path, 2**20), iter([b"first", b"second"])

    assert [cache.library("a", builds.__next__) for _ in range(2)] == [b"first", b"first"]
    (cache.entries_folder / "a.zip").write_bytes(b"PK")
    assert cache.library("a", builds.__next__) == b"second"


def test_a_library_that_two_want_is_built_once(tmp_path):
    cache, builds = CodeCache(tmp_path, 2**20), []

    def build():
        builds.append(1)
        time.sleep(0.2)
        return b"code"

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: cache.library("key", build), range(2))) == [b"code"] * 2
    assert builds == [1]


def test_a_frozen_builder_holds_others_up_only_for_a_while(tmp_path, monkeypatch):
    monkeypatch.setattr(code_cache, "_LONGEST_WAIT_SECONDS", 0.1)
    cache = CodeCache(tmp_path, 2**20)

    with being_built(cache.entries_folder):
        assert cache.library("key", lambda: b"code") == b"code"
