"""The best-of-both-worlds learner for locally observable games."""

from typing import Any, Self

from pmjax.ftrl import EntropyRate, Parts, Shannon
from pmjax.learners.optimizing_ftrl import OptimizingFTRL


class BOBWLocal(OptimizingFTRL):
    """Exponential weights that explore by solving the restricted program, at a rate driven by the entropy of q.

        β'_1 = c1,   β'_{t+1} = β'_t + c1/sqrt(1 + Σ_{s≤t} H(q_s)/log K),   β_t = max(B, β'_t)
        (p_t, G_t) minimise max_x F_x(p, G) at (q_t, 1/β_t), subject to p ≥ q_t/(2k)

    >>> BOBWLocal(c1=2), BOBWLocal.theory()
    (BOBWLocal(c1=2), BOBWLocal(c1='theory'))

    Args:
        c1: at least 1, or "theory" for m k^(3/2) sqrt(log T/log K), the theorem's order with a factor of 1.
        B: the minimum β. By default 2 m k².

    Source: Tsuchiya, Ito and Honda (ALT 2023), Algorithm 1, equations 11 and 12, and Theorem 6.
    """

    c1: float | str = 1.0
    B: float | None = None

    is_builtin = True
    locally = True

    @classmethod
    def theory(cls, **options: Any) -> Self:
        """Return the learner with the theorem's constants, which depend on the horizon, and its assumptions.

        It plays every action, and scales the losses so that all actions' lie in [0, 1]. The theorem also assumes no
        duplicate or degenerate action and, for its stochastic bounds, a unique best action.
        """
        return cls(c1="theory", **options)

    @property
    def as_in_theory(self) -> bool:
        return isinstance(self.c1, str)

    def parts(self) -> Parts:
        return Shannon(), EntropyRate(self.c1, self.B), self.make_explorer()
