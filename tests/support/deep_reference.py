"""Plain PC on a chain, in 80-digit arithmetic, which no depth here can exhaust.

Each layer is a function of one sample, written with NumPy on arrays of `mpmath` numbers, together
with its own way back. Nothing here takes differences: it is the equations as they stand.
"""

import mpmath
import numpy as np

import deepity as dp

mpmath.mp.dps = 80
exact = np.frompyfunc(lambda x: mpmath.mpf(float(x)), 1, 1)
tanh, exp, erf = (np.frompyfunc(f, 1, 1) for f in (mpmath.tanh, mpmath.exp, mpmath.erf))


def _tanh(x):
    y = tanh(x)
    return y, lambda g: g * (1 - y * y)


def _relu(x):
    return x * (x > 0), lambda g: g * (x > 0)


def _gelu(x):
    below = (1 + erf(x / mpmath.sqrt(2))) / 2
    return x * below, lambda g: g * (below + x * exp(-x * x / 2) / mpmath.sqrt(2 * mpmath.pi))


def _norm(x):
    centred = x - x.sum() / len(x)
    size = mpmath.sqrt((centred * centred).sum() / len(x) + 0.5)
    y = centred / size
    return y, lambda g: (g - g.sum() / len(x) - y * (g * y).sum() / len(x)) / size


def _pool(x):
    """The largest of each element and its two neighbours."""
    winners = [
        max(range(max(i - 1, 0), min(i + 2, len(x))), key=x.__getitem__) for i in range(len(x))
    ]
    return x[winners], lambda g: np.array([g[np.equal(winners, i)].sum() for i in range(len(x))])


def norm(x):
    centred = x - dp.ops.mean(x, 1, keepdims=True)
    return centred / dp.ops.sqrt(dp.ops.mean(centred**2, 1, keepdims=True) + 0.5)


def pool(x):
    return dp.ops.max_pool2d(x.reshape(None, 1, -1, 1), (3, 1), 1, (1, 0)).reshape(None, -1)


ACTIVATIONS = {
    "tanh": (dp.TanH(), _tanh),
    "relu": (dp.ReLU(), _relu),
    "gelu": (dp.GeLU(), _gelu),
    "norm": (dp.Function(norm), _norm),
    "pool": (dp.Function(pool), _pool),
}


def graph_of(activations, skips, width):
    """State k is predicted from state k - 1 through an activation, and perhaps beside it too."""
    graph = dp.Graph().node("0", width)
    for k, (name, has_skip) in enumerate(zip(activations, skips, strict=True), 1):
        graph.node(str(k), width)
        graph.connect(
            str(k - 1), str(k), ACTIVATIONS[name][0], dp.Linear(width, width), name=str(k)
        )
        if has_skip:
            graph.connect(str(k - 1), str(k))
    return graph


def gradients(weights, activations, skips, x, y, steps, rate, is_chain):
    last, rate = len(activations), mpmath.mpf(float(np.float32(rate)))
    W, b = (
        {k: exact(weights[f"{k}.1.{p}"]) for k in range(1, last + 1)} for p in ("weight", "bias")
    )

    def predicted(k, below):
        a, back = ACTIVATIONS[activations[k - 1]][1](below)
        mu = W[k].dot(a) + b[k] + below * int(skips[k - 1])
        return mu, a, lambda e: back(e.dot(W[k])) + e * int(skips[k - 1])

    z, layers = {0: exact(x)}, {}
    for k in range(1, last + 1):
        layers[k] = predicted(k, z[k - 1])
        z[k] = layers[k][0]
    z[last] = exact(y)
    for step in range(steps):
        before = dict(layers)
        for k in range(max(1, last - 1 - step), last):  # the rest have no error yet
            own = (layers if is_chain else before)[k][0]
            z[k] = z[k] + rate * (own - z[k] + before[k + 1][2](z[k + 1] - before[k + 1][0]))
            layers[k + 1] = predicted(k + 1, z[k])
    errors = {k: (mu - z[k], a) for k, (mu, a, _) in layers.items()}
    found = {f"{k}.1.weight": np.outer(e, a) for k, (e, a) in errors.items()}
    found |= {f"{k}.1.bias": e for k, (e, _) in errors.items()}
    return {key: x.astype(float) for key, x in found.items()}
