"""The header rule: whether the first row of a table holds column names or data."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from pmjax.files.cells import MISSING_VALUES, is_boolean, is_integer, is_number, parse_decimal_candidates
from pmjax.files.tables import CellPredicate, Table
from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.validation import check_boolean

SAMPLE_ROW_COUNT = 50  # the rows that determine whether a column holds values

_INDEX_NAMES = ("", "unnamed: 0")  # above pandas' index, after one save and after two
_R_COLUMN_NAMES = ("x", "V1")
_MIN_DECIMAL_ROW_COUNT = 10

type NumberingResolver = Callable[[np.ndarray], bool | None]


class AmbiguousHeaderError(InputError):
    """The first row of a table could be either a header or data."""


def split_header(
    table: Table,
    header: bool | None,
    is_name: CellPredicate = lambda cell: False,
    resolve_numbering: NumberingResolver = lambda cells: None,
) -> Table:
    """Return `table` with its first row moved to `Table.header`, if that row is a header.

    Args:
        header: whether the first row is a header. None applies `detect_header`, which gets the other arguments.
    """
    first_row = table.cells[0].tolist()
    if header is None:
        header = detect_header(table.cells, is_name, resolve_numbering)
    if header is None:
        raise AmbiguousHeaderError(
            f"line {table.line_numbers[0]} ({format_list(first_row)}) could be a header or data. If it is the header, "
            "give header=True (--header); if it is data, give header=False (--no-header)."
        )
    check_boolean("header", header)
    return table.drop_rows(1)._replace(header=first_row) if header else table


def detect_header(
    cells: np.ndarray,
    is_name: CellPredicate = lambda cell: False,
    resolve_numbering: NumberingResolver = lambda cells: None,
) -> bool | None:
    """Return True if the first row of `cells` is a header, False if it is data, and None if it could be either.

    The row is a header if it has words above the columns of values, or an empty cell above row numbers. A row that
    counts 0, 1, 2, ..., as pandas' default header does, is a header if it cannot be data, and otherwise ambiguous.

    Args:
        cells: an object array of strings, [rows, columns].
        is_name: recognises the texts that are values besides numbers, such as the names of outcomes.
        resolve_numbering: gets `cells` if the first row counts 0, 1, 2, ... It returns True if that row cannot be
            data, False if it cannot be a header, and otherwise None.
    """

    def is_value(cell: str) -> bool:
        return is_number(cell) or is_name(cell)

    first_row = cells[0].tolist()
    body = cells[1:]
    if not body.size:
        return False
    if has_row_labels(cells) and (is_numbering(body[:, 0]) or _is_pandas_header(first_row[1:])):
        return True

    words = []  # the first row's texts above values
    values = []  # its other cells above values, and its numbers above text
    has_text_data = False
    for cell, column in zip(first_row, body[-SAMPLE_ROW_COUNT:].T, strict=True):
        if not (is_value(cell) or any(map(is_value, column))):
            has_text_data |= bool(cell) and (cell[0].isdigit() or cell in column)  # a date, or a category
        elif _is_word(cell, column, is_name):
            words.append(cell)
        elif cell:
            values.append(cell)
    is_numbered = bool(values) and is_numbering(_sort_numerically(values))

    if words and values:
        return True if is_numbered and len(values) > 1 else None
    if len(words) == 1 and words[0] not in _R_COLUMN_NAMES:  # a single word may be a mistyped value
        column = body[-SAMPLE_ROW_COUNT:, first_row.index(words[0])]
        is_above_numbers = any(is_number(cell) for cell in column)
        return True if is_above_numbers and not (words[0][0].isdigit() or is_boolean(words[0])) else None
    if words:
        return True
    if not is_numbered or has_text_data:
        return False

    resolution = resolve_numbering(cells)
    if resolution is not None:
        return resolution
    if "0" in values and not any(map(is_name, values)) and _excludes_integers(body, first_row):
        return True
    # "1", "1,0" and "1,2" are common first rows of data, and no program writes them as a default header.
    return None if values[0] == "0" or len(values) > 2 else False


def has_row_labels(cells: np.ndarray) -> bool:
    """Return whether the first of several columns has an empty first cell, and distinct labels below it."""
    if cells.shape[1] == 1 or cells[0, 0].casefold() not in _INDEX_NAMES:
        return False
    return len(set(cells[1:, 0]) - {""}) == len(cells) - 1


def get_data_columns(table: Table) -> range:
    """Return the indices of the columns, except for a first column of row labels, which has an empty header."""
    has_index = len(table.header) > 1 and table.header[0].casefold() in _INDEX_NAMES
    return range(int(has_index), table.cells.shape[1])


def is_numbering(labels: Sequence[str] | np.ndarray, starts: Sequence[int] = (0, 1)) -> bool:
    """Return whether `labels` are consecutive integers from one of `starts`: pandas counts from 0, and R from 1."""
    return any(all(label == str(number) for number, label in enumerate(labels, start)) for start in starts)


def _is_pandas_header(labels: list[str]) -> bool:
    return is_numbering(_sort_numerically(labels), starts=[0])


def _sort_numerically(labels: list[str]) -> list[str]:
    return sorted(labels, key=lambda label: (len(label), label))


def _is_word(cell: str, column: np.ndarray, is_name: CellPredicate) -> bool:
    """Return whether `cell` has a letter and is neither a value like those in `column` nor a missing value."""
    if is_name(cell) or cell.casefold() in MISSING_VALUES:
        return False
    if is_boolean(cell):
        return not any(map(is_boolean, column))
    return bool(re.match(r"[^#]*[^\W\d_]", cell)) and not is_number(cell)  # "#" starts a spreadsheet's error


def _excludes_integers(body: np.ndarray, first_row: list[str]) -> bool:
    """Return whether the format of `body` shows that its writer would not have written the integers of `first_row`."""
    columns = body[:, [is_integer(cell) for cell in first_row]]
    for column in columns.T:
        if any(column) and not any(map(parse_decimal_candidates, column)) and not any("/" in cell for cell in column):
            return True  # text or booleans
    if any(map(is_integer, columns.flat)):
        return False
    # Every number has a decimal mark. In a few rows that may be chance, unless an integer is written as "1.0".
    is_large = len(body) >= _MIN_DECIMAL_ROW_COUNT or columns.shape[1] > 2
    return is_large or any(re.fullmatch(r"-?\d+[.,]0", cell) for cell in columns.flat)
