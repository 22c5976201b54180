"""Content digests of graphs and arrays, equal in every process and on every machine."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from pmjax.engines.graph import Graph
from pmjax.util.digest import compute_digest


@dataclass(frozen=True)
class Fingerprint:
    """The identity of what some graphs compute, independent of the Python objects that they were traced from.

    Attributes:
        digest: a hash of the nodes, parameters, types and constants.
        opaque: the parameters that cannot be hashed by content, such as the function behind a callback.
    """

    digest: str
    opaque_parameters: tuple[object, ...] = field(hash=False)

    @classmethod
    def from_graphs(cls, *graphs: Graph) -> Fingerprint:
        opaque_parameters: list[object] = []
        tokens = (token for graph in graphs for token in _serialize_graph(graph, opaque_parameters))
        digest = compute_digest(to_raw_array(token) if isinstance(token, jax.Array) else token for token in tokens)
        return cls(digest, tuple(opaque_parameters))


def to_raw_array(array: Any) -> np.ndarray:
    """Return `array` as a NumPy array. A PRNG key becomes its key data."""
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def from_raw_array(raw: Any, dtype: Any) -> Any:
    """Invert `to_raw_array`. This also restores a `dtype`, such as bfloat16, that a .npy file stores as raw bytes."""
    is_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(raw, dtype=dtype) if is_key else raw.view(dtype)


def _serialize_graph(graph: Graph, opaque_parameters: list[object]) -> Iterator[Any]:
    """Yield the items that identify `graph`, and append to `opaque_parameters` those that have no stable content."""
    indices = {value: index for index, value in enumerate([*graph.inputs, *graph.constants])}
    yield [(value.aval.shape, value.aval.dtype) for value in indices]
    for constant in graph.constants.values():
        is_host_array = hasattr(constant, "__array__") and not isinstance(constant, jax.Array)
        yield np.asarray(constant) if is_host_array else constant
    for node in graph.nodes:
        yield node.name, [indices[value] for value in node.inputs]
        for name, parameter in sorted(node.params.items()):
            is_subgraph = node.graphs and name.endswith(("jaxpr", "branches"))
            if not is_subgraph:
                yield name
                yield from _serialize_parameter(parameter, opaque_parameters)
        for subgraph in node.graphs:
            yield from _serialize_graph(subgraph, opaque_parameters)
        for value in node.outputs:
            indices[value] = len(indices)
    yield [indices[value] for value in graph.outputs]


def _serialize_parameter(parameter: Any, opaque_parameters: list[object]) -> Iterator[Any]:
    if isinstance(parameter, None | int | float | str | np.dtype | np.ndarray | np.generic | jax.Array):
        yield parameter
    elif isinstance(parameter, Jaxpr):
        yield from _serialize_graph(Graph(parameter), opaque_parameters)
    elif isinstance(parameter, tuple | list) and type(parameter).__str__ is object.__str__:
        # A PRNG implementation is also a tuple, of functions, but its own `__str__` identifies it.
        yield len(parameter)
        for item in parameter:
            yield from _serialize_parameter(item, opaque_parameters)
    elif callable(parameter) or " at 0x" in str(parameter):
        opaque_parameters.append(parameter)
    else:
        yield str(parameter)
