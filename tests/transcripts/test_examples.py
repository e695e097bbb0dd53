"""The two examples of `ctc`, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile

from tests.service import environment
from tests.transcripts import tiny

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(service, example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    done = subprocess.run(command, env=environment(url=service.url), capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def scores(output, name):
    return map(float, re.search(rf"^{name} .* (\S+) before, (\S+) after", output, re.MULTILINE).groups())


def test_a_new_crnn_learns_to_read_lines_longer_than_it_saw(service, tmp_path):
    output = output_of(service, "text_lines.py", "--out", tmp_path)

    before, after = scores(output, "cer")
    assert before > 0.8
    assert after < 0.15
    assert "2031-08-26 is read as 2031-08-26" in output


def test_wav2vec2_is_exported_retrained_and_run(service, tmp_path):
    """Tones are no speech, and a few steps lower only the loss. `benchmarks/wav2vec2` has the error rates."""
    for word, line in {"one": "aa", "two": "cc"}.items():
        (tmp_path / "clips" / word).mkdir(parents=True)
        for take in range(40):
            samples = tiny.tones(line * 3).repeat(2)[take:]
            soundfile.write(tmp_path / "clips" / word / f"{take}.wav", samples, tiny.RATE)

    output = output_of(service, "speech.py", tmp_path / "clips", "--out", tmp_path)

    before, after = scores(output, "loss")
    assert after < 0.8 * before
    assert "one/0.wav says: " in output
