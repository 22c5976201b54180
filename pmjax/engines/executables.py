"""A disk cache of XLA executables that is independent of JAX's own cache and leaves its settings unchanged."""

import pickle
import platform
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.extend.core import Jaxpr, jaxpr_as_fun

from pmjax.engines.fingerprint import Fingerprint
from pmjax.engines.graph import Graph
from pmjax.util.cache import read_cached, write_cached
from pmjax.util.digest import compute_digest
from pmjax.util.jax_compat import describe_device, get_compile_settings, get_compiler_options, load_lapack
from pmjax.util.progress import show_spinner

# The files that determine a program's compiled code, as directory and file names. They are listed rather than globbed
# so that a stray file in the package changes no digest. A test compares the list with what the engines load.
SOURCE_FILES = {
    "engines": "executables.py fingerprint.py graph.py hints.py interface.py rule.py",
    "engines/lanes": "engine.py interpreter.py linalg.py rules.py",
    "engines/kernel": """backends.py compilers.py engine.py expressions.py generator.py hoisting.py lane_arrays.py
        resident_state.py source.py statements.py tensors.py validation.py""",
    "engines/kernel/rules": """__init__.py control.py elementwise.py indexing.py keys.py layout.py linalg.py
        reductions.py""",
    "engines/kernel/c": "linalg.h numbers.h platform.h play.cu",
    "util": "jax_compat.py",
}


@show_spinner("compiling")
def compile_cached(
    lower: Callable[[], jax.stages.Lowered], fingerprint: Fingerprint, variant: object, device: jax.Device
) -> jax.stages.Compiled:
    """Return `lower()` compiled for `device`, from the disk cache if it is there.

    Args:
        lower: lowers the function. It is called only on a cache miss.
        fingerprint: of the graphs that the function evaluates. With an opaque parameter, nothing is cached.
        variant: everything else that the lowered function depends on. Its `repr` is part of the key.
        device: where the executable will run.
    """
    options = get_compiler_options(device.platform)
    if fingerprint.opaque_parameters:
        return lower().compile(options)
    versions = jax.__version__, jax.lib.__version__, platform.python_version(), compute_engine_source_digest()
    target = str(device), describe_device(device)
    key = compute_digest([fingerprint.digest, variant, versions, target, options, get_compile_settings()])
    if (entry := read_cached(key)) is not None:
        code, input_tree, output_tree = pickle.loads(zlib.decompress(entry))
        if b"lapack_" in code:
            load_lapack()
        return serialize_executable.deserialize_and_load(code, input_tree, output_tree, device.client, [device])
    executable = lower().compile(options)
    # An executable that JAX loaded from its own cache serialises without its machine code.
    if not jax.config.values["jax_compilation_cache_dir"]:
        write_cached(key, zlib.compress(pickle.dumps(serialize_executable.serialize(executable)), level=1))
    return executable


def compile_jaxpr(jaxpr: Jaxpr, device: jax.Device) -> jax.stages.Compiled:
    """Return `jaxpr` compiled for `device` through the disk cache, as a function from its inputs to a list of outputs.

    Call it, and the result, in the x64 mode in which `jaxpr` was traced.
    """

    def lower_jaxpr() -> jax.stages.Lowered:
        with jax.default_device(device):
            return jax.jit(jaxpr_as_fun(jaxpr)).lower(*jaxpr.in_avals)

    return compile_cached(lower_jaxpr, Fingerprint.from_graphs(Graph(jaxpr)), "jaxpr", device)


@cache
def compute_engine_source_digest() -> str:
    """Return a digest of the contents of `SOURCE_FILES`."""
    package = Path(__file__).parents[1]
    paths = (package / directory / name for directory, names in SOURCE_FILES.items() for name in names.split())
    return compute_digest(path.read_bytes() for path in paths)
