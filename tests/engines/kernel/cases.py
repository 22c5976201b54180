"""The differential cases of all engines, plus cases for primitives that only the kernel engine has rules for."""

import jax
import jax.numpy as jnp
import numpy as np
from engines import differential
from engines.differential import INDEX, RUN_COUNT, SPECIAL_FLOATS, TABLE, DifferentialCase, M, X
from jax import lax

from pmjax.engines.hints import while_rarely

RNG = np.random.default_rng(1)
CASES = dict(differential.CASES)


def register_case(*args):
    def register(function):
        CASES[function.__name__] = DifferentialCase(function, args)

    return register


def draw_normal(*shape, dtype="f4"):
    return RNG.normal(size=(RUN_COUNT, *shape)).astype(dtype)


def draw_edge_integers(dtype, *shape):
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, 8, 31, 32, 33, 63, 64, -1, -2, limits.min, limits.min + 1, limits.max]
    return RNG.choice(np.array([x % 2**64 for x in values], "u8").astype(dtype), (RUN_COUNT, *shape))


@register_case(*(draw_edge_integers(dtype, 2, 30) for dtype in ("i1", "u2", "i4", "u4", "i8", "u8")))
def integer_edges(*arrays):
    binary = "add sub mul div rem shift_left shift_right_logical shift_right_arithmetic max lt"
    unary = "neg sign population_count clz square"
    return [
        [getattr(lax, name)(*x) for name in binary.split()]
        + [getattr(lax, name)(x[0]) for name in unary.split()]
        + [abs(x[0]), x[0] ** 3, x[0] + 1 > x[0], x.astype("i2"), x.astype("f4"), lax.reduce_xor(x, (1,))]
        for x in arrays
    ]


@register_case(
    RNG.choice(
        np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, 2.5, -300, 2**31, 3e9, -1e30]), (RUN_COUNT, 2, 20)
    )
)
def float_edges(double):
    binary = "add mul div rem pow max min eq ne le atan2"
    unary = "lgamma sign log log1p sqrt rsqrt exp expm1 logistic tanh is_finite erf_inv floor round"
    return [
        [getattr(lax, name)(*x) for name in binary.split()]
        + [getattr(lax, name)(x[0]) for name in unary.split()]
        + [x.astype(dtype) for dtype in "? i1 u1 i4 u4 i8 u8".split()]  # noqa: SIM905
        + [jnp.signbit(y) & (y == 0) for y in (lax.max(*x), lax.min(*x), jnp.maximum(x, 0), jnp.minimum(-0.0, x))]
        + [0 * x, x * jnp.eye(2, 20, dtype=x.dtype), x**0, lax.clamp(x[0], x[1], x[0, ::-1]), lax.cummax(x, 1)]
        for x in (double, double.astype("f4"))
    ]


@register_case(RNG.choice([0.0, -0.0], (RUN_COUNT, 2, 3)))
def signed_zeros(double):
    return [
        [jnp.signbit(y) for y in (lax.max(*x), lax.min(*x), x.max(1), x.min(1), lax.clamp(x[0], x[1], x[0, ::-1]))]
        for x in (double, double.astype("f4"))
    ]


@register_case(X)
def special_functions(x):
    small = jnp.tanh(x) * 0.9
    names = "acos asin asinh atan atanh cosh erfc sinh tan"
    return (
        [getattr(lax, name)(small) for name in names.split()],
        [lax.acosh(2 + small), jnp.log2(2 + small), lax.nextafter(x, small), jnp.polyval(x, x)],
        [lax.cumlogsumexp(x), lax.cumprod(x), lax.cummin(x, reverse=True), jnp.tile(x, 14).reshape(2, -1).cumsum(1)],
        [x**2.5, lax.pow(x, jnp.arange(5)), jnp.searchsorted(jnp.sort(x), small), jnp.empty(3) * 0],
        [lax.fma(x, small, x), lax.fmuladd(x, small, x)],
        [lax.eq_to_p.bind(x, x[::-1]), lax.lt_to_p.bind(x, small), jax.device_put(x)],
    )


@register_case(SPECIAL_FLOATS, M, draw_normal(70))
def sorting(ties, m, long):
    return (
        [jnp.argsort(ties), jnp.argsort(ties, 0, descending=True), jnp.sort(ties), jnp.sort(long), jnp.median(m)],
        [lax.sort((ties, m > 0, m), 1, num_keys=2), lax.top_k(ties, 3), lax.top_k(long, 4), lax.top_k(m.argsort(), 2)],
    )


@register_case(M, RNG.integers(-7, 8, (RUN_COUNT, 4, 2), "i4"))
def gathers_and_scatters(m, indices):
    rows, columns = indices.T
    modes = "clip", "fill"
    windows = lax.GatherDimensionNumbers((0, 2), (), (1, 0))
    patches = lax.ScatterDimensionNumbers((0, 2), (), (1, 0))
    return (
        [table.at[rows, columns].get(mode=mode) for mode in modes for table in (m, m > 0, jnp.asarray(TABLE))],
        [lax.gather(m, indices, windows, (2, 3), mode=mode) for mode in modes],
        [lax.scatter_add(m, indices, jnp.asarray(TABLE)[:, :2, :3].swapaxes(0, 1), patches, mode=x) for x in modes],
        [jnp.take_along_axis(m, indices[:3], 1), m.at[:, columns].max(0), m.at[rows].subtract(m[0]), m[:, columns]],
        jnp.bincount(abs(rows), length=5),
    )


@register_case(draw_normal(2, 4, 4, dtype="f8"), draw_normal(2, 4, 4, dtype="f8"), draw_normal(3, 5))
def linear_algebra(a, b, wide):
    well_conditioned = a + 5 * jnp.eye(4)
    flags = np.ndindex(2, 2, 2)
    options = [{"left_side": bool(i), "lower": bool(j), "transpose_a": bool(k)} for i, j, k in flags]
    return (
        [lax.linalg.triangular_solve(well_conditioned, b, **x) for x in options],
        [
            lax.linalg.triangular_solve(well_conditioned[0], b[0, :, :1], left_side=True, unit_diagonal=x)
            for x in (False, True)
        ],
        [jnp.linalg.cholesky(a @ a.mT + jnp.eye(4)), jnp.linalg.cholesky(a + 2 * jnp.eye(4))],  # the second often fails
        [lax.linalg.lu(x) for x in (a, wide, wide.T, wide.at[:, 0].set(0))],
        [jnp.linalg.inv(well_conditioned), jnp.linalg.slogdet(a), jnp.linalg.solve(well_conditioned[0], b[0, 0])],
    )


@register_case(INDEX, draw_edge_integers("i8"))
def random_draws(i, seed):
    key = jax.random.key(seed)
    bits = [jax.random.bits(key, (2, 3), dtype) for dtype in ("u1", "u2", "u4", "u8")]
    many = jax.vmap(lambda key: jax.random.uniform(key, (2,)))(jax.random.split(jax.random.key(i - 1), 3))
    return bits, many, jax.random.categorical(key, jnp.zeros(5)), jax.random.bernoulli(key, 0.3, (4,))


@register_case(draw_normal(40), INDEX)
def warp_cooperative_rare_loop(x, i):
    """A rare loop of 0 to 3 iterations, whose body is large enough for the thread scope to use the whole warp."""
    scale = x[0]
    constant = jnp.asarray(differential.LONG_TABLE[:40, 0])

    def step(carry):
        n, y, total = carry
        return (
            n + 1,
            jnp.tanh(jnp.sin(y[:, None] * x + constant).mean(0) * scale + jnp.cos(y[:, None] - x).mean(1)),
            total + y.max(),
        )

    def run_loop(y, _):
        _, y, total = while_rarely(lambda c: c[0] < i, step, (0, y, scale))
        return y, total

    return lax.scan(run_loop, x, length=2)


@register_case(draw_normal(70), draw_normal(9))
def lane_arrays(long, short):
    """Arrays of several slots and of a part of one, which a loop updates in place or reads across lanes."""

    def step(_, carry):
        own, reversed_, small = carry
        weights = jnp.exp(own - own.max())
        return own + weights / weights.sum(), reversed_[::-1] + own, small * jnp.tanh(small.sum())

    return lax.fori_loop(0, 3, step, (long, long, short))


@register_case(draw_normal(20, 2), draw_normal(60))
def large_arrays(frequencies, weights):
    """Short reductions of a constant table to large arrays, which stay lazy, and reads along each of its axes."""
    table = jnp.sin(jnp.asarray(np.arange(2400, dtype="f4").reshape(20, 2, 60)))
    means = (frequencies[..., None] * table).sum(1)
    deviations = table - means[:, None]
    products = frequencies @ table[0]
    return (
        (deviations * weights).sum(2),
        deviations.max(2),
        means.sum(0),
        products.T @ frequencies,
        deviations.argmax(1),
    )


def apply_random_operation(rng, x, earlier_values):
    """Apply to the int32 matrix `x` a random one of the operations that the code generator fuses."""
    m, n = x.shape
    other = earlier_values[rng.integers(len(earlier_values))]
    k = int(rng.integers(1, 4))
    index = other.ravel()[0] % 9 - 2
    operations = [
        lambda: x.T,
        lambda: x.reshape(n, m),
        lambda: jnp.resize(x, (k + 1, 3)),
        lambda: x[::-1, n // 2 :: k],
        lambda: jnp.concatenate([x, jnp.resize(other, (k, n)), x[:1]])[:9],
        lambda: lax.pad(x, other[0, 0], [(k - 2, 1, k % 2), (1, 0, 0)])[:7, :7],
        lambda: jnp.stack([x, 3 * x], k - 1).reshape(-1, n)[:8],
        lambda: x * jnp.resize(other, (m, 1)) + jnp.arange(n, dtype="i4"),
        lambda: x @ jnp.resize(other, (n, k + 1)),
        lambda: jnp.where(x > x[index % m], x, x.cumsum(k % 2, dtype="i4")),
        lambda: x.at[:, index].add(x.max(1)),
        lambda: lax.dynamic_update_slice(x, x[: (m + 1) // 2, ::-1] + 1, (index, index)),
        lambda: lax.fori_loop(0, index % 3, lambda _, c: (c[1][::-1], c[0] + c[1]), (x, x - 1))[k % 2],
        lambda: lax.scan(lambda c, row: (row, c - row[::-1]), x[0], x, reverse=k == 1)[1],
        lambda: lax.cond(index > 1, lambda: x[:, ::-1], lambda: x + other.sum(dtype="i4")),
    ]
    return operations[rng.integers(len(operations))]()


@register_case(*RNG.integers(-9, 9, (2, RUN_COUNT, 3, 4), "i4"))
def random_chains(a, b, seed=0, length=50):
    rng = np.random.default_rng(seed)
    values = [a, b]
    for _ in range(length):
        values.append(apply_random_operation(rng, values[-1], values))
    return values[::-7]
