"""Running, training and indexing feedback networks."""

import copy

import numpy as np
import pytest

import deepity as dp
from tests.support.compare import assert_close, assert_identical
from tests.support.graphs import ladder

RNG = np.random.default_rng(0)
X, XS = RNG.normal(size=(8, 10)), RNG.normal(size=(6, 8, 10))
Y = RNG.normal(size=(8, 1))
LAYERS = (
    dp.Merger("s2", dp.Linear(4, 10)),
    dp.Linear(10, 5),
    dp.TanH(),
    dp.Splitter("s1"),
    dp.Merger("s1", dp.Linear(5, 5), dp.Sigmoid(), op="mul"),
    dp.Linear(5, 4),
    dp.Splitter("s2"),
    dp.Linear(4, 1),
)


@pytest.fixture
def net(schedule, device):
    kind = {"chain": dp.FeedbackChain, "tree": dp.FeedbackTree}[schedule]
    return kind(*LAYERS, dtype="float64", device=device).configure(seed=0)


def dense(net):
    weights = net.state_dict()
    return lambda key, x: x @ weights[f"{key}.weight"].T + weights[f"{key}.bias"]


def test_step_is_the_expression_written_by_hand(net):
    linear, is_tree = dense(net), net.schedule == "tree"
    old = {"s1": RNG.normal(size=(8, 5)), "s2": RNG.normal(size=(8, 4))}
    s1 = np.tanh(linear("1", X + linear("0.0", old["s2"])))
    gate = 1 / (1 + np.exp(-linear("4.0", old["s1"])))
    s2 = linear("5", (old["s1"] if is_tree else s1) * gate)
    state, y = net.step(old, X)
    assert_close(state, {"s1": s1, "s2": s2})
    assert_close(y, linear("7", old["s2"] if is_tree else s2))


def test_run_is_step_after_step(net):
    states, ys = [net.initial_state(batch=8)], []
    assert_identical(states[0], {"s1": np.zeros((8, 5)), "s2": np.zeros((8, 4))})
    for x in XS:
        state, y = net.step(states[-1], x)
        states.append(state)
        ys.append(y)
    assert_close(net.run(sequence=XS), ys)
    assert_close(net.run(XS[2:], sequence=True, state=states[2]), ys[2:])
    assert_close(net.run(sequence=XS, nodes=["s1"]), {"s1": [s["s1"] for s in states[1:]]})
    assert_close(net.run(sequence=XS[:, 3]), np.array(ys)[:, 3])
    assert_close(net.predict(sequence=XS), ys[-1])
    assert_close(net.run(X, steps=4), net.run(sequence=[X] * 4))
    assert net.run(X, steps=0).shape == (0, 8, 1)


def test_a_list_and_the_same_graph_agree(net, schedule, device):
    graph = dp.Graph().node("x", 10).node("a", 10, state=False).node("s1", 5, activation=dp.TanH())
    graph.node("b", 5, "mul", state=False).node("s2", 4).node("y", 1)
    graph.connect("x", "a").connect("s2", "a", dp.Linear(4, 10), feedback=True)
    graph.connect("a", "s1", dp.Linear(10, 5)).connect("s1", "b")
    graph.connect("s1", "b", dp.Linear(5, 5), dp.Sigmoid(), feedback=True, name="gate")
    graph.connect("b", "s2", dp.Linear(5, 4)).connect("s2", "y", dp.Linear(4, 1))
    options = {"schedule": schedule, "dtype": "float64", "device": device}
    pcn = dp.PCN(*LAYERS, **options).configure(seed=0)
    for listed in (net, pcn):
        twin = type(listed)(graph, inputs="x", outputs="y", **options).configure(seed=0)
        mine, theirs = (dict(enumerate(n.gradients(X, Y, 6).values())) for n in (listed, twin))
        assert_close(mine, theirs)
    assert pcn.schedule.order == ["s1", "s2", "output"]


@pytest.mark.parametrize(
    ("op", "width", "by_hand"),
    [
        ("concat", 14, lambda x, s: np.hstack([x, s])),
        (lambda x, s: dp.ops.concat([2 * s, x]), 14, lambda x, s: np.hstack([2 * s, x])),
        (lambda x, s: x - s[:, :1], 10, lambda x, s: x - s[:, :1]),
    ],
)
def test_mergers_whose_shape_depends_on_their_splitter(op, width, by_hand, device):
    layers = dp.Merger("s", op=op), dp.Linear(width, 4), dp.Splitter("s")
    net = dp.FeedbackChain(*layers, input_shape=10, dtype="float64", device=device)
    s = RNG.normal(size=(8, 4))
    assert_close(net.step({"s": s}, X)[1], dense(net)("1", by_hand(X, s)))


def test_a_delay_replaces_the_schedules_lag(schedule, device):
    graph = dp.Graph().node("x", 10).node("h", 10).node("y", 10)
    graph.connect("x", "h", delay=1).connect("h", "y", delay=3)
    net = dp.FeedbackNet(graph, inputs="x", outputs="y", schedule=schedule, device=device)
    expected = np.concatenate([np.zeros((4, 8, 10)), XS[:2]])
    assert_close(net.run(sequence=XS), expected, 1e-6)
    state = net.initial_state(8)
    assert list(state) == ["x", "h", ("h", 1), ("h", 2)]
    for x in XS:
        state, y = net.step(state, x)
    assert_close(y, XS[1], 1e-6)
    with pytest.raises(ValueError, match="needs 5 steps to reach 'y'"):
        net.predict(X, 4)


def test_separate_predictions_are_averaged_by_weight(device):
    graph = dp.Graph().node("x", 10).node("y", 10)
    graph.connect("x", "y", dp.TanH()).connect("x", "y", name="raw", error="raw", weight=3)
    net = dp.FeedbackNet(graph, inputs="x", outputs="y", device=device)
    assert_close(net.predict(X), (np.tanh(X) + 3 * X) / 4, 1e-6)


def test_only_splitters_hold_state():
    net = dp.FeedbackTree(dp.Linear(10, 5), dp.TanH(), dp.Linear(5, 1))
    assert net.initial_state(8) == {}
    assert net.schedule.latency("input", "output") == 1


def test_slices_copy_their_weights_and_compose(device):
    layers = dp.Linear(10, 6), dp.Merger("s", dp.Linear(4, 6)), dp.Linear(6, 4), dp.Splitter("s")
    net = dp.FeedbackChain(*layers, dp.Linear(4, 1), device=device)
    assert (len(net), net[0], net[-2], list(net)[:4]) == (5, layers[0], layers[3], list(layers))
    head, tail = net[:1], net[1:]
    assert type(tail) is dp.FeedbackChain
    assert_identical(head.state_dict(), {k: x for k, x in net.state_dict().items() if k < "1"})
    whole = net.run(sequence=XS)
    assert_close(tail.run(sequence=head.run(sequence=XS)), whole, 1e-5)
    tail.train_step(head.predict(X), Y)
    np.testing.assert_array_equal(net.run(sequence=XS), whole)
    with pytest.raises(ValueError, match="Merger 's' has no Splitter"):
        net[:3]
    with pytest.raises(TypeError, match="made from a Graph is not a list"):
        dp.FeedbackNet(ladder(2), inputs="x", outputs="h2")[0]


def test_the_other_schedule_has_the_same_weights(net):
    other = net.with_schedule("tree" if net.schedule == "chain" else "chain")
    assert_identical(other.state_dict(), net.state_dict())
    assert not np.allclose(other.run(X, 3), net.run(X, 3))


def test_calls_default_to_the_steps_last_trained_with(net, tmp_path, device):
    assert len(net.run(X)) == {"chain": 2, "tree": 5}[net.schedule.name]
    net.train_step(X, Y, 7)
    net.save(tmp_path / "net.safetensors")
    loaded = dp.load(tmp_path / "net.safetensors", device=device)
    np.testing.assert_array_equal(loaded.predict(X), net.predict(X, 7))
    assert list(loaded) == list(LAYERS)
    assert len(net.reinitialize().run(X)) < 7


@pytest.mark.parametrize("truncate", [None, 2])
def test_fit_takes_the_same_steps_as_train_step(net, truncate):
    ys, options = RNG.normal(size=(6, 8, 1)), {"loss_at": "all", "truncate": truncate}
    halves = [(XS[:, part], ys[:, part]) for part in (slice(4), slice(4, 8))]
    by_steps, by_batches = copy.deepcopy(net), copy.deepcopy(net)
    losses = [by_steps.train_step(sequence=x, Y=y, **options) for x, y in halves]
    options |= {"progress": False, "validation": (XS, ys)}
    history = net.fit(sequence=XS, Y=ys, batch_size=4, shuffle=False, **options)
    by_batches.fit(halves, sequence=True, **options)
    assert_identical(net.state_dict(), by_steps.state_dict())
    assert_identical(by_batches.state_dict(), by_steps.state_dict())
    assert history["energy"] == pytest.approx([np.mean(losses)])
    errors = (net.run(sequence=XS) - ys)[2 * (net.schedule == "tree") :]
    assert history["val_mse"] == pytest.approx([np.mean(errors**2)])


def test_fit_with_one_input_held_and_one_fed(device):
    graph = dp.Graph().node("x", 10).node("u", 10).node("y", 1)
    graph.connect("x", "y", dp.Linear(10, 1)).connect("u", "y", dp.Linear(10, 1))
    net = dp.FeedbackNet(graph, inputs=["x", "u"], outputs="y", device=device)
    call = {"X": {"x": X}, "sequence": {"u": XS}}
    history = net.fit(**call, Y=Y, validation=({"x": X, "u": XS}, Y), progress=False)
    assert history["val_mse"] == pytest.approx([np.mean((net.predict(**call) - Y) ** 2)], rel=1e-5)


def test_feedback_is_what_remembers(schedule, device):
    """The class is shown in the first frame only, and asked for after seven more of noise."""
    rng = np.random.default_rng(0)
    xs, labels = rng.normal(0, 0.2, (8, 2400, 4)), rng.integers(4, size=2400)
    xs[0] += np.eye(4)[labels]
    layers = dp.Linear(4, 24), dp.Merger("h", dp.Linear(24, 24)), dp.TanH(), dp.Splitter("h")

    def trained(net):
        net.fit(sequence=xs[:, :1400], Y=labels[:1400], epochs=4, progress=False)
        return accuracy(net)

    def accuracy(net):
        return np.mean(net.predict(sequence=xs[:, 1400:]).argmax(1) == labels[1400:])

    net = dp.FeedbackNet(*layers, dp.Linear(24, 4), schedule=schedule, device=device)
    net.configure(use_cross_entropy=True, learning_rate=0.01, seed=0)
    with net.lesion("h->h"):
        assert trained(net) < 0.3
    assert trained(net.reinitialize(0)) > 0.95
    with net.lesion("h->h"):
        assert accuracy(net) < 0.3


def test_a_value_too_large_for_float32_is_refused_by_predict():
    net = dp.FeedbackNet([dp.Linear(3, 4), dp.TanH(), dp.Linear(4, 2)]).configure(seed=0)
    with pytest.raises(ValueError, match="too large for float32 in row 1"):
        net.predict(np.array([[0, 0, 0], [0, 1e300, 0]]))


def spoiled(array, value=np.nan):
    array = array.copy()
    array[..., 5, 0] = value
    return array


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"X": X, "steps": 2}, ValueError, "needs 3 steps to reach 'output' on the tree"),
        ({"sequence": XS[:2]}, ValueError, "needs 3 steps"),
        ({"sequence": XS, "steps": 5}, ValueError, "steps is 5 and the length of X is 6"),
        ({"X": X, "sequence": XS}, TypeError, "gives it as both"),
        ({}, TypeError, "Give X"),
        ({"X": X, "Y": None}, ValueError, "give Y"),
        ({"X": X, "loss_at": "each"}, ValueError, "Unknown loss_at 'each'"),
        ({"X": X, "truncate": 0}, ValueError, "truncate must be a whole number"),
        ({"sequence": XS, "Y": np.ones((6, 8, 1))}, ValueError, 'Give loss_at="all"'),
        ({"sequence": XS, "Y": np.ones((5, 8)), "loss_at": "all"}, ValueError, "length of Y is 5"),
        ({"X": spoiled(X, np.inf)}, ValueError, "X has a NaN.* row 5"),
        ({"X": X, "Y": spoiled(Y)}, ValueError, "Y has a NaN.* row 5"),
        ({"sequence": [*XS, spoiled(X)]}, ValueError, "X has a NaN.* row 5"),
        ({"sequence": [spoiled(X, np.inf), *XS], "truncate": 3}, ValueError, "X has a NaN"),
        ({"X": X, "Y": Y * 1e30}, dp.DivergenceError, "overflowed"),
    ],
)
def test_a_refused_step_names_its_fault_and_changes_nothing(call, error, message, device):
    net = dp.FeedbackTree(*LAYERS, device=device).configure(seed=0)
    weights, outputs = net.state_dict(), net.run(X)
    for method in (net.train_step, net.gradients):
        with pytest.raises(error, match=message):
            method(**{"Y": Y} | call)
    assert_identical(net.state_dict(), weights)
    np.testing.assert_array_equal(net.run(X), outputs)


def test_targets_with_two_readings_are_refused():
    net, labels = dp.FeedbackChain(dp.Linear(10, 3)), np.array([[0, 2, 1]] * 3)
    with pytest.raises(ValueError, match="could be a target for each row or a class for each"):
        net.train_step(sequence=XS[:3, :3], Y=labels, loss_at="all")


def test_a_state_must_be_whole(net):
    with pytest.raises(ValueError, match=r"keys \['s1', 's2'\], as the network gives it"):
        net.step({"s1": np.zeros((8, 5))}, X)
    with pytest.raises(ValueError, match=r"X has 8, state\['s1'\] has 3"):
        net.step(net.initial_state(3), X)


def test_a_slice_computes_what_that_part_of_the_network_does():
    net = dp.FeedbackChain(*LAYERS[:-1], dp.Linear(4, 3), fuse=False)
    net.configure(seed=0, use_cross_entropy=True).train_step(X, np.arange(8) % 3, 7)
    assert_close(net[:].predict(X), net.predict(X), 0)
    assert_close(net[:-1].run(X, 3), net.run(X, 3, nodes="s2"), 0)
    net.freeze("s2->output")
    assert net[-1:].frozen == ("input->output",)
    with net.lesion(net[0]), pytest.raises(RuntimeError, match="lose the lesion"):
        net[:]


def test_targets_for_each_step_may_be_columns_or_lack_a_batch_axis():
    net = dp.FeedbackChain(*LAYERS[:-1], dp.Linear(4, 3), fuse=False).configure(seed=0)
    classes = np.arange(48).reshape(6, 8) // 5 % 3

    def gradients(xs, ys):
        return net.gradients(sequence=xs, Y=ys, loss_at="all")

    assert_identical(gradients(XS, classes[..., None]), gradients(XS, np.eye(3)[classes]))
    first = gradients(XS[:, :1], np.eye(3)[classes[:, :1]])
    assert_identical(gradients(XS[:, 0], np.eye(3)[classes[:, 0]]), first)
    assert_identical(gradients(XS[:, 0], classes[:, 0]), first)


def test_freezing_between_two_states_reaches_past_a_merger():
    loop = dp.Merger("s", dp.Linear(1, 3))
    net = dp.FeedbackChain(dp.Linear(10, 3), loop, dp.Linear(3, 1), dp.Splitter("s"), fuse=False)
    before = net.state_dict()
    net.freeze("input->s")
    net.train_step(X, Y, 3)
    moved = [key for key, x in net.state_dict().items() if np.any(x != before[key])]
    assert moved == ["1.0.weight", "1.0.bias"]


def test_square_targets_are_refused_just_where_they_have_two_readings():
    net = dp.FeedbackChain(*LAYERS[:-1], fuse=False).configure(seed=0)
    square = np.arange(16).reshape(4, 4) % 3

    def gradients(steps, ys):
        return net.gradients(sequence=XS[:steps, :4], Y=ys, loss_at="all")

    with pytest.raises(ValueError, match="could be a target for each row"):
        gradients(4, square.astype(float))
    assert_close(gradients(6, square), gradients(6, np.stack([square] * 6)), 1e-6)


def test_the_other_schedule_keeps_what_a_subclass_added():
    net = dp.FeedbackChain(*LAYERS)
    net.labels = ["a"]
    assert net.with_schedule("tree").labels == ["a"]


def test_an_inputs_name_may_look_like_an_arguments():
    def frames(name):
        graph = dp.Graph().node(name, 3).node("y", 3)
        graph.connect(name, "y", dp.Linear(3, 3))
        net = dp.FeedbackTree(graph, inputs=name, outputs="y").configure(seed=0, init="forward")
        given = np.random.default_rng(0).normal(size=(2, 4, 3))
        return net.run(sequence=given, steps=5, closed_loop=True)

    np.testing.assert_array_equal(frames("clamp/x"), frames("x"))
