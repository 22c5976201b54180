import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pmjax as pm
from pmjax import ftrl
from pmjax.core.action_groups import expand_to_actions, make_share_matrix, sum_over_groups

GAME = pm.games.label_efficient()
ENVIRONMENT = pm.Stochastic([0.3, 0.7])


class WeightsOnly(ftrl.Regularizer):
    def weights(self, lag):
        return ftrl.Shannon().weights(lag)


def make_learner(c2=0.3):
    return ftrl.Composed(ftrl.Shannon(), ftrl.MixingRate(c2=c2), ftrl.Mixing())


def simulate_regret(learner):
    return pm.simulate(GAME, learner, ENVIRONMENT, 200, 4, checkpoints=1, progress=False).regret[:, -1]


@pytest.mark.slow
def test_component_fields_accept_per_run_values():
    values = [0.1, 0.3, 1.0, 3.0]
    expected = [simulate_regret(pm.BOBWGlobal(c2=c2))[run] for run, c2 in enumerate(values)]
    np.testing.assert_allclose(simulate_regret(make_learner(pm.per_run(values))), expected, rtol=1e-5)
    assert simulate_regret(pm.BOBWGlobal(c2=0.1))[3] != expected[3]


@pytest.mark.slow
def test_component_fields_have_gradients():
    actual = jax.grad(lambda learner: pm.expected_regret(GAME, learner, ENVIRONMENT, 50, 16))(make_learner())
    expected = jax.grad(lambda learner: pm.expected_regret(GAME, learner, ENVIRONMENT, 50, 16))(pm.BOBWGlobal())
    np.testing.assert_allclose(
        [actual.rate.c2, actual.rate.c1 + actual.explorer.c1], [expected.c2, expected.c1], rtol=1e-3
    )


def test_to_dict_includes_nested_components():
    learner = make_learner(0.5).replace(explorer=ftrl.Capped(ftrl.Mixing(c1=2)))
    description = json.loads(json.dumps(learner.to_dict()))
    assert description["rate"] == {"name": "mixing_rate", "c1": 4, "c2": 0.5}
    assert description["explorer"]["explorer"] == {"name": "mixing", "c1": 2}


def test_for_gradients_enables_smooth_mode_of_wrapped_solver():
    learner = jax.tree.map(lambda x: x, pm.BOBW().for_gradients())
    assert learner._get_components()[2].explorer.small.smooth
    assert not pm.BOBW()._get_components()[2].explorer.small.smooth


@pytest.mark.parametrize(
    ("construct", "error", "message"),
    [
        (ftrl.FTRL, TypeError, "parts"),
        (ftrl.Rate, TypeError, "beta"),
        (ftrl.Explorer, TypeError, "estimate"),
        (lambda: ftrl.Composed(ftrl.Shannon(), ftrl.Mixing(), ftrl.Mixing()), ValueError, "rate is Mixing"),
        (lambda: ftrl.Capped(ftrl.Mixing), ValueError, "instance"),
        (lambda: make_learner(-1), ValueError, "c2 is -1"),
        (
            lambda: simulate_regret(ftrl.Composed(WeightsOnly(), ftrl.ValueRate(), ftrl.Optimizing())),
            ValueError,
            "Mixing",
        ),
    ],
)
def test_invalid_composition_is_rejected(construct, error, message):
    with pytest.raises(error, match=message):
        construct()


@pytest.mark.parametrize("group_count", [3, 20])
def test_sum_over_groups_inverts_expand_to_actions(group_count):
    rng = np.random.default_rng(group_count)
    group_index = rng.permutation([*range(group_count), 0, 0, 2, -1, -1])  # -1 marks an action in no group
    shares = make_share_matrix([np.flatnonzero(group_index == b) for b in range(group_count)], len(group_index))
    q = rng.dirichlet(np.ones(group_count))
    p = expand_to_actions(jnp.asarray(shares), jnp.asarray(q))
    np.testing.assert_allclose(p, shares @ q, rtol=1e-6)
    np.testing.assert_allclose(sum_over_groups(jnp.asarray(shares), p), q, rtol=1e-6)


class StepRate(ftrl.Rate):
    """β jumps when the entropy falls below `threshold`."""

    threshold: float = 0.5

    def init(self, data):
        return jnp.ones(())

    def beta(self, data, state, now):
        return jnp.where(state < self.threshold, 2.0, 20.0)

    def update(self, data, state, weights, cost):
        return weights.entropy


class RoundedShannon(ftrl.Shannon):
    def weights(self, lag):
        return super().weights(jnp.floor(lag))


class RoundedMixing(ftrl.Mixing):
    def plan(self, data, state, leader):
        return super().plan(data, state, leader._replace(beta=jnp.floor(leader.beta)))


class GreedyBOBWGlobal(pm.BOBWGlobal):
    def decide(self, data, state, now):
        decision = super().decide(data, state, now)
        return decision._replace(p=(decision.p + jnp.eye(3)[decision.p.argmax()]) / 2)


@pytest.mark.parametrize(
    "learner",
    [
        make_learner().replace(rate=StepRate()),
        make_learner().replace(regularizer=RoundedShannon()),
        make_learner().replace(explorer=ftrl.Capped(RoundedMixing())),
        GreedyBOBWGlobal(),
    ],
    ids=["new rate", "regularizer subclass", "wrapped explorer subclass", "learner subclass"],
)
def test_expected_regret_rejects_discontinuous_user_code(learner):
    with pytest.raises(ValueError, match="continuous = True"):
        jax.grad(lambda learner: pm.expected_regret(GAME, learner, ENVIRONMENT, 50, 16))(learner)


def test_declarations_survive_only_without_overrides_or_if_repeated():
    class Retuned(ftrl.Shannon):
        pass

    class Redeclared(RoundedShannon):
        continuous = True

    assert Retuned.continuous and Retuned.is_accurate_in_float32
    assert not RoundedShannon.continuous and not RoundedShannon.is_accurate_in_float32
    assert make_learner().replace(regularizer=Redeclared()).continuous
    assert pm.BOBW().continuous and pm.FeedExp3().continuous


def test_component_setup_reads_each_runs_own_field_value():
    class SetupRate(ftrl.Rate):
        eta: float = 0.5

        def setup(self, scaled):
            return np.float64(1 / self.eta)

        def beta(self, data, state, now):
            return data

    learner = make_learner().replace(rate=SetupRate(pm.per_run([0.5, 0.25, 0.125, 0.5])))
    result = pm.simulate(GAME, learner, ENVIRONMENT, 2, 4, record="beta", progress=False)
    assert result.beta[:, -1].tolist() == [2, 4, 8, 2]
