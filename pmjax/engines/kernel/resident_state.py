"""The arrays of a thread's state that stay in global memory, because only a warp-cooperative rare loop changes them.

A solver's warm start is such an array. Most rounds read only part of it, and copying it through registers would spill.
"""

from typing import NamedTuple

from pmjax.engines.graph import Value
from pmjax.engines.interface import Program
from pmjax.engines.kernel.rules.control import is_large_rare_loop


class ResidentState(NamedTuple):
    indices: dict[Value, int]  # for each loop output that is updated in place, its index in the state
    stale_values: set[Value]  # computed from those arrays before their loop, and used after it


def find_resident_state(program: Program) -> ResidentState:
    """Return the arrays that a large rare loop carries from the old state directly to the new state."""
    graph = program.round
    old_state = graph.inputs[len(program.prepare.outputs) :][: len(graph.outputs)]
    state_indices = {pair: index for index, pair in enumerate(zip(old_state, graph.outputs, strict=True))}
    resident = ResidentState({}, set())
    for position, loop in enumerate(graph.nodes):
        if not is_large_rare_loop(loop):
            continue
        used_later = {value for node in graph.nodes[position + 1 :] for value in node.inputs} | set(graph.outputs)
        derived_values = set()
        for old, new in zip(loop.split_loop_inputs(loop.inputs).carry, loop.outputs, strict=True):
            if (old, new) in state_indices and old not in used_later and old.aval.size > 1:
                resident.indices[new] = state_indices[old, new]
                derived_values.add(old)
        for node in graph.nodes[:position]:
            if not derived_values.isdisjoint(node.inputs):
                derived_values.update(node.outputs)
        resident.stale_values.update((derived_values & used_later) - resident.indices.keys())
    return resident
