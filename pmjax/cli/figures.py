"""The options of `pmjax plot`, and saving of figures without a display."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from pmjax import plots
from pmjax.cli.arguments import parse_value
from pmjax.files.values import parse_ratio
from pmjax.plots.layout import escape_text
from pmjax.plots.plotted_cases import PlottedCase, collect_plotted_cases
from pmjax.results.cases import ROLES
from pmjax.util.errors import InputError
from pmjax.util.names import check_names, format_suggestion, lookup_name
from pmjax.util.output_files import protect_output, write_atomically
from pmjax.util.signatures import get_parameters

if TYPE_CHECKING:
    import xarray

_FORMATS = ("png", "pdf", "svg")
_LOG_AXES = {"linear": False, "log-x": "x", "log-y": "y", "log": True}  # --scale, and the plots' `log` argument
_PLOT_KINDS: dict[str, tuple[Callable[..., Any], dict[str, str]]] = {  # each function, and its names for the options
    "curves": (plots.comparison, {}),
    "profile": (plots.performance_profile, {}),
    "boxes": (plots.final_regret, {}),
    "heat-map": (plots.heat_map, {"rows": "y", "columns": "x", "x": ""}),
    "actions": (plots.action_probabilities, {"quantity": "of"}),
}


def save_figure(path: Path, make_figure: Callable[[], Figure], overwrite: bool) -> None:
    """Write `make_figure()` at its exact size. Without `overwrite`, replace only an unmodified output of pmjax."""
    file_format = path.suffix[1:].lower()
    if file_format not in _FORMATS:
        raise InputError(f"Cannot write a figure to {path}. Give a file whose name ends in .png, .pdf or .svg.")
    plt.switch_backend("agg")
    figure = make_figure()
    content = io.BytesIO()
    with plt.rc_context({"savefig.bbox": None}):
        figure.savefig(content, format=file_format)
    plt.close(figure)
    with protect_output(path, overwrite) as file:
        write_atomically(file, content.getbuffer())


def plot_results(results: xarray.Dataset, kind: str, command_options: Mapping[str, Any]) -> Figure:
    """Return the figure of `pmjax plot`. In `command_options`, an omitted option is None or False."""
    plot, parameter_names = lookup_name("kind", kind, _PLOT_KINDS)
    options = {name: value for name, value in command_options.items() if value is not None and value is not False}
    title = None if "title" in get_parameters(plot) else options.pop("title", None)
    for name in options:
        if parameter_names.get(name, "log" if name == "scale" else name) not in get_parameters(plot):
            raise InputError(f"--{name.replace('_', '-')} does not apply to --kind {kind}. Omit it.")
    for name in options.keys() & {"slopes", "quantiles"}:
        options[name] = [_parse_number(name, entry) for entry in options[name].split(",")]
    if "width" in options:
        options["width"] = _parse_number("width", options["width"])
    if "scale" in options:
        if "log" in options:
            raise InputError("Got both --log and --scale. Keep one.")
        options["log"] = lookup_name("scale", options.pop("scale"), _LOG_AXES)
        if kind == "curves":
            options.setdefault("slopes", ())
    figure_or_axes = plot(results, **{parameter_names.get(name, name): value for name, value in options.items()})
    if title is not None:
        figure_or_axes.set_title(escape_text(title), fontsize=figure_or_axes.title.get_fontsize())
    return figure_or_axes.figure


def select_cases(results: xarray.Dataset, conditions: list[str]) -> xarray.Dataset:
    """Return the cases that match the `NAME=VALUE` conditions.

    A case must match every NAME that is one of its coordinates. The VALUEs given for one NAME are alternatives.
    """
    requested: dict[str, list[str]] = {}
    for condition in conditions:
        name, separator, value = map(str.strip, condition.partition("="))
        if not separator:
            raise InputError(f"Cannot read --where {condition!r}. Write NAME=VALUE, such as learner=bobw.")
        requested.setdefault(name, []).append(value)
    if not requested:
        return results
    experiments = requested.pop("experiment", None)
    items = collect_plotted_cases(results, None, requested)
    is_selected = [True] * len(items) if experiments is None else _match_experiments(items, experiments)
    for name, values in requested.items():
        candidates = {index: item for index, item in enumerate(items) if name in item.case.coordinates}
        for value in values:
            if not any(_matches_value(item, name, value) for item in candidates.values()):
                choices = dict.fromkeys(str(item.case.coordinates[name]) for item in candidates.values())
                raise InputError(f"No case has {name}={value}. {format_suggestion(value, choices)}")
        for index, item in candidates.items():
            is_selected[index] &= any(_matches_value(item, name, value) for value in values)
    if not any(is_selected):
        raise InputError(f"No case has all of {', '.join(conditions)}. Omit one.")
    return results.isel(case=is_selected)


def _match_experiments(items: list[PlottedCase], requested: list[str]) -> list[bool]:
    """Return whether each of `items` belongs to one of the experiments whose numbers are `requested`."""
    numbers = sorted({number for item in items for number in item.case.spec.experiments})
    if not numbers:
        raise InputError(
            "These results do not record their experiments. Select by game or environment, or run the same sweep "
            "again if an earlier pmjax stored it."
        )
    check_names("experiment", requested, map(str, numbers))
    return [any(str(number) in requested for number in item.case.spec.experiments) for item in items]


def _matches_value(item: PlottedCase, name: str, value: str) -> bool:
    """Return whether `value` is the case's coordinate `name`, its display name, or the type name of that component."""
    coordinate = item.case.coordinates[name]
    spellings = [coordinate, item.display_name.format_value(name)]
    if name in ROLES:
        spellings.append(item.case.spec.components[name].type_name)
    return value in map(str, spellings) or _parse_number(name, value) == coordinate


def _parse_number(key: str, text: str) -> object:
    """Return `text` as a number or a ratio. Other text is returned as is, for the plot function to validate."""
    ratio = parse_ratio(text.strip())
    return parse_value(key, text) if ratio is None else ratio
