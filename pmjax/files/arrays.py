"""Files that hold the value of one argument: a vector, a matrix, or a row for each run."""

import re
from pathlib import Path

import numpy as np

from pmjax.files.cells import is_integer
from pmjax.files.columns import read_npy_columns
from pmjax.files.headers import get_data_columns, is_numbering, split_header
from pmjax.files.tables import read_npy, read_table
from pmjax.files.vector_logs import convert_to_losses, load_vector_log
from pmjax.games.linear import LinearGame
from pmjax.util.input_files import wrap_file_errors

_MAX_INTEGER = 10**9  # fits in int32


def read_matrix(path: Path, header: bool | None, is_square: bool = False) -> np.ndarray:
    """Return all the numbers of a table, [rows, columns]. `is_square` determines whether "0,1,2" is a header."""

    def resolve_numbering(cells: np.ndarray) -> bool | None:
        return len(cells) > cells.shape[1] if is_square else None

    with wrap_file_errors(path) as file:
        if file.suffix.lower() == ".npy":
            return read_npy_columns(file, None)
        table = split_header(read_table(file, ["context"]), header, resolve_numbering=resolve_numbering)
        return table.parse_columns(get_data_columns(table))


def read_mean_losses(path: Path, game: LinearGame, header: bool | None, rewards: bool | None) -> np.ndarray:
    """Return a vector [game.dimension] from one row or one column, or a matrix [rows, game.dimension]."""
    with wrap_file_errors(path) as file:
        if file.suffix.lower() == ".npy":
            array = read_npy_columns(file, None)
            return convert_to_losses(array.ravel() if 1 in array.shape else array, [], game, rewards)
        table = read_table(file, ["loss", "context"])
        has_index = table.cells[0, 0] == ""
        if table.cells.shape[1] - has_index == 1:
            table = split_header(table, header, resolve_numbering=lambda cells: len(cells) > game.dimension or None)
            vector = table.parse_columns(get_data_columns(table)).ravel()
            row_labels = table.cells[:, 0].tolist()
            if has_index and sorted(row_labels) == sorted(game.coordinate_names):
                vector = vector[[row_labels.index(name) for name in game.coordinate_names]]
            return convert_to_losses(vector, [*table.header, *table.titles], game, rewards)
    rows = load_vector_log(path, game, header=header, rewards=rewards)
    return rows[0] if len(rows) == 1 else rows


def read_per_run(path: Path, header: bool | None, as_text: bool) -> tuple[object, tuple[str, ...] | None]:
    """Return the values in a file with a row for each run, and the labels of their last axis, or None.

    Args:
        as_text: return nested lists of the cells' text, which keeps the number of digits. Only this form has labels.
    """
    with wrap_file_errors(path) as file:
        if file.suffix.lower() == ".npy":
            return read_npy(file), None
        table = split_header(read_table(file, ["per_run"]), header)
        columns = get_data_columns(table)
        values = table.parse_columns(columns)
    cells = table.cells[:, columns]
    if as_text:
        labels = tuple(table.header[columns.start :])
        is_default_header = is_numbering(labels, starts=[0]) or all(re.fullmatch(r"[VX]\d+", name) for name in labels)
        return cells.tolist(), None if is_default_header else labels
    if all(map(is_integer, cells.flat)) and np.abs(values).max() < _MAX_INTEGER:
        values = values.astype(int)
    return values.ravel() if 1 in values.shape else values, None
