"""`expected_regret`, a JAX function whose derivatives are unbiased estimates."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from pmjax.core.environment import Environment
from pmjax.core.learner import Learner
from pmjax.core.per_run import flatten_per_run, is_per_run
from pmjax.core.pytree_dataclass import is_fully_builtin
from pmjax.core.randomness import make_key, to_integer_seed
from pmjax.core.round import RunInputs
from pmjax.core.rules_factory import make_rules
from pmjax.core.specialization import check_setup_ignores, setup_learner, specialize_for_gradients
from pmjax.core.types import HostOrDeviceArray, Key, PyTree
from pmjax.engines.float64 import call_in_float64
from pmjax.engines.tracing import use_default_jax_config
from pmjax.games.base import AnyGame
from pmjax.gradients.dependencies import (
    analyze_environment,
    changes_contexts,
    find_learner_discontinuity,
    format_path,
    get_input_shapes,
    validate_environment_fields,
)
from pmjax.gradients.differentiable_run import RunConstants, StaticConfig, replace_masked
from pmjax.gradients.rare_events import MIN_EVENT_COUNT, detect_unsampled_events, format_unsampled_error
from pmjax.gradients.setup_derivatives import LearnerSetup, call_on_host
from pmjax.gradients.surrogate import RunGradients, compute_gradients, compute_regrets
from pmjax.run.problem import SimulationProblem, SimulationSize, check_component_types
from pmjax.run.programs import fingerprint_user_code, get_cue_shapes
from pmjax.util.errors import InputError
from pmjax.util.progress import show_spinner
from pmjax.util.validation import is_traced


class RegretFunction:
    """The validated arguments of `expected_regret`, as a function of `parameters` and `constants`.

    Both may hold tracers, so the methods take them as arguments.

    Args:
        wrt_loss: whether a derivative in the loss matrix may be requested.
        wrt_environment_only: whether derivatives are requested only in the environment's fields.

    Attributes:
        parameters: the leaves of the learner and of the environment, and then the loss matrix.
        fields: for each parameter, its owner ("learner", "environment" or "game") and its dotted name.
    """

    def __init__(
        self,
        game: AnyGame,
        learner: Learner,
        environment: Environment,
        size: SimulationSize,
        wrt_loss: bool,
        wrt_environment_only: bool,
    ) -> None:
        concrete_game: Any = game.reference_game if game.is_traced else game
        setup = SimulationProblem.from_arguments(concrete_game, learner, environment, size)
        # No derivative passes through a discrete symbol, so the learner then needs no differentiable, slower solver.
        has_discrete_inputs = setup.game.is_finite and not setup.game.n_features
        if not (wrt_environment_only and has_discrete_inputs and is_fully_builtin(setup.specialized_learner)):
            setup = setup._replace(specialized_learner=specialize_for_gradients(setup.specialized_learner))
        self.setup = setup
        data = jax.tree.map(np.asarray, setup_learner(setup.specialized_learner, setup.game, size.horizon))
        is_loss_dependent = [False] * len(jax.tree.leaves(data))
        if wrt_loss:
            if not setup.game.is_finite:
                raise InputError(f"The environment plays this game as a {setup.game.kind}, whose losses are fixed.")
            learner = setup.specialized_learner
            self._learner_setup = LearnerSetup(learner, jax.tree.structure(learner), setup.game, size.horizon)  # type: ignore[arg-type]
            data = self._learner_setup.compute_data(setup.game.loss_matrix)
            is_loss_dependent = self._learner_setup.find_loss_dependent_leaves()
        self._loss_data_size = sum(leaf.size for leaf in itertools.compress(jax.tree.leaves(data), is_loss_dependent))

        script = setup.environment.script(0, size.horizon, np.arange(size.seeds))
        self.constants = RunConstants(data, make_rules(setup.game), make_key(size.seed), script)
        tree = (
            setup.specialized_learner,
            setup.environment.drop_host_fields(),
            (game if game.is_traced else setup.game).loss_matrix,
        )
        self.parameters, is_parameter_per_run, structure = flatten_per_run(tree)
        self.fields = [
            (("learner", "environment", "game")[path[0].idx], format_path(path[1:]) or "loss")
            for path, _ in jax.tree.leaves_with_path(tree, is_per_run)
        ]
        # Marginalizing matters where an action reveals few of many independent entries, as in a large bandit.
        marginalize = not setup.game.is_finite and analyze_environment(setup).can_marginalize
        self.config = StaticConfig(
            size.horizon, size.seeds, structure, is_parameter_per_run, tuple(is_loss_dependent), marginalize
        )

    def compute_regrets(self, parameters: list[Array], constants: RunConstants) -> Array:
        """Return each run's regret, [seeds]."""
        arguments = constants, parameters, self._compute_loss_data(parameters)
        return call_in_float64(compute_regrets, *arguments, static=(self.config,), code=self._fingerprint_code(False))

    def compute_gradients(
        self, parameters: list[Array], constants: RunConstants, mask: Sequence[bool], use_baselines: bool = True
    ) -> tuple[RunGradients, Array]:
        """Return each run's gradients in the parameters that `mask` selects, and which of these are undersampled."""
        mask = tuple(mask)
        self.validate_derivative(parameters, mask)
        code = self._fingerprint_code(True)
        jacobian = None
        if mask[-1] and self._loss_data_size:
            shape = self._loss_data_size, *parameters[-1].shape
            jacobian = call_on_host(LearnerSetup.compute_jacobian, self._learner_setup, parameters, shape)
        arguments = constants, parameters, self._compute_loss_data(parameters), jacobian
        result = call_in_float64(compute_gradients, *arguments, static=(self.config, mask, use_baselines), code=code)

        def detect_events() -> Array:
            return call_in_float64(detect_unsampled_events, *arguments, static=(self.config, mask), code=code)

        if code is not None:
            return result, detect_events()
        # No built-in class has a probability that is tiny in only a few rounds, so the minimum over rounds decides.
        with jax.enable_x64(False):
            threshold = MIN_EVENT_COUNT / (self.config.run_count * self.config.horizon)
            has_rare_action, has_rare_event = result.min_probabilities.min(axis=0) < threshold
        wrt_environment = any(owner == "environment" for owner, _ in itertools.compress(self.fields, mask))
        needs_check = has_rare_action | (has_rare_event & wrt_environment)
        no_events = jnp.zeros(sum(mask), bool)
        if is_traced(needs_check):
            return result, lax.cond(needs_check, detect_events, lambda: no_events)
        return result, detect_events() if needs_check else no_events

    def validate_derivative(self, parameters: list[Array], mask: Sequence[bool]) -> None:
        """Raise an InputError if expected regret or a run's path is discontinuous in a parameter in `mask`."""
        # In a JVP rule the original tracers are out of scope, so replace them by the primals.
        primals = {
            id(leaf): primal for leaf, primal in zip(self.parameters, parameters, strict=True) if is_traced(leaf)
        }
        player, environment = jax.tree.map(
            lambda x: primals.get(id(x), x), (self.setup.specialized_learner, self.setup.environment)
        )
        setup = self.setup._replace(specialized_learner=player, environment=environment)
        fields = list(itertools.compress(self.fields, mask))
        validate_environment_fields(setup, {"learner" if owner == "learner" else name for owner, name in fields})
        learner_mask = mask[: len(flatten_per_run(setup.specialized_learner)[0])]
        check_setup_ignores(setup.specialized_learner, setup.game, self.config.horizon, learner_mask)
        for owner, name in fields:
            paths = self._find_learner_inputs(setup, owner, name)
            if paths and (primitive := find_learner_discontinuity(self._input_shapes, paths)):
                raise InputError(
                    f"{type(setup.specialized_learner).__name__}'s choices jump as its {name} moves "
                    f"({primitive!r} is applied to "
                    "it), so a gradient would be biased. For a constant, sensitivity takes differences. If the "
                    "probabilities are continuous nevertheless, set `continuous = True` in the class."
                )

    def _find_learner_inputs(self, setup: SimulationProblem, owner: str, name: str) -> list[str]:
        """Return the paths of the learner's inputs that depend on a parameter and need a check of continuity."""
        if owner == "environment" and not changes_contexts(setup, name):
            return []
        if setup.specialized_learner.continuous:
            return []
        if owner != "game":
            return ["environment" if owner == "environment" else f"learner.{name}"]
        data_paths = [format_path(path) for path, _ in jax.tree.leaves_with_path({"data": self._input_shapes.data})]
        return list(itertools.compress(data_paths, self.config.is_loss_dependent))

    @cached_property
    def _input_shapes(self) -> RunInputs:
        return get_input_shapes(self.setup, self.constants.learner_data)

    def _compute_loss_data(self, parameters: list[Array]) -> HostOrDeviceArray:
        if not self._loss_data_size:
            return np.zeros((0, 2), np.uint32)
        return call_on_host(LearnerSetup.compute_loss_data, self._learner_setup, parameters, (self._loss_data_size,))

    def _fingerprint_code(self, include_derivatives: bool) -> object:
        if is_fully_builtin((self.setup.specialized_learner, self.setup.environment)):
            return None
        return fingerprint_user_code(self._input_shapes, get_cue_shapes(self.constants.script), include_derivatives)


def _make_traced_key(seed: Any) -> Key:
    """Return the generator key of a traced integer or JAX key. It equals the key of the same concrete `seed`."""
    if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.shape:
        seed = jax.random.key_data(seed)
    elif (seed.shape, seed.dtype) != ((2,), np.uint32) and (seed.shape or not jnp.issubdtype(seed.dtype, jnp.integer)):
        raise InputError(f"seed is a traced {seed.dtype}{list(seed.shape)}. It must be one integer or one JAX key.")

    def make_host_key(seed: HostOrDeviceArray) -> np.ndarray:
        return make_key(int(to_integer_seed(np.asarray(seed))))

    return jax.pure_callback(make_host_key, jax.ShapeDtypeStruct((2,), np.uint32), seed, vmap_method="sequential")


def _average_runs(dtype: np.dtype, is_per_run: tuple[bool, ...], *arrays: Array) -> list[Array]:
    """Return the means over axis 0. A per-run gradient keeps that axis, since each row affects only one run."""
    pairs = zip(arrays, is_per_run, strict=True)
    return [(array / len(array) if per_run else array.mean(axis=0)).astype(dtype) for array, per_run in pairs]


@show_spinner("expected_regret")
@use_default_jax_config()
def expected_regret(
    game: AnyGame, learner: Learner, environment: Environment, horizon: int, seeds: int = 256, seed: int | Array = 0
) -> Array:
    """Return the mean regret of `seeds` runs at the horizon, as a JAX function with unbiased first derivatives.

    It works under `jit`, `vmap`, `grad` and `jvp`, in the learner's constants, the environment's numbers and the losses
    of a finite game (`game.with_loss(loss)`). The result is NaN if a run fails.

    With R_t a run's regret after round t and R'_t its mean over the other runs, the derivative is that of

        R_T + Σ_t log P(A_t, x_t | past) × stop_gradient((R_T - R_t) - (R'_T - R'_t))

    Rounds are recomputed in the backward pass, so memory grows as √T. Learners with a solver run with `smooth=True`,
    which differs from `simulate` within the solver's tolerance and is differentiated implicitly. They keep their
    ordinary, faster solver if only the environment is traced and the game is finite and has no contexts.

    The derivative in the losses holds along directions that keep the game's Pareto actions and class. It includes the
    loss estimator's dependence on the losses, by 2kd finite differences in float64. Where losses tie, it is the mean of
    the one-sided derivatives. `Game(loss, feedback)` and catalogue games such as `dynamic_pricing(3, cost)` also accept
    traced numbers under `grad`, but not under `jit`.

    These derivatives raise an error. `sensitivity` estimates most of them by finite differences.

    - In a number that the learner compares or rounds, such as `CBP`'s `alpha`, or that changes contexts which it
      compares. A learner whose probabilities are continuous nevertheless can set `continuous = True`.
    - In a field that the learner's `setup` reads, because `setup` runs on the host. Read the field in `init`.
    - In a strict corruption budget, or in the losses under one. Use `Corrupted(..., strict=False)`.
    - Through `Corrupted` around an environment whose mean varies, unless `target` is given.
    - Through `Adaptive()` without a `temperature`, or through a strategy that compares p.
    - In a number that moves a probability of 0, or one whose event all runs together would sample fewer than five
      times. Under `jit` that derivative is NaN.
    - In θ of a linear game with `sigma=0`, whose observations have no density.
    - Through a `jax.new_ref` that is made of constants and then written. Use `x.at[i].set(...)`.
    - Second derivatives.

    >>> import jax, pmjax as pm
    >>> game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
    >>> bool(jax.grad(lambda c2: pm.expected_regret(game, pm.BOBWGlobal(c2=c2), environment, 100))(1.0) > 0)
    True

    Args:
        game: a finite game, a game of arms or a linear game, with or without contexts.
        seeds: the number of runs.
        seed: an integer or a JAX key. It may be traced.

    Raises:
        ValueError: if a requested derivative would be biased.
    """
    check_component_types(game, learner, environment)
    size = SimulationSize.from_arguments(horizon, seeds, 0 if is_traced(seed) else seed)
    wrt_environment_only = is_traced(environment) and not (is_traced(learner) or game.is_traced)
    function = RegretFunction(game, learner, environment, size, game.is_traced, wrt_environment_only)
    constants = function.constants._replace(key=_make_traced_key(seed)) if is_traced(seed) else function.constants
    dtype = jnp.result_type(float)

    # Only tracers are arguments of the custom JVP, which would round concrete arrays to 32 bits.
    leaves, structure = jax.tree.flatten((function.parameters, constants))
    is_tracer = [is_traced(leaf) for leaf in leaves]

    def restore_arguments(tracers: list[Array]) -> tuple[list[Array], RunConstants]:
        return jax.tree.unflatten(structure, replace_masked(leaves, is_tracer, tracers))

    @jax.custom_jvp
    @use_default_jax_config()
    def compute_mean(tracers: list[Array]) -> Array:
        regrets = function.compute_regrets(*restore_arguments(tracers))
        return call_in_float64(_average_runs, regrets, static=(dtype, (False,)))[0]

    @show_spinner("expected_regret")  # JAX may call the rule after `expected_regret` has returned
    @use_default_jax_config()
    def compute_mean_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        nonzero_tangents = [None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents[0]]
        parameter_tangents = replace_masked([None] * len(leaves), is_tracer, nonzero_tangents)
        if any(tangent is not None for tangent in parameter_tangents[len(function.parameters) :]):
            raise InputError("expected_regret has no derivative in the recorded outcomes or contexts of a script.")
        mask = [tangent is not None for tangent in parameter_tangents[: len(function.parameters)]]
        result, is_undersampled = function.compute_gradients(*restore_arguments(primals[0]), mask)
        if not is_traced(is_undersampled) and is_undersampled.any():
            _, name = function.fields[np.flatnonzero(mask)[is_undersampled.argmax()]]
            raise InputError(format_unsampled_error(name, size.seeds))

        is_result_per_run = False, *itertools.compress(function.config.is_per_run, mask)
        mean, *gradients = call_in_float64(
            _average_runs, result.regret, *result.gradients, static=(dtype, is_result_per_run)
        )
        nan_factors = jnp.where(is_undersampled, jnp.nan, 1)
        terms = zip(nan_factors, gradients, itertools.compress(parameter_tangents, mask), strict=True)
        return mean, sum(((factor * gradient * tangent).sum() for factor, gradient, tangent in terms), jnp.zeros(()))

    compute_mean.defjvp(compute_mean_jvp, symbolic_zeros=True)
    return compute_mean(list(itertools.compress(leaves, is_tracer)))
