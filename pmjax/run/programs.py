"""Tracing of a run into an engine's `Program`, cached until the traced code may have changed.

pmjax's classes read only their arguments, so their trace depends only on types and shapes. User code may also read a
global or a closure. It is traced in isolation on every call, and its fingerprint is part of the cache key.
"""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from pmjax.core.accumulators import Recorder
from pmjax.core.per_run import flatten_per_run
from pmjax.core.probes import LastRound, make_probe_model, remove_environment, remove_learner
from pmjax.core.pytree_dataclass import is_fully_builtin
from pmjax.core.round import RunInputs
from pmjax.core.types import Index, PyTree
from pmjax.engines.fingerprint import Fingerprint
from pmjax.engines.interface import Program
from pmjax.engines.tracing import bypass_trace_cache, get_shapes, trace_graph, trace_user_graph

_INDEX = jax.ShapeDtypeStruct((), np.int32)


class _ComponentCode(NamedTuple):
    role: str  # "learner" or "environment"
    fingerprint: Fingerprint
    output_structure: object


type UserCode = tuple[_ComponentCode, ...]


class TracedSimulation(NamedTuple):
    """A traced simulation.

    Attributes:
        snapshot, totals: the name and shape of each output of those graphs of `program`, in output order.
        user_code: the fingerprints of the "learner" and the "environment", for those that are user-defined.
    """

    program: Program
    snapshot: dict[str, jax.ShapeDtypeStruct]
    totals: dict[str, jax.ShapeDtypeStruct]
    user_code: dict[str, Fingerprint]


def trace_simulation(
    inputs: RunInputs, is_per_run: tuple[bool, ...], recorder: Recorder, script: PyTree
) -> TracedSimulation:
    """Return the program of a simulation.

    Args:
        inputs: the inputs of one run.
        is_per_run: for each leaf of `inputs`, whether it differs between runs.
        recorder: the accumulator, which names the quantities to record at each checkpoint.
        script: any segment of the environment's script.
    """
    cue = get_cue_shapes(script)
    shapes, structure = jax.tree.flatten((get_shapes(inputs), cue))
    is_cue_per_run = flatten_per_run(script)[1]
    return _trace(structure, tuple(shapes), is_per_run, recorder, is_cue_per_run, fingerprint_user_code(inputs, cue))


def get_cue_shapes(script: PyTree) -> PyTree:
    """Return the shapes of the entry of `script` for one run and one round."""
    leaves, is_per_run, structure = flatten_per_run(script)
    pairs = zip(leaves, is_per_run, strict=True)
    return jax.tree.unflatten(
        structure, [jax.ShapeDtypeStruct(x.shape[1 + per_run :], x.dtype) for x, per_run in pairs]
    )


@jax.enable_x64(True)
def fingerprint_user_code(inputs: RunInputs, cue: PyTree, include_derivatives: bool = False) -> UserCode | None:
    """Return fingerprints of what a user-defined learner and environment compute now, or None if both are built in.

    Each is traced on its own inputs alone. `include_derivatives` also covers the JVPs, which may have custom rules.
    """
    isolated = {}
    if not is_fully_builtin(inputs.learner):
        isolated["learner"] = remove_environment(inputs), None
    if not is_fully_builtin(inputs.environment):
        isolated["environment"] = remove_learner(inputs), cue
    return (
        tuple(_fingerprint_component(role, *arguments, include_derivatives) for role, arguments in isolated.items())
        or None
    )


def _fingerprint_component(role: str, inputs: RunInputs, cue: PyTree, include_derivatives: bool) -> _ComponentCode:
    graph, outputs = trace_user_graph(_run_probe, get_shapes(inputs), _INDEX, cue)
    if include_derivatives:
        try:
            graph, outputs = trace_user_graph(_run_probe_jvp, get_shapes(inputs), _INDEX, cue)
        except ValueError, TypeError, NotImplementedError:
            # The derivative that failed may not be requested. A unique key bypasses the caches.
            return _ComponentCode(role, Fingerprint.from_graphs(graph), object())
    return _ComponentCode(role, Fingerprint.from_graphs(graph), str(jax.tree.structure(outputs)))


def _run_probe(inputs: RunInputs, index: Index, cue: PyTree) -> PyTree:
    """Return the results of every method of the learner and the environment, over one round."""
    model = make_probe_model(inputs)
    state = model.run_round(LastRound(), model.init(LastRound()), index, index, cue)
    environment_results = model.environment.report(state.environment), model.environment.totals(state.environment)
    return state, model.learner.totals(state.learner), environment_results


def _run_probe_jvp(inputs: RunInputs, index: Index, cue: PyTree) -> PyTree:
    tangents = jax.tree.map(lambda x: x if x.dtype.kind == "f" else np.zeros(x.shape, jax.dtypes.float0), inputs)
    return jax.jvp(lambda inputs: _run_probe(inputs, index, cue), (inputs,), (tangents,))


@lru_cache(maxsize=128)
@jax.enable_x64(True)
def _trace(
    structure: Any,
    shapes: tuple[jax.ShapeDtypeStruct, ...],
    is_per_run: tuple[bool, ...],
    recorder: Recorder,
    is_cue_per_run: tuple[bool, ...],
    user_code: UserCode | None,
) -> TracedSimulation:
    inputs, cue = jax.tree.unflatten(structure, shapes)
    with bypass_trace_cache(user_code is not None):
        prepare, model = trace_graph(partial(recorder.make_model), inputs)
        init, state = trace_graph(lambda model: model.init(recorder), model)
        step, _ = trace_graph(lambda model, *args: model.run_round(recorder, *args), model, state, _INDEX, _INDEX, cue)
        snapshot, snapshot_shapes = trace_graph(partial(recorder.read_checkpoint), model, state)
        totals, total_shapes = trace_graph(partial(recorder.read_totals), model, state)
    program = Program(prepare, init, step, snapshot, totals, is_per_run, is_cue_per_run)
    fingerprints = {code.role: code.fingerprint for code in user_code or ()}
    return TracedSimulation(program, snapshot_shapes, total_shapes, fingerprints)
