"""Figures at their printed size: widths, font sizes, embedded fonts, text wrapping and legend layout."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.legend import Legend
from matplotlib.transforms import ScaledTranslation

from pmjax.util.display import format_cell
from pmjax.util.errors import InputError
from pmjax.util.validation import check_number

type Width = str | float
"""A key of `WIDTHS`, or inches."""

WIDTHS = {"column": 3.25, "page": 6.75}
STYLE: Any = {
    "font.size": 8,
    **dict.fromkeys(["axes.titlesize", "axes.labelsize", "figure.titlesize"], 8),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize", "legend.title_fontsize"], 7),
    **dict.fromkeys(["axes.linewidth", "xtick.major.width", "ytick.major.width"], 0.6),
    **dict.fromkeys(["xtick.major.size", "ytick.major.size", "xtick.major.pad", "ytick.major.pad"], 2.5),
    **dict.fromkeys(["xtick.minor.size", "ytick.minor.size"], 1.5),
    **dict.fromkeys(["axes.titlepad", "axes.labelpad"], 3),
    "lines.linewidth": 1.1,
    "lines.markersize": 3.6,
    "lines.markeredgewidth": 0.7,
    "text.usetex": False,
    "savefig.dpi": 300,
}
FONTS: Any = {"pdf.fonttype": 42, "ps.fonttype": 42}  # TrueType: publishers reject Matplotlib's default, Type 3

_LEGEND_OPTIONS: dict[str, Any] = {"handlelength": 3, "columnspacing": 1.2, "handletextpad": 0.5, "labelspacing": 0.3}
_LEGEND_HANDLE_EMS = 4.5  # the width of a legend entry without its text
_CHARACTER_EMS = 0.58  # the average width of a character
_POINTS_PER_INCH = 72


class PaperFigure(Figure):
    """A figure that is drawn and saved with `STYLE` and `FONTS`, regardless of Matplotlib's global settings."""

    def draw(self, renderer: RendererBase) -> None:
        with matplotlib.rc_context(STYLE):
            super().draw(renderer)

    def savefig(self, fname: Any, *args: Any, **options: Any) -> None:
        # A PdfPages embeds fonts on closing, by the global settings, so its pages must use the global font type.
        with matplotlib.rc_context(STYLE | ({} if hasattr(fname, "attach_note") else FONTS)):
            super().savefig(fname, *args, **options)

    def add_subplot(self, *args: Any, **options: Any) -> Any:
        with matplotlib.rc_context(STYLE):
            return apply_tick_style(super().add_subplot(*args, **options))


def figure(width: Width = "column", height: float | None = None) -> Figure:
    """Return an empty figure for a paper, with 8-point text. Its `savefig` embeds TrueType fonts.

    Ticks and legends have 7-point text, so include the file unscaled. No global setting of Matplotlib changes. Other
    figures, and any figure that is saved through `PdfPages`, embed TrueType fonts only if `pdf.fonttype` is 42.

    >>> figure("page", 2).get_size_inches().tolist()
    [6.75, 2.0]

    Args:
        width: "column" (3.25 inches), "page" (6.75) or inches.
        height: inches. By default 0.7 of the width, up to 3.
    """
    width = to_inches(width)
    if height is None:
        height = min(0.7 * width, 3)
    check_number("height", height, 0.5, 200)
    import matplotlib.pyplot as plt

    return plt.figure(figsize=(width, height), dpi=150, layout="constrained", FigureClass=PaperFigure)


def to_inches(width: Width) -> float:
    check_number("width", width, 1, 100, allowed_values=tuple(WIDTHS))
    return WIDTHS[width] if isinstance(width, str) else float(width)


def check_size_is_unset(target: Axes | Figure | None, width: Width | None, height: float | None) -> None:
    if target is not None and (width is not None or height is not None):
        raise InputError("width and height are for a new figure. Yours keeps its size, so leave them out.")


@contextmanager
def prepare_axes(
    ax: Axes | None, width: Width | None, height: float | None, default_height: float | None = None
) -> Iterator[Axes]:
    """Yield `ax`, or the axes of a new figure whose height defaults to `default_height` plus its legend and title."""
    check_size_is_unset(ax, width, height)
    new_figure = None
    if ax is None:
        new_figure = figure("column" if width is None else width, default_height if height is None else height)
        ax = new_figure.add_subplot()
    with use_paper_style(ax):
        yield ax
        if new_figure is not None and height is None:
            extend_figure_height(new_figure, ax.get_legend(), ax.title)


def use_paper_style(artist: Artist) -> AbstractContextManager[None]:
    """Return a context that applies `STYLE` if `artist` is in a `PaperFigure`. A user's own figure keeps its style."""
    return matplotlib.rc_context(STYLE if isinstance(artist.get_figure(root=True), PaperFigure) else {})


def extend_figure_height(target: Figure, *artists: Artist | None) -> None:
    """Add the heights of `artists`, such as a legend and a title, to that of `target`."""
    pixels = sum(artist.get_window_extent().height for artist in artists if artist is not None)
    target.set_figheight(target.get_figheight() + pixels / target.dpi)


def apply_tick_style(ax: Axes) -> Axes:
    """Fix the tick style of `ax`. Matplotlib creates ticks lazily, and would otherwise use later settings."""
    ax.tick_params(which="both", labelsize=STYLE["xtick.labelsize"])
    ax.tick_params(length=STYLE["xtick.major.size"], width=STYLE["xtick.major.width"], pad=STYLE["xtick.major.pad"])
    return ax


def escape_text(text: object) -> str:
    """Escape `text` for Matplotlib, where `$` starts a formula and a leading `_` hides a legend entry."""
    escaped = format_cell(text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def wrap_text(text: object, max_width: float, size_key: str = "axes.titlesize") -> str:
    """Return `text` escaped and wrapped to about `max_width` inches, at the font size of the rcParam `size_key`."""
    max_characters = max(8, int(_POINTS_PER_INCH * max_width / (_CHARACTER_EMS * get_font_points(size_key))))
    lines = textwrap.wrap(format_cell(text), max_characters, max_lines=8, placeholder=" ...", break_on_hyphens=False)
    return "\n".join(map(escape_text, lines))


def get_font_points(size_key: str) -> float:
    """Return the font size of the rcParam `size_key` in points."""
    return FontProperties(size=matplotlib.rcParams[size_key]).get_size_in_points()  # type: ignore[index]


def estimate_axes_width(ax: Axes) -> float:
    """Return the approximate width of `ax` in inches, before the layout engine has run."""
    spec = ax.get_subplotspec()
    fraction = len(spec.colspan) / spec.get_gridspec().ncols if spec else ax.get_position().width
    return max(0.7, fraction * ax.figure.bbox.width / ax.figure.dpi - 0.08 * get_font_points("ytick.labelsize"))


def set_category_ticks(ax: Axes, texts: Sequence[str], max_width: float) -> None:
    """Label x = 0, 1, ... with `texts` across `max_width` inches. Rotate or skip labels that do not fit."""
    font_inches = get_font_points("xtick.labelsize") / _POINTS_PER_INCH
    stride = math.ceil(1.8 * font_inches * len(texts) / max_width)
    tick_width = max_width / len(texts)
    longest_word = max(len(word) for text in texts for word in text.split() or [""])
    is_horizontal = longest_word + 1 <= tick_width / (_CHARACTER_EMS * font_inches)
    labels = [wrap_text(text, tick_width if is_horizontal else 1.3, "xtick.labelsize") for text in texts[::stride]]
    rotation: dict[str, Any] = {} if is_horizontal else {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(0, len(texts), stride), labels, **rotation)


def wrap_legend_text(text: str, max_width: float) -> str:
    return wrap_text(
        text, max_width - _LEGEND_HANDLE_EMS * get_font_points("legend.fontsize") / _POINTS_PER_INCH, "legend.fontsize"
    )


def add_legend_below(ax: Axes, title: str | None = None) -> None:
    """Add a legend below `ax`. Without a layout engine to reserve space there, put it inside the axes."""
    handles = ax.get_legend_handles_labels()[0]
    root = ax.get_figure(root=True)
    if not handles or root is None:
        return
    if root.get_layout_engine() is None:
        ax.legend(handles=handles, title=title, **_LEGEND_OPTIONS)
        return
    axis_box = ax.xaxis.get_tightbbox() if ax.axison else None
    offset = max(0, ax.bbox.y0 - axis_box.y0) / root.dpi + 0.02 if axis_box else 0
    anchor = ax.transAxes + ScaledTranslation(0, -offset, root.dpi_scale_trans)
    placement = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": anchor, "borderaxespad": 0.2}
    add_fitted_legend(ax, handles, estimate_axes_width(ax), title=title, **placement)


def add_fitted_legend(parent: Axes | Figure, handles: Sequence[Artist], max_width: float, **options: Any) -> Legend:
    """Add a legend to `parent` with the fewest rows that fit in `max_width` inches."""
    max_columns = max(1, int(_POINTS_PER_INCH * max_width / (_LEGEND_HANDLE_EMS * get_font_points("legend.fontsize"))))
    for columns in sorted({math.ceil(len(handles) / rows) for rows in range(1, len(handles) + 1)}, reverse=True):
        if columns <= max_columns:
            legend = parent.legend(
                handles=handles, ncols=columns, frameon=False, borderpad=0.1, **_LEGEND_OPTIONS, **options
            )
            if columns == 1 or legend.get_window_extent().width <= max_width * legend.figure.dpi:
                break
            legend.remove()
    return legend
