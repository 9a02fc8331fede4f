"""What an explored call costs beside a float64 run and the judged run, and whether memory grows with N.

Run: python -m benchmarks.exploring_cost
"""

import copy
import resource
import time

import torch
from torch import nn

import numerics


def cpu_seconds(work, repeats=1):
    start = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - start) / repeats


def main():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval(), torch.randn(2, 128, 256)
    wide, ranges = copy.deepcopy(model).double(), {"src.shape[0]": (2, 2), "src.shape[1]": (128, 128)}
    with torch.no_grad():
        plain = cpu_seconds(lambda: (wide(x.double()), model(x)), 5)
    print(f"the float64 run and the judged run: {plain:.3f} CPU s")
    before = None
    for count in (1, 1, 30, 90):
        seconds = cpu_seconds(lambda count=count: numerics.compare(model, x, explore=count, ranges=ranges))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        before = seconds if count == 1 else before
        if count > 1:
            ratio = (seconds - before) / (count - 1) / plain
            print(f"{count} calls: each {ratio:.1f} times that, with a peak of {peak:.0f} MiB")


if __name__ == "__main__":
    main()
