import json
import os
import shlex

import pytest
import yaml
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from numerics.reporting.markdown import report_markdown
from numerics.reporting.text import safe

from ..doubles import ROOT
from ..test_manual import blocks_of

HOSTILE = "<img src=x> [a](http://b) `c` *d* _e_ | @f #1 :smile: &lt; \\ $g$ www.h.org </details></code>"


@pytest.fixture
def job(tmp_path, monkeypatch):
    """The tutorial's model in a checkout, on GitHub Actions. Gives the step summary."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(blocks_of(ROOT / "docs" / "tutorial.md")[0][1])
    (summary := tmp_path / "summary").write_text("earlier\n")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    return summary


def test_the_workflow_fails_the_tutorials_model_and_passes_the_mended_one(job, cli, tmp_path, monkeypatch):
    workflow = yaml.safe_load((ROOT / "examples" / "github-workflow.yml").read_text())
    for name, value in workflow["env"].items():
        monkeypatch.setenv(name, value)
    (step,) = (
        step["run"] for step in workflow["jobs"]["precision"]["steps"] if "--explore" in step.get("run", "")
    )
    words = shlex.split(os.path.expandvars(step).replace("--explore 100", "--explore 10"))[1:]
    (tmp_path / "numerics.toml").write_text('schema = 1\nextends = "default"\n')
    broken = cli(*words, "--fix", "fix.toml")
    assert broken.status == 1
    assert "\n::error file=model.py,line=8,title=numerics%3A fail::" in broken.out
    text = job.read_text()
    assert text.startswith("earlier\n")
    parts = "Culprit", "**Fix** (verified)", "Or edit <code>model.py:8", "numerics.patch(", "<details>"
    assert sorted(parts, key=text.index) == list(parts)
    mended = cli(*words, "--policy", "fix.toml")
    assert (mended.status, "::error" in mended.out) == (0, False)
    assert json.loads((tmp_path / "numerics.json").read_text())["results"][0]["explored"] == 10


def test_a_comparison_is_annotated_on_its_factory_and_keeps_a_file_of_the_users(job, cli, tmp_path):
    (tmp_path / "notes.md").write_text("## Numerics\nmine")
    assert cli("compare", "model.py:make", "--markdown", "notes.md").status == 2
    for _ in range(2):
        run = cli("compare", "model.py:make", "--dtype", "float16", "--markdown", "out.md")
        assert (run.status, "::error file=model.py,line=20," in run.out) == (1, True)
    assert (tmp_path / "out.md").read_text() in job.read_text()
    assert "<code>numerics diagnose model.py:make --backend cpu --dtype float16</code>" in job.read_text()


def test_pytest_puts_failures_first_and_annotates_their_tests(job, pytester):
    pytester.makepyfile(
        test_it="""
        import torch

        def test_fine(check_numerics):
            check_numerics(torch.tanh, torch.randn(4))

        def test_overflow(check_numerics):
            check_numerics(lambda x: (x * x).sqrt(), torch.full((4,), 300.0), dtype="float16")
        """
    )
    run = pytester.runpytest_inprocess(
        "--numerics-backends=cpu", "--numerics-markdown=out.md", "--numerics-diagnose"
    )
    run.stdout.fnmatch_lines(["::error file=test_it.py,line=7,*overflow in aten.mul*"])
    text = (pytester.path / "out.md").read_text()
    assert (
        text.index("test_overflow")
        < text.index("Culprit")
        < text.index("<details>")
        < text.index("test_fine")
    )
    assert text in job.read_text()


@pytest.mark.parametrize(("error", "is_stopped"), [("OSError", False), ("KeyboardInterrupt", True)])
def test_a_run_of_pytest_that_ends_before_a_check_is_no_pass(error, is_stopped, pytester):
    pytester.makepyfile(
        test_it=f"""
        import torch

        def test_two_models(check_numerics):
            check_numerics(torch.tanh, torch.randn(4))

        def test_no_weights(check_numerics):
            raise {error}
        """
    )
    options = "--numerics-backends=cpu", "--numerics-markdown=out.md", "--numerics-json=out.json"
    pytester.runpytest_inprocess(*options, no_reraise_ctrlc=True)
    assert (pytester.path / "out.md").read_text().startswith("## Numerics: inconclusive\n")
    assert json.loads((pytester.path / "out.json").read_text())["interrupted"] == is_stopped


def test_flagged_tests_head_a_summary_that_has_no_results():
    tests = [
        {"id": "a", "sensitivity": "insensitive", "sensitivity_details": {"reason": "it takes anything"}},
        {"id": "b", "sensitivity": "sensitive", "sensitivity_details": {"reason": None}},
    ]
    markdown = report_markdown({"policy": "default", "results": [], "versions": {}, "tests": tests})
    assert markdown.startswith("## Numerics: 1 test flagged\n\n1 insensitive, 1 sensitive")
    assert markdown.index("it takes anything") < markdown.index("<details>")


def test_a_search_that_ran_out_of_time_says_so_and_how_to_finish(job, cli):
    options = "--dtype", "float16", "--trials", "20"
    run = cli("diagnose", "model.py:make", *options, "--search-time", "0.001", "--fix", "fix.toml")
    command = f"numerics diagnose model.py:make {' '.join(options)} --fix fix.toml"
    assert run.out.endswith(f"{command}\n")
    assert "ran out" in job.read_text()


@pytest.mark.parametrize("verdict", ["fail", "pass"])
def test_users_text_stays_text(verdict):
    row = dict.fromkeys(("case", "backend", "dtype", "reason"), f"{HOSTILE}\n# x")
    row |= {"verdict": verdict, "basis": "measured", "relative_l2": "nan"}
    markdown = report_markdown({"policy": HOSTILE, "results": [row], "versions": {}, "warnings": [HOSTILE]})
    page = BeautifulSoup(MarkdownIt().enable("table").render(markdown), "html.parser")
    assert not page.find_all(["img", "a", "em", "h1"])
    assert [code.text for code in page.find_all("code")].count(f"{HOSTILE} # x") == 1
    assert "@" not in markdown


def test_users_text_starts_no_workflow_command():
    assert (
        safe("::error::a\n  ::stop b ##[error] c::d").plain == ":\\:error::a\n  :\\:stop b #\\#[error] c::d"
    )
