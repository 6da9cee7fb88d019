"""JAX: one jitted call, with a `fori_loop` and donated buffers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders import written_by_hand

ACTIVATIONS = {"tanh": jnp.tanh, "sigmoid": jax.nn.sigmoid, "relu": jax.nn.relu}
SLOPES = {
    "tanh": lambda z, a: 1 - a * a,
    "sigmoid": lambda z, a: a * (1 - a),
    "relu": lambda z, a: z > 0,
}


class Jax:
    exp, softmax, log_softmax = map(staticmethod, (jnp.exp, jax.nn.softmax, jax.nn.log_softmax))
    compiled = staticmethod(partial(jax.jit, donate_argnums=0))
    to_numpy, vjp = staticmethod(np.asarray), staticmethod(jax.vjp)
    join, zeros = staticmethod(jnp.concatenate), staticmethod(jnp.zeros)

    def __init__(self, activation, unrolled):
        self.activate, self.slope = ACTIVATIONS[activation], SLOPES[activation]
        self.unrolled = unrolled

    def array(self, values):
        return jnp.asarray(values, jnp.float32)

    def weight(self, values):
        return self.array(values.T if values.ndim == 2 else values)

    def activate_back(self, z, a, v):
        return v * self.slope(z, a)

    def linear(self, conv, a, weight, bias):
        if conv is None:
            return a.reshape(len(a), -1) @ weight + bias
        padding = [(conv.padding, conv.padding)] * 2
        return jax.lax.conv(a, weight, (conv.stride,) * 2, padding) + bias[:, None, None]

    def linear_back(self, conv, a, weight, v):
        return jax.vjp(lambda a: self.linear(conv, a, weight, jnp.zeros(1)), a)[1](v)[0]

    def linear_gradients(self, conv, a, weight, v):
        return jax.vjp(partial(self.linear, conv, a), weight, jnp.zeros(v.shape[1]))[1](v)

    def add_scaled(self, x, y, scale):
        return x + scale * y

    def noise(self, like, draw):
        return jax.random.normal(jax.random.fold_in(jax.random.key(0), draw), like.shape)

    def repeat(self, steps, step, carried):
        return jax.lax.fori_loop(0, steps, step, carried, unroll=self.unrolled)

    def scan(self, step, carried, xs):
        return jax.lax.scan(lambda c, x: (step(c, x), None), carried, xs, unroll=self.unrolled)[0]

    def trainable(self, weights, rate, decay):
        return weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.float32(1)

    def optimize(self, trainable, gradients, rate, decay):
        weights, mean, square, count = trainable
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
        square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, gradients)

        def moved(w, m, v):
            decayed = w * (1 - rate * decay) if w.ndim > 1 else w
            size = jnp.sqrt(v / (1 - 0.999**count)) + 1e-8
            return decayed - rate / (1 - 0.9**count) * m / size

        return jax.tree.map(moved, weights, mean, square), mean, square, count + 1


class JaxLayers(Jax):
    """What `layers.py` needs."""

    relu, sigmoid, tanh, silu = map(
        staticmethod, (jax.nn.relu, jax.nn.sigmoid, jnp.tanh, jax.nn.silu)
    )
    gelu = staticmethod(partial(jax.nn.gelu, approximate=False))
    hard_tanh, one_hot = staticmethod(jax.nn.hard_tanh), staticmethod(jax.nn.one_hot)
    permuted, indices = staticmethod(jnp.transpose), staticmethod(jnp.asarray)
    relu_in_place, fused_cells = relu, ()

    def __init__(self, unrolled):
        self.unrolled = unrolled

    def arranged(self, values, axes):
        return self.array(values.transpose(axes))

    def split(self, x, parts):
        return jnp.split(x, parts, -1)

    def dense(self, x, weight, bias):
        return x @ weight + bias

    def embedding(self, tokens, table):
        return table[tokens]

    def convolution(self, x, weight, bias, stride, pad, groups=1):
        if groups > 1:  # XLA's own depthwise convolutions are many times slower on the CPU
            side, (_, height, width, _) = len(weight), x.shape
            x = jnp.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
            ends = [n + 2 * pad - side + 1 for n in (height, width)]
            y = sum(
                x[:, i : i + ends[0] : stride, j : j + ends[1] : stride] * weight[i, j, 0]
                for i, j in np.ndindex(side, side)
            )
        else:
            y = jax.lax.conv_general_dilated(
                x, weight, (stride,) * 2, [(pad, pad)] * 2, None, None, ("NHWC", "HWIO", "NHWC")
            )
        return y if bias is None else y + bias

    def max_pool(self, x, size, stride, pad):
        if (stride, pad) == (size, 0):  # this form's gradient is the faster
            return self._tiles(x, size).max((2, 4))
        window = (1, size, size, 1), (1, stride, stride, 1), [(0, 0), *[(pad, pad)] * 2, (0, 0)]
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, *window)

    def avg_pool(self, x, size):
        return self._tiles(x, size).mean((2, 4))

    def _tiles(self, x, size):
        rows, columns = (n // size for n in x.shape[1:3])
        return x[:, : rows * size, : columns * size].reshape(len(x), rows, size, columns, size, -1)

    def layer_norm(self, x, weight, bias, eps):
        return jax.nn.standardize(x, epsilon=eps) * weight + bias

    def rms_norm(self, x, weight, eps):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight

    def group_norm(self, x, groups, weight, bias, eps):
        grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
        return jax.nn.standardize(grouped, (1, 3), epsilon=eps).reshape(x.shape) * weight + bias

    def batch_norm(self, x, weight, bias, eps):
        mean, gain = x.mean((0, 1, 2)), jax.lax.rsqrt(x.var((0, 1, 2)) + eps)
        return (x - mean) * (gain * weight) + bias, mean, gain

    def attention(self, q, k, v, causal):
        scores = q * q.shape[-1] ** -0.5 @ k.mT
        scores = jnp.where(jnp.tri(q.shape[-2], dtype=bool), scores, -1e30) if causal else scores
        powers = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        return powers @ v / powers.sum(-1, keepdims=True)


def prepare(case, unrolled=False):
    # On the CPU, XLA's convolutions are twenty times slower inside a loop.
    return written_by_hand(case, Jax, JaxLayers, unrolled or case.has_images)
