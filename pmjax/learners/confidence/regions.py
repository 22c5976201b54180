"""Tests of which cells, and which faces between neighbours, intersect the region of the confident comparisons.

For a sign s_e in {-1, 0, 1} on each pair e = (a, b), the region is D = {ν: s_e (L_a - L_b)·ν > 0 wherever s_e ≠ 0}.
Both classes answer exactly, by bit operations on precomputed tables. Call their methods with x64 enabled.

Shapes: K cells and E pairs.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pmjax.core.padding import PaddedAxis, pad_array
from pmjax.core.types import HostOrDeviceArray
from pmjax.learners.confidence.bit_sets import pack_bits
from pmjax.learners.confidence.neighbor_graph import SIZE_LIMIT_ADVICE, NeighborGraph
from pmjax.util.validation import check_limit

MAX_CHAMBERS = 2**13

_WORD_BITS = 64
_MIN_CHAMBER_WIDTH = 1e-9  # a narrower chamber is rounding error


class RankingRegions(NamedTuple):
    """For games whose Pareto actions can be ranked in every order, such as pricing and bandits.

    D is empty if the comparisons form a cycle. Otherwise it intersects each cell or face whose actions lose none.
    The tables are uint32, or uint64 if K > 32. For each action, a *field* of K bits holds the actions that beat it.
    """

    # [2, E, words]: if the first, or the second, action of a pair loses, the set of the other in the loser's field
    winner_fields: HostOrDeviceArray
    region_bits: HostOrDeviceArray  # [K + E]: the bit of each cell's action, and the two bits of each face's actions

    @property
    def cell_count(self) -> int:
        return len(self.region_bits) - self.winner_fields.shape[1]

    def intersect_region(self, is_positive: Array, is_negative: Array) -> Array:
        """Return bool [K + E], the cells and faces that intersect D, from masks [E] of the pairs with sign ±1."""
        fields = _unite_by_sign(is_positive, is_negative, self.winner_fields)
        better_actions = _split_fields(fields, self.cell_count)  # [K] bit sets
        action_bits = self.region_bits[: self.cell_count]

        def remove_unbeaten(_: Array | int, remaining: Array) -> Array:
            return jnp.where(better_actions & remaining, action_bits, 0).sum(dtype=action_bits.dtype)

        beaten = remove_unbeaten(0, action_bits.sum(dtype=action_bits.dtype))
        has_cycle = lax.fori_loop(1, len(action_bits), remove_unbeaten, beaten) != 0
        return (self.region_bits & beaten == 0) & ~has_cycle

    def pad_shapes(self, cells: PaddedAxis, pairs: PaddedAxis, regions: PaddedAxis) -> RankingRegions:
        winners = pad_array(_split_fields(self.winner_fields, self.cell_count), 2, pairs, cells)
        return RankingRegions(_merge_fields(winners), pad_array(self.region_bits, regions))


def _unite_by_sign(is_positive: Array, is_negative: Array, sets: HostOrDeviceArray) -> Array:
    """Return [words]: the union of `sets[0, e]` over the positive pairs e, and of `sets[1, e]` over the negative."""
    selected = jnp.where(is_positive[:, None], sets[0], 0) | jnp.where(is_negative[:, None], sets[1], 0)
    return jnp.bitwise_or.reduce(selected, axis=0)


def _get_field_shifts(cell_count: int, dtype: np.dtype) -> np.ndarray:
    """Return the position of each field of `cell_count` bits that fits in a word of `dtype`."""
    field_count = min(cell_count, np.iinfo(dtype).bits // cell_count)
    return (cell_count * np.arange(field_count)).astype(dtype)


def _merge_fields(sets: np.ndarray) -> np.ndarray:
    """Return bit sets [..., K] of K bits each as [..., words], with as many in each word as fit."""
    shifts = _get_field_shifts(sets.shape[-1], sets.dtype)
    padded = np.pad(sets, [(0, 0)] * (sets.ndim - 1) + [(0, -sets.shape[-1] % len(shifts))])
    return np.bitwise_or.reduce(padded.reshape(*sets.shape[:-1], -1, len(shifts)) << shifts, axis=-1)


def _split_fields(words: HostOrDeviceArray, cell_count: int) -> HostOrDeviceArray:
    """Return [..., K], the inverse of `_merge_fields`."""
    fields = (words[..., None] >> _get_field_shifts(cell_count, words.dtype)) & words.dtype.type(2**cell_count - 1)
    return fields.reshape(*words.shape[:-1], -1)[..., :cell_count]


class WitnessRegions(NamedTuple):
    """For any game. A witness is a chamber of the pairs' hyperplane arrangement, or a wall between two cells."""

    side_bits: HostOrDeviceArray  # uint64 [2, E, words]: the witnesses strictly above, and below, each hyperplane
    region_bits: HostOrDeviceArray  # uint64 [K + E, words]: the witnesses in each cell and on each face

    def intersect_region(self, is_positive: Array, is_negative: Array) -> Array:
        """Return bool [K + E], the cells and faces that intersect D, from masks [E] of the pairs with sign ±1."""
        excluded = _unite_by_sign(is_positive, is_negative, ~self.side_bits)
        return (self.region_bits & ~excluded != 0).any(axis=1)

    def pad_shapes(self, cells: PaddedAxis, pairs: PaddedAxis, regions: PaddedAxis) -> WitnessRegions:
        """Return the tables with a power of two of words. A padded pair excludes no witness."""
        word_count = 1 << (self.region_bits.shape[1] - 1).bit_length()
        side_bits = pad_array(self.side_bits, 2, pairs, word_count, fill=~np.uint64(0))
        return WitnessRegions(side_bits, pad_array(self.region_bits, regions, word_count))


def make_regions(loss: np.ndarray, graph: NeighborGraph, learner_name: str) -> RankingRegions | WitnessRegions:
    """Return the tables for the loss matrix `loss`, [k, d]."""
    loss = loss[graph.leaders]
    loss = loss - loss.min(axis=0)
    loss = loss / np.where(loss.any(axis=0), loss.max(axis=0), 1)  # scaling a column preserves the chambers
    cell_count = len(loss)
    edges = graph.edges
    is_complete_graph = len(edges) == cell_count * (cell_count - 1) // 2
    if not (is_complete_graph and _allows_every_ranking(loss)):
        return _make_witness_regions(loss, edges, learner_name)
    check_limit(cell_count, _WORD_BITS, "distinct Pareto actions", SIZE_LIMIT_ADVICE, learner_name)
    bits = 1 << np.arange(cell_count, dtype=np.uint32 if cell_count <= 32 else np.uint64)
    winners = (edges.T[:, :, None] == np.arange(cell_count)) * bits[edges.T[::-1], None]
    return RankingRegions(_merge_fields(winners), np.concatenate([bits, np.bitwise_or.reduce(bits[edges], axis=1)]))


def _make_witness_regions(loss: np.ndarray, edges: np.ndarray, learner_name: str) -> WitnessRegions:
    cell_count = len(loss)
    edge_indices = np.arange(len(edges))
    normals = _normalize_rows(loss[edges[:, 0]] - loss[edges[:, 1]])
    cosines = normals @ normals.T
    shares_plane = np.abs(cosines) > 1 - 1e-13
    distinct_planes, plane_indices = np.unique(shares_plane.argmax(axis=1), return_inverse=True)
    plane_signs, points = _enumerate_chambers(normals[distinct_planes], learner_name)
    orientations = np.sign(cosines[distinct_planes[plane_indices], edge_indices]).astype(np.int8)
    chambers = plane_signs[:, plane_indices] * orientations
    cells = (points @ loss.T).argmin(axis=1)
    cell_by_chamber = dict(zip(map(bytes, chambers), cells, strict=True))

    witness_signs = list(chambers)
    witness_regions = list(cells)
    for edge, (first, second) in enumerate(edges):
        for chamber in chambers[cells == first]:
            opposite_chamber = np.where(shares_plane[edge], -chamber, chamber)
            if cell_by_chamber.get(bytes(opposite_chamber)) == second:
                witness_signs.append(chamber * ~shares_plane[edge])
                witness_regions.append(cell_count + edge)
    sides = np.transpose(witness_signs) == np.reshape([1, -1], (2, 1, 1))

    # A face that is too thin to have a wall intersects every region in which its own pair is undecided.
    thin_edges = [edge for edge in range(len(edges)) if cell_count + edge not in witness_regions]
    sides = np.dstack([sides, np.tile(edge_indices[:, None] != thin_edges, (2, 1, 1))])
    witness_regions += [cell_count + edge for edge in thin_edges]
    membership = np.arange(cell_count + len(edges))[:, None] == witness_regions
    return WitnessRegions(pack_bits(sides, np.uint64), pack_bits(membership, np.uint64))


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _allows_every_ranking(loss: np.ndarray) -> bool:
    """Return whether all actions tie at an interior point of the simplex, around which their losses are independent."""
    from scipy.optimize import nnls

    gaps = _normalize_rows(loss[1:] - loss[0])
    if np.linalg.matrix_rank(gaps, tol=1e-7) < len(gaps):
        return False
    # The cone of the gaps contains a ball around 0 if and only if it contains the vertices of a simplex around 0.
    vertices = np.vstack([np.eye(len(gaps)), -np.ones(len(gaps))])
    return all(nnls(gaps, vertex, maxiter=50 * gaps.shape[1])[1] < _MIN_CHAMBER_WIDTH for vertex in vertices)


def _find_interior_point(normals: np.ndarray) -> np.ndarray | None:
    """Return the shortest ν ≥ 0 with `normals @ ν` ≥ 1, by solving the dual problem, or None if there is none."""
    from scipy.optimize import nnls

    plane_count, dimension = normals.shape
    matrix = np.block([[normals.T, np.eye(dimension)], [np.ones(plane_count), np.zeros(dimension)]])
    weights, margin = nnls(matrix, np.arange(dimension + 1) == dimension, maxiter=50 * (plane_count + dimension))
    return matrix[:dimension] @ weights / margin**2 if margin > _MIN_CHAMBER_WIDTH else None


def _enumerate_chambers(normals: np.ndarray, learner_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the signs, int8 [n, planes], of the n chambers of the simplex, and a point [n, d] in each."""
    chambers: list[tuple[tuple[int, ...], np.ndarray]] = [((), np.zeros(normals.shape[1]))]
    for plane_count, normal in enumerate(normals, 1):
        refined = []
        for signs, point in chambers:
            for sign in 1, -1:
                new_signs = (*signs, sign)
                if sign * normal @ point > 1e-3:
                    refined.append((new_signs, point))
                    continue
                new_point = _find_interior_point(normals[:plane_count] * np.array(new_signs)[:, None])
                if new_point is not None:
                    refined.append((new_signs, new_point))
        chambers = refined
        quantity = "or more ways to order its neighbouring actions"
        check_limit(len(chambers), MAX_CHAMBERS, quantity, SIZE_LIMIT_ADVICE, learner_name)
    return np.array([signs for signs, _ in chambers], np.int8), np.array([point for _, point in chambers])
