"""Pretrained models through `compare`, and through `diagnose` where they fail. Prints a Markdown table.

Run: python -m benchmarks.models [NAME ...] [--backend B] [--explore N]
"""

import argparse
import time

from numerics import compare, diagnose
from numerics.comparison.targets import load_target

MODELS = {
    "BERT": "google-bert/bert-base-uncased",
    "GPT-2": "openai-community/gpt2",
    "T5": "google-t5/t5-small",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ResNet-50": "microsoft/resnet-50",
    "ViT": "google/vit-base-patch16-224",
    "Whisper-tiny": "openai/whisper-tiny",
}
BACKENDS = {
    "float32": ["cpu", "sim:tensorrt", "onnxruntime"],
    "float16": ["cpu", "sim:tensorrt"],
    "bfloat16": ["cpu", "sim:tensorrt"],
}


def explanation(call, result) -> str:
    found = diagnose(
        call.model, call.sample.args, call.sample.kwargs, backend=result.backend, dtype=result.dtype
    )
    parts = [result.reason]
    for culprit in found.culprits[:3]:
        status = "confirmed" if culprit.confirmed else "unconfirmed"
        parts.append(f"{culprit.cause} in {culprit.op}, {culprit.module} ({status}): {culprit.evidence}")
    if found.fix:
        state = "verified" if found.fix.verified else "not verified"
        state += "" if found.fix.minimal else ", perhaps not the smallest"
        parts.append(f"{len(found.culprits)} culprits; a fix of {len(found.fix.ops)} ops, {state}")
    return "<br>".join([*parts, *found.notes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--backend", action="append", help="only these")
    parser.add_argument("--explore", type=int, default=0)
    given = parser.parse_args()
    print("| Model | Dtype | Backend | Verdict | Relative L2 | Tolerance used | CPU seconds | Explanation |")
    print("|---" * 8 + "|")
    for name in given.names or MODELS:
        call = load_target(f"hf:{MODELS[name]}")
        for dtype, backends in BACKENDS.items():
            if not (backends := [name for name in backends if name in (given.backend or backends)]):
                continue
            start = time.process_time()
            results = compare(
                call.model,
                call.sample.args,
                call.sample.kwargs,
                backends=backends,
                dtype=dtype,
                explore=given.explore,
            ).results
            shared = (time.process_time() - start) / len(results)
            for result in results:
                start = time.process_time()
                why = (
                    explanation(call, result)
                    if result.verdict == "fail" and not result.found
                    else result.reason or ""
                )
                seconds = shared + time.process_time() - start
                figures = f"{result.relative_l2:.2g} | {result.tolerance_used:.0%} | {seconds:.0f}"
                print(
                    f"| {name} | {dtype} | {result.backend} | {result.verdict} | {figures} | {why} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
