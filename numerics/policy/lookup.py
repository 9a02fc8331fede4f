"""A loaded policy, and the questions that it answers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numerics._support.formats.floats import HALVES, float_name
from numerics.policy.catalog.lint_rules import DEFAULT_SEVERITIES
from numerics.policy.ops import PRODUCTS, lineage, op_class, op_name
from numerics.policy.rules import Decision, Origin, Rule, Site
from numerics.policy.schema import OVERRIDES
from numerics.policy.suppressions import Suppression
from numerics.policy.waivers import Waiver

Decisions = Mapping[str, Decision[Any]]
_UNSET: Decision[Any] = Decision(None)
_PRESUMED_FACTORS = 4.0, 3.0
"""The `output_factor` and `sum_factor` that the default policy gives to sums."""


@dataclass(frozen=True)
class Tolerance:
    """How an op's allowed error is found.

    `kind` is `override` where a rule gives `atol`, `rtol` or `ulp`, `derived` where it follows from
    the op's class and data, and `unclassified` where there is nothing to derive it from.
    """

    kind: str
    op_class: str | None
    accumulate: Decision[str | None]
    origin: Origin | None = None
    tf32: bool = False
    output_factor: float = 0.0
    sum_factor: float = 0.0
    atol: float = 0.0
    rtol: float = 0.0
    ulp: float = 0.0
    block: int = 1
    """How many products a 16-bit accumulator takes in for each rounding."""

    def with_wide_sums(self) -> "Tolerance":
        """Without the room that it gives to 16-bit sums in blocks."""
        return replace(self, accumulate=Decision("float32"), block=1) if self.block > 1 else self

    @property
    def may_truncate(self) -> bool:
        """Whether a rule allows more than one rounding, and so decides alone if a cut result will do."""
        return bool(self.atol or self.rtol or self.ulp)

    def __str__(self) -> str:
        if self.kind == "unclassified":
            return "none: the op has no class. Give it one with treat_as, or set atol, rtol or ulp"
        if self.kind == "override":
            text = f"atol {self.atol:g} + rtol {self.rtol:g} * |truth| + {self.ulp:g} ulp"
        elif not self.output_factor and not self.sum_factor:
            text = f"none beyond rounding (class {self.op_class})"
        else:
            inner = f"u({self.accumulate.value})" if self.accumulate.value else "u(compute)"
            terms = f"n / {self.block}" if self.block > 1 else "n"
            scale = "conditioning" if self.op_class == "pointwise" else f"sqrt({terms}) * magnitude"
            text = (
                f"{self.output_factor:g} * u(output) * |truth| + {self.sum_factor:g} * {inner} * {scale}"
                f"{' + TF32 input rounding' if self.tf32 else ''} (class {self.op_class})"
            )
        return f"{text}, from {self.origin}" if self.origin else text


@dataclass(frozen=True)
class Policy:
    """The rules of a file and of every file that it extends. Get one from `load_policy`."""

    name: str
    description: str
    path: Path
    files: tuple[str, ...]
    """Lowest precedence first."""
    rules: tuple[Rule, ...] = field(repr=False)
    tables: Decisions = field(repr=False)
    """Settings outside rules, by dotted key, such as `gate.float16.cosine`."""
    suppressions: tuple[Suppression, ...] = field(default=(), repr=False)
    """Those of every file, lowest precedence first."""
    waivers: tuple[Waiver, ...] = field(default=(), repr=False)
    _decided: dict[tuple[str, Site], Decisions] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def accumulation(
        self, op: object, dtype: object, *, backend: str | None = None, module: str | None = None
    ) -> Decision[str | None]:
        """The narrowest format that `op` may accumulate `dtype` in, and the rule that says so."""
        return self.setting("require", "accumulate", Site(op_name(op), float_name(dtype), backend, module))

    def tolerance(
        self, op: object, dtype: object, *, backend: str | None = None, module: str | None = None
    ) -> Tolerance:
        """The error that `op` may make in `dtype`, and the rule that says so."""
        return self.tolerance_at(Site(op_name(op), float_name(dtype), backend, module))

    def rules_naming(self, backend: str) -> tuple[Origin, ...]:
        """The rules that single this backend out. Two backends with the same ones are treated alike."""
        named = (rule for rule in self.rules if "backend" in rule.selectors and rule.role != "model")
        return tuple(rule.origin for rule in named if rule.selects_backend(backend))

    def as_built(self) -> "Policy":
        """Without the `apply` rules, for a file that is judged as it is."""
        return replace(self, rules=tuple(rule for rule in self.rules if rule.role != "apply"))

    def tolerance_at(self, site: Site) -> Tolerance:
        decided = self.decide("require", site)
        kind, accumulate = self.class_of(site.op), decided.get("accumulate", _UNSET)
        limits = [key for key in (*OVERRIDES, "output_factor", "sum_factor") if key in decided]
        if limits and limits[0] in OVERRIDES:
            values = {key: decided[key].value for key in limits if key in OVERRIDES}
            return Tolerance("override", kind, accumulate, decided[limits[0]].origin, **values)
        if kind is None:
            return Tolerance("unclassified", None, accumulate)
        origin = next((decision.origin for key, decision in decided.items() if key in limits), None)
        tf32 = bool(decided.get("tf32", _UNSET).value) and site.dtype == "float32"
        settings = {key: decided[key].value for key in limits}
        if "block" in decided and kind in (*PRODUCTS, "composite") and accumulate.value in HALVES:
            settings["block"] = decided["block"].value
        return Tolerance("derived", kind, accumulate, origin, tf32, **settings)

    def presumed_at(self, site: Site) -> Tolerance:
        """As `tolerance_at`, but an op with no class is presumed to be a few steps around a sum."""
        tolerance = self.tolerance_at(site)
        if tolerance.kind != "unclassified":
            return tolerance
        return Tolerance("derived", "composite", tolerance.accumulate, None, False, *_PRESUMED_FACTORS)

    def class_of(self, op: str) -> str | None:
        """The class that a `treat_as` rule gives `op`, or else its own."""
        for rule in self._reclassing:
            if set(lineage(op)) & set(rule.selectors["op"]):
                return str(rule.settings["treat_as"])
        return op_class(op)

    def setting(self, role: str, key: str, site: Site) -> Decision[Any]:
        return self.decide(role, site).get(key, _UNSET)

    @cached_property
    def _index(self) -> dict[tuple[str, str | None], list[tuple[int, Rule]]]:
        """Rules by role, and by module or node where they name exact places. A fix may hold thousands."""
        index: dict[tuple[str, str | None], list[tuple[int, Rule]]] = {}
        for place, rule in enumerate(self.rules):
            is_own = "occurrence" in rule.selectors or rule.selectors.get("children") == (False,)
            names = rule.selectors.get("module" if is_own else "node")
            is_exact = "occurrence" in rule.selectors or (names and not set("*?[") & set("".join(names)))
            for name in set(names or ()) if is_exact else [None]:
                index.setdefault((rule.role, name), []).append((place, rule))
        return index

    @cached_property
    def _reclassing(self) -> list[Rule]:
        return [rule for rule in reversed(self.rules) if "treat_as" in rule.settings]

    def matching(self, role: str, site: Site) -> list[Rule]:
        """The rules of one role that select `site`, strongest first."""
        kind = self.class_of(site.op)
        ranked = [
            (rank, index, rule)
            for name in {None, site.module or "", site.node}
            for index, rule in self._index.get((role, name), ())
            if (rank := rule.rank(site, kind)) is not None
        ]
        return [rule for _, _, rule in sorted(ranked, key=lambda entry: entry[:2], reverse=True)]

    def decide(self, role: str, site: Site) -> Decisions:
        """Each setting from the strongest rule that has it, strongest first."""
        if (role, site) not in self._decided:
            decided: dict[str, Decision[Any]] = {}
            for rule in self.matching(role, site):
                # One rule's atol, rtol and ulp act together, and a stronger factor displaces them too.
                limited = decided.keys() & {*OVERRIDES, "output_factor", "sum_factor"}
                for key, value in rule.settings.items():
                    if not (limited and key in OVERRIDES):
                        decided.setdefault(key, Decision(value, rule.origin))
            self._decided[role, site] = decided
        return self._decided[role, site]

    def severity(self, rule: str) -> Decision[str]:
        """`error`, `warning`, `note` or `off` for a lint rule. Its origin is None for the rule's default."""
        return self.tables.get(f"lint.severity.{rule}") or Decision(DEFAULT_SEVERITIES.get(rule, "error"))

    def suppressing(
        self,
        rule: str,
        *,
        op: str | None = None,
        module: str | None = None,
        files: Iterable[str | None] = (),
        backend: str | None = None,
    ) -> list[Suppression]:
        """Every suppression that covers a lint finding, strongest first."""
        paths = tuple(files)
        return [
            suppression
            for suppression in self.suppressions[::-1]
            if suppression.covers(rule, op, module, paths, backend)
        ]

    def choices(self) -> list[str]:
        """The names of what the policy's device may choose to do."""
        return list(dict.fromkeys(name for rule in self.rules for name in rule.selectors.get("choice", ())))

    def tried_choices(self) -> list[str]:
        """The choices that count even where nobody names them."""
        withheld = self.tables.get("device.only_when_named", _UNSET).value or ()
        return [name for name in self.choices() if name not in withheld]

    @property
    def is_given_onnx(self) -> bool:
        """Whether a model reaches its device as it reaches TensorRT, through ONNX."""
        return bool(self.tables.get("device.given_onnx", _UNSET).value)

    def has(self, role: str) -> bool:
        return any(rule.role == role for rule in self.rules)
