"""The derivative of a learner's host-side `setup` with respect to the loss matrix of a finite game."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.learner import Learner
from pmjax.core.pytree_dataclass import is_fully_builtin
from pmjax.core.specialization import setup_learner
from pmjax.core.types import HostOrDeviceArray, PyTree
from pmjax.games.analysis import analyze
from pmjax.games.game import Game
from pmjax.util.errors import InputError
from pmjax.util.progress import progress_bar
from pmjax.util.validation import is_traced

# Both are relative to the game's loss scale.
_JITTER_SIZE = 1e-3
_DIFFERENCE_STEP = 1e-7


@dataclass(frozen=True)
class LearnerSetup:
    """A learner's `setup` as a function of the loss matrix, within the geometry of `reference_game`.

    `setup` is NumPy code that includes linear programs, so it is differentiated by finite differences in float64. It
    is piecewise smooth, with kinks where losses tie. The derivatives at two opposite nearby points are averaged, which
    is exact along every direction that preserves the ties.
    """

    learner: Learner = field(compare=False)  # a built-in `setup` reads no leaf, so `structure` is its cache key
    structure: Any
    reference_game: Game
    horizon: int

    def compute_data(self, loss: np.ndarray) -> PyTree:
        game = self.reference_game.with_loss(loss, keep_geometry=True).with_contexts(self.reference_game.n_features)
        return jax.tree.map(np.asarray, setup_learner(self.learner, game, self.horizon))

    def make_jitter(self) -> np.ndarray:
        """Return a fixed small perturbation of the loss matrix, [k, d], that breaks all ties."""
        game = self.reference_game
        return _JITTER_SIZE * analyze(game).scale * np.random.default_rng(0).uniform(-1, 1, game.loss.shape)

    def find_loss_dependent_leaves(self) -> list[bool]:
        loss = self.reference_game.loss
        leaves = jax.tree.leaves(self.compute_data(loss))
        jittered_leaves = jax.tree.leaves(self.compute_data(loss + self.make_jitter()))
        return [not np.array_equal(*pair) for pair in zip(leaves, jittered_leaves, strict=True)]

    def concatenate_leaves(self, loss: np.ndarray, mask: list[bool]) -> np.ndarray:
        """Return the leaves of the data that `mask` selects, as one vector."""
        pairs = zip(jax.tree.leaves(self.compute_data(loss)), mask, strict=True)
        return np.concatenate([np.zeros(0), *(leaf.ravel() for leaf, is_selected in pairs if is_selected)])

    def validate_loss(self, loss: np.ndarray) -> np.ndarray:
        """Return `loss` in float64. Raise an InputError unless it has the geometry of `reference_game`."""
        game = self.reference_game
        if np.array_equal(loss, game.loss.astype(loss.dtype)):
            return game.loss
        expected = analyze(game)
        actual = analyze(game.with_loss(loss))
        if actual.pareto != expected.pareto or (
            actual.not_globally_observable and not expected.not_globally_observable
        ):
            raise InputError(
                f"These losses make a {actual.game_class} game with Pareto actions {actual.pareto}, where the game "
                f"that with_loss was called on has {expected.pareto}. Call with_loss on a game with the new geometry."
            )
        return loss.astype(float)

    def compute_loss_data(self, loss: np.ndarray) -> np.ndarray:
        """Return the loss-dependent entries of the data, as one vector."""
        return self.concatenate_leaves(self.validate_loss(loss), self.find_loss_dependent_leaves())

    def compute_jacobian(self, loss: np.ndarray) -> np.ndarray:
        """Return the Jacobian of `compute_loss_data`, [entries, k, d]."""
        # A user-defined `setup` may read globals, so its result is not cached.
        compute = _compute_jacobian if is_fully_builtin(self.learner) else _compute_jacobian.__wrapped__
        game = self.reference_game.with_loss(self.validate_loss(loss))
        return compute(self, game, self.reference_game.n_features)


@lru_cache(maxsize=8)
def _compute_jacobian(setup: LearnerSetup, game: Game, n_features: int) -> np.ndarray:
    """`n_features` is only a cache key, since the equality of games ignores it."""
    mask = setup.find_loss_dependent_leaves()
    step_sizes = np.maximum(_DIFFERENCE_STEP * analyze(game).scale, 8 * np.spacing(np.abs(game.loss)))
    jacobians = []
    with progress_bar("derivatives in the losses", 2 * game.loss.size, None, unit="entries") as bar:
        for loss in game.loss + setup.make_jitter(), game.loss - setup.make_jitter():
            data = setup.concatenate_leaves(loss, mask)
            representable_steps = (loss + step_sizes) - loss
            columns = []
            for step in np.diag(representable_steps.ravel()):
                columns.append((setup.concatenate_leaves(loss + step.reshape(loss.shape), mask) - data) / step.max())
                bar.update()
            jacobians.append(np.stack(columns, axis=1))
    return np.mean(jacobians, axis=0).reshape(-1, *game.loss.shape)


def call_on_host(
    method: Callable[[LearnerSetup, np.ndarray], np.ndarray],
    setup: LearnerSetup,
    parameters: Sequence[HostOrDeviceArray],
    shape: tuple[int, ...],
) -> HostOrDeviceArray:
    """Return the float64 `method(setup, loss)` bitcast to uint32 [*shape, 2], which survives a callback with x64 off.

    `parameters` begins with the learner's leaves and ends with the loss matrix. They may be traced.
    """

    def compute_bits(leaves: Sequence[HostOrDeviceArray], loss: HostOrDeviceArray) -> np.ndarray:
        learner = jax.tree.unflatten(
            setup.structure, [np.asarray(x) if np.ndim(x) else np.asarray(x).item() for x in leaves]
        )
        result = method(replace(setup, learner=learner), np.asarray(loss))
        return np.ascontiguousarray(result[..., None]).view(np.uint32)

    arguments = parameters[: setup.structure.num_leaves], parameters[-1]
    if not is_traced(arguments):
        return compute_bits(*arguments)
    return jax.pure_callback(
        compute_bits, jax.ShapeDtypeStruct((*shape, 2), np.uint32), *arguments, vmap_method="sequential"
    )


def bitcast_to_float64(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float64)
