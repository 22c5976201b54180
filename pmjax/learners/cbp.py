"""CBP and RandCBP: confidence bounds on the loss differences of neighbouring actions."""

import jax
import jax.numpy as jnp
import numpy as np

from pmjax.core.learner import Decision, Observation
from pmjax.core.pytree_dataclass import Float64Data
from pmjax.core.randomness import Now
from pmjax.games.game import Game
from pmjax.learners.confidence.comparisons import (
    ComparisonLearner,
    ComparisonState,
    ComparisonTables,
    RandomRadiusMixin,
    make_comparison_tables,
)


def _compute_max_norms(rows: np.ndarray) -> np.ndarray:
    return np.abs(rows).max(axis=1)


class CBP(ComparisonLearner):
    """Eliminates actions by confident pairwise comparisons, and plays the most uncertain of the remaining ones.

    It plays only `analyze(game).needed`. After each has been played once, with n_a plays and symbol frequencies f_a,
    and t counted from 0:

        δ_ij = Σ_a v_ija·f_a,   confident if |δ_ij| ≥ Σ_a ‖v_ija‖∞ sqrt(α log t/n_a),   W_a = max_ij ‖v_ija‖∞
        D = {ν: sign(δ_ij) (L_i - L_j)·ν > 0 for the confident pairs}

    The candidates are the actions whose cell intersects D, N_ij for each pair whose face intersects D, and those
    observers of such a pair that have n_a ≤ (W_a² t² α log t)^(1/3). It plays the one with the largest W_a²/n_a, the
    first on a tie. It is for stochastic outcomes in any observable game.

    The test for D is exact. It needs pairs × actions × symbols ≤ 2¹⁸, and either at most 64 Pareto actions that can be
    ranked in every order, as in pricing and games of arms, or at most 8,192 chambers between the neighbours'
    hyperplanes, which holds with up to 7 Pareto actions. The vectors v have the least 2-norm, and are 0 on actions with
    one symbol. A pair whose estimate and width are both 0 is not confident. If the two sides of a cell are one
    hyperplane in float64, its faces intersect D until their own pair is confident. `record="candidates"` stores the
    candidates.

    >>> import pmjax as pm
    >>> pm.simulate(pm.games.apple_tasting(), CBP(), pm.Replay([0] * 100), horizon=100, seeds=1).action_counts.tolist()
    [[1, 99]]

    Args:
        alpha: α, above 0; the source's bound needs α > 1. It scales the squared width of the confidence intervals.

    Source: Bartók, Zolghadr and Szepesvári (ICML 2012), in the form of Heuillet's partial-monitoring-algos. The rule
    for an empty D is this library's: no pair counts as confident in that round, and `totals["empty_rounds"]` grows.
    """

    is_builtin = True

    def setup(self, game: Game, horizon: int) -> Float64Data:
        return Float64Data(make_comparison_tables(game, _compute_max_norms, type(self).__name__))

    def init(self, data: Float64Data) -> ComparisonState:
        _, action_count, symbol_count = data.value.vectors.shape
        return ComparisonState.create(jnp.zeros((action_count, symbol_count), jnp.int32), data.value)

    def decide(self, data: Float64Data, state: ComparisonState, now: Now) -> Decision:
        tables: ComparisonTables = data.value
        pair_count = len(tables.norms)
        symbol_counts = state.statistics
        with jax.enable_x64(True):
            t = jnp.maximum(now.t, tables.action_count).astype(float)
            play_counts = jnp.maximum(symbol_counts.sum(axis=1, dtype=jnp.int32), 1).astype(float)
            inverse_counts = 1 / play_counts
            squared_radius = jnp.asarray(self.alpha, float) * jnp.log(t)
            differences = jnp.tensordot(tables.vectors, symbol_counts * inverse_counts[:, None])
            radii = self.draw_radii(jnp.sqrt(squared_radius), pair_count, now)
            widths = radii * (tables.norms @ jnp.sqrt(inverse_counts))
            is_underplayed = play_counts**3 <= tables.weights * (t * t * squared_radius)
            candidates, is_empty = tables.find_candidates(differences, widths, is_underplayed)
            is_best = tables.find_most_uncertain(candidates, inverse_counts)
        return state.make_decision(tables, is_best, candidates, is_empty, now)

    def update(self, data: Float64Data, state: ComparisonState, observation: Observation) -> ComparisonState:
        return state._replace(statistics=state.statistics.at[observation.action, observation.symbol].add(1))


class RandCBP(RandomRadiusMixin, CBP):
    """`CBP` with random confidence intervals, most of them far narrower, so that it explores less.

    For each pair in each round, a draw replaces sqrt(α log t) in the interval. It is one of K equally spaced points ρ
    from 0 to sqrt(α log t): the last has probability ε, and the others share the rest in proportion to exp(-ρ²/(2σ²)).

    An `Adaptive` adversary sees its previous action, whereas it sees the next action of the deterministic `CBP`.

    >>> RandCBP(sigma=2, points=10)
    RandCBP(sigma=2, points=10)

    Args:
        sigma: σ, above 0.
        points: K, from 2 to 1,000.
        epsilon: ε, from 0 to 1. With 1, this is `CBP`.

    Source: Heuillet, Ahmad and Durand (ICML 2024), in the form of Heuillet's partial-monitoring-algos.
    """

    is_builtin = True
