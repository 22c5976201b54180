"""TOML and JSON files."""

import json
import re
import tomllib
from collections.abc import Callable
from typing import Any

from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike, wrap_file_errors

_SYNTAX_HINTS = {
    r"[\[,=:]\s*-?\d+ ?/ ?\d": 'Write a fraction in quotes: "1/3".',
    r"\d,0\d\d\b": "Write thousands without commas: 100000.",
}


def read_document(path: PathLike, parse_float: Callable[[str], float] = float) -> dict[str, Any]:
    """Return the top-level table of a .toml or .json file. `parse_float` converts each float literal."""
    with wrap_file_errors(path) as file:
        file_format = file.suffix[1:].upper()
        if file_format not in ("TOML", "JSON"):
            raise InputError("expected a file whose name ends in .toml or .json.")
        text = file.read_text(encoding="utf-8-sig")
        try:
            if file_format == "TOML":
                document = tomllib.loads(text, parse_float=parse_float)
            else:
                document = json.loads(text, parse_float=parse_float, object_pairs_hook=_make_unique_dict)
        except (tomllib.TOMLDecodeError, json.JSONDecodeError) as error:
            hints = [hint for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, text)]
            raise InputError(" ".join([f"not valid {file_format}: {error}.", *hints])) from None
        if not isinstance(document, dict):
            raise InputError('expected an object of keys and values, {"key": ...}, at the top level.')
        return document


def _make_unique_dict(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Return `dict(pairs)`, but reject a repeated key."""
    table: dict[str, object] = {}
    for key, value in pairs:
        if key in table:
            raise InputError(f"the key {key!r} appears twice. Keep one.")
        table[key] = value
    return table
