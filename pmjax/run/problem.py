"""Validation of the game, learner, environment and sizes, shared by simulations, sweeps and gradients."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from pmjax.core.environment import Environment
from pmjax.core.learner import Learner
from pmjax.core.per_run import get_per_run_values, select_run
from pmjax.core.randomness import make_key, to_integer_seed
from pmjax.core.round import RunInputs
from pmjax.core.rules_factory import make_rules
from pmjax.core.specialization import UnsupportedLearnerError, specialize_learner
from pmjax.core.types import HostOrDeviceArray, PyTree
from pmjax.games.base import AnyGame
from pmjax.learners import LEARNERS
from pmjax.util.errors import InputError, SizeLimitError
from pmjax.util.validation import check_limit, is_traced, validate_integer, validate_real_array

MAX_HORIZON = 2**31 - 1
MAX_SEEDS = 2**24
MAX_LOSS_RATIO = 1e28
MAX_RESULT_MIB = 2**13

_TYPE_HINTS = {
    AnyGame: "game. Pass one such as games.apple_tasting()",
    Learner: "learner. Pass one such as BOBW()",
    Environment: "environment. Pass one such as Stochastic(...)",
}


class SimulationSize(NamedTuple):
    """The number of rounds, the number of runs (`seeds`), and the random seed."""

    horizon: int
    seeds: int
    seed: int

    @classmethod
    def from_arguments(cls, horizon: object, seeds: object, seed: object) -> Self:
        """Validate a user's arguments. `seed` may be a JAX key."""
        check_not_traced(seed)
        return cls(
            validate_integer("horizon", horizon, 1, MAX_HORIZON),
            validate_integer("seeds", seeds, 1, MAX_SEEDS),
            validate_integer("seed", to_integer_seed(seed), 0, 2**64),
        )


class SimulationProblem(NamedTuple):
    """A validated problem. `specialized_learner` is the user's `learner` specialised to `game`."""

    game: AnyGame
    learner: Learner
    specialized_learner: Learner
    environment: Environment
    size: SimulationSize

    @classmethod
    def from_arguments(cls, game: AnyGame, learner: Learner, environment: Environment, size: SimulationSize) -> Self:
        """Validate the arguments against each other, and specialise the learner and the environment to the game."""
        check_component_types(game, learner, environment)
        _check_loss_ratio(game)
        game, environment = resolve_game_and_environment(game, environment, size.horizon)
        for component in learner, environment:
            for name, values in get_per_run_values(component).items():
                if len(values) != size.seeds:
                    raise InputError(
                        f"{type(component).__name__}'s {name} has {len(values):,} per_run values, but seeds is "
                        f"{size.seeds:,}. Give one value for each run, or set seeds={len(values)}."
                    )
        for run in environment.select_runs_to_validate():
            select_run(environment, run).check(game, size.horizon, size.seeds)
        return cls(game, learner, resolve_learner(learner, game), environment, size)

    def build_inputs(self, data: PyTree) -> RunInputs:
        """Return the inputs of the round loop, given the `data` that the learner's `setup` returned."""
        environment = self.environment.drop_host_fields()
        horizon = np.int64(self.size.horizon)
        return RunInputs(
            self.specialized_learner, data, environment, make_rules(self.game), horizon, make_key(self.size.seed)
        )

    def get_per_run_fields(self) -> dict[str, HostOrDeviceArray]:
        """Return the per-run fields by name. A name that occurs twice is prefixed by "learner_" or "environment_"."""
        fields_by_role = {
            "learner": get_per_run_values(self.learner),
            "environment": get_per_run_values(self.environment),
        }
        shared_names = fields_by_role["learner"].keys() & fields_by_role["environment"].keys()
        return {
            f"{role}_{name}" if name in shared_names else name: values
            for role, fields in fields_by_role.items()
            for name, values in fields.items()
        }


def check_component_types(*components: object) -> None:
    """Raise an InputError unless the arguments are a game, a learner and, optionally, an environment."""
    for component, (cls, hint) in zip(components, _TYPE_HINTS.items(), strict=False):
        if not isinstance(component, cls):
            raise InputError(f"Got {component!r:.60} in place of the {hint}.")


def check_not_traced(*arguments: object) -> None:
    """Raise an InputError if an argument contains a JAX tracer, or is a game with traced losses."""
    if is_traced(arguments) or any(getattr(argument, "is_traced", False) for argument in arguments):
        raise InputError(
            "simulate and Agent run on the host, so they cannot go under jit, vmap or grad. A gradient through them "
            "would also miss the effect on the sampled actions and outcomes. Use expected_regret or sensitivity."
        )


def resolve_game_and_environment(game: AnyGame, environment: Environment, horizon: int) -> tuple[AnyGame, Environment]:
    """Return the game and the environment specialised to each other. The game has the environment's `n_features`."""
    game, environment = environment.resolve_game(game, horizon)
    return game.with_contexts(environment.n_features), environment


def resolve_learner(learner: Learner, game: AnyGame) -> Learner:
    """Return `specialize_learner(learner, game)`. If the game is unsupported, the error lists learners that play it."""
    try:
        return specialize_learner(learner, game)
    except UnsupportedLearnerError as error:
        names = [
            cls.__name__ for cls in LEARNERS.values() if cls.plays(game) and (game.n_features or not cls.contextual)
        ]
        raise UnsupportedLearnerError(f"{error} These can: {', '.join(names)}.") from None


def compute_checkpoint_rounds(checkpoints: Any, horizon: int, run_count: int = 1) -> np.ndarray:
    """Return the sorted, distinct rounds at which to record. The last is `horizon`.

    >>> compute_checkpoint_rounds(6, 20).tolist(), compute_checkpoint_rounds("all", 3).tolist()
    ([1, 2, 3, 6, 11, 20], [1, 2, 3])

    Args:
        checkpoints: "all", a count of log-spaced rounds, or a list of rounds. None gives ten for each power of ten and
            every hundredth of the horizon, so that a curve is accurate on both a logarithmic and a linear axis.
        run_count: the number of runs to store. A count whose regrets alone exceed the memory limit is rejected
            before its rounds are allocated.
    """
    if checkpoints is None:
        log_spaced = 10.0 ** (np.arange(math.ceil(10 * math.log10(horizon))) / 10)
        evenly_spaced = np.ceil(horizon * np.arange(1, 101) / 100)
        rounds = np.append(np.round(log_spaced), evenly_spaced)
    elif isinstance(checkpoints, list | tuple | range) or np.ndim(checkpoints):
        rounds = validate_real_array("checkpoints", checkpoints)
        if rounds.ndim != 1:
            raise InputError(f"checkpoints has shape {rounds.shape}. Give a count or a flat list of rounds.")
        invalid_rounds = rounds[(rounds < 1) | (rounds > horizon) | (rounds % 1 != 0)]
        if invalid_rounds.size:
            raise InputError(
                f"A checkpoint is {invalid_rounds[0]:.12g}. It must be an integer from 1 to horizon={horizon}."
            )
    elif isinstance(checkpoints, str) and checkpoints != "all":
        raise InputError(f"checkpoints is {checkpoints!r:.60}. Give 'all', a count or a list of rounds.")
    else:
        count = horizon if isinstance(checkpoints, str) else validate_integer("checkpoints", checkpoints, 1, 2**62)
        return _compute_log_spaced_rounds(min(count, horizon), horizon, run_count)
    rounds = np.sort(np.append(rounds, horizon).astype(np.int64))
    return rounds[np.diff(rounds, prepend=0) > 0]


def check_result_size(
    byte_count: int, remedy: str = "Request fewer seeds, checkpoints or recorded quantities."
) -> None:
    """Raise a SizeLimitError that ends with `remedy` if `byte_count` bytes of results exceed `MAX_RESULT_MIB`."""
    check_limit(byte_count >> 20, MAX_RESULT_MIB, "MiB of results", remedy)


def _compute_log_spaced_rounds(count: int, horizon: int, run_count: int) -> np.ndarray:
    """Return `count` distinct rounds: consecutive ones at first, until a geometric sequence overtakes them."""
    check_result_size(8 * count * (run_count + 1))  # a float64 regret for each run, and the int64 round
    consecutive = np.arange(1, count + 1, dtype=np.int64)
    if count == horizon:
        return consecutive
    geometric = np.round(np.geomspace(horizon, 1, count))[::-1].astype(np.int64)
    return np.maximum(consecutive, geometric)


def _check_loss_ratio(game: AnyGame) -> None:
    """Reject losses whose largest gap would underflow the gaps between optimal actions in float32 regret sums."""
    gaps = game.loss_matrix - game.loss_matrix.min(axis=0)
    optimal_action_gap = gaps[gaps.min(axis=1) == 0].max()
    if 0 < optimal_action_gap < gaps.max() / MAX_LOSS_RATIO:
        raise SizeLimitError(
            f"One action loses {gaps.max():g} more than the best, while the actions that are optimal under some "
            f"outcome differ by {optimal_action_gap:g}. The limit is {MAX_LOSS_RATIO:g} times that. Reduce that loss."
        )
