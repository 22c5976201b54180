"""Numeric columns of a table or a .npy file, selected by name, pattern or index."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pmjax.files.cells import normalize_text
from pmjax.files.headers import get_data_columns, has_row_labels, is_numbering, split_header
from pmjax.files.tables import Table, read_npy, read_table
from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike, wrap_file_errors
from pmjax.util.names import format_suggestion

type Columns = str | Sequence[str | int] | None
"""Headers, patterns such as "x*", or indices counted from 0: a list, or one string with commas."""

_MIN_COUNTER_LENGTH = 10  # a shorter column may count 0, 1, 2, ... by chance


class Contexts(NamedTuple):
    """Contexts [..., rounds, D], with the file's labels for the D columns and for the rounds, if it has them."""

    values: np.ndarray
    names: tuple[str, ...] | None = None
    row_labels: list[str] | None = None


def load_contexts(path: PathLike, columns: Columns = None, *, header: bool | None = None) -> np.ndarray:
    """Read contexts from the columns of a text table, a workbook or a .npy file.

    The values are float64, so Unix times keep their digits. A first column with an empty header holds row labels. In a
    study or on the command line, a log and a separate file of contexts with the same row labels are matched by them.

    >>> import pathlib, tempfile
    >>> log = pathlib.Path(tempfile.mkdtemp(), "log.csv")
    >>> _ = log.write_text("outcome,x1,x2\\ngood,0.5,1\\nrotten,-2,1\\n")
    >>> load_contexts(log, "x*").tolist()
    [[0.5, 1.0], [-2.0, 1.0]]

    Args:
        columns: headers, patterns such as "x*", or indices counted from 0. The default is every column.
        header: whether the first row is a header. Needed only if that row could also be data.

    Returns:
        A float array [rounds, D], or [seeds, rounds, D] from a .npy file. Booleans become 0 and 1.
    """
    return read_contexts(path, columns, header).values


def read_contexts(path: PathLike, columns: Columns, header: bool | None) -> Contexts:
    """Like `load_contexts`, but also return the labels."""
    with wrap_file_errors(path) as file:
        if file.suffix.lower() == ".npy":
            return Contexts(read_npy_columns(file, columns))
        table = split_header(read_table(file, ["context"]), header)
        indices = select_columns(table, columns)
        if columns is None and len(table.cells) >= _MIN_COUNTER_LENGTH:
            for index in indices:
                if is_numbering(table.cells[:, index]):
                    raise InputError(f"column {index} only counts the rows. Name the columns that hold the contexts.")
        names = tuple(table.header[index] for index in indices) if table.header else ()
        has_names = len(set(names) - {""}) == len(indices) and not all(map(str.isdecimal, names))
        row_labels = table.cells[:, 0].tolist() if get_data_columns(table).start else None
        return Contexts(table.parse_columns(indices), names if has_names else None, row_labels)


def align_contexts(contexts: Contexts, log_path: Path) -> np.ndarray:
    """Return the contexts in the order of the rows of `log_path`, if both files have the same row labels."""
    if contexts.row_labels is None or log_path.suffix.lower() == ".npy":
        return contexts.values
    with wrap_file_errors(log_path) as file:
        cells = read_table(file, ["outcome", "loss", "reward", "click"]).cells
    log_labels = cells[1:, 0].tolist()
    if not has_row_labels(cells) or sorted(log_labels) != sorted(contexts.row_labels):
        return contexts.values
    row_indices = {label: index for index, label in enumerate(contexts.row_labels)}
    return contexts.values[[row_indices[label] for label in log_labels]]


def read_npy_columns(file: Path, columns: Columns) -> np.ndarray:
    """Return the selected columns of a .npy file as floats [..., rounds, columns]. A vector is one column."""
    array = read_npy(file)
    if array.ndim not in (1, 2, 3) or not array.size or array.dtype.kind not in "biuf":
        raise InputError(f"holds {array.dtype} {list(array.shape)}. Expected numbers, with a row for each round.")
    if not np.isfinite(array).all():
        raise InputError(f"entry {np.argwhere(~np.isfinite(array))[0].tolist()} is not a finite number.")
    if array.ndim == 1:
        array = array[:, None]
    array = array.astype(np.result_type(array, np.float32))  # a type that represents the values exactly
    return array if columns is None else array[..., _find_columns(columns, (), range(array.shape[-1]))]


def select_columns(table: Table, columns: Columns) -> list[int]:
    """Return the indices of `columns` in `table`. None selects every column except the row labels."""
    data_columns = get_data_columns(table)
    return list(data_columns) if columns is None else _find_columns(columns, table.header, data_columns)


def _find_columns(columns: str | Sequence[str | int], header: Sequence[str], data_columns: range) -> list[int]:
    if isinstance(columns, str):
        columns = [columns] if normalize_text(columns) in header else columns.split(",")
    selectors = columns if isinstance(columns, Sequence) else np.ravel(columns).tolist()
    indices = [index for selector in selectors for index in _match_selector(selector, header, data_columns)]
    if not indices or len(set(indices)) < len(indices):
        raise InputError(f"{columns!r:.80} must name each column once.")
    return indices


def _match_selector(selector: str | int, header: Sequence[str], data_columns: range) -> list[int]:
    """Return the columns that `selector` matches: as a header, else as a pattern, else as an index."""
    text = normalize_text(str(selector))
    column_count = data_columns.stop
    if isinstance(selector, str):
        names = [name.casefold() for name in header] or [""] * column_count
        matches = [index for index, name in enumerate(header) if name == text]
        matches = matches or [index for index, name in enumerate(header) if name.casefold() == text.casefold()]
        if len(matches) > 1:
            raise InputError(f"{len(matches)} columns are headed {text!r}. Give their indices.")
        matches = matches or [index for index in data_columns if fnmatchcase(names[index], text.casefold())]
        if matches:
            return matches
    if text.isdecimal() and int(text) < column_count:
        return [int(text)]
    hint = (
        format_suggestion(text, header)
        if header
        else f"Its {column_count} columns have no header, and are counted from 0."
    )
    raise InputError(f"has no column {selector!r}. {hint}")
