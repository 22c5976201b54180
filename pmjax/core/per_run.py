"""Fields of a learner or an environment whose value differs between runs."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from pmjax.core.types import HostOrDeviceArray, PyTree
from pmjax.util.errors import InputError
from pmjax.util.labels import Labels, split_labels
from pmjax.util.validation import is_traced, validate_real_array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class PerRun:
    """The result of `per_run`: `values` is [seeds, ...], and `labels` are the column labels of a DataFrame."""

    values: HostOrDeviceArray
    labels: Labels | None = field(default=None, metadata={"static": True})

    def __repr__(self) -> str:
        if not isinstance(self.values, np.ndarray):
            return f"per_run({self.values!r})"
        digest = hashlib.sha256(self.values.tobytes()).hexdigest()[:8]
        return f"per_run({'x'.join(map(str, self.values.shape))}, {digest})"


def per_run(values: Any) -> Any:
    """Give a non-static field of a learner or an environment one value per run. `values` is [seeds, ...].

    Up to rounding, run i is what it would be if all runs shared `values[i]`. `Result.per_run` stores the values.

    >>> import pmjax as pm
    >>> environment = pm.Stochastic(per_run([[0.1, 0.9], [0.5, 0.5], [0.9, 0.1]]))
    >>> r = pm.simulate(pm.games.apple_tasting(), pm.BOBWGlobal(c2=per_run([0.1, 0.3, 1])), environment, 100, seeds=3)
    >>> r.per_run["c2"].tolist()
    [0.1, 0.3, 1.0]
    """
    values, labels = split_labels(values)
    array = validate_real_array("per_run's argument", values)
    if not array.ndim or not array.size:
        raise InputError(f"per_run got {values!r:.60}. Pass a list or an array with one value for each run.")
    if not is_traced(array) and np.asarray(values).dtype.kind != "f":
        array = np.array(values)  # integers stay integers
    return PerRun(array, labels if array.ndim > 1 else None)


def is_per_run(value: object) -> bool:
    return isinstance(value, PerRun)


def get_per_run_values(tree: PyTree) -> dict[str, HostOrDeviceArray]:
    """Return the values of each `PerRun` in `tree`, keyed by its path joined with underscores."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="_"): leaf.values
        for path, leaf in jax.tree.leaves_with_path(tree, is_per_run)
        if is_per_run(leaf)
    }


def select_run(tree: PyTree, run: int) -> PyTree:
    """Return `tree` with each `PerRun` replaced by its value at index `run`. Host scalars become Python numbers."""

    def select_value(leaf: Any) -> Any:
        if not is_per_run(leaf):
            return leaf
        value = leaf.values[run]
        return value.item() if isinstance(value, np.generic) else value

    return jax.tree.map(select_value, tree, is_leaf=is_per_run)


def flatten_per_run(tree: PyTree) -> tuple[list[Any], tuple[bool, ...], Any]:
    """Return the leaves of `tree`, a mask of those with a leading run axis, and the structure of one run's tree."""
    leaves, structure = jax.tree.flatten(tree, is_per_run)
    arrays = [leaf.values if is_per_run(leaf) else leaf for leaf in leaves]
    return arrays, tuple(map(is_per_run, leaves)), structure
