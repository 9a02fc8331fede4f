"""Commands on real models as whole processes, each beside a plain run, and how the cost grows with the work.

Run: python -m benchmarks.speed [ROW ...] [--checkouts FOLDER] [--keep FOLDER]

The rows for portability need FOLDER to hold a checkout of each library, under its name.
"""

import argparse
import compileall
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.processes import ROOT, cost_of

Commands = tuple[list[str | Path], list[str | Path]]
"""The arguments of `numerics`, and those of Python for the plain run."""

PHONEMES = "ðə bɜːtʃ kənuː slɪd ɑːnðə smuːð plæŋks."  # noqa: RUF001
GPT, WHISPER, T5 = "distilbert/distilgpt2", "openai/whisper-tiny", "google/flan-t5-small"
RUN_FILES = """
import sys, numpy, onnxruntime, torch
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for file in sys.argv[2:]:
    onnxruntime.InferenceSession(file, options).run(None, dict(numpy.load(sys.argv[1])))
"""
RUN_TWICE = """
import sys, torch
from numerics.model.huggingface import load_pretrained
target = load_pretrained(sys.argv[1])
for dtype in (torch.float64, torch.float16):
    cast = lambda value: value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
    with torch.no_grad():
        target.model.to(dtype)(**{name: cast(value) for name, value in target.sample.kwargs.items()})
"""


def download(repository: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def piper(folder: Path, command: str) -> Commands:
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice, sample = download("rhasspy/piper-voices", name), folder / "piper.npz"
    config = json.loads(Path(download("rhasspy/piper-voices", f"{name}.json")).read_text())
    ids = [config["phoneme_id_map"][sign][0] for sign in "_".join(f"^{PHONEMES}$")]
    scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    np.savez(sample, input=[ids], input_lengths=[len(ids)], scales=np.float32(scales))
    options = {
        "compare": ["--backend", "onnxruntime"],
        "diagnose": ["--backend", "cpu", "--dtype", "float16", "--fix", folder / "piper-half.onnx"],
    }
    return [command, voice, "--samples", sample, *options[command]], ["-c", RUN_FILES, sample, voice]


def kokoro(folder: Path) -> Commands:
    """The style is drawn, at about the size of a voice's."""
    repository, sample, draw = (
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        folder / "kokoro.npz",
        np.random.default_rng(0),
    )
    files = [download(repository, f"onnx/{name}.onnx") for name in ("model", "model_quantized")]
    ids, style = [0, *draw.integers(43, 69, 20), 0], draw.normal(0, 0.1, (1, 256))
    np.savez(sample, input_ids=[ids], style=np.float32(style), speed=np.float32([1]))
    ours = ["compare", files[0], "--candidate", files[1], "--samples", sample, "--backend", "onnxruntime"]
    return ours, ["-c", RUN_FILES, sample, *files]


def flan_t5(folder: Path) -> Commands:
    options = ["--backend", "cpu", "--dtype", "float16", "--fix", folder / "t5.toml"]
    return ["diagnose", f"hf:{T5}", *options], ["-c", "import torch"]


def simulated(folder: Path, name: str) -> Commands:
    return ["compare", f"hf:{name}", "--backend", "sim:tensorrt", "--dtype", "float16"], [
        "-c",
        RUN_TWICE,
        name,
    ]


ROWS: dict[str, Callable[[Path], Commands]] = {
    "piper": partial(piper, command="compare"),
    "kokoro": kokoro,
    "piper-fix": partial(piper, command="diagnose"),
    "t5-fix": flan_t5,
    "distilgpt2": partial(simulated, name=GPT),
    "whisper": partial(simulated, name=WHISPER),
}
LIBRARIES = "kornia-sample", "diffusers", "pytorch-metric-learning"


def whole_processes(name: str, folder: Path) -> None:
    arguments, plain_arguments = ROWS[name](folder)
    cost_of(*plain_arguments)  # It downloads the model, and brings its files into memory.
    report = folder / f"{name}.json"
    plain, ours = cost_of(*plain_arguments), cost_of("-m", "numerics", *arguments, "--json", report)
    document = json.loads(report.read_text())
    fix = f", fix verified: {(document['fix'] or {}).get('verified')}" if "fix" in document else ""
    assert plain.status == 0
    print(
        f"{name}: {ours.seconds:.1f} CPU s and {ours.peak:.2f} GiB; plain {plain.seconds:.1f} s and "
        f"{plain.peak:.2f} GiB; {ours.seconds / plain.seconds:.1f} times; {document['verdict']}{fix}",
        flush=True,
    )


def growth() -> None:
    """In this process, so that no start-up hides it."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    import numerics
    from examples.models import Encoder

    def nodes(times: int) -> None:
        numerics.compare(Encoder(depth=8 * times).eval(), torch.randn(2, 16, 64), dtype="float16")

    def tokens(times: int) -> None:
        no_marks = {"bos_token_id": None, "eos_token_id": None}
        config = GPT2Config(n_layer=2, n_embd=64, n_head=4, vocab_size=512, use_cache=False, **no_marks)
        model, prompt = GPT2LMHeadModel(config).eval(), torch.randint(512, (1, 8))
        numerics.compare(model, prompt, dtype="bfloat16", tokens=50 * times)

    def samples(times: int) -> None:
        given = [(torch.randn(2, 16, 64),) for _ in range(20 * times)]
        numerics.compare(Encoder(depth=2).eval(), samples=given, dtype="float16")

    torch.set_num_threads(1)
    for work in (nodes, tokens, samples):
        seconds = []
        for times in (1, 1, 10):  # The first pays for imports.
            torch.manual_seed(0)
            start = time.process_time()
            work(times)
            seconds.append(time.process_time() - start)
        _, small, large = seconds
        print(f"ten times the {work.__name__}: {large:.1f} CPU s for {small:.1f}, {large / small:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join([*ROWS, "growth", *LIBRARIES]))
    parser.add_argument("--checkouts", type=Path)
    parser.add_argument("--keep", type=Path, help="where to leave the reports and fixes")
    given = parser.parse_args()
    compileall.compile_dir(ROOT / "numerics", quiet=1)  # As an installer does.
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.rows or [*ROWS, "growth", *(LIBRARIES if given.checkouts else ())]:
            if name in LIBRARIES:
                checkout = given.checkouts / name.removesuffix("-sample")
                subprocess.run(
                    [sys.executable, ROOT / "benchmarks/portability.py", name, checkout], check=True
                )
            elif name == "growth":
                growth()
            else:
                whole_processes(name, given.keep or Path(scratch))


if __name__ == "__main__":
    main()
