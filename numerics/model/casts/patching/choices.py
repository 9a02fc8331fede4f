"""What the rules say of one call of a function. Dynamo takes the answers for constants."""

import functools
import inspect
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from numerics._support.torch_internals.dynamo import constant_for_dynamo
from numerics.model.casts.patching.functions import kind_of, named_ops, writes
from numerics.model.casts.patching.reading import read_function
from numerics.policy.lookup import Policy
from numerics.policy.ops import lineage
from numerics.policy.rules import Origin, Rule, Site

_INDEXING = "__getitem__", "__setitem__"


def as_text(rules: Iterable[Rule]) -> str:
    """The rules as a string, which can be pickled and guarded on. A function does not tell its overload."""

    def selectors(rule: Rule) -> dict[str, Any]:
        ops = {"op": [name for op in rule.selectors.get("op", ()) for name in _called_as(op)]}
        chosen = {**rule.selectors, **(ops if ops["op"] else {})}
        return {key: value for key, value in chosen.items() if key != "backend"}

    return json.dumps([(rule.role, selectors(rule), dict(rule.settings), rule.layer) for rule in rules])


def _called_as(op: str) -> tuple[str, ...]:
    """The op, and the function behind it where a traced graph has only an inner form of that."""
    packet = ".".join(op.split(".")[:2])
    return (packet, lineage(op)[-1]) if packet.startswith(("aten._", "aten.native_")) else (packet,)


@functools.lru_cache(maxsize=64)
def as_policy(text: str) -> Policy:
    """The line of each rule's origin is its place in the list."""
    rules = (
        Rule(
            role, {key: tuple(value) for key, value in chosen.items()}, settings, Origin("", place, ""), layer
        )
        for place, (role, chosen, settings, layer) in enumerate(json.loads(text))
    )
    return Policy("", "", Path(), (), tuple(rules), {})


@functools.cache
def _described(home: str, name: str) -> tuple[str, bool, bool, tuple[str, ...]]:
    if home.startswith("torch._ops"):
        library, name = home.removeprefix("torch._ops."), name.partition(".")[0]
        if library != "aten":
            return "other", False, True, (f"{library}.{name}",)
    if ops := named_ops(name):
        return kind_of(ops[0]), writes(name), name not in _INDEXING, ops
    function = getattr(Tensor if home == "torch._tensor" else sys.modules.get(home), name, None)
    if not inspect.isfunction(function) or name.startswith("__"):
        return "", False, True, ()
    kinds = {op: kind_of(op) for op in sorted(read_function(function).ops)}
    kind = "product" if "product" in kinds.values() else "other" if kinds else ""
    return kind, False, False, tuple(kinds)


@constant_for_dynamo
def described(home: str, name: str) -> tuple[str, bool, bool, tuple[str, ...]]:
    """A function's kind, whether it works in place, whether it runs each op just once, and the ops."""
    return _described(home, name)


@functools.lru_cache(maxsize=1 << 16)
def _chosen(
    text: str, module: str, op: str, dtype: str, first: int, is_sure: bool
) -> tuple[str, tuple[int, ...]]:
    policy = as_policy(text)
    named = {
        value for rule in policy.rules for value in rule.selectors.get("occurrence", ()) if value > first
    }
    sites = [Site(op, dtype, None, module, number) for number in (first, *sorted(() if is_sure else named))]
    computes = (policy.setting("apply", "compute", site).value for site in sites)
    places = {rule.origin.line for site in sites for rule in policy.matching("apply", site)}
    return next(filter(None, computes), ""), tuple(places)


@constant_for_dynamo
def chosen(
    text: str, module: str, op: str, dtype: str, first: int, is_sure: bool
) -> tuple[str, tuple[int, ...]]:
    """The dtype to compute in, if any, and the rules that match.

    Unless `is_sure`, it may be any occurrence of the op from the `first` on, and a rule for one will do.
    """
    return _chosen(text, module, op, dtype, first, is_sure)
