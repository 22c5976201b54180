"""A run as a differentiable function of its parameters: the leaves of the learner and the environment, and the loss."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pmjax.core.per_run import flatten_per_run, select_run
from pmjax.core.round import RunInputs, RunModel
from pmjax.core.rules import Rules
from pmjax.core.types import Index, Key, PyTree
from pmjax.engines.lanes.mapping import map_runs


class StaticConfig(NamedTuple):
    """Everything that determines the structure of the computation.

    Attributes:
        structure: the pytree structure of (learner, environment, loss), whose leaves are the parameters.
        is_per_run: for each parameter, whether it has a row for each run.
        is_loss_dependent: for each leaf of the learner's data, whether it is taken from `DifferentiableRun.loss_data`.
        marginalize: whether the score is that of what each round revealed, and not of the whole outcome.
    """

    horizon: int
    run_count: int
    structure: Any
    is_per_run: tuple[bool, ...]
    is_loss_dependent: tuple[bool, ...]
    marginalize: bool


class RunConstants(NamedTuple):
    """The arrays that are never differentiated. `script` covers the whole horizon."""

    learner_data: PyTree
    rules: Rules
    key: Key
    script: PyTree


class DifferentiableRun(NamedTuple):
    """One run. `loss_data` is the concatenation of the leaves of the learner's data that depend on the loss matrix."""

    run_index: Index
    constants: RunConstants
    parameters: list[Array]
    loss_data: Array

    def make_model(self, config: StaticConfig) -> RunModel:
        learner, environment, loss = jax.tree.unflatten(config.structure, self.parameters)
        environment = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, environment)
        rules = dataclasses.replace(self.constants.rules, loss=loss.astype(float))

        leaves, structure = jax.tree.flatten(self.constants.learner_data)
        offset = 0
        for index, leaf in enumerate(leaves):
            if config.is_loss_dependent[index]:
                leaves[index] = self.loss_data[offset : offset + leaf.size].reshape(leaf.shape)
                offset += leaf.size
        data = select_run(jax.tree.unflatten(structure, leaves), self.run_index)  # type: ignore[arg-type]
        horizon = jnp.asarray(config.horizon)
        return RunModel.from_inputs(RunInputs(learner, data, environment, rules, horizon, self.constants.key))

    def get_cue(self, t: Index) -> PyTree:
        return jax.tree.map(lambda x: x[t], self.constants.script)

    def substitute_parameters(self, mask: Sequence[bool], values: list[Array], loss_data: Array) -> DifferentiableRun:
        """Return the run with `values` in place of the parameters that `mask` selects."""
        return self._replace(parameters=replace_masked(self.parameters, mask, values), loss_data=loss_data)


def replace_masked[T](items: Sequence[T], mask: Sequence[bool], values: Sequence[T]) -> list[T]:
    """Return `items` with those that `mask` selects replaced by successive `values`."""
    remaining = iter(values)
    return [next(remaining) if is_selected else item for item, is_selected in zip(items, mask, strict=True)]


def map_differentiable_runs(
    function: Callable[[DifferentiableRun], PyTree],
    config: StaticConfig,
    constants: RunConstants,
    parameters: list[Array],
    loss_data: Array,
) -> PyTree:
    """Return the results of `function` for all runs, stacked along axis 0."""
    script_leaves, is_script_per_run, script_structure = flatten_per_run(constants.script)
    leaves = [*parameters, *script_leaves]
    is_per_run = (*config.is_per_run, *is_script_per_run)

    def apply_to_run(run_index: Index, rows: list[Array]) -> PyTree:
        run_leaves = replace_masked(leaves, is_per_run, rows)
        run_constants = constants._replace(script=jax.tree.unflatten(script_structure, run_leaves[len(parameters) :]))
        return function(DifferentiableRun(run_index, run_constants, run_leaves[: len(parameters)], loss_data))

    per_run_leaves = [leaf for leaf, is_selected in zip(leaves, is_per_run, strict=True) if is_selected]
    return map_runs(apply_to_run, jnp.arange(config.run_count, dtype=jnp.int32), per_run_leaves)
