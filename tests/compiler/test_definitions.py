"""Every op at the edges of its domain, on every back end; and what a new op takes."""

from itertools import product

import numpy as np
import pytest
import torch

import deepity as dp
from deepity import ops
from deepity.backends.cpu.vector_math import FORMULAS
from deepity.backends.cuda.source import EXPRESSIONS
from deepity.compiler.trace import elementwise
from deepity.compiler.trace.batch import batch_sum
from deepity.compiler.trace.elementwise import Elementwise
from deepity.runtime.devices import backend_for
from tests.support.compare import assert_close
from tests.support.programs import evaluate, with_gradients

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, 1.5, -2.0]
IN_PYTORCH = {
    "stop_gradient": torch.detach,
    "where": lambda c, a, b: torch.where(c != 0, a, b),
    "surrogate": lambda c, a, b: torch.where(c != 0, a, b),
    "causal": lambda x, query, key: x - 1e30 * (query < key),
    "larger": torch.maximum,
    "smaller": torch.minimum,
    "small_tanh": torch.tanh,
    "equal": torch.eq,
}
# Broadcasting has no values of its own, the hash takes only whole numbers, and a value that is
# taken from an earlier one needs arguments that agree.
OPS = [x for x in vars(elementwise).values() if isinstance(x, Elementwise)]
OPS = [op for op in OPS if op.name not in ("broadcast", "hash") and "_from" not in op.name]


@pytest.fixture(params=["interpreter", "cpu", "cuda"])
def backend(request):
    if request.param == "cuda":
        return request.getfixturevalue("gpu")
    return backend_for("cpu", request.param == "cpu")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_and_infinity_in_each_elementwise_op(backend, dtype, device):
    operands = np.array(list(product(SPECIAL, repeat=3)), dtype).T[:, None]
    found = evaluate(
        backend, lambda *x: {op.name: op(*x[: op.operands]) for op in OPS}, operands, dtype=dtype
    )
    for op in OPS:
        theirs = IN_PYTORCH.get(op.name) or getattr(torch, op.name)
        expected = theirs(*torch.tensor(operands[: op.operands]))
        np.testing.assert_allclose(found[op.name], expected, rtol=1e-5, err_msg=op.name)


def test_nan_and_infinity_in_each_structured_op(backend, device):
    x = np.tile(np.arange(1.0, 9).reshape(2, 2, 2), (13, 1, 1, 1))
    for row, (value, place) in enumerate(product(SPECIAL[:3], (0, 3, 4, 7))):
        x[row].flat[place] = value
    x[-1], w = -np.inf, np.array([[1.0, -2], [3, 4]])

    def every(xp, x, w, pool, total):
        maximum = getattr(xp, "amax", xp.max)
        return {
            **{f"sum {axis}": xp.sum(x, axis) for axis in (1, 2)},
            **{f"max {axis}": maximum(x, axis) for axis in (1, 2, (1, 2, 3))},
            "constants": xp.maximum(0 * w[0, 0], x) if xp is torch else xp.maximum(0, x),
            "pool": pool(x, 2),
            "product": x @ w,
            "take": x[:, 1, :, :1],
            "batch": total(x[:, 0, 0]),
        }

    found = evaluate(backend, lambda x, w: every(ops, x, w, ops.max_pool2d, batch_sum), [x], [w])
    expected = every(torch, torch.tensor(x), torch.tensor(w), torch.max_pool2d, lambda x: x.sum(0))
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, err_msg=name)


TIES = {
    "clip": (lambda x: ops.clip(x, -1, 1), lambda x: x.clamp(-1, 1)),
    "clip below": (lambda x: ops.clip(x, -1), lambda x: x.clamp(-1)),
    "clip above": (lambda x: ops.clip(x, max=1), lambda x: x.clamp(max=1)),
    "maximum": (lambda x: ops.maximum(x, x[..., ::-1]) * x, lambda x: x.maximum(x.flip(-1)) * x),
    "maximum with 0": (lambda x: ops.maximum(x, 0), lambda x: x.maximum(torch.zeros(()))),
    "minimum": (lambda x: ops.minimum(1, x), lambda x: x.minimum(torch.ones(()))),
    **{
        f"max along {axis}": (lambda x, a=axis: ops.max(x, a), lambda x, a=axis: x.amax(a))
        for axis in (1, 3, (2, 3), (1, 3), (1, 2, 3))
    },
    "min": (lambda x: ops.min(x, (1, 2), True), lambda x: x.amin((1, 2), True)),
    "max pool": (lambda x: ops.max_pool2d(x, 2, 1), lambda x: torch.max_pool2d(x, 2, 1)),
    "abs": (ops.abs, torch.abs),
    "ReLU": (dp.ReLU().forward, torch.relu),
    "HardTanH": (dp.HardTanH().forward, torch.nn.functional.hardtanh),
}


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", TIES)
def test_gradients_at_ties_are_pytorchs(name, fuse, device):
    ours, theirs = TIES[name]
    values = np.random.default_rng(0).integers(-2, 3, (4, 3, 4, 5)).astype(float)
    x = torch.tensor(values, requires_grad=True)
    theirs(x).sin().sum().backward()
    assert_close(evaluate(backend_for(device, fuse), with_gradients(ours), [values])["d0"], x.grad)


def test_a_new_op_takes_its_definition_and_a_line_for_each_back_end(backend, monkeypatch):
    floor = Elementwise("floor", lambda g, y, x: (g,))  # passing its gradient straight through
    monkeypatch.setitem(FORMULAS, floor, lambda e, x: e.math("floor", x))
    monkeypatch.setitem(EXPRESSIONS, floor, "floor({0})")
    x = np.random.default_rng(0).normal(0, 3, (5, 4))
    net = dp.PCN(dp.Linear(4, 3), dp.Function(floor), device=backend, dtype="float64")
    weight, bias = net.configure(seed=0).state_dict().values()
    y = np.floor(x @ weight.T + bias)
    np.testing.assert_array_equal(net.predict(x), y)
    assert_close(net.gradients(x, 0 * y)["0.weight"], y.T @ x / 5)
