"""Ragged storage of arrays that have an entry for each action and symbol, when few actions have many symbols."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmjax.core.types import HostOrDeviceArray, Index

_MIN_COMPRESSION = 2  # the factor by which two blocks must reduce the number of entries


class ActionBlock(NamedTuple):
    """g actions that have at most w symbols each."""

    actions: HostOrDeviceArray  # int [g], ascending
    symbols: HostOrDeviceArray  # int [w]: 0 to w - 1


class RaggedLayout(NamedTuple):
    """A partition of the k actions into blocks. An array [k, m, ...] is stored as one array [g, w, ...] for each.

    >>> layout = RaggedLayout.from_symbol_counts(np.array([2, 9, 2, 1, 2]))
    >>> [block.shape for block in layout.split_table(np.zeros((5, 9)))]
    [(4, 2), (1, 9)]
    """

    blocks: tuple[ActionBlock, ...]
    positions: HostOrDeviceArray  # int [k]: the index of each action in the concatenation of the blocks

    @classmethod
    def make_dense(cls, action_count: int, symbol_count: int) -> Self:
        """Return the layout that has one block."""
        return cls((ActionBlock(np.arange(action_count), np.arange(symbol_count)),), np.arange(action_count))

    @classmethod
    def from_symbol_counts(cls, symbol_counts: np.ndarray) -> Self:
        """Return the two blocks with the fewest entries or, if they save little, the dense layout."""
        max_width = symbol_counts.max()
        widths = np.unique(symbol_counts)
        entry_counts = np.where(symbol_counts <= widths[:, None], widths[:, None], max_width).sum(axis=1)
        if _MIN_COMPRESSION * entry_counts.min() > len(symbol_counts) * max_width:
            return cls.make_dense(len(symbol_counts), max_width)
        width = widths[entry_counts.argmin()]
        narrow = ActionBlock(np.flatnonzero(symbol_counts <= width), np.arange(width))
        wide = ActionBlock(np.flatnonzero(symbol_counts > width), np.arange(max_width))
        return cls((narrow, wide), np.argsort(np.append(narrow.actions, wide.actions)))

    @property
    def is_dense(self) -> bool:
        return len(self.blocks) == 1

    def split_table[T: HostOrDeviceArray](self, table: T) -> tuple[T, ...]:
        """Return the part [g, w, ...] of `table` [k, m, ...] for each block."""
        if self.is_dense:
            return (table,)
        return tuple(table[:, : len(block.symbols)][block.actions] for block in self.blocks)  # type: ignore[misc]

    def merge_actions[T: HostOrDeviceArray](self, parts: Sequence[T]) -> T:
        """Return [k, ...], from an array [g, ...] for each block."""
        if self.is_dense:
            return parts[0]
        return parts[0].__array_namespace__().concatenate(parts)[self.positions]  # type: ignore[no-any-return]

    def merge_table[T: HostOrDeviceArray](self, parts: Sequence[T]) -> T:
        """Return the table [k, m, ...] whose `split_table` is `parts`, with zeros for the symbols that they omit."""
        if self.is_dense:
            return parts[0]
        narrow, wide = parts
        pad_widths = [(0, wide.shape[1] - narrow.shape[1] if axis == 1 else 0) for axis in range(narrow.ndim)]
        return self.merge_actions([narrow.__array_namespace__().pad(narrow, pad_widths), wide])

    def increment_entry(self, parts: Sequence[Array], action: Index, symbol: Index) -> tuple[Array, ...]:
        """Return the `parts` of a table [k, m] with 1 added at `[action, symbol]`."""
        if self.is_dense:
            return (parts[0].at[action, symbol].add(1),)
        return tuple(
            part + jnp.outer(block.actions == action, block.symbols == symbol)
            for part, block in zip(parts, self.blocks, strict=True)
        )

    def combine_rows(self, parts: Sequence[HostOrDeviceArray], action: Index, coefficients: Array) -> Array:
        """Return `coefficients @ merge_table(parts)[action]`, [n], for `coefficients` [m]."""
        if self.is_dense:
            return coefficients @ jnp.asarray(parts[0])[action]
        narrow, wide = map(jnp.asarray, parts)
        position = jnp.asarray(self.positions)[action]
        narrow_sum = coefficients[: narrow.shape[1]] @ narrow[jnp.minimum(position, len(narrow) - 1)]
        wide_sum = coefficients @ wide[jnp.maximum(position - len(narrow), 0)]
        return jnp.where(position < len(narrow), narrow_sum, wide_sum)
