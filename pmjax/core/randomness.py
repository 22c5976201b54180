"""Counter-based random bits that depend only on (seed, run, round), and sampling from them.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, SC 2011), as in `jax.random`. It is
unrolled here because `jax.random` runs it as a loop that XLA's CPU backend neither fuses nor vectorises well.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.draw_counter import allocate_stream
from pmjax.core.types import BoolScalar, Index, Key, RandomBits

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_SCHEDULE_PARITY = np.uint32(0x1BD11BDA)
_LARGEST_64_BIT_PRIME = 2**64 - 59
_UNIT_WEIGHT = 2.0**31 - 2.0**22  # the weight of probability 1, with headroom for sums that round above it
_SUM_TOLERANCE = 1e-3
_MAX_LINEAR_SEARCH_LENGTH = 64
_SEARCH_BLOCK_LENGTH = 16


def to_integer_seed(seed: Any) -> Any:
    """Return the bits of a concrete JAX key as an integer, so that `key(5)` gives 5. Other values are unchanged."""
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.shape:
        seed = jax.random.key_data(seed)
    elif getattr(seed, "shape", None) not in ((2,), (4,)) or seed.dtype != np.uint32:  # not raw key data either
        return seed
    return int.from_bytes(np.asarray(seed).astype(">u4").tobytes()) % _LARGEST_64_BIT_PRIME


def make_key(seed: int) -> np.ndarray:
    """Return the Threefry key, uint32 [2], of a non-negative integer of any size."""
    return np.random.SeedSequence(seed).generate_state(2)


def threefry(key: tuple[Array, Array], counter: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return the Threefry-2x32 hash of `counter` under `key`. Each is a pair of broadcastable uint32 arrays."""
    key_schedule = (*key, key[0] ^ key[1] ^ _KEY_SCHEDULE_PARITY)
    x0 = counter[0] + key_schedule[0]
    x1 = counter[1] + key_schedule[1]
    for injection in range(1, 6):
        for shift in _ROTATIONS[(injection - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << shift) | (x1 >> (32 - shift))) ^ x0
        x0 = x0 + key_schedule[injection % 3]
        x1 = x1 + (key_schedule[(injection + 1) % 3] + np.uint32(injection))
    with jax.enable_x64(True):  # packed into one value, both words are computed by one XLA kernel
        packed = (x0.astype(jnp.uint64) << 32) | x1.astype(jnp.uint64)
        return (packed >> 32).astype(jnp.uint32), packed.astype(jnp.uint32)


class Now(NamedTuple):
    """The current round, its context, and its random numbers.

    Draws without a `stream` are independent of each other. Draws with equal streams are equal within a round. A stream
    may be a traced integer.
    """

    t: Index  # counts from 0
    run: Index
    key: Key
    context: Array | None = None  # float32 [D], if the environment has contexts
    context_residual: Array | None = None  # float32 [D]: the float64 context minus `context`. None means 0

    def random_bits(self, stream: int | Index = 0, index: int | np.ndarray | Index = 0) -> tuple[Array, Array]:
        """Return two uint32 arrays shaped like `index`. Stream 0, index 0 draws the action and the outcome."""
        key = self.key[0] + jnp.asarray(stream).astype(jnp.uint32), self.key[1] + jnp.asarray(index, jnp.uint32)
        return threefry(key, (self.run.astype(jnp.uint32), self.t.astype(jnp.uint32)))

    def uniform(self, shape: tuple[int, ...] = (), stream: int | Index | None = None) -> Array:
        """Return float32 draws from the open interval (0, 1), with 32 bits of resolution near 0."""
        if stream is None:
            stream = allocate_stream()
        size = math.prod(shape)
        indices = 1 + np.arange((size + 1) // 2)
        bits = jnp.concatenate(self.random_bits(stream, indices))[:size].reshape(shape)
        return jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)

    def normal(self, shape: tuple[int, ...] = (), stream: int | Index | None = None) -> Array:
        """Return float32 standard normal draws."""
        signed_uniform = jnp.maximum(2 * self.uniform(shape, stream) - 1, 2.0**-24 - 1)
        return math.sqrt(2) * lax.erf_inv(signed_uniform)


def to_integer_weights(probabilities: Array) -> Array:
    """Return `probabilities` as int32 weights, whose partial sums are exact: 1e-9 is not lost when added to 0.5."""
    return (probabilities * _UNIT_WEIGHT + 0.5).astype(jnp.int32)


def sample_integer_below(bits: RandomBits, total: Array) -> Array:
    """Return a uniform int32 in [0, total), where `total` is a sum of `to_integer_weights` and so close to 2³¹."""
    draw = (bits >> 1).astype(jnp.int32)
    # draw · total/2³¹ = draw - draw · (2³¹ - total)/2³¹, and the small second term is accurate in float32.
    correction = draw.astype(jnp.float32) * ((2**31 - 1 - total).astype(jnp.float32) * 2.0**-31)
    return jnp.minimum(draw - correction.astype(jnp.int32), total - 1)


def _search_cumulative_weights(draw: Array, weights: Array) -> Index:
    """Return the first index at which the cumulative sum of `weights` exceeds `draw`. Long arrays go by blocks."""
    if len(weights) <= _MAX_LINEAR_SEARCH_LENGTH:
        return sum((draw >= boundary for boundary in itertools.accumulate(weights[:-1])), jnp.int32(0))
    blocks = jnp.pad(weights, (0, -len(weights) % _SEARCH_BLOCK_LENGTH)).reshape(-1, _SEARCH_BLOCK_LENGTH)
    block_sums = blocks.sum(axis=1)
    block_index = _search_cumulative_weights(draw, block_sums)
    remainder = draw - jnp.where(jnp.arange(len(blocks)) < block_index, block_sums, 0).sum()
    index = block_index * _SEARCH_BLOCK_LENGTH + _search_cumulative_weights(remainder, blocks[block_index])
    return jnp.minimum(index, len(weights) - 1)


def sample_categorical(bits: RandomBits, probabilities: Array) -> tuple[Index, BoolScalar]:
    """Return an index drawn by inverse transform sampling, and whether `probabilities` is a valid distribution."""
    weights = to_integer_weights(probabilities)
    total = weights.sum()
    index = _search_cumulative_weights(sample_integer_below(bits, total), weights)
    # NaN fails this comparison. An entry above 1 could overflow `total`.
    is_in_range = (jnp.abs(probabilities - 0.5) <= 0.5 + 1e-6).all()
    is_normalized = jnp.abs(total.astype(jnp.float32) - _UNIT_WEIGHT) < _SUM_TOLERANCE * _UNIT_WEIGHT
    return index, is_in_range & is_normalized
