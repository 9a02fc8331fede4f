"""Measures of what an error does to the task, such as how often the top class changes."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numerics._support.errors import NumericsError, counted, summarize, unknown
from numerics._support.formats.floats import name_of
from numerics._support.user_code import load_attribute
from numerics.reference.judge.spectra import SHORTEST, log_spectral_distances

Outputs = Mapping[str, Tensor]

_RELATIONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_WORDS = {">=": "at least", "<=": "at most", ">": "above", "<": "below"}
_SPEC = re.compile(r"(.*?)\s*(?:([<>=]+)\s*([^:]*))?", re.DOTALL)
_CHUNK = 2**21
"""How many elements are widened at a time."""


@dataclass(frozen=True)
class Metric:
    """A metric's name, and its bound if it has one."""

    name: str
    """`top1`, `kl`, `tokens`, `spectral` or `file.py:fn`."""
    relation: str | None = None
    bound: float = math.nan

    def admits(self, value: float) -> bool:
        return self.relation is None or _RELATIONS[self.relation](value, self.bound)


def parse_metrics(specs: Iterable[str] | str | None) -> tuple[Metric, ...]:
    return tuple(dict.fromkeys(map(_parsed, [specs] if isinstance(specs, str) else specs or ())))


def _parsed(spec: str) -> Metric:
    form = "Write it as NAME, or with >=, <=, > or < and a number, such as 'top1>=0.99'."
    if not isinstance(spec, str) or not (match := _SPEC.fullmatch(spec.strip())):
        raise NumericsError(f"{spec!r:.80} is not a metric. {form}")
    name, relation, number = match.groups()
    if ":" in name:
        if not callable(function := load_attribute(name)):
            raise NumericsError(
                f"{name} is a {type(function).__name__}. Name a function fn(actual, expected)."
            )
    elif (name := name.lower()) not in _BUILT_IN:
        raise NumericsError(f"{unknown('metric', name, _BUILT_IN)} Your own is written as file.py:function.")
    if relation is None:
        return Metric(name)
    try:
        bound = float(f"{number[:-1].strip()}e-2" if number.endswith("%") else number)
    except ValueError:
        bound = math.nan
    if relation not in _RELATIONS or math.isnan(bound):
        raise NumericsError(f'the metric "{spec}" has no valid bound. {form}')
    if name in ("top1", "tokens") and not 0 <= bound <= 1:
        raise NumericsError(f'the metric "{spec}": {name} is a share from 0 to 1. Write 0.99 or 99%.')
    return Metric(name, relation, bound)


class Scores:
    """The metrics of one backend or candidate, which takes samples one at a time and keeps none."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = tuple(metrics)
        self._tallies = {metric.name: _BUILT_IN.get(metric.name, _Own)(metric) for metric in self._metrics}
        self.inputs: Sequence[Tensor] = ()
        """Those of the sample that is added next. A generated sequence may begin with one of them."""
        self._has_steps = False

    def add(self, index: int, actual: Outputs, expected: Outputs) -> None:
        """Count sample `index`. `expected` is the float64 truth."""
        asked = {metric.name for metric in self._metrics}
        for name in filter(asked.__contains__, self._tallies):
            given = (
                _without_prompts(actual, expected, self.inputs) if name == "tokens" else (actual, expected)
            )
            self._tallies[name].add(index, *given)
        logits = {name: expected[name] for name in _logits(expected) if name in actual}
        if logits and "top1" not in asked:
            self._tallies.setdefault("top1", _Top1(Metric("top1"))).add(index, actual, logits)

    def add_steps(self, actual: Tensor, expected: Tensor) -> None:
        """Count the logits of decoding, by row and step. `tokens` is then of those alone."""
        if not self._has_steps and (forward := self._tallies.get("tokens")):
            self._tallies["tokens"] = _Tokens(forward.metric)
        self._has_steps = True
        for tally in self._tallies.values():
            if isinstance(tally, _Pooled) and actual.shape == expected.shape:
                tally.count("decoding", actual, expected)

    def values(self) -> dict[str, float]:
        return {name: tally.value(tally.metric) for name, tally in self._tallies.items()}

    def failures(self) -> list[str]:
        """One sentence for each bound that is not met."""
        found = []
        for metric in self._metrics:
            tally = self._tallies[metric.name]
            if metric.relation and not metric.admits(value := tally.value(metric)):
                shown = f"{value:.4g}" if not metric.admits(float(f"{value:.4g}")) else repr(value)
                found.append(
                    f"{metric.name} is {'NaN' if math.isnan(value) else shown}{tally.where(metric)}, "
                    f"and must be {_WORDS[metric.relation]} {metric.bound:.12g}"
                )
        return found

    def notes(self) -> list[str]:
        return [f"{name}: {note}" for name, tally in self._tallies.items() for note in tally.notes()]


class _Tally:
    def __init__(self, metric: Metric) -> None:
        self.metric = metric

    def add(self, index: int, actual: Outputs, expected: Outputs) -> None:
        raise NotImplementedError

    def value(self, metric: Metric) -> float:
        raise NotImplementedError

    def where(self, metric: Metric) -> str:
        return ""

    def notes(self) -> Iterable[str]:
        return ()


class _Pooled(_Tally):
    """A mean over all rows of all samples."""

    needs = "a floating output with a row of at least two scores"

    def __init__(self, metric: Metric) -> None:
        super().__init__(metric)
        self.total, self.rows = 0.0, 0
        self.remarks: dict[str, str] = {}
        """The first remark of each kind."""

    def add(self, index: int, actual: Outputs, expected: Outputs) -> None:
        names = self.chosen(expected)
        if not names:
            listed = ", ".join(
                f"{n} ({name_of(t.dtype)} {list(t.shape)})" for n, t in [*expected.items()][:8]
            )
            raise NumericsError(
                f"the metric {self.metric.name} needs {self.needs}, and the model gives {listed or 'none'}. "
                "Write a metric of your own, and name it as file.py:function."
            )
        for name in names:
            if name in actual and self.fits(actual[name], expected[name]):
                self.count(f"sample {index}, {name}", actual[name].detach(), expected[name].detach())
            else:
                self.total, self.rows = math.nan, self.rows + 1
                self.remarks.setdefault("unfit", f"sample {index} has no {name} of the right shape")

    def chosen(self, expected: Outputs) -> list[str]:
        """The outputs that are named as logits, or else the first that could be."""
        if named := _logits(expected):
            return named
        scores = [name for name, tensor in expected.items() if _has_rows(tensor)]
        if len(scores) > 1:
            self.remarks.setdefault("chosen", f"taken on {scores[0]} alone, since no output is named logits")
        return scores[:1]

    def fits(self, actual: Tensor, expected: Tensor) -> bool:
        return actual.shape == expected.shape

    def count(self, where: str, actual: Tensor, expected: Tensor) -> None:
        raise NotImplementedError

    def value(self, metric: Metric) -> float:
        return self.total / self.rows if self.rows else math.nan

    def notes(self) -> Iterable[str]:
        return self.remarks.values()


class _Top1(_Pooled):
    noun = "row"

    def count(self, where: str, actual: Tensor, expected: Tensor) -> None:
        """A class that ties for the top in the truth agrees. A row with a NaN does not."""
        actual, expected = _classes_last(actual), _classes_last(expected)
        (top, picked), (best, wanted) = _comparable(actual).max(-1), expected.max(-1)
        agrees = (expected.gather(-1, picked[..., None])[..., 0] == best) & ~top.isnan()
        self.record(
            where, agrees, lambda at: (math.nan if top[at].isnan() else int(picked[at]), int(wanted[at]))
        )

    def record(self, where: str, agrees: Tensor, pair: Callable[[tuple[int, ...]], tuple[Any, Any]]) -> None:
        self.total, self.rows = self.total + int(agrees.sum()), self.rows + agrees.numel()
        if "first" not in self.remarks and not agrees.all():
            at = tuple((~agrees).nonzero()[0].tolist())
            got, wanted = pair(at)
            self.remarks["first"] = f"{where}{f' at {list(at)}' * bool(at)}: {got} in place of {wanted}"

    def notes(self) -> Iterator[str]:
        for kind, remark in self.remarks.items():
            if kind != "first":
                yield remark
            elif not math.isnan(self.total):
                differing = f"{self.rows - int(self.total):,} of {counted(self.rows, self.noun)}"
                yield f"{differing} changed, first in {remark}"


class _Tokens(_Top1):
    """Integer outputs as they are. A model with none is taken to choose the top of its logits."""

    noun, needs = "token", "an integer output, or logits"

    def chosen(self, expected: Outputs) -> list[str]:
        integers = [name for name, tensor in expected.items() if _is_integer(tensor)]
        return integers or super().chosen(expected)

    def fits(self, actual: Tensor, expected: Tensor) -> bool:
        """Generated sequences may differ in length."""
        is_alike = actual.dim() == expected.dim() and actual.shape[:-1] == expected.shape[:-1]
        return is_alike and (_is_integer(expected) or super().fits(actual, expected))

    def count(self, where: str, actual: Tensor, expected: Tensor) -> None:
        if not _is_integer(expected):
            return super().count(where, actual, expected)
        pair = torch.atleast_1d(actual), torch.atleast_1d(expected)
        shorter, longer = sorted(value.shape[-1] for value in pair)
        agrees = torch.zeros(*expected.shape[:-1], longer, dtype=torch.bool)
        agrees[..., :shorter] = pair[0][..., :shorter].double() == pair[1][..., :shorter].double()

        def token(tokens: Tensor, at: tuple[int, ...]) -> Any:
            return tokens[at].item() if at[-1] < tokens.shape[-1] else "the end"

        return self.record(where, agrees, lambda at: (token(pair[0], at), token(pair[1], at)))


class _Kl(_Pooled):
    def count(self, where: str, actual: Tensor, expected: Tensor) -> None:
        """KL(truth || actual), in nats. Rows that are probabilities already get no second softmax."""
        actual, expected = (
            torch.atleast_2d(_classes_last(tensor)).flatten(0, -2) for tensor in (actual, expected)
        )
        is_normalised = bool((expected >= 0).all() and ((expected.sum(-1) - 1).abs() < 1e-6).all())
        step = max(1, _CHUNK // expected.shape[-1])
        for ours, truth in zip(actual.split(step), expected.split(step), strict=True):
            ours, truth = ours.double(), truth.double()
            if is_normalised:  # A probability that underflowed to 0 would make the whole mean infinite.
                ours, truth = torch.where(ours == 0, truth.clamp(max=2.0**-25), ours).log(), truth.log()
            ours, truth = ours.log_softmax(-1), truth.log_softmax(-1)
            terms = torch.where(truth.exp() == 0, 0.0, truth.exp() * (truth - ours))
            self.total, self.rows = (
                self.total + float(terms.sum(-1).clamp(min=0).sum()),
                self.rows + len(truth),
            )


class _Spectral(_Pooled):
    """The log-spectral distance in decibels, over the frames that sound."""

    needs = f"a floating output of at least {SHORTEST} samples"

    def chosen(self, expected: Outputs) -> list[str]:
        lengths = {
            n: max(t.shape, default=0) for n, t in expected.items() if t.is_floating_point() and t.numel()
        }
        return [name for name, length in lengths.items() if length == max(SHORTEST, *lengths.values())]

    def count(self, where: str, actual: Tensor, expected: Tensor) -> None:
        distances = log_spectral_distances(actual, expected)
        self.total, self.rows = self.total + float(distances.sum()), self.rows + len(distances)


class _Own(_Tally):
    """A user's function, which counts by its worst sample."""

    def __init__(self, metric: Metric) -> None:
        super().__init__(metric)
        self.function = load_attribute(metric.name)
        self.extremes: list[tuple[float, int]] = []
        """The lowest and the highest value, each with its sample."""
        self.perfect = math.nan
        """Its value for the truth itself, which shows the worse end where no bound does."""

    def add(self, index: int, actual: Outputs, expected: Outputs) -> None:
        shown = {name: actual[name] for name in expected if name in actual}
        fits = bool(shown) and all(tensor.dim() == expected[name].dim() for name, tensor in shown.items())
        try:
            value = self._call(shown, expected) if fits else math.nan
        except (Exception, SystemExit) as error:
            if all(name in shown and shown[name].shape == tensor.shape for name, tensor in expected.items()):
                raise NumericsError(
                    f"the metric {self.metric.name} failed on sample {index}: {summarize(error)}. "
                    "It must be a function fn(actual, expected) that returns one number."
                ) from error
            value = math.nan  # The outputs are at fault, and not the function.
        if not self.extremes and self.metric.relation is None:
            try:
                self.perfect = self._call(expected, expected)
            except Exception:
                self.perfect = math.nan
        seen = [*self.extremes, (value, index)]
        broken = [entry for entry in seen if math.isnan(entry[0])]
        self.extremes = broken[:1] or [pick(seen, key=lambda entry: entry[0]) for pick in (min, max)]

    def _call(self, actual: Outputs, expected: Outputs) -> float:
        return float(self.function(_as_returned(actual, [*expected]), _as_returned(expected, [*expected])))

    def _worst(self, metric: Metric) -> tuple[float, int]:
        low, high = self.extremes[0], self.extremes[-1]
        wants_high = metric.relation[0] == ">" if metric.relation else self.perfect >= high[0]
        return low if wants_high else high

    def value(self, metric: Metric) -> float:
        return self._worst(metric)[0] if self.extremes else math.nan

    def where(self, metric: Metric) -> str:
        return f" on sample {self._worst(metric)[1]}" if self.extremes else ""


_BUILT_IN: dict[str, type[_Tally]] = {"top1": _Top1, "kl": _Kl, "tokens": _Tokens, "spectral": _Spectral}


def _without_prompts(actual: Outputs, expected: Outputs, inputs: Sequence[Tensor]) -> tuple[Outputs, Outputs]:
    """Both sides, without the input that a true sequence of tokens begins with."""
    ours, truths = dict(actual), dict(expected)
    for name, truth in expected.items():
        prompts = (ids for ids in inputs if _is_integer(ids) and _is_integer(truth) and ids.dim())
        for ids in (ids for ids in prompts if ids.dim() == truth.dim() and name in actual):
            if (length := ids.shape[-1]) < truth.shape[-1] and torch.equal(truth[..., :length], ids.cpu()):
                ours[name], truths[name] = actual[name][..., length:], truth[..., length:]
    return ours, truths


def _has_rows(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dim() > 0 and _classes_last(tensor).shape[-1] > 1


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _logits(outputs: Outputs) -> list[str]:
    return [name for name, tensor in outputs.items() if "logits" in name.lower() and _has_rows(tensor)]


def _classes_last(scores: Tensor) -> Tensor:
    """Four dimensions are taken for a segmentation's: batch, class, height and width."""
    return scores.movedim(1, -1) if scores.dim() == 4 else scores


def _comparable(scores: Tensor) -> Tensor:
    return scores.float() if scores.itemsize == 1 else scores


def _as_returned(outputs: Outputs, names: list[str]) -> Any:
    """Copies with floats in float64: a tensor, a tuple or a dict, as the model's output `names` say."""
    copies = {
        name: output.detach().to(torch.float64 if output.is_floating_point() else output.dtype, copy=True)
        for name, output in outputs.items()
    }
    if len(names) == 1:
        return next(iter(copies.values()))
    if names == [f"output[{index}]" for index in range(len(names))]:
        return tuple(map(copies.get, names))
    return {_key(name): copy for name, copy in copies.items()}


def _key(name: str) -> str:
    """`logits` for `output['logits']` and `output.logits`. A deeper output keeps its whole name."""
    if match := re.fullmatch(r"output(?:\[('[^']*')\]|\.(\w+))", name):
        return match[2] or ast.literal_eval(match[1])
    return name
