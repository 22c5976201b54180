"""`load_game`, and games in TOML or JSON files."""

from pathlib import Path
from typing import Any

from pmjax.files.cells import normalize_text, parse_numbers
from pmjax.files.documents import read_document
from pmjax.files.game_tables import check_symbols, read_game_tables
from pmjax.files.rewards import reject_reward_titles
from pmjax.files.tables import TEXT_SUFFIXES, WORKBOOK_SUFFIXES
from pmjax.games.arms import GraphGame
from pmjax.games.catalogue import from_dict
from pmjax.games.game import Game
from pmjax.games.linear import LinearGame
from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike, wrap_file_errors
from pmjax.util.names import build_from_registry, check_names

_FINITE_GAME_KEYS = ("loss", "feedback", "actions", "outcomes", "name")


def load_game(path: PathLike, feedback: PathLike | None = None, *, table_labels: str | None = None) -> Any:
    """Read a game from one TOML, JSON or .xlsx file, or from a table of losses and a table of feedback.

    A TOML or JSON file has the keys `loss` and `feedback`, and optionally `actions`, `outcomes` and `name`. One
    with `observations` is a `LinearGame`, whose arguments are its keys. One with `adjacency` is a `feedback_graph`.
    A fraction is written as text, such as "1/3". A workbook has the sheets "loss" and "feedback".

    A table is a UTF-8 text file or a workbook with a row per action, and optionally a header row of outcomes and a
    first column of actions. The feedback table has the same labels, in any order, or none. A first row or column of
    numbers that both tables share is read as labels if the top-left cell is empty or a word such as "action". It needs
    `table_labels` if it counts from 0 or 1 or differs markedly from the other cells, and is otherwise data. A table
    with a title such as "reward" is rejected.

    Every feedback cell is a symbol, including "None", "NA" and an empty cell, but not an error such as "#REF!". Two
    symbols in a row that differ only in case, spaces or the form of a number are rejected.

    These rules apply to every table, including logs:

    - The delimiter is a comma, semicolon, tab, bar or space, or is given by a first line such as "sep=;".
    - Blank rows, empty marginal columns, titles above the table and "#" comments above or below it are skipped.
    - The header may lack the cell above the row labels, as R writes it.
    - Numbers may be written like "1,5", "1.234,5", "1 234.5", "2e-3" or "1/3", with one decimal mark in a file. "1,234"
      is rejected unless another number determines that mark, and so is "1.234" between semicolons, tabs or bars.
    - Booleans are 1 and 0, except as symbols or names. A missing number, "50%" or "$3" is an error.
    - Among several visible sheets, the one named for its contents ("loss", "feedback", "outcome", "reward", "context"
      or "per_run") is read, or else the only one that is more than a column of notes.
    - A formula gives its saved value, and is an error if it has none. Merged cells all have the same value.

    >>> import pathlib, tempfile
    >>> file = pathlib.Path(tempfile.mkdtemp(), "game.toml")
    >>> _ = file.write_text('loss = [[1, 0], [0, 1]]\\nfeedback = [["-", "-"], ["bad", "good"]]')
    >>> load_game(file)
    <Game: 2 actions, 2 outcomes>

    Args:
        path: the game's file, or the table of losses.
        feedback: the table of feedback symbols.
        table_labels: the labels that the table of losses has: "header", "index" (a first column of actions), "both"
            or "none". Needed only if labels that are numbers could also be losses.
    """
    suffix = Path(path).suffix.lower()
    if feedback is not None or suffix in WORKBOOK_SUFFIXES:
        return read_game_tables(path, feedback, table_labels)
    if suffix in TEXT_SUFFIXES:
        raise InputError(f"{path}: a game in CSV takes two files. Give the feedback matrix as feedback (--feedback).")
    if table_labels is not None:
        raise InputError(f"{path}: table_labels applies only to a game in CSV or .xlsx tables.")
    document = read_document(path)
    with wrap_file_errors(path):
        reject_reward_titles(document)
        if "kind" in document:
            return from_dict(document)
        for key in document.keys() & {"loss", "losses", "observations", "adjacency"}:
            document[key] = _parse_strings(document[key], key)
        constructors = {"observations": LinearGame, "adjacency": _make_graph_game}
        for key in constructors:
            if key in document:
                return build_from_registry("game", key, constructors, document)  # type: ignore[arg-type]
        check_names("key", document, [*_FINITE_GAME_KEYS, *constructors])
        for key in "loss", "feedback":
            if key not in document:
                raise InputError(f"the key {key!r} is missing. A game needs the matrices 'loss' and 'feedback'.")
        game = Game(**document)
        for action, symbols in enumerate(game.feedback):
            check_symbols(f"feedback[{action}]", [symbol for symbol in symbols if isinstance(symbol, str)])
        return game


def _make_graph_game(adjacency: object, actions: object = None, name: str | None = None) -> Game | GraphGame:
    graph = GraphGame(adjacency, actions, name)
    return graph.table() if graph.fits_in_table else graph


def _parse_strings(value: object, location: str) -> object:
    """Return the nested list `value` with strings parsed as numbers. TOML and JSON hold a fraction only as a string."""
    if isinstance(value, list):
        return [_parse_strings(entry, f"{location}[{index}]") for index, entry in enumerate(value)]
    return parse_numbers([normalize_text(value)], lambda _: location)[0] if isinstance(value, str) else value
