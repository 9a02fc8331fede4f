"""The files that list a backend's known failures."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from packaging.specifiers import SpecifierSet
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from numerics._support.errors import NumericsError, unknown
from numerics._support.files import read_toml
from numerics._support.formats.quantised import gate_name

SCHEMA = 1
Text = Annotated[str, Field(pattern=r"\S")]
_listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


def _dtype(value: Any) -> str:
    try:
        return gate_name(value)
    except NumericsError as error:
        raise ValueError(str(error).removesuffix(".")) from None


def _specifier(text: str) -> str:
    """`1.32` means every 1.32.x."""
    return str(SpecifierSet(f"=={text}.*" if re.fullmatch(r"[\d.]+", text) else text))


class KnownFailure(BaseModel):
    """One way in which some cases are expected not to pass."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    case: Annotated[tuple[Text, ...], _listed, Field(min_length=1)]
    dtype: Annotated[tuple[Annotated[str, BeforeValidator(_dtype)], ...], _listed] = ()
    stage: Literal["capture", "reference", "load", "compile", "run", "compare"]
    verdict: Literal["fail", "inconclusive"] | None = None
    match: Text | None = None
    reason: Text
    strict: bool = True

    def covers(self, names: Iterable[str], dtype: str) -> bool:
        return dtype in (self.dtype or [dtype]) and any(fits(p, name) for name in names for p in self.case)

    def explains(self, stage: str, verdict: str, reason: str | None) -> bool:
        return (
            stage == self.stage and self.verdict in (None, verdict) and (self.match or "") in (reason or "")
        )

    def expectation(self) -> str:
        text = f' with "{self.match}"' if self.match else ""
        return f"{self.verdict + ' ' if self.verdict else ''}at stage {self.stage}{text}"


class KnownFile(BaseModel):
    """The contents of one such file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: int = Field(alias="schema")
    backend: Text | None = None
    versions: dict[str, Annotated[str, AfterValidator(_specifier)]] = {}
    policy: Text | None = None
    processor: Text | None = None
    known_failure: tuple[KnownFailure, ...] = ()


def fits(pattern: str, name: str) -> bool:
    """Only `*` is special, since test ids hold brackets."""
    if "*" not in pattern:
        return pattern == name
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name, re.DOTALL) is not None


def files_at(path: Path) -> list[Path]:
    """The file itself, or those in the folder."""
    found = sorted(path.glob("*.toml")) if path.is_dir() else [path]
    if not found:
        raise NumericsError(f"{path}: there is no .toml file of known failures in it. Check the path.")
    return found


def read_known(path: Path) -> KnownFile:
    table = read_toml(path)[0]
    if table.get("schema") != SCHEMA:
        found = f"its schema is {table['schema']!r}" if "schema" in table else "it names no schema"
        raise NumericsError(f"{path}: {found}. A file of known failures starts with schema = {SCHEMA}.")
    try:
        return KnownFile.model_validate(table)
    except ValidationError as error:
        raise NumericsError(f"{path}: {problem_in(error)}") from None


def problem_in(error: ValidationError) -> str:
    """A misspelt key is also a missing one, and says more."""
    first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    place, where, fields = first["loc"], "", ["schema", *list(KnownFile.model_fields)[1:]]
    if place[0] == "known_failure" and len(place) > 1:
        place, where, fields = place[2:], f"entry {int(place[1]) + 1}: ", list(KnownFailure.model_fields)
    key = str(place[0]) if place else "known_failure"
    if first["type"] == "extra_forbidden":
        return where + unknown("key", key, fields)
    if first["type"] in ("missing", "string_pattern_mismatch", "too_short"):
        return f"{where}{key} is missing or empty. Add it."
    return f"{where}{key}: {first['msg'].removeprefix('Value error, ')}. Correct it."
