"""Games and their geometry. The names here are the catalogue of standard games."""

from pmjax.games.arms import DuelingGame, GraphGame
from pmjax.games.catalogue import (
    CATALOGUE,
    apple_tasting,
    bandit,
    dueling_bandit,
    dynamic_pricing,
    easy_pricing,
    feedback_graph,
    from_dict,
    full_information,
    label_efficient,
    linear_bandit,
    matching_pennies,
)
from pmjax.games.sampling import sample_game

__all__ = [
    "CATALOGUE",
    "DuelingGame",
    "GraphGame",
    "apple_tasting",
    "bandit",
    "dueling_bandit",
    "dynamic_pricing",
    "easy_pricing",
    "feedback_graph",
    "from_dict",
    "full_information",
    "label_efficient",
    "linear_bandit",
    "matching_pennies",
    "sample_game",
]
