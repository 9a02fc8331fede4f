"""Where a report's summary goes: a Markdown file, and on GitHub Actions the step summary and the diff."""

import os
from pathlib import Path

from numerics._support.errors import NumericsError
from numerics._support.output_kinds import MARKDOWN
from numerics._support.outputs import write_output


def is_on_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def publish(markdown: str, path: Path | None) -> None:
    if path:
        write_output(path, MARKDOWN, markdown)
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and not (path and path.resolve() == Path(summary).resolve()):
        try:
            with open(summary, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"\n{markdown}")
        except OSError as error:
            raise NumericsError(
                f"cannot write {summary}: {error.strerror}. Check GITHUB_STEP_SUMMARY."
            ) from None
