"""Analysis of the traced round: which estimators are unbiased for a learner and an environment."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.learner import Learner
from pmjax.core.per_run import select_run
from pmjax.core.probes import LastRound, make_probe_model, remove_environment, remove_learner
from pmjax.core.pytree_dataclass import is_fully_builtin
from pmjax.core.randomness import Now
from pmjax.core.round import BoundEnvironment, RoundRecord, RunInputs, RunModel, RunState
from pmjax.core.specialization import map_nested_learners
from pmjax.core.types import Index, PyTree
from pmjax.engines.graph import Graph
from pmjax.engines.tracing import bypass_trace_cache, get_shapes, trace_graph
from pmjax.run.problem import SimulationProblem
from pmjax.run.programs import get_cue_shapes
from pmjax.util.errors import InputError
from pmjax.util.jax_compat import copy_numpy_arrays


def is_real(value: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.floating)


def format_path(path: Any) -> str:
    """Return the dotted name of a pytree path, such as "rate.c2"."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


@jax.enable_x64(True)
def get_input_shapes(setup: SimulationProblem, learner_data: PyTree = None) -> RunInputs:
    """Return the shapes of the `RunInputs` of one run."""
    return get_shapes(
        jax.eval_shape(lambda inputs: select_run(inputs, 0), copy_numpy_arrays(setup.build_inputs(learner_data)))
    )


class _ProbeArguments(NamedTuple):
    inputs: RunInputs
    round_index: Any  # serves as the round, the run and the action
    cue: PyTree

    @jax.enable_x64(True)
    def trace_graph(self, function: Callable[..., PyTree]) -> tuple[Graph, PyTree]:
        with bypass_trace_cache(not is_fully_builtin((self.inputs.learner, self.inputs.environment))):
            return trace_graph(lambda arguments: function(*arguments), get_shapes(self))

    def select_leaves(self, *prefixes: str) -> list[bool]:
        """Return, for each leaf, whether its dotted path is one of `prefixes` or lies below one."""
        starts = tuple(f"{prefix}." for prefix in prefixes)
        return [f"{format_path(path)}.".startswith(starts) for path, _ in jax.tree.leaves_with_path(self)]


def _isolate_environment(setup: SimulationProblem) -> _ProbeArguments:
    cue = get_cue_shapes(setup.environment.script(0, 1, np.arange(1)))
    return _ProbeArguments(remove_learner(get_input_shapes(setup)), np.int32(0), cue)


def _scan_rounds(model: RunModel, index: Index, cue: PyTree) -> RoundRecord:
    """Return the records of a loop of rounds. In its graph, dependencies propagate through any number of rounds."""

    def run_round(state: RunState, t: Index) -> tuple[RunState, RoundRecord]:
        state = model.run_round(LastRound(), state, t, index, cue)
        return state._replace(accumulated=None), state.accumulated

    return lax.scan(run_round, model.init(LastRound()), jnp.arange(2, dtype=jnp.int32))[1]


class _ConstantContextEnvironment(BoundEnvironment):
    def add_context(self, state: PyTree, now: Now, cue: PyTree, n_features: int) -> Now:
        return now._replace(context=jnp.zeros(n_features, jnp.float32)) if n_features else now


class EnvironmentStructure(NamedTuple):
    """What an environment's moves depend on.

    Attributes:
        can_marginalize: the sampled outcome affects later rounds only through the learner's symbol.
        is_stationary: in addition, every round has the same mean.
        event_count: the size of `Outcome.event_probabilities`.
    """

    can_marginalize: bool
    is_stationary: bool
    event_count: int


def analyze_environment(setup: SimulationProblem) -> EnvironmentStructure:
    def run_round(inputs: RunInputs, index: Index, cue: PyTree) -> PyTree:
        model = make_probe_model(inputs)
        model = model._replace(environment=_ConstantContextEnvironment(*model.environment))
        state = model.run_round(LastRound(), model.init(LastRound()), index, index, cue)
        outcome = state.accumulated.outcome
        return jnp.asarray(outcome.event_probabilities), state.environment, outcome.mean, outcome.loss

    arguments = _isolate_environment(setup)
    graph, (event_probabilities, state, *_) = arguments.trace_graph(run_round)
    can_marginalize = not any(graph.find_dependent_outputs(arguments.select_leaves("inputs.key")))
    # The placeholder learner's data is its p.
    is_time_varying = any(graph.find_dependent_outputs(arguments.select_leaves("inputs.data", "round_index", "cue")))
    is_stationary = can_marginalize and not (is_time_varying or jax.tree.leaves(state) or setup.game.n_features)
    return EnvironmentStructure(can_marginalize, is_stationary, event_probabilities.size)


def validate_environment_fields(setup: SimulationProblem, inputs: Collection[str]) -> None:
    """Raise an InputError unless regret is smooth in `inputs`: fields of the environment, "loss" and "learner"."""
    try:
        select_run(setup.environment, 0).check_smooth(setup.game, set(inputs))
    except ValueError as error:  # as documented for user-defined environments
        raise InputError(str(error)) from error
    if (fields := set(inputs) - {"loss", "learner"}) and setup.build_inputs(None).rules.has_noiseless_observations:
        raise InputError(
            f"With sigma=0 the observations have no density, so the score in {min(fields)} does not exist. "
            "Use sensitivity with method='differences'."
        )


def changes_contexts(setup: SimulationProblem, field: str) -> bool:
    """Return whether the contexts depend on this field of the environment, other than through sampled outcomes.

    Raises:
        InputError: if they depend on it discontinuously, which no gradient estimator accounts for.
    """
    if not setup.game.n_features:
        return False

    def make_first_context(inputs: RunInputs, index: Index, cue: PyTree) -> Array | None:
        model = make_probe_model(inputs)
        now = Now(index, index, model.key)
        return model.environment.add_context(model.environment.init(), now, cue, model.rules.n_features).context

    def make_contexts(inputs: RunInputs, index: Index, cue: PyTree) -> Array | None:
        return _scan_rounds(make_probe_model(inputs), index, cue).observation.now.context

    def has_real_output(node: Any) -> bool:
        return any(is_real(value.aval.dtype) for value in node.outputs)

    arguments = _isolate_environment(setup)
    flags = arguments.select_leaves(f"inputs.environment.{field}")
    loop_graph, _ = arguments.trace_graph(make_contexts)
    first_graph, _ = arguments.trace_graph(make_first_context)
    if primitive := first_graph.find_discontinuity(flags):
        raise InputError(
            f"The contexts jump as {field} changes ({primitive!r} is applied to it), so a gradient would be "
            "biased. Use sensitivity with method='differences'."
        )
    return any(loop_graph.find_dependent_outputs(flags, has_real_output))


def find_learner_discontinuity(inputs: RunInputs, paths: list[str]) -> str | None:
    """Return the first discontinuous primitive that the learner applies to a value derived from `paths`, or None.

    Args:
        inputs: the shapes of one run's inputs.
        paths: dotted paths below "learner" or "data", or "environment" for the context.
    """

    def run_rounds(inputs: RunInputs, index: Index, cue: PyTree) -> PyTree:
        model = make_probe_model(inputs)
        learner = model.learner._replace(learner=_mask_continuous_learners(model.learner.learner))
        decision = _scan_rounds(model._replace(learner=learner), index, cue).decision
        return decision.p, decision.visible

    arguments = _ProbeArguments(remove_environment(inputs), np.int32(0), None)
    graph, _ = arguments.trace_graph(run_rounds)
    return graph.find_discontinuity(arguments.select_leaves(*(f"inputs.{path}" for path in paths)))


def _mask_continuous_learners(learner: Learner) -> Learner:
    """Replace the methods of each nested learner that declares itself `continuous` by sums of their real inputs.

    That keeps the dependencies, and hides the comparisons that the declaration covers.
    """
    if not learner.continuous:
        return map_nested_learners(_mask_continuous_learners, learner)

    def mask_method(method: Callable[..., PyTree]) -> Callable[..., PyTree]:
        def call_masked(*arguments: PyTree) -> PyTree:
            total = sum(jnp.sum(leaf) for leaf in jax.tree.leaves((learner, arguments)) if is_real(leaf))
            shapes = jax.eval_shape(lambda: method(*arguments))
            return jax.tree.map(lambda x: jnp.full(x.shape, total if is_real(x.dtype) else 0, x.dtype), shapes)

        return call_masked

    method_names = "init", "probabilities", "decide", "update"
    return learner.replace_unchecked(**{name: mask_method(getattr(learner, name)) for name in method_names})
