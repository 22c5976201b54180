"""The interface that every kind of game implements, and the validation that their constructors share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sized
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from pmjax.util.errors import InputError
from pmjax.util.validation import validate_integer

MAX_FEATURES = 1024


class AnyGame(ABC):
    """An immutable game in which the expected losses are linear in the mean of the outcome.

    Attributes:
        kind: the name of the class in messages and stored results.
        is_finite: whether outcomes and feedback are indices, as in a `Game`, rather than vectors.
        domain: the set that contains the mean of an outcome: "simplex", "box" or "space".
        n_features: D, the length of a context, in the game that a learner's `setup` gets. 0 without contexts. The
            contexts belong to the environment, so this is no part of a game's equality or stored form.
        constructor: for a catalogue game with real arguments, its function with those arguments as defaults.
        reference_game: the game whose geometry this one uses while derivatives in the losses are taken.
        is_traced: whether the losses are JAX tracers. Only `expected_regret` accepts such a game.
    """

    kind: ClassVar[str]
    is_finite: ClassVar[bool] = False

    actions: tuple[str, ...]
    name: str | None
    domain: str = "simplex"
    n_features: int = 0
    constructor: Callable[..., Self] | None = None
    reference_game: Self | None = None
    is_traced: bool = False

    @property
    def n_actions(self) -> int:
        """k, the number of actions."""
        return len(self.actions)

    @property
    @abstractmethod
    def loss_matrix(self) -> np.ndarray:
        """[k, dimension]: the expected losses of the actions are `loss_matrix @ mean`."""

    @property
    @abstractmethod
    def coordinate_names(self) -> tuple[str, ...]:
        """The names of the entries of an outcome's mean: the outcomes of a finite game, else the parameters."""

    @property
    def dimension(self) -> int:
        """The length of an outcome's mean."""
        return len(self.coordinate_names)

    @property
    def arms(self) -> Any:
        """The `GraphGame` or `DuelingGame` that this game is or tabulates. None if the game has no arm structure."""
        return None

    @property
    def vector_form(self) -> Any:
        """The `LinearGame` that this game is or tabulates, whose outcomes are vectors. None if there is none."""
        return self.arms if self.is_finite else self

    @property
    @abstractmethod
    def zero_feedback(self) -> np.ndarray:
        """Zeros with the shape and dtype of the feedback that a learner receives in a round."""

    @abstractmethod
    def read_feedback(self, action: int, feedback: Any) -> np.ndarray | int:
        """Convert the feedback of `action` from the form that a user supplies to the form that a learner receives."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the game as JSON-serializable data, which `pmjax.games.from_dict` restores."""

    @property
    @abstractmethod
    def _equality_key(self) -> tuple[Hashable, ...]:
        """The values that decide equality. The first two also decide the hash."""

    def with_contexts(self, n_features: int) -> Self:
        """Return a copy that is played with contexts of length `n_features`."""
        n_features = validate_integer("The length of a context", n_features, 0, MAX_FEATURES)
        return self if n_features == self.n_features else self._replace(n_features=n_features)

    def with_constructor(self, constructor: Callable[..., Self]) -> Self:
        """Return a copy that records the function which builds it."""
        return self._replace(constructor=constructor)

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with changed attributes. It shares the arrays of this game, and is not validated again."""
        attributes = vars(self) | changes
        attributes.pop("_equality_key", None)
        copy = object.__new__(type(self))
        copy._initialize(**attributes)
        return copy

    def _initialize(self, **attributes: Any) -> None:
        """Assign the attributes of a game that is under construction."""
        vars(self).update(attributes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, AnyGame):
            return NotImplemented
        return self.kind == other.kind and self._equality_key == other._equality_key

    def __hash__(self) -> int:
        return hash(self._equality_key[:2])

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A {type(self).__name__} is immutable: make a new one to change {name!r}.")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)


def make_read_only(array: np.ndarray) -> np.ndarray:
    """Clear the `writeable` flag of `array`, and return it."""
    array.flags.writeable = False
    return array


def is_list(value: Any) -> bool:
    """Return whether `value` is an ordered collection, such as a list or an array, and not text."""
    unordered_or_text = str | bytes | Mapping | set | frozenset
    return isinstance(value, Sized) and not isinstance(value, unordered_or_text) and getattr(value, "ndim", 1) > 0


def to_python(value: Any) -> Any:
    """Convert an array or array scalar to Python lists and scalars. Return any other value unchanged."""
    if not hasattr(value, "__array__"):
        return value
    return np.asanyarray(value).tolist()


def validate_names(argument: str, names: Any, count: int) -> tuple[str, ...]:
    """Return `names` as `count` distinct strings, by default "0", "1", ... Errors refer to it as `argument`."""
    if names is None:
        names = range(count)
    if not is_list(names):
        raise InputError(f"{argument} must be a list of {count} names, not {names!r:.60}.")
    if len(names) != count:
        raise InputError(
            f"{argument} has {len(names)} names but the game has {count} {argument}. Give one name for each."
        )
    strings = tuple(str(to_python(name)) for name in names)
    name, occurrences = Counter(strings).most_common(1)[0]
    if occurrences > 1:
        raise InputError(f"{argument} has the name {name!r} {occurrences} times. Names must be distinct.")
    return strings


def validate_game_name(name: object) -> str | None:
    if name is not None and not isinstance(name, str):
        raise InputError(f"The game's name must be text, not {name!r}.")
    return name
