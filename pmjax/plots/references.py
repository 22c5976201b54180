"""Reference curves for regret: power laws, and the asymptotic lower bound."""

import json
import math
import warnings
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from matplotlib.axes import Axes

from pmjax.games.game import Game
from pmjax.games.regret_bound import lower_bound
from pmjax.plots.style import DASHES
from pmjax.results.cases import Case
from pmjax.util.errors import InputError

REFERENCE_ZORDER = 1.5  # above the confidence bands and below the learners' curves


def draw_power_laws(
    ax: Axes, exponents: Sequence[float], x_range: tuple[float, float], y_max: float, variable: str
) -> None:
    """Draw c·x^a for each of `exponents`, scaled to meet just above `y_max` at the end of `x_range`."""
    x = np.geomspace(*x_range, 200)
    for index, exponent in enumerate(exponents, 1):
        fraction = Fraction(exponent).limit_denominator(12)
        power = str(fraction) if math.isclose(fraction, exponent) else f"{exponent:g}"
        label = rf"$\propto {variable}^{{{power}}}$"
        y = 1.3 * y_max * (x / x[-1]) ** exponent
        ax.plot(x, y, color="0.55", lw=0.7, ls=DASHES[index % len(DASHES)], label=label, zorder=REFERENCE_ZORDER)


def draw_lower_bound(ax: Axes, x: np.ndarray, y: np.ndarray, label: str) -> None:
    marker = "_" if len(x) == 1 else ""
    ax.plot(x, y, color="black", lw=0.8, ls=(0, (2, 1.5)), label=label, marker=marker, zorder=REFERENCE_ZORDER)


def compute_bound_constants(cases: Sequence[Case]) -> dict[int, float]:
    """Return the constant of `lower_bound` by the `id` of each stochastic case of a finite game.

    A case whose constant is infinite or undefined is omitted with a warning.
    """
    cache: dict[str, float] = {}
    constants = {}
    problems = []
    for case in cases:
        game = case.spec.game.settings
        distribution = case.spec.environment.settings.get("distribution")
        is_stochastic = case.spec.environment.type_name == "stochastic" and isinstance(distribution, list)
        if not is_stochastic or "feedback" not in game:
            continue
        key = json.dumps([game, distribution])
        if key not in cache:
            try:
                cache[key] = lower_bound(Game(**{"precision": "float64", **game}), distribution).constant
            except InputError as error:
                cache[key] = math.nan
                problems.append(f"{case.title}: {error}")
            if math.isinf(cache[key]):
                problems.append(f"{case.title}: It is infinite.")
        if math.isfinite(cache[key]):
            constants[id(case)] = cache[key]
    if not constants:
        requirement = "It needs a game with tables, and a stochastic environment with one distribution for all runs."
        raise InputError(f"No case has a lower bound to draw. {problems[0] if problems else requirement}")
    for problem in problems:
        warnings.warn(f"No lower bound is drawn for {problem}", RuntimeWarning, stacklevel=4)
    return constants
