"""The rates of regularisers that are derived from a potential, beside the closed form of the Tsallis entropy."""

import time

import jax.numpy as jnp
from markdown_table import print_row, print_table

import pmjax as pm
from benchmarks.cases import DYNAMIC_PRICING, EASY_PRICING, STOCHASTIC
from pmjax import ftrl


class AnyTsallis(ftrl.SeparableRegularizer):
    order: float = 0.5

    is_builtin = True  # so that a timed call does not trace it again

    def compute_potential(self, q):
        return -(q**self.order) / self.order


class BarrierHybrid(ftrl.SeparableRegularizer):
    weight: float = 0.125

    is_builtin = True

    def compute_potential(self, q):
        return q * jnp.log(q) - self.weight * jnp.log(q)


def measure_rate(game, learner, horizon, seeds):
    """Return the rounds in a CPU-second, after a call that compiles."""
    pm.simulate(game, learner, STOCHASTIC, 1, seeds, checkpoints=1, progress=False)
    start_time = time.process_time()
    pm.simulate(game, learner, STOCHASTIC, horizon, seeds, checkpoints=1, progress=False)
    return horizon * seeds / (time.process_time() - start_time)


def benchmark_regularizers():
    cases = {
        "Mixing": (DYNAMIC_PRICING, ftrl.MixingRate(), ftrl.Mixing(), 512),
        "LeastSquares": (EASY_PRICING, ftrl.MatchingRate(), ftrl.LeastSquares(), 512),
        "Optimizing": (EASY_PRICING, ftrl.MatchingRate(), ftrl.Optimizing(per_entropy=True), 256),
    }
    rows = []
    for explorer_name, (game, rate, explorer, seeds) in cases.items():
        regularizers = ftrl.Tsallis(), ftrl.LogBarrier(), AnyTsallis(), BarrierHybrid()
        rates = [measure_rate(game, ftrl.Composed(item, rate, explorer), 10_000, seeds) for item in regularizers]
        rows.append([explorer_name, rates[0], *(derived_rate / rates[0] for derived_rate in rates[1:])])
        print_row(rows[-1])
    header = "explorer", "Tsallis, rounds a second", "log-barrier", "derived Tsallis", "Shannon + barrier"
    print_table("Derived regularisers on 5×5 pricing, as fractions of the rate of Tsallis", header, rows)
