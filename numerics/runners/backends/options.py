"""What a policy lets a backend do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RuntimeFlags:
    """The TF32 and accumulation flags, which hold for a whole graph."""

    tf32_matmul: bool = False
    tf32_convolution: bool = False
    half_accumulation: tuple[str, ...] = ()
    """The dtypes whose matmuls may accumulate in that same dtype."""
    seed: int = 0
    tf32: bool = False
    """For a runtime with one switch: whether every op of the graph that it would reach may have TF32."""
    strict_nans: bool = False
    """Whether a runtime that may fold a NaN away, as in `0 * x`, is told not to."""
