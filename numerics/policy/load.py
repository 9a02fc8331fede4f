"""From a name or a path to a `Policy`."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from numerics._support.errors import NumericsError, PolicyError, unknown
from numerics._support.files import package_data, read_toml
from numerics._support.settings import load_settings
from numerics.policy.lookup import Policy
from numerics.policy.places import Places, describe
from numerics.policy.rules import Decision, Origin, Rule
from numerics.policy.schema import (
    PROBLEMS_SHOWN,
    SCHEMA,
    SELECTORS,
    TABLES,
    PolicyFile,
    fold_key,
    shipped_policies,
)
from numerics.policy.suppressions import Suppression
from numerics.policy.waivers import Waiver

MAX_FILES = 64
MAX_RULES = 20_000

PolicyLike = Policy | str | os.PathLike[str] | None


@dataclass(frozen=True)
class _File:
    label: str
    content: PolicyFile
    places: Places

    def origin(self, rule: str, *place: str | int) -> Origin:
        return Origin(self.label, self.places.line(place), rule)


def load_policy(policy: PolicyLike = None) -> Policy:
    """Load a shipped policy by name, or a TOML file by path.

    With no argument, load the one that `[tool.numerics]` names, or else `default`.
    """
    if isinstance(policy, Policy):
        return policy
    name = load_settings().policy if policy is None else policy
    if not isinstance(name, str | os.PathLike):
        raise PolicyError(f"a policy is a name, a path or a loaded policy, not a {type(name).__name__}.")
    path = _locate(name, Path())
    return _load_shipped(path) if path.parent == package_data("policies") else _load(path)


def _load(path: Path) -> Policy:
    files: dict[Path, _File] = {}
    _gather(shipped_policies()["default"], (), files)
    top = _gather(path, (), files)
    rules: list[Rule] = []
    tables: dict[str, Decision[Any]] = {}
    suppressions: list[Suppression] = []
    waivers: list[Waiver] = []
    for layer, file in enumerate(files.values()):
        for index, table in enumerate(file.content.rule):
            label = f'rule "{table.name}"' if table.name else f"rule {index + 1}"
            selectors = {key: value for key, value in table.given().items() if key in SELECTORS}
            rules.append(
                Rule(table.role, selectors, table.settings(), file.origin(label, "rule", index), layer)
            )
        for name, settings in file.content.tables().items():
            for key, value in settings.items():
                tables[f"{name}.{key}"] = Decision(value, file.origin(f"[{name}]", *name.split("."), key))
        for index, waiver in enumerate(file.content.waiver):
            origin = file.origin(f"waiver {index + 1}", "waiver", index)
            waivers += [Waiver(item, waiver.backend, waiver.reason, origin) for item in waiver.item]
        for index, entry in enumerate(file.content.lint.suppress):
            origin = file.origin(f"suppression {index + 1}", "lint", "suppress", index)
            suppressions.append(Suppression(entry.selectors(), entry.reason, origin))
    labels = tuple(file.label for file in files.values())
    name = path.stem if path.parent == package_data("policies") else top.label
    return Policy(
        name,
        top.content.description,
        path.resolve(),
        labels,
        tuple(rules),
        tables,
        tuple(suppressions),
        tuple(waivers),
    )


_load_shipped = functools.cache(_load)


def _locate(name: str | os.PathLike[str], folder: Path) -> Path:
    known = shipped_policies()
    text = os.fspath(name).strip()
    if isinstance(name, str) and text.lower() in known:
        return known[text.lower()]
    for spelling in (text, text.replace("\\", "/")):
        path = folder / os.path.expanduser(spelling)
        if os.path.exists(path) and text:
            return path
    stem = text.lower().removeprefix("policies/").removesuffix(".toml")
    hint = f'For the shipped policy, write "{stem}".' if stem in known else unknown("policy", text, known)
    raise PolicyError(f"there is no policy file {folder / text}. {hint[0].upper()}{hint[1:]}")


def _gather(path: Path, chain: tuple[Path, ...], files: dict[Path, _File]) -> _File:
    """Add `path` to `files`, after everything that it extends."""
    identity = path.resolve()
    if identity in files:
        return files[identity]
    if len(chain) + len(files) > MAX_FILES:
        raise PolicyError(f"{chain[0]}: extends more than {MAX_FILES} files. Merge some of them.")
    file = _read(path)
    chain = (*chain, path)
    for name in file.content.extends:
        where = f"{file.label}:{file.places.line(['extends'])} extends"
        try:
            parent = _locate(name, path.parent)
        except PolicyError as error:
            raise PolicyError(f"{where}: {error}") from None
        if parent.resolve() in [step.resolve() for step in chain]:
            cycle = " -> ".join(map(str, (*chain, parent)))
            raise PolicyError(f"{where}: the files form a cycle, {cycle}. Remove one link.")
        _gather(parent, chain, files)
    files[identity] = file
    return file


def _read(path: Path) -> _File:
    label = f"policies/{path.name}" if path.parent == package_data("policies") else str(path)
    try:
        table, text = read_toml(path)
    except NumericsError as error:
        raise PolicyError(str(error)) from None
    places = Places(text)
    top = {fold_key(key): value for key, value in table.items()}
    if not table:
        raise PolicyError(f"{label}: the file is empty. Write a starting point with `numerics policy init`.")
    if top.get("schema", SCHEMA) != SCHEMA:
        raise PolicyError(
            f"{label}:{places.line(['schema'])}: schema {top['schema']!r} is not one that this release "
            f"reads. Write schema = {SCHEMA}, or upgrade torch-numerics."
        )
    if isinstance(top.get("rule"), list) and len(top["rule"]) > MAX_RULES:
        raise PolicyError(f"{label}: more than {MAX_RULES:,} rules. List several ops or modules in one rule.")
    try:
        return _File(label, PolicyFile.model_validate(table, context=[]), places)
    except ValidationError as error:
        details = error.errors()
        lines = [f"{label}:{places.line(d['loc'])} {_problem(d)}" for d in details[:PROBLEMS_SHOWN]]
        if len(details) > PROBLEMS_SHOWN:
            lines.append("and more. Mend these first.")
        raise PolicyError("\n".join(lines)) from None


def _problem(detail: ErrorDetails) -> str:
    place, kind = detail["loc"], detail["type"]
    key = next((part for part in reversed(place) if isinstance(part, str) and part != "[key]"), "")
    if kind == "extra_forbidden":
        table = next((TABLES[part] for part in reversed(place[:-1]) if part in TABLES), PolicyFile)
        text = unknown("key", key, table.accepted_keys())
    elif kind == "value_error":
        text = str(detail["ctx"]["error"])
    elif kind == "missing":
        text = f'"{key}" is missing. Add it' + (
            f" as the first line: schema = {SCHEMA}" if key == "schema" else "."
        )
    elif kind == "tuple_type":
        text = f"write each entry under a header with two brackets, [[{'.'.join(map(str, place))}]]."
    elif kind in ("model_type", "dict_type"):
        text = f"{'.'.join(map(str, place))} must be a table, and is {detail['input']!r:.60}."
    else:
        text = f"{key} = {detail['input']!r:.60}: {detail['msg'].replace('Input', 'the value')}."
    return f"{describe(place)}: {text}"
