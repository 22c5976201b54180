"""Whole simulations on the kernel engine, compared with the lanes engine."""

import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engines.kernel.fake_gpu import DEVICE_ID, FAKE_CUPY, FakeDevice, make_fake_gpu
from engines.kernel.function_programs import HOST, load_without_validation
from learner_fixtures import RoundRobinLearner, make_learner_case

import pmjax as pm
from pmjax.engines import choice
from pmjax.engines.kernel import backends, engine, source
from pmjax.engines.kernel.compilers import HostCompiler, Nvrtc
from pmjax.engines.kernel.source import Kernel, generate_kernel
from pmjax.engines.kernel.validation import KernelValidation, find_agreeing_runs
from pmjax.engines.lanes.engine import LanesEngine
from pmjax.environments import ENVIRONMENTS
from pmjax.learners import LEARNERS
from pmjax.run.kernel_source import kernel_source
from pmjax.run.problem import SimulationSize
from pmjax.run.simulation import RunBatch, Simulation

CPU = jax.devices("cpu")[0]
PRICING = pm.games.easy_pricing()
PRICING_ENVIRONMENT = pm.Stochastic([0.2, 0.3, 0.3, 0.1, 0.1])
APPLES = pm.games.apple_tasting()
APPLES_ENVIRONMENT = pm.Stochastic([0.4, 0.6])
RNG = np.random.default_rng(0)
ROUNDING_SENSITIVE_LEARNERS = "tspm", "tsallis_inf"  # see test_learner_magnifies_rounding_only_if_listed
ENVIRONMENTS_UNDER_TEST = [
    pm.Stochastic(pm.per_run(RNG.dirichlet([1, 1], 16))),
    pm.Corrupted([0.4, 0.6], budget=20, attack="spread"),
    pm.Switching([[0.2, 0.8], [0.8, 0.2]], lengths=3, growth=2),
    pm.Replay(RNG.integers(2, size=(16, 200))),
    pm.Adaptive(temperature=0.1),
    pm.Delayed([0.4, 0.6], delay=7),
]


def simulate(game, learner, environment, engine="kernel", horizon=200, seeds=16, **options):
    return pm.simulate(game, learner, environment, horizon, seeds, engine=engine, progress=False, **options)


def find_same_runs(actual, expected):
    """Return bool [runs]: whether a run has equal action counts, and equal records up to rounding."""
    arrays = [[result.regret, *result.recorded.values()] for result in (actual, expected)]
    return (actual.action_counts == expected.action_counts).all(axis=1) & find_agreeing_runs(*arrays)


def assert_same_runs(game, learner, environment, max_diverged_fraction=0.0, **options):
    actual, expected = (simulate(game, learner, environment, engine, **options) for engine in ("kernel", "lanes"))
    assert (actual.engine, expected.engine, list(actual.totals)) == ("kernel", "lanes", list(expected.totals))
    assert np.isfinite(expected.regret).all()
    is_same = find_same_runs(actual, expected)
    assert (~is_same).mean() <= max_diverged_fraction
    np.testing.assert_allclose(actual.regret[is_same], expected.regret[is_same], rtol=1e-3, atol=1e-4)
    for name, totals in expected.totals.items():
        medians = np.median(actual.totals[name], 0), np.median(totals, 0)
        np.testing.assert_allclose(*medians, rtol=0.05, atol=1e-6, err_msg=name)


def make_simulation(*arguments, horizon=200, seeds=16):
    return Simulation(*arguments, SimulationSize(horizon, seeds, 0), engine="kernel")


def make_batch(simulation, run_count):
    runs = np.arange(run_count, dtype=np.int32)
    return RunBatch(simulation, runs, simulation.allocate_results(runs))


def make_block(backend, kernel, simulation, run_count, state=None):
    inputs = [
        x[:run_count] if varies else x for x, varies in zip(simulation.inputs, simulation.is_per_run, strict=True)
    ]
    return engine.KernelBlock(kernel, backend, inputs, np.arange(run_count, dtype=np.int32), CPU, state)


def clear_kernel_cache():
    """Clear the in-memory cache of loaded kernels, as if in a new process."""
    engine._LAUNCHERS.clear()


@pytest.fixture
def compiled_sources(monkeypatch, tmp_path):
    """The list of the sources that the test compiles, starting from an empty cache."""
    sources = []
    original_compile = HostCompiler.compile

    def record_and_compile(self, text):
        sources.append(text)
        return original_compile(self, text)

    monkeypatch.setattr(HostCompiler, "compile", record_and_compile)
    monkeypatch.setenv("PMJAX_CACHE", str(tmp_path))
    clear_kernel_cache()
    return sources


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_kernel_agrees_with_lanes_for_every_learner(name):
    max_diverged_fraction = 0.15 if name in ROUNDING_SENSITIVE_LEARNERS else 0
    assert_same_runs(*make_learner_case(LEARNERS[name]), max_diverged_fraction, horizon=50 if name == "tspm" else 200)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ROUNDING_SENSITIVE_LEARNERS, "bobw_global"])
def test_learner_magnifies_rounding_only_if_listed(name):
    """On the lanes engine alone, a change of one float32 ulp in the inputs makes most runs diverge by round 1,000."""
    simulation = make_simulation(*make_learner_case(LEARNERS[name]))

    def compute_regret(scale):
        inputs = [np.asarray(x * scale, x.dtype) if x.dtype.kind == "f" else x for x in simulation.inputs]
        block = LanesEngine().create_block(simulation.traced.program, inputs, np.arange(16, dtype=np.int32), CPU)
        return block.advance(np.array([0, 1000]), [])

    agreeing_fraction = find_agreeing_runs(compute_regret(1 + 2**-23), compute_regret(1)).mean()
    assert agreeing_fraction < 0.5 if name in ROUNDING_SENSITIVE_LEARNERS else agreeing_fraction == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "learner"),
    [
        (pm.games.bandit(60), pm.BOBW()),
        (pm.games.bandit(60), pm.TsallisINF()),
        (pm.games.feedback_graph(np.tri(13, dtype=bool)[::-1]), pm.BOBW()),
    ],
    ids=["bobw", "tsallis_inf", "graph"],
)
def test_kernel_agrees_with_lanes_on_many_arms(game, learner):
    assert_same_runs(game, learner, pm.Bernoulli(np.linspace(0.1, 0.9, game.n_actions)), horizon=100)


@pytest.mark.parametrize("name", LEARNERS)
def test_kernel_source_supports_every_learner(name):
    assert "KERNEL play(" in kernel_source(*make_learner_case(LEARNERS[name]))


@pytest.mark.slow
@pytest.mark.parametrize("environment", ENVIRONMENTS_UNDER_TEST, ids=lambda environment: type(environment).__name__)
def test_kernel_agrees_with_lanes_for_every_environment_with_records_and_per_run_constants(environment):
    learner = pm.BOBWGlobal(c2=pm.per_run(np.linspace(0.1, 1, 16)))
    assert_same_runs(APPLES, learner, environment, record=["p", "beta", "realized_regret"])


def test_kernel_tests_cover_every_environment_class():
    tested_classes = {pm.Bernoulli, pm.Linear, pm.Contextual, *map(type, ENVIRONMENTS_UNDER_TEST)}
    assert tested_classes == set(ENVIRONMENTS.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "environment"),
    [
        (pm.games.bandit(13), pm.Corrupted(pm.Bernoulli(np.linspace(0.1, 0.9, 13)), 20, "spread")),
        (pm.games.linear_bandit(), pm.Replay(RNG.normal(size=(16, 200, 2)), RNG.integers(3, size=(200, 2)))),
        (pm.games.dueling_bandit(3, table=False), pm.Contextual(RNG.normal(size=(3, 2)), contexts=np.eye(2))),
        (pm.games.linear_bandit(np.eye(3), "bernoulli"), pm.Linear([0.1, 0.5, 0.7])),
    ],
    ids=["arms", "replayed", "contextual", "linear"],
)
def test_kernel_agrees_with_lanes_on_vector_outcomes_and_contexts(game, environment):
    assert_same_runs(game, RoundRobinLearner(), environment, record=["realized_regret", "clean_regret"])


@pytest.mark.slow
def test_large_game_uses_warp_scope():
    game = pm.Game(RNG.random((256, 3)), np.tile(np.arange(3), (256, 1)))
    environment = pm.Stochastic([0.2, 0.3, 0.5])
    assert kernel_source(game, pm.BOBWGlobal(), environment).startswith("// Generated by pmjax, with one warp")
    assert_same_runs(game, pm.BOBWGlobal(), environment, horizon=50)


@pytest.mark.slow
def test_large_solver_has_short_source_and_scratch_in_global_memory():
    def generate_solver_kernel(price_count):
        environment = pm.Stochastic(np.full(price_count, 1 / price_count))
        simulation = make_simulation(pm.games.easy_pricing(price_count), pm.BOBW(program="full"), environment)
        return generate_kernel(simulation.traced.program)

    small = generate_solver_kernel(5)
    large = generate_solver_kernel(24)
    assert (small.scope, small.global_scratch_bytes, large.scope) == ("Thread", 0, "Warp")
    assert large.global_scratch_bytes > source.MAX_SHARED_MEMORY_BYTES
    assert len(large.source) < 1.5 * len(small.source)


def test_kernel_reports_failed_run_as_nan():
    class FailingLearner(pm.Learner):
        def probabilities(self, data, state, now):
            return jnp.array([0.5, 0.5]) + 0 * jnp.where((now.run == 2) & (now.t == 5), jnp.inf, 1)

    with pytest.warns(RuntimeWarning):
        result = simulate(APPLES, FailingLearner(), APPLES_ENVIRONMENT, seeds=4, checkpoints=[5, 6])
    assert np.argwhere(np.isnan(result.regret)).tolist() == [[2, 1], [2, 2]]


def test_kernel_results_are_independent_of_calls_blocks_and_checkpoints():
    arguments = APPLES, pm.BOBWGlobal(), pm.Replay(RNG.integers(2, size=(16, 3000)))
    coarse = simulate(*arguments, horizon=3000, checkpoints=1, devices=[CPU] * 2)
    fine = simulate(*arguments, horizon=3000, checkpoints=range(1, 3001), devices=[CPU] * 5)
    np.testing.assert_array_equal(coarse.regret[:, -1], fine.regret[:, -1])


@pytest.mark.slow
def test_kernel_block_resumed_from_saved_state_equals_sweep(tmp_path):
    interrupted = make_batch(make_simulation(APPLES, pm.BOBWGlobal(), APPLES_ENVIRONMENT), 16)
    interrupted.advance(CPU)
    assert 0 < interrupted.t < 200
    saved_state = [array.copy() for array in interrupted.get_state()]
    resumed = RunBatch(interrupted.simulation, interrupted.runs, interrupted.arrays, interrupted.t, saved_state)
    list(resumed.execute_rounds(CPU))
    experiment = {"game": APPLES, "learners": ["bobw_global"], "environments": APPLES_ENVIRONMENT}
    study = {"horizon": 200, "seeds": 16, "engine": "kernel", "experiment": [experiment]}
    results = pm.sweep(study, tmp_path, progress=False)
    np.testing.assert_array_equal(results.regret.squeeze("case"), resumed.arrays["regret"])


def test_new_numeric_arguments_compile_no_kernel(compiled_sources):
    simulate(APPLES, pm.BOBWGlobal(), APPLES_ENVIRONMENT)
    for c2, nu in (1.0, [0, 1]), (0.2, [0.9, 0.1]):
        simulate(APPLES, pm.BOBWGlobal(c2=c2), pm.Stochastic(nu), horizon=77, seeds=5, seed=3, checkpoints=4)
    assert compiled_sources == [kernel_source(APPLES, pm.BOBWGlobal(), APPLES_ENVIRONMENT)]


def test_kernel_is_cached_on_disk_and_rebuilt_if_corrupt_or_writable_by_others(compiled_sources, tmp_path):
    def simulate_in_new_process():
        clear_kernel_cache()
        return simulate(APPLES, pm.BOBWGlobal(), APPLES_ENVIRONMENT).regret

    expected = simulate_in_new_process()
    (path,) = tmp_path.iterdir()
    changes = [lambda: None, lambda: path.write_bytes(path.read_bytes()[:-100]), lambda: path.chmod(0o666)]
    for build_count, change_entry in enumerate(changes, 1):
        change_entry()
        np.testing.assert_array_equal(simulate_in_new_process(), expected)
        assert len(compiled_sources) == build_count


class SpectralLearner(pm.Learner):
    """Uses `eigh`, for which the kernel engine has no rule."""

    def probabilities(self, data, state, now):
        return jax.nn.softmax(jnp.linalg.eigvalsh(jnp.full((2, 2), 1.0 / (1 + now.t))))


def trace_program(learner):
    return Simulation(APPLES, learner, APPLES_ENVIRONMENT, SimulationSize(9, 1, 0)).traced.program


def install_fake_jax_gpu(monkeypatch, backend_name="cuda"):
    """Make JAX report one GPU, with CuPy installed."""
    pytest.importorskip("cuda.bindings")
    client = SimpleNamespace(local_devices=lambda: [SimpleNamespace(platform="gpu", local_hardware_id=DEVICE_ID)])
    monkeypatch.setattr(backends, "get_jax_backends", lambda: {backend_name: client})
    monkeypatch.setitem(sys.modules, "cupy", FAKE_CUPY)
    choice._warn_once.cache_clear()


def assert_gpu_falls_back_with_one_warning(program, reason):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [choice.choose_engine(None, program, choice.Target("gpu")).name for _ in range(2)] == ["lanes", "lanes"]
    assert [reason in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ValueError, match=reason):
        choice.choose_engine("kernel", program, choice.Target("gpu"))


def test_choose_engine_defaults_to_kernel_only_on_gpu(monkeypatch):
    install_fake_jax_gpu(monkeypatch)
    program = trace_program(pm.BOBWGlobal())
    names = [choice.choose_engine(None, program, choice.Target(platform)).name for platform in ("cpu", "gpu", "tpu")]
    assert names == ["lanes", "kernel", "lanes"]
    with pytest.raises(ValueError, match="not on a tpu"):
        choice.choose_engine("kernel", program, choice.Target("tpu"))


def test_choose_engine_falls_back_for_unsupported_primitive(monkeypatch):
    install_fake_jax_gpu(monkeypatch)
    assert_gpu_falls_back_with_one_warning(trace_program(SpectralLearner()), "the primitive eigh")
    for function in simulate, kernel_source:
        with pytest.raises(ValueError, match="does not support the primitive eigh"):
            function(APPLES, SpectralLearner(), APPLES_ENVIRONMENT)


@pytest.mark.parametrize(("module", "reason"), [("cupy", "needs CuPy"), ("cuda.bindings.nvrtc", "needs cuda-bindings")])
def test_choose_engine_falls_back_without_package(module, reason, monkeypatch):
    install_fake_jax_gpu(monkeypatch)
    monkeypatch.setitem(sys.modules, module, None)
    assert_gpu_falls_back_with_one_warning(trace_program(pm.BOBWGlobal()), reason)


def test_choose_engine_falls_back_for_architecture_that_nvrtc_rejects(monkeypatch):
    install_fake_jax_gpu(monkeypatch)
    monkeypatch.setattr(FakeDevice, "compute_capability", "70")
    with pytest.raises(RuntimeError, match="NVRTC could not compile"):
        Nvrtc("70").compile("")
    assert_gpu_falls_back_with_one_warning(trace_program(pm.BOBWGlobal()), "sm_70")


def test_choose_engine_falls_back_for_gpu_of_another_vendor(monkeypatch):
    install_fake_jax_gpu(monkeypatch, "rocm")
    assert_gpu_falls_back_with_one_warning(trace_program(pm.BOBWGlobal()), "GPU backend is 'rocm'")


def test_kernel_engine_names_missing_host_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(ValueError, match=r"needs a C\+\+ compiler, and absent\+\+ was not found"):
        simulate(APPLES, pm.BOBWGlobal(), APPLES_ENVIRONMENT)


def test_validation_requires_nine_in_ten_runs_to_agree():
    simulation = make_simulation(APPLES, pm.Uniform(), APPLES_ENVIRONMENT)
    program = simulation.traced.program
    validation = KernelValidation(program, simulation.inputs, np.arange(16), [], CPU)

    def make_faulty_block(wrong_run_count):
        block = LanesEngine().create_block(program, validation.inputs, validation.runs, CPU)
        error = (validation.runs < wrong_run_count)[:, None]
        return SimpleNamespace(advance=lambda *arguments: [regret + error for regret in block.advance(*arguments)])

    validation.validate(make_faulty_block(4))
    with pytest.raises(RuntimeError, match="disagrees with the CPU in 5 of 40"):
        validation.validate(make_faulty_block(5))


@pytest.mark.slow
def test_gpu_kernel_is_cached_only_after_validation(monkeypatch, compiled_sources):
    environment = pm.Replay(RNG.integers(2, size=(70, 30)))
    arguments = APPLES, pm.BOBWGlobal(c2=pm.per_run(np.linspace(0.1, 1, 70))), environment
    gpu = make_fake_gpu(monkeypatch)
    simulation = make_simulation(*arguments, horizon=30, seeds=70)
    kernel = Kernel(simulation.traced.program, "Thread")
    faulty_kernel = Kernel(simulation.traced.program, "Thread")
    faulty_kernel.source = kernel.source.replace("run = run_numbers[row]", "run = run_numbers[row] + 1")

    def advance_block(block, start, stop):
        return block.advance(np.array([start, stop]), jax.tree.leaves(environment.script(start, stop, np.arange(70))))

    for attempt in 1, 2:
        with pytest.raises(RuntimeError, match="disagrees with the CPU"):
            advance_block(make_block(gpu, faulty_kernel, simulation, 70), 0, 10)
        assert len(compiled_sources) == attempt
    first_block = make_block(gpu, kernel, simulation, 70)
    advance_block(first_block, 0, 10)
    clear_kernel_cache()
    monkeypatch.delattr(engine, "KernelValidation")
    resumed_block = make_block(gpu, kernel, simulation, 70, first_block.get_state())
    (regret,) = advance_block(resumed_block, 10, 30)
    expected = simulate(*arguments, horizon=30, seeds=70)
    np.testing.assert_array_equal(regret[:, 0], expected.regret[:, -1])
    np.testing.assert_array_equal(resumed_block.get_totals()[0][:, 0], expected.action_counts[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["Thread", "Warp"])
def test_solver_on_emulated_warp_agrees_with_host(scope, monkeypatch):
    """In the thread scope, two runs share the warp. In the warp scope, scratch is in global memory."""
    if scope == "Warp":
        monkeypatch.setattr(source, "MAX_SHARED_MEMORY_BYTES", 0)
    simulation = make_simulation(PRICING, pm.BOBW(), PRICING_ENVIRONMENT)
    gpu = make_fake_gpu(monkeypatch)
    kernel = Kernel(simulation.traced.program, scope)
    batch = make_batch(simulation, 2)
    batch.advance(CPU)
    blocks = [make_block(backend, kernel, simulation, 2, batch.get_state()) for backend in (gpu, HOST)]
    load_without_validation(blocks[0], kernel, gpu)
    actual, expected = (block.advance(np.array([batch.t, batch.t + 3]), []) + block.get_state() for block in blocks)
    assert find_agreeing_runs(actual, expected).all()


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.slow
def test_nvrtc_compiles_every_learner(name):
    """Optimisation, which takes most of the time, is off. The benchmark has it on."""
    pytest.importorskip("cuda.bindings")
    for architecture in "80", "90":
        compiler = Nvrtc(architecture, (*Nvrtc.options, "-Ofc=max"))
        assert compiler.compile(kernel_source(*make_learner_case(LEARNERS[name]))).startswith(b"\x7fELF")


@pytest.fixture(scope="module")
def measuring_process():
    """A separate process, because NVRTC keeps part of the effect of another test's -Ofc in its later compilations."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_bobw_global_kernel_is_short_and_does_not_spill(architecture, measuring_process):
    pytest.importorskip("cuda.bindings")
    from benchmarks.kernel import measure_kernel

    text = kernel_source(pm.games.dynamic_pricing(), pm.BOBWGlobal(), PRICING_ENVIRONMENT)
    size = measuring_process.submit(measure_kernel, text, architecture).result()
    assert 200 < size.instruction_count <= 453
    assert (size.has_inner_loops, size.stack_bytes, size.shared_bytes, size.float64_count) == (False, 0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("cbp", {"instruction_count": 1400, "stack_bytes": 0}),
        ("ids", {"float64_count": 420, "stack_bytes": 0}),
        ("bobw", {"register_count": 168, "stack_bytes": 1200, "shared_bytes": 13_000}),
        ("bobw_60_arms", {"instruction_count": 1100, "register_count": 64, "stack_bytes": 0}),
        ("bobw_100_prices", {"shared_bytes": 8000}),
    ],
)
def test_kernel_stays_within_resource_limits(name, limits, measuring_process):
    pytest.importorskip("cuda.bindings")
    from benchmarks.kernel import CASES, measure_kernel

    kernel = generate_kernel(make_simulation(*CASES[name]()).traced.program)
    size = measuring_process.submit(measure_kernel, kernel.source, "90").result()._asdict()
    assert kernel.global_scratch_bytes == 0
    assert {field: size[field] for field, limit in limits.items() if size[field] > limit} == {}


@pytest.mark.slow
def test_check_gpu_script_passes_on_host(capsys):
    import check_gpu

    check_gpu.main(["cpu", "bobw_global"])
    assert "| ok" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kernel_seed", "scaled_engines"),
    [(1, []), (0, ["kernel"]), (0, ["kernel", "lanes"])],
    ids=["other seed", "kernel regret scaled", "all regret scaled"],
)
def test_check_gpu_script_detects_wrong_results(kernel_seed, scaled_engines, monkeypatch):
    import check_gpu

    def simulate_with_fault(*arguments, engine, simulate=pm.simulate, **options):
        result = simulate(*arguments, kernel_seed if engine == "kernel" else 0, engine=engine, **options)
        if engine in scaled_engines:
            result.regret[:] *= 7
        return result

    monkeypatch.setattr(pm, "simulate", simulate_with_fault)
    monkeypatch.setattr(check_gpu, "print_rates", lambda *arguments, **options: None)
    with pytest.raises(SystemExit, match="disagree on bobw_global"):
        check_gpu.main(["cpu", "bobw_global"])
