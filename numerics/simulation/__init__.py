"""Running ops under a policy: computed wide, with the policy's roundings put in."""

from numerics.simulation.tensor_cores import tensor_core_dot

__all__ = ["tensor_core_dot"]
