import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.random import threefry_2x32
from scipy import stats

import pmjax as pm
from pmjax.core.randomness import Now, make_key, sample_categorical, threefry


def test_threefry_matches_jax():
    key = make_key(3)
    counters = np.random.default_rng(0).integers(2**32, size=(2, 50), dtype=np.uint32)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(threefry(tuple(key), tuple(jnp.asarray(counters))), threefry_2x32(key, counters))


def test_seed_key_distinguishes_large_seeds():
    assert len({tuple(make_key(seed)) for seed in (5, 2**32 + 5, 2**63 + 5)}) == 3


@pytest.mark.parametrize(
    "p", [[0.5, 2e-8, 0.0, 0.5], [1.0, 3e-8, 0.0], [0.0, 0.3, 0.7004], [0.01] * 100, [0, 0.0008] * 1250]
)
def test_sample_maps_proportional_fraction_of_bits_to_each_index(p):
    """The index is monotone in the bits, so bisection counts exactly how many bit patterns give each index."""
    draw = jax.jit(jax.vmap(lambda bits: sample_categorical(bits, jnp.float32(p))[0]))
    low = np.zeros(len(p), np.int64)
    high = np.full(len(p), 2**32)
    while (low < high).any():
        middle = (low + high) // 2
        above = np.asarray(draw(np.minimum(middle, 2**32 - 1).astype(np.uint32))) > np.arange(len(p))
        low = np.where(above, low, np.minimum(middle + 1, high))
        high = np.where(above, middle, high)
    frequencies = np.diff(low, prepend=0) / 2**32
    np.testing.assert_allclose(frequencies, np.divide(p, np.sum(p)), rtol=3e-7, atol=1e-9)
    assert not frequencies[np.equal(p, 0)].any()


@pytest.mark.parametrize("p", [[0.5, np.nan], [0.5, 0.4], [1.5, -0.5], [np.inf, 0], [1, 1, 1], [0, 0]])
def test_sample_flags_invalid_distribution(p):
    assert not sample_categorical(jnp.uint32(1), jnp.float32(p))[1]


@pytest.mark.slow
def test_now_draws_are_independent_across_streams():
    def draw_numbers(run):
        now = Now(jnp.int32(7), run, jnp.asarray(make_key(0)))
        uniform = jnp.concatenate(
            [now.uniform((3,)), now.uniform((1,), stream=1), jnp.stack(now.random_bits()) / 2.0**32]
        )
        return uniform, now.normal()

    with jax.enable_x64(True):
        uniform, normal = map(np.asarray, jax.vmap(draw_numbers)(jnp.arange(20_000)))
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-3
    assert stats.kstest(normal, "norm").pvalue > 1e-3
    assert np.abs(np.corrcoef(uniform.T) - np.eye(6)).max() < 0.03


draw_under_jit = jax.jit(Now.uniform)


class DrawingLearner(pm.Learner):
    """Draws without a stream in every kind of control flow, and in `update`."""

    scale: float = 1.0

    def init(self, data):
        return jnp.zeros(())

    def decide(self, data, state, now):
        draws = [
            now.uniform(),
            now._replace(context=None).uniform(),
            jax.scipy.stats.norm.cdf(now.normal()),
            *lax.scan(lambda carry, _: (carry, now.uniform()), None, length=2)[1],
            lax.cond(now.run % 2 == 0, Now.uniform, Now.uniform, now),
            draw_under_jit(now),
            draw_under_jit(now),
            now.uniform(stream=1),
        ]
        report = {"draws": jnp.stack(draws), "stream_0": now.uniform(stream=0)}
        return pm.Decision(jax.nn.softmax(self.scale * jnp.array([1 + draws[5], 0])), state, report)

    def update(self, data, state, observation):
        return observation.now.uniform()

    def totals(self, data, state):
        return {"update_draw": state}


class DrawingEnvironment(pm.Environment):
    n_features = 1

    def context(self, data, state, now, cue):
        return now.uniform((1,))

    def init(self, data):
        return jnp.zeros(3)

    def respond(self, data, state, turn):
        draws = jnp.array([turn.now.context[0], turn.now.uniform(), turn.now.uniform()])
        return draws, turn.draw(jnp.array([0.5, 0.5]))

    def totals(self, data, state):
        return {"environment_draws": state}


@pytest.mark.slow
def test_draws_without_stream_are_independent_and_repeatable():
    arguments = pm.games.apple_tasting(), DrawingLearner(), DrawingEnvironment(), 1, 4096
    result, repeated = (pm.simulate(*arguments, record=["draws", "stream_0"]) for _ in range(2))
    draws = np.column_stack([result.draws[:, 0], result.update_draw, result.environment_draws])
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 1e-3
    assert np.abs(np.corrcoef(draws.T) - np.eye(13)).max() < 0.07
    np.testing.assert_array_equal(result.draws, repeated.draws)
    np.testing.assert_array_equal(result.draws[..., 0], result.stream_0)


@pytest.mark.slow
def test_draws_without_stream_are_differentiable_inside_cond():
    def compute_regret(scale):
        return pm.expected_regret(pm.games.apple_tasting(), DrawingLearner(scale), pm.Stochastic([0, 1]), 1, 4096)

    # Action 1 has regret 1. At scale 0, its probability has derivative -E[1 + U]/4.
    assert jax.grad(compute_regret)(0.0) == pytest.approx(-1.5 / 4, abs=0.04)
