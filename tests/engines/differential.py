"""Seeded cases on which every engine must agree with `jax.vmap`.

`CASES` maps a name to a function of one run and its arguments, NumPy arrays with `RUN_COUNT` rows. Every function
returns a tree of plain arrays. Trace them with x64 on.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pmjax.engines.hints import materialize, while_rarely

RUN_COUNT = 12
RNG = np.random.default_rng(0)


class DifferentialCase(NamedTuple):
    function: Callable
    args: tuple[np.ndarray, ...]


CASES: dict[str, DifferentialCase] = {}


def register_case(*args, name=None):
    """Return a decorator that adds a function to `CASES`, with `args` as its arguments."""

    def register(function):
        CASES[name or function.__name__] = DifferentialCase(function, args)
        return function

    return register


def assert_trees_close(actual, expected):
    """Assert that integer leaves are equal, and that float leaves are equal up to rounding in their local_ref dtype."""
    for i, (a, b) in enumerate(zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)):
        a = np.asarray(a)
        b = np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"output {i}"
        if jnp.issubdtype(b.dtype, jnp.inexact):
            tolerance = float(jnp.finfo(b.dtype).eps) * (2 if b.dtype.itemsize < 4 else 800)
            np.testing.assert_allclose(a.astype(complex), b.astype(complex), tolerance, tolerance, True, f"output {i}")
        else:
            np.testing.assert_array_equal(a, b, f"output {i}")


def draw_normal(*shape, dtype="f4"):
    return RNG.normal(size=shape).astype(dtype)


TABLE = draw_normal(4, 3, 5)
LONG_TABLE = draw_normal(70, 5)
X = draw_normal(RUN_COUNT, 5)
M = draw_normal(RUN_COUNT, 3, 5)
INDEX = RNG.permutation(RUN_COUNT).astype("i4") % 4
DEFAULT_ARGS = X, M, INDEX
SPECIAL_FLOATS = RNG.choice(np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, 1, 1, -2, -2], "f4"), (RUN_COUNT, 3, 5))


@register_case(*DEFAULT_ARGS)
def reductions(x, m, i):
    long = jnp.tile(x, 9) * jnp.arange(45)
    return x.sum(), m.max(0), m.min(), x.prod(), (m > 0).all(1), (x > 1).any(), long.sum(), long.argmax(), m.argmin(1)


@register_case(*DEFAULT_ARGS)
def layouts(x, m, i):
    parts = jnp.concatenate([x, jnp.ones(2), m[0]]), jnp.stack([x, m[1]], 1), jnp.pad(m, ((1, 0), (0, 2)))
    return *parts, m.T.reshape(-1)[1::2], x[::-1], jnp.split(x, [2]), jnp.diag(x), lax.cumsum(m, 1, reverse=True)


@register_case(*DEFAULT_ARGS)
def products(x, m, i):
    tall = LONG_TABLE * x
    big = tall.T @ LONG_TABLE, tall[:, 0] @ tall, tall.T @ jnp.tile(tall, 3)
    return m @ x, TABLE @ x, x @ x, jnp.einsum("ab,cab->ca", m, TABLE), (TABLE[0] @ x).sum(), *big


@register_case(*DEFAULT_ARGS)
def lookups(x, m, i):
    table = jnp.asarray(TABLE)
    return x[i], x[i + 9], m[:, i], m[i % 3, i], table[i, i - 1], jnp.asarray(LONG_TABLE)[17 * i], x[jnp.array([i, 0])]


@register_case(*DEFAULT_ARGS)
def long_table_lookups(x, m, i):
    table = LONG_TABLE[:, None] * m
    rows = table[23 * i], table[29 * i - 5, i % 3], table.T[..., 17 * i], jnp.tile(table[:20], 2)[7 * i]
    return *rows, lax.dynamic_slice(table, (30 * i, np.int32(1), np.int32(2)), (1, 2, 3)), (table > 0)[9 * i]


@register_case(*DEFAULT_ARGS)
def gradient_of_row_lookup(x, m, i):
    return jax.grad(lambda m: ((LONG_TABLE[:, None] * m)[23 * i] ** 2).sum())(m)


@register_case(*DEFAULT_ARGS)
def updates(x, m, i):
    windows = lax.dynamic_update_slice(x, x[:2], (i,)), lax.dynamic_slice(x, (i,), (2,))
    return x.at[i].add(1), x.at[i + 3].set(7), m.at[:, i].set(x[:3]), m.at[i % 3, i].add(x[0]), x.at[1:].mul(2), windows


@register_case(*DEFAULT_ARGS)
def control_flow(x, m, i):
    doubled = while_rarely(lambda c: c[0] < jnp.exp(3 * x[0]), lambda c: (2 * c[0], c[1] + m), (1.0, m))
    counted = lax.while_loop(lambda c: c < i, lambda c: c + 1, 0)
    scanned = lax.scan(lambda c, row: ((c[1], c[0] + row.sum()), c[0]), (np.float32(0),) * 2, m, reverse=True)
    fixed = lax.fori_loop(0, 3, lambda j, c: lax.cond(j > 0, lambda: c + x[j], lambda: 0 * c), np.float32(0))
    return doubled, counted, scanned, fixed, lax.switch(i, [lambda: x, lambda: -x, lambda: jnp.ones(5, "f4")])


@register_case(*DEFAULT_ARGS)
def vmap_fallbacks(x, m, i):
    solved = jnp.linalg.solve(m @ m.T + jnp.eye(3, dtype="f4"), x[:3])
    drawn = jax.random.normal(jax.random.fold_in(jax.random.key(0), i), (2,))
    return solved, drawn, jnp.sort(x), jax.nn.softmax(x), jax.nn.relu(x), jax.grad(lambda x: x[i] * x[1:].max())(x)


@register_case(X, M)
def floats(x, m):
    unary = """abs cbrt ceil cos erf exp exp2 expm1 floor is_finite logistic neg round sign sin square stop_gradient
    tanh"""
    binary = "add atan2 div eq ge gt le lt max min mul ne rem sub"
    y = abs(x)
    return (
        [getattr(lax, name)(x) for name in unary.split()],
        [getattr(lax, name)(m, x[None]) for name in binary.split()],
        [
            lax.log(y),
            lax.log1p(y),
            lax.sqrt(y),
            lax.rsqrt(y),
            lax.erf_inv(y / 9),
            y ** x[0],
            x**-3,
            materialize(x.copy()),
        ],
        [lax.clamp(-y[0], m, y[1]), lax.select(x[0] > 0, m, -m), lax.optimization_barrier((x, TABLE))],
        [lax.round(jnp.floor(4 * x) / 2, method) for method in lax.RoundingMethod],
    )


@register_case(RNG.integers(-128, 128, (RUN_COUNT, 20), "i1"), RNG.integers(0, 2**32, (RUN_COUNT, 20), "u4"), X)
def integers(small, bits, x):
    shift = small & 7
    return (
        [small ^ shift, ~small | shift, small << shift, small >> shift, bits >> 3, small // 7, small % -3, abs(small)],
        [lax.reduce_sum(small, (0,)), lax.reduce_prod(bits | 1, (0,)), lax.cumsum(small), small @ small, bits @ bits],
        [lax.reduce_and(bits | 77, (0,)), lax.reduce_or(small & 5, (0,)), small.argmax(), bits.argmin(), bits.max()],
        [lax.bitcast_convert_type(x, to) for to in ("i4", "u1")],
        [lax.bitcast_convert_type(small.reshape(5, 4), "i4"), lax.bitcast_convert_type(x[0], "u1"), x.astype("i4")],
        [lax.dot(small, small, preferred_element_type=to) for to in ("i4", "f4")],
        lax.select_n((shift % 3).astype("i4"), small, shift, -small),
    )


@register_case(M > 0, INDEX)
def booleans(b, i):
    return b.max(0), b.min(), b.argmax(1), b.argmin(0), b @ b.T, b[i], b.at[i].set(True)


@register_case(SPECIAL_FLOATS, INDEX)
def nans_and_ties(m, i):
    extremes = m.max(1), m.min(0), m.argmax(1), m.argmin(1), jnp.tile(m[0], 9).argmax(), m.sum(0), m.cumsum(1)
    return extremes, m[i], m[0, i], m.at[i].set(1), m.at[i, i].add(m[0, 0]), m @ m[0]


@register_case(draw_normal(RUN_COUNT, 300))
def narrow_argmax(x):
    return lax.argmax(x, 0, "u1"), lax.argmin(x[:128], 0, "i1"), lax.argmax(x[:127], 0, "i1"), lax.argmax(x, 0, "i2")


@register_case(M)
def unusual_layouts(m):
    return (
        [lax.reshape(m, (5, 3), (1, 0)), lax.slice(m, (0, 1), (3, 5), (2, 3)), lax.rev(m, (0, 1)), m[None, :, None].T],
        [lax.pad(m, m[0, 0], [(1, 0, 1), (0, 0, 0)]), lax.pad(m, np.float32(7), [(-1, 2, 0), (1, -2, 2)])],
        [jnp.stack([m, TABLE[0]], -1), jnp.unstack(m, axis=-1), jnp.split(m, [2], -1), lax.squeeze(m[:, :1], (-1,))],
        [lax.broadcast_in_dim(m[:1], (4, 2, 5), (0, 2)), lax.reduce_sum(m, ()), lax.reduce_max(m, (1, 0))],
        [lax.dynamic_slice(m[0, 0], (), ()), lax.dynamic_update_slice(m[0, 0], m[1, 1], ())],
    )


@register_case(
    draw_normal(RUN_COUNT, 2, 3, 4), draw_normal(RUN_COUNT, 4, 20, 2), draw_normal(RUN_COUNT, 20, dtype="f8")
)
def unusual_products(a, b, double):
    return (
        [lax.dot_general(a, b, (((2,), (0,)), ((0,), (2,)))), lax.dot_general(a, b, (((2, 0), (0, 2)), ((), ())))],
        [lax.dot_general(a[0, 0], b[0], (((), ()), ((), ()))), lax.dot_general(b, b, (((1,), (1,)), ((2, 0), (2, 0))))],
        [
            jnp.einsum("atb,at->ab", b, LONG_TABLE[:20, :4].T),
            double @ double,
            b[0].T @ double,
            double.sum(),
            double.cumsum(),
        ],
        [lax.dot(b[0].T, b[1], preferred_element_type="f8"), lax.dot(a[0], a[1].T, precision="F32_F32_F32")],
    )


def indexing(x, long, i):
    """Index by an integer of any dtype and value: with NumPy's negative indices, and directly with the primitives."""
    raw = {"allow_negative_indices": False}
    zero = jnp.zeros((), i.dtype)
    dimensions = lax.ScatterDimensionNumbers((), (0,), (0,))
    return (
        [lax.dynamic_slice(table, (i,), (1,), **raw) for table in (x, LONG_TABLE[:, 0], long[:40])],
        [lax.dynamic_update_slice(table, x[:1] + 9, (i,), **raw) for table in (x, long[:100])],
        lax.dynamic_update_slice(jnp.stack([x, x]), x[None] + 9, (i, zero), **raw),
        [lax.scatter_add(x, i[None], x[0], dimensions, mode=mode) for mode in ("drop", "clip")],
        [x[i], jnp.arange(5.0)[i - 1], x.at[i].set(9), x.at[i].get(mode="fill")],
    )


for dtype in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"):
    limits = np.iinfo(dtype)
    edge_values = [0, 1, 4, 5, 99, -1, -5, -7, limits.min, limits.max, limits.max // 2 + 2, 2**32 + 1]
    indices = np.array([x % 2**64 for x in edge_values], "u8").astype(dtype)
    register_case(X, draw_normal(RUN_COUNT, 100), indices, name=f"indexing_{dtype}")(indexing)


@register_case(draw_normal(RUN_COUNT, 300), RNG.integers(0, 44, RUN_COUNT, "u1"))
def narrow_index_on_long_axis(x, i):
    dimensions = lax.ScatterDimensionNumbers((), (0,), (0,))
    return (
        lax.dynamic_update_slice(x, x[:1] + 9, (i,)),
        lax.scatter_add(x, i[None], x[0], dimensions, mode="promise_in_bounds"),
        lax.scatter(x, i[None], x[0], dimensions, mode="promise_in_bounds"),
    )


@register_case(X, M)
def shared_indices(x, m):
    def index_at(i):
        return lax.dynamic_update_slice(x, x[:2] + 9, (i,)), lax.dynamic_slice(x, (i,), (2,)), m.at[1, i].add(x[0])

    return lax.map(index_at, jnp.array([-12, -7, -5, -1, 0, 3, 4, 9]))


@register_case(X, M, np.arange(-6, 6, dtype="i4"))
def scatters(x, m, i):
    swapped = lax.ScatterDimensionNumbers((), (0, 1), (1, 0))
    window = lax.ScatterDimensionNumbers((0,), (), (0,))
    return (
        [x.at[i].apply(jnp.sin), m.at[i].apply(jnp.exp), x.at[2].apply(jnp.cos), x.at[i].min(0), x.at[i].mul(3)],
        [m.at[i, -i].set(9, mode=mode) for mode in ("clip", "drop", "fill")],
        [x.at[i].add(1, wrap_negative_indices=False), x.at[jnp.array([i, i, 0])].add(x[:3]), m.at[i, 1:3].set(x[:2])],
        [lax.scatter(m, jnp.array([i, 1], "i4"), x[0], swapped), lax.scatter_add(x, i[None], x[:2], window)],
        [jnp.zeros(5).at[i].set(1), jax.vmap(lambda row, j: row.at[j].add(1))(m, i + jnp.arange(3))],
    )


def low_precision_accumulation(x, i):
    ones = jnp.ones(1000, x.dtype) + 0 * x[0]
    sums = lax.cumsum(ones), ones.sum(), ones @ ones, ones[:16] @ (ones[:16] * 33), jnp.tile(ones, (2, 1)) @ ones
    return sums, x.prod(), x.max(), x * x, x[i], x.at[i].add(1), x[::-1]


for dtype in (jnp.bfloat16, jnp.float16):
    register_case(X.astype(dtype), INDEX, name=f"low_precision_{dtype.__name__}")(low_precision_accumulation)
register_case(X + 1j * X[::-1], INDEX, name="low_precision_complex64")(low_precision_accumulation)


@register_case(np.full(RUN_COUNT, 0.1, "f4"))
def long_cumsum(x):
    return jnp.full(200_000, x).cumsum()[-1]


@register_case(INDEX)
def keys(i):
    key = jax.random.fold_in(jax.random.key(0), i)
    many = jax.random.split(key, 4)
    iterated = while_rarely(lambda c: c[0] < i, lambda c: (c[0] + 1, jax.random.split(c[1])[0]), (0, key))[1]
    chosen = lax.cond(i > 1, lambda: key, lambda: jax.random.key(1))
    outputs = many[i], many.at[i].set(key), many.reshape(2, 2).T, jnp.stack([key, many[0]]), iterated, chosen
    return [jax.random.key_data(x) for x in outputs], many == many[i]


@register_case(X, np.zeros((RUN_COUNT, 0, 3), "f4"), INDEX)
def empty(x, empty_array, i):
    return (
        [
            empty_array.sum(0),
            empty_array.prod(),
            empty_array.max(1),
            empty_array.argmax(1),
            empty_array.cumsum(0),
            empty_array.cumsum(1),
        ],
        [
            empty_array.T @ empty_array,
            empty_array @ x[:3],
            empty_array[:, i],
            empty_array.at[:, i].set(1),
            jnp.append(x, empty_array),
        ],
        [lax.dynamic_slice(x, (i,), (0,)), lax.dynamic_update_slice(x, x[:0], (i,)), jnp.pad(empty_array, 1)],
        lax.scan(lambda c, row: (c + row.sum(), c), x[0], empty_array),
    )


@register_case(X, INDEX)
def nested_control(x, i):
    def branch_on_parity(c):
        return lax.cond(c[0] % 2 == 0, lambda: lax.fori_loop(0, c[0], lambda j, y: y + x[j], c[1]), lambda: -c[1])

    delayed_dependence = lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, c[2], c[3], x), (0, *[jnp.zeros(5, "f4")] * 3)
    )
    divergent_through_carry = lax.while_loop(
        lambda c: c[0] < 6, lambda c: (c[0] + c[1], i + 1), (np.int32(0), np.int32(1))
    )
    nested = while_rarely(lambda c: c[0] < i, lambda c: (c[0] + 1, branch_on_parity(c)), (0, x))
    unrolled = lax.scan(lambda c, _: (c * x, c.sum()), jnp.ones(5, "f4"), length=5, unroll=2)
    return (
        delayed_dependence,
        divergent_through_carry,
        nested,
        unrolled,
        lax.switch(3 * i - 4, [jnp.sin, jnp.cos, jnp.tanh], x),
    )


@register_case(draw_normal(RUN_COUNT, 2, 4, 4, dtype="f8"), draw_normal(RUN_COUNT, 2, 4, 4, dtype="f8"))
def small_factorisations(a, b):
    definite = a @ a.mT + jnp.eye(4)
    well_conditioned = a + 5 * jnp.eye(4)
    factors = [lax.linalg.cholesky(x, symmetrize_input=False) for x in (definite + jnp.triu(b, 1), a + 2 * jnp.eye(4))]
    solved = [
        lax.linalg.triangular_solve(
            well_conditioned,
            b[..., :3] if left else b[:, :3],
            left_side=left,
            lower=lower,
            transpose_a=transpose,
            unit_diagonal=unit,
        )
        for left, lower, transpose, unit in itertools.product([False, True], repeat=4)
    ]
    return factors, solved, lax.linalg.triangular_solve(5 * np.eye(4) + 1, b[0], left_side=True)


@register_case(X, INDEX)
def refs(x, i):
    ref = jax.new_ref(x)
    ref[i] = 9.0
    ref[1:3] += x[:2]
    before = ref[...]
    lax.fori_loop(0, 3, lambda j, _: ref.__setitem__(j, ref[j + 1] * 2), None)

    @jax.jit
    def add_with_local_ref(y):
        local_ref = jax.new_ref(y)
        jax.ref.addupdate(local_ref, 0, y[1])
        return jax.freeze(local_ref)

    return before, ref[...], lax.scan(lambda y, _: (add_with_local_ref(y), y[0]), x, length=2)


@register_case(X, INDEX)
def high_level_primitives(x, i):
    grid = jnp.sort(x)
    key = jax.random.fold_in(jax.random.key(0), i)
    return (
        [jnp.searchsorted(grid, x + 0.1, method=method) for method in ("scan", "sort", "compare_all")],
        [jnp.interp(x[0] / 2, grid, x), jnp.digitize(x[i], np.arange(-2.0, 3)), jnp.frexp(x)],
        [jnp.nonzero(x > 0, size=3), jnp.ldexp(x, i), jax.random.choice(key, 5, (3,), p=jax.nn.softmax(x))],
    )


@register_case(X, INDEX)
def derivatives(x, i):
    @jax.custom_vjp
    def clip_gradient(y):
        return y

    clip_gradient.defvjp(lambda y: (y, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))

    def compute_loss(y):
        step = jax.checkpoint(lambda c, z: (jnp.tanh(c * z + y[i]), None))
        return lax.scan(step, y[0], clip_gradient(y))[0] + y.at[i].set(0).cumsum().prod() + jax.nn.relu(y) @ y

    return jax.value_and_grad(compute_loss)(x)
