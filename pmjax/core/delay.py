"""Delivery of feedback on a `FeedbackSchedule`, through a ring buffer with one row for each pending round."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pmjax.core.bound_learner import BoundLearner
from pmjax.core.delayed_update import DelayedUpdate, count_bytes
from pmjax.core.environment import FeedbackSchedule
from pmjax.core.learner import Observation
from pmjax.core.types import Index, PyTree
from pmjax.util.validation import check_limit

MAX_DELAY = 100_000  # also the largest batch size, and an agent's largest `max_pending`
MAX_BUFFER_BYTES = 2**26  # for each run

type FeedbackBuffer = list[Array]
"""For each array of a `DelayedUpdate` record, [max_pending, ...]. Round t has row t % max_pending."""


def make_feedback_buffer(schedule: FeedbackSchedule, learner: BoundLearner, observation: Observation) -> FeedbackBuffer:
    """Return an empty buffer for observations with the shapes and dtypes of `observation`."""
    record_types = DelayedUpdate(learner, observation).record_types
    byte_count = schedule.max_pending * count_bytes(record_types)
    check_limit(byte_count, MAX_BUFFER_BYTES, "bytes of pending feedback in a run", "Reduce delay or batch_size.")
    with jax.enable_x64(True):
        return [jnp.zeros((schedule.max_pending, *x.shape), x.dtype) for x in record_types]


def deliver_feedback(
    schedule: FeedbackSchedule,
    learner: BoundLearner,
    decided_state: PyTree,
    observation: Observation,
    buffer: FeedbackBuffer,
) -> tuple[PyTree, FeedbackBuffer]:
    """Store this round's `observation`, and apply the batch that is due, if there is one.

    Returns:
        The learner's state for the next round, and the buffer.
    """
    update = DelayedUpdate(learner, observation)
    record = update.make_record(update.select_stored_leaves(decided_state), observation)
    t = observation.now.t
    with jax.enable_x64(True):  # a learner's state may hold float64
        buffer = [
            lax.dynamic_update_index_in_dim(rows, row, t % schedule.max_pending, 0)
            for rows, row in zip(buffer, record, strict=True)
        ]
        first_round = t - (schedule.max_pending - 1)
        is_due = (first_round >= 0) & (first_round % schedule.batch_size == 0)

        def apply_round(state: PyTree, offset: Index | int) -> tuple[PyTree, None]:
            row_index = (first_round + offset) % schedule.max_pending
            return update.apply_record(state, [rows[row_index] for rows in buffer]), None

        def apply_batch(state: PyTree) -> PyTree:
            if schedule.batch_size == 1:
                return apply_round(state, 0)[0]
            return lax.scan(apply_round, state, jnp.arange(schedule.batch_size, dtype=jnp.int32))[0]

        # All runs have the same t, so the branch is skipped, and no update reads a row that has not been written.
        decided_state = lax.cond(is_due, apply_batch, lambda state: state, decided_state)
    return update.carry_state(decided_state), buffer
