"""Colours, dashes and markers. A learner's style is a function of its name, so it is the same in every figure."""

import colorsys
import dataclasses
import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_hex, to_rgb
from matplotlib.lines import Line2D

from pmjax.results.cases import Case
from pmjax.results.display_names import get_paper_name

type Style = dict[str, Any]
"""Keyword arguments of Matplotlib's `plot`."""

# Okabe and Ito's palette, which is safe for the common kinds of colour blindness, without its faint yellow.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":", (0, (5, 1.2, 1, 1.2, 1, 1.2)), (0, (8, 2)))
MARKERS = "os^vDPX<>p*hd"

_DASH_KINDS = dict(zip(DASHES, ("solid", "dashed", "dash-dotted", "dotted", "dash-dotted", "dashed"), strict=True))
_MIN_HUE_DISTANCE = 0.125  # as a fraction of the colour wheel
_MIN_LUMINANCE_DISTANCE = 0.3
_MAX_GREY_SATURATION = 0.1

# (colour, index in DASHES, marker). Colours and markers are unique, and similar colours have different kinds of dashes.
_BUILTIN_STYLES = {
    "BOBW": ("#0072B2", 0, "o"),
    "BOBW-global": ("#D55E00", 1, "s"),
    "BOBW-local": ("#009E73", 2, "^"),
    "ExpByOpt": ("#56B4E9", 5, "v"),
    "FeedExp3": ("#CC79A7", 3, "D"),
    "Tsallis-INF": ("#882255", 5, "P"),
    "TSPM": ("#E69F00", 4, "X"),
    "BPM-TS": ("#8C564B", 0, "<"),
    "CBP": ("#332288", 4, ">"),
    "RandCBP": ("#AA44CC", 0, "*"),
    "NeighbourhoodWatch2": ("#999933", 3, "p"),
    "PM-DMED": ("#117733", 1, "d"),
    "Uniform": ("#707070", 3, "x"),
    "IDS": ("#EE3377", 4, "h"),
    "REX3": ("#004949", 3, "+"),
    "CBPside": ("#7766EE", 1, "1"),
    "RandCBPside": ("#66A61E", 0, "2"),
    "E2D.PMSide": ("#991100", 3, "|"),
}
_USER_COLORS = (
    "#000000",
    "#E41A1C",
    "#00A6B8",
    "#B8860B",
    "#6A3D9A",
    "#FF7F50",
    "#4DAF4A",
    "#C71585",
    "#4B6584",
    "#A65628",
)
_SHADES = list(itertools.product((-0.08, -0.03, 0.03, 0.08), (0.2, 0.42, 0.62)))  # (hue_shift, luminance)


def get_indexed_style(index: int) -> Style:
    """Return the colour and dashes of curve number `index`, for curves that are not learners."""
    return {"color": COLORS[index % len(COLORS)], "linestyle": DASHES[index % len(DASHES)]}


def get_learner_class_name(case: Case) -> str:
    """Return the display name of the learner's class, without its fields or label."""
    return get_paper_name("learner", case.spec.learner.type_name)


def is_labelled_default_learner(case: Case) -> bool:
    """Return whether `case` has a label for a built-in learner whose fields, apart from a grid, are the defaults."""
    learner = case.spec.learner
    if get_learner_class_name(case) not in _BUILTIN_STYLES or learner.label is None:
        return False
    from pmjax.learners import LEARNERS  # imports JAX

    cls: Any = LEARNERS.get(learner.type_name)
    fields = [field for field in dataclasses.fields(cls) if field.name not in case.coordinates] if cls else []
    return all(learner.settings.get(field.name, field.default) == field.default for field in fields)


def get_learner_style(case: Case, name: str, is_default: bool) -> Style:
    """Return the style of the curve `name`.

    A variant of a built-in learner gets a shade of its colour. Variants and user-defined learners get hollow markers.
    """
    builtin_style = _BUILTIN_STYLES.get(get_learner_class_name(case))
    if builtin_style is None:
        color = _select_by_hash(_USER_COLORS, name)
        dashes: Sequence[Any] = DASHES
    else:
        color, dash_index, marker = builtin_style
        if is_default:
            return {"color": color, "linestyle": DASHES[dash_index], "marker": marker}
        color = _shade_color(color, *_select_by_hash(_SHADES, name))
        dashes = DASHES[:dash_index] + DASHES[dash_index + 1 :]
    return {
        "color": color,
        "linestyle": _select_by_hash(dashes, name + "-"),
        "marker": _select_by_hash(MARKERS, name + "o"),
        "mfc": "white",
    }


def make_style_gradient(style: Style, count: int) -> list[Style]:
    """Return `count` shades of `style` from light to dark, with the dashes and markers that follow its own."""
    dash_index = DASHES.index(style["linestyle"])
    marker_index = MARKERS.find(style["marker"])
    fractions = [index / max(1, count - 1) for index in range(count)]
    return [
        {
            "color": _shade_color(style["color"], 0.05 - 0.1 * fraction, 0.68 - 0.53 * fraction),
            "linestyle": DASHES[(dash_index + offset) % len(DASHES)],
            "marker": MARKERS[(marker_index + offset) % len(MARKERS)],
            "mfc": "white",
        }
        for offset, fraction in enumerate(fractions, 1)
    ]


def make_style_distinct(style: Style, other_styles: Sequence[Style], is_strict: bool) -> Style:
    """Return `style`, or the first alternative to it that differs from `other_styles` in colour and in greyscale.

    Args:
        is_strict: also have a unique marker, and differ in dashes from every style of a similar colour. Dashes of
            another kind are preferred, then another pattern of the same kind, then another shade.
    """
    used_keys = {key for other in other_styles for key in _get_appearance_keys(other, is_strict)}

    def list_similar_dashes(color: str) -> list[Any]:
        return [x["linestyle"] for x in other_styles if is_strict and _are_similar_colors(color, x["color"])]

    shades = [_shade_color(style["color"], *shade) for shade in _SHADES]
    for color in style["color"], *shades, *_USER_COLORS:
        used_dashes = list_similar_dashes(color)
        used_kinds = {_DASH_KINDS.get(dashes) for dashes in used_dashes}
        unused_dashes = [dashes for dashes in (style["linestyle"], *DASHES) if dashes not in used_dashes]
        for dashes in sorted(unused_dashes, key=lambda dashes: _DASH_KINDS[dashes] in used_kinds):
            for marker_style in {}, *({"marker": marker, "mfc": "white"} for marker in MARKERS):
                candidate = style | {"color": color, "linestyle": dashes} | marker_style
                if used_keys.isdisjoint(_get_appearance_keys(candidate, is_strict)):
                    return candidate
    return style


def get_line_style(line: Line2D) -> Style:
    """Return the style of a line that is already drawn."""
    return {
        "color": line.get_color(),
        "linestyle": line.get_linestyle(),
        "marker": line.get_marker(),
        "mfc": line.get_markerfacecolor(),
    }


def _are_similar_colors(color: str, other: str) -> bool:
    """Return whether both colours are greys or have close hues, and neither is much lighter than the other."""
    rgb = to_rgb(color)
    other_rgb = to_rgb(other)
    if abs(colorsys.rgb_to_yiq(*rgb)[0] - colorsys.rgb_to_yiq(*other_rgb)[0]) >= _MIN_LUMINANCE_DISTANCE:
        return False
    hue, _, saturation = colorsys.rgb_to_hls(*rgb)
    other_hue, _, other_saturation = colorsys.rgb_to_hls(*other_rgb)
    if min(saturation, other_saturation) <= _MAX_GREY_SATURATION:
        return max(saturation, other_saturation) <= _MAX_GREY_SATURATION
    return min((hue - other_hue) % 1, (other_hue - hue) % 1) < _MIN_HUE_DISTANCE


def _get_appearance_keys(style: Style, is_strict: bool) -> list[tuple[object, ...]]:
    """Return what identifies `style` in colour and in greyscale. Two styles that share either key look alike."""
    dashes = style["linestyle"] if isinstance(style["linestyle"], str) else "--"  # as `Line2D.get_linestyle` does
    is_hollow = style.get("mfc") == "white" and style["marker"] != "*"  # a star is too thin to show its face colour
    return [(to_hex(style["color"]), dashes), (style["marker"], is_hollow, None if is_strict else dashes)]


def _select_by_hash[T](choices: Sequence[T], name: str) -> T:
    return choices[zlib.crc32(name.encode(errors="replace")) % len(choices)]


def _shade_color(color: str, hue_shift: float, luminance: float) -> str:
    """Return `color` with its hue shifted, and mixed with black or white to have `luminance` in greyscale."""
    hue, _, saturation = colorsys.rgb_to_hls(*to_rgb(color))
    rgb = np.array(colorsys.hls_to_rgb((hue + hue_shift) % 1, 0.5, min(saturation, 0.85)))
    current = colorsys.rgb_to_yiq(*rgb)[0]
    mixed = rgb * luminance / current if luminance < current else 1 - (1 - rgb) * (1 - luminance) / (1 - current)
    return to_hex(tuple(mixed))
