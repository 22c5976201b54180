"""The key of the compilation cache, and the digest of the engines' source."""

import importlib
import inspect
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import pmjax
from pmjax.engines import executables, float64
from pmjax.engines.fingerprint import Fingerprint
from pmjax.run import stepping

PACKAGE = Path(pmjax.__file__).parent
LISTED_PATHS = {
    f"{directory}/{name}" for directory, names in executables.SOURCE_FILES.items() for name in names.split()
}


@pytest.fixture
def is_cache_hit(monkeypatch, tmp_path):
    """A function that compiles one program, which is already cached, and returns whether the cache served it."""
    monkeypatch.setenv("PMJAX_CACHE", str(tmp_path))

    def compile_program():
        lowered = []

        def lower_program():
            lowered.append(jax.jit(lambda x: x + 1).lower(np.int32(0)))
            return lowered[0]

        executable = executables.compile_cached(lower_program, Fingerprint("digest", ()), None, jax.devices("cpu")[0])
        assert executable(np.int32(1)) == 2
        return not lowered

    assert [compile_program(), compile_program()] == [False, True]
    return compile_program


@pytest.mark.parametrize(
    ("option", "value"), [("jax_disable_most_optimizations", True), ("jax_optimization_level", "O0")]
)
def test_cache_key_includes_jax_compile_option(option, value, is_cache_hit):
    default = jax.config.values[option]
    jax.config.update(option, value)
    try:
        assert not is_cache_hit()
    finally:
        jax.config.update(option, default)
    assert is_cache_hit()


def test_cache_key_includes_xla_flags(is_cache_hit, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    assert not is_cache_hit()


def test_cache_key_includes_cpu_description(is_cache_hit, monkeypatch):
    description = executables.describe_device(jax.devices("cpu")[0])
    monkeypatch.setattr(executables, "describe_device", lambda device: description + b",+new-feature")
    assert not is_cache_hit()


def test_source_digest_ignores_stray_files_and_detects_edits(monkeypatch, tmp_path):
    for directory in "engines", "util":
        shutil.copytree(PACKAGE / directory, tmp_path / directory)
    expected = executables.compute_engine_source_digest()
    monkeypatch.setattr(executables, "__file__", str(tmp_path / "engines" / "executables.py"))
    for name in ".DS_Store", "._graph.py", "graph copy.py", "scratch.py", ".ipynb_checkpoints/a.py", "kernel/c/a.h/b":
        path = tmp_path / "engines" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("stray")
    assert executables.compute_engine_source_digest.__wrapped__() == expected
    with (tmp_path / "engines/kernel/c/numbers.h").open("a") as stream:
        stream.write("\n")
    assert executables.compute_engine_source_digest.__wrapped__() != expected


def test_source_files_include_everything_that_engines_import_from_their_package():
    from pmjax.engines.kernel import source

    required = {"engines/lanes/engine.py", "engines/kernel/engine.py", "engines/kernel/c/play.cu"}
    required |= {f"engines/kernel/c/{name}" for name in source._HEADERS}
    for path in LISTED_PATHS:
        for module_name, names in re.findall(
            r"from (pmjax\.engines\S*) import (.*)", (PACKAGE / path).read_text("utf-8")
        ):
            module = importlib.import_module(module_name)
            modules = [module, *(getattr(module, name, None) for name in names.split(", "))]
            files = [Path(module.__file__) for module in modules if inspect.ismodule(module)]
            required |= {file.relative_to(PACKAGE).as_posix() for file in files if file.name != "__init__.py"}
    assert required - LISTED_PATHS == set()


@pytest.mark.slow
def test_gradient_and_agent_load_their_executables_from_disk(monkeypatch):
    game = pmjax.games.apple_tasting()

    def compute_results():
        def compute_regret(c2):
            return pmjax.expected_regret(game, pmjax.BOBWGlobal(c2=c2), pmjax.Stochastic([0.4, 0.6]), 100)

        agent = pmjax.Agent(game, pmjax.BOBWGlobal(), horizon=100)
        return float(jax.grad(compute_regret)(1.0)), agent.act()

    def reject_compilation(*arguments):
        raise AssertionError("The executable was compiled again.")

    def clear_memory_caches():
        for function in float64._trace_call, float64._compile_program, stepping._compile_step:
            function.cache_clear()

    clear_memory_caches()
    expected = compute_results()
    clear_memory_caches()
    monkeypatch.setattr(jax.stages.Lowered, "compile", reject_compilation)
    assert compute_results() == expected
