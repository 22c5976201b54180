"""CBP with contexts: a ridge regression for each action replaces its symbol frequencies."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.learner import Decision, Observation
from pmjax.core.padding import Padding, pad_array
from pmjax.core.pytree_dataclass import Float64Data
from pmjax.core.randomness import Now
from pmjax.core.types import HostOrDeviceArray
from pmjax.games.game import Game
from pmjax.learners.confidence.comparisons import (
    ComparisonLearner,
    ComparisonState,
    ComparisonTables,
    RandomRadiusMixin,
    make_comparison_tables,
)
from pmjax.learners.confidence.neighbor_graph import NeighborGraph
from pmjax.learners.confidence.regression import RidgeModel, RidgeState
from pmjax.util.errors import InputError
from pmjax.util.names import check_names
from pmjax.util.validation import check_number


class _CBPsideTables(NamedTuple):
    """For k actions, of which A emit more than one symbol, and E pairs of neighbours."""

    comparisons: ComparisonTables  # its vectors and norms cover only the A actions
    regression: RidgeModel
    symbol_counts: HostOrDeviceArray  # [A]: m_a
    action_indicators: HostOrDeviceArray  # [A, k]: one-hot
    pair_members: (
        HostOrDeviceArray  # bool [2, E, k]: the first and the second action of each pair, with their duplicates
    )

    def pad_shapes(self, padding: Padding) -> _CBPsideTables:
        regressions = self.regression.get_regression_axis(padding)
        return _CBPsideTables(
            comparisons=self.comparisons.pad_shapes(padding, regressions),
            regression=self.regression.pad_shapes(padding),
            symbol_counts=pad_array(self.symbol_counts, regressions),
            action_indicators=pad_array(self.action_indicators, regressions, padding.actions),
            pair_members=pad_array(self.pair_members, 2, self.comparisons.get_pair_axis(padding), padding.actions),
        )


def _compute_half_ranges(rows: np.ndarray) -> np.ndarray:
    return np.ptp(rows, axis=1) / 2


def _compute_euclidean_norms(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows, axis=1)


def _break_ties(is_best: Array, differences: Array, pair_members: HostOrDeviceArray) -> Array:
    """Return the Pareto actions in `is_best` that no neighbour is estimated to beat or, if none is, `is_best`."""
    is_beaten = jnp.where(differences[:, None] > 0, pair_members[0], pair_members[1]).any(axis=0)
    is_leading = is_best & pair_members.any(axis=(0, 1)) & ~is_beaten
    return jnp.where(is_leading.any(), is_leading, is_best)


class CBPside(ComparisonLearner):
    """`CBP` for outcomes whose distribution is linear in the context x, in any observable game.

    With P_a the inverse of λI + Σ x xᵀ over action a's rounds, and f_a its regression's forecast of the symbols:

        w_a = (U + 1) sqrt(xᵀ P_a x),   U = sqrt((D + 4) log t),   ‖v‖ = (max v - min v)/2,   W_a = max_ij ‖v_ija‖
        a pair is confident if |Σ_a v_ija·f_a| ≥ `width` Σ_a ‖v_ija‖ w_a

    The candidates are `CBP`'s, with 1/xᵀ P_a x for n_a. It plays the one with the largest W_a w_a, and on a tie the one
    that is estimated to be best. The regressions have an intercept, and the contexts are normalised online, so a
    feature's offset, unit and outliers do not matter. Each round's leverage is bounded. A round whose symbol was
    forecast with a probability clearly above 1 is skipped, which reduces the bias under a logistic model.

    `CBP`'s size limits apply. With A actions that have several symbols, A (D + 1)(D + 1 + m) is at most 2²⁰.

    >>> import pmjax as pm
    >>> game = pm.games.apple_tasting()
    >>> environment = pm.Contextual([2.0, -1.0])
    >>> with_contexts = pm.simulate(game, CBPside(), environment, horizon=2000, seeds=8)
    >>> without_contexts = pm.simulate(game, pm.CBP(), environment, horizon=2000, seeds=8)
    >>> bool(with_contexts.mean[-1] < 0.2 * without_contexts.mean[-1])
    True

    Args:
        alpha: α, above 0. It sets how often the observers of a non-local pair are played.
        ridge: λ, from 1e-12 to 1e12.
        width: at least 0. 1 gives the intervals the size that the theory of ridge regression requires. The default is
            1/3, which is about `CBP`'s size; for `RandCBPside` and in Heuillet's form it is 1.
        form: "corrected", as above, or "heuillet": see `heuillet`.

    Source: Bartók and Szepesvári (ALT 2012), after the form in Heuillet's partial-monitoring-algos.
    """

    ridge: float = 0.05
    width: float | None = None
    form: str = "corrected"

    is_builtin = True
    contextual: ClassVar[bool] = True
    _default_width: ClassVar[float] = 1 / 3

    @classmethod
    def heuillet(cls, **options: Any) -> Self:
        """Return the learner that produced the published figures, apparent errors included. It needs 4 features.

        It uses the raw contexts, with no intercept, and plays the first action on a tie. With m_a symbols,

            w_a = m_a (U + o_a) sqrt(xᵀ P_a x),   U = sqrt((D - 4) log t),   ‖v‖ is the 2-norm

        In `CBPside`, o_a = λ m_a and P_a starts at λI. In `RandCBPside`, o_a = √λ m_a and P_a starts at I. The
        apparent errors are the sign in D - 4, the start of P_a, which should be I/λ, and the two different o_a.

        >>> CBPside.heuillet()
        CBPside(form='heuillet')
        """
        return cls(form="heuillet", **options)

    @classmethod
    def get_snake_case_name(cls) -> str:
        return super().get_snake_case_name().replace("cb_pside", "cbp_side")

    @property
    def _is_corrected(self) -> bool:
        return self.form == "corrected"

    def validate(self) -> None:
        super().validate()
        check_number("ridge", self.ridge, 1e-12, 1e12)
        check_number("width", self.width, allowed_values=(None,))
        check_names("form", [self.form], ["corrected", "heuillet"])

    def setup(self, game: Game, horizon: int) -> Float64Data:
        name = type(self).__name__
        if not self._is_corrected and game.n_features < 4:
            raise InputError(
                f"{name}.heuillet() needs at least 4 features, because its radius contains sqrt(D - 4), but a context "
                f"has {game.n_features}. Use {name}(), which accepts any number."
            )
        regression = RidgeModel.from_game(game, self._is_corrected, name)
        actions = regression.actions
        graph = NeighborGraph.from_game(game)
        norm = _compute_half_ranges if self._is_corrected else _compute_euclidean_norms
        comparisons = make_comparison_tables(game, norm, name)
        tables = _CBPsideTables(
            comparisons=comparisons._replace(
                vectors=comparisons.vectors[:, actions], norms=comparisons.norms[:, actions]
            ),
            regression=regression,
            symbol_counts=game.signal[actions].max(axis=1) + 1.0,
            action_indicators=np.eye(game.n_actions)[actions],
            pair_members=graph.members[graph.edges.T],
        )
        return Float64Data(tables)

    def _get_published_constants(self, symbol_counts: HostOrDeviceArray) -> tuple[float, HostOrDeviceArray]:
        """Return the prior variance and the offsets o_a of Heuillet's form."""
        return self.ridge, self.ridge * symbol_counts

    def _create_prior(self, tables: _CBPsideTables) -> RidgeState:
        variance = 1 / self.ridge if self._is_corrected else self._get_published_constants(tables.symbol_counts)[0]
        return tables.regression.create_state(variance, self._is_corrected)

    def init(self, data: Float64Data) -> ComparisonState:
        with jax.enable_x64(True):
            prior = self._create_prior(data.value)
        return ComparisonState.create(prior, data.value.comparisons)

    def _draw_width_factors(self, symbol_counts: HostOrDeviceArray, log_t: Array, now: Now) -> HostOrDeviceArray:
        """Return w_a/sqrt(xᵀ P_a x), [A] or a scalar."""
        feature_count = len(jnp.asarray(now.context))
        dimension = feature_count + 4 if self._is_corrected else feature_count - 4
        radii = self.draw_radii(jnp.sqrt(dimension * log_t), len(symbol_counts), now)
        if self._is_corrected:
            return radii + 1
        return symbol_counts * (radii + self._get_published_constants(symbol_counts)[1])

    def decide(self, data: Float64Data, state: ComparisonState, now: Now) -> Decision:
        comparisons, _, symbol_counts, action_indicators, pair_members = data.value
        default_width = self._default_width if self._is_corrected else 1
        width = default_width if self.width is None else self.width
        with jax.enable_x64(True):
            regression, forecast = state.statistics.compute_forecast(now)
            t = jnp.maximum(now.t, comparisons.action_count).astype(float)
            action_widths = self._draw_width_factors(symbol_counts, jnp.log(t), now) * jnp.sqrt(forecast.variances)
            differences = jnp.tensordot(comparisons.vectors, forecast.symbol_probabilities)
            pair_widths = width * (comparisons.norms @ action_widths)
            # CBP's rule n_a < (W_a² t² α log t)^(1/3), with 1/variance for n_a.
            variances = forecast.variances @ action_indicators
            is_underplayed = variances * comparisons.quotas * jnp.cbrt(t * t * self.alpha * jnp.log(t)) > 1
            candidates, is_empty = comparisons.find_candidates(differences, pair_widths, is_underplayed)
            is_best = comparisons.find_most_uncertain(candidates, action_widths**2 @ action_indicators)
            if self._is_corrected:
                is_best = _break_ties(is_best, differences, pair_members)
        state = state._replace(statistics=(regression, forecast))
        return state.make_decision(comparisons, is_best, candidates, is_empty, now)

    @jax.enable_x64(True)
    def update(self, data: Float64Data, state: ComparisonState, observation: Observation) -> ComparisonState:
        regression, forecast = state.statistics
        prior = self._create_prior(data.value)
        return state._replace(statistics=data.value.regression.update_state(regression, forecast, observation, prior))


class RandCBPside(RandomRadiusMixin, CBPside):
    """`CBPside` with random confidence intervals, as `RandCBP` is `CBP` with them.

    For each action in each round, a draw from K equally spaced points in [0, U] replaces U in w_a. `sigma`, `points`
    and `epsilon` are as in `RandCBP`, and the other fields as in `CBPside`.

    >>> RandCBPside(sigma=2), RandCBPside.heuillet()
    (RandCBPside(sigma=2), RandCBPside(form='heuillet'))

    Source: Heuillet, Ahmad and Durand (ICML 2024), who call it RandCBPside*, after the form in Heuillet's
    partial-monitoring-algos.
    """

    is_builtin = True
    _default_width: ClassVar[float] = 1.0

    def _get_published_constants(self, symbol_counts: HostOrDeviceArray) -> tuple[float, HostOrDeviceArray]:
        return 1.0, jnp.sqrt(self.ridge) * symbol_counts
