"""How many hidden faults `explore` finds, beside as many calls on inputs that are drawn like the sample.

A pair counts only if its faulty side passes on the sample alone.

Run: python -m benchmarks.exploring [--set hidden_faults] [--calls 200] [--random] [NAME ...]
"""

import argparse
import importlib
import inspect
import time
from collections import Counter

import torch
from torch.utils._pytree import tree_map_only

import numerics


def pairs_in(name):
    module = importlib.import_module(f"benchmarks.{name}")
    functions = inspect.getmembers(module, inspect.isfunction)
    return {name: make for name, make in functions if make.__module__ == module.__name__ and name[0] != "_"}


def judged(make, side, **options):
    torch.manual_seed(0)
    pair = make()
    given = getattr(pair, side)
    given = given if isinstance(given, dict) else {"candidate": given}
    if count := options.pop("random_calls", 0):
        options["samples"] = [
            pair.args,
            *(tree_map_only(torch.Tensor, drawn_like, pair.args) for _ in range(count)),
        ]
    (result,) = numerics.compare(pair.model, pair.args, **pair.options, **given, **options).results
    return result


def drawn_like(tensor):
    """Normal with the sample's mean and deviation, or whole numbers inside its range."""
    if tensor.is_floating_point():
        values = tensor.float().nan_to_num(0, 0, 0)
        return (torch.randn(tensor.shape) * values.std(correction=0) + values.mean()).to(tensor.dtype)
    return torch.randint(int(tensor.min()), int(tensor.max()) + 1, tensor.shape).to(tensor.dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--set", default="hidden_faults")
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--random", action="store_true", help="Also make the random calls.")
    given, counts = parser.parse_args(), Counter()
    for name, make in pairs_in(given.set).items():
        if given.names and name not in given.names:
            continue
        start = time.process_time()
        if (plain := judged(make, "faulty")).verdict != "pass":
            print(f"{name}: left out, since its sample gives {plain.verdict}: {plain.reason}")
            continue
        faulty, sound = (judged(make, side, explore=given.calls) for side in ("faulty", "sound"))
        counts.update(pairs=1, found=faulty.verdict == "fail")
        counts[f"sound {sound.verdict}"] += 1
        if given.random:
            counts["found at random"] += judged(make, "faulty", random_calls=given.calls).verdict == "fail"
        print(
            f"{name}: {faulty.verdict}, sound {sound.verdict}, {time.process_time() - start:.1f} s",
            flush=True,
        )
        for line in (*(found.inputs for found in faulty.found), *filter(None, [sound.reason])):
            print(f"    {line}")
    print(dict(counts))


if __name__ == "__main__":
    main()
