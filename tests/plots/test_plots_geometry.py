import io

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

from pmjax import games
from pmjax.games.game import Game
from pmjax.plots.geometry import cells, neighbor_graph


@pytest.fixture
def ax():
    return Figure().add_subplot()


def test_cells_contains_each_distribution_in_cell_of_its_best_action(ax):
    game = games.dynamic_pricing(3)
    assert cells(game, ax) is ax
    for distribution in np.random.default_rng(0).dirichlet(np.ones(3), 100):
        point = distribution[1] + distribution[2] / 2, distribution[2] * np.sqrt(3) / 2
        containing_cells = [a for a, patch in enumerate(ax.patches) if patch.get_path().contains_point(point)]
        assert containing_cells == [np.argmin(game.loss @ distribution)]
    text_positions = {text.get_text(): text.get_position() for text in ax.texts}
    assert all(
        patch.get_path().contains_point(text_positions[x]) for patch, x in zip(ax.patches, game.actions, strict=True)
    )
    corners = [text_positions[f"outcome {x}"] for x in game.outcomes]
    np.testing.assert_allclose(corners, [[0, 0], [1, 0], [0.5, np.sqrt(3) / 2]], atol=0.1)


def test_cells_draws_intervals_for_two_outcomes(ax):
    cells(games.matching_pennies(0.25), ax)
    centres = {text.get_text(): text.get_position()[0] for text in ax.texts}
    assert centres == pytest.approx({"heads": 0.125, "query": 0.5, "tails": 0.875}, abs=1e-6)
    lines = {line.get_label(): line.get_ydata().tolist() for line in ax.lines}
    assert lines == {"heads": [0, 1], "tails": [1, 0], "query": [0.25, 0.25]}
    assert ax.get_xlabel().endswith(games.matching_pennies(0.25).outcomes[1])


def test_neighbor_graph_connects_and_marks_named_actions(ax):
    loss = [[0.5, 0.5], [0, 1], [2, 2], [1, 0]]
    neighbor_graph(Game(loss, [[0, 1]] * 4, actions=["mix", "left", "bad", "right"]), ax)

    def find_nearest_labels(points):
        return {min(ax.texts, key=lambda text: np.linalg.norm(text.get_position() - x)).get_text() for x in points}

    edges, *markers = ax.collections
    assert [find_nearest_labels(segment) for segment in edges.get_segments()] == [{"left", "right"}]
    actions_by_class = {marker.get_label(): find_nearest_labels(marker.get_offsets()) for marker in markers}
    assert actions_by_class == {"Pareto": {"left", "right"}, "degenerate": {"mix"}, "dominated": {"bad"}}


def test_cells_rejects_more_than_three_outcomes():
    with pytest.raises(ValueError, match="this one has 5"):
        cells(games.dynamic_pricing())


@pytest.mark.parametrize(
    ("game", "edges"),
    [
        (games.dynamic_pricing(), {"locally observable": 4, "not locally observable": 6}),
        (Game(np.eye(2), np.zeros((2, 2))), {"not globally observable": 1}),
    ],
)
def test_neighbor_graph_classifies_edges_by_observability(ax, game, edges):
    assert neighbor_graph(game, ax) is ax
    assert {c.get_label(): len(c.get_paths()) for c in ax.collections if "observable" in c.get_label()} == edges


@pytest.mark.parametrize(("plot", "outcome_count"), [(cells, 2), (cells, 3), (neighbor_graph, 3)])
def test_geometry_plots_escape_names_and_preserve_rcparams(ax, plot, outcome_count):
    loss = np.array([[0, 1, 1], [1, 0, 1], [0.5, 0.5, 1], [2, 2, 2], [0, 1, 1]])[:, :outcome_count]
    broken_formula = r"$\nope{$"
    game = Game(
        loss, loss, [broken_formula, "b", "_mix", "$", "e"], ["a", broken_formula, "c"][:outcome_count], broken_formula
    )
    original_rcparams = matplotlib.rcParams.copy()
    plot(game, ax).figure.savefig(io.BytesIO(), format="pdf")
    assert any("_mix" in text.get_text() for text in [*ax.texts, *ax.get_legend().texts])
    assert dict.__eq__(matplotlib.rcParams, original_rcparams)


@pytest.mark.parametrize("plot", [cells, neighbor_graph])
def test_geometry_plots_reject_game_that_is_not_finite(plot):
    with pytest.raises(ValueError, match="a table of losses"):
        plot(games.bandit(60))
