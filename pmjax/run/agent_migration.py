"""Migration of a learner's state from version 1 of the agent file, which stores the leaves by position."""

import jax
import numpy as np

from pmjax.engines.fingerprint import to_raw_array
from pmjax.run.stepping import DecidedRound
from pmjax.util.errors import InputError


def upgrade_version_1(initial_round: DecidedRound, stored_leaves: list[np.ndarray]) -> DecidedRound:
    """Return the round that `stored_leaves` describe, in the current layout.

    A pytree node whose layout has changed since version 1 defines `read_version_1(self, leaves)`. `self` is that node
    of the initial state. The method consumes the node's version 1 leaves from the iterator `leaves` and returns the
    node in its current layout. It sees arrays without the run axis.

    Args:
        initial_round: round 0, with a context of zeros. Every leaf has a leading run axis of length 1.
        stored_leaves: the arrays in the file, with the same run axis.
    """

    def has_migration(node: object) -> bool:
        return hasattr(node, "read_version_1")

    template = jax.tree.map(lambda leaf: to_raw_array(leaf)[0], initial_round)
    nodes, structure = jax.tree.flatten(template._replace(context_residual=None), is_leaf=has_migration)
    remaining = iter([leaf[0] for leaf in stored_leaves])
    try:
        nodes = [node.read_version_1(remaining) if has_migration(node) else next(remaining) for node in nodes]
    except StopIteration:
        raise InputError("has fewer state arrays than the learner now keeps. Restore the learner's code.") from None
    if list(remaining):
        raise InputError("has more state arrays than the learner now keeps. Restore the learner's code.")
    upgraded = jax.tree.unflatten(structure, nodes)._replace(context_residual=template.context_residual)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], upgraded)
