import signal
import subprocess
import sys

import pytest

from numerics.diagnosis import on_graph
from tests import doubles
from tests.doubles import EXAMPLES, named


def test_the_command_and_its_files(cli, tmp_path, policy_file):
    ours, target = policy_file('extends = "strict"'), f"{EXAMPLES}:outlier"
    (tmp_path / "out").mkdir()
    fix, script, page = (tmp_path / "out" / name for name in ("fix.toml", "repro.py", "page.html"))
    run = cli(
        "diagnose",
        target,
        "--dtype",
        "float16",
        "--policy",
        ours,
        "--fix",
        fix,
        "--repro",
        script,
        "--html",
        page,
    )
    assert run.status == 1
    assert len(run.out.splitlines()) <= 24
    assert run.json["culprits"][0].keys() >= {"op", "module", "file", "line", "cause", "confirmed"}
    assert ".pow(2)" in EXAMPLES.read_text().splitlines()[run.json["culprits"][0]["line"] - 1]
    assert [each["op"] for each in run.json["fix"]["ops"]][:2] == ["aten.pow.Tensor_Scalar", "aten.mean.dim"]
    assert 'extends = "../policy.toml"' in fix.read_text()
    assert cli("compare", target, "--dtype", "float16", "--policy", fix).status == 0
    assert "import numerics" not in script.read_text()
    shown = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd="/")
    assert (shown.returncode, shown.stdout.splitlines()[-1]) == (1, "FAULT")
    assert "<svg" in page.read_text()
    assert cli("diagnose", target, "--policy", ours, "--fix", ours).status == 2
    assert cli("diagnose", target, "--backend", named(doubles.raises)).status == 3


def test_names_with_markup_stay_text(cli, tmp_path):
    (tmp_path / "model.py").write_text("""
import torch
class Square(torch.nn.Module):
    def forward(self, x):
        return (x * x).sqrt()  # </pre><script>alert(1)</script>
def make():
    model = torch.nn.Sequential()
    model.add_module('<img src=x>[red]\\"', Square())
    return model.eval(), (torch.full((4,), 300.0),)
""")
    files = {"--html": "page.html", "--fix": "fix.toml", "--repro": "repro.py"}
    run = cli(
        "diagnose",
        f"{tmp_path}/model.py:make",
        "--dtype",
        "half",
        *(x for k, v in files.items() for x in (k, tmp_path / v)),
    )
    assert '<img src=x>[red]"' in run.out
    assert run.json["fix"]["verified"]
    assert run.json["repro"]
    page = (tmp_path / "page.html").read_text()
    assert "<img" not in page
    assert "<script" not in page


STACK = """
import torch
from tests.diagnosis.search.test_search import Stack
def make():
    return Stack([1, 2, 4]).eval(), (torch.randn(4, 16),)
"""


def test_one_fault_at_one_line_is_shown_once(cli, tmp_path):
    (tmp_path / "stack.py").write_text(STACK)
    run = cli("diagnose", f"{tmp_path}/stack.py:make", "--dtype", "float16", "--html", tmp_path / "page.html")
    page, line = (tmp_path / "page.html").read_text(), "torch.rsqrt(x.pow(2)"
    assert len(run.json["culprits"]) == 3
    assert "1. overflow in aten.pow.Tensor_Scalar, 3 modules: norms.{1-2,4}  confirmed" in run.out
    assert "norms.{0-5}: pow, mean" in run.out
    assert (run.out.count(line), run.out.count("fail, cosine"), page.count("<mark>")) == (1, 1, 1)
    for words in ("of the multiplications stay wide", "x.float().pow(2)", "inside the gate in eager"):
        assert words in run.out
        assert words in page


@pytest.mark.parametrize(
    ("how", "during", "confirmed"),
    [(signal.SIGINT, "find_fix", False), (signal.SIGTERM, "with_deployment", True)],
)
def test_an_interrupted_search_leaves_what_it_found(
    how, during, confirmed, cli, tmp_path, monkeypatch, capfd
):
    early = []

    def stop(*_):
        early.append(capfd.readouterr().out)
        signal.raise_signal(how)

    monkeypatch.setattr(on_graph, during, stop)
    (tmp_path / "stack.py").write_text(STACK)
    files = "--fix", tmp_path / "fix.toml", "--html", tmp_path / "page.html"
    run = cli("diagnose", f"{tmp_path}/stack.py:make", "--dtype", "float16", *files)
    assert early[0].index("fail, cosine") < early[0].index("suspects  overflow in aten.pow")
    assert (run.status, run.json["interrupted"], run.json["verdict"]) == (130, True, "fail")
    assert {each["confirmed"] for each in run.json["culprits"]} == {confirmed}
    assert (tmp_path / "fix.toml").exists() == confirmed
    assert "interrupted: " in run.out
    assert "Interrupted:" in (tmp_path / "page.html").read_text()
