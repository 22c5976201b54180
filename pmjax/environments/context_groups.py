"""The comparator of logged contexts: the action with the least cumulative loss in each distinct context.

A round's *comparator gap* is the increase of that cumulative loss, minus the round's minimum loss.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.rules import Outcome
from pmjax.core.types import Index

_CHUNK_ENTRY_COUNT = 2**20


def group_contexts(contexts: np.ndarray) -> np.ndarray | None:
    """Return the group of each round, int32 [runs, rounds], for `contexts` [runs, rounds, D].

    The contexts that occur more than once in a run are numbered from 1. The others, and those with NaN, are in group
    0. The result is None if every round is in group 0.
    """
    groups = np.zeros(contexts.shape[:2], np.int32)
    multipliers = np.random.default_rng(0).integers(2**63, size=contexts.shape[-1], dtype=np.uint64) * 2 + 1
    for run_groups, run_contexts in zip(groups, contexts, strict=True):
        rows = run_contexts + 0.0  # turns -0.0 into 0.0
        hashes = np.sort(rows.view(f"u{rows.itemsize}") @ multipliers)
        if (hashes[1:] != hashes[:-1]).all():
            continue
        is_logged = ~np.isnan(rows[:, 0])
        row_bytes = rows[is_logged].view(f"V{rows[0].nbytes}")[:, 0]
        _, inverse, counts = np.unique(row_bytes, return_inverse=True, return_counts=True)
        run_groups[is_logged] = (np.cumsum(counts > 1) * (counts > 1))[inverse]
    return groups if groups.any() else None


def compute_comparator_gaps(
    groups: np.ndarray, outcomes: np.ndarray, compute_losses: Callable[[np.ndarray], np.ndarray], action_count: int
) -> np.ndarray:
    """Return the comparator gap of each round, float32 [rounds], in one run whose outcomes are known on the host.

    The rounds are sorted by group and processed in chunks, so that memory does not grow with rounds × actions.

    Args:
        groups: [rounds], from `group_contexts`.
        outcomes: [rounds, ...].
        compute_losses: a function from some rows of `outcomes` to their losses, [rows, action_count].
    """
    comparator_gaps = np.zeros(len(groups), np.float32)
    sorted_rounds = np.argsort(groups, kind="stable")[np.count_nonzero(groups == 0) :]
    chunk_size = _CHUNK_ENTRY_COUNT // action_count
    previous_group = 0
    previous_gaps = np.zeros(action_count)
    for start in range(0, len(sorted_rounds), chunk_size):
        rounds = sorted_rounds[start : start + chunk_size]
        chunk_groups = groups[rounds]
        losses = compute_losses(outcomes[rounds])
        gaps = losses - losses.min(axis=1, keepdims=True)
        if chunk_groups[0] == previous_group:
            gaps[0] += previous_gaps
        group_starts = np.searchsorted(chunk_groups, chunk_groups)
        cumulative_gaps = np.cumsum(gaps, axis=0)
        cumulative_gaps -= (cumulative_gaps - gaps)[group_starts]
        minima = cumulative_gaps.min(axis=1)
        comparator_gaps[rounds] = np.where(group_starts == np.arange(len(rounds)), minima, np.diff(minima, prepend=0))
        previous_group = chunk_groups[-1]
        previous_gaps = cumulative_gaps[-1] - minima[-1]
    return comparator_gaps


def update_group_gaps(group_gaps: Array, group: Index, outcome: Outcome) -> tuple[Array, Outcome]:
    """Add a round to its group on the device, for outcomes that the host does not know.

    Args:
        group_gaps: [groups + 1, 2, k], each group's cumulative losses minus their minimum, with and without corruption.

    Returns:
        The new `group_gaps`, and `outcome` with its comparator gaps.
    """
    losses = jnp.stack([outcome.loss, outcome.loss if outcome.clean_loss is None else outcome.clean_loss])
    gaps = group_gaps[group] + (losses - losses.min(axis=1, keepdims=True))
    comparator_gaps = gaps.min(axis=1)
    new_gaps = jnp.where(group > 0, gaps - comparator_gaps[:, None], 0)
    return group_gaps.at[group].set(new_gaps), outcome._replace(
        comparator_gap=comparator_gaps[0], clean_comparator_gap=comparator_gaps[1]
    )
