"""The work that a call does, counted in kernels."""

import gc

import numpy as np
import pytest

import deepity as dp
from deepity import ops
from deepity.compiler.ir.node import tracing
from deepity.compiler.pipeline import planned
from tests.support.graphs import stack
from tests.support.programs import evaluate

X = np.random.default_rng(0).normal(size=(21, 19))


class Spy(dp.ArrayBackend):
    """Keeps the plan of the last program that it was given."""

    def __init__(self):
        super().__init__(np)

    def workspace(self, dtype):
        workspace = super().workspace(dtype)
        runner = workspace.runner
        workspace.runner = lambda program: (
            setattr(self, "plan", planned(program)) or runner(program)
        )
        return workspace


def anchors(kernels):
    return [kernel.op.name for kernel in kernels if kernel.anchor]


def training_blocks(schedule, hidden):
    """The kernels before settling, at each of its steps, and after it."""
    layers = [dp.Linear(19, 19), *stack(hidden, 19, dp.TanH())]
    net = dp.PCN(*layers, schedule=schedule, device=Spy()).configure(inference_rate=0.1)
    net.train_step(X, X, hidden)
    return [block.kernels for block in net.device.plan.blocks]


def test_a_step_is_two_fused_products_for_each_hidden_layer(schedule):
    _, kernels, _ = training_blocks(schedule, hidden=6)
    assert anchors(kernels) == ["product"] * 12
    assert len(kernels) == {"tree": 12, "chain": 17}[schedule]


def test_slices_join_the_move_that_follows_them():
    def sliced(x):
        return {"y": ops.tanh(x)[:, :, 1:][:, :, :, ::2]}

    evaluate(spy := Spy(), sliced, [np.ones((2, 5, 4, 6))])
    assert anchors(spy.plan.kernels) == ["take", "take"]  # into the image's order, and out of it


def test_kernels_wait_for_the_errors_to_arrive():
    _, kernels, _ = training_blocks("tree", hidden=6)
    assert sorted(x.first_step for x in kernels) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_a_product_waits_until_its_input_has_moved():
    _, kernels, _ = training_blocks("tree", hidden=6)
    waits = sorted((x.first_step, x.anchor_step) for x in kernels if x.anchor_step)
    assert waits == [(1, 2), (2, 3), (3, 4), (4, 5), (5, 6)]


def test_a_weights_gradient_leaves_out_the_timesteps_that_the_loss_cannot_reach():
    layers = [x for name in "abc" for x in (dp.Linear(19, 19), dp.TanH(), dp.Splitter(name))]
    net = dp.FeedbackTree(dp.Merger("a"), *layers, dp.Linear(19, 19), device=Spy())
    net.train_step(X, X, 9)
    sums = [x for x in net.device.plan.kernels if anchors([x]) == ["outer"]]
    assert sorted(x.zero_frames[1] for x in sums) == [0, 1, 2, 3]


def test_the_last_steps_activations_and_predictions_are_used_again(schedule):
    *_, kernels = training_blocks(schedule, hidden=6)
    assert not any(node.op is dp.ops.tanh for kernel in kernels for node in kernel.nodes)
    assert anchors(kernels).count("product") == {"tree": 7, "chain": 2}[schedule]


def test_a_gelus_error_function_is_computed_once_a_step():
    net = dp.PCN(dp.Linear(19, 19), dp.GeLU(), dp.Linear(19, 19), device=Spy())
    net.configure(inference_rate=0.1).train_step(X, X, 5)
    _, loop, _ = net.device.plan.blocks
    assert [x.op for kernel in loop.kernels for x in kernel.nodes].count(dp.ops.erf) == 1


def test_kernels_stop_once_their_values_cannot_reach_the_output():
    layers = [x for name in "abc" for x in (dp.Linear(19, 19), dp.TanH(), dp.Splitter(name))]
    net = dp.FeedbackTree(dp.Merger("b"), *layers, dp.Linear(19, 19), device=Spy())
    net.run(X, 6)
    kernels = net.device.plan.blocks[1].kernels
    assert [kernel.spare_steps for kernel in kernels if kernel.anchor] == [3, 2, 1, 0]


@pytest.mark.parametrize(
    "options", [{}, {"feedback": "random"}, {"rule": "backprop"}, {"optimizer": dp.SGD(0.9)}]
)
def test_a_dense_layer_on_an_image_reorders_nothing(options):
    layers = dp.Convolution(3, 2, 2), dp.TanH(), dp.Flatten(), dp.Linear(36, 5)
    net = dp.PCN(*layers, input_shape=(2, 4, 5), device=Spy())
    net.configure(inference_rate=0.1, **options).train_step(np.ones((2, 2, 4, 5)), [0, 1])
    kernels = net.device.plan.kernels
    assert anchors(kernels).count("take") == 1  # the input's
    assert set(anchors(x for x in kernels if x.type.positions == 36)) == {"outer"}


@pytest.mark.parametrize("was_on", [True, False])
def test_a_trace_pauses_the_garbage_collector_and_leaves_it_as_it_was(was_on):
    (gc.enable if was_on else gc.disable)()
    try:
        with tracing():
            dp.PCN([4, 3])  # which opens and closes traces of its own
            assert not gc.isenabled()
        assert gc.isenabled() == was_on
        with pytest.raises(ValueError, match="cannot"), tracing():
            raise ValueError("A layer cannot be traced.")
        assert gc.isenabled() == was_on
    finally:
        gc.enable()
