"""The base class of the learners that solve the exploration-by-optimisation program in every round."""

import dataclasses
from typing import Any

from pmjax.ftrl import FTRL, Optimizing
from pmjax.ftrl.exo.selection import omit_default_solver
from pmjax.games.base import AnyGame


class OptimizingFTRL(FTRL):
    """An FTRL learner with the solver's options as keyword-only fields.

    Args:
        allow_bias: also optimise over biased estimators, with the paper's bias term.
        tolerance: the maximum certified gap in a round, as in `ftrl.Optimizing`.
        smooth: solve to convergence in every round, so that p is a smooth function of q and η. It is slower, and
            `expected_regret` enables it.
        solver: "interior_point", "projected_gradient" or "auto", as in `ftrl.Optimizing`.
    """

    allow_bias: bool = dataclasses.field(default=False, kw_only=True)
    tolerance: float = dataclasses.field(default=0.02, kw_only=True, metadata={"static": True})
    smooth: bool = dataclasses.field(default=False, kw_only=True)
    solver: str = dataclasses.field(default="auto", kw_only=True)

    @classmethod
    def plays(cls, game: AnyGame) -> bool:
        return game.is_finite

    def validate(self) -> None:
        self.parts()

    def to_dict(self) -> dict[str, Any]:
        return omit_default_solver(super().to_dict())

    def make_explorer(self, restricted: bool = True, per_entropy: bool = False) -> Optimizing:
        """Return the `Optimizing` explorer with this learner's solver options."""
        return Optimizing(restricted, self.allow_bias, self.tolerance, self.smooth, per_entropy, self.solver)
