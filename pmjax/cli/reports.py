"""The tables and messages that `run`, `sweep` and `table` print."""

import sys
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pandas as pd

import pmjax
from pmjax.results.captions import format_count_range
from pmjax.results.cases import Case, Results
from pmjax.results.display_names import format_display_names
from pmjax.results.joining import collect_cases
from pmjax.results.result import RUN_FAILURE_REASON
from pmjax.results.skipped import describe_skipped, read_skipped
from pmjax.results.summaries import SUMMARY_COLUMNS, summarize_cases
from pmjax.results.typesetting import TABLE_FORMATS
from pmjax.util.display import format_text_table
from pmjax.util.errors import FailedRunsWarning, InputError
from pmjax.util.names import check_names
from pmjax.util.output_files import SUMMARY_FILENAME, protect_output

_MAX_PRINTED_ROWS = 60
_MAX_NAME_CHARACTERS = 36  # a column with a longer name shows display names
_STATISTIC_COLUMNS = ("mean", "stderr", "median", "q95", "worst")


def ignore_failed_runs_warning() -> AbstractContextManager[object]:
    """Return a context that suppresses `FailedRunsWarning`, for a command whose output reports the failures."""
    return warnings.catch_warnings(action="ignore", category=FailedRunsWarning)


def print_summary(cases: list[Case]) -> pd.DataFrame:
    """Print the `summary` of `cases`, with the values that all rows share as a heading, and return that summary."""
    summary = summarize_cases(cases)
    table = _shorten_names(summary, cases)
    shared_columns = [name for name in ("game", "environment") if table[name].nunique() == 1]
    runs = format_count_range(table["seeds"].tolist(), "run")
    rounds = format_count_range(table["round"].tolist(), "round")
    print(", ".join([*table.iloc[0][shared_columns], f"{runs} of {rounds}"]), end="\n\n")

    coordinate_columns = [name for name in table if name not in SUMMARY_COLUMNS and name not in shared_columns]
    count_columns = [name for name in ("failed", "inexact_rounds") if name in table and table[name].any()]
    printed = table[[*coordinate_columns, *_STATISTIC_COLUMNS, *count_columns]].head(_MAX_PRINTED_ROWS)
    rows = printed.astype(object).where(printed.notna(), "").itertuples(index=False)
    print(format_text_table(list(printed.rename(columns={"mean": "regret"})), rows))
    if len(table) > _MAX_PRINTED_ROWS:
        print(f"and {len(table) - _MAX_PRINTED_ROWS:,} more cases")
    return summary


def _shorten_names(summary: pd.DataFrame, cases: list[Case]) -> pd.DataFrame:
    """Return `summary` with display names in each column of coordinates that has a long entry, such as an array."""
    display_names = format_display_names(cases)
    table = summary.copy()
    for name in summary.columns.difference(SUMMARY_COLUMNS):
        if any(isinstance(value, str) and len(value) > _MAX_NAME_CHARACTERS for value in summary[name]):
            table[name] = [display_name.format_value(name) for display_name in display_names]
    return table


def report_sweep(results: Results, output_directory: Path) -> None:
    """Print the summary of a sweep, and exit with status 1 if any run failed."""
    table = print_summary(collect_cases(results))
    skipped = read_skipped(results)
    if skipped:
        print(f"\n{describe_skipped(skipped)}")
    print(
        f"Wrote {output_directory}, with the table in {SUMMARY_FILENAME}. Next: pmjax plot, or pmjax table."
        " For one summary of many games, add --aggregate-over game.",
        file=sys.stderr,
    )
    if table["failed"].any():
        sys.exit(
            f"Error: {table['failed'].sum():,} runs failed, in {(table['failed'] > 0).sum():,} cases: "
            f"{RUN_FAILURE_REASON}. Those cases have no mean. Check their parameters."
        )


def write_table(results: Results, path: Path | None, format_name: str | None, overwrite: bool, **options: Any) -> None:
    """Write `pmjax.table(results, **options)` to `path`, or print it in `format_name` if `path` is None."""
    check_names("format", [format_name or "text"], TABLE_FORMATS.values())
    if path and format_name not in (None, TABLE_FORMATS.get(path.suffix.lower())):
        raise InputError(
            f"The suffix of {path} sets its format. Use one of {', '.join(TABLE_FORMATS)}, and omit --format."
        )
    with warnings.catch_warnings(action="always", category=UserWarning):
        table = pmjax.table(results, **options)
    if path is None:
        print(getattr(table, f"to_{format_name or 'text'}")().replace("\r\n", "\n"), end="")
        return
    with protect_output(path, overwrite) as file:
        table.save(file, overwrite=True)
    print(f"Wrote {path}", file=sys.stderr)
