"""Finite games from a table of losses and a table of feedback symbols."""

import re
from collections.abc import Iterable

import numpy as np

from pmjax.files.cells import (
    MISSING_VALUES,
    is_boolean,
    is_number,
    normalize_text,
    parse_decimal_candidates,
    parse_number_candidates,
)
from pmjax.files.headers import detect_header, is_numbering
from pmjax.files.rewards import reject_reward_titles
from pmjax.files.tables import Table, read_table
from pmjax.games.game import Game
from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike, wrap_file_errors
from pmjax.util.names import lookup_name

_LABEL_COUNTS = {"none": (0, 0), "header": (1, 0), "index": (0, 1), "both": (1, 1)}  # header rows, index columns
_INDEX_HEADER = re.compile(r"(action|arm|price)s?( ?[\\/(].*)?|index|id|unnamed: 0", re.IGNORECASE)
_LABELS_HINT = (
    "Give both files the same header row and name column, with an empty top-left cell, or say which of the two the "
    "losses have with table_labels (--table-labels): 'header', 'index', 'both' or 'none'."
)


def read_game_tables(loss_path: PathLike, feedback_path: PathLike | None, table_labels: str | None) -> Game:
    """Return the game in two tables. If `feedback_path` is None, both are sheets of the workbook `loss_path`."""
    with wrap_file_errors(loss_path) as file:
        losses = read_table(file, ["loss"])
    with wrap_file_errors(feedback_path or loss_path) as file:
        feedback = read_table(file, ["feedback"])

    with wrap_file_errors(loss_path):
        if feedback_path is None and losses.titles == feedback.titles:
            raise InputError("has one sheet. Give it the sheets 'loss' and 'feedback', or give a file of feedback too.")
        if table_labels is None:
            first_row, first_column = _count_labels(losses, feedback.cells)
        else:
            first_row, first_column = lookup_name("table_labels", table_labels, _LABEL_COUNTS)
        has_corner = first_row and first_column
        reject_reward_titles([*losses.titles, losses.cells[0, 0]] if has_corner else losses.titles)
        loss_matrix = losses.drop_rows(first_row).parse_columns(range(first_column, losses.cells.shape[1]))

    with wrap_file_errors(feedback_path or loss_path):
        if feedback.corner_missing and not has_corner:
            raise InputError(f"line {feedback.line_numbers[0]} has one cell fewer than the other lines. {_LABELS_HINT}")
        rows, columns = _align_feedback(feedback.cells, losses.cells, first_row, first_column)
        has_unsplit_rows = feedback.cells.size > 1 and all(re.search("[,; ]", cell) for cell in feedback.cells.flat)
        if 1 in loss_matrix.shape and has_unsplit_rows:
            raise InputError("every cell looks like a whole row. Give each row a line, with commas between its cells.")
        symbols = []
        for row in rows:
            cells = feedback.cells[row, columns]
            check_symbols(f"line {feedback.line_numbers[row]}", cells)
            symbols.append([int(cell) if re.fullmatch(r"0|-?[1-9][0-9]*", cell) else cell for cell in cells])

    actions = losses.cells[first_row:, 0] if first_column else None
    outcomes = losses.cells[0, first_column:] if first_row else None
    with wrap_file_errors(loss_path):
        return Game(loss_matrix, symbols, actions, outcomes)


def check_symbols(location: str, symbols: Iterable[str]) -> None:
    """Reject spreadsheet errors and two spellings of one symbol, which would make an action too informative."""
    spellings: dict[float | str, str] = {}
    for symbol in symbols:
        text = normalize_text(symbol).strip(";")
        if re.fullmatch(r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)", text):
            raise InputError(f"{location}: {text} is a spreadsheet's error, not a symbol. Correct the formula.")
        canonical_form = next(iter(parse_decimal_candidates(text).values()), text.casefold())
        first_spelling = spellings.setdefault(canonical_form, symbol)
        if first_spelling != symbol:
            raise InputError(
                f"{location}: {first_spelling!r} and {symbol!r} may be one symbol. Spell them identically, or make "
                "them clearly different."
            )


def _count_labels(losses: Table, symbols: np.ndarray) -> tuple[int, int]:
    """Return the numbers of header rows and index columns, each 0 or 1, in `losses`.

    Text cannot be a loss, so it marks labels. Labels that are numbers are recognised by their repetition in `symbols`.
    """
    cells = losses.cells
    is_text = ~np.vectorize(is_number)(cells)
    if not is_boolean(cells[-1, -1]):
        is_text |= np.vectorize(is_boolean)(cells)
    corner = cells[0, 0]
    is_same_shape = cells.shape == symbols.shape
    has_header = bool(is_text[0, 1:].any())
    has_index = bool(is_text[1:, 0].any())
    is_corner_only = not (has_header or has_index)
    is_row_unshared = is_same_shape and set(cells[0, 1:]) != set(symbols[0, 1:])
    if not is_text[0, 0] or (is_corner_only and (is_row_unshared or corner.casefold() in MISSING_VALUES)):
        has_header = has_index = False  # the corner is a loss, valid or not
    elif 1 in cells.shape:
        has_index = has_index or len(cells) == 1
        has_header = not has_index
    elif not corner or is_corner_only or cells[1:, 1:].shape == symbols.shape:
        has_header = has_index = True

    if is_same_shape and not (has_header and has_index):
        is_corner_named = bool(_INDEX_HEADER.fullmatch(corner))
        start = int(has_index)
        location = f"row on line {losses.line_numbers[0]}"
        has_header = _is_label_row(cells[:, start:], symbols[:, start:], has_header, is_corner_named, location)
        start = int(has_header)
        has_index = _is_label_row(cells[start:].T, symbols[start:].T, has_index, is_corner_named, "first column")
    return int(has_header), int(has_index)


def _is_label_row(
    losses: np.ndarray, symbols: np.ndarray, has_text: bool, is_corner_named: bool, location: str
) -> bool:
    """Return whether the first row of two tables of equal shape holds labels. Raise if that is ambiguous.

    Args:
        has_text: whether `losses` alone shows that the row holds labels.
        is_corner_named: whether the top-left cell is a word such as "action".
        location: the row's description in error messages.
    """
    loss_row = losses[0].tolist()
    symbol_row = symbols[0].tolist()
    texts = [cell for cell in loss_row if not is_number(cell)]
    if has_text:
        if texts and set(map(str.casefold, loss_row)).isdisjoint(map(str.casefold, symbol_row)):
            raise InputError(
                f"{texts[0]!r}, in the {location}, is not a number. If it is a name, the feedback file lacks the "
                f"names: it has {format_list(symbol_row)}."
            )
        return True
    is_shared = set(loss_row) == set(symbol_row) and len(set(loss_row)) == len(loss_row) > 1
    if texts or not is_shared or len(losses) <= 2:
        return False
    if is_corner_named:
        return True
    is_default_header = loss_row == symbol_row and (is_numbering(loss_row) or detect_header(losses) is not False)
    if is_default_header or _differs_from_body(losses, symbols):
        raise InputError(
            f"the {location} is {format_list(loss_row)} in both files, so it could be names or losses. {_LABELS_HINT}"
        )
    return False


def _differs_from_body(losses: np.ndarray, symbols: np.ndarray) -> bool:
    """Return whether the first row, which both tables share, has values unlike those of the other rows."""
    if (losses == symbols).all():  # bandit feedback repeats every row, so compare the magnitudes
        magnitudes = [abs(value) for cell in losses[1:].flat for value in parse_number_candidates(cell).values()]
        return all(cell.isdecimal() and int(cell) > max(magnitudes, default=0) for cell in losses[0])
    new_symbols = set(symbols[0]) - set(symbols[1:].flat)
    is_same_order = (losses[0] == symbols[0]).all()
    return bool(new_symbols) if is_same_order else new_symbols == set(symbols[0])


def _align_feedback(
    symbols: np.ndarray, losses: np.ndarray, first_row: int, first_column: int
) -> tuple[list[int], list[int]]:
    """Return the row of `symbols` for each action and its column for each outcome.

    `losses[first_row:, first_column:]` is the loss matrix. `symbols` has either the same labels as `losses`, or none.
    """
    action_count, outcome_count = losses[first_row:, first_column:].shape
    rows = list(range(action_count))
    columns = list(range(outcome_count))
    if symbols.shape == losses.shape:
        if first_column:
            rows = _match_labels(losses[first_row:, 0], symbols[first_row:, 0])
        if first_row:
            columns = _match_labels(losses[0, first_column:], symbols[0, first_column:])
        return [first_row + row for row in rows], [first_column + column for column in columns]
    # A table of the matrix's shape that repeats the labels is labelled, and lacks a row or a column.
    repeats_labels = np.array_equal(symbols[0], losses[0]) or np.array_equal(symbols[:, 0], losses[:, 0])
    if symbols.shape == (action_count, outcome_count) and not repeats_labels:
        return rows, columns
    raise InputError(
        f"has {len(symbols)} rows of {symbols.shape[1]} cells, but the loss file has {len(losses)} of "
        f"{losses.shape[1]}. {_LABELS_HINT} Rows with only empty cells are skipped: write a symbol such as '-' for "
        "'no observation'."
    )


def _match_labels(names: np.ndarray, labels: np.ndarray) -> list[int]:
    """Return the index in `labels` of each of `names`. The labels may differ in order and in case."""
    get_key = str if set(names) == set(labels) else str.casefold
    indices = {get_key(label): index for index, label in enumerate(labels)}
    for name in names:
        if get_key(name) not in indices:
            raise InputError(
                f"lacks the loss file's name {name!r}; it has {format_list(labels.tolist())}. {_LABELS_HINT}"
            )
    if len(indices) < len(labels):
        raise InputError(f"a name appears twice among {format_list(labels.tolist())}. Make the names distinct.")
    return [indices[get_key(name)] for name in names]
