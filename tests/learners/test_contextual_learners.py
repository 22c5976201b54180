"""CBPside, RandCBPside and E2DPMSide."""

import jax.numpy as jnp
import numpy as np
import pytest
from confidence_cases import (
    HOPELESS_GAME,
    LABEL_EFFICIENT,
    REDUNDANT_GAME,
    ReferenceComparisons,
    map_over_rounds,
    run_recorded,
)
from scipy.special import softmax
from side_cases import ReferenceRegression, normalize_contexts, run_published_benchmark, update_regressions

import pmjax as pm
from pmjax.cli.arguments import parse_component
from pmjax.sweeps.factories import make_learner

LEARNER_CLASSES = pm.CBPside, pm.RandCBPside, pm.E2DPMSide
APPLES = pm.games.apple_tasting()
PRICING = pm.games.dynamic_pricing(3)


def make_log(game, horizon):
    """Return logistic outcomes, and contexts with an offset, a column that starts late and two outliers."""
    rng = np.random.default_rng(0)
    contexts = rng.normal(size=(horizon, 5))
    scores = 2 * contexts[:, :2] @ rng.normal(size=(2, game.n_outcomes))
    contexts[:, 1] += 1
    contexts[:20, 3] = 0
    contexts[50, 4] = 100
    contexts[0, 2] = -999
    return (scores + rng.gumbel(size=scores.shape)).argmax(axis=1), np.float32(contexts)


def run_reference_cbp_side(game, learner, outcomes, contexts, draw_radius):
    """Return the actions and the candidates. `draw_radius(t, index, U)` is the radius of an informative action."""
    reference = ReferenceComparisons(game)
    k = game.n_actions
    corrected = learner.form == "corrected"
    random = isinstance(learner, pm.RandCBPside)
    ridge = learner.ridge
    no_rounds = np.zeros(len(contexts), bool)
    features, outliers, resets = (
        normalize_contexts(contexts) if corrected else (np.float64(contexts), no_rounds, no_rounds)
    )
    start = ridge if corrected else 1 if random else 1 / ridge
    regressions = {
        a: ReferenceRegression(s, features.shape[1], start, corrected)
        for a, s in enumerate(reference.signals)
        if len(s) > 1
    }
    norm = (lambda v: np.ptp(v) / 2) if corrected else np.linalg.norm
    max_norms = np.array([max(norm(v.get(a, [0])) for v in reference.v.values()) for a in range(k)])
    actions = []
    candidate_masks = []
    for t, (outcome, x) in enumerate(zip(outcomes, features, strict=True)):
        action = t
        candidates = set(range(k))
        if t >= k:
            f = {}
            variance = np.zeros(k)
            w = np.zeros(k)
            for index, (a, regression) in enumerate(regressions.items()):
                f[a], variance[a] = regression.compute_forecast(x)
                m = len(f[a])
                z = draw_radius(t, index, np.sqrt((contexts.shape[1] + (4 if corrected else -4)) * np.log(t)))
                w[a] = (z + 1 if corrected else m * (z + m * ridge ** (0.5 if random else 1))) * np.sqrt(variance[a])
            deltas = np.array([sum(u @ f[a] for a, u in v.items()) for v in reference.v.values()])
            widths = np.array([sum(norm(u) * w[a] for a, u in v.items()) for v in reference.v.values()])
            signs = np.sign(deltas) * (np.abs(deltas) >= learner.width * widths)
            rare = variance * (max_norms**2 * t**2 * learner.alpha * np.log(t)) ** (1 / 3) > 1
            candidates, _ = reference.find_candidates(signs, rare)
            worse = [pair[0] if delta > 0 else pair[1] for pair, delta in zip(reference.pairs, deltas, strict=True)]
            unbeaten = set(reference.analysis.pareto) - set(worse)
            action = max(sorted(candidates), key=lambda a: (round(max_norms[a] * w[a], 9), corrected and a in unbeaten))
        update_regressions(regressions, action, x, outcome, outliers[t], resets[t])
        actions.append(action)
        candidate_masks.append([a in candidates for a in range(k)])
    return actions, candidate_masks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "learner"),
    [
        (LABEL_EFFICIENT, pm.CBPside(width=0.3)),
        (PRICING, pm.RandCBPside(width=0.5, sigma=3, epsilon=0.05, ridge=0.2)),
        (PRICING, pm.CBPside.heuillet(width=0.2)),
        (REDUNDANT_GAME, pm.RandCBPside.heuillet(width=1)),
    ],
    ids=repr,
)
def test_cbp_side_matches_reference_implementation(game, learner):
    outcomes, contexts = make_log(game, 400)
    draws = np.asarray(map_over_rounds(lambda now: now.uniform((int(game.signal.any(axis=1).sum()),), stream=0), 400))

    def draw_radius(t, index, max_radius):
        if not isinstance(learner, pm.RandCBPside):
            return max_radius
        points = np.linspace(0, max_radius, learner.points)
        probabilities = (1 - learner.epsilon) * softmax(-(points[:-1] ** 2) / (2 * learner.sigma**2))
        return points[np.searchsorted(np.cumsum(probabilities), 1 - draws[t, index])]

    result, actions = run_recorded(game, learner, outcomes, ["candidates"], contexts)
    expected, candidates = run_reference_cbp_side(game, learner, outcomes, contexts, draw_radius)
    assert actions.tolist() == expected
    assert result.candidates[0].tolist() == candidates
    assert len({tuple(row) for row in candidates[200:]}) > 2


@pytest.mark.slow
@pytest.mark.parametrize("game", [PRICING, REDUNDANT_GAME], ids=["global", "local"])
def test_e2d_matches_reference_implementation(game):
    outcomes, contexts = make_log(game, 300)
    result, actions = run_recorded(game, pm.E2DPMSide(), outcomes, contexts=contexts)
    reference = ReferenceComparisons(game)
    k = game.n_actions
    flat = np.full(game.n_outcomes, 1 / game.n_outcomes)
    analysis = reference.analysis
    centring = np.eye(game.n_outcomes) - flat
    regressions = {a: ReferenceRegression(s, 6, 0.05, True) for a, s in enumerate(reference.signals) if len(s) > 1}
    features, outliers, resets = normalize_contexts(contexts)
    for t, (x, action, p) in enumerate(zip(features, actions, result.p[0], strict=True)):
        rows = [np.sqrt(1e-3) * np.eye(len(flat))]
        targets = [0 * flat]
        for regression in regressions.values():
            f, variance = regression.compute_forecast(x)
            rows.append(regression.signals @ centring / np.sqrt(variance))
            targets.append((f - regression.signals @ flat) / np.sqrt(variance))
        losses = reference.loss @ (flat + np.linalg.lstsq(np.vstack(rows), np.concatenate(targets))[0])
        best = min(analysis.pareto, key=lambda a: round(losses[a], 9))
        s = (t + 1) / 6
        if analysis.game_class == "local":
            near = ~np.isin(np.arange(k), analysis.dominated)
            expected = near / (near.sum() + 4 * np.sqrt(k * s) * np.clip(losses - losses[best], 0, 1))
        else:
            expected = np.full(k, min(1, 0.4 * np.cbrt(k / s)) / k)
        expected[best] += 1 - expected.sum()
        np.testing.assert_allclose(p, expected, atol=1e-5, err_msg=f"round {t}")
        update_regressions(regressions, action, x, outcomes[t], outliers[t], resets[t])


@pytest.mark.slow
def test_cbp_side_reproduces_the_published_figures():
    regret = run_published_benchmark(APPLES, pm.CBPside.heuillet())
    assert f"{regret.mean():.3f} {regret.std(ddof=1):.3f}" == "6109.521 86.325"
    assert regret[:4].tolist() == [6110, 6077, 6157, 6215]


@pytest.mark.slow
@pytest.mark.parametrize(("game", "mean", "sd"), [(APPLES, 1016.312, 82.151), (LABEL_EFFICIENT, 2026.604, 70.161)])
def test_rand_cbp_side_agrees_with_the_published_figures(game, mean, sd):
    regret = run_published_benchmark(game, pm.RandCBPside.heuillet())
    assert abs(regret.mean() - mean) < 2.5 * sd * np.sqrt(2 / 96)
    assert regret.std(ddof=1) == pytest.approx(sd, rel=0.25)


@pytest.mark.slow
def test_cbp_side_has_no_outlying_run_on_clean_contexts():
    """A column whose first values are close is rescaled later, and its earlier large features must not bias the fit."""
    regret = run_published_benchmark(APPLES, pm.CBPside())
    assert regret.max() < 1.3 * np.median(regret)


class ScheduledEnvironment(pm.Environment):
    """Replays a context and an outcome distribution for each round."""

    contexts: object
    distributions: object
    n_features = 4

    def context(self, data, state, now, cue):
        return self.contexts[now.t]

    def probabilities(self, data, state, turn):
        return self.distributions[turn.now.t]


@pytest.mark.slow
@pytest.mark.parametrize("cls", LEARNER_CLASSES)
def test_contextual_learner_handles_unprepared_contexts(cls):
    rng = np.random.default_rng(0)
    horizon = 8000
    z = np.round(rng.normal(size=(horizon, 4)) * 256) / 256
    distributions = softmax(2 * z[:, :2] @ rng.normal(size=(2, 3)) + [0.5, 0, 0], axis=1)
    useful = z[:, :2]
    losses = distributions[horizon // 2 :] @ PRICING.loss.T
    context_free_regret = losses.sum(axis=0).min() - losses.min(axis=1).sum()

    def compute_late_regret(contexts):
        environment = ScheduledEnvironment(contexts, distributions)
        result = pm.simulate(PRICING, cls(), environment, horizon, 8, checkpoints=[horizon // 2], progress=False)
        return np.diff(result.mean)[0]

    def replace_entries(rows, values):
        contexts = z.copy()
        contexts[rows] = values
        return contexts

    reference = compute_late_regret(z)
    assert reference < 0.5 * context_free_regret
    assert compute_late_regret(z * 2.0 ** np.array([-100, 100, -10, 13]) + [0, 0, 1, -1e6]) == pytest.approx(
        reference, rel=0.02
    )
    tiny = replace_entries(slice(5), 1e-20 * z[:5])
    for contexts in (
        np.c_[useful, np.zeros(horizon), np.full(horizon, 1e4)],
        1e4 * np.c_[useful, useful],
        np.c_[useful, useful @ rng.normal(size=(2, 2))] + 100,
        np.c_[useful, np.exp(4 * z[:, 2:])],
        replace_entries(slice(100), 0),
        *(replace_entries((t, 0), 3e38) for t in (0, 2, 5, 300)),
        tiny,
        tiny[:, [0, 1, 0, 1]],
    ):
        assert compute_late_regret(contexts) < 1.3 * reference
    assert compute_late_regret(0 * z) < 1.2 * context_free_regret


@pytest.mark.slow
def test_cbp_side_regret_is_sublinear_over_a_million_rounds():
    shares = np.random.default_rng(0).dirichlet([0.5] * 3, 5000)
    contexts = 1e4 * np.c_[shares, 3 * shares[:, 0]] + 5
    environment = pm.Contextual(
        link=lambda x: jnp.array([0.9, 0.1]) + jnp.array([-8e-5, 8e-5]) * x[0], contexts=contexts
    )
    regret = pm.simulate(APPLES, pm.CBPside(), environment, 10**6, 1, checkpoints=[10**4, 10**5], progress=False).mean
    assert regret[2] - regret[1] < regret[1] < 300


@pytest.mark.slow
def test_cbp_side_agent_matches_run_0_in_redundant_game(tmp_path):
    outcomes, contexts = make_log(REDUNDANT_GAME, 60)
    result = pm.simulate(REDUNDANT_GAME, pm.CBPside(), pm.Replay(outcomes, contexts[:, 0]), 60, 1, progress=False)
    agent = pm.Agent(REDUNDANT_GAME, pm.CBPside())
    actions = []
    for t, (outcome, x) in enumerate(zip(outcomes, contexts[:, :1], strict=True)):
        actions.append(agent.act(x))
        if t == 30:
            agent.save(tmp_path / "agent")
            agent = pm.Agent.load(tmp_path / "agent")
        agent.observe(REDUNDANT_GAME.feedback[actions[-1]][outcome])
    assert np.bincount(actions, minlength=6).tolist() == result.action_counts[0].tolist()


@pytest.mark.parametrize("cls", LEARNER_CLASSES)
def test_contextual_learner_rejects_unsupported_inputs(cls):
    with pytest.raises(ValueError, match=f"{cls.__name__} needs a globally observable game"):
        pm.simulate(HOPELESS_GAME, cls(), pm.Contextual([1.0]), 10)
    with pytest.raises(ValueError, match=f"{cls.__name__} cannot play without contexts"):
        pm.simulate(APPLES, cls(), pm.Stochastic([0.5, 0.5]), 10)
    with pytest.raises(ValueError, match=f"too large for {cls.__name__}.*features.*the limit is 1,048,576"):
        pm.simulate(PRICING, cls(), pm.Contextual(np.ones((3, 1000))), 10)


def test_heuillet_form_is_a_field_and_requires_four_features():
    assert make_learner(*parse_component("rand_cbp_side:form=heuillet")) == pm.RandCBPside.heuillet()
    assert [cls.get_snake_case_name() for cls in LEARNER_CLASSES] == ["cbp_side", "rand_cbp_side", "e2d_pm_side"]
    with pytest.raises(ValueError, match=r"CBPside.heuillet\(\) needs at least 4 features.*has 3"):
        pm.simulate(APPLES, pm.CBPside.heuillet(), pm.Contextual(np.ones(3)), 10)
