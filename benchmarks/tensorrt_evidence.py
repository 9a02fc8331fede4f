"""`sim:tensorrt` against public reports of what real engines did. docs/gpu.md has the score.

A model that was reported right must pass. One that was reported wrong must fail, with the cause that
its cure points to. The graphs are our own, written from the reports' descriptions. Bugs of some releases
are left out, such as two CumSum nodes that give one result from 10.8 on.

Run: python benchmarks/tensorrt_evidence.py [NAME ...]
"""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import numerics
from numerics.comparison.targets import load_target

ISSUE = "github.com/NVIDIA/TensorRT/issues/"
MANIFESTS = "github.com/NVIDIA/TensorRT-Model-Connect, tests/e2e/models"
SENTENCE = "Replace me by any text you'd like."
Score = tuple[bool, str]
"""Whether the simulation agrees with the report, and what it gave."""


@dataclass(frozen=True)
class Row:
    """One report, with the way to score it."""

    name: str
    source: str
    score: Callable[[], Score]


def verdict_is(wanted: str, model: Any, args: Any = (), kwargs: Any = None) -> Score:
    (result,) = numerics.compare(model, args, kwargs=kwargs, backends="sim:tensorrt", dtype="float16").results
    text = f"{result.verdict}, relative L2 {result.relative_l2:.2g}, {result.tolerance_used:.0%} used"
    return result.verdict == wanted, f"{text}. {result.reason or ''}"


def whole(name: str, wanted: str = "pass") -> Score:
    """The checkpoint with its head, on the inputs of an `hf:` target."""
    target = load_target(f"hf:{name}")
    return verdict_is(wanted, target.model, kwargs=dict(target.sample.kwargs))


def encoder(name: str) -> Score:
    """The hidden states of one sentence, which is what those reports compared."""
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
    model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    return verdict_is("pass", model, kwargs=dict(tokens))


def fails(make: Callable[[], tuple[Any, tuple]], cause: str, op: str, dtype: str = "float16") -> Score:
    found = numerics.diagnose(*make(), backend="sim:tensorrt", dtype=dtype)
    culprits = [(culprit.cause, culprit.op) for culprit in found.culprits]
    agrees = any(cause in own_cause and op in own_op for own_cause, own_op in culprits[:1])
    return found.verdict == "fail" and agrees, f"{found.verdict}, {culprits[:2]}"


def gives(function: Callable[[], Tensor], reported: list[float]) -> Score:
    with numerics.simulate("tensorrt"):
        values = function().double().flatten()
    same = values.isclose(torch.tensor(reported, dtype=torch.float64), equal_nan=True)
    return bool(same.all()), str(values.tolist())


class SpelledNorm(nn.Module):
    """A layer norm as exporters wrote it before opset 17."""

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


def normed(norm: nn.Module) -> tuple[nn.Module, tuple]:
    return nn.Sequential(norm, nn.Linear(256, 64)).eval(), (100 * torch.randn(16, 256),)


class T5FeedForward(nn.Module):
    """Its norm is in float32, but its residual stream outgrows float16."""

    def __init__(self) -> None:
        super().__init__()
        self.wi, self.wo = nn.Linear(64, 256, bias=False), nn.Linear(256, 64, bias=False)
        with torch.no_grad():
            self.wo.weight[3] *= 5e5

    def forward(self, x: Tensor) -> Tensor:
        stream = (x + self.wo(self.wi(x).relu())).float()
        return (stream * (stream.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def large_mask() -> tuple[Any, tuple]:
    def attend(scores: Tensor, mask: Tensor) -> Tensor:
        return (scores + (1 - mask) * -1e12).softmax(-1)

    return attend, (torch.randn(16, 32), (torch.arange(32) < 20).float())


def large_scores() -> tuple[Any, tuple]:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (query @ key.mT / 8).softmax(-1) @ value

    return attend, (100 * torch.randn(2, 16, 64), 100 * torch.randn(2, 16, 64), torch.randn(2, 16, 64))


def rotary() -> tuple[Any, tuple]:
    def rotate(x: Tensor) -> Tensor:
        angles = torch.arange(len(x), dtype=x.dtype)[:, None] * (1e4 ** -(torch.arange(8) / 8)).to(x.dtype)
        first, second = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)

    return rotate, (torch.randn(4156, 16),)


def log_sum_exp() -> tuple[Any, tuple]:
    return lambda x: x.logsumexp(-1), (torch.tensor([[250.0, 248, 255, 251]]),)


def resized() -> Tensor:
    return nn.functional.interpolate(torch.tensor([[[math.inf, 1.0]]]), 4, mode="linear")


NAN, INF = torch.tensor([math.nan]), torch.tensor([math.inf])
_MINILM = "sentence-transformers/{}"
ROWS = [
    Row("spelled-norm", ISSUE + "2564", lambda: fails(lambda: normed(SpelledNorm()), "overflow", "pow")),
    Row("native-norm", "onnxruntime issue 12726", lambda: verdict_is("pass", *normed(nn.LayerNorm(256)))),
    Row("large-mask", ISSUE + "2466", lambda: fails(large_mask, "overflow", "mul")),
    Row(
        "t5-stream",
        ISSUE + "3206",
        lambda: fails(lambda: (T5FeedForward(), (torch.randn(16, 64),)), "overflow", "linear"),
    ),
    Row("large-scores", "lightly-train pull 870", lambda: fails(large_scores, "overflow", "matmul")),
    Row("rotary", "stable-audio-3 pull 81", lambda: fails(rotary, "not_representable", "", "bfloat16")),
    Row("log-sum-exp", ISSUE + "4772", lambda: fails(log_sum_exp, "overflow", "logsumexp", "float32")),
    Row("cast", ISSUE + "4775", lambda: gives(lambda: torch.cat([NAN, INF]).int(), [0, 2**31 - 1])),
    Row("resize", "onnxruntime issue 32258", lambda: gives(resized, [math.nan] * 3 + [1])),
    Row("min-of-nan", ISSUE + "4758", lambda: gives(lambda: NAN.minimum(torch.ones(1)), [1])),
    Row("clip-of-nan", ISSUE + "4773", lambda: gives(lambda: NAN.clamp(-1, 1), [-1])),
    Row("distilgpt2", MANIFESTS, partial(whole, "distilbert/distilgpt2")),
    Row("bert-logits", ISSUE + "3486", partial(whole, "google-bert/bert-base-uncased")),
    Row("minilm", MANIFESTS, partial(encoder, _MINILM.format("all-MiniLM-L6-v2"))),
    Row("roberta", ISSUE + "3101", partial(encoder, "FacebookAI/roberta-base")),
    Row("t5-small", MANIFESTS, partial(whole, "google-t5/t5-small")),
    Row("flan-t5-small", ISSUE + "2922, of another T5", partial(whole, "google/flan-t5-small", "fail")),
    Row("bert-cased", ISSUE + "3101", partial(encoder, "google-bert/bert-base-cased")),
    Row("distilbert", MANIFESTS, partial(encoder, "distilbert/distilbert-base-uncased")),
    Row("mpnet", MANIFESTS, partial(encoder, _MINILM.format("all-mpnet-base-v2"))),
    Row("multilingual", MANIFESTS, partial(encoder, _MINILM.format("paraphrase-multilingual-MiniLM-L12-v2"))),
    Row("xlm-roberta", MANIFESTS, partial(encoder, "FacebookAI/xlm-roberta-base")),
    Row("bert", MANIFESTS, partial(encoder, "google-bert/bert-base-uncased")),
    Row("gpt2", MANIFESTS, partial(whole, "openai-community/gpt2")),
    Row("vit", MANIFESTS + ", with timm's weights", partial(whole, "google/vit-base-patch16-224")),
    Row("whisper", MANIFESTS, partial(whole, "openai/whisper-tiny")),
]


def main(names: list[str]) -> None:
    by_name, agreed = {row.name: row for row in ROWS}, []
    for row in [by_name[name] for name in names] or ROWS:
        torch.manual_seed(0)
        start = time.process_time()
        agrees, text = row.score()
        agreed.append(agrees)
        seconds = time.process_time() - start
        print(f"{row.name:14} {'agrees ' if agrees else 'DIFFERS'} {seconds:4.0f} s  {text}", flush=True)
    print(f"{sum(agreed)} of {len(agreed)} agree")


if __name__ == "__main__":
    main(sys.argv[1:])
