"""`lint`: graphs against a policy, without running them. torch is imported only for a PyTorch model."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numerics._support.errors import NumericsError, TargetError
from numerics._support.formats.floats import float_name
from numerics._support.settings import load_settings
from numerics._support.time_limits import stage, time_limit
from numerics.linting.baseline import AcceptedFindings, Fingerprints, read_baseline
from numerics.linting.destinations import Destination, destinations
from numerics.linting.findings import Found, brought_in, run_rules, suppressions_of
from numerics.linting.records import (
    ERROR,
    LOWERING,
    MODEL,
    WARNING,
    Finding,
    Linted,
    LintReport,
    Unchecked,
    UnusedSuppression,
)
from numerics.linting.saved_graphs import check_present, is_saved_graph, read_saved, without_collector
from numerics.linting.scope import Scope
from numerics.linting.view import Graph
from numerics.policy.catalog.lint_rules import SEVERITIES
from numerics.policy.load import PolicyLike, load_policy
from numerics.policy.suppressions import Suppression

if TYPE_CHECKING:
    from numerics.model.target import Target
    from numerics.model.watching.components import WatchedProgram


def lint(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: Any = None,
    dtype: object = None,
    policy: PolicyLike = None,
    baseline: str | os.PathLike[str] | None = None,
    case: str | None = None,
    modules: Iterable[str] | str | None = None,
    seed: int | None = None,
    timeout: float | None = None,
) -> LintReport:
    """Hold the graph of `model(*args, **kwargs)` against a policy.

    `model` is a module, a function, an exported program, a TorchScript module or graph, or any target of the
    command, such as the path of an ONNX file. With `backend`, one or a list, what the backend lowers the
    model to is linted too. `dtype` casts a copy of the model first. The findings in the file `baseline`
    do not count. `modules` chooses among a program's components.
    What is left out comes from `[tool.numerics]`.

    Bad input raises `NumericsError`. The report is true only for a pass.
    """
    linter = Linter(backend, dtype, policy, seed, timeout, None if baseline is None else Path(baseline))
    names = [modules] if isinstance(modules, str) else list(modules or ())
    if isinstance(model, str | os.PathLike):
        linter.add_targets([os.fspath(model)], None, names)
    else:
        from numerics.linting.model_graphs import call_of
        from numerics.model.target import case_name

        linter.add(call_of(model, args, kwargs, linter.seed), case or case_name(model), names)
    return linter.report()


class Linter:
    """Collects the findings of several targets into one report."""

    def __init__(
        self,
        backends: Any,
        dtype: object,
        policy: PolicyLike,
        seed: int | None,
        timeout: float | None,
        baseline: Path | None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        settings = load_settings().given(seed, timeout)
        self.seed, self.timeout = settings.seed, settings.timeout
        self._asked_dtype = None if dtype is None else float_name(dtype)
        self.dtype = self._asked_dtype or (float_name(settings.dtype) if settings.dtype else None)
        self.policy = load_policy(policy)
        self.destinations = destinations(settings.backends if backends is None else backends, self.policy)
        self._baseline = read_baseline(baseline) if baseline else AcceptedFindings({})
        self._progress = progress
        self._targets: list[str] = []
        self._findings: list[Finding] = []
        self._graphs: list[Linted] = []
        self._unchecked: list[Unchecked] = []
        self._notes: list[str] = []
        self._used: set[Suppression] = set()
        self._fingerprints = Fingerprints()

    def add_targets(
        self, targets: Iterable[str], inputs: Path | None = None, modules: Sequence[str] = ()
    ) -> None:
        saved = {target: is_saved_graph(target) for target in targets}
        for target in (target for target, is_saved in saved.items() if is_saved):
            check_present(target)
            if modules:
                raise NumericsError(f"{target} is one graph, with no components. Leave out --module.")
        for target, is_saved in saved.items():
            if is_saved:
                with without_collector():
                    self._add_saved(target, inputs)
            else:
                self.add(self.load(target, inputs), target, modules)

    def load(self, target: str, inputs: Path | None) -> "Target | WatchedProgram":
        self._progress("importing torch")
        from numerics.comparison.targets import load_target

        if ":" not in target and not target.lower().endswith(".pt2"):
            raise NumericsError(
                f'"{target}" is not a target. Write one of: file.py:factory, package.module:factory, '
                "hf:NAME, run:SCRIPT.py, or a .pt2, .onnx, .mlir or TorchScript file."
            )
        if any(destination.facts.lowering for destination in self.destinations):
            from numerics.linting.lowering import warm_lowering

            warm_lowering()
        self._progress(f"loading {target}")
        with time_limit(self.timeout), stage(f"loading {target}"):
            return load_target(target, self.seed, inputs)

    def _add_saved(self, target: str, inputs: Path | None) -> None:
        self._progress(f"reading {target}")
        # A project's default dtype is for its models. A saved graph is cast only when that is asked for.
        graph = read_saved(Path(target), self._asked_dtype, inputs, self.timeout)
        found: list[Found] = []
        for destination in self.destinations:
            found += self._check(
                graph, target, destination, None if graph.reader != "torchscript" else MODEL
            )[1]
            if destination.facts.compiles and destination.facts.lowering != graph.reader:
                self._notes.append(
                    f"{target} was linted as it is saved, not as {destination.backend} lowers it."
                )
        self._keep(target, found, from_source=False)

    def add(self, call: "Target | WatchedProgram", target: str, modules: Sequence[str] = ()) -> None:
        """A model, or each graph of a program's components."""
        from numerics.comparison.targets import refuse_modules
        from numerics.model.program.state import contained
        from numerics.model.target import Target
        from numerics.model.watching.graphs import graphs_of

        if isinstance(call, Target):
            refuse_modules(modules, target)
            self._keep(target, self._found_in(call, target), from_source=not target.lower().endswith(".pt2"))
            return
        with contained(self.seed), time_limit(self.timeout):
            graphs = list(graphs_of(call, modules, self.dtype, self.seed))
        found: dict[str, list[Found]] = {}
        for component, graph in graphs:
            name = f"{target} ({component})" if component else target
            if isinstance(graph, str):
                self._unchecked.append(Unchecked(name, None, None, graph))
                continue
            try:
                found.setdefault(name, []).extend(self._found_in(graph, name))
            except TargetError as error:
                self._unchecked.append(Unchecked(name, None, None, str(error)))
        for name, own in found.items():
            self._keep(name, own, from_source=True)

    def _found_in(self, call: "Target", target: str) -> list[Found]:
        from numerics.linting.lowering import lowered
        from numerics.linting.model_graphs import ModelGraphs
        from numerics.model.capture.capture import CaptureError
        from numerics.model.program.state import contained

        model, found = ModelGraphs(call, self.dtype, self.policy, self.seed), list[Found]()
        lowerings: dict[object, Graph | str] = {}
        with contained(self.seed), time_limit(self.timeout):
            for destination in self.destinations:
                backend, form = destination.backend, destination.facts.lowering
                try:
                    self._progress(f"capturing {target}")
                    scope, own = self._check(model.graph(backend), target, destination, MODEL)
                    found += own
                    if model.rejection:
                        raise CaptureError(
                            "only the path of these inputs was linted, "
                            f"since torch.export failed: {model.rejection}"
                        )
                    program = model.program(backend) if form else None
                except CaptureError as error:
                    self._unchecked.append(Unchecked(target, backend, None, str(error)))
                    continue
                if program is None or form is None:
                    if destination.facts.compiles:
                        self._notes.append(f"there is no reader for what {backend} lowers a model to.")
                    continue
                self._progress(f"lowering {target} for {backend}")
                if (program, form) not in lowerings:
                    sample = program.feed(model.source.target.sample)
                    lowerings[program, form] = lowered(program, sample, form, self.seed, self.timeout)
                if isinstance(graph := lowerings[program, form], str):
                    self._unchecked.append(Unchecked(target, backend, None, f"the lowering failed: {graph}"))
                else:
                    self._graphs.append(Linted(target, form, backend, graph.op_count))
                    scope = Scope(graph, self.policy, destination, scope)
                    found += brought_in(run_rules(scope, target, LOWERING), own)
        return found

    def _check(
        self, graph: Graph, target: str, destination: Destination, author: str | None
    ) -> tuple[Scope, list[Found]]:
        self._graphs.append(Linted(target, graph.reader, None, graph.op_count))
        self._notes += (f"{target}: {note}" for note in graph.notes)
        scope = Scope(graph, self.policy, destination)
        return scope, run_rules(scope, target, author)

    def _keep(self, target: str, found: Sequence[Found], from_source: bool) -> None:
        """A fault of the graph itself is kept once, as the backend to which it matters most has it."""
        self._targets.append(target)
        kept: dict[object, tuple[Finding, str]] = {}
        for other in found:
            finding, covering = other.finding, suppressions_of(other.finding, self.policy)
            self._used.update(covering)
            finding = replace(finding, reason=covering[0].reason) if covering else finding
            shared = finding.introduced_by in (MODEL, None)
            key = (finding.rule, finding.node, finding.message, other.ordinal) if shared else id(other)
            if key not in kept or _weight(finding) > _weight(kept[key][0]):
                kept[key] = finding, other.reference
        for finding, reference in kept.values():
            fingerprint = self._fingerprints.next(finding, reference, from_source)
            self._findings.append(replace(finding, fingerprint=fingerprint))

    def report(self, accept_all: bool = False) -> LintReport:
        """With `accept_all`, every finding counts as being in the baseline."""
        ordered = sorted(self._findings, key=lambda finding: -SEVERITIES.index(finding.severity))
        live = [finding for finding in ordered if finding.reason is None]
        new = [finding for finding in live if not (accept_all or self._baseline.holds(finding))]
        is_blind = any(finding.rule == "unknown-op" and finding.severity == WARNING for finding in new)
        verdict = "inconclusive" if self._unchecked or is_blind else "pass"
        unused = (
            UnusedSuppression(
                ", ".join(suppression.selectors.get("rule", ("any rule",))),
                f"the suppression of {suppression.describe()} covers no finding.",
                suppression.origin.file,
                suppression.origin.line,
            )
            for suppression in self.policy.suppressions
            if suppression not in self._used
        )
        return LintReport(
            "fail" if any(finding.severity == ERROR for finding in new) else verdict,
            self.policy.name,
            tuple(new),
            suppressed=tuple(finding for finding in ordered if finding.reason is not None),
            baselined=tuple(finding for finding in live if accept_all or self._baseline.holds(finding)),
            unused_suppressions=tuple(unused),
            unchecked=tuple(self._unchecked),
            graphs=tuple(dict.fromkeys(self._graphs)),
            fixed=self._baseline.gone(self._targets, ordered),
            seed=self.seed,
            notes=tuple(dict.fromkeys(self._notes)),
        )


def _weight(finding: Finding) -> tuple[bool, int]:
    return finding.reason is None, SEVERITIES.index(finding.severity)
