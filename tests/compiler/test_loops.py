import numpy as np
import pytest

from deepity.compiler.trace.batch import batch_sum, spread
from deepity.compiler.trace.loops import Scan
from deepity.runtime.devices import backend_for
from tests.support.compare import assert_close
from tests.support.programs import evaluate

X = np.random.default_rng(0).normal(size=(21, 19))


@pytest.fixture(params=[False, True], ids=["interpreted", "fused"])
def backend(request, device):
    return backend_for(device, request.param)


@pytest.mark.parametrize("steps", [0, 1, 6])
def test_carried_values_are_assigned_at_once(backend, steps):
    def fibonacci(x):
        loop = Scan()
        now = loop.carry({"a": x, "b": 2 * x, "c": x, "d": -x})
        return loop.close({"a": now["b"], "b": now["a"] + now["b"], "c": now["d"], "d": now["c"]})

    a, b = X, 2 * X
    for _ in range(steps):
        a, b = b, a + b
    sign = (-1) ** steps
    expected = {"a": a, "b": b, "c": sign * X, "d": -sign * X}
    assert_close(evaluate(backend, fibonacci, [X], steps=steps), expected)


def test_a_reversed_loop_reads_another_loops_record(backend):
    def there_and_back(x):
        forward = Scan()
        z = forward.carry({"z": x})["z"]
        frames = forward.record(z)
        forward.close({"z": z + spread(forward.step, z)})
        back = Scan(reverse=True)
        total = back.carry({"total": 0 * x})["total"]
        following = 2 * total + back.frame(frames)
        sums = batch_sum(back.record(following))
        return back.close({"total": following}) | {"frames": frames, "sums": sums}

    frames = np.stack([X, X, X + 1, X + 3])
    totals = [frames[3], 2 * frames[3] + frames[2]]
    totals += [2 * totals[1] + frames[1], 4 * totals[1] + 2 * frames[1] + frames[0]]
    expected = {"total": totals[-1], "frames": frames, "sums": sum(totals).sum(0)}
    assert_close(evaluate(backend, there_and_back, [X], steps=4), expected)


def test_a_loop_may_carry_what_the_whole_batch_changes(backend):
    def centring(x, w):
        loop = Scan()
        now = loop.carry({"x": x, "w": w})
        return loop.close({"x": now["x"] - now["w"], "w": batch_sum(now["x"]) / 50})

    x, w = X, np.ones(19)
    for _ in range(5):
        x, w = x - w, x.sum(0) / 50
    assert_close(evaluate(backend, centring, [X], [np.ones(19)], steps=5), {"x": x, "w": w})


@pytest.mark.parametrize("steps", range(6))
def test_a_value_is_computed_for_as_long_as_it_can_reach_the_end(backend, steps):
    def relay(x):
        loop = Scan()
        now = loop.carry(dict.fromkeys("abc", x))
        following = {"a": now["a"] + 1, "b": now["a"] @ np.eye(19), "c": now["b"] @ np.eye(19)}
        return {"c": loop.close(following)["c"]}

    assert_close(evaluate(backend, relay, [X], steps=steps)["c"], X + max(0, steps - 2))
