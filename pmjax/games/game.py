"""A finite partial monitoring game: a loss matrix and a feedback matrix."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pmjax.games.arm_game import ArmGame, count_arms
from pmjax.games.base import AnyGame, is_list, make_read_only, to_python, validate_game_name, validate_names
from pmjax.games.dataframes import align_dataframes
from pmjax.games.limits import MAX_SIGNAL_ENTRIES, check_matrix_size, check_table_size
from pmjax.games.precision import EPSILONS, get_declared_precision, infer_precision, is_exact_integer
from pmjax.util.display import format_html_table, format_list, format_text_table
from pmjax.util.errors import InputError
from pmjax.util.names import check_names
from pmjax.util.validation import is_finite_number, is_traced

_MAX_DISPLAYED = 12  # rows and columns


class Game(AnyGame):
    """An immutable game with k actions and d outcomes.

    The learner plays action a and the environment outcome x. The learner pays `loss[a, x]` without seeing it,
    and sees only the symbol `feedback[a][x]`. A game is hashable and picklable, and `Game(**game.to_dict())` restores
    it. With m the maximum number of symbols in a row, the limits are k ≤ 256, d ≤ 4096 and k m d ≤ 2²⁵.

    >>> game = Game([[1, 0], [0, 1]], [["-", "-"], ["rotten", "good"]], actions=["sell", "taste"])
    >>> game.signal.tolist()
    [[0, 0], [0, 1]]

    Args:
        loss: [k, d] finite real numbers, of any scale. For `expected_regret` they may be traced by a plain `jax.grad`.
        feedback: [k, d] symbols of any type. Only equality within a row matters. 1 and 1.0 are one symbol;
            1, "1" and True are three. None and NaN both stand for "nothing seen".
        actions, outcomes: distinct names; by default a DataFrame's labels, or "0", "1", ... DataFrames are matched to
            the names, and to each other, by label. Names that share nothing with the labels replace them.
        name: a title for tables and plots.
        precision: the type to which the losses were rounded, such as "float32". It decides which differences `analyze`
            attributes to rounding. By default the dtype of `loss`, or "float32" for values widened from that type,
            in memory or through a text file with at least 15 digits. Losses that are all integers are exact.

    Attributes:
        loss: read-only float64 [k, d], as given.
        signal: read-only int [k, d], each row's symbols numbered from 0 by first appearance.
    """

    kind = "finite game"
    is_finite = True

    loss: np.ndarray
    signal: np.ndarray
    feedback: tuple[tuple[Hashable, ...], ...]
    outcomes: tuple[str, ...]
    precision: str
    parent_game: Game | None = None  # the game of which this one is a `subgame`

    def __init__(
        self,
        loss: Any,
        feedback: Any,
        actions: Any = None,
        outcomes: Any = None,
        name: str | None = None,
        precision: str | None = None,
    ) -> None:
        check_matrix_size("losses", loss, "outcomes")
        check_matrix_size("feedback", feedback, "outcomes", MAX_SIGNAL_ENTRIES)
        if is_traced(loss):
            concrete_game = Game(get_concrete_value("loss", loss), feedback, actions, outcomes, name, precision)
            self._initialize(**vars(concrete_game.with_loss(loss)))
            return
        (aligned_loss, feedback), actions, outcomes = align_dataframes(
            {"loss": loss, "feedback": feedback}, actions, outcomes
        )
        losses = _validate_losses(_to_rows("loss", aligned_loss))
        if precision is None:
            precision = get_declared_precision(loss) or infer_precision(losses)
        check_names("precision", [precision], EPSILONS)
        symbols = tuple(tuple(map(_normalize_symbol, row)) for row in _to_rows("feedback", feedback))
        k, d = losses.shape
        if (len(symbols), len(symbols[0])) != (k, d):
            raise InputError(
                f"loss is {k}×{d} but feedback is {len(symbols)}×{len(symbols[0])}. "
                "Give both one row per action and one column per outcome."
            )
        signal = np.array([_index_symbols(row) for row in symbols])
        check_table_size(k, d, int(signal.max()) + 1)
        self._initialize(
            loss=make_read_only(losses),
            signal=make_read_only(signal),
            feedback=symbols,
            actions=validate_names("actions", actions, k),
            outcomes=validate_names("outcomes", outcomes, d),
            name=validate_game_name(name),
            precision="float64" if is_exact_integer(losses, precision).all() else precision,
        )

    @property
    def loss_matrix(self) -> np.ndarray:
        return self.loss

    @property
    def coordinate_names(self) -> tuple[str, ...]:
        return self.outcomes

    @property
    def n_outcomes(self) -> int:
        """d, the number of outcomes."""
        return len(self.outcomes)

    @property
    def n_symbols(self) -> int:
        """m, the largest number of symbols in one row."""
        return int(self.signal.max()) + 1

    @property
    def loss_range(self) -> float:
        """The maximum loss minus the minimum; 1 if they are equal."""
        return float(np.ptp(self.loss)) or 1.0

    @property
    def unit_loss(self) -> np.ndarray:
        """[k, d]: the losses shifted and scaled into [0, 1]."""
        return (self.loss - self.loss.min()) / self.loss_range

    @cached_property
    def signal_matrix(self) -> np.ndarray:
        """float64 [k, m, d]: 1 where action a shows symbol σ under outcome x, else 0."""
        return make_read_only((self.signal[:, None, :] == np.arange(self.n_symbols)[:, None]).astype(float))

    @property
    def rounding(self) -> np.ndarray:
        """[k, d]: a bound on the error of each loss from rounding to `precision`. 0 if all losses are integers."""
        is_exact = is_exact_integer(self.loss, self.precision).all()
        return np.abs(self.loss) * (0 if is_exact else EPSILONS[self.precision])

    @property
    def arms(self) -> Any:
        arms = (self.reference_game or self)._tabulated_arms
        return arms and arms.with_contexts(self.n_features)

    @cached_property
    def _tabulated_arms(self) -> ArmGame | None:
        """Set by `ArmGame.table`. A table that was built from plain data, as from a file, is compared with those."""
        arm_count = count_arms(self)
        return None if arm_count is None else ArmGame.find_equivalent(self, arm_count)

    def with_loss(self, loss: Any, *, keep_geometry: bool = False) -> Game:
        """Return this game with other losses.

        Args:
            loss: [k, d]. It may be traced, for `expected_regret`, if it preserves the game's geometry.
            keep_geometry: whether the result reuses the analysis of this game, as derivatives in the losses need.
                Traced losses always do.
        """
        check_matrix_size("losses", loss, "outcomes")
        reference_game = self.reference_game or self
        if is_traced(loss):
            import jax.numpy as jnp

            loss = jnp.asarray(loss)
            if loss.shape != self.loss.shape:
                raise InputError(f"loss has shape {loss.shape}, but this game's has {self.loss.shape}. Keep the shape.")
            return self._replace(loss=loss, is_traced=True, reference_game=reference_game)
        (aligned_loss,), *_ = align_dataframes({"loss": loss}, self.actions, self.outcomes, strict=True)
        game = Game(aligned_loss, self.feedback, self.actions, self.outcomes, self.name, get_declared_precision(loss))
        return game._replace(n_features=self.n_features, reference_game=reference_game if keep_geometry else None)

    def subgame(self, actions: Sequence[int]) -> Game:
        """Return the game restricted to `actions`, which must be ascending and cover `analyze(game).needed`.

        The subgame inherits the analysis of this game, so near ties are decided in the same way in both.
        """
        feedback = [self.feedback[action] for action in actions]
        names = [self.actions[action] for action in actions]
        game = Game(self.loss[list(actions)], feedback, names, self.outcomes, self.name, self.precision)
        if self.reference_game is None:
            return game._replace(n_features=self.n_features, parent_game=self)
        return game._replace(n_features=self.n_features, reference_game=self.reference_game.subgame(actions))

    @property
    def zero_feedback(self) -> np.ndarray:
        return np.zeros((), np.int32)

    def read_feedback(self, action: int, symbol: Any) -> int:
        """Return the index that `signal` gives a symbol of `action`.

        The table of a game of arms also accepts the numeric feedback of its vector form, such as the arm's loss.
        """
        index = self._symbol_indices[action].get(_get_symbol_key(_normalize_symbol(symbol)))
        if index is not None:
            return index
        if self.arms is not None and not isinstance(symbol, str):
            return int(self.signal[action, self.arms.find_outcome(action, symbol)])
        valid_symbols = format_list(list(dict.fromkeys(map(repr, self.feedback[action]))))
        raise InputError(
            f"Action {self.actions[action]!r} cannot give {symbol!r:.60}. Its symbols are {valid_symbols}."
        )

    @cached_property
    def _symbol_indices(self) -> list[dict[Hashable, int]]:
        rows = zip(self.feedback, self.signal.tolist(), strict=True)
        return [dict(zip(map(_get_symbol_key, symbols), indices, strict=True)) for symbols, indices in rows]

    def to_dict(self) -> dict[str, Any]:
        """Return the game as JSON-serializable data. `Game(**game.to_dict())` equals the game."""
        self._require_concrete()
        contents = {
            "loss": self.loss.tolist(),
            "feedback": [list(row) for row in self.feedback],
            "actions": list(self.actions),
            "outcomes": list(self.outcomes),
            "name": self.name,
        }
        is_default_precision = self.precision == "float64" == infer_precision(self.loss)
        return contents if is_default_precision else contents | {"precision": self.precision}

    @cached_property
    def _equality_key(self) -> tuple[Hashable, ...]:
        self._require_concrete()
        matrices = (self.loss + 0.0).tobytes(), self.signal.tobytes(), self.feedback  # -0.0 + 0.0 is 0.0
        return *matrices, self.actions, self.outcomes, self.name, self.precision, self.reference_game, self.parent_game

    def _require_concrete(self) -> None:
        if self.is_traced:
            raise InputError("This is a traced game: its losses are JAX tracers. Use expected_regret or sensitivity.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Game, (self.loss, self.feedback, self.actions, self.outcomes, self.name, self.precision)

    def __repr__(self) -> str:
        title = f" {self.name!r}" if self.name else ""
        return f"<Game{title}: {self.n_actions} actions, {self.n_outcomes} outcomes>"

    def __str__(self) -> str:
        loss = format_text_table(*self._format_matrix("loss", self.loss))
        feedback = format_text_table(*self._format_matrix("feedback", self.feedback))
        return "\n\n".join([repr(self)[1:-1], loss, feedback])

    def _repr_html_(self) -> str:
        loss = format_html_table(*self._format_matrix("loss", self.loss), caption=repr(self)[1:-1])
        return loss + format_html_table(*self._format_matrix("feedback", self.feedback))

    def _format_matrix(self, title: str, matrix: Any) -> tuple[list[object], list[list[object]]]:
        """Return the header and the labelled rows of a [k, d] matrix, truncated for a large game."""
        ellipsis = ["..."] if self.n_outcomes > _MAX_DISPLAYED else []
        header: list[object] = [title, *self.outcomes[:_MAX_DISPLAYED], *ellipsis]
        rows = [
            [name, *values[:_MAX_DISPLAYED], *ellipsis]
            for name, values in zip(self.actions[:_MAX_DISPLAYED], matrix, strict=False)
        ]
        if self.n_actions > _MAX_DISPLAYED:
            rows.append(["..."] * len(header))
        return header, rows


def get_concrete_value(name: str, tracer: Any) -> Any:
    """Return the value of a traced argument, which it has under `jax.grad` but not under `jit` or `vmap`."""
    import jax.numpy as jnp  # here, so that a game without tracers loads no JAX

    from pmjax.util import jax_compat

    value = jax_compat.get_concrete_value(jnp.asarray(tracer))
    if value is None:
        raise InputError(
            f"Under jit or vmap, {name} has no value from which to compute the game's geometry. Use a plain grad or "
            "sensitivity, or make the game outside and call game.with_loss(loss) inside."
        )
    return value


def _to_rows(name: str, matrix: Any) -> list[list[Any]]:
    """Return a matrix as rectangular lists, without coercing its entries."""
    remedy = "Give one row per action, each with one entry per outcome."
    if not is_list(matrix):
        raise InputError(f"{name} must be a matrix, not {matrix!r:.60}. {remedy}")
    rows: list[list[Any]] = []
    for action, row in enumerate(to_python(matrix)):
        if not is_list(row):
            raise InputError(f"{name}[{action}] is {to_python(row)!r:.60}, not a row. {remedy}")
        rows.append([to_python(entry) for entry in to_python(row)])
        if len(row) != len(rows[0]):
            raise InputError(f"{name}[{action}] has {len(row)} entries but {name}[0] has {len(rows[0])}. {remedy}")
    if not rows or not rows[0]:
        raise InputError(f"{name} is empty. {remedy}")
    return rows


def _validate_losses(rows: list[list[Any]]) -> np.ndarray:
    """Return the losses in float64, or raise an InputError that locates the first invalid one."""
    for action, row in enumerate(rows):
        for outcome, value in enumerate(row):
            if not is_finite_number(value):
                raise InputError(
                    f"loss[{action}][{outcome}] is {value!r:.60}. Every loss must be a finite real number."
                )
    loss = np.array(rows, dtype=float)
    if not math.isfinite(float(loss.max()) - float(loss.min())):
        raise InputError(f"Losses from {loss.min():g} to {loss.max():g} overflow a float64. Scale them down.")
    return loss


def _normalize_symbol(value: Any) -> Hashable:
    """Return a symbol in a form that is hashable and survives a JSON round trip."""
    value = to_python(value)
    if isinstance(value, list | tuple):
        return tuple(map(_normalize_symbol, value))
    if isinstance(value, float) and math.isnan(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else repr(value)


def _get_symbol_key(symbol: Hashable) -> Hashable:
    """Return a dictionary key under which True and 1 differ."""
    return isinstance(symbol, bool), symbol


def _index_symbols(row: tuple[Hashable, ...]) -> list[int]:
    """Number the symbols of one row from 0, in order of first appearance."""
    indices: dict[Hashable, int] = {}
    return [indices.setdefault(_get_symbol_key(symbol), len(indices)) for symbol in row]
