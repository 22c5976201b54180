"""Pool the cases of many games: the scale of each game's regret, and the games on which learners are compared."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pmjax.games.catalogue import from_dict
from pmjax.results.cases import Case, Results, group_by
from pmjax.results.display_names import DisplayName
from pmjax.results.samples import Sample, collect_samples
from pmjax.util.display import format_list
from pmjax.util.errors import InputError

type GameKey = tuple[str, str]
"""A game's display name and the digest of its settings."""


class PooledSample(NamedTuple):
    """One learner's samples in one environment, one for each game."""

    samples: list[Sample]

    @property
    def values(self) -> np.ndarray:
        """The runs of all games, concatenated."""
        return np.concatenate([sample.values for sample in self.samples])

    @property
    def run_counts(self) -> list[int]:
        return [len(sample.values) for sample in self.samples]


class SharedGames[T](NamedTuple):
    """The items of one environment and horizon, restricted to the games that every learner has played.

    Attributes:
        items: by learner, one for each shared game, in an order that does not depend on that of the results.
        missing_counts: by learner, the number of games that only other learners have played.
        total_count: the number of games that any learner has played.
    """

    items: dict[str, list[T]]
    missing_counts: dict[str, int]
    total_count: int

    @property
    def shared_count(self) -> int:
        return len(next(iter(self.items.values())))


def check_aggregate_over(aggregate_over: object) -> None:
    if aggregate_over is not None and aggregate_over != "game":
        raise InputError(f"aggregate_over is {aggregate_over!r:.60}. It must be 'game', or omitted.")


def is_regret(quantity: str) -> bool:
    return quantity.endswith("regret")


def format_quantity(quantity: str, is_aggregated: bool) -> str:
    """Return the name of `quantity` for a caption or an axis."""
    name = quantity.replace("_", " ")
    return f"normalised {name}" if is_aggregated and is_regret(quantity) else name


def compute_scales(cases: Sequence[Case], quantity: str) -> list[float]:
    """Return the divisor of `quantity` in each case: the game's largest gap for a regret, and otherwise 1.

    The largest gap is max_x (max_a L[a, x] - min_a L[a, x]) for the loss matrix L. It is proportional to the unit of
    the losses, and independent of any offset that all actions share. If it is 0, so is the regret, and 1 is returned.
    """
    if not is_regret(quantity):
        return [1.0] * len(cases)
    games = {case.spec.game.settings_digest: case.spec.game.settings for case in cases}
    gaps = {digest: float(np.ptp(from_dict(game).loss_matrix, axis=0).max()) for digest, game in games.items()}
    return [gaps[case.spec.game.settings_digest] or 1.0 for case in cases]


def collect_normalized_samples(results: Results, quantity: str, round: int | None) -> list[Sample]:
    """Return the samples of `collect_samples`, divided by their scales, with environments named alike in all games."""
    samples = collect_samples(results, quantity, round, across_games=True)
    scales = compute_scales([sample.case for sample in samples], quantity)
    return [sample._replace(values=sample.values / scale) for sample, scale in zip(samples, scales, strict=True)]


def get_game_key(case: Case, display_name: DisplayName) -> GameKey:
    return display_name.format_component("game"), case.spec.game.settings_digest


def select_shared_games[T](
    items: Iterable[T], get_learner: Callable[[T], str], get_game: Callable[[T], GameKey]
) -> SharedGames[T]:
    """Return those of `items` whose game every learner has played. Means over different games are not comparable."""
    by_learner: Mapping[str, Mapping[GameKey, T]] = {
        get_learner(group[0]): {get_game(item): item for item in group} for group in group_by(items, get_learner)
    }
    game_sets = [set(games) for games in by_learner.values()]
    total_count = len(set.union(*game_sets))
    shared_games = sorted(set.intersection(*game_sets))
    if not shared_games:
        counts = format_list([f"{learner} has {len(games):,}" for learner, games in by_learner.items()])
        raise InputError(
            f"No game was played by every learner: of {total_count:,} games, {counts}. Select one experiment or fewer "
            "learners (--where), or give one label to a learner whose arguments differ by game."
        )
    return SharedGames(
        {learner: [games[key] for key in shared_games] for learner, games in by_learner.items()},
        {learner: total_count - len(games) for learner, games in by_learner.items()},
        total_count,
    )
