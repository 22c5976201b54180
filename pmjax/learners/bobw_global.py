"""The best-of-both-worlds learner for globally observable games."""

from typing import Any, Self

from pmjax.ftrl import FTRL, LogBarrier, Mixing, MixingRate, Parts, Regularizer, Shannon, ShannonHybrid, TsallisHybrid
from pmjax.util.names import lookup_name

_REGULARIZERS = {
    "shannon": Shannon(),
    "shannon_hybrid": ShannonHybrid(),
    "tsallis_hybrid": TsallisHybrid(),
    "log_barrier": LogBarrier(),
}


class BOBWGlobal(FTRL):
    """Exponential weights with a fixed estimator, mixed with uniform play in proportion to 1 - max q.

        b_t = 1 - max q_t,   γ'_t = c1 b_t/(4 (c1 + (Σ_{s≤t} b_s)^(1/3))),   γ_t = γ'_t + c_G/(2 β_t)
        p_t = (1 - γ_t) q_t + γ_t/k,   c_G = max(1, k max|G|),   β_1 = max(c2, 2 c_G)
        β_{t+1} = β_t + c2 b_t/(γ'_t sqrt(c1 + Σ_{s<t} b_s H(q_{s+1})/γ'_s))

    k counts the actions in `analyze(game).needed`, and duplicates share one weight in q.

    >>> BOBWGlobal(c2=0.5), BOBWGlobal.theory()
    (BOBWGlobal(c2=0.5), BOBWGlobal(c1='theory', c2='theory'))

    Args:
        c1: at least 1, or "theory" for (c_G² log T log KT)^(1/3), raised to max(1, log K) as the theorem requires.
        c2: above 0, or "theory" for c_G sqrt(log T). Smaller values learn faster and give the regret a heavier tail.
        regularizer: "shannon" for H(q), as in the paper. "shannon_hybrid" is H(q) + H(1 - q) and "tsallis_hybrid" is
            Σ √q - 1 + H(1 - q), the regularisers of its predecessors. It can also be "log_barrier", or an
            `ftrl.Regularizer`. Each replaces H in q_t and in β_t; the theorem does not cover them.

    Source: Tsuchiya, Ito and Honda (ALT 2023), Algorithm 2, equations 16 to 18, and Theorem 9. G is
    `analyze(game).estimator` in place of the paper's spanning-tree estimator; the proof needs only that it is unbiased.
    The default constants are measured, not derived.
    """

    c1: float | str = 4.0
    c2: float | str = 0.3
    regularizer: str | Regularizer = "shannon"

    is_builtin = True

    @classmethod
    def theory(cls, **options: Any) -> Self:
        """Return the learner with the theorem's constants, which depend on the horizon, and its assumptions.

        It plays every action, and scales the losses so that all actions' lie in [0, 1]. The theorem also assumes no
        duplicate or degenerate action and, for its stochastic bounds, a unique best action.
        """
        return cls(c1="theory", c2="theory", **options)

    @property
    def as_in_theory(self) -> bool:
        return isinstance(self.c1, str) or isinstance(self.c2, str)

    def validate(self) -> None:
        self.parts()

    def parts(self) -> Parts:
        regularizer = self.regularizer
        if not isinstance(regularizer, Regularizer):
            regularizer = lookup_name("regularizer", regularizer, _REGULARIZERS)
        return regularizer, MixingRate(self.c1, self.c2), Mixing(self.c1)
