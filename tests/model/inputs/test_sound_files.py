import numpy as np
import pytest
import torch
from scipy.io import wavfile
from torch import nn

from numerics import NumericsError, compare
from numerics.model.inputs.sample_files import read_samples
from numerics.model.inputs.sound_files import Sound
from numerics.model.target import Target
from numerics.reference.judge.metrics import Scores, parse_metrics
from tests.onnx_files import parsed

TONE = np.sin(np.arange(8000) * 2 * np.pi * 440 / 8000) / 2


@pytest.mark.parametrize(
    "data",
    [
        TONE.astype("f4"),
        (TONE * 2**15).astype("i2"),
        (TONE * 2**31).astype("i4"),
        (TONE * 128 + 128).astype("u1"),
    ],
)
def test_every_encoding_gives_the_same_sound(tmp_path, data):
    wavfile.write(tmp_path / "tone.wav", 8000, np.stack([data, data], 1))
    sound = Sound.read(tmp_path / "tone.wav")
    np.testing.assert_allclose(sound.mono(), TONE, atol=0.01)
    np.testing.assert_allclose(sound.mono(16000)[200:-200:2], TONE[100:-100], atol=0.02)


@pytest.mark.parametrize("example", [(9,), (4, 9), (4, 1, 9), (1, 2, 9)])
def test_a_sound_takes_the_form_of_the_first_input(tmp_path, example):
    wavfile.write(tmp_path / "tone.wav", 8000, np.stack([TONE, TONE], 1))
    (sample,) = read_samples(str(tmp_path), Target.checked(nn.Tanh(), torch.zeros(example)), "model")
    assert sample.shapes == ((*[1, *example[1:]][: len(example) - 1], 8000),)
    assert "8,000 Hz" in sample.caveats[0]


def test_a_folder_of_sounds_serves_a_file(tmp_path):
    for length in (3000, 8000):
        wavfile.write(tmp_path / f"{length}.wav", 8000, TONE[:length])
    file = parsed(tmp_path / "m.onnx", "(float[1,1,T] x) => (float[1,1,T] y) { y = Tanh(x) }")
    (found,) = compare(file, samples=tmp_path, backends="cpu", dtype="float16", metrics="spectral<1").results
    assert found.verdict == "pass"
    assert [row.shapes for row in found.samples] == [((1, 1, 3000),), ((1, 1, 8000),)]
    assert found.metrics["spectral"] > 0


@pytest.mark.parametrize(("name", "problem"), [("a.mp3", "ffmpeg"), ("a.wav", "cannot be read as sound")])
def test_what_is_no_wav_is_refused(tmp_path, name, problem):
    (tmp_path / name).write_text("no sound")
    with pytest.raises(NumericsError, match=problem):
        list(read_samples(str(tmp_path), Target.checked(nn.Tanh(), torch.zeros(9)), "model"))


@pytest.mark.pretrained
def test_a_sound_is_prepared_for_a_pretrained_model(tmp_path):
    from numerics.comparison.targets import load_target

    wavfile.write(tmp_path / "tone.wav", 8000, TONE)
    name = "hf:openai/whisper-tiny"
    (sample,) = read_samples(str(tmp_path / "tone.wav"), load_target(name, 0), name)
    assert sample.kwargs["input_features"].shape == (1, 80, 3000)


def spectral(actual, expected):
    scores = Scores(parse_metrics("spectral"))
    scores.add(0, {"output": actual}, {"output": expected})
    return scores.values()["spectral"]


def test_the_spectral_metric_hears_levels_and_not_phases():
    noise = torch.randn(1, 20_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    tone = torch.from_numpy(TONE)
    assert spectral(-noise, noise) == 0
    assert spectral(2 * noise, noise) == pytest.approx(6.02, abs=0.02)
    assert spectral(2 * noise.T, noise.T) == pytest.approx(6.02, abs=0.02)
    paused = torch.cat([noise, torch.zeros(1, 200_000)], 1)
    assert spectral(2 * paused, paused) == pytest.approx(6.02, abs=0.1)
    assert spectral(tone + 0.02 * noise[0, :8000], tone) > 3 > spectral(tone + 1e-4 * noise[0, :8000], tone)
    assert np.isnan(spectral(noise * torch.inf, noise))
    assert np.isnan(spectral(noise[:, 1:], noise))
