import json
from importlib.metadata import version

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


def edited(path, folder, name, row=(), **changes):
    whole = json.loads(path.read_bytes())
    whole["results"][0].update(row)
    (folder / name).write_text(json.dumps(whole | changes))
    return folder / name


SAMPLE = {"name": "sample 0", "relative_l2": 0}


@pytest.mark.parametrize(
    ("old", "was", "now", "words"),
    [
        ("sound", {"samples": [SAMPLE] * 2}, {"samples": [SAMPLE]}, "samples went from 2 to 1"),
        ("off", {"samples": [SAMPLE] * 2}, {"samples": [SAMPLE]}, "samples went from 2 to 1"),
        ("off", {"explored": 9}, {}, "not explored"),
        ("off", {"metrics": {"top1": 0.5}}, {}, "metrics went from 1 to 0"),
        ("off", {}, {"outputs": []}, "output was not checked"),
        ("sound", {}, {"unchecked": [{"item": "input:x", "waived": True}]}, "input:x is now waived"),
    ],
)
def test_a_pass_that_checks_less_fails(old, was, now, words, reports, cli, tmp_path):
    run = cli("diff", edited(reports[old], tmp_path, "a", was), edited(reports["sound"], tmp_path, "b", now))
    assert run.status == 1
    assert words in run.out


@pytest.mark.parametrize(
    ("new", "row", "status"), [("sound", {}, 0), ("off", {}, 1), ("off", {"known_failure": "slow"}, 0)]
)
def test_a_new_case_fails_if_it_fails_its_run(new, row, status, reports, cli, tmp_path):
    (added,) = json.loads(reports[new].read_bytes())["results"]
    rows = [*json.loads(reports["sound"].read_bytes())["results"], added | row | {"case": "other"}]
    assert (
        cli("diff", reports["sound"], edited(reports["sound"], tmp_path, "b", results=rows)).status == status
    )


def test_another_seed_is_noise(reports, cli, tmp_path):
    assert cli("diff", reports["off"], edited(reports["further"], tmp_path, "b", seed=1)).status == 0
    (output,) = json.loads(reports["sound"].read_bytes())["results"][0]["outputs"]

    def scalar(error, seed):
        row = {"outputs": [output | {"measurement": {"elements": 1, "relative_l2": error}}]}
        return edited(reports["sound"], tmp_path, f"{error}-{seed}", row, seed=seed)

    assert [cli("diff", scalar(1e-5, 0), scalar(9e-3, seed)).status for seed in (0, 1)] == [1, 0]


def test_a_stopped_run_is_no_pass(reports, cli, tmp_path):
    assert (
        cli("diff", edited(reports["sound"], tmp_path, "a", interrupted=True), reports["sound"]).status == 3
    )


def test_a_report_names_the_libraries_of_models(reports):
    assert json.loads(reports["sound"].read_bytes())["versions"]["transformers"] == version("transformers")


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


def test_a_diff_replaces_an_earlier_one(reports, cli, tmp_path):
    words = "diff", reports["sound"], reports["sound"], "--json", tmp_path / "diff.json"
    assert [cli(*words).status for _ in range(2)] == [0, 0]


def test_neither_report_is_replaced(reports, cli):
    before = reports["off"].read_bytes()
    assert cli("diff", reports["sound"], reports["off"], "--json", reports["off"]).status == 2
    assert reports["off"].read_bytes() == before
