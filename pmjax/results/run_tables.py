"""One run as a DataFrame, with the names that its game gives to actions, outcomes and symbols."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pmjax.environments.switching import compute_phase_numbers
from pmjax.games.arms import GraphGame
from pmjax.games.base import AnyGame
from pmjax.games.catalogue import from_dict
from pmjax.results.cases import Case, Results
from pmjax.results.display_names import format_display_names
from pmjax.results.joining import collect_cases
from pmjax.results.result import PHASE_COLUMN
from pmjax.util.errors import InputError

_RANK_FRACTIONS = {"best": 0.0, "median": 0.5, "worst": 1.0}
_LEADING_COLUMNS = ("action", "outcome", "symbol", "loss", "regret")


def select_run(results: Results, run: int | str) -> pd.DataFrame:
    """Return what was stored of one run, with a row for each checkpoint. The index is the round, counted from 1.

    >>> import pmjax as pm
    >>> game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
    >>> result = pm.simulate(game, pm.Uniform(), environment, 1000, seeds=8, record=["action", "p"])
    >>> select_run(result, "worst").columns.tolist()
    ['action', 'regret', 'p[sell]', 'p[taste]']

    There is a column for the regret and for each recorded number. "action", "outcome" and "symbol" hold the game's own
    names. An array has a column for each entry, such as "p[sell]", "context[age]" or "estimator[0,1,0]". In a feedback
    graph, the symbol is NaN for the arms that the action did not show.

    Under `Switching`, "environment_phase" numbers the phases from 0. A `Switching` within a phase adds the column
    "environment_phase_2", which is -1 outside that phase. The table's `attrs` have the "run" and a "title".

    Args:
        results: a Result, or a Dataset with one case, such as `dataset.sel(learner="bobw")`.
        run: the run's index, or "worst", "median" or "best" by final regret. A failed run counts as the worst.
    """
    return tabulate_run(*find_run(results, run))


def find_run(results: Results, run: int | str) -> tuple[Case, int]:
    """Return the only case of `results`, and the row of its arrays that `run` selects, as in `select_run`."""
    cases = collect_cases(results)
    if len(cases) != 1:
        raise InputError(
            f"These results hold {len(cases):,} cases, but a run belongs to one. Select it with .sel or .isel, or on "
            "the command line with --where."
        )
    case = cases[0]
    if isinstance(run, str) and run in _RANK_FRACTIONS:
        ranked_rows = np.argsort(case.get_final_regret(), kind="stable")  # NaN is sorted last
        return case, int(ranked_rows[round(_RANK_FRACTIONS[run] * (len(ranked_rows) - 1))])
    is_integer = np.ndim(run) == 0 and np.asarray(run).dtype.kind in "iu"
    if not (is_integer and int(run) in case.runs):
        raise InputError(
            f"run is {run!r:.60}. Give 'worst', 'median', 'best' or the index of one of these {len(case.runs):,} runs, "
            f"which lie between {case.runs.min()} and {case.runs.max()}."
        )
    return case, int(np.flatnonzero(case.runs == int(run))[0])


def restore_game(case: Case) -> AnyGame:
    """Return the game of `case`. Stored losses are exact, so their precision is not inferred again."""
    settings = case.spec.game.settings
    return from_dict({"precision": "float64", **settings} if "feedback" in settings else settings)


def tabulate_run(case: Case, row: int) -> pd.DataFrame:
    """Return the table of `select_run` for row `row` of the arrays of `case`."""
    game = restore_game(case)
    arrays = {}
    for name in dict.fromkeys(["regret", *case.spec.record]):
        # In a Dataset, a quantity has a prefix if a coordinate has its name, as "action" does.
        array = case.arrays.get(f"recorded_{name}", case.arrays.get(name))
        if array is not None:
            arrays[name] = _trim_padding(np.asarray(array[row]))
    columns = _name_indices(game, arrays)
    if isinstance(game, GraphGame) and not game.is_bandit and {"symbol", "action"} <= arrays.keys():
        is_shown = game.adjacency[arrays["action"].astype(int).ravel()] != 0
        arrays["symbol"] = np.where(is_shown, arrays["symbol"], np.nan)

    index = pd.Index(case.rounds, name="round")
    frames = {}
    for name, values in arrays.items():
        if name in columns:
            frames[name] = pd.DataFrame({name: columns[name]}, index)
        else:
            labels = _list_column_labels(case, game, name, values.shape[1:])
            frames[name] = pd.DataFrame(values.reshape(len(index), -1), index, labels, copy=False)
    phases = _compute_phase_columns(case.spec.environment.settings, case.rounds)
    for depth, column in enumerate(phases, 1):
        label = PHASE_COLUMN if depth == 1 else f"{PHASE_COLUMN}_{depth}"
        frames.setdefault(label, pd.DataFrame({label: column}, index))

    def get_position(name: str) -> tuple[bool, int, bool]:
        rank = _LEADING_COLUMNS.index(name) if name in _LEADING_COLUMNS else len(_LEADING_COLUMNS)
        return frames[name].shape[1] > 1, rank, not name.endswith("regret")

    table = pd.concat([frames[name] for name in sorted(frames, key=get_position)], axis=1)
    run = int(case.runs[row])
    case_name = format_display_names([case])[0].format_coordinates(case.coordinates.keys() - {"horizon"})
    table.attrs = {"run": run, "title": f"{case_name}, run {run}"}
    return table


def _trim_padding(values: np.ndarray) -> np.ndarray:
    """Return `values`, [rounds, ...], without the trailing NaN entries with which a Dataset pads it for other cases."""
    if values.dtype.kind != "f" or values.ndim == 1:
        return values
    indices = np.nonzero(~np.isnan(values).all(axis=0))
    if not indices[0].size:
        return values
    return values[:, *(slice(axis_indices.max() + 1) for axis_indices in indices)]


def _name_indices(game: Any, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return the names of the actions, and in a finite game those of the outcomes and the symbols, in `arrays`."""
    sizes = {"action": game.n_actions}
    if game.is_finite:
        sizes |= {"outcome": game.n_outcomes, "symbol": game.n_symbols}
    indices = {}
    for name in sizes.keys() & arrays.keys():
        values = arrays[name]
        # A user's report may have one of these names, and hold other numbers.
        if values.size == len(values) and np.isin(values, np.arange(sizes[name])).all():
            indices[name] = values.ravel().astype(int)

    columns: dict[str, Any] = {}
    if "action" in indices:
        columns["action"] = pd.Categorical.from_codes(indices["action"], game.actions)
    if "outcome" in indices:
        columns["outcome"] = pd.Categorical.from_codes(indices["outcome"], game.outcomes)
    if {"action", "symbol"} <= indices.keys():
        symbols = np.empty((game.n_actions, game.n_symbols), object)
        for action, symbol_row in enumerate(game.feedback):
            for symbol_index, symbol in zip(game.signal[action], symbol_row, strict=True):
                symbols[action, symbol_index] = symbol
        columns["symbol"] = symbols[indices["action"], indices["symbol"]]
    return columns


def _list_column_labels(case: Case, game: AnyGame, name: str, shape: tuple[int, ...]) -> list[str]:
    """Return the label of each entry of the quantity `name`, whose value in one round has `shape`."""
    entry_names: Sequence[str] = ()
    if name in ("p", "q"):
        actions = range(game.n_actions) if case.actions is None else case.actions[case.actions < game.n_actions]
        entry_names = [game.actions[action] for action in actions]
    elif name == "outcome" or (name == "symbol" and isinstance(game, GraphGame)):
        entry_names = game.coordinate_names
    elif name == "context":
        settings = _walk_settings(case.spec.environment.settings)
        entry_names = next((entry["context_names"] for entry in settings if entry.get("context_names")), ())
    if shape == (len(entry_names),):
        return [f"{name}[{entry_name}]" for entry_name in entry_names]
    if not shape or (name == "symbol" and math.prod(shape) == 1):
        return [name]
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape)]


def _list_nested_settings(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the settings of the components in the fields of the component that `settings` describes."""
    values = [item for value in settings.values() for item in (value if isinstance(value, list) else [value])]
    return [value for value in values if isinstance(value, Mapping)]


def _walk_settings(settings: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield settings
    for nested in _list_nested_settings(settings):
        yield from _walk_settings(nested)


def _compute_phase_columns(settings: Mapping[str, Any], rounds: np.ndarray) -> list[np.ndarray]:
    """Return the phase number at each of `rounds`, for each level of `Switching` in an environment's `settings`."""
    nested_columns = [_compute_phase_columns(nested, rounds) for nested in _list_nested_settings(settings)]
    if not {"distributions", "lengths", "growth"} <= settings.keys():
        return next(filter(None, nested_columns), [])
    phases = compute_phase_numbers(tuple(settings["lengths"]), settings["growth"], rounds - 1)
    inner_columns = np.full((max(map(len, nested_columns), default=0), len(rounds)), -1)
    for phase_index, columns in enumerate(nested_columns):
        is_active = phases % len(settings["lengths"]) == phase_index
        for inner_column, column in zip(inner_columns, columns, strict=False):
            inner_column[is_active] = column[is_active]
    return [phases, *inner_columns]
