"""Any learner's `update`, applied to an observation that arrives after later rounds have been decided.

The *decided state* is the state that `decide` returns and `update` receives. Its leaves are of two kinds, which the
traces of the two methods distinguish:

- A leaf that `update` changes is a statistic of the observations, such as a cumulative loss estimate. A late `update`
  receives its *current* value.
- A leaf that only `decide` sets is a quantity of its round, such as p, the estimator G or a clip bound. A late `update`
  receives the value that was *stored* in the round of the action, and the next `decide` receives the latest value.

An observation is therefore weighted exactly as it would have been without a delay, and the estimates stay unbiased.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from pmjax.core.bound_learner import BoundLearner
from pmjax.core.dataflow import Dataflow
from pmjax.core.learner import Decision, DelayedObservation, Learner, Observation
from pmjax.core.pytree_dataclass import is_fully_builtin
from pmjax.core.randomness import Now
from pmjax.core.specialization import map_nested_learners, walk_learners
from pmjax.core.types import PyTree
from pmjax.util.errors import InputError

_RECOMPUTED_P_REASON = "update takes the probabilities from the current state instead of observation.p"


class DelayedUpdate:
    """`learner.update`, split into `make_record`, which reads the stored leaves, and `apply_record`.

    Args:
        observation: any observation with the shapes and dtypes of the game's.

    Raises:
        InputError: if the learner's code does not show that a late `update` is correct.
    """

    @jax.enable_x64(False)
    def __init__(self, learner: BoundLearner, observation: Observation) -> None:
        self._learner = learner.learner
        is_trusted = all(map(_supports_delay, walk_learners(self._learner)))
        updater = learner if is_trusted else learner._replace(learner=self._forbid_deciding(self._learner))
        state = learner.init()
        observation = _to_delayed_observation(observation)

        def decide(state: PyTree, now: Now) -> tuple[PyTree, Array]:
            decision = learner.decide(state, now, len(observation.p))
            return jax.tree.map(jnp.asarray, decision.state), decision.p

        def update(decided_state: PyTree, observation: Observation) -> PyTree:
            return updater.update(state, Decision(observation.p, decided_state), observation)

        self._decide = Dataflow(decide, state, observation.now)
        self._update = Dataflow(update, self._decide.result[0], observation)
        self._state_paths = _get_paths(state)
        self._decided_paths = _get_paths(self._decide.result[0])

        # Indices into the state are called `index`, and indices into the decided state `position`.
        self._positions = [self._find_position(index) for index in range(len(self._state_paths))]
        self._statistics = [index for index in range(len(self._positions)) if self._is_statistic(index)]
        self._outputs = [self._update.outputs[index] for index in self._statistics]
        self._current_inputs = {
            position: self._update.inputs[position]
            for index, position in enumerate(self._positions)
            if index in self._statistics or not self._is_set_by_decide(index)
        }
        required_inputs = frozenset().union(*map(self._update.get_dependencies, self._outputs))
        stored_inputs = required_inputs.difference(self._current_inputs.values())
        self._stored_inputs = [variable for variable in self._update.inputs if variable in stored_inputs]
        if len({self._positions[index] for index in self._statistics}) < len(self._statistics):
            raise self._make_error(
                "decide returns a state in which the arrays that update changes cannot be identified"
            )
        if not is_trusted:
            for index in self._statistics:
                self._check_statistic(index)
            self._check_propensity(observation)

    @property
    def record_types(self) -> list[jax.ShapeDtypeStruct]:
        """The shapes and dtypes of the result of `make_record`."""
        return [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in self._record_variables]  # type: ignore[attr-defined]

    def carry_state(self, decided_state: PyTree) -> PyTree:
        """Return the state that the next `decide` receives."""
        leaves = jax.tree.leaves(decided_state)
        return jax.tree.unflatten(jax.tree.structure(self._update.result), [leaves[i] for i in self._positions])

    def select_stored_leaves(self, decided_state: PyTree) -> dict[str, Array]:
        """Return, by path, the leaves of a round's decided state that its `update` needs later."""
        leaves = zip(self._decided_paths, jax.tree.leaves(decided_state), self._update.inputs, strict=False)
        return {path: leaf for path, leaf, variable in leaves if variable in self._stored_inputs}

    def make_record(self, stored_leaves: dict[str, Array], observation: Observation) -> list[Array]:
        """Return the arrays that `apply_record` needs from a round: its `select_stored_leaves` and its observation."""
        state_leaves: list[Any] = [stored_leaves.get(path) for path in self._decided_paths]
        leaves = state_leaves + jax.tree.leaves(_to_delayed_observation(observation))
        values = dict(zip(self._update.inputs, leaves, strict=True))
        return self._update.compute_outputs({x: values[x] for x in self._stored_inputs}, self._record_variables)

    def apply_record(self, decided_state: PyTree, record: Sequence[Array]) -> PyTree:
        """Return the latest `decided_state`, with its statistics updated by the round that `record` describes."""
        leaves, structure = jax.tree.flatten(decided_state)
        values = dict(zip(self._record_variables, record, strict=True))
        values |= {variable: leaves[position] for position, variable in self._current_inputs.items()}
        for index, leaf in zip(self._statistics, self._update.compute_outputs(values, self._outputs), strict=True):
            leaves[self._positions[index]] = leaf
        return jax.tree.unflatten(structure, leaves)

    @cached_property
    def _record_variables(self) -> list[Var]:
        """The stored inputs or, if they are smaller, the intermediate results, such as a loss estimate instead of G."""
        intermediates = self._update.find_frontier(self._outputs, set(self._current_inputs.values()))
        return min(intermediates, self._stored_inputs, key=lambda variables: count_bytes([x.aval for x in variables]))

    def _find_position(self, index: int) -> int:
        """Return the position in the decided state of the state's leaf `index`."""
        path = self._state_paths[index]
        state_input = self._decide.inputs[index]
        positions = range(len(self._decided_paths))
        decided_outputs = self._decide.outputs
        matches = [i for i in positions if _have_same_type(decided_outputs[i].aval, state_input.aval)]
        same_path = [i for i in matches if self._decided_paths[i] == path]
        if same_path and self._decided_paths == self._state_paths:
            return index
        returned_by_update = [i for i in matches if self._update.inputs[i] is self._update.outputs[index]]
        returned_by_decide = [i for i in matches if decided_outputs[i] is state_input]
        derived = [i for i in same_path if state_input in self._decide.get_dependencies(decided_outputs[i])]
        for candidates in returned_by_update, returned_by_decide, derived:
            if len(candidates) == 1:
                return candidates[0]
        raise self._make_error(f"state{path} cannot be identified in the state that decide returns")

    def _is_set_by_decide(self, index: int) -> bool:
        return self._decide.outputs[self._positions[index]] is not self._decide.inputs[index]

    def _is_statistic(self, index: int) -> bool:
        """Return whether `update` changes leaf `index`, and `decide` keeps or reads the result."""
        is_updated = self._update.outputs[index] is not self._update.inputs[self._positions[index]]
        state_input = self._decide.inputs[index]
        return is_updated and any(state_input in self._decide.get_dependencies(x) for x in self._decide.outputs)

    def _check_statistic(self, index: int) -> None:
        """Reject a statistic that is correct only if `decide` and `update` alternate."""
        name = f"state{self._state_paths[index]}"
        if self._is_set_by_decide(index):
            raise self._make_error(f"both decide and update change {name}", can_declare=True)
        current_input = self._update.inputs[self._positions[index]]
        is_accumulated = current_input in self._update.get_dependencies(self._update.outputs[index])
        state_input = self._decide.inputs[index]
        derived_leaves = [x for x in self._decide.outputs[:-1] if state_input in self._decide.get_dependencies(x)]
        if not is_accumulated and len(derived_leaves) > 1:
            raise self._make_error(f"update overwrites {name}, from which decide derives other state", can_declare=True)

    def _check_propensity(self, observation: Observation) -> None:
        """Reject an `update` that ignores `observation.p`, and repeats the computation of p on the current state."""
        observation_paths = _get_paths(observation)
        p_input = self._update.inputs[len(self._decided_paths) + observation_paths.index(".p")]
        if p_input in self._stored_inputs:
            return
        now_paths = [path for path in observation_paths if path.startswith(".now.")]
        decide_hashes = self._decide.hash_expressions([*range(len(self._state_paths)), *map(hash, now_paths)])
        *decided_hashes, p_hash = (decide_hashes[x] if isinstance(x, Var) else id(x) for x in self._decide.outputs)
        update_hashes = self._update.hash_expressions([*decided_hashes, *map(hash, observation_paths)])
        statistic_inputs = {self._update.inputs[self._positions[index]] for index in self._statistics}
        copies_of_p = [variable for variable, value in update_hashes.items() if value == p_hash]
        if any(statistic_inputs & self._update.get_dependencies(variable) for variable in copies_of_p):
            raise self._make_error(_RECOMPUTED_P_REASON, can_declare=True)

    def _forbid_deciding(self, learner: Learner) -> Learner:
        """Return `learner` with methods that reject an `update` which recomputes p from the current state."""

        def reject_call(*arguments: Any) -> NoReturn:
            raise self._make_error(_RECOMPUTED_P_REASON, can_declare=True)

        learner = map_nested_learners(self._forbid_deciding, learner)
        return learner.replace_unchecked(probabilities=reject_call, decide=reject_call)

    def _make_error(self, reason: str, can_declare: bool = False) -> InputError:
        learner = next(learner for learner in walk_learners(self._learner) if not learner.is_specialized)
        remedy = "Keep what decide sets and what update changes in separate arrays of one structure."
        if can_declare:
            remedy = "If update is correct for a late observation, set `supports_delay = True` in the class."
        return InputError(f"{type(learner).__name__} cannot learn from delayed feedback: {reason}. {remedy}")


def count_bytes(types: Sequence[Any]) -> int:
    """Return the total size of arrays with the given shapes and dtypes."""
    return sum(array_type.size * array_type.dtype.itemsize for array_type in types)


def _supports_delay(learner: Learner) -> bool:
    """Return whether `learner` needs no check. An adapter depends on the learner in it, which is asked separately."""
    return learner.is_specialized or learner.supports_delay or is_fully_builtin(learner)


def _to_delayed_observation(observation: Observation) -> DelayedObservation:
    """Return `observation` with zeros for absent residuals, so that its structure depends only on the game."""
    now = observation.now
    if now.context is not None and now.context_residual is None:
        observation = observation._replace(now=now._replace(context_residual=jnp.zeros_like(now.context)))
    if observation.symbol.dtype.kind == "f" and observation.symbol_residual is None:
        observation = observation._replace(symbol_residual=jnp.zeros_like(observation.symbol))
    return DelayedObservation(*observation)


def _get_paths(tree: PyTree) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _have_same_type(first: Any, second: Any) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype
