"""Which known failures hold in this run: those of the marks, of the user's files and of the shipped files."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from packaging.specifiers import SpecifierSet
from pydantic import ValidationError

from numerics._support.errors import NumericsError
from numerics._support.files import package_data
from numerics.pytest_plugin import options
from numerics.pytest_plugin.known_files import KnownFailure, KnownFile, files_at, problem_in, read_known
from numerics.runners.backends.base import installed_version

_MARK = "numerics_known_failure(reason, backend=None, dtype=None, stage='compare')"


@dataclass(frozen=True)
class ListedFile:
    """A file of known failures, under the name that reports give it."""

    name: str
    file: KnownFile
    package_data: bool = False

    def is_for(self, backend: set[str]) -> bool:
        """`backend` has every name that the backend goes by."""
        return self.file.backend is None or bool({self.file.backend, Path(self.file.backend).name} & backend)

    @functools.cached_property
    def other_version(self) -> str | None:
        """How the installed versions differ from those that the file is for."""
        for package, wanted in self.file.versions.items():
            found = installed_version(package)
            if found is None or not SpecifierSet(wanted).contains(found, prereleases=True):
                return f"it is for {package}{wanted}, and {found or 'none'} is installed"
        return None

    def is_strict(self, policy: str) -> bool:
        """Under another policy or on another processor, a listed case may well pass."""
        processor = torch.backends.cpu.get_cpu_capability()
        return self.file.policy in (None, policy) and self.file.processor in (None, processor)


@dataclass(frozen=True)
class Known:
    """One known failure, with the mark or the file that lists it."""

    entry: KnownFailure
    origin: str | None
    """The file that lists it, or None for a mark."""
    strict: bool


@functools.cache
def _shipped() -> list[ListedFile]:
    paths = files_at(package_data("suites") / "known_failures")
    return [
        ListedFile(f"suites/known_failures/{path.name}", read_known(path), package_data=True)
        for path in paths
    ]


_OWN = pytest.StashKey[list[ListedFile]]()


def sources(config: pytest.Config, backend: set[str], suites: bool) -> list[ListedFile]:
    """The files for a backend, whatever their versions. The user's come first."""
    if _OWN not in config.stash:
        given = options.known_files(config).items()
        config.stash[_OWN] = [ListedFile(name, KnownFile.model_validate(table)) for name, table in given]
    return [file for file in [*config.stash[_OWN], *(_shipped() if suites else ())] if file.is_for(backend)]


def known_for(
    item: pytest.Item, backend: set[str], names: list[str], dtype: str, policy: str, suites: bool
) -> list[Known]:
    """Every entry that covers one result. `names` are those that its case goes by."""
    found = [Known(entry, None, True) for entry in _marked(item, backend) if entry.covers(names, dtype)]
    for source in sources(item.config, backend, suites):
        for entry in () if source.other_version else source.file.known_failure:
            if entry.covers(names, dtype):
                found.append(Known(entry, source.name, entry.strict and source.is_strict(policy)))
    return found


def _marked(item: pytest.Item, backend: set[str]) -> Iterator[KnownFailure]:
    def read(reason: str, backend: Any = None, dtype: Any = None, stage: str = "compare") -> Any:
        entry = KnownFailure.model_validate(
            {"case": "*", "reason": reason, "dtype": () if dtype is None else dtype, "stage": stage}
        )
        return entry, [backend] if isinstance(backend, str) else list(backend or ())

    for mark in item.iter_markers("numerics_known_failure"):
        try:
            entry, backends = read(*mark.args, **mark.kwargs)
        except (TypeError, ValidationError) as error:
            problem = f"{error}." if isinstance(error, TypeError) else problem_in(error)
            raise NumericsError(f"{problem} Write the mark as {_MARK}.") from None
        if not backends or backend.intersection(backends):
            yield entry
