"""Running suites: flags, known failures, the page, and workers on other machines."""

import html
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from _pytest.pytester import SysModulesSnapshot

from numerics._support.files import package_data
from numerics.pytest_plugin.known_files import files_at, read_known
from numerics.runners.backends.function import Imported
from tests.doubles import ROOT, in_this_process

BACKEND = """
import os, torch

def faulty(module, inputs):
    if "aten.cos" in module.code or (inputs[0].numel() == 5 and "aten.exp" in module.code):
        raise NotImplementedError("no converter for <b>it</b>")
    scale = 1.25 if "aten.sin" in module.code or "aten.conv" in module.code else 1
    return lambda *args: [each * scale for each in module(*args)]
"""
CASES = """
import pytest, torch

def case(name, dtype, model, *args):
    return pytest.param(model, args, id=name, marks=pytest.mark.numerics_case(name, dtype))

@pytest.mark.parametrize(("model", "args"), [
    case("exp/plain", "float32", torch.exp, torch.ones(4)),
    case("exp/overflow", "float16", torch.exp, torch.full((4,), 20.0).half()),
    case("exp/overflow-refused", "float16", torch.exp, torch.full((5,), 20.0).half()),
    case("sin/wrong", "float32", torch.sin, torch.ones(4)),
    case("cos/refused", "float32", torch.cos, torch.ones(4)),
])
def test_case(check_numerics, model, args):
    check_numerics(model, args)

class TestOwn:
    def test_overflow(self, check_numerics):
        check_numerics(torch.exp, torch.full((4,), 20.0).half())
"""
FAULTY = "backend.py:faulty"


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest in this process, which has torch already, and with the backend in it too."""

    def forget_tests(_):
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(pytester.path)):
                del sys.modules[name]

    monkeypatch.setattr(SysModulesSnapshot, "restore", forget_tests)
    in_this_process(monkeypatch, Imported)
    pytester.makepyfile(backend=BACKEND, test_cases=CASES)

    def run(*options, backends=FAULTY):
        report = pytester.path / "out.json"
        report.unlink(missing_ok=True)
        outcome = pytester.runpytest_inprocess(
            "--numerics-json=out.json", f"--numerics-backends={backends}", *options
        )
        outcome.json = json.loads(report.read_text()) if report.exists() else {"results": []}
        outcome.rows = {(row["name"] or row["op"], row["backend"]): row for row in outcome.json["results"]}
        return outcome

    return run


def known(pytester, *entries, head=""):
    tables = [
        "[[known_failure]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in each.items())
        for each in ({"stage": "compare", "reason": "listed"} | entry for entry in entries)
    ]
    (pytester.path / "known.toml").write_text(f"schema = 1\n{head}\n" + "".join(tables))
    return "--numerics-known-failures=known.toml"


def test_a_case_that_eager_fails_is_not_counted_against_another_backend(run):
    outcome = run(backends=f"cpu,{FAULTY}")
    outcome.assert_outcomes(passed=4, failed=7, xfailed=1)
    assert [key for key, row in outcome.rows.items() if row["excused"]] == [("exp/overflow", FAULTY)]
    row = outcome.rows["exp/overflow", FAULTY]
    assert (row["verdict"], row["flag"]) == ("fail", "eager CPU fails it too")
    assert "flagged exp/overflow in float16: eager CPU fails it too" in outcome.outlines
    assert outcome.rows["exp/plain", FAULTY]["portability"] == "portable"
    assert len(outcome.json["tests"]) == 10


def test_a_non_portable_case_is_not_counted_against_another_backend(run, pytester):
    pytester.makepyfile(
        test_cases="""
        import pytest, torch

        @pytest.mark.numerics_case("index_add/half", "float16")
        def test_case(check_numerics):
            model = lambda x, at, values: x.index_put((at,), values, accumulate=True).sin()
            values = torch.full((4096,), 2e-4).half()
            check_numerics(model, (torch.zeros(1).half(), torch.zeros(4096).long(), values))
        """
    )
    outcome = run()
    row = outcome.rows["index_add/half", FAULTY]
    assert (row["portability"], row["verdict"], row["excused"]) == ("non-portable", "fail", True)
    assert outcome.ret == 0


def test_known_failures_hold_only_as_they_are_listed(run, pytester):
    option = known(
        pytester,
        {"case": "sin/*", "dtype": "fp32", "verdict": "fail"},
        {"case": "cos/refused"},
        {"case": "exp/overflow-refused", "stage": "compile", "match": "no converter"},
        {"case": "exp/plain"},
        {"case": "test_cases.py::TestOwn::test_overflow"},
    )
    outcome = run(option)
    outcome.assert_outcomes(failed=2, xfailed=4)
    assert {name: row["mismatch"] for (name, _), row in outcome.rows.items() if row["mismatch"]} == {
        "cos/refused": "different failure",
        "exp/plain": "unexpected pass",
    }
    outcome.stdout.fnmatch_lines(["*Remove it from known.toml*", "unexpected pass: *exp/plain*"])


@pytest.mark.parametrize("subset", [["-k", "plain"], [f"test_cases.py::test_case[{FAULTY}-exp/plain]"]])
def test_an_entry_that_names_no_case_is_told_from_one_that_was_not_selected(run, pytester, subset):
    pytester.makepyfile(test_other="def test_other(check_numerics): pass")
    there = ["sin/wrong", "mean/large-offset", "test_other.py::test_other", "test_cases.py::TestOwn::*"]
    gone = ["sin/wrnog", "test_cases.py::test_gone", "test_cases.py::TestGone::test", "test_gone.py::test"]
    outcome = run(known(pytester, {"case": there + gone}, {"case": "sin/wrong", "dtype": "float16"}), *subset)
    outcome.assert_outcomes(passed=1)
    assert outcome.ret == 1
    assert outcome.json["known_failure_files"][0]["unmatched"] == [*gone, "sin/wrong (float16)"]
    assert "known.toml: the entry sin/wrnog names no case" in outcome.outlines


@pytest.mark.parametrize(
    ("head", "outcomes"),
    [
        ('backend = "inductor"', {"passed": 1, "failed": 1}),
        ('versions = { torch = "1.0" }', {"passed": 1, "failed": 1}),
        (f'backend = "{FAULTY}"\nversions = {{ torch = ">=2.11" }}', {"failed": 1, "xfailed": 1}),
        ('policy = "strict"', {"passed": 1, "xfailed": 1}),
    ],
)
def test_a_file_holds_for_its_backend_and_versions(run, pytester, head, outcomes):
    outcome = run(known(pytester, {"case": ["sin/wrong", "exp/plain"]}, head=head), "-k", "wrong or plain")
    outcome.assert_outcomes(**outcomes)
    assert ("known.toml is not used: it is for torch==1.0.*" in outcome.stdout.str()) == ("1.0" in head)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no schema"),
        ("schema = 2", "its schema is 2"),
        ("schema = 1\n[[known_failure]", "not valid TOML"),
        ('schema = 1\nversions = { torch = "new" }', "versions: Invalid specifier"),
        ('schema = 1\n[[known_failure]]\ncase = "a"\nstage = "run"', "entry 1: reason is missing"),
        ('schema = 1\n[[known_failure]]\ncase = "a"\nstage = "run"\nreson = "x"', 'Did you mean "reason"?'),
        ('schema = 1\n[[known_failure]]\ncase = "a"\nstage = "link"\nreason = "x"', "entry 1: stage"),
        ('schema = 1\n[[known_failure]]\ncase = "a"\ndtype = "float17"', "float17"),
    ],
)
def test_a_wrong_file_stops_the_run(run, pytester, text, message):
    (pytester.path / "known.toml").write_text(text)
    outcome = run("--numerics-known-failures=known.toml")
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    assert message in outcome.stderr.str()


def test_the_shipped_files_name_only_real_cases():
    from suites.catalog import all_cases

    dtypes = {case.id: case.dtypes for case in all_cases()}
    for path in files_at(package_data("suites") / "known_failures"):
        file = read_known(path)
        assert path.name.startswith(file.backend)
        assert file.versions
        for entry in file.known_failure:
            assert [name for name in entry.case if not set(entry.dtype) & set(dtypes.get(name, ()))] == []


def test_a_case_that_cannot_be_built_still_has_a_row(run, pytester):
    pytester.makepyfile(
        test_cases="from pytest import mark\n@mark.numerics_case('a', 'f16')\ndef test(check_numerics): 1 / 0"
    )
    (row,) = run().rows.values()
    assert (row["verdict"], row["dtype"]) == ("inconclusive", "float16")
    assert "ZeroDivisionError" in row["reason"]


def commands(page):
    return [shlex.split(html.unescape(each)) for each in re.findall(r"<code>(.*?)</code>", page)]


def test_the_page_shows_the_grid_and_commands_that_work(run, pytester):
    run("--numerics-html=page.html")
    page = (pytester.path / "page.html").read_text()
    assert not re.search(r"<script|<b>|https?:", page)
    cells = dict(re.findall(r"<th>(\w+)</th>(.*?)</tr>", page.partition('id="grid"')[2], re.DOTALL))
    assert re.findall(r'<td class="(\w+)"', cells["exp"]) == ["pass", "inconclusive"]
    assert re.search(r">fail [\d,.e+]+x<", cells["sin"])
    replay, diagnose = (words[1:] for words in commands(page) if "sin/wrong" in words[1])
    run(*replay).assert_outcomes(failed=1)
    run(*diagnose).stdout.fnmatch_lines(["*aten.sin.default*"])


def test_a_shipped_case_is_diagnosed_from_the_command_line(run, pytester, cli):
    pytester.makepyfile(backend="def faulty(module, inputs): return lambda x: [module(x)[0] * 1.25]")
    outcome = run(str(ROOT / "suites" / "test_reductions.py"), "-k", "mean/short-rows-float32 and not var")
    (row,) = outcome.rows.values()
    diagnosis = cli(*shlex.split(row["diagnose"])[1:])
    assert diagnosis.status == 1
    assert diagnosis.json["results"][0]["relative_l2"] == row["relative_l2"]
    run(*shlex.split(row["replay"])[1:]).assert_outcomes(failed=1)


SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("main_thread_only")
socketserver.print_ = lambda *_: None
listening = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(listening.getsockname()[1], flush=True)
socketserver.startserver(listening)
"""
REMOTE = """
import os, signal, pytest, torch

@pytest.mark.parametrize(
    "index", [pytest.param(i, marks=pytest.mark.numerics_case(f"exp/{i}", "float16")) for i in range(24)]
)
def test_case(check_numerics, index):
    with open("ran", "a") as log:
        print(index, torch.get_num_threads(), os.environ["CUDA_VISIBLE_DEVICES"], file=log)
    if index == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    check_numerics(torch.exp, torch.full((4,), 20.0 if index == 9 else 1.0).half())
"""


def test_socket_workers_share_no_disk_and_one_may_be_killed(pytester):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    folders, servers = [pytester.mkdir(name) for name in ("first", "second")], []
    option = known(pytester, {"case": "exp/9"}, {"case": "test_remote.py::test_gone"})
    controller = pytester.mkdir("controller")
    shutil.move(pytester.path / "known.toml", controller)
    try:
        for folder in folders:
            (folder / "test_remote.py").write_text(REMOTE)
            servers.append(
                subprocess.Popen(
                    [sys.executable, "-c", SERVER],
                    cwd=folder,
                    env=environment | {"CUDA_VISIBLE_DEVICES": "4,7"},
                    stdout=subprocess.PIPE,
                )
            )
        gateways = [f"--tx=socket=127.0.0.1:{int(each.stdout.readline())}//chdir=." for each in servers]
        outputs = ["--numerics-json=out.json", "--numerics-html=out.html"]
        command = [sys.executable, "-m", "pytest", "--dist=load", *gateways, "--numerics-backends=cpu"]
        done = subprocess.run([*command, option, *outputs], cwd=controller, capture_output=True, text=True)
    finally:
        for server in servers:
            server.kill()
            server.communicate()
    assert done.returncode == 1, done.stdout + done.stderr
    assert "INTERNALERROR" not in done.stdout
    report = json.loads((controller / "out.json").read_text())
    rows = {row["name"]: row for row in report["results"]}
    assert len(rows) == len(report["results"]) == 24
    assert (rows["exp/1"]["dtype"], rows["exp/1"]["reason"]) == ("float16", "the pytest worker died")
    assert rows["exp/9"]["known_failure"] == "listed"
    assert sum(row["verdict"] == "pass" for row in rows.values()) == 22
    assert report["known_failure_files"][0]["unmatched"] == ["test_remote.py::test_gone"]
    assert "the pytest worker died" in (controller / "out.html").read_text()
    shares = [{tuple(line.split()[1:]) for line in (f / "ran").read_text().splitlines()} for f in folders]
    assert shares == [{("1", "4")}, {("1", "7")}]
