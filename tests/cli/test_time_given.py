import time

import pytest
import torch

import numerics
from numerics.cli.progress import _Pace

MODELS = """
import torch

def make():
    return torch.tanh, (torch.randn(4),)

def samples():
    return [(torch.full((4,), float(n)),) for n in range(3)]
"""


@pytest.mark.parametrize(
    ("samples", "verdicts", "counts"),
    [([], ["pass", "inconclusive"], [1, 0]), (["--samples", "m.py:samples"], ["inconclusive"] * 2, [2, 1])],
)
def test_an_interrupted_comparison_reports_what_it_finished(
    samples, verdicts, counts, cli, tmp_path, monkeypatch
):
    from numerics.runners.backends.simulated import Sim

    compile, calls = Sim.compile, []

    def interrupting(self, job):
        def run(*inputs):
            calls.append(inputs)
            if len(calls) > counts[1]:
                raise KeyboardInterrupt
            return compiled.run(*inputs)

        compiled = compile(self, job)
        return type(compiled)(run)

    monkeypatch.setattr(Sim, "compile", interrupting)
    monkeypatch.setattr(Sim, "alternatives", lambda *_: {})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(MODELS)
    run = cli("compare", "m.py:make", "-b", "cpu", "-b", "sim:pytorch-cuda", "--waive", "*", *samples)
    assert (run.status, run.json["verdict"], run.json["interrupted"]) == (130, "inconclusive", True)
    assert [result["verdict"] for result in run.json["results"]] == verdicts
    assert [len(result["samples"]) for result in run.json["results"]] == counts
    assert "--waive" not in run.out
    assert run.out.startswith("cpu: pass\n") == (not samples)


def test_the_search_time_ends_a_search_wherever_it_is(tmp_path):
    builds = []

    def hanging(module, inputs):
        builds.append(module)
        if len(builds) > 1:
            time.sleep(3600)
        return module

    x, fix = torch.full((4,), 300.0), tmp_path / "fix.toml"
    found = numerics.diagnose(
        lambda x: (x * x).sqrt(), x, backend=hanging, dtype="float16", search_time=0.3, fix=fix
    )
    assert (found.verdict, found.fix, fix.exists()) == ("fail", None, False)
    assert "search time of 0.3 s ran out" in found.notes[0]


def test_counted_work_says_how_long_is_left(monkeypatch):
    monkeypatch.setattr(time, "monotonic", iter([0, 10, 20]).__next__)
    pace = _Pace()
    lines = [pace("sample 1 of 9"), pace("sample 3 of 9"), pace("trial 1 of at most 4")]
    assert lines == ["sample 1 of 9", "sample 3 of 9, about 35 s left", "trial 1 of at most 4"]
