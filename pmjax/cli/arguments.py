"""The syntax of command-line arguments: `name:key=value,key=value`, and each value."""

import ast
import re
from typing import Any

from pmjax.files.cells import normalize_text
from pmjax.sweeps.factories import VECTOR_ENVIRONMENTS, Arguments
from pmjax.sweeps.study_file import COUNT_KEYS, DISTRIBUTION_KEYS, SCALAR_COUNT_KEYS, reject_ambiguous_count
from pmjax.util.errors import InputError

_KEYWORDS = {"true": True, "false": False, "none": None}
_GROUPED_INTEGER = re.compile(r"[1-9]\d?\d?(?:([, '])\d{3}(?:\1\d{3})*|(?:\.\d{3}){2,})")
_ZERO_PADDED_ENTRY = re.compile(r"[\d, \[\]]*\d[, ]0\d\d[\d, \[\]]*")  # "1,000" cannot be a list
_MAX_GROUPED_CHECKPOINT_COUNT = 9_999  # so "10,100" is two rounds, not a number of checkpoints


def parse_component(text: str) -> tuple[str, Arguments]:
    """Split `name:key=value,key=value`, where the name may be `module:Class`. Distributions and vectors stay text.

    >>> parse_component("corrupted:distribution=0.4,0.6,budget=1e3,attack=spread")
    ('corrupted', {'distribution': '0.4,0.6', 'budget': 1000.0, 'attack': 'spread'})
    >>> parse_component("mymod:Mine:scale=2")
    ('mymod:Mine', {'scale': 2})
    """
    user_defined = re.fullmatch(r"([^:=]+:[^\W\d][\w.]*)(?:[:,](.*))?", text.strip())
    name, assignments = user_defined.groups() if user_defined else text.partition(":")[::2]
    arguments: Arguments = {}
    for assignment in re.split(r",(?=\s*\w+\s*=)", assignments) if assignments else ():
        key, _, value = map(str.strip, assignment.partition("="))
        if not value or key in arguments:
            raise InputError(
                f"Cannot read {assignment!r} in {text!r}. Write name:key=value,key=value, with each key once."
            )
        arguments[key] = value if key in (*DISTRIBUTION_KEYS, *VECTOR_ENVIRONMENTS) else parse_value(key, value)
    return name.strip(), arguments


def parse_value(key: str, text: str) -> Any:
    """Return a number, a list (its brackets are optional), True, False or None. Any other `text` is returned as is.

    A comma before three digits is a thousands separator or a list separator, whichever is valid for `key`. If both
    are valid, `text` is rejected as ambiguous.

    >>> parse_value("horizon", "1,500"), parse_value("lengths", "1,000"), parse_value("lengths", "10,50")
    (1500, 1000, [10, 50])
    """
    text = text.strip()
    is_zero_padded = bool(_ZERO_PADDED_ENTRY.fullmatch(text))
    if key in COUNT_KEYS:
        if _GROUPED_INTEGER.fullmatch(normalize_text(text)):
            return _parse_grouped_integer(key, text, is_zero_padded)
        for entry in re.findall(r"[\w.+-]+", text):
            reject_ambiguous_count(key, entry)
        text = re.sub(r"(?<=\d) +(?=\d)", ",", text)
    if is_zero_padded:
        raise InputError(f"{key} is {text!r}, but here commas separate the entries of a list. Write 1000 or 1_000.")
    try:
        value = ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError:
        return _KEYWORDS.get(text.lower(), text)
    return list(value) if isinstance(value, tuple) else value


def _parse_grouped_integer(key: str, text: str, is_zero_padded: bool) -> int | list[int]:
    """Return text such as "1,500" as one integer, or as a list of its groups if only that is valid for `key`."""
    groups = re.findall(r"\d+", text)
    number = int("".join(groups))
    if key in SCALAR_COUNT_KEYS or is_zero_padded or not re.search("[, ]", text):
        return number
    if key == "checkpoints" and number > _MAX_GROUPED_CHECKPOINT_COUNT:
        return list(map(int, groups))
    raise InputError(f"{key} is {text!r}, which could be one number or a list. Write {number} or [{','.join(groups)}].")
