"""Tables whose rows are stretches of longer recordings."""

import json

import numpy as np
import pytest

from onnxfit.data.audio.files import decoded
from onnxfit.data.parts import Part
from onnxfit.errors import InvalidDataset
from tests.audio.sounds import saved, tone

SOUND = np.concatenate([tone(310, 8000), tone(530, 8000), tone(770, 8000)])
TALK = {"talk.wav": saved(SOUND)}


def clips_of(dataset):
    return [decoded(cell)[:, 0] for cell in dataset.columns["audio"][:]]


def manifest(*rows):
    return "\n".join(json.dumps({"audio_filepath": "/home/ann/set/talk.wav"} | row) for row in rows)


@pytest.mark.parametrize(
    "table",
    [
        {"t.csv": "file,start,end,text\ntalk.wav,1.5,2.25,two\ntalk.wav,0,1,one"},
        {"t.csv": "file,start_ms,duration_ms,Text\ntalk,1500,750,two\ntalk,0,1000,one"},
        {"t.json": manifest({"offset": 1.5, "duration": 0.75, "text": "two"}, {"duration": 1, "text": "one"})},
        {"t.csv": "file,offset,duration,label\ntalk.wav,1.5,0.75,two\ntalk.wav,0,1,one"},
    ],
)
def test_each_row_has_only_its_own_stretch(upload, table):
    dataset = upload(TALK | table)

    np.testing.assert_equal(clips_of(dataset), [SOUND[12000:18000], SOUND[:8000]])
    assert list(dataset.columns.values())[-1].texts(np.arange(2)) == ["two", "one"]
    assert list(upload.warnings) == ["segments_cut"]


@pytest.mark.parametrize(("kind", "subtype"), [("WAV", "PCM_16"), ("FLAC", "PCM_24"), ("OGG", None), ("MP3", None)])
def test_a_segment_has_the_samples_that_the_whole_file_decodes_to(upload, kind, subtype):
    files = {"talk.wav": saved(SOUND, 8000, kind, subtype)}
    (whole,) = clips_of(upload(files | {"t.csv": "file,text\ntalk.wav,a"}))
    (part,) = clips_of(upload(files | {"t.csv": "file,start,end,text\ntalk.wav,1.5,2.25,a"}))

    np.testing.assert_allclose(part, whole[12000:18000], atol=1e-6)


@pytest.mark.parametrize("times", ["61,64", "0.5,3.5"])
def test_a_clip_that_was_cut_out_already_stays_whole(upload, times):
    np.testing.assert_equal(clips_of(upload(TALK | {"t.csv": f"file,start,end,text\ntalk.wav,{times},a"})), [SOUND])


def test_segments_are_in_the_parts_of_their_recordings(upload):
    files = {"a.wav": saved(SOUND), "b.wav": saved(-SOUND), "train.txt": "a.wav", "test.txt": "b.wav"}
    dataset = upload(files | {"t.csv": "file,start,end,text\na,0,1,x\nb,0,1,y\na,1,2,z"})

    assert dataset.parts.tolist() == [Part.TRAIN, Part.TEST, Part.TRAIN]


@pytest.mark.parametrize("times", ["1500,2250", "0,2250", "1,1", "2,1", "soon,1"])
def test_a_segment_that_its_clip_lacks_is_refused_with_its_row(upload, times):
    with pytest.raises(InvalidDataset, match=r"'t\.csv', row 2"):
        upload(TALK | {"t.csv": f"file,start,end,text\ntalk,0,1,a\ntalk,{times},b\ntalk,1,2,c"})
