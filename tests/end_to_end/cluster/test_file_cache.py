"""A host's copies of a bucket's files."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from onnxfit.store.blobs import references
from onnxfit.store.blobs.bucket import Bucket
from onnxfit.store.blobs.file_cache import FileCache
from onnxfit.store.blobs.storage import Content, FileUse
from onnxfit.store.catalog import inputs
from tests.end_to_end.cluster.test_object_storage import read


@pytest.fixture
def downloads(monkeypatch):
    names, blocks = [], Bucket.blocks

    def counted(bucket, name, *arguments, **options):
        if name != "id":
            names.append(name)
        return blocks(bucket, name, *arguments, **options)

    monkeypatch.setattr(Bucket, "blocks", counted)
    return names


def copies(bench):
    return sorted(each.read_bytes() for each in bench.settings.storage_folder.glob("cache/copies/*"))


def test_least_recently_used_goes_first(host, downloads):
    source, bench = host("source"), host("small", file_cache_size=8)
    a, b, c = (source.model(content) for content in (b"aaaa", b"bbbb", b"cccc"))

    for id in (a, b, a, c, a):
        read(bench, id)

    assert copies(bench) == [b"aaaa", b"cccc"]
    assert len(downloads) == 3


def test_copy_in_use_stays_and_what_does_not_fit_works_all_the_same(host):
    source, bench = host("source"), host("small", file_cache_size=8)
    used, other, beside, huge = (source.model(each) for each in (b"used", b"b", b"beside", b"above the bound"))

    with bench.store.scratch.place() as folder:
        path = bench.store.files.checked_path(bench.do(inputs.file_of, used), used, folder)
        assert [read(bench, id) for id in (other, beside, huge)] == [b"b", b"beside", b"above the bound"]
        assert copies(bench) == [b"b", b"used"]
        bench.store.scratch.make_room()
        assert (copies(bench), path.read_bytes()) == ([b"used"], b"used")

    read(bench, beside)
    assert copies(bench) == [b"beside"]


def test_users_on_one_host_share_a_download(host, downloads):
    id = host("source").model(content := bytes(2**22))
    processes = [host("shared"), host("shared")]  # each has its own scratch folder and locks

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(read, processes * 3, [id] * 6)) == [content] * 6

    assert len(downloads) == 1


def test_bound_holds_and_contents_are_right_under_contention(host):
    source, processes = host("source"), [host("shared", file_cache_size=300) for _ in range(2)]
    contents = {source.model(content): content for content in (bytes([number]) * 100 for number in range(7))}

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(read, processes * 35, [*contents] * 10)) == [*contents.values()] * 10

    assert 0 < len(copies(processes[0])) <= 3


def test_download_that_stalls_holds_no_other_up_for_long(tmp_path):
    cache, content, waits = FileCache(tmp_path, 100, stall_seconds=0.1), Content("0" * 64, 1), []

    with cache.filling(content, lambda: None), cache.filling(content, lambda: waits.append(1)):
        assert waits


@pytest.mark.parametrize("size", [10, 2**24])
def test_damaged_copy_is_fetched_again(host, downloads, size):
    bench = host("a")
    id = bench.model(content := bytes(size))
    assert (read(bench, id), downloads) == (content, [])  # an upload leaves a copy

    copy = bench.settings.storage_folder / "cache" / "copies" / hashlib.sha256(content).hexdigest()
    changed_at = copy.stat().st_mtime_ns
    while copy.stat().st_mtime_ns == changed_at:  # the file system's clock is coarse
        copy.write_bytes(b"1" + content[1:])

    assert [read(bench, id), read(bench, id)] == [content, content]
    assert len(downloads) == 1


def test_download_that_is_interrupted_leaves_nothing(host):
    id, bench = host("source").model(), host("a")

    def interrupt():
        raise KeyboardInterrupt

    with bench.store.scratch.folder() as folder:
        with pytest.raises(KeyboardInterrupt):
            bench.store.files.fetch(
                bench.do(references.find, id, references.FILE), folder, FileUse(meanwhile=interrupt)
            )
        assert (list(folder.iterdir()), copies(bench)) == ([], [])
