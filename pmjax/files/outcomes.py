"""Logs of outcomes, given by name or by index in one column of a table or in a .npy file."""

import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pmjax.files.cells import (
    BOOLEANS,
    MISSING_VALUES,
    describe_cell,
    is_boolean,
    normalize_text,
    parse_decimal_candidates,
)
from pmjax.files.columns import Columns
from pmjax.files.headers import has_row_labels, is_numbering, split_header
from pmjax.files.rewards import find_reward_label
from pmjax.files.tables import CellPredicate, Table, read_npy, read_table
from pmjax.files.vector_logs import load_vector_log
from pmjax.games.arm_game import to_outcome_indices
from pmjax.games.base import AnyGame
from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike, wrap_file_errors
from pmjax.util.names import format_suggestion
from pmjax.util.validation import validate_integer

_DEFAULT_HEADERS = {"outcome", "outcomes"}
_MAX_HEADER_ROW = 10
_MAX_DISTINCT_VALUES = 2**16  # more than any game has outcomes
_FIRST_INDEX_OPTION = "first_index={0} (--first-index {0})"


class _SeveralColumnsError(InputError):
    """The log has several columns, and neither an option nor a header selects the one with the outcomes."""


def load_outcomes(
    path: PathLike,
    game: AnyGame,
    column: str | int | None = None,
    first_index: int | None = None,
    *,
    columns: Columns = None,
    besides: Columns = None,
    header: bool | None = None,
    rewards: bool | None = None,
) -> np.ndarray:
    """Read a log with one column of outcomes, by name or by index, or with a column for each arm or parameter.

    Names match in any case, and False and True are the indices 0 and 1. An empty cell, "NA", "nan" or a blank line
    within a single column is an error. The logger "pmjax" reports the number of rounds at level INFO. `load_game`
    describes the formats of tables.

    The first row is a header if it has words above columns of numbers, or an empty cell above row numbers. It needs
    `header` if it mixes words and numbers, has one word that could be a mistyped outcome, or counts 0, 1, 2, ... and
    could be data; from three columns on, also if it counts from 1 or in another order. A row that counts cannot be data
    above text or booleans, or where a loss cannot exceed 1. Nor can it above numbers that all have a decimal mark, if
    there are ten rows, three columns or a number written like "1.0".

    >>> import pmjax as pm
    >>> import pathlib, tempfile
    >>> log = pathlib.Path(tempfile.mkdtemp(), "log.csv")
    >>> _ = log.write_text("day,outcome\\n1,good\\n2,rotten\\n3,good")
    >>> load_outcomes(log, pm.games.apple_tasting()).tolist()
    [1, 0, 1]

    Args:
        path: a text table, a workbook, or a .npy array of shape [horizon] or [seeds, horizon].
        game: the game whose outcomes the log holds.
        column: a header, or an index counted from 0. Not needed for a single column or one headed "outcome".
        first_index: 0 or 1 declares that the log holds indices, and where they start. Without it, values that are all
            names of outcomes are read as names, and indices are accepted only if they include a 0.
        columns: in a game of arms or a linear game, the columns with each arm's loss or each parameter: headers,
            patterns such as "arm*", or indices. Not needed if the header has the arms' names or no other columns.
            Columns with other names are taken in order, with "ad2" before "ad10".
        besides: columns to exclude from `columns`, such as the contexts.
        header: whether the first row is a header. Needed only if that row could also be data, like pandas' "0".
        rewards: True reads each arm's reward r as the loss 1 - r, and negates the parameters of a linear game. False
            reads losses, even under a header such as "clicks". By default such a header is an error.

    Returns:
        Outcome indices counted from 0, as an int array [horizon] or [seeds, horizon]. A log with a column for each arm
        or parameter gives floats with one more axis, unless the game is finite and the losses are all 0 or 1.
    """
    vector_game = game.vector_form
    if game.is_finite and columns is None and not rewards:
        try:
            return _load_indices(path, game, column, first_index, header)
        except _SeveralColumnsError:
            if vector_game is None or first_index is not None:
                raise
    if vector_game is None:
        raise InputError(
            "columns and rewards are for games of arms and linear games. This game's log has one column of outcomes: "
            "name it with column."
        )
    if column is not None or first_index is not None:
        raise InputError("column and first_index are for a log of indices or names, not one with a column per arm.")
    losses = load_vector_log(path, vector_game, columns, besides, header, rewards)
    indices = to_outcome_indices(losses) if game.is_finite else None
    return losses if indices is None else indices


def _load_indices(
    path: PathLike, game: AnyGame, column: str | int | None, first_index: int | None, header: bool | None
) -> np.ndarray:
    if first_index is not None:
        first_index = validate_integer("first_index", first_index, 0, 1)
    if isinstance(column, str):
        column = int(column) if column.isdecimal() else normalize_text(column)
    elif column is not None:
        column = validate_integer("column", column, 0, 2**31)
    with wrap_file_errors(path) as file:
        if file.suffix.lower() == ".npy":
            log = _read_npy_log(file, column)
            values, codes = np.unique(log, return_inverse=True)
            texts = [normalize_text(str(value)) for value in values[:_MAX_DISTINCT_VALUES]]
            indices = _decode_outcomes(
                texts, lambda code: f"entry {np.argwhere(codes == code)[0].tolist()}", game, first_index
            )
            return indices[codes]
        import pandas as pd

        cells, line_numbers = _read_outcome_column(file, game, column, header)
        codes, values = pd.factorize(cells)
        indices = _decode_outcomes(
            values.tolist(), lambda code: f"line {line_numbers[codes == code][0]}", game, first_index
        )
    logging.getLogger("pmjax").info(f"Read {len(cells):,} rounds from {path}, starting at line {line_numbers[0]}.")
    return indices[codes]


def _read_npy_log(file: Path, column: str | int | None) -> np.ndarray:
    log = read_npy(file)
    description = f"{log.dtype} {list(log.shape)}"
    if column is None and log.ndim > 1 and log.dtype.kind in "biuf" and (log.ndim == 3 or (log % 1 > 0).any()):
        raise _SeveralColumnsError(f"holds {description}. Expected integers, [horizon] or [seeds, horizon].")
    if log.ndim not in (1, 2) or not log.size or log.dtype.kind not in "biufUS":
        raise InputError(f"holds {description}. Expected outcomes, [horizon] or [seeds, horizon].")
    if column is not None:
        if log.ndim == 1 or isinstance(column, str) or column >= log.shape[1]:
            raise InputError(f"an array of shape {list(log.shape)} has no column {column!r}.")
        log = log[:, column]
    elif log.ndim == 2 and log.shape[1] == 1:
        raise InputError(f"shape {list(log.shape)} means one round for each seed. For one log, give column=0.")
    return log.astype(str) if log.dtype.kind == "S" else log


def _read_outcome_column(
    file: Path, game: AnyGame, column: str | int | None, header: bool | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells that hold the outcomes, [rounds], and their line numbers."""
    find_outcome = _make_outcome_finder(game)
    has_names = _has_outcome_names(game)

    def is_name(text: str) -> bool:
        return has_names and find_outcome(text) is not None

    def is_outcome(text: str) -> bool:
        return bool(parse_decimal_candidates(text)) or is_boolean(text) or is_name(text)

    table = read_table(file, ["outcome"], is_outcome)
    first_row = table.cells[0]
    is_row_vector = len(table.cells) == 1 and all(
        is_outcome(cell) or cell.casefold() in MISSING_VALUES for cell in first_row
    )
    if is_row_vector and column is None and not header:
        return first_row, table.line_numbers.repeat(len(first_row))

    names = {column.casefold()} if isinstance(column, str) else {name for name in _DEFAULT_HEADERS if not is_name(name)}
    named_cell = None if header is False else _find_named_column(table, names, column, is_outcome)
    if named_cell is None:
        column_index = _get_column_index(table, column)
        body = split_header(table, header, is_name)
    else:
        header_row, column_index = named_cell
        table = table.drop_rows(header_row)
        body = table.drop_rows(1)
    if not body.cells.size:
        raise InputError("there are no outcomes below the header.")
    if game.arms is not None and find_reward_label([table.cells[0, column_index]]):
        raise InputError(
            f"{table.cells[0, column_index]!r} is one column of rewards, but a game of arms needs a column for each "
            "arm. Read those with rewards=True (--rewards)."
        )
    if len(first_row) == 1:
        _reject_blank_lines(table.line_numbers)
    return body.cells[:, column_index], body.line_numbers


def _find_named_column(
    table: Table, names: set[str], column: str | int | None, is_outcome: CellPredicate
) -> tuple[int, int] | None:
    """Return the row and column of a cell in `names` that has only titles above it, or None."""
    for row_index, row in enumerate(table.cells[:_MAX_HEADER_ROW]):
        matches = [index for index, cell in enumerate(row) if cell.casefold() in names]
        if isinstance(column, int):
            matches = [index for index in matches if index == column]
        if len(matches) > 1:
            raise InputError(
                f"line {table.line_numbers[row_index]}: {len(matches)} columns are headed {row[matches[0]]!r}. "
                "Give an index."
            )
        if matches and not any(map(is_outcome, table.cells[:row_index, matches[0]])):
            return row_index, matches[0]
    return None


def _get_column_index(table: Table, column: str | int | None) -> int:
    """Return the index of the outcomes' column in a table where no header names it."""
    first_row = table.cells[0].tolist()
    width = len(first_row)
    if isinstance(column, str):
        raise InputError(f"no column is headed {column!r}. {format_suggestion(column, first_row)}")
    if column is None:
        if width > 1 and not (width == 2 and has_row_labels(table.cells)):
            raise _SeveralColumnsError(
                f"has {width} columns ({format_list(first_row)}). Choose one with column (--column)."
            )
        return width - 1
    if column >= width:
        raise InputError(f"has no column {column}: its {width} columns are counted from 0.")
    return column


def _reject_blank_lines(line_numbers: np.ndarray) -> None:
    """Reject a blank line within a single column as a missing value, unless the whole file is double-spaced."""
    steps = np.diff(line_numbers)
    spacing = 2 if len(steps) > 1 and steps.min() == 2 else 1
    if (steps > spacing).any():
        line_number = line_numbers[np.argmax(steps > spacing)] + spacing
        raise InputError(f"line {line_number}: an empty cell is not an outcome. Fill it in, or delete the line.")


def _has_outcome_names(game: AnyGame) -> bool:
    return not is_numbering(game.coordinate_names, starts=[0])


def _make_outcome_finder(game: AnyGame) -> Callable[[str], int | None]:
    """Return a function from a name to its outcome index, or None. It ignores case and number format if unambiguous."""

    def get_canonical_form(text: str) -> float | str:
        values = set(parse_decimal_candidates(text).values())
        is_zero_padded = text[:1] == "0" and text[1:2].isdigit()  # a code such as 010
        return values.pop() if len(values) == 1 and not is_zero_padded else text.casefold()

    def index_unique(keys: list[float | str]) -> dict[float | str, int]:
        counts = Counter(keys)
        return {key: index for index, key in enumerate(keys) if counts[key] == 1}

    names = [normalize_text(name) for name in game.coordinate_names]
    exact_indices = index_unique([*names])
    canonical_indices = index_unique([get_canonical_form(name) for name in names])
    return lambda text: exact_indices.get(text, canonical_indices.get(get_canonical_form(text)))


def _decode_outcomes(
    texts: list[str], get_location: Callable[[int], str], game: AnyGame, first_index: int | None
) -> np.ndarray:
    """Return the outcome index of each distinct text of the log. `get_location(i)` locates `texts[i]`."""
    outcome_count = game.dimension
    has_names = _has_outcome_names(game)
    by_name = list(map(_make_outcome_finder(game), texts))
    by_index = list(map(_parse_index, texts))
    is_boolean_log = all(map(is_boolean, texts))

    if has_names and None not in by_name and (first_index is None or None in by_index):
        could_be_indices = 0 in by_index and all(index in range(outcome_count) for index in by_index)
        if by_name != by_index and could_be_indices and not is_boolean_log:
            raise InputError(
                "the values could be the outcomes' names or their indices. For indices give "
                f"{_FIRST_INDEX_OPTION.format(0)}; for names, use names that are not numbers."
            )
        return np.array(by_name)

    if None in by_index:
        unnamed_codes = [code for code, index in enumerate(by_name) if index is None]
        code = next((code for code in unnamed_codes if by_index[code] is None), unnamed_codes[0])
        hint = (
            format_suggestion(texts[code], game.coordinate_names)
            if has_names
            else f"Use integers from 0 to {outcome_count - 1}."
        )
        if code == 0:
            hint += " If it is a title or a header, name the outcomes' header with column (--column)."
        raise InputError(f"{get_location(code)}: {describe_cell(texts[code])} is not an outcome. {hint}")

    indices = [index for index in by_index if index is not None]
    if first_index is None and not is_boolean_log and min(indices) >= 1 and max(indices) <= outcome_count:
        raise InputError(
            f"the outcomes run from {min(indices)} to {max(indices)} with no 0, so they may be counted from 1. If so "
            f"give {_FIRST_INDEX_OPTION.format(1)}; if they are counted from 0, give {_FIRST_INDEX_OPTION.format(0)}."
        )
    start = first_index or 0
    for code, index in enumerate(indices):
        if not start <= index < start + outcome_count:
            names = f", or by name {format_list(game.coordinate_names)}" if has_names else ""
            raise InputError(
                f"{get_location(code)}: {texts[code]} is out of range. The outcomes are {start} to "
                f"{start + outcome_count - 1}{names}."
            )
    return np.array(indices) - start


def _parse_index(text: str) -> int | None:
    """Return the integer in a cell such as "2", "2.0", "2,0" or "True". An index has no thousands separator."""
    values = [BOOLEANS[text.casefold()]] if is_boolean(text) else parse_decimal_candidates(text).values()
    value = min(values, key=abs, default=None)
    return int(value) if value is not None and value.is_integer() else None
