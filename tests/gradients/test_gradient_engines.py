"""`devices=` and `engine=` of `sensitivity` and the searches. The kernel engine is built for the host."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from known_regret import HORIZON, StoppingLearner, compute_exact_derivative

import pmjax as pm
from pmjax.engines.kernel.compilers import Nvrtc
from pmjax.engines.kernel.engine import KernelEngine
from pmjax.engines.kernel.source import generate_kernel
from pmjax.gradients import differences, methods, sampling
from pmjax.gradients.parameters import Problem
from pmjax.run.packing import SimulationRuns
from pmjax.util.progress import progress_bar

PRICING = pm.games.dynamic_pricing(3, cost=1.5)
BUYERS = pm.Stochastic([0.5, 0.3, 0.2])
APPLE_TASTING = pm.games.apple_tasting()
APPLES = pm.Stochastic([0.4, 0.6])
ENGINES = "kernel", "lanes"
ONE_WORKER = jax.devices("cpu")[:1]

ENTRY_POINTS = {
    "sensitivity": partial(pm.sensitivity, PRICING, pm.BOBWGlobal(), BUYERS, 50),
    "gradient": partial(pm.sensitivity, PRICING, pm.BOBWGlobal(), BUYERS, 50, method="gradient"),
    "tune": partial(pm.tune, PRICING, pm.BOBWGlobal(), [BUYERS, pm.Stochastic([0.1, 0.2, 0.7])], 50),
    "hardest_distribution": partial(pm.hardest_distribution, PRICING, pm.BOBWGlobal(), 50),
}


@pytest.fixture(autouse=True)
def disable_optimization(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-O0")


@pytest.fixture
def kernel_blocks(monkeypatch):
    """The program, the number of runs and the number of input rows of each block that the kernel engine creates."""
    blocks = []
    create_block = KernelEngine.create_block

    def record_block(self, program, inputs, runs, device, state, width, input_rows):
        blocks.append(SimpleNamespace(program=program, run_count=len(runs), row_count=len(set(input_rows))))
        return create_block(self, program, inputs, runs, device, state, width, input_rows)

    monkeypatch.setattr(KernelEngine, "create_block", record_block)
    return blocks


def assert_same_estimate(actual, expected):
    """The engines use the same random bits, so they differ by far less than the sampling error."""
    assert actual.method == expected.method
    assert np.all(np.abs(actual.value - expected.value) <= 0.05 * expected.stderr + 1e-4 * np.abs(expected.value))
    np.testing.assert_allclose(actual.stderr, expected.stderr, rtol=0.05, atol=1e-4)


def assert_engines_agree(*arguments, **options):
    kernel, lanes = (pm.sensitivity(*arguments, **options, engine=engine) for engine in ENGINES)
    assert kernel.runs == lanes.runs
    assert_same_estimate(kernel.regret, lanes.regret)
    for name, expected in lanes.derivatives.items():
        assert_same_estimate(kernel[name], expected)


@pytest.mark.slow
def test_score_and_differences_agree_with_lanes_and_share_one_kernel(kernel_blocks):
    arguments = PRICING, pm.BOBWGlobal(), BUYERS, 50, 256
    assert_engines_agree(*arguments, wrt="distribution", method="score")
    assert_engines_agree(*arguments, wrt=["distribution", "cost", "c2"], method="differences")
    assert len({block.program for block in kernel_blocks}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "environment", "name", "method"),
    [
        (APPLE_TASTING, pm.Corrupted([0.3, 0.7], 8, "spread", strict=False), "budget", "score"),
        (APPLE_TASTING, pm.Replay(np.random.default_rng(0).integers(2, size=(64, 30))), "c2", "differences"),
        (APPLE_TASTING, pm.Stochastic(pm.per_run(np.linspace([0.1, 0.9], [0.4, 0.6], 64))), "c2", "differences"),
    ],
    ids=["stateful", "script", "per_run"],
)
def test_sensitivity_agrees_with_lanes_in_other_environments(game, environment, name, method):
    assert_engines_agree(game, pm.BOBWGlobal(), environment, 30, 64, wrt=name, method=method)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kernel_count"), [("tune", 1), ("hardest_distribution", 2)])
def test_search_agrees_with_lanes(name, kernel_count, kernel_blocks):
    kernel, lanes = (ENTRY_POINTS[name](256, steps=3, engine=engine) for engine in ENGINES)
    np.testing.assert_allclose(kernel.path, lanes.path, rtol=1e-2)
    assert_same_estimate(kernel.gain, lanes.gain)
    assert len({block.program for block in kernel_blocks}) == kernel_count


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [1, 3])
def test_sampler_packs_requests_and_keeps_their_runs_apart(worker_count, kernel_blocks):
    size = sampling.make_batch_size(50, 256, 0, sampling.CPU_SCALE)
    games = [pm.games.dynamic_pricing(3, cost) for cost in (1.2, 1.5, 1.8)]
    run_ranges = range(100), range(0, 200, 4), range(30, 90)
    with progress_bar("", 0, False) as bar:
        sampler = sampling.BatchSampler(size, ONE_WORKER * worker_count, "kernel", bar)
        simulations = [sampler.make_simulation(Problem(game, pm.BOBWGlobal(), BUYERS, 50)) for game in games]
        results = sampler.run_requests(list(map(SimulationRuns, simulations, run_ranges, strict=True)))

    expected_blocks = {1: [(210, 3)], 3: [(70, 1), (70, 2), (70, 2)]}[worker_count]
    assert sorted((block.run_count, block.row_count) for block in kernel_blocks) == expected_blocks
    for game, runs, sums in zip(games, run_ranges, results, strict=True):
        expected = pm.simulate(game, pm.BOBWGlobal(), BUYERS, 50, 256).regret[list(runs), -1]
        assert np.isclose(sums["regret"][:, -1], expected, rtol=1e-4).mean() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("method", ["score", "differences"])
def test_runs_in_several_chunks_give_closed_form_derivative(method, monkeypatch):
    monkeypatch.setattr(sampling, "CPU_SCALE", sampling.ACCELERATOR_SCALE._replace(short_batch_runs=256))
    monkeypatch.setattr(methods, "_MAX_SCORE_CHUNK_RUNS", 512)
    monkeypatch.setattr(differences, "_MAX_CHUNK_RUNS", 1)
    options = {"wrt": "distribution", "method": method, "engine": "kernel"}
    result = pm.sensitivity(APPLE_TASTING, StoppingLearner(), APPLES, HORIZON, precision=0.009, **options)
    value, stderr, _ = result["distribution"]
    assert result.runs["distribution"] >= 6 * 256  # the second iteration exceeded one chunk
    assert np.all(np.abs(value - compute_exact_derivative("rotten") * np.array([0.6, -0.4])) < 3.5 * stderr)


def test_sampling_scale_follows_platform():
    scales = [sampling.get_sampling_scale([SimpleNamespace(platform=name)]) for name in ("cpu", "gpu")]
    assert [sampling.make_batch_size(10_000, None, 0, scale).seeds for scale in scales] == [256, 4096]
    assert [sampling.make_batch_size(10_000, 64, 0, scale).seeds for scale in scales] == [64, 64]


@pytest.mark.slow
def test_packed_solver_kernel_reads_each_game_and_compiles_with_nvrtc(kernel_blocks):
    """At five prices the whole warp executes the solver's loop, with the constants of the run that entered it."""
    size = sampling.make_batch_size(20, 4, 0, sampling.CPU_SCALE)
    buyers = pm.Stochastic([0.2, 0.3, 0.3, 0.1, 0.1])
    problems = [Problem(pm.games.dynamic_pricing(5, cost), pm.BOBW(), buyers, 20) for cost in (1.5, 1.9)]
    with progress_bar("", 0, False) as bar:
        sampler = sampling.BatchSampler(size, ONE_WORKER, "kernel", bar)
        requests = [SimulationRuns(sampler.make_simulation(problem), range(4)) for problem in problems]
        for request, packed in zip(requests, sampler.run_requests(requests), strict=True):
            (alone,) = sampler.run_requests([request._replace(runs=range(3, 4))])
            np.testing.assert_array_equal(packed["score_regret"][3:], alone["score_regret"])

    assert (kernel_blocks[0].run_count, kernel_blocks[0].row_count) == (8, 2)
    pytest.importorskip("cuda.bindings")
    source = generate_kernel(kernel_blocks[0].program).source
    assert Nvrtc("90", (*Nvrtc.options, "-Ofc=max")).compile(source).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("options", "message"),
    [({"engine": "kernal"}, "Did you mean 'kernel'"), ({"devices": "abacus"}, "devices is 'abacus'")],
)
def test_entry_point_rejects_unknown_engine_and_device(name, options, message):
    with pytest.raises(ValueError, match=message):
        ENTRY_POINTS[name](**options)


def test_gradient_method_rejects_kernel_engine():
    with pytest.raises(ValueError, match="method='gradient' needs reverse-mode differentiation"):
        ENTRY_POINTS["gradient"](engine="kernel")


def test_explicit_kernel_engine_reports_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(ValueError, match=r"needs a C\+\+ compiler"):
        ENTRY_POINTS["sensitivity"](wrt="distribution", engine="kernel")
