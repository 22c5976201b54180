"""Sampled contexts, and outcomes that depend on them."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.environment import Environment, Turn
from pmjax.core.per_run import PerRun, select_run
from pmjax.core.pytree_dataclass import Float64Data, static
from pmjax.core.randomness import Now
from pmjax.core.rules import Rules
from pmjax.core.types import Index, PyTree
from pmjax.environments.logs import convert_contexts, format_context_digest, needs_float64
from pmjax.environments.means import align_with_parameters
from pmjax.games.base import MAX_FEATURES, AnyGame
from pmjax.util.errors import InputError
from pmjax.util.labels import Labels, find_label_indices, get_axis_labels, is_pandas, reindex_last_axis
from pmjax.util.names import check_names
from pmjax.util.validation import check_limit, is_traced, validate_integer, validate_real_array

MAX_POOL_SIZE = 2**24  # entries

_CONTEXT_STREAM = 2**16  # far from the streams that a user's functions use


class Float64ContextData(NamedTuple):
    """The data of a pool of contexts whose features float32 cannot resolve."""

    residuals: Array  # [N, D], the pool minus its float32 values
    weights: Float64Data


class Contextual(Environment):
    """Each round samples a context x, [D], shows it to the learner, and samples the outcome from ν(x).

    Regret is against the best action under ν(x). In a game of arms ν(x) is the arms' means, and in a `LinearGame` θ.
    D is at most 1,024, and a context must be finite.

    >>> Contextual([[1.0, -1.0], [0.0, 0.5]]).n_features
    2
    >>> either = Contextual(link=lambda x: jnp.where(x[0] > x[1], *jnp.array([[0.9, 0.1], [0.2, 0.8]])), features=2)

    Args:
        weights: W, [d, D]. With two outcomes it may be [D], for the second outcome alone. A DataFrame's rows are
            matched to the outcomes by label, and its columns to those of a DataFrame of `contexts`.
        link: "logistic" for ν(x) = softmax(W x), or the sigmoid of each entry for arms; "linear" for W x; or a JAX
            function from x to ν(x), with no `weights`.
        contexts: "normal" for independent standard normals, "uniform" on [0, 1]^D, "simplex" for uniform on the
            simplex, a pool [N, D] to sample with replacement, or a JAX function that samples x from a round's `now`.
            By default "simplex" for the linear link, whose W then needs a distribution in each column, and otherwise
            "normal".
        features: D, where neither `weights` nor a pool gives it.
        labels: the outcomes that the rows of `weights` refer to. A DataFrame supplies its own.
        context_names: the labels of a context's entries. A pandas object supplies its own.
    """

    is_builtin = True

    weights: Any = None
    link: str | Callable[[Array], Array] = "logistic"
    contexts: Any = None
    features: int | None = static(default=None)
    labels: Labels | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})
    context_names: Labels | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})
    uses_float64: bool = dataclasses.field(default=False, kw_only=True)  # derived from the pool

    def __post_init__(self) -> None:
        fields: dict[str, Any] = {}
        feature_names = None
        if is_pandas(self.weights):
            feature_names = get_axis_labels(self.weights.axes[-1])
            fields["labels"] = get_axis_labels(self.weights.index) if self.weights.ndim == 2 else None
        pool = self.contexts.values if isinstance(self.contexts, PerRun) else self.contexts
        pool_names = None
        if not (pool is None or isinstance(pool, str) or callable(pool) or is_traced(pool)):
            entry_count = _count_entries(pool[0] if isinstance(self.contexts, PerRun) else pool)
            check_limit(entry_count, MAX_POOL_SIZE, "numbers in contexts", "Take a sample of the rows, or use Replay.")
            pool, pool_names = convert_contexts(pool)
            if feature_names and (pool_names or is_pandas(self.contexts)):
                pool = pool[..., find_label_indices(feature_names, pool_names or (), "column of contexts")]
            fields["contexts"] = PerRun(pool) if isinstance(self.contexts, PerRun) else pool
            fields["uses_float64"] = pool.size > 0 and pool.ndim > 1 and needs_float64(pool)
        vars(self).update(fields, context_names=feature_names or pool_names or self.context_names)
        super().__post_init__()

    def normalize_fields(self) -> dict[str, Any]:
        fields = {}
        if self.weights is not None:
            fields["weights"] = validate_real_array("weights", self.weights)
        if self.features is not None:
            fields["features"] = validate_integer("features", self.features, 1, MAX_FEATURES)
        return fields

    def validate(self) -> None:
        if callable(self.link) == (self.weights is not None):
            raise InputError(
                "Contextual needs either weights, or a function of the context as link=. Give one of them."
            )
        if self.weights is not None:
            check_names("link", [self.link], ["logistic", "linear"])
            if self.weights.ndim not in (1, 2) or not self.weights.size:
                raise InputError(f"weights has shape {self.weights.shape}. It must be [outcomes, features].")
        if isinstance(self.contexts, str):
            check_names("kind of contexts", [self.contexts], ["normal", "uniform", "simplex"])
        elif hasattr(self.contexts, "shape") and (self.contexts.ndim != 2 or not self.contexts.size):
            raise InputError(f"contexts has shape {self.contexts.shape}. It must be [rows, features].")
        feature_counts = self._get_feature_counts()
        if len(feature_counts) != 1:
            raise InputError(
                "weights, rows of contexts or features= must give one length of a context, but they give "
                f"{' and '.join(map(str, sorted(feature_counts))) or 'none'}."
            )

    def _get_feature_counts(self) -> set[int]:
        """Return each length of a context that a field implies."""
        counts = {array.shape[-1] for array in select_run((self.weights, self.contexts), 0) if hasattr(array, "shape")}
        return counts | {self.features} if self.features else counts

    @property
    def n_features(self) -> int:
        return min(self._get_feature_counts())

    def get_context_names(self) -> Labels | None:
        return self.context_names

    @property
    def _context_source(self) -> Any:
        """`contexts`, with its default filled in."""
        if self.contexts is not None:
            return self.contexts
        return "simplex" if self.link == "linear" else "normal"

    def select_runs_to_validate(self) -> Iterator[int]:
        """Under the linear link every run is checked, since whether W x is a distribution is no bound on entries."""
        if self.link == "linear" and isinstance(self.weights, PerRun):
            return iter(range(len(self.weights.values)))
        return super().select_runs_to_validate()

    def check(self, game: AnyGame, horizon: int, seeds: int) -> None:
        if self.weights is None:
            return
        is_binary_shorthand = (self.weights.ndim, game.dimension, game.domain) == (1, 2, "simplex")
        if self.weights.shape[:-1] != (game.dimension,) and not is_binary_shorthand:
            raise InputError(
                f"weights has shape {self.weights.shape}, but the game has {game.dimension} "
                f"{'outcomes' if game.is_finite else 'parameters'}. Give ({game.dimension}, {self.n_features})."
            )
        if self.link == "logistic" and game.domain == "space":
            raise InputError(
                "The logistic link gives probabilities, but this game's θ is unbounded. Use link='linear'."
            )
        if self.link == "linear" and not is_traced(self) and not callable(self._context_source):
            self._check_linear_link(game)

    def _check_linear_link(self, game: Any) -> None:
        """Check W x at the contexts that minimize and maximize each of its entries and their sum."""
        weights = np.atleast_2d(self.weights)
        contexts = self._context_source
        if isinstance(contexts, str):
            directions = np.vstack([weights, weights.sum(axis=0)])
            corners = np.vstack([directions > 0, directions < 0]).astype(float)
            extremes = {"simplex": np.eye(self.n_features), "uniform": corners, "normal": 5 * (2 * corners - 1)}
            contexts = extremes[contexts]
        means = contexts @ weights.T
        if self.weights.ndim == 1:
            means = np.hstack([1 - means, means])
        sums = means.sum(axis=1)
        if not game.is_finite:
            game.check_parameters("For some contexts W x", means)
        elif means.min() <= -1e-6 or np.abs(sums - 1).max() > 1e-5:
            raise InputError(
                f"For some contexts W x is not a distribution: its entries go down to {means.min():g}, and its sum "
                f"ranges from {sums.min():g} to {sums.max():g}. Use the logistic link, or other weights."
            )

    def resolve_game(self, game: AnyGame, horizon: int) -> tuple[AnyGame, Environment]:
        """With a row of weights for each arm, a finite game of arms is played in its vector form."""
        if self.weights is not None and game.arms and select_run(self.weights, 0).shape[:-1] == (game.arms.dimension,):
            game = game.arms
        if self.labels is None:
            return game, self
        if not game.is_finite:
            return game, self.replace(weights=align_with_parameters(self.weights.T, self.labels, game).T, labels=None)
        weights = reindex_last_axis(self.weights.T, self.labels, game.coordinate_names, "outcome").T
        if len(self.labels) < game.dimension:
            raise InputError(f"weights has {len(self.labels)} rows. Give one for each of {game.dimension} outcomes.")
        return game, self.replace(weights=weights, labels=None)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings, with a pool of contexts as its shape and SHA-256 digest."""
        contexts = self.contexts
        if isinstance(contexts, np.ndarray):
            contexts = format_context_digest(contexts, self.uses_float64)
        settings = Environment.to_dict(self.replace_unchecked(contexts=contexts))
        del settings["uses_float64"]
        if self.context_names is None:
            del settings["context_names"]
        return settings

    def setup(self, rules: Rules, horizon: Index) -> Float64ContextData | None:
        if not self.uses_float64:
            return None
        rounded_pool = lax.optimization_barrier(self.contexts.astype(jnp.float32))  # else XLA may cancel the casts
        return Float64ContextData(self.contexts - rounded_pool, Float64Data(self.weights))

    def _sample_pool_index(self, now: Now) -> Index:
        return (now.random_bits(_CONTEXT_STREAM)[0] % np.uint32(len(self.contexts))).astype(jnp.int32)

    def context(self, data: PyTree, state: PyTree, now: Now, cue: PyTree) -> Array:
        source = self._context_source
        if callable(source):
            return source(now)
        if not isinstance(source, str):
            return source[self._sample_pool_index(now)]
        if source == "normal":
            return now.normal((self.n_features,), _CONTEXT_STREAM)
        uniform = now.uniform((self.n_features,), _CONTEXT_STREAM)
        return uniform if source == "uniform" else jnp.log(uniform) / jnp.log(uniform).sum()

    def context_residual(self, data: Float64ContextData | None, state: PyTree, now: Now, cue: PyTree) -> Array | None:
        return None if data is None else data.residuals[self._sample_pool_index(now)]

    def probabilities(self, data: Float64ContextData | None, state: PyTree, turn: Turn) -> Array:
        context: Any = turn.now.context
        if data is None:
            return self._apply_link(self.weights, context, turn.rules)
        with jax.enable_x64(True):
            context = context.astype(jnp.float64) + turn.now.context_residual
            return jnp.asarray(self._apply_link(data.weights.value, context, turn.rules), jnp.float32)

    def _apply_link(self, weights: Any, context: Array, rules: Rules) -> Array:
        """Return ν(x), [d]."""
        if callable(self.link):
            return self.link(context)
        scores = weights @ context
        if not scores.ndim:
            first_score = 1 - scores if self.link == "linear" else 0 * scores
            scores = jnp.stack([first_score, scores])
        if self.link == "linear":
            return scores
        return jax.nn.softmax(scores) if rules.domain == "simplex" else jax.nn.sigmoid(scores)


def _count_entries(pool: Any) -> int:
    """Return the size of an array, a DataFrame or a list of rows, without copying it."""
    if hasattr(pool, "shape"):
        return math.prod(pool.shape)
    return len(pool) * np.size(pool[0]) if isinstance(pool, list | tuple) and pool else 0
