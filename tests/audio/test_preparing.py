"""From stored clips to what an input takes: the rate, the channels, the length and the frames."""

import json

import numpy as np
import pytest
from onnx import TensorProto

from onnxfit.errors import InvalidSpec
from onnxfit.graph.configs import read_configs
from onnxfit.graph.files import StoredModel
from onnxfit.planning.inputs.kinds.base import Preparation
from onnxfit.planning.inputs.prepare import prepare
from onnxfit.schemas.companions import PREPROCESSOR_CONFIG
from onnxfit.spec import JobSpec
from tests.audio.sounds import saved, taking, tone
from tests.data.images.pictures import zipped

LEFT, RIGHT = tone(300, 800), tone(700, 800)
STEREO = np.stack([LEFT, RIGHT], axis=1)


@pytest.fixture
def prepared(bench):
    """Prepares one clip, and keeps the `settings` and the `warnings`."""

    def prepared(model, samples=LEFT, own_rate=8000, processor=None, **settings):
        ids = {"model_id": bench.model_id(model)}
        ids["dataset_id"] = bench.dataset_id(zipped({f"{label}/1.wav": saved(samples, own_rate) for label in "ab"}))
        if processor:
            bench.files[PREPROCESSOR_CONFIG] = bench.scratch() / "config"
            bench.files[PREPROCESSOR_CONFIG].write_text(json.dumps(processor))
        spec = JobSpec(**ids, preprocess={"audio": {"kind": "audio", **settings}} if settings else {})
        opened = StoredModel(bench.files[spec.model_id], configs=read_configs(bench.files)).open()
        data = prepare(Preparation(spec, spec.dataset_id, opened, bench.files, bench.scratch()))
        prepared.settings, prepared.warnings = data.preprocess["audio"], {each.code for each in data.warnings}
        return data.dataset.columns["audio"][0]

    return prepared


@pytest.mark.parametrize("own_rate", [4000, 11025, 44100, 48000])
def test_a_tone_at_any_rate_becomes_that_tone_at_the_models(prepared, own_rate):
    found = prepared(taking(["N", "T"]), tone(440, own_rate, own_rate), own_rate, rate=16000)

    assert found.shape == (16000,)
    np.testing.assert_allclose(found[800:-800], tone(440, 16000, 16000)[800:-800], atol=1e-4)


def test_what_the_models_rate_cannot_hold_is_filtered_out_and_no_sample_passes_1(prepared):
    assert np.abs(prepared(taking(["N", "T"]), tone(7000, 8000, 16000), 16000, rate=8000)[200:-200]).max() < 1e-3
    assert np.abs(prepared(taking(["N", "T"]), np.sign(LEFT), rate=16000)).max() == 1


@pytest.mark.parametrize(
    ("shape", "samples", "wanted"),
    [
        (["N", 800], STEREO, (LEFT + RIGHT) / 2),
        (["N", 2, "T"], STEREO, STEREO.T),
        (["N", "T", 2], STEREO, STEREO),
        (["T", 2], STEREO, STEREO),
        (["N", 2, 800], LEFT, [LEFT, LEFT]),
        (["N", "channels", "T"], STEREO, [(LEFT + RIGHT) / 2]),
        (["N", 500], LEFT, LEFT[:500]),
        ([1000], LEFT, np.pad(LEFT, (0, 200))),
    ],
    ids=range(8),
)
def test_a_clip_gets_the_inputs_channels_and_length(prepared, shape, samples, wanted):
    np.testing.assert_array_equal(prepared(taking(shape), samples, rate=8000), wanted)
    assert prepared.warnings == ({"clips_cut"} if 500 in shape else set())


def test_an_input_of_16_bit_integers_gets_their_range(prepared):
    found = prepared(taking(["N", 16], kind=TensorProto.INT16), np.float32([-1, 0.5, 1]), rate=8000)

    assert found[:4].tolist() == [-32768, 16384, 32767, 0]


def test_frames_end_with_their_step_and_reach_back_into_zeros(prepared):
    samples = np.float32(np.arange(1, 26) / 100)
    found = prepared(taking(["N", 12]), samples, rate=8000, frame_step=10)

    padded = np.pad(samples, (2, 5))
    np.testing.assert_array_equal(found, [padded[:12], padded[10:22], padded[20:]])


def test_the_rate_and_the_normalisation_come_from_the_models_own_files(prepared):
    found = prepared(taking(["N", "T"]), LEFT + 0.1, processor={"sampling_rate": 8000, "do_normalize": True})

    np.testing.assert_allclose(found, (LEFT - LEFT.mean()) / LEFT.std(), atol=1e-5)
    assert (prepared.settings.rate, prepared.settings.normalize) == (8000, True)


def test_the_rate_comes_from_metadata_unless_the_spec_has_one(prepared):
    model = taking(["N", "T"], sample_rate="16000")

    assert (len(prepared(model)), len(prepared(model, rate=4000))) == (1600, 400)


def test_a_rate_that_nothing_states_is_asked_for_with_those_of_the_clips(prepared):
    with pytest.raises(InvalidSpec, match=r'"rate": 16000.* are 2 at 8000 Hz'):
        prepared(taking(["N", "T"]))


@pytest.mark.parametrize(
    "model",
    [taking(["N", 80, 3000]), taking(["N", "T", 40]), taking(["N", 1, 64, 101]), taking(["N", "a", "b"], "mel")],
    ids=range(4),
)
def test_a_model_that_wants_a_spectrogram_is_refused(prepared, model):
    with pytest.raises(InvalidSpec, match="seems to take a spectrogram"):
        prepared(model, rate=8000)


@pytest.mark.parametrize("settings", [{"length": 900}, {"frame_length": 900}, {"frame_step": 900}])
def test_sizes_that_the_input_cannot_take_are_refused(prepared, settings):
    with pytest.raises(InvalidSpec, match="is 900, but the input 'audio'"):
        prepared(taking(["N", 800]), rate=8000, **settings)


def test_an_input_that_would_get_a_glimpse_of_each_clip_is_refused_unless_that_is_meant(prepared):
    with pytest.raises(InvalidSpec, match="only the first 5 ms of each clip"):
        prepared(taking(["N", 40]), rate=8000)

    assert len(prepared(taking(["N", 40]), rate=8000, length=40)) == 40
