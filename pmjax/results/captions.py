"""Counts and percentages as text, for the notes of tables and the titles of figures."""

from collections.abc import Collection


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_count_range(counts: Collection[int], noun: str) -> str:
    """Return text such as "8 runs", or "8 to 32 runs" if `counts` differ."""
    maximum = format_count(max(counts), noun)
    return f"{min(counts):,} to {maximum}" if min(counts) < max(counts) else maximum


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.6g}%"
