"""The distributions of a study that depend on the game: "uniform", and those drawn for each game or each run."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from pmjax.core.environment import Environment
from pmjax.core.per_run import is_per_run, per_run
from pmjax.files.cells import normalize_text
from pmjax.util.digest import compute_digest
from pmjax.util.errors import InputError
from pmjax.util.names import check_names
from pmjax.util.validation import check_number, validate_integer


class DistributionDraw(NamedTuple):
    """A symmetric Dirichlet draw of the outcome distribution. `draw` is "per_game" or "per_run"."""

    draw: str
    seed: int = 0
    concentration: float = 1

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> Self:
        """Validate a study's table `{ draw = ..., seed = ..., concentration = ... }`."""
        check_names("key of a drawn distribution:", table, cls._fields)
        draw, seed, concentration = cls(**table)
        check_names("draw", [draw], ["per_game", "per_run"])
        check_number("concentration", concentration, 1e-3, 1e9)
        return cls(draw, validate_integer("seed", seed, 0, 2**64 - 1), concentration)

    def sample_distribution(self, game: Any, run_count: int, phase: int) -> Any:
        """Return a distribution [d] over the outcomes of `game`, or a `per_run` of [run_count, d].

        It depends only on the fields, the game's losses and signals, and `phase`, the index in a list of distributions.
        """
        if not game.is_finite:
            raise InputError(f"A distribution can be drawn only for a finite game, and this is a {game.kind}.")
        entropy = int(compute_digest([self.seed, phase, game.loss, game.signal]), 16)
        generator = np.random.default_rng(entropy)
        concentrations = np.full(game.n_outcomes, self.concentration)
        if self.draw == "per_run":
            return per_run(generator.dirichlet(concentrations, run_count))
        return generator.dirichlet(concentrations).tolist()

    def __str__(self) -> str:
        defaults = self._field_defaults
        options = [f"{name}={getattr(self, name)}" for name in defaults if getattr(self, name) != defaults[name]]
        return f"random({', '.join([self.draw, *options])})"


def sample_distributions(value: object, game: Any, run_count: int, phase: int = 0) -> Any:
    """Return the distribution argument `value` with each table `{ draw = ... }` replaced by its sample."""
    if _is_draw(value):
        return DistributionDraw.from_table(value).sample_distribution(game, run_count, phase)  # type: ignore[arg-type]
    if isinstance(value, Mapping) and "name" in value:  # a nested environment
        return {key: sample_distributions(item, game, run_count, phase) for key, item in value.items()}
    if not isinstance(value, list | tuple) or not any(isinstance(item, Mapping) for item in value):
        return value
    phases = [sample_distributions(item, game, run_count, phase + index) for index, item in enumerate(value)]
    if not any(map(is_per_run, phases)):
        return phases
    # `Switching` takes distributions with and without a run axis only as separate environments.
    return [item if _is_environment(item) else {"name": "stochastic", "distribution": item} for item in phases]


def depends_on_game(value: object) -> bool:
    """Return whether the distribution argument `value` contains "uniform" or a draw."""
    if isinstance(value, Mapping):
        return _is_draw(value) or any(map(depends_on_game, value.values()))
    if isinstance(value, list | tuple):
        return any(map(depends_on_game, value))
    return isinstance(value, str) and normalize_text(value).casefold() == "uniform"


def format_definition(value: Any) -> str:
    """Return a distribution argument as text that is the same in every game.

    >>> format_definition(["uniform", {"draw": "per_run", "seed": 2}, [0.4, 0.6]])
    '[uniform, random(per_run, seed=2), [0.4, 0.6]]'
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    if _is_draw(value):
        return str(DistributionDraw.from_table(value))
    if isinstance(value, Mapping):
        arguments = [f"{key}={format_definition(item)}" for key, item in value.items() if key != "name"]
        return f"{value.get('name', '')}({', '.join(arguments)})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_definition, value))}]"
    return "uniform" if depends_on_game(value) else str(value)


def _is_draw(value: object) -> bool:
    return isinstance(value, Mapping) and "draw" in value and "name" not in value


def _is_environment(value: object) -> bool:
    return isinstance(value, Mapping | Environment)
