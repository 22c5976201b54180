from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from known_regret import HORIZON, StoppingLearner, compute_exact_derivative, compute_exact_regret
from matplotlib.figure import Figure

import pmjax as pm
from pmjax.gradients.estimates import Estimate
from pmjax.gradients.parameters import Problem

APPLE_TASTING = pm.games.apple_tasting()
STOCHASTIC = pm.Stochastic([0.4, 0.6])


def assert_accurate(estimate, exact, precision=0.1):
    assert (np.abs(estimate.value - exact) <= 3.5 * estimate.stderr + 1e-4 * np.abs(exact)).all(), (estimate, exact)
    assert np.max(estimate.stderr) <= precision * 1.3 * np.abs(exact).max()


def make_game(waste=1.0):
    return APPLE_TASTING.with_loss([[1, 0], [0, waste]])


def make_environment(rotten=0.4):
    return pm.Stochastic([rotten, 1 - rotten])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["score", "differences"])
def test_derivative_in_distribution_matches_closed_form(method):
    result = pm.sensitivity(
        APPLE_TASTING, StoppingLearner(), STOCHASTIC, HORIZON, wrt="distribution", method=method, precision=0.02
    )
    assert_accurate(result["distribution"], compute_exact_derivative("rotten") * np.array([0.6, -0.4]), 0.02)
    assert_accurate(result.regret, compute_exact_regret())
    assert result["distribution"].method == method


@pytest.mark.slow
def test_constructor_arguments_are_parameters_in_table_and_plot():
    result = pm.sensitivity(partial(make_game, waste=1.2), StoppingLearner(), make_environment, HORIZON)
    for name in "stop_probability", "rotten", "waste":
        assert_accurate(result[name], compute_exact_derivative(name, waste=1.2))
    table = result.to_frame()
    assert table.parameter.tolist() == ["stop_probability", "distribution", "distribution", "rotten", "waste"]
    assert (
        table.entry[2] == "good"
        and table.derivative[3] == result["rotten"].value
        and "distribution[good]" in repr(result)
    )
    panel = result.plot(Figure()).axes[1]
    assert [x.get_text() for x in panel.get_yticklabels()] == ["rotten", "good"]
    ends = np.array(panel.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(
        ends, result["distribution"].value[:, None] + np.outer(result["distribution"].stderr, [-1.96, 1.96])
    )


@pytest.mark.slow
@pytest.mark.parametrize("stop_probability", [0, 1e-9])
def test_unsampled_action_falls_back_to_one_sided_difference(stop_probability):
    result = pm.sensitivity(
        APPLE_TASTING, StoppingLearner(stop_probability), STOCHASTIC, HORIZON, wrt="stop_probability"
    )
    assert_accurate(result["stop_probability"], compute_exact_derivative("stop_probability", stop_probability=0))
    assert "from above" in result.notes[0]


@pytest.mark.slow
def test_unsampled_outcome_falls_back_to_differences():
    result = pm.sensitivity(APPLE_TASTING, StoppingLearner(), pm.Stochastic([0, 1]), HORIZON, wrt="distribution")
    assert_accurate(result["distribution"], [compute_exact_derivative("rotten", rotten=0), 0])
    with pytest.raises(ValueError, match="probability that is 0"):
        pm.sensitivity(
            APPLE_TASTING, StoppingLearner(), pm.Stochastic([0, 1]), HORIZON, wrt="distribution", method="score"
        )


class MarkovEnvironment(pm.Environment):
    """Outcome 0 is always followed by outcome 1. The real-valued state depends on outcomes that action 0 hides."""

    rotten: float = 0.4

    def init(self, data):
        return self.rotten

    def probabilities(self, data, state, turn):
        return jnp.stack([state, 1 - state])

    def update(self, data, state, played):
        return self.rotten * played.outcome


@pytest.mark.slow
def test_score_supports_environment_that_stores_outcomes():
    def compute_exact(rotten):
        """Uniform play loses 1/2 in each round. The comparator, action 0, loses 1 under outcome 0."""
        t = np.arange(1, 21)
        return 10 - (rotten * (1 - (-rotten) ** t) / (1 + rotten)).sum()

    result = pm.sensitivity(APPLE_TASTING, pm.Uniform(), MarkovEnvironment(), 20, method="score", precision=0.01)
    assert_accurate(result["rotten"], (compute_exact(0.4001) - compute_exact(0.3999)) / 2e-4, 0.01)


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        (pm.Corrupted([0.3, 0.7], 8, "spread", strict=False), "budget"),
        (pm.Switching([[0.2, 0.8], [0.6, 0.4]], [30, 20]), "distributions"),
    ],
    ids=["corrupted", "switching"],
)
@pytest.mark.slow
def test_score_matches_differences_for_discontinuous_learner(environment, name):
    score, differences = (
        pm.sensitivity(APPLE_TASTING, pm.CBP(), environment, 50, wrt=name, method=method, precision=0.03)[name]
        for method in ("score", "differences")
    )
    assert_accurate(score._replace(stderr=np.hypot(score.stderr, differences.stderr)), differences.value)


class ThresholdLearner(pm.Learner):
    until: float = 100.0

    def probabilities(self, data, state, now):
        return jnp.where(now.t < self.until, jnp.array([0.0, 1.0]), jnp.array([1.0, 0.0]))


@pytest.mark.slow
def test_compared_constant_falls_back_to_differences():
    result = pm.sensitivity(APPLE_TASTING, ThresholdLearner(), STOCHASTIC, 200)
    assert result["until"].method == "differences" and result["until"].value == pytest.approx(0.2, rel=1e-3)
    assert result["distribution"].value @ [1, -1] == pytest.approx(-200, abs=1)


@pytest.mark.slow
def test_differences_correct_leading_bias():
    """Uniform play loses 6 + 9 x³ in 60 rounds. Uncorrected, the largest step's derivative is 27.36."""
    environment = pm.Stochastic([0.4, 0.6])
    result = pm.sensitivity(lambda x=1.0: make_game(1 + x**3 / 2), pm.Uniform(), environment, 60, wrt="x", seconds=1e-9)
    assert result["x"].value == pytest.approx(27, rel=1e-4)


def test_uses_solver_detects_solver_based_learners():
    learners = pm.BOBW(), pm.BOBWLocal(), pm.BOBW(program="least_squares"), pm.BOBWGlobal(), pm.CBP()
    assert [Problem(APPLE_TASTING, x, STOCHASTIC, 10).uses_solver() for x in learners] == [
        True,
        True,
        False,
        False,
        False,
    ]


@pytest.mark.slow
def test_difference_step_preserves_geometry():
    """Uniform play loses T/3 for each unit of the query's cost, which is Pareto up to 1/2."""
    environment = pm.Stochastic([0.1, 0.9])
    result = pm.sensitivity(pm.games.matching_pennies(0.499), pm.Uniform(), environment, 60, wrt="cost")
    assert_accurate(result["cost"], 20)
    assert "from below" in result.notes[0] and "geometry changes" in result.notes[0]
    with pytest.raises(ValueError, match="However small the step, the game's geometry changes"):
        pm.sensitivity(pm.games.matching_pennies(0.5), pm.Uniform(), environment, 60, wrt="cost")
    by_cost = jax.grad(lambda cost: pm.expected_regret(pm.games.matching_pennies(cost), pm.Uniform(), environment, 60))
    assert by_cost(0.3) == pytest.approx(20, rel=1e-4)


@pytest.mark.slow
def test_sensitivity_is_deterministic_and_stops_at_deadline():
    def run_study(**options):
        return pm.sensitivity(APPLE_TASTING, StoppingLearner(), STOCHASTIC, HORIZON, wrt="distribution", **options)

    assert repr(run_study()) == repr(run_study()) != repr(run_study(seed=1))
    assert run_study(seconds=1e-9, precision=1e-6).runs == {"distribution": 1024}
    assert run_study(seeds=1024).regret.value == pytest.approx(
        pm.simulate(APPLE_TASTING, StoppingLearner(), STOCHASTIC, HORIZON, 1024).mean[-1]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 10, "precision": 0.1}, "one or the other"),
        ({"seeds": 1}, "at least 2"),
        ({"precision": 5}, "precision is 5"),
        ({"wrt": "stop_probabilty"}, "Did you mean 'stop_probability'"),
        ({"wrt": "stop_probability", "method": "score"}, "only to an environment's numeric fields"),
    ],
)
def test_sensitivity_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        pm.sensitivity(APPLE_TASTING, StoppingLearner(), STOCHASTIC, HORIZON, **options)


def test_standard_error_accounts_for_heavy_tails_and_bias():
    rng = np.random.default_rng(0)
    samples = rng.lognormal(0, 2, (256, 600)) - np.exp(2)
    estimate = Estimate.from_samples(samples, "mean")
    assert (np.abs(estimate.value) < 1.96 * samples.std(axis=0) / 16).mean() < 0.85
    assert 0.9 < (np.abs(estimate.value) < 1.96 * estimate.stderr).mean() < 0.99
    assert Estimate.from_samples(rng.normal(size=1024), "differences", 3).stderr == pytest.approx(3, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("table", [True, False])
def test_derivative_in_arm_means_matches_closed_form(table):
    """Uniform play has the regret T (mean - minimum)."""
    environment = pm.Bernoulli([0.2, 0.6])
    estimate = pm.sensitivity(pm.games.bandit(2, table), pm.Uniform(), environment, 100, 256, progress=False)["means"]
    assert np.all(np.abs(estimate.value - [-50, 50]) < 4 * estimate.stderr + 0.01) and estimate.stderr.max() < 5
