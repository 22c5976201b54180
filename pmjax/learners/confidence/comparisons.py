"""The base of the CBP family: estimators of neighbours' loss differences, and the actions that they leave in play."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.learner import Decision, Learner
from pmjax.core.padding import PaddedAxis, Padding, pad_array
from pmjax.core.pytree_dataclass import static
from pmjax.core.randomness import Now
from pmjax.core.types import ActionVector, BoolScalar, HostOrDeviceArray, Index, PyTree, Report
from pmjax.core.wrappers import player_for
from pmjax.games.analysis import analyze
from pmjax.games.game import Game
from pmjax.learners.confidence.bit_sets import pack_bits, unite_rows, unpack_bits
from pmjax.learners.confidence.neighbor_graph import SIZE_LIMIT_ADVICE, NeighborGraph
from pmjax.learners.confidence.regions import RankingRegions, WitnessRegions, make_regions
from pmjax.util.validation import check_limit, check_number, validate_integer

MAX_TABLE_SIZE = 2**18  # pairs × actions × symbols

_TIE_TOLERANCE = 1e-11  # relative

type RowNorm = Callable[[np.ndarray], np.ndarray]


class ComparisonTables(NamedTuple):
    """Tables for K cells and E pairs of neighbours. Call the methods with x64 enabled.

    They are float64 because one comparison that rounding decides changes the rest of a run.
    """

    vectors: HostOrDeviceArray  # [E, k, m]: the observer vectors v, with L_i - L_j = Σ_a S_aᵀ v_ija
    norms: HostOrDeviceArray  # [E, k]: ‖v_ija‖
    weights: HostOrDeviceArray  # [k]: W_a², where W_a = max_ij ‖v_ija‖
    quotas: HostOrDeviceArray  # [k]: W_a^(2/3)
    region_actions: HostOrDeviceArray  # uint32 [K + E, words]: the actions that a cell or a face makes candidates
    observers: HostOrDeviceArray  # uint32 [E, words]: the actions whose symbols estimate each pair's difference
    regions: RankingRegions | WitnessRegions
    initial_rounds: HostOrDeviceArray  # int [k]: the round in which each action is first played; -1 if it is padded
    action_count: HostOrDeviceArray  # k without padding

    def get_pair_axis(self, padding: Padding) -> PaddedAxis:
        return PaddedAxis.for_random_draws(len(self.observers), padding.max_pair_count)

    def pad_shapes(self, padding: Padding, estimating_actions: PaddedAxis | None = None) -> Self:
        """Return the padded tables. `estimating_actions` replaces the action axis of `vectors` and `norms`."""
        actions = padding.actions
        cells = padding.leaders
        pairs = self.get_pair_axis(padding)
        regions = PaddedAxis(np.append(cells.indices, cells.size + pairs.indices), cells.size + pairs.size)
        estimating_actions = estimating_actions or actions

        def pad_action_sets(sets: HostOrDeviceArray, rows: PaddedAxis) -> np.ndarray:
            return pack_bits(pad_array(unpack_bits(sets, len(self.weights)), rows, actions), np.uint32)

        return self._replace(
            vectors=pad_array(self.vectors, pairs, estimating_actions, padding.symbol_count),
            norms=pad_array(self.norms, pairs, estimating_actions),
            weights=pad_array(self.weights, actions),
            quotas=pad_array(self.quotas, actions),
            region_actions=pad_action_sets(self.region_actions, regions),
            observers=pad_action_sets(self.observers, pairs),
            regions=self.regions.pad_shapes(cells, pairs, regions),
            initial_rounds=pad_array(self.initial_rounds, actions, fill=-1),
        )

    def find_candidates(self, differences: Array, widths: Array, is_underplayed: Array) -> tuple[Array, BoolScalar]:
        """Return the candidate actions, bool [k], and whether the confident comparisons contradict each other.

        Args:
            differences, widths: [E], the centre and half-width of each pair's confidence interval.
            is_underplayed: bool [k], the actions that are candidates if they observe an undecided pair.
        """
        pair_count = len(self.norms)
        min_widths = _TIE_TOLERANCE * self.norms.sum(axis=1)
        widths = jnp.where(widths < min_widths, min_widths, widths)
        is_plausible = self.regions.intersect_region(differences >= widths, differences <= -widths)
        is_empty = ~is_plausible[:-pair_count].any()
        is_plausible |= is_empty
        is_in_region = unpack_bits(unite_rows(is_plausible, self.region_actions), len(self.weights))
        is_observer = unpack_bits(unite_rows(is_plausible[-pair_count:], self.observers), len(self.weights))
        return (is_underplayed & is_observer) | is_in_region, is_empty

    def find_most_uncertain(self, candidates: Array, variances: ActionVector) -> Array:
        """Return bool [k]: the candidates that maximise W_a² × variance."""
        scores = jnp.where(candidates, self.weights * variances, -1)
        return scores >= scores.max() * (1 - _TIE_TOLERANCE)


@lru_cache(maxsize=16)
def make_comparison_tables(game: Game, norm: RowNorm, learner_name: str) -> ComparisonTables:
    """Return the tables of `game`, with observer vectors of least 2-norm whose sizes are measured by `norm`."""
    graph = NeighborGraph.from_game(game)
    analysis = analyze(game)
    loss = analysis.scaled_loss
    table_size = len(graph.pairs) * game.n_actions * game.n_symbols
    check_limit(table_size, MAX_TABLE_SIZE, "pairs × actions × symbols", SIZE_LIMIT_ADVICE, learner_name)
    regions = make_regions(loss, graph, learner_name)
    nonlocal_pairs = set(analysis.not_locally_observable)
    observers = graph.neighborhoods | np.array([[pair in nonlocal_pairs] for pair in graph.pairs])
    is_informative = game.signal_matrix.any(axis=2) & game.signal.any(axis=1, keepdims=True)

    @cache
    def invert_signals(is_observer: tuple[bool, ...]) -> tuple[np.ndarray, np.ndarray]:
        rows = is_informative & np.array(is_observer)[:, None]
        return rows, np.linalg.pinv(game.signal_matrix[rows].T, rcond=1e-10)

    vectors = np.zeros((len(graph.pairs), *is_informative.shape))
    for vector, (first, second), is_observer in zip(vectors, graph.pairs, observers, strict=True):
        rows, pseudoinverse = invert_signals(tuple(is_observer))
        vector[rows] = pseudoinverse @ (loss[first] - loss[second])
        vector[np.abs(vector) < _TIE_TOLERANCE * np.abs(vector).max()] = 0
    symbol_counts = game.signal.max(axis=1) + 1
    norms = np.transpose([norm(vectors[:, action, :count]) for action, count in enumerate(symbol_counts)])
    norms[norms < _TIE_TOLERANCE * norms.max(axis=1, keepdims=True)] = 0
    max_norms = norms.max(axis=0)
    return ComparisonTables(
        vectors,
        norms,
        weights=max_norms**2,
        quotas=max_norms ** (2 / 3),
        region_actions=pack_bits(np.concatenate([graph.members, graph.neighborhoods]), np.uint32),
        observers=pack_bits(observers, np.uint32),
        regions=regions,
        initial_rounds=np.arange(game.n_actions, dtype=np.int32),
        action_count=np.array(game.n_actions, np.int32),
    )


class ComparisonState(NamedTuple):
    statistics: PyTree  # the symbol counts, or the regressions
    previous_p: ActionVector
    empty_rounds: Index

    @classmethod
    def create(cls, statistics: PyTree, tables: ComparisonTables) -> Self:
        uniform = jnp.where(tables.initial_rounds >= 0, 1 / tables.action_count, 0)
        return cls(statistics, uniform, jnp.int32(0))

    def make_decision(
        self, tables: ComparisonTables, is_best: Array, candidates: Array, is_empty: BoolScalar, now: Now
    ) -> Decision:
        """Return the decision to play action t in the first k rounds, and afterwards the first action in `is_best`."""
        actions = jnp.arange(len(is_best))
        is_initial_round = now.t < tables.action_count
        is_first_best = actions == jnp.where(is_best, actions, len(actions)).min()
        p = jnp.where(is_initial_round, tables.initial_rounds == now.t, is_first_best).astype(jnp.float32)
        state = ComparisonState(self.statistics, p, self.empty_rounds + (is_empty & ~is_initial_round))
        return Decision(p, state, {"candidates": candidates | (is_initial_round & (tables.initial_rounds >= 0))})


class ComparisonLearner(Learner):
    """A learner that eliminates actions by confident pairwise comparisons. Its state is a `ComparisonState`."""

    alpha: float = 1.01

    def validate(self) -> None:
        check_number("alpha", self.alpha, strict=True)

    def for_game(self, game: Game) -> Learner:
        return player_for(self, game)

    def draw_radii(self, max_radius: Array, count: int, now: Now) -> Array:
        """Return the radii of `count` confidence intervals, or one radius for all."""
        return max_radius

    def totals(self, data: PyTree, state: ComparisonState) -> Report:
        return {"empty_rounds": state.empty_rounds}


class RandomRadiusMixin(ComparisonLearner):
    """Randomises the confidence radii of the `ComparisonLearner` that follows it among a class's bases."""

    sigma: float = 1.0
    points: int = static(default=5)
    epsilon: float = 1e-6

    def normalize_fields(self) -> dict[str, Any]:
        return {"points": validate_integer("points", self.points, 2, 1000)}

    def validate(self) -> None:
        super().validate()
        check_number("sigma", self.sigma, strict=True)
        check_number("epsilon", self.epsilon, maximum=1)

    def draw_radii(self, max_radius: Array, count: int, now: Now) -> Array:
        # P(max_radius) = ε, and the other grid points ρ share 1 - ε in proportion to exp(-ρ²/(2σ²)).
        spacing = max_radius / (self.points - 1)
        grid = jnp.arange(self.points - 1) * spacing
        weights = jnp.exp(-0.5 * (grid / jnp.maximum(self.sigma, 1e-30)) ** 2)
        survival = self.epsilon + (1 - self.epsilon) * (1 - jnp.cumsum(weights) / weights.sum())
        is_exceeded = now.uniform((count,), stream=0) < survival.astype(jnp.float32)[:, None]
        return spacing * is_exceeded.sum(axis=0, dtype=jnp.int32)

    def decide(self, data: PyTree, state: ComparisonState, now: Now) -> Decision:
        return super().decide(data, state, now)._replace(visible=state.previous_p)
