"""`numerics policy`"""

from pathlib import Path
from typing import Annotated

import typer

from numerics._support.errors import NumericsError, PolicyError, unknown
from numerics._support.formats.floats import FLOATS, float_name
from numerics._support.ledger import take_written
from numerics._support.output_kinds import POLICY
from numerics._support.outputs import write_output
from numerics.cli import common
from numerics.policy import views
from numerics.policy.diff import diff as policy_diff
from numerics.policy.load import load_policy
from numerics.policy.lookup import Policy
from numerics.policy.ops import op_name
from numerics.policy.patterns import TooIntricateError
from numerics.policy.precedence import outranked
from numerics.policy.rules import Site
from numerics.policy.schema import SCHEMA, shipped_policies
from numerics.reporting.documents import write_document
from numerics.reporting.policy import change_lines, explanation_lines, policy_lines
from numerics.reporting.text import safe

app = typer.Typer(
    no_args_is_help=True, help="Write, read and check precision policies.", rich_markup_mode=None
)

_STARTER = """\
schema = {schema}
description = "Our precision policy."
extends = "{extends}"

# How far a float16 model's output may be from the float64 truth.
# [gate.float16]
# relative_l2 = 5e-3

# A tolerance of your own, for one op in one part of the model.
# [[rule]]
# op = "aten.mean"
# dtype = "float32"
# module = "encoder.*"
# rtol = 1e-5

# Keep every softmax in float32, whatever dtype the model runs in.
# [[rule]]
# role = "apply"
# class = "softmax"
# compute = "float32"
"""


@app.command()
def init(
    file: Annotated[Path, typer.Argument(callback=common.output(POLICY))] = Path("numerics.toml"),
    extends: Annotated[
        str, typer.Option(metavar="NAME", help="The shipped policy to start from.")
    ] = "default",
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it is a policy.")] = False,
    json: common.Json = None,
) -> None:
    """Write a policy file to start from."""
    if extends.lower() not in shipped_policies():
        raise NumericsError(unknown("shipped policy", extends, shipped_policies()))
    if file.is_file() and file.stat().st_size and not force:
        raise NumericsError(f"{file} already exists. Name another file, or pass --force to replace it.")
    write_output(file, POLICY, _STARTER.format(schema=SCHEMA, extends=extends.lower()))
    common.show(
        [safe(f'Wrote {file}. Use it with --policy, or set policy = "{file}" under [tool.numerics].')]
    )
    take_written()  # That line names it.
    write_document(json, "policy-init", {"file": file, "extends": extends.lower()})


@app.command()
def show(
    name: Annotated[str | None, typer.Argument(metavar="[POLICY]")] = None,
    policy: common.PolicyName = None,
    json: common.Json = None,
) -> None:
    """Print a policy, with everything that it inherits."""
    loaded = load_policy(name or policy)
    common.show(policy_lines(loaded))
    rules = [views.rule_table(rule) | {"origin": rule.origin} for rule in loaded.rules]
    content = {"policy": loaded.name, "files": loaded.files, "settings": loaded.tables, "rules": rules}
    write_document(json, "policy-show", content | {"suppressions": loaded.suppressions})


@app.command()
def explain(
    op: Annotated[str, typer.Argument(help="Such as mean, aten.mean.dim or torch.ops.aten.mean.")],
    policy: common.PolicyName = None,
    dtype: Annotated[str | None, typer.Option(metavar="D", help="Every floating dtype by default.")] = None,
    backend: Annotated[
        str | None, typer.Option(metavar="B", help="Include the rules for this backend.")
    ] = None,
    module: Annotated[
        str | None, typer.Option(metavar="PATH", help="Include the rules for this module.")
    ] = None,
    json: common.Json = None,
) -> None:
    """Print what a policy decides for an op, and which file and rule decided it."""
    loaded, name = load_policy(policy), op_name(op)
    dtypes = [float_name(dtype)] if dtype else FLOATS
    explanations = [views.explain(loaded, Site(name, text, backend, module)) for text in dtypes]
    common.show(explanation_lines(explanations))
    write_document(json, "policy-explain", {"policy": loaded.name, "explanations": explanations})


@app.command()
def check(files: Annotated[list[str], typer.Argument(metavar="FILE...")], json: common.Json = None) -> None:
    """Check that policy files are valid, and that each of their rules can win its precedence."""
    problems: dict[str, str | None] = {}
    warnings: dict[str, list[str]] = {}
    for file in files:
        try:
            loaded = load_policy(file)
            warnings[file] = _precedence_warnings(loaded)
        except PolicyError as error:
            problems[file] = str(error)
        else:
            problems[file] = None
            common.show(safe(f"warning: {name}") for name in warnings[file])
            common.show([safe(f"{file}: valid, {len(loaded.rules)} rules with those that it inherits")])
    rows = [
        {"file": file, "valid": not problem, "error": problem, "warnings": warnings.get(file, [])}
        for file, problem in problems.items()
    ]
    write_document(json, "policy-check", {"files": rows})
    if any(problems.values()):
        raise PolicyError("\n".join(filter(None, problems.values())))


def _precedence_warnings(policy: Policy) -> list[str]:
    """In a shipped policy they are errors."""
    try:
        found = list(map(str, outranked(policy)))
    except TooIntricateError:
        found = [f"{policy.files[-1]}: its patterns overlap in too many ways to check which rules can win."]
    if found and policy.path in (path.resolve() for path in shipped_policies().values()):
        raise PolicyError("\n".join(found))
    return found


@app.command()
def diff(
    before: Annotated[str, typer.Argument(metavar="A")],
    after: Annotated[str, typer.Argument(metavar="B")],
    fail_on_loosening: Annotated[
        bool, typer.Option("--fail-on-loosening", help="Exit with 1 if B may accept what A refuses.")
    ] = False,
    json: common.Json = None,
) -> None:
    """Print what B decides differently from A, and which changes loosen the policy."""
    changes = policy_diff(load_policy(before), load_policy(after))
    common.show(change_lines(changes))
    loosens = any(change.loosens for change in changes)
    write_document(
        json, "policy-diff", {"before": before, "after": after, "loosens": loosens, "changes": changes}
    )
    if loosens and fail_on_loosening:
        raise typer.Exit(common.EXIT_STATUS["fail"])
