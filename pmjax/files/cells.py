"""Parsing of table cells as numbers, with either "." or "," as the decimal mark."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from pmjax.util.errors import InputError

MISSING_VALUES = {"na", "n/a", "#n/a", "<na>", "nan", "none", "null", "missing", "inf", "-inf"}
BOOLEANS = {"false": 0.0, "true": 1.0}

_DECIMAL_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(\d+[{mark}]?\d*|[{mark}]\d+|[1-9]\d?\d?([{separator} ']\d{{3}})+([{mark}]\d*)?)([eE][+-]?\d+)?"
    )
    for mark, separator in (".,", ",.")  # the decimal mark and the thousands separator
}


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, with whitespace collapsed and stripped, and zero-width spaces removed."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "")
    return " ".join(text.split())


def parse_decimal_candidates(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal mark that makes it a decimal number.

    >>> parse_decimal_candidates("1,500"), parse_decimal_candidates("1,5")
    ({'.': 1500.0, ',': 1.5}, {',': 1.5})
    """
    text = text.replace("\N{MINUS SIGN}", "-")
    return {
        mark: float(re.sub(rf"[^\deE+{mark}-]", "", text).replace(mark, "."))
        for mark, pattern in _DECIMAL_PATTERNS.items()
        if pattern.fullmatch(text)
    }


def parse_fraction(text: str) -> float | None:
    """Return the value of a fraction such as "-1/3", or None if `text` is not one."""
    match = re.fullmatch(r"([+-]?\d+) ?/ ?([1-9]\d*)", text.replace("\N{MINUS SIGN}", "-"))
    return float(match[1]) / float(match[2]) if match else None


def parse_number_candidates(text: str) -> dict[str, float]:
    """Like `parse_decimal_candidates`, but also accept fractions and booleans."""
    value = BOOLEANS.get(text.casefold(), parse_fraction(text))
    return parse_decimal_candidates(text) if value is None else dict.fromkeys(_DECIMAL_PATTERNS, value)


def is_number(text: str) -> bool:
    return bool(parse_number_candidates(text))


def is_boolean(text: str) -> bool:
    return text.casefold() in BOOLEANS


def is_integer(text: str) -> bool:
    return text.removeprefix("-").isdecimal()


def parse_numbers(texts: Sequence[str], get_location: Callable[[int], str], prefer_point: bool = True) -> list[float]:
    """Return the values of `texts`, which must share one decimal mark.

    Args:
        get_location: returns the location of `texts[index]`, for error messages.
        prefer_point: read "1.234" as a decimal even if no other text determines the decimal mark. "1,234" is then
            still rejected as ambiguous.
    """
    candidates = [parse_number_candidates(text) for text in texts]
    marks = set(_DECIMAL_PATTERNS)
    for index, text in enumerate(texts):
        if not candidates[index]:
            raise InputError(f"{get_location(index)}: {describe_cell(text)} is not a number.")
        marks &= candidates[index].keys()
        if not marks:
            raise InputError(f"{get_location(index)}: {text!r} changes the decimal mark. Use one mark in a file.")
    for index, text in enumerate(texts):
        values = {candidates[index][mark] for mark in marks}
        if len(values) > 1 and ("," in text or not prefer_point):
            decimal, integer = sorted(values, key=abs)
            raise InputError(
                f"{get_location(index)}: {text!r} could be {decimal:g} or {integer:.0f}. "
                f"Write {text}0 or {integer:.0f}."
            )
    mark = "." if "." in marks else ","
    return [candidate[mark] for candidate in candidates]


def describe_cell(text: str) -> str:
    return repr(text) if text else "an empty cell"
