"""The parameters that `sensitivity` can differentiate, and the perturbed problems that result from changing one."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from pmjax.core.environment import Environment
from pmjax.core.learner import Learner
from pmjax.core.per_run import flatten_per_run, get_per_run_values, is_per_run
from pmjax.core.pytree_dataclass import PyTreeDataclass
from pmjax.core.rules_factory import make_rules
from pmjax.core.specialization import setup_learner
from pmjax.core.types import HostOrDeviceArray
from pmjax.environments.delayed import Delayed
from pmjax.ftrl.exo.program import ExplorationProgram
from pmjax.games.analysis import analyze
from pmjax.games.base import AnyGame
from pmjax.gradients.dependencies import format_path, is_real
from pmjax.run.problem import check_component_types, resolve_game_and_environment, resolve_learner
from pmjax.util.errors import InputError
from pmjax.util.signatures import allows_float, get_parameters

type Entry = tuple[int, ...]
type Owner = Literal["learner", "environment", "game"]

MAX_RELATIVE_STEP = 0.4  # of finite differences, relative to the magnitude of the value
_MAX_PROBABILITY_STEP = 0.1
_DIRECTION_STEP = 1e-6  # relative to `Parameter.max_step`


class Problem(NamedTuple):
    game: Any
    learner: Learner
    environment: Environment
    horizon: int

    @property
    def components(self) -> tuple[AnyGame, Learner, Environment]:
        return self.game, self.learner, self.environment

    def resolve_game(self) -> AnyGame:
        """Return the game in the form that the learner receives."""
        return resolve_game_and_environment(self.game, self.environment, self.horizon)[0]

    def compute_geometry(self) -> object:
        """Return the discrete structure of the game, for comparison with that of a perturbed game."""
        analysis = analyze(self.game)
        finite_structure = (self.game.signal.tobytes(), analysis.neighbors) if self.game.is_finite else None
        return finite_structure, analysis.game_class, analysis.pareto, analysis.degenerate

    def uses_solver(self) -> bool:
        """Return whether the learner solves a program in each round, which makes its gradient very expensive."""

        def is_program(node: object) -> bool:
            return isinstance(node, ExplorationProgram)

        game = self.resolve_game()
        return any(
            map(is_program, jax.tree.leaves(setup_learner(resolve_learner(self.learner, game), game, 2), is_program))
        )

    @jax.enable_x64(True)
    def find_best_actions(self) -> np.ndarray:
        """Return bool [..., k], the optimal actions under each fixed mean of the environment. All, if it has none."""
        rules = make_rules(self.resolve_game()).scale_losses()
        gaps = None if get_per_run_values(self.environment) else self.environment.compute_gaps(rules)
        if gaps is None:
            return np.ones(rules.n_actions, bool)
        # In a linear game, `max_gap` depends on the units of the features.
        return np.asarray(gaps <= 1e-9 * (rules.max_gap if self.game.is_finite else gaps.max()))


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A scalar or an array to differentiate with respect to.

    Attributes:
        field: the dotted name of its leaf in the owner, or "loss". None for an argument of a constructor.
        max_step: for each entry, the largest step of a finite difference.
        perturb_entry: returns the problem with a step added to one entry, or raises an InputError if it is invalid.
    """

    name: str
    owner: Owner
    field: str | None
    max_step: np.ndarray
    perturb_entry: Callable[[Entry, float], Problem]

    @property
    def entries(self) -> Iterator[Entry]:
        return np.ndindex(self.max_step.shape)

    def compute_directions(self, environment: Environment) -> list[HostOrDeviceArray] | None:
        """Return the derivative of each real leaf of `environment` in each entry, [entries, ...].

        The result is None if the parameter also changes something other than those leaves.
        """
        if self.field is not None:
            return make_unit_directions(environment, self.field)
        derivatives = []
        for entry in self.entries:
            step = _DIRECTION_STEP * self.max_step[entry]
            try:
                above = self.perturb_entry(entry, step).environment
                below = self.perturb_entry(entry, -step).environment
            except InputError:
                return None
            if not _differ_only_in_real_leaves(above, below):
                return None
            pairs = zip(get_real_leaves(above).values(), get_real_leaves(below).values(), strict=True)
            derivatives.append([(upper - lower) / (2 * step) for upper, lower in pairs])
        return [np.stack(rows) for rows in zip(*derivatives, strict=True)] or None


def find_parameters(
    game: Any, learner: Learner, environment: Any, horizon: int, requested: set[str]
) -> tuple[Problem, dict[str, Parameter]]:
    """Return the unperturbed problem and its parameters by name.

    Args:
        game, environment: instances, or functions that construct them from default arguments.
        requested: the names in `wrt`, which may select arguments that have integer defaults.
    """
    constructors: dict[Owner, Any] = {
        "environment": environment if callable(environment) else None,
        "game": game if callable(game) else getattr(game, "constructor", None),
    }
    game = game() if callable(game) else game
    environment = environment() if callable(environment) else environment
    check_component_types(game, learner, environment)
    original = Problem(game, learner, environment, horizon)

    def make_problem(**changes: Any) -> Problem:
        problem = original._replace(**changes)
        return problem._replace(environment=resolve_game_and_environment(problem.game, problem.environment, horizon)[1])

    base = make_problem()
    player = resolve_learner(learner, base.resolve_game())
    learner_leaves = get_real_leaves(player)
    learner_owner = learner if learner_leaves.keys() <= get_real_leaves(learner).keys() else player
    parameters = [
        _make_field_parameter("learner", learner_owner, *leaf, make_problem) for leaf in learner_leaves.items()
    ]
    # A pool of contexts is data, and so are the leaves that resolving the environment derives.
    declared_names = get_real_leaves(environment).keys()
    parameters += [
        _make_field_parameter("environment", base.environment, name, value, make_problem)
        for name, value in get_real_leaves(base.environment).items()
        if name in declared_names and name.rpartition(".")[2] != "contexts"
    ]
    for owner, constructor in constructors.items():
        for name, value in _find_numeric_arguments(constructor, requested).items():
            # An argument takes precedence over a field of the same name.
            parameters = [parameter for parameter in parameters if (parameter.owner, parameter.name) != (owner, name)]
            parameters.append(_make_argument_parameter(owner, constructor, name, value, make_problem))

    def perturb_loss(entry: Entry, step: float) -> Problem:
        return make_problem(game=base.game.with_loss(_add_to_entry(base.game.loss, entry, step)))

    if base.resolve_game().is_finite and ("game", "loss") not in {(x.owner, x.name) for x in parameters}:
        max_step = np.full(base.game.loss.shape, _MAX_PROBABILITY_STEP * analyze(base.game).scale)
        parameters.append(Parameter("loss", "game", "loss", max_step, perturb_loss))

    names = [parameter.name for parameter in parameters]
    unique_names = [f"{x.owner}.{x.name}" if names.count(x.name) > 1 else x.name for x in parameters]
    return base, {name: dataclasses.replace(x, name=name) for name, x in zip(unique_names, parameters, strict=True)}


def get_real_leaves(settings: PyTreeDataclass) -> dict[str, np.ndarray]:
    """Return the floating-point leaves that reach the device, by dotted name. A per-run leaf is averaged over runs."""
    settings = settings.drop_host_fields() if isinstance(settings, Environment) else settings
    names = [format_path(path) for path, _ in jax.tree.leaves_with_path(settings, is_per_run)]
    leaves, is_leaf_per_run, _ = flatten_per_run(settings)
    return {
        name: np.mean(leaf, axis=0) if per_run else np.asarray(leaf)
        for name, leaf, per_run in zip(names, leaves, is_leaf_per_run, strict=True)
        if is_real(leaf)
    }


def find_distribution_owner(settings: PyTreeDataclass, name: str) -> Environment | None:
    """Return the environment that holds the leaf with this dotted `name`, if the leaf's rows are distributions."""
    paths = {format_path(path): path for path, _ in jax.tree.leaves_with_path(settings, is_per_run)}
    *parent_keys, last_key = paths[name]
    parent = reduce(_get_child, parent_keys, settings)
    is_distribution = isinstance(parent, Environment) and parent.distribution_field == format_path([last_key])
    return parent if is_distribution else None  # type: ignore[return-value]


def _get_child(node: Any, key: Any) -> Any:
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return next(child for path, child in children if path == (key,))


def make_unit_directions(environment: Environment, field: str) -> list[HostOrDeviceArray]:
    """Return, for each real leaf, its derivative [entries, ...] in each entry of the leaf named `field`."""
    leaves = get_real_leaves(environment)
    count = leaves[field].size
    return [
        np.eye(count).reshape(count, *leaf.shape) if name == field else np.zeros((count, *leaf.shape))
        for name, leaf in leaves.items()
    ]


def transform_leaves[S: PyTreeDataclass](settings: S, transforms: dict[str, Callable[[Any], Any]]) -> S:
    """Return `settings` with a function applied to each named leaf. Raise an InputError if the result is invalid."""

    def transform_leaf(path: Any, leaf: Any) -> Any:
        name = format_path(path)
        return transforms[name](leaf) if name in transforms else leaf

    return _call_user_code(_revalidate_settings, jax.tree.map_with_path(transform_leaf, settings, is_leaf=is_per_run))


def _revalidate_settings(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_revalidate_settings, value))
    if not isinstance(value, PyTreeDataclass):
        return value
    fields = dataclasses.fields(value)  # type: ignore[arg-type]
    return value.replace(**{field.name: _revalidate_settings(getattr(value, field.name)) for field in fields})


def _call_user_code[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a constructor, which may reject its arguments with a plain ValueError."""
    try:
        return function(*args, **kwargs)
    except ValueError as error:
        raise InputError(str(error)) from error


def _make_field_parameter(
    owner: Owner, settings: PyTreeDataclass, name: str, value: np.ndarray, make_problem: Callable[..., Problem]
) -> Parameter:
    is_distribution = find_distribution_owner(settings, name) is not None

    def perturb_entry(entry: Entry, step: float) -> Problem:
        add_step = partial(jax.tree.map, lambda leaf: _add_to_entry(leaf, entry, step, is_distribution))
        return make_problem(**{owner: transform_leaves(settings, {name: add_step})})

    max_step = np.full(value.shape, _MAX_PROBABILITY_STEP) if is_distribution else _compute_max_step(value)
    # A delay adds no parameter, so those of the delayed environment keep their names.
    short_name = name.removeprefix("environment.") if isinstance(settings, Delayed) else name
    return Parameter(short_name, owner, name, max_step, perturb_entry)


def _find_numeric_arguments(constructor: Callable[..., Any] | None, requested: set[str]) -> dict[str, Any]:
    """Return the numeric defaults of `constructor`. An integer counts if it is annotated `float`, or `requested`."""
    defaults = {}
    for name, argument in get_parameters(constructor).items() if constructor else ():
        leaves = jax.tree.leaves(argument.default, lambda node: isinstance(node, PyTreeDataclass | dict))
        dtype_kinds = {np.asarray(leaf).dtype.kind for leaf in leaves}
        accepts_float = allows_float(argument.annotation) or (
            name in requested and argument.annotation is argument.empty
        )
        if dtype_kinds and dtype_kinds <= set("fiu") and (accepts_float or "f" in dtype_kinds):
            defaults[name] = argument.default
    return defaults


def _make_argument_parameter(
    owner: Owner, constructor: Callable[..., Any], name: str, value: Any, make_problem: Callable[..., Problem]
) -> Parameter:
    def perturb_entry(entry: Entry, step: float) -> Problem:
        return make_problem(**{owner: _call_user_code(constructor, **{name: _add_to_entry(value, entry, step)})})

    return Parameter(name, owner, None, _compute_max_step(np.asarray(value)), perturb_entry)


def _compute_max_step(value: np.ndarray) -> np.ndarray:
    """An entry of 0 takes the magnitude of the largest entry, or 1."""
    return np.asarray(MAX_RELATIVE_STEP * np.where(value == 0, np.abs(value).max() or 1, np.abs(value)))


def _add_to_entry(value: Any, entry: Entry, step: float, is_distribution: bool = False) -> Any:
    """Return `value` with `step` added to an entry of its last axes. A distribution ν moves by step × (e_x - ν)."""
    array: Any = np.array(value, float)
    if is_distribution:
        array[..., *entry[:-1], :] *= 1 - step
    array[..., *entry] += step
    return array if array.ndim else array.item()


def _differ_only_in_real_leaves(first: Environment, second: Environment) -> bool:
    """Return whether two environments are equal apart from real leaves that reach the device and all runs share."""
    real_names = get_real_leaves(first).keys()

    def clear_real_leaves(environment: Environment) -> Environment:
        return jax.tree.map_with_path(lambda path, leaf: 0 if format_path(path) in real_names else leaf, environment)

    return not get_per_run_values(first) and clear_real_leaves(first) == clear_real_leaves(second)
