"""A MiniLM forward pass under `sim:pytorch-cuda`, against eager float32.

Run: python benchmarks/simulation.py
"""

import statistics
import time
from collections.abc import Callable

import torch

import numerics
from numerics.comparison.targets import load_target


def median_seconds(function: Callable[[], object]) -> float:
    times = []
    for _ in range(11):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def main() -> None:
    call = load_target("hf:sentence-transformers/all-MiniLM-L6-v2")
    sentences = {key: value for key, value in call.sample.kwargs.items() if isinstance(value, torch.Tensor)}
    single = {key: value[:1] for key, value in sentences.items()}
    batch = {key: value.repeat(4, 6)[:, :128] for key, value in sentences.items()}
    for inputs in (single, sentences, batch):
        with torch.no_grad():
            eager = median_seconds(lambda inputs=inputs: call.model(**inputs))
            with numerics.simulate("pytorch-cuda"):
                simulated = median_seconds(lambda inputs=inputs: call.model(**inputs))
        shape = "x".join(map(str, inputs["input_ids"].shape))
        print(
            f"{shape:>6} tokens: eager {eager * 1e3:.1f} ms, "
            f"simulated {simulated * 1e3:.1f} ms, {simulated / eager:.1f} times"
        )


if __name__ == "__main__":
    main()
