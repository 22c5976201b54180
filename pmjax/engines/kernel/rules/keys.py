"""Rules for `jax.random` with its default generator. A key is a u64 with its first word in the low half."""

import jax

from pmjax.engines.graph import Node
from pmjax.engines.kernel.expressions import Index, get_c_type, make_unsupported_error, ravel_index, strip_parentheses
from pmjax.engines.kernel.generator import CodeGenerator
from pmjax.engines.kernel.rules.elementwise import emit_bitcast, map_entries
from pmjax.engines.kernel.tensors import Tensor, get_shape_and_dtype
from pmjax.engines.rule import Rule

_THREEFRY_COST = 100  # operations


def _emit_seed(generator: CodeGenerator, node: Node, seed: Tensor) -> Tensor:
    if seed.dtype.itemsize < 4:
        raise make_unsupported_error(f"the primitive {node.name} on {seed.dtype.name}")
    bit_count = 8 * seed.dtype.itemsize
    return map_entries(generator, node, lambda x: f"swap_words(u{bit_count}({strip_parentheses(x)}))", seed)


def _emit_fold_in(generator: CodeGenerator, node: Node, keys: Tensor, data: Tensor) -> Tensor:
    def format_entry(key: str, counter: str) -> str:
        return f"threefry({strip_parentheses(key)}, {strip_parentheses(counter)})"

    return generator.materialize(map_entries(generator, node, format_entry, keys, data))


def _emit_counter_mode(generator: CodeGenerator, node: Node, keys: Tensor) -> Tensor:
    """Return new keys or random bits: each key encrypts the flat indices of its own part of the output."""
    if not jax.config.jax_threefry_partitionable:
        raise make_unsupported_error(f"the primitive {node.name} with jax_threefry_partitionable off")
    if len(node.outputs) > 1:
        raise make_unsupported_error(f"the primitive {node.name} with several streams")
    keys = generator.materialize(keys)
    shape, dtype = get_shape_and_dtype(node.outputs[0])

    def get_entry(index: Index) -> str:
        key = keys.at(index[: keys.ndim])
        counter = ravel_index(index[keys.ndim :], shape[keys.ndim :])
        words = f"threefry({key}, {strip_parentheses(counter)})"
        return f"random_bits<{get_c_type(dtype)}>({words})" if node.name == "random_bits" else words

    return Tensor(shape, dtype, get_entry, _THREEFRY_COST)


RULES = {
    "random_bits": Rule(_emit_counter_mode, "bit_width num_streams shape"),
    "random_fold_in": Rule(_emit_fold_in),
    "random_seed": Rule(_emit_seed, "impl"),
    "random_split": Rule(_emit_counter_mode, "shape"),
    "random_unwrap": Rule(emit_bitcast),
    "random_wrap": Rule(emit_bitcast, "impl"),
}
