"""The explorer that solves the exploration-by-optimisation program in every round."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pmjax.core.action_groups import ActionSubset
from pmjax.core.pytree_dataclass import Float64Data, static
from pmjax.core.types import Constant, Index, ParetoVector, Report, Scalar
from pmjax.ftrl.components import Explorer, Leader, Play, ScaledGame
from pmjax.ftrl.exo.method import Method
from pmjax.ftrl.exo.program import MIN_WEIGHT, ExplorationProgram, ProgramInstance, fill_padding, make_program
from pmjax.ftrl.exo.selection import check_solver_name, omit_default_solver, select_method, select_smooth_method
from pmjax.ftrl.exo.solver import solve_on_central_path, solve_to_tolerance
from pmjax.ftrl.exo.warm_start import Iterate
from pmjax.ftrl.regularizers import Regularizer, Shannon
from pmjax.ftrl.solver_statistics import SolverStatistics, UnconvergedCounter
from pmjax.util.validation import check_boolean, check_number

_MIN_GAP_UNIT = 1e-6
_GAP_UNIT_DECAY = 0.8  # per round
_MIN_ENTROPY_FACTOR = 1e-3
_SMOOTH_STEP_TOLERANCE = 0.03


class OptimizingData(NamedTuple):
    program: Float64Data  # of an `ExplorationProgram`
    method: Method


class OptimizingState(NamedTuple):
    warm_start: Iterate
    estimator: Array  # [R, K], in float64
    gap_unit: Scalar  # follows the recent |value|/entropy
    statistics: SolverStatistics
    unconverged: UnconvergedCounter


class Optimizing(Explorer):
    """p and G solve the exploration-by-optimisation program for the learner's regulariser. The cost is max(0, value).

    Each round transports the previous solution to the new q and certifies it. The solver takes steps only while the
    gap exceeds the tolerance. The total `unconverged_rounds` counts the rounds in which it still does afterwards.

    Until a round takes a step, it evaluates the regulariser's terms in float32 if `is_accurate_in_float32` is set. It
    rounds them outwards by about 10⁻⁵, so the certificate remains valid. Weights below 10⁻³⁰ are raised to that value.

    >>> Optimizing(restricted=False, tolerance=0.001)
    Optimizing(restricted=False, tolerance=0.001)

    Args:
        restricted: require p ≥ q/(2k).
        allow_bias: also optimise over biased estimators, with the paper's bias term.
        tolerance: the maximum certified gap in a round, relative to max(unit, |optimum|). With r the recent
            |value|/entropy, the unit is max(6r, (16r)³), clipped to [10⁻⁶, 1].
        smooth: solve to convergence in every round, so that p is a smooth function of q and η with exact derivatives.
            That takes Newton steps whatever `solver` is, so the size limit of "interior_point" applies.
        per_entropy: multiply the unit by max(entropy, 0.001). Use it with rates that divide by the entropy.
        solver: "interior_point" or "projected_gradient". "auto" selects the faster one for the size of the game. With
            `allow_bias` or a `tolerance` below 0.001, it selects the first in every game within its limit.
    """

    restricted: bool = True
    allow_bias: bool = False
    tolerance: float = static(default=0.02)
    smooth: bool = False
    per_entropy: bool = False
    solver: str = "auto"

    is_builtin = True
    continuous = True

    def validate(self) -> None:
        check_number("tolerance", self.tolerance, 1e-5)
        for name in "restricted", "allow_bias", "smooth", "per_entropy":
            check_boolean(name, getattr(self, name))
        check_solver_name(self.solver)

    def to_dict(self) -> dict[str, Any]:
        return omit_default_solver(super().to_dict())

    def actions(self) -> ActionSubset:
        return "useful"

    def for_gradients(self) -> Self:
        return self.replace(smooth=True)

    def setup(self, scaled: ScaledGame) -> OptimizingData:
        pareto = scaled.pareto
        method: Method
        if self.smooth:
            method = select_smooth_method(scaled.game, pareto.shape[1], self.allow_bias)
        else:
            method = select_method(self.solver, scaled.game, pareto.shape[1], self.allow_bias, self.tolerance)
        return OptimizingData(Float64Data(make_program(scaled, pareto, self.allow_bias)), method)

    def _make_instance(
        self, program: ExplorationProgram, regularizer: Regularizer, q: ParetoVector, beta: Constant
    ) -> ProgramInstance:
        q = jnp.maximum(fill_padding(program.masks.leaders, q.astype(jnp.float64)), MIN_WEIGHT)
        floor = self.restricted / (2 * jnp.asarray(program.action_count))
        return ProgramInstance(program, regularizer, q / q.sum(), 1 / jnp.float64(beta), floor)

    def init(self, data: OptimizingData) -> OptimizingState:
        program = data.program.value
        with jax.enable_x64(True):
            # The initial iterate does not depend on the regulariser.
            instance = self._make_instance(program, Shannon(), jnp.ones(program.pareto.shape[1]), 10.0)
            iterate = jax.lax.stop_gradient(data.method.initialize_iterate(instance))
        statistics = SolverStatistics.make_empty()
        unconverged = UnconvergedCounter(jnp.int32(0))
        return OptimizingState(iterate, iterate.estimator, jnp.float32(_MIN_GAP_UNIT), statistics, unconverged)

    def plan(self, data: OptimizingData, state: OptimizingState, leader: Leader) -> tuple[OptimizingState, Play]:
        program = data.program.value
        entropy = leader.weights.entropy
        entropy_factor = jnp.maximum(entropy, _MIN_ENTROPY_FACTOR) if self.per_entropy else 1
        with jax.enable_x64(True):
            instance = self._make_instance(program, leader.regularizer, leader.weights.q, leader.beta)
            unit = jnp.float64(jnp.minimum(state.gap_unit * entropy_factor, 1))
            tolerance = jnp.float64(self.tolerance)
            if self.smooth:
                solution, iterate = solve_on_central_path(
                    instance, state.warm_start, tolerance * unit, _SMOOTH_STEP_TOLERANCE
                )
                step_count = jnp.zeros(())
            else:
                solution, iterate, step_count = solve_to_tolerance(
                    data.method, instance, state.warm_start, tolerance, unit, state.estimator
                )
            is_unconverged = ~solution.meets_tolerance(tolerance, unit)
            by_symbol = solution.estimator[program.row_index] @ (program.pareto > 0).T.astype(float)
            p = fill_padding(program.masks.actions, solution.p)
            outputs = p, by_symbol, solution.value, solution.compute_gap(), step_count
            p, by_symbol, value, gap, step_count = (output.astype(jnp.float32) for output in outputs)

        ratio = jnp.minimum(jnp.abs(value) / (entropy + 1e-9), 1)
        target_unit = jnp.maximum(6 * ratio, (16 * ratio) ** 3)
        state = OptimizingState(
            iterate,
            solution.estimator,
            gap_unit=jnp.clip(jnp.maximum(_GAP_UNIT_DECAY * state.gap_unit, target_unit), _MIN_GAP_UNIT, 1),
            statistics=state.statistics.add_round(value, gap, step_count),
            unconverged=UnconvergedCounter(state.unconverged.round_count + is_unconverged),
        )
        return state, Play(p, jnp.maximum(value, 0), {"value": value, "gap": gap, "estimator": by_symbol})

    def estimate(self, data: OptimizingData, state: OptimizingState, action: Index, symbol: Index) -> ParetoVector:
        row = data.program.value.row_index[action, symbol]
        with jax.enable_x64(True):
            return state.estimator[row].astype(jnp.float32)

    def totals(self, data: OptimizingData, state: OptimizingState) -> Report:
        totals = state.statistics.summarize_values() | state.statistics.summarize_convergence()
        return totals | {"unconverged_rounds": state.unconverged.round_count}
