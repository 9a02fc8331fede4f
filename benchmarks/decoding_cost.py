"""What judging a long reply costs, beside a plain `generate()` and one float64 pass on the same prompt.

    python benchmarks/decoding_cost.py [--model NAME] [--tokens 256] [--dtype bfloat16]

Times are CPU seconds of this process. Only that of `compare` includes loading the model.
"""

import argparse
import copy
import time
from collections.abc import Callable
from typing import Any

import torch

import numerics
from numerics.model.decoding.prompts import prompt_of
from numerics.model.huggingface import load_pretrained


def timed(label: str, work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    value = work()
    print(f"{label:34} {(seconds := time.process_time() - start):6.1f} s", flush=True)
    return value, seconds


def plain_seconds(name: str, dtype: str, tokens: int) -> float:
    target = load_pretrained(name)
    model, prompt = target.model, prompt_of(target)
    narrow, wide = copy.deepcopy(model).to(getattr(torch, dtype)), copy.deepcopy(model).double()
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    text, plain = timed("generate()", lambda: narrow.generate(**prompt, **lengths, do_sample=False))
    with torch.no_grad():
        _, one_pass = timed("one float64 pass", lambda: wide(text, use_cache=False))
    return plain + one_pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    yardstick = plain_seconds(options.model, options.dtype, options.tokens)
    found, ours = timed(
        f"compare(tokens={options.tokens})",
        lambda: numerics.compare(f"hf:{options.model}", dtype=options.dtype, tokens=options.tokens),
    )
    (result,) = found.results
    print(f"{ours / yardstick:.2f} times the two together, its forward pass included")
    print(result.verdict, f"{len(result.decoding)} steps", result.reason or "", *result.notes, sep="\n")


if __name__ == "__main__":
    main()
