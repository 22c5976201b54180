"""Summary statistics of regret, as a pandas table and as CSV."""

import itertools

import numpy as np
import pandas as pd

from pmjax.results.cases import Case, Results
from pmjax.results.joining import collect_cases
from pmjax.results.result import compute_standard_error, has_failed
from pmjax.results.skipped import read_skipped
from pmjax.util.input_files import PathLike
from pmjax.util.names import check_names
from pmjax.util.output_files import prepare_output_path, write_atomically
from pmjax.util.progress import show_spinner

QUANTILES = {"q05": 0.05, "q25": 0.25, "median": 0.5, "q75": 0.75, "q95": 0.95}
SUMMARY_COLUMNS = ("round", "seeds", "mean", "stderr", *QUANTILES, "worst", "failed", "inexact_rounds")


@show_spinner("summarising results")
def summary(results: Results, every_round: bool = False, *, quantity: str = "regret") -> pd.DataFrame:
    """Return a row for each case: its names and grid parameters, and statistics of the final regret over its runs.

    The statistics are NaN where any run has failed; "failed" counts those runs. For learners that solve a program in
    each round, "inexact_rounds" counts the rounds of all runs in which the solver missed its tolerance. The
    cases that a study skipped, if any, are listed in the table's `attrs["skipped"]`.

    >>> import pmjax as pm
    >>> game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
    >>> result = pm.simulate(game, pm.Uniform(), environment, horizon=1000, seeds=8)
    >>> summary(result)[["learner", "round", "seeds", "failed"]].values.tolist()
    [['uniform', 1000, 8, 0]]

    Args:
        every_round: a row for each case and checkpoint.
        quantity: a recorded regret, such as "dynamic_regret". Cases that did not record it are omitted.

    Returns:
        A pandas DataFrame with the cases' coordinates; "round" and "seeds"; the statistics "mean", "stderr", "q05",
        "q25", "median", "q75", "q95" and "worst"; "failed"; and "inexact_rounds" if some learner reports it.
    """
    cases = collect_cases(results)
    regret_names = [["regret", *(name for name in case.spec.record if name.endswith("regret"))] for case in cases]
    check_names("kind of regret", [quantity], dict.fromkeys(itertools.chain(*regret_names)))
    cases = [
        case._replace(arrays={**case.arrays, "regret": case.arrays[quantity]})
        for case, names in zip(cases, regret_names, strict=True)
        if quantity in names and quantity in case.arrays
    ]
    table = summarize_cases(cases, every_round)
    skipped = read_skipped(results)
    if skipped:
        table.attrs["skipped"] = skipped
    return table


def summarize_cases(cases: list[Case], every_round: bool = False) -> pd.DataFrame:
    """Return the table of `summary` for `cases`, from `collect_cases`."""
    table = pd.DataFrame([row for case in cases for row in _summarize_case(case, every_round)])
    return table[sorted(table, key=SUMMARY_COLUMNS.__contains__)]


def save_summary(
    results: Results, path: PathLike, every_round: bool = False, overwrite: bool = False, *, quantity: str = "regret"
) -> None:
    """Write `summary` as CSV.

    Text that starts with =, +, - or @ gets a leading apostrophe, so that no spreadsheet evaluates it as a formula. A
    file that is not plain ASCII starts with a UTF-8 byte-order mark.

    >>> import pmjax as pm
    >>> game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
    >>> result = pm.simulate(game, pm.Uniform(), environment, horizon=1000, seeds=8)
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save_summary(result, f"{directory}/apples.csv")
    """
    output_path = prepare_output_path(path, overwrite)
    write_atomically(output_path, encode_csv(format_csv(summary(results, every_round, quantity=quantity))))


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV without its index, and with every text that a spreadsheet would evaluate escaped."""
    escaped = table.apply(lambda column: column if column.dtype.kind in "biuf" else column.map(_escape_formula))
    return escaped.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\r\n")


def encode_csv(text: str) -> bytes:
    """Encode `text` as UTF-8, with the byte-order mark that spreadsheets need if it is not plain ASCII."""
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def _summarize_case(case: Case, every_round: bool) -> list[dict[str, object]]:
    regret = np.asarray(case.arrays["regret"]) if every_round else case.get_final_regret()[:, None]
    run_count, round_count = regret.shape
    columns = {
        "round": case.rounds[-round_count:],
        "seeds": np.full(round_count, run_count),
        "mean": regret.mean(axis=0),
        "stderr": compute_standard_error(regret),
        **dict(zip(QUANTILES, np.quantile(regret, list(QUANTILES.values()), axis=0), strict=True)),
        "worst": regret.max(axis=0),
        "failed": has_failed(regret).sum(axis=0),
    }
    rows = [{**case.coordinates, **{name: x[i] for name, x in columns.items()}} for i in range(round_count)]
    if "inexact_rounds" in case.arrays:
        rows[-1]["inexact_rounds"] = np.asarray(case.arrays["inexact_rounds"], float).sum()
    return rows


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
