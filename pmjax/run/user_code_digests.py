"""Compute the `CodeIdentity` of a simulation's user-defined learner and environment."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

import pmjax
from pmjax.core.environment import Environment
from pmjax.core.types import PyTree
from pmjax.engines.fingerprint import Fingerprint, to_raw_array
from pmjax.results.code_identity import CodeIdentity, compute_source_digest
from pmjax.run.problem import SimulationProblem
from pmjax.util.digest import compute_digest

_SCRIPT_CHUNK_ROUNDS = 2**12
_SIGNIFICANT_BITS = 20


def identify_user_code(
    setup: SimulationProblem, data: PyTree, fingerprints: Mapping[str, Fingerprint]
) -> dict[str, CodeIdentity]:
    """Return the identity of the "learner" and the "environment", for those that hold user-defined code.

    Args:
        data: what the learner's `setup` returned.
        fingerprints: of the traced steps of those that are not built in, by role.
    """
    identities = {}
    for role, fingerprint in fingerprints.items():
        component = getattr(setup, role)
        source = compute_source_digest(component)
        if source is None:
            continue
        if role == "learner":
            host_data = compute_digest(part for leaf in jax.tree.leaves(data) for part in _drop_low_bits(leaf))
        else:
            host_data = compute_script_digest(component, setup.size.horizon, run_count=1)
        fields = compute_digest(map(to_raw_array, jax.tree.leaves(component)))
        # A fingerprint does not cover the Python function behind a callback.
        behavior = compute_digest(
            [fingerprint.digest, host_data, fields, source if fingerprint.opaque_parameters else None]
        )
        game = setup.game.to_dict(), setup.game.n_features
        context = compute_digest([game, setup.size.horizon, pmjax.__version__, jax.__version__])
        identities[role] = CodeIdentity(source, behavior, context)
    return identities


def compute_script_digest(environment: Environment, horizon: int, run_count: int) -> str:
    """Return a digest of the `script` that `environment` computes on the host for the first `run_count` runs."""
    runs = np.arange(run_count, dtype=np.int32)
    has_script = bool(jax.tree.leaves(environment.script(0, 1, runs)))
    starts = range(0, horizon, _SCRIPT_CHUNK_ROUNDS) if has_script else ()
    chunks = (environment.script(start, min(start + _SCRIPT_CHUNK_ROUNDS, horizon), runs) for start in starts)
    return compute_digest(np.asarray(leaf) for chunk in chunks for leaf in jax.tree.leaves(chunk))


def _drop_low_bits(leaf: Any) -> Iterator[object]:
    """Yield an array without the low bits that depend on the BLAS kernel and its thread count."""
    array = np.asarray(leaf)
    if array.dtype.kind != "f":
        yield array
        return
    scale = np.abs(array[np.isfinite(array)]).max(initial=0)
    exponent = np.frexp(np.float32(scale))[1]
    yield int(exponent)
    yield np.round(np.ldexp(array.astype(float), _SIGNIFICANT_BITS - exponent)) + 0.0  # adding 0 turns -0 into 0
