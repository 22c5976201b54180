import json
import pickle
from functools import partial

import numpy as np
import pytest

from pmjax import games
from pmjax.games.arm_game import enumerate_loss_vectors
from pmjax.games.game import Game

CONSTRUCTORS = [
    partial(games.bandit, 3),
    partial(games.full_information, 3),
    partial(games.feedback_graph, [[1, 1, 0], [0, 0, 1], [0, 0, 0]]),
    partial(games.dueling_bandit, 3),
]


@pytest.mark.parametrize("construct", CONSTRUCTORS)
def test_table_keeps_arm_structure_through_serialization(construct):
    table = construct()
    restored = Game(**json.loads(json.dumps(table.to_dict())))
    perturbed = table.with_loss(table.loss + 1e-3, keep_geometry=True)
    for game in table, restored, pickle.loads(pickle.dumps(table)), perturbed:
        assert game.arms == game.vector_form == construct(table=False)
    assert table.with_contexts(2).arms.n_features == 2
    assert table.with_loss(2 * table.loss).arms is None


@pytest.mark.parametrize("construct", CONSTRUCTORS)
def test_both_forms_read_numeric_feedback_and_symbols(construct):
    table = construct()
    arms = construct(table=False)
    for outcome, losses in enumerate(enumerate_loss_vectors(3)[0]):
        for action in range(table.n_actions):
            observation = arms.observations[action] @ losses
            forms = [table.feedback[action][outcome], observation]
            if arms.adjacency is not None:
                forms += [losses, losses[arms.adjacency[action]].tolist()]
            if arms.n_observations == 1:
                forms += [observation.item(), int(observation.item()), np.float32(observation.item())]
            for feedback in forms:
                assert table.read_feedback(action, feedback) == table.signal[action, outcome]
                np.testing.assert_array_equal(arms.read_feedback(action, feedback), observation)


@pytest.mark.parametrize(
    ("game", "action", "feedback", "message"),
    [
        (games.bandit(3), 0, 0.5, "0 or 1.*table=False"),
        (games.dueling_bandit(3), 1, -0.5, "0 or 1.*table=False"),
        (games.bandit(3), 0, 2, r"lie in \[0, 1\]"),
        (games.bandit(3), 0, [0, 1], "shows 1 of the 3 arms"),
        (games.bandit(3), 0, "?1?", "Its symbols are"),
        (games.bandit(3, table=False), 0, "?1?", r"such as '1\?\?'"),
        (games.dueling_bandit(3, table=False), 0, "first", "0 for an arm against itself"),
        (games.dueling_bandit(3, table=False), 1, 2, r"lies in \[-1, 1\]"),
    ],
)
def test_read_feedback_rejects_impossible_feedback(game, action, feedback, message):
    with pytest.raises(ValueError, match=message):
        game.read_feedback(action, feedback)
