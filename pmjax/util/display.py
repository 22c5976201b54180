"""Format tables for terminals and notebooks, without pandas. Cells are always shown as literal text."""

import html
import numbers
import unicodedata
from collections.abc import Container, Iterable, Sequence

type Rows = Iterable[Sequence[object]]


def format_cell(value: object) -> str:
    """Return `value` as one line of text, with floats to six significant digits and control characters escaped."""
    is_float = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    text = f"{float(value):.6g}" if is_float else str(value)  # type: ignore[arg-type]
    return "".join(repr(x)[1:-1] if unicodedata.category(x) == "Cc" else x for x in text)


def format_text_table(header: Sequence[object], rows: Rows, right: Container[int] = ()) -> str:
    """Return aligned columns of text. `header` may be empty.

    Columns that hold numbers, or whose index is in `right`, are right-aligned.
    """
    body = list(rows)
    lines = [list(map(format_cell, row)) for row in ([header, *body] if header else body)]
    widths = [max(map(_measure_width, column)) for column in zip(*lines, strict=True)]
    if header:
        lines.insert(1, ["-" * width for width in widths])
    for index, width in enumerate(widths):
        is_right_aligned = index in right or any(isinstance(row[index], numbers.Real) for row in body)
        for line in lines:
            padding = " " * (width - _measure_width(line[index]))
            line[index] = padding + line[index] if is_right_aligned else line[index] + padding
    return "\n".join("  ".join(line).rstrip() for line in lines)


def escape_html(value: object) -> str:
    """Return `value` as escaped HTML. Each `$` gets its own element, so that MathJax never pairs two of them."""
    return html.escape(format_cell(value)).replace("$", "<span>$</span>")


def format_html_table(header: Sequence[object], rows: Rows, caption: str | None = None) -> str:
    """Return an HTML table with every cell escaped. `header` may be empty."""

    def format_row(tag: str, row: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape_html(value)}</{tag}>" for value in row) + "</tr>"

    title = f"<caption>{escape_html(caption)}</caption>" if caption else ""
    head = f"<thead>{format_row('th', header)}</thead>" if header else ""
    body = "".join(format_row("td", row) for row in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore">{title}{head}<tbody>{body}</tbody></table>'


def format_list(items: Sequence[object], max_items: int = 12) -> str:
    """Return the first `max_items` of `items`, comma-separated, and the count of the rest. Return "none" if empty."""
    suffix = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    return ", ".join(map(str, items[:max_items])) + suffix if items else "none"


def _measure_width(text: str) -> int:
    """Return the terminal columns that `text` occupies: none for a combining character, and two for a wide one."""
    return sum(2 if unicodedata.east_asian_width(x) in "WF" else 1 for x in text if not unicodedata.combining(x))
