"""Logs whose rows are vectors: the loss or reward of each arm, or the parameters of a linear game."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pmjax.files.cells import is_integer, is_number, normalize_text
from pmjax.files.columns import Columns, read_npy_columns, select_columns
from pmjax.files.headers import SAMPLE_ROW_COUNT, is_numbering, split_header
from pmjax.files.rewards import find_reward_label
from pmjax.files.tables import Table, read_table
from pmjax.games.linear import LinearGame
from pmjax.util.display import format_list
from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike, wrap_file_errors
from pmjax.util.labels import argsort_numbered_labels
from pmjax.util.validation import check_boolean


def load_vector_log(
    path: PathLike,
    game: LinearGame,
    columns: Columns = None,
    excluded_columns: Columns = None,
    header: bool | None = None,
    rewards: bool | None = None,
) -> np.ndarray:
    """Return losses [rounds, game.dimension], or [seeds, rounds, game.dimension] from a .npy file.

    The arguments are those of `load_outcomes`.
    """
    with wrap_file_errors(path) as file:
        if file.suffix.lower() == ".npy":
            values = read_npy_columns(file, columns)
            labels = []
        else:
            table = _read_log_table(file, game, header, rewards, reads_all=columns is None and excluded_columns is None)
            indices = _select_coordinates(table, game, columns, excluded_columns)
            values = table.parse_columns(indices)
            names = [table.header[index] for index in indices] if table.header else []
            labels = [name for name in names if name not in game.coordinate_names] + table.titles
            logging.getLogger("pmjax").info(
                f"Read {len(values):,} rows from {path}, starting at line {table.line_numbers[0]}."
            )
        return convert_to_losses(values, labels, game, rewards)


def convert_to_losses(values: np.ndarray, labels: Sequence[str], game: LinearGame, rewards: bool | None) -> np.ndarray:
    """Return `values`, [..., game.dimension], as validated losses.

    Args:
        labels: the headers and titles of `values`. If `rewards` is None, one such as "clicks" is an error.
        rewards: whether `values` are rewards. A reward r is the loss 1 - r for an arm, and -r for an unbounded θ.
    """
    if rewards is None:
        label = find_reward_label(labels)
        if label is not None:
            raise InputError(
                f"{label!r} says that more is better, but pmjax minimises losses. If the values are rewards, give "
                "rewards=True (--rewards); if they are losses, give rewards=False (--no-rewards)."
            )
    else:
        check_boolean("rewards", rewards)
    game.check_parameters("it", values)
    if not rewards:
        return values
    if game.arms is not None:
        return 1 - values
    if game.domain != "space":
        raise InputError(f"rewards=True negates θ, which is outside this game's domain {game.domain!r}. Give losses.")
    losses = 0 - values  # `-values` would contain -0.0
    game.check_parameters("its negation", losses)
    return losses


def _read_log_table(file: Path, game: LinearGame, header: bool | None, rewards: bool | None, reads_all: bool) -> Table:
    """Read the table and split off its header. `reads_all` means that every numeric column is a coordinate."""

    def resolve_numbering(cells: np.ndarray) -> bool | None:
        exceeds_domain = game.domain != "space" and any(is_integer(cell) and int(cell) > 1 for cell in cells[0])
        return True if reads_all and exceeds_domain else None

    keywords = ["reward", "click", "outcome"] if rewards else ["loss", "outcome"]
    return split_header(read_table(file, keywords), header, resolve_numbering=resolve_numbering)


def _select_coordinates(table: Table, game: LinearGame, columns: Columns, excluded_columns: Columns) -> list[int]:
    """Return the index of the column for each coordinate of `game`: by name if possible, and otherwise in order."""
    excluded = [] if excluded_columns is None else select_columns(table, excluded_columns)
    indices = [index for index in select_columns(table, columns) if index not in excluded]
    if columns is None and len(indices) > game.dimension:  # skip dates and comments
        indices = [index for index in indices if any(map(is_number, table.cells[:SAMPLE_ROW_COUNT, index]))]
    has_explicit_order = columns is not None and (not isinstance(columns, str) or "," in columns)
    if table.header and not has_explicit_order:
        indices = [indices[rank] for rank in argsort_numbered_labels([table.header[index] for index in indices])]

    labels = [table.header[index].casefold() for index in indices] if table.header else []
    names = [normalize_text(name).casefold() for name in game.coordinate_names]
    has_default_names = is_numbering(names)
    unmatched = [name for name, key in zip(game.coordinate_names, names, strict=True) if labels.count(key) != 1]
    if not unmatched and len(set(names)) == len(names):
        if has_default_names and str(len(names)) in labels and str(len(names)) not in names:
            raise InputError(f"has a column {len(names)}, but the game has only {len(names)} arms or parameters.")
        return [indices[labels.index(name)] for name in names]
    if not has_default_names and set(labels) & set(names):
        raise InputError(
            f"needs exactly one column headed {format_list(unmatched)}; it has {format_list(table.header)}."
        )
    if len(indices) != len(names):
        listing = f" ({format_list(labels)})" if labels else ""
        raise InputError(
            f"has {len(indices)} columns{listing}, but the game has {len(names)} arms or parameters. Name one column "
            "for each with columns (--columns), such as 'arm*'."
        )
    return indices
