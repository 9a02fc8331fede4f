import json

import pytest
import torch

import numerics
from numerics.reporting.documents import document


def report_of(scale, path, **changes):
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))

    def built(x):
        return (x.tanh() * scale).half()

    whole = document("compare", numerics.compare(torch.tanh, x, candidate=built, dtype="float16", case="c"))
    path.write_text(json.dumps({**whole, **changes}), encoding="utf-16")  # As PowerShell saves it.
    return path


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    scales = {"sound": 1, "off": 1.1, "further": 1.15}
    return {name: report_of(scale, folder / f"{name}.json") for name, scale in scales.items()}


@pytest.mark.parametrize(
    ("old", "new", "status", "kinds"),
    [
        ("sound", "sound", 0, []),
        ("off", "off", 0, []),
        ("sound", "off", 1, ["verdict"]),
        ("off", "sound", 0, ["verdict"]),
        ("off", "further", 1, ["error"]),
    ],
)
def test_changes(old, new, status, kinds, reports, cli):
    run = cli("diff", reports[old], reports[new])
    assert (run.status, [change["kind"] for change in run.json["changes"]]) == (status, kinds)
    assert run.json["verdict"] == ("fail" if status else "pass")


@pytest.mark.parametrize(("factor", "status"), [(1.3, 0), (3.5, 1)])
def test_an_error_that_still_passes_is_held_to_its_noise(factor, status, reports, cli, tmp_path):
    whole = json.loads(reports["sound"].read_bytes())
    whole["results"][0]["outputs"][0]["measurement"]["relative_l2"] *= factor
    (tmp_path / "new.json").write_text(json.dumps(whole))
    assert cli("diff", reports["sound"], tmp_path / "new.json").status == status


def test_a_vanished_case_fails_and_versions_are_named(reports, cli, tmp_path):
    versions = json.loads(reports["sound"].read_bytes())["versions"]
    new = report_of(1, tmp_path / "new.json", results=[], versions={**versions, "torch": "9"})
    run = cli("diff", reports["sound"], new, "--markdown", tmp_path / "changes.md")
    assert (run.status, run.json["changes"][0]["kind"]) == (1, "vanished")
    assert run.json["versions"] == {"torch": {"old": versions["torch"], "new": "9"}}
    assert "vanished" in (tmp_path / "changes.md").read_text()
    assert "holds no results" in cli("diff", new, new).err


@pytest.mark.parametrize(
    "content", ["", "[1]", '{"kind": "lint"}', '{"kind": "compare", "schema": 1, "results": [{}]}']
)
def test_what_is_no_report(content, reports, cli, tmp_path):
    (tmp_path / "other.json").write_text(content)
    run = cli("diff", reports["sound"], tmp_path / "other.json")
    assert run.status == 2
    assert "--numerics-json" in run.err


def test_neither_report_is_replaced(reports, cli):
    before = reports["off"].read_bytes()
    assert cli("diff", reports["sound"], reports["off"], "--json", reports["off"]).status == 2
    assert reports["off"].read_bytes() == before
