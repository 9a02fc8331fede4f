"""From suspects to a plan that passes, and from that to the smallest one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import fx

from numerics._formats import HALVES
from numerics.comparison.unexported import rejection_of
from numerics.diagnosis import boundaries
from numerics.diagnosis.causes import PRECISION_CAUSES
from numerics.diagnosis.plans import EAGER, Change, Plan, Trials, changes
from numerics.diagnosis.scanning import Scan, Scanner
from numerics.diagnosis.suspects import Suspect, computes, consumers, upstream
from numerics.program.capture import CaptureError
from numerics.program.graph import Program, float_dtypes, info, is_control_flow, is_op, op_of
from numerics.rewriting.casts import is_cast

_MOST_BISECTIONS = 64
_SHORTEST_RUN = 4


@dataclass
class Search:
    program: Program
    scan: Scan
    trials: Trials
    found_by_bisecting: list[Suspect] = field(default_factory=list)

    @property
    def wide(self) -> str:
        return "float32" if self.program.dtype in HALVES else "float64"

    def passing_plan(self) -> Plan | None:
        """The first that passes, of plans that reach further and further from the suspects."""
        return next((plan for plan in self._plans() if plan and self.trials(plan).passed), None)

    def nearest_plan(self, suspects: Iterable[Suspect]) -> Plan:
        return frozenset().union(*(self._mend(each, self.scan) for each in suspects))

    def widened(self, nodes: Iterable[fx.Node]) -> Plan:
        """Half-precision ops in float32, also inside a float32 model, and that model's own in float64."""
        found: set[Change] = set()
        for node in (each for each in nodes if computes(each) and not is_control_flow(each)):
            dtypes = {name for each in (node, *node.all_input_nodes) for name in float_dtypes(each)}
            if dtypes & {*HALVES, self.program.dtype}:
                found |= changes([node], "float32" if dtypes & set(HALVES) else self.wide)
        return frozenset(found)

    def _plans(self) -> Iterator[Plan]:
        suspects, fuses = self.scan.suspects, self.trials.executor.backend.fuses
        near = self.nearest_plan(suspects)
        yield near
        if not self._is_eager:
            near |= changes((node for each in suspects if each.wrong for node in each.nodes), EAGER)
            yield near
        if rejection_of(self.trials.subject):
            yield from self._whole_modules(near)
        yield self._bisected(near) if fuses else frozenset()
        base = near | self._branching_modules(near)
        yield base
        narrow = [node for each in suspects if self._needs_width(each) for node in each.nodes]
        yield base | self.widened(upstream(narrow, 3))
        nodes, owners = self.program.nodes[:-1], {info(node).module for node in narrow}
        while inside := tuple(f"{name}." for name in owners if name):
            yield base | self.widened(node for node in nodes if f"{info(node).module}.".startswith(inside))
            owners = {name.rpartition(".")[0] for name in owners}
        everything = base | self.widened(nodes)
        yield everything
        modules = self._dtype_dependent() | {info(node).module for node in nodes if is_control_flow(node)}
        yield everything | {Change.of_module(name, self.wide) for name in modules}
        yield frozenset() if fuses or self._is_eager else self._bisected(near)
        if rejection_of(self.trials.subject):
            yield frozenset(Change.of_module(name, self.wide) for name in self._modules())

    def _modules(self) -> set[str]:
        captures = self.trials.subject.captures
        stacks = (
            node.meta["nn_module_stack"] for each in (self.program, captures.original) for node in each.ops()
        )
        return {"", *(path for stack in stacks for path, _ in stack.values())}

    def _whole_modules(self, near: Plan) -> Iterator[Plan]:
        """What Python read is a constant of a traced graph. Only a run with wider modules changes it."""
        eager = frozenset(each for each in near if each.action == EAGER)
        owners = {each.module for each in near - eager}
        while owners - {""}:
            inside = tuple(f"{name}." for name in owners)
            names = (name for name in self._modules() if f"{name}.".startswith(inside))
            yield eager | {Change.of_module(name, self.wide) for name in names}
            owners = {name.rpartition(".")[0] for name in owners}

    @property
    def _is_eager(self) -> bool:
        return self.trials.executor.backend.name == "cpu"

    def _needs_width(self, suspect: Suspect) -> bool:
        """A compiler's float32 op is best left to eager PyTorch, since float64 is seldom deployable."""
        imprecise = suspect.cause in PRECISION_CAUSES and self.program.dtype in HALVES
        return not suspect.wrong or imprecise or self._is_eager

    def _mend(self, suspect: Suspect, scan: Scan) -> Plan:
        if not self._needs_width(suspect):
            return changes(suspect.nodes, EAGER)
        amplified = not suspect.wrong and not suspect.out_of_range
        nodes = upstream(suspect.nodes, 1 if amplified else 0)
        # A value that does not fit must stay wide until an op has made it small again.
        pending = [*nodes & scan.too_large, *([] if suspect.wrong else [suspect.node])]
        while pending:
            for reader in set(consumers(pending.pop())) - nodes:
                nodes.add(reader)
                pending += [reader] if reader in scan.too_large else []
        return self.widened(nodes)

    def _dtype_dependent(self) -> set[str]:
        """Modules whose code gives another graph in the run's dtype, through a branch or `finfo`."""

        def outline(program: Program) -> dict[str, list[object]]:
            ops: dict[str, list[object]] = {}
            for node in program.nodes:
                if is_op(node) and not is_cast(node):
                    numbers = [
                        each for each in (*node.args, *node.kwargs.values()) if isinstance(each, float)
                    ]
                    ops.setdefault(info(node).module, []).append((op_of(node), repr(numbers)))
            return ops

        captures = self.trials.subject.captures
        before, after = outline(captures.original), outline(captures.cast())
        return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}

    def _branching_modules(self, near: Plan) -> Plan:
        """Such modules as lie in a fault's way, with the hazards that show once their branches are gone."""
        dependent = self._dtype_dependent()
        if not dependent & {each.module for each in near}:
            return frozenset()
        try:
            program = self.trials.program(frozenset(Change.of_module(name, self.wide) for name in dependent))
        except CaptureError:
            return frozenset(
                Change.of_module(name, self.wide) for name in dependent & {each.module for each in near}
            )
        scan = Scanner(
            program, self.trials.subject.captures.original, self.trials.executor.policy
        ).without_backend()
        plan = frozenset().union(*(self._mend(each, scan) for each in scan.suspects))
        in_the_way = {each.module for each in near | plan} | {
            info(node).module for node in scan.too_large if is_cast(node)
        }
        return plan | {Change.of_module(name, self.wide) for name in dependent & in_the_way}

    def _bisected(self, base: Plan) -> Plan:
        """For a fault that no exposed value shows: run ever more of the graph's start in eager PyTorch."""
        ops = [node for node in self.program.nodes if is_op(node)]
        if not self.trials(base | changes(ops, EAGER)).passed:
            return frozenset()
        if self._has_narrowing_boundary and not self.trials(base).passed:
            return base | changes(ops, EAGER)
        plan, high = base, len(ops)
        while not self.trials(plan).passed and high and len(self.found_by_bisecting) < _MOST_BISECTIONS:
            low = 0
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (
                    (low, middle)
                    if self.trials(plan | changes(ops[:middle], EAGER)).passed
                    else (middle, high)
                )
            high -= 1
            text = "no exposed value shows the fault; it goes when this op is taken out of the compiled graph"
            self.found_by_bisecting.append(Suspect(ops[high], "graph_rewrite", text, 0.0, wrong=True))
            plan |= changes([ops[high]], EAGER)
        return plan | changes(ops[:high], EAGER) if not self.trials(plan).passed else plan

    @property
    def _has_narrowing_boundary(self) -> bool:
        """Then each op that is run in eager PyTorch hands the fault on to its innocent neighbour."""
        return any(each.cause == boundaries.CAUSE for each in self.scan.suspects)


def smallest(plan: Plan, trials: Trials, order: Sequence[str]) -> tuple[Plan, bool]:
    """Drop runs of changes, then single ones, while the plan passes. Also says whether it got to the end.

    `order` lists the modules along the graph, so that a run is a region.
    """
    place = {name: index for index, name in enumerate(dict.fromkeys(order))}
    kept = sorted(plan, key=lambda each: (place.get(each.module, 0), each))

    def drop(runs: Iterable[list[Change]]) -> bool:
        for run in runs:
            rest = [each for each in kept if each not in run]
            if not trials.has_time(frozenset(rest)):
                return False
            if rest and trials(frozenset(rest)).passed:
                kept[:] = rest
        return True

    # Each set of modules costs a capture, so they go first and singly, and later trials reuse the captures.
    in_time, size = drop([[each] for each in kept if not each.op]), len(kept) // 2
    while in_time and size >= _SHORTEST_RUN:
        ops = [each for each in kept if each.op]
        in_time, size = drop([ops[start : start + size] for start in range(0, len(ops), size)]), size // 2
    before = None
    while in_time and before != len(kept):
        before = len(kept)
        in_time = drop([[each] for each in kept])
    return frozenset(kept), in_time
