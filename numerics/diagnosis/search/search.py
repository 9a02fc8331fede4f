"""From suspects to a plan that passes."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from torch import fx

from numerics._support.formats.floats import HALVES
from numerics.diagnosis.locate import boundaries
from numerics.diagnosis.locate.causes import PRECISION_CAUSES
from numerics.diagnosis.locate.scan import Scan, Scanner
from numerics.diagnosis.locate.suspects import Suspect, carried_to, computes, consumers, upstream
from numerics.diagnosis.search.minimise import Minimiser
from numerics.diagnosis.search.op_knobs import OpKnobs
from numerics.diagnosis.search.plans import EAGER, FixRule, Plan, rules_for
from numerics.diagnosis.search.structures import Structures
from numerics.model.capture.capture import CaptureError
from numerics.model.casts.kept_ops import is_cast
from numerics.model.program.nodes import float_dtypes, info, is_control_flow, is_op, op_of
from numerics.model.program.program import Program

_MOST_BISECTIONS = 64
"""Each costs several compiles. Past this many, the rest of the graph's start stays in eager PyTorch."""
_FEEDING_DEPTH = 3
"""Far enough back for the usual chain before an amplifier, such as a norm's square, mean and epsilon."""


@dataclass
class Search:
    """Proposes plans for one scanned sample, the cheapest first."""

    program: Program
    scan: Scan
    trials: OpKnobs
    start: Plan = frozenset()
    """What other samples have been found to need."""
    found_by_bisecting: list[Suspect] = field(default_factory=list)
    _revealed: Plan = frozenset()
    """What keeps the values in range that only show once a module's branches are gone."""

    @property
    def structures(self) -> Structures:
        return self.program.derived(Structures)

    @property
    def wide(self) -> str:
        return "float32" if self.program.dtype in HALVES else "float64"

    def passing_plan(self) -> Plan | None:
        """The first that passes, of plans that reach further and further from the suspects."""
        plans = (plan | self.start for plan in self._plans() if plan)
        return next((plan for plan in plans if self.trials(plan).passed), None)

    def evident(self) -> Plan:
        """The mends that the values' range calls for."""
        return self._revealed | self.nearest_plan(
            suspect for suspect in self.scan.suspects if suspect.out_of_range
        )

    def kept_in_range(self, nodes: Collection[fx.Node]) -> Plan:
        """What lets these ops' results pass their dtype's limit."""
        plan = self.widened([*nodes, *(reader for node in nodes for reader in consumers(node))])
        return plan | self._uncast(self._dtype_dependent & {rule.module for rule in plan})

    def nearest_plan(self, suspects: Iterable[Suspect]) -> Plan:
        return frozenset().union(*(self._rule(suspect, self.scan) for suspect in suspects))

    def widened(self, nodes: Iterable[fx.Node]) -> Plan:
        """Half-precision ops in float32, also inside a float32 model, and that model's own in float64."""
        found: set[FixRule] = set()
        for node in (other for other in nodes if computes(other) and not is_control_flow(other)):
            dtypes = {name for other in (node, *carried_to(node)) for name in float_dtypes(other)}
            if dtypes & {*HALVES, self.program.dtype}:
                found |= rules_for([node], "float32" if dtypes & set(HALVES) else self.wide)
        return frozenset(found)

    def _plans(self) -> Iterator[Plan]:
        """The strategies in order of their cost. Each is worked out only if those before it fail."""
        fuses, traced = self.trials.runner.backend.facts.fuses, self.trials.reference.source.rejection
        yield (nearest := self.nearest_plan(self.scan.suspects))
        yield (near := nearest | self._wrong_ops_in_eager())
        if traced:
            yield from self._whole_modules(near)
        if fuses:
            yield self._bisected(near)
        yield (base := self._branching_modules(near))
        narrow = [
            node for suspect in self.scan.suspects if self._needs_width(suspect) for node in suspect.nodes
        ]
        yield base | self.widened(upstream(narrow, _FEEDING_DEPTH))
        yield from (base | plan for plan in self._enclosing_modules(narrow))
        yield (every_op := base | self.widened(self.program.nodes[:-1]))
        yield every_op | self._modules_with_hidden_ops()
        if not fuses and not self._is_eager:
            yield self._bisected(near)
        if traced:
            yield self._uncast(self._modules())

    def _wrong_ops_in_eager(self) -> Plan:
        wrong = [node for suspect in self.scan.suspects if suspect.wrong for node in suspect.nodes]
        return Plan() if self._is_eager else rules_for(wrong, EAGER)

    def _enclosing_modules(self, nodes: Iterable[fx.Node]) -> Iterator[Plan]:
        """Widen every op in the modules of `nodes`, then in the modules around those, and so on."""
        owners = {info(node).module for node in nodes}
        while inside := tuple(f"{name}." for name in owners if name):
            yield self.widened(n for n in self.program.nodes[:-1] if f"{info(n).module}.".startswith(inside))
            owners = {name.rpartition(".")[0] for name in owners}

    def _modules_with_hidden_ops(self) -> Plan:
        """Capture uncast each module that branches on the dtype, or whose ops lie inside control flow."""
        flows = {info(node).module for node in self.program.nodes if is_control_flow(node)}
        return self._uncast(self._dtype_dependent | flows)

    def _uncast(self, modules: Iterable[str]) -> Plan:
        return Plan(FixRule.of_module(name, self.wide) for name in modules)

    def _modules(self) -> set[str]:
        return self.trials.reference.source.modules()

    def _whole_modules(self, near: Plan) -> Iterator[Plan]:
        """What Python read is a constant of a traced graph. Only a run with wider modules changes it."""
        eager = frozenset(rule for rule in near if rule.action == EAGER)
        owners = {rule.module for rule in near - eager}
        while owners - {""}:
            inside = tuple(f"{name}." for name in owners)
            names = (name for name in self._modules() if f"{name}.".startswith(inside))
            yield eager | self._uncast(names)
            owners = {name.rpartition(".")[0] for name in owners}

    @property
    def _is_eager(self) -> bool:
        return self.trials.runner.backend.facts.is_eager

    def _needs_width(self, suspect: Suspect) -> bool:
        """A compiler's float32 op is best left to eager PyTorch, since float64 is seldom deployable."""
        imprecise = suspect.cause in PRECISION_CAUSES and self.program.dtype in HALVES
        return not suspect.wrong or imprecise or self._is_eager

    def _rule(self, suspect: Suspect, scan: Scan) -> Plan:
        if not self._needs_width(suspect):
            return rules_for(suspect.nodes, EAGER)
        amplified = not suspect.wrong and not suspect.out_of_range
        nodes = upstream(suspect.nodes, 1 if amplified else 0)
        # A value that does not fit must stay wide until an op has made it small again.
        pending = [*nodes & scan.too_large, *([] if suspect.wrong else [suspect.node])]
        while pending:
            for reader in set(consumers(pending.pop())) - nodes:
                nodes.add(reader)
                pending += [reader] if reader in scan.too_large else []
        return self.widened(nodes)

    @cached_property
    def _dtype_dependent(self) -> set[str]:
        """Modules whose code gives another graph in the run's dtype, through a branch or `finfo`."""

        def outline(program: Program) -> dict[str, list[object]]:
            ops: dict[str, list[object]] = {}
            for node in program.nodes:
                if is_op(node) and not is_cast(node):
                    numbers = [
                        number for number in (*node.args, *node.kwargs.values()) if isinstance(number, float)
                    ]
                    ops.setdefault(info(node).module, []).append((op_of(node), repr(numbers)))
            return ops

        if self.program.file:  # A saved graph has no code.
            return set()
        source = self.trials.reference.source
        before, after = outline(source.original), outline(source.narrowed)
        return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}

    def _branching_modules(self, near: Plan) -> Plan:
        """The plan with such modules as lie in a fault's way, and the hazards that their branches hid."""
        dependent, tried, plan = self._dtype_dependent, Plan(), near
        in_the_way = self._uncast(dependent & {rule.module for rule in near})
        while not in_the_way <= tried:  # Their likes are uncast too, since each set costs a capture.
            tried = tried.union(*map(self.structures.members, in_the_way))
            try:
                program = self.trials.program(tried)
            except CaptureError:
                return plan | in_the_way
            scan = Scanner(program, self.trials.reference, self.trials.runner.policy).without_backend()
            plan = near.union(*(self._rule(suspect, scan) for suspect in scan.suspects))
            self._revealed |= Plan().union(*(self._rule(e, scan) for e in scan.suspects if e.out_of_range))
            casts = {info(node).module for node in scan.too_large if is_cast(node)}
            in_the_way = self._uncast(dependent & ({rule.module for rule in plan} | casts))
        self._revealed |= in_the_way
        modules = self.structures.spread(in_the_way)
        inside = {module.module for module in modules}
        return modules | {rule for rule in plan if rule.module not in inside or rule.action == EAGER}

    def _bisected(self, base: Plan) -> Plan:
        """For a fault that no exposed value shows: run ever more of the graph's start in eager PyTorch."""
        ops = [node for node in self.program.nodes if is_op(node)]
        if not self.trials(base | rules_for(ops, EAGER)).passed:
            return frozenset()
        if self.trials(base).passed:
            return base
        if self._has_narrowing_boundary:
            return base | rules_for(ops, EAGER)
        minimiser, plan = Minimiser(self.trials, base | rules_for(ops, EAGER), is_free=True), base
        nodes = {FixRule.of(node, EAGER): node for node in reversed(ops) if rules_for([node], EAGER) - base}
        text = "no exposed value shows the fault; it goes when this op is taken out of the compiled graph"
        for (rule,) in itertools.islice(minimiser.needed([[rule] for rule in nodes]), _MOST_BISECTIONS):
            if rule not in minimiser.unproven:
                self.found_by_bisecting.append(Suspect(nodes[rule], "graph_rewrite", text, 0.0, wrong=True))
            if self.trials(plan := plan | {rule}).passed:
                return plan
        return minimiser.kept

    @property
    def _has_narrowing_boundary(self) -> bool:
        """Then each op that is run in eager PyTorch hands the fault on to its innocent neighbour."""
        return any(suspect.cause == boundaries.CAUSE for suspect in self.scan.suspects)
