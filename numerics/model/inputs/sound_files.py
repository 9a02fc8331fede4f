"""A sound file as one call of a model."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from numerics._support.errors import TargetError, summarize
from numerics.model.inputs.input_files import in_declared_order, sample_of
from numerics.model.program.sample import Sample
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Target

SOUNDS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a")
"""Only the first is read. The others are refused by name, and so never taken for text or left out."""


@dataclass(frozen=True)
class Sound:
    """Samples from -1 to 1, with a row for each channel."""

    channels: np.ndarray
    rate: int

    @classmethod
    def read(cls, path: Path) -> "Sound":
        from scipy.io import wavfile

        remedy = "Convert it, as with: ffmpeg -i FILE NEW.wav"
        if path.suffix.lower() != SOUNDS[0]:
            raise TargetError(f"{path}: sound is read from .wav files. {remedy}")
        try:
            with warnings.catch_warnings(action="ignore"):  # Of chunks that hold no sound.
                rate, data = wavfile.read(path)
        except Exception as error:
            raise TargetError(f"{path} cannot be read as sound: {summarize(error, 160)}. {remedy}") from error
        if not (data.size and rate):
            raise TargetError(f"{path} holds no sound. Record it again, or remove it.")
        if data.dtype.kind != "f":
            half = 2.0 ** (8 * data.itemsize - 1)
            data = data / half - (data.dtype.kind == "u")
        return cls(data.reshape(len(data), -1).T.astype(np.float32), rate)

    def mono(self, rate: int | None = None) -> np.ndarray:
        """The mean of its channels, resampled to `rate` if that is given."""
        samples: np.ndarray = self.channels.mean(0)
        if rate in (None, self.rate):
            return samples
        from scipy.signal import resample_poly

        return np.asarray(resample_poly(samples, rate, self.rate), np.float32)


def sound_sample(target: Target, path: Path) -> Sample:
    """The sound as the model's first input: a batch of one, with time along the last dimension."""
    sound, where = Sound.read(path), str(path)
    if isinstance(target.model, SavedGraph):
        sample = _as_a_file_takes_it(target, sound, where)
    else:
        name, example = next(iter(in_declared_order(target).items()), ("", None))
        if example is None or not example.is_floating_point() or not 1 <= example.ndim <= 3:
            raise TargetError(
                f"{path} is a sound, and the model's first input is no waveform. "
                "Prepare its inputs in a function, and name that as file.py:function."
            )
        is_stereo = example.ndim == 3 and example.shape[1] == len(sound.channels)
        data = sound.channels[None] if is_stereo else sound.mono().reshape(*[1] * (example.ndim - 1), -1)
        sample = sample_of(target, {name if name in target.sample.kwargs else 0: data}, where)
    caveat = (
        f"sound was given at the file's own rate of {sound.rate:,} Hz. Resample it if the model's differs."
    )
    return replace(sample, caveats=(*sample.caveats, caveat))


def _as_a_file_takes_it(target: Target, sound: Sound, where: str) -> Sample:
    mono, errors = sound.mono(), []
    for data in (mono[None], mono, sound.channels[None], mono[None, None]):
        try:
            return sample_of(target, data, where)
        except TargetError as error:
            errors.append(error)
    raise errors[0]
