"""The cells of a `Table`: their types, their rounding, and their text in each markup language."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import NamedTuple

from pmjax.util.display import escape_html, format_cell


class Estimate(NamedTuple):
    """A statistic and its error. If there is an `interval`, that is shown, and `error` only determines the rounding."""

    mean: float
    error: float
    mark: str = ""  # or "best" or "tied"
    interval: tuple[float, float] | None = None


class Interval(NamedTuple):
    low: float
    high: float
    error: float  # determines the rounding


class PValue(NamedTuple):
    value: float


type Cell = Estimate | Interval | PValue | str | None


def round_to_error(numbers: Sequence[float], error: float) -> list[Decimal]:
    """Round `numbers` to the first digit of `error`, or its second if the first is 1 or 2, and to 7 digits at most.

    If `error` is 0 or not finite, keep four digits, or all the integer digits if there are more.

    >>> [f"{x:f}" for x in round_to_error([2663.27, 41.3], 41.3) + round_to_error([2663.27, 0.123], 0.123)]
    ['2660', '40', '2663.27', '0.12']
    """
    leading_exponent = max(Decimal(x).copy_abs() for x in numbers).adjusted()
    if 0 < error < math.inf:
        short_error = Decimal(f"{error:.1e}")
        extra_digits = 1 if short_error.as_tuple().digits[0] < 3 else 0
        last_exponent = max(short_error.adjusted() - extra_digits, leading_exponent - 6)
    else:
        last_exponent = min(leading_exponent - 3, max(0, leading_exponent - 6)) if any(numbers) else 0
    unit = Decimal(1).scaleb(last_exponent)
    return [Decimal(x).quantize(unit) + 0 * unit for x in numbers]  # adding 0 turns -0 into 0


def split_cell(cell: Cell) -> dict[str, object]:
    """Return the parts of `cell` for CSV, each under the suffix that it adds to the name of its column."""
    if cell is None or isinstance(cell, str):
        return {"": cell} if cell else {}
    if isinstance(cell, PValue):
        return {"": f"{cell.value:.3g}" if math.isfinite(cell.value) else ""}
    numbers = [_PlainDecimal(x) for x in _round_cell(cell)]
    if isinstance(cell, Interval):
        return dict(itertools.zip_longest([": low", ": high"], numbers, fillvalue=""))
    suffixes = [": mean", ": error"] if cell.interval is None else [": estimate", ": low", ": high"]
    parts: dict[str, object] = dict(itertools.zip_longest(suffixes, numbers, fillvalue=""))
    mark = cell.mark if numbers else "failed"
    return parts | {": mark": mark} if mark else parts


def _round_cell(cell: Estimate | Interval) -> list[Decimal]:
    """Return the rounded numbers that `cell` shows. An interval of an estimate is omitted unless it is finite."""
    numbers = list(cell[:2])
    if isinstance(cell, Estimate) and cell.interval is not None:
        numbers = [cell.mean, *cell.interval] if all(map(math.isfinite, cell.interval)) else [cell.mean]
    finite = list(itertools.takewhile(math.isfinite, numbers))
    return round_to_error(finite, cell.error) if finite else []


class _PlainDecimal(Decimal):
    """A number that prints without an exponent. As text, a negative number would be escaped like a formula."""

    def __str__(self) -> str:
        return f"{self:f}"


class Markup(NamedTuple):
    """How a markup language escapes text, and its format strings for the parts of a number."""

    escape: Callable[[str], str]
    best: str
    tied: str
    mark_names: tuple[str, str]  # what the legend calls `best` and `tied`
    number: str = "{}"
    plus_minus: str = " ± "
    exponent: str = "e{}"
    less_than: str = "<"
    space: str = " "

    def format_cell(self, cell: Cell) -> str:
        if cell is None or isinstance(cell, str):
            return self.escape(cell or "")
        if not math.isfinite(cell[0]):
            return "failed" if isinstance(cell, Estimate) else ""
        if isinstance(cell, PValue):
            return self.number.format(f"{self.less_than} 0.001" if cell.value < 0.001 else f"{cell.value:.3f}")
        numbers = _round_cell(cell)
        leading_exponent = max(map(abs, numbers)).adjusted()
        exponent = leading_exponent if any(numbers) and not -5 <= leading_exponent < 8 else 0
        parts = [f"{x.scaleb(-exponent):f}" if x or cell.error else "0" for x in numbers]
        if isinstance(cell, Interval):
            text = f"[{', '.join(parts)}]"
        else:
            parts[0] = {"best": self.best, "tied": self.tied, "": "{}"}[cell.mark].format(parts[0])
            has_interval = len(parts) == 3
            text = f"{parts[0]}{self.space}[{parts[1]}, {parts[2]}]" if has_interval else self.plus_minus.join(parts)
            text = f"({text})" if exponent else text
        return self.number.format(text + self.exponent.format(exponent) if exponent else text)


def _format_greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.capitalize() if letter.isupper() else name.lower()}$"


# pdfLaTeX reads accented letters, but neither Greek letters nor mathematical signs.
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "{}$&#_%"},
    **{character: "{" + character + "}" for character in "[]*"},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "`": r"\textasciigrave{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"},
    **{"≤": r"$\le$", "≥": r"$\ge$", "≠": r"$\ne$", "≈": r"$\approx$", "∞": r"$\infty$", "√": r"$\surd$", "−": "$-$"},
    **{"ο": "o", "ς": r"$\varsigma$", "ϵ": r"$\epsilon$", "ϕ": r"$\phi$", "ℓ": r"$\ell$"},
    **{chr(ord("₀") + digit): f"$_{digit}$" for digit in range(10)},
    **{letter: _format_greek_command(letter) for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"},
}


def _escape_latex(text: str) -> str:
    escaped = unicodedata.normalize("NFC", format_cell(text)).translate(str.maketrans(_LATEX_ESCAPES))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # prevents ligatures such as "--"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", format_cell(text))


LATEX = Markup(
    _escape_latex,
    r"\mathbf{{{}}}",
    r"\underline{{{}}}",
    ("Bold", "Underlined"),
    "${}$",
    r" \pm ",
    r" \times 10^{{{}}}",
    space=r"\ ",
)
MARKDOWN = Markup(_escape_markdown, "**{}**", "*{}*", ("Bold", "Italic"))
HTML = Markup(escape_html, "<b>{}</b>", "<u>{}</u>", ("Bold", "Underlined"), less_than="&lt;")
PLAIN = Markup(format_cell, "* {}", "= {}", ("*", "="))
