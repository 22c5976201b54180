"""Sets of small integers as the bits of unsigned words, so that one operation unites or intersects many members."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.types import HostOrDeviceArray


def pack_bits(flags: np.ndarray, dtype: type[np.unsignedinteger]) -> np.ndarray:
    """Return bool [..., n] as words [..., ceil(n/w)] of w bits. Entry i is bit i % w of word i // w.

    >>> pack_bits(np.array([True, False, True]), np.uint32).tolist()
    [5]
    """
    padded = np.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % np.iinfo(dtype).bits)])
    return np.ascontiguousarray(np.packbits(padded, axis=-1, bitorder="little")).view(dtype)


def unpack_bits(words: HostOrDeviceArray, count: int) -> HostOrDeviceArray:
    """Return bool [..., count], the inverse of `pack_bits`."""
    bits = 1 << np.arange(min(count, np.iinfo(words.dtype).bits), dtype=words.dtype)
    return (words[..., None] & bits != 0).reshape(*words.shape[:-1], -1)[..., :count]


def unite_rows(is_selected: Array, rows: HostOrDeviceArray) -> Array:
    """Return [words]: the union of those `rows` [n, words] whose entry in `is_selected` [n] is true."""
    return jnp.bitwise_or.reduce(jnp.where(is_selected[:, None], rows, 0), axis=0)
