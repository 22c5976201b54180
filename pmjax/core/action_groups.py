"""Groups of equivalent actions, and conversions between weights on groups and weights on actions."""

from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.types import ActionVector, HostOrDeviceArray
from pmjax.games.analysis import analyze
from pmjax.games.game import Game
from pmjax.util.names import check_names

type ActionSubset = Literal["pareto", "needed", "useful", "all"]

_MAX_GROUPS_FOR_MATMUL = 16  # with more groups, a gather is faster than a matrix product


def select_action_groups(game: Game, subset: ActionSubset) -> list[list[int]]:
    """Return the actions of `subset`, in groups that have equal losses and feedback. "all" has one action per group."""
    check_names("choice of actions", [subset], get_args(ActionSubset.__value__))
    analysis = analyze(game)
    if subset == "all":
        return [[action] for action in range(game.n_actions)]
    if subset == "pareto":
        return [group for group in analysis.needed if group[0] in analysis.pareto]
    return analysis.useful if subset == "useful" else analysis.needed


def make_share_matrix(groups: list[list[int]], action_count: int) -> np.ndarray:
    """Return [action_count, len(groups)]: each column is the uniform distribution on one group."""
    shares = np.zeros((len(groups), action_count))
    for row, group in zip(shares, groups, strict=True):
        row[group] = 1 / len(group)
    return shares.T


def expand_to_actions(shares: HostOrDeviceArray, weights: Array) -> ActionVector:
    """Return `shares @ weights`, [k], for a share matrix [k, groups]. An action in no group gets 0."""
    action_count, group_count = shares.shape
    if action_count == group_count:
        return weights
    if group_count <= _MAX_GROUPS_FOR_MATMUL:
        return jnp.matmul(shares, weights)
    return shares.max(axis=1) * jnp.asarray(weights).at[shares.argmax(axis=1)].get(mode="promise_in_bounds")


def sum_over_groups(shares: HostOrDeviceArray, p: ActionVector) -> Array:
    """Return each group's total of `p`, which must be constant within groups. It inverts `expand_to_actions`."""
    if shares.shape[1] <= _MAX_GROUPS_FOR_MATMUL:
        return p @ jnp.where(shares > 0, 1.0, 0.0)
    return p.at[shares.argmax(axis=0)].get(mode="promise_in_bounds") / shares.max(axis=0)
