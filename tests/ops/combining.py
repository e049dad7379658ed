"""Operations that combine many elements: reductions, windows, prefixes, products and sorts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.ops.case import case, grad_of, indices, within
from tests.ops.elementwise import BOOL, DTYPES, FLOATS
from tests.support import INF, SPECIAL, assert_same, f32, normal
from tests.support import whole_numbers as whole

ROUNDED = within(2e-5, 2e-5)
CUBE, WIDE, TALL = whole(5, 19, 37), whole(3, 4099), whole(4099, 3)
IMAGES = whole(2, 11, 13, 5)


def _layer_norm(x, gain):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * gain


def _reductions():
    def siblings(x, axes):
        return (x * x).sum(axes), x.max(axes), (x + 1).min(axes), (x > 8).any(axes), (x > -9).all(axes)

    for axes in [(), 0, 1, 2, (0, 1), (0, 2), (1, 2), None]:
        yield case(f"siblings over {axes}", functools.partial(siblings, axes=axes), CUBE)
    for x in (CUBE, WIDE, TALL):
        for axis in (0, -1, None):
            first_extremes = lambda x, axis=axis: (x.argmax(axis), x.argmin(axis), x.sum(axis))
            yield case(f"argmax of {x.shape} over {axis}", first_extremes, x)
    for dtype in DTYPES:
        # Small enough that a sum is exact in bfloat16.
        x = (whole(7, 67) > 6 if dtype == BOOL else whole(7, 67) // 5).astype(dtype)
        plain = lambda x: [
            (x.sum(a, x.dtype), x.max(a), x.min(a), x.argmax(a), x[:, :5].prod(a)) for a in (0, 1)
        ]
        yield case(f"reductions of {dtype}", plain, x)
        if dtype not in FLOATS:
            ufuncs = jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor
            yield case(f"bitwise reductions of {dtype}", lambda x, u=ufuncs: [f.reduce(x, 1) for f in u], x)

    largest_size = lambda a, b: lax.max(lax.abs(a), lax.abs(b))
    yield case("own combiner", lambda x: lax.reduce(x, 0.0, largest_size, (0, 2)), CUBE)
    sum_and_max = lambda a, b: (a[0] + b[0], lax.max(a[1], b[1]))
    yield case("two values", lambda x: lax.reduce((x, x * 2), (0.0, -INF), sum_and_max, (1,)), CUBE)
    nearest = lambda a, b: ((a[:, None] - b) ** 2).sum(-1).argmin(1)
    yield case("pairwise", nearest, whole(131, 3), whole(67, 3, seed=1))
    yield case("reduce, broadcast, reduce", lambda x: (x - x.max(1, keepdims=True)).sum(0) * x.min(), CUBE)
    x, gain = normal(67, 131), normal(131, seed=1)
    for axis in (0, 1):
        softmax = functools.partial(jax.nn.softmax, axis=axis)
        yield case(f"softmax over {axis}", softmax, x, compare=ROUNDED)
        yield case(f"softmax gradient over {axis}", grad_of(softmax), x, compare=ROUNDED)
    backward = lambda x, gain: jax.vjp(_layer_norm, x, gain)[1](x[::-1])
    yield case("layer norm with column sums", backward, x, gain, compare=ROUNDED)
    loss = lambda x, labels: (jax.nn.one_hot(labels, 131) * jax.nn.log_softmax(x)).sum()
    yield case("cross-entropy", jax.value_and_grad(loss), x, indices(0, 131, 67), compare=ROUNDED)


def _windows():
    def pool(init, op, window, strides, padding, *dilations):
        return lambda x: lax.reduce_window(
            x * 2, init, op, (1, *window, 1), (1, *strides, 1), padding, *dilations
        )

    distinct = np.random.default_rng(0).permutation(IMAGES.size).reshape(IMAGES.shape).astype(f32)
    for name, init, op in [("max", -INF, lax.max), ("min", INF, lax.min), ("sum", 0.0, lax.add)]:
        for shape in [((2, 2), (2, 2), "VALID"), ((3, 4), (2, 1), "SAME")]:
            yield case(f"{name} pool {shape}", pool(init, op, *shape), IMAGES)
            yield case(f"{name} pool gradient {shape}", grad_of(pool(init, op, *shape)), distinct)
    yield case("max pool gradient with ties", grad_of(pool(-INF, lax.max, (3, 3), (2, 2), "SAME")), IMAGES)
    padding = (0, 0), (2, 1), (0, 3), (0, 0)
    yield case(
        "dilated pool", pool(0.0, lax.add, (2, 3), (1, 2), padding, (1, 2, 1, 1), (1, 1, 2, 1)), IMAGES
    )

    def convolve(strides=(1, 1), padding="SAME", **options):
        layout = "NHWC", "HWIO", "NHWC"
        return lambda x, taps: lax.conv_general_dilated(
            x, taps, strides, padding, dimension_numbers=layout, **options
        )

    depthwise, taps = convolve(feature_group_count=5), whole(3, 3, 1, 5, seed=1)
    yield case("depthwise", depthwise, IMAGES, taps)
    yield case("depthwise gradient", grad_of(depthwise), IMAGES, taps)
    yield case("depthwise, two each", convolve((2, 1), feature_group_count=5), IMAGES, whole(2, 3, 1, 10))
    dilated = convolve(padding=((2, 0), (-1, 1)), lhs_dilation=(2, 1), rhs_dilation=(1, 2))
    yield case("dilated convolution", dilated, IMAGES[..., :2], whole(2, 2, 2, 3))
    for taps, spreads, padding in [
        ((4, 4), (2, 2), ((2, 2), (2, 2))),
        ((3, 5), (2, 3), ((1, 2), (4, -1))),
        ((1, 2), (3, 4), ((0, 3), (7, 0))),
        ((3, 3), (1, 2), ((-1, 1), (-3, 2))),
    ]:
        transposed = convolve(padding=padding, lhs_dilation=spreads)
        yield case(f"transposed convolution, {taps} taps", transposed, IMAGES, whole(*taps, 5, 9))
    mixed = convolve((2, 1), ((1, 1), (2, 1)), lhs_dilation=(3, 2))
    yield case("transposed convolution with a stride", mixed, IMAGES, whole(3, 3, 5, 4))
    yield case("strided convolution's gradient", grad_of(convolve((2, 2))), IMAGES, whole(3, 3, 5, 8))
    upsampled = lambda x, taps: lax.conv_general_dilated(x, taps, (1,), [(2, 2)], (2,))
    spoilt = np.float32([[[1, 2, np.nan, 3, 4]]]), np.float32([[[1, 2, 3]]])
    reach = lambda *_: np.float32([[[3, 2, 7, 4, np.nan, np.nan, np.nan, 6, 15, 8, 4]]])
    yield case("a NaN reaches only its own taps", upsampled, *spoilt, reference=reach)
    yield case(
        "a shallow product with a strided factor", lambda x, y: x @ y.T, whole(40, 3), whole(70, 3, seed=1)
    )
    narrowed = lambda x, y: lax.dot(x, y, preferred_element_type=np.float32)
    close, exact = np.float64([[1 + 2**-30, -1]] * 9), lambda x, y: x @ y
    yield case("a narrow result rounds sums, not factors", narrowed, close, np.ones(2), reference=exact)
    yield case("1-D convolution", lambda x, taps: jnp.convolve(x, taps), whole(131), whole(5, seed=1))


def _prefixes():
    for x in (CUBE, WIDE, TALL):
        for axis in range(x.ndim):
            both_ways = lambda x, a=axis: [
                op(x * 2, a, back) for op in (lax.cumsum, lax.cummax) for back in (False, True)
            ]
            yield case(f"cumsum and cummax of {x.shape} along {axis}", both_ways, x)
    yield case("cummin with NaN", lambda x: lax.cummin(x, 1), np.stack([SPECIAL, SPECIAL[::-1]]))
    yield case("cumprod", lambda x: jnp.cumprod(x | 1, 1), whole(5, 37, dtype=np.int32))
    yield case("cumlogsumexp", lambda x: lax.cumlogsumexp(x, 1), normal(19, 37), compare=ROUNDED)
    yield case("cumsum gradient", grad_of(lambda x: jnp.cumsum(x, 1)), CUBE)
    yield case("associative_scan", lambda x: lax.associative_scan(jnp.add, x, axis=1), CUBE)


def _products():
    products = {
        "i,i": [(1031,), (1031,)],
        "ij,j": [(131, 67), (67,)],
        "i,ij": [(131,), (131, 67)],
        "i,j": [(19,), (37,)],
        "ij,jk": [(5, 7), (7, 3)],
        "bij,bjk->bik": [(131, 3, 4), (131, 4, 2)],
        "bji,bj->bi": [(131, 5, 3), (131, 5)],
        "ibj,kjb->bki": [(3, 19, 2), (4, 2, 19)],
    }
    for spec, (left, right) in products.items():
        yield case(
            spec, lambda a, b, spec=spec: jnp.einsum(spec, a + 1, b) * 2, whole(*left), whole(*right, seed=1)
        )
    widening = lambda a: jnp.matmul(a, a.T, preferred_element_type=np.int32)
    yield case("int8 into int32", widening, whole(5, 7, dtype=np.int8) * 13)
    yield case("bfloat16 sums in float32", lambda a: a @ a, np.ones(1032, jnp.bfloat16))
    yield case("product gradient", grad_of(jnp.matmul), whole(67, 3, 4), whole(4, 2))


def _sorts():
    for length in (1, 2, 7, 16, 33):
        x = whole(37, length)
        yield case(
            f"sort {length}", lambda x: (jnp.sort(x), jnp.argsort(x), jnp.argsort(x.T, 0, descending=True)), x
        )
        yield case(f"top_k of {length}", lambda x: lax.top_k(x, min(3, x.shape[1])), x + 20)
    yield case("sort special values", jnp.sort, np.stack([SPECIAL, SPECIAL[::-1]]), compare=assert_same)
    yield case(
        "two keys", lambda a, b: lax.sort((a // 4, b, a), num_keys=2), whole(19, 9), whole(19, 9, seed=1)
    )
    yield case("sort int8", jnp.sort, whole(67, 5, dtype=np.int8))
    yield case("median", lambda x: jnp.median(x, 1), whole(37, 6))
    yield case("sort gradient", grad_of(jnp.sort), normal(37, 6))


FAMILIES = {
    "reductions": list(_reductions()),
    "windows": list(_windows()),
    "prefixes": list(_prefixes()),
    "products": list(_products()),
    "sorts": list(_sorts()),
}
