"""Digests that are equal in every process."""

import hashlib
from collections.abc import Iterable

import numpy as np


def compute_digest(items: Iterable[object]) -> str:
    """Return 32 hexadecimal SHA-256 digits of `items`: NumPy arrays by dtype, shape and bytes, others by `repr`."""
    digest = hashlib.sha256()
    for item in items:
        if isinstance(item, np.ndarray | np.generic):
            digest.update(f"{item.dtype.name}{item.shape}".encode() + item.tobytes())
        else:
            digest.update(repr(item).encode())
        digest.update(b"\0")
    return digest.hexdigest()[:32]
