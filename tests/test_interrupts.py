"""Ctrl-C stops any call, and leaves each training step whole or not made."""

import ctypes
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import deepity as dp
from deepity.backends.cpu import CPUBackend, runner
from deepity.backends.cpu.threads import POOL
from deepity.backends.cuda import executable, schedule
from deepity.interrupts import HeldInterrupt
from tests.support.compare import assert_close, assert_identical

X, Y = np.split(np.random.default_rng(0).normal(size=(64, 70)).astype(np.float32), [60], axis=1)
FOR_EVER = 2**31 - 1  # steps, so that a call which cannot be stopped never ends


def network(device, **options):
    layers = dp.Linear(60, 96), dp.TanH(), dp.Linear(96, 10)
    return dp.PCN(*layers, device=device).configure(seed=0, inference_rate=0.01, **options)


def variables(net):
    return net._snapshot().progress.variables


@contextmanager
def ctrl_c_in_native_code(monkeypatch):
    interruptibly = runner.interruptibly

    def pressing(run, stop):
        threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
        interruptibly(run, stop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(runner, "interruptibly", pressing)
        yield


@pytest.mark.parametrize(("threads", "rows"), [(1, 64), (2, 64), (2, 1)])
@pytest.mark.parametrize("options", [{}, {"use_ipc": True}, {"feedback": "direct"}], ids=str)
def test_an_interrupted_call_changes_nothing(options, threads, rows, monkeypatch):
    net, undisturbed = (network(CPUBackend(threads), **options) for _ in range(2))
    x, y = X[:rows], Y[:rows]
    for each in (net, undisturbed):
        each.train_step(x, y, 3)
    with ctrl_c_in_native_code(monkeypatch):
        net.train_step(x, y, FOR_EVER)
    with ctrl_c_in_native_code(monkeypatch):
        net.settle({"input": x, "output": y}, FOR_EVER)
    assert threads == 1 or ctypes.c_int64.from_address(POOL.mailboxes).value == 0  # it is free
    assert net.train_step(x, y, 3) == undisturbed.train_step(x, y, 3)
    assert_identical(variables(net), variables(undisturbed))


@pytest.mark.parametrize("options", [{}, {"use_ipc": True}, {"rule": "backprop"}], ids=str)
def test_a_long_call_gives_the_same_bits_and_updates_only_at_its_end(options, monkeypatch):
    def trained():
        net = dp.PCN([60, 96, 10], device=CPUBackend(2)).configure(seed=0, **options)
        seen.append(net)
        for _ in range(2):
            net.train_step(X, Y)
        return variables(net)

    def watched(run, stop):
        before = seen[-1].state_dict()
        run()
        assert_identical(seen[-1].state_dict(), before)
        watched.calls += 1

    seen, watched.calls = [], 0
    expected = trained()
    monkeypatch.setattr(runner, "LONG_CYCLES", 0)
    monkeypatch.setattr(runner, "interruptibly", watched)
    assert_identical(trained(), expected)
    assert watched.calls >= 2


def test_a_small_call_starts_no_thread(monkeypatch):
    monkeypatch.setattr(runner, "interruptibly", None)
    network("cpu").train_step(X, Y, 100)


def test_a_persistent_loop_is_launched_in_slices(emulated, monkeypatch):
    monkeypatch.setattr(schedule, "LAUNCH_CYCLES", 1e9)
    monkeypatch.setattr(executable, "STEPS_PER_LAUNCH", 3)
    clamp = {"input": X[:2], "output": Y[:2]}
    for settings in ({"steps": 7}, {"steps": 400, "tol": 3.0}):
        ours, theirs = (network(x).settle(clamp, **settings) for x in (emulated, "cpu"))
        assert_close(ours.states, theirs.states, 1e-5)
        np.testing.assert_array_equal(ours.steps, theirs.steps)
        assert 2 <= emulated.device.waits < 100


@pytest.mark.parametrize("launch_cycles", [-1e9, 1e9], ids=["grouped", "persistent"])
def test_ctrl_c_after_any_launch_leaves_a_step_whole(launch_cycles, emulated, monkeypatch):
    monkeypatch.setattr(schedule, "LAUNCH_CYCLES", launch_cycles)
    device, launch, outcomes = emulated.device, emulated.device.launch, set()

    def pressing(*arguments):
        launch(*arguments)
        if device.launches == last:
            signal.raise_signal(signal.SIGINT)

    net, last = network(emulated, use_ipc=True), None
    before = net.state_dict()
    net.train_step(X[:2], Y[:2], 2)
    after, count = net.state_dict(), device.launches
    monkeypatch.setattr(device, "launch", pressing)
    for index in range(count):
        net, last = network(emulated, use_ipc=True), device.launches + 1 + index
        with pytest.raises(KeyboardInterrupt):
            net.train_step(X[:2], Y[:2], 2)
        outcomes.add(is_made := (net.state_dict()["0.bias"] != before["0.bias"]).any())
        assert_identical(net.state_dict(), after if is_made else before)
    assert outcomes == {False, True}


def test_a_second_ctrl_c_still_waits_for_an_update_that_has_begun():
    done = []
    with pytest.raises(KeyboardInterrupt), HeldInterrupt():  # noqa: PT012
        signal.raise_signal(signal.SIGINT)
        with HeldInterrupt():
            signal.raise_signal(signal.SIGINT)
            done.append("the update")
        done.append("the rest")
    assert done == ["the update"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
