"""Every operation's value and gradient against PyTorch, interpreted and fused."""

from types import SimpleNamespace

import array_api_compat.torch
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from deepity import ops
from deepity.compiler.autodiff.gradients import backward
from deepity.compiler.ir.node import tracing
from deepity.compiler.ir.tables import Window
from deepity.compiler.trace import structured
from deepity.compiler.trace.batch import normal, zero_samples
from deepity.compiler.trace.ops import PUBLIC
from deepity.compiler.trace.tensor import Tensor
from deepity.runtime.devices import backend_for
from tests.support.compare import TOLERANCE, assert_close
from tests.support.programs import evaluate, with_gradients

ROWS = 7
WHOLE = np.array([-1.0, 0, 1, 2, 3, 2])
TABLE = np.arange(19.0)


def convolve(x, w, stride, padding):
    window = Window(x.dims[1:], w.dims[2:], stride, padding)
    return Tensor(structured.product(x.node, w.node, by=window), (w.dims[0], *window.slid))


def same(function, *shapes, shared=()):
    return function, function, shapes, shared


def named(name):
    return lambda x: getattr(ops, name)(x), getattr(torch, name), [(19,)], ()


CASES = {
    **{
        name: named(name)
        for name in ("abs", "square", "exp", "sin", "cos", "tanh", "sigmoid", "erf")
    },
    "log and sqrt": (
        lambda x: ops.log(ops.sqrt(x * x + 0.1)),
        lambda x: (x * x + 0.1).sqrt().log(),
        [(19,)],
        (),
    ),
    "softplus": (lambda x: ops.softplus(3 * x), lambda x: F.softplus(3 * x), [(19,)], ()),
    "arithmetic": same(lambda a, b: (2 - a) * -b / (3 + b * b) - -a + a**3 + 2**b, (70,), (70,)),
    "powers": same(lambda x: (x * x + 1) ** -2 + (x * x + 1) ** 0.3 + x**0, (5,)),
    "powers of zero": same(
        lambda x, p: (x * (x > 0)) ** 1.5 + (x * (x > 0)) ** (p * p + 1), (9,), (9,)
    ),
    "an array of powers": (
        lambda x: x**WHOLE + abs(x) ** (WHOLE / 4) + (x * (x > 0)) ** abs(WHOLE) + (WHOLE + 3) ** x,
        lambda x: (
            x ** (p := torch.tensor(WHOLE)) + abs(x) ** (p / 4) + x.relu() ** abs(p) + (p + 3) ** x
        ),
        [(6,)],
        (),
    ),
    "one-sided clip": (
        lambda x: ops.clip(x, 0.1, None) + ops.clip(x, max=0.5),
        lambda x: x.clamp(min=0.1) + x.clamp(max=0.5),
        [(19,)],
        (),
    ),
    "comparisons": same(lambda a, b: a * (a > b) + b * ((a <= 0.2) & (b != a)), (9,), (9,)),
    "clip": (lambda x: ops.clip(x, -0.3, 0.5), lambda x: x.clamp(-0.3, 0.5), [(19,)], ()),
    "constant array": (lambda x: TABLE * x, lambda x: torch.tensor(TABLE) * x, [(19,)], ()),
    "softmax": (lambda x: 30 * ops.softmax(x), lambda x: 30 * x.softmax(-1), [(83,)], ()),
    "log_softmax of channels": (
        lambda x: ops.log_softmax(x, 1),
        lambda x: x.log_softmax(1),
        [(5, 2, 3)],
        (),
    ),
    "sum of pixels": (lambda x: ops.sum(x, (2, 3)), lambda x: x.sum((2, 3)), [(5, 2, 3)], ()),
    "mean of one axis": (
        lambda x: x - ops.mean(x, 2, True),
        lambda x: x - x.mean(2, True),
        [(5, 4, 3)],
        (),
    ),
    "max of pixels": (lambda x: ops.max(x, (2, 3)), lambda x: x.amax((2, 3)), [(70, 4, 3)], ()),
    "min of all": (
        lambda x: ops.min(x, (1, 2), True),
        lambda x: x.amin((1, 2), True),
        [(17, 3)],
        (),
    ),
    "broadcast rows": same(lambda a, b, c: a * b + c, (5, 4, 3), (5, 1, 1), (1, 4, 3)),
    "broadcast shared": same(
        lambda x, a, b, c, d: x * a + b * x * c + d,
        (5, 4, 3),
        shared=[(5, 4, 3), (5, 1, 1), (3,), ()],
    ),
    "slices": same(lambda x: x[:, 1:, ::2] * x[..., :-1, 1:3], (5, 3)),
    "reshape": same(lambda x: x.reshape(x.shape[0], 6, 20)[:, 2], (4, 5, 6)),
    "permute": (
        lambda x: ops.permute_dims(x, (0, 3, 1, 2)),
        lambda x: x.permute(0, 3, 1, 2),
        [(2, 3, 4)],
        (),
    ),
    "concat": (
        lambda a, b: ops.concat([a, b, a]),
        lambda a, b: torch.cat([a, b, a], 1),
        [(3,), (70,)],
        (),
    ),
    "product": same(lambda x, w, v: (x @ w.T) @ v / 100, (131,), shared=[(83, 131), (83, 3)]),
    "product along the last axis": same(lambda x, w: x @ w, (3, 5), shared=[(5, 4)]),
    "product of samples": same(lambda a, b: a @ b / 9, (2, 29, 35), (2, 35, 19)),
    "transposed products": same(lambda a, b: a.mT @ b @ b.mT / 30, (29, 35), (29, 5)),
    "products that broadcast": same(
        lambda a, b, w, v: w @ (a @ b) @ v / 9,
        (2, 1, 3, 4),
        (1, 3, 4, 1),
        shared=[(5, 3), (3, 1, 2)],
    ),
    "normalised weights": (
        lambda x, w: x @ (w / ops.sqrt(ops.sum(w * w, 1, True))).T,
        lambda x, w: x @ F.normalize(w, dim=1).T,
        [(20,)],
        [(18, 20)],
    ),
    "convolution": (
        lambda x, w: convolve(x, w, (2, 1), (1, 3)) / 20,
        lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 3)) / 20,
        [(83, 6, 5)],
        [(18, 83, 3, 2)],
    ),
}


@pytest.fixture(params=[False, True], ids=["interpreted", "fused"])
def backend(request, device):
    return backend_for(device, request.param)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient(case, dtype, backend):
    ours, theirs, shapes, shared_shapes = CASES[case]
    rng = np.random.default_rng(0)
    batched = [rng.normal(size=(ROWS, *shape)) for shape in shapes]
    shared = [rng.normal(size=shape) for shape in shared_shapes]
    inputs = [torch.tensor(x, requires_grad=True) for x in batched + shared]
    y = theirs(*inputs)
    y.sin().sum().backward()
    results = evaluate(backend, with_gradients(ours), batched, shared, dtype)
    assert_close(results["y"], y.detach(), TOLERANCE[dtype])
    for index, x in enumerate(inputs):
        assert_close(results[f"d{index}"], x.grad, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "erf", "sqrt", "sin", "cos"])
def test_functions_are_accurate_over_their_whole_range(name, dtype, backend):
    limits = np.finfo(dtype)
    sizes = np.concatenate(
        [np.geomspace(limits.tiny * 4, limits.max / 2, 2000), np.linspace(0, 100, 4001)]
    )
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan, limits.max]]).astype(dtype)[None]
    y = evaluate(backend, lambda x: {"y": getattr(ops, name)(x)}, [x], dtype=dtype)["y"]
    expected = getattr(torch, name)(torch.tensor(x).double()).to(getattr(torch, dtype)).numpy()
    floor = 4 * limits.eps if name == "erf" else 4 * limits.tiny
    np.testing.assert_allclose(y, expected, rtol=4 * limits.eps, atol=floor)


def test_the_gradient_of_a_max_pool_has_a_gradient(backend):
    def slope(x):
        return backward([(ops.sin(ops.max_pool2d(x, 3, 2, 1)), 1.0)], {"x": x})["x"]

    x = torch.tensor(np.random.default_rng(0).normal(size=(2, 3, 5, 6)), requires_grad=True)
    (y,) = torch.autograd.grad(F.max_pool2d(x, 3, 2, 1).sin().sum(), x, create_graph=True)
    y.sin().sum().backward()
    assert_close(evaluate(backend, with_gradients(slope), [x.detach().numpy()])["d0"], x.grad)


def test_a_sum_over_a_million_samples_keeps_its_digits(backend):
    def gradients(x, weight, bias):
        return backward([(x @ weight + bias, 0.1)], {"weight": weight, "bias": bias})

    x, shared = np.ones((10**6 + 1, 2)), [np.ones((2, 3)), np.ones(3)]
    sums = evaluate(backend, gradients, [x], shared, "float32")
    np.testing.assert_allclose(sums["bias"], 0.1 * len(x), rtol=2e-6)
    np.testing.assert_allclose(sums["weight"], 0.1 * len(x), rtol=5e-5)


def test_noise_is_standard_normal_and_the_same_on_every_back_end(device):
    keys = np.random.default_rng(0).integers(2**24, size=(500, 2)).astype(float)

    def draw(keys):
        return {
            name: normal((200,), keys, *when)
            for name, when in {"a": (0, 0), "b": (1, 0), "c": (0, 1)}.items()
        }

    plain = evaluate(backend_for("cpu", False), draw, [keys])
    assert_close(evaluate(backend_for(device, True), draw, [keys], dtype="float32"), plain, 1e-5)
    a, b, c = (x.ravel() for x in plain.values())
    np.testing.assert_allclose([a.mean(), a.var(), (a**4).mean() / 3], [0, 1, 1], atol=0.03)
    np.testing.assert_allclose(
        np.corrcoef([a, b, c, np.roll(a, 1), np.roll(a, 200)]), np.eye(5), atol=0.015
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - ops.mean(x, axis=0),
        lambda x: x / ops.sum(x),
        lambda x: x.T,
        lambda x: x[0],
        lambda x: x[::-1],
        lambda x: x.reshape(-1, 2),
        lambda x: x * ops.sum(x, axis=1),
        lambda x: x @ x,
        lambda x: x + np.ones((3, 4)),
    ],
)
def test_mixing_rows_is_refused(function):
    with pytest.raises(ValueError, match="would mix the rows of the batch"):
        evaluate(backend_for("cpu", False), lambda x: {"y": function(x)}, [np.ones((3, 4))])


@pytest.mark.parametrize("f", [lambda x: ops.maximum(x, 0, x), lambda x: ops.where(x > 0)])
def test_the_wrong_number_of_arguments_is_refused(f):
    with tracing(), pytest.raises(TypeError, match="argument"):
        f(zero_samples((3,)))


def test_indexing_that_numpy_would_put_before_the_batch_is_refused():
    with tracing(), pytest.raises(ValueError, match="mix the rows"):
        zero_samples((2, 3, 4))[:, 0, :, [0, 1]]


def random_moves(rng, x, xp):
    """A few rearrangements, reductions and broadcasts, the same for either library."""
    for _ in range(5):
        dims, axis = tuple(x.shape[1:]), int(rng.integers(1, x.ndim))
        before = (slice(None),) * axis
        match rng.integers(7):
            case 0:
                x = xp.permute_dims(x, (0, *(1 + rng.permutation(len(dims))).tolist()))
            case 1:
                x = x.reshape(x.shape[0], *rng.permutation([*dims, 1]).tolist())
            case 2:
                x = x[(*before, rng.integers(dims[axis - 1], size=3).tolist())]
            case 3:
                x = x * xp.sum(xp.tanh(x), axis=axis, keepdims=True)
            case 4:
                x = xp.concat([x, xp.sin(x)[(*before, slice(1))]], axis=axis)
            case 5:
                x = (
                    x.reshape(x.shape[0], -1, dims[-1])
                    - xp.max(x, axis=tuple(range(1, x.ndim)))[:, None, None]
                )
            case 6:
                x = x @ xp.asarray(rng.normal(size=(dims[-1], 3))) + xp.asarray(
                    rng.normal(size=(*dims[-2:-1], 1))
                )
    return x


@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_axes_gives_the_same_array(seed, backend):
    x = np.random.default_rng(seed).normal(size=(2, *[(3, 3), (2, 3, 3), (3, 1, 2)][seed % 3]))
    given = torch.tensor(x, requires_grad=True)
    y = random_moves(np.random.default_rng(seed), given, array_api_compat.torch)
    y.sin().sum().backward()
    xp = SimpleNamespace(**PUBLIC, asarray=np.asarray)
    ours = with_gradients(lambda x: random_moves(np.random.default_rng(seed), x, xp))
    assert_close(evaluate(backend, ours, [x]), {"y": y.detach(), "d0": given.grad}, 1e-9)
