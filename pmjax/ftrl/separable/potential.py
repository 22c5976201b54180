"""A user's potential φ, traced and rewritten so that its derivatives are accurate for q and 1 - q down to 1e-30.

The rewritten function takes 1 - q as a second argument, which stays exact when q rounds to 1. Its logarithms, roots and
quotients have derivative rules that never form q⁻², which overflows in float32. A power becomes exp(a log q), which
XLA computes ten times faster.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.types import PyTree
from pmjax.engines.graph import Graph, Node, Value
from pmjax.engines.tracing import trace_graph
from pmjax.ftrl.separable.increments import Increment, apply_primitive, has_exact_rule, propagate_increments
from pmjax.util.errors import InputError
from pmjax.util.validation import is_traced

_POSITIVE_DOMAIN_PRIMITIVES = frozenset({"log", "pow", "rsqrt", "sqrt"})
_MAX_MODEL_EXPONENT = 8.0


class Point(NamedTuple):
    """A weight q, with a `complement` 1 - q that is accurate even if q rounds to 1."""

    q: Array
    complement: Array


class Derivatives(NamedTuple):
    """The potential and its derivatives at a point.

    The root-finders use the coordinate t = log(q/(1 - q)) if the potential is undefined above 1, and t = log q
    otherwise. The factors of dq/dt keep every attribute within the range of float32.

    Attributes:
        value: φ.
        gradient: φ'.
        log_q_rate: d(log q)/dt, which is 1 - q or 1.
        second: φ'' dq/dt, the derivative of φ' in t.
        third: φ''' (dq/dt)².
        exponent: the derivative of log(`second`) in t. It is a - 1 for φ = ±q^a, and -1 for φ = -log q.
    """

    value: Array
    gradient: Array
    log_q_rate: Array
    second: Array
    third: Array
    exponent: Array

    def predict_step(self, gradient_change: Array) -> Array:
        """Return the change of t that changes φ' by `gradient_change`, or ±inf if no change does.

        It assumes that `exponent` is constant. So it is exact for a power or a logarithm, and otherwise converges
        cubically when iterated.
        """
        newton_step = gradient_change * (1 / self.second)
        exponent = jnp.where(jnp.abs(self.exponent) < _MAX_MODEL_EXPONENT, self.exponent, 0)  # false for NaN
        exponent = jnp.where(jnp.abs(exponent) < 1e-6, 1e-6, exponent)
        return jnp.log1p(jnp.maximum(exponent * newton_step, -1)) * (1 / exponent)


@jax.tree_util.register_pytree_node_class
class Potential:
    """An elementwise function of a `Point`. It is a pytree whose leaves are the regulariser's traced fields."""

    def __init__(self, graph: Graph, fields: Sequence[Array]) -> None:
        self.graph = graph
        self.fields = fields
        self._complement_signs = _find_complements(graph)

    @classmethod
    def from_regularizer(cls, regularizer: PyTree, dtype: Any) -> Potential:
        """Return `regularizer.compute_potential` for a q of type `dtype`. Fields that are not traced are constants."""
        leaves, structure = jax.tree.flatten(regularizer)
        fields = [
            jnp.asarray(leaf, dtype if jnp.issubdtype(leaf.dtype, jnp.floating) else None)
            for leaf in leaves
            if is_traced(leaf)
        ]

        def compute_potential(fields: list[Array], q: Array) -> Array:
            remaining_fields = iter(fields)
            merged_leaves = [next(remaining_fields) if is_traced(leaf) else leaf for leaf in leaves]
            return jnp.asarray(jax.tree.unflatten(structure, merged_leaves).compute_potential(q), dtype)

        graph, output = trace_graph(compute_potential, fields, jax.ShapeDtypeStruct((), dtype))
        if output.shape:
            raise InputError(
                f"{type(regularizer).__name__}.compute_potential returns shape {output.shape} for a scalar q. "
                "It must return a scalar, because every action has the same potential."
            )
        return cls(graph, fields)

    def tree_flatten(self) -> tuple[Sequence[Array], Graph]:
        return self.fields, self.graph

    @classmethod
    def tree_unflatten(cls, graph: Graph, fields: Sequence[Array]) -> Potential:
        return cls(graph, fields)

    @property
    def dtype(self) -> np.dtype:
        return self.graph.inputs[-1].aval.dtype

    @property
    def is_bounded(self) -> bool:
        """Whether φ takes a logarithm, a root or a reciprocal of 1 - q, and so is undefined above 1."""

        def needs_positive_complement(node: Node) -> bool:
            if node.name == "log1p":
                return node.outputs[0] in self._complement_signs
            if node.name == "div":
                return node.inputs[1] in self._complement_signs
            is_reciprocal = node.name == "integer_pow" and node.params["y"] < 0
            is_restricted = is_reciprocal or node.name in _POSITIVE_DOMAIN_PRIMITIVES
            return is_restricted and node.inputs[0] in self._complement_signs

        return any(map(needs_positive_complement, self.graph.nodes))

    @property
    def is_accurate_in_float32(self) -> bool:
        """Whether every primitive that depends on q has an exact rule for its increment."""
        graph = self._trace_rewritten(Potential._evaluate_scalar)
        primitives_without_rule = []

        def record_primitive(node: Node) -> bool:
            if not has_exact_rule(node):
                primitives_without_rule.append(node.name)
            return True

        graph.find_dependent_outputs([False] * len(self.fields) + [True, True], record_primitive)
        return not primitives_without_rule

    @jax.jit  # so that the many calls share one trace
    def compute_derivatives(self, point: Point) -> Derivatives:
        """Return the derivatives at each entry of `point`."""

        def differentiate_scalar(q: Array, complement: Array) -> tuple[Array, ...]:
            log_q_rate = complement if self.is_bounded else jnp.ones_like(q)
            q_rate = q * log_q_rate
            first_order = _add_derivative(lambda point: (self._evaluate_scalar(point),), jnp.ones_like(q))
            third_order = _add_derivative(_add_derivative(first_order, q_rate), q_rate)
            value, gradient, second, third = third_order(Point(q, complement))
            exponent = third / second + (complement - q if self.is_bounded else 1)
            return value, gradient, log_q_rate, second, third, exponent

        return Derivatives(*jnp.vectorize(differentiate_scalar)(*point))

    @jax.jit
    def compute_bregman_divergence(self, start: Point, end: Point, change: Array) -> Array:
        """Return φ(end) - φ(start) - φ'(start) × `change`, where `change` is an accurate `end.q - start.q`."""
        return self._compute_increment(Potential._evaluate_scalar, start, end, change).remainder

    def compute_gradient_change(self, start: Point, end: Point, change: Array) -> Array:
        """Return φ'(end) - φ'(start), where `change` is an accurate `end.q - start.q`."""
        return self._compute_increment(Potential._evaluate_scalar_gradient, start, end, change).change

    def _compute_increment(self, method: Callable[..., Array], start: Point, end: Point, change: Array) -> Increment:
        graph = self._trace_rewritten(method)

        def propagate_scalar(q: Array, complement: Array, end_q: Array, end_complement: Array, change: Array) -> PyTree:
            zero = jnp.zeros((), self.dtype)
            inputs = Increment(q, end_q, change, zero), Increment(complement, end_complement, -change, zero)
            return tuple(propagate_increments(graph, [*self.fields, *inputs]))

        return Increment(*jnp.vectorize(propagate_scalar)(*start, *end, change))

    def _trace_rewritten(self, method: Callable[..., Array]) -> Graph:
        scalar = jax.ShapeDtypeStruct((), self.dtype)
        return trace_graph(lambda *arguments: method(*arguments), self, Point(scalar, scalar))[0]  # type: ignore[arg-type]

    def _evaluate_scalar_gradient(self, point: Point) -> Array:
        return _add_derivative(lambda point: (self._evaluate_scalar(point),), jnp.ones_like(point.q))(point)[-1]

    def _evaluate_scalar(self, point: Point) -> Array:
        def apply_node(node: Node, operands: list[Array]) -> list[Array]:
            if node.outputs and node.outputs[0] in self._complement_signs:
                complement = self._complement_signs[node.outputs[0]] * point.complement
                return [_take_log(complement) if node.name == "log1p" else complement]
            if not any(value in q_dependents for value in node.inputs):
                return apply_primitive(node, *operands)
            q_dependents.update(node.outputs)
            return _apply_rewritten(node, operands, self.graph.constants)

        q_dependents = {self.graph.inputs[-1], *self._complement_signs}
        return self.graph.evaluate([*self.fields, point.q], _load_constant, apply_node)[0]


def _load_constant(value: Value, array: Any) -> Array:
    return jnp.asarray(array, value.aval.dtype)


def _add_derivative(function: Callable[[Point], PyTree], q_tangent: Array) -> Callable[[Point], PyTree]:
    """Return a function that appends, to the outputs of `function`, the derivative of the last along `q_tangent`."""

    def evaluate_with_derivative(point: Point) -> PyTree:
        outputs, tangents = jax.jvp(function, (point,), (Point(q_tangent, -q_tangent),))
        return *outputs, tangents[-1]

    return evaluate_with_derivative


def _find_complements(graph: Graph) -> dict[Value, float]:
    """Return the sign of each value of `graph` that is ±(1 - q). The output of log1p(-q) is listed with sign 1."""
    q_signs = {graph.inputs[-1]: 1.0}
    complement_signs = {}
    for node in graph.nodes:
        signs = [q_signs.get(value, 0.0) for value in node.inputs]
        if node.name == "neg" and signs[0]:
            q_signs[node.outputs[0]] = -signs[0]
        elif node.name == "log1p" and signs == [-1]:
            complement_signs[node.outputs[0]] = 1.0
        elif node.name in ("add", "sub") and any(signs) and not node.outputs[0].aval.shape:
            # The output is intercept + slope × q, if the other operand is a constant.
            factors = [1, 1 if node.name == "add" else -1]
            slope = float(np.dot(factors, signs))
            intercept = np.dot(factors, [graph.constants.get(value, 0) for value in node.inputs])
            if slope and intercept == -slope:
                complement_signs[node.outputs[0]] = -slope
    return complement_signs


def _apply_rewritten(node: Node, operands: list[Array], constants: dict[Value, Any]) -> list[Array]:
    """Return the outputs of `node`, computed from `_take_log`, `_take_reciprocal` and `_take_sqrt` if possible."""
    x = operands[0]
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return apply_primitive(node, *operands)
    match node.name:
        case "log":
            return [_take_log(x)]
        case "log1p":
            return [_take_log(1 + x)]
        case "div":
            return [x * _take_reciprocal(operands[1])]
        case "pow" if node.inputs[1] in constants and not node.inputs[1].aval.shape:
            return [_raise_to_constant(x, float(constants[node.inputs[1]]))]
        case "pow":
            return [jnp.exp(operands[1] * _take_log(x))]
        case "integer_pow":
            return [_raise_to_constant(x, node.params["y"])]
        case "square" | "sqrt" | "rsqrt":
            return [_raise_to_constant(x, {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}[node.name])]
    return apply_primitive(node, *operands)


def _raise_to_constant(x: Array, exponent: float) -> Array:
    if exponent < 0:
        return _take_reciprocal(_raise_to_constant(x, -exponent))
    if exponent == 0.5:
        return _take_sqrt(x)
    if exponent == int(exponent):
        return reduce(jnp.multiply, [x] * int(exponent), jnp.ones_like(x))
    return jnp.exp(exponent * _take_log(x))


@jax.custom_jvp
def _take_reciprocal(x: Array) -> Array:
    return 1 / x


@jax.custom_jvp
def _take_log(x: Array) -> Array:
    return jnp.log(x)


@jax.custom_jvp
def _take_sqrt(x: Array) -> Array:
    return jnp.sqrt(x)


# The order of the products matters: a tangent that is proportional to x cancels one factor of 1/x first.
_take_reciprocal.defjvps(lambda tangent, reciprocal, x: -(tangent * reciprocal) * reciprocal)
_take_log.defjvps(lambda tangent, log, x: tangent * _take_reciprocal(x))
_take_sqrt.defjvps(lambda tangent, root, x: tangent * (0.5 * _take_reciprocal(root)))
