"""`numerics diff`"""

from pathlib import Path
from typing import Annotated

import typer

from numerics.cli import common
from numerics.reporting.annotations import change_annotations
from numerics.reporting.changes import difference, difference_lines, read_report
from numerics.reporting.documents import write_document
from numerics.reporting.markdown import difference_markdown
from numerics.reporting.publishing import is_on_github, publish


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD.json", help="A report of compare or of pytest.")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json")],
    markdown: common.Markdown = None,
    json: common.Json = None,
    verbose: common.Verbose = False,
) -> None:
    """Say what changed between two reports: verdicts, errors, cases and versions."""
    found = difference(read_report(old), read_report(new))
    common.show(difference_lines(found))
    for line in change_annotations(found) if is_on_github() else ():
        print(line)
    write_document(json, "diff", found)
    publish(difference_markdown(found), markdown)
    raise typer.Exit(common.EXIT_STATUS[found.verdict])
