import numpy as np
import pytest

import deepity as dp
from tests.support.compare import assert_identical

X, Y = np.random.default_rng(0).normal(size=(2, 10, 3))
QUIET = {"progress": False, "shuffle": False}


def network(**where):
    return dp.PCN(dp.Linear(3, 3), batch_size=4, **({"fuse": False} | where)).configure(seed=0)


def halve(net, _):
    net.set_learning_rate(net.learning_rate / 2)


@pytest.mark.parametrize(
    ("initial_lr", "callback", "rates", "left_with"),
    [
        (0.01, lambda net, _: net.set_learning_rate(0.001), [0.01, 0.001, 0.001], 0.001),
        (1e-4, halve, [1e-4, 5e-5, 2.5e-5], 1.25e-5),
        (None, halve, [1e-3, 5e-4, 2.5e-4], 1.25e-4),
        (0.01, lambda net, _: None, [0.01] * 3, 0.001),
    ],
)
def test_callbacks_see_and_set_the_rate_in_use(initial_lr, callback, rates, left_with):
    net = network()
    history = net.fit(X, Y, 3, initial_lr=initial_lr, callbacks=[callback], **QUIET)
    assert (history["learning_rate"], net.learning_rate) == (rates, left_with)


def test_a_callback_that_fails_leaves_the_rate_as_it_was():
    net = network()
    with pytest.raises(ZeroDivisionError):
        net.fit(X, Y, initial_lr=0.5, callbacks=[lambda *_: 1 / 0], **QUIET)
    assert net.learning_rate == 1e-3


def test_batch_callbacks_follow_every_step_and_may_change_the_next(device):
    fitted, stepped = (network(device=device, fuse=True) for _ in range(2))
    told, expected = [], []
    callbacks = [lambda net, batch: told.append(batch), halve]
    fitted.fit(X, Y, 2, initial_lr=0.1, batch_callbacks=callbacks, **QUIET)
    for step in range(6):
        rows, rate = slice(step % 3 * 4, step % 3 * 4 + 4), 0.1 / 2**step
        stepped.set_learning_rate(rate)
        energy = stepped.train_step(X[rows], Y[rows])
        expected += [
            {"epoch": step // 3, "step": step + 1, "energy": energy, "learning_rate": rate}
        ]
    assert told == expected
    assert_identical(fitted.state_dict(), stepped.state_dict())


def test_a_batch_callback_stops_training_at_once():
    fitted, stepped = network(), network()
    history = fitted.fit(X, Y, 9, batch_callbacks=[lambda net, x: x["step"] == 4], **QUIET)
    stepped.fit(X, Y, **QUIET)
    stepped.train_step(X[:4], Y[:4])
    assert_identical(fitted.state_dict(), stepped.state_dict())
    assert len(history["energy"]) == 1
