"""The public names of the simulation."""

from numerics.runners.simulation.tensor_cores import tensor_core_dot

__all__ = ["tensor_core_dot"]
