"""Where a lint finding stands, as a code host wants it."""

import os
from pathlib import Path

from numerics.linting.records import LOWERING, Finding


def project_root() -> Path:
    """The top of the checkout that holds the working folder, or else that folder."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)


def project_path(file: str | None, root: Path) -> str | None:
    """The path from `root`, or None for a file that is outside it or is an installed package's."""
    if not file or "site-packages" in Path(file).parts:
        return None
    for path in (Path(os.path.abspath(file)), Path(os.path.realpath(file))):
        if path.is_relative_to(root):
            return path.relative_to(root).as_posix()
    return None


def target_file(target: str) -> str | None:
    """The file that a target names, if it names one."""
    return next((name for name in (target, target.rpartition(":")[0]) if os.path.isfile(name)), None)


def place_of(finding: Finding, root: Path) -> tuple[str | None, int | None]:
    """The source line where that is in the project, or else the target's file."""
    if path := project_path(finding.file, root):
        return path, finding.line
    return project_path(target_file(finding.target), root), None


def full_message(finding: Finding, root: Path) -> str:
    """The finding for a reader who sees nothing else of the report."""
    where = [finding.op + (f" in {finding.module}" if finding.module else "")]
    if finding.file and not project_path(finding.file, root):
        name = finding.file.rpartition("site-packages" + os.sep)[2]
        where.append(f"at {name}:{finding.line}" if finding.line else f"at {name}")
    if finding.target:
        where.append(f"of {finding.target}")
    if finding.introduced_by == LOWERING:
        where.append(f"from the lowering to {finding.backend}" if finding.backend else "from the lowering")
    return "\n".join(filter(None, (finding.message, ", ".join(where), finding.remedy)))
