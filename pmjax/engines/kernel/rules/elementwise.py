"""Rules for primitives with one formula for each entry. Functions that C does not have are in `c/numbers.h`."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from jax import lax

from pmjax.engines.graph import Node
from pmjax.engines.kernel.expressions import Index, Shape, get_c_type, make_unsupported_error, strip_parentheses
from pmjax.engines.kernel.generator import CodeGenerator
from pmjax.engines.kernel.tensors import Tensor, get_shape_and_dtype
from pmjax.engines.rule import Rule

_SAME_NAME_FUNCTIONS = """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log
    log1p log2 logistic rsqrt sign sin sinh tan tanh"""
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# For each primitive, one format string, or a pair: for floats, and for other dtypes.
_FORMULAS: dict[str, str | tuple[str, str]] = {
    **{name: name + "({})" for name in _SAME_NAME_FUNCTIONS.split()},
    **{name: f"({{}} {operator} {{}})" for name, operator in _COMPARISONS.items()},
    **{
        f"{name}_to": (f"(total_order({{}}) {operator} total_order({{}}))", f"({{}} {operator} {{}})")
        for name, operator in _COMPARISONS.items()
    },
    "add": ("({} + {})", "add({}, {})"),
    "add_any": ("({} + {})", "add({}, {})"),
    "sub": ("({} - {})", "subtract({}, {})"),
    "mul": ("({} * {})", "multiply({}, {})"),
    "div": ("divide_floats({}, {})", "divide_integers({}, {})"),
    "rem": ("fmod({}, {})", "integer_remainder({}, {})"),
    "neg": ("(-{})", "negate({})"),
    "abs": ("fabs({})", "integer_abs({})"),
    "max": "maximum({}, {})",
    "min": "minimum({}, {})",
    "clamp": "minimum(maximum({1}, {0}), {2})",
    "sqrt": "square_root({})",
    "square": "power<2>({})",
    "one_minus_square": "one_minus_square({})",
    "fma": "fma({}, {}, {})",
    "fmuladd": "({} * {} + {})",
    "atan2": "atan2({}, {})",
    "nextafter": "nextafter({}, {})",
    "erf_inv": "erfinv({})",
    "is_finite": "bool(isfinite({}))",
    "and": "({} & {})",
    "or": "({} | {})",
    "xor": "({} ^ {})",
    "not": "(~{})",
    "shift_left": "shift_left({}, {})",
    "shift_right_logical": "shift_right({}, {})",
    "shift_right_arithmetic": "shift_right_signed({}, {})",
    "population_count": "count_ones({})",
    "clz": "count_leading_zeros({})",
}
_BOOLEAN_EQUIVALENTS = {"add": "or", "add_any": "or", "max": "or", "mul": "and", "min": "and"}
_PROMOTING_OPERATIONS = {"and", "or", "xor", "not"}  # C promotes their narrower operands to int


def format_operation(name: str, dtype: np.dtype, *operands: str) -> str:
    """Return the C expression for the primitive `name` of `_FORMULAS`, on `operands` of type `dtype`."""
    if dtype.kind == "b":
        if name == "not":
            return f"(!{operands[0]})"
        name = _BOOLEAN_EQUIVALENTS.get(name, name)
    template = _FORMULAS[name]
    if name == "div" and operands[0] == "1.0f":  # a GPU has a reciprocal instruction, accurate to 1 ulp
        template = "({} / {})"
    elif isinstance(template, tuple):
        float_template, integer_template = template
        template = float_template if dtype.kind == "f" else integer_template
    is_function_call = not template.startswith("(")
    expression = template.format(*(map(strip_parentheses, operands) if is_function_call else operands))
    return get_c_type(dtype) + expression if name in _PROMOTING_OPERATIONS and dtype.itemsize < 4 else expression


def format_conversion(expression: str, from_dtype: np.dtype, to_dtype: np.dtype) -> str:
    """Return `expression` converted to `to_dtype`. A conversion from a float to an integer saturates, as in XLA."""
    if from_dtype == to_dtype:
        return expression
    function = get_c_type(to_dtype)
    if from_dtype.kind == "f" and to_dtype.kind in "iu":
        function = f"saturate<{function}>"
    return f"{function}({strip_parentheses(expression)})"


def prepare_broadcast(generator: CodeGenerator, operand: Tensor, shape: Shape) -> Tensor:
    """Return `operand`, materialised if broadcasting it to `shape` would otherwise repeat too much work."""
    return generator.prepare_reads(operand, math.prod(shape) // max(operand.size, 1))


def map_entries(generator: CodeGenerator, node: Node, format_entry: Callable[..., str], *operands: Tensor) -> Tensor:
    """Return the lazy tensor of `format_entry(*entries)`. Scalar operands and axes of length 1 are broadcast."""
    shape, dtype = get_shape_and_dtype(node.outputs[0])
    operands = tuple(prepare_broadcast(generator, operand, shape) for operand in operands)

    def read_operand(operand: Tensor, index: Index) -> str:
        return operand.at([i if length > 1 else 0 for i, length in zip(index, operand.shape, strict=False)])

    def get_entry(index: Index) -> str:
        return format_entry(*(read_operand(operand, index) for operand in operands))

    return Tensor(shape, dtype, get_entry, 1 + sum(operand.cost for operand in operands))


def _emit_formula(generator: CodeGenerator, node: Node, *operands: Tensor) -> Tensor:
    dtype = node.params.get("out_dtype") or operands[0].dtype

    def format_entry(*entries: str) -> str:
        converted = (format_conversion(entry, x.dtype, dtype) for entry, x in zip(entries, operands, strict=True))
        return format_operation(node.name, dtype, *converted)

    return map_entries(generator, node, format_entry, *operands)


def _emit_conversion(generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    _, dtype = get_shape_and_dtype(node.outputs[0])
    if dtype == operand.dtype:
        return operand
    return map_entries(generator, node, partial(format_conversion, from_dtype=operand.dtype, to_dtype=dtype), operand)


def emit_bitcast(generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    """Reinterpret bits. If the widths differ, the narrow type has an extra last axis, least significant part first."""
    shape, dtype = get_shape_and_dtype(node.outputs[0])
    if "b" in (dtype.kind, operand.dtype.kind):
        raise make_unsupported_error(f"the primitive {node.name} on bool")
    from_bits = 8 * operand.dtype.itemsize
    to_bits = 8 * dtype.itemsize
    if to_bits < from_bits:
        operand = generator.materialize(operand)

    def read_unsigned(index: Index) -> str:
        return f"bitcast<u{from_bits}>({operand.at(index)})"

    def get_entry(index: Index) -> str:
        if to_bits == from_bits:
            bits = strip_parentheses(operand.at(index))
        elif to_bits < from_bits:
            bits = f"u{to_bits}({read_unsigned(index[:-1])} >> {index[-1]} * {to_bits})"
        else:
            parts = (f"u{to_bits}({read_unsigned([*index, j])}) << {j} * {from_bits}" for j in range(operand.shape[-1]))
            bits = f"u{to_bits}({' | '.join(parts)})"
        return f"bitcast<{get_c_type(dtype)}>({bits})"

    return Tensor(shape, dtype, get_entry, operand.cost + 1)


def _emit_select(generator: CodeGenerator, node: Node, selector: Tensor, *cases: Tensor) -> Tensor:
    def format_entry(selector: str, *cases: str) -> str:
        if node.inputs[0].aval.dtype == bool:
            return "where({}, {}, {})".format(*map(strip_parentheses, (selector, cases[-1], cases[0])))
        selected = cases[0]
        for j in range(1, len(cases)):
            selected = f"where({selector} >= {j}, {strip_parentheses(cases[j])}, {selected})"
        return selected

    if len(cases) > 2:
        selector = generator.materialize(selector)
    return map_entries(generator, node, format_entry, selector, *cases)


def _emit_pow(generator: CodeGenerator, node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    def format_entry(x: str, y: str) -> str:
        return f"pow({strip_parentheses(x)}, {format_conversion(y, exponent.dtype, base.dtype)})"

    return map_entries(generator, node, format_entry, base, exponent)


def _emit_integer_pow(generator: CodeGenerator, node: Node, base: Tensor) -> Tensor:
    return map_entries(generator, node, lambda x: f"power<{node.params['y']}>({strip_parentheses(x)})", base)


def _emit_polynomial(generator: CodeGenerator, node: Node, operand: Tensor, *coefficients: Tensor) -> Tensor:
    def format_horner(x: str, *terms: str) -> str:
        total = terms[-1]
        for term in reversed(terms[:-1]):
            product = format_operation("mul", operand.dtype, total, x)
            total = format_operation("add", operand.dtype, product, term)
        return total

    return map_entries(generator, node, format_horner, generator.materialize(operand), *coefficients)


def _emit_round(generator: CodeGenerator, node: Node, operand: Tensor) -> Tensor:
    function = "rint" if node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN else "round"
    return map_entries(generator, node, lambda x: f"{function}({strip_parentheses(x)})", operand)


def _emit_iota(generator: CodeGenerator, node: Node) -> Tensor:
    shape, dtype = get_shape_and_dtype(node.outputs[0])
    axis = node.params["dimension"]
    return Tensor(shape, dtype, lambda index: f"{get_c_type(dtype)}({strip_parentheses(index[axis])})")


def emit_zeros(generator: CodeGenerator, node: Node) -> Tensor:
    return Tensor.zeros(*get_shape_and_dtype(node.outputs[0]))


RULES = {
    **dict.fromkeys(_FORMULAS, Rule(_emit_formula, "out_dtype", "elementwise")),
    "bitcast_convert_type": Rule(emit_bitcast, "new_dtype", "elementwise"),
    "convert_element_type": Rule(_emit_conversion, "new_dtype weak_type", "elementwise"),
    "empty": Rule(emit_zeros, "dtype shape", "elementwise"),
    "integer_pow": Rule(_emit_integer_pow, "y", "elementwise"),
    "iota": Rule(_emit_iota, "dimension dtype shape", "elementwise"),
    "polynomial": Rule(_emit_polynomial, "unroll", "elementwise"),
    "pow": Rule(_emit_pow, "", "elementwise"),
    "round": Rule(_emit_round, "rounding_method", "elementwise"),
    "select_n": Rule(_emit_select, "", "elementwise"),
}
