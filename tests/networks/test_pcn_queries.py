"""settle, predict, generate and class_energies."""

import numpy as np
import pandas as pd
import pytest

import deepity as dp
from tests.support.compare import assert_close, assert_identical
from tests.support.graphs import stack

RNG = np.random.default_rng(0)
DATA, LABELS = RNG.normal(size=(4, 6)), [2, 0, 1, 2]
HELD = np.array([1, 1, 0, 0, 1, 0], bool)


@pytest.fixture
def net(device):
    return dp.PCN([6, 5, 3], dtype="float64", device=device).configure(seed=0)


def drawn(net, top):
    w = net.state_dict()
    hidden = top @ w["output->h1.0.weight"].T + w["output->h1.0.bias"]
    return np.tanh(hidden) @ w["h1->input.1.weight"].T + w["h1->input.1.bias"]


def test_generate_runs_down_a_generative_network(net):
    assert_close(net.generate(LABELS), drawn(net, np.eye(3)[LABELS]))


def test_generate_starts_from_a_sweep_down_the_feedback_edges(device):
    graph = dp.Graph().node("x", 6).node("h", 5).node("y", 3)
    graph.connect("x", "h", dp.Linear(6, 5)).connect("h", "y", dp.Linear(5, 3))
    for source, target, m, n in (("y", "h", 3, 5), ("h", "x", 5, 6)):
        graph.connect(source, target, dp.Linear(m, n, False), feedback=True, error="down")
    net = dp.PCN(graph, inputs="x", outputs="y", dtype="float64", device=device).configure(seed=0)
    w, top = net.state_dict(), np.eye(3)[LABELS]
    swept = top @ w["y->h.0.weight"].T @ w["h->x.0.weight"].T
    assert_close(net.generate(LABELS, steps=0), swept)
    assert_close(net.generate(LABELS), net.settle({"y": top}).states["x"], 1e-2)


def test_class_energies_are_those_of_each_label_held(net):
    each = [net.settle({"input": DATA, "output": [label] * 4}, 30).energy for label in range(3)]
    assert_close(net.class_energies(DATA, 30), np.stack(each, axis=1))


def test_a_generative_network_learns_a_code_for_its_data(device):
    data = RNG.normal(size=(64, 2)) @ RNG.normal(size=(2, 12)) / 3
    net = dp.PCN([12, 8, 2], device=device).configure(seed=0, learning_rate=0.02)

    def reconstruction_error():
        return np.mean((net.generate(net.predict(data)) - data) ** 2) / data.var()

    for _ in range(200):
        net.train_step(data, steps=50)
    assert reconstruction_error() < 0.05
    net.reinitialize()
    assert reconstruction_error() > 0.3


@pytest.mark.parametrize(
    ("mask", "meaning"),
    [
        (HELD, HELD),
        (HELD[None].astype(int).tolist(), HELD),
        (np.tile(HELD, (4, 1)).astype(np.float32), HELD),
        ([True, False, False, True], np.array([[1], [0], [0], [1]])),
        ([[1], [0], [0], [1]], np.array([[1], [0], [0], [1]])),
        (False, 0),
    ],
)
def test_masks_in_every_usual_form(net, mask, meaning):
    held = np.broadcast_to(meaning, DATA.shape).astype(bool)
    states = net.settle({"input": np.where(held, DATA, np.nan)}, 9, {"input": mask}).states
    assert_identical(states, net.settle({"input": DATA}, 9, {"input": held}).states)
    np.testing.assert_array_equal(states["input"] == DATA, held)


def test_an_images_mask_needs_no_channels():
    net = dp.PCN(dp.Convolution(2, 1, 1), input_shape=(3, 4, 5)).configure(seed=0)
    images, held = RNG.normal(size=(2, 3, 4, 5)).astype(np.float32), RNG.random((4, 5)) < 0.5
    settled = net.settle({"input": images}, 2, {"input": held}).states["input"]
    np.testing.assert_array_equal(settled == images, np.broadcast_to(held, images.shape))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mask": {"input": np.ones(5)}}, r"has shape \(5,\)"),
        ({"mask": {"input": HELD / 2}}, "must be True or 1"),
        ({"mask": {"h1": True}}, "Unknown clamped node 'h1'"),
        ({"clamp": {"input": np.eye(6)}, "mask": {"input": HELD}}, "samples or over the elements"),
        (
            {"clamp": {"input": DATA * np.nan}, "mask": {"input": HELD}},
            r"clamp\['input'\] has a NaN",
        ),
        ({"mask": HELD}, "mask must be a dict"),
        ({"start": {"input": DATA}}, r"start\['input'\] could do nothing"),
        ({"batch": 5}, "batch=5, but the arrays have 4 rows"),
        ({"clamp": {}}, "batch= must give"),
        ({"clamp": DATA}, "clamp must be a dict"),
        ({"steps": 10**12, "record": True}, "recording 1,000,000,000,000 steps"),
    ],
)
def test_mistakes_in_settle_are_named(net, keywords, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        net.settle(**{"clamp": {"input": DATA}} | keywords)


def test_batch_gives_the_rows_when_nothing_is_clamped(net):
    assert_close(net.settle({}, batch=3).states["input"], drawn(net, np.zeros((3, 3))))


def test_histories_run_from_the_start_to_the_result(net):
    whole, part = (net.settle({"input": DATA}, steps, record=True) for steps in (7, 3))
    assert_close({k: x[3] for k, x in whole.history.items()}, part.states)
    assert_close({k: x[3] for k, x in whole.error_history.items()}, part.errors)
    assert_close({k: x[3] for k, x in whole.energy_history.items()}, part.energies)
    assert whole.history["h1"].shape == (8, 4, 5)
    assert not part.converged.any()
    assert net.settle({"input": DATA, "output": LABELS}, 500).converged.all()


def deep(**keywords):
    return dp.PCN(*stack(6, 3), dtype="float64", **keywords)


def test_tol_waits_for_errors_to_reach_every_node(schedule, device):
    net = deep(schedule=schedule, device=device).configure(seed=0)
    settled = net.settle({"input": DATA[:, :3], "output": LABELS}, tol=1e9)
    assert settled.steps == 5
    assert settled.errors["h1"].all()


@pytest.mark.parametrize(("schedule", "needed"), [("tree", 6), ("chain", 1)])
def test_predict_refuses_too_few_steps_without_a_forward_pass(schedule, needed):
    net = deep(schedule=schedule, fuse=False).configure(seed=0, init="zeros")
    with pytest.raises(ValueError, match=f"needs {needed} steps"):
        net.predict(DATA[:, :3], needed - 1)
    assert np.ptp(net.predict(DATA[:, :3], needed), axis=0).all()


def test_predict_repeats_from_a_random_start_and_leaves_training_alone():
    net = deep(fuse=False).configure(seed=0, init="random")
    twin = net.with_schedule("tree")
    assert_close(net.predict(DATA[:, :3], 9)[1:], net.predict(DATA[1:, :3], 9))
    assert net.train_step(DATA[:, :3], LABELS) == twin.train_step(DATA[:, :3], LABELS)


def test_a_mask_may_not_split_the_classes_under_cross_entropy():
    net = dp.PCN(dp.Linear(2, 4), dp.Linear(4, 3)).configure(seed=0, use_cross_entropy=True)
    clamp = {"input": np.ones((2, 2)), "output": np.eye(3)[:2]}
    with pytest.raises(ValueError, match="some of a sample's classes"):
        net.settle(clamp, mask={"output": [False, False, True]})
    output = net.settle(clamp, mask={"output": [True, False]}).states["output"]
    assert_close(output, np.vstack([[1, 0, 0], net.predict(np.ones(2))]), 1e-5)


def test_settle_and_generate_match_columns_by_name():
    x, y = pd.DataFrame(DATA).add_prefix("x"), pd.DataFrame(np.eye(3)[LABELS], columns=list("abc"))
    net = dp.PCN([6, 5, 3], fuse=False).configure(seed=0)
    net.settle({"input": x, "output": y}, 3, learn=True)
    turned_x, turned_y, held = x.iloc[:, ::-1], y.iloc[:, ::-1], DATA > 0
    assert_identical(
        net.settle({"input": turned_x}, 3, {"input": turned_x > 0}, {"output": turned_y}).states,
        net.settle({"input": DATA}, 3, {"input": held}, {"output": LABELS}).states,
    )
    assert_close(net.generate(turned_y, 3), net.generate(pd.Series(LABELS), 3), 0)
    net.settle({"input": turned_x}, 3, {"input": pd.Series([True, False, True, True])})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_settle_names_the_clamp_and_row_that_are_not_finite(dtype, device):
    net = dp.PCN(dp.Linear(3, 4), dp.TanH(), dp.Linear(4, 2), device=device).configure(seed=0)
    x, y, before = np.ones((5, 3), dtype), np.ones((5, 2), dtype), net.state_dict()
    x[3, 1] = np.inf
    for learn in (False, True):
        with pytest.raises(ValueError, match=r"clamp\['input'\] has a NaN.* row 3"):
            net.settle({"input": x, "output": y}, 4, learn=learn)
    with pytest.raises(ValueError, match="same number of rows"):
        net.settle({"input": x[:2], "output": y}, 4)
    assert all(np.array_equal(w, before[key]) for key, w in net.state_dict().items())
