import os
import subprocess
import sys

import pytest

from pmjax.util import cache

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX owners and permissions")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PMJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_read_cached_misses_for_corrupt_entry_or_unusable_directory(cache_directory, monkeypatch):
    cache.write_cached("a", b"content")
    assert cache.read_cached("a") == b"content"
    (path,) = cache_directory.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert cache.read_cached("a") is None
    monkeypatch.setenv("PMJAX_CACHE", str(path))
    cache.write_cached("a", b"content")
    assert cache.read_cached("a") is None


def test_write_cached_evicts_only_least_recently_used_entries(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 300)
    for timestamp, key in enumerate("ab"):
        cache.write_cached(key, bytes(100))
        os.utime(next(cache_directory.glob(f"{key}.*")), (timestamp, timestamp))
    (cache_directory / "unrelated").write_bytes(bytes(1000))
    cache.read_cached("a")
    cache.write_cached("c", bytes(100))
    assert sorted(path.stem for path in cache_directory.iterdir()) == ["a", "c", "unrelated"]


@posix_only
@pytest.mark.parametrize("mode", [0o720, 0o702, 0o1777])
def test_cache_ignores_entry_or_directory_writable_by_others(mode, cache_directory):
    cache.write_cached("a", b"content")
    (path,) = cache_directory.iterdir()
    path.chmod(mode)
    assert cache.read_cached("a") is None
    cache.write_cached("a", b"content")
    assert cache.read_cached("a") == b"content"
    cache_directory.chmod(mode)
    assert cache.read_cached("a") is None
    with pytest.warns(RuntimeWarning, match="another user owns or can write"):
        cache.write_cached("b", b"content")
    assert list(cache_directory.iterdir()) == [path]


@posix_only
def test_read_cached_ignores_cache_of_another_user(monkeypatch):
    cache.write_cached("a", b"content")
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert cache.read_cached("a") is None


@posix_only
def test_cache_works_with_permissive_umask():
    previous_umask = os.umask(0)
    try:
        cache.write_cached("a", b"content")
    finally:
        os.umask(previous_umask)
    assert cache.read_cached("a") == b"content"


@pytest.mark.slow
def test_second_process_compiles_nothing_and_gets_equal_results():
    code = """
import jax, jax.numpy as jnp, pmjax as pm
from pmjax.util.jax_compat import get_compiler_options
class LapackLearner(pm.Learner):  # a deserialised executable needs LAPACK to be loaded too
    def probabilities(self, data, state, now):
        return jax.nn.softmax(jnp.linalg.solve(jnp.eye(2) + now.uniform((2, 2)), jnp.ones(2)))
get_compiler_options("cpu")
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
p = pm.simulate(game, LapackLearner(), environment, 50, 4, record="p", progress=False).p
print(any("backend_compile" in event for event in events), jax.config.jax_compilation_cache_dir, p.sum(axis=0)[-1])
"""
    first, second = (subprocess.run([sys.executable, "-c", code], capture_output=True, text=True) for _ in range(2))
    assert first.stdout.startswith("True None")
    assert second.stdout == first.stdout.replace("True", "False")
    assert second.stderr == first.stderr


@pytest.mark.slow
def test_executable_from_jax_persistent_cache_is_not_stored(tmp_path):
    """If it were serialised again, it would load, and then fail on its first call."""
    code = "import pmjax as pm; pm.simulate(pm.games.apple_tasting(), pm.Uniform(), pm.Stochastic([0.4, 0.6]), 5, 1)"
    jax_cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for directory_name in "first", "second", "second":
        variables = os.environ | jax_cache | {"PMJAX_CACHE": str(tmp_path / directory_name)}
        assert subprocess.run([sys.executable, "-c", code], env=variables).returncode == 0
