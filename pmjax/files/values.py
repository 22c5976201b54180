"""Ratios, vectors and probability distributions written as text, such as "20%, 1/2, 0.3"."""

import math
import re
from decimal import Decimal
from typing import Self

from pmjax.files.cells import normalize_text, parse_decimal_candidates, parse_fraction
from pmjax.util.errors import InputError

_SUM_TOLERANCE = 1e-5


class FloatLiteral(float):
    """A float that keeps the `text` that it was parsed from. The number of digits bounds its rounding error."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def parse_ratio(text: str) -> float | None:
    """Return the value of a fraction such as "1/3" or a percentage such as "20%", or None for other text."""
    if not text.endswith("%"):
        return parse_fraction(text)
    values = parse_decimal_candidates(text[:-1].strip()).values()
    return min(values, key=abs) / 100 if values else None


def parse_distributions(key: str, value: object, outcome_count: int) -> object:
    """Return `value` as nested lists of probabilities, normalised if rounding explains why they do not sum to 1.

    >>> parse_distributions("distribution", "20% 1/2 0.3", 3), parse_distributions("distribution", [0.333] * 3, 3)[0]
    ([0.2, 0.5, 0.3], 0.3333333333333333)

    Args:
        key: the argument's name. In "distributions", semicolons separate rows instead of entries.
        value: text, "uniform", or nested lists of numbers and text. Any other value is returned unchanged.
    """
    if isinstance(value, str):
        text = normalize_text(value)
        if text.casefold() == "uniform":
            return [1 / outcome_count] * outcome_count
        value = _split_entries(text, has_rows=key == "distributions")
    if not isinstance(value, list | tuple):
        return value
    if not all(map(_is_scalar_entry, value)):
        return [parse_distributions("distribution", row, outcome_count) for row in value]
    entries = [_parse_entry(key, entry) for entry in value]
    probabilities = [probability for probability, _ in entries]
    total = math.fsum(probabilities)
    if abs(total - 1) > _SUM_TOLERANCE and _is_rounding_error(1 - total, [digits for _, digits in entries]):
        return [probability / total for probability in probabilities]
    return probabilities


def parse_vectors(key: str, value: object) -> object:
    """Like `parse_distributions`, for numbers that need not sum to 1.

    >>> parse_vectors("means", "20%, 1/2"), parse_vectors("theta", "[1,-2], [3,4]")
    ([0.2, 0.5], [[1.0, -2.0], [3.0, 4.0]])
    """
    if isinstance(value, str):
        value = _split_entries(normalize_text(value).replace("\N{MINUS SIGN}", "-"), has_rows=False)
    if not isinstance(value, list | tuple):
        return value
    return [_parse_entry(key, entry)[0] if isinstance(entry, str) else parse_vectors(key, entry) for entry in value]


def _is_scalar_entry(entry: object) -> bool:
    return isinstance(entry, str | int | float) and not isinstance(entry, bool) and entry != "uniform"


def _split_entries(text: str, has_rows: bool) -> list[str] | list[list[str]]:
    """Split `text` into entries, or into rows of entries if each row is in brackets or `has_rows` is true."""

    def split_row(row: str) -> list[str]:
        row = re.sub(r" ?([/,;]) ?| (?=%)", r"\1", row.strip(" ,;"))
        separator = next((separator for separator in "; " if separator in row), ",")
        return row.split(separator)

    text = re.sub(r"^\[\s*(\[.*\])\s*\]$|^[\[(]([^\[\]()]*)[\])]$", r"\1\2", text)  # remove the outer brackets
    if re.fullmatch(r"([\[(][^\[\]()]*[\])][ ,;]*)+", text):
        return [split_row(row) for row in re.findall(r"[\[(]([^\[\]()]*)[\])]", text)]
    if has_rows:
        return [split_row(row) for row in text.split(";") if row]
    return split_row(text)


def _parse_entry(key: str, entry: str | float) -> tuple[float, int]:
    """Return the value of `entry` and its number of decimal digits, which is 0 for an exact fraction."""
    text = entry.text if isinstance(entry, FloatLiteral) else normalize_text(str(entry))
    fraction = parse_fraction(text)
    if fraction is not None:
        return fraction, 0
    try:
        number = Decimal(text.removesuffix("%").replace(",", "."))
        if text.endswith("%"):
            number = number.scaleb(-2)
        return float(number), max(0, -int(number.as_tuple().exponent))
    except ArithmeticError, ValueError:
        raise InputError(f"{key} holds {entry!r:.60}. Give finite numbers such as 0.25, 1/4 or 25%.") from None


def _is_rounding_error(deficit: float, digit_counts: list[int]) -> bool:
    """Return whether rounding the entries with the most decimal digits can explain `deficit`, which is 1 - sum.

    With one digit it never does: 0.3, 0.3, 0.3 is as likely a typo. With three or more, truncation is accepted too.
    """
    max_digit_count = max(digit_counts, default=0)
    if max_digit_count < 2:
        return False
    deficit_in_last_digit = deficit * 10.0 ** min(max_digit_count, 17)
    error_per_entry = round(deficit_in_last_digit / digit_counts.count(max_digit_count), 6)
    return -0.5 < error_per_entry < (0.5 if max_digit_count == 2 else 1)
