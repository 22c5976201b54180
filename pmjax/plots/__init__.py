"""Figures for papers. Each function draws on given or new axes and returns them; a grid of panels uses a figure.

Legends and titles use the papers' names, such as "Tsallis-INF", followed by the arguments in which cases differ. A
label, a user-defined class and a user's game keep their own names, in which $ starts no formula. Environments that
differ only in a long array are numbered, as in "Stochastic (#2)", unless they have labels.

A learner's colour, dashes and marker are a function of its name, so they are the same in every figure. The dashes and
markers also distinguish the curves in greyscale. These are the exceptions:

- A learner with other than its default fields has a shade of its colour, other dashes and hollow markers.
- A grid of one learner, or more than three unlabelled variants, has shades from light to dark in order of value.
- One learner in several environments keeps its colour, with other dashes and markers.
- Of two curves that would look alike, one gets other dashes, another marker or another shade.
"""

from pmjax.plots.case_plots import action_probabilities, final_regret, heat_map
from pmjax.plots.curves import regret, regret_against
from pmjax.plots.geometry import cells, neighbor_graph
from pmjax.plots.layout import figure
from pmjax.plots.panels import comparison
from pmjax.plots.profiles import performance_profile
from pmjax.plots.run_plots import single_run

__all__ = [
    "action_probabilities",
    "cells",
    "comparison",
    "figure",
    "final_regret",
    "heat_map",
    "neighbor_graph",
    "performance_profile",
    "regret",
    "regret_against",
    "single_run",
]
