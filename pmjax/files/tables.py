"""The table reader: a delimited text file or a workbook as a rectangular array of strings."""

import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pmjax.files.cells import is_number, normalize_text, parse_numbers
from pmjax.util.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")

_DELIMITERS = "\t;|,"  # by priority: a comma next to another delimiter is a decimal mark
_QUOTED_TEXT = re.compile(r'"[^"]*"')
_COMMENT_OR_BLANK = re.compile(r'"?# |#$|```|[\t;|,]*$')
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]*)?(e[+-]?[0-9]+)?")

type CellPredicate = Callable[[str], bool]


class Table(NamedTuple):
    """A table without its titles, blank rows and empty margins.

    Attributes:
        cells: an object array of strings, [rows, columns].
        line_numbers: [rows], the line of the file on which each row ends, counted from 1.
        delimiter: "," for a workbook.
        titles: the sheet's name, the comments and the title rows.
        corner_missing: whether the first row had no cell above the row labels, as R's `write.table` writes it.
        header: the column names once `split_header` has removed them from `cells`; otherwise empty.
    """

    cells: np.ndarray
    line_numbers: np.ndarray
    delimiter: str
    titles: list[str]
    corner_missing: bool
    header: Sequence[str] = ()

    def drop_rows(self, count: int) -> Table:
        """Return the table without its first `count` rows."""
        return self._replace(cells=self.cells[count:], line_numbers=self.line_numbers[count:])

    def parse_columns(self, columns: Sequence[int]) -> np.ndarray:
        """Return the numbers in the columns with these indices, as float64 [rows, len(columns)]."""
        import pandas as pd

        cells = self.cells[:, columns]
        if not cells.size:
            raise InputError(f"found no rows of numbers when split at {self.delimiter!r}. Separate cells by commas.")
        prefer_point = self.delimiter in ", "
        if prefer_point and all(map(_PLAIN_NUMBER.fullmatch, cells.flat)):  # ten times faster
            return cells.astype(float)
        codes, texts = pd.factorize(cells.ravel())

        def get_location(code: int) -> str:
            row, offset = divmod(int(np.argmax(codes == code)), len(columns))
            column = self.header[columns[offset]] if self.header else columns[offset]
            return f"line {self.line_numbers[row]}, column {column!r}"

        values = parse_numbers(texts.tolist(), get_location, prefer_point)
        return np.take(values, codes).reshape(cells.shape)


def read_table(file: Path, sheet_keywords: Sequence[str], is_entry: CellPredicate | None = None) -> Table:
    """Read a delimited text file, or one sheet of a workbook.

    Args:
        sheet_keywords: among several sheets, read the one whose name contains one of these.
        is_entry: recognises the entries of a table that may have a single column. An entry is neither split at its
            spaces nor skipped as a title.
    """
    suffix = file.suffix.lower()
    is_value = is_entry or is_number
    if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".mat"):
        raise InputError(f"{file.suffix} files cannot be read. Save it as .xlsx or as CSV.")
    if suffix in WORKBOOK_SUFFIXES:
        from pmjax.files.workbooks import read_sheet

        sheet_name, frame = read_sheet(file, sheet_keywords, is_value)
        return _trim_frame(frame, ",", [sheet_name], is_value, may_lack_corner=False)
    lines, comments, delimiter = _read_lines(file)
    delimiter = delimiter or _detect_delimiter(lines, is_entry)
    text = "\n".join(lines)
    may_lack_corner = delimiter.isspace() or text.lstrip().startswith('"')
    return _trim_frame(_parse_csv(text, delimiter), delimiter, comments, is_value, may_lack_corner)


def read_npy(file: Path) -> np.ndarray:
    """Read a .npy file without unpickling."""
    with file.open("rb") as stream:
        try:
            return np.lib.format.read_array(stream, allow_pickle=False)
        except ValueError as error:
            raise InputError(f"not a plain NumPy array ({error}). Write numbers or text with numpy.save.") from None


def _read_lines(file: Path) -> tuple[list[str], list[str], str | None]:
    """Return the lines with leading and trailing comments blanked, those comments, and the delimiter after `sep=`."""
    text = file.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise InputError("not UTF-8 text. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8').")
    lines = [line.strip(" ") for line in text.split("\n")]
    declaration = re.fullmatch(r'"?sep=([^"])"?', lines[0])
    if declaration:
        lines[0] = ""
    comments = []
    for indices in range(len(lines)), reversed(range(len(lines))):
        for index in indices:
            if not _COMMENT_OR_BLANK.match(lines[index]):
                break
            comments.append(lines[index].strip('"# '))
            lines[index] = ""
    if declaration:
        return lines, comments, declaration[1]
    if not re.search(r";.", "\n".join(lines)):  # MATLAB ends rows with a semicolon
        lines = [line.removesuffix(";").rstrip(" ") for line in lines]
    return lines, comments, None


def _detect_delimiter(lines: list[str], is_entry: CellPredicate | None) -> str:
    """Return the first delimiter that most lines contain outside quotes. The first half may be titles: skip it."""
    lines = [line for line in lines if line.strip()]
    sample = lines[len(lines) // 2 :][-1000:]
    delimiters = _DELIMITERS
    if is_entry is None or not any(is_entry(normalize_text(line)) for line in sample):
        delimiters += " "
    unquoted = [_QUOTED_TEXT.sub("_", line).rstrip() for line in sample]
    unpadded = [re.sub(r"\s*([,;])\s*", r"\1", line) for line in unquoted]
    for delimiter in delimiters:
        if 2 * sum(delimiter in line for line in unpadded) > len(sample):
            return delimiter
    return ","


def _parse_csv(text: str, delimiter: str) -> pd.DataFrame:
    """Return the cells as strings, indexed by line number. Short rows are padded with None."""
    import pandas as pd

    text = re.sub("  +", " ", text)
    text = text.replace(f'" {delimiter}', f'"{delimiter}')
    lines = text.split("\n")
    records = _QUOTED_TEXT.sub("", text).split("\n")  # a quoted cell may span lines
    max_width = 1 + max(line.count(delimiter) for line in lines + records)
    try:
        frame = pd.read_csv(
            io.StringIO(text),
            sep=delimiter,
            names=range(max_width),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            engine="python",  # the C engine does not distinguish absent cells from empty ones
        )
    except pd.errors.ParserError as error:
        raise InputError(f"not valid CSV ({error}). Look for an unclosed quote.") from None
    frame.index += 1
    if len(records) < len(lines):
        frame.index += frame.fillna("").map(lambda cell: cell.count("\n")).sum(axis=1).cumsum().to_numpy()
    return frame


def _trim_frame(
    frame: pd.DataFrame, delimiter: str, titles: list[str], is_value: CellPredicate, may_lack_corner: bool
) -> Table:
    """Remove blank rows, title rows and empty margins from `frame`, and check that the rest is rectangular."""
    lengths = frame.count(axis=1).to_numpy()
    cells = np.frompyfunc(normalize_text, 1, 1)(frame.to_numpy(dtype=object, na_value=""))
    is_filled = cells != ""
    if not is_filled.any():
        raise InputError("the file is empty.")
    # In a single column, pandas writes a missing value as "". That row is kept, so that it is reported.
    rows = np.flatnonzero(lengths if lengths.max() == 1 else is_filled.any(axis=1))
    title_count = _count_title_rows(cells[rows], lengths[rows], is_value, may_lack_corner)
    titles = titles + [max(row) for row in cells[rows[:title_count]]]
    rows = rows[title_count:]
    cells = cells[rows]
    lengths = lengths[rows]
    line_numbers = frame.index.to_numpy()[rows]
    _reject_brackets(cells, line_numbers)

    filled_columns = np.flatnonzero(is_filled[rows].any(axis=0))
    start = filled_columns[0]
    stop = filled_columns[-1] + 1
    corner_missing = bool(may_lack_corner and start == 0 and lengths[0] == stop - 1)
    if corner_missing and (lengths[1:] == stop).all():
        cells[0] = np.roll(cells[0], 1)
    elif (lengths < stop).any():
        short_row = np.argmax(lengths < stop)
        full_row = np.argmax(cells[:, stop - 1] != "")
        raise InputError(
            f"line {line_numbers[short_row]} has {lengths[short_row]} cells but line {line_numbers[full_row]} has "
            f"{stop}, split at {delimiter!r}. Give every row the same number, and quote cells that contain the "
            "delimiter."
        )
    return Table(cells[:, start:stop], line_numbers, delimiter, titles, corner_missing)


def _count_title_rows(cells: np.ndarray, lengths: np.ndarray, is_value: CellPredicate, may_lack_corner: bool) -> int:
    """Return the number of leading rows that hold a single text, above a table of several columns."""
    if np.count_nonzero(cells[-1]) < 2:
        return 0
    for index, row in enumerate(cells[:-1]):
        # The header of a single column next to row labels also holds a single text, in pandas' form or in R's.
        is_pandas_header = not row[0] and lengths[index] == lengths[-1] and row[lengths[index] - 1]
        is_r_header = may_lack_corner and (lengths[index], lengths[index + 1]) == (1, 2)
        is_r_header = is_r_header and cells[index + 1, 0] in ("0", "1")
        if np.count_nonzero(row) != 1 or is_value(max(row)) or is_pandas_header or is_r_header:
            return index
    return len(cells) - 1


def _reject_brackets(cells: np.ndarray, line_numbers: np.ndarray) -> None:
    """Reject a matrix literal such as "[1, 1]", which would otherwise be read as the symbols "[1" and "1]"."""

    def count_open_brackets(cell: str) -> int:
        return sum(map(cell.count, "[({")) - sum(map(cell.count, "])}"))

    for line_number, cell in zip(line_numbers, cells[:, 0], strict=True):
        if re.match(r"[\w.=<\- ]*[\[({]", cell) and count_open_brackets(cell) > 0:
            if min(map(count_open_brackets, cells.flat)) >= 0:
                return
            raise InputError(
                f"line {line_number}: {cell!r} opens a bracket around several cells. Remove the brackets and give "
                "each row a line, or write the game in TOML or JSON."
            )
