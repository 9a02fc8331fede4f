"""The programs of a torch model that draws random numbers, with those as constants that they all share."""

import contextlib
from dataclasses import replace

from torch import nn

from numerics._support.formats.precision import AS_IS, Precision
from numerics.model.capture.capture import CaptureError, capture
from numerics.model.capture.copier import Copier
from numerics.model.capture.drawing import SharedDraws, share_draws
from numerics.model.capture.eager import run_eagerly
from numerics.model.capture.flat import Preparation
from numerics.model.program.program import Program, random_ops
from numerics.model.source import Source


class DrawingSource(Source):
    """Its programs are traced, each for one shape, and are for judging only.

    `with_open_sizes` gives a plain source again, whose programs draw their own numbers and can be deployed.
    """

    def _capture(self, precision: Precision, prepare: Preparation | None = None) -> Program:
        modes: list[SharedDraws] = []

        def sharing(modules: dict[str, nn.Module], copier: Copier) -> None:
            share_draws(modules[""], self.seed, modes.append)
            if prepare:
                prepare(modules, copier)

        program = capture(
            self._captured.runnable(),
            precision,
            self.seed,
            sharing,
            traced=True,
            share=self.eager is None or self.eager.only_reads,
            regions=self.regions if precision == AS_IS and not prepare else None,
        )
        return replace(program, draws=tuple(modes[-1].draws))


def with_shared_draws(source: Source, precision: Precision) -> Source:
    """The source itself if it draws nothing, or if its draws cannot be shared."""
    if not source.is_saved_graph and random_ops(source.original):
        with contextlib.suppress(CaptureError):
            eager = run_eagerly(source.target, source.seed, draws=True)  # It may have a generator of its own.
            return DrawingSource(source.target, precision, source.seed, eager, source.rejection)
    return source
