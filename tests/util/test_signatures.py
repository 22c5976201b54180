"""Annotations may be `type` aliases, strings, or names that are imported only for type checkers."""

from typing import TYPE_CHECKING

import pytest

import pmjax as pm
from pmjax.util.names import build_from_registry

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

type Rate = float | ArrayLike
type Count = int


def test_settings_casts_field_to_float_through_alias():
    class AliasedFields(pm.Uniform):
        rate: Rate = 1
        cap: Rate | None = 2
        start: float | ArrayLike = 3
        quoted: "Rate" = 4  # noqa: UP037
        window: Count = 5

    assert list(map(type, vars(AliasedFields()).values())) == [float, float, float, float, int]


def make_game(cost: Rate = 1, unused: ArrayLike | None = None):
    return pm.games.label_efficient(cost)


@pytest.mark.slow
def test_build_and_sensitivity_accept_function_with_unresolved_annotations():
    assert (
        build_from_registry("game", "custom", {"custom": make_game}, {"cost": 0.8}).loss == make_game(0.8).loss
    ).all()
    derivatives = pm.sensitivity(make_game, pm.Uniform(), pm.Stochastic([0.4, 0.6]), 300)
    assert derivatives["cost"].value == pytest.approx(100, abs=4 * derivatives["cost"].stderr + 0.01)  # T/3 queries
