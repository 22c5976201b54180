"""`Table`: names and rounded numbers as LaTeX, Markdown, CSV, HTML or plain text. Names are always literal text."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pmjax.results.summaries import encode_csv, format_csv
from pmjax.results.table_cells import HTML, LATEX, MARKDOWN, PLAIN, Cell, Estimate, Markup, split_cell
from pmjax.util.display import format_cell, format_text_table
from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike
from pmjax.util.output_files import prepare_output_path, write_atomically

TABLE_FORMATS = {".tex": "latex", ".md": "markdown", ".csv": "csv", ".txt": "text"}

type Label = tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Table:
    """The table that `table` returns. It prints as text, and a notebook shows it as HTML.

    The best and the tied entries are bold and underlined in LaTeX and HTML, bold and italic in Markdown, and marked
    with * and = in plain text. Names are literal text in every format, so write a Greek letter itself and not its LaTeX
    command. In LaTeX, Greek letters and signs such as ≤ become commands that pdfLaTeX knows. Scripts such as Chinese
    are unchanged, and need XeLaTeX or LuaLaTeX. In CSV, names are escaped as in `save_summary`.

    >>> small = Table(("Learner",), [("50% & up",)], [("Apples",)], [[Estimate(2663.27, 12.3)]], "Regret.")
    >>> print(small.to_markdown())
    | Learner | Apples |
    |:--|--:|
    | 50% \\& up | 2663 ± 12 |
    <BLANKLINE>
    Regret.
    <BLANKLINE>

    Attributes:
        titles: of the columns that name the rows.
        rows, columns: their names, each from the outermost level in.
        cells: for each row, its numbers before rounding, or None where there is no such case.
        note: what the numbers are, for a caption.
    """

    titles: Label
    rows: list[Label]
    columns: list[Label]
    cells: list[list[Cell]]
    note: str
    tie: str = ""  # the legend's explanation of the mark "tied"

    def to_latex(self) -> str:
        """Return a `tabular` that needs the package booktabs, after a comment with the note."""
        # With several levels of row names, the outermost gets rows of its own, which saves a column.
        first_level = 1 if len(self.titles) > 1 else 0
        titles = self.titles[first_level:]
        alignment = "l" * len(titles) + "r" * len(self.columns)
        lines = [f"% {format_cell(self._format_note(LATEX))}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
        for level in range(len(self.columns[0]) - 1):
            header = [""] * len(titles)
            rules = ""
            start = len(titles) + 1
            for name, width in self._get_spans(level):
                header.append(rf"\multicolumn{{{width}}}{{c}}{{{_format_latex_header(name, 'c')}}}")
                rules += rf"\cmidrule(lr){{{start}-{start + width - 1}}}"
                start += width
            lines += [" & ".join(header) + r" \\", rules]
        header = [*map(LATEX.escape, titles), *(_format_latex_header(column[-1], "r") for column in self.columns)]
        lines += [" & ".join(header) + r" \\", r"\midrule"]
        for index, row in enumerate(self._format_rows(LATEX)):
            if first_level and row[0]:
                if index:
                    lines.append(r"\addlinespace")
                lines.append(rf"\multicolumn{{{len(header)}}}{{l}}{{\textit{{{row[0]}}}}} \\")
            lines.append(" & ".join(row[first_level:]) + r" \\")
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def to_markdown(self) -> str:
        """Return a table in GitHub's Markdown, followed by the note."""
        header = [MARKDOWN.escape(name) for name in (*self.titles, *map(", ".join, self.columns))]
        lines = [f"| {' | '.join(row)} |" for row in (header, *self._format_rows(MARKDOWN))]
        lines.insert(1, "|" + ":--|" * len(self.titles) + "--:|" * len(self.columns))
        return "\n".join([*lines, "", MARKDOWN.escape(self._format_note(MARKDOWN)), ""])

    def to_csv(self) -> str:
        """Return CSV with a column for each part of a cell, such as its mean, error and mark."""
        frames = [pd.DataFrame(self.rows, columns=self.titles)]
        for column, cells in zip(self.columns, zip(*self.cells, strict=True), strict=True):
            frames.append(pd.DataFrame(map(split_cell, cells)).add_prefix(", ".join(column)))
        return format_csv(pd.concat(frames, axis=1))

    def to_text(self) -> str:
        """Return aligned columns, followed by the note."""
        level_count = len(self.columns[0])
        headers = []
        for level in range(level_count):
            header = list(self.titles) if level == level_count - 1 else [""] * len(self.titles)
            for name, width in self._get_spans(level):
                header += [name] + [""] * (width - 1)
            headers.append(header)
        numeric_columns = range(len(self.titles), len(headers[0]))
        lines = format_text_table([], [*headers, *self._format_rows(PLAIN)], numeric_columns).split("\n")
        lines.insert(level_count, "-" * max(map(len, lines)))
        return "\n".join([*lines, "", format_cell(self._format_note(PLAIN)), ""])

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the table to `path`, whose extension selects the format: .tex, .md, .csv or .txt."""
        format_name = TABLE_FORMATS.get(Path(path).suffix.lower())
        if format_name is None:
            raise InputError(f"Cannot write a table to {path}. The file's name must end in {', '.join(TABLE_FORMATS)}.")
        text = getattr(self, f"to_{format_name}")()
        write_atomically(
            prepare_output_path(path, overwrite), encode_csv(text) if format_name == "csv" else text.encode()
        )

    def __repr__(self) -> str:
        return self.to_text().rstrip()

    def _repr_html_(self) -> str:
        title_labels = [("",) * (len(self.columns[0]) - 1) + (title,) for title in self.titles]
        columns = pd.MultiIndex.from_tuples([tuple(map(HTML.escape, x)) for x in (*title_labels, *self.columns)])
        table = pd.DataFrame(self._format_rows(HTML), columns=columns).to_html(index=False, escape=False, border=0)
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{HTML.escape(self._format_note(HTML))}</p></div>'

    def _get_spans(self, level: int) -> list[tuple[str, int]]:
        """Return the names at `level` of the header, each with the number of columns that it spans."""
        groups = itertools.groupby(column[: level + 1] for column in self.columns)
        return [(names[-1], len(list(group))) for names, group in groups]

    def _format_rows(self, markup: Markup) -> list[list[str]]:
        """Return each row's names and cells as text. A name that only repeats the previous row's is blank."""
        rows = []
        for names, previous, cells in zip(self.rows, [(), *self.rows], self.cells, strict=False):
            visible_names = ["" if names[: i + 1] == previous[: i + 1] else name for i, name in enumerate(names)]
            rows.append([*map(markup.escape, visible_names), *map(markup.format_cell, cells)])
        return rows

    def _format_note(self, markup: Markup) -> str:
        marks = {cell.mark for row in self.cells for cell in row if isinstance(cell, Estimate)}
        note = self.note
        if "best" in marks:
            note += f" {markup.mark_names[0]}: the least."
        if "tied" in marks:
            note += f" {markup.mark_names[1]}: {self.tie}"
        return note


def _format_latex_header(name: str, alignment: str) -> str:
    """Return a column's name with its parenthesised part on a second line, which keeps the column narrow."""
    first_line, separator, details = name.partition(" (")
    if not separator:
        return LATEX.escape(name)
    lines = rf"{LATEX.escape(first_line)}\\({LATEX.escape(details)}"
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{lines}\end{{tabular}}"
