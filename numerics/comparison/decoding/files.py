"""Decoding with an ONNX file, whose presents are fed back to it as its past."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.errors import TargetError
from numerics._support.formats.precision import AS_IS
from numerics.comparison.decoding.replies import Reply, open_whole, running_plainly
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.comparison.request import Request
from numerics.model.capture.capture import CaptureError
from numerics.model.decoding.prompts import longest_row, padded_on_the_left
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.runs import Stopped
from numerics.model.target import Target
from numerics.onnx.cut import traced_of
from numerics.onnx.decoders import DecoderFile
from numerics.onnx.source import OnnxSource
from numerics.runners.runner import Runner

_Step = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


def prompt_of_file(file: DecoderFile, sample: Sample) -> dict[str, Any]:
    """The sample's new tokens, with no past before them."""
    given = dict(zip(file.model.input_names, sample.tensors, strict=True))
    ids = given["input_ids"]
    mask = given.get("attention_mask", torch.ones_like(ids))[..., -ids.shape[-1] :]
    prompt = padded_on_the_left({"input_ids": ids, "attention_mask": mask})
    return prompt if file.takes_a_padded_batch or prompt["attention_mask"].all() else longest_row(prompt)


def reply_of_file(
    first: Reference, file: DecoderFile, prompt: dict[str, Any], steps: int, request: Request
) -> Reply:
    """For a file that is the target. Its own graph drafts the tokens."""
    source = first.source
    assert source.eager
    with running_plainly(source.eager, request.seed):
        tokens = _decoded(file, lambda feeds: file.model(**feeds), prompt, steps).argmax(-1)
    ids = torch.cat([prompt["input_ids"], tokens[:, :-1]], 1)
    whole = Sample(tuple(file.feeds(ids, _mask(prompt, steps - 1)).values()))
    return Reply(prompt, tokens, open_whole(replace(source.target, sample=whole), request))


def decode_file(runner: Runner, program: Program, prompt: dict[str, Any], tokens: Tensor) -> Tensor:
    """The logits by row, step and token, of the file that `program` was read from.

    Raises `NoReferenceError` where a step does not run.
    """
    file, steps = DecoderFile.of(traced_of(program).model), tokens.shape[1]
    assert file
    runner, last = runner.plain(), _mask(prompt, steps - 1)
    with contextlib.ExitStack() as stack:
        opened: list[tuple[Program, Any]] = []

        def step(feeds: dict[str, Tensor]) -> Mapping[str, Tensor]:
            sample = Sample(tuple(feeds.values()))
            if not (opened and runner.runs_the_file(program)):  # A traced graph holds for one shape.
                stack.close()
                own = _traced(file, sample, runner.seed)
                longest = file.feeds(tokens[:, :1], last, file.blank_past(len(last), last.shape[1] - 1))
                serves = [sample, Sample(tuple(longest.values()))] if runner.runs_the_file(own) else []
                opened[:] = [(own, stack.enter_context(runner.open(own, sample, serves)))]
            ((own, session),) = opened
            if isinstance(run := session.run(sample), Stopped):
                raise NoReferenceError(run.stage, run.reason)
            return dict(zip(traced_of(own).outputs, run.outputs, strict=True))

        return _decoded(file, step, prompt, steps, tokens)


def _traced(file: DecoderFile, sample: Sample, seed: int) -> Program:
    try:
        return OnnxSource(Target(file.model, sample), AS_IS, seed).narrowed
    except (CaptureError, TargetError) as error:
        raise NoReferenceError("capture", str(error)) from error


def _mask(prompt: dict[str, Any], more: int) -> Tensor:
    mask = prompt.get("attention_mask", torch.ones_like(prompt["input_ids"]))
    return torch.cat([mask, mask.new_ones(len(mask), more)], 1)


def _decoded(
    file: DecoderFile, step: _Step, prompt: dict[str, Any], steps: int, tokens: Tensor | None = None
) -> Tensor:
    ids, past, logits = prompt["input_ids"], None, list[Tensor]()
    for index in range(steps):
        outputs = step(file.feeds(ids.cpu(), _mask(prompt, index).cpu(), past))
        logits.append(outputs[file.logits][:, -1].clone())
        past = {name: outputs[present] for name, present in file.presents.items()}
        ids = (logits[-1].argmax(-1) if tokens is None else tokens[:, index])[:, None]
    return torch.stack(logits, 1)
