"""Exploration by optimisation, the predecessor of `BOBWLocal`."""

from pmjax.ftrl import FixedRate, Parts, RootRate, Shannon
from pmjax.learners.optimizing_ftrl import OptimizingFTRL
from pmjax.util.errors import InputError


class ExpByOpt(OptimizingFTRL):
    """Exponential weights that explore by solving the unrestricted program, for adversarial outcomes.

        (p_t, G_t) minimise max_x F_x(p, G) at (q_t, η_t),   V_t = max(0, that value)
        η_t = min(1/B, sqrt(log k/(1 + Σ_{s<t} V_s))), or a fixed η

    p may give a Pareto action no probability. The source's bounds, √T in a local game and T^(2/3) in a global one,
    assume an oblivious adversary, no duplicate or degenerate action, and losses of all played actions within one
    `analyze(game).scale`.

    >>> ExpByOpt(), ExpByOpt(eta=0.01)
    (ExpByOpt(), ExpByOpt(eta=0.01))

    Args:
        eta: a fixed learning rate, for losses in units of `analyze(game).scale`. By default the rate adapts.
        B: the minimum 1/η_t of the adaptive rate. By default 2 m k² if the game is local, else max(1, 2k max|G|)².

    Source: Lattimore and Szepesvári (COLT 2020), Algorithms 1 and 2. They optimise over biased estimators too, which
    is `allow_bias=True`.
    """

    eta: float | None = None
    B: float | None = None

    is_builtin = True

    def parts(self) -> Parts:
        if self.eta is not None and self.B is not None:
            raise InputError("ExpByOpt got both eta and B, but B only limits the adaptive rate. Give one of them.")
        rate = RootRate(self.B) if self.eta is None else FixedRate(self.eta)
        return Shannon(), rate, self.make_explorer(restricted=False)
