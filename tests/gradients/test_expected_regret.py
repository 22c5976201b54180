import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Algorithm2

import pmjax as pm

APPLE_TASTING = pm.games.apple_tasting()
STOCHASTIC = pm.Stochastic([0.3, 0.7])
ASYMMETRIC_GAME = pm.Game([[0.1, 1.3], [0.9, 0.0], [1.0, 1.1]], pm.games.label_efficient().feedback)


def enumerate_regret(game, plan, update, state, distributions):
    """Return the expected regret over all histories. `distributions(t, p)` is ν_t."""

    def enumerate_from(state, t, learner_loss, action_losses):
        p = plan(state)
        nu = distributions(t, p)
        if nu is None:
            return learner_loss - action_losses.min()
        loss = game.loss @ nu
        return sum(
            p[a] * nu[x] * enumerate_from(update(state, a, x), t + 1, learner_loss + loss[a], action_losses + loss)
            for a, x in np.ndindex(game.loss.shape)
        )

    return enumerate_from(state, 0, 0, 0)


def enumerate_bobw_global_regret(game, c1, c2, distributions):
    reference = Algorithm2(game, c1, c2)
    return enumerate_regret(
        game, lambda state: reference.plan(state)[1], reference.update, reference.start(), distributions
    )


def compute_differences(function, x, step=1e-4):
    x = np.asarray(x, float)
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + h) - function(x - h)) / (2 * step) for h in steps], x.shape)


def assert_unbiased(estimate, exact):
    assert (np.abs(estimate.value - exact) <= 4 * estimate.stderr + 2e-4).all(), (estimate, exact)
    assert np.max(estimate.stderr) < 0.1 * np.abs(exact).max()


@pytest.mark.slow
def test_gradient_in_every_parameter_matches_enumeration():
    def compute_exact(nu=(0.3, 0.7), c1=2, c2=0.5, budget=0.6, loss=ASYMMETRIC_GAME.loss):
        nu = np.divide(nu, np.sum(nu))
        rate = budget / (nu[1] * np.abs(loss[:, 0] - loss[:, 1]).max()) / 3
        mixed = nu + rate * (np.array([1, 0]) - nu)
        return enumerate_bobw_global_regret(
            ASYMMETRIC_GAME.with_loss(loss), c1, c2, lambda t, p: mixed if t < 3 else None
        )

    environment = pm.Corrupted([0.3, 0.7], 0.6, "spread", strict=False)
    learner = pm.BOBWGlobal(2, 0.5)
    starts = {"nu": [0.3, 0.7], "c1": 2, "c2": 0.5, "budget": 0.6, "loss": ASYMMETRIC_GAME.loss}
    names = {"distribution": "nu"} | {name: name for name in list(starts)[1:]}
    result = pm.sensitivity(ASYMMETRIC_GAME, learner, environment, 3, 200_000, wrt=list(names), method="gradient")
    assert_unbiased(result.regret, compute_exact())
    for name, argument in names.items():
        assert_unbiased(
            result[name],
            compute_differences(lambda x, argument=argument: compute_exact(**{argument: x}), starts[argument]),
        )

    def compute_regret(learner, environment, loss):
        return pm.expected_regret(ASYMMETRIC_GAME.with_loss(loss), learner, environment, 3, 200_000)

    by_learner, by_environment, by_loss = jax.jit(jax.grad(compute_regret, (0, 1, 2)))(
        learner, environment, ASYMMETRIC_GAME.loss
    )
    for name, actual in {"c2": by_learner.c2, "budget": by_environment.budget, "loss": by_loss}.items():
        np.testing.assert_allclose(actual, result[name].value, rtol=2e-3, atol=2e-4)


@pytest.mark.slow
def test_gradient_with_adaptive_adversary_matches_enumeration():
    def compute_exact(c2):
        return enumerate_bobw_global_regret(APPLE_TASTING, 4, c2, lambda t, p: p**3 / (p**3).sum() if t < 4 else None)

    environment = pm.Adaptive(lambda p, t: p**3 / (p**3).sum())
    result = pm.sensitivity(APPLE_TASTING, pm.BOBWGlobal(c2=0.5), environment, 4, 400_000, wrt="c2", method="gradient")
    assert_unbiased(result["c2"], compute_differences(compute_exact, 0.5))


@pytest.mark.slow
def test_gradient_of_solver_based_learner_matches_enumeration():
    game = pm.Game([[1, 0], [0, 0.6]], APPLE_TASTING.feedback)

    def compute_exact(min_beta):
        def solve_program(estimates):
            q = np.exp(-estimates / min_beta)
            return pm.solve_exo(game, q / q.sum(), 1 / min_beta, tolerance=1e-7)

        def update(estimates, a, x):
            solution = solve_program(estimates)
            return estimates + solution.estimator[a, game.signal[a, x]] / solution.p[a]

        return enumerate_regret(
            game,
            lambda y: solve_program(y).p,
            update,
            np.zeros(2),
            lambda t, p: STOCHASTIC.distribution if t < 3 else None,
        )

    result = pm.sensitivity(game, pm.BOBWLocal(B=4, tolerance=1e-3), STOCHASTIC, 3, 20_000, wrt="B", method="gradient")
    assert_unbiased(result["B"], compute_differences(compute_exact, 4, 0.02))


@pytest.mark.slow
def test_gradient_at_long_horizon_matches_finite_differences():
    learner = pm.BOBWGlobal(c2=2)

    def simulate_regrets(nu=0.3, c2=2.0, budget=30.0):
        environment = pm.Corrupted([nu, 1 - nu], budget, strict=False)
        return pm.simulate(APPLE_TASTING, learner.replace(c2=c2), environment, 1000, 8192, checkpoints=1).regret[:, 0]

    result = pm.sensitivity(
        APPLE_TASTING, learner, pm.Corrupted([0.3, 0.7], 30, strict=False), 1000, 8192, method="gradient"
    )
    direction = np.array([1, -1])
    actual = {
        "nu": (0.3, 0.01, result["distribution"].value @ direction, result["distribution"].stderr.sum()),
        "c2": (2.0, 0.1, *result["c2"][:2]),
        "budget": (30.0, 3, *result["budget"][:2]),
    }
    for name, (x, step, value, stderr) in actual.items():
        differences = (simulate_regrets(**{name: x + step}) - simulate_regrets(**{name: x - step})) / (2 * step)
        assert abs(value - differences.mean()) < 4 * np.hypot(stderr, differences.std() / 90)
        assert name == "budget" or stderr < 0.25 * abs(value)


@pytest.mark.slow
def test_expected_regret_is_consistent_under_jax_transformations():
    def compute_regret(c2, seed=3):
        return pm.expected_regret(APPLE_TASTING, pm.BOBWGlobal(c2=c2), STOCHASTIC, 50, 64, seed)

    values, gradients = jax.vmap(jax.value_and_grad(compute_regret))(jnp.array([0.5, 2.0]))
    np.testing.assert_allclose(jax.vmap(compute_regret)(np.array([0.5, 2.0])), values, rtol=1e-5)
    np.testing.assert_allclose(jax.jvp(compute_regret, (2.0,), (3.0,)), (values[1], 3 * gradients[1]), rtol=1e-4)
    np.testing.assert_allclose(jax.grad(jax.jit(compute_regret))(0.5, 3), gradients[0], rtol=1e-4)
    assert compute_regret(0.5) == pytest.approx(
        pm.simulate(APPLE_TASTING, pm.BOBWGlobal(c2=0.5), STOCHASTIC, 50, 64, 3).mean[-1], rel=1e-5
    )
    with pytest.raises(ValueError, match="first derivatives only"):
        jax.grad(jax.grad(compute_regret))(0.5)


@pytest.mark.slow
def test_expected_regret_is_homogeneous_in_losses():
    """Scaling and shifting keep the ties among the losses, so the derivative along them is exact."""
    value, gradient = jax.value_and_grad(
        lambda loss: pm.expected_regret(pm.Game(loss, APPLE_TASTING.feedback), pm.BOBWGlobal(), STOCHASTIC, 20, 64)
    )(APPLE_TASTING.loss)
    assert (gradient * APPLE_TASTING.loss).sum() == pytest.approx(float(value), rel=0.1)
    assert abs(gradient.sum()) < 1e-2


class ThresholdLearner(pm.Learner):
    until: float = 100.0

    def probabilities(self, data, state, now):
        return jnp.where(now.t < self.until, jnp.array([0.0, 1.0]), jnp.array([1.0, 0.0]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: pm.expected_regret(APPLE_TASTING, ThresholdLearner(x), STOCHASTIC, 5),
            "ThresholdLearner's choices jump as its until",
        ),
        (lambda x: pm.expected_regret(APPLE_TASTING, pm.Uniform(), pm.Corrupted([0.3, 0.7], x), 5), "strict=False"),
        (lambda x: pm.expected_regret(APPLE_TASTING, pm.BOBWGlobal(c2=x), pm.Adaptive(), 5), "temperature"),
        (lambda x: pm.expected_regret(APPLE_TASTING, pm.Uniform(), pm.Adaptive(temperature=x - 1), 5), "temperature"),
        (
            lambda x: pm.expected_regret(APPLE_TASTING, pm.BOBWGlobal(c2=x), pm.Adaptive(lambda p, t: p.round()), 5),
            "'round'",
        ),
        (lambda x: pm.expected_regret(APPLE_TASTING, pm.Uniform(), pm.Adaptive(lambda p, t: p * x), 5), "closes over"),
        (
            lambda x: pm.expected_regret(APPLE_TASTING, pm.Uniform(), pm.Stochastic([x, 1 - x]), 5),
            "probability that is 0",
        ),
        (lambda x: pm.simulate(APPLE_TASTING, pm.BOBWGlobal(c2=x), STOCHASTIC, 5).regret.sum(), "expected_regret"),
        (
            lambda x: pm.simulate(
                APPLE_TASTING.with_loss(x * APPLE_TASTING.loss), pm.Uniform(), STOCHASTIC, 5
            ).regret.sum(),
            "expected_regret",
        ),
        (lambda x: pm.solve_exo(APPLE_TASTING.with_loss(x * APPLE_TASTING.loss), [0.5, 0.5], 0.1).value, "traced game"),
    ],
)
def test_biased_gradient_raises_error(function, message):
    with pytest.raises(ValueError, match=message):
        jax.grad(function)(1.0)


class SwitchOnce(pm.Learner):
    """Switches permanently to action 1 with `probability`, in each of the first `rounds` rounds."""

    probability: float = 0.0
    rounds: int = pm.static(50)

    def init(self, data):
        return jnp.array(False)

    def probabilities(self, data, state, now):
        second = jnp.where(state, 1, self.probability * (now.t < self.rounds))
        return jnp.stack([1 - second, second])

    def update(self, data, state, seen):
        return seen.action == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "environment", "name"),
    [
        (SwitchOnce(0), STOCHASTIC, "probability"),
        (SwitchOnce(1e-9), STOCHASTIC, "probability"),
        (SwitchOnce(1), STOCHASTIC, "probability"),
        (SwitchOnce(1e-4, rounds=1), STOCHASTIC, "probability"),
        (SwitchOnce(0.1), pm.Stochastic([1e-12, 1]), "distribution"),
        (pm.Uniform(), pm.Corrupted([0.3, 0.7], 0, strict=False), "budget"),
    ],
    ids=repr,
)
def test_gradient_rejects_unsampled_event(learner, environment, name):
    with pytest.raises(ValueError, match=f"The {name} moves a probability that is 0, or too small"):
        pm.sensitivity(APPLE_TASTING, learner, environment, 50, 1024, wrt=name, method="gradient")


@pytest.mark.slow
def test_jitted_gradient_is_nan_only_for_unsampled_event():
    environment = pm.Stochastic([0.7, 0.3])
    t = np.arange(1, 51)
    actual = pm.sensitivity(
        APPLE_TASTING, SwitchOnce(0.01), environment, 50, 1024, wrt="probability", method="gradient"
    )["probability"]
    assert_unbiased(actual, -0.4 * (t * 0.99 ** (t - 1)).sum())
    compute_derivative = jax.jit(
        jax.grad(lambda probability: pm.expected_regret(APPLE_TASTING, SwitchOnce(probability), environment, 50, 1024))
    )
    assert np.isnan(compute_derivative(0.0)) and compute_derivative(0.01) == pytest.approx(actual.value, rel=1e-3)


@pytest.mark.slow
def test_gradient_in_per_run_field_has_entry_for_each_run():
    probabilities = np.repeat([0.01, 0.05], 512)

    def compute_regret(probabilities):
        return pm.expected_regret(
            APPLE_TASTING, SwitchOnce(pm.per_run(probabilities)), pm.Stochastic([0.7, 0.3]), 50, 1024
        )

    value, gradient = jax.value_and_grad(compute_regret)(probabilities)
    t = np.arange(1, 51)[:, None]
    assert value == pytest.approx(0.4 * ((1 - probabilities) ** t).sum(axis=0).mean(), rel=0.06)
    exact = -0.4 * (t * (1 - probabilities) ** (t - 1)).sum(axis=0) / 1024
    np.testing.assert_allclose(*(x.reshape(2, -1).sum(axis=1) for x in (gradient, exact)), rtol=0.3)


@pytest.mark.slow
def test_loss_gradient_is_invariant_to_offsets_and_dominated_actions():
    def compute_gradient(cost, offsets):
        game = pm.Game(np.array([[0.9, 0.1], [0, 1.3], [cost, cost]]) + offsets, [*APPLE_TASTING.feedback, ["-", "-"]])
        return pm.sensitivity(game, pm.BOBWGlobal(), STOCHASTIC, 20, 256, wrt="loss", method="gradient")["loss"].value

    np.testing.assert_allclose(compute_gradient(1e12, [1e9, 0]), compute_gradient(2, 0), atol=0.02)


@pytest.mark.slow
def test_sensitivity_names_component_fields_by_dotted_path():
    learner = pm.ftrl.Composed(pm.ftrl.Shannon(), pm.ftrl.MixingRate(c2=2), pm.ftrl.Mixing())
    actual = [
        pm.sensitivity(APPLE_TASTING, x, STOCHASTIC, 20, 64, wrt=name, method="differences")[name].value
        for x, name in ((learner, "rate.c2"), (pm.BOBWGlobal(c2=2), "c2"))
    ]
    assert actual[0] == actual[1] > 0


@pytest.mark.slow
def test_sensitivity_is_accurate_at_zero_probability():
    actual = pm.sensitivity(APPLE_TASTING, SwitchOnce(0), pm.Stochastic([0.7, 0.3]), 50, wrt="probability")[
        "probability"
    ]
    assert abs(actual.value + 510) < 3 * actual.stderr < 0.4 * 510


@pytest.mark.slow
def test_expected_regret_accepts_concrete_and_traced_keys():
    def compute_regret(seed):
        return pm.expected_regret(APPLE_TASTING, pm.Uniform(), STOCHASTIC, 5, 16, seed)

    keys = jax.random.split(jax.random.key(0), 3)
    expected = [compute_regret(key) for key in keys]
    assert len(set(map(float, expected))) > 1
    assert compute_regret(jax.random.key(5)) == compute_regret(5)
    np.testing.assert_allclose(jax.jit(jax.vmap(compute_regret))(keys), expected, rtol=1e-6)
    np.testing.assert_allclose(jax.vmap(compute_regret)(jax.random.key_data(keys)), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="one integer or one JAX key"):
        jax.jit(compute_regret)(keys)


class ForwardingLearner(pm.Learner):
    inner: pm.Learner

    def setup(self, game, horizon):
        return self.inner.setup(game, horizon)

    def init(self, data):
        return self.inner.init(data)

    def decide(self, data, state, now):
        return self.inner.decide(data, state, now)

    def update(self, data, state, observation):
        return self.inner.update(data, state, observation)


@pytest.mark.slow
def test_nested_learner_has_gradient_of_inner_learner():
    game = pm.Game([[1, 0], [0, 1], [100, 100]], [[0, 0], [0, 1], [0, 0]])
    compute_gradient = jax.grad(lambda learner: pm.expected_regret(game, learner, STOCHASTIC, 9, 16))
    expected = float(compute_gradient(pm.BOBWGlobal()).c2)
    assert expected != 0
    assert compute_gradient(ForwardingLearner(pm.BOBWGlobal())).inner.c2 == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match=r"choices jump as its inner\.until"):
        jax.grad(lambda x: pm.expected_regret(APPLE_TASTING, x, STOCHASTIC, 9))(ForwardingLearner(ThresholdLearner()))


class ScheduledLearner(pm.Learner):
    scale: float = 1.0

    def probabilities(self, data, state, now):
        rate = jnp.interp(now.t * 1.0, jnp.array([0.0, 5, 10]), jnp.array([1, 0.5, 0.1]))
        return jax.nn.softmax(jnp.array([self.scale * rate, 0]))


@pytest.mark.slow
def test_gradient_supports_high_level_primitives():
    """Action 1 has a gap of 0.4, and the learner has no state."""
    rates = np.interp(np.arange(10), [0, 5, 10], [1, 0.5, 0.1])
    expected = compute_differences(lambda scale: (0.4 / (1 + np.exp(scale * rates))).sum(), 1.0)
    result = pm.sensitivity(APPLE_TASTING, ScheduledLearner(), STOCHASTIC, 10, 64, wrt="scale", method="gradient")
    assert result["scale"].value == pytest.approx(expected, rel=1e-3)
