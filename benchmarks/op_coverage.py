"""How often the estimate of Torch-TensorRT's coverage matches its real dry run.

Each op of PyTorch's database is put between two supported ops, with its first float32 sample.

    python benchmarks/op_coverage.py [--every N] [--start K]
"""

import argparse
import contextlib
import logging
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch

from numerics.model.program.sample import Sample
from numerics.runners.backends.base import Job

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.opinfo import op_database
from numerics._support.tensors import tensors_in
from numerics.comparison.coverage.segments import count_segments
from numerics.model.capture.capture import capture
from numerics.model.target import Target
from numerics.runners.backends.torch_tensorrt.op_table import estimate
from tests.runners.backends.torch_tensorrt.on_cpu import OnCpu


def job_of(op):
    samples = list(op.sample_inputs("cpu", torch.float32))
    sample = next(each for each in samples if each.input.numel() > 1)

    def model(x):
        return [each + 1 for each in tensors_in(op(x + 1, *sample.args, **sample.kwargs))]

    inputs = Sample((sample.input,))
    return Job(capture(Target(model, inputs)), inputs)


def figures(survey):
    segments = count_segments(survey.steps) if survey.segments is None else survey.segments
    return segments, dict(Counter(step.op for step in survey.steps if step.refusal))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--start", type=int, default=0)
    arguments = parser.parse_args()
    real, tally = OnCpu(), Counter()
    real.load()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    for op in op_database()[arguments.start :: arguments.every]:
        if not op.supports_dtype(torch.float32, "cpu"):
            continue
        try:
            job = job_of(op)
        except Exception:
            tally["no sample, or not captured"] += 1
            continue
        try:
            with contextlib.redirect_stdout(None):
                truth = figures(real.survey(job))
        except Exception as error:
            tally["the dry run raised"] += 1
            print(f"{op.full_name}: the dry run raised {error!r:.100}", flush=True)
            continue
        try:
            guess = figures(estimate(job))
        except Exception as error:
            guess = None, repr(error)
        tally.update({"compared": 1, "with unsupported ops": bool(truth[1])})
        tally.update({"same segments": guess[0] == truth[0], "same segments, ops and counts": guess == truth})
        if guess != truth:
            print(f"{op.full_name}: real {truth}, estimated {guess}", flush=True)
    for name, count in tally.items():
        print(f"{count:4}  {name}")


if __name__ == "__main__":
    main()
