"""The change of a function between two points, and its Bregman remainder, without cancellation.

The formula f(x₁) - f(x₀) - f'(x₀)(x₁ - x₀) loses every digit if x₁ is near x₀, or if f has a constant term that is
large against its change. This module propagates the change and the remainder through each primitive instead, as
forward-mode differentiation propagates a tangent.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pmjax.engines.graph import Graph, Node
from pmjax.ftrl.regularizers import evaluate_series

_LINEAR_PRIMITIVES = frozenset(
    "add add_any broadcast_in_dim concatenate convert_element_type copy neg reduce_sum reshape slice squeeze stack "  # noqa: SIM905
    "sub".split()
)
_ROUNDING_MARGIN = 1000  # in units of the machine epsilon: bounds the accumulated rounding error of a value


class Increment(NamedTuple):
    """A function y of q, between two points q₀ and q₁.

    Attributes:
        start: y(q₀).
        end: y(q₁).
        change: y(q₁) - y(q₀).
        remainder: y(q₁) - y(q₀) - y'(q₀)(q₁ - q₀).
    """

    start: Array
    end: Array
    change: Array
    remainder: Array


def propagate_increments(graph: Graph, inputs: Sequence[Increment | Array]) -> Increment:
    """Return the `Increment` of the only output of `graph`. An input that does not depend on q is a plain array."""

    def apply_node(node: Node, operands: list[Any]) -> Sequence[Any]:
        if not any(isinstance(operand, Increment) for operand in operands):
            return apply_primitive(node, *operands)
        if node.name in _RULES:
            return [_RULES[node.name](*operands)]
        increments = [_to_increment(operand) for operand in operands]
        if _is_linear(node):
            return [Increment(*(apply_primitive(node, *parts)[0] for parts in zip(*increments, strict=True)))]
        return _apply_general_rule(node, increments)

    (output,) = graph.evaluate(inputs, lambda value, array: jnp.asarray(array, value.aval.dtype), apply_node)
    return _to_increment(output)


def has_exact_rule(node: Node) -> bool:
    """Return whether `node` is propagated to nearly full precision. The others are accurate only in float64."""
    return node.name in _RULES or _is_linear(node)


def apply_primitive(node: Node, *operands: Any) -> list[Array]:
    """Return the list of the outputs of `node` for `operands`."""
    outputs = node.primitive.bind(*operands, **node.params)
    return outputs if node.primitive.multiple_results else [outputs]


def compute_exp_remainder(x: Array, exp_x: Array) -> Array:
    """Return exp(x) - 1 - x, given `exp_x` = exp(x)."""
    is_small = jnp.abs(x) < (0.5 if x.dtype == jnp.float32 else 0.04)
    series = evaluate_series([1 / math.factorial(n) for n in range(2, 9)], jnp.where(is_small, x, 0))
    return jnp.where(is_small, series, exp_x - 1 - x)


def _is_linear(node: Node) -> bool:
    return node.name in _LINEAR_PRIMITIVES and all(_is_real(value.aval) for value in node.inputs + node.outputs)


def _is_real(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _to_increment(operand: Increment | Array) -> Increment:
    if isinstance(operand, Increment):
        return operand
    return Increment(operand, operand, jnp.zeros_like(operand), jnp.zeros_like(operand))


def _multiply_increments(x: Increment | Array, y: Increment | Array) -> Increment:
    if not isinstance(x, Increment):
        return Increment(*(x * part for part in y))
    if not isinstance(y, Increment):
        return Increment(*(part * y for part in x))
    change = x.start * y.change + x.change * y.end
    remainder = x.start * y.remainder + x.remainder * y.start + x.change * y.change
    return Increment(x.start * y.start, x.end * y.end, change, remainder)


def _divide_increments(x: Increment | Array, y: Increment | Array) -> Increment:
    if not isinstance(y, Increment):
        return _multiply_increments(x, 1 / y)
    start = 1 / y.start
    end = 1 / y.end
    relative_change = y.change * start
    remainder = relative_change * (relative_change * end) - y.remainder * start * start
    return _multiply_increments(x, Increment(start, end, -relative_change * end, remainder))


def _take_sqrt(x: Increment) -> Increment:
    start = jnp.sqrt(x.start)
    end = jnp.sqrt(x.end)
    change = x.change / (start + end)
    return Increment(start, end, change, (x.remainder - change * change) * (0.5 / start))


def _take_exp(x: Increment) -> Increment:
    start = jnp.exp(x.start)
    ratio = jnp.exp(x.change)
    exp_remainder = compute_exp_remainder(x.change, ratio)
    return Increment(start, start * ratio, start * (x.change + exp_remainder), start * (x.remainder + exp_remainder))


def _take_log(x: Increment) -> Increment:
    reciprocal = 1 / x.start
    relative_change = x.change * reciprocal

    # With d = relative_change and s = d/(2 + d),  log(1 + d) - d = 2 atanh(s) - d = 2 (s³/3 + s⁵/5 + ...) - d s.
    s = relative_change / (2 + relative_change)
    is_small = jnp.abs(s) < (0.2 if s.dtype == jnp.float32 else 0.02)
    series = s**3 * (2 / 3 + s**2 * (2 / 5 + s**2 * (2 / 7 + s**2 * (2 / 9)))) - relative_change * s
    log_ratio = jnp.log(x.end * reciprocal)
    change = jnp.where(is_small, relative_change + series, log_ratio)
    remainder = jnp.where(is_small, series, log_ratio - relative_change) + x.remainder * reciprocal

    start = jnp.log(x.start)
    return Increment(start, start + change, change, remainder)


def _apply_general_rule(node: Node, operands: list[Increment]) -> list[Increment]:
    """Use the cubic Taylor polynomial where it matches the difference of the values up to their rounding error."""

    def evaluate_on_line(directions: Sequence[Array], t: Array) -> list[Array]:
        points = [
            operand.start + t.astype(direction.dtype) * direction if _is_real(direction) else operand.start
            for operand, direction in zip(operands, directions, strict=True)
        ]
        return [output.astype(t.dtype) for output in apply_primitive(node, *points)]

    def take_derivative(function: Callable[[Array], list[Array]]) -> Callable[[Array], list[Array]]:
        return lambda t: jax.jvp(function, (t,), (jnp.ones_like(t),))[1]

    starts, ends, changes, remainders = zip(*operands, strict=True)
    zero = jnp.zeros(())
    first_derivative = take_derivative(lambda t: evaluate_on_line(changes, t))
    second_derivative = take_derivative(first_derivative)
    terms_by_output = zip(
        apply_primitive(node, *starts),
        apply_primitive(node, *ends),
        first_derivative(zero),
        second_derivative(zero),
        take_derivative(second_derivative)(zero),
        take_derivative(lambda t: evaluate_on_line(remainders, t))(zero),
        strict=True,
    )
    outputs = []
    for start, end, first, second, third, inherited_remainder in terms_by_output:
        if not _is_real(start):
            outputs.append(Increment(start, end, jnp.zeros_like(start), jnp.zeros_like(start)))
            continue
        series = second / 2 + third / 6
        difference = end - start
        rounding_error = _ROUNDING_MARGIN * jnp.finfo(start.dtype).eps * jnp.abs(start)
        is_series_accurate = jnp.abs(first + series - difference) <= rounding_error
        change = jnp.where(is_series_accurate, first + series, difference)
        remainder = jnp.where(is_series_accurate, series, difference - first) + inherited_remainder
        outputs.append(Increment(start, end, change.astype(start.dtype), remainder.astype(start.dtype)))
    return outputs


_RULES: dict[str, Callable[..., Increment]] = {
    "mul": _multiply_increments,
    "div": _divide_increments,
    "sqrt": _take_sqrt,
    "exp": _take_exp,
    "log": _take_log,
}
