"""Print the Markdown tables that the docs quote."""

import sys

from tabulate import tabulate


def format_cell(value):
    """Return text as it is, and a number with three significant digits, or as an integer from 100 on."""
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_row(row):
    """Print one row on standard error, as progress towards a table."""
    print(*map(format_cell, row), sep=" | ", file=sys.stderr, flush=True)


def print_table(title, header, rows):
    cells = [[format_cell(value) for value in row] for row in rows]
    print(f"\n**{title}**\n\n{tabulate(cells, header, 'github', disable_numparse=True)}", flush=True)
