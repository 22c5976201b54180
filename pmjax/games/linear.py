"""A game whose losses and feedback are linear in a vector that the environment chooses."""

import math
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np

from pmjax.games.base import AnyGame, make_read_only, to_python, validate_game_name, validate_names
from pmjax.games.dataframes import align_dataframes
from pmjax.games.limits import MAX_SIGNAL_ENTRIES, check_matrix_size
from pmjax.util.errors import InputError
from pmjax.util.names import check_names
from pmjax.util.validation import check_number, is_traced, validate_real_array

DOMAINS = "space", "box", "simplex"
DEFAULT_DOMAINS = {"gaussian": "space", "bernoulli": "space", "coins": "box", "categorical": "simplex"}  # by noise

_UNIT_INTERVAL_TOLERANCE = 1e-6
_MAX_CHUNK_ENTRIES = 2**24


class LinearGame(AnyGame):
    """An immutable game with k actions, in which the environment chooses a vector θ of n parameters.

    Action a loses `losses[a] @ θ` on average, unseen, and shows m numbers whose mean is `observations[a] @ θ`. Those
    numbers are rounded to float32, so they should stay below about 1e5 times `sigma`. A replayed θ is the outcome
    itself: "coins" and "categorical" draw nothing, whereas Gaussian and Bernoulli noise is still added. The limits are
    k ≤ 256, n ≤ 4096 and k m n ≤ 2²⁵. `games.from_dict(game.to_dict())` restores a game.

    >>> game = LinearGame([[1, 0], [0, 1]], [[[0, 0]], [[1, -1]]], actions=["blind", "revealing"])
    >>> game.n_actions, game.n_observations, game.n_parameters
    (2, 1, 2)

    Args:
        losses: [k, n].
        observations: [k, m, n], or [k, n] for one number a round. Pad with rows of 0 where an action shows fewer.
        noise: "gaussian" adds independent noise of standard deviation `sigma` to each number shown. "bernoulli" shows
            0 or 1 for each, with that mean. The other two draw an outcome x with mean θ, and show
            `observations[a] @ x`: "coins" has independent entries of 0 or 1, and "categorical" a single 1.
            By default "gaussian", or "categorical" on the simplex.
        domain: where θ is known to lie: "space" for anywhere, "box" for [0, 1]ⁿ, or "simplex". The game's class
            depends on it. By default "space", or what the noise requires.
        actions, parameters: distinct names; by default a DataFrame's labels, or "0", "1", ...

    Source: Kirschner, Lattimore and Krause, Linear Partial Monitoring for Sequential Decision Making, JMLR 2023, with
    losses in place of rewards.
    """

    kind = "linear game"

    losses: np.ndarray
    observations: np.ndarray
    noise: str
    sigma: float
    parameters: tuple[str, ...]

    def __init__(
        self,
        losses: Any,
        observations: Any,
        noise: str | None = None,
        sigma: float = 1.0,
        domain: str | None = None,
        actions: Any = None,
        parameters: Any = None,
        name: str | None = None,
    ) -> None:
        check_matrix_size("losses", losses, "parameters")
        check_matrix_size("observations", observations, "parameters", MAX_SIGNAL_ENTRIES)
        if noise is None:
            noise = "categorical" if domain == "simplex" else "gaussian"
        check_names("noise", [noise], DEFAULT_DOMAINS)
        if domain is None:
            domain = DEFAULT_DOMAINS[noise]
        check_names("domain", [domain], DOMAINS)
        if DEFAULT_DOMAINS[noise] not in ("space", domain):
            raise InputError(f"With noise={noise!r} the domain is {DEFAULT_DOMAINS[noise]!r}, not {domain!r}.")
        check_number("sigma", sigma)
        if sigma != 1 and noise != "gaussian":
            raise InputError(f"sigma is for Gaussian noise, and this game's is {noise!r}. Leave it out.")
        matrices, actions, parameters = align_dataframes(
            {"losses": losses, "observations": observations}, actions, parameters
        )
        losses, observations = _validate_matrices(*matrices)
        self._initialize(
            losses=make_read_only(losses),
            observations=make_read_only(observations),
            noise=noise,
            sigma=float(sigma),
            domain=domain,
            actions=validate_names("actions", actions, len(losses)),
            parameters=validate_names("parameters", parameters, losses.shape[1]),
            name=validate_game_name(name),
        )

    @classmethod
    def of(cls, game: Any) -> LinearGame:
        """Return a finite `Game` as a linear game on the simplex. An action shows its symbol as a one-hot vector."""
        linear_game = cls(
            game.loss,
            game.signal_matrix,
            domain="simplex",
            actions=game.actions,
            parameters=game.outcomes,
            name=game.name,
        )
        return linear_game.with_contexts(game.n_features)

    @property
    def loss_matrix(self) -> np.ndarray:
        return self.losses

    @property
    def coordinate_names(self) -> tuple[str, ...]:
        return self.parameters

    @property
    def n_parameters(self) -> int:
        """n, the length of θ."""
        return len(self.parameters)

    @property
    def n_observations(self) -> int:
        """m, the count of numbers that an action shows."""
        return self.observations.shape[1]

    @property
    def zero_feedback(self) -> np.ndarray:
        return np.zeros(self.n_observations, np.float32)

    def read_feedback(self, action: int, feedback: Any) -> np.ndarray:
        numbers = np.atleast_1d(validate_real_array("The feedback", feedback))
        if numbers.shape != (self.n_observations,):
            raise InputError(f"The feedback has shape {numbers.shape}. It must be {self.n_observations} numbers.")
        return numbers

    def check_parameters(self, name: str, rows: Any) -> None:
        """Raise a ValueError that refers to `name` unless `rows`, [..., n], are values that θ can take."""
        if rows.shape[-1] != self.n_parameters:
            scope = " in each row" if rows.ndim > 1 else ""
            raise InputError(
                f"{name} has {rows.shape[-1]} numbers{scope}, but the game has {self.n_parameters} parameters "
                "(arms, in a bandit). Give one for each."
            )
        if is_traced(rows):
            return
        if self.domain != "space" and (value := _find_outside_unit_interval(rows)) is not None:
            raise InputError(f"{name} holds {value:g}, but in this game each must lie in [0, 1].")
        if self.domain == "simplex" and np.abs(rows.sum(axis=-1) - 1).max() > 1e-5:
            raise InputError(f"{name} does not sum to 1, but this game's domain is the simplex.")
        if self.noise == "bernoulli":
            thetas = rows.reshape(-1, self.n_parameters)
            observations = self.observations.reshape(-1, self.n_parameters)
            for chunk in np.array_split(thetas, math.ceil(len(thetas) * len(observations) / _MAX_CHUNK_ENTRIES)):
                if (value := _find_outside_unit_interval(chunk @ observations.T)) is not None:
                    raise InputError(
                        f"Under {name} an observation has the mean {value:g}. With Bernoulli noise each must lie in "
                        "[0, 1]."
                    )

    def to_dict(self) -> dict[str, Any]:
        """Return the game as JSON-serializable data, which `pmjax.games.from_dict` restores."""
        arguments = self._get_arguments().items()
        return {"kind": self.kind} | {
            name: list(value) if isinstance(value, tuple) else to_python(value) for name, value in arguments
        }

    def _get_arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments for an equal game, in positional order."""
        names = "losses", "observations", "noise", "sigma", "domain", "actions", "parameters", "name"
        return {name: getattr(self, name) for name in names}

    @cached_property
    def _equality_key(self) -> tuple[Hashable, ...]:
        values = self._get_arguments().values()
        return tuple((value + 0.0).tobytes() if isinstance(value, np.ndarray) else value for value in values)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._get_arguments().values())

    def __repr__(self) -> str:
        title = f" {self.name!r}" if self.name else ""
        sizes = f"{self.n_actions} actions, {self.n_parameters} parameters"
        return f"<{type(self).__name__}{title}: {sizes}, {self.noise} noise>"


def _find_outside_unit_interval(values: np.ndarray) -> float | None:
    """Return an extreme of `values` that lies outside [0, 1], or None."""
    extremes = values.min(), values.max()
    return next((value for value in extremes if not abs(value - 0.5) <= 0.5 + _UNIT_INTERVAL_TOLERANCE), None)


def _validate_matrices(losses: Any, observations: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the losses as float64 [k, n] and the observations as float64 [k, m, n]."""
    if is_traced((losses, observations)):
        raise InputError("A LinearGame's numbers cannot be traced. Take differences with sensitivity instead.")
    losses = _to_float_array("losses", losses)
    observations = _to_float_array("observations", observations)
    if losses.ndim != 2 or not losses.size:
        raise InputError(f"losses has shape {losses.shape}. It must be [actions, parameters].")
    k, n = losses.shape
    shape = observations.shape
    if len(shape) not in (2, 3) or not observations.size or (shape[0], shape[-1]) != (k, n):
        raise InputError(
            f"losses is {k}×{n}, but observations has shape {shape}. It must be ({k}, m, {n}), for m numbers "
            f"shown in a round, or ({k}, {n}) for one."
        )
    return losses, observations.reshape(k, -1, n)


def _to_float_array(name: str, matrix: Any) -> np.ndarray:
    is_object_array = isinstance(matrix, np.ndarray) and matrix.dtype == np.object_
    return validate_real_array(name, matrix.tolist() if is_object_array else matrix)
