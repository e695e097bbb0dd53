"""Archives of audio files, with their labels or their clean copies."""

import numpy as np
import pytest

from onnxfit.data.audio.files import ClipFormat, decoded
from onnxfit.data.parts import Part
from onnxfit.data.preview import preview
from onnxfit.errors import InvalidDataset, TooLarge
from tests.audio.sounds import saved, tone
from tests.data.images.pictures import noise, tarred, zipped
from tests.data.images.pictures import saved as picture

LOW, HIGH, THIRD, FOURTH = (saved(tone(hertz, 400)) for hertz in (300, 1500, 500, 700))
CLASSES = {"low/a.wav": LOW, "high/b.wav": HIGH}


def names(dataset):
    return dataset.file_names.texts(np.arange(dataset.rows))


@pytest.mark.parametrize(
    ("kind", "subtype", "error"),
    [
        ("WAV", "PCM_U8", 1e-2),
        ("WAV", "PCM_16", 1e-4),
        ("WAV", "PCM_24", 1e-6),
        ("WAV", "PCM_32", 1e-6),
        ("WAV", "DOUBLE", 1e-6),
        ("WAV", "ULAW", 2e-2),
        ("FLAC", "PCM_24", 1e-6),
        ("OGG", "VORBIS", 5e-2),
        ("OGG", "OPUS", 5e-2),
        ("MP3", None, 5e-2),
        ("AIFF", "PCM_16", 1e-4),
        ("AU", "PCM_16", 1e-4),
    ],
)
def test_each_format_and_depth_decodes_to_the_samples_that_were_saved(upload, kind, subtype, error):
    stereo = np.stack([tone(300, 8000, 16000), tone(500, 8000, 16000)], axis=1)
    column = upload({f"a/clip.{kind.lower()}": saved(stereo, 16000, kind, subtype), "b/b.wav": LOW}).columns["audio"]

    assert ClipFormat.of(column, 0) == (8000, 2, 16000)
    assert np.abs(decoded(column[0]) - stereo).mean() < error


def test_class_folders_are_described_and_previewed_whatever_lies_beside_them(upload):
    junk = {"__MACOSX/low/._a.wav": b"x", "low/.DS_Store": b"x", "README.md": b"x", "cover.png": picture(noise())}
    dataset = upload(CLASSES | junk)

    assert preview(dataset, 1).rows == [{"audio": "0.05 s, 8,000 Hz, mono", "label": "high"}]
    assert [(each.dtype, each.shape) for each in upload.description.columns] == [("audio", [400, 1]), ("str", [])]
    assert [each.name for each in upload.description.classes["label"]] == ["high", "low"]
    assert "which are not clips: 'README.md', 'cover.png'" in upload.warnings["files_skipped"]


def test_a_tar_gives_what_a_zip_does(read):
    np.testing.assert_equal(read(tarred(CLASSES, "w:gz")), read(zipped(CLASSES)))


def test_a_tables_only_column_of_clips_is_called_audio(upload):
    dataset = upload({"clips/a.wav": LOW, "clips/b.wav": HIGH, "t.csv": "file,pitch\nb,1500\na,300"})

    assert list(dataset.columns) == ["audio", "pitch"]
    assert names(dataset) == ["b.wav", "a.wav"]


def test_part_folders_are_parts_and_a_held_out_clip_is_not_trained_on(upload):
    train = {"train/low/a.wav": LOW, "train/low/c.wav": THIRD, "train/high/b.wav": HIGH}
    dataset = upload(train | {"test/low/copy.wav": THIRD, "test/high/d.wav": FOURTH})

    assert dataset.parts.tolist() == [Part.TEST, Part.TEST, Part.TRAIN, Part.TRAIN, Part.UNUSED]
    assert "train/low/c.wav" in upload.warnings["clips_in_two_parts"]


def test_several_archives_are_joined(upload):
    dataset = upload(train=CLASSES, test={"low/c.wav": THIRD, "high/d.flac": saved(tone(9, 90), 16000, "FLAC")})

    assert upload.description.parts == {"train": 2, "test": 2}
    assert ClipFormat.of(dataset.columns["audio"], 2) == (90, 1, 16000)


@pytest.mark.parametrize(
    ("noisy", "clean"),
    [("noisy/{}.wav", "clean/{}.wav"), ("x/{}_noisy.wav", "x/{}-clean.wav"), ("{}/mixture.wav", "{}/target.wav")],
)
def test_noisy_and_clean_clips_are_paired_by_their_names(upload, noisy, clean):
    files = {noisy.format("a"): LOW, clean.format("a"): HIGH, noisy.format("b"): THIRD, clean.format("b"): FOURTH}
    columns = upload(files | {noisy.format("c"): LOW}).columns

    assert [cell[12:] for name in ("noisy", "clean") for cell in columns[name][:]] == [LOW, THIRD, HIGH, FOURTH]
    assert noisy.format("c") in upload.warnings["clips_unused"]


def test_pairs_keep_the_parts_that_their_folders_name(upload):
    clips = iter([LOW, HIGH, THIRD, FOURTH])
    upload(
        {f"{role}_{part}set_wav/{part}.wav": next(clips) for role in ("noisy", "clean") for part in ("train", "test")}
    )

    assert upload.description.parts == {"train": 1, "test": 1}


def test_folders_called_noisy_and_clean_are_classes_if_their_clips_have_other_names(upload):
    assert upload({"noisy/a.wav": LOW, "clean/b.wav": HIGH}).columns["label"][:].tolist() == ["clean", "noisy"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c.wav", LOW[:30], "is broken"),
        ("c.m4a", b"\0\0\0 ftypM4A " + bytes(100), "is not WAV, FLAC, Ogg, MP3"),
        ("c.flac", saved(tone(300, 9000), kind="FLAC")[:-900], "is broken"),
        ("c.wav", saved(np.zeros(0)), "has no samples"),
        ("c.wav", saved(np.array([0, np.nan])), "are not numbers"),
        ("c.wav", saved(np.array([0, 20000.0])), "far outside -1 to 1"),
        ("c.wav", saved(np.zeros(9), rate=5), "its rate is 5 Hz"),
    ],
    ids=range(7),
)
def test_a_damaged_clip_is_named(upload, name, content, cause):
    with pytest.raises(InvalidDataset, match=f"The clip 'low/{name}' .*{cause}"):
        upload(CLASSES | {f"low/{name}": content})


def test_silence_that_decodes_to_too_much_is_refused(read, monkeypatch):
    archive = zipped(CLASSES | {"low/c.flac": saved(np.zeros(2**20), kind="FLAC")})
    with pytest.raises(TooLarge):
        read(archive, most_bytes=2**20)

    monkeypatch.setattr("onnxfit.data.audio.files.MOST_SAMPLES", 10**6)
    with pytest.raises(InvalidDataset, match=r"'low/c\.flac' .* more than 1,000,000 samples"):
        read(archive)


@pytest.mark.parametrize("content", [LOW, zipped({"a.wav": LOW, "b.wav": HIGH})], ids=["one file", "one folder"])
def test_clips_with_no_targets_are_told_the_layouts(read, content):
    with pytest.raises(InvalidDataset, match=r"Give each class a folder, such as `yes/1\.wav`"):
        read(content)


@pytest.mark.parametrize("folder", ["/home/ann/sounds/", "C:\\Users\\Ann\\"])
def test_a_table_may_have_the_paths_of_its_authors_machine(upload, folder):
    files = {"set/low/1.wav": LOW, "set/high/1.wav": HIGH, "set/high/2.wav": THIRD}

    assert names(upload(files | {"t.csv": f"path,y\n{folder}low/1.wav,0\n{folder}high/1.wav,1"})) == [
        "low/1.wav",
        "high/1.wav",
    ]
    with pytest.raises(InvalidDataset, match="is no clip in the archive"):
        upload(files | {"t.csv": f"path,y\n{folder}low/2.wav,0"})


def test_common_voices_tables_give_the_parts_whatever_others_lie_beside_them(upload):
    def table(*clips):
        return "client_id\tpath\tsentence\n" + "".join(f"ann\t{clip}.mp3\tYes.\n" for clip in clips)

    tables = {"train": "a", "dev": "b", "test": "c", "validated": "abc", "invalidated": "d", "other": ""}
    files = {f"en/clips/{name}.mp3": clip for name, clip in zip("abcd", (LOW, HIGH, THIRD, FOURTH), strict=True)}
    dataset = upload(files | {f"en/{name}.tsv": table(*clips) for name, clips in tables.items()})

    assert names(dataset) == ["a.mp3", "b.mp3", "c.mp3"]
    assert dataset.parts.tolist() == [Part.TRAIN, Part.VALIDATION, Part.TEST]


def test_a_pair_whose_lengths_differ_is_named(upload):
    upload({"noisy/a.wav": LOW, "clean/a.wav": HIGH, "noisy/b.wav": saved(tone(300, 4000)), "clean/b.wav": THIRD})

    assert upload.warnings["pairs_differ"].endswith("the same sound: 'noisy/b.wav'.")


def test_clips_in_class_folders_keep_their_classes_beside_their_transcripts(upload):
    files = {f"{mood}/{take}.wav": LOW for mood in ("calm", "glad") for take in range(3)}
    dataset = upload(files | {path.replace(".wav", ".txt"): f"text {row}" for row, path in enumerate(files)})

    assert preview(dataset, 4).rows[3] == {"audio": "0.05 s, 8,000 Hz, mono", "text": "text 3", "label": "glad"}


def test_images_in_class_folders_keep_their_classes_beside_a_list_of_captions(upload):
    files = {f"{kind}/{take}.png": picture(noise()) for kind in ("cat", "dog") for take in range(3)}
    captions = "".join(f"{path}\tcaption {row}\n" for row, path in enumerate(files))

    assert list(upload(files | {"captions.txt": captions}).columns) == ["image", "label"]
