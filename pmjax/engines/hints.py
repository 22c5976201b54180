"""Hints with which code written for one run tells an engine how to execute many.

Each is a primitive that returns its argument, so the code also runs as plain JAX.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike


def _define_identity_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda context, x: [x])
    batching.defvectorized(primitive)
    ad.deflinear2(primitive, lambda cotangent, x: [cotangent])
    return primitive


rarely_p = _define_identity_primitive("rarely")
materialize_p = _define_identity_primitive("materialize")
leave_one_out_mean_p = _define_identity_primitive("leave_one_out_mean")


def while_rarely[T](cond: Callable[[T], ArrayLike], body: Callable[[T], T], init: T) -> T:
    """Return `lax.while_loop(cond, body, init)`, optimised for an expensive body that few runs enter in a round.

    The engine gathers the runs whose `cond` is true and computes `body` for those only. With `lax.while_loop` it
    computes `body` for every run until the last has finished.

    >>> int(while_rarely(lambda n: n < 100, lambda n: 2 * n, 1))
    128
    """
    return lax.while_loop(lambda state: rarely_p.bind(jnp.asarray(cond(state))), body, init)


def materialize(x: Array) -> Array:
    """Return `x`, marked to be computed once into memory rather than fused into each of its consumers."""
    return materialize_p.bind(x)


def leave_one_out_mean(x: Array) -> Array:
    """Return the mean of `x` over the other runs of its block, with a zero derivative. Valid only under `map_runs`."""
    return leave_one_out_mean_p.bind(lax.stop_gradient(x))
