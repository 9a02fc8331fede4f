"""Defaults from `[tool.numerics]` in the user's pyproject.toml."""

import functools
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from numerics._support.errors import NumericsError, unknown
from numerics._support.files import read_toml
from numerics._support.ledger import note_read

DEFAULT_TIMEOUT = 600.0


def split_names(text: str) -> list[str]:
    """`a,b` as a list."""
    return [name.strip() for name in text.split(",") if name.strip()]


class Settings(BaseModel):
    """What a command, a call or a test run uses where it is given nothing."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    backends: Annotated[
        tuple[str, ...], BeforeValidator(lambda v: split_names(v) if isinstance(v, str) else v)
    ] = ()
    policy: str = "default"
    dtype: str | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    timeout: float = Field(default=DEFAULT_TIMEOUT, gt=0)

    def given(self, seed: int | None, timeout: float | None) -> "Settings":
        """With a caller's own values, where there are any."""
        seed, timeout = self.seed if seed is None else seed, self.timeout if timeout is None else timeout
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise NumericsError(f"the seed is {seed!r}. Give a whole number from 0 to 2**63 - 1.")
        if not timeout > 0:
            raise NumericsError(f"the timeout is {timeout!r}. Give a positive number of seconds.")
        return self.model_copy(update={"seed": seed, "timeout": timeout})


def load_settings(start: Path | None = None) -> Settings:
    """The settings of the nearest pyproject.toml at or above `start`."""
    start = (start or Path.cwd()).resolve()
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if file.is_file():
            note_read(file)
            return _read(file, file.stat().st_mtime_ns)
    return Settings()


@functools.lru_cache(maxsize=8)
def _read(file: Path, _modified: int) -> Settings:
    table = read_toml(file)[0].get("tool", {}).get("numerics", {})
    try:
        settings = Settings.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0]) if first["loc"] else "numerics"
        extra = first["type"] == "extra_forbidden"
        problem = unknown("key", key, Settings.model_fields) if extra else f"{key}: {first['msg']}."
        raise NumericsError(f"{file} [tool.numerics]: {problem}") from None
    backends = tuple(anchor(name, file.parent) for name in settings.backends)
    return settings.model_copy(update={"policy": anchor(settings.policy, file.parent), "backends": backends})


def anchor(name: str, folder: Path) -> str:
    """Make the file in a policy or backend name relative to `folder`, wherever the working folder is."""
    if name.startswith("sim:"):
        return "sim:" + anchor(name.removeprefix("sim:"), folder)
    if name.startswith("replay:") and name != "replay:" and folder != Path.cwd():
        return f"replay:{folder / Path(name.removeprefix('replay:')).expanduser()}"
    names_a_file = name.lower().endswith(".toml") or ".py:" in name
    return str(folder / name) if names_a_file and folder != Path.cwd() else name
