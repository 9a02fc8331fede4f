"""`diagnose` as a whole process beside `import torch`, and Flan-T5's fix on prompts that it never saw.

Run: python -m benchmarks.fixes [transformer] [t5]
"""

import compileall
import copy
import json
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

import numerics
from benchmarks.diagnosis import transformer
from benchmarks.processes import ROOT, cost_of

T5 = "google/flan-t5-small"
TASKS = (
    "{}",
    "Translate to French: {}",
    "Write a headline for this text. {}",
    "{}\nIs this about money? OPTIONS: - yes - no",
    "Read the passage twice, and then explain step by step what it means. {0} Once more: {0}",
)
TEXTS = (
    "Ok.",
    "Bees find their way home by the sun, even under cloud, because they can see polarised light.",
    "The tenant shall pay $1,250.00 on the 1st of each month; late fees of 5% accrue after day 10.",
    "SELECT name, COUNT(*) FROM orders WHERE total > 100 GROUP BY name;",
    "¿Dónde está la biblioteca? Necesito devolver tres libros antes del viernes.",
    "worst. pizza. EVER!!! cold, late and they forgot the drinks :(",
    "If a tank holds 84 litres and drains at 3.5 litres a minute, when is it half empty?",
    "Preheat the oven to 220 C, toss the carrots in oil and cumin, and roast them for 25 minutes.",
    "ha ha ha ha ha ha ha ha ha ha ha ha ha ha ha ha",
    "In 1815 the eruption of Tambora threw so much ash into the air that the next year had no summer. "
    "Crops failed from New England to Bengal, the price of oats rose eightfold, and families moved west.",
)


def twelve_blocks() -> tuple[nn.Module, tuple[Tensor, ...]]:
    call = transformer(12)
    return call.model, call.sample.args


def diagnosed(target: str, folder: Path, runs: int) -> None:
    options = (
        "--backend",
        "cpu",
        "--dtype",
        "float16",
        "--fix",
        folder / "fix.toml",
        "--json",
        folder / "d.json",
    )
    seconds = sorted(cost_of("-m", "numerics", "diagnose", target, *options).seconds for _ in range(runs))
    start, fix = cost_of("-c", "import torch").seconds, json.loads((folder / "d.json").read_text())["fix"]
    median = seconds[runs // 2]
    print(
        f"{target}: {median:.1f} CPU s ({seconds[0]:.1f} to {seconds[-1]:.1f} in {runs} runs), "
        f"{median / start:.1f} times the {start:.1f} of import torch; "
        f"{len(fix['ops'])} ops kept, verified: {fix['verified']}"
    )


@torch.no_grad()
def unseen(fix: Path) -> None:
    """Each prompt is scored on the float64 model's own answer, and is then answered by each model."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(T5).float().eval(),
        AutoTokenizer.from_pretrained(T5),
    )
    truth, tables = copy.deepcopy(model).double(), numerics.load_policy(fix).tables
    limit, cosine = (tables[f"gate.float16.{key}"].value for key in ("relative_l2", "cosine"))
    rivals = {"patch": numerics.patch(model, fix, dtype="float16"), "half()": copy.deepcopy(model).half()}
    rows: dict[str, list[tuple[bool, float, bool]]] = {name: [] for name in rivals}
    for prompt in (task.format(text) for task in TASKS for text in TEXTS):
        inputs = tokenizer(prompt, return_tensors="pt")
        answer = truth.generate(**inputs, max_new_tokens=8)
        wanted = truth(**inputs, decoder_input_ids=answer)
        for name, rival in rivals.items():
            got = rival(**inputs, decoder_input_ids=answer)
            found = [
                numerics.measure(got[key], wanted[key]) for key in ("logits", "encoder_last_hidden_state")
            ]
            inside = all(each.relative_l2 <= limit and each.cosine >= cosine for each in found)
            same = torch.equal(rival.generate(**inputs, max_new_tokens=8), answer)
            rows[name].append((inside, max(each.relative_l2 for each in found), same))
    for name, rival in rivals.items():
        inside, errors, same = zip(*rows[name], strict=True)
        size = sum(each.nbytes for each in rival.parameters()) / sum(
            each.nbytes for each in model.parameters()
        )
        print(
            f"{name}: {sum(inside)} of {len(inside)} prompts inside the gate, "
            f"relative L2 up to {max(errors):.2g}; "
            f"{sum(same)} answers are the same; its weights take {size:.1%} of float32's"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    compileall.compile_dir(ROOT / "numerics", quiet=1)  # As an installer does.
    for part in sys.argv[1:] or ("transformer", "t5"):
        with tempfile.TemporaryDirectory() as name:
            if part == "transformer":
                diagnosed("benchmarks/fixes.py:twelve_blocks", Path(name), 5)
            else:
                diagnosed(f"hf:{T5}", Path(name), 1)
                unseen(Path(name, "fix.toml"))
