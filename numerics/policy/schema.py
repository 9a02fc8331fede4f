"""What a policy file may contain."""

import functools
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from numerics._support.errors import NumericsError, nearest, unknown
from numerics._support.files import package_data
from numerics._support.formats.floats import float_name
from numerics._support.formats.quantised import gate_name
from numerics.policy import arithmetic
from numerics.policy.arithmetic import Arithmetic
from numerics.policy.catalog.backends import BUILT_IN, ENTRY_POINTS, ON_CUDA, PREFIXED
from numerics.policy.catalog.lint_rules import SEVERITIES, lint_rule_name
from numerics.policy.ops import CLASSES, op_name
from numerics.policy.suppressions import file_pattern, op_pattern

SCHEMA = 1
MAX_TEXT = 4096
PROBLEMS_SHOWN = 10

_BY_PLACE = ("module", "children", "occurrence", "node")
SELECTORS = ("class", "op", "op_type", "dtype", "backend", *_BY_PLACE, "when", "choice")
OVERRIDES = ("atol", "rtol", "ulp")
SETTINGS = {
    "require": ("accumulate", "widest", "tf32", *OVERRIDES, "output_factor", "sum_factor", "treat_as"),
    "model": (*Arithmetic.__dataclass_fields__, "evidence", "source"),
    "apply": ("compute", "eager"),
}
"""The settings that a rule of each role may hold."""


def shipped_policies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(package_data("policies").glob("*.toml"))}


def _spelled(read: Callable[[str], str]) -> BeforeValidator:
    def validate(value: object, validation: ValidationInfo) -> str:
        if not isinstance(value, str):
            raise ValueError(f"expected text in quotes, found {value!r:.60}.")
        if len(value) > MAX_TEXT:
            raise ValueError(f"{value!r:.40}... is longer than {MAX_TEXT:,} characters. Shorten it.")
        slips = [] if validation.context is None else validation.context
        if len(slips) > PROBLEMS_SHOWN:  # The file is refused already, and each "did you mean" is slow.
            return value
        try:
            return read(value)
        except NumericsError as error:
            slips.append(value)
            raise ValueError(str(error)) from None

    return BeforeValidator(validate)


def _choice(what: str, *choices: str) -> BeforeValidator:
    def read(value: str) -> str:
        word = value.strip().lower().replace("-", "_")
        if word not in choices:
            raise NumericsError(unknown(what, value, choices))
        return word

    return _spelled(read)


@functools.cache
def _registered_backends() -> set[str]:
    return entry_points(group=ENTRY_POINTS).names


def _backend(value: str) -> str:
    """Any name may be another package's backend, but a slip in one of ours would silently select nothing."""
    name = value.strip()
    if name.lower().endswith(ON_CUDA):
        return _backend(name[: -len(ON_CUDA)]) + ON_CUDA
    kind, colon, rest = name.partition(":")
    if colon and kind.strip().lower() in PREFIXED:
        rest = rest.strip()
        return f"{kind.strip().lower()}:{rest.lower() if rest.lower() in shipped_policies() else rest}"
    if colon or "*" in name or name in _registered_backends():
        return name
    if name.lower() not in BUILT_IN and nearest(name, BUILT_IN):
        raise NumericsError(unknown("backend", name, BUILT_IN))
    return name.lower() if name.lower() in BUILT_IN else name


def _word(value: str) -> str:
    return value.strip().lower().replace("_", "-")


def _accumulator(value: str) -> str:
    return "input" if value.strip().lower() == "input" else float_name(value)


def _once_each(read: Callable[[str], str]) -> WrapValidator:
    """Refuse a table in which two keys are spellings of one name, since one would silently win."""

    def validate(table: Any, handler: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        checked = handler(table)
        if len(checked) < len(table):
            names = [read(key) for key in table]
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f'"{twice}" is given twice, in two spellings. Remove one.')
        return checked

    return WrapValidator(validate)


def _listed(value: object) -> object:
    if value == []:
        raise ValueError("an empty list selects nothing. Name a value or remove the key.")
    return value if isinstance(value, list) else [value]


Many = BeforeValidator(_listed)
AnyNumber = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Dtype = Annotated[str, _spelled(float_name)]
GateName = Annotated[str, _spelled(gate_name)]
OpClass = Annotated[str, _choice("op class", *CLASSES)]
LintRule = Annotated[str, _spelled(lint_rule_name)]
_OPS: TypeAdapter[Any] = TypeAdapter(Annotated[tuple[Annotated[str, _spelled(op_name)], ...], AnyNumber])
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
Flag = Annotated[bool, Field(strict=True)]
Count = Annotated[int, Field(ge=0, strict=True)]
Size = Annotated[int, Field(ge=1, le=2**30, strict=True)]


class Table(BaseModel):
    """A TOML table whose keys may come in any letter case, with `-` for `_`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        folded = {fold_key(key): value for key, value in table.items()}
        if len(folded) < len(table):
            raise ValueError("one key is given twice, in two spellings. Remove one.")
        return folded

    @classmethod
    def accepted_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    def given(self) -> dict[str, Any]:
        """The keys that the file sets, with their values."""
        return self.model_dump(by_alias=True, exclude_unset=True)


def fold_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


class RuleTable(Table):
    """A `[[rule]]`."""

    name: str | None = None
    reason: str | None = None
    role: Annotated[str, _choice("role", *SETTINGS)] = "require"

    op_class: Annotated[tuple[OpClass, ...], Many] = Field((), alias="class")
    op: Annotated[tuple[Annotated[str, _spelled(op_name)], ...], Many] = ()
    dtype: Annotated[tuple[Dtype, ...], Many] = ()
    backend: Annotated[tuple[Annotated[str, _spelled(_backend)], ...], Many] = ()
    module: Annotated[tuple[Annotated[str, _spelled(str.strip)], ...], Many] = ()
    children: Annotated[tuple[Flag], Many] = (True,)
    occurrence: Annotated[tuple[Count, ...], Many] = ()
    node: Annotated[tuple[Annotated[str, _spelled(str)], ...], Many] = ()
    op_type: Annotated[tuple[Annotated[str, _spelled(str.strip)], ...], Many] = ()

    when: Annotated[tuple[Annotated[str, _choice("condition", *arithmetic.CONDITIONS)], ...], Many] = ()
    choice: Annotated[tuple[Annotated[str, Field(pattern=r"^[a-z0-9-]+$"), _spelled(_word)]], Many] = ("",)

    accumulate: Annotated[str, _spelled(_accumulator)] | None = None
    widest: Dtype | None = None
    tf32: Flag | None = None
    atol: Amount | None = None
    rtol: Amount | None = None
    ulp: Amount | None = None
    output_factor: Amount | None = None
    sum_factor: Amount | None = None
    treat_as: OpClass | None = None

    order: Annotated[str, _choice("order", *arithmetic.ORDERS)] | None = None
    block: Size | None = None
    run: Size | None = None
    variance: Annotated[str, _choice("variance algorithm", *arithmetic.VARIANCES)] | None = None
    tf32_rounding: Annotated[str, _choice("rounding", "nearest", "nearest_away", "truncate")] | None = None
    tensor_cores: Flag | None = None
    rounds: Annotated[
        tuple[Annotated[str, _choice("rounding point", *arithmetic.ROUNDINGS)], ...], AnyNumber
    ] = ()
    divide: Annotated[str, _choice("division", "true", "reciprocal")] | None = None
    function_ulp: Amount | None = None
    float_to_int: Annotated[str, _choice("cast behaviour", *arithmetic.CASTS)] | None = None
    nan_keeps_sign: Flag | None = None
    modelled: Flag | None = None
    orders_zeros: Flag | None = None
    ties: Annotated[str, _choice("tie rule", *arithmetic.TIES)] | None = None
    saved_statistics: Dtype | None = None
    narrow_to: Dtype | None = None
    evidence: Annotated[str, _choice("evidence", *arithmetic.EVIDENCE)] = "assumed"
    source: str | None = None

    compute: Dtype | None = None
    eager: Flag | None = None

    def settings(self) -> dict[str, Any]:
        every = {key for keys in SETTINGS.values() for key in keys}
        settings = {key: value for key, value in self.given().items() if key in every}
        return settings | {"evidence": self.evidence} if self.role == "model" else settings

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        settings, allowed = self.settings(), SETTINGS[self.role]
        for key in settings:
            if key not in allowed:
                roles = " or ".join(f'"{role}"' for role, keys in SETTINGS.items() if key in keys)
                raise ValueError(f'"{key}" has no meaning in a {self.role} rule. Set role = {roles}.')
        if self.role != "model" and (self.accumulate == "input" or self.given().keys() & {"when", "choice"}):
            raise ValueError(
                '"when", "choice" and accumulate = "input" describe a device. Set role = "model".'
            )
        if not settings:
            raise ValueError(f"the rule sets nothing. Add one of: {', '.join(allowed)}.")
        if self.treat_as and (not self.op or set(self.given()) & set(SELECTORS) != {"op"}):
            raise ValueError('"treat_as" gives an op a class everywhere. Select by "op" alone.')
        if self.occurrence and not (self.op and self.module):
            raise ValueError('"occurrence" counts one op in one module. Add "op" and "module".')
        if "children" in self.given() and not self.module:
            raise ValueError('"children" says how far "module" reaches. Add "module".')
        return self


class GateTable(Table):
    """A `[gate.DTYPE]`."""

    relative_l2: Amount | None = None
    cosine: Annotated[float, Field(ge=-1, le=1, strict=True)] | None = None


class ConformanceTable(Table):
    """The `[conformance]` table."""

    factor: Annotated[Amount, Field(gt=0)] | None = None
    floor_ulp: Amount | None = None
    strict_nans: Flag | None = None


class DeviceTable(Table):
    """The `[device]` table."""

    gpu: Annotated[str, _spelled(arithmetic.gpu_name)] | None = None
    given_onnx: Flag | None = None
    only_when_named: Annotated[tuple[Annotated[str, _spelled(_word)], ...], AnyNumber] = ()


def _flag_or_ops(value: Any, handler: Callable[[Any], Any], validation: ValidationInfo) -> Any:
    return value if isinstance(value, bool) else _OPS.validate_python(value, context=validation.context)


class CoverageTable(Table):
    """The `[coverage]` table."""

    max_segments: Count | None = None
    forbid_fallback: Annotated[Any, WrapValidator(_flag_or_ops)] = None
    """True for every op, or the ops that must not fall back."""


class ShapesTable(Table):
    """The `[shapes]` table."""

    max_recompiles: Count | None = None


class SuppressTable(Table):
    """A `[[lint.suppress]]`."""

    rule: Annotated[tuple[LintRule, ...], Many] = ()
    op: Annotated[tuple[Annotated[str, _spelled(op_pattern)], ...], Many] = ()
    module: Annotated[tuple[Annotated[str, _spelled(str.strip)], ...], Many] = ()
    file: Annotated[tuple[Annotated[str, _spelled(file_pattern)], ...], Many] = ()
    backend: Annotated[tuple[Annotated[str, _spelled(_backend)], ...], Many] = ()
    reason: Annotated[str, _spelled(str.strip)] = ""

    def selectors(self) -> dict[str, tuple[str, ...]]:
        return {key: value for key, value in self.given().items() if key != "reason"}

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if not self.reason:
            raise ValueError('a suppression needs a reason. Add reason = "why the finding is harmless".')
        if not self.selectors().keys() - {"backend"}:
            raise ValueError('this would suppress every finding. Add "rule", "op", "module" or "file".')
        return self


class LintTable(Table):
    """The `[lint]` table."""

    severity: Annotated[
        dict[LintRule, Annotated[str, _choice("severity", *SEVERITIES)]], _once_each(lint_rule_name)
    ] = Field(default_factory=dict)
    suppress: tuple[SuppressTable, ...] = ()


class WaiverTable(Table):
    """A `[[waiver]]`."""

    item: Annotated[tuple[Annotated[str, _spelled(str.strip)], ...], Many]
    backend: Annotated[tuple[Annotated[str, _spelled(str.strip)], ...], Many] = ()
    reason: Annotated[str, _spelled(str.strip)] = ""

    @model_validator(mode="after")
    def _has_a_reason(self) -> Self:
        if not self.reason:
            raise ValueError('a waiver needs a reason. Add reason = "why this need not be checked".')
        return self


class PolicyFile(Table):
    """A whole policy file."""

    version: Count = Field(alias="schema")
    description: str = ""
    extends: Annotated[tuple[Annotated[str, _spelled(str.strip)], ...], AnyNumber] = ()
    gate: Annotated[dict[GateName, GateTable], _once_each(gate_name)] = Field(default_factory=dict)
    conformance: ConformanceTable = ConformanceTable()
    device: DeviceTable = DeviceTable()
    coverage: CoverageTable = CoverageTable()
    shapes: ShapesTable = ShapesTable()
    lint: LintTable = LintTable()
    rule: tuple[RuleTable, ...] = ()
    waiver: tuple[WaiverTable, ...] = ()

    def tables(self) -> dict[str, dict[str, Any]]:
        """What the file sets outside rules and suppressions, by the dotted name of its table."""
        tables = {
            **{f"gate.{dtype}": gate for dtype, gate in self.gate.items()},
            "conformance": self.conformance,
            "device": self.device,
            "coverage": self.coverage,
            "shapes": self.shapes,
        }
        return {name: table.given() for name, table in tables.items()} | {"lint.severity": self.lint.severity}


TABLES: dict[str, type[Table]] = {
    "rule": RuleTable,
    "gate": GateTable,
    "conformance": ConformanceTable,
    "device": DeviceTable,
    "coverage": CoverageTable,
    "shapes": ShapesTable,
    "lint": LintTable,
    "suppress": SuppressTable,
    "waiver": WaiverTable,
}
