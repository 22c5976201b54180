"""Array type aliases. A game has k actions, K of them Pareto, d outcomes and at most m symbols per action."""

# ruff: noqa: F722, F821 (jaxtyping's shape strings are not forward references)

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt32

type Scalar = Float[Array, ""]
type Constant = float | Scalar
"""A numeric field: a Python number on the host, and an array while it is traced."""

type Index = Int[Array, ""]
type BoolScalar = Bool[Array, ""]
type RandomBits = UInt32[Array, ""]
type Key = UInt32[Any, "2"]
type ActionVector = Float[Array, "k"]
type ParetoVector = Float[Array, "K"]
type OutcomeVector = Float[Array, "d"]
type LossMatrix = Float[Array, "k d"]

type HostOrDeviceArray = np.ndarray | Array
"""A NumPy array when `setup` returns it, and a JAX array when a round reads it."""

type PyTree = Any
"""A pytree of arrays whose structure only its owner knows, such as a learner's data or state."""

type Report = dict[str, Array]
