"""`solve_exo`: the public interface to the learners' solver."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.pytree_dataclass import is_fully_builtin
from pmjax.core.types import Constant, HostOrDeviceArray, PyTree
from pmjax.engines.fingerprint import Fingerprint
from pmjax.engines.float64 import call_in_float64
from pmjax.engines.lanes.mapping import map_runs
from pmjax.engines.tracing import trace_user_graph, use_default_jax_config
from pmjax.ftrl.components import ScaledGame
from pmjax.ftrl.exo.certificate import CertifiedSolution
from pmjax.ftrl.exo.method import Method
from pmjax.ftrl.exo.program import MIN_WEIGHT, ExplorationProgram, ProgramInstance, make_program
from pmjax.ftrl.exo.selection import select_method, select_smooth_method
from pmjax.ftrl.exo.solver import solve_on_central_path, solve_to_tolerance
from pmjax.ftrl.regularizers import Regularizer, Shannon, Tsallis
from pmjax.ftrl.separable.regularizer import LogBarrier
from pmjax.games.analysis import analyze
from pmjax.games.game import Game
from pmjax.util.errors import InputError
from pmjax.util.labels import reindex_last_axis, split_labels
from pmjax.util.names import lookup_name
from pmjax.util.progress import show_spinner
from pmjax.util.validation import check_number, is_traced, validate_distributions, validate_real_array

_REGULARIZERS = {"shannon": Shannon(), "tsallis": Tsallis(), "log_barrier": LogBarrier()}
_MIN_GAP_UNIT = 1e-3  # times the squared scale; rounding error exceeds a much smaller gap
_MIN_ETA = 1e-9  # divided by the scale; below it, float64 cannot resolve (p - q)/η
_DERIVATIVE_STEP_TOLERANCE = 1e-4


class Solution(NamedTuple):
    """A feasible point of the program with a certificate, in float64. Leading axes are those of q and η.

    >>> import pmjax as pm
    >>> solution = pm.solve_exo(pm.games.matching_pennies(0.3), [1 / 3] * 3, eta=0.01)
    >>> bool(solution.converged), solution.estimator.shape
    (True, (3, 2, 3))

    Attributes:
        p: [k].
        estimator: [k, m, k], G[action, symbol, b]; 0 where b is not Pareto or the action never produces the symbol.
        value: max_x F_x(p, G).
        lower_bound: no feasible point has a lower value.
        converged: whether `value - lower_bound` is within the tolerance.
    """

    p: HostOrDeviceArray
    estimator: HostOrDeviceArray
    value: HostOrDeviceArray
    lower_bound: HostOrDeviceArray
    converged: HostOrDeviceArray


@show_spinner("solve_exo")
@use_default_jax_config()
def solve_exo(
    game: Game,
    q: Any,
    eta: Any,
    restricted: bool = True,
    allow_bias: bool = False,
    *,
    tolerance: float = 1e-4,
    regularizer: str | Regularizer = "shannon",
    solver: str = "auto",
) -> Solution:
    """Solve the exploration-by-optimisation program on `game.loss` as given.

        minimise over p and G:  max_x  ((p - q)·L[:,x] + bias_q(G; x))/η + Σ_a p_a Σ_b q_b ξ(η G(a,Φ[a,x])_b/p_a)/η²

    It works under `jit` and `vmap`, where an invalid q or η gives NaN instead of an error. It has first derivatives in
    q and η. They come from Newton's system whatever `solver` is, so the size limit of "interior_point" applies to them.

    >>> import pmjax as pm
    >>> solution = pm.solve_exo(pm.games.matching_pennies(0.3), [1 / 3] * 3, eta=0.01)
    >>> solution.p.round(3).tolist(), round(float(solution.value), 2)
    ([0.056, 0.056, 0.889], -11.01)

    Args:
        q: [..., k], distributions over the Pareto actions. A Series or a DataFrame's columns are matched by label.
        eta: η > 0: one number, or one for each q.
        restricted: require p ≥ q/(2k).
        allow_bias: optimise over biased G too.
        tolerance: the gap to certify, relative to max(1, |optimum|). Where rounding prevents that, as it can for
            an `analyze(game).scale` r above 30, r²/1000 replaces the 1.
        regularizer: "shannon", "tsallis", "log_barrier" or an `ftrl.Regularizer`, whose stability term replaces ξ.
            "tsallis" gives the program that `BOBW` solves.
        solver: "interior_point", "projected_gradient" or "auto", as in `ftrl.Optimizing`.

    Source: Lattimore and Szepesvári (COLT 2020), eq. 5; restricted by Tsuchiya, Ito and Honda (ALT 2023), eqs. 9-12.
    """
    if not getattr(game, "is_finite", False):
        raise InputError(f"solve_exo needs a finite Game, not {game!r:.80}.")
    analysis = analyze(game)
    analysis.require_observable(locally=False, who="solve_exo")
    regularizer = _resolve_regularizer(regularizer, len(analysis.pareto))
    check_number("tolerance", tolerance, 1e-7)
    method = select_method(solver, game, len(analysis.pareto), bool(allow_bias), tolerance)
    program = _make_cached_program(game, bool(allow_bias))

    q, labels = split_labels(q)
    q = validate_distributions("q", q, None)
    if labels is not None:
        q = reindex_last_axis(q, labels, game.actions, "action")
    eta = validate_real_array("eta", eta)
    _validate_inputs(game, q, eta)
    with jax.enable_x64(True):
        q = jnp.asarray(q, jnp.result_type(q, float))
        eta = jnp.asarray(eta, jnp.result_type(eta, float))

    options = _StaticOptions(method, np.broadcast_shapes(q.shape[:-1], eta.shape))
    floor = bool(restricted) / (2 * game.n_actions)
    constants = _GameConstants(program, regularizer, game.signal_matrix.max(axis=2), analysis.scale, tolerance, floor)
    select_derivative_method = partial(select_smooth_method, game, len(analysis.pareto), bool(allow_bias))
    solution = _make_differentiable_solver(options, constants, select_derivative_method)(q, eta)
    if is_traced(solution):
        return solution
    solution = jax.tree.map(lambda leaf: np.asarray(leaf)[()], solution)
    if not solution.converged.all():
        solver_remedy = 'use solver="auto", ' if solver == "projected_gradient" else ""
        max_gap = np.max(solution.value - solution.lower_bound)
        raise InputError(
            f"The solver could not certify tolerance={tolerance:g}: the gap is {max_gap:.3g}. Raise the tolerance, "
            f"{solver_remedy}or choose an eta for which eta × analyze(game).scale is between 1e-6 and 1."
        )
    return solution


def _resolve_regularizer(regularizer: str | Regularizer, leader_count: int) -> Regularizer:
    if not isinstance(regularizer, Regularizer):
        return lookup_name("regularizer", regularizer, _REGULARIZERS)
    if is_traced(regularizer):
        raise InputError(f"A field of {type(regularizer).__name__} is traced. solve_exo can trace only q and eta.")
    regularizer.check_consistency(leader_count)
    return regularizer


def _fingerprint_regularizer(regularizer: Regularizer, leader_count: int) -> Fingerprint | None:
    """Return the identity of the code of a user-defined `regularizer`, so that a change to it causes a new trace."""
    if is_fully_builtin(regularizer):
        return None

    def evaluate_terms(q: Array) -> PyTree:
        return regularizer.stability(q, q), regularizer.conjugate(q, q)

    with jax.enable_x64(True):
        graph, _ = trace_user_graph(evaluate_terms, jax.ShapeDtypeStruct((leader_count,), jnp.float64))
    return Fingerprint.from_graphs(graph)


@lru_cache(maxsize=32)
def _make_cached_program(game: Game, allow_bias: bool) -> ExplorationProgram:
    """Return the program in which each duplicate action has its own weight, as it does in the caller's q."""
    analysis = analyze(game)
    pareto = np.eye(game.n_actions)[:, analysis.pareto]
    return make_program(ScaledGame(game, analysis.scale, horizon=1), pareto, allow_bias)


def _validate_inputs(game: Game, q: HostOrDeviceArray, eta: HostOrDeviceArray) -> None:
    if q.shape[-1] != game.n_actions:
        raise InputError(f"q has {q.shape[-1]} entries but the game has {game.n_actions} actions. Give one for each.")
    if eta.ndim and q.ndim > 1 and eta.shape != q.shape[:-1]:
        raise InputError(f"eta has shape {eta.shape} and q {q.shape}. Give one eta, or one for each q.")
    analysis = analyze(game)
    if not is_traced(eta) and not (eta.size and eta.min() * analysis.scale >= _MIN_ETA):
        raise InputError(f"eta is {eta}. It must be positive, and at least {_MIN_ETA / analysis.scale:.3g} here.")
    if not is_traced(q) and np.delete(q, analysis.pareto, axis=-1).any():
        raise InputError(
            f"q puts weight on an action that is not Pareto optimal. It must be 0 outside {analysis.pareto}."
        )


class _StaticOptions(NamedTuple):
    method: Method
    batch_shape: tuple[int, ...]


class _GameConstants(NamedTuple):
    program: ExplorationProgram
    regularizer: Regularizer
    symbol_mask: HostOrDeviceArray  # [k, m]: 1 where the action can produce the symbol
    scale: Constant
    tolerance: Constant
    floor: Constant


def _make_differentiable_solver(
    options: _StaticOptions, constants: _GameConstants, select_derivative_method: Callable[[], Method]
) -> Callable[[Array, Array], Solution]:
    """Return the function from a batch of (q, η) to its `Solution`, with the implicit derivative as its JVP.

    `select_derivative_method` is called only under differentiation, which has a lower size limit.
    """
    code = _fingerprint_regularizer(constants.regularizer, constants.program.pareto.shape[1])

    @jax.custom_jvp
    def solve_batch(q: Array, eta: Array) -> Solution:
        return call_in_float64(_map_over_batch, constants, q, eta, static=(_compute_solution, options), code=code)

    @solve_batch.defjvp
    @use_default_jax_config()
    def solve_batch_jvp(primals: PyTree, tangents: PyTree) -> tuple[Solution, Solution]:
        derivative_options = options._replace(method=select_derivative_method())
        solution = solve_batch(*primals)
        jacobians = call_in_float64(
            _map_over_batch, constants, *primals, static=(_compute_jacobians, derivative_options), code=code
        )
        batch_shape = options.batch_shape
        q_tangent = jnp.broadcast_to(tangents[0], (*batch_shape, tangents[0].shape[-1]))
        eta_tangent = jnp.broadcast_to(tangents[1], batch_shape)

        def apply_jacobians(q_jacobian: Array, eta_jacobian: Array) -> Array:
            # The products use the dtype of the tangents, because JAX may transpose them later with x64 disabled.
            output_axes = tuple(range(len(batch_shape), eta_jacobian.ndim))
            q_term = q_jacobian.astype(q_tangent.dtype) * jnp.expand_dims(q_tangent, output_axes)
            eta_term = eta_jacobian.astype(eta_tangent.dtype) * jnp.expand_dims(eta_tangent, output_axes)
            return q_term.sum(axis=-1).astype(jnp.float64) + eta_term.astype(jnp.float64)

        with jax.enable_x64(True):
            p, estimator, value = map(apply_jacobians, *jacobians, strict=True)
        return solution, Solution(p, estimator, value, value, np.zeros(batch_shape, jax.dtypes.float0))

    return solve_batch


def _map_over_batch(
    function: Callable[..., PyTree], options: _StaticOptions, constants: _GameConstants, q: Array, eta: Array
) -> PyTree:
    batch_shape = options.batch_shape
    batch_size = math.prod(batch_shape)
    q = jnp.broadcast_to(q, (*batch_shape, q.shape[-1])).reshape(batch_size, -1).astype(jnp.float64)
    eta = jnp.broadcast_to(eta, batch_shape).reshape(batch_size).astype(jnp.float64)
    results = map_runs(partial(function, options, constants), q, eta)
    return jax.tree.map(lambda leaf: leaf.reshape(batch_shape + leaf.shape[1:]), results)


def _make_instance(constants: _GameConstants, q: Array, eta: Array) -> ProgramInstance:
    """Return the instance in scaled units. Dividing L by s multiplies η by s, and divides G by s and F by s²."""
    weights = q @ constants.program.pareto
    weights = weights + lax.stop_gradient(jnp.maximum(MIN_WEIGHT - weights, 0))
    return ProgramInstance(
        constants.program, constants.regularizer, weights / weights.sum(), eta * constants.scale, constants.floor
    )


def _convert_to_game_units(constants: _GameConstants, solution: CertifiedSolution) -> tuple[Array, Array, Array]:
    """Return p, G as [k, m, k], and the value."""
    program = constants.program
    estimator = solution.estimator[program.row_index] @ program.pareto.T * constants.symbol_mask[..., None]
    return solution.p, estimator * constants.scale, solution.value * constants.scale**2


def _compute_solution(options: _StaticOptions, constants: _GameConstants, q: Array, eta: Array) -> Solution:
    unit = jnp.minimum(1, constants.scale**-2)
    instance = _make_instance(constants, q, eta)
    solution, _, _ = solve_to_tolerance(options.method, instance, None, constants.tolerance, unit)
    is_converged = solution.meets_tolerance(constants.tolerance, jnp.maximum(unit, _MIN_GAP_UNIT))
    is_valid = (q.min() >= 0) & (jnp.abs((q @ constants.program.pareto).sum() - 1) < 1e-4) & (eta > 0)
    outputs = (*_convert_to_game_units(constants, solution), solution.lower_bound * constants.scale**2)
    p, estimator, value, lower_bound = (jnp.where(is_valid, output, jnp.nan) for output in outputs)
    return Solution(p, estimator, value, lower_bound, is_valid & is_converged)


def _compute_jacobians(options: _StaticOptions, constants: _GameConstants, q: Array, eta: Array) -> PyTree:
    """Return the Jacobians of (p, G, value) in q and in η, at a point of the central path within the tolerance."""
    unit = jnp.clip(constants.scale**-2, _MIN_GAP_UNIT, 1)
    instance = _make_instance(constants, q, eta)
    approximation, warm_start, _ = solve_to_tolerance(options.method, instance, None, constants.tolerance, unit)
    absolute_tolerance = constants.tolerance * approximation.compute_gap_scale(unit)

    def solve_smoothly(q: Array, eta: Array) -> PyTree:
        instance = _make_instance(constants, q, eta)
        solution, _ = solve_on_central_path(instance, warm_start, absolute_tolerance, _DERIVATIVE_STEP_TOLERANCE)
        return _convert_to_game_units(constants, solution)

    return tuple(zip(*jax.jacfwd(solve_smoothly, (0, 1))(q, eta), strict=True))
