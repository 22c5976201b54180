"""Regret curves over time or against a parameter, in a single panel."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.axes import Axes
from scipy.special import stdtrit

from pmjax.plots.layout import (
    Width,
    add_legend_below,
    escape_text,
    estimate_axes_width,
    prepare_axes,
    set_category_ticks,
    wrap_legend_text,
    wrap_text,
)
from pmjax.plots.plotted_cases import PlottedCase, collect_plotted_cases, read_quantity
from pmjax.plots.references import compute_bound_constants, draw_lower_bound, draw_power_laws
from pmjax.plots.scales import Log, is_log_axis, is_log_spaced, set_scale
from pmjax.plots.series import (
    MAX_LEGEND_ENTRIES,
    Series,
    Styles,
    build_series,
    format_shared_title,
    select_legend_coordinates,
)
from pmjax.plots.style import Style
from pmjax.results.aggregation import format_quantity
from pmjax.results.bootstrap import resample_mean, summarize_replicates
from pmjax.results.cases import Results, group_by
from pmjax.results.result import compute_standard_error
from pmjax.util.errors import InputError
from pmjax.util.validation import check_boolean, is_finite_number, validate_real_array

ROUND = "round"

_MARKER_SPACING = 0.22  # as a fraction of the diagonal of the axes


def regret(
    results: Results,
    ax: Axes | None = None,
    *,
    quantity: str = "regret",
    log: Log = False,
    slopes: float | Sequence[float] = (),
    lower_bound: bool = False,
    confidence: float = 0.95,
    quantiles: tuple[float, float] | None = None,
    labels: Sequence[str] | None = None,
    styles: Styles | None = None,
    width: Width | None = None,
    height: float | None = None,
    aggregate_over: str | None = None,
) -> Axes:
    """Plot mean regret over time, with a confidence band for the mean. A curve ends where one of its runs fails.

    With more than 20 curves, those of each learner are thin, have no bands, and share one legend entry.

    >>> import pmjax as pm
    >>> result = pm.simulate(pm.games.apple_tasting(), pm.Uniform(), pm.Stochastic([0.4, 0.6]), 100, 8)
    >>> regret(result, log="x").get_title()
    'Apple tasting, Stochastic'

    Args:
        quantity: a recorded number to draw in place of the regret, such as "realized_regret".
        log: True for logarithmic axes, or "x" or "y" for one. One that must show negative regret is linear near 0.
        slopes: exponents a, for grey reference curves proportional to t^a, such as (1/2, 2/3).
        lower_bound: draw C log t for the stochastic cases of finite games, with the constant of `pmjax.lower_bound`.
        confidence: the band's level, by Student's t. With 0 there is no band.
        quantiles: such as (0.1, 0.9), for the median and a band between these quantiles of the runs.
        labels: one for each case. By default, the learners' names and the parameters in which the cases differ.
        styles: keywords for Matplotlib's `plot`, by a curve's text in the legend.
        width, height: of a new figure, as in `figure`. By default one column, and high enough for the legend.
        aggregate_over: "game" for one curve over all games, as in `pmjax.table`: the mean of normalised regret, with
            a bootstrap band over games and runs. `quantiles` are then those of the runs of all games. A game's
            parameter that is `x`, `rows` or `columns` is not pooled, so x="n_actions" gives a mean for each size.
    """
    items = collect_plotted_cases(results, labels, aggregate_over=aggregate_over, quantity=quantity)
    chart = RegretChart(items, ROUND, quantity, log, slopes, lower_bound, confidence, quantiles)
    return _draw_single_panel(chart, ax, styles, width, height)


def regret_against(
    results: Results,
    x: str,
    ax: Axes | None = None,
    *,
    values: Sequence[float] | None = None,
    quantity: str = "regret",
    log: Log = None,
    slopes: float | Sequence[float] = (),
    lower_bound: bool = False,
    confidence: float = 0.95,
    quantiles: tuple[float, float] | None = None,
    labels: Sequence[str] | None = None,
    styles: Styles | None = None,
    width: Width | None = None,
    height: float | None = None,
    aggregate_over: str | None = None,
) -> Axes:
    """Plot final regret against a parameter, with intervals. A case without the parameter is a horizontal line.

    >>> import pmjax as pm
    >>> environments = [pm.Corrupted([0.4, 0.6], budget) for budget in (0, 10)]
    >>> results = [pm.simulate(pm.games.apple_tasting(), pm.Uniform(), x, 100, 8) for x in environments]
    >>> regret_against(results, "budget").lines[0].get_xdata().tolist()
    [0.0, 10.0]

    Args:
        x: a grid parameter, a field of the learners or the environments, "horizon", "game" or "environment". The
            field may be `per_run`, with an index if it is an array: "distribution[0]". Runs with equal values then make
            one point. If there are over 20 values and some have a single run, each run is a dot, and the curve joins
            the means of up to 20 bins.
        values: one for each case, if `x` is none of those but a name of your own, such as "gap". Results do not store
            the arguments of a game that was made in Python, so pass those here too.
        quantity: a recorded number, or a total such as "corruption".
        log: by default, the x axis is logarithmic if that spreads the values more evenly.

    The other arguments are those of `regret`.
    """
    items = collect_plotted_cases(results, labels, (), values, x=x, aggregate_over=aggregate_over, quantity=quantity)
    chart = RegretChart(items, x, quantity, log, slopes, lower_bound, confidence, quantiles)
    return _draw_single_panel(chart, ax, styles, width, height)


def _draw_single_panel(
    chart: RegretChart, ax: Axes | None, styles: Styles | None, width: Width | None, height: float | None
) -> Axes:
    legend_names = select_legend_coordinates([chart.items], [chart.x])
    series = build_series(chart.items, legend_names, styles, ax.lines if ax else ())
    with prepare_axes(ax, width, height, 2.1) as ax:
        axes_width = estimate_axes_width(ax)
        chart.draw(ax, series, axes_width)
        title = wrap_text(format_shared_title(chart.items, [*legend_names, chart.x]), axes_width)
        ax.set(title=title, xlabel=chart.format_xlabel(axes_width), ylabel=chart.format_ylabel())
        add_legend_below(ax)
    return ax


@dataclass
class RegretChart:
    """The validated options that all panels of a figure share. `items` are the cases of the whole figure."""

    items: list[PlottedCase]
    x: str
    quantity: str
    log: Log
    slopes: float | Sequence[float]
    lower_bound: bool
    confidence: float
    quantiles: tuple[float, float] | None
    bound_constants: dict[int, float] = field(init=False)
    categories: list[str] = field(init=False)  # the values of x if any is not a number, else empty
    has_drawn_band: bool = False

    def __post_init__(self) -> None:
        if not (is_finite_number(self.confidence) and 0 <= self.confidence < 1):
            raise InputError(f"confidence is {self.confidence!r}. It must be at least 0 and below 1, such as 0.95.")
        if self.quantiles is not None:
            quantiles = validate_real_array("quantiles", self.quantiles)
            if quantiles.shape != (2,) or not 0 <= quantiles[0] < quantiles[1] <= 1:
                raise InputError(f"quantiles is {self.quantiles!r:.60}. Give a low and a high one, such as (0.1, 0.9).")
        check_boolean("lower_bound", self.lower_bound)
        if self.lower_bound and self.is_aggregated:
            raise InputError("A lower bound belongs to one game. Omit lower_bound or aggregate_over.")
        is_log_axis(self.log, "x")  # validates `log` before anything is drawn
        self.slopes = validate_real_array("slopes", self.slopes).ravel().tolist()
        items = [item for item in self.items if self.x in item.case.coordinates]
        is_numeric = all(is_finite_number(item.case.coordinates[self.x]) for item in items)
        self.categories = [] if is_numeric else list(dict.fromkeys(x.display_name.format_value(self.x) for x in items))
        self.bound_constants = compute_bound_constants([item.case for item in self.items]) if self.lower_bound else {}

    @property
    def is_aggregated(self) -> bool:
        return self.items[0].run_counts is not None

    def format_xlabel(self, max_width: float) -> str:
        """Return the label of the x axis, for a panel of `max_width` inches."""
        return escape_text(self.x)

    def format_ylabel(self, max_width: float = 1.9) -> str:
        """Return the label of the y axis, wrapped to `max_width` inches. Call it after `draw`."""
        name = format_quantity(self.quantity, self.is_aggregated)
        if self.x != ROUND and name.endswith("regret"):
            name = f"final {name}"
        if self.quantiles is None:
            center = "mean"
            band = f"{100 * self.confidence:g}% CI"
        else:
            center = "median"
            band = f"{100 * self.quantiles[0]:g}–{100 * self.quantiles[1]:g}%"
        if not self.has_drawn_band:
            return wrap_text(f"{center} {name}", max_width, "axes.labelsize")
        text = wrap_text(f"{name} ({center}, {band})", max_width, "axes.labelsize")
        wrapped_name = wrap_text(name, max_width + 0.2, "axes.labelsize")
        return f"{wrapped_name}\n({center}, {band})" if "\n" in text else text

    def draw(self, ax: Axes, all_series: list[Series], legend_width: float) -> None:
        """Draw one panel. The labels of its lines are wrapped for a legend of `legend_width` inches."""
        count = len(all_series)
        for index, (series, entry) in enumerate(zip(all_series, _truncate_legend(all_series), strict=True)):
            label = wrap_legend_text(entry, legend_width)
            if self.x == ROUND:
                self._draw_over_time(ax, series, label, marker_offset=_MARKER_SPACING * (index + 0.5) / count)
            else:
                x_offset = (index - (count - 1) / 2) * 0.5 / count if self.categories else 0
                self._draw_against_parameter(ax, series, label, x_offset)
        items = [item for series in all_series for item in series.items]
        x_values = np.concatenate([self._get_x_values(item) for item in items])
        y_curves = [np.asarray(line.get_ydata(), float) for line in ax.lines]
        if (x_values > 0).any() and not self.categories:
            x_range = x_values[x_values > 0].min(), x_values.max()
            y_max = max((y[-1] for y in y_curves if len(y) and y[-1] > 0), default=1)
            draw_power_laws(ax, np.ravel(self.slopes).tolist(), x_range, y_max, "t" if self.x == ROUND else "x")
        self._draw_lower_bounds(ax, items, x_values)
        run_values = [item.binned_values for item in items if item.binned_values is not None]
        self._set_scales(ax, np.concatenate([x_values, *run_values]), y_curves)

    def _set_scales(self, ax: Axes, x_values: np.ndarray, y_curves: list[np.ndarray]) -> None:
        if self.categories:
            set_category_ticks(ax, self.categories, estimate_axes_width(ax))
            ax.set_xlim(-0.5, len(self.categories) - 0.5)
        else:
            is_log_by_default = self.log is None and self.x != ROUND and is_log_spaced(x_values)
            set_scale(ax, "x", is_log_by_default or is_log_axis(self.log, "x"), x_values, decades=99)
            if ax.get_xscale() == "linear" and (x_values % 1 == 0).all():
                ax.locator_params("x", integer=True)
        if self.x == ROUND:  # leading zeros need no symlog axis: the curve enters from below
            y_curves = [np.trim_zeros(y, "f") if y.any() else y for y in y_curves]
        set_scale(ax, "y", is_log_axis(self.log, "y"), np.concatenate(y_curves))
        ax.autoscale_view()
        ax.spines[["top", "right"]].set_visible(False)

    def _draw_over_time(self, ax: Axes, series: Series, label: str, marker_offset: float) -> None:
        for item in series.items:
            x_values, (center, low, high) = self._compute_curve(item)
            is_single_point = np.isfinite(center).sum() <= 1
            defaults: Style = {"marker": "."} if is_single_point else {"markevery": (marker_offset, _MARKER_SPACING)}
            if series.is_thin:
                defaults["lw"] = 0.6
            (line,) = ax.plot(x_values, center, label=label)
            line.update(defaults | series.style)
            label = ""
            if self._register_band(series, low):
                if is_single_point:
                    ax.vlines(x_values, low, high, color=line.get_color())
                ax.fill_between(x_values, low, high, color=line.get_color(), alpha=0.18, lw=0)

    def _compute_curve(self, item: PlottedCase) -> tuple[np.ndarray, np.ndarray]:
        """Return the checkpoints of `item`, and its band [3, checkpoints]."""
        return item.case.rounds, self._compute_band(item, read_quantity(item.case, self.quantity, over_time=True))

    def _draw_against_parameter(self, ax: Axes, series: Series, label: str, x_offset: float) -> None:
        for items in group_by(series.items, lambda item: self.x in item.case.coordinates):
            final_values = [read_quantity(item.case, self.quantity, over_time=False) for item in items]
            bands = np.array(list(map(self._compute_band, items, final_values, strict=True)))
            if self.x in items[0].case.coordinates:
                x_values = np.concatenate([self._get_x_values(item) for item in items]) + x_offset
                order = np.argsort(x_values)
                self._draw_points(ax, series, label, x_values[order], bands[order])
                for item, values in zip(items, final_values, strict=True):
                    if item.binned_values is not None:
                        ax.scatter(item.binned_values, values, s=3, color=ax.lines[-1].get_color(), alpha=0.3, lw=0)
            else:
                self._draw_horizontal_lines(ax, series, label, bands)
            label = ""

    def _draw_points(self, ax: Axes, series: Series, label: str, x_values: np.ndarray, bands: np.ndarray) -> None:
        center, low, high = bands.T
        if ((np.diff(x_values) == 0) & (np.abs(np.diff(center)) > 0)).any():
            raise InputError(
                f"The curve {series.legend_entry!r} has two cases at one {self.x}. Give them different labels."
            )
        (line,) = ax.plot(x_values, center, label=label)
        line.update(series.style)
        if series.is_thin:
            line.update({"lw": 0.6, "marker": "."} if len(x_values) == 1 else {"lw": 0.6})
        elif self.categories:
            line.set_linestyle("none")
        if self._register_band(series, low):
            ax.vlines(x_values, low, high, color=line.get_color(), lw=0.8)

    def _draw_horizontal_lines(self, ax: Axes, series: Series, label: str, bands: np.ndarray) -> None:
        for center, low, high in bands:
            line = ax.axhline(center, label=label, markevery=[1, 2])
            line.update(series.style | {"data": ([0, 0.02, 0.98, 1], [center] * 4)})  # a marker near each end
            if self._register_band(series, low):
                ax.axhspan(low, high, color=line.get_color(), alpha=0.18, lw=0)

    def _draw_lower_bounds(self, ax: Axes, items: list[PlottedCase], x_values: np.ndarray) -> None:
        constants = self.bound_constants
        items = [item for item in items if id(item.case) in constants and len(self._get_x_values(item))]
        if self.x == ROUND:
            t = np.geomspace(max(2, x_values.min()), max(2, x_values.max()), 200)
            distinct_constants = dict.fromkeys(constants[id(item.case)] for item in items)
            curves = [(t, constant * np.log(t)) for constant in distinct_constants]
        else:
            problem_names = {
                name
                for item in items
                for role in ("game", "environment")
                for name in item.display_name.get_coordinate_names(role)
            }
            curves = []
            for group in group_by(items, lambda item: item.format_coordinates(problem_names - {self.x})):
                points = {
                    self._get_x_values(item)[0]: constants[id(item.case)] * np.log(item.case.rounds[-1])
                    for item in group
                }
                curves.append(tuple(np.transpose(sorted(points.items()))))
        label = r"lower bound, $C\,\log\,t$" if self.x == ROUND else r"lower bound, $C\,\log\,T$"
        for index, (x, y) in enumerate(curves):
            draw_lower_bound(ax, x, y, "" if index else label)

    def _compute_band(self, item: PlottedCase, runs: np.ndarray) -> np.ndarray:
        """Return the centre and the lower and upper ends of the band over axis 0. They are NaN where a run failed."""
        if self.quantiles is not None:
            band = np.quantile(runs, [0.5, *self.quantiles], axis=0)
            if len(runs) == 1:
                band[1:] = np.nan
            return band
        if item.run_counts is not None:
            estimate = summarize_replicates(resample_mean(runs, item.run_counts), item.run_counts, self.confidence)
            return np.array([estimate.value, estimate.low, estimate.high])
        mean = runs.mean(axis=0)
        half_width = stdtrit(len(runs) - 1, (1 + self.confidence) / 2) * compute_standard_error(runs)
        return np.array([mean, mean - half_width, mean + half_width])

    def _register_band(self, series: Series, low: np.ndarray) -> bool:
        """Return whether a band with the lower end `low` is drawn, and record that for the label of the y axis."""
        is_requested = self.quantiles is not None or self.confidence > 0
        is_drawn = bool(is_requested and not series.is_thin and np.isfinite(low).any())
        self.has_drawn_band |= is_drawn
        return is_drawn

    def _get_x_values(self, item: PlottedCase) -> np.ndarray:
        """Return the checkpoints of `item`, or its one value of the parameter. The array is empty if it has none."""
        if self.x == ROUND:
            return item.case.rounds
        if self.x not in item.case.coordinates:
            return np.empty(0)
        if self.categories:
            return np.array([self.categories.index(item.display_name.format_value(self.x))], float)
        return np.array([item.case.coordinates[self.x]], float)


def _truncate_legend(all_series: list[Series]) -> list[str]:
    """Return the legend entry of each series. The last of `MAX_LEGEND_ENTRIES` counts the rest, which become empty."""
    entries = [series.legend_entry for series in all_series]
    indices = [index for index, entry in enumerate(entries) if entry]
    omitted = indices[MAX_LEGEND_ENTRIES:]
    for index in omitted:
        entries[index] = ""
    if omitted:
        entries[indices[MAX_LEGEND_ENTRIES - 1]] += f" and {len(omitted)} more"
    return entries
