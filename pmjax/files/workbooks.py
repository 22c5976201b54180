"""Excel workbooks. They are read with openpyxl, because `pandas.read_excel` hides formulas and merged cells."""

import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

import openpyxl
import pandas as pd
from openpyxl.worksheet.worksheet import Worksheet

from pmjax.files.cells import normalize_text
from pmjax.files.rewards import reject_reward_titles
from pmjax.util.display import format_list
from pmjax.util.errors import InputError


def read_sheet(file: Path, keywords: Sequence[str], is_value: Callable[[str], bool]) -> tuple[str, pd.DataFrame]:
    """Return the name of one visible sheet, and its cells as strings indexed by row number. Blank rows hold None.

    The sheet is the one whose name contains one of `keywords`, or else the only one that is more than a column of
    notes. `is_value` distinguishes a column of data from a column of notes.
    """
    workbook = _load_workbook(file, data_only=False)
    sheets = {
        sheet.title: _read_rows(sheet)
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible" and any(cell not in (None, "") for row in sheet.values for cell in row)
    }
    name = _select_sheet(sheets, keywords, is_value)
    rows = sheets[name]
    formula_cells = [cell.coordinate for row in workbook[name] for cell in row if cell.data_type == "f"]
    if formula_cells:
        computed_sheet = _load_workbook(file, data_only=True)[name]
        _reject_uncomputed_formulas(computed_sheet, formula_cells, _needs_recalculation(file))
        rows = _read_rows(computed_sheet)
    return name, pd.DataFrame(rows, index=range(1, len(rows) + 1), dtype=object)


def _load_workbook(file: Path, data_only: bool) -> openpyxl.Workbook:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about unsupported styles
            return openpyxl.load_workbook(file, data_only=data_only)
    except (BadZipFile, KeyError, ValueError, ElementTree.ParseError) as error:
        raise InputError(f"not an Excel workbook, or a corrupt or encrypted one ({error}). Save it again.") from None


def _select_sheet(sheets: dict[str, list[list[str]]], keywords: Sequence[str], is_value: Callable[[str], bool]) -> str:
    def is_data_row(row: list[str]) -> bool:
        return any(row[1:]) or any(cell.startswith("=") or is_value(normalize_text(cell)) for cell in row if cell)

    if not sheets:
        raise InputError("the file is empty.")
    names = [name for name in sheets if any(keyword in name.casefold() for keyword in keywords)]
    names = names or [name for name, rows in sheets.items() if any(map(is_data_row, rows))] or list(sheets)
    if len(names) > 1:
        if list(keywords) == ["loss"]:
            reject_reward_titles(sheets)
        raise InputError(
            f"has the sheets {format_list(list(sheets))}. Put {keywords[0]!r} in the name of the one to read."
        )
    return names[0]


def _needs_recalculation(file: Path) -> bool:
    """Return whether the workbook declares that its stored formula values were not computed when it was saved."""
    with ZipFile(file) as archive:  # openpyxl reports `fullCalcOnLoad` as true when the attribute is absent
        part_name = next(name for name in archive.namelist() if re.search(r"workbook\d*\.xml$", name))
        settings = ElementTree.fromstring(archive.read(part_name)).find("{*}calcPr")
    if settings is None:
        return False
    return settings.get("fullCalcOnLoad") in ("1", "true") or settings.get("calcOnSave") in ("0", "false")


def _reject_uncomputed_formulas(sheet: Worksheet, coordinates: list[str], needs_recalculation: bool) -> None:
    """Reject a formula with no value, as openpyxl writes it, or with the placeholder 0, as XlsxWriter does."""
    for coordinate in coordinates:
        cell = sheet[coordinate]
        if cell.data_type == "n" and (cell.value is None or (needs_recalculation and cell.value == 0)):
            raise InputError(
                f"the formula in {sheet.title}!{coordinate} has never been computed. Open the file in a spreadsheet "
                "program, recalculate it and save it."
            )


def _read_rows(sheet: Worksheet) -> list[list[Any]]:
    """Return the cells as strings, or None in a blank row. Below the titles, a merged range repeats its value."""
    rows: list[list[Any]] = [["" if value is None else str(value) for value in row] for row in sheet.values]
    first_table_row = next((number for number, row in enumerate(rows, 1) if sum(map(bool, row)) > 1), 1)
    for merged in sheet.merged_cells.ranges:
        if merged.min_row >= first_table_row:
            for row_number, column_number in merged.cells:
                rows[row_number - 1][column_number - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    # pandas writes a missing value as an empty string, so a row of those is not blank.
    for row, cells in zip(rows, sheet.iter_rows(), strict=True):
        if not any(row) and all(cell.data_type == "n" for cell in cells):
            row[:] = [None] * len(row)
    return rows
