"""The passes over graphs, and their fingerprints."""

import jax
import jax.numpy as jnp
import numpy as np
from engines.differential import CASES

from pmjax.engines.fingerprint import Fingerprint
from pmjax.engines.graph import Graph


def trace_scalar_function(function):
    return Graph(jax.make_jaxpr(function)(1.0))


def test_fingerprints_of_cases_are_distinct_and_not_opaque():
    with jax.enable_x64(True):
        graphs = [Graph(jax.make_jaxpr(function)(*(arg[0] for arg in args))) for function, args in CASES.values()]
        fingerprints = [Fingerprint.from_graphs(graph) for graph in graphs]
    assert len({fingerprint.digest for fingerprint in fingerprints}) == len(CASES)
    assert not any(fingerprint.opaque_parameters for fingerprint in fingerprints)


def test_fingerprint_distinguishes_parameters_of_high_level_primitive():
    def fingerprint_search(side):
        return Fingerprint.from_graphs(trace_scalar_function(lambda x: jnp.searchsorted(np.arange(3.0), x, side)))

    assert fingerprint_search("left") == fingerprint_search("left") != fingerprint_search("right")


def test_graph_removes_dead_code_but_keeps_effects():
    def print_and_discard(x):
        jnp.cos(x) * np.arange(3.0)
        jax.debug.print("{}", jnp.sin(x))
        return x

    graph = trace_scalar_function(print_and_discard)
    assert [node.name for node in graph.nodes] == ["sin", "debug_print"]
    assert not graph.constants


def test_find_discontinuity_reports_comparison_but_not_print():
    assert trace_scalar_function(lambda x: jax.debug.print("{}", x) or 2 * x).find_discontinuity([True]) is None
    assert trace_scalar_function(lambda x: 1.0 * (x > 0)).find_discontinuity([True]) == "gt"
