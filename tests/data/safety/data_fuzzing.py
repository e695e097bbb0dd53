"""Makes damaged datasets from seeds, and reads them. `run` is a task, so that a crash or a hang is a finding too."""

import datetime
import io
import json
import random
import re
import resource
import signal
import tarfile
import traceback
import warnings
import zipfile
from collections import Counter
from functools import cache

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from onnxfit.errors import OnnxfitError
from onnxfit.schemas.tasks import PreviewDataset, ReadDataset
from onnxfit.spec.tables import TableOptions
from tests.audio import sounds
from tests.data.images.annotations import published
from tests.data.safety import data_files as files

MOST_BYTES = 2**24
_MOST_GROWTH = 2**30  # of memory, touched or not
_MOST_CPU_SECONDS = 20  # for an input that takes milliseconds
NUMBERS = [0, 1, -1, 2, 127, 255, 256, 65535, 2**20, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**64, 10**30]
CELLS = [
    *("", " ", "1", "-2", "007", "+3", "1.5", "1,5", "1.234", "1,234.5", "1 234", "1'234", "\u22121", "1e999", "1e"),
    *(
        "-inf",
        "+Infinity",
        "\u0131nf",
        "NaN",
        "NA",
        "?",
        "-",
        ".",
        "yes",
        "No",
        "t",
        "F",
        "$5",
        "12%",
        "0x1F",
        "9" * 30,
    ),
    *("9" * 5000, "\u0663", "²", "x", "Total", "é", "\0", "\x1a", "\x1f", "\x85", "\ufeff", "\u2028", '"', '""', '"a"'),
    *(
        '"a\nb"',
        '"1\n"',
        "a\rb",
        "#",
        "sep=;",
        "Unnamed: 0",
        "column_1",
        "2020",
        "2021",
        "{",
        "[1,",
        "['a']",
        "[{}]",
        "a.png",
        "../b.png",
    ),
]
TOKENS = [*(cell.encode() for cell in CELLS), b"\n", b"\r", b",", b";", b"\t", b"]", b"}", b"<", b"/>", b"&x;", b"\xff"]
OPTIONS = {
    "delimiter": ["comma", "tab", "space", ";", "\\", "^", "]", "\x1f", "."],
    "decimal": ["point", "comma"],
    "encoding": ["utf-8", "utf-16", "utf-7", "cp1252", "shift_jis", "idna", "punycode", "unicode_escape"],
    "quotes": [True, False],
    "header": [True, False],
    "skip_rows": [0, 1, 3, 10**9],
    "max_rows": [1, 2, 2**53],
    "conll": [True, False],
    "missing_values": ["", "1,x", "yes", "1.5"],
}


def mutated(chance, content):
    """A few changes to bytes, to numbers in binary, and to numbers in text."""
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 1, 2, 4])):
        at, length = chance.randrange(len(content) + 1), chance.choice([1, 2, 4, 8])
        match chance.randrange(8):
            case 0 | 1 if at < len(content):
                content[at] ^= 1 << chance.randrange(8)
            case 2:
                content[at : at + length] = (chance.choice(NUMBERS) % 256**length).to_bytes(length, "little")
            case 3:
                content[at:at] = chance.choice(TOKENS) * chance.choice([1, 1, 2, 50])
            case 4:
                del content[at : chance.choice([at + length, at + 40, len(content)])]
            case 5:
                start = chance.randrange(len(content) + 1)
                content[at:at] = content[start : start + chance.randrange(100)]
            case 6 if numbers := list(re.finditer(rb"\d+", bytes(content))):
                content[slice(*chance.choice(numbers).span())] = b"%d" % chance.choice(NUMBERS)
            case _:
                content[at : at + 1] = chance.randbytes(1)
    return bytes(content)


def _maybe_mutated(chance, content, share=0.5):
    return mutated(chance, content) if chance.random() < share else content


def _rows(chance):
    kinds = [chance.sample(CELLS, chance.randint(1, 3)) for _ in range(chance.randint(1, 4))]
    header = [chance.choice([f"c{at}", f"c{at}", chance.choice(CELLS)]) for at in range(len(kinds))]
    rows = [header, *([chance.choice(kind) for kind in kinds] for _ in range(chance.randrange(7)))]
    if chance.random() < 0.3:
        rows.insert(chance.randrange(len(rows) + 1), chance.sample(CELLS, chance.randrange(5)))
    return rows


def csv(chance):
    delimiter, end = chance.choice(",,;\t| "), chance.choice(["\n", "\n", "\r\n", "\r"])
    quoted = chance.choice([str, lambda cell: '"{}"'.format(cell.replace('"', '""'))])
    text = end.join(delimiter.join(map(quoted, row)) for row in _rows(chance)) + chance.choice(["", end])
    content = text.encode(chance.choice([*["utf-8"] * 5, "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]), "replace")
    content = _maybe_mutated(chance, content, 0.3)
    return _maybe_mutated(chance, files.gzipped(content)) if chance.random() < 0.1 else content


def _json_value(chance, depth=0):
    match chance.randrange(7 if depth < 3 else 4):
        case 0:
            return chance.choice([*CELLS, "\ud800"])
        case 1 | 2:
            return chance.choice([*NUMBERS, 10**400, 0.5, 1.234, float("nan"), float("inf")])
        case 3:
            return chance.choice([None, True, False])
        case 4 | 5:
            return [_json_value(chance, depth + 1) for _ in range(chance.randrange(3))]
    return {chance.choice(["a", "b", "", "a.b", " a", "\udc00"]): _json_value(chance, depth + 1) for _ in range(2)}


def json_records(chance):
    keys = chance.sample(["a", "b", "a.b", "c", "d", "", chance.choice(CELLS)], chance.randint(1, 3))
    kinds = {key: [_json_value(chance) for _ in range(2)] for key in keys}
    records = [{key: chance.choice(kinds[key]) for key in keys} for _ in range(chance.randint(1, 4))]
    if chance.random() < 0.2:
        records = [list(record.values()) for record in records]
    text = chance.choice(["\n".join(map(json.dumps, records)), json.dumps(records), json.dumps({"data": records})])
    if chance.random() < 0.1:
        depth, (opening, closing) = (
            chance.choice([31, 33, 64, 65, 400, 950, 5000]),
            chance.choice(["[]", ('{"a":', "}")]),
        )
        text = f'{{"x": 1, "y": {opening * depth}1{closing * depth}}}\n' * 2
    return _maybe_mutated(chance, text.encode(), 0.3)


def conll(chance):
    width, gap = chance.choice([2, 2, 3, 4, 10]), chance.choice(["\t", " "])
    is_numbered = width == 10 or chance.random() < 0.1
    lines = chance.choice([[], ["-DOCSTART- -X- O", ""], ["# sent_id = 1"]])
    for _ in range(chance.randint(1, 4)):
        for number, tag in enumerate(["O", *chance.choices(["O", "B-x", "I-x"], k=chance.randint(1, 6))], 1):
            first = chance.choice([str(number)] * 20 + ["1-2", "²"]) if is_numbered else chance.choice(CELLS)
            lines.append(gap.join([first, *chance.choices(["_", "a", chance.choice(CELLS)], k=width - 2), tag]))
        lines.append(chance.choice(["", "", gap]))
    return _maybe_mutated(chance, "\n".join(lines).encode())


def parquet(chance):
    columns = dict(chance.sample(sorted(files.typed_columns().items()), chance.randint(1, 3)))
    if chance.random() < 0.2:
        kind = chance.choice([pa.timestamp("s"), pa.timestamp("us", "No/Where"), pa.duration("s"), pa.time64("us")])
        odd = pa.array([chance.choice([-(2**50), 2**50, 1]) for _ in range(3)]).view(kind)
        columns[chance.choice(CELLS)] = chance.choice([odd, pa.FixedSizeListArray.from_arrays(odd, 1)])
    content = files.parquet(
        columns,
        compression=chance.choice(["none", "none", "snappy", "zstd"]),
        use_dictionary=chance.random() < 0.5,
        store_schema=chance.random() < 0.5,
        write_statistics=False,
        row_group_size=chance.choice([2, 3]),
        data_page_version=chance.choice(["1.0", "2.0"]),
    )
    return _maybe_mutated(chance, content, 0.8)


@cache
def _workbooks():
    day, span = datetime.datetime(2026, 1, 2, 3), datetime.timedelta(hours=30)
    rows = [["x", "text", "day", "span", "flag"], [1.5, "a", day, span, True], [2, "#N/A", day.time(), None, "=A2"]]
    return files.workbook_parts(rows), files.ods_parts(files.ods_row(1.5, 2, 2) + files.ods_row(4, 1, 2))


def _packed(chance, members, likeliest):
    """Damage within a member has a right checksum, so it gets past the archive's own checks."""
    if chance.random() < 0.3:
        return mutated(chance, files.zipped(members, chance.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])))
    name = likeliest if likeliest in members and chance.random() < 0.6 else chance.choice(sorted(members))
    return files.zipped(members | {name: _maybe_mutated(chance, members[name], 0.8)})


def workbook(chance):
    parts = chance.choice(_workbooks())
    return _packed(chance, parts, files.SHEET if files.SHEET in parts else "content.xml")


def _array(chance):
    if chance.random() < 0.5:
        kind = chance.choice(["<f4", ">i2", "?", "<U2", ">U1", "S3", "<f2", [("a", "<i4"), ("b", "<U1", (2,))]])
        return files.npy(np.ones(chance.choice([(2,), (2, 3)]), kind, chance.choice("CF")))
    kinds = ["<f4", "|b1", "<U1", "<U0", "|S4", "|O", "|V4", "<c8", "<M8[s]", "<U500000000", "(2,)i2", "i2,i2", "T"]
    kinds += [
        [],
        [("", "<i4")],
        [("\ud800", "<i4")],
        [("a", "<i4", (0,))],
        ("<i4",),
        ("<i2", (2,)),
        [(("t", "a"), "<i4")],
    ]
    shape = chance.choice([(2,), (2, 1), (), (True, 2), (2, *[1] * 70), tuple(chance.choices(NUMBERS, k=2))])
    return files.npy_claiming(shape, chance.choice(kinds), chance.randbytes(8), chance.random() < 0.3)


def arrays(chance):
    match chance.randrange(4):
        case 0:
            return _maybe_mutated(chance, _array(chance))
        case 1:
            entry = {"dtype": chance.choice(["F32", "BF16", "BOOL"]), "shape": [2, 1], "data_offsets": [0, 8]}
            entry[chance.choice([*entry, "other"])] = chance.choice([_json_value(chance), [2], [4], [8], [2**40, 0]])
            return _maybe_mutated(chance, files.safetensors({chance.choice([*CELLS, "\ud800"]): entry}, bytes(8)), 0.3)
    names = chance.sample(["x.npy", "y.npy", "x", ".npy", "é.npy", "../z.npy", ""], chance.randint(1, 2))
    return _packed(chance, {name: _array(chance) for name in names}, "x.npy")


@cache
def _pictures():
    kinds = [("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("GIF", "P"), ("BMP", "L"), ("TIFF", "CMYK"), ("PPM", "L")]
    return [*(files.picture(*each) for each in kinds), files.picture("WEBP"), files.picture("TIFF", compression="lzma")]


def images(chance):
    folders = chance.choice([("cat", "dog"), ("1", "2"), ("x/" * 60 + "é", "x/" * 60 + chance.choice(CELLS)[:50])])
    members = {f"{folder}/{name}.png": chance.choice(_pictures()) for folder, name in zip(folders, "ab", strict=True)}
    match chance.randrange(5):
        case 0:
            members["t.csv"] = (
                f"file,y\na.png,{chance.choice(CELLS)}\n{chance.choice(['b.png', *CELLS])},yes\n".encode()
            )
        case 1:
            name, make = chance.choice([("t.csv.gz", csv), ("t.json", json_records), ("t.parquet", parquet)])
            members[name] = make(chance)
    if chance.random() < 0.5:
        return _packed(chance, members, "t.csv")
    content = _maybe_mutated(
        chance, files.tar_of(members, chance.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])), 0.4
    )
    if chance.random() < 0.6:
        content = _odd_tar_entry(chance) + content
    return _maybe_mutated(chance, files.gzipped(content), 0.3) if chance.random() < 0.3 else content


@cache
def _annotated():
    whole = published.coco_json("abcd")
    outlines = [[[1, 1, 9, 1, 9, 9]], {"size": [20, 40], "counts": [5, 5, 790]}, {"size": [20, 40], "counts": "55fh0"}]
    for annotation, outline in zip(whole["annotations"], outlines, strict=False):
        annotation["segmentation"] = outline
    photos = {f"{stem}.png": photo for stem, photo in published.PHOTOS.items()}
    masks = [published.regions(0, 1, 255), published.regions((0, 0, 0), (128, 0, 0)), published.regions(0, 255)]
    return whole, [
        published.voc(),
        published.yolo() | {"labels/val/c.txt": "0 0.1 0.1 0.5 0.1 0.5 0.9"},
        published.yolo("a/{stem}.png", "a/{stem}.txt", "train: t.txt\n") | {"t.txt": "a/a.png", "val.txt": "c 1"},
        published.coco(),
        published.with_masks(*masks[:2]) | {"labelmap.txt": "a:0,0,0::\nb:128,0,0::"},
        published.with_masks(masks[0], masks[2]) | {"classes.txt": "0 a\n1 b\n2 c"},
        published.with_masks(masks[2], kind="JPEG") | {"classes.csv": "name,r,g,b\na,0,0,0"},
        photos | {"all.json": json.dumps(whole)},
    ]


def annotations(chance):
    whole, layouts = _annotated()
    if chance.random() < 0.25:  # valid JSON, with a value of the wrong kind anywhere in it
        inner = whole = json.loads(json.dumps(whole))
        while True:
            key = chance.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            if not isinstance(inner[key], dict | list) or chance.random() < 0.15:
                break
            inner = inner[key]
        inner[key] = _json_value(chance)
        return files.zipped(layouts[-1] | {"all.json": json.dumps(whole)})
    members = chance.choice(layouts)
    members = {name: each.encode() if isinstance(each, str) else each for name, each in members.items()}
    for name in chance.sample(sorted(name for name in members if name[-4:] != ".png" or "mask" in name), 1):
        members[name] = mutated(chance, members[name])
    if chance.random() < 0.3:  # a file is lost, or lies elsewhere
        name = chance.choice(sorted(members))
        content = members.pop(name)
        members[chance.choice(["lost", f"val/{name}", f"masks/{name}", name.rpartition("/")[2]])] = content
    return files.zipped(members)


@cache
def _clips():
    stereo = np.stack([sounds.tone(300, 800), sounds.tone(500, 800)], axis=1)
    kinds = [("WAV", "PCM_16"), ("WAV", "FLOAT"), ("WAV", "IMA_ADPCM"), ("FLAC", None), ("MP3", None), ("AIFF", None)]
    kinds += [("OGG", "VORBIS"), ("OGG", "OPUS"), ("RF64", "PCM_24"), ("W64", None), ("CAF", None), ("NIST", None)]
    kinds += [("AU", None)]
    return [sounds.saved(stereo, 8000, *each) for each in kinds]


def audio(chance):
    clip = chance.choice(_clips())
    header = chance.choice([48, 128, len(clip)])  # damage there goes deepest
    clip = mutated(chance, clip[:header]) + clip[header:]
    layout = chance.choice(["folders", "folders", "segments", "parquet"])
    if layout == "parquet":
        pq.write_table(pa.table({"audio": [{"bytes": clip, "path": "a.wav"}], "y": [1]}), buffer := io.BytesIO())
        return _maybe_mutated(chance, buffer.getvalue())
    table = {"t.csv": "file,start,end,text\na,0,0.05,x\na,0.04,0.1,y\n"} if layout == "segments" else {}
    return files.zipped({"low/a.wav": clip, "high/b.wav": _clips()[0]} | table)


def spans(chance):
    cell, other = chance.choice(CELLS), _json_value(chance)
    name, text = chance.choice(
        [
            ("s.csv", f"file,start,end,label,who\na.wav,0,0.05,{cell},1\nb.wav,0.01,0.02,x,{chance.choice(CELLS)}\n"),
            ("s.csv", f"file,start_ms,duration\na.wav,0,{cell}\na.wav,1,0.02\n"),
            ("s.csv", f"file,offset,duration\na.wav,{cell},0.05\na.wav,0,{chance.choice(CELLS)}\n"),
            ("s.csv", 'file,spans\na.wav,"[(0, 0.05)]"\nb.wav,[]\n'),
            ("s.jsonl", json.dumps({"file": "a.wav", "spans": [{"start": 0, "end": 0.1, "label": other}]})),
            ("s.jsonl", json.dumps({"file": "a.wav", "spans": [[0, 0.1], chance.choice([other, [0, other]])]})),
            ("a.txt", f"0.0\t0.05\t{cell}\n\\\t1\t2\n0,06\t0,07\n"),
            ("s.rttm", f"SPEAKER a 1 0.0 0.05 <NA> <NA> {cell} <NA> <NA>\n"),
        ]
    )
    content = _maybe_mutated(chance, text.encode(errors="replace"))
    return files.zipped({"a.wav": _clips()[0], "b.wav": _clips()[1], name: content})


def _odd_tar_entry(chance):
    """With a right checksum."""
    if chance.random() < 0.5:
        kind, size = bytes([chance.choice(b"0125679LKSxgX\0")]), chance.choice([*NUMBERS[:-1], -512, -1024, 4, 4, 4])
        return files.tar_entry("cat/c", b"GIF8", type=kind, size=size)
    keys = [
        "size",
        "path",
        "mtime",
        "hdrcharset",
        *(f"GNU.sparse.{key}" for key in ("map", "size", "realsize", "name")),
    ]
    headers = {key: str(chance.choice([*NUMBERS, *CELLS, -1536])) for key in chance.sample(keys, 2)}
    headers |= chance.choice([{}, {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}])
    return files.tar_entry("cat/c", b"2\n0\n", tarfile.PAX_FORMAT, pax_headers=headers)


_MAKERS = (csv, json_records, conll, parquet, workbook, arrays, images, annotations, audio, spans)
KINDS = {make.__name__: make for make in _MAKERS}


def input_of(kind, seed):
    chance = random.Random(f"{kind} {seed}")
    content = KINDS[kind](chance)
    count = chance.choice([0, 0, 1, 2] if kind == "csv" else [0] * 9 + [1])
    return content, TableOptions(**{key: chance.choice(OPTIONS[key]) for key in chance.sample(sorted(OPTIONS), count)})


def outcome_of(content, options, folder):
    """Raises if it is neither read nor refused. Whatever the user is told must be fit to store and to send."""
    (file := folder / "upload").write_bytes(content)
    try:
        stored = ReadDataset(file, "data", folder, options or TableOptions(), MOST_BYTES).run()
    except OnnxfitError as error:
        if not 400 <= error.status < 500:
            raise
        error.detail.encode()
        return "refused"
    stored.description.model_dump_json()
    shown = PreviewDataset(stored.path, 5).run()
    shown.model_dump_json()
    assert len(shown.rows) == min(5, stored.description.rows) > 0
    return "read"


def run(kind, seeds, folder):
    """The count of each outcome, and the first seed of each kind of finding. The file `seed` tells where it died."""
    warnings.simplefilter("ignore")
    outcome_of(b"x\n1\n", None, folder)  # so that thread pools exist
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + _MOST_GROWTH, -1))
    outcomes, findings = Counter(), {}
    for seed in seeds:
        (folder / "seed").write_text(str(seed))
        signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
        content, options = input_of(kind, seed)
        try:
            outcomes[outcome_of(content, options, folder)] += 1
        except BaseException as error:
            frame = [
                each for each in traceback.extract_tb(error.__traceback__) if "site-packages" not in each.filename
            ][-1]
            findings.setdefault(
                f"{type(error).__name__} at {frame.filename}:{frame.lineno}", (seed, ascii(error)[:200])
            )
    return outcomes, findings
