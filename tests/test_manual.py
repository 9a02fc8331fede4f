"""The manual's links, commands and snippets.

A `python` block runs, or is saved if its first line is a comment that names a file. In an `sh` block,
`numerics`, `pytest` and `python` lines run. `diagnose` must exit with 1 and the others with 0, unless the
line ends in `# exits N`. A `console` block needs what the tests lack, so only its options are checked.
A `text` block has lines that the `sh` block before it prints, in order. Numbers and spacing may differ, and
`...` stands for a part that is left out.
"""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from .doubles import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks_of(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text().replace("\\\n", " "), re.DOTALL)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"


@each_page
def test_the_manual_runs(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name in ("model", "models", "ship"):  # Other tests import files of these names.
        monkeypatch.delitem(sys.modules, name, raising=False)
    if page.parent.name == "how-to":
        Path("model.py").write_text(blocks_of(ROOT / "docs" / "tutorial.md")[0][1])
    printed = ""
    for language, code in blocks_of(page):
        if language == "sh":
            printed = ""
        elif language == "text":
            _check_shown(code, printed.replace(f"{ROOT}/", ""))  # `examples` is a link.
        if saved := re.match(r"# ([\w./-]+\.(py|toml))\n", code):
            Path(saved[1]).write_text(code)
        elif language == "python":
            with monkeypatch.context() as patched:
                patched.syspath_prepend(tmp_path)
                exec(compile(code, str(page), "exec"), {})
        if language == "toml" and "schema" in tomllib.loads(code) and "[[known_failure]]" not in code:
            Path("sample.toml").write_text(code)
            assert cli("policy", "check", "sample.toml").status == 0
        for line in code.splitlines() if language in ("sh", "console") else ():
            if language == "sh" and "hf:" not in line:
                printed += _run(line, cli, monkeypatch)
            elif line.removeprefix("$ ").startswith("numerics "):
                _check_options(shlex.split(line.removeprefix("$ "), comments=True))
    for name in [name for name, each in sys.modules.copy().items() if _is_in(each, tmp_path)]:
        del sys.modules[name]


def _is_in(module, folder):
    return str(vars(module).get("__file__")).startswith(str(folder)) if hasattr(module, "__dict__") else False


def _check_shown(shown, printed):
    def plain(text):
        return re.sub(r"(?<!\w)\d(?:[\d.,]*\d)?(?:e[+-]?\d+)?", "0", " ".join(text.split()))

    rest = plain(printed)
    for part in re.split(r"\n|\.\.\.", shown):
        start = rest.find(plain(part))
        assert start >= 0, f"{part!r} is missing or out of order in:\n{printed}"
        rest = rest[start + len(plain(part)) :]


def test_shown_output_may_differ_only_in_numbers_and_omissions():
    printed = "fail in float16,  error 1.5e-03\nat line 8\nfix: keep 2 ops"
    _check_shown("fail in float16, error 0.7\n...\nfix: ... ops", printed)
    for shown in ("pass in float16", "fail in float32", "fix: keep 2 ops\nat line 8"):
        with pytest.raises(AssertionError):
            _check_shown(shown, printed)


def _run(line, cli, monkeypatch):
    """Run one line of an `sh` block, and return what `numerics` or `pytest` printed."""
    line = line.replace("numerics.suites", "suites")  # As a checkout calls them.
    program, *arguments = shlex.split(line, comments=True) or [""]
    stated = re.search(r"# exits (\d)", line)
    if program == "numerics":
        run = cli(*arguments)
        assert run.status == (int(stated[1]) if stated else int(arguments[0] == "diagnose")), (
            run.out + run.err
        )
        return run.out
    if program == "pytest":
        run = subprocess.run([sys.executable, "-m", "pytest", *arguments], capture_output=True, text=True)
        assert run.returncode == (int(stated[1]) if stated else 0), run.stdout + run.stderr
        return run.stdout
    if program == "python" and arguments[0].endswith(".py"):
        with monkeypatch.context() as patched:
            patched.syspath_prepend(Path(arguments[0]).absolute().parent)
            patched.setattr(sys, "argv", arguments)
            for sibling in Path(arguments[0]).parent.glob("*.py"):
                patched.delitem(sys.modules, sibling.stem, raising=False)
            runpy.run_path(arguments[0], run_name="__main__")
    return ""


def _check_options(words):
    import typer

    from numerics.cli import app

    command = typer.main.get_command(app)
    for word in words[1:3]:
        command = getattr(command, "commands", {}).get(word, command)
    known = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
    assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known | {"--help"}, words
