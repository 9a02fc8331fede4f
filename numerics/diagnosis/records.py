"""The frozen records of a diagnosis."""

from dataclasses import dataclass, field, replace

from numerics.reference.judge.records import Result

PATCH, APPLY_POLICY, FILE, BY_HAND = "patch", "apply_policy", "file", "hand"
"""The ways in which a fix is deployed."""


@dataclass(frozen=True)
class Culprit:
    """An op at which error enters, and why."""

    op: str
    module: str
    file: str | None
    line: int | None
    cause: str
    confirmed: bool
    """Whether mending it on the real backend was seen to lower the output's error."""
    evidence: str
    node: str
    """Its name in the graph: the ONNX node's, for a file."""
    effect: float | None = None
    """The output's relative L2 with this fault left in and every other one mended."""
    op_type: str | None = None
    """The type of the ONNX node."""
    backward: str | None = field(default=None, kw_only=True)
    """For an op of a backward, autograd's name for that. The module and line are the forward op's."""
    counterpart: str | None = field(default=None, kw_only=True)
    """Where two implementations part, the target's module that this one was held against."""
    call: int | None = field(default=None, kw_only=True)
    """Which call of `module` went wrong first, from 0."""
    kernel: str | None = field(default=None, kw_only=True)
    """The kernel of TensorRT for RTX that holds the ONNX node."""
    fused_with: tuple[str, ...] = field(default=(), kw_only=True)
    """The other nodes of that kernel."""


@dataclass(frozen=True)
class FixedOp:
    """An op that a fix changes."""

    op: str
    module: str
    file: str | None
    line: int | None
    action: str
    """The dtype that it is kept in, `eager`, or `float` for one that is not to be quantised."""
    node: str | None = None
    """The name of the ONNX node, whose type is then `op`."""


@dataclass(frozen=True)
class FixCost:
    """The shares that a fix keeps wide."""

    weights: float
    multiplications: float
    """Of those in matrix products, convolutions and attention."""


@dataclass(frozen=True)
class NearLimit:
    """An op that is kept wide as a precaution."""

    op: str
    module: str
    file: str | None
    line: int | None
    largest: float
    limit: float


@dataclass(frozen=True)
class HeldOut:
    """How a fix did on the samples that were kept out of its search, before any that failed joined it."""

    samples: int
    passed: int
    relative_l2: float
    """The worst."""


@dataclass(frozen=True)
class AsPatched:
    """`patch` with the fix, run in eager PyTorch on the diagnosed sample."""

    adequate: bool
    relative_l2: float
    size: float
    """The bytes of its weights, as a share of the uncast model's."""


@dataclass(frozen=True)
class Fix:
    """The smallest change that was found, and how the model does with it."""

    ops: tuple[FixedOp, ...]
    modules: tuple[str, ...]
    """Modules whose own code is captured in the wider dtype, because it branches on the dtype."""
    verified: bool
    minimal: bool
    """Whether each rule, precautions aside, was seen to be needed. False where the trials ran out."""
    after: Result
    policy: str
    """The text of a policy file."""
    nodes_to_exclude: tuple[str, ...] = ()
    """The kept nodes of an ONNX file, as the regular expressions that ModelOpt's AutoCast takes."""
    skip: tuple[str, ...] = ()
    """The modules that a torch quantiser should leave out."""
    cost: FixCost | None = None
    near_limit: tuple[NearLimit, ...] = ()
    samples: int = 0
    """How many it was checked on, a target's built-in inputs included."""
    held_out: HeldOut | None = None
    patched: AsPatched | None = None
    source_change: str | None = None
    """A unified diff that does the same in the user's source, and was seen to meet the gate."""
    deployed_by: str | None = None
    """How a verified fix is deployed: `patch`, `apply_policy`, `file`, or by `hand` in the source."""


@dataclass(frozen=True)
class TokenChange:
    """The first token that differs from the truth's."""

    step: int
    row: int
    actual: int | None
    """None where the scores are NaN."""
    expected: int


@dataclass(frozen=True)
class Drift:
    """The relative L2 error at each step of a loop, or at each token."""

    errors: tuple[float, ...]
    first_token: TokenChange | None = None
    has_tokens: bool = False


@dataclass(frozen=True)
class Progression:
    """The error at each step, before and after the fix."""

    of: str
    """What a step is."""
    before: Drift
    after: Drift | None = None
    """With the fix."""


@dataclass(frozen=True)
class Step:
    """One op along the graph. Errors are relative L2."""

    node: str
    op: str
    module: str
    dtype: str
    error: float
    """Against the same graph in float64: what the op inherits, amplifies and makes."""
    local_error: float
    """Against float64 on the backend's own inputs: what the op makes."""
    largest: float
    smallest: float
    """The smallest magnitude that is not zero. Both are those of the float64 values."""
    counterpart: str | None = field(default=None, kw_only=True)
    """For a value of another implementation, the target's module that has it too."""
    target_error: float | None = field(default=None, kw_only=True)
    """The error that the target has there, if each of its ops rounds to the same dtype."""


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` found. `verdict` and `results` are those of `compare`, before any fix."""

    case: str
    policy: str
    seed: int
    verdict: str
    results: tuple[Result, ...]
    culprits: tuple[Culprit, ...] = ()
    fix: Fix | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()
    repro: str | None = None
    """The script that was written, and seen to show the fault."""
    no_repro: str | None = field(default=None, kw_only=True)
    """Why none was, though one was asked for."""
    stage: str | None = None
    """Where only `torch.compile` of the user's own code is wrong, the stage that brings the fault in."""
    avoided_by: str | None = None
    """The same runtime with settings under which every call passes, written as `--backend` takes it."""
    written: tuple[str, ...] = ()
    """The files of the fix."""
    no_fix_file: str | None = field(default=None, kw_only=True)
    """Why the fix that was asked for as a file could not be written."""
    loss_scale: float | None = field(default=None, kw_only=True)
    """Where gradients underflow, a factor for the loss under which they were seen to pass."""
    progression: Progression | None = None
    interrupted: bool = False
    """Whether it was stopped, and holds only what had been found."""

    def noting(self, *notes: str) -> "Diagnosis":
        return replace(self, notes=(*self.notes, *notes))
