"""`hf:NAME`: a pretrained model, in float32 if that fits, with inputs like those that it was trained on."""

import contextlib
import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from numerics._support.errors import TargetError, counted, summarize
from numerics._support.formats.floats import name_of
from numerics._support.logs import is_verbose
from numerics._support.memory import available_bytes
from numerics._support.tensors import identical, map_tensors
from numerics.model.capture.eager import run_eagerly
from numerics.model.decoding.prompts import PromptedSample, generates
from numerics.model.program.sample import Sample
from numerics.model.program.state import RandomState
from numerics.model.target import Target

_TEXT = (
    "The committee met on Tuesday to review the budget, and agreed to repair the old bridge before winter.",
    "Water boils at a lower temperature on a high mountain.",
)
_REPLY = "The bridge will be repaired before winter."
_PACKAGES = {"PIL": "pillow", "PyAv": "av", "PyTorch": "torch"}
_OTHER_TEXTS = (
    "Translate English to German: Where is the nearest station, and when does the last train leave tonight?",
    "Hi",
    "def mean(xs): return sum(xs) / len(xs)  # TODO: handle [] -> ZeroDivisionError, see #4521",
    "Q: What is 17 * 23 + 1,048,576? A:",
    "Der Zug nach München fällt heute aus. Le prochain départ est prévu à 18h45, voie numéro 7.",
    "NO!!! no no no no no no no no...",
    "summarize: Shares fell 3.2% on Monday after the company cut its forecast, citing weak demand.",
    "Is a whale a fish? Answer yes or no.",
)
"""Instructions, code, numbers, other languages and repetition. Every second one is short."""
_OTHER_STRENGTHS = 2.0, 0.25
"""Of a picture's contrast, and of a voice's loudness."""
_ROOM, _BASE = 1.2, 2**30
"""A comparison needs this many times the model's bytes, and this many more."""
Loaded = tuple[Any, list[str]]
"""A model, and the names of the weights that its checkpoint lacks."""


def load_pretrained(name: str) -> Target:
    with _loading(name) as transformers:
        (model, missing), caveats = _widest_that_fits(name)
        inputs = _inputs(transformers, name, model)
        samples = Sample((), inputs), *_others(transformers, name, model, inputs)
        first, *others = (Sample((), _as_taken_by(model, sample.kwargs)) for sample in samples)
        refuse_missing_weights(name, model, missing, first)
        if generates(model) and "input_ids" in inputs:
            first = PromptedSample((), first.kwargs, prompt=_prompt(name, model, first.kwargs))
        return Target(model, first, others=tuple(others), caveats=caveats)


def _widest_that_fits(name: str) -> tuple[Loaded, tuple[str, ...]]:
    """The model in float32, or else as it is stored, with a warning. That is mapped, and so costs little."""
    before, (stored, missing) = RandomState.now(), pretrained_model(name, "auto")
    if all(parameter.dtype == torch.float32 for parameter in stored.parameters()):
        return (stored.float(), missing), ()
    needed, free = (
        _ROOM * 4 * sum(parameter.numel() for parameter in stored.parameters()) + _BASE,
        available_bytes(),
    )
    if free is not None and needed > free and stored.dtype.itemsize < 4:
        return (stored, missing), (
            f"float32 would not fit ({needed / 2**30:,.1f} GiB, with {free / 2**30:,.1f} free), so the model "
            f"was loaded in the checkpoint's {name_of(stored.dtype)}, and its truth comes from that.",
        )
    del stored
    before.restore()
    model, missing = pretrained_model(name, torch.float32)
    return (model.float(), missing), ()


def _as_taken_by(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return map_tensors(
        lambda tensor: tensor.to(model.dtype) if tensor.is_floating_point() else tensor, dict(inputs)
    )


def pretrained_model(name: str, dtype: torch.dtype | str) -> Loaded:
    """What `from_pretrained` gives, which may keep some modules wider than `dtype`."""
    with _loading(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kinds = [getattr(transformers, value, None) for value in config.architectures or ()]
        kind = next(filter(None, kinds), transformers.AutoModel)
        model, report = kind.from_pretrained(name, dtype=dtype, output_loading_info=True)
        return model.eval(), sorted(report["missing_keys"])


def refuse_missing_weights(name: str, model: Any, missing: Sequence[str], sample: Sample) -> None:
    """Raise if an output depends on a weight that `from_pretrained` made up.

    Many sound checkpoints lack one that no output reads. It is left as NaN, so that no call passes on it.
    """
    weights = model.state_dict() if missing else {}
    loaded = {
        weight.data_ptr()
        for key, weight in weights.items()
        if key not in missing and isinstance(weight, Tensor)
    }
    made_up = [
        key for key in missing if weights[key].is_floating_point() and weights[key].data_ptr() not in loaded
    ]
    if not made_up:
        return

    def outputs() -> list[Any]:
        return list(run_eagerly(Target(model, sample), 0).outputs.values())

    before = outputs()
    for key in made_up:
        weights[key].fill_(math.nan)
    with contextlib.suppress(TargetError):  # The NaN may stop it.
        if all(map(identical, before, outputs())):
            return
    raise TargetError(
        f"hf:{name} lacks {counted(len(made_up), 'weight')} of {type(model).__name__}, such as "
        f"{', '.join(made_up[:3])}, so its outputs would come from made-up values. Correct `architectures` "
        "in its config.json, or write a factory that loads the model with its own code."
    )


def text_sample(name: str, target: Target, text: str) -> Sample:
    """The call on one text, which is cut off at the longest that the model takes."""
    if "input_ids" not in target.sample.kwargs:
        raise TargetError(f"hf:{name} takes no text. Give its samples as pictures or as input files.")
    tokenizer, config = _preprocessor(name, "AutoTokenizer"), target.model.config.get_text_config()
    limits = tokenizer.model_max_length, getattr(config, "max_position_embeddings", None)
    longest = min((limit for limit in limits if limit and 0 < limit < 2**31), default=None)
    is_chat = generates(target.model) and not target.model.config.is_encoder_decoder
    tokens = _tokens(tokenizer, text, is_chat, truncation=longest is not None, max_length=longest)
    kwargs = _replaced(target, tokens)
    if "decoder_input_ids" in kwargs:
        kwargs["decoder_input_ids"] = kwargs["decoder_input_ids"][:1]
    return Sample((), kwargs)


def picture_sample(name: str, target: Target, path: Path) -> Sample:
    """The call on one picture, upright and prepared by the model's own preprocessor."""
    if "pixel_values" not in target.sample.kwargs:
        raise TargetError(f"hf:{name} takes no pictures. Give its samples as text or as input files.")
    processor = _preprocessor(name, "AutoImageProcessor")
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I;16"):  # Converting would clip it at 255.
                picture = picture.point(lambda level: level / 257)
            picture = picture.convert("L" if target.sample.kwargs["pixel_values"].shape[1] == 1 else "RGB")
        return Sample((), _replaced(target, processor(images=picture, return_tensors="pt")))
    except Exception as error:
        raise TargetError(
            f"{path} cannot be read as a picture: {summarize(error, 160)}. Save it again, or remove it."
        ) from error


def sound_sample(name: str, target: Target, sound_at: Callable[[int], Any]) -> Sample:
    """The call on one sound, which is asked for at the model's rate and prepared by its own extractor."""
    if not {"input_features", "input_values"} & target.sample.kwargs.keys():
        raise TargetError(f"hf:{name} takes no sound. Give its samples as text, pictures or input files.")
    extractor = _preprocessor(name, "AutoFeatureExtractor")
    rate = extractor.sampling_rate
    return Sample((), _replaced(target, extractor(sound_at(rate), sampling_rate=rate, return_tensors="pt")))


def _replaced(target: Target, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return _as_taken_by(
        target.model, {key: inputs.get(key, value) for key, value in target.sample.kwargs.items()}
    )


@functools.lru_cache(maxsize=2)
def _preprocessor(name: str, kind: str) -> Any:
    with _loading(name) as transformers:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)


@contextlib.contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Give the transformers package, and turn a failure into an error that names the model."""
    try:
        import transformers
    except ImportError:
        raise TargetError(
            'hf: targets need transformers. Install the extra: pip install "torch-numerics[hf]"'
        ) from None
    if not is_verbose():
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except TargetError:
        raise
    except Exception as error:
        if packages := _lacking(error):
            raise TargetError(
                f"hf:{name} needs {' and '.join(packages)}, which the hf extra does not bring. "
                f"Run: pip install {' '.join(packages)}"
            ) from error
        raise TargetError(
            f"hf:{name} cannot be loaded: {summarize(error, 240)}. Check the name and the network, "
            "or write a factory for the model."
        ) from error


def _lacking(error: Exception) -> list[str]:
    """The packages that transformers asks for, by the names that pip knows."""
    if not isinstance(error, ImportError):
        return []
    named = re.findall(r"requires the (\w+) library", str(error))
    return [_PACKAGES.get(value, value.lower()) for value in dict.fromkeys(named)]


def _inputs(transformers: Any, name: str, model: Any) -> dict[str, Any]:
    accepted = inspect.signature(model.forward).parameters
    config, main = model.config, model.main_input_name
    paired = hasattr(config, "text_config") and hasattr(config, "vision_config") and not model.can_generate()
    inputs: dict[str, Any] = {}
    if main == "input_ids" or paired:
        inputs |= _text(_preprocessor(name, "AutoTokenizer"))
    if main == "pixel_values" or paired:
        inputs["pixel_values"] = _image(transformers, name, config)
    if main in ("input_features", "input_values"):
        inputs |= _sound(name)
    if not inputs:
        raise TargetError(f"hf:{name} takes {main}, which cannot be made up. Write a factory for the model.")
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = _reply(name, model).repeat(len(inputs[main]), 1)
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    return {key: value for key, value in inputs.items() if key in accepted}


def _others(transformers: Any, name: str, model: Any, inputs: dict[str, Any]) -> Iterator[Sample]:
    """Varied inputs of the same shapes, which the same graph serves."""
    has_text, texts = "input_ids" in inputs, itertools.cycle(_OTHER_TEXTS)
    for strength in _OTHER_STRENGTHS * (2 if has_text else 1):
        changed: dict[str, Any] = {}
        if has_text:
            changed |= _fitted(name, texts, inputs["input_ids"].shape)
        if "pixel_values" in inputs:
            changed["pixel_values"] = _image(transformers, name, model.config, strength)
        if model.main_input_name in ("input_features", "input_values"):
            changed |= _sound(name, strength)
        if has_text and (reply := inputs.get("decoder_input_ids")) is not None:
            echo = changed["input_ids"].repeat(1, reply.shape[1])[:, : reply.shape[1] - 1]
            changed["decoder_input_ids"] = torch.cat([reply[:, :1], echo], 1)
        yield Sample((), {key: changed.get(key, value) for key, value in inputs.items()})


def _fitted(name: str, texts: Iterator[str], shape: torch.Size) -> dict[str, Tensor]:
    """The next texts, each cut or padded to the shape. Where there is no padding, it is repeated."""
    tokenizer, (rows, length) = _preprocessor(name, "AutoTokenizer"), shape
    pads = tokenizer.pad_token is not None
    batch = [" ".join([next(texts)] * (1 if pads else length)) for _ in range(rows)]
    padding = "max_length" if pads else False
    return dict(tokenizer(batch, padding=padding, truncation=True, max_length=length, return_tensors="pt"))


def _sound(name: str, strength: float = 1) -> dict[str, Tensor]:
    extractor = _preprocessor(name, "AutoFeatureExtractor")
    rate = extractor.sampling_rate
    return dict(extractor(strength * _voice(rate).numpy(), sampling_rate=rate, return_tensors="pt"))


def _text(tokenizer: Any) -> dict[str, Tensor]:
    """Two sentences, padded on the right so that no row is fully masked; one where there is no padding."""
    if tokenizer.pad_token is None:
        return dict(tokenizer(_TEXT[0], return_tensors="pt"))
    tokenizer.padding_side = "right"
    return dict(tokenizer(list(_TEXT), padding=True, return_tensors="pt"))


def _prompt(name: str, model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs with two texts of different lengths, each as a user's turn where the model is for chat."""
    tokenizer = _preprocessor(name, "AutoTokenizer")
    if model.config.is_encoder_decoder:
        return dict(inputs)
    rows = [_tokens(tokenizer, text, as_chat=True)["input_ids"][0] for text in _TEXT]
    if "attention_mask" not in inputs:
        return {"input_ids": rows[0][None]}
    padding = next((id_ for id_ in (tokenizer.pad_token_id, tokenizer.eos_token_id) if id_ is not None), 0)
    return {
        "input_ids": pad_sequence(rows, batch_first=True, padding_value=padding),
        "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), batch_first=True),
    }


def _tokens(tokenizer: Any, text: str, as_chat: bool, **options: Any) -> Mapping[str, Tensor]:
    if not (as_chat and tokenizer.chat_template):
        return dict(tokenizer(text, return_tensors="pt", **options))
    turn = [{"role": "user", "content": text}]
    chat = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    return dict(tokenizer(chat, add_special_tokens=False, return_tensors="pt", **options))


def _reply(name: str, model: Any) -> Tensor:
    owners = (model.config, getattr(model, "generation_config", None), getattr(model.config, "decoder", None))
    starts = [
        getattr(owner, key, None) for key in ("decoder_start_token_id", "bos_token_id") for owner in owners
    ]
    tokens = _preprocessor(name, "AutoTokenizer")(_REPLY, add_special_tokens=False)["input_ids"]
    return torch.tensor([[next((start for start in starts if start is not None), 0), *tokens]])


def _image(transformers: Any, name: str, config: Any, contrast: float = 1) -> Tensor:
    """Noise with a photograph's spectrum, normalised as the model's preprocessor says."""
    try:
        settings = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:
        settings = {}
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = settings.get("crop_size") or getattr(vision, "image_size", None) or 224
    size = (size["height"], size["width"]) if isinstance(size, dict) else size
    height, width = (size, size) if isinstance(size, int) else size
    channels = getattr(vision, "num_channels", 3)
    frequency = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width)).clamp(
        min=1 / height
    )
    noise = torch.randn(1, 1, height, width) + 0.3 * torch.randn(1, channels, height, width)
    picture = torch.fft.irfft2(torch.fft.rfft2(noise) / frequency**1.2, s=(height, width))
    picture = (0.45 + 0.22 * contrast * (picture - picture.mean()) / picture.std()).clamp(0, 1)
    mean, std = (
        torch.tensor(settings.get(key) or 0.5).reshape(-1, 1, 1) for key in ("image_mean", "image_std")
    )
    return (picture - mean) / std


def _voice(rate: int, seconds: int = 3) -> Tensor:
    """A gliding pitch with harmonics, in bursts of a syllable's length."""
    time = torch.arange(rate * seconds) / rate
    phase = 2 * math.pi * torch.cumsum(140 + 30 * torch.sin(2 * time), 0) / rate
    tone = torch.stack([torch.sin(harmonic * phase) / harmonic for harmonic in range(1, 20)]).sum(0)
    return 0.1 * tone * torch.sin(4 * math.pi * time).abs() + 0.003 * torch.randn(len(time))
