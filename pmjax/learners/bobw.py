"""The recommended best-of-both-worlds learner."""

import dataclasses
import warnings
from typing import Any, Self

import jax

from pmjax.core.learner import Learner
from pmjax.core.per_run import is_per_run
from pmjax.core.pytree_dataclass import static
from pmjax.core.wrappers import make_subgame
from pmjax.ftrl import (
    Arms,
    BySize,
    Capped,
    ClippedLosses,
    Explorer,
    LeastSquares,
    LogBarrier,
    MatchingRate,
    Optimizing,
    Parts,
    Regularizer,
    Shannon,
    Tsallis,
    ValueRate,
)
from pmjax.ftrl.by_size import is_small_game
from pmjax.ftrl.large_losses import find_large_losses
from pmjax.games.analysis import analyze
from pmjax.games.base import AnyGame
from pmjax.learners.optimizing_ftrl import OptimizingFTRL
from pmjax.util.names import lookup_name
from pmjax.util.validation import is_traced

_REGULARIZERS = {"tsallis": Tsallis(), "shannon": Shannon(), "log_barrier": LogBarrier()}
_MAX_ARMS_FOR_FINITE_PROGRAM = 8

# `Arms` was tuned separately. These convert `caution` and `cap` to its constants.
_ARMS_CAUTION_DIVISOR = 10
_ARMS_CAP_FACTOR = 0.35


class UnusedOptionWarning(UserWarning):
    """An option differs from its default, but the composition that plays the game does not use it."""


class BOBW(OptimizingFTRL):
    """The recommended learner for any local or global game. It needs no horizon, tuning or knowledge of the regime.

    It is FTRL with the Tsallis entropy. It explores by solving the restricted program for that entropy, and the
    program's value V_t determines the learning rate:

        q_t = (β_t/(Y - x))², with x set so that q_t sums to 1,   H(q) = 2 Σ √q - 2
        β_{t+1}² = β_t² + 2 (c + caution min(1, 2 - 2 max q_t)²) max(0, V_t)/H(q_t)
        ŷ_t = min(G_t(A_t, σ_t)/p_t[A_t], cap β_t/√q_t, 4 β_t + reach (t - 1))

    `for_game` selects the explorer, and `Result.composition` records all components with their constants. With 9 or
    more actions, or many symbols, the explorer is `ftrl.LeastSquares`. With 9 or more arms, and in any game of arms
    that is not finite, it is `ftrl.Arms(0.35 cap)`, with `MatchingRate(caution=caution/10)`. If a few losses are far
    larger than the others, `ftrl.ClippedLosses` wraps the explorer. An option that the selected components do not use
    causes a warning.

    The upper limit on ŷ_t keeps a few rare draws from suppressing an action for the rest of a run. It biases the
    estimates in favour of trailing actions, which adds stochastic regret. A trailing action is played with a
    probability of about 1/(reach t), so a rare run stays on an action that is no longer the best.

    >>> BOBW(), BOBW.shannon()
    (BOBW(), BOBW(c=1, beta1=2, regularizer='shannon'))

    Args:
        c: the growth rate of β. Larger values explore more.
        caution: the additional growth rate while no action leads. Larger values resist an adversary better.
        beta1: β in the first round.
        cap: the maximum relative increase of an action's lag Y_b - x in one round. Smaller values recover sooner from
            a change, and cost more if there is none.
        reach: the maximum increase as a fraction of the rounds played. `ftrl.Arms` does not use it.
        regularizer: "shannon" gives exponential weights without `caution`, `cap` and `reach`, at the rate
            β_{t+1} = β_t + c V_t/sqrt(log K + Σ_{s≤t} V_s H(q_s)). `BOBW.shannon()` has suitable constants.
            "log_barrier" or an `ftrl.Regularizer` replaces only the Tsallis entropy, for which the constants are tuned.
        program: "full", "least_squares" or "arms" selects that explorer at any size. "auto" selects by size, but is
            "full" in a finite game with `allow_bias` or "shannon". `allow_bias`, `tolerance`, `smooth` and `solver`
            apply only to the full program.

    Source: this library, from the restricted program of Tsuchiya, Ito and Honda (ALT 2023) and the rate of Ito,
    Tsuchiya and Honda (COLT 2024). Its performance is measured, not proved.
    """

    c: float = 0.25
    caution: float = 2.5
    beta1: float = 3.0
    cap: float = 1.0
    reach: float = 0.03
    # `for_game` replaces these two names by the components that they select.
    regularizer: str | Regularizer = static(default="tsallis")
    program: str = static(default="auto")

    is_builtin = True

    @classmethod
    def shannon(cls) -> Self:
        """Return the variant with exponential weights and the value-driven rate."""
        return cls(c=1, beta1=2, regularizer="shannon")

    @classmethod
    def plays(cls, game: AnyGame) -> bool:
        return game.is_finite or game.arms is not None

    @property
    def label(self) -> str:
        """The name and the non-default fields. After `for_game`, the three components follow the name."""
        if isinstance(self.program, str):
            return super().label
        return f"{self.get_snake_case_name()}{self.parts()}"

    def for_game(self, game: Any) -> Learner:
        if not isinstance(self.program, str):
            return super().for_game(game)
        explorer = self._select_explorer(game)
        resolved = self.replace_unchecked(regularizer=self._get_regularizer(), program=explorer)
        learner = super(BOBW, resolved).for_game(game)
        resolved._report_unused_options()
        return learner

    def validate(self) -> None:
        super().validate()
        Capped(self._make_full_program(), self.cap, self.reach)  # these validate the options that `parts` may not use
        MatchingRate(self.c, self.caution, self.beta1)

    def parts(self) -> Parts:
        regularizer = self._get_regularizer()
        explorer = self._get_explorer()
        if regularizer == Shannon():
            return regularizer, ValueRate(self.c, self.beta1), explorer
        if isinstance(explorer, Arms):
            caution = jax.tree.map(lambda caution: caution / _ARMS_CAUTION_DIVISOR, self.caution)
            cap = jax.tree.map(lambda cap: _ARMS_CAP_FACTOR * cap, self.cap)
            return regularizer, MatchingRate(self.c, caution, self.beta1), Arms(cap)
        return regularizer, MatchingRate(self.c, self.caution, self.beta1), Capped(explorer, self.cap, self.reach)

    def _get_regularizer(self) -> Regularizer:
        if isinstance(self.regularizer, Regularizer):
            return self.regularizer
        return lookup_name("regularizer", self.regularizer, _REGULARIZERS)

    def _make_full_program(self) -> Optimizing:
        return self.make_explorer(per_entropy=self._get_regularizer() != Shannon())

    def _get_explorer(self) -> Explorer:
        """Return the explorer that `program` names. For "auto", it is the choice among finite games."""
        if isinstance(self.program, Explorer):
            return self.program
        full = self._make_full_program()
        auto = full if self.allow_bias or self._get_regularizer() == Shannon() else BySize(full, LeastSquares())
        explorers = {"auto": auto, "full": full, "least_squares": LeastSquares(), "arms": Arms()}
        return lookup_name("program", self.program, explorers)

    def _select_explorer(self, game: Any) -> Explorer:
        """Return the explorer for `game`, with no choice left to make."""
        explorer = self._get_explorer()
        if not game.is_finite or isinstance(explorer, Arms):
            return Arms() if self.program == "auto" else explorer
        if isinstance(explorer, BySize) and game.arms and game.arms.dimension > _MAX_ARMS_FOR_FINITE_PROGRAM:
            return Arms()
        analyze(game).require_observable(locally=False, who=type(self).__name__)
        subgame = make_subgame(game, explorer.actions())
        if isinstance(explorer, BySize):
            explorer = explorer.small if is_small_game(subgame) else explorer.large
        return explorer if find_large_losses(subgame) is None else ClippedLosses(explorer)

    def _report_unused_options(self) -> None:
        """Warn about each non-default option that the resolved composition does not use."""
        explorer = self._get_explorer()
        if isinstance(explorer, ClippedLosses):
            explorer = explorer.explorer
        unused = set()
        if not isinstance(explorer, Optimizing):
            unused |= {"allow_bias", "tolerance", "smooth", "solver"}
        if isinstance(explorer, Arms):
            unused |= {"reach"}
        if self._get_regularizer() == Shannon():
            unused |= {"caution", "cap", "reach"}
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if field.name in unused and not is_traced(value) and (is_per_run(value) or value != field.default):
                message = f"{field.name}={value!r} has no effect, because this game is played by {self.label}."
                warnings.warn(message, UnusedOptionWarning, stacklevel=2)
