"""Grouping of cases into curves, with legend entries and styles that hold for a whole figure."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.lines import Line2D

from pmjax.plots.plotted_cases import PlottedCase
from pmjax.plots.style import (
    MARKERS,
    Style,
    get_indexed_style,
    get_learner_class_name,
    get_learner_style,
    get_line_style,
    is_labelled_default_learner,
    make_style_distinct,
    make_style_gradient,
)
from pmjax.results.cases import Case, group_by
from pmjax.results.coordinates import QUALIFIERS
from pmjax.results.result import has_failed
from pmjax.util.names import check_names
from pmjax.util.validation import is_finite_number

MAX_LEGEND_ENTRIES = 20
_MAX_DISSIMILAR_CURVES = 12  # more curves exhaust the combinations of hues and dashes
_MAX_SEPARATE_VARIANTS = 3  # more unlabelled variants of one learner are styled as a grid

type Styles = Mapping[str, Style]


class Series(NamedTuple):
    """One curve in each panel that contains any of `items`. An empty `legend_entry` leaves it out of the legend."""

    items: list[PlottedCase]
    legend_entry: str
    style: Style
    is_thin: bool = False


def find_varying_coordinates(panels: Sequence[Sequence[PlottedCase]]) -> list[str]:
    """Return the coordinates whose text differs between the items of some panel."""
    names = dict.fromkeys(name for panel in panels for item in panel for name in item.case.coordinates)
    return [name for name in names if any(len({x.format_coordinates([name]) for x in panel}) > 1 for panel in panels)]


def select_legend_coordinates(panels: Sequence[Sequence[PlottedCase]], excluded: Collection[str]) -> list[str]:
    """Return the coordinates that name a curve: the learner's and those that vary, apart from `excluded`.

    A qualifier that all items share, such as the horizon after a selection, is left to the title.
    """
    items = [item for panel in panels for item in panel]
    learner_names = [name for item in items for name in item.display_name.get_coordinate_names("learner")]
    names = dict.fromkeys([*learner_names, *find_varying_coordinates(panels)])
    shared_qualifiers = set(QUALIFIERS).difference(find_varying_coordinates([items]))
    return [name for name in names if name not in excluded and name not in shared_qualifiers] or ["learner"]


def format_shared_title(items: list[PlottedCase], excluded: Collection[str]) -> str:
    """Return the text of the coordinates that are not in `excluded`, which all of `items` share."""
    return items[0].format_coordinates(set(items[0].case.coordinates) - set(excluded))


def build_series(
    items: list[PlottedCase],
    legend_names: list[str],
    styles: Styles | None = None,
    existing_lines: Iterable[Line2D] = (),
) -> list[Series]:
    """Return one series for each distinct text of the coordinates `legend_names`.

    The curves of one learner form a *family*, whose styles derive from one base style. If there are more than
    `MAX_LEGEND_ENTRIES` curves, each family shares one legend entry.

    Args:
        styles: overrides, by legend text.
        existing_lines: lines that the new styles must differ from.
    """
    styles = styles or {}
    has_families = "learner" in legend_names
    family_names = _assign_families(items) if has_families else dict.fromkeys(map(id, items), "")

    def get_curve_key(item: PlottedCase) -> tuple[str, ...]:
        learner = item.format_coordinates(["learner"] if has_families else [])
        return family_names[id(item)], learner, item.format_label(legend_names)

    curves = group_by(items, get_curve_key)
    check_names("curve", styles, [curve[0].format_label(legend_names) for curve in curves])
    families: dict[str, list[list[PlottedCase]]] = {}
    for curve in curves:
        families.setdefault(family_names[id(curve[0])], []).append(curve)
    base_styles = {name: _get_base_style(name, family, legend_names) for name, family in families.items()}

    series_by_curve = {}
    used_styles = list(map(get_line_style, existing_lines))
    is_strict = len(used_styles) + len(curves) <= _MAX_DISSIMILAR_CURVES
    # Built-in learners with default fields have filled markers. They come first, so that their styles never change.
    for name in sorted(families, key=lambda name: ("mfc" in base_styles[name], name)):
        family = sorted(families[name], key=lambda curve: _get_sort_key(curve[0], legend_names))
        if len(curves) > MAX_LEGEND_ENTRIES and len(family) > 1:
            collapsed = _collapse_family(name, family, base_styles[name], legend_names)
            series_by_curve.update({id(series.items): series for series in collapsed})
            continue
        first_items = [curve[0] for curve in family]
        curve_styles = _derive_curve_styles(name, base_styles[name], first_items, legend_names, len(families) > 1)
        for curve, style in zip(family, curve_styles, strict=True):
            style = make_style_distinct(style, used_styles, is_strict)
            used_styles.append(style)
            text = curve[0].format_label(legend_names)
            entry = (text + format_failure_count(item.case for item in curve)).strip()
            series_by_curve[id(curve)] = Series(curve, entry, style | dict(styles.get(text, {})))
    return [series_by_curve[id(curve)] for curve in curves]


def _assign_families(items: list[PlottedCase]) -> dict[int, str]:
    """Return each item's family by `id`: the learner without grid parameters, or the class of many variants."""
    names = {id(item): item.format_coordinates(["learner"]) for item in items}
    ignores_labels = len(set(names.values())) > MAX_LEGEND_ENTRIES
    candidates = [item for item in items if ignores_labels or item.case.spec.learner.label is None]
    for variants in group_by(candidates, lambda item: get_learner_class_name(item.case)):
        if len({names[id(item)] for item in variants}) > _MAX_SEPARATE_VARIANTS:
            names |= dict.fromkeys(map(id, variants), get_learner_class_name(variants[0].case))
    return names


def _collapse_family(
    name: str, family: list[list[PlottedCase]], base_style: Style, legend_names: list[str]
) -> list[Series]:
    """Return thin series for the sorted curves of `family`. The middle one has a legend entry for all of them."""
    first_items = [curve[0] for curve in family]
    varying = [key for key in find_varying_coordinates([first_items]) if key in legend_names]
    summary = f"{len(family)} cases"
    if len(varying) == 1 and all(is_finite_number(item.case.coordinates.get(varying[0])) for item in first_items):
        last_value = first_items[-1].display_name.values[varying[0]]
        summary = f"{first_items[0].format_coordinates(varying)} to {last_value}, light to dark"
    entry = f"{name} ({summary})" if name else summary
    entry += format_failure_count(item.case for curve in family for item in curve)
    colors = [style["color"] for style in make_style_gradient(base_style, len(family))]
    return [
        Series(
            curve,
            entry if index == len(family) // 2 else "",
            {"color": colors[index], "linestyle": base_style["linestyle"]},
            is_thin=True,
        )
        for index, curve in enumerate(family)
    ]


def _get_base_style(family_name: str, family: list[list[PlottedCase]], legend_names: list[str]) -> Style:
    if not family_name:
        return get_indexed_style(0) | {"marker": MARKERS[0]}
    items = [item for curve in family for item in curve]
    learner_texts = {
        item.format_coordinates(set(legend_names) & set(item.display_name.get_coordinate_names("learner")))
        for item in items
    }
    name = learner_texts.pop() if len(learner_texts) == 1 else family_name
    is_default = name == get_learner_class_name(items[0].case) or (
        name == family_name and all(is_labelled_default_learner(item.case) for item in items)
    )
    return get_learner_style(items[0].case, name, is_default)


def _derive_curve_styles(
    family_name: str, base_style: Style, items: list[PlottedCase], legend_names: list[str], has_other_families: bool
) -> list[Style]:
    """Return a style for each curve of a family, given one item of each.

    Next to other learners, one learner keeps its colour in every environment. Its variants get shades of that colour.
    """
    if not family_name:
        return [get_indexed_style(index) | {"marker": MARKERS[index % len(MARKERS)]} for index in range(len(items))]
    is_one_learner = len({item.display_name.format_component("learner") for item in items}) == 1
    if len(items) == 1 or (has_other_families and is_one_learner):
        variations = make_style_gradient(base_style, len(items) - 1)
        return [base_style, *(style | {"color": base_style["color"]} for style in variations)]
    is_variant = [item.format_coordinates(legend_names) != family_name for item in items]
    shades = iter(make_style_gradient(base_style, sum(is_variant)))
    return [next(shades) if needs_shade else base_style for needs_shade in is_variant]


def _get_sort_key(item: PlottedCase, legend_names: list[str]) -> list[tuple[bool, object]]:
    """Return a key that orders curves by their coordinates, then by the learner's fields. Numbers precede text."""
    settings = item.case.spec.learner.settings
    keys = []
    for name in legend_names:
        value = item.case.coordinates.get(name, settings.get(name))
        if name != "learner":
            keys.append(value if is_finite_number(value) else item.format_coordinates([name]))
    if "learner" in legend_names:
        keys += [value if is_finite_number(value) else str(value) for value in settings.values()]
    return [(isinstance(key, str), key) for key in [*keys, item.format_coordinates(legend_names), item.label or ""]]


def format_failure_count(cases: Iterable[Case]) -> str:
    """Return a suffix such as " (2 of 64 runs failed)", or "" if no run of `cases` failed."""
    failed = has_failed(np.concatenate([case.get_final_regret() for case in cases]))
    return f" ({failed.sum():,} of {failed.size:,} runs failed)" if failed.any() else ""
