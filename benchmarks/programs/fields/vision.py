"""Vision."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.programs.common import normal, program, scaled, uniform


@program
def harris_corners(rng, size):
    """Sobel gradients of a colour image, their blurred products, and the corner response."""

    def convolve(image, kernel):
        return jax.scipy.signal.convolve2d(image, kernel, mode="same")

    def fn(image):
        grey = image.astype(jnp.float32) @ jnp.array([0.299, 0.587, 0.114]) / 255
        sobel = jnp.outer(jnp.array([1.0, 2, 1]), jnp.array([1.0, 0, -1]))
        dx, dy = convolve(grey, sobel), convolve(grey, sobel.T)
        xx, xy, yy = (convolve(product, jnp.ones((3, 3)) / 9) for product in (dx * dx, dx * dy, dy * dy))
        return xx * yy - xy**2 - 0.04 * (xx + yy) ** 2

    return fn, (rng.integers(0, 256, (4 + scaled(371, size), 499, 3), dtype=np.uint8),)


@program
def box_matching(rng, size):
    """The best ground-truth box for each anchor, by intersection over union."""

    def area(boxes):
        return jnp.prod(boxes[:, 2:] - boxes[:, :2], axis=-1)

    def fn(anchors, truth):
        low = jnp.maximum(anchors[:, None, :2], truth[None, :, :2])
        high = jnp.minimum(anchors[:, None, 2:], truth[None, :, 2:])
        overlap = jnp.prod(jnp.clip(high - low, 0), axis=-1)
        iou = overlap / (area(anchors)[:, None] + area(truth) - overlap)
        return iou.max(1), jnp.where(iou.max(1) > 0.3, iou.argmax(1), -1)

    def boxes(n):
        corner = uniform(rng, 0, 200, n, 2)
        return np.hstack([corner, corner + uniform(rng, 20, 100, n, 2)])

    return fn, (boxes(scaled(8732, size)), boxes(43))


@program
def flow_warp(rng, size):
    """Bilinear sampling of an image along an optical flow."""

    def fn(image, flow):
        grid = jnp.stack(jnp.meshgrid(*map(jnp.arange, image.shape[:2]), indexing="ij"))
        at = list(grid + jnp.moveaxis(flow, -1, 0))
        sample = lambda plane: jax.scipy.ndimage.map_coordinates(plane, at, order=1, mode="nearest")
        return jax.vmap(sample, 2, 2)(image)

    height = scaled(271, size)
    return fn, (normal(rng, height, 481, 3), 4 * normal(rng, height, 481, 2))


@program
def volume_rendering(rng, size):
    """Alpha compositing of the samples along each ray of a radiance field."""

    def fn(density, colour, depth):
        gaps = jnp.diff(depth, append=depth[:, -1:] + 1)
        alpha = 1 - jnp.exp(-jax.nn.softplus(density) * gaps)
        clear = jnp.cumprod(jnp.concatenate([jnp.ones_like(alpha[:, :1]), 1 - alpha[:, :-1]], 1), axis=1)
        weight = alpha * clear
        return jnp.sum(weight[..., None] * jax.nn.sigmoid(colour), 1), jnp.sum(weight * depth, 1)

    n = scaled(3001, size)
    return fn, (normal(rng, n, 67), normal(rng, n, 67, 3), np.sort(uniform(rng, 2, 6, n, 67)))
